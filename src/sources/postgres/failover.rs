//! The checks that a session makes at its start in case the server has failed over. They avoid copying the tables again
//! where possible, and keep transactions that the failover has lost out of the lake.

use std::sync::Arc;

use super::config::Config;
use super::hosts::{Instance, Role};
use super::log::PostgresLog;
use super::lsn::Lsn;
use super::marker::is_server_restored;
use super::slot::Slot;
use super::start::LogState;
use super::table::PostgresTable;
use super::{leftover_slots, replication};
use crate::connector::ResourceOwner;
use crate::error::{Error, Kind, Result};
use crate::sources::database::{ServerConfig, Tables};

/// Fails if the slot is a standby's copy of the primary's slot. If the user wants the pipeline to move to the standby,
/// this drops the primary's slot, and the standby then drops its copy.
pub async fn require_no_synchronized_copy(
    config: &Config,
    slot: &Slot<'_>,
    instance: &Instance,
    owner: &ResourceOwner,
) -> Result<()> {
    if !slot.state().await?.is_some_and(|state| state.is_synchronized_copy) {
        return Ok(());
    } else if Role::wanted_by(&config.server) == Role::Standby {
        let dropped = leftover_slots::drop_all(&config.server, instance, owner).await;
        dropped.iter().for_each(|line| tracing::info!("{line}"));
    }
    let name = slot.name;
    Err(Error::unreachable(format!("the server is a standby, which has only a copy of the primary's slot {name}")).help(
        format!("wait for the promotion; or, to read the standby, run `SELECT pg_drop_replication_slot('{name}')` on the primary"),
    ))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Resumption {
    From(Lsn),
    SlotIsLost,
    /// The server lacks changes that the lake has.
    ServerIsRestored,
}

/// Decides whether the slot continues the log that the lake has read up to `position`. If there has been a failover,
/// the server has that log only up to `fork`.
pub async fn resumption(slot: &Slot<'_>, state: &LogState, position: Lsn, fork: Option<Lsn>) -> Result<Resumption> {
    let shared = fork.map_or(position, |fork| fork.min(position));
    // Any log between `shared` and `position` is lost. That does no harm if the lake has no data from that range.
    let has_lost_changes = state.queried_at > shared || state.marker.is_none_or(|marker| marker.end > shared);
    Ok(if shared < position && has_lost_changes {
        Resumption::ServerIsRestored
    } else if !slot.can_stream_from(shared).await? {
        Resumption::SlotIsLost
    } else if is_server_restored(slot, &state.publication.names(), shared, state.marker).await? {
        Resumption::ServerIsRestored
    } else {
        Resumption::From(shared)
    })
}

/// Marks a table for a new copy if its rows or columns may have been queried after the `fork` of a failover. Such a
/// query may have seen transactions that the new primary lacks.
pub fn discard_queried_after(fork: Lsn, tables: &mut Tables<PostgresLog>) {
    for id in tables.ids() {
        let is_ahead = |table: &Arc<PostgresTable>| {
            table.copied_from > fork || table.recent_changes.as_ref().is_some_and(|recent| recent.until > fork)
        };
        if tables.copies.is_copying(&id) || tables.source_schema(&id).is_some_and(is_ahead) {
            tables.mark_needs_copy(&id);
        }
    }
}

/// Turns a slot from before Postgres 17, or from a standby that has been promoted, into a failover slot.
pub async fn enable_failover(server: &ServerConfig, slot: &Slot<'_>) -> Result<()> {
    if slot.state().await?.is_none_or(|state| state.is_failover) {
        return Ok(());
    }
    match replication::enable_failover(server, slot.name).await {
        Err(error) if error.kind() != Kind::Unreachable => {
            tracing::warn!("cannot make {} a failover slot, so a failover will cost a new copy: {error}", slot.name);
            Ok(())
        }
        outcome => outcome,
    }
}
