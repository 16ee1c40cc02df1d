//! Files with only the inserted rows of a commit that also updates or deletes rows.
//!
//! Streaming readers read whole files from a commit that only appends. So if the table's own files mix new rows with
//! others, the new rows are copied into separate files. Each such file is named after a snapshot, and expires with that
//! snapshot.

use std::sync::Arc;

use crate::error::Result;
use crate::storage::{Folder, concurrently};
use crate::table::engine::{RowIndex, gather};
use crate::table::format::{Bucket, DataFile, Level, SnapshotId};
use crate::table::read::{FileReader, Merge, Projection, Pruning, WantedKeys, sorted_runs};
use crate::table::write::RunWriter;
use crate::table::{Layout, TableFolder};
use crate::units::MIB;

pub const FOLDER: &str = "_inserted_rows";
const PREFIX: &str = "inserted-";
const ROW_GROUP_BYTES: usize = 2 * MIB;

/// How a compaction has changed the view's files in one bucket of a table with a key.
#[derive(Default)]
pub struct BucketChange {
    /// The files of new changes that the compaction has merged.
    pub merged_files: Vec<Arc<DataFile>>,
    /// The view's files that were removed or have lost rows, in their state before the compaction.
    pub old_files: Vec<Arc<DataFile>>,
    /// The files that the compaction has added to the view.
    pub new_files: Vec<Arc<DataFile>>,
}

/// The snapshot that a file of inserted rows is named after, or `None` for one of the table's own files.
pub fn snapshot_of(file_name: &str) -> Option<SnapshotId> {
    file_name.strip_prefix(PREFIX)?.split('-').next()?.parse().ok().map(SnapshotId)
}

/// Copies the rows whose keys the bucket did not have before.
pub async fn copy_inserted_rows(
    layout: &Arc<Layout>,
    snapshot: SnapshotId,
    bucket: &Bucket,
    change: &BucketChange,
) -> Result<Vec<Arc<DataFile>>> {
    let wanted = WantedKeys::of_files(layout, change.merged_files.clone()).await?;
    let projection = || Projection::for_keys(layout, layout.all_columns(), &wanted);
    let (rows, keys) = (Arc::new(projection()), Arc::new(projection().with_only_keys(true)));
    let changed_keys = sorted_runs(layout, &change.merged_files)?.into_iter();
    let mut merge = Merge::new(layout, changed_keys.map(|run| FileReader::read_run(&keys, run, Pruning::ByKey)));
    for (files, projection) in [(&change.old_files, &keys), (&change.new_files, &rows)] {
        for run in sorted_runs(layout, files)? {
            merge.add_lookup_run(FileReader::read_run(projection, run, Pruning::ByKey));
        }
    }

    let mut writer = RunWriter::new(layout, bucket.clone(), Level(1), ROW_GROUP_BYTES)
        .with_external_location(folder_of(&layout.folder), format!("{PREFIX}{snapshot}"));
    while let Some(step) = merge.next_step().await? {
        let is_new = Vec::from_iter(step.run_batches.iter().map(|run_batch| {
            run_batch
                .origin
                .as_ref()
                .is_some_and(|(origin, _)| change.new_files.iter().any(|file| Arc::ptr_eq(file, origin)))
        }));
        let inserted_row = |versions: &[RowIndex]| {
            let mut visible = versions.iter().copied().filter(|(batch, _)| *batch >= step.first_lookup_batch);
            visible.next().filter(|(batch, _)| is_new[*batch] && visible.next().is_none())
        };
        let inserted = Vec::from_iter(step.versions_by_key().filter_map(inserted_row));
        if !inserted.is_empty() {
            writer.write(&gather(&step.batches, &inserted)?).await?;
        }
    }
    writer.finish().await
}

fn folder_of(table: &TableFolder) -> Folder {
    table.root.child(FOLDER)
}

/// Deletes the copies of the snapshots before `earliest`.
pub async fn expire(table: &TableFolder, earliest: SnapshotId) -> Result<()> {
    let folder = folder_of(table);
    let names = folder.file_names().await?;
    let expired = names.iter().filter(|name| snapshot_of(name).is_some_and(|snapshot| snapshot < earliest));
    concurrently(expired.map(|name| folder.delete(name)).collect()).await.map(drop)
}

pub async fn remove(table: &TableFolder) -> Result<()> {
    folder_of(table).clear().await
}
