//! Keeps the polled tables equal to their source. A table is polled if the log lacks some of its changes.
//!
//! The copy of such a table also yields its [`Checksum`], which is then updated with each row from the log. So the
//! pipeline always knows the checksum of the rows in the lake. From time to time the server computes the checksum of
//! the source table, in a snapshot whose place in the log is known. If the two checksums differ, the table is stale,
//! and is copied again.
//!
//! The server's statistics only decide how soon a table is checked, because they lag and can be reset or turned off.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::check_round::CheckRound;
use super::checksum::Checksum;
use super::connection::Connection;
use super::lsn::Lsn;
use super::polled_table::{CopyResult, PolledTable};
use super::session::Session;
use super::snapshot::Transaction;
use super::table::PostgresTable;
use crate::changelog::TableId;
use crate::error::Result;

/// If the statistics show no change, a table is not checked again for this many times as long as its last check took.
const QUIET_PAUSE_FACTOR: u32 = 100;
/// With many polled tables, the pause factor is this number times the table count, so that the checks of all quiet
/// tables together take a tenth of the time.
const QUIET_PAUSE_FACTOR_PER_TABLE: u32 = 10;

pub struct Poller {
    /// The polled tables, by oid.
    tables: BTreeMap<u32, PolledTable>,
    /// Set for a run that ends by itself (`--once`), to the end of the log when the run began. Such a run checks every
    /// table at its start. It copies no table twice, even if it has to restart from a checkpoint.
    once_start_position: Option<Lsn>,
    /// When the pipeline requested copies of some tables, as long as these copies have not all finished.
    recopying_since: Option<Instant>,
    /// The oids of the tables whose copies have started since the last moment at which no copy was running.
    copied_together: BTreeSet<u32>,
    round: Option<CheckRound>,
    connection: Option<Arc<Connection>>,
}

impl Poller {
    pub fn new(saved: &BTreeMap<u32, Checksum>, once_start_position: Option<Lsn>) -> Self {
        let tables = saved.iter().map(|(&oid, &checksum)| (oid, PolledTable::restored(checksum))).collect();
        Self {
            tables,
            once_start_position,
            recopying_since: None,
            copied_together: BTreeSet::new(),
            round: None,
            connection: None,
        }
    }

    pub fn is_once_run(&self) -> bool {
        self.once_start_position.is_some()
    }

    /// Whether the run ends by itself and has already copied the table, possibly before a restart from a checkpoint.
    pub fn is_copied_in_once_run(&self, table: &PostgresTable) -> bool {
        self.once_start_position.is_some_and(|began| table.copied_from > began)
    }

    /// Records that the pipeline has requested copies. If routes merge several tables into one, a copy of one table
    /// makes the pipeline request copies of the others. Further copies of polled tables must wait for the requested
    /// ones, or the merged table would never be complete.
    pub fn note_requested_copies(&mut self) {
        self.recopying_since.get_or_insert_with(Instant::now);
    }

    /// Must be called when no table is being copied. The tables that were copied together with requested copies are
    /// then not copied again for a while. The length of that pause depends on how long all of these copies took.
    pub fn note_end_of_copies(&mut self) {
        let copied = std::mem::take(&mut self.copied_together);
        let Some(since) = self.recopying_since.take() else { return };
        for (_, table) in self.tables.iter_mut().filter(|(oid, _)| copied.contains(oid)) {
            table.start_pause(since.elapsed());
        }
    }

    /// The checksums that a checkpoint stores. A polled table without a stored checksum is copied at the next start.
    pub fn checksums(&self) -> BTreeMap<u32, Checksum> {
        self.tables.iter().filter_map(|(&oid, table)| Some((oid, table.checksum()?))).collect()
    }

    /// Sets which tables are polled, given each table's oid and activity counter. That counter changes when the catalog
    /// or the statistics show a change that the log does not deliver. A table that has no checksum yet starts as stale.
    pub fn set_polled_tables(&mut self, activities: &BTreeMap<u32, u64>) {
        self.tables.retain(|oid, _| activities.contains_key(oid));
        for (&oid, &activity) in activities {
            self.tables.entry(oid).or_insert_with(PolledTable::stale).activity_counter = activity;
        }
    }

    pub fn note_copy(&mut self, oid: u32) {
        self.copied_together.insert(oid);
        self.tables.insert(oid, PolledTable::being_copied());
        if let Some(round) = &mut self.round {
            round.forget(oid);
        }
    }

