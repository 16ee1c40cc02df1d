//! What the lake stores about its catalogs, so that commands and later runs find them.
//!
//! Each catalog has a folder in `_inlet_catalogs`, with these contents:
//!
//! | Path | Contents |
//! |---|---|
//! | `catalog.json` | The catalog's address |
//! | `tables/<db>/<table>` | An empty *marker*, which is written before the table gets an entry, and deleted after the entry |
//! | `iceberg/<db>/<table>/` | The location of an Iceberg entry, with its [metadata files](super::definition::IcebergMetadata) |
//! | `states/<pipeline>` | How far the catalog is behind that pipeline |

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::address::CatalogAddress;
use super::definition::METADATA_FOLDER;
use crate::changelog::TableId;
use crate::connector::CatalogState;
use crate::error::{Error, Result};
use crate::storage::{Folder, ListedFile, concurrently, digest, escape_name, unescape_name};
use crate::table::{CATALOGS_FOLDER, COMMIT_USER_PREFIX};

const DESCRIPTION_FILE: &str = "catalog.json";
/// This many of an entry's metadata files are kept, for the readers that have just been told one of them.
pub const KEPT_METADATA_FILES: usize = 16;

#[derive(Serialize, Deserialize)]
struct Description {
    catalog: String,
    /// The warehouse's URL when the file was written.
    warehouse: String,
}

#[derive(Clone)]
pub struct CatalogFolder {
    pub address: CatalogAddress,
    /// Twelve hexadecimal digits, which differ for each catalog, format and warehouse.
    pub id: String,
    /// The warehouse whose tables the entries name.
    pub warehouse_url: String,
    folder: Folder,
}

impl CatalogFolder {
    pub fn new(warehouse: &Folder, address: &CatalogAddress) -> Self {
        let warehouse_url = warehouse.url();
        let id = digest(&format!("{}\n{}\n{warehouse_url}", address.format.name(), address.place()), 6);
        Self { address: address.clone(), folder: warehouse.child(CATALOGS_FOLDER).child(&id), id, warehouse_url }
    }

    /// The catalogs that any run in this warehouse has named.
    pub async fn all(warehouse: &Folder) -> Result<Vec<Self>> {
        let (parent, mut all) = (warehouse.child(CATALOGS_FOLDER), Vec::new());
        for id in BTreeSet::from_iter(parent.folder_names().await?) {
            let folder = parent.child(&id);
            let Some(bytes) = folder.read(DESCRIPTION_FILE).await? else { continue };
            let damaged = |cause: String| {
                let help = "delete that file, and name the catalog with --catalog again";
                folder.corrupt_file_error(DESCRIPTION_FILE, cause).help(help)
            };
            let stored: Description = serde_json::from_slice(&bytes).map_err(|error| damaged(error.to_string()))?;
            let address = CatalogAddress::parse(&stored.catalog).map_err(damaged)?;
            all.push(Self { address, id, warehouse_url: stored.warehouse, folder });
        }
        Ok(all)
    }

    pub async fn write_description(&self) -> Result<()> {
        let description = Description { catalog: self.address.to_string(), warehouse: self.warehouse_url.clone() };
        self.folder.write(DESCRIPTION_FILE, serde_json::to_vec(&description).map_err(Error::internal)?).await
    }

    /// The name of the Paimon consumer that keeps the snapshot of an Iceberg entry from expiring. It has the form of a
    /// pipeline's consumer, so that it never expires either.
    pub fn consumer_name(&self) -> String {
        format!("{COMMIT_USER_PREFIX}{}", self.id)
    }

    pub async fn marked_tables(&self) -> Result<BTreeSet<TableId>> {
        let table =
            |file: ListedFile| Some(TableId::new(unescape_name(file.parents.first()?), unescape_name(&file.name)));
        Ok(self.folder.child("tables").list_recursively().await?.into_iter().filter_map(table).collect())
    }

    fn markers(&self, table: &TableId) -> Folder {
        self.folder.child("tables").child(&escape_name(&table.database))
    }

    pub async fn mark(&self, table: &TableId) -> Result<()> {
        self.markers(table).write(&escape_name(&table.table), "").await
    }

    /// Deletes the entry's metadata files, and then the marker.
    pub async fn unmark(&self, table: &TableId) -> Result<()> {
        self.delete_metadata_files(table, 0, None).await?;
        self.entry_folder(table).remove_if_empty().await?;
        self.markers(table).delete(&escape_name(&table.table)).await
    }

    pub fn entry_folder(&self, table: &TableId) -> Folder {
        self.folder.child("iceberg").child(&escape_name(&table.database)).child(&escape_name(&table.table))
    }

    /// Deletes an entry's metadata files, except for the `kept` newest ones and the one whose URL is `current`. Besides
    /// inlet's own files, these are the files that a REST catalog has written for inlet's commits.
    pub async fn delete_metadata_files(&self, table: &TableId, kept: usize, current: Option<&str>) -> Result<()> {
        let mut files = self.entry_folder(table).child(METADATA_FOLDER).list_recursively().await?;
        // Hadoop puts a checksum file `.NAME.crc` beside each file on a local disk.
        let base_name = |file: &ListedFile| file.name.trim_start_matches('.').trim_end_matches(".crc").to_owned();
        files.retain(|file| base_name(file).ends_with(".metadata.json"));
        files.sort_by_key(|file| (file.modified, base_name(file)));
        let newest = files.iter().rev().filter(|file| !file.name.ends_with(".crc")).take(kept).map(base_name);
        let needed =
            BTreeSet::from_iter(newest.chain(current.and_then(|url| url.rsplit('/').next()).map(String::from)));
        let unneeded = files.iter().filter(|file| !needed.contains(&base_name(file)));
        concurrently(unneeded.map(|file| file.folder.delete_listed(&file.name)).collect()).await.map(drop)
    }

    /// A state that cannot be parsed counts as missing, because it is only a report.
    pub async fn read_state(&self, pipeline: &str) -> Result<Option<CatalogState>> {
        let bytes = self.folder.child("states").read(&escape_name(pipeline)).await?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    pub async fn write_state(&self, pipeline: &str, state: &CatalogState) -> Result<()> {
        let json = serde_json::to_vec(state).map_err(Error::internal)?;
        self.folder.child("states").write(&escape_name(pipeline), json).await
    }

    pub async fn delete_state(&self, pipeline: &str) -> Result<()> {
        self.folder.child("states").delete(&escape_name(pipeline)).await
    }
}

/// The states of a pipeline's catalogs, as its process has last stored them.
pub async fn stored_states(warehouse: &Folder, pipeline: &str) -> Result<Vec<CatalogState>> {
    let mut states = Vec::new();
    for catalog in CatalogFolder::all(warehouse).await? {
        states.extend(catalog.read_state(pipeline).await?);
    }
    states.sort_by(|one, other| one.catalog.cmp(&other.catalog));
    Ok(states)
}
