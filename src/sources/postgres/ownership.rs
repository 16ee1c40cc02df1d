//! Decides who owns a replication slot. Postgres keeps no owner, so the pipeline goes by the slot's name and position.

use serde::{Deserialize, Serialize};

use super::config::{Config, Startup};
use super::lsn::Lsn;
use super::names::is_own_name;
use super::slot::{Slot, SlotState};
use super::start::Memo;
use crate::changelog::SourceState;
use crate::connector::Owner;
use crate::error::{Error, Kind, Result};
use crate::sources::database::saved_memo;

/// The file beside the checkpoints that holds an [`Intent`].
const INTENT: &str = "new-slot";

/// Says that the pipeline is about to create a slot under a name that the user chose. If the process dies before a
/// checkpoint names the slot, the next one knows from this that the slot is its own.
#[derive(PartialEq, Serialize, Deserialize)]
struct Intent {
    identity: String,
    slot: String,
    /// The position of the newest checkpoint. The intent no longer counts once there is a later one.
    after: Option<Lsn>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Absent,
    /// The pipeline has created the slot.
    Own,
    /// Another program has created the slot, and `committed-offset` has the pipeline read it.
    Adopted,
    /// Another program has created the slot, or has read it past the pipeline's checkpoint.
    Foreign,
    /// It is a physical slot, or one of another database.
    Elsewhere,
}

/// What a pipeline may do with slots, as of its newest checkpoint.
pub struct Ownership<'a> {
    pub owner: &'a Owner,
    /// The checkpoint's state, unless the slot and the publications that it names are those of another warehouse.
    pub memo: Option<Memo>,
    pub position: Option<Lsn>,
    adopts: bool,
    take_over: bool,
}

impl<'a> Ownership<'a> {
    pub fn new(config: &Config, owner: &'a Owner, state: Option<&SourceState>, take_over: bool) -> Result<Self> {
        let is_own = |memo: &Memo| match &memo.identity {
            Some(identity) => *identity == owner.identity,
            None => !owner.had_another_identity,
        };
        let memo = state.map(saved_memo).transpose()?.filter(is_own);
        let position = state.map(|state| state.position.0.parse()).transpose()?;
        Ok(Self { owner, memo, position, adopts: config.startup == Startup::Committed, take_over })
    }

    pub async fn standing(&self, slot: &Slot<'_>) -> Result<Standing> {
        let Some(state) = slot.state().await? else { return Ok(Standing::Absent) };
        if !state.is_in_this_database {
            return Ok(Standing::Elsewhere);
        } else if is_own_name(slot.name, self.owner) || self.has_announced(slot.name).await? {
            return Ok(Standing::Own);
        }
        Ok(match self.memo.as_ref().filter(|memo| memo.slot == slot.name && self.is_as_left(&state)) {
            // A slot whose log is gone is of no use to anyone.
            Some(memo) if memo.slot_is_adopted.unwrap_or(self.adopts) && !state.is_lost => Standing::Adopted,
            Some(_) => Standing::Own,
            None if self.adopts && self.position.is_none() => Standing::Adopted,
            None => Standing::Foreign,
        })
    }

    /// Whether the slot can be the one that the checkpoint left. One that was created again under the same name starts
    /// after the checkpoint.
    fn is_as_left(&self, state: &SlotState) -> bool {
        state.uses_pgoutput && state.confirmed.zip(self.position).is_some_and(|(slot, lake)| slot <= lake)
    }

    /// Fails unless a run may use the slot or replace it.
    pub async fn require_usable(&self, slot: &Slot<'_>) -> Result<Standing> {
        let standing = self.standing(slot).await?;
        if standing != Standing::Adopted {
            self.require_droppable(slot, standing)?;
        }
        Ok(standing)
    }

    pub fn may_drop(&self, standing: Standing) -> bool {
        match standing {
            Standing::Absent | Standing::Own => true,
            Standing::Adopted | Standing::Foreign => self.take_over,
            Standing::Elsewhere => false,
        }
    }

    pub fn require_droppable(&self, slot: &Slot<'_>, standing: Standing) -> Result<()> {
        let name = slot.name;
        let cause = match standing {
            _ if self.may_drop(standing) => return Ok(()),
            Standing::Elsewhere => {
                return Err(Error::setup(format!(
                    "the replication slot {name} belongs to a standby or another database"
                ))
                .help("choose another name with ?slot=NAME (slot.name)"));
            }
            Standing::Adopted => "has to be created anew, and this pipeline did not create it",
            _ if self.memo.as_ref().is_some_and(|memo| memo.slot == name) => {
                "is past this pipeline's checkpoint, so another program has read it or created it anew"
            }
            _ => "exists, and this pipeline did not create it",
        };
        Err(Error::setup(format!("the replication slot {name} {cause}")).help(
            "choose another name with ?slot=NAME (slot.name); or, if nothing else needs the slot and its unread \
             changes, run once with --take-over, which replaces it",
        ))
    }

    /// Creates a slot that is absent, and returns where it starts.
    pub async fn create(&self, slot: &Slot<'_>, fails_over: bool) -> Result<Lsn> {
        if is_own_name(slot.name, self.owner) {
            return slot.create(fails_over).await;
        }
        self.owner.folder.write(INTENT, serde_json::json!(self.intent(slot.name)).to_string()).await?;
        let created = slot.create(fails_over).await;
        // After a lost connection, the slot may have been created all the same.
        if created.as_ref().is_err_and(|error| error.kind() != Kind::Unreachable) {
            self.forget_intent().await?;
        }
        created
    }

    pub async fn forget_intent(&self) -> Result<()> {
        self.owner.folder.delete(INTENT).await
    }

    /// The slot that the pipeline has set out to create since its checkpoint.
    pub async fn announced_slot(&self) -> Result<Option<String>> {
        let intent: Option<Intent> = self.owner.folder.read_json(INTENT).await?;
        Ok(intent.filter(|intent| *intent == self.intent(&intent.slot)).map(|intent| intent.slot))
    }

    async fn has_announced(&self, slot: &str) -> Result<bool> {
        Ok(self.announced_slot().await?.is_some_and(|announced| announced == slot))
    }

    fn intent(&self, slot: &str) -> Intent {
        Intent { identity: self.owner.identity.clone(), slot: slot.to_owned(), after: self.position }
    }
}
