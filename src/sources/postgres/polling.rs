//! Keeps the tables equal whose changes the log does not all have.
//!
//! The copy of such a table also yields its [`Checksum`], and each row that the log brings is added to that. So the
//! pipeline always knows the checksum of what the lake has. From time to time the server computes that of the table, in
//! a snapshot that is tied to the log. If the two differ, the table is stale, and is copied again.
//!
//! The server's statistics only decide how soon a table is checked. They come late, and can be reset or turned off.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::checksum::{self, Checksum, Scan};
use super::connection::Connection;
use super::lsn::Lsn;
use super::snapshot::{Snapshot, Transaction};
use super::table::Table;
use super::watch::{Waiter, Watch, Watcher};
use crate::changelog::TableId;
use crate::error::{Kind, Result};

/// After its check, or the copies for a merged table, a busy table is left alone for this many times as long as that took.
const BUSY_PAUSE: u32 = 4;
/// The same for a table that has not changed according to the statistics.
const QUIET_PAUSE: u32 = 100;
/// With many quiet tables, the pause grows by this for each, so that all checks together take a tenth of the time.
const QUIET_PAUSE_FOR_EACH_TABLE: u32 = 10;
/// After this many checks in a row have given way to migrations, the table is copied, since a copy can carry on.
const MOST_INTERRUPTIONS: u32 = 3;
/// Releases a table's lock, and keeps the snapshot.
const UNLOCK: &str = "ROLLBACK TO unlocked";

/// Where a copy leaves its result.
pub type CopyResult = Arc<OnceLock<Scan>>;

#[derive(Default)]
struct Polled {
    copy: CopyResult,
    was_copied_in_this_run: bool,
    /// For a table that was copied together with others, the end of its pause.
    rests_until: Option<Instant>,
    /// What the log has added to the copy's checksum.
    logged: Checksum,
    /// Whether the source is known to have changed in a way that the lake lacks.
    is_stale: bool,
    last_check: Option<Scan>,
    /// How many checks have given way to a migration since the last one that ended.
    interruptions: u32,
    /// A number that changes when the statistics show a change that the log lacks, and its value at the last check.
    activity: u64,
    checked_activity: u64,
}

impl Polled {
    /// That of the rows in the lake. `None` during a copy, and for a stale table.
    fn checksum(&self) -> Option<Checksum> {
        self.copy.get().filter(|_| !self.is_stale).map(|copy| copy.checksum + self.logged)
    }

    fn has_rested(&self) -> bool {
        self.copy.get().is_some() && self.rests_until.is_none_or(|end| end <= Instant::now())
    }

    fn is_due_for_check(&self, quiet_pause: u32) -> bool {
        let is_quiet = self.last_check.is_some() && self.activity == self.checked_activity;
        let pause = if is_quiet { quiet_pause } else { BUSY_PAUSE };
        self.last_check.as_ref().or(self.copy.get()).is_some_and(|last| last.ended.elapsed() >= last.took * pause)
    }
}

/// The checks of some tables in one snapshot, which run beside the reading of the log.
struct Round {
    snapshot: Snapshot,
    /// The log has all that the snapshot sees before this.
    end: Lsn,
    /// What each table's checksum should be in the snapshot, by oid. It is final once the log is past `end`.
    expected: BTreeMap<u32, Checksum>,
    results: mpsc::UnboundedReceiver<CheckResult>,
    received: Vec<CheckResult>,
    has_all_results: bool,
    _task: AbortOnDropHandle<()>,
}

/// A table's oid, with the end of its check.
type CheckResult = Result<(u32, Check)>;

enum Check {
    Scanned(Scan),
    /// The table has been altered or dropped, or may not be read. Its copy will find out which.
    Failed,
    /// It has given way to a migration.
    Interrupted,
}

pub struct Poller {
    /// By oid.
    tables: BTreeMap<u32, Polled>,
    /// For a run that is to end, where the log ended when it began. Such a run checks every table at its start, and
    /// copies none twice, even if it has to start over from a checkpoint.
    once: Option<Lsn>,
    /// If the pipeline has started over in order to copy some tables, and they are not all copied yet: since when.
    recopying_since: Option<Instant>,
    round: Option<Round>,
    connection: Option<Arc<Connection>>,
}

impl Poller {
    pub fn new(saved: &BTreeMap<u32, Checksum>, once: Option<Lsn>, is_recopying: bool) -> Self {
        let restore = |(&oid, &checksum)| {
            let copy = Scan { checksum, took: Duration::ZERO, ended: Instant::now() };
            (oid, Polled { copy: Arc::new(copy.into()), ..Polled::default() })
        };
        let tables = saved.iter().map(restore).collect();
        Self { tables, once, recopying_since: is_recopying.then(Instant::now), round: None, connection: None }
    }

