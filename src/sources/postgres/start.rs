//! Starts a run: chooses the slot and the publication, and prepares the tables for the stream's start position.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::checksum::Checksum;
use super::config::{Config, StartupMode};
use super::connection::Connection;
use super::failover::{self, Resumption};
use super::hosts::{self, Host};
use super::locks::LOCK_TIMEOUT;
use super::log::PostgresLog;
use super::lsn::Lsn;
use super::marker::LastCommitMarker;
use super::names::{PipelineObjectName, is_name_of_pipeline, pipeline_object_name, slot_name_with_location};
use super::ownership::{SlotOrigin, SlotOwnership};
use super::polling::Poller;
use super::publication::{self, Publication};
use super::publisher::Publisher;
use super::reconcile::Reconciler;
use super::session::Session;
use super::slot::{self, Slot};
use super::standby::{self, FIRST_FAILOVER_SLOT_VERSION};
use super::table::{PostgresTable, UNKNOWN_OID};
use super::{holdings, timeline};
use crate::changelog::{SourceState, TableId};
use crate::connector::SourceContext;
use crate::error::Result;
use crate::sources::database::{NEW_SERVER_REASON, SERVER_RESTORED_REASON, Tables, saved_log_state};

/// The state of the log reader that a checkpoint stores.
#[derive(Clone, Serialize, Deserialize)]
pub struct LogState {
    /// The cluster and the database that were read. Log positions mean nothing on another cluster.
    pub system: String,
    /// The identity of the pipeline that owns the slot and the publications. A copy of a warehouse has a different
    /// identity.
    #[serde(default)]
    pub identity: Option<String>,
    pub slot: String,
    /// Whether another program has created the slot. If this is missing, it is inferred from the startup mode.
    #[serde(default)]
    pub slot_is_adopted: Option<bool>,
    /// Whether the slot was created on a standby. That standby may have been promoted since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub slot_is_from_standby: bool,
    /// The primary's timeline. It is `None` for a standby, whose timeline can change while it is read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeline: Option<u32>,
    /// An upper bound on what copies and catalog queries have seen: the lake has no data from them that was committed
    /// after this position. Queries run ahead of the replication stream, so they can see transactions that a failover
    /// loses.
    #[serde(default)]
    pub queried_at: Lsn,
    pub publication: Publication,
    /// The version of the publication. If the version has changed, the publication may have left changes out for a
    /// while.
    #[serde(default)]
    pub publication_version: Option<String>,
    /// The last commit that the stream has sent. The next run uses it to detect a server that was restored from a
    /// backup.
    #[serde(rename = "landmark")]
    pub marker: Option<LastCommitMarker>,
    /// The checksum of each polled table's rows in the lake, by oid.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub checksums: BTreeMap<u32, Checksum>,
    /// The saved [`Reconciler::admitted`] tables. The set is empty if inlet maintains the publication itself.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub admitted: BTreeSet<TableId>,
}

/// The tables that were followed at a checkpoint.
pub fn saved_tables(state: &SourceState) -> Result<BTreeMap<TableId, PostgresTable>> {
    #[derive(Deserialize)]
    struct Saved {
        tables: Vec<SavedTable>,
    }
    #[derive(Deserialize)]
    struct SavedTable {
        #[serde(flatten)]
        id: TableId,
        #[serde(rename = "shape")]
        schema: PostgresTable,
    }
    Ok(state.details.read::<Saved>()?.tables.into_iter().map(|table| (table.id, table.schema)).collect())
}

