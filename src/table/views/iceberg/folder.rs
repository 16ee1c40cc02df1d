//! The Iceberg view's `metadata` folder. It has numbered metadata versions, each written with a create-if-absent, and a
//! hint file that names the newest version.

use serde::de::DeserializeOwned;

use super::expire::sequence_in_name;
use super::metadata::Metadata;
use crate::error::{Kind, Result};
use crate::storage::{Folder, concurrently};
use crate::table::TableFolder;
use crate::table::format::SnapshotId;
use crate::table::views::corrupt_view_error;

pub const FOLDER: &str = "metadata";
const VERSION_HINT_FILE: &str = "version-hint.text";
/// The maximum number of metadata versions that are kept between expiries. A reader that has kept a table open looks
/// for the versions after its own, and fails if its own version has been deleted.
const MAX_METADATA_VERSIONS: i64 = 100;

/// Which folder the `metadata` folder is in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MetadataLocation {
    /// `<db>.db/<table>`, with the data.
    #[default]
    Table,
    /// `<db>/<table>`, where Iceberg's Hadoop catalog looks.
    Catalog,
}

impl MetadataLocation {
    pub const ALL: [MetadataLocation; 2] = [Self::Table, Self::Catalog];
}

pub struct MetadataFolder {
    pub(super) location: String,
    pub(super) files: Folder,
}

fn version_name(number: i64) -> String {
    format!("v{number}.metadata.json")
}

pub(super) fn version_number(name: &str) -> Option<i64> {
    name.strip_prefix('v')?.strip_suffix(".metadata.json")?.parse().ok()
}

/// The Paimon snapshot in the name of a tag's subfolder.
fn tagged_snapshot(name: &str) -> Option<SnapshotId> {
    name.strip_prefix("tag-")?.split_once('-')?.0.parse().ok().map(SnapshotId)
}

/// Whether `path`, relative to the table's folder, is that of a tag's subfolder.
pub fn is_tag_folder(path: &[String]) -> bool {
    matches!(path, [parent, name] if parent == FOLDER && tagged_snapshot(name).is_some())
}

/// Whether a view gives this name to one of its files.
fn is_own_file(name: &str) -> bool {
    name == VERSION_HINT_FILE || version_number(name).is_some() || sequence_in_name(name).is_some()
}

impl MetadataFolder {
    pub fn for_table(table: &TableFolder, location: MetadataLocation) -> Self {
        let root = if location == MetadataLocation::Table { &table.root } else { &table.catalog_root };
        Self { location: root.url(), files: root.child(FOLDER) }
    }

    pub(super) fn url(&self, name: &str) -> String {
        format!("{}/{name}", self.files.url())
    }

    /// The subfolder for the files of a tag's Iceberg snapshot. Its name starts with the tagged Paimon snapshot.
    pub(super) fn for_tag(&self, tagged: SnapshotId, snapshot: i64) -> Self {
        Self { location: self.location.clone(), files: self.files.child(&format!("tag-{tagged}-{snapshot}")) }
    }

    /// Lists the subfolders of tags, each with its tagged Paimon snapshot.
    pub(super) async fn tag_folders(&self) -> Result<Vec<(SnapshotId, Folder)>> {
        let parse = |name: &String| Some((tagged_snapshot(name)?, self.files.child(name)));
        Ok(self.files.folder_names().await?.iter().filter_map(parse).collect())
    }

    /// Whether readers find a table here.
    pub async fn exists(&self) -> Result<bool> {
        Ok(self.hinted_version().await?.is_some())
    }

    /// The URL and the whole text of the newest version, for a catalog to serve.
    ///
    /// Some engines delete the files below a table's `location` that its manifests do not list. They do so regardless
    /// of `gc.enabled`, and without a commit. So the returned document has the `metadata` folder as its location. This
    /// does not affect readers, because all paths are absolute.
    pub async fn catalog_document(&self) -> Result<Option<(String, serde_json::Value)>> {
        let Some((number, mut document)) = self.read_newest::<serde_json::Map<_, _>>().await? else { return Ok(None) };
        document.insert("location".into(), self.files.url().into());
        Ok(Some((self.url(&version_name(number)), document.into())))
    }

    pub(super) async fn latest_metadata(&self) -> Result<Option<(i64, Metadata)>> {
        self.read_newest().await
    }

    async fn hinted_version(&self) -> Result<Option<i64>> {
        Ok(self.files.read(VERSION_HINT_FILE).await?.and_then(|bytes| str::from_utf8(&bytes).ok()?.trim().parse().ok()))
    }

