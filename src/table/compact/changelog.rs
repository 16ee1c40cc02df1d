//! Derives a changelog by comparing two states of the same keys. This is used in compactions, and when all rows of a
//! table are replaced.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int8Array, RecordBatch, new_null_array};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};

use super::convert::have_same_keys;
use crate::changelog::{Datum, RowKind, convert};
use crate::error::Result;
use crate::table::engine::{RowIndex, gather};
use crate::table::format::{Bucket, DataFile, Level};
use crate::table::read::{Merge, Projection, RunBatch, sections, without_deletes};
use crate::table::write::RunWriter;
use crate::table::{BucketMode, Layout, Tree};

/// The level that marks the old rows when they are merged with the new ones, which are on level 0.
const OLD_ROWS_LEVEL: Level = Level(1);

/// A key's row before and after. `None` means that the key has no row.
pub struct Transition {
    pub before: Option<RowIndex>,
    pub after: Option<RowIndex>,
}

/// The changelog rows for these transitions, or `None` if there are none. With `only_differences`, an update that
/// changes no value is left out.
pub fn changelog_batch(
    layout: &Layout,
    batches: &[RecordBatch],
    transitions: &[Transition],
    only_differences: bool,
) -> Result<Option<RecordBatch>> {
    let values = |(batch, row): RowIndex| {
        batches[batch].columns()[layout.first_value_index()..].iter().map(move |column| Datum::at_nested(column, row))
    };
    let mut changes = Vec::new();
    for transition in transitions {
        match (transition.before, transition.after) {
            (Some(old), Some(new)) if only_differences && values(old).eq(values(new)) => {}
            (Some(old), Some(new)) => changes.extend([(old, RowKind::Before), (new, RowKind::Update)]),
            (Some(old), None) => changes.push((old, RowKind::Delete)),
            (None, new) => changes.extend(new.map(|new| (new, RowKind::Insert))),
        }
    }
    if changes.is_empty() {
        return Ok(None);
    }
    let (schema, mut columns, _) =
        gather(batches, &Vec::from_iter(changes.iter().map(|(row_index, _)| *row_index)))?.into_parts();
    // The column of row kinds follows the key columns and the sequence numbers.
    columns[layout.trimmed_key.len() + 1] =
        Arc::new(Int8Array::from_iter_values(changes.iter().map(|(_, kind)| *kind as i8)));
    Ok(Some(RecordBatch::try_new(schema, columns)?))
}

/// Writes the changelog that leads from the old rows to the new ones. If a key may have changed its bucket, the
/// changelog deletes every old row and then inserts every new row.
pub async fn write_diff_changelog(
    old: Option<(Arc<Layout>, Tree)>,
    (layout, tree): (Arc<Layout>, Tree),
    row_group_bytes: usize,
) -> Result<Vec<Arc<DataFile>>> {
    let (from, old_tree) = old.filter(|(from, _)| from.has_key()).unwrap_or_else(|| (layout.clone(), Tree::default()));
    let in_first_buckets = old_tree.buckets().chain(tree.buckets()).all(|(bucket, _)| bucket.number == 0);
    let same_count = matches!(layout.bucket_mode, BucketMode::Fixed(_)) && from.bucket_mode == layout.bucket_mode;
    let empty_tree = Tree::default();
    let passes = match have_same_keys(&from, &layout) && (same_count || in_first_buckets) {
        true => vec![(&from, &old_tree, &layout, &tree)],
        false => vec![(&from, &old_tree, &from, &empty_tree), (&layout, &empty_tree, &layout, &tree)],
    };
    let mut files = Vec::new();
    for (from, old, to, new) in passes {
        // If a column has a new type, readers need every row again, even one whose converted values compare as equal.
        let retyped =
            to.schema.fields.iter().any(|field| {
                from.schema.field(&field.name).is_some_and(|old| !old.data_type.widens_to(&field.data_type))
            });
        for bucket in BTreeSet::from_iter(old.buckets().chain(new.buckets()).map(|(bucket, _)| bucket)) {
            let mut merge = Merge::new(
                to,
                [bucket_rows(from, old, bucket, to, OLD_ROWS_LEVEL)?, bucket_rows(to, new, bucket, to, Level::ZERO)?],
            );
            let mut writer = RunWriter::new(to, bucket.clone(), Level::ZERO, row_group_bytes).for_changelog();
            while let Some(step) = merge.next_step().await? {
                let row_at_level =
                    |key: &[RowIndex], level| key.iter().copied().find(|row_index| step.level(*row_index) == level);
                let transitions = Vec::from_iter(step.versions_by_key().map(|key| Transition {
                    before: row_at_level(key, OLD_ROWS_LEVEL),
                    after: row_at_level(key, Level::ZERO),
                }));
                if let Some(batch) = changelog_batch(to, &step.batches, &transitions, !retyped)? {
                    writer.write(&batch).await?;
                }
            }
            files.extend(writer.finish().await?);
        }
    }
    Ok(files)
}

/// One bucket's rows in key order, with the columns of `target`.
fn bucket_rows(
    layout: &Arc<Layout>,
    tree: &Tree,
    bucket: &Bucket,
    target: &Arc<Layout>,
    level: Level,
) -> Result<BoxStream<'static, Result<RunBatch>>> {
    let (projection, layout, target) = (Projection::all_columns(layout), layout.clone(), target.clone());
    let batches = stream::iter(sections(&layout, tree.bucket(bucket))?)
        .flat_map(move |section| Merge::rows(&projection, section));
    let run_batches = batches.map(move |batch| {
        let batch = without_deletes(&layout, batch?)?;
        let (key_and_system, values) = batch.columns().split_at(layout.first_value_index());
        let columns = target.schema.fields.iter().map(|field| -> ArrayRef {
            let fields = &layout.schema.fields;
            let index =
                fields.iter().position(|old| old.id == field.id).or_else(|| layout.schema.position(&field.name));
            let converted =
                index.and_then(|index| convert(&values[index], &fields[index].data_type, &field.data_type).ok());
            converted.unwrap_or_else(|| new_null_array(&field.data_type.to_arrow(), batch.num_rows()))
        });
        let batch = RecordBatch::try_new(
            target.run_schema(&target.all_columns()),
            key_and_system.iter().cloned().chain(columns).collect(),
        )?;
        Ok(RunBatch { batch, level, origin: None })
    });
    Ok(run_batches.try_filter(|run_batch| future::ready(run_batch.batch.num_rows() > 0)).boxed())
}
