//! Prevents a long read from blocking the application.
//!
//! A query holds a shared metadata lock on its table. An `ALTER TABLE` waits for that lock, and every later statement
//! on the table waits behind the `ALTER TABLE`. So while inlet reads a table, a second connection repeatedly runs a
//! probe query that reads no rows. If the probe has to wait, another session needs an exclusive lock on the table, and
//! inlet kills its own reading connection.

use std::time::Duration;

use mysql_async::prelude::Queryable;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::connection::{Connection, LOCK_WAIT_TIMEOUT, convert_error, quote_table};
use super::locks;
use crate::changelog::TableId;
use crate::connector::TableWaits;
use crate::environment::Job;
use crate::error::Result;
use crate::sources::database::ServerConfig;

const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// MySQL's lock wait timeout cannot be less than a second, so the probe has this execution time limit instead.
const PROBE_TIMEOUT_MILLIS: u32 = 120;
const TIME_LIMIT_EXCEEDED: u16 = 3024;

/// A connection that reads one table, and aborts the read when another statement needs an exclusive lock on it.
pub struct YieldingReader {
    pub connection: Connection,
    server: ServerConfig,
    table: TableId,
    waits: TableWaits,
    read_count: u64,
    /// The sequence number of the read that currently holds the table's metadata lock.
    current_read: watch::Sender<Option<u64>>,
    abort_read: CancellationToken,
    /// The probe job has a thread of its own, so that decoding rows does not delay it.
    probe_job: Job<()>,
}

impl YieldingReader {
    /// `connection` must lead to `server`. Waits for other sessions' locks are reported to `waits`.
    pub fn new(connection: Connection, server: &ServerConfig, table: &TableId, waits: TableWaits) -> Self {
        let abort_read = CancellationToken::new();
        let (read_sender, current_read) = watch::channel(None);
        let prober = LockProber {
            server: server.clone(),
            table: table.clone(),
            reader_connection_id: connection.conn.id(),
            current_read,
            abort_read: abort_read.clone(),
        };
        let (server, table, probe_job) = (server.clone(), table.clone(), Job::spawn_reader(prober.run()));
        Self { connection, server, table, waits, read_count: 0, current_read: read_sender, abort_read, probe_job }
    }

    pub async fn wait_until_readable(&mut self) -> Result<()> {
        locks::wait_until_readable(&mut self.connection, &self.server, &self.table, &self.waits).await
    }

    /// Starts the transaction for a [`Self::read`] that needs no particular snapshot.
    pub async fn begin(&mut self) -> Result<()> {
        self.connection.execute("START TRANSACTION READ ONLY").await
    }

    /// Runs `work` in the open transaction, and then commits. Returns `None` if the read was aborted to release the
    /// lock. After that, the reader can only be closed.
    pub async fn read<T>(&mut self, work: impl AsyncFnOnce(&mut Connection) -> Result<T>) -> Result<Option<T>> {
        // Acquire the table's lock before probing starts. A reader that is still waiting for the lock blocks nobody.
        self.wait_until_readable().await?;
        self.read_count += 1;
        self.current_read.send_replace(Some(self.read_count));
        let connection = &mut self.connection;
        let reading = async {
            let result = work(connection).await?;
            connection.execute("COMMIT").await.map(|()| result)
        };
        let outcome = self.abort_read.run_until_cancelled(reading).await;
        // From here on, the probe job cannot decide to end the connection.
        self.current_read.send_replace(None);
        outcome.filter(|_| !self.abort_read.is_cancelled()).transpose()
    }

    pub async fn close(self) -> Result<()> {
        drop(self.current_read);
        self.probe_job.await?;
        if self.abort_read.is_cancelled() { Ok(()) } else { self.connection.close().await }
    }
}

struct LockProber {
    server: ServerConfig,
    table: TableId,
    /// The id of the reader's connection.
    reader_connection_id: u32,
    current_read: watch::Receiver<Option<u64>>,
    abort_read: CancellationToken,
}

impl LockProber {
    /// Probes until the reader is closed. If probing fails, for example because the user may not open another
    /// connection, this logs a warning and the read continues.
    async fn run(mut self) -> Result<()> {
        if let Err(error) = self.probe_during_reads().await {
            tracing::warn!("a migration of {} may have to wait for inlet's read of it: {error}", self.table);
        }
        Ok(())
    }

    async fn probe_during_reads(&mut self) -> Result<()> {
        // A small table is read before the first probe is due, and needs no second connection.
        let Some(mut read) = self.next_probe().await else { return Ok(()) };
        let mut connection = Connection::open(&self.server).await?;
        loop {
            // Two probes in a row must block, because a busy server can make a single probe slow.
            if self.is_probe_blocked(&mut connection).await?
                && self.is_probe_blocked(&mut connection).await?
                && self.cancel_read(read)
            {
                // KILL QUERY would not reach a query that waits for its client to take more rows.
                connection.execute(&format!("KILL CONNECTION {}", self.reader_connection_id)).await?;
                break;
            }
            let Some(next) = self.next_probe().await else { break };
            read = next;
        }
        connection.close().await
    }

    /// Waits until a probe is due during a read, and returns the number of that read. `None` once the reader is closed.
    async fn next_probe(&mut self) -> Option<u64> {
        loop {
            let closed = async { while self.current_read.changed().await.is_ok() {} };
            tokio::select! {
                () = closed => return None,
                () = sleep(PROBE_INTERVAL) => {}
            }
            if let Some(read) = *self.current_read.borrow() {
                return Some(read);
            }
        }
    }

    /// Cancels the given read unless it has already ended, and returns whether a read has been cancelled. The borrow of
    /// `current_read` prevents the read from ending in the meantime.
    fn cancel_read(&self, read: u64) -> bool {
        let current = self.current_read.borrow();
        if *current == Some(read) {
            self.abort_read.cancel();
        }
        self.abort_read.is_cancelled()
    }

    async fn is_probe_blocked(&self, connection: &mut Connection) -> Result<bool> {
        let select = match connection.is_mariadb {
            true => "SET STATEMENT lock_wait_timeout = 0 FOR SELECT".to_owned(),
            false => format!("SELECT /*+ MAX_EXECUTION_TIME({PROBE_TIMEOUT_MILLIS}) */"),
        };
        match connection.conn.query_drop(format!("{select} 1 FROM {} LIMIT 0", quote_table(&self.table))).await {
            Ok(()) => Ok(false),
            Err(mysql_async::Error::Server(reply)) => Ok(matches!(reply.code, LOCK_WAIT_TIMEOUT | TIME_LIMIT_EXCEEDED)),
            Err(error) => Err(convert_error(error)),
        }
    }
}