/// Makes the slot and the publication ready, and starts the copies that the tables need. The returned position is where
/// the stream is to start. For `--once`, `began` keeps the end of the log as this process first saw it, even if the run
/// restarts from a checkpoint.
pub async fn prepare(
    config: &Config,
    host: Host,
    start: &SourceContext,
    began: &OnceLock<Lsn>,
    tables: &mut Tables<PostgresLog>,
) -> Result<(Reconciler, LogState, Lsn)> {
    let saved: Option<LogState> = start.resume_state.as_ref().map(saved_log_state).transpose()?;
    let mut ownership = SlotOwnership::new(config, &start.owner, start.resume_state.as_ref(), start.take_over)?;
    if let Some(saved) = &saved {
        let is_accepted = start.accepts_new_server && saved.system != host.instance.system;
        ownership.is_on_new_server = start.is_new_server || is_accepted;
        match ownership.is_on_new_server {
            true => forget_oids(tables),
            false => host.instance.require_system_of(saved)?,
        }
    }
    let mut state = initial_state(config, &ownership, saved.as_ref(), &host).await?;
    let primary = primary_for_standby(config, &host, &state, saved.is_none()).await?;
    let slot = Slot { connection: &host.connection, name: &state.slot };
    failover::require_no_synchronized_copy(config, &slot, &host.instance, &start.owner).await?;
    let is_saved_slot = rename_slot_if_moved(&ownership, &slot).await?;
    let origin = ownership.require_usable(&slot).await?;
    if is_saved_slot || ownership.may_drop(origin) {
        slot.terminate_own_reader().await?;
    } else {
        slot.wait_until_free().await?;
    }
    let publisher = Publisher::new(state.publication.clone(), config.server.clone());
    let writable = primary.as_ref().filter(|_| state.publication.ours).unwrap_or(&host);
    let version =
        prepare_publication(&state.publication, &writable.connection, (&slot, origin), saved.as_ref()).await?;
    if !writable.instance.is_standby {
        holdings::record_warehouse(&writable.connection, &start.owner, &state.slot).await?;
    }
    if let Some(primary) = primary.as_ref().filter(|_| state.publication.ours) {
        publisher.install_guard(&primary.connection).await?;
        if state.publication.read(&host.connection).await?.version != version {
            standby::wait_for_replay(&host.connection, primary.connection.log_end().await?).await?;
        }
    }
    let is_altered =
        saved.as_ref().and_then(|saved| saved.publication_version.as_ref()).is_some_and(|saved| *saved != version);
    state.publication_version = Some(version.clone());

    let now = host.connection.wal_insert_position().await?;
    let once = start.once.then(|| *began.get_or_init(|| now));
    let mut reconciler = Reconciler::new(Session::new(host), publisher, version, Poller::new(&state.checksums, once));
    reconciler.admitted.clone_from(&state.admitted);
    let Session { connection, server, instance, .. } = &reconciler.session;
    let slot = Slot { connection, name: &state.slot };
    let wants_failover_slot = instance.version >= FIRST_FAILOVER_SLOT_VERSION
        && !instance.is_standby
        && config.startup != StartupMode::Snapshot;
    state.slot_is_adopted = Some(origin == SlotOrigin::Adopted);

    let earlier_timeline = state.timeline.take();
    if !instance.is_standby {
        state.timeline = Some(timeline::current(server).await?);
    }
    let fork = match earlier_timeline.zip(state.timeline).filter(|(earlier, now)| earlier != now) {
        Some((earlier, now)) => Some(timeline::fork(server, earlier, now).await?),
        None => None,
    };
    let has_same_resources = is_saved_slot
        && matches!(origin, SlotOrigin::Own | SlotOrigin::Adopted)
        && !ownership.is_on_new_server
        && ownership.saved.as_ref().is_some_and(|saved| saved.publication == state.publication);
    let resume = ownership.position;
    let resumption = match resume {
        Some(position) if has_same_resources && !is_altered => {
            failover::resumption(&slot, &state, position, fork).await?
        }
        _ => Resumption::SlotIsLost,
    };
    let (position, gap) = match (resumption, resume) {
        (Resumption::From(position), _) => {
            if wants_failover_slot && origin == SlotOrigin::Own {
                failover::enable_failover(server, &slot).await?;
            }
            if let Some(fork) = fork.filter(|fork| *fork < state.queried_at) {
                failover::discard_queried_after(fork, tables);
            }
            (position, None)
        }
        (_, None) if config.startup == StartupMode::CommittedOffset => {
            let position = slot.confirmed_position().await?;
            reconciler.follow_without_copy(tables, Some((&slot, position))).await?;
            (state.marker, state.slot_is_from_standby) = (Some(LastCommitMarker::default()), instance.is_standby);
            (position, None)
        }
        _ => {
            // Every check that can refuse the run comes before a slot is dropped or created.
            ownership.require_droppable(&slot, origin)?;
            reconciler.publish_selected(tables, resume.is_none()).await?;
            if resume.is_some() && config.startup != StartupMode::Snapshot {
                tables.note_lost_position().await?;
            }
            let position =
                create_slot(&reconciler.session, &ownership, (&slot, wants_failover_slot), primary.as_ref()).await?;
            (state.marker, state.slot_is_from_standby) = (Some(LastCommitMarker::default()), instance.is_standby);
            state.slot_is_adopted = Some(false);
            let gap = match config.startup {
                StartupMode::LatestOffset if resume.is_none() => {
                    reconciler.follow_without_copy(tables, None).await.map(|()| None)?
                }
                StartupMode::Snapshot => Some("a pipeline in snapshot or batch mode copies the tables on every run"),
                _ if ownership.is_on_new_server => Some(NEW_SERVER_REASON),
                _ if resume.is_some() && ownership.saved.is_none() => Some("the slot belongs to another warehouse"),
                _ if resumption == Resumption::ServerIsRestored => Some(SERVER_RESTORED_REASON),
                _ if is_altered => Some("the publication was altered or replaced, so the log may have a gap"),
                _ => Some("the replication slot or its publication was lost, so the log has a gap"),
            };
            (position, gap)
        }
    };
    connection.execute(&format!("SET lock_timeout = '{LOCK_TIMEOUT}'")).await?;
    for id in tables.ids().iter().filter(|id| tables.copies.awaits_resumption(id)) {
        if let Some(table) = tables.source_schema(id).filter(|table| table.is_polled) {
            reconciler.poller.note_copy(table.oid);
        }
    }
    reconciler.reconcile(tables, Lsn::default(), gap).await?;
    Ok((reconciler, state, position))
}

