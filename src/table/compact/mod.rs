//! Universal compaction: merges a bucket's newest sorted runs when there are too many.

mod convert;
mod pick;
mod rewrite;

pub use convert::{Conversion, Sizes};
pub use pick::{pick, run_count};
pub use rewrite::adopt;

use std::sync::Arc;

use super::format::{Bucket, DataFile, Level};

/// Files of one bucket to merge into one run.
#[derive(Debug)]
pub struct Compaction {
    pub bucket: Bucket,
    inputs: Vec<Arc<DataFile>>,
    output: Level,
    /// Only when no other file can hold an older version of a key.
    drop_deletes: bool,
}

impl Compaction {
    /// For a tree whose older rows are elsewhere, or still to come.
    pub fn keeping_deletes(self) -> Self {
        Self { drop_deletes: false, ..self }
    }
}
