//! A pipeline's own files under `_inlet/<pipeline>/`: checkpoint records and cuts.
//!
//! Creating record N is the commit point of checkpoint N, and succeeds for one process only. Cut N follows once every
//! table has committed. Old files are deleted oldest first and the newest never is.

mod binding;
mod group;
mod pulse;
mod writer;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use binding::{Binding, BoundSource};
pub use pulse::Pulse;
pub(super) use writer::{LEASE, Writer};

use super::Report;
use crate::changelog::{CheckpointId, Position, SavedState, SourceState};
use crate::connector::TableSnapshot;
use crate::environment::{Environment, Millis};
use crate::error::{Error, Result};
use crate::storage::{Folder, escape_name, unescape_name};

const FORMAT_VERSION: u64 = 1;
const RECORD: &str = "checkpoint-";
const CUT: &str = "cut-";
/// An empty file, by which a command asks for a checkpoint now.
const HURRY: &str = "hurry";

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    version: u64,
    pub id: CheckpointId,
    pub time: Millis,
    /// Chosen at the pipeline's first start. Commit users derive from it, and so do the names of slots, consumer groups
    /// and subscriptions unless the [`Binding`] has another.
    pub identity: String,
    /// Chosen at each start of a process. The members of a group share one.
    pub writer: String,
    pub source_type: String,
    #[serde(default = "lake")]
    pub sink_type: String,
    pub source: Option<SourceState>,
    /// The sink's tables that are more than one source table as it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub routing: Option<SavedState>,
    pub sink: Option<SavedState>,
    pub report: Report,
    /// On the records of a command that has [borrowed](super::borrowing) the pipeline from `writer`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loan: Option<Loan>,
    /// Whether the writer would lose what it has read since this record if it had to start again from it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reads_once: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Group>,
}

impl Record {
    /// Fails unless the pipeline `name` has these types of source and sink.
    pub fn require_kinds(&self, name: &str, kinds: [&str; 2]) -> Result<()> {
        let Self { source_type, sink_type, .. } = self;
        if [source_type, sink_type] == kinds {
            return Ok(());
        }
        Err(Error::setup(format!("the pipeline `{name}` in this warehouse reads {source_type} into {sink_type}"))
            .help("give this one a name of its own with --name"))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    /// Rises with each record after which the members' uncommitted work is void.
    pub generation: u64,
    /// The process that alone may write the next record, as long as it lives.
    pub turn: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Loan {
    Open,
    Returned,
}

/// The oldest records name no sink, because a Paimon lake was the only one.
fn lake() -> String {
    "paimon".into()
}

/// All of a pipeline's tables at one position of its source.
#[derive(Serialize, Deserialize)]
pub struct Cut {
    version: u64,
    pub id: CheckpointId,
    pub position: Option<Position>,
    pub tables: Vec<TableSnapshot>,
}

/// The reading side, open to anyone.
#[derive(Clone)]
pub struct Journal {
    pub name: String,
    folder: Folder,
}

impl Journal {
    pub fn new(warehouse: &Folder, name: &str) -> Self {
        Self { name: name.to_owned(), folder: warehouse.child("_inlet").child(&escape_name(name)) }
    }

    pub async fn all(warehouse: &Folder) -> Result<Vec<Journal>> {
        let mut names = warehouse.child("_inlet").folder_names().await?;
        names.sort();
        Ok(names.iter().map(|name| Self::new(warehouse, &unescape_name(name))).collect())
    }

    pub async fn newest_record(&self) -> Result<Option<Record>> {
        self.newest(RECORD).await
    }

    pub async fn newest_cut(&self) -> Result<Option<Cut>> {
        self.newest(CUT).await
    }

    pub(super) async fn has_cut(&self, id: CheckpointId) -> Result<bool> {
        self.folder.has(&format!("{CUT}{id}")).await
    }

    pub async fn ask_for_checkpoint(&self) -> Result<()> {
        self.folder.write(HURRY, "").await
    }

    /// Whether someone has asked since the last call.
    pub(super) async fn take_request_for_checkpoint(&self) -> Result<bool> {
        match self.folder.has(HURRY).await? {
            true => self.folder.delete(HURRY).await.map(|()| true),
            false => Ok(false),
        }
    }

    /// Fails unless the store refuses to create a file twice, on which every commit rests.
    pub async fn probe(&self, env: &Environment) -> Result<()> {
        self.folder.probe(&format!("probe-{}", env.uuid())).await
    }

    async fn newest<T: DeserializeOwned>(&self, prefix: &str) -> Result<Option<T>> {
        let mut missed = None;
        while let Some(number) = self.folder.numbered(prefix).await?.pop() {
            let name = format!("{prefix}{number}");
            match self.folder.read(&name).await? {
                Some(json) => return self.parse(&name, &json).map(Some),
                None if missed.replace(number) == Some(number) => return Err(self.folder.missing(&name)),
                None => {}
            }
        }
        Ok(None)
    }

    fn parse<T: DeserializeOwned>(&self, name: &str, json: &[u8]) -> Result<T> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let damaged = |error| self.folder.damaged(name, error);
        let Versioned { version } = serde_json::from_slice(json).map_err(damaged)?;
        if version > FORMAT_VERSION {
            let message = format!("{}/{name} has format version {version}", self.folder);
            return Err(Error::setup(message).help("a newer inlet wrote it: upgrade this one"));
        }
        serde_json::from_slice(json).map_err(damaged)
    }
}
