//! Starts a run: chooses the slot and the publication, and prepares the tables for the stream's start position.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::checksum::Checksum;
use super::config::{Config, StartupMode};
use super::connection::Connection;
use super::holdings;
use super::log::PostgresLog;
use super::lsn::Lsn;
use super::marker::{LastCommitMarker, is_server_restored};
use super::names::{PipelineObjectName, is_name_of_pipeline, pipeline_object_name, slot_name_with_location};
use super::ownership::{SlotOrigin, SlotOwnership};
use super::polling::Poller;
use super::publication::{self, Publication};
use super::reconcile::Reconciler;
use super::session::Session;
use super::slot::{self, Slot};
use super::table::PostgresTable;
use crate::changelog::{SourceState, TableId};
use crate::connector::SourceContext;
use crate::error::{Error, Result};
use crate::sources::database::{SERVER_RESTORED_REASON, Tables, saved_log_state};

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
    start: &SourceContext,
    began: &OnceLock<Lsn>,
    tables: &mut Tables<PostgresLog>,
) -> Result<(Reconciler, LogState, Lsn)> {
    let connection = Connection::open(&config.server).await?;
    let saved: Option<LogState> = start.resume_state.as_ref().map(saved_log_state).transpose()?;
    let ownership = SlotOwnership::new(config, &start.owner, start.resume_state.as_ref(), start.take_over)?;
    let mut state = initial_state(config, &ownership, saved.as_ref(), &connection).await?;
    let slot = Slot { connection: &connection, name: &state.slot };
    let is_saved_slot = rename_slot_if_moved(&ownership, &slot).await?;
    let origin = ownership.require_usable(&slot).await?;
    if is_saved_slot || ownership.may_drop(origin) {
        slot.terminate_own_reader().await?;
    } else {
        slot.wait_until_free().await?;
    }
    // An administrator may have created the slot as a failover slot. A replacement keeps that property.
    let fails_over = slot.state().await?.is_some_and(|state| state.is_failover);
    let version = prepare_publication(&state.publication, (&slot, origin), saved.is_none()).await?;
    holdings::record_warehouse(&connection, &start.owner, &state.slot).await?;
    let is_altered =
        saved.as_ref().and_then(|saved| saved.publication_version.as_ref()).is_some_and(|saved| *saved != version);
    state.publication_version = Some(version.clone());

    let now = connection.wal_insert_position().await?;
    let once = start.once.then(|| *began.get_or_init(|| now));
    let poller = Poller::new(&state.checksums, once);
    let mut reconciler =
        Reconciler::new(Session::new(config.server.clone(), connection), state.publication.clone(), version, poller);
    let slot = Slot { connection: &reconciler.session.connection, name: &state.slot };
    let resume = ownership.position;
    let is_same = is_saved_slot
        && matches!(origin, SlotOrigin::Own | SlotOrigin::Adopted)
        && ownership.saved.as_ref().is_some_and(|saved| saved.publication == state.publication);
    state.slot_is_adopted = Some(origin == SlotOrigin::Adopted);
    let (slot_is_intact, restored) = match resume {
        Some(position) if is_same && !is_altered && slot.can_stream_from(position).await? => {
            (true, is_server_restored(&slot, &state.publication.names(), position, state.marker).await?)
        }
        _ => (false, false),
    };
    if !slot_is_intact || restored {
        state.marker = Some(LastCommitMarker::default());
    }
    // If `gap` is set, every table is copied again, with `gap` as the reason.
    let (position, gap) = match resume {
        Some(position) if slot_is_intact && !restored => (position, None),
        None if config.startup == StartupMode::CommittedOffset => {
            let position = slot.confirmed_position().await?;
            reconciler.follow_without_copy(tables, Some((&slot, position))).await?;
            (position, None)
        }
        _ => {
            // Every check that can refuse the run comes before a slot is dropped or created.
            ownership.require_droppable(&slot, origin)?;
            reconciler.publish_selected(tables).await?;
            if resume.is_some() && config.startup != StartupMode::Snapshot {
                tables.note_lost_position().await?;
            }
            let create = || async {
                slot.remove().await?;
                ownership.create(&slot, fails_over).await
            };
            // Creating a slot waits for running transactions, while a concurrent index build would wait for the
            // statement's snapshot. So the statement is cancelled and retried if it blocks another session.
            let position = reconciler.session.canceller.retry(&reconciler.session.connection, create).await?;
            state.slot_is_adopted = Some(false);
            let gap = match config.startup {
                StartupMode::LatestOffset if resume.is_none() => {
                    reconciler.follow_without_copy(tables, None).await.map(|()| None)?
                }
                StartupMode::Snapshot => Some("a pipeline in snapshot or batch mode copies the tables on every run"),
                _ if resume.is_some() && ownership.saved.is_none() => Some("the slot belongs to another warehouse"),
                _ if restored => Some(SERVER_RESTORED_REASON),
                _ if is_altered => Some("the publication was altered or replaced, so the log may have a gap"),
                _ => Some("the replication slot or its publication was lost, so the log has a gap"),
            };
            (position, gap)
        }
    };
    reconciler.reconcile(tables, Lsn::default(), gap).await?;
    Ok((reconciler, state, position))
}

