//! What a table's entry should say, as read from the lake.

use serde_json::Value;

use super::TABLE_PROPERTY;
use super::address::{CatalogAddress, Format, Protocol};
use crate::changelog::Column;
use crate::error::Result;
use crate::storage::{Folder, digest};
use crate::table::format::SnapshotId;
use crate::table::views::iceberg::{MetadataFolder, tag_partition_spec};
use crate::table::views::{self, hudi};
use crate::table::{Layout, Version};

/// The subfolder of an Iceberg table's location in which catalogs and engines put their metadata files.
pub const METADATA_FOLDER: &str = "metadata";
/// How many earlier metadata files a REST catalog lists in its newest one. More than that many are kept.
const LISTED_METADATA_FILES: &str = "5";

pub struct TableDefinition {
    /// The URL of the lake table's folder.
    pub lake_table: String,
    pub columns: Vec<Column>,
    pub contents: Contents,
}

pub enum Contents {
    Paimon,
    Iceberg(Box<IcebergMetadata>),
    Delta,
    Hudi(hudi::HudiEntry),
}

impl TableDefinition {
    /// Returns `None` while the table has nothing to show in this format. An Iceberg entry gets `entry_folder` as its
    /// location.
    pub async fn read(
        layout: &Layout,
        version: Option<&Version>,
        catalog: &CatalogAddress,
        entry_folder: &Folder,
    ) -> Result<Option<Self>> {
        let contents = match catalog.format {
            Format::Paimon => layout.folder.snapshots.latest().await?.map(|_| Contents::Paimon),
            Format::Iceberg => IcebergMetadata::read(layout, catalog.protocol, entry_folder)
                .await?
                .map(Box::new)
                .map(Contents::Iceberg),
            Format::Delta => views::is_published(layout, catalog.format.name()).await?.then_some(Contents::Delta),
            Format::Hudi => match version {
                Some(version) => hudi::catalog_entry(layout, version).await?.map(Contents::Hudi),
                None => hudi::catalog_entry(layout, &Version::latest(&layout.folder).await?).await?.map(Contents::Hudi),
            },
        };
        let Some(contents) = contents else { return Ok(None) };
        // Hudi's readers take the columns from the entry, and the view may still have those of an earlier schema.
        let schema = match &contents {
            Contents::Hudi(view) if view.schema != layout.schema.id => {
                layout.folder.schemas.get(view.schema).await?.table_schema()
            }
            _ => layout.schema.table_schema(),
        };
        Ok(Some(Self { lake_table: layout.folder.url(), columns: schema.columns, contents }))
    }

    pub fn iceberg(&self) -> Option<&IcebergMetadata> {
        match &self.contents {
            Contents::Iceberg(metadata) => Some(metadata.as_ref()),
            Contents::Paimon | Contents::Delta | Contents::Hudi(_) => None,
        }
    }
}

/// A copy of the newest metadata of a table's Iceberg view, for one catalog.
///
/// An entry does not point to the view's own metadata file, for two reasons. The view deletes that file after some more
/// commits, which would break the entry of a catalog that has fallen behind. And that file has the table's folder as its
/// location, which some engines delete on `DROP TABLE`, or search for orphan files. The copy's location holds no data.
pub struct IcebergMetadata {
    pub document: Value,
    /// The Paimon snapshot that the metadata shows.
    pub snapshot: Option<SnapshotId>,
    pub location: String,
    files: Folder,
    name: String,
}

impl IcebergMetadata {
    async fn read(layout: &Layout, protocol: Protocol, entry_folder: &Folder) -> Result<Option<Self>> {
        let view = MetadataFolder::for_table(&layout.folder, layout.options.views.iceberg_location);
        let newest = view.catalog_document().await?;
        let Some((_, mut document)) = newest.filter(|(_, document)| document["properties"].is_object()) else {
            return Ok(None);
        };
        let location = entry_folder.url();
        document["location"] = location.clone().into();
        document["properties"][TABLE_PROPERTY] = layout.folder.url().into();
        document["properties"]["write.metadata.previous-versions-max"] = LISTED_METADATA_FILES.into();
        // The snapshots of later tags need this spec. A commit cannot add it if the table's own spec is equal to it.
        if let Some(specs) = document["partition-specs"].as_array_mut().filter(|_| protocol == Protocol::IcebergRest)
            && !specs.contains(&tag_partition_spec())
        {
            specs.push(tag_partition_spec());
        }
        let snapshot = paimon_snapshot(&document);
        // Catalogs count on from the number at the start of the name.
        let number = document["last-sequence-number"].as_i64().unwrap_or(0);
        let name = format!("{number:05}-{}.metadata.json", digest(&document.to_string(), 16));
        Ok(Some(Self { document, snapshot, location, files: entry_folder.child(METADATA_FOLDER), name }))
    }

    /// The URL of the copy's file, which exists after [`write`](Self::write).
    pub fn url(&self) -> String {
        format!("{}/{}", self.files.url(), self.name)
    }

    pub async fn write(&self) -> Result<()> {
        self.files.write(&self.name, self.document.to_string()).await
    }
}

/// The items of a JSON array. Any other value has none.
pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

pub fn current_snapshot(metadata: &Value) -> Option<&Value> {
    items(&metadata["snapshots"]).iter().find(|snapshot| snapshot["snapshot-id"] == metadata["current-snapshot-id"])
}

/// The Paimon snapshot that Iceberg metadata shows. It is `None` if another writer has made the current snapshot.
pub fn paimon_snapshot(metadata: &Value) -> Option<SnapshotId> {
    current_snapshot(metadata)?["summary"]["inlet.snapshot"].as_str()?.parse().ok().map(SnapshotId)
}
