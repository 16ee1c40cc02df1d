//! Turns changes in log order into sorted Parquet files.

mod absent;
mod assign;
mod buffer;
mod concatenate;
mod cross_partition;
mod dynamic;
mod file;
mod float_order;
mod locality;
mod lookup;
mod old_rows;
mod parts;
mod removals;
mod row_kinds;
mod run;
mod sort;
mod statistics;
mod upload;

use std::sync::Arc;

use arrow::array::{ArrayRef, Int8Array, Int64Array, RecordBatch};
pub use buffer::{FillContext, WriteBuffer};
pub(super) use concatenate::{concatenate, may_concatenate};
pub(super) use file::{KEY_FIELD_ID_BASE, PAGE_BYTES, ROWS_PER_PAGE};
pub use old_rows::add_old_images;
pub(super) use run::RunWriter;
pub(super) use upload::footer_checksum;

use super::format::DataFile;
use super::{Layout, Tree};
use crate::error::Result;

/// What a flush has to know about the table, besides its buffer.
#[derive(Default)]
pub struct FlushContext {
    /// The files of all changes before the buffer's, if the flush [needs them](WriteBuffer::needs_earlier_rows).
    pub earlier_files: Tree,
    pub input: FlushInput,
    pub row_group_bytes: usize,
    /// How many buckets may be written at once. Zero counts as one.
    pub threads: usize,
}

/// What kind of rows a flush writes.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum FlushInput {
    /// Changes from a log.
    #[default]
    Changes,
    /// Changes that were logged during a copy. The earlier version of a changed row may be missing, since the copy
    /// lacks the rows that were deleted while it ran.
    ChangesDuringCopy,
    /// Rows that are copied from a source. Each key occurs once.
    Copy,
    /// The table's own rows, which are being rewritten. Each key occurs once.
    Rewrite,
}

/// What a flush has written.
#[derive(Default)]
pub struct FlushResult {
    pub files: Tree,
    pub changelog: Vec<Arc<DataFile>>,
    /// Whether each key is still known to have had only one source row. See the module `old_rows`.
    pub has_distinct_keys: bool,
}

/// A batch of changes with their sequence numbers, ready to be written.
#[derive(Clone)]
pub(super) struct SequencedBatch {
    pub columns: Vec<ArrayRef>,
    pub kinds: Int8Array,
    pub sequences: Int64Array,
}

impl SequencedBatch {
    pub fn rows(&self) -> usize {
        self.kinds.len()
    }

    /// Returns these changes as a batch with the columns of a sorted run. The rows are not sorted yet.
    pub fn to_run_batch(&self, layout: &Layout) -> Result<RecordBatch> {
        let system: [ArrayRef; 2] = [Arc::new(self.sequences.clone()), Arc::new(self.kinds.clone())];
        let key_and_system = layout
            .trimmed_key
            .iter()
            .map(|column| self.columns[*column].clone())
            .chain(system)
            .take(layout.first_value_index());
        Ok(RecordBatch::try_new(
            layout.run_schema(&layout.all_columns()),
            key_and_system.chain(self.columns.clone()).collect(),
        )?)
    }
}
