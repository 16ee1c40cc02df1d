//! The *binding* is the file that ties a pipeline to one source server and one warehouse. It lets a run detect a
//! different server, or a copy of the warehouse.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{FORMAT_VERSION, Journal, Record};
use crate::connector::{CheckpointLocation, ResourceOwner};
use crate::environment::Environment;
use crate::error::Result;
use crate::storage::{Folder, digest};

const BINDING_FILE: &str = "binding";
/// A file that is written only once, so that its [fingerprint](Folder::fingerprint) distinguishes the folder from a
/// copy of the folder.
const MARKER_FILE: &str = "marker";
const IDENTITY_BYTES: usize = 6;
const STATE_DIGEST_BYTES: usize = 16;

/// The default value stands for a pipeline that has not stored a binding yet.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    version: u64,
    /// The pipeline's identity on the source, if it differs from the identity in the pipeline's records.
    identity: Option<String>,
    /// The warehouse in which the pipeline last ran.
    #[serde(rename = "home")]
    pub location: Option<CheckpointLocation>,
    pub source: Option<BoundSource>,
    /// Set in a copy of a warehouse: the original's [`BoundSource::names`], which the copy must not use.
    pub originals_names: BTreeSet<String>,
    /// A digest of the source's state at the moment when the user accepted a new server. It lets the next run finish
    /// the change of servers if this one ends before its first checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replaced_state: Option<String>,
}

/// The source that the newest run was configured with.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct BoundSource {
    pub address: String,
    pub server_id: String,
    /// The keys that select tables or topics, with their values.
    pub selection: BTreeMap<String, String>,
    /// The resources on the source that the user has named in the settings, such as "the consumer group x".
    pub names: BTreeSet<String>,
}

impl BoundSource {
    pub fn is_same_server(&self, other: &Self) -> bool {
        self.address == other.address || self.server_id == other.server_id
    }
}

impl Binding {
    pub fn identity<'a>(&'a self, record: &'a Record) -> &'a str {
        self.identity.as_ref().unwrap_or(&record.identity)
    }

    /// Gives the pipeline a new identity, which abandons the source's resources under the current one. Processes that
    /// do this concurrently with the same `reason` compute the same new identity.
    pub fn change_identity(&mut self, record: &Record, reason: &str) {
        self.identity = Some(digest(&format!("{} {reason}", self.identity(record)), IDENTITY_BYTES));
    }

    /// Stores whether the log position in `record` belongs to a previous server, which the user has replaced with
    /// `--accept-new-server`.
    pub fn set_server_replaced(&mut self, is_replaced: bool, record: &Record) {
        self.replaced_state = state_digest(record).filter(|_| is_replaced);
    }

    pub fn is_from_replaced_server(&self, record: &Record) -> bool {
        self.replaced_state.is_some() && self.replaced_state == state_digest(record)
    }

    /// Without a `record`, the pipeline has never run and owns nothing.
    pub fn owner(&self, journal: &Journal, record: Option<&Record>) -> ResourceOwner {
        ResourceOwner {
            identity: record.map(|record| self.identity(record).to_owned()).unwrap_or_default(),
            had_another_identity: self.identity.is_some(),
            location: self.location.clone().unwrap_or_default(),
            folder: journal.folder.clone(),
        }
    }
}

fn state_digest(record: &Record) -> Option<String> {
    record.source.as_ref().map(|state| digest(&serde_json::json!(state).to_string(), STATE_DIGEST_BYTES))
}

impl Journal {
    pub async fn binding(&self) -> Result<Binding> {
        let json = self.folder.read(BINDING_FILE).await?;
        json.map_or_else(|| Ok(Binding::default()), |json| self.parse(BINDING_FILE, &json))
    }

    /// The pipeline's identity on its source, if it has ever run.
    pub async fn identity(&self) -> Result<Option<String>> {
        let Some(record) = self.newest_record().await? else { return Ok(None) };
        Ok(Some(self.binding().await?.identity(&record).to_owned()))
    }

    /// Returns the folder's *stamp*: the fingerprint of its [`MARKER_FILE`], which differs in a copy of the folder.
    pub async fn stamp(&self) -> Result<Option<String>> {
        self.folder.fingerprint(MARKER_FILE).await
    }

    /// Stores the binding, with `warehouse` as the pipeline's location.
    pub async fn store_binding(&self, binding: &mut Binding, warehouse: &Folder) -> Result<()> {
        if !self.folder.contains_file(MARKER_FILE).await? {
            self.folder.create(MARKER_FILE, "").await?;
        }
        let moves = binding.location.as_ref().map_or(0, |home| home.moves);
        let home = CheckpointLocation { place: warehouse.canonical_location(), stamp: self.stamp().await?, moves };
        if binding.location.as_ref() != Some(&home) {
            binding.location = Some(CheckpointLocation { moves: moves + 1, ..home });
        }
        binding.version = FORMAT_VERSION;
        if *binding == self.binding().await? {
            return Ok(());
        }
        self.folder.write(BINDING_FILE, serde_json::json!(binding).to_string()).await
    }

    /// Whether `other` is the same folder under another name. The test writes a file here, and looks for it there.
    pub async fn is_same_folder(&self, other: &Self, env: &Environment) -> Result<bool> {
        let name = format!("probe-{}", env.uuid());
        self.folder.write(&name, "").await?;
        let appears = other.folder.contains_file(&name).await;
        self.folder.delete(&name).await.and(appears)
    }
}
