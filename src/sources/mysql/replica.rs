//! Reads tables from the replica that `copy-from` names, while the log comes from the source.
//!
//! A copy is correct if its queries see every change from before its start, and none from after its *handover*, the
//! binlog position at which the table is published. So a copy first waits until the replica has applied all of the
//! source's transactions. It also checks that the replica has none that the source lacks.

use std::time::Duration;

use mysql_async::Row;
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use super::mariadb::GtidHistory;
use super::position::{ExecutedSet, FilePosition};
use super::snapshot::{self, Snapshot};
use super::{replication, server_log};
use crate::changelog::TableId;
use crate::connector::TableWaits;
use crate::error::{Error, Result};

/// How often a long copy waits for the replica to catch up again. A streaming sink, such as Kafka, assumes that a
/// copied chunk is not much older than the changes that it has already sent.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The binlog reader is paused while a snapshot is taken. So this limits each of the two steps: waiting for the
/// replica, and finding the snapshot's exact position.
const SNAPSHOT_STEP_TIMEOUT: Duration = Duration::from_secs(1);
/// A replica can apply a transaction a moment before its source has finished the commit.
const SOURCE_COMMIT_TIMEOUT: Duration = Duration::from_secs(5);
/// `verify` gives up on a replica that is behind and applies nothing for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const OTHER_REPLICA_HELP: &str = "name a replica of the source in --copy-from, or leave that flag out";

/// Compares a replica's progress with its source's. Each method is given the connection to the replica.
pub struct ReplicaProgress {
    source: Connection,
    source_name: String,
    by_gtid: bool,
    /// Whether to keep waiting for a replica that has stalled. If false, the wait fails after [`STALL_TIMEOUT`].
    pub waits_forever: bool,
    caught_up_at: Option<Instant>,
}

impl ReplicaProgress {
    /// Fails unless `replica` is a replica of `source`. Returns `None` if the two are the same server, as they are once
    /// the replica has been promoted.
    pub async fn new(mut source: Connection, replica: &mut Connection, by_gtid: bool) -> Result<Option<Self>> {
        if server_log::installation(&mut source).await? == server_log::installation(replica).await? {
            return source.close().await.map(|()| None);
        }
        let source_name = server_log::server_name(&mut source).await?;
        if source.is_mariadb != replica.is_mariadb || source_name == server_log::server_name(replica).await? {
            return Err(not_a_replica_error());
        }
        let mut progress = Self { source, source_name, by_gtid, waits_forever: true, caught_up_at: None };
        let is_related = match (progress.applied(replica).await?, progress.logged().await?) {
            (ExecutedSet::Gtids(applied), ExecutedSet::Gtids(logged)) => !applied.with_origins_of(&logged).is_empty(),
            (ExecutedSet::Domains(applied), _) => applied.iter().next().is_some(),
            _ => true,
        };
        // A new replica has not applied anything yet.
        if !is_related && !replication::is_running(replica).await? {
            return Err(not_a_replica_error());
        }
        progress.require_not_ahead(replica).await.map(|()| Some(progress))
    }

    /// Waits until the replica has applied all that the source has now, unless it has done so recently.
    pub async fn catch_up(&mut self, replica: &mut Connection, table: &TableId, waits: &TableWaits) -> Result<()> {
        if self.caught_up_at.is_some_and(|time| time.elapsed() < CATCH_UP_INTERVAL) {
            return Ok(());
        }
        let target = self.logged().await?;
        loop {
            let before = self.applied(replica).await?;
            if self.wait_for(replica, &target, SNAPSHOT_STEP_TIMEOUT).await? {
                break;
            }
            waits.set(table, "the replica to catch up", None);
            if self.wait_for(replica, &target, STALL_TIMEOUT).await? {
                break;
            } else if !self.waits_forever && self.applied(replica).await? == before {
                return Err(Error::setup("the replica is behind its source, and has applied nothing for a minute")
                    .help("run `START REPLICA` on it, or leave out --copy-from"));
            }
            tracing::info!("{table} is waiting for the replica to reach {target}");
        }
        waits.clear(table);
        self.require_not_ahead(replica).await?;
        self.caught_up_at = Some(Instant::now());
        Ok(())
    }

    /// Starts a transaction on the replica whose snapshot sees all that the source has logged by now. Like
    /// [`snapshot::take`], it retries until it knows the snapshot's exact position, or until its time is up. If the
    /// table's engine has no snapshots, the copy may also see any later change.
    pub async fn take_snapshot(&mut self, replica: &mut Connection, has_snapshots: bool) -> Result<Snapshot> {
        snapshot::visible_end(&mut self.source).await?;
        let target = self.logged().await?;
        if !self.wait_for(replica, &target, SNAPSHOT_STEP_TIMEOUT).await? {
            return Err(Error::unreachable("the replica is more than a second behind its source"));
        }
        let began = Instant::now();
        loop {
            let low_watermark = self.applied(replica).await?;
            snapshot::begin(replica).await?;
            let is_exact = has_snapshots && self.has_no_commit_after(replica, &low_watermark).await?;
            if is_exact || !has_snapshots || began.elapsed() > SNAPSHOT_STEP_TIMEOUT {
                self.require_not_ahead(replica).await?;
                let source_end = Some(server_log::log_end(&mut self.source).await?).filter(|_| has_snapshots);
                return Ok(match is_exact {
                    true => Snapshot::of_exactly(low_watermark),
                    false => Snapshot { low_watermark, high_watermark: source_end },
                });
            }
        }
    }

