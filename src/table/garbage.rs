//! Collects files that are no longer needed, and deletes them together.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::format::{DataFile, ManifestEntry};
use super::{Layout, TableFolder, Tree, Version};
use crate::error::Result;
use crate::storage::{Folder, concurrently};

/// The files to delete, as a map from each file's name to its folder. No two files of a table have the same name.
#[derive(Default)]
pub struct Garbage(BTreeMap<String, Folder>);

impl Garbage {
    pub fn add_data<'a>(&mut self, layout: &Layout, files: impl IntoIterator<Item = &'a Arc<DataFile>>) {
        // The folder of a file cannot be computed if the file's schema is missing. Such a file is left to orphan
        // cleanup.
        for (file, folder) in files.into_iter().filter_map(|file| Some((file, layout.folder_of(file).ok()?))) {
            self.0.extend(file.file_names().map(|name| (name.clone(), folder.clone())));
        }
    }

    pub fn add_indexes(&mut self, table: &TableFolder, names: impl IntoIterator<Item = String>) {
        self.0.extend(names.into_iter().map(|name| (name, table.indexes.folder.clone())));
    }

    pub fn add_manifests(&mut self, table: &TableFolder, names: impl IntoIterator<Item = String>) {
        self.0.extend(names.into_iter().map(|name| (name, table.manifests.folder.clone())));
    }

    pub fn add_tree(&mut self, layout: &Layout, tree: &Tree) {
        self.add_data(layout, tree.files());
        self.add_indexes(&layout.folder, tree.index_files().into_iter().map(|file| file.name));
    }

    /// Adds the files that the entries remove, except for those that only move to another level.
    pub fn add_replaced(&mut self, layout: &Layout, entries: &[ManifestEntry]) {
        self.add_data(layout, entries.iter().filter(|entry| entry.added().is_none()).map(ManifestEntry::file));
        self.keep_names(entries.iter().filter_map(ManifestEntry::added).flat_map(|file| file.file_names()));
    }

    pub(super) fn add_version(&mut self, layout: &Layout, version: &Version) {
        self.add_tree(layout, &version.tree);
        self.add_manifests(&layout.folder, version.metadata_files().cloned());
    }

    /// Removes every file that `version` needs from this set, so that those files are not deleted.
    pub(super) fn keep_version(&mut self, version: &Version) {
        self.keep_names(version.tree.files().flat_map(|file| file.file_names()).chain(version.metadata_files()));
        self.keep_names(version.tree.index_files().iter().map(|file| &file.name));
    }

    pub(super) fn keep_names<'a>(&mut self, names: impl IntoIterator<Item = &'a String>) {
        names.into_iter().for_each(|name| drop(self.0.remove(name)));
    }

    pub async fn delete(self) -> Result<()> {
        concurrently(self.0.iter().map(|(name, folder)| folder.delete(name)).collect()).await.map(drop)
    }
}
