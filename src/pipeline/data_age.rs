//! How old the data is that readers see, for a whole pipeline and for each of its tables.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::environment::Millis;

/// The times from which the lag is computed. Checkpoint records and heartbeats store times instead of ages, so that the
/// reported lag keeps growing when the pipeline stops writing them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DataAge {
    /// Every table that is not in `tables_behind` has all changes that the source committed before this time.
    pub complete_as_of: Option<Millis>,
    /// The tables that are behind `complete_as_of`, or that wait for something such as a lock, by `db.table`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    tables_behind: BTreeMap<String, TableBehind>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct TableBehind {
    complete_as_of: Millis,
    /// False for a table that is failed, skipped or detached. Such a table may stay behind for weeks. If it counted
    /// toward the pipeline's lag, it would hide a stall of all other tables. This stays false while the table is being
    /// retried, because the retry may fail too.
    is_followed: bool,
}

impl DataAge {
    /// The lag of the followed table that is furthest behind.
    pub fn lag_ms(&self, now: Millis) -> Option<u64> {
        let followed = self.tables_behind.values().filter(|table| table.is_followed);
        let oldest = followed.map(|table| table.complete_as_of).fold(self.complete_as_of?, Ord::min);
        Some(now.since(oldest).as_millis() as u64)
    }

    pub fn table_lag_ms(&self, table: &str, now: Millis) -> Option<u64> {
        let own = self.tables_behind.get(table).map(|table| table.complete_as_of);
        let oldest = own.into_iter().fold(self.complete_as_of?, Ord::min);
        Some(now.since(oldest).as_millis() as u64)
    }

    /// Replaces the set of tables that are behind. `tables` maps each name to whether the table is followed. A table
    /// that was already behind keeps its time, and one that has just fallen behind gets `complete_as_of`.
    pub(super) fn set_tables_behind(&mut self, tables: BTreeMap<String, bool>, complete_as_of: Millis) {
        let earlier = std::mem::take(&mut self.tables_behind);
        for (name, is_followed) in tables {
            let mut table = earlier.get(&name).copied().unwrap_or(TableBehind { complete_as_of, is_followed });
            table.is_followed &= is_followed;
            self.tables_behind.insert(name, table);
        }
    }

    /// Notes that a copy has brought the table up to date, even if the table needs another copy at once.
    pub(super) fn note_finished_copy(&mut self, table: &str) {
        self.tables_behind.remove(table);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_that_is_not_followed_has_a_lag_of_its_own() {
        let (mut age, now) = (DataAge { complete_as_of: Some(Millis(90)), ..DataAge::default() }, Millis(100));
        age.set_tables_behind([("failed".into(), false)].into(), Millis(10));
        age.set_tables_behind([("failed".into(), false), ("locked".into(), true)].into(), Millis(50));
        assert_eq!(["failed", "locked", "current"].map(|table| age.table_lag_ms(table, now)), [90, 50, 10].map(Some));
        assert_eq!(age.lag_ms(now), Some(50));
        age.set_tables_behind([("failed".into(), true), ("locked".into(), true)].into(), Millis(60));
        assert_eq!(age.lag_ms(now), Some(50), "a new try of a failed table does not count");
        age.note_finished_copy("locked");
        assert_eq!(age.lag_ms(now), Some(10));
    }
}
