//! Distinguishes a table's own files from files that someone else has put into its folder. inlet never deletes the
//! latter.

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
use crate::storage::{ListedFile, concurrently};

/// The subfolders that hold a table's schemas, snapshots, tags and consumers.
const HISTORY_FOLDERS: [&str; 4] =
    [SchemaStore::FOLDER, SnapshotStore::FOLDER, TagStore::FOLDER, ConsumerStore::FOLDER];

/// Whether `names` is the path of a partition's folder, relative to the table's folder.
fn is_partition_path(names: &[String]) -> bool {
    names.iter().all(|name| name.contains('='))
}

/// Whether `names` is the path of a bucket's folder, relative to the table's folder.
fn is_bucket_path(names: &[String]) -> bool {
    names.split_last().is_some_and(|(bucket, partition)| bucket.starts_with("bucket-") && is_partition_path(partition))
}

/// Whether a file has the location and the name of a data file, a changelog file, an index or a manifest.
pub(super) fn is_content_file(file: &ListedFile) -> bool {
    let prefixes: &[&str] = match &file.parents[..] {
        [only] if only == ManifestStore::FOLDER => &["manifest-", "index-manifest-"],
        [only] if only == IndexStore::FOLDER => &["index-"],
        path if is_bucket_path(path) => &["data-", "changelog-"],
        _ => &[],
    };
    prefixes.iter().any(|prefix| file.final_name().starts_with(prefix))
}

impl TableFolder {
    /// Lists every file in the table's folder, including unfinished uploads.
    pub async fn files(&self) -> Result<Vec<ListedFile>> {
        let mut files = self.root.list_recursively().await?;
        files.extend(self.root.unfinished_uploads().await?);
        Ok(files)
    }

    /// The path of a file in the folder that belongs to no Paimon table or view, if there is one. Hidden files, such as
    /// those that file managers and Hadoop create, are ignored.
    pub async fn find_foreign_file(&self) -> Result<Option<String>> {
        let mut files = self.root.list_recursively().await?;
        let is_history = |file: &ListedFile| matches!(&file.parents[..], [only] if HISTORY_FOLDERS.contains(&&**only));
        files.retain(|file| !file.name.starts_with('.') && !is_content_file(file) && !is_history(file));
        for name in BTreeSet::from_iter(files.iter().filter_map(|file| file.parents.first().cloned())) {
            if views::holds_view(self, &name).await? {
                files.retain(|file| file.parents.first() != Some(&name) || !views::is_view_path(&file.parents));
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
        let contents = files.iter().filter(|file| is_content_file(file));
        concurrently(contents.map(|file| file.folder.delete_listed(&file.name)).collect()).await?;
        self.schemas.clear().await?;
        self.remove_empty_partitions(Duration::ZERO).await
    }

    /// Removes what a [removed](Self::remove) table leaves on a local disk or HDFS, so that the table is no longer listed.
    pub async fn remove_empty_folders(&self) -> Result<()> {
        for file in self.root.unfinished_uploads().await? {
            if matches!(&file.parents[..], [only] if HISTORY_FOLDERS.contains(&&**only))
                || views::is_view_path(&file.parents)
            {
                file.folder.delete_listed(&file.name).await?;
            }
        }
        self.root.remove_if_empty().await
    }

    /// Deletes empty partition folders. On a local disk or HDFS, a folder remains after its files are deleted, and its
    /// name reveals values of the deleted rows.
    pub async fn remove_empty_partitions(&self, older_than: Duration) -> Result<()> {
        let now = self.env.now();
        let may_delete = |path: &[String], modified| {
            let is_in_partition = is_partition_path(path) || (path.len() > 1 && is_bucket_path(path));
            is_in_partition && now.since(modified) >= older_than
        };
        self.root.remove_empty_folders(may_delete).await
    }
}
