//! The *journal* is a pipeline's own files under `_inlet/<pipeline>/`: checkpoint [records](Record), [snapshot
//! sets](SnapshotSet), [heartbeats](Heartbeat) and the [binding](Binding).
//!
//! Creating record N is the commit point of checkpoint N, and succeeds for one process only. Snapshot set N follows
//! once every table has committed. Old files are deleted oldest first, except for the base of a [`patch`]. The newest
//! one is deleted only when the whole pipeline is removed.

mod binding;
mod group;
mod heartbeat;
mod patch;
mod writer;

use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use binding::{Binding, BoundSource};
pub use heartbeat::{Heartbeat, Heartbeats};
pub(super) use writer::Writer;

use self::patch::{Base, PATCH_VERSION, Patch};
use super::{Report, SetAsideTable};
use crate::changelog::{CheckpointId, Position, SavedState, SourceState};
use crate::connector::TableSnapshot;
use crate::environment::{Environment, Millis};
use crate::error::{Error, Kind, Result};
use crate::storage::{Folder, escape_name, unescape_name};

/// The format version of every file that is not a patch.
const FORMAT_VERSION: u64 = 1;
/// The names of records and of snapshot sets are these prefixes and the number of the checkpoint.
const RECORD_PREFIX: &str = "checkpoint-";
const SNAPSHOT_SET_PREFIX: &str = "cut-";
/// An empty file, by which a command asks the pipeline for a checkpoint now.
const CHECKPOINT_REQUEST: &str = "hurry";
/// A command takes a maintenance lease to pause a pipeline, and renews it by appending records. A lease whose newest
/// record is older than this has expired, because its command has died.
pub(super) const LEASE_DURATION: Duration = Duration::from_secs(20);
/// How often a process that waits for a maintenance lease or for the group lock looks at the newest record.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// All that a checkpoint stores. A pipeline can carry on from its newest record alone.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u64,
    pub id: CheckpointId,
    pub time: Millis,
    /// A random id that is chosen at the pipeline's first start. Paimon commit users derive from it. So do the names of
    /// slots, consumer groups and subscriptions, unless the [`Binding`] has another identity.
    pub identity: String,
    /// A random id that is chosen at each start of a process. The members of a group share one id.
    pub writer: String,
    pub source_type: String,
    #[serde(default = "default_sink_type")]
    pub sink_type: String,
    /// `None` until the pipeline's first checkpoint, as is `sink`.
    pub source: Option<SourceState>,
    /// The masks (rules that hash or exclude columns), and the state of each sink table that is not an exact mirror of
    /// one source table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub routing: Option<SavedState>,
    pub sink: Option<SavedState>,
    pub report: Report,
    /// Set on the records that a command writes under a [maintenance lease](super::with_maintenance_lease).
    #[serde(rename = "loan", default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<MaintenanceLease>,
    /// Whether the source cannot be replayed, as a pipe cannot. If the writer had to start again from this record, it
    /// would lose what it has read since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reads_once: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Group>,
    /// The record that this one is stored as a patch of, or else this record itself. The next record may be a patch of
    /// that base. A record of a maintenance lease has none.
    #[serde(skip)]
    pub(super) base: Option<Base>,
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

/// What the members of a consumer group agree on through their records.
#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    /// Rises with each record after which the members have to discard their uncommitted work.
    pub generation: u64,
    /// The process that holds the group lock. As long as it lives, it alone may write the next record.
    #[serde(rename = "turn")]
    pub lock_holder: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MaintenanceLease {
    Open,
    Returned,
}

/// The default `sink_type`. Records of early releases name no sink, because a Paimon lake was the only kind.
fn default_sink_type() -> String {
    "paimon".into()
}

/// A consistent snapshot set: the snapshots that show all of a pipeline's tables at one position of its source.
#[derive(Serialize, Deserialize)]
pub struct SnapshotSet {
    version: u64,
    pub id: CheckpointId,
    pub position: Option<Position>,
    pub tables: Vec<TableSnapshot>,
    /// The source's tables that are set aside, and that the sink does not have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmirrored: Vec<SetAsideTable>,
}

/// The text of a record or a snapshot set, after its patch has been applied.
struct StoredFile {
    name: String,
    json: Bytes,
    /// The file itself, unless it is stored as a patch.
    base: Base,
}

