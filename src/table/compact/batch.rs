//! Decides when a bucket's level-0 files are few or small enough to be compacted together, as a *batch*.
//!
//! Universal compaction keeps only a few runs. If each checkpoint adds a small file, it therefore writes the newest rows
//! again at almost every checkpoint, and each of those files stays for as long as its snapshot. A batch counts as one
//! run, so that its rows are written again only once for the whole batch.
//!
//! A backlog of changes has the same problem with larger files. Those form a batch too, but only of as many files as a
//! merge may read at once.

use std::sync::Arc;
use std::time::Duration;

use super::RewriteResources;
use crate::table::Layout;
use crate::table::format::{DataFile, Level};
use crate::units::MIB;

const MAX_FILES: usize = 64;
/// A batch with more bytes than this is limited to the number of runs that a merge may read.
const SMALL_BATCH_BYTES: u64 = 4 * MIB as u64;
/// A batch is complete once the bucket's older files are only this many times as large.
const MIN_RATIO_OF_OLDER_BYTES: u64 = 4;
/// Readers open each file of a batch, so a table that has stopped changing should not keep one.
const MAX_AGE: Duration = Duration::from_secs(600);
/// A merge needs a decoder for each column of each file that it does not read in one piece. It may have this many for
/// each run that it may read at once.
const COLUMNS_PER_RUN: usize = 80;
/// A user who sets one of these has chosen how many runs a bucket may have.
const RUN_LIMIT_OPTIONS: [&str; 2] = ["num-sorted-run.compaction-trigger", "num-sorted-run.stop-trigger"];

#[derive(Clone, Copy)]
pub struct Batch {
    files: usize,
    /// Whether the batch should get no more files.
    pub is_complete: bool,
    /// Whether a merge needs about as little memory for all of the files as for one large run.
    pub is_small: bool,
}

impl Batch {
    /// Returns the batch that the level-0 files among a bucket's `files` form, if they do.
    pub fn among(layout: &Layout, files: &[Arc<DataFile>], resources: &RewriteResources) -> Option<Self> {
        if layout.compacts_at_checkpoints()
            || RUN_LIMIT_OPTIONS.iter().any(|key| layout.schema.options.contains_key(*key))
        {
            return None;
        }
        let (new, older): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.level == Level::ZERO);
        let [bytes, older_bytes] = [&new, &older].map(|files| files.iter().map(|file| file.size).sum::<u64>());
        let columns = layout.first_value_index() + layout.schema.fields.len();
        let max_files = MAX_FILES.min(resources.max_runs * COLUMNS_PER_RUN / columns);
        let max_bytes = older_bytes / MIN_RATIO_OF_OLDER_BYTES;
        let age = layout.folder.env.now().since(new.iter().map(|file| file.created).min()?);
        let is_full = new.len() >= max_files || bytes >= max_bytes;
        let is_full_of_large_files = bytes >= SMALL_BATCH_BYTES && new.len() >= resources.max_runs * 2 / 3;

        // The last file takes a batch past its limits, and more files may arrive before its compaction has ended. So the
        // files remain a batch up to these wider limits.
        let is_small = bytes <= 2 * SMALL_BATCH_BYTES;
        let is_within_limits = new.len() <= max_files + max_files / 4 && bytes <= 2 * max_bytes;
        (is_within_limits && (is_small || new.len() <= resources.max_runs)).then_some(Self {
            files: new.len(),
            is_complete: is_full || is_full_of_large_files || age >= MAX_AGE,
            is_small,
        })
    }

    /// How many runs the batch has beyond the one that it counts as.
    pub fn uncounted_runs(self) -> usize {
        self.files - 1
    }
}
