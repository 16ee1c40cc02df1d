//! Supplies the old row that an aggregate has to retract, where the log has only the new row or the key.
//!
//! As long as each key of the table has had only one source row, the keys are called *distinct*, and the stored row
//! *is* the old row. Each flush checks for an insert under a key that already has a row. After such an insert, the keys
//! are no longer distinct. A stored row is then a total, which does not show how much one source row has contributed.

use std::collections::HashMap;

use arrow::array::{Array, BooleanArray, UInt32Array};
use arrow::compute::{nullif, take_arrays};

use super::absent::FULL_ROWS_HELP;
use super::lookup::PrimaryKeys;
use crate::changelog::{ChangeBatch, Datum, OldRowCompleteness, RowKind, UnchangedValue};
use crate::error::{Error, Result};
use crate::table::{AggregateFunction, Layout, Tree};

/// Puts a placeholder for the old row before each update that lacks one, if the table has to retract old rows. This
/// must come before the rows are numbered. The placeholder repeats the new row, until the flush replaces its values.
pub fn add_old_images(layout: &Layout, batch: ChangeBatch) -> Result<ChangeBatch> {
    let lacks_old_image =
        |row: usize| batch.kinds[row] == RowKind::Update && (row == 0 || batch.kinds[row - 1] != RowKind::Before);
    if batch.log_metadata.old_rows == OldRowCompleteness::Whole
        || !layout.retracts_updates()
        || !(0..batch.rows()).any(lacks_old_image)
    {
        return Ok(batch);
    }
    let (mut source_rows, mut kinds, mut new_rows) = (Vec::new(), Vec::new(), Vec::new());
    for (row, kind) in batch.kinds.iter().enumerate() {
        kinds.extend(lacks_old_image(row).then_some(RowKind::Before));
        new_rows.push(kinds.len());
        kinds.push(*kind);
        source_rows.resize(kinds.len(), row as u32);
    }
    let mut completed = ChangeBatch::new(take_arrays(&batch.columns, &UInt32Array::from(source_rows), None)?, kinds);
    // `old_key_row` is the row of the batch that holds the key from before the update.
    for absent in &batch.unchanged_values {
        let (row, column) = (new_rows[absent.row], absent.column);
        completed.unchanged_values.push(UnchangedValue { row, column, old_key_row: new_rows[absent.old_key_row] });
        if lacks_old_image(absent.row) {
            completed.unchanged_values.push(UnchangedValue { row: row - 1, column, old_key_row: row - 1 });
        }
    }
    completed.unchanged_values.sort_by_key(|absent| absent.row);
    completed.log_metadata.old_rows = OldRowCompleteness::Partial;
    Ok(completed)
}

