//! Merge-on-read: plans which files a scan needs, and merges their sorted runs by key.

mod conform;
mod file;
mod filter;
mod keys;
mod merge;
mod orc;
mod parquet;
mod row_width;
mod scan;
mod sections;

use std::sync::Arc;

pub(super) use self::parquet::stored_checksum;
use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Int8Type, SchemaRef};
pub(super) use file::{FileReader, Pruning, RunBatch};
pub use filter::{Condition, Filter};
pub(super) use keys::filter_on_keys_of;
pub(super) use merge::{Merge, MergeStep, drop_superseded_versions};
pub use scan::Scan;
pub(super) use sections::{Section, sections, sorted_runs};

use super::Layout;
use crate::changelog::{ChangeBatch, RowKind};
use crate::error::Result;

/// What to read from each file.
pub struct Projection {
    pub layout: Arc<Layout>,
    /// The columns that were asked for, followed by any that only the merge needs.
    pub columns: Vec<usize>,
    filter: Filter,
    /// Whether the columns outside the primary key may be left NULL.
    only_keys: bool,
    pub run_schema: SchemaRef,
}

impl Projection {
    pub fn new(layout: &Arc<Layout>, mut columns: Vec<usize>, filter: Filter) -> Self {
        for column in layout.engine.ordering_columns() {
            if !columns.contains(&column) {
                columns.push(column);
            }
        }
        Self { layout: layout.clone(), run_schema: layout.run_schema(&columns), columns, filter, only_keys: false }
    }

    pub fn all_columns(layout: &Arc<Layout>) -> Arc<Self> {
        Arc::new(Self::new(layout, layout.all_columns(), Filter::default()))
    }

    pub fn with_only_keys(self, only_keys: bool) -> Self {
        Self { only_keys, ..self }
    }

    /// The position of a table column in the batches that this projection reads.
    pub fn batch_position(&self, column: usize) -> Option<usize> {
        self.columns
            .iter()
            .position(|other| *other == column)
            .map(|position| self.layout.first_value_index() + position)
    }
}

/// The row kinds in a batch of a sorted run. Their column follows the key columns and the sequence numbers.
pub(super) fn row_kinds<'a>(layout: &Layout, batch: &'a RecordBatch) -> &'a [i8] {
    batch.column(layout.trimmed_key.len() + 1).as_primitive::<Int8Type>().values()
}

pub(super) fn without_deletes(layout: &Layout, batch: RecordBatch) -> Result<RecordBatch> {
    if !layout.has_key() || !row_kinds(layout, &batch).iter().any(|kind| RowKind::is_retraction(*kind)) {
        return Ok(batch);
    }
    let kept: BooleanArray = row_kinds(layout, &batch).iter().map(|kind| !RowKind::is_retraction(*kind)).collect();
    Ok(filter_record_batch(&batch, &kept)?)
}

/// Converts a batch of a sorted run to changes. The result has the first `column_count` table columns of the batch.
pub(super) fn to_change_batch(layout: &Layout, batch: &RecordBatch, column_count: usize) -> ChangeBatch {
    let kinds = match layout.has_key() {
        true => row_kinds(layout, batch).iter().map(|kind| RowKind::from_stored(*kind)).collect(),
        false => vec![RowKind::Insert; batch.num_rows()],
    };
    ChangeBatch::new(batch.columns()[layout.first_value_index()..][..column_count].to_vec(), kinds)
}
