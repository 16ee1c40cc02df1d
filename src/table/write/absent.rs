//! Fills in *absent* values, which the log left out of a change (a batch's `unchanged_values`). They come from the
//! row's previous version in the buffer or in the lake.

use std::collections::{BTreeSet, HashMap};

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{interleave, nullif, take};

use super::FlushInput;
use super::lookup::{MatchedRows, PrimaryKeys};
use crate::changelog::{ChangeBatch, Datum, RowKind, UnchangedValue};
use crate::error::{Error, Result};
use crate::table::Layout;
use crate::table::engine::RowIndex;

pub const FULL_ROWS_HELP: &str = "have the source log whole rows (in Postgres, REPLICA IDENTITY FULL)";

/// The keys of a buffer are numbered from 0, in the order in which they first appear.
pub type KeyNumber = usize;

/// Where an absent value is to be found.
#[derive(Clone, Copy)]
enum ValueOrigin {
    Buffer(RowIndex),
    Lake(KeyNumber),
    /// The row was deleted, for example by a row filter, and its values have not been seen since.
    Deleted,
}

/// One row of the buffer.
#[derive(Clone, Copy)]
pub struct BufferRow {
    pub position: RowIndex,
    pub key: KeyNumber,
    /// The key of the stored row that this row takes values from. It differs from `key` if the row's key has changed.
    pub needed_key: Option<KeyNumber>,
}

/// The rows that have been read from the table into memory. They have only the [`AbsentValues::stored_columns`].
#[derive(Default)]
pub struct StoredRows {
    batches: Vec<RecordBatch>,
    pub positions: HashMap<KeyNumber, RowIndex>,
    pub bytes: usize,
}

/// The absent values of a buffer, each traced back to the change or the stored row that last set it.
pub struct AbsentValues<'a> {
    layout: &'a Layout,
    input: FlushInput,
    batches: &'a [ChangeBatch],
    key_numbers: HashMap<&'a [u8], KeyNumber>,
    /// For each key, one row that has it.
    pub key_positions: Vec<RowIndex>,
    /// For each batch, the origin of each of its absent values.
    origins: Vec<Vec<ValueOrigin>>,
    /// The columns that have to be read from the lake, in ascending order.
    pub stored_columns: Vec<usize>,
}

/// The last write of a key in the buffer, and the first delete after that write.
#[derive(Clone, Copy, Default)]
struct KeyHistory {
    written: Option<RowIndex>,
    deleted: Option<RowIndex>,
}

impl<'a> AbsentValues<'a> {
    /// Finds the origin of every absent value. The absent values of each batch must be sorted by row and column. Also
    /// returns all rows, in log order.
    pub fn trace(
        layout: &'a Layout,
        input: FlushInput,
        batches: &'a [ChangeBatch],
        keys: &'a PrimaryKeys,
    ) -> (Self, Vec<BufferRow>) {
        let (key_numbers, key_positions, origins, stored_columns) = Default::default();
        let mut traced = Self { layout, input, batches, key_numbers, key_positions, origins, stored_columns };
        let deletes_remove = layout.engine.is_last_change_wins() && input != FlushInput::ChangesDuringCopy;
        let (mut rows, mut histories, mut stored_columns) = (Vec::<BufferRow>::new(), Vec::new(), BTreeSet::new());
        for (index, batch) in batches.iter().enumerate() {
            traced.origins.push(Vec::with_capacity(batch.unchanged_values.len()));
            let (first_row, mut pending) = (rows.len(), batch.unchanged_values.iter().peekable());
            for (row, kind) in batch.kinds.iter().enumerate() {
                let (row_index, retracts) = ((index, row), RowKind::is_retraction(*kind as i8));
                let key = *traced.key_numbers.entry(keys.key_at(row_index)).or_insert_with(|| {
                    traced.key_positions.push(row_index);
                    histories.push(KeyHistory::default());
                    histories.len() - 1
                });
                rows.push(BufferRow { position: row_index, key, needed_key: None });
                while let Some(absent) = pending.next_if(|absent| absent.row == row) {
                    // An update that changes the key arrives as a delete and an insert, and `old_key_row` is that
                    // delete. It does not count in `was_deleted`, because the insert takes its values from the deleted
                    // row.
                    let old_key = rows[first_row + absent.old_key_row].key;
                    let KeyHistory { written, deleted } = histories[old_key];
                    let was_deleted = deleted.is_some_and(|delete| delete != (index, absent.old_key_row));
                    let origin = match written {
                        _ if was_deleted && (deletes_remove || retracts) => ValueOrigin::Deleted,
                        Some(written) => traced.origin_of(written, absent.column),
                        None => ValueOrigin::Lake(old_key),
                    };
                    if let ValueOrigin::Lake(stored) = origin {
                        rows[first_row + row].needed_key = Some(stored);
                        stored_columns
                            .extend((!is_unchanged_aggregate(layout, batch, absent)).then_some(absent.column));
                    }
                    traced.origins[index].push(origin);
                }
                if !retracts {
                    histories[key] = KeyHistory { written: Some(row_index), deleted: None };
                } else if *kind == RowKind::Delete {
                    histories[key].deleted.get_or_insert(row_index);
                }
            }
        }
        traced.stored_columns = stored_columns.into_iter().collect();
        (traced, rows)
    }