/// Clears the saved oids, which belong to another server. The tables and their masks are then matched with the catalog
/// by name.
fn forget_oids(tables: &mut Tables<PostgresLog>) {
    for id in tables.ids() {
        if let Some(table) = tables.get_mut(&id) {
            Arc::make_mut(&mut table.source_schema).oid = UNKNOWN_OID;
        }
    }
    tables.masks().forget_identities();
}

/// If the host is a standby, checks that its log can be read, and connects to its primary if the settings list that.
async fn primary_for_standby(
    config: &Config,
    host: &Host,
    state: &LogState,
    is_first_run: bool,
) -> Result<Option<Host>> {
    match standby::require_followable(host, &config.server, !state.publication.ours) {
        // During a failover, the address can lead to a standby for a few seconds. So a pipeline that has run before
        // retries.
        Err(refusal) if !is_first_run => return Err(standby::as_retryable(refusal)),
        outcome => outcome?,
    }
    if !host.instance.is_standby || config.server.other_hosts.is_empty() {
        return Ok(None);
    }
    match hosts::primary_of(&host.instance, &config.server).await {
        Err(_) if !state.publication.ours => Ok(None),
        primary => primary.map(Some),
    }
}

/// Creates the slot anew, and returns where it starts. `primary` is the primary of a standby, if it is known.
async fn create_slot(
    session: &Session,
    ownership: &SlotOwnership<'_>,
    (slot, wants_failover_slot): (&Slot<'_>, bool),
    primary: Option<&Host>,
) -> Result<Lsn> {
    let create = || async {
        slot.remove().await?;
        ownership.create(slot, wants_failover_slot).await
    };
    // Creating a slot waits for running transactions, while a concurrent index build would wait for the statement's
    // snapshot. So the statement is cancelled and retried if it blocks another session.
    let creating = session.canceller.retry(&session.connection, create);
    let Some(Host { connection: primary, .. }) = primary else {
        if session.instance.is_standby {
            tracing::info!(
                "if the primary is idle, the standby needs `SELECT pg_log_standby_snapshot()` to be run there"
            );
        }
        return creating.await;
    };
    // The slot must start after the tables were published.
    standby::wait_for_replay(&session.connection, primary.log_end().await?).await?;
    tokio::select! {
        position = creating => position,
        Err(error) = standby::keep_logging_running_transactions(primary) => Err(error),
    }
}

/// Checks or creates the publication, and returns its version. inlet's own publications are recreated if their settings
/// have been changed. For inlet's own publications, `connection` must lead to the primary.
async fn prepare_publication(
    publication: &Publication,
    connection: &Connection,
    (slot, origin): (&Slot<'_>, SlotOrigin),
    saved: Option<&LogState>,
) -> Result<String> {
    let mut contents = publication.read(connection).await?;
    if saved.is_some_and(|saved| saved.publication_version.as_ref() != Some(&contents.version)) {
        Publication::wait_for_restore(connection).await?;
        contents = publication.read(connection).await?;
    }
    match publication.ours {
        true if contents.is_as_created => {}
        true => {
            // A slot cannot decode log that was written before its publication was created.
            if origin == SlotOrigin::Own {
                slot.remove().await?;
            }
            publication.drop_if_exists(connection).await?;
            publication.create(connection).await?;
            return Ok(publication.read(connection).await?.version);
        }
        false if saved.is_none() => publication.require_all_changes(&contents)?,
        false => publication.require_existing(&contents)?,
    }
    Ok(contents.version)
}

async fn initial_state(
    config: &Config,
    ownership: &SlotOwnership<'_>,
    saved: Option<&LogState>,
    Host { connection, instance, .. }: &Host,
) -> Result<LogState> {
    let (identity, saved_publication) = (&ownership.owner.identity, saved.map(|saved| &saved.publication));
    let given = given_publication(config, saved_publication, connection).await?;
    let name = given
        .or(saved_publication.filter(|saved| !saved.ours).map(|saved| saved.name.clone()))
        .unwrap_or_else(|| pipeline_object_name(identity));
    let publication = Publication { ours: name == pipeline_object_name(identity), name };
    let slot = match user_chosen_slot(config, ownership) {
        Some(name) => name,
        None => own_slot_name(ownership, &publication, connection).await?,
    };
    let on_this_server = saved.filter(|_| !ownership.is_on_new_server);
    Ok(LogState {
        system: instance.system.clone(),
        identity: Some(identity.clone()),
        slot,
        slot_is_adopted: None,
        slot_is_from_standby: on_this_server.is_some_and(|saved| saved.slot_is_from_standby),
        timeline: on_this_server.and_then(|saved| saved.timeline),
        queried_at: on_this_server.map(|saved| saved.queried_at).unwrap_or_default(),
        publication,
        publication_version: None,
        marker: on_this_server.and_then(|saved| saved.marker),
        checksums: on_this_server.map(|saved| saved.checksums.clone()).unwrap_or_default(),
        admitted: saved.map(|saved| saved.admitted.clone()).unwrap_or_default(),
    })
}

/// The slot's name, if a user has chosen it, for this run or an earlier one. A run in snapshot mode never uses such a
/// slot.
pub fn user_chosen_slot(config: &Config, ownership: &SlotOwnership<'_>) -> Option<String> {
    let is_named =
        |slot: &String| PipelineObjectName::parse(slot).is_none_or(|name| name.identity != ownership.owner.identity);
    let earlier = ownership.saved.as_ref().map(|state| state.slot.clone()).filter(is_named);
    config.slot.clone().or(earlier).filter(|_| config.startup != StartupMode::Snapshot)
}

async fn own_slot_name(
    ownership: &SlotOwnership<'_>,
    publication: &Publication,
    connection: &Connection,
) -> Result<String> {
    let owner = ownership.owner;
    let existing = slot::list_in_database(connection).await?.into_iter().map(|(name, _)| name);
    let mut known = existing.chain(ownership.saved.as_ref().map(|state| state.slot.clone()));
    let new = || if publication.ours { pipeline_object_name(&owner.identity) } else { slot_name_with_location(owner) };
    Ok(known.find(|name| is_name_of_pipeline(name, owner)).unwrap_or_else(new))
}

/// Renames the checkpoint's slot if the warehouse has moved and the slot's name still refers to the old location.
/// Returns whether `slot` is the checkpoint's slot.
async fn rename_slot_if_moved(ownership: &SlotOwnership<'_>, slot: &Slot<'_>) -> Result<bool> {
    let Some(state) = &ownership.saved else { return Ok(false) };
    let (earlier, owner) = (Slot { connection: slot.connection, name: &state.slot }, ownership.owner);
    if earlier.name == slot.name {
        return Ok(true);
    }
    let has_moved = PipelineObjectName::parse(earlier.name)
        .is_some_and(|name| name.identity == owner.identity && !name.belongs_to(owner));
    if has_moved && is_name_of_pipeline(slot.name, owner) {
        earlier.terminate_own_reader().await?;
        earlier.rename(slot.name).await?;
        return Ok(true);
    }
    if earlier.state().await?.is_some() {
        tracing::warn!(
            "the slot {0} is no longer used; release its log with `SELECT pg_drop_replication_slot('{0}')`",
            earlier.name
        );
    }
    Ok(false)
}

/// Returns the name of the publication that the settings choose, if any. Someone other than inlet maintains it.
pub async fn given_publication(
    config: &Config,
    saved: Option<&Publication>,
    connection: &Connection,
) -> Result<Option<String>> {
    Ok(match &config.publication {
        Some(name) if config.publication_is_optional => {
            let given = Publication { name: name.clone(), ours: false };
            let is_used = saved.is_none_or(|saved| !saved.ours) && given.missing_names(connection).await?.is_empty();
            is_used.then(|| name.clone())
        }
        None if config.startup == StartupMode::CommittedOffset && saved.is_none() => {
            Some(publication::DEBEZIUM_PUBLICATION.into())
        }
        given => given.clone(),
    })
}
