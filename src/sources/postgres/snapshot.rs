//! Which of the log's transactions a query sees.

use std::collections::BTreeSet;

use tokio_postgres::SimpleQueryMessage;

use super::connection::Connection;
use super::lsn::Lsn;
use crate::environment::Millis;
use crate::error::{Error, Result};

const SNAPSHOT_SQL: &str =
    "SELECT pg_snapshot_xmax(s)::text::int8, ARRAY(SELECT pg_snapshot_xip(s)::text::int8) FROM pg_current_snapshot() s";
/// How many times to try to take a snapshot on a standby without a commit being replayed at the same time.
const MAX_STANDBY_ATTEMPTS: u32 = 1000;
/// The record that a standby is replaying starts at its replay position, or after the page header that follows it.
const PAGE_HEADER_BYTES: u64 = 64;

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
    /// Only transactions that committed before this position count as seen.
    seen_before: Lsn,
    /// Every transaction that the snapshot sees committed before this position.
    pub taken_at_lsn: Lsn,
}

impl Snapshot {
    /// The snapshot of the connection's transaction, which must be REPEATABLE READ. Outside a transaction, it is a
    /// snapshot of this moment.
    ///
    /// A standby does not show which transactions are running in a snapshot. There, `replayed` must be its replay
    /// position from before the transaction began, and the real snapshot may see more than the result says.
    pub async fn current(connection: &Connection, replayed: Option<Lsn>) -> Result<Self> {
        let row = connection.query_one(SNAPSHOT_SQL, &[]).await?;
        // The log has only the low 32 bits of a transaction id.
        let running_xids = row.get::<_, Vec<i64>>(1).into_iter().map(|xid| xid as u32).collect();
        let (xmax, taken_at_lsn) = (row.get::<_, i64>(0) as u32, connection.wal_insert_position().await?);
        Ok(Self { xmax, running_xids, seen_before: replayed.unwrap_or(taken_at_lsn), taken_at_lsn })
    }

    /// Starts a REPEATABLE READ transaction with the statements `begin`, and returns its exact snapshot.
    pub async fn begin(connection: &Connection, begin: &str) -> Result<Self> {
        if connection.replay_position().await?.is_some() {
            return Self::begin_on_standby(connection, begin).await;
        }
        connection.execute(begin).await?;
        Self::current(connection, None).await
    }

    /// A standby can tell whether a transaction is running now, but not whether it was when a snapshot was taken. So it
    /// is asked just before and just after it takes the snapshot. If the answers are the same, they hold for the
    /// snapshot too.
    async fn begin_on_standby(connection: &Connection, begin: &str) -> Result<Self> {
        let mut known = RunningTransactions::default();
        for _ in 0..MAX_STANDBY_ATTEMPTS {
            let query = known.query();
            let replies = connection.client.simple_query(&format!("BEGIN; {query}; COMMIT; {begin}; {query}")).await;
            let replies = replies.map_err(|error| connection.convert_error(error))?;
            let mut answers = replies.iter().filter_map(RunningTransactions::parse);
            let (before, after) = answers.next().zip(answers.next()).ok_or_else(|| Error::internal("no snapshot"))?;
            if before == after {
                let end = Lsn(connection.wal_insert_position().await?.0 + PAGE_HEADER_BYTES);
                let running_xids = after.xids.into_iter().map(|xid| xid as u32).collect();
                return Ok(Self { xmax: after.xmax as u32, running_xids, seen_before: end, taken_at_lsn: end });
            }
            connection.execute("ROLLBACK").await?;
            known = after;
        }
        Err(Error::unreachable("the standby replays commits without a pause").help("let the standby catch up"))
    }

    pub fn sees(&self, transaction: Transaction) -> bool {
        let began_before = xid_precedes(transaction.xid, self.xmax);
        transaction.commit_lsn < self.seen_before && began_before && !self.running_xids.contains(&transaction.xid)
    }
}

/// The transactions before `xmax` that a standby knows to be running.
#[derive(Default, PartialEq)]
struct RunningTransactions {
    xmax: u64,
    xids: BTreeSet<u64>,
}

impl RunningTransactions {
    /// Returns a query for the transactions that are running when it is executed. To save work, the query skips the
    /// transactions that `self` shows to have ended.
    fn query(&self) -> String {
        let (from, xids) = (self.xmax, Vec::from_iter(self.xids.iter().map(u64::to_string)).join(","));
        format!(
            "SELECT pg_snapshot_xmax(s), array_to_string(ARRAY(
                 SELECT id FROM (
                     SELECT unnest('{{{xids}}}'::int8[]) UNION ALL
                     SELECT generate_series(
                         greatest({from}, pg_snapshot_xmin(s)::text::int8), pg_snapshot_xmax(s)::text::int8 - 1)) ids (id)
                 WHERE pg_xact_status(id::text::xid8) = 'in progress'), ' ')
             FROM pg_current_snapshot() s"
        )
    }

    fn parse(reply: &SimpleQueryMessage) -> Option<Self> {
        let SimpleQueryMessage::Row(row) = reply else { return None };
        let xids = row.get(1)?.split_whitespace().map(|xid| xid.parse().ok()).collect::<Option<_>>()?;
        Some(Self { xmax: row.get(0)?.parse().ok()?, xids })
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
