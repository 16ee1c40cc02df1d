//! Decides who owns a replication slot. Postgres does not record an owner, so the pipeline infers it from the slot's
//! name and position.

use serde::{Deserialize, Serialize};

use super::config::{Config, StartupMode};
use super::lsn::Lsn;
use super::names::is_name_of_pipeline;
use super::slot::{Slot, SlotState};
use super::start::LogState;
use crate::changelog::SourceState;
use crate::connector::ResourceOwner;
use crate::error::{Error, Kind, Result};
use crate::sources::database::saved_log_state;

/// The file beside the checkpoints that holds a [`SlotCreationIntent`].
const INTENT_FILE: &str = "new-slot";

/// Records that the pipeline is about to create a slot under a name that the user chose. If the process dies before a
/// checkpoint names the slot, this record shows the next process that the slot is the pipeline's own.
#[derive(PartialEq, Serialize, Deserialize)]
struct SlotCreationIntent {
    /// The [`ResourceOwner::identity`] of the pipeline.
    identity: String,
    slot: String,
    /// The position of the newest checkpoint. The intent is ignored once there is a later checkpoint.
    after: Option<Lsn>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SlotOrigin {
    Absent,
    /// The pipeline has created the slot.
    Own,
    /// Another program has created the slot, and the pipeline reads it because its startup mode is or was
    /// `committed-offset`.
    Adopted,
    /// Another program has created the slot, or has read it past the pipeline's checkpoint.
    Foreign,
    /// The slot is a physical one, or belongs to another database.
    OutsideDatabase,
}

/// What a pipeline may do with slots, as of its newest checkpoint.
pub struct SlotOwnership<'a> {
    pub owner: &'a ResourceOwner,
    /// The log state in the newest checkpoint. It is `None` if there is no checkpoint, or if this warehouse is a copy
    /// and the state names the slot and the publications of the original.
    pub saved: Option<LogState>,
    pub position: Option<Lsn>,
    /// Whether the checkpoint is from another server, so that its position says nothing about this server's slots.
    pub is_on_new_server: bool,
    /// Whether the startup mode is `committed-offset`, which allows reading a slot that another program has created.
    may_adopt: bool,
    /// Whether `--take-over` was given, which allows dropping a slot that another program has created.
    take_over: bool,
}

impl<'a> SlotOwnership<'a> {
    pub fn new(
        config: &Config,
        owner: &'a ResourceOwner,
        state: Option<&SourceState>,
        take_over: bool,
    ) -> Result<Self> {
        let is_own = |saved: &LogState| match &saved.identity {
            Some(identity) => *identity == owner.identity,
            None => !owner.had_another_identity,
        };
        let saved = state.map(saved_log_state).transpose()?.filter(is_own);
        let position = state.map(|state| state.position.0.parse()).transpose()?;
        let may_adopt = config.startup == StartupMode::CommittedOffset;
        Ok(Self { owner, saved, position, is_on_new_server: false, may_adopt, take_over })
    }

    pub async fn origin(&self, slot: &Slot<'_>) -> Result<SlotOrigin> {
        let Some(state) = slot.state().await? else { return Ok(SlotOrigin::Absent) };
        if !state.is_in_this_database {
            return Ok(SlotOrigin::OutsideDatabase);
        } else if is_name_of_pipeline(slot.name, self.owner) || self.intends_to_create(slot.name).await? {
            return Ok(SlotOrigin::Own);
        }
        Ok(match self.saved.as_ref().filter(|saved| saved.slot == slot.name && self.matches_checkpoint(&state)) {
            // If the server has discarded WAL that an adopted slot needs, the slot is of no use to any program, so the
            // pipeline may treat it as its own.
            Some(saved) if saved.slot_is_adopted.unwrap_or(self.may_adopt) && !state.is_lost => SlotOrigin::Adopted,
            Some(_) => SlotOrigin::Own,
            None if self.may_adopt && self.position.is_none() => SlotOrigin::Adopted,
            None => SlotOrigin::Foreign,
        })
    }

    /// Whether the slot can be the one that the checkpoint refers to. A slot that was created again under the same name
    /// starts after the checkpoint.
    fn matches_checkpoint(&self, state: &SlotState) -> bool {
        let is_not_ahead = state.confirmed_position.zip(self.position).is_some_and(|(slot, lake)| slot <= lake);
        state.uses_pgoutput && is_not_ahead && !self.is_on_new_server
    }

    /// Fails unless a run may use the slot or replace it.
    pub async fn require_usable(&self, slot: &Slot<'_>) -> Result<SlotOrigin> {
        let origin = self.origin(slot).await?;
        if origin != SlotOrigin::Adopted {
            self.require_droppable(slot, origin)?;
        }
        Ok(origin)
    }

    pub fn may_drop(&self, origin: SlotOrigin) -> bool {
        match origin {
            SlotOrigin::Absent | SlotOrigin::Own => true,
            SlotOrigin::Adopted | SlotOrigin::Foreign => self.take_over,
            SlotOrigin::OutsideDatabase => false,
        }
    }

    pub fn require_droppable(&self, slot: &Slot<'_>, origin: SlotOrigin) -> Result<()> {
        let name = slot.name;
        let cause = match origin {
            _ if self.may_drop(origin) => return Ok(()),
            SlotOrigin::OutsideDatabase => {
                return Err(Error::setup(format!(
                    "the replication slot {name} belongs to a standby or another database"
                ))
                .help("choose another name with ?slot=NAME (slot.name)"));
            }
            SlotOrigin::Adopted => "has to be created anew, and this pipeline did not create it",
            _ if self.saved.as_ref().is_some_and(|saved| saved.slot == name) && !self.is_on_new_server => {
                "is past this pipeline's checkpoint, so another program has read it or created it anew"
            }
            _ => "exists, and this pipeline did not create it",
        };
        Err(Error::setup(format!("the replication slot {name} {cause}")).help(
            "choose another name with ?slot=NAME (slot.name); or, if nothing else needs the slot and its unread \
             changes, run once with --take-over, which replaces it",
        ))
    }

    /// Creates a slot that does not exist yet, and returns where it starts. `is_failover` makes it a failover slot,
    /// which Postgres can synchronize to standbys.
    pub async fn create(&self, slot: &Slot<'_>, is_failover: bool) -> Result<Lsn> {
        if is_name_of_pipeline(slot.name, self.owner) {
            return slot.create(is_failover).await;
        }
        self.owner.folder.write(INTENT_FILE, serde_json::json!(self.intent(slot.name)).to_string()).await?;
        let created = slot.create(is_failover).await;
        // If the connection was lost, the server may still have created the slot, so the intent is kept.
        if created.as_ref().is_err_and(|error| error.kind() != Kind::Unreachable) {
            self.delete_intent().await?;
        }
        created
    }

    pub async fn delete_intent(&self) -> Result<()> {
        self.owner.folder.delete(INTENT_FILE).await
    }

    /// The name of the slot that the pipeline has started to create since its last checkpoint, if any.
    pub async fn intended_slot(&self) -> Result<Option<String>> {
        let intent: Option<SlotCreationIntent> = self.owner.folder.read_json(INTENT_FILE).await?;
        Ok(intent.filter(|intent| *intent == self.intent(&intent.slot)).map(|intent| intent.slot))
    }

    async fn intends_to_create(&self, slot: &str) -> Result<bool> {
        Ok(self.intended_slot().await?.is_some_and(|intended| intended == slot))
    }

    fn intent(&self, slot: &str) -> SlotCreationIntent {
        SlotCreationIntent { identity: self.owner.identity.clone(), slot: slot.to_owned(), after: self.position }
    }
}
