//! A table's `manifest` folder: the Avro files that list data files, index files and other manifests.

use std::sync::Arc;

use super::folder::unique_name;
use super::format::{AvroRecord, DataFile, ManifestEntry, ManifestFile, Snapshot};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::{Folder, concurrently};

#[derive(Clone)]
pub struct ManifestStore {
    pub(super) folder: Folder,
    env: Environment,
}

impl ManifestStore {
    pub(super) const FOLDER: &str = "manifest";

    pub(super) fn new(root: &Folder, env: &Environment) -> Self {
        Self { folder: root.child(Self::FOLDER), env: env.clone() }
    }

    pub(super) async fn read<T: AvroRecord>(&self, name: &str) -> Result<Vec<T>> {
        let bytes = self.folder.read(name).await?.ok_or_else(|| self.folder.missing_file_error(name))?;
        T::decode(&bytes).map_err(|cause| self.folder.corrupt_file_error(name, cause))
    }

    /// Writes a new file whose name starts with `prefix`, and returns its name and size.
    pub(super) async fn write<T: AvroRecord>(&self, prefix: &str, records: &[T]) -> Result<(String, usize)> {
        let (name, bytes) = (unique_name(prefix, &self.env), T::encode(records).map_err(Error::internal)?);
        let size = bytes.len();
        self.folder.write(&name, bytes).await?;
        Ok((name, size))
    }

    /// The entries of all these manifests, in their order.
    pub async fn entries(&self, manifests: &[ManifestFile]) -> Result<Vec<ManifestEntry>> {
        let reads = manifests.iter().map(|manifest| self.read(&manifest.name)).collect();
        Ok(concurrently(reads).await?.into_iter().flatten().collect())
    }

    /// Returns the entries of the files that a snapshot has added or deleted.
    pub(super) async fn delta_entries(&self, snapshot: &Snapshot) -> Result<Vec<ManifestEntry>> {
        self.entries(&self.read::<ManifestFile>(&snapshot.delta_manifest_list).await?).await
    }

    /// Returns two lists for a snapshot. The first has the names of its changelog manifests and of their manifest list.
    /// The second has its changelog files.
    pub async fn changelog_files(&self, snapshot: &Snapshot) -> Result<(Vec<String>, Vec<Arc<DataFile>>)> {
        let Some(list) = &snapshot.changelog_manifest_list else { return Ok(Default::default()) };
        let manifests: Vec<ManifestFile> = self.read(list).await?;
        let files = self.entries(&manifests).await?.iter().filter_map(ManifestEntry::added).cloned().collect();
        Ok((manifests.into_iter().map(|manifest| manifest.name).chain([list.clone()]).collect(), files))
    }
}
