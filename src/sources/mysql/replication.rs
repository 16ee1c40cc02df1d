//! Detects changes that the server has replicated from another server without writing them to its own binlog. A demoted
//! primary does that if `log_slave_updates` is off. The pipeline waits while such replication is running, and copies
//! every table again afterwards.

use mysql_async::Row;
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::mariadb::{DomainGtid, DomainPositions};
use super::position::ExecutedSet;
use crate::error::{Error, Kind, Result};

/// A reason to copy every table again.
pub const UNLOGGED_CHANGES: &str = "the server has replicated changes from another one without logging them";

/// Evidence of past replication on a server, limited to what a user with binlog privileges may read.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReplicationTrace {
    /// On MariaDB, the last transactions that it has replicated.
    Applied(DomainPositions),
    /// On MySQL, the number of times that replication has been started since the server started. A pipeline with GTIDs
    /// does not depend on this, because the server reports transactions that it has not logged as purged.
    Starts(u64),
}

impl ReplicationTrace {
    pub async fn read(connection: &mut Connection) -> Result<Self> {
        Ok(match connection.is_mariadb {
            true => Self::Applied(connection.query_one::<String>("SELECT @@global.gtid_slave_pos", ()).await?.parse()?),
            false => Self::Starts(connection.status_variable(&["Com_replica_start", "Com_slave_start"]).await?),
        })
    }

    /// Whether the server has replicated anything since it had the trace `earlier`.
    pub fn has_advanced_since(&self, earlier: &ReplicationTrace) -> bool {
        // MySQL resets its count when it restarts. A count of zero therefore differs, but shows no replication.
        self != earlier && *self != Self::Starts(0)
    }

    /// Whether the server may have replicated transactions that the `lake` does not have. This is used when the
    /// checkpoint has no trace to compare with.
    pub fn may_be_ahead_of(&self, lake: &ExecutedSet) -> bool {
        match (self, lake) {
            (Self::Applied(applied), ExecutedSet::Domains(lake)) => !lake.contains_all(applied),
            (Self::Starts(starts), ExecutedSet::Before(_)) => *starts > 0,
            _ => false,
        }
    }
}

/// Returns the term for a replica in this server's statements and variables: "replica" or "slave".
pub fn replica_keyword(connection: &Connection) -> &'static str {
    if !connection.is_mariadb && connection.conn.server_version() >= (8, 0, 26) { "replica" } else { "slave" }
}

/// The statement that lists the server's replicas, each with its id first.
pub fn show_replicas(connection: &Connection) -> &'static str {
    if replica_keyword(connection) == "replica" { "SHOW REPLICAS" } else { "SHOW SLAVE HOSTS" }
}

/// Whether `log_replica_updates` is on. A server cannot change this while it runs.
pub async fn logs_replica_updates(connection: &mut Connection) -> Result<bool> {
    connection.query_one(&format!("SELECT @@log_{}_updates", replica_keyword(connection)), ()).await
}

pub async fn is_running(connection: &mut Connection) -> Result<bool> {
    if connection.is_mariadb {
        let has_other_nodes = connection.status_variable(&["wsrep_cluster_size"]).await? > 1;
        return Ok(has_other_nodes || connection.status_variable(&["Slaves_running"]).await? > 0);
    }
    let applies = |channel: &Row| channel_field(channel, "Replica_SQL_Running").is_none_or(|state| state != "No");
    Ok(channels(connection).await?.iter().any(applies))
}

/// Whether the server is a replica, or has been one since it was started. A promotion runs `STOP REPLICA` or the like,
/// which the server's statement counters record.
pub async fn has_been_replica(connection: &mut Connection) -> Result<bool> {
    let stops =
        ["Com_replica_stop", "Com_slave_stop", "Com_stop_slave", "Com_stop_all_slaves", "Com_group_replication_start"];
    Ok(connection.status_variable(&stops).await? > 0
        || is_running(connection).await?
        || (!connection.is_mariadb && !channels(connection).await?.is_empty()))
}

/// One row for each source that the server is configured to replicate from. On MariaDB, this needs a privilege that the
/// user may lack.
pub async fn channels(connection: &mut Connection) -> Result<Vec<Row>> {
    let replicas = if connection.is_mariadb { "ALL SLAVES" } else { replica_keyword(connection) };
    connection.query_all(&format!("SHOW {replicas} STATUS"), ()).await
}

