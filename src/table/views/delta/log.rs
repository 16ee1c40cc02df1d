//! Reads and writes the `_delta_log` folder, and tracks the table state that results from its commits.
//!
//! Each of inlet's commits records its *provenance*: the Paimon snapshot and schema that it was made from.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::actions::{Action, Add, Metadata, Protocol};
use super::checkpoint;
use crate::error::{Error, Kind, Result};
use crate::storage::Folder;
use crate::table::TableFolder;
use crate::table::views::state::Provenance;
use crate::table::views::{VIEW_PROPERTY, corrupt_view_error};

pub const LOG_FOLDER: &str = "_delta_log";
pub const LAST_CHECKPOINT_FILE: &str = "_last_checkpoint";
const COMMIT_SUFFIX: &str = ".json";
const CHECKPOINT_SUFFIX: &str = ".checkpoint.parquet";
/// The minimum and the maximum number of commits between two checkpoints. Within that range, a checkpoint is due once
/// the commits since the last one have as many actions as the checkpoint would have. This keeps the cost of writing
/// proportional to the changes, and the cost of reading proportional to the size of the table.
const COMMITS_PER_CHECKPOINT: [usize; 2] = [10, 100];

pub fn log_folder(table: &TableFolder) -> Folder {
    table.root.child(LOG_FOLDER)
}

fn version_file_name(version: i64, suffix: &str) -> String {
    format!("{version:020}{suffix}")
}

/// The files of a log that belong to a version, oldest first.
#[derive(PartialEq)]
pub struct LogListing(pub Vec<(i64, String)>);

impl LogListing {
    pub async fn list(folder: &Folder) -> Result<Self> {
        let versioned = |name: String| Some((name.split_once('.')?.0.parse().ok()?, name));
        let mut files = Vec::from_iter(folder.file_names().await?.into_iter().filter_map(versioned));
        files.sort_unstable();
        Ok(Self(files))
    }

    fn versions(&self, suffix: &str) -> impl DoubleEndedIterator<Item = i64> {
        self.0
            .iter()
            .filter(move |(version, name)| *name == version_file_name(*version, suffix))
            .map(|(version, _)| *version)
    }

    /// The first version of the consecutive commits that end with the newest one. A commit before a gap was written
    /// late, after an expiry had already deleted its version.
    pub fn first_version(&self) -> Option<i64> {
        self.commits().rev().reduce(|first, earlier| if earlier + 1 == first { earlier } else { first })
    }

    pub fn checkpoints(&self) -> impl DoubleEndedIterator<Item = i64> {
        let first = self.first_version();
        self.versions(CHECKPOINT_SUFFIX).filter(move |version| Some(*version) >= first)
    }

    /// The checkpoint from which to replay the oldest versions, or `None` to replay from the first commit. A regular
    /// checkpoint is first due at the tenth commit, so an earlier one must have been written by an expiry. That expiry
    /// deleted the commits before it. If such commits exist, they may be late writes of a paused process, so they are
    /// not replayed.
    pub fn oldest_replay_checkpoint(&self) -> Option<i64> {
        let first_due = COMMITS_PER_CHECKPOINT[0] as i64 - 1;
        self.checkpoints().next().filter(|version| *version < first_due || self.first_version() != Some(0))
    }

    pub fn commits(&self) -> impl DoubleEndedIterator<Item = i64> {
        self.versions(COMMIT_SUFFIX)
    }
}

pub struct DeltaLog {
    pub(super) folder: Folder,
    /// `None` before the first commit.
    pub(super) version: Option<i64>,
    pub(super) provenance: Option<Provenance>,
    pub(super) protocol: Option<Protocol>,
    pub(super) metadata: Option<Metadata>,
    /// The live data files, by file name.
    pub(super) files: BTreeMap<String, Add>,
    commits_since_checkpoint: usize,
    actions_since_checkpoint: usize,
}

pub async fn newest_provenance(table: &TableFolder) -> Result<Option<Provenance>> {
    let folder = log_folder(table);
    let Some(version) = LogListing::list(&folder).await?.commits().next_back() else { return Ok(None) };
    Ok(read_actions(&folder, version, COMMIT_SUFFIX).await?.iter().find_map(Action::provenance))
}

