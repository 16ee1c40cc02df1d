//! Keeps other engines from writing to the view, and above all from running `VACUUM` on it.
//!
//! The view shares its folder with the Paimon table. `VACUUM` deletes every file in that folder that the log does not
//! list. That includes Paimon's schemas, snapshots and manifests, and data files that the log has removed but a tag
//! still needs.

use super::actions::{Action, Metadata, Protocol};
use super::log::DeltaLog;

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

/// The actions that make a log of release 0.1 read-only. There are none for a log that is read-only already.
pub fn missing_actions(log: &DeltaLog) -> Vec<Action> {
    let (Some(protocol), Some(metadata)) = (&log.protocol, &log.metadata) else { return Vec::new() };
    let read_only = protocol.clone().into_read_only();
    if read_only == *protocol {
        return Vec::new();
    }
    // The new metadata also causes a conflict for any engine that opened the table earlier and tries to commit.
    vec![Action::from_protocol(read_only), Action::from_metadata(metadata.clone().into_read_only())]
}
