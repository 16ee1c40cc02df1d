//! Lets a table keep rows that the lake already has, where a copy would read all of them from the source again.

use std::ops::Bound;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::compute::filter_record_batch;
use async_trait::async_trait;
use futures::TryStreamExt;

use super::lake_table::{LakeTable, Phase};
use super::rewrites::BackgroundRewrite;
use super::uncommitted::RowSource;
use super::{LakeSink, compared_copy, rewrites};
use crate::changelog::{ChangeBatch, Datum, OldRowCompleteness, RowKind, RowRanges, TableId, ValueRange};
use crate::connector::{Role, RowReuse};
use crate::error::{Error, Result};
use crate::table::compact::Conversion;
use crate::table::read::{Condition, Filter, Scan};
use crate::table::{Layout, MergeEngine, ReplacedRetention, Tree};

/// The rows of a table at the moment when its source table was renamed.
pub struct RenamedRows {
    layout: Arc<Layout>,
    files: Tree,
    /// A clone of the table's [`LakeTable::file_users`].
    file_user: Arc<()>,
}

#[async_trait]
impl RowReuse for LakeSink {
    async fn start_partial_copy(&mut self, id: &TableId, ranges: &RowRanges) -> Result<bool> {
        rewrites::finish(self, id).await?;
        self.require_no_divergence()?;
        let table = self.table(id).await?;
        let layout = mirroring_layout(table).filter(|_| table.commits.is_empty());
        let is_possible = layout.is_some_and(|layout| ranges.column_in(&layout.schema.table_schema()).is_some());
        table.has_partial_copy |= is_possible;
        Ok(is_possible)
    }

    async fn delete_copied_ranges(&mut self, id: &TableId, ranges: &RowRanges) -> Result<()> {
        let table = flushed_table(self, id).await?;
        let layout = table.schemas.layout()?;
        let column = ranges.column_in(&layout.schema.table_schema());
        let column = column.ok_or_else(|| Error::diverged(id, "its partition column has changed"))?;
        let columns = columns_of_deletes(&layout, column);
        let filter = covering_filter(ranges, column, layout.primary_key.contains(&column));
        let mut rows = Scan::plan(&layout, &table.flushed_files(), columns.clone(), filter)?.rows();
        let (place, mut has_deleted) = (columns.partition_point(|other| *other < column), false);
        while let Some(batch) = rows.try_next().await? {
            let batch = filter_record_batch(&batch, &ranges.matches(batch.column(place)))?;
            if batch.num_rows() > 0 {
                has_deleted = true;
                self.table(id).await?.push(RowSource::Log, deletes_of(&layout, &columns, &batch))?;
                self.stay_in_budget().await?;
                self.require_no_divergence()?;
            }
        }
        let table = self.table(id).await?;
        if has_deleted {
            // A partition can be dropped by mistake, so its rows are kept as long as those that a new copy replaces.
            let stored = &table.stored;
            stored.folder.tags.tag_replaced_rows(&stored.version, ReplacedRetention::AWeekUnlessFrequent).await?;
        }
        table.has_partial_copy = false;
        Ok(())
    }

    fn compare_copy(&mut self, id: &TableId) {
        if let Some(table) = self.tables.get_mut(id) {
            table.compares_copy = compared_copy::is_possible(table);
        }
    }

    async fn keep_renamed_rows(&mut self, id: &TableId) -> Result<()> {
        // Another table may have had this name since the last checkpoint.
        self.renamed.remove(id);
        let table = flushed_table(self, id).await?;
        let has_all_rows = mirroring_layout(table).is_some_and(|layout| {
            layout.options.record_lifetime.is_none() && layout.options.partition_expiry.lifetime.is_none()
        });
        if has_all_rows && !table.has_partial_copy {
            let (layout, files, file_user) = (table.schemas.layout()?, table.flushed_files(), table.file_users.clone());
            self.renamed.insert(id.clone(), RenamedRows { layout, files, file_user });
        }
        Ok(())
    }

