//! Sends the tables' decoded rows to the pipeline in the lake's types. If a value needs a wider type, the change of
//! schema is sent first.

use std::sync::Arc;

use super::backlog::{Backlog, HeldChange};
use super::copies::ChunkProgress;
use super::{LogReader, SourceSchema, Tables};
use crate::changelog::{Alteration, Cascade, Change, ColumnOrigin, TableId, TableSchema};
use crate::error::Result;
use crate::events::InternalEvent;
use crate::sources::dead_letters::DeadLetter;
use crate::sources::mapping::TypesOutgrown;
use crate::sources::rows::DecodedRows;
use crate::units::MIB;

/// The most memory that the unsent rows of all tables may take together.
const MAX_UNSENT_BYTES: usize = 8 * MIB;
const MEASURE_EVERY_ROWS: u32 = 64;

impl<L: LogReader> Tables<L> {
    /// Sends rows if enough have accumulated. A source calls this after it has added to a table's rows.
    pub async fn send_if_due(&mut self, id: &TableId) -> Result<()> {
        if self.followed.get(id).is_some_and(|table| table.rows.builder.is_full()) {
            self.send_rows(id).await?;
        }
        self.rows_since_measuring = (self.rows_since_measuring + 1) % MEASURE_EVERY_ROWS;
        if self.rows_since_measuring == 0
            && self.followed.values().map(|table| table.rows.builder.bytes()).sum::<usize>() > MAX_UNSENT_BYTES
        {
            self.send_all_rows().await?;
        }
        Ok(())
    }

    pub(super) async fn send_all_rows(&mut self) -> Result<()> {
        for id in self.ids() {
            self.send_rows(&id).await?;
        }
        self.dead_letters.send_rows(&self.output).await
    }

    pub async fn add_dead_letter(&mut self, letter: DeadLetter) -> Result<()> {
        let table = letter.topic.clone();
        self.dead_letters.add(letter, &table, &self.output, &self.metrics).await
    }

    pub async fn send_rows(&mut self, id: &TableId) -> Result<()> {
        let Some(table) = self.followed.get_mut(id) else { return Ok(()) };
        let Some(rows) = table.rows.finish()? else { return Ok(()) };
        let Some(backlog) = self.copies.backlog_mut(id) else { return self.send_decoded(id, rows, false).await };
        backlog.push_rows(rows);
        Ok(())
    }

    /// Sends the table's backlog before its copy has finished, unless a change in it needs the copied rows. The log
    /// must be between two transactions. Otherwise a later [`Self::discard_backlog`] could leave the table with only
    /// part of a transaction.
    pub async fn send_backlog_early(&mut self, id: &TableId) -> Result<()> {
        self.send_rows(id).await?;
        let backlog = self.copies.backlog_mut(id).filter(|backlog| !backlog.needs_copied_rows).map(std::mem::take);
        self.send_backlog(id, backlog.unwrap_or_default()).await
    }

    /// Discards the table's logged changes that have not been sent.
    pub fn discard_backlog(&mut self, id: &TableId) {
        if let Some((backlog, table)) = self.copies.backlog_mut(id).zip(self.followed.get_mut(id)) {
            *backlog = Backlog::default();
            table.rows.clear();
        }
    }

    pub(super) async fn send_backlog(&mut self, id: &TableId, backlog: Backlog) -> Result<()> {
        for change in backlog.changes {
            match change {
                // An earlier change may have made the table fail or outgrow its types.
                _ if self.get(id).is_none() || self.copies.outgrown_tables.contains(id) => break,
                HeldChange::Rows(rows) => self.send_decoded(id, rows, false).await?,
                HeldChange::Cascade(cascade) => self.output.send_change(id, Change::Cascade(cascade)).await?,
            }
        }
        Ok(())
    }

    /// Sends the table's unsent rows, and then the change.
    pub async fn send(&mut self, id: &TableId, change: Change) -> Result<()> {
        self.send_rows(id).await?;
        self.output.send_change(id, change).await
    }

