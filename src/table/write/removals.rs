//! Decides during a flush whether a delete removes its row, in tables where that depends on the row's sequence columns.
//!
//! With `sequence.field`, a delete that has only a key is given the sequence values of the row that it deletes. It
//! would otherwise rank below the row. With `partial-update.remove-record-on-sequence-group`, a delete that is too old
//! to remove the row is stored as the old row of an update. So every stored delete is known to cancel all versions
//! before it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::Array;

use super::FlushContext;
use super::lookup::PrimaryKeys;
use crate::changelog::{ChangeBatch, ColumnBuilder, Datum, RowKind};
use crate::error::Result;
use crate::table::Layout;

type SequenceValues = Vec<Datum<'static>>;

/// The deletes of a batch whose effect depends on the earlier versions of their keys.
pub fn undecided_deletes(layout: &Layout, batch: &ChangeBatch) -> impl Iterator<Item = usize> {
    let (engine, by_group) = (&layout.engine, layout.engine.removing_group_sequences().next().is_some());
    let is_unordered = |row: usize| {
        !engine.sequence_columns.is_empty()
            && engine.sequence_columns.iter().all(|column| batch.columns[*column].is_null(row))
    };
    let rows = if by_group || !engine.sequence_columns.is_empty() { 0..batch.rows() } else { 0..0 };
    rows.filter(move |row| batch.kinds[*row] == RowKind::Delete && (by_group || is_unordered(*row)))
}

/// Looks up the earlier versions of the undecided deletes, and gives each delete its final kind and sequence values.
pub async fn resolve_deletes(layout: &Arc<Layout>, context: &FlushContext, batches: &mut [ChangeBatch]) -> Result<()> {
    let undecided = batches
        .iter()
        .enumerate()
        .flat_map(|(index, batch)| undecided_deletes(layout, batch).map(move |row| (index, row)));
    let undecided = Vec::from_iter(undecided);
    if undecided.is_empty() {
        return Ok(());
    }
    let (engine, keys) = (&layout.engine, PrimaryKeys::new(layout, batches.iter().map(|batch| &batch.columns[..]))?);
    // The columns of `sequence.field` come first, and then those of each sequence group.
    let sequences =
        Vec::from_iter(std::iter::once(&engine.sequence_columns[..]).chain(engine.removing_group_sequences()));
    let stored = keys.look_up(&context.earlier_files, &undecided, &sequences.concat(), true).await?;
    let values = |columns: &[Arc<dyn Array>], row| -> Vec<SequenceValues> {
        sequences
            .iter()
            .map(|sequence| sequence.iter().map(|column| Datum::at(&columns[*column], row).into_owned()).collect())
            .collect()
    };
    let mut newest: HashMap<&[u8], Option<Vec<SequenceValues>>> =
        undecided.iter().map(|row_index| (keys.key_at(*row_index), None)).collect();
    for (key, (batch, row)) in &stored.positions {
        let mut found = stored.batches[*batch].1.columns().iter().map(|values| Datum::at(values, *row).into_owned());
        newest.insert(
            key,
            Some(sequences.iter().map(|sequence| found.by_ref().take(sequence.len()).collect()).collect()),
        );
    }

    for (index, batch) in batches.iter_mut().enumerate() {
        let mut sequence_builders = Vec::from_iter(
            engine
                .sequence_columns
                .iter()
                .map(|column| ColumnBuilder::new(&layout.schema.fields[*column].data_type, 0, 0)),
        );
        for row in 0..batch.rows() {
            let mut given = values(&batch.columns, row);
            if let Some(known) = newest.get_mut(keys.key_at((index, row))) {
                let known = known.get_or_insert_with(|| given.clone());
                batch.kinds[row] = resolve_row_kind(layout, batch.kinds[row], &mut given, known);
            }
            sequence_builders
                .iter_mut()
                .zip(&given[0])
                .try_for_each(|(builder, value)| builder.push(value).map(drop))?;
        }
        for (column, builder) in engine.sequence_columns.iter().zip(&mut sequence_builders) {
            batch.columns[*column] = builder.finish()?;
        }
    }
    Ok(())
}

/// Updates `known`, the newest sequence values of a key, with those `given` by one change. Returns the kind that the
/// change is stored with. In both slices, the first entry is for `sequence.field`, and each later entry is for a
/// sequence group through which a delete can remove the row.
fn resolve_row_kind(
    layout: &Layout,
    kind: RowKind,
    given: &mut [SequenceValues],
    known: &mut [SequenceValues],
) -> RowKind {
    let is_unset = |values: &SequenceValues| values.iter().all(Datum::is_null);
    if kind == RowKind::Delete && is_unset(&given[0]) {
        given[0] = known[0].clone();
    }
    if layout.engine.compare_sequence_fields(given[0].iter().zip(&known[0])).is_ge() {
        known[0] = given[0].clone();
    }
    let mut removes = false;
    for (given, known) in
        given.iter().zip(&mut *known).skip(1).filter(|(given, known)| !is_unset(given) && **given >= **known)
    {
        (*known, removes) = (given.clone(), true);
    }
    match kind {
        RowKind::Delete if removes => known[1..].clone_from_slice(&given[1..]),
        RowKind::Delete if given.len() > 1 => return RowKind::Before,
        _ => {}
    }
    kind
}