    /// Whether it is certain that the replica has not begun to commit any transaction beyond `applied`.
    async fn has_no_commit_after(&mut self, replica: &mut Connection, applied: &ExecutedSet) -> Result<bool> {
        let begun = match applied {
            // `gtid_owned` lists a transaction from before it becomes visible until it is added to `gtid_executed`.
            ExecutedSet::Gtids(_) if !replica.query_one::<bool>("SELECT @@global.gtid_owned = ''", ()).await? => {
                return Ok(false);
            }
            ExecutedSet::Gtids(_) => server_log::executed_set(replica, true).await?,
            // A transaction is logged before it is visible.
            ExecutedSet::Domains(_) => match replica.query_one("SELECT @@log_bin AND @@log_slave_updates", ()).await? {
                true => server_log::executed_set(replica, true).await?,
                false => self.logged().await?,
            },
            ExecutedSet::Before(_) => self.channel_position(replica, "Source_Log_File", "Read_Source_Log_Pos").await?,
        };
        Ok(applied.includes_all(&begun))
    }

    /// Fails if the replica has transactions that the source has lost, as it can after a failover. This ignores
    /// transactions that originated on a server unknown to the source, such as the replica's own writes. They are
    /// assumed not to change the selected tables.
    pub async fn require_not_ahead(&mut self, replica: &mut Connection) -> Result<()> {
        let (applied, began) = (self.applied(replica).await?, Instant::now());
        loop {
            let is_contained = match (&applied, self.logged().await?) {
                (ExecutedSet::Gtids(applied), ExecutedSet::Gtids(logged)) => {
                    logged.contains_all(&applied.with_origins_of(&logged))
                }
                (ExecutedSet::Domains(applied), ExecutedSet::Domains(logged)) => {
                    let history = GtidHistory::read(&mut self.source).await?;
                    applied.iter().all(|gtid| history.contains(gtid) || logged.last_number(gtid.domain).is_none())
                }
                (_, logged) => logged.includes_all(&applied),
            };
            if is_contained {
                return Ok(());
            } else if began.elapsed() > SOURCE_COMMIT_TIMEOUT {
                let cause = format!("the replica has transactions that the source lacks: it is at {applied}");
                return Err(Error::setup(cause).help(OTHER_REPLICA_HELP));
            }
            sleep(Duration::from_millis(5)).await;
        }
    }

    pub async fn close(self) -> Result<()> {
        self.source.close().await
    }

    /// Returns whether the replica has applied `target` within the time limit.
    async fn wait_for(&mut self, replica: &mut Connection, target: &ExecutedSet, limit: Duration) -> Result<bool> {
        let began = Instant::now();
        while !self.applied(replica).await?.includes_all(target) {
            if began.elapsed() > limit {
                return Ok(false);
            }
            sleep((began.elapsed() / 4).min(MAX_POLL_INTERVAL)).await;
        }
        Ok(true)
    }

    async fn logged(&mut self) -> Result<ExecutedSet> {
        server_log::executed_set(&mut self.source, self.by_gtid).await
    }

    /// The source's transactions that queries on the replica see.
    async fn applied(&mut self, replica: &mut Connection) -> Result<ExecutedSet> {
        if replica.is_mariadb {
            let position: String = replica.query_one("SELECT @@global.gtid_slave_pos", ()).await?;
            return Ok(ExecutedSet::Domains(position.parse()?));
        } else if self.by_gtid {
            return server_log::executed_set(replica, true).await;
        }
        self.channel_position(replica, "Relay_Source_Log_File", "Exec_Source_Log_Pos").await
    }

    /// Reads a position in the source's log from two fields of the replica's status.
    async fn channel_position(&mut self, replica: &mut Connection, file: &str, offset: &str) -> Result<ExecutedSet> {
        let position = |channel: &Row| {
            let field = |name: &str| replication::channel_field(channel, name);
            field("Source_UUID").filter(|uuid| *uuid == self.source_name)?;
            Some(FilePosition::new(field(file)?, field(offset)?.parse().ok()?))
        };
        let position = replication::channels(replica).await?.iter().find_map(position);
        position.map(ExecutedSet::Before).ok_or_else(not_a_replica_error)
    }
}

fn not_a_replica_error() -> Error {
    Error::setup("the server that --copy-from names is not a replica of the source").help(OTHER_REPLICA_HELP)
}