    /// Where an earlier row of the buffer gets its value of a column from.
    fn origin_of(&self, (batch, row): RowIndex, column: usize) -> ValueOrigin {
        let found = self.batches[batch]
            .unchanged_values
            .binary_search_by_key(&(row, column), |absent| (absent.row, absent.column));
        found.map_or(ValueOrigin::Buffer((batch, row)), |nth| self.origins[batch][nth])
    }

    /// Adds the rows that a search has found to `stored`.
    pub fn store_matches(&self, matched: MatchedRows, stored: &mut StoredRows) {
        let numbered =
            matched.keys.iter().enumerate().filter_map(|(row, key)| Some((*self.key_numbers.get(key)?, row)));
        let batch = stored.batches.len();
        stored.positions.extend(numbered.map(|(key, row)| (key, (batch, row))));
        stored.bytes += matched.values.get_array_memory_size();
        stored.batches.push(matched.values);
    }

    /// Returns the columns of a row that must be filled, each with the row that has its value. The batches of `stored`
    /// are numbered after the batches of the buffer.
    fn fill_sources(
        &self,
        (index, row): RowIndex,
        stored: &StoredRows,
    ) -> impl Iterator<Item = Result<(usize, RowIndex)>> {
        let batch = &self.batches[index];
        let first = batch.unchanged_values.partition_point(|absent| absent.row < row);
        let absent_in_row = batch.unchanged_values[first..].iter().take_while(move |absent| absent.row == row);
        // An old row that the lake never had has nothing to retract.
        let may_be_missing =
            self.input == FlushInput::ChangesDuringCopy || RowKind::is_retraction(batch.kinds[row] as i8);
        absent_in_row.zip(&self.origins[index][first..]).filter_map(move |(absent, origin)| {
            let source = match origin {
                ValueOrigin::Buffer(row_index) => Some(*row_index),
                ValueOrigin::Lake(key) => {
                    stored.positions.get(key).map(|(batch, row)| (self.batches.len() + batch, *row))
                }
                ValueOrigin::Deleted => None,
            };
            match source {
                Some(source) => {
                    (!is_unchanged_aggregate(self.layout, batch, absent)).then_some(Ok((absent.column, source)))
                }
                None => (!may_be_missing).then(|| Err(missing_row_error(self.layout, absent.column))),
            }
        })
    }

    /// A column of a batch of the buffer, or of one of `stored`.
    fn array<'s>(&'s self, batch: usize, column: usize, stored: &'s StoredRows) -> Option<&'s dyn Array> {
        Some(match batch.checked_sub(self.batches.len()) {
            None => self.batches[batch].columns[column].as_ref(),
            Some(nth) => stored.batches.get(nth)?.column(self.stored_columns.binary_search(&column).ok()?).as_ref(),
        })
    }

