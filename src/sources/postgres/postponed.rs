//! The copies that cannot start yet, because their table is locked or is not in the publication yet. Meanwhile inlet
//! keeps reading the log, and skips the changes of these tables.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::locks::{Locks, TABLE_LOCK};
use super::log::PostgresLog;
use super::selection::SelectedTable;
use crate::changelog::TableId;
use crate::connector::TableWaits;
use crate::sources::database::Tables;

const MIN_RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Each retry reads the whole catalog, so the pause is this many times as long as the last read took.
const RETRY_PAUSE_FACTOR: u32 = 10;

#[derive(Default)]
pub struct PostponedCopies {
    /// The reason for each table's copy.
    reasons: BTreeMap<TableId, String>,
    next_retry: Option<Instant>,
}

impl PostponedCopies {
    /// Returns whether the table's copy has to wait, and if so, reports what it waits for.
    pub fn postpone_if_blocked(
        &mut self,
        tables: &mut Tables<PostgresLog>,
        id: &TableId,
        (selected, locks): (&SelectedTable, &Locks),
        reason: &str,
    ) -> bool {
        let oids = selected.source_schema.relation_oids();
        let blocker = match selected.awaits_publication_entry {
            true => locks.blocker_of_publishing(&oids),
            false => locks.blocker_of_reading(&oids),
        };
        match blocker {
            Some(session) => tables.metrics.waits.set(id, TABLE_LOCK, Some(session.to_owned())),
            None if selected.awaits_publication_entry => {
                tables.metrics.waits.set(id, "its entry in the publication", None);
            }
            None => {
                self.reasons.remove(id);
                return false;
            }
        }
        if !tables.copies.tables_needing_copy().contains(id) {
            tables.mark_needs_copy(id);
        }
        self.reasons.insert(id.clone(), reason.to_owned());
        true
    }

    /// Empties the list and clears the reported waits, because the tables are about to be retried. Returns the reason
    /// for each table's copy. `catalog_read` is how long the last read of the catalog took.
    pub fn take(&mut self, waits: &TableWaits, catalog_read: Duration) -> BTreeMap<TableId, String> {
        self.next_retry = Some(Instant::now() + (catalog_read * RETRY_PAUSE_FACTOR).max(MIN_RETRY_PAUSE));
        self.reasons.keys().for_each(|id| waits.clear(id));
        std::mem::take(&mut self.reasons)
    }

    pub fn is_retry_due(&self) -> bool {
        !self.is_empty() && self.next_retry.is_none_or(|time| time <= Instant::now())
    }

    pub fn contains(&self, id: &TableId) -> bool {
        self.reasons.contains_key(id)
    }

    pub fn is_empty(&self) -> bool {
        self.reasons.is_empty()
    }
}
