//! Identifies the server that a pipeline reads, and removes the pipeline's slot and publications.

use std::collections::BTreeSet;

use async_trait::async_trait;

use super::config::StartupMode;
use super::connection::Connection;
use super::names::{is_name_of_pipeline, pipeline_object_name};
use super::ownership::{SlotOrigin, SlotOwnership};
use super::publication::Publication;
use super::slot::{self, Slot};
use super::start::{self, LogState};
use super::{PostgresSource, guard, holdings};
use crate::changelog::SourceState;
use crate::connector::{ReplicationResources, ResourceOwner, ServerResources};
use crate::error::Result;
use crate::sources::database::saved_log_state;

#[async_trait]
impl ServerResources for PostgresSource {
    fn kind_of_server(&self) -> &'static str {
        "Postgres server or database"
    }

    /// A clone of a server has the same system identifier, so the id includes the server's start time.
    async fn server_id(&self) -> Result<String> {
        let connection = Connection::open(&self.config.server).await?;
        let started: String = connection.query_one("SELECT pg_postmaster_start_time()::text", &[]).await?.get(0);
        Ok(format!("{} {started}", start::checked_system_id(&self.config, None, &connection).await?))
    }

    async fn recognizes_checkpoint(&self, state: &SourceState) -> Result<bool> {
        let connection = Connection::open(&self.config.server).await?;
        start::checked_system_id(&self.config, Some(&saved_log_state(state)?), &connection).await.map(|_| true)
    }

    async fn require_ownership(
        &self,
        owner: &ResourceOwner,
        state: Option<&SourceState>,
        take_over: bool,
    ) -> Result<()> {
        let ownership = SlotOwnership::new(&self.config, owner, state, take_over)?;
        let Some(name) = start::user_chosen_slot(&self.config, &ownership) else { return Ok(()) };
        let connection = Connection::open(&self.config.server).await?;
        ownership.require_usable(&Slot { connection: &connection, name: &name }).await.map(drop)
    }

    async fn list_resources(&self) -> Result<Vec<ReplicationResources>> {
        holdings::list(&Connection::open(&self.config.server).await?, &self.config).await
    }

    async fn was_read_past(&self, identity: &str, state: &SourceState) -> Result<bool> {
        let (connection, checkpoint) = (Connection::open(&self.config.server).await?, state.position.0.parse()?);
        let slot = Slot { connection: &connection, name: &pipeline_object_name(identity) }.state().await?;
        Ok(slot.is_some_and(|slot| !slot.is_lost && slot.confirmed_position > Some(checkpoint)))
    }

    fn retains_log(&self) -> bool {
        self.config.startup != StartupMode::Snapshot
    }

    async fn can_resume(&self, owner: &ResourceOwner, state: &SourceState) -> Result<bool> {
        let ownership = SlotOwnership::new(&self.config, owner, Some(state), false)?;
        let (Some(saved), Some(position)) = (&ownership.saved, ownership.position) else { return Ok(false) };
        let connection = Connection::open(&self.config.server).await?;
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
        let connection = Connection::open(&self.config.server).await?;
        let saved: Option<LogState> = state.map(saved_log_state).transpose()?;
        start::checked_system_id(&self.config, saved.as_ref(), &connection).await?;
        let ownership = SlotOwnership::new(&self.config, owner, state, take_over)?;
        let mut names = own_slots(&connection, owner).await?;
        names.extend(ownership.intended_slot().await?);
        names.extend(ownership.saved.as_ref().map(|saved| saved.slot.clone()));
        names.extend(self.config.slot.clone());
        let mut lines = Vec::new();
        for name in &names {
            let slot = Slot { connection: &connection, name };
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
        lines.extend(drop_publications(&connection, &owner.identity).await?);
        let given = saved.map(|saved| saved.publication).filter(|publication| !publication.ours);
        lines.extend(
            given.map(|publication| format!("left the publication {}, which inlet did not create", publication.name)),
        );
        Ok(lines)
    }

    async fn remove(&self, holding: &ReplicationResources) -> Result<Vec<String>> {
        let connection = Connection::open(&self.config.server).await?;
        // This fails if some process has started to read the slot in the meantime.
        let mut lines = Vec::from_iter(drop_slot(&Slot { connection: &connection, name: &holding.slot }).await?);
        if let Some(identity) = &holding.identity {
            lines.extend(drop_publications(&connection, identity).await?);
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

async fn drop_publications(connection: &Connection, identity: &str) -> Result<Vec<String>> {
    let publication = Publication { name: pipeline_object_name(identity), ours: true };
    let missing = publication.missing_names(connection).await?;
    publication.drop_if_exists(connection).await?;
    let dropped = publication.names().into_iter().filter(|name| !missing.contains(name));
    let lines = dropped.map(|name| format!("dropped the publication {name}"));
    // The guard is inlet's event trigger, which all pipelines of a database share.
    Ok(lines.chain(guard::remove_if_unused(connection).await?).collect())
}
