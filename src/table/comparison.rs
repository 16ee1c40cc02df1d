//! Compares a copy of a source table with the stored rows, so that only the rows that differ are written.
//!
//! A copied row that equals the stored one is staged as a *confirmation*: its key alone, with a kind that no copied row
//! has otherwise. A stored row whose key is not staged at all is gone from the source. The result does not depend on
//! the order of the copied rows, nor on whether every equal row is recognized.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, DynComparator, RecordBatch, make_comparator};
use arrow::compute::{SortOptions, filter, nullif};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt, future};

use super::engine::gather;
use super::format::{Bucket, Level};
use super::layout::sort_key_converter;
use super::read::{
    Condition, Filter, Merge, Projection, RunBatch, Scan, row_kinds, sections, to_change_batch, without_deletes,
};
use super::{Layout, Tree};
use crate::changelog::{ChangeBatch, Datum, OldRowCompleteness, RowKind};
use crate::error::{Error, Result};

const CONFIRMATION: RowKind = RowKind::Update;
/// About how many copied rows are compared in one scan of the stored ones. Their keys are held in a hash table.
const ROWS_PER_SCAN: usize = 1 << 18;
/// A scan ends after this many stored rows for each copied row. It would read more only if the source sorts its keys
/// differently than the lake. Writing the remaining rows is then cheaper than finding them.
const MAX_SCANNED_PER_ROW: usize = 8;
/// A scan may also read this many rows of each file, because it reads whole pages.
const MAX_SCANNED_PER_FILE: usize = 50_000;
/// The levels that tell the two inputs of a merge apart.
const STORED: Level = Level(1);
const STAGED: Level = Level::ZERO;

/// Turns each copied row that equals its row in `stored` into a confirmation.
pub(super) async fn confirm_equal_rows(
    layout: &Arc<Layout>,
    stored: &Tree,
    mut batches: &mut [ChangeBatch],
) -> Result<()> {
    while !batches.is_empty() {
        let (mut count, mut rows) = (0, 0);
        while count < batches.len() && rows < ROWS_PER_SCAN {
            rows += batches[count].rows();
            count += 1;
        }
        let (part, rest) = std::mem::take(&mut batches).split_at_mut(count);
        let equal = find_equal_rows(layout, stored, part).await?;
        for (batch, is_equal) in part.iter_mut().zip(equal) {
            for (kind, is_equal) in batch.kinds.iter_mut().zip(&is_equal) {
                *kind = if *is_equal { CONFIRMATION } else { RowKind::Insert };
            }
            let is_equal = BooleanArray::from(is_equal);
            for (index, column) in batch.columns.iter_mut().enumerate() {
                if !layout.primary_key.contains(&index) {
                    *column = nullif(column, &is_equal)?;
                }
            }
        }
        batches = rest;
    }
    Ok(())
}

/// For each row of each batch, whether it was found in `stored` with the same values.
async fn find_equal_rows(layout: &Arc<Layout>, stored: &Tree, batches: &[ChangeBatch]) -> Result<Vec<Vec<bool>>> {
    let key = &layout.primary_key;
    let encoder = sort_key_converter(key.iter().map(|column| &layout.schema.fields[*column].data_type))?;
    let encode = |columns: &[ArrayRef]| {
        encoder.convert_columns(&Vec::from_iter(key.iter().map(|column| columns[*column].clone())))
    };
    let keys = batches.iter().map(|batch| encode(&batch.columns)).collect::<Result<Vec<_>, _>>()?;
    let mut wanted = HashMap::with_capacity(batches.iter().map(ChangeBatch::rows).sum());
    for (index, keys) in keys.iter().enumerate() {
        wanted.extend(keys.iter().enumerate().map(|(row, key)| (key.data(), (index, row))));
    }
    let scan = Scan::plan(layout, stored, layout.all_columns(), filter_on_keys(key, batches))?;
    let mut allowance = wanted.len() * MAX_SCANNED_PER_ROW + scan.file_count() * MAX_SCANNED_PER_FILE;
    let mut equal = Vec::from_iter(batches.iter().map(|batch| vec![false; batch.rows()]));
    let mut rows = scan.rows();
    while allowance > 0
        && !wanted.is_empty()
        && let Some(found) = rows.try_next().await?
    {
        allowance = allowance.saturating_sub(found.num_rows());
        let mut comparators: Vec<Option<Vec<DynComparator>>> = batches.iter().map(|_| None).collect();
        for (stored_row, key) in encode(found.columns())?.iter().enumerate() {
            let Some((index, row)) = wanted.remove(key.data()) else { continue };
            if comparators[index].is_none() {
                let pairs = found.columns().iter().zip(&batches[index].columns);
                let made = pairs.map(|(old, new)| make_comparator(old, new, SortOptions::default()));
                comparators[index] = Some(made.collect::<Result<_, _>>()?);
            }
            equal[index][row] = comparators[index].iter().flatten().all(|compare| compare(stored_row, row).is_eq());
        }
    }
    Ok(equal)
}

