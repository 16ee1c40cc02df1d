//! Identifies the server that a pipeline reads, and removes the pipeline's slot and publications.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;

use super::config::StartupMode;
use super::connection::Connection;
use super::hosts::{self, Host};
use super::names::{is_name_of_pipeline, pipeline_object_name};
use super::ownership::{SlotOrigin, SlotOwnership};
use super::publication::Publication;
use super::slot::{self, Slot};
use super::start::{self, LogState};
use super::{PostgresSource, guard, holdings, leftover_slots};
use crate::changelog::SourceState;
use crate::connector::{ReplicationResources, ResourceOwner, ServerResources};
use crate::error::Result;
use crate::sources::database::{ServerConfig, saved_log_state};

#[async_trait]
impl ServerResources for PostgresSource {
    fn kind_of_server(&self) -> &'static str {
        "Postgres server or database"
    }

    /// A clone of a server has the same system identifier, so the id includes the server's start time.
    async fn server_id(&self) -> Result<String> {
        let instance = self.connect(None).await?.instance;
        Ok(format!("{} {}", instance.system, instance.started))
    }

    async fn recognizes_checkpoint(&self, state: &SourceState) -> Result<bool> {
        self.connect(None).await?.instance.require_system_of(&saved_log_state(state)?).map(|()| true)
    }

    async fn require_ownership(
        &self,
        owner: &ResourceOwner,
        state: Option<&SourceState>,
        take_over: bool,
    ) -> Result<()> {
        let ownership = SlotOwnership::new(&self.config, owner, state, take_over)?;
        let Some(name) = start::user_chosen_slot(&self.config, &ownership) else { return Ok(()) };
        let connection = self.connect(None).await?.connection;
        ownership.require_usable(&Slot { connection: &connection, name: &name }).await.map(drop)
    }

    async fn list_resources(&self) -> Result<Vec<ReplicationResources>> {
        holdings::list(&self.connect(None).await?.connection, &self.config).await
    }

    async fn was_read_past(&self, identity: &str, state: &SourceState) -> Result<bool> {
        let (connection, checkpoint) = (self.connect(None).await?.connection, state.position.0.parse()?);
        let slot = Slot { connection: &connection, name: &pipeline_object_name(identity) }.state().await?;
        Ok(slot.is_some_and(|slot| !slot.is_lost && slot.confirmed_position > Some(checkpoint)))
    }

    fn retains_log(&self) -> bool {
        self.config.startup != StartupMode::Snapshot
    }

    async fn can_resume(&self, owner: &ResourceOwner, state: &SourceState) -> Result<bool> {
        let ownership = SlotOwnership::new(&self.config, owner, Some(state), false)?;
        let (Some(saved), Some(position)) = (&ownership.saved, ownership.position) else { return Ok(false) };
        let connection = self.connect(Some(state)).await?.connection;
        for name in own_slots(&connection, owner).await?.iter().chain([&saved.slot]) {
            if (Slot { connection: &connection, name }).can_stream_from(position).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn tear_down(
        &self,
        owner: &ResourceOwner,
        state: Option<&SourceState>,
        take_over: bool,
    ) -> Result<Vec<String>> {
        let host = self.connect(state).await?;
        let Host { connection, instance, .. } = &host;
        let saved: Option<LogState> = state.map(saved_log_state).transpose()?;
        saved.iter().try_for_each(|saved| instance.require_system_of(saved))?;
        let ownership = SlotOwnership::new(&self.config, owner, state, take_over)?;
        let mut names = own_slots(connection, owner).await?;
        names.extend(ownership.intended_slot().await?);
        names.extend(ownership.saved.as_ref().map(|saved| saved.slot.clone()));
        names.extend(self.config.slot.clone());
        let mut lines = leftover_slots::drop_all(&self.config.server, instance, owner).await;
        for name in &names {
            let slot = Slot { connection, name };
            match ownership.origin(&slot).await? {
                SlotOrigin::Absent | SlotOrigin::OutsideDatabase => {}
                origin if ownership.may_drop(origin) => {
                    if origin == SlotOrigin::Own {
                        slot.terminate_own_reader().await?;
                    }
                    lines.extend(drop_slot(&slot).await?);
                }
                _ => lines.push(format!(
                    "left the replication slot {name}, which this pipeline did not create; \
                     `inlet teardown --take-over` drops it"
                )),
            }
        }
        ownership.delete_intent().await?;
        lines.extend(drop_publications(&host, &self.config.server, &owner.identity).await?);
        let given = saved.map(|saved| saved.publication).filter(|publication| !publication.ours);
        lines.extend(
            given.map(|publication| format!("left the publication {}, which inlet did not create", publication.name)),
        );
        Ok(lines)
    }

    async fn remove(&self, holding: &ReplicationResources) -> Result<Vec<String>> {
        let host = self.connect(None).await?;
        // This fails if some process has started to read the slot in the meantime.
        let mut lines = Vec::from_iter(drop_slot(&Slot { connection: &host.connection, name: &holding.slot }).await?);
        if let Some(identity) = &holding.identity {
            lines.extend(drop_publications(&host, &self.config.server, identity).await?);
        }
        Ok(lines)
    }
}

/// The slots that are named after the pipeline.
async fn own_slots(connection: &Connection, owner: &ResourceOwner) -> Result<BTreeSet<String>> {
    let names = slot::list_in_database(connection).await?.into_iter().map(|(name, _)| name);
    Ok(names.filter(|name| is_name_of_pipeline(name, owner)).collect())
}

async fn drop_slot(slot: &Slot<'_>) -> Result<Option<String>> {
    Ok(slot.remove().await?.then(|| format!("dropped the replication slot {}", slot.name)))
}

/// Drops the pipeline's own publications. If `host` is a standby, they are dropped on its primary, which must be among
/// the hosts of `server`.
async fn drop_publications(host: &Host, server: &Arc<ServerConfig>, identity: &str) -> Result<Vec<String>> {
    let publication = Publication { name: pipeline_object_name(identity), ours: true };
    let missing = publication.missing_names(&host.connection).await?;
    let primary = match host.instance.is_standby {
        true if missing.len() == publication.names().len() => return Ok(Vec::new()),
        true => Some(hosts::primary_of(&host.instance, server).await?),
        false => None,
    };
    let connection = &primary.as_ref().unwrap_or(host).connection;
    publication.drop_if_exists(connection).await?;
    let dropped = publication.names().into_iter().filter(|name| !missing.contains(name));
    let lines = dropped.map(|name| format!("dropped the publication {name}"));
    // The guard is inlet's event trigger, which all pipelines of a database share.
    Ok(lines.chain(guard::remove_if_unused(connection).await?).collect())
}
