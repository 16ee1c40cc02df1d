//! Tells a table's own files from those that someone else has put into its folder, which inlet never deletes.

use std::collections::BTreeSet;
use std::time::Duration;

use super::consumers::ConsumerStore;
use super::indexes::IndexStore;
use super::manifests::ManifestStore;
use super::schemas::SchemaStore;
use super::snapshots::SnapshotStore;
use super::tags::TagStore;
use super::{TableFolder, views};
use crate::error::Result;
use crate::storage::{Listed, concurrently};

/// The folders of the files by which readers find a table's contents.
const HISTORY_FOLDERS: [&str; 4] =
    [SchemaStore::FOLDER, SnapshotStore::FOLDER, TagStore::FOLDER, ConsumerStore::FOLDER];

/// Whether this is the path from a table's folder to a partition's.
fn is_partition_path(names: &[String]) -> bool {
    names.iter().all(|name| name.contains('='))
}

/// Whether this is the path from a table's folder to a bucket's.
fn is_bucket_path(names: &[String]) -> bool {
    names.split_last().is_some_and(|(bucket, partition)| bucket.starts_with("bucket-") && is_partition_path(partition))
}

/// Whether a file has the place and the name of a data file, a changelog file, an index or a manifest.
pub(super) fn is_content(file: &Listed) -> bool {
    let prefixes: &[&str] = match &file.parents[..] {
        [only] if only == ManifestStore::FOLDER => &["manifest-", "index-manifest-"],
        [only] if only == IndexStore::FOLDER => &["index-"],
        path if is_bucket_path(path) => &["data-", "changelog-"],
        _ => &[],
    };
    prefixes.iter().any(|prefix| file.name.starts_with(prefix))
}

impl TableFolder {
    /// Every file in the folder, with the unfinished uploads.
    pub async fn files(&self) -> Result<Vec<Listed>> {
        let mut files = self.root.walk().await?;
        files.extend(self.root.unfinished_uploads().await?);
        Ok(files)
    }

    /// The path of a file in the folder that belongs to no Paimon table or view, if there is one. Hidden files, as file
    /// managers and Hadoop leave them, do not count.
    pub async fn foreign_file(&self) -> Result<Option<String>> {
        let mut files = self.root.walk().await?;
        let is_history = |file: &Listed| matches!(&file.parents[..], [only] if HISTORY_FOLDERS.contains(&&**only));
        files.retain(|file| !file.name.starts_with('.') && !is_content(file) && !is_history(file));
        for name in BTreeSet::from_iter(files.iter().filter_map(|file| file.parents.first().cloned())) {
            if views::holds_view(self, &name).await? {
                files.retain(|file| file.parents != [name.as_str()]);
            }
        }
        Ok(files.iter().map(|file| format!("{}/{}", file.folder, file.name)).min())
    }

    /// Deletes the table. The steps are in such an order that an interruption leaves an empty table, which can be
    /// removed or used again.
    pub async fn remove(&self) -> Result<()> {
        self.tags.clear().await?;
        self.snapshots.clear().await?;
        self.consumers.clear().await?;
        views::remove_all(self).await?;
        let files = self.files().await?;
        let contents = files.iter().filter(|file| is_content(file));
        concurrently(contents.map(|file| file.folder.delete_listed(&file.name)).collect()).await?;
        self.schemas.clear().await?;
        self.remove_empty_partitions(Duration::ZERO).await
    }

    /// Deletes the empty folders of partitions. On a disk these outlast their files, and their names reveal values of
    /// deleted rows.
    pub async fn remove_empty_partitions(&self, older_than: Duration) -> Result<()> {
        let now = self.env.now();
        let may_go = |path: &[String], modified| {
            let is_in_partition = is_partition_path(path) || (path.len() > 1 && is_bucket_path(path));
            is_in_partition && now.since(modified) >= older_than
        };
        self.root.remove_empty_folders(may_go).await
    }
}