/// Checks or creates the publication, and returns its version. inlet's own publications are recreated if their settings
/// have been changed.
async fn prepare_publication(
    publication: &Publication,
    (slot, origin): (&Slot<'_>, SlotOrigin),
    is_first_run: bool,
) -> Result<String> {
    let contents = publication.read(slot.connection).await?;
    match publication.ours {
        true if contents.is_as_created => {}
        true => {
            // A slot cannot decode log that was written before its publication was created.
            if origin == SlotOrigin::Own {
                slot.remove().await?;
            }
            publication.drop_if_exists(slot.connection).await?;
            publication.create(slot.connection).await?;
            return Ok(publication.read(slot.connection).await?.version);
        }
        false if is_first_run => publication.require_all_changes(&contents)?,
        false => publication.require_existing(&contents)?,
    }
    Ok(contents.version)
}

/// Returns a string that identifies the cluster and the database. Fails if it differs from the one in the `saved`
/// state.
pub async fn checked_system_id(config: &Config, saved: Option<&LogState>, connection: &Connection) -> Result<String> {
    let system: String =
        connection.query_one("SELECT system_identifier::text FROM pg_control_system()", &[]).await?.get(0);
    let system = format!("{system}/{}", config.server.database.as_deref().unwrap_or_default());
    if saved.is_some_and(|saved| saved.system != system) {
        return Err(Error::setup("this pipeline was started on another Postgres server or database")
            .help("check the source's address; to mirror this one too, use another warehouse"));
    }
    Ok(system)
}

async fn initial_state(
    config: &Config,
    ownership: &SlotOwnership<'_>,
    saved: Option<&LogState>,
    connection: &Connection,
) -> Result<LogState> {
    let (system, identity) = (checked_system_id(config, saved, connection).await?, &ownership.owner.identity);
    let checksums = saved.map(|saved| saved.checksums.clone()).unwrap_or_default();
    let (marker, saved) = (saved.and_then(|saved| saved.marker), saved.map(|saved| &saved.publication));
    let given = given_publication(config, saved, connection).await?;
    let name = given
        .or(saved.filter(|saved| !saved.ours).map(|saved| saved.name.clone()))
        .unwrap_or_else(|| pipeline_object_name(identity));
    let publication = Publication { ours: name == pipeline_object_name(identity), name };
    let slot = match user_chosen_slot(config, ownership) {
        Some(name) => name,
        None => own_slot_name(ownership, &publication, connection).await?,
    };
    let (identity, slot_is_adopted) = (Some(identity.clone()), None);
    Ok(LogState { system, identity, slot, slot_is_adopted, publication, publication_version: None, marker, checksums })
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
