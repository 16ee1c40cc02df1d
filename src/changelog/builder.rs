//! Builds change batches by appending decoded values directly to Arrow builders.

use arrow::array::{Array, ArrayRef};

use super::{
    ChangeBatch, ColumnBuilder, DataType, Datum, LogMetadata, OldRowCompleteness, RowKind, TableSchema, UnchangedValue,
};
use crate::error::{Error, Result};
use crate::units::MIB;

const FULL_BATCH_BYTES: usize = 2 * MIB;

/// Builds a [`ChangeBatch`]. To add a row, call `push` once for each column, and then `end_row`.
pub struct BatchBuilder {
    types: Vec<DataType>,
    columns: Vec<ColumnBuilder>,
    kinds: Vec<RowKind>,
    unchanged_values: Vec<UnchangedValue>,
    log_metadata: LogMetadata,
    /// The commit time to record for the rows that follow. `None` if the batches need no commit times.
    pub commit_millis: Option<i64>,
    bytes: usize,
}

impl BatchBuilder {
    /// Creates a builder without reserving memory, because a database can have thousands of tables that rarely change.
    pub fn new(schema: &TableSchema) -> Self {
        let types: Vec<DataType> = schema.columns.iter().map(|column| column.data_type.clone()).collect();
        let columns = types.iter().map(|data_type| ColumnBuilder::new(data_type, 0, 0)).collect();
        Self {
            types,
            columns,
            kinds: Vec::new(),
            unchanged_values: Vec::new(),
            log_metadata: empty_log_metadata(),
            commit_millis: None,
            bytes: 0,
        }
    }

    #[inline(always)]
    pub fn push(&mut self, column: usize, value: &Datum) -> Result<()> {
        self.bytes += self.columns[column].push(value)?;
        Ok(())
    }

    /// Pushes a value that the log left out because it did not change. `key_changed` says that the previous row was the
    /// delete of this row's old key.
    pub fn push_unchanged(&mut self, column: usize, key_changed: bool) -> Result<()> {
        let row = self.kinds.len();
        self.unchanged_values.push(UnchangedValue { row, column, old_key_row: row.saturating_sub(key_changed.into()) });
        self.push(column, &Datum::Null)
    }

    /// Ends the current row. If the row is a delete or the old row of an update, it counts as
    /// [`OldRowCompleteness::Partial`].
    #[inline]
    pub fn end_row(&mut self, kind: RowKind) {
        self.end_row_with(kind, OldRowCompleteness::Partial)
    }

    /// Ends the current row. If the row is a delete or the old row of an update, `old_row` says whether it has all of
    /// its values.
    #[inline]
    pub fn end_row_with(&mut self, kind: RowKind, old_row: OldRowCompleteness) {
        let completeness = match kind {
            RowKind::Before | RowKind::Delete => old_row,
            RowKind::Update if self.kinds.last() != Some(&RowKind::Before) => OldRowCompleteness::Partial,
            RowKind::Insert | RowKind::Update => OldRowCompleteness::Whole,
        };
        if completeness != OldRowCompleteness::Whole && self.log_metadata.old_rows != OldRowCompleteness::Partial {
            self.log_metadata.old_rows = completeness;
        }
        self.log_metadata.commit_millis.extend(self.commit_millis);
        self.kinds.push(kind);
    }

    /// How many rows have been ended.
    pub fn rows(&self) -> usize {
        self.kinds.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_full(&self) -> bool {
        self.kinds.len() >= 8192 || self.bytes >= FULL_BATCH_BYTES
    }

    /// Returns the rows so far as a batch, and empties the builder. Returns `None` if there are no rows.
    pub fn finish(&mut self) -> Result<Option<ChangeBatch>> {
        if self.kinds.is_empty() {
            return Ok(None);
        }
        // A full batch is likely to be followed by another. Reserving its memory now avoids copying as the buffers
        // grow.
        let expects_more = self.is_full() && self.bytes < 2 * FULL_BATCH_BYTES;
        self.bytes = 0;
        let mut columns = self.columns.iter_mut().map(ColumnBuilder::finish).collect::<Result<Vec<_>>>()?;
        if columns.iter().any(|column| column.len() != self.kinds.len()) {
            return Err(Error::internal("a row was left half built"));
        }
        for ((array, builder), data_type) in columns.iter_mut().zip(&mut self.columns).zip(&self.types) {
            let (rows, bytes) = (array.len(), array.to_data().get_slice_memory_size()?);
            if expects_more {
                *builder = ColumnBuilder::new(data_type, rows + rows / 16, bytes + bytes / 16);
            }
            // Batches wait in the write buffer, where spare capacity counts against the budget.
            if array.get_buffer_memory_size() > bytes + bytes / 2 {
                array.shrink_to_fit();
            }
        }
        Ok(Some(ChangeBatch {
            columns,
            kinds: std::mem::take(&mut self.kinds),
            unchanged_values: std::mem::take(&mut self.unchanged_values),
            log_metadata: std::mem::replace(&mut self.log_metadata, empty_log_metadata()),
        }))
    }
}

fn empty_log_metadata() -> LogMetadata {
    LogMetadata { commit_millis: Vec::new(), old_rows: OldRowCompleteness::Whole }
}

/// Returns an array that holds `value` in each of its rows.
pub fn constant_array(value: &Datum, data_type: &DataType, rows: usize) -> Result<ArrayRef> {
    let mut builder = ColumnBuilder::new(data_type, rows, 0);
    (0..rows).try_for_each(|_| builder.push(value).map(drop))?;
    builder.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_complete_old_row_decides_for_the_batch() {
        use OldRowCompleteness::{Partial, Unknown, Whole};
        use RowKind::{Before, Delete, Insert, Update};
        let mut builder = BatchBuilder::new(&TableSchema::default());
        for (rows, expected) in [
            (&[(Insert, Partial), (Update, Whole)][..], Partial),
            (&[(Insert, Partial), (Before, Whole), (Update, Partial), (Delete, Whole)], Whole),
            (&[(Delete, Unknown), (Delete, Whole)], Unknown),
            (&[(Delete, Partial), (Delete, Unknown)], Partial),
        ] {
            rows.iter().for_each(|(kind, old_row)| builder.end_row_with(*kind, *old_row));
            assert_eq!(builder.finish().unwrap().unwrap().log_metadata.old_rows, expected);
        }
    }
}