    pub fn is_once(&self) -> bool {
        self.once.is_some()
    }

    /// Whether the run is to end, and has copied the table before it started over.
    pub fn is_done_with(&self, table: &Table) -> bool {
        self.once.is_some_and(|began| table.copied_from > began)
    }

    /// To be called when no table is being copied.
    ///
    /// Where routes merge several tables into one, a copy of one has the pipeline start over and copy them all. Another
    /// copy must wait for that, or the merged table would never be whole. The pause after it is measured by all of it.
    pub fn note_end_of_copies(&mut self) {
        let Some(since) = self.recopying_since.take() else { return };
        for table in self.tables.values_mut().filter(|table| table.was_copied_in_this_run) {
            table.rests_until = Some(Instant::now() + since.elapsed() * BUSY_PAUSE);
        }
    }

    /// What a checkpoint keeps. A table that is not among these is copied at the next start.
    pub fn checksums(&self) -> BTreeMap<u32, Checksum> {
        self.tables.iter().filter_map(|(&oid, table)| Some((oid, table.checksum()?))).collect()
    }

    /// Takes the tables that are polled now, each with its activity. One that has no checksum is stale.
    pub fn keep(&mut self, activities: &BTreeMap<u32, u64>) {
        self.tables.retain(|oid, _| activities.contains_key(oid));
        for (&oid, &activity) in activities {
            self.tables.entry(oid).or_insert_with(|| Polled { is_stale: true, ..Polled::default() }).activity =
                activity;
        }
    }

    pub fn note_copy(&mut self, oid: u32) {
        self.tables.insert(oid, Polled { was_copied_in_this_run: true, ..Polled::default() });
        if let Some(round) = &mut self.round {
            round.expected.remove(&oid);
        }
    }

    pub fn copy_result(&self, oid: u32) -> CopyResult {
        self.tables.get(&oid).map(|table| table.copy.clone()).unwrap_or_default()
    }

    /// Takes the difference that a logged change makes to the table's checksum.
    pub fn note_change(&mut self, oid: u32, transaction: Transaction, difference: Checksum) {
        if let Some(table) = self.tables.get_mut(&oid) {
            table.logged = table.logged + difference;
        }
        if let Some(expected) = self.expected_after(oid, transaction) {
            *expected = *expected + difference;
        }
    }

    /// For a table that is not being copied.
    pub fn note_truncate(&mut self, oid: u32, transaction: Transaction) {
        if let Some(table) = self.tables.get_mut(&oid) {
            table.logged = Checksum::default() - table.copy.get().map(|copy| copy.checksum).unwrap_or_default();
        }
        if let Some(expected) = self.expected_after(oid, transaction) {
            *expected = Checksum::default();
        }
    }

    /// What a check that is under way should find, if it sees the transaction.
    fn expected_after(&mut self, oid: u32, transaction: Transaction) -> Option<&mut Checksum> {
        self.round.as_mut().filter(|round| round.snapshot.sees(transaction))?.expected.get_mut(&oid)
    }

    pub fn mark_stale(&mut self, oid: u32) {
        if let Some(table) = self.tables.get_mut(&oid) {
            table.is_stale = true;
        }
    }

    pub fn is_stale(&self, oid: u32) -> bool {
        self.tables.get(&oid).is_some_and(|table| table.is_stale)
    }

    /// Whether the table is stale, and waits for nothing but the pause that all repeated copies have.
    pub fn is_due_for_copy(&self, oid: u32) -> bool {
        let is_due = |table: &Polled| !table.was_copied_in_this_run || (!self.is_once() && table.has_rested());
        let may_copy = self.is_once() || self.recopying_since.is_none();
        may_copy && self.tables.get(&oid).is_some_and(|table| table.is_stale && is_due(table))
    }

    /// The oids of the tables for a new round, the cheapest first. There are none while a round is under way.
    pub fn due_for_check(&self) -> Vec<u32> {
        let quiet_pause = QUIET_PAUSE.max(QUIET_PAUSE_FOR_EACH_TABLE.saturating_mul(self.tables.len() as u32));
        let is_due = |table: &Polled| table.checksum().is_some() && table.is_due_for_check(quiet_pause);
        let mut due = Vec::from_iter(self.tables.iter().filter(|(_, table)| self.round.is_none() && is_due(table)));
        due.sort_by_key(|(_, table)| table.last_check.map(|check| check.took));
        due.into_iter().map(|(&oid, _)| oid).collect()
    }

