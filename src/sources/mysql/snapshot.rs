//! Relates what queries see to positions in the binlog. The two differ briefly, because a commit is logged a moment
//! before it becomes visible.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::connection::{Connection, quote_table};
use super::position::{ExecutedSet, FilePosition};
use super::read_position::ReadPosition;
use super::server_log::log_end;
use crate::changelog::TableId;
use crate::error::Result;
use crate::events::InternalEvent;
use crate::sources::database::ServerConfig;

/// On a server that always has a commit under way, one that was logged this long ago is taken to be visible.
const ASSUMED_VISIBLE_AFTER: Duration = Duration::from_secs(3);
/// How long to look for a moment at which no commit at all is under way.
const COMMIT_GAP_TIMEOUT: Duration = Duration::from_secs(1);
/// Writers queue behind a request for a table's lock, so the request is withdrawn after this long.
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);

/// The position of a snapshot in the binlog. The snapshot sees every transaction of `low_watermark`, and none after
/// `high_watermark`. It may or may not see those in between. `high_watermark` is `None` if no upper limit is known.
pub struct Snapshot {
    pub low_watermark: ExecutedSet,
    pub high_watermark: Option<FilePosition>,
}

impl Snapshot {
    fn at(position: FilePosition) -> Self {
        Self { high_watermark: Some(position.clone()), low_watermark: ExecutedSet::Before(position) }
    }

    /// A snapshot that sees exactly the transactions in `seen`. Its high watermark is the lowest possible position, so
    /// that [`Self::may_include`] is always false.
    pub fn of_exactly(seen: ExecutedSet) -> Self {
        Self { low_watermark: seen, high_watermark: Some(FilePosition::default()) }
    }

    /// Whether the snapshot is known to see the transaction that is being read.
    pub fn includes(&self, position: &ReadPosition) -> bool {
        position.is_part_of(&self.low_watermark)
    }

    /// Whether the snapshot may see the transaction that is being read.
    pub fn may_include(&self, position: &ReadPosition) -> bool {
        self.high_watermark.as_ref().is_none_or(|end| position.is_before(end))
    }
}

/// Returns the current end of the binlog, after waiting until all transactions before it are visible.
pub async fn visible_end(connection: &mut Connection) -> Result<FilePosition> {
    let end = log_end(connection).await?;
    while !is_visible(connection, &end).await? {
        let (before, began) = (SemiSyncCounters::read(connection).await?, Instant::now());
        while began.elapsed() < ASSUMED_VISIBLE_AFTER {
            sleep(Duration::from_millis(1)).await;
            if is_visible(connection, &end).await? {
                return Ok(end);
            }
        }
        let after = SemiSyncCounters::read(connection).await?;
        if before.waiting + after.waiting == 0 || after.acknowledged > before.acknowledged {
            break;
        }
        InternalEvent::WaitingForReplica.emit();
    }
    Ok(end)
}

/// The server's counters for semi-synchronous replication. That mode keeps a logged commit invisible until a replica
/// has acknowledged it, which can take longer than [`ASSUMED_VISIBLE_AFTER`].
struct SemiSyncCounters {
    waiting: u64,
    acknowledged: u64,
}

impl SemiSyncCounters {
    async fn read(connection: &mut Connection) -> Result<Self> {
        let waiting = ["Rpl_semi_sync_source_wait_sessions", "Rpl_semi_sync_master_wait_sessions"];
        let acknowledged = ["Rpl_semi_sync_source_yes_tx", "Rpl_semi_sync_master_yes_tx"];
        Ok(Self {
            waiting: connection.status_variable(&waiting).await?,
            acknowledged: connection.status_variable(&acknowledged).await?,
        })
    }
}

async fn is_visible(connection: &mut Connection, end: &FilePosition) -> Result<bool> {
    if connection.is_mariadb {
        Ok(snapshot_position(connection).await? >= *end)
    } else {
        has_no_commit_in_progress(connection).await
    }
}