/// The folder of one pipeline. Anyone may read it, but records are appended only by a [`Writer`].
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
        let Some(file) = self.read_newest(RECORD_PREFIX).await? else { return Ok(None) };
        let record: Record = self.parse(&file.name, &file.json)?;
        Ok(Some(Record { base: record.lease.is_none().then_some(file.base), ..record }))
    }

    /// Waits until no command holds a maintenance lease, and returns the newest record.
    async fn record_after_lease(&self, env: &Environment) -> Result<Option<Record>> {
        let is_leased = |record: &Record| {
            record.lease == Some(MaintenanceLease::Open) && env.now().since(record.time) < LEASE_DURATION
        };
        let mut has_waited = false;
        loop {
            let record = self.newest_record().await?;
            if !record.as_ref().is_some_and(is_leased) {
                return Ok(record);
            } else if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("waiting for a command that works on the tables of `{}`", self.name);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub async fn newest_snapshot_set(&self) -> Result<Option<SnapshotSet>> {
        self.read_newest(SNAPSHOT_SET_PREFIX).await?.map(|file| self.parse(&file.name, &file.json)).transpose()
    }

    pub(super) async fn newest_snapshot_set_id(&self) -> Result<Option<CheckpointId>> {
        Ok(self.folder.file_numbers(SNAPSHOT_SET_PREFIX).await?.pop().map(CheckpointId))
    }

    pub(super) async fn has_snapshot_set(&self, id: CheckpointId) -> Result<bool> {
        self.folder.contains_file(&format!("{SNAPSHOT_SET_PREFIX}{id}")).await
    }

    pub(super) async fn has_files(&self) -> Result<bool> {
        Ok(!self.folder.file_names().await?.is_empty())
    }

    /// Deletes all of the pipeline's own files, in an order that is safe to interrupt. The snapshot sets go first, so
    /// that a new pipeline of the same name never finds one. The binding goes after the records, because the pipeline
    /// exists, and needs its binding, for as long as it has a record.
    pub(super) async fn remove(&self) -> Result<()> {
        for prefix in [SNAPSHOT_SET_PREFIX, RECORD_PREFIX] {
            // The newest file has to stay readable when its base is gone.
            match self.read_newest(prefix).await {
                Ok(Some(file)) if file.json != file.base.json => self.folder.write(&file.name, file.json).await?,
                Err(error) if error.kind() == Kind::Unreachable => return Err(error),
                // A damaged file must not prevent the removal.
                Ok(_) | Err(_) => {}
            }
            for number in self.folder.file_numbers(prefix).await? {
                self.folder.delete(&format!("{prefix}{number}")).await?;
            }
        }
        self.folder.clear().await?;
        for file in self.folder.unfinished_uploads().await? {
            file.folder.delete_listed(&file.name).await?;
        }
        self.folder.remove_if_empty().await
    }

    pub fn heartbeats(&self) -> Heartbeats {
        Heartbeats(self.folder.child("processes"))
    }

    pub async fn request_checkpoint(&self) -> Result<()> {
        self.folder.write(CHECKPOINT_REQUEST, "").await
    }

    /// Fails unless the store refuses to create a file that already exists. Every commit depends on that guarantee.
    pub async fn probe(&self, env: &Environment) -> Result<()> {
        self.folder.check_conditional_writes(&format!("probe-{}", env.uuid())).await
    }

    /// Reads the file with the highest number. That file or its base can be deleted between the listing and the
    /// reading, so a file counts as missing or damaged only if it is still the newest one after another listing.
    async fn read_newest(&self, prefix: &str) -> Result<Option<StoredFile>> {
        let mut failed = None;
        while let Some(number) = self.folder.file_numbers(prefix).await?.pop() {
            match self.read_file(prefix, CheckpointId(number)).await {
                Err(error) if error.kind() == Kind::Data && failed.replace(number) != Some(number) => {}
                outcome => return outcome.map(Some),
            }
        }
        Ok(None)
    }

    async fn read_file(&self, prefix: &str, id: CheckpointId) -> Result<StoredFile> {
        let name = format!("{prefix}{id}");
        let stored = self.folder.read(&name).await?.ok_or_else(|| self.folder.missing_file_error(&name))?;
        if !self.is_patch(&name, &stored)? {
            return Ok(StoredFile { name, json: stored.clone(), base: Base { id, json: stored } });
        }
        let patch: Patch = self.parse(&name, &stored)?;
        let base_name = format!("{prefix}{}", patch.base);
        let base =
            self.read_base(prefix, patch.base).await?.ok_or_else(|| self.folder.missing_file_error(&base_name))?;
        let damaged = |error| self.folder.corrupt_file_error(&name, format!("it does not fit {base_name}: {error}"));
        let json = patch.apply(&base.json).map_err(damaged)?;
        Ok(StoredFile { name, json, base })
    }

    /// Returns `None` unless the file exists and is stored whole.
    async fn read_base(&self, prefix: &str, id: CheckpointId) -> Result<Option<Base>> {
        let name = format!("{prefix}{id}");
        let Some(json) = self.folder.read(&name).await? else { return Ok(None) };
        Ok((!self.is_patch(&name, &json)?).then_some(Base { id, json }))
    }

    /// Fails if a later release has written the file.
    fn is_patch(&self, name: &str, json: &[u8]) -> Result<bool> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let Versioned { version } = self.parse(name, json)?;
        if version > PATCH_VERSION {
            let message = format!("{}/{name} has format version {version}", self.folder);
            return Err(Error::setup(message).help("a newer inlet wrote it: upgrade this one"));
        }
        Ok(version == PATCH_VERSION)
    }

    fn parse<T: DeserializeOwned>(&self, name: &str, json: &[u8]) -> Result<T> {
        serde_json::from_slice(json).map_err(|error| self.folder.corrupt_file_error(name, error))
    }
}