    /// The number of bytes by which a row grows when its absent values are filled in.
    pub fn added_bytes(&self, row_index: RowIndex, stored: &StoredRows) -> Result<usize> {
        let bytes = |(column, (batch, row)): (usize, RowIndex)| {
            self.array(batch, column, stored).map_or(0, |array| bytes_of(&Datum::at_nested(array, row)))
        };
        self.fill_sources(row_index, stored).map(|source| source.map(bytes)).sum()
    }

    /// Returns `rows` with their absent values filled in. The rows must all belong to one batch, and be in log order.
    pub fn fill_rows(&self, rows: &[BufferRow], stored: &StoredRows) -> Result<ChangeBatch> {
        let batch = &self.batches[rows[0].position.0];
        let mut sources: Vec<Option<Vec<RowIndex>>> = vec![None; batch.columns.len()];
        for (nth, row) in rows.iter().enumerate() {
            for source in self.fill_sources(row.position, stored) {
                let (column, source) = source?;
                sources[column].get_or_insert_with(|| rows.iter().map(|row| row.position).collect())[nth] = source;
            }
        }
        let chosen = UInt32Array::from_iter_values(rows.iter().map(|row| row.position.1 as u32));
        let fill = |(column, sources): (usize, &Option<Vec<RowIndex>>)| -> Result<ArrayRef> {
            Ok(match sources {
                Some(sources) => {
                    let arrays = Vec::from_iter((0..).map_while(|batch| self.array(batch, column, stored)));
                    interleave(&arrays, sources)?
                }
                None if rows.len() == batch.rows() => batch.columns[column].clone(),
                None => take(&batch.columns[column], &chosen, None)?,
            })
        };
        let columns = sources.iter().enumerate().map(fill).collect::<Result<_>>()?;
        Ok(ChangeBatch::new(columns, rows.iter().map(|row| batch.kinds[row.position.1]).collect()))
    }
}

/// Whether the absent value is an unchanged one of an aggregated column. The aggregate has it already, so it stays NULL
/// in the new row.
fn is_unchanged_aggregate(layout: &Layout, batch: &ChangeBatch, absent: &UnchangedValue) -> bool {
    layout.engine.accumulates(absent.column)
        && absent.old_key_row == absent.row
        && !RowKind::is_retraction(batch.kinds[absent.row] as i8)
}

/// If an update leaves an aggregated column unchanged, this sets the column to NULL in the update's old row, so that
/// nothing is retracted either. This function also sorts the batch's absent values.
pub fn skip_unchanged_aggregates(layout: &Layout, batch: &mut ChangeBatch) -> Result<()> {
    batch.unchanged_values.sort_unstable_by_key(|absent| (absent.row, absent.column));
    batch.unchanged_values.dedup_by_key(|absent| (absent.row, absent.column));
    let mut skipped: HashMap<usize, Vec<bool>> = HashMap::new();
    for absent in batch.unchanged_values.iter().filter(|absent| is_unchanged_aggregate(layout, batch, absent)) {
        if let Some(old) = absent.row.checked_sub(1).filter(|old| batch.kinds[*old] == RowKind::Before) {
            skipped.entry(absent.column).or_insert_with(|| vec![false; batch.rows()])[old] = true;
        }
    }
    for (column, rows) in skipped {
        batch.unchanged_values.retain(|absent| absent.column != column || !rows[absent.row]);
        batch.columns[column] = nullif(&batch.columns[column], &BooleanArray::from(rows))?;
    }
    Ok(())
}

fn bytes_of(value: &Datum) -> usize {
    size_of::<i64>()
        + match value {
            Datum::Text(text) => text.len(),
            Datum::Bytes(bytes) => bytes.len(),
            Datum::List(items) => items.iter().map(bytes_of).sum(),
            _ => 0,
        }
}

fn missing_row_error(layout: &Layout, column: usize) -> Error {
    let (table, column, options) = (&layout.folder.id, &layout.schema.fields[column].name, &layout.options);
    let may_have_expired = options.record_lifetime.or(options.partition_expiry.lifetime).is_some();
    let why = if may_have_expired { ", which may have expired" } else { "" };
    let cause =
        format!("an update of {table} leaves out the column {column}, and the lake has no earlier version of its row");
    Error::diverged(table, cause + why).help(format!("{FULL_ROWS_HELP}, and sync into a new warehouse"))
}
