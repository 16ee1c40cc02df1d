//! The logged changes of a table that are held back while the table is read in one snapshot.
//!
//! A foreign key's cascade, or an update that omits values, can be applied only to a table that has all of its rows. A
//! source may therefore ask for a copy with a backlog. The first such change, and every change after it, waits here
//! until the copy has finished. The changes are then sent in the order of the log, within the checkpoint that publishes
//! the copy.

use crate::changelog::Cascade;
use crate::sources::rows::DecodedRows;

/// The estimated memory for a cascade, and for each parent change that the sink keeps for it.
const BYTES_PER_CASCADE_PART: usize = 512;

pub(super) enum HeldChange {
    Rows(DecodedRows),
    /// A cascade that [resumes](Cascade::resumes) what the sink has postponed.
    Cascade(Cascade),
}

#[derive(Default)]
pub(super) struct Backlog {
    pub changes: Vec<HeldChange>,
    pub bytes: usize,
    /// Whether any of the changes depends on the copied rows.
    pub needs_copied_rows: bool,
}

impl Backlog {
    pub fn push_rows(&mut self, rows: DecodedRows) {
        self.bytes += rows.batch.memory_bytes();
        self.needs_copied_rows |= !rows.batch.unchanged_values.is_empty();
        self.changes.push(HeldChange::Rows(rows));
    }

    /// `parent_changes` is the number of changes in the cascade that was postponed.
    pub fn push_cascade(&mut self, resuming: Cascade, parent_changes: usize) {
        self.bytes += (1 + parent_changes) * BYTES_PER_CASCADE_PART;
        self.needs_copied_rows = true;
        self.changes.push(HeldChange::Cascade(resuming));
    }
}
