//! Fills in the values that the log left out, from the row's previous version in the buffer or in the lake.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray};
use arrow::compute::{interleave, nullif};

use super::lookup::Identities;
use super::{Context, Input};
use crate::changelog::{ChangeBatch, RowKind};
use crate::error::{Error, Result};
use crate::table::engine::Place;
use crate::table::{Layout, MergeEngine};

const WHOLE_ROWS: &str = "have the source log whole rows (in Postgres, REPLICA IDENTITY FULL)";

#[derive(Clone, Copy)]
enum Origin {
    Buffer(Place),
    /// The stored row that has the key found at this place.
    Lake(Place),
    /// The row was deleted, as by a filter, and its values have not been seen since.
    Gone,
}

/// For each column with absent values, where each of them comes from.
type Origins = BTreeMap<usize, BTreeMap<Place, Origin>>;

pub async fn fill(layout: &Arc<Layout>, context: &Context, batches: &mut [ChangeBatch]) -> Result<()> {
    if !layout.has_key() || batches.iter().all(|batch| batch.absent.is_empty()) {
        return Ok(());
    }
    batches.iter_mut().try_for_each(|batch| skip_aggregates(layout, batch))?;
    let keys = Identities::new(layout, batches.iter().map(|batch| &batch.columns[..]))?;
    let origins = trace(batches, &keys, layout.engine.is_plain() && context.input != Input::ChangesBesideCopy);
    let in_lake = |origin: &Origin| if let Origin::Lake(place) = origin { Some(*place) } else { None };
    let wanted = Vec::from_iter(origins.values().flat_map(BTreeMap::values).filter_map(in_lake));
    let stored = keys.look_up(&context.earlier, &wanted, &Vec::from_iter(origins.keys().copied()), false).await?;
    let options = &layout.options;
    let mut left_null = BTreeSet::new();
    let buffered = batches.len();
    for (nth, (&column, origins)) in origins.iter().enumerate() {
        let from_lake = stored.batches.iter().map(|(_, batch)| batch.column(nth).clone());
        let arrays: Vec<ArrayRef> =
            batches.iter().map(|batch| batch.columns[column].clone()).chain(from_lake).collect();
        let arrays: Vec<&dyn Array> = arrays.iter().map(AsRef::as_ref).collect();
        for (index, batch) in batches.iter_mut().enumerate().filter(|(_, batch)| !batch.absent.is_empty()) {
            let mut places: Vec<Place> = (0..batch.rows()).map(|row| (index, row)).collect();
            for (&(_, row), origin) in origins.range((index, 0)..(index + 1, 0)) {
                places[row] = match *origin {
                    Origin::Buffer(place) => place,
                    Origin::Lake(old) if let Some((batch, row)) = stored.places.get(keys.at(old)) => {
                        (buffered + batch, *row)
                    }
                    _ if context.input == Input::ChangesBesideCopy => (index, row),
                    // A new copy would lose what the engine has merged.
                    _ if layout.engine.kind != MergeEngine::Deduplicate => {
                        left_null.insert(column);
                        (index, row)
                    }
                    _ => {
                        let may_have_expired = options.record_lifetime.or(options.partition_expiry.lifetime).is_some();
                        return Err(no_earlier_row(layout, column, may_have_expired));
                    }
                };
            }
            batch.columns[column] = interleave(&arrays, &places)?;
        }
    }
    for column in left_null {
        tracing::warn!("{}, so the value is NULL; {WHOLE_ROWS}", lack(layout, column));
    }
    Ok(())
}

/// Leaves in `absent` what has to be looked up. An unchanged value adds nothing to an aggregate, nor takes from it.
fn skip_aggregates(layout: &Layout, batch: &mut ChangeBatch) -> Result<()> {
    let mut unchanged: BTreeMap<usize, Vec<bool>> = BTreeMap::new();
    for absent in Vec::from_iter(
        batch.absent.extract_if(.., |it| layout.engine.accumulates(it.column) && it.old_key_row == it.row),
    ) {
        if let Some(old) = absent.row.checked_sub(1).filter(|old| batch.kinds[*old] == RowKind::Before) {
            unchanged.entry(absent.column).or_insert_with(|| vec![false; batch.kinds.len()])[old] = true;
        }
    }
    for (column, rows) in unchanged {
        batch.columns[column] = nullif(&batch.columns[column], &BooleanArray::from(rows))?;
    }
    Ok(())
}

/// Follows each absent value back through the buffer to the change that last gave it.
fn trace(batches: &[ChangeBatch], keys: &Identities, deletes_remove: bool) -> Origins {
    let mut origins = Origins::new();
    let mut last_written: HashMap<&[u8], Place> = HashMap::new();
    let mut deleted: HashMap<&[u8], Place> = HashMap::new();
    for (index, batch) in batches.iter().enumerate() {
        let mut pending = batch.absent.iter().peekable();
        for (row, kind) in batch.kinds.iter().enumerate() {
            while let Some(absent) = pending.next_if(|absent| absent.row == row) {
                let column = origins.entry(absent.column).or_default();
                let old = (index, absent.old_key_row);
                let origin = match last_written.get(keys.at(old)) {
                    _ if deleted.get(keys.at(old)).is_some_and(|delete| *delete != old) => Origin::Gone,
                    Some(place) => column.get(place).copied().unwrap_or(Origin::Buffer(*place)),
                    None => Origin::Lake(old),
                };
                column.insert((index, row), origin);
            }
            if !RowKind::retracts(*kind as i8) {
                last_written.insert(keys.at((index, row)), (index, row));
                deleted.remove(keys.at((index, row)));
            } else if *kind == RowKind::Delete && deletes_remove {
                deleted.entry(keys.at((index, row))).or_insert((index, row));
            }
        }
    }
    origins
}

fn lack(layout: &Layout, column: usize) -> String {
    let (table, column) = (&layout.folder.id, &layout.schema.fields[column].name);
    format!("an update of {table} leaves out the column {column}, and the lake has no earlier version of its row")
}

fn no_earlier_row(layout: &Layout, column: usize, may_have_expired: bool) -> Error {
    let why = if may_have_expired { ", which may have expired" } else { "" };
    Error::diverged(&layout.folder.id, format!("{}{why}", lack(layout, column)))
        .help(format!("{WHOLE_ROWS}, and sync into a new warehouse"))
}
