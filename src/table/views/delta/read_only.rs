//! Keeps other engines from writing to the view, and above all from running `VACUUM` on it.
//!
//! The view shares its folder with the Paimon table. `VACUUM` deletes every file in that folder that the log does not
//! list. That includes Paimon's schemas, snapshots and manifests, and data files that the log has removed but a tag
//! still needs.

use super::actions::{Action, Metadata, Protocol};
use super::log::{DeltaLog, log_folder};
use crate::error::{Kind, Result};
use crate::table::TableFolder;
use crate::table::views::steps::CommitEffect;
use crate::table::views::{MAX_COMMIT_ATTEMPTS, commit_conflict_error};

/// A writer feature that no engine supports. Delta's protocol requires engines to refuse to write such a table, but
/// does not affect readers.
const WRITER_FEATURE: &str = "inletReadOnly";
/// The first writer version in which the protocol lists its writer features.
const WRITER_VERSION: i32 = 7;
/// A setting for old engines, whose `VACUUM` ignores writer features. These engines keep files that are younger than
/// this retention, unless the user forces the deletion.
const RETENTION: (&str, &str) = ("delta.deletedFileRetentionDuration", "interval 36500 days");

impl Protocol {
    pub(super) fn into_read_only(mut self) -> Self {
        self.min_writer_version = WRITER_VERSION;
        let features = self.writer_features.get_or_insert_default();
        if !features.iter().any(|name| name == WRITER_FEATURE) {
            features.push(WRITER_FEATURE.into());
        }
        self
    }
}

impl Metadata {
    pub(super) fn into_read_only(mut self) -> Self {
        self.configuration.insert(RETENTION.0.into(), RETENTION.1.into());
        self
    }
}

/// Makes a log from release 0.1 read-only, with a commit that changes no data file. Returns the log if inlet wrote it.
pub async fn make_log_read_only(table: &TableFolder) -> Result<Option<DeltaLog>> {
    for _ in 0..MAX_COMMIT_ATTEMPTS {
        let mut log = match DeltaLog::load_latest(table).await {
            Ok(log) if log.is_ours() => log,
            Err(error) if error.kind() != Kind::Data => return Err(error),
            // The next publication repairs such a log, or reports what is wrong with it.
            _ => return Ok(None),
        };
        let (Some(protocol), Some(metadata)) = (log.protocol.clone(), log.metadata.clone()) else { return Ok(None) };
        if protocol.clone().into_read_only() == protocol {
            return Ok(Some(log));
        }
        let info = log
            .provenance
            .as_ref()
            .map(|provenance| Action::commit_info(table.env.now(), provenance, CommitEffect::Append));
        // The new metadata also causes a conflict for any engine that opened the table earlier and tries to commit.
        let read_only_actions =
            [Action::from_protocol(protocol.into_read_only()), Action::from_metadata(metadata.into_read_only())];
        if log.commit(info.into_iter().chain(read_only_actions).collect()).await? {
            return Ok(Some(log));
        }
    }
    Err(commit_conflict_error(log_folder(table)))
}
