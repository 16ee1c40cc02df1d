//! Drops the pipeline's slots on the hosts that it no longer reads.
//!
//! A primary that returns as a standby still has its old slot, and so does a standby that the pipeline has left. Such a
//! slot keeps the log until the disk is full, and it keeps a standby from synchronizing the slot of the same name.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use super::hosts::{Host, Instance};
use super::names::is_name_of_pipeline;
use super::slot::{self, Slot};
use crate::connector::ResourceOwner;
use crate::error::Result;
use crate::sources::database::ServerConfig;

/// The search is repeated at this interval, because a host that was down can return at any time.
const SEARCH_EVERY: Duration = Duration::from_secs(60);

pub async fn keep_dropping(server: &ServerConfig, followed: &Instance, owner: &ResourceOwner) -> Infallible {
    loop {
        drop_all(server, followed, owner).await.iter().for_each(|line| tracing::info!("{line}"));
        tokio::time::sleep(SEARCH_EVERY).await;
    }
}

/// Drops the slots on all hosts but the `followed` one. Returns a line for the user about each slot. Hosts that cannot
/// be reached are left out.
pub async fn drop_all(server: &ServerConfig, followed: &Instance, owner: &ResourceOwner) -> Vec<String> {
    let mut lines = Vec::new();
    if server.other_hosts.is_empty() {
        return lines;
    }
    for host in server.each_host() {
        match drop_on(host, followed, owner).await {
            Ok(dropped) => lines.extend(dropped),
            Err(error) => tracing::debug!("cannot look for a leftover replication slot: {error}"),
        }
    }
    lines
}

async fn drop_on(server: ServerConfig, followed: &Instance, owner: &ResourceOwner) -> Result<Vec<String>> {
    let (host, mut lines) = (Host::connect(Arc::new(server)).await?, Vec::new());
    let Host { connection, instance, .. } = &host;
    // If both servers are primaries, the failover is not over, and the pipeline may yet need the slot on the other one.
    let are_both_primaries = !instance.is_standby && !followed.is_standby;
    if instance.system != followed.system || instance.started == followed.started || are_both_primaries {
        return Ok(lines);
    }
    for (name, state) in slot::list_in_database(connection).await? {
        let is_leftover = is_name_of_pipeline(&name, owner) && !state.is_synchronized_copy && !state.is_active;
        if is_leftover && (Slot { connection, name: &name }).remove().await? {
            lines.push(format!("dropped the replication slot {name} on {}", host.address()));
        }
    }
    Ok(lines)
}
