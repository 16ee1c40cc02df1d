//! Compaction turns files into other files with the same rows. Paimon's universal compaction merges a bucket's newest
//! sorted runs when there are too many. In a table that [compacts at
//! checkpoints](super::Layout::compacts_at_checkpoints), compaction also masks the rows that new ones replace, and
//! writes the changelog.

mod batch;
mod changelog;
mod cluster;
mod convert;
mod materialize;
mod outcome;
mod pick;
mod record_expiry;
mod rewrite;
mod whole_table;

use std::sync::Arc;

pub use changelog::write_diff_changelog;
pub use cluster::{ClusterOrder, cluster};
pub use convert::{Conversion, combine_staged};
pub use materialize::Materialization;
pub use outcome::{CompactionResult, commit_compactions, commit_recorded_compaction};
pub use pick::{has_too_many_runs, is_collecting_batch, pick_compaction, run_count};
use tokio::sync::Semaphore;
pub use whole_table::{compact_buckets, compact_table, compact_uncommitted};

use super::Layout;
use super::format::{Bucket, DataFile, Level};
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::units::MIB;

/// A process gets one compaction thread for each multiple of this in its memory budget, up to its number of CPUs.
const MEMORY_PER_COMPACTION: usize = 256 * MIB;
/// A merge may read one sorted run for each multiple of this in the memory budget, but at least 6 and at most 12.
const MEMORY_PER_RUN: usize = 20 * MIB;
/// A compaction that reads less than this from an object store spends most of its time waiting for I/O. It therefore
/// takes only one share of a thread. Any other compaction takes a whole thread, which is [`SHARES_PER_THREAD`] shares.
const SMALL_COMPACTION_BYTES: u64 = MIB as u64;
const SHARES_PER_THREAD: u32 = 8;

/// How far to compact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompactionMode {
    /// Runs only the compactions that the table's options trigger.
    Due,
    /// Like `Due`, but keeps deletes. This is for a bucket whose older rows are elsewhere, or are still to come.
    DueKeepingDeletes,
    /// Compacts fully, but only the buckets that have expired records, or files older than
    /// `compaction.optimization-interval`.
    Stale,
    /// Compacts until each bucket is one run that holds no deleted row and no dropped column.
    Full,
}

/// Files of one bucket to merge into one run.
#[derive(Debug)]
pub struct Compaction {
    pub bucket: Bucket,
    pub(super) inputs: Vec<Arc<DataFile>>,
    /// The bucket's remaining, older files. This is empty if the output stays on level 0.
    older_files: Vec<Arc<DataFile>>,
    pub(super) output_level: Level,
    /// Whether the inputs include the oldest version of every key, so that no other file can hold an older one.
    includes_oldest: bool,
    /// This is false when uncommitted files are compacted, because the changelog of their rows is produced separately.
    writes_changelog: bool,
}

impl Compaction {
    /// How many of the [`RewriteResources::shares`] this compaction takes.
    pub fn shares(&self, layout: &Layout) -> u32 {
        let lookup_files = self.older_files.iter().filter(|_| layout.options.needs_lookup());
        let bytes: u64 = self.inputs.iter().chain(lookup_files).map(|file| file.size).sum();
        if bytes < SMALL_COMPACTION_BYTES && layout.folder.root.is_remote() { 1 } else { SHARES_PER_THREAD }
    }
}

/// The memory and the threads that rewrites share.
#[derive(Clone)]
pub struct RewriteResources {
    /// The size of the buffer in which one rewrite sorts rows.
    pub buffer_bytes: usize,
    /// The size of a Parquet row group. A merge holds one row group for each of its runs.
    pub row_group_bytes: usize,
    /// How many runs one merge may read at once.
    max_runs: usize,
    pub threads: usize,
    /// The total number of shares of all threads. A small compaction takes one share.
    pub shares: usize,
    free_shares: Arc<Semaphore>,
}

impl RewriteResources {
    /// The resources of a process whose whole memory budget is `memory`.
    pub fn for_memory_budget(memory: usize) -> Self {
        let threads =
            (memory / MEMORY_PER_COMPACTION).clamp(1, std::thread::available_parallelism().map_or(1, usize::from));
        let row_group_bytes = (memory / 128).clamp(MIB / 2, 64 * MIB);
        let shares = threads * SHARES_PER_THREAD as usize;
        let max_runs = (memory / MEMORY_PER_RUN).clamp(6, 12);
        Self {
            buffer_bytes: memory / 8,
            row_group_bytes,
            max_runs,
            threads,
            shares,
            free_shares: Arc::new(Semaphore::new(shares)),
        }
    }

    /// Runs `work` on a thread of its own, as soon as one is free.
    pub async fn run<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        self.run_with_shares(SHARES_PER_THREAD, work).await
    }

    async fn run_with_shares<T: Send + 'static>(
        &self,
        shares: u32,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let _held = self.free_shares.acquire_many(shares).await.map_err(Error::internal)?;
        Job::spawn(work).await
    }
}
