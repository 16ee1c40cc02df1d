//! Decides which logged changes are applied to polled tables (see `polling.rs`).
//!
//! Inserts are applied, so that a table that only grows is never copied again. Updates and deletes are applied to a
//! table with child tables if the table and all its children log whole rows. Any other logged change marks the table as
//! stale, so that it is copied again.

use super::checksum::Checksum;
use super::pgoutput::Tuple;
use super::polling::Poller;
use super::row_change::RowChange;
use super::snapshot::Transaction;
use super::table::PostgresTable;

impl Poller {
    /// Returns whether a change of a polled table can be applied, and marks the table as stale if not. Updates and
    /// deletes are not applied to a table that is already stale, because the lake may lack the affected row.
    pub fn admit_row(&mut self, table: &PostgresTable, change: &RowChange) -> bool {
        let is_insert = !change.is_update && change.old.is_none();
        let has_old_row = table.applies_updates_from_log() && change.old.is_some() && change.old_is_whole;
        let can_apply = is_insert || (has_old_row && !self.is_stale(table.oid));
        if !can_apply {
            self.mark_stale(table.oid);
        }
        can_apply
    }

    /// Returns whether a TRUNCATE can be applied to a polled table, and marks the table as stale if not. `truncated`
    /// has the oids of all tables in the statement, among them this table or one of its children.
    pub fn admit_truncate(
        &mut self,
        table: &PostgresTable,
        transaction: Transaction,
        truncated: &[u32],
        is_copying: bool,
    ) -> bool {
        let is_whole = !table.has_children || table.storage.iter().all(|member| truncated.contains(&member.oid));
        // A truncate does not restart a running copy. Otherwise the copy of a frequently truncated table would never
        // end.
        let can_apply = is_whole && !is_copying;
        if can_apply {
            self.note_truncate(table.oid, transaction)
        } else {
            self.mark_stale(table.oid)
        }
        can_apply
    }

    /// Must be called for each change that is written to a polled table.
    pub fn add_to_checksum(&mut self, table: &PostgresTable, change: &RowChange) {
        let hash = |row: &Option<Tuple>| row.as_deref().map(Checksum::of_row).unwrap_or_default();
        self.note_change(table.oid, change.transaction, hash(&change.new) - hash(&change.old));
    }
}