/// Whether the log is inlet's and lacks its start. That happens when a paused process writes a commit or a checkpoint
/// after the log was removed.
pub(super) async fn is_missing_first_commits(table: &TableFolder, listing: &LogListing) -> Result<bool> {
    let folder = log_folder(table);
    let is_our_remnant = match (listing.first_version(), listing.checkpoints().next()) {
        (Some(1..), None) => newest_provenance(table).await?.is_some(),
        (None, Some(version)) => {
            let actions = read_actions(&folder, version, CHECKPOINT_SUFFIX).await?;
            actions
                .iter()
                .flat_map(|action| &action.meta_data)
                .any(|metadata| metadata.configuration.contains_key(VIEW_PROPERTY))
        }
        _ => false,
    };
    Ok(is_our_remnant && LogListing::list(&folder).await? == *listing)
}

/// Whether the table's folder has another writer's log. An unreadable log counts as another writer's, unless its
/// remaining files show that inlet wrote it.
pub async fn is_foreign(table: &TableFolder) -> Result<bool> {
    let is_ours = match DeltaLog::load_latest(table).await {
        Err(error) if error.kind() == Kind::Data => {
            let listing = LogListing::list(&log_folder(table)).await?;
            async { Ok(newest_provenance(table).await?.is_some() || is_missing_first_commits(table, &listing).await?) }
                .await
        }
        outcome => outcome.map(|log| log.is_ours()),
    };
    match is_ours {
        Err(error) if error.kind() == Kind::Data => Ok(true),
        is_ours => is_ours.map(|is_ours| !is_ours),
    }
}

async fn read_actions(folder: &Folder, version: i64, suffix: &str) -> Result<Vec<Action>> {
    let name = version_file_name(version, suffix);
    let mut lines =
        folder.read(&name).await?.ok_or_else(|| corrupt_view_error(folder, &name, "the file is missing"))?;
    if suffix == CHECKPOINT_SUFFIX {
        lines = checkpoint::decode(lines).map_err(|cause| corrupt_view_error(folder, &name, cause))?.into();
    }
    let actions = serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<_, _>>();
    actions.map_err(|cause| corrupt_view_error(folder, &name, cause))
}

fn file_name(path: &str) -> String {
    percent_decode_str(path.rsplit('/').next().unwrap_or(path)).decode_utf8_lossy().into_owned()
}

impl DeltaLog {
    pub(super) async fn load_latest(table: &TableFolder) -> Result<Self> {
        let folder = log_folder(table);
        let mut listing = LogListing::list(&folder).await?;
        loop {
            let outcome = Self::replay(&folder, &listing, listing.checkpoints().next_back(), |_| false).await;
            if outcome.is_ok() {
                return outcome;
            }
            // A concurrent expiry may have deleted some of the listed files, so retry if the listing has changed.
            let before = std::mem::replace(&mut listing, LogListing::list(&folder).await?);
            if before == listing {
                return outcome;
            }
        }
    }

    /// Replays the log from a checkpoint, or from the start. It stops at the first version for which `should_stop`
    /// holds, or else at the newest.
    pub(super) async fn replay(
        folder: &Folder,
        listing: &LogListing,
        checkpoint: Option<i64>,
        should_stop: impl Fn(&Provenance) -> bool,
    ) -> Result<Self> {
        let mut log = Self {
            folder: folder.clone(),
            version: checkpoint,
            provenance: None,
            protocol: None,
            metadata: None,
            files: BTreeMap::new(),
            commits_since_checkpoint: 0,
            actions_since_checkpoint: 0,
        };
        if let Some(version) = checkpoint {
            log.apply(read_actions(folder, version, CHECKPOINT_SUFFIX).await?);
            log.provenance = read_actions(folder, version, COMMIT_SUFFIX).await?.iter().find_map(Action::provenance);
        }
        while log.version < listing.commits().next_back() && !log.provenance.as_ref().is_some_and(&should_stop) {
            log.advance(read_actions(folder, log.next_version(), COMMIT_SUFFIX).await?);
        }
        Ok(log)
    }

    pub(super) fn next_version(&self) -> i64 {
        self.version.map_or(0, |version| version + 1)
    }

    pub(super) fn is_ours(&self) -> bool {
        self.metadata.as_ref().is_none_or(|metadata| metadata.configuration.contains_key(VIEW_PROPERTY))
    }