/// Whether the keys are still distinct after these changes, given that they are distinct in `earlier`.
pub async fn keys_stay_distinct(
    layout: &Layout,
    earlier: &Tree,
    batches: &[ChangeBatch],
    keys: &PrimaryKeys,
) -> Result<bool> {
    let (mut has_row, mut first_inserts) = (HashMap::new(), Vec::new());
    for (index, batch) in batches.iter().enumerate() {
        for (row, kind) in batch.kinds.iter().enumerate() {
            match (has_row.insert(keys.key_at((index, row)), !RowKind::is_retraction(*kind as i8)), kind) {
                (Some(true), RowKind::Insert) => return Ok(false),
                (None, RowKind::Insert) => first_inserts.push((index, row)),
                _ => {}
            }
        }
    }
    // A deleted row stays in the table, with all of its values retracted. An insert under its key keeps the keys
    // distinct.
    let columns =
        Vec::from_iter(layout.all_columns().into_iter().filter(|column| layout.engine.retracts_column(*column)));
    // `false` leaves out the keys whose last stored record is a delete.
    let mut search = keys.search(earlier, &first_inserts, &columns, false)?;
    while let Some(matched) = search.next().await? {
        for (column, values) in columns.iter().zip(matched.values.columns()) {
            let is_fully_retracted = |value: Datum| match layout.engine.function_of(*column) {
                Some(AggregateFunction::Product) => {
                    [Datum::Null, Datum::Integer(1), Datum::float(1.0)].contains(&value)
                }
                _ => is_zero_or_empty(&value),
            };
            if !(0..values.len()).all(|row| is_fully_retracted(Datum::at_nested(values, row))) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Marks the values of incomplete old rows as absent, so that they are filled in like any others.
pub fn mark_incomplete(layout: &Layout, batch: &mut ChangeBatch, has_distinct_keys: bool) -> Result<()> {
    // If the log itself leaves an aggregated value out of an old row, the value is unchanged, and is not retracted.
    batch.unchanged_values.retain(|absent| {
        !RowKind::is_retraction(batch.kinds[absent.row] as i8) || !layout.engine.accumulates(absent.column)
    });
    let (of_updates, of_deletes) = (layout.retracts_updates(), layout.retracts_deletes());
    if batch.log_metadata.old_rows == OldRowCompleteness::Whole || !(of_updates || of_deletes) {
        return Ok(());
    }
    let columns =
        Vec::from_iter(layout.all_columns().into_iter().filter(|column| !layout.primary_key.contains(column)));
    // Debezium sends zeros and empty text for the NOT NULL columns that it does not know. These may be true values, so
    // they count as unknown only where the stored row can replace them. In a `count` column, each NULL has already been
    // turned into a zero.
    let is_unknown = |column: usize, row: usize| {
        let counts =
            layout.options.columns.get(&layout.schema.fields[column].name).is_some_and(|options| options.is_count);
        let value = Datum::at_nested(&batch.columns[column], row);
        if has_distinct_keys || counts { is_zero_or_empty(&value) } else { value.is_null() }
    };
    let is_partial = batch.log_metadata.old_rows == OldRowCompleteness::Partial;
    let is_incomplete = |(row, kind): (usize, &RowKind)| match kind {
        RowKind::Before => of_updates && is_partial,
        RowKind::Delete => of_deletes && (is_partial || columns.iter().all(|column| is_unknown(*column, row))),
        RowKind::Insert | RowKind::Update => false,
    };
    let incomplete = Vec::from_iter(batch.kinds.iter().enumerate().map(is_incomplete));
    if !incomplete.contains(&true) {
        return Ok(());
    } else if !has_distinct_keys {
        return Err(missing_old_row_error(layout));
    }
    for column in columns {
        // The old row of an update keeps the values that put it in the same partition and at the same rank as the new
        // row.
        let is_kept = |row: usize| layout.engine.is_key_or_sequence(column) && batch.kinds[row] == RowKind::Before;
        let replaced = BooleanArray::from_iter((0..batch.rows()).map(|row| incomplete[row] && !is_kept(row)));
        batch.unchanged_values.extend(replaced.values().set_indices().map(|row| UnchangedValue {
            row,
            column,
            old_key_row: row,
        }));
        if !layout.engine.is_key_or_sequence(column) {
            batch.columns[column] = nullif(&batch.columns[column], &replaced)?;
        }
    }
    Ok(())
}

fn is_zero_or_empty(value: &Datum) -> bool {
    match value {
        Datum::Null | Datum::Boolean(false) | Datum::Integer(0) | Datum::Decimal(0) => true,
        Datum::Boolean(true) | Datum::Integer(_) | Datum::Decimal(_) => false,
        Datum::Float(number) => number.0 == 0.0,
        Datum::Text(text) => text.is_empty(),
        Datum::Bytes(bytes) => bytes.is_empty(),
        Datum::List(items) => items.is_empty(),
    }
}

fn missing_old_row_error(layout: &Layout) -> Error {
    let table = &layout.folder.id;
    let cause = format!(
        "an update or a delete of {table} lacks its old row, which the merge engine needs to retract it from a \
         merged row that may include other rows"
    );
    Error::diverged(table, cause).help(format!(
        "{FULL_ROWS_HELP}, and sync into a new warehouse; or set ignore-delete=true, to count every new row and \
         retract nothing"
    ))
}