    async fn highest_listed_version(&self) -> Result<Option<i64>> {
        Ok(self.files.file_names().await?.iter().filter_map(|name| version_number(name)).max())
    }

    async fn read_version(&self, number: Option<i64>) -> Result<Option<(i64, bytes::Bytes)>> {
        let Some(number) = number else { return Ok(None) };
        Ok(self.files.read(&version_name(number)).await?.map(|bytes| (number, bytes)))
    }

    async fn read_newest<T: DeserializeOwned>(&self) -> Result<Option<(i64, T)>> {
        let mut found = self.read_version(self.hinted_version().await?).await?;
        if found.is_none() {
            found = self.read_version(self.highest_listed_version().await?).await?;
        }
        let Some(mut newest) = found else { return Ok(None) };
        while let Some(next) = self.read_version(Some(newest.0 + 1)).await? {
            newest = next;
        }
        let unreadable = |error| corrupt_view_error(&self.files, &version_name(newest.0), error);
        Ok(Some((newest.0, serde_json::from_slice(&newest.1).map_err(unreadable)?)))
    }

    async fn table_uuid(&self, number: i64) -> Result<Option<String>> {
        #[derive(serde::Deserialize)]
        #[serde(rename_all = "kebab-case")]
        struct Identity {
            table_uuid: String,
        }
        Ok(self.files.read_json::<Identity>(&version_name(number)).await?.map(|identity| identity.table_uuid))
    }

    /// Returns false if another commit came first.
    pub(super) async fn commit(&self, number: i64, metadata: &Metadata) -> Result<bool> {
        if !self.files.create_json(&version_name(number), metadata).await? {
            return Ok(false);
        }
        // If this process was paused, the number may be free only because other processes have used and deleted it, or
        // have recreated the view.
        // Then the version before it is missing, or belongs to another view. The first version has none before it, so
        // it is compared with the newest.
        let other = if number > 1 { number - 1 } else { self.highest_listed_version().await?.unwrap_or(number) };
        if self.table_uuid(other).await?.as_ref() != Some(&metadata.table_uuid) {
            return self.files.delete(&version_name(number)).await.map(|()| false);
        }
        if number > MAX_METADATA_VERSIONS {
            self.files.delete(&version_name(number - MAX_METADATA_VERSIONS)).await?;
        }
        self.write_version_hint(number).await.map(|()| true)
    }

    /// Writes the version hint. This may overwrite the hint for a newer version, and some readers trust the hint. So it
    /// keeps writing until the hint names the newest version.
    pub(super) async fn write_version_hint(&self, mut number: i64) -> Result<()> {
        loop {
            self.files.write(VERSION_HINT_FILE, number.to_string()).await?;
            number += 1;
            if !self.files.contains_file(&version_name(number)).await? {
                return Ok(());
            }
            // A paused process may have left a version of an earlier view, which readers would take for the newest.
            if let (Some(hinted), Some(next)) = (self.table_uuid(number - 1).await?, self.table_uuid(number).await?)
                && hinted != next
            {
                return self.files.delete(&version_name(number)).await;
            }
        }
    }

    /// Whether another writer's table is here. Catalogs name their metadata versions differently from inlet.
    pub(super) async fn is_foreign(&self) -> Result<bool> {
        match self.latest_metadata().await {
            Ok(Some((_, metadata))) => Ok(!metadata.is_ours()),
            Ok(None) => {
                let is_foreign_version = |name: &String| name.contains(".metadata.json") && !is_own_file(name);
                Ok(self.files.file_names().await?.iter().any(is_foreign_version))
            }
            Err(error) if error.kind() == Kind::Data => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Deletes the view. The metadata versions are deleted first, so that an interruption leaves no version whose files
    /// are missing.
    pub(super) async fn remove(&self) -> Result<()> {
        if self.is_foreign().await? {
            return Ok(());
        }
        self.files.delete(VERSION_HINT_FILE).await?;
        let names = self.files.file_names().await?;
        let own_files = names.iter().filter(|name| is_own_file(name));
        let (versions, others): (Vec<_>, Vec<_>) = own_files.partition(|name| version_number(name).is_some());
        for names in [versions, others] {
            concurrently(names.into_iter().map(|name| self.files.delete(name)).collect()).await?;
        }
        for (_, subfolder) in self.tag_folders().await? {
            subfolder.clear().await?;
            subfolder.remove_if_empty().await?;
        }
        Ok(())
    }
}
