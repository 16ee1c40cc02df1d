//! Waits for other sessions' locks on a table, and reports which sessions those are.
//!
//! A copy waits on its own connection. The binlog reader never waits for long: when it finds a table locked, it leaves
//! the wait to a background job, and returns to the table once that job has ended.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::connection::{Connection, quote_table};
use crate::changelog::TableId;
use crate::connector::TableWaits;
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::sources::database::ServerConfig;

const WAIT_REASON: &str = "a lock on the table";
/// A shorter wait is not reported.
const REPORT_AFTER: Duration = Duration::from_millis(300);
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// How many background jobs may have a connection at a time. If more tables are locked, the jobs take turns: each gives
/// up its connection after [`LOCK_WAIT_SECONDS`].
const MAX_WAITING_CONNECTIONS: usize = 4;
const LOCK_WAIT_SECONDS: u32 = 10;

/// The sessions that hold a lock on a table, or wait for one that blocks readers. Those that block readers come first.
const BLOCKERS_IN_PERFORMANCE_SCHEMA: &str = "
    SELECT t.PROCESSLIST_ID, CONCAT_WS('@', t.PROCESSLIST_USER, t.PROCESSLIST_HOST)
    FROM performance_schema.metadata_locks l JOIN performance_schema.threads t ON t.THREAD_ID = l.OWNER_THREAD_ID
    WHERE l.OBJECT_TYPE = 'TABLE' AND l.OBJECT_SCHEMA = ? AND l.OBJECT_NAME = ? AND t.PROCESSLIST_ID IS NOT NULL
      AND (l.LOCK_STATUS = 'GRANTED' OR l.LOCK_TYPE IN ('EXCLUSIVE', 'SHARED_NO_READ_WRITE'))
    GROUP BY 1, 2 ORDER BY MAX(l.LOCK_TYPE IN ('EXCLUSIVE', 'SHARED_NO_READ_WRITE')) DESC, 1 LIMIT 4";
/// The same from MariaDB's plugin `metadata_lock_info`, which lists only the locks that are held.
const BLOCKERS_IN_PLUGIN: &str = "
    SELECT DISTINCT l.THREAD_ID, CONCAT_WS('@', p.USER, p.HOST)
    FROM information_schema.METADATA_LOCK_INFO l LEFT JOIN information_schema.PROCESSLIST p ON p.ID = l.THREAD_ID
    WHERE l.TABLE_SCHEMA = ? AND l.TABLE_NAME = ? ORDER BY 1 LIMIT 4";

/// A query that reads no rows, but needs the same lock as one that does.
pub fn probe_sql(table: &TableId) -> String {
    format!("SELECT 1 FROM {} LIMIT 0", quote_table(table))
}

/// Waits until the table can be read, and reports the wait meanwhile. In a transaction, the connection then holds the
/// table's metadata lock.
pub async fn wait_until_readable(
    connection: &mut Connection,
    server: &ServerConfig,
    table: &TableId,
    waits: &TableWaits,
) -> Result<()> {
    let sql = probe_sql(table);
    let outcome = tokio::select! {
        biased;
        outcome = connection.execute(&sql) => outcome,
        never = report_blockers(server, table, waits) => match never {},
    };
    if !connection.last_error_is_lock_timeout() {
        waits.clear(table);
    }
    outcome
}

async fn report_blockers(server: &ServerConfig, table: &TableId, waits: &TableWaits) -> Infallible {
    sleep(REPORT_AFTER).await;
    loop {
        // Finding the blockers needs another connection. If that fails, the wait is reported without their names.
        let blockers = describe_blockers(server, table).await.unwrap_or_else(|_| "another session".into());
        waits.set(table, WAIT_REASON, Some(blockers));
        sleep(REPORT_INTERVAL).await;
    }
}

async fn describe_blockers(server: &ServerConfig, table: &TableId) -> Result<String> {
    let (mut connection, mut sessions) = (Connection::open(server).await?, Vec::<(u64, String)>::new());
    for sql in [BLOCKERS_IN_PERFORMANCE_SCHEMA, BLOCKERS_IN_PLUGIN] {
        if sessions.is_empty() {
            // The server may lack the view, and the user the privilege to read it.
            sessions = connection.query_all(sql, (&table.database, &table.table)).await.unwrap_or_default();
        }
    }
    let described = sessions.iter().map(|(id, account)| match account.as_str() {
        "" => format!("session {id}"),
        _ => format!("session {id} of {account}"),
    });
    let text = match (sessions.is_empty(), connection.is_mariadb) {
        (false, _) => Vec::from_iter(described).join(", "),
        (true, true) => "another session (the plugin metadata_lock_info would show which)".into(),
        (true, false) => "another session (SELECT on performance_schema.metadata_locks and performance_schema.threads \
                          would show which)"
            .into(),
    };
    connection.close().await.map(|()| text)
}

/// The tables that the binlog reader has found locked, each with the job that waits for its lock.
pub struct LockedTables {
    jobs: BTreeMap<TableId, Job<()>>,
    connections: Arc<Semaphore>,
}

impl Default for LockedTables {
    fn default() -> Self {
        Self { jobs: BTreeMap::new(), connections: Arc::new(Semaphore::new(MAX_WAITING_CONNECTIONS)) }
    }
}

impl LockedTables {
    pub fn add(&mut self, table: &TableId, server: &ServerConfig, waits: &TableWaits) {
        if self.contains(table) {
            return;
        }
        let (id, server, waits, connections) = (table.clone(), server.clone(), waits.clone(), self.connections.clone());
        let job = Job::spawn_reader(async move {
            if connections.available_permits() == 0 {
                waits.set(&id, WAIT_REASON, None);
            }
            loop {
                let _permit = connections.acquire().await.map_err(Error::internal)?;
                let mut connection = Connection::open(&server).await?;
                connection.execute(&format!("SET lock_wait_timeout = {LOCK_WAIT_SECONDS}")).await?;
                let outcome = wait_until_readable(&mut connection, &server, &id, &waits).await;
                let is_locked = connection.last_error_is_lock_timeout();
                connection.close().await?;
                if !is_locked {
                    return outcome;
                }
            }
        });
        self.jobs.insert(table.clone(), job);
    }

    pub fn contains(&self, table: &TableId) -> bool {
        self.jobs.contains_key(table)
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Removes and returns the tables whose wait has ended, even with an error. The binlog reader's next query on such
    /// a table gets the same error, and handles it.
    pub fn take_released(&mut self) -> Vec<TableId> {
        self.jobs.extract_if(.., |_, job| job.now_or_never().is_some()).map(|(table, _)| table).collect()
    }
}
