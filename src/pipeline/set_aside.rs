//! Remembers why tables have been set aside, and decides when each one is tried again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::SetAsideTable;
use crate::changelog::TableId;
use crate::connector::SetAside;
use crate::error::{Error, Result};
use crate::events::InternalEvent;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// The longest pause between two retries. A retry that starts a copy also waits for the
/// [back-off](crate::connector::Backoff) of copies, whose pauses grow with the load on the source.
const MAX_PAUSE: Duration = Duration::from_secs(30);
const MAX_NAMES_SHOWN: usize = 10;

/// The tables that have been set aside, and whose new copy has not finished yet.
#[derive(Default)]
pub(super) struct SetAsideTables(BTreeMap<TableId, Entry>);

struct Entry {
    table: SetAsideTable,
    /// Whether the table's new copy has delivered rows. Until then the table is still reported as set aside, so that
    /// its state does not flap when each retry fails immediately.
    is_recovering: bool,
    /// The cause that this process has last logged.
    logged: Option<SetAside>,
    retries: u32,
    next_retry: Instant,
}

impl Entry {
    fn new(table: SetAsideTable) -> Self {
        Self { table, is_recovering: false, logged: None, retries: 0, next_retry: Instant::now() }
    }

    fn start_pause(&mut self) {
        self.next_retry = Instant::now() + FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.retries)).min(MAX_PAUSE);
    }
}

impl SetAsideTables {
    /// Resets the set to the tables that a checkpoint has `stored`, and makes all of them due for a retry. Any other
    /// entry is no longer reported, but keeps its retry count in case its table fails again.
    pub fn restore(&mut self, stored: &[SetAsideTable]) {
        self.0.values_mut().for_each(|entry| entry.is_recovering = true);
        for table in stored {
            let logged = self.0.remove(&table.source).and_then(|entry| entry.logged);
            self.0.insert(table.source.clone(), Entry { logged, ..Entry::new(table.clone()) });
        }
    }

    pub fn insert(&mut self, table: SetAsideTable) {
        let entry = self.0.entry(table.source.clone()).or_insert_with(|| Entry::new(table.clone()));
        // The earlier targets are kept. Routing forgets a target to which the table has contributed no rows, although
        // that target still lacks the table's rows.
        entry.table = SetAsideTable { cause: table.cause, ..entry.table.with_targets(table.targets) };
        entry.is_recovering = false;
        entry.start_pause();
        let (table, cause) = (entry.table.source.to_string(), entry.table.cause.clone());
        if entry.logged.replace(cause.clone()).as_ref() != Some(&cause) {
            match cause {
                SetAside::Failed { error, help } => InternalEvent::TableFailed { table, error, help }.emit(),
                SetAside::Skipped { reason } => InternalEvent::TableSkipped { table, reason }.emit(),
            }
        }
    }

    pub fn note_copied_rows(&mut self, table: &TableId) {
        if let Some(entry) = self.0.get_mut(table) {
            entry.is_recovering = true;
        }
    }

    /// Forgets a table whose copy has finished, or that has left the pipeline. Returns whether it was known.
    pub fn remove(&mut self, table: &TableId) -> bool {
        self.0.remove(table).is_some()
    }

    pub fn reported(&self) -> impl Iterator<Item = &SetAsideTable> {
        self.0.values().filter(|entry| !entry.is_recovering).map(|entry| &entry.table)
    }

    /// Returns the tables that are due for a retry, and starts their next pause. `is_waiting` must return false for a
    /// table whose retry is still running.
    pub fn take_due(&mut self, is_waiting: impl Fn(&TableId) -> bool) -> BTreeSet<TableId> {
        let (now, mut due) = (Instant::now(), BTreeSet::new());
        for (table, entry) in self.0.iter_mut().filter(|(table, entry)| entry.next_retry <= now && is_waiting(table)) {
            entry.retries = entry.retries.saturating_add(1);
            entry.start_pause();
            due.insert(table.clone());
        }
        due
    }
}

/// Returns an error if any of these tables has failed. Skipped tables do not count.
pub(super) fn require_no_failure(tables: &[SetAsideTable]) -> Result<()> {
    let failed = Vec::from_iter(tables.iter().filter_map(|table| match &table.cause {
        SetAside::Failed { error, help } => Some((table.source.to_string(), error, help)),
        SetAside::Skipped { .. } => None,
    }));
    let Some((first, error, help)) = failed.first() else { return Ok(()) };
    let mut message = format!("{first} has failed: {error}");
    if failed.len() > 1 {
        let mut names = Vec::from_iter(failed[1..].iter().take(MAX_NAMES_SHOWN).map(|(name, ..)| name.as_str()));
        names.extend((failed.len() > MAX_NAMES_SHOWN + 1).then_some("others"));
        message += &format!(" (`inlet status` shows why {} failed too)", names.join(", "));
    }
    Err(Error::data(message).help(help))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::environment::Millis;

    fn failed(since: i64) -> SetAsideTable {
        let cause = SetAside::failed(&Error::data("a test"));
        SetAsideTable { source: TableId::new("shop", "orders"), targets: Vec::new(), cause, since: Millis(since) }
    }

    #[tokio::test(start_paused = true)]
    async fn the_pauses_between_tries_double_and_the_time_of_the_first_failure_stays() {
        let (mut tables, mut pauses) = (SetAsideTables::default(), Vec::new());
        for nth in 0..7 {
            tables.insert(failed(nth));
            let began = Instant::now();
            while tables.take_due(|_| true).is_empty() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            pauses.push(began.elapsed().as_secs());
        }
        assert_eq!(pauses, [1, 2, 4, 8, 16, 30, 30]);
        assert_eq!(Vec::from_iter(tables.reported().map(|table| table.since)), [Millis(0)]);
    }
}
