//! Merge-on-read: plans which files a scan needs, and merges their sorted runs by key.

mod conform;
mod file;
mod filter;
mod keys;
mod merge;
mod orc;
mod parquet;
mod scan;
mod sections;

use std::sync::Arc;

pub(super) use self::parquet::stored_checksum;
use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Int8Type, SchemaRef};
pub(super) use file::{FileReader, Piece, Pruning};
pub use filter::{Condition, Filter};
pub(super) use keys::filter_on_keys_of;
pub(super) use merge::{Merge, Step, keep_current};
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

    pub fn everything(layout: &Arc<Layout>) -> Arc<Self> {
        Arc::new(Self::new(layout, layout.all_columns(), Filter::default()))
    }

    pub fn with_only_keys(self, only_keys: bool) -> Self {
        Self { only_keys, ..self }
    }

    /// The position of a table column in the batches that this projection reads.
    pub fn place_of(&self, column: usize) -> Option<usize> {
        self.columns.iter().position(|other| *other == column).map(|position| self.layout.first_value() + position)
    }
}

/// The row kinds in a batch of a sorted run.
pub(super) fn kinds<'a>(layout: &Layout, batch: &'a RecordBatch) -> &'a [i8] {
    batch.column(layout.key.len() + 1).as_primitive::<Int8Type>().values()
}

pub(super) fn without_deletes(layout: &Layout, batch: RecordBatch) -> Result<RecordBatch> {
    if !layout.has_key() || !kinds(layout, &batch).iter().any(|kind| RowKind::retracts(*kind)) {
        return Ok(batch);
    }
    let kept: BooleanArray = kinds(layout, &batch).iter().map(|kind| !RowKind::retracts(*kind)).collect();
    Ok(filter_record_batch(&batch, &kept)?)
}

/// Converts a batch of a sorted run to changes. The result has the first `width` table columns of the batch.
pub(super) fn changes_in(layout: &Layout, batch: &RecordBatch, width: usize) -> ChangeBatch {
    let kinds = match layout.has_key() {
        true => kinds(layout, batch).iter().map(|kind| RowKind::of_stored(*kind)).collect(),
        false => vec![RowKind::Insert; batch.num_rows()],
    };
    ChangeBatch::new(batch.columns()[layout.first_value()..][..width].to_vec(), kinds)
}
