//! Keeps other engines from writing to the view, and above all from running `VACUUM` on it.
//!
//! The view shares its folder with the Paimon table. `VACUUM` deletes every file there that the log does not list, which
//! takes in Paimon's schemas, snapshots and manifests, and the data files that the log has removed and a tag still needs.

use super::actions::{Action, Metadata, Protocol};
use super::log::{Log, folder_of};
use crate::error::{Kind, Result};
use crate::table::TableFolder;
use crate::table::views::steps::Effect;
use crate::table::views::{ATTEMPTS, contended};

/// A writer feature that no engine has. The protocol makes engines refuse to write such a table, and asks nothing of
/// readers.
const WRITER_FEATURE: &str = "inletReadOnly";
/// The version from which on a protocol lists its writer features.
const WRITER_VERSION: i32 = 7;
/// A setting for old engines, whose `VACUUM` does not look at writer features. They keep younger files unless they are
/// forced.
const RETENTION: (&str, &str) = ("delta.deletedFileRetentionDuration", "interval 36500 days");

impl Protocol {
    pub(super) fn guarded(mut self) -> Self {
        self.min_writer_version = WRITER_VERSION;
        let features = self.writer_features.get_or_insert_default();
        if !features.iter().any(|name| name == WRITER_FEATURE) {
            features.push(WRITER_FEATURE.into());
        }
        self
    }
}

impl Metadata {
    pub(super) fn guarded(mut self) -> Self {
        self.configuration.insert(RETENTION.0.into(), RETENTION.1.into());
        self
    }
}

/// Guards a log that release 0.1 wrote, with a commit that changes no file. Returns the log if it is ours.
pub async fn guard_stored_log(table: &TableFolder) -> Result<Option<Log>> {
    for _ in 0..ATTEMPTS {
        let mut log = match Log::newest(table).await {
            Ok(log) if log.is_ours() => log,
            Err(error) if error.kind() != Kind::Data => return Err(error),
            // Publishing mends such a log, or says what is wrong with it.
            _ => return Ok(None),
        };
        let (Some(protocol), Some(metadata)) = (log.protocol.clone(), log.metadata.clone()) else { return Ok(None) };
        if protocol.clone().guarded() == protocol {
            return Ok(Some(log));
        }
        let info =
            log.provenance.as_ref().map(|provenance| Action::commit_info(table.env.now(), provenance, Effect::Append));
        // New metadata also makes the commit of an engine fail that has opened the table earlier.
        let guards = [Action::of_protocol(protocol.guarded()), Action::of_metadata(metadata.guarded())];
        if log.commit(info.into_iter().chain(guards).collect()).await? {
            return Ok(Some(log));
        }
    }
    Err(contended(folder_of(table)))
}
