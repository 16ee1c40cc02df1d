//! Turns files into other files with the same rows. Universal compaction merges a bucket's newest sorted runs when
//! there are too many. Where the table [settles](super::Layout::settles), compaction also masks the rows that new ones
//! replace, and writes the changelog.

mod announce;
mod cluster;
mod convert;
mod lifetime;
mod outcome;
mod pick;
mod rewrite;
mod settle;

use std::sync::Arc;

pub use announce::difference;
pub use cluster::{Ordering, cluster};
pub use convert::{Conversion, adopt};
pub use outcome::Outcome;
pub use pick::{pick, run_count};
pub use settle::{flatten, settle};
use tokio::sync::Semaphore;

use super::format::{Bucket, DataFile, Level};
use crate::error::{Error, Result};
use crate::host::Job;
use crate::units::MIB;

const MEMORY_PER_COMPACTION: usize = 256 * MIB;

/// How far to compact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// As far as the options call for.
    Due,
    /// Fully, but only buckets that have expired records, or have not been for `compaction.optimization-interval`.
    Stale,
    /// Until each bucket is one run that holds nothing deleted.
    Full,
}

/// Files of one bucket to merge into one run.
#[derive(Debug)]
pub struct Compaction {
    pub bucket: Bucket,
    inputs: Vec<Arc<DataFile>>,
    /// The bucket's other files, if the result is to leave level 0.
    older: Vec<Arc<DataFile>>,
    output: Level,
    /// Whether no other file can hold an older version of a key.
    is_whole: bool,
    announces: bool,
}

impl Compaction {
    /// For a tree whose older rows are elsewhere, or still to come.
    pub fn keeping_deletes(self) -> Self {
        Self { is_whole: false, ..self }
    }
}

/// The memory and the threads that rewrites share.
#[derive(Clone)]
pub struct Resources {
    /// Of one rewrite that sorts.
    pub buffer_bytes: usize,
    /// A merge holds one row group for each of its runs.
    pub row_group_bytes: usize,
    pub threads: usize,
    slots: Arc<Semaphore>,
}

impl Resources {
    /// Within the budget of the whole process.
    pub fn of(memory: usize) -> Self {
        let threads =
            (memory / MEMORY_PER_COMPACTION).clamp(1, std::thread::available_parallelism().map_or(1, usize::from));
        let row_group_bytes = (memory / 128).clamp(MIB / 2, 64 * MIB);
        Self { buffer_bytes: memory / 8, row_group_bytes, threads, slots: Arc::new(Semaphore::new(threads)) }
    }

    /// Waits for a thread to be free.
    pub async fn run<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        let _slot = self.slots.acquire().await.map_err(Error::internal)?;
        Job::spawn(work).await
    }
}