/// Whether no commit is in progress on MySQL. From the time a transaction is logged until it is visible, it owns its
/// GTID or counts as an ongoing anonymous transaction.
async fn has_no_commit_in_progress(connection: &mut Connection) -> Result<bool> {
    match connection.query_one("SELECT @@global.gtid_owned = '', @@gtid_mode = 'ON'", ()).await? {
        (true, false) => {
            let sql = "SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'";
            Ok(connection.query_all::<(String, u64)>(sql, ()).await?.first().is_some_and(|(_, count)| *count == 0))
        }
        (none_owned, _) => Ok(none_owned),
    }
}

/// Returns the binlog position of the session's snapshot on MariaDB, or of the last commit if the session has no
/// snapshot.
async fn snapshot_position(connection: &mut Connection) -> Result<FilePosition> {
    let status: Vec<(String, String)> = connection.query_all("SHOW STATUS LIKE 'Binlog_snapshot_%'", ()).await?;
    let value = |suffix| status.iter().find(|(name, _)| name.ends_with(suffix)).map(|(_, value)| value.clone());
    Ok(FilePosition::new(
        value("file").unwrap_or_default(),
        value("position").and_then(|offset| offset.parse().ok()).unwrap_or(0),
    ))
}

/// Starts the transaction for a table whose engine has no snapshots. The copy may or may not see what is logged during
/// it.
pub async fn begin_without_snapshot(connection: &mut Connection) -> Result<Snapshot> {
    let low_watermark = ExecutedSet::Before(visible_end(connection).await?);
    begin(connection).await.map(|()| Snapshot { low_watermark, high_watermark: None })
}

/// Starts a transaction with a consistent snapshot. MySQL does not report the snapshot's binlog position, so this
/// retries until nothing is logged while the snapshot is being taken. If that never happens, the snapshot may or may
/// not see the transactions that were logged during the last attempt.
pub async fn take(connection: &mut Connection) -> Result<Snapshot> {
    let (mut low_watermark, began) = (visible_end(connection).await?, Instant::now());
    if connection.is_mariadb {
        begin(connection).await?;
        return Ok(Snapshot::at(snapshot_position(connection).await?.max(low_watermark)));
    }
    loop {
        let before = log_end(connection).await?;
        let quiet = has_no_commit_in_progress(connection).await?;
        begin(connection).await?;
        let after = log_end(connection).await?;
        if quiet {
            low_watermark = before;
        }
        // An attempt that began during a commit has kept an older low watermark, and so is less precise. It is accepted
        // only after twice the time.
        if low_watermark == after || began.elapsed() > COMMIT_GAP_TIMEOUT * if quiet { 1 } else { 2 } {
            return Ok(Snapshot { low_watermark: ExecutedSet::Before(low_watermark), high_watermark: Some(after) });
        }
    }
}

/// Like [`take`], but blocks the table's writers while the snapshot is taken. Returns `None` if the user may not lock
/// the table, or if the lock is not granted in time.
pub async fn take_under_lock(
    connection: &mut Connection,
    server: &ServerConfig,
    table: &TableId,
) -> Result<Option<Snapshot>> {
    let mut locker = Connection::open(server).await?;
    // Should this process stall while it has the lock, the server ends the session.
    locker.execute("SET lock_wait_timeout = 1, wait_timeout = 1").await?;
    let (id, lock) = (locker.conn.id(), format!("LOCK TABLES {} READ", quote_table(table)));
    let snapshot = match timeout(LOCK_TIMEOUT, locker.execute(&lock)).await {
        Ok(Ok(())) => Some(begin(connection).await.and(log_end(connection).await).map(Snapshot::at)?),
        Ok(Err(_)) => None,
        Err(_) => {
            // This fails only if the session has ended already.
            let _ = connection.execute(&format!("KILL CONNECTION {id}")).await;
            return Ok(None);
        }
    };
    // If the session no longer responds, it may have lost the lock before the snapshot was taken.
    let was_held = locker.execute("UNLOCK TABLES").await.is_ok() && locker.close().await.is_ok();
    Ok(snapshot.filter(|_| was_held))
}

pub async fn begin(connection: &mut Connection) -> Result<()> {
    connection.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await
}
