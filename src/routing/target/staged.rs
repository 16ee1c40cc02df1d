//! A copy that goes into a table of its own in the sink, and is merged into its target once it is complete.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::compute::filter;
use futures::TryStreamExt;

use crate::changelog::{
    Alteration, Change, ChangeBatch, Column, ColumnOrigin, DataType, RowKind, SizeEstimate, TableId, TableSchema,
    UnchangedValue,
};
use crate::connector::{STAGING_DATABASE, Sink};
use crate::error::Result;
use crate::routing::column_mapping::ColumnMapping;
use crate::routing::fingerprint::digest;

/// The staged copy of one source table for one target. Readers never see it.
pub struct StagedCopy<'a> {
    pub id: TableId,
    target: &'a TableId,
}

impl<'a> StagedCopy<'a> {
    /// The copy's name is part of the paths of its files, which a later release has to find again. So the text that is
    /// hashed here must never change, even if the types and fields are renamed.
    pub fn new(source: &TableId, target: &'a TableId) -> Self {
        let id_text = |id: &TableId| format!("TableId {{ database: {:?}, table: {:?} }}", id.database, id.table);
        Self {
            id: TableId::new(STAGING_DATABASE, digest(&format!("({}, {})", id_text(source), id_text(target)))),
            target,
        }
    }

    pub async fn apply(self, change: Change, sink: &mut dyn Sink) -> Result<()> {
        sink.apply(self.id, change).await
    }

    /// Tells the sink to delete the staged copy.
    pub async fn release(self, sink: &mut dyn Sink) -> Result<()> {
        self.apply(Change::Release, sink).await
    }

    /// Writes the staged rows to the target as changes, on top of its existing rows. `schema` is the target's schema.
    pub async fn merge(&self, mapping: &ColumnMapping, schema: &TableSchema, sink: &mut dyn Sink) -> Result<()> {
        let mut rows = sink.staged_rows(&self.id).await?;
        while let Some(batch) = rows.try_next().await? {
            sink.apply(self.target.clone(), Change::Rows(mapping.convert_to_target(batch, self.target, schema)?))
                .await?;
        }
        Ok(())
    }

    /// Replaces the target's rows with the staged rows. Each staged row takes its values for `kept_columns` from the
    /// old row with the same key. An old row that the copy lacks stays only if `keeps_rows` is set.
    ///
    /// The sink does the join, in a second staged table. That table gets the target's rows first, and then the staged
    /// rows as updates that leave the kept columns out. An extra last column marks the rows that should stay.
    pub async fn merge_keeping_columns(
        &self,
        mapping: &ColumnMapping,
        schema: &TableSchema,
        kept_columns: &[usize],
        keeps_rows: bool,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let joined = TableId::new(&self.id.database, format!("{}-joined", self.id.table));
        let mut marked_schema = schema.clone();
        marked_schema.columns.push(Column::new("is at the source", DataType::Boolean));
        let origins = ColumnOrigin::by_name(&marked_schema, |_| false);
        let alteration = Alteration { origins, schema: Arc::new(marked_schema) };
        sink.apply(joined.clone(), Change::CopyStarted { alteration, size: SizeEstimate::default() }).await?;

        let mut rows = sink.staged_rows(self.target).await?;
        while let Some(batch) = rows.try_next().await? {
            sink.apply(joined.clone(), Change::CopiedRows(with_keep_flag(batch, keeps_rows))).await?;
        }
        sink.apply(joined.clone(), Change::AllRowsCopied).await?;

        let mut rows = sink.staged_rows(&self.id).await?;
        while let Some(batch) = rows.try_next().await? {
            let mut batch = with_keep_flag(mapping.convert_to_target(batch, self.target, schema)?, true);
            let absent =
                |row| kept_columns.iter().map(move |column| UnchangedValue { row, column: *column, old_key_row: row });
            batch.unchanged_values = (0..batch.rows()).flat_map(absent).collect();
            sink.apply(joined.clone(), Change::Rows(batch)).await?;
        }

        sink.apply(self.target.clone(), Change::Truncate).await?;
        let mut rows = sink.staged_rows(&joined).await?;
        while let Some(batch) = rows.try_next().await? {
            let Some((marks, columns)) = batch.columns.split_last() else { continue };
            let columns = columns.iter().map(|column| filter(column, marks.as_boolean())).collect::<Result<_, _>>()?;
            let kinds = vec![RowKind::Insert; marks.as_boolean().true_count()];
            if !kinds.is_empty() {
                sink.apply(self.target.clone(), Change::Rows(ChangeBatch::new(columns, kinds))).await?;
            }
        }
        sink.apply(joined, Change::Release).await
    }
}

fn with_keep_flag(mut batch: ChangeBatch, mark: bool) -> ChangeBatch {
    batch.columns.push(Arc::new(BooleanArray::from(vec![mark; batch.rows()])));
    batch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_staged_copy_has_the_name_that_the_first_release_gave_it() {
        let name = |source: TableId, target: TableId| StagedCopy::new(&source, &target).id.table;
        assert_eq!(name(TableId::new("shop", "orders_1"), TableId::new("merged", "orders")), "a54ab8696fba4774");
        assert_eq!(name(TableId::new("a\"b\\", "é\n'"), TableId::new("", "t")), "1ee71983d088acd6");
    }
}