    /// Notifies the sink, ahead of the copied rows, if cascades can reach the table. A source calls this at the start
    /// of a copy.
    pub async fn send_cascade_notice(&self, id: &TableId) -> Result<()> {
        match self.source_schema(id).is_some_and(|source_schema| source_schema.is_cascade_target()) {
            true => self.output.send_change(id, Change::Cascade(Cascade::notice())).await,
            false => Ok(()),
        }
    }

    /// Sends a cascade whose parent keys are in the decoded types. The cascade may be sent ahead of the unsent rows of
    /// the `parent`.
    pub async fn send_cascade(&mut self, parent: &TableId, mut cascade: Cascade) -> Result<()> {
        let Some(table) = self.get(parent) else { return Ok(()) };
        table.convert_cascade_keys(parent, &mut cascade)?;
        self.copies.postpone_keys(&mut cascade);
        self.output.send_change(parent, Change::Cascade(cascade)).await
    }

    pub(super) async fn send_decoded(&mut self, id: &TableId, rows: DecodedRows, is_copied: bool) -> Result<()> {
        let is_skipped = self.copies.outgrown_tables.contains(id) || self.copies.is_deferred(id);
        let Some(table) = self.followed.get_mut(id).filter(|_| !is_skipped) else { return Ok(()) };
        let before = table.plan.lake_schema.clone();
        let converted = match table.plan.convert(&rows, is_copied, &self.metrics) {
            Ok(converted) => converted,
            Err(error) if error.is_table_fault() => return self.fail_table(id, error).await,
            Err(error) => return Err(error),
        };
        let schema = table.plan.lake_schema.clone();
        let batch = match converted {
            Ok(batch) if Arc::ptr_eq(&before, &schema) => batch,
            Ok(batch) if self.can_widen(id, &before, &schema) => {
                self.widen(id, &before, schema).await?;
                batch
            }
            other => {
                self.mark_outgrown(
                    id,
                    other.err().unwrap_or(TypesOutgrown::with_reason("a column has widened during its copy")),
                );
                return Ok(());
            }
        };
        if let Some(copy) = self.copies.by_table.get_mut(id) {
            copy.has_sent_rows = true;
        }
        self.output.send_change(id, if is_copied { Change::CopiedRows(batch) } else { Change::Rows(batch) }).await
    }

    /// Whether the table can change to the wider schema without a new copy. A new type makes the sink rewrite its
    /// files. The files of an unfinished copy can be rewritten only by key, and only if no cascade is waiting to be
    /// applied to them. Adding a column needs no rewrite.
    fn can_widen(&self, id: &TableId, before: &TableSchema, after: &TableSchema) -> bool {
        let copy = self.copies.by_table.get(id);
        let can_rewrite = !copy.is_some_and(|copy| copy.has_cascade || (copy.in_one_snapshot && copy.has_sent_rows));
        can_rewrite || after.columns.starts_with(&before.columns)
    }

    async fn widen(&mut self, id: &TableId, before: &TableSchema, schema: Arc<TableSchema>) -> Result<()> {
        for (old, new) in before.columns.iter().zip(&schema.columns).filter(|(old, new)| old != new) {
            let (from, to) = (old.data_type.to_string(), new.data_type.to_string());
            InternalEvent::ColumnWidened { table: id.to_string(), column: new.name.clone(), from, to }.emit();
        }
        self.schema_revision += 1;
        let origins = ColumnOrigin::by_name(&schema, |name| before.column(name).is_some());
        let sent = self.output.send_widened(id, Alteration { schema, origins }).await;
        self.fail_if_refused(id, sent).await
    }

    /// Stops sending the rows of a table whose values have outgrown its types. The source's loop starts the table's new
    /// copy before the next checkpoint.
    pub(super) fn mark_outgrown(&mut self, id: &TableId, TypesOutgrown { reason, text_columns }: TypesOutgrown) {
        for column in text_columns {
            tracing::info!("{id}.{column} becomes text");
            self.mapping.turn_to_text(id, column);
        }
        if let Some(table) = self.followed.get_mut(id) {
            table.rows.clear();
            self.copies.restart(id, ChunkProgress::NeedsCopy, false).retype_reason = Some(reason);
        }
        self.copies.outgrown_tables.insert(id.clone());
    }
}
