//! The locks that other sessions hold on tables. The log reader checks them before it queries a table, so that a locked
//! table does not block the replication of the others.

use super::connection::Connection;
use crate::error::{Error, Result};

/// How long a statement of the log reader waits for a lock that was taken after that check. If the statement times out,
/// its table is copied again. The limit is therefore long enough for a brief migration.
pub const LOCK_TIMEOUT: &str = "2s";
/// The remedy for a statement that has timed out on a lock. [`is_lock_timeout`] recognizes the error by this text.
pub const LOCK_TIMEOUT_HELP: &str = "end the transaction that holds the lock";
/// What the status says that a locked table is waiting for.
pub const TABLE_LOCK: &str = "a lock on the table";

/// An SQL expression that names the session whose process id is the column `l.pid`.
pub const SESSION_NAME_SQL: &str = "
    coalesce('process ' || nullif(l.pid, 0), 'a prepared transaction') || coalesce((
        SELECT ' of user ' || a.usename || coalesce(' (' || nullif(a.application_name, '') || ')', '')
        FROM pg_stat_activity a WHERE a.pid = l.pid), '')";

pub fn is_lock_timeout(error: &Error) -> bool {
    error.remedy() == Some(LOCK_TIMEOUT_HELP)
}

struct Lock {
    /// The oid of the table, or `None` for a lock on the publication.
    table: Option<u32>,
    /// Whether the lock keeps other sessions from reading the table.
    is_exclusive: bool,
    session: String,
}

/// The locks that conflict with publishing a table, with the granted ones first. A request for an exclusive lock counts
/// too, because all later requests queue behind it.
pub struct Locks(Vec<Lock>);

impl Locks {
    pub async fn read(connection: &Connection, publications: &[String]) -> Result<Self> {
        let sql = format!(
            "SELECT relation, mode = 'AccessExclusiveLock', {SESSION_NAME_SQL} FROM pg_locks l
             WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
               AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock', 'SIReadLock')
               AND (granted OR mode = 'AccessExclusiveLock')
               AND (locktype = 'relation' OR classid = 'pg_publication'::regclass
                    AND objid IN (SELECT oid FROM pg_publication WHERE pubname = ANY ($1)))
             ORDER BY NOT granted, mode <> 'AccessExclusiveLock'"
        );
        let lock =
            |row: &tokio_postgres::Row| Lock { table: row.get(0), is_exclusive: row.get(1), session: row.get(2) };
        Ok(Self(connection.query_all(&sql, &[&publications]).await?.iter().map(lock).collect()))
    }

    /// The oids of the tables that cannot be read now.
    pub fn unreadable_tables(&self) -> Vec<u32> {
        self.0.iter().filter(|lock| lock.is_exclusive).filter_map(|lock| lock.table).collect()
    }

    /// A session that keeps one of the tables with these oids from being read.
    pub fn blocker_of_reading(&self, tables: &[u32]) -> Option<&str> {
        let blocks = |lock: &&Lock| lock.is_exclusive && lock.table.is_some_and(|table| tables.contains(&table));
        self.0.iter().find(blocks).map(|lock| lock.session.as_str())
    }

    /// A session that keeps one of the tables with these oids from being added to the publication or removed from it.
    pub fn blocker_of_publishing(&self, tables: &[u32]) -> Option<&str> {
        let blocks = |lock: &&Lock| lock.table.is_none_or(|table| tables.contains(&table));
        self.0.iter().find(blocks).map(|lock| lock.session.as_str())
    }
}

/// A session for which the session with this process id is waiting.
pub async fn blocker_of_session(connection: &Connection, pid: i32) -> Result<Option<String>> {
    let sql = format!("SELECT {SESSION_NAME_SQL} FROM unnest(pg_blocking_pids($1)) l (pid) LIMIT 1");
    Ok(connection.query_all(&sql, &[&pid]).await?.first().map(|row| row.get(0)))
}
