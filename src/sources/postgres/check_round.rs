//! A round of checks: the server computes the checksums of some polled tables (see `polling.rs`) in one snapshot, while
//! inlet keeps reading the log.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TryRecvError;
use tokio_util::task::AbortOnDropHandle;

use super::blocking::{BlockedSession, BlockingCanceller};
use super::checksum::{self, Checksum, ChecksumScan};
use super::connection::Connection;
use super::locks::{LOCK_TIMEOUT, is_lock_timeout};
use super::lsn::Lsn;
use super::session::Session;
use super::snapshot::{Snapshot, Transaction};
use super::table::PostgresTable;
use crate::changelog::TableId;
use crate::error::{Kind, Result};

/// Releases a table's lock, and keeps the snapshot.
const RELEASE_LOCK_SQL: &str = "ROLLBACK TO unlocked";

/// A table's oid, with the outcome of its check.
type CheckResult = Result<(u32, CheckOutcome)>;

pub enum CheckOutcome {
    Scanned(ChecksumScan),
    /// The table has been altered or dropped, or the user may not read it. The table's next copy will find the cause.
    Failed,
    /// The check was cancelled because a migration was waiting for it, or had the table locked.
    Interrupted,
}

pub struct CheckRound {
    snapshot: Snapshot,
    /// All transactions that the snapshot sees are in the log before this position.
    end: Lsn,
    /// What each table's checksum should be in the snapshot, by oid. It is final once the log is past `end`.
    expected: BTreeMap<u32, Checksum>,
    results: mpsc::UnboundedReceiver<CheckResult>,
    received: Vec<CheckResult>,
    has_all_results: bool,
    _task: AbortOnDropHandle<()>,
}

impl CheckRound {
    /// Starts the checks on `connection`. `expected` has the tables' checksums at the current position in the log.
    pub async fn start(
        session: &Session,
        connection: Arc<Connection>,
        tables: Vec<(Arc<TableId>, Arc<PostgresTable>)>,
        expected: BTreeMap<u32, Checksum>,
    ) -> Result<Self> {
        // Parallel scans are turned off, because the pauses between checks assume that a scan uses one process.
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ;
             SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL lock_timeout = '{LOCK_TIMEOUT}'"
        );
        let snapshot = Snapshot::begin(&connection, &begin).await?;
        let end = session.connection.log_end().await?;
        let (sender, results) = mpsc::unbounded_channel();
        let canceller = session.monitor.canceller();
        let task = tokio::spawn(async move {
            if let Err(error) = check_tables(&connection, &canceller, &tables, &sender).await {
                // The send fails only if the run has ended.
                let _ = sender.send(Err(error));
            }
        });
        let _task = AbortOnDropHandle::new(task);
        Ok(Self { snapshot, end, expected, results, received: Vec::new(), has_all_results: false, _task })
    }

    /// Returns the checksum that the table's check should find, so that the caller can adjust it for a logged
    /// transaction. Returns `None` if the table is not being checked, or if the snapshot does not see the transaction.
    pub fn expected_checksum_mut(&mut self, oid: u32, transaction: Transaction) -> Option<&mut Checksum> {
        if self.snapshot.sees(transaction) { self.expected.get_mut(&oid) } else { None }
    }

    /// Ignores the result of the table's check.
    pub fn forget(&mut self, oid: u32) {
        self.expected.remove(&oid);
    }

    pub fn has_all_results(&self) -> bool {
        self.has_all_results
    }

    /// Waits until a check has ended. Cancelling the wait loses nothing.
    pub async fn receive(&mut self) {
        match self.results.recv().await {
            Some(result) => self.received.push(result),
            None => self.has_all_results = true,
        }
    }

    /// Whether there are results to take, or the round has ended. `position` is how far the log has been read. This is
    /// always false until the log has reached `end`.
    pub fn has_results(&mut self, position: Lsn) -> bool {
        if position < self.end {
            return false;
        }
        loop {
            match self.results.try_recv() {
                Ok(result) => self.received.push(result),
                Err(reason) => {
                    self.has_all_results = reason == TryRecvError::Disconnected;
                    return self.has_all_results || !self.received.is_empty();
                }
            }
        }
    }

    /// Takes the checks that have ended, each with its table's oid and the checksum that it should have found.
    pub fn take_results(&mut self) -> Result<Vec<(u32, CheckOutcome, Checksum)>> {
        let mut results = Vec::new();
        for result in self.received.drain(..) {
            let (oid, check) = result?;
            results.extend(self.expected.remove(&oid).map(|expected| (oid, check, expected)));
        }
        Ok(results)
    }
}

async fn check_tables(
    connection: &Connection,
    canceller: &BlockingCanceller,
    mut tables: &[(Arc<TableId>, Arc<PostgresTable>)],
    results: &mpsc::UnboundedSender<CheckResult>,
) -> Result<()> {
    // The send fails only if the run has ended.
    let report = |table: &PostgresTable, check| drop(results.send(Ok((table.oid, check))));
    connection.execute("SAVEPOINT unlocked").await?;
    while !tables.is_empty() {
        let scan_all = async {
            while let [(id, table), rest @ ..] = tables {
                let check = match checksum::scan(connection, id, table).await {
                    Ok(scan) => CheckOutcome::Scanned(scan),
                    Err(error) if is_lock_timeout(&error) => CheckOutcome::Interrupted,
                    Err(error) if error.kind() == Kind::Unreachable => return Err(error),
                    Err(_) => CheckOutcome::Failed,
                };
                report(table, check);
                tables = rest;
                connection.execute(RELEASE_LOCK_SQL).await?;
            }
            Ok(())
        };
        let interrupted = match canceller.run(connection, scan_all).await? {
            Ok(()) => break,
            Err(BlockedSession::WaitsForLock) => tables.split_off(..1),
            // A statement such as `CREATE INDEX CONCURRENTLY` waits for this whole transaction, so all remaining checks
            // are given up.
            Err(BlockedSession::WaitsForTransaction) => Some(std::mem::take(&mut tables)),
        };
        connection.execute(RELEASE_LOCK_SQL).await?;
        interrupted.into_iter().flatten().for_each(|(_, table)| report(table, CheckOutcome::Interrupted));
    }
    connection.execute("ROLLBACK").await
}