/// Reads a field of one of the [`channels`], by its name in current MySQL or by the older form of that name.
pub fn channel_field(channel: &Row, name: &str) -> Option<String> {
    let older = name.replace("Replica", "Slave").replace("Source", "Master");
    [name, &older].into_iter().find_map(|name| channel.get_opt(name)?.ok())
}

/// Whether a server gets transactions from another.
#[derive(Clone, Copy)]
pub enum ReplicaState {
    /// The server is not configured to replicate.
    NoSource,
    Following {
        is_caught_up: bool,
    },
    /// Its replication is stopped or cannot connect, or the user may not see whether any is configured.
    Interrupted,
}

impl ReplicaState {
    pub async fn read(connection: &mut Connection) -> Result<Self> {
        let channels = match channels(connection).await {
            Err(error) if error.kind() == Kind::Setup => {
                let sql = "SHOW GLOBAL STATUS WHERE Variable_name = 'Slave_running' AND Value = 'ON'";
                let is_following = !connection.query_all::<Row>(sql, ()).await?.is_empty();
                return Ok(if is_following { Self::Following { is_caught_up: false } } else { Self::Interrupted });
            }
            channels => channels?,
        };
        let all_have = |name: &str, value: &str| {
            channels.iter().all(|channel| channel_field(channel, name).is_some_and(|found| found == value))
        };
        Ok(if channels.is_empty() {
            Self::NoSource
        } else if all_have("Replica_IO_Running", "Yes") && all_have("Replica_SQL_Running", "Yes") {
            Self::Following { is_caught_up: all_have("Seconds_Behind_Source", "0") }
        } else {
            Self::Interrupted
        })
    }
}

/// The error for a replica that does not log what it receives. Its `kind` is `Setup` for a pipeline that starts. For
/// one that is running it is `Unreachable`, so that the pipeline waits.
pub fn unlogged_replica_error(connection: &Connection, kind: Kind) -> Error {
    Error::new(kind, "the server is a replica that does not log the changes it receives")
        .help(format!("restart it with log_{}_updates = ON, or sync from its source", replica_keyword(connection)))
}

/// Watches, while the log is read, for transactions that the server has applied and not logged.
pub struct ReplicationCheck {
    /// The name of the server whose log is read.
    pub server: String,
    /// What the server had replicated when its tables were last copied, if it does not log what it replicates.
    pub trace_at_last_copy: Option<ReplicationTrace>,
}

/// What is wrong with the number of a MariaDB transaction.
pub enum GtidSequenceError {
    /// The number is not above that of the transaction before it.
    OutOfOrder,
    /// Transactions before this one are missing from the binlog.
    Gap,
}

impl ReplicationCheck {
    /// Fails if the server has replicated changes without logging them, so that no checkpoint is taken past the gap.
    /// The pipeline then restarts, and handles the gap at startup.
    pub async fn require_no_unlogged_changes(&self, connection: &mut Connection) -> Result<()> {
        let Some(earlier) = &self.trace_at_last_copy else { return Ok(()) };
        match is_running(connection).await? || ReplicationTrace::read(connection).await?.has_advanced_since(earlier) {
            true => Err(unlogged_replica_error(connection, Kind::Unreachable)),
            false => Ok(()),
        }
    }

    /// Checks the sequence number of the transaction that has just begun, whose GTID is `gtid`. MariaDB numbers the
    /// transactions of a domain consecutively.
    pub fn check_sequence(&self, executed: &ExecutedSet, gtid: DomainGtid) -> Option<GtidSequenceError> {
        let ExecutedSet::Domains(executed) = executed else { return None };
        let last = executed.last_number(gtid.domain).filter(|last| last.checked_add(1) != Some(gtid.number))?;
        if gtid.number <= last {
            return Some(GtidSequenceError::OutOfOrder);
        }
        // Replication filters also leave gaps in the numbers, but only between transactions that originated on other
        // servers.
        let is_own = self.server == gtid.server_name();
        // A gap is harmless if the last copy of the tables already includes the transactions before this one.
        let is_copied = matches!(&self.trace_at_last_copy, Some(ReplicationTrace::Applied(applied))
            if applied.last_number(gtid.domain) == Some(gtid.number - 1));
        (is_own && !is_copied).then_some(GtidSequenceError::Gap)
    }
}
