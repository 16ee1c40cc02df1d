//! Which of the log's transactions a query sees.

use super::connection::Connection;
use super::lsn::Lsn;
use crate::environment::Millis;
use crate::error::Result;

const SNAPSHOT_SQL: &str = "
    SELECT pg_snapshot_xmax(s)::text::int8, ARRAY(SELECT pg_snapshot_xip(s)::text::int8), pg_current_wal_insert_lsn()::text
    FROM pg_current_snapshot() s";

#[derive(Clone, Copy)]
pub struct Transaction {
    pub commit_lsn: Lsn,
    pub commit_time: Millis,
    pub xid: u32,
}

/// A snapshot of the server. The default one sees nothing.
#[derive(Default)]
pub struct Snapshot {
    xmax: u32,
    running_xids: Vec<u32>,
    /// Every transaction that the snapshot sees committed before this position.
    pub taken_at_lsn: Lsn,
}

impl Snapshot {
    /// The snapshot of the connection's transaction, which must be REPEATABLE READ.
    pub async fn current(connection: &Connection) -> Result<Self> {
        let row = connection.query_one(SNAPSHOT_SQL, &[]).await?;
        // The log has only the low 32 bits of a transaction id.
        let running_xids = row.get::<_, Vec<i64>>(1).into_iter().map(|xid| xid as u32).collect();
        Ok(Self { xmax: row.get::<_, i64>(0) as u32, running_xids, taken_at_lsn: row.get::<_, &str>(2).parse()? })
    }

    pub fn sees(&self, transaction: Transaction) -> bool {
        let began_before = xid_precedes(transaction.xid, self.xmax);
        transaction.commit_lsn < self.taken_at_lsn && began_before && !self.running_xids.contains(&transaction.xid)
    }
}

/// Whether `xid` was assigned before `other`. Transaction ids wrap around.
pub fn xid_precedes(xid: u32, other: u32) -> bool {
    (xid.wrapping_sub(other) as i32) < 0
}

/// Waits until queries see these transactions. A commit is in the log a moment before queries see it, and the
/// transaction holds the lock on its own id until then.
pub async fn wait_until_visible(connection: &Connection, xids: &[u32]) -> Result<()> {
    let sql = "SELECT FROM pg_locks WHERE locktype = 'transactionid' AND granted AND mode = 'ExclusiveLock'
               AND transactionid::text::oid = ANY ($1)";
    connection.wait_while(sql, &[&xids], "a commit to become visible").await
}
