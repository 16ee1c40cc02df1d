//! Decides how a pipeline continues when its address no longer leads to the server whose binlog it has read.
//!
//! The new server may lack transactions that the pipeline has already read. If it is a replica that can still receive
//! them, the pipeline waits. If it has been promoted without them, they are lost, and every table is copied again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use super::connection::{Connection, connection_lost};
use super::mariadb::{DomainPositions, GtidHistory};
use super::position::{ExecutedSet, GtidSet};
use super::replication::{self, ReplicaState};
use super::server_log;
use crate::error::{Error, Result};
use crate::sources::database::{OTHER_SERVER_HELP, ServerConfig};

/// A reason to copy every table again.
pub const LOST_IN_FAILOVER: &str = "a failover has lost transactions that the lake already has";
const ADDRESS_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// How a server relates to a position that was read from another server.
#[derive(Clone, Copy, PartialEq)]
pub enum Succession {
    /// The server has all transactions up to the position.
    Complete,
    /// The server lacks some of them, and may still get them.
    Behind,
    /// The server lacks some of them, and has been promoted or has applied other transactions instead.
    Diverged,
    /// Nothing shows that the two servers have the same data.
    Unrelated,
}

/// The transactions that a server has and the position lacks.
struct NewTransactions {
    /// Whether some were first written on this server.
    are_own: bool,
    /// Whether the server has received some from another server, instead of the transactions that it lacks.
    are_replicated: bool,
}

pub async fn examine(connection: &mut Connection, position: &ExecutedSet) -> Result<Succession> {
    let new = match position {
        ExecutedSet::Gtids(position) if !connection.is_mariadb => compare_gtids(connection, position).await?,
        ExecutedSet::Domains(position) if connection.is_mariadb => compare_domains(connection, position).await?,
        _ => Err(Succession::Unrelated),
    };
    let new = match new {
        Ok(new) => new,
        Err(succession) => return Ok(succession),
    };
    let is_writable = is_writable(connection).await?;
    let has_diverged = match ReplicaState::read(connection).await? {
        // The server has used the sequence numbers of the missing transactions, so MariaDB will never apply them.
        _ if new.are_replicated && connection.is_mariadb => true,
        ReplicaState::NoSource => is_writable,
        ReplicaState::Following { is_caught_up } => is_caught_up && new.are_replicated,
        // Many replicas are writable, so only a write shows that this one has been promoted.
        ReplicaState::Interrupted => is_writable && new.are_own,
    };
    Ok(if has_diverged { Succession::Diverged } else { Succession::Behind })
}

async fn is_writable(connection: &mut Connection) -> Result<bool> {
    connection.query_one("SELECT CAST(@@global.read_only AS CHAR) IN ('0', 'OFF')", ()).await
}

/// Compares the server's executed GTIDs with `position`. The inner `Err` is a final result: the server has all of the
/// position's transactions, or is unrelated. The inner `Ok` means that it lacks only some of them.
async fn compare_gtids(connection: &mut Connection, position: &GtidSet) -> Result<Result<NewTransactions, Succession>> {
    let sql = "SELECT @@global.gtid_executed, GTID_SUBTRACT(@@global.gtid_executed, ?), @@server_uuid";
    let (executed, new, own_uuid): (String, String, String) =
        connection.query_one(sql, (position.to_string(),)).await?;
    let (executed, new) = (executed.parse::<GtidSet>()?, new.parse::<GtidSet>()?);
    if executed.contains_all(position) {
        return Ok(Err(Succession::Complete));
    } else if position.with_origins_of(&executed).is_empty() {
        return Ok(Err(Succession::Unrelated));
    }
    Ok(Ok(NewTransactions {
        are_own: new.origins().any(|origin| origin.to_string() == own_uuid),
        are_replicated: new.origins().any(|origin| origin.to_string() != own_uuid),
    }))
}

/// Like [`compare_gtids`], for MariaDB. Comparing sequence numbers is not enough, because a promoted replica reuses the
/// numbers of the transactions that it lacks for its own writes.
async fn compare_domains(
    connection: &mut Connection,
    position: &DomainPositions,
) -> Result<Result<NewTransactions, Succession>> {
    let history = GtidHistory::read(connection).await?;
    let (newest, own_id): (String, u32) =
        connection.query_one("SELECT @@global.gtid_binlog_pos, @@server_id", ()).await?;
    let missing = Vec::from_iter(position.iter().filter(|gtid| !history.contains(gtid)));
    if missing.is_empty() {
        return Ok(Err(Succession::Complete));
    }
    // Unrelated servers often have the same id, so only transactions that the server has replicated show a relation.
    if !position.iter().any(|gtid| gtid.server != own_id && history.has_origin_of(gtid)) {
        return Ok(Err(Succession::Unrelated));
    }
    let (newest, mut new) =
        (newest.parse::<DomainPositions>()?, NewTransactions { are_own: false, are_replicated: false });
    for missing_gtid in missing {
        for last in
            newest.iter().filter(|last| last.domain == missing_gtid.domain && last.server != missing_gtid.server)
        {
            new.are_own |= last.server == own_id;
            new.are_replicated |= last.server != own_id && last.number >= missing_gtid.number;
        }
    }
    Ok(Ok(new))
}

pub fn other_server_error() -> Error {
    Error::setup("this pipeline was started on another MySQL server, and this one cannot carry on from its position")
        .help(OTHER_SERVER_HELP)
}

/// The pipeline retries after this error, and so waits for the replica.
pub fn behind_error(position: &ExecutedSet) -> Error {
    Error::unreachable(format!("the server is a replica that has not reached this pipeline's position, {position}"))
        .help(
            "inlet goes on when the replica has caught up, or is promoted and takes a write; if its replication has \
         stopped, run `START REPLICA`; to give up the missing transactions, stop its replication \
         and run once with --accept-new-server",
        )
}

/// Detects that the source's address has moved to another server while the connections to the old one still work, as
/// they do after a switchover by DNS. Once any clone has detected the move, all clones report it.
#[derive(Clone)]
pub struct AddressWatch {
    /// The name of the server whose log is read.
    server: String,
    has_moved: Arc<AtomicBool>,
    checked_at: Instant,
}

impl AddressWatch {
    pub fn new(server: String) -> Self {
        Self { server, has_moved: Arc::default(), checked_at: Instant::now() }
    }

    /// Fails if a new connection has led to another server.
    pub async fn require_same_server(&self, new: &mut Connection) -> Result<()> {
        if server_log::server_name(new).await? != self.server {
            self.has_moved.store(true, Ordering::Relaxed);
        }
        self.fail_if_moved()
    }

    /// Fails if the address has moved, which makes the pipeline reconnect. `current` is a connection to the server
    /// whose binlog is being read. If that server is read-only and does not replicate, it may be a demoted primary. In
    /// that case this opens a new connection every few seconds, to see where the address leads.
    pub async fn require_unmoved(&mut self, current: &mut Connection, address: &ServerConfig) -> Result<()> {
        if self.checked_at.elapsed() > ADDRESS_CHECK_INTERVAL {
            self.checked_at = Instant::now();
            if !is_writable(current).await?
                && !replication::is_running(current).await?
                && let Ok(mut new) = Connection::open(address).await
            {
                let outcome = self.require_same_server(&mut new).await;
                return new.close().await.and(outcome);
            }
        }
        self.fail_if_moved()
    }

    fn fail_if_moved(&self) -> Result<()> {
        match self.has_moved.load(Ordering::Relaxed) {
            true => Err(connection_lost("its address leads to another server now")),
            false => Ok(()),
        }
    }
}
