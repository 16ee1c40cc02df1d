//! Cancels inlet's statements when they block the application's statements.
//!
//! Even a reader's lock blocks a migration, and every statement on the table then queues behind the migration. So while
//! one of inlet's statements runs, another connection keeps checking whether a session is waiting for it, and cancels
//! the statement if so.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use super::connection::Connection;
use super::locks::{self, TABLE_LOCK};
use super::login::IS_INLET_SESSION;
use crate::changelog::TableId;
use crate::connector::TableWaits;
use crate::error::{Error, Result};
use crate::sources::database::ServerConfig;

/// How often to look for blocked sessions. This is well below the default `deadlock_timeout`, so a migration does not
/// become the victim of a deadlock either.
const POLL_INTERVAL: Duration = Duration::from_millis(150);
/// Every this many polls, or about once a second, the canceller also checks whether its own statement waits for a lock.
const POLLS_PER_REPORT: u32 = 6;
/// Returns NULL if no session is blocked, true if a session waits for inlet's transaction, and false if it waits for a
/// lock. inlet's own sessions do not count, because two of them would keep cancelling each other.
fn waiters_sql() -> String {
    format!("
    SELECT bool_or(locktype = 'virtualxid') FROM pg_locks l
    WHERE CASE WHEN NOT granted AND locktype IN ('relation', 'object', 'virtualxid') THEN $1 = ANY (pg_blocking_pids(pid)) END
      AND NOT EXISTS (SELECT FROM pg_stat_activity a WHERE a.pid = l.pid AND {IS_INLET_SESSION})")
}

/// What a blocked session is waiting for.
#[derive(Clone, Copy, PartialEq)]
pub enum BlockedSession {
    WaitsForLock,
    /// `CREATE INDEX CONCURRENTLY` and similar statements wait until older transactions have ended, regardless of their
    /// locks.
    WaitsForTransaction,
}

/// Holds the connection that monitors all other connections of a run. The connection is opened when a statement first
/// runs long enough to need it.
#[derive(Clone)]
pub struct BlockingMonitor {
    server: Arc<ServerConfig>,
    /// The runtime that opens the connection. A connection lives only as long as its runtime, and each copy has its own
    /// runtime, which ends with the copy.
    runtime: Handle,
    connection: Arc<OnceCell<Connection>>,
}

impl BlockingMonitor {
    pub fn new(server: Arc<ServerConfig>) -> Self {
        Self { server, runtime: Handle::current(), connection: Arc::default() }
    }

    pub fn server(&self) -> &Arc<ServerConfig> {
        &self.server
    }

    pub fn canceller(&self) -> BlockingCanceller {
        BlockingCanceller { monitor: self.clone(), pid: OnceCell::new(), reports_to: None }
    }

    /// A canceller for the statements that read a table. It also reports when one of them waits for a lock.
    pub fn canceller_for(&self, table: &TableId, waits: &TableWaits) -> BlockingCanceller {
        BlockingCanceller { reports_to: Some((table.clone(), waits.clone())), ..self.canceller() }
    }

    /// The monitor's connection, which is never in a transaction. Only queries that cannot wait for a lock may run on
    /// it.
    pub async fn connection(&self) -> Result<&Connection> {
        if let Some(connection) = self.connection.get() {
            return Ok(connection);
        }
        let Self { server, connection, .. } = self.clone();
        let open = async move { connection.get_or_try_init(|| Connection::open(&server)).await.map(drop) };
        self.runtime.spawn(open).await.map_err(Error::internal)??;
        self.connection.get().ok_or_else(|| Error::internal("the blocking monitor has no connection"))
    }
}

/// Monitors one connection, and cancels its statement if that blocks another session. All calls must pass the same
/// connection.
pub struct BlockingCanceller {
    monitor: BlockingMonitor,
    pid: OnceCell<i32>,
    reports_to: Option<(TableId, TableWaits)>,
}

impl BlockingCanceller {
    /// Runs `work` until it ends, or until a session waits for the connection. In that case `work` is dropped and its
    /// statement is cancelled. If a transaction is open, the caller has to roll it back, at least to a savepoint.
    pub async fn run<T>(
        &self,
        connection: &Connection,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Result<T, BlockedSession>> {
        let own_pid = || async { connection.query_one("SELECT pg_backend_pid()", &[]).await.map(|row| row.get(0)) };
        let pid = *self.pid.get_or_try_init(own_pid).await?;
        let waiter = tokio::select! {
            biased;
            outcome = work => return outcome.map(Ok),
            waiter = self.next_blocked_session(pid) => waiter?,
        };
        // The empty query is answered once the statement has ended. The cancel signal is repeated until then, because a
        // signal is lost if the statement has not begun yet.
        let mut idle = pin!(connection.execute(""));
        loop {
            self.monitor.connection().await?.query_one("SELECT pg_cancel_backend($1)", &[&pid]).await?;
            // The empty query's result is ignored, because the signal can also cancel that query. A lost connection
            // fails the caller's next statement.
            if tokio::time::timeout(POLL_INTERVAL, &mut idle).await.is_ok() {
                return Ok(Err(waiter));
            }
        }
    }

    /// Runs `work`, and restarts it each time it is cancelled for blocking another session. No transaction may be open
    /// when this is called.
    pub async fn retry<T, Work>(&self, connection: &Connection, work: impl Fn() -> Work) -> Result<T>
    where
        Work: Future<Output = Result<T>>,
    {
        loop {
            match self.run(connection, work()).await? {
                Ok(result) => return Ok(result),
                Err(_) => connection.execute("ROLLBACK").await?,
            }
        }
    }

    async fn next_blocked_session(&self, pid: i32) -> Result<BlockedSession> {
        let (mut polls, mut was_waiting) = (0u32, false);
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let connection = self.monitor.connection().await?;
            match connection.query_one(&waiters_sql(), &[&pid]).await?.get(0) {
                Some(true) => return Ok(BlockedSession::WaitsForTransaction),
                Some(false) => return Ok(BlockedSession::WaitsForLock),
                None => polls = (polls + 1) % POLLS_PER_REPORT,
            }
            if let Some((table, waits)) = self.reports_to.as_ref().filter(|_| polls == 0) {
                let blocker = locks::blocker_of_session(connection, pid).await?;
                match (std::mem::replace(&mut was_waiting, blocker.is_some()), blocker) {
                    (_, blocker @ Some(_)) => waits.set(table, TABLE_LOCK, blocker),
                    (true, None) => waits.clear(table),
                    (false, None) => {}
                }
            }
        }
    }
}
