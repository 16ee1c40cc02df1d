//! Fills in the values that the log left out, from the row's previous version in the buffer or in the lake.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, interleave};
use arrow::row::Rows;
use futures::TryStreamExt;

use crate::changelog::{ChangeBatch, Datum, RowKind};
use crate::error::{Error, Result};
use crate::table::read::{Condition, Filter, Scan};
use crate::table::{Layout, Tree};

/// Where absent values come from.
#[derive(Default)]
pub struct Earlier {
    /// The files of all changes before the buffer's.
    pub files: Tree,
    /// A copy lacks the rows that were deleted while it ran. Their absent values do not matter, as the delete follows.
    pub may_lack_rows: bool,
}

/// A batch of the buffer, and a row in it.
type Place = (usize, usize);

#[derive(Clone, Copy)]
enum Origin {
    Buffer(Place),
    /// The stored row that has the key found at this place.
    Lake(Place),
}

/// For each column with absent values, where each of them comes from.
type Origins = BTreeMap<usize, BTreeMap<Place, Origin>>;

pub async fn fill(layout: &Arc<Layout>, earlier: &Earlier, batches: &mut [ChangeBatch], keys: &[Rows]) -> Result<()> {
    let origins = trace(batches, keys);
    let in_lake = |origin: &Origin| if let Origin::Lake(place) = origin { Some(*place) } else { None };
    let wanted: HashSet<Place> = origins.values().flat_map(BTreeMap::values).filter_map(in_lake).collect();
    let stored = look_up(layout, &earlier.files, origins.keys().copied().collect(), batches, keys, &wanted).await?;
    let mut stored_places = HashMap::new();
    for (index, batch) in stored.iter().enumerate() {
        for (row, key) in layout.sortable(&batch.columns()[..layout.key.len()])?.iter().enumerate() {
            stored_places.insert(key.data().to_vec(), (batches.len() + index, row));
        }
    }

    for (nth, (&column, origins)) in origins.iter().enumerate() {
        let buffered = batches.iter().map(|batch| batch.columns[column].clone());
        let arrays: Vec<ArrayRef> =
            buffered.chain(stored.iter().map(|it| it.column(layout.first_value() + nth).clone())).collect();
        let arrays: Vec<&dyn Array> = arrays.iter().map(AsRef::as_ref).collect();
        for (index, batch) in batches.iter_mut().enumerate().filter(|(_, batch)| !batch.absent.is_empty()) {
            let mut places: Vec<Place> = (0..batch.rows()).map(|row| (index, row)).collect();
            for (&(_, row), origin) in origins.range((index, 0)..(index + 1, 0)) {
                places[row] = match *origin {
                    Origin::Buffer(place) => place,
                    Origin::Lake((batch, old)) => match stored_places.get(keys[batch].row(old).data()) {
                        Some(place) => *place,
                        None if earlier.may_lack_rows => (index, row),
                        None => return Err(no_earlier_row(layout, column)),
                    },
                };
            }
            batch.columns[column] = interleave(&arrays, &places)?;
        }
    }
    Ok(())
}

/// Follows each absent value back through the buffer to the change that last gave it.
fn trace(batches: &[ChangeBatch], keys: &[Rows]) -> Origins {
    let mut origins = Origins::new();
    let mut last_written: HashMap<&[u8], Place> = HashMap::new();
    for (index, (batch, keys)) in batches.iter().zip(keys).enumerate() {
        let mut pending = batch.absent.iter().peekable();
        for (row, kind) in batch.kinds.iter().enumerate() {
            while let Some(absent) = pending.next_if(|absent| absent.row == row) {
                let column = origins.entry(absent.column).or_default();
                let origin = match last_written.get(keys.row(absent.old_key_row).data()) {
                    Some(place) => column.get(place).copied().unwrap_or(Origin::Buffer(*place)),
                    None => Origin::Lake((index, absent.old_key_row)),
                };
                column.insert((index, row), origin);
            }
            if *kind != RowKind::Delete {
                last_written.insert(keys.row(row).data(), (index, row));
            }
        }
    }
    origins
}

/// The stored rows that have the keys at the `wanted` places.
async fn look_up(
    layout: &Arc<Layout>,
    earlier: &Tree,
    columns: Vec<usize>,
    batches: &[ChangeBatch],
    keys: &[Rows],
    wanted: &HashSet<Place>,
) -> Result<Vec<RecordBatch>> {
    let conditions = layout.key.iter().map(|&column| {
        let values = wanted.iter().map(|&(batch, row)| Datum::at(&batches[batch].columns[column], row).into_owned());
        (column, Condition::one_of(values.collect()))
    });
    let mut candidates = Scan::plan(layout, earlier, columns, Filter(conditions.collect()))?.keyed_rows();
    let wanted: HashSet<&[u8]> = wanted.iter().map(|&(batch, row)| keys[batch].row(row).data()).collect();
    let mut found = Vec::new();
    while let Some(batch) = candidates.try_next().await? {
        let keys = layout.sortable(&batch.columns()[..layout.key.len()])?;
        let hits: BooleanArray = keys.iter().map(|key| Some(wanted.contains(key.data()))).collect();
        if hits.true_count() > 0 {
            found.push(filter_record_batch(&batch, &hits)?);
        }
    }
    Ok(found)
}

fn no_earlier_row(layout: &Layout, column: usize) -> Error {
    let (table, column) = (&layout.folder.id, &layout.schema.fields[column].name);
    let cause =
        format!("an update of {table} leaves out the column {column}, and the lake has no earlier version of its row");
    Error::diverged(table, cause)
        .help("have the source log whole rows (in Postgres, REPLICA IDENTITY FULL), and sync into a new warehouse")
}