    /// Whether the newest commit that this process knows is still stored. If not, the next version number may be free
    /// only because that version has expired, or because the log has been recreated.
    pub(super) async fn is_last_commit_stored(&self) -> Result<bool> {
        let Some(version) = self.version else { return Ok(false) };
        let Some(lines) = self.folder.read(&version_file_name(version, COMMIT_SUFFIX)).await? else { return Ok(false) };
        let mut actions = serde_json::Deserializer::from_slice(&lines).into_iter::<Action>().map_while(Result::ok);
        Ok(actions.find_map(|action| action.provenance()) == self.provenance)
    }

    /// Whether the commit that was just created does not follow the one that this process knows. That can happen if the
    /// process was paused.
    async fn is_late_commit(&self) -> Result<bool> {
        match self.version {
            // This process has just written version 0. If the next stored commit is later than version 1, the log
            // already existed, and version 0 was free only because it had expired.
            None => Ok(LogListing::list(&self.folder).await?.commits().nth(1) > Some(1)),
            // An expiry leaves a checkpoint in place of what it deletes.
            Some(version) => Ok(!self.is_last_commit_stored().await?
                && !self.folder.contains_file(&version_file_name(version + 1, CHECKPOINT_SUFFIX)).await?),
        }
    }

    fn advance(&mut self, actions: Vec<Action>) {
        (self.version, self.provenance) = (Some(self.next_version()), actions.iter().find_map(Action::provenance));
        self.commits_since_checkpoint += 1;
        self.actions_since_checkpoint += actions.len();
        self.apply(actions);
    }

    fn apply(&mut self, actions: Vec<Action>) {
        for remove in actions.iter().filter_map(|action| action.remove.as_ref()) {
            let name = file_name(&remove.path);
            if self.files.get(&name).is_some_and(|add| add.deletion_vector == remove.deletion_vector) {
                self.files.remove(&name);
            }
        }
        for action in actions {
            self.protocol = action.protocol.or(self.protocol.take());
            self.metadata = action.meta_data.or(self.metadata.take());
            self.files.extend(action.add.map(|add| (file_name(&add.path), add)));
        }
    }

    /// Returns false if another commit came first.
    pub(super) async fn commit(&mut self, actions: Vec<Action>) -> Result<bool> {
        let lines = actions.iter().map(|action| serde_json::to_string(action).map(|line| line + "\n"));
        let lines = lines.collect::<Result<String, _>>().map_err(Error::internal)?;
        if !self.folder.create(&version_file_name(self.next_version(), COMMIT_SUFFIX), lines).await? {
            return Ok(false);
        }
        if self.is_late_commit().await? {
            return self.folder.delete(&version_file_name(self.next_version(), COMMIT_SUFFIX)).await.map(|()| false);
        }
        self.advance(actions);
        let ([min_commits, max_commits], commits) = (COMMITS_PER_CHECKPOINT, self.commits_since_checkpoint);
        if commits >= max_commits || (commits >= min_commits && self.actions_since_checkpoint >= self.files.len()) {
            self.write_checkpoint().await?;
        }
        Ok(true)
    }

    /// Writes a checkpoint of the present version, unless it has one, and updates `_last_checkpoint`.
    pub(super) async fn write_checkpoint(&mut self) -> Result<()> {
        let Some(version) = self.version else { return Ok(()) };
        let mut actions = Vec::from_iter(self.protocol.clone().map(Action::from_protocol));
        actions.extend(self.metadata.clone().map(Action::from_metadata));
        actions.extend(self.files.values().map(|add| Action::from_add(Add { data_change: false, ..add.clone() })));
        if self.commits_since_checkpoint > 0 {
            let bytes = checkpoint::encode(&actions).map_err(Error::internal)?;
            if self.folder.create(&version_file_name(version, CHECKPOINT_SUFFIX), bytes).await?
                && !self.is_last_commit_stored().await?
            {
                self.folder.delete(&version_file_name(version, CHECKPOINT_SUFFIX)).await?;
                return Err(Error::unreachable(format!(
                    "the Delta log in {} changed while a checkpoint was being written",
                    self.folder
                )));
            }
        }
        (self.commits_since_checkpoint, self.actions_since_checkpoint) = (0, 0);
        let hinted = self
            .folder
            .read(LAST_CHECKPOINT_FILE)
            .await?
            .and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok()?["version"].as_i64());
        if hinted < Some(version) {
            self.folder
                .write(LAST_CHECKPOINT_FILE, json!({"version": version, "size": actions.len()}).to_string())
                .await?;
        }
        Ok(())
    }
}