    pub fn copy_result(&self, oid: u32) -> CopyResult {
        self.tables.get(&oid).map(|table| table.copy_result.clone()).unwrap_or_default()
    }

    /// Adds the difference that a logged change makes to the table's checksum.
    pub fn note_change(&mut self, oid: u32, transaction: Transaction, difference: Checksum) {
        if let Some(table) = self.tables.get_mut(&oid) {
            table.add_to_checksum(difference);
        }
        if let Some(expected) = self.round.as_mut().and_then(|round| round.expected_checksum_mut(oid, transaction)) {
            *expected = *expected + difference;
        }
    }

    /// Notes a truncate of a table that is not being copied.
    pub fn note_truncate(&mut self, oid: u32, transaction: Transaction) {
        if let Some(table) = self.tables.get_mut(&oid) {
            table.truncate();
        }
        if let Some(expected) = self.round.as_mut().and_then(|round| round.expected_checksum_mut(oid, transaction)) {
            *expected = Checksum::default();
        }
    }

    pub fn mark_stale(&mut self, oid: u32) {
        if let Some(table) = self.tables.get_mut(&oid) {
            table.is_stale = true;
        }
    }

    pub fn is_stale(&self, oid: u32) -> bool {
        self.tables.get(&oid).is_some_and(|table| table.is_stale)
    }

    /// Whether the table is stale and may be copied now. The caller still has to observe the back-off pause that
    /// applies to all repeated copies.
    pub fn is_due_for_copy(&self, oid: u32) -> bool {
        let is_due =
            |table: &PolledTable| !table.was_copied_in_this_run || (!self.is_once_run() && table.is_pause_over());
        let may_copy = self.is_once_run() || self.recopying_since.is_none();
        may_copy && self.tables.get(&oid).is_some_and(|table| table.is_stale && is_due(table))
    }

    /// The oids of the tables to check in a new round, the cheapest first. The list is empty while a round is running.
    pub fn due_for_check(&self) -> Vec<u32> {
        let quiet_pause = QUIET_PAUSE_FACTOR.max(QUIET_PAUSE_FACTOR_PER_TABLE.saturating_mul(self.tables.len() as u32));
        let is_due = |table: &PolledTable| table.checksum().is_some() && table.is_due_for_check(quiet_pause);
        let mut due = Vec::from_iter(self.tables.iter().filter(|(_, table)| self.round.is_none() && is_due(table)));
        due.sort_by_key(|(_, table)| table.last_check_duration());
        due.into_iter().map(|(&oid, _)| oid).collect()
    }

    /// Starts to check the `due` tables. Every change read from the log must already be visible to queries, and the log
    /// must not be read further until this returns.
    pub async fn start_round(&mut self, session: &Session, due: Vec<(Arc<TableId>, Arc<PostgresTable>)>) -> Result<()> {
        let connection = match &self.connection {
            Some(connection) => connection.clone(),
            None => self.connection.insert(Arc::new(Connection::open(&session.server).await?)).clone(),
        };
        let mut expected = BTreeMap::new();
        for (_, table) in &due {
            if let Some(polled) = self.tables.get_mut(&table.oid) {
                polled.begin_check();
                expected.extend(polled.checksum().map(|checksum| (table.oid, checksum)));
            }
        }
        self.round = Some(CheckRound::start(session, connection, due, expected).await?);
        Ok(())
    }

    pub fn is_checking(&self) -> bool {
        self.round.is_some()
    }

    /// Waits until a check has ended. Cancelling the wait loses nothing.
    pub async fn receive(&mut self) {
        match self.round.as_mut().filter(|round| !round.has_all_results()) {
            Some(round) => round.receive().await,
            None => std::future::pending().await,
        }
    }

    /// Whether there is something to compare when the log has been read up to `position`.
    pub fn has_results(&mut self, position: Lsn) -> bool {
        self.round.as_mut().is_some_and(|round| round.has_results(position))
    }

    /// Marks the tables as stale whose checksum is not the expected one. Returns whether one of them is due for a copy.
    pub fn compare_checksums(&mut self) -> Result<bool> {
        let Some(mut round) = self.round.take() else { return Ok(false) };
        let mut wants_copy = false;
        for (oid, check, expected) in round.take_results()? {
            if let Some(table) = self.tables.get_mut(&oid) {
                // A run that ends by itself has no further round.
                table.end_check(check, expected, self.once_start_position.is_some());
                wants_copy |= self.is_due_for_copy(oid);
            }
        }
        self.round = (!round.has_all_results()).then_some(round);
        Ok(wants_copy)
    }
}