    /// All of the log that has been read must be visible to queries, and no more may be read until this returns.
    pub async fn start_round(
        &mut self,
        watcher: &Watcher,
        main: &Connection,
        due: Vec<(Arc<TableId>, Arc<Table>)>,
    ) -> Result<()> {
        let connection = match &self.connection {
            Some(connection) => connection.clone(),
            None => self.connection.insert(Arc::new(Connection::open(watcher.server()).await?)).clone(),
        };
        // The pauses are meant for a scan that uses one process.
        connection
            .execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL max_parallel_workers_per_gather = 0")
            .await?;
        let snapshot = Snapshot::of(&connection).await?;
        let mut expected = BTreeMap::new();
        for (_, table) in &due {
            if let Some(polled) = self.tables.get_mut(&table.oid) {
                polled.checked_activity = polled.activity;
                expected.extend(polled.checksum().map(|checksum| (table.oid, checksum)));
            }
        }
        let (end, (sender, results)) = (main.log_end().await?, mpsc::unbounded_channel());
        let watch = watcher.watch();
        let task = tokio::spawn(async move {
            if let Err(error) = check(&connection, &watch, &due, &sender).await {
                // If nobody listens, the run has ended.
                let _ = sender.send(Err(error));
            }
        });
        let _task = AbortOnDropHandle::new(task);
        self.round =
            Some(Round { snapshot, end, expected, results, received: Vec::new(), has_all_results: false, _task });
        Ok(())
    }

    pub fn is_checking(&self) -> bool {
        self.round.is_some()
    }

    /// Waits until a check has ended. Cancelling the wait loses nothing.
    pub async fn receive(&mut self) {
        match self.round.as_mut().filter(|round| !round.has_all_results) {
            Some(round) => match round.results.recv().await {
                Some(result) => round.received.push(result),
                None => round.has_all_results = true,
            },
            None => std::future::pending().await,
        }
    }

    /// Whether there is something to `compare` when the log has been read up to `position`.
    pub fn has_results(&mut self, position: Lsn) -> bool {
        let Some(round) = self.round.as_mut().filter(|round| position >= round.end) else { return false };
        loop {
            match round.results.try_recv() {
                Ok(result) => round.received.push(result),
                Err(reason) => {
                    round.has_all_results = reason == TryRecvError::Disconnected;
                    return round.has_all_results || !round.received.is_empty();
                }
            }
        }
    }

    /// Marks the tables stale that are not as expected. Returns whether one of them is due for a copy.
    pub fn compare(&mut self) -> Result<bool> {
        let Some(mut round) = self.round.take() else { return Ok(false) };
        let mut wants_copy = false;
        for result in round.received.drain(..) {
            let (oid, check) = result?;
            if let Some((expected, table)) = round.expected.remove(&oid).zip(self.tables.get_mut(&oid)) {
                (table.last_check, table.interruptions) = match check {
                    Check::Scanned(scan) => (Some(scan), 0),
                    Check::Failed | Check::Interrupted => (None, table.interruptions + 1),
                };
                table.is_stale |= match check {
                    Check::Scanned(scan) => scan.checksum != expected,
                    Check::Failed => true,
                    // A run that is to end has no further round.
                    Check::Interrupted => self.once.is_some() || table.interruptions >= MOST_INTERRUPTIONS,
                };
                wants_copy |= self.is_due_for_copy(oid);
            }
        }
        self.round = (!round.has_all_results).then_some(round);
        Ok(wants_copy)
    }
}

async fn check(
    connection: &Connection,
    watch: &Watch,
    mut tables: &[(Arc<TableId>, Arc<Table>)],
    results: &mpsc::UnboundedSender<CheckResult>,
) -> Result<()> {
    // If nobody listens, the run has ended.
    let report = |table: &Table, check| drop(results.send(Ok((table.oid, check))));
    connection.execute("SAVEPOINT unlocked").await?;
    while !tables.is_empty() {
        let scan_all = async {
            while let [(id, table), rest @ ..] = tables {
                let check = match checksum::scan(connection, id, table).await {
                    Ok(scan) => Check::Scanned(scan),
                    Err(error) if error.kind() == Kind::Unreachable => return Err(error),
                    Err(_) => Check::Failed,
                };
                report(table, check);
                tables = rest;
                connection.execute(UNLOCK).await?;
            }
            Ok(())
        };
        let interrupted = match watch.run(connection, scan_all).await? {
            Ok(()) => break,
            Err(Waiter::ForLock) => tables.split_off(..1),
            Err(Waiter::ForTransaction) => Some(std::mem::take(&mut tables)),
        };
        connection.execute(UNLOCK).await?;
        interrupted.into_iter().flatten().for_each(|(_, table)| report(table, Check::Interrupted));
    }
    connection.execute("ROLLBACK").await
}
