//! Compacts a table without a key. It merges small files, and rewrites files in which most rows are deleted.

use std::cmp::Reverse;
use std::sync::Arc;

use futures::TryStreamExt;

use crate::error::Result;
use crate::table::compact::CompactionMode;
use crate::table::format::{DataFile, Level, ManifestEntry};
use crate::table::read::{FileReader, Projection, Pruning};
use crate::table::write::RunWriter;
use crate::table::{BucketMode, Layout};

pub fn needs_compaction(layout: &Layout, files: &[Arc<DataFile>], mode: CompactionMode) -> bool {
    !pick_file_groups(layout, files, mode).is_empty()
}

/// Compacts some of one bucket's files, and returns the entries that put the result in their place. The entries become
/// invalid if a deletion vector marks another row of those files as deleted before they are committed.
pub async fn compact(
    layout: Arc<Layout>,
    files: Vec<Arc<DataFile>>,
    mode: CompactionMode,
    row_group_bytes: usize,
) -> Result<Vec<ManifestEntry>> {
    let mut entries = Vec::new();
    for mut inputs in pick_file_groups(&layout, &files, mode) {
        inputs.sort_by_key(|file| file.min_sequence);
        let writer = RunWriter::new(&layout, inputs[0].bucket.clone(), Level::ZERO, row_group_bytes);
        let mut writer = writer.with_first_sequence(inputs[0].min_sequence);
        entries.extend(inputs.iter().cloned().map(ManifestEntry::Delete));
        inputs.retain(|file| file.live_rows() > 0);
        let mut run_batches = FileReader::read_run(&Projection::all_columns(&layout), inputs, Pruning::ByKey);
        while let Some(run_batch) = run_batches.try_next().await? {
            writer.write(&run_batch.batch).await?;
        }
        let compacted =
            |file| ManifestEntry::Add(Arc::new(DataFile { is_compacted: true, ..Arc::unwrap_or_clone(file) }));
        entries.extend(writer.finish().await?.into_iter().map(compacted));
    }
    Ok(entries)
}

fn live_size(file: &DataFile) -> u64 {
    (u128::from(file.size) * file.live_rows() as u128 / file.rows.max(1) as u128) as u64
}

/// Chooses the sets of files to merge. If the bucket keeps its rows in arrival order, each set consists of adjacent
/// files.
fn pick_file_groups(layout: &Layout, files: &[Arc<DataFile>], mode: CompactionMode) -> Vec<Vec<Arc<DataFile>>> {
    let (mut files, target) = (files.to_vec(), layout.options.target_file_size);
    match layout.bucket_mode {
        BucketMode::Unbucketed => files.sort_by_key(|file| live_size(file)),
        _ => files.sort_by_key(|file| Reverse(file.min_sequence)),
    }
    match mode {
        CompactionMode::Due | CompactionMode::DueKeepingDeletes => due_file_groups(layout, files),
        // This mode is for buckets with expired records, or with files older than `compaction.optimization-interval`.
        // It does nothing for a table without a key.
        CompactionMode::Stale => Vec::new(),
        CompactionMode::Full => {
            // A file is rewritten if it has deleted rows, or still holds a column that the table has dropped.
            let needs_rewrite =
                |file: &Arc<DataFile>| file.deletion_vector.is_some() || layout.history.has_dropped_values(file);
            let groups = files.split(|file| !needs_rewrite(file) && file.size >= target / 4 * 3);
            groups.filter(|group| group.len() > 1 || group.iter().any(needs_rewrite)).map(<[_]>::to_vec).collect()
        }
    }
}

/// The sets of files that are due for compaction. Together they make at most about one file of the target size, since a
/// checkpoint waits for the compaction.
fn due_file_groups(layout: &Layout, mut files: Vec<Arc<DataFile>>) -> Vec<Vec<Arc<DataFile>>> {
    let target = layout.options.target_file_size;
    // Merge a prefix of `files`. The prefix ends with the last file that is no larger than all files before it
    // together. The file that holds a row then at least doubles in size with each rewrite, so no row is rewritten
    // often.
    let (mut merged_count, mut total) = (0, 0);
    for (index, size) in files.iter().map(|file| live_size(file)).enumerate() {
        if size >= target / 4 || total >= target {
            break;
        }
        if size <= total && index + 1 >= layout.options.compaction_min_files() {
            merged_count = index + 1;
        }
        total += size;
    }
    let mut remaining_bytes = target;
    let mostly_deleted =
        files.split_off(merged_count).into_iter().filter(|file| file.live_rows() * 2 < file.rows).take_while(|file| {
            let had_room = remaining_bytes > 0;
            remaining_bytes = remaining_bytes.saturating_sub(live_size(file));
            had_room
        });
    let mut sets = vec![files];
    match layout.bucket_mode {
        BucketMode::Unbucketed => sets[0].extend(mostly_deleted),
        _ => sets.extend(mostly_deleted.map(|file| vec![file])),
    }
    sets.into_iter().filter(|set| !set.is_empty()).collect()
}
