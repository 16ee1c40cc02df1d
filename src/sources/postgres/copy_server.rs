//! The server from which a copy or `inlet verify` reads a table: the source, or the replica that `copy-from` names.
//!
//! A copy must see every transaction that the log reader has skipped. So a replica is read only if it is on the
//! source's timeline, and only after it has replayed the source's log up to the current end.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::blocking::BlockingMonitor;
use super::connection::Connection;
use super::hosts::{self, Host, Instance};
use super::locks::{Locks, SESSION_NAME_SQL, TABLE_LOCK};
use super::log::PostgresLog;
use super::table::PostgresTable;
use super::{standby, timeline};
use crate::error::{Error, Kind, Result};
use crate::sources::database::{CopyJob, ServerConfig};

/// The longest that the log is paused for a replica to catch up with it.
const MAX_LOG_PAUSE: Duration = Duration::from_secs(3);
/// How long a copy waits for a replica that stays too far behind, while it keeps its connection from other copies.
const MAX_WAIT_FOR_SHORT_LAG: Duration = Duration::from_secs(60);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(200);
const REPLICA_HELP: &str = "give --copy-from a running standby of the source, or leave the option out";

/// The server that the log is read from, which a copy's own connections are checked against.
#[derive(Clone)]
pub struct CopySource {
    pub monitor: BlockingMonitor,
    pub instance: Instance,
    /// The source's timeline, if it is known. It is `None` for a standby, whose timeline can change during a session.
    pub timeline: Option<u32>,
}

pub struct CopyServer {
    host: Host,
    pub monitor: BlockingMonitor,
    /// The connection to the source, if `host` is another server.
    source: Option<Connection>,
}

impl CopyServer {
    /// Connects, and waits until the server shows every change of the table that the log will not deliver.
    pub async fn open(source: CopySource, table: &PostgresTable, job: &CopyJob<PostgresLog>) -> Result<Self> {
        let host = Host::reconnect(source.monitor.server().clone(), &source.instance).await?;
        // The table's first job has already waited for the transactions that the log does not deliver.
        if !job.is_additional() {
            wait_for_writers(&host, table, job).await?;
        }
        let replica = match &host.server.copy_from {
            // A standby has no rows of an unlogged table.
            Some(replica) if !has_unlogged_rows(&host.connection, table).await? => {
                Some(connect_to_replica(replica, &host, source.timeline).await?)
            }
            _ => None,
        };
        let server = match replica.filter(|replica| replica.instance != host.instance) {
            Some(replica) => {
                let monitor = BlockingMonitor::new(replica.server.clone());
                Self { host: replica, monitor, source: Some(host.connection) }
            }
            None => Self { host, monitor: source.monitor, source: None },
        };
        wait_until_readable(server.connection(), table, job).await.map(|()| server)
    }

    pub fn connection(&self) -> &Connection {
        &self.host.connection
    }

    /// Waits until a replica has everything that the source shows now.
    pub async fn catch_up(&self, job: &CopyJob<PostgresLog>) -> Result<()> {
        if self.source.is_some() {
            job.waits.set(&job.table, format!("the replica {} to catch up", self.host.address()), None);
            self.wait_for_source_position().await?;
            job.waits.clear(&job.table);
        }
        Ok(())
    }

    /// Waits until the replica's lag is short enough for the log reader to pause while the replica catches up.
    pub async fn wait_until_close(&self, job: &CopyJob<PostgresLog>) -> Result<()> {
        self.catch_up(job).await?;
        let deadline = Instant::now() + MAX_WAIT_FOR_SHORT_LAG;
        while Instant::now() < deadline {
            let began = Instant::now();
            self.catch_up(job).await?;
            if began.elapsed() < MAX_LOG_PAUSE / 2 {
                return Ok(());
            }
        }
        Err(Error::setup(format!(
            "the replica {} stays too far behind for a copy in one snapshot",
            self.host.address()
        ))
        .help("give the table a primary key, reduce the replica's lag, or leave --copy-from out"))
    }

    /// Like [`Self::catch_up`], for a caller that has paused the log. Fails if the replica takes long.
    pub async fn catch_up_briefly(&self) -> Result<()> {
        let too_slow = |_| Error::unreachable("the replica has fallen behind").help("let the replica catch up");
        timeout(MAX_LOG_PAUSE, self.wait_for_source_position()).await.map_err(too_slow)?
    }

    /// Waits until the source has everything that was read here. A source that is a standby can be behind the replica,
    /// and the table must not be published before the log has reached the rows that were copied.
    pub async fn let_source_catch_up(&self) -> Result<()> {
        match &self.source {
            Some(source) if source.replay_position().await?.is_some() => {
                standby::wait_for_replay(source, self.connection().log_end().await?).await
            }
            _ => Ok(()),
        }
    }

    async fn wait_for_source_position(&self) -> Result<()> {
        if let Some(source) = &self.source {
            standby::wait_for_replay(self.connection(), source.log_end().await?).await?;
        }
        self.require_no_promotion().await
    }

