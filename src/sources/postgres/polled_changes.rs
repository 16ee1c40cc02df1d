//! What is taken from the log for the tables that are polled.
//!
//! Their inserts are applied, so that a table that only grows is never copied again. So are the updates and deletes in
//! a table and its children, if all of them log whole rows. Any other change that the log shows makes the table stale.

use super::checksum::Checksum;
use super::pgoutput::Tuple;
use super::polling::Poller;
use super::row_change::RowChange;
use super::snapshot::Transaction;
use super::table::PostgresTable;

impl Poller {
    /// Returns whether a change of a polled table can be applied, and marks the table as stale if not. A table that is
    /// already stale may lack the row that an update or a delete means.
    pub fn admit_row(&mut self, table: &PostgresTable, change: &RowChange) -> bool {
        let is_insert = !change.is_update && change.old.is_none();
        let has_old_row = table.follows_whole_rows() && change.old.is_some() && change.old_is_whole;
        let is_admitted = is_insert || (has_old_row && !self.is_stale(table.oid));
        if !is_admitted {
            self.mark_stale(table.oid);
        }
        is_admitted
    }

    /// Returns whether a TRUNCATE can be applied to a polled table, and marks the table as stale if not. `truncated` has
    /// the oids of all tables in the statement, among them this table or one of its children.
    pub fn admit_truncate(
        &mut self,
        table: &PostgresTable,
        transaction: Transaction,
        truncated: &[u32],
        is_copying: bool,
    ) -> bool {
        let is_whole = !table.has_children || table.storage.iter().all(|member| truncated.contains(&member.oid));
        // A running copy does not start over, or the copy of a table that is truncated all the time would never end.
        let is_admitted = is_whole && !is_copying;
        if is_admitted {
            self.note_truncate(table.oid, transaction)
        } else {
            self.mark_stale(table.oid)
        }
        is_admitted
    }

    /// Must be called for each change that is written to a polled table.
    pub fn add_to_checksum(&mut self, table: &PostgresTable, change: &RowChange) {
        let of = |row: &Option<Tuple>| row.as_deref().map(Checksum::of_row).unwrap_or_default();
        self.note_change(table.oid, change.transaction, of(&change.new) - of(&change.old));
    }
}