    async fn fill_copy(&mut self, id: &TableId, from: &TableId) -> Result<bool> {
        let Some(rows) = self.renamed.get(from) else { return Ok(false) };
        let (from, files, file_user) = (rows.layout.clone(), rows.files.clone(), rows.file_user.clone());
        let table = self.table(id).await?;
        let to = table.schemas.layout()?;
        // An option can change a column's type or add a column, so the tables can differ although their sources do not.
        let columns = |layout: &Layout| {
            Vec::from_iter(layout.schema.fields.iter().map(|field| (field.name.clone(), field.data_type.clone())))
        };
        let has_own_types = from.options.columns.values().any(|column| column.data_type.is_some());
        if table.phase != Phase::Copying || has_own_types || columns(&from) != columns(&to) {
            return Ok(false);
        }
        let is_small = files.files().map(|file| file.size).sum::<u64>() < to.options.background_rewrite_size;
        // If the process ends during a background rewrite, only a new copy can fill the table.
        let must_finish = is_small || !table.lake.source_can_copy_again;
        let mut rewrite = BackgroundRewrite::start(&table.lake, Conversion::between(&from, &to), files, Vec::new());
        rewrite.renamed_file_user = Some(file_user);
        table.background_rewrite = Some(rewrite);
        table.phase = Phase::Rewriting;
        table.uncommitted.has_distinct_keys = table.lake.role == Role::Alone;
        if table.tag_retention != ReplacedRetention::Forever {
            table.tag_retention = ReplacedRetention::AWeekUnlessFrequent;
        }
        if must_finish {
            rewrites::finish(self, id).await?;
        }
        Ok(true)
    }
}

/// Returns the table once its files hold all of its changes.
pub(super) async fn flushed_table<'a>(sink: &'a mut LakeSink, id: &TableId) -> Result<&'a mut LakeTable> {
    rewrites::finish(sink, id).await?;
    sink.require_no_divergence()?;
    sink.cascades.resolve(&mut sink.tables, &mut sink.flushes).await?;
    sink.flushes.flush_table(&mut sink.tables, id).await?;
    let table = sink.table(id).await?;
    table.mask_deleted_rows().await?;
    Ok(table)
}

/// The table's layout, if the table is complete, and if the last change of each key alone decides its row.
fn mirroring_layout(table: &LakeTable) -> Option<&Layout> {
    let layout = table.schemas.current.as_deref().filter(|_| table.phase == Phase::Live && !table.needs_copy)?;
    let merging = &layout.options.merging;
    let obeys_changes = merging.engine == MergeEngine::Deduplicate
        && merging.sequence_columns.is_empty()
        && merging.row_kind_column.is_none()
        && !merging.ignores_deletes;
    obeys_changes.then_some(layout)
}

/// The columns to read for deleting rows by the values of `column`, in ascending order.
fn columns_of_deletes(layout: &Layout, column: usize) -> Vec<usize> {
    let needs_whole_rows = !layout.has_key() || layout.has_changelog();
    let partition = Vec::from_iter(layout.schema.partition_keys.iter().filter_map(|name| layout.schema.position(name)));
    let mut columns = layout.all_columns();
    columns.retain(|index| {
        needs_whole_rows || *index == column || layout.primary_key.contains(index) || partition.contains(index)
    });
    columns
}

/// Returns the deletes of `rows`, which have the table's `columns`.
fn deletes_of(layout: &Layout, columns: &[usize], rows: &RecordBatch) -> ChangeBatch {
    let fields = &layout.schema.fields;
    let array = |index: usize| -> ArrayRef {
        match columns.binary_search(&index) {
            Ok(place) => rows.column(place).clone(),
            Err(_) => new_null_array(&fields[index].data_type.to_arrow(), rows.num_rows()),
        }
    };
    let mut batch = ChangeBatch::new((0..fields.len()).map(array).collect(), vec![RowKind::Delete; rows.num_rows()]);
    batch.log_metadata.old_rows =
        if columns.len() == fields.len() { OldRowCompleteness::Whole } else { OldRowCompleteness::Partial };
    batch
}

/// Returns a filter that skips no row in the ranges. A filter would skip NULL, which a key never has.
fn covering_filter(ranges: &RowRanges, column: usize, is_key: bool) -> Filter {
    if !is_key && ranges.contains(&Datum::Null) {
        return Filter::default();
    }
    // The result is `None` if one of the ranges is open at that end.
    let ends = |end: fn(&ValueRange) -> &Bound<Datum<'static>>| -> Option<Vec<Datum<'static>>> {
        let value = |range| match end(range) {
            Bound::Included(value) | Bound::Excluded(value) if !value.is_null() => Some(value.clone()),
            _ => None,
        };
        ranges.ranges.iter().map(value).collect()
    };
    let lowest = ends(|range| &range.0).into_iter().flatten().reduce(|a, b| if b < a { b } else { a });
    let highest = ends(|range| &range.1).into_iter().flatten().reduce(|a, b| if b > a { b } else { a });
    let conditions = lowest.map(Condition::AtLeast).into_iter().chain(highest.map(Condition::AtMost));
    Filter(conditions.map(|condition| (column, condition)).collect())
}