    /// Fails if the replica has been promoted, because its rows are then no longer the source's.
    pub async fn require_no_promotion(&self) -> Result<()> {
        let was_standby = self.source.is_some() && self.host.instance.is_standby;
        if was_standby && self.connection().replay_position().await?.is_none() {
            return Err(Error::unreachable("the replica has been promoted").help(REPLICA_HELP));
        }
        Ok(())
    }
}

/// Connects to the replica, and fails unless it has the same log as `source`. `known` is the source's timeline, if the
/// caller already has it.
pub async fn connect_to_replica(replica: &Arc<ServerConfig>, source: &Host, known: Option<u32>) -> Result<Host> {
    let replica = hosts::replica(replica).await.map_err(|error| error.with_context("cannot read the replica"))?;
    let (own, other) = (&replica.instance, &source.instance);
    let cause = if own == other {
        // A failover has made the replica the source.
        return Ok(replica);
    } else if own.system != other.system {
        "has another cluster or database than the source"
    } else if !own.is_standby && !other.is_standby {
        "is not a standby"
    } else if !is_on_timeline_of(&replica, source, known).await? {
        // After a failover, it takes a standby a moment to follow the new primary.
        let cause = format!("the replica {} is on another timeline than the source", replica.address());
        return Err(Error::unreachable(cause).help("make it follow the present primary, or leave --copy-from out"));
    } else {
        return Ok(replica);
    };
    Err(Error::setup(format!("the replica {} {cause}", replica.address())).help(REPLICA_HELP))
}

async fn is_on_timeline_of(replica: &Host, source: &Host, known: Option<u32>) -> Result<bool> {
    let wanted = match known {
        Some(timeline) => timeline,
        None => timeline::current(&source.server).await?,
    };
    // The timeline is read from the control file first, which needs no replication connection. That file is out of date
    // for a few minutes after a failover, so a mismatch is checked again over a replication connection.
    let sql = "SELECT greatest(timeline_id, min_recovery_end_timeline)::int8 FROM pg_control_checkpoint(), pg_control_recovery()";
    if replica.connection.query_one(sql, &[]).await?.get::<_, i64>(0) == i64::from(wanted) {
        return Ok(true);
    }
    match timeline::current(&replica.server).await {
        Err(error) if error.kind() == Kind::Setup => Err(error
            .with_context("cannot ask the replica for its timeline")
            .help("have a superuser run `CHECKPOINT` on the replica, or give its user the attribute REPLICATION")),
        timeline => Ok(timeline? == wanted),
    }
}

async fn has_unlogged_rows(connection: &Connection, table: &PostgresTable) -> Result<bool> {
    let sql = "SELECT FROM pg_class WHERE oid = ANY ($1) AND relpersistence = 'u'";
    Ok(!connection.query_all(sql, &[&table.relation_oids()]).await?.is_empty())
}

/// Waits until the transactions that are now writing to the table have ended.
///
/// Two kinds of transaction would otherwise be missing from both the replication stream and the copy. One wrote to the
/// table before the table joined the publication. The other has its commit in the WAL, but is not yet visible. Both
/// kinds still hold their lock on the table, so `pg_locks` shows them. A standby does not know of these locks, so it
/// waits for all transactions.
async fn wait_for_writers(host: &Host, table: &PostgresTable, job: &CopyJob<PostgresLog>) -> Result<()> {
    let Host { connection, instance, .. } = host;
    if instance.is_standby {
        job.waits.set(&job.table, "the transactions that are running on the primary", None);
        standby::wait_for_running_transactions(connection).await?;
    } else {
        let writers = format!(
            "SELECT virtualtransaction, {SESSION_NAME_SQL} FROM pg_locks l WHERE relation = ANY ($1) AND granted
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
             AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'ShareUpdateExclusiveLock', 'SIReadLock')"
        );
        let (oids, is_running) = (table.relation_oids(), format!("{writers} AND virtualtransaction = $2"));
        for writer in connection.query_all(&writers, &[&oids]).await? {
            let (transaction, session): (String, String) = (writer.get(0), writer.get(1));
            job.waits.set(&job.table, "a transaction that has a write lock on the table", Some(session));
            let what = format!("transactions that write to {}", job.table);
            connection.wait_while(&is_running, &[&oids, &transaction], &what).await?;
        }
    }
    job.waits.clear(&job.table);
    Ok(())
}

/// Waits while a session holds or awaits a lock that blocks readers. A query must not do this waiting: if the job is
/// replaced meanwhile, the server would keep the query's process until it gets the lock.
async fn wait_until_readable(connection: &Connection, table: &PostgresTable, job: &CopyJob<PostgresLog>) -> Result<()> {
    while let Some(session) = Locks::read(connection, &[]).await?.blocker_of_reading(&table.relation_oids()) {
        job.waits.set(&job.table, TABLE_LOCK, Some(session.to_owned()));
        tokio::time::sleep(LOCK_POLL_INTERVAL).await;
    }
    job.waits.clear(&job.table);
    Ok(())
}