/// Returns a filter on the range of each column of the `key`.
fn filter_on_keys(key: &[usize], batches: &[ChangeBatch]) -> Filter {
    let mut conditions = Vec::new();
    for &column in key {
        let arrays = batches.iter().map(|batch| &batch.columns[column]);
        let values = Vec::from_iter(arrays.flat_map(|array| (0..array.len()).map(|row| Datum::at(array, row))));
        conditions
            .extend(Condition::covering(values.iter().cloned(), 0).into_iter().map(|condition| (column, condition)));
    }
    Filter(conditions)
}

/// Returns the changes that turn the `stored` rows into those of a complete copy, whose files are `staged`. Deletes have
/// only their keys. Fails if another writer has rescaled the table or removed a confirmed row since the comparison.
pub fn differences(
    layout: &Arc<Layout>,
    stored: Tree,
    staged: Tree,
) -> Result<BoxStream<'static, Result<ChangeBatch>>> {
    if stored.files().chain(staged.files()).any(|file| file.total_buckets != layout.options.buckets) {
        return Err(changed_error(layout));
    }
    let new_rows = Scan::full(layout.staging(), &staged)?.last_changes().map(|batch| without_confirmations(batch?));
    let buckets = BTreeSet::from_iter(stored.buckets().chain(staged.buckets()).map(|(bucket, _)| bucket.clone()));
    let layout = layout.clone();
    let deletes = stream::iter(buckets).map(move |bucket| deletes_in(&layout, &stored, &staged, &bucket)).try_flatten();
    Ok(new_rows.chain(deletes).try_filter(|batch| future::ready(batch.rows() > 0)).boxed())
}

fn changed_error(layout: &Layout) -> Error {
    Error::diverged(&layout.folder.id, "another writer has changed it while it was compared with its source")
}

fn without_confirmations(batch: ChangeBatch) -> Result<ChangeBatch> {
    let is_row = BooleanArray::from(Vec::from_iter(batch.kinds.iter().map(|kind| *kind != CONFIRMATION)));
    let columns = batch.columns.iter().map(|column| filter(column, &is_row)).collect::<Result<_, _>>()?;
    Ok(ChangeBatch::new(columns, vec![RowKind::Insert; is_row.true_count()]))
}

/// The deletes of one bucket's stored rows whose keys are not staged.
fn deletes_in(
    layout: &Arc<Layout>,
    stored: &Tree,
    staged: &Tree,
    bucket: &Bucket,
) -> Result<BoxStream<'static, Result<ChangeBatch>>> {
    let runs = [keys_in(layout, stored, bucket, STORED)?, keys_in(layout.staging(), staged, bucket, STAGED)?];
    let next = |(mut merge, layout): (Merge, Arc<Layout>)| async move {
        let Some(step) = merge.next_step().await? else { return Ok::<_, Error>(None) };
        let mut gone = Vec::new();
        for versions in step.versions_by_key() {
            match *versions {
                [only] if step.level(only) == STORED => gone.push(only),
                [(batch, row)] if row_kinds(&layout, &step.batches[batch])[row] == CONFIRMATION as i8 => {
                    return Err(changed_error(&layout));
                }
                _ => {}
            }
        }
        let rows = if gone.is_empty() {
            RecordBatch::new_empty(step.batches[0].schema())
        } else {
            gather(&step.batches, &gone)?
        };
        let mut deletes = to_change_batch(&layout, &rows, layout.schema.fields.len());
        deletes.kinds.fill(RowKind::Delete);
        deletes.log_metadata.old_rows = OldRowCompleteness::Partial;
        Ok(Some((deletes, (merge, layout))))
    };
    Ok(stream::try_unfold((Merge::new(layout, runs), layout.clone()), next).boxed())
}

/// One bucket's rows in key order, marked with `level`. The columns outside the key may be NULL.
fn keys_in(
    layout: &Arc<Layout>,
    tree: &Tree,
    bucket: &Bucket,
    level: Level,
) -> Result<BoxStream<'static, Result<RunBatch>>> {
    let projection = Arc::new(Projection::new(layout, layout.all_columns(), Filter::default()).with_only_keys(true));
    let (sections, layout) = (sections(layout, tree.bucket(bucket))?, layout.clone());
    let batches = stream::iter(sections).flat_map(move |section| Merge::rows(&projection, section));
    let runs = batches.map(move |batch| Ok(RunBatch { batch: without_deletes(&layout, batch?)?, level, origin: None }));
    Ok(runs.try_filter(|run| future::ready(run.batch.num_rows() > 0)).boxed())
}
