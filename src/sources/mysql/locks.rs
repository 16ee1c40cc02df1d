//! Waits for other sessions' locks on a table, and reports which sessions those are.
//!
//! A copy waits on its own connection. The binlog reader never waits for long: when it finds a table locked, it leaves
//! the wait to a background job, and returns to the table once that job has ended.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::sleep;

use super::connection::{Connection, quote_table};
use crate::changelog::TableId;
use crate::connector::TableWaits;
use crate::environment::Job;
use crate::error::Result;
use crate::sources::database::ServerConfig;

const WAIT_REASON: &str = "a lock on the table";
/// A shorter wait is not reported.
const REPORT_AFTER: Duration = Duration::from_millis(300);
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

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
    waits.clear(table);
    outcome
}

async fn report_blockers(server: &ServerConfig, table: &TableId, waits: &TableWaits) -> Infallible {
    sleep(REPORT_AFTER).await;
    loop {
        // The wait itself goes on if the user may not open another connection.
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
#[derive(Default)]
pub struct LockedTables(BTreeMap<TableId, Job<()>>);

impl LockedTables {
    pub fn add(&mut self, table: &TableId, server: &ServerConfig, waits: &TableWaits) {
        self.0.entry(table.clone()).or_insert_with(|| {
            let (table, server, waits) = (table.clone(), server.clone(), waits.clone());
            Job::spawn_reader(async move {
                let mut connection = Connection::open(&server).await?;
                wait_until_readable(&mut connection, &server, &table, &waits).await?;
                connection.close().await
            })
        });
    }

    pub fn contains(&self, table: &TableId) -> bool {
        self.0.contains_key(table)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Removes and returns the tables whose wait has ended. A wait that has failed counts too, because the reader's next
    /// query on the table meets the same error, and handles it.
    pub fn take_released(&mut self) -> Vec<TableId> {
        self.0.extract_if(.., |_, job| job.now_or_never().is_some()).map(|(table, _)| table).collect()
    }
}
