//! Sends the tables' decoded rows on in the lake's types, after any change of those that their values call for.

use std::sync::Arc;

use super::{Log, Tables};
use crate::changelog::{Alteration, Change, Origin, TableId, TableSchema};
use crate::error::Result;
use crate::events::InternalEvent;
use crate::sources::mapping::Outgrown;
use crate::sources::rows::DecodedRows;
use crate::units::MIB;

/// The most that the unsent rows of all tables may take, looked at every so many rows.
const UNSENT_BYTES: usize = 8 * MIB;
const ROWS_BETWEEN_LOOKS: u32 = 64;

impl<L: Log> Tables<L> {
    /// To be called after adding to a table's rows.
    pub async fn send_if_due(&mut self, id: &TableId) -> Result<()> {
        if self.followed.get(id).is_some_and(|table| table.rows.builder.is_full()) {
            self.send_rows(id).await?;
        }
        self.calls = (self.calls + 1) % ROWS_BETWEEN_LOOKS;
        if self.calls == 0
            && self.followed.values().map(|table| table.rows.builder.bytes()).sum::<usize>() > UNSENT_BYTES
        {
            self.send_all_rows().await?;
        }
        Ok(())
    }

    pub(super) async fn send_all_rows(&mut self) -> Result<()> {
        for id in self.ids() {
            self.send_rows(&id).await?;
        }
        Ok(())
    }

    pub async fn send_rows(&mut self, id: &TableId) -> Result<()> {
        let Some(table) = self.followed.get_mut(id) else { return Ok(()) };
        let Some(rows) = table.rows.finish()? else { return Ok(()) };
        self.send_decoded(id, rows, false).await
    }

    pub(super) async fn send_decoded(&mut self, id: &TableId, rows: DecodedRows, is_copied: bool) -> Result<()> {
        let is_passed_over = self.outgrown.contains(id) || self.is_waiting(id);
        let Some(table) = self.followed.get_mut(id).filter(|_| !is_passed_over) else { return Ok(()) };
        let before = table.plan.schema.clone();
        let fitted = table.plan.convert(&rows, is_copied, &self.gauges)?;
        let schema = table.plan.schema.clone();
        let batch = match fitted {
            Ok(batch) if Arc::ptr_eq(&before, &schema) => batch,
            Ok(batch) if self.can_widen(id, &before, &schema) => {
                self.widen(id, &before, schema).await?;
                batch
            }
            unfitted => {
                self.outgrow(id, unfitted.err().unwrap_or(Outgrown::because("a column has widened during its copy")));
                return Ok(());
            }
        };
        if let Some(copy) = self.copies.get_mut(id) {
            copy.has_sent_rows = true;
        }
        self.output.change(id, if is_copied { Change::CopiedRows(batch) } else { Change::Rows(batch) }).await
    }

    /// A new type has the sink rewrite its files. Those of an unfinished copy can be rewritten only by key, and only if
    /// no cascade waits for them.
    fn can_widen(&self, id: &TableId, before: &TableSchema, after: &TableSchema) -> bool {
        let is_fixed = self.copies.get(id).is_some_and(|copy| copy.cascaded || (copy.exact && copy.has_sent_rows));
        !is_fixed || after.columns.starts_with(&before.columns)
    }

    async fn widen(&mut self, id: &TableId, before: &TableSchema, schema: Arc<TableSchema>) -> Result<()> {
        for (old, new) in before.columns.iter().zip(&schema.columns).filter(|(old, new)| old != new) {
            let (from, to) = (old.data_type.to_string(), new.data_type.to_string());
            InternalEvent::ColumnWidened { table: id.to_string(), column: new.name.clone(), from, to }.emit();
        }
        self.revision += 1;
        let origins = Origin::by_name(&schema, |name| before.column(name).is_some());
        self.output.widened(id, Alteration { schema, origins }).await
    }

    /// Stops sending the table's rows. The source's loop starts its new copy before the next barrier.
    pub(super) fn outgrow(&mut self, id: &TableId, Outgrown { reason, text_columns }: Outgrown) {
        for column in text_columns {
            tracing::info!("{id}.{column} becomes text");
            self.mapping.turn_to_text(id, column);
        }
        self.void_copy(id);
        if let Some(table) = self.followed.get_mut(id) {
            table.rows.clear();
        }
        if let Some(copy) = self.copies.get_mut(id) {
            copy.retyped = Some(reason);
        }
        self.outgrown.insert(id.clone());
    }
}
