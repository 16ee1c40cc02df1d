//! What is taken from the log for the tables that are polled.
//!
//! Their inserts are applied, so that a table that only grows is never copied again. So are the updates and deletes in
//! a table and its children, if all of them log whole rows. Any other change that the log shows makes the table stale.

use super::changes::RowChange;
use super::checksum::Checksum;
use super::log::PostgresLog;
use super::pgoutput::Tuple;
use super::snapshot::Transaction;
use super::table::Table;
use crate::changelog::{Change, TableId};
use crate::error::Result;
use crate::sources::database::{Log, Tables};

impl PostgresLog {
    /// Applies a change of one table to the followed tables that it inherits from.
    pub(super) async fn inherited_row(
        &mut self,
        tables: &mut Tables<Self>,
        child: u32,
        change: &RowChange<'_>,
    ) -> Result<()> {
        for ancestor in self.reviewer.ancestors.get(&child).cloned().unwrap_or_default() {
            let Some((id, table)) = self.target(tables, change.transaction, ancestor).await? else { continue };
            match self.routes.get_mut(&child).and_then(|route| route.fit_ancestor(&table)) {
                Some(fit) => self.apply(tables, id, &fit, change.clone()).await?,
                None => self.reviewer.poller.mark_stale(ancestor),
            }
        }
        Ok(())
    }

    /// Whether the change can be applied. A stale table may lack the row that an update or a delete means.
    pub(super) fn admit_polled(&mut self, table: &Table, change: &RowChange) -> bool {
        let poller = &mut self.reviewer.poller;
        let is_insert = !change.is_update && change.old.is_none();
        let has_old_row = table.follows_whole_rows() && change.old.is_some() && change.old_is_whole;
        let is_admitted = is_insert || (has_old_row && !poller.is_stale(table.oid));
        if !is_admitted {
            poller.mark_stale(table.oid);
        }
        is_admitted
    }

    /// To be called for each change that is written to a polled table.
    pub(super) fn add_to_checksum(&mut self, table: &Table, change: &RowChange) {
        let of = |row: &Option<Tuple>| row.as_deref().map(Checksum::of_row).unwrap_or_default();
        self.reviewer.poller.note_change(table.oid, change.transaction, of(&change.new) - of(&change.old));
    }

    /// `truncated` has the oids of all tables in the statement, among them this table or one of its children.
    pub(super) async fn truncate_polled(
        &mut self,
        tables: &mut Tables<Self>,
        transaction: Transaction,
        (id, table): (&TableId, &Table),
        truncated: &[u32],
    ) -> Result<()> {
        let is_whole = !table.has_children || table.storage.iter().all(|member| truncated.contains(&member.oid));
        // If its copy started over, that of a table which is truncated all the time would never end.
        if is_whole && !tables.is_copying(id) {
            self.reviewer.poller.note_truncate(table.oid, transaction);
            tables.send(id, Change::Truncate).await
        } else {
            self.reviewer.poller.mark_stale(table.oid);
            Ok(())
        }
    }

    /// Starts to check the tables that are due. No change may be waiting for its generated values.
    pub(super) async fn start_checks(&mut self, tables: &Tables<Self>) -> Result<()> {
        let followed = |oid: u32| {
            let id = self.reviewer.names.get(&oid).filter(|id| !tables.is_copying(id))?;
            let table = tables.shape(id).filter(|table| !self.reviewer.poller.is_done_with(table))?;
            Some((id.clone(), table.clone()))
        };
        let due = Vec::from_iter(self.reviewer.poller.due_for_check().into_iter().filter_map(followed));
        if due.is_empty() {
            return Ok(());
        }
        self.wait_until_all_is_visible().await?;
        let reviewer = &mut self.reviewer;
        reviewer.poller.start_round(&reviewer.watcher, &reviewer.connection, due).await
    }
}
