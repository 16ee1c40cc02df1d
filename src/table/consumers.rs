//! Reads and writes Paimon consumers. A consumer is a named reader's position in a table. No engine expires the
//! snapshots that a consumer has yet to read.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::commit::COMMIT_USER_PREFIX;
use super::format::SnapshotId;
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::storage::{Folder, escape_name, unescape_name};

const PREFIX: &str = "consumer-";
/// The name prefix of a consumer that an inlet command holds while it runs. If the command is killed, its consumer
/// expires after `COMMAND_LIFETIME`.
pub const COMMAND_PREFIX: &str = "inlet-command-";
/// The consumer that holds the snapshot which the table's Hudi view shows.
pub const HUDI_CONSUMER: &str = "inlet-hudi-view";
const COMMAND_LIFETIME: Duration = Duration::from_secs(2 * 86_400);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConsumerFile {
    next_snapshot: SnapshotId,
}

pub struct Consumer {
    pub name: String,
    /// The oldest snapshot that the consumer still needs.
    pub next_snapshot: SnapshotId,
    /// The time at which the consumer's file was last written.
    pub updated_at: Millis,
}

impl Consumer {
    /// When the consumer may be deleted, unless it is updated before. `lifetime` applies to the consumers that users
    /// create. A command's consumer has a fixed lifetime, and a pipeline's consumer never expires.
    pub(super) fn expires_at(&self, lifetime: Option<Duration>) -> Option<Millis> {
        let lifetime = if self.name.starts_with(COMMAND_PREFIX) { COMMAND_LIFETIME } else { lifetime? };
        (!is_pipeline_consumer(&self.name)).then(|| self.updated_at.plus(lifetime))
    }
}

/// Whether `name` is the name of a pipeline's consumer, which ends in the pipeline's identity of 12 hexadecimal digits.
/// Such a consumer keeps the snapshot of the pipeline's last checkpoint from expiring. The pipeline also owns the
/// [`HUDI_CONSUMER`].
pub fn is_pipeline_consumer(name: &str) -> bool {
    name == HUDI_CONSUMER
        || name
            .strip_prefix(COMMIT_USER_PREFIX)
            .is_some_and(|rest| rest.len() == 12 && rest.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn file_name(consumer: &str) -> String {
    format!("{PREFIX}{}", escape_name(consumer))
}

/// A table's `consumer` folder.
#[derive(Clone)]
pub struct ConsumerStore {
    folder: Folder,
}

impl ConsumerStore {
    pub(super) const FOLDER: &str = "consumer";

    pub(super) fn new(root: &Folder) -> Self {
        Self { folder: root.child(Self::FOLDER) }
    }

    pub(super) async fn clear(&self) -> Result<()> {
        self.folder.clear().await
    }

    /// Creates or moves a consumer, so that `snapshot` and all later ones do not expire.
    pub async fn set_position(&self, consumer: &str, snapshot: SnapshotId) -> Result<()> {
        let json = serde_json::to_vec(&ConsumerFile { next_snapshot: snapshot }).map_err(Error::internal)?;
        self.folder.write(&file_name(consumer), json).await
    }

    pub async fn remove(&self, consumer: &str) -> Result<()> {
        self.folder.delete(&file_name(consumer)).await
    }

    /// Removes the consumers of all pipelines. Once no pipeline writes the table, these consumers would keep its
    /// snapshots from ever expiring.
    pub async fn remove_pipeline_consumers(&self) -> Result<()> {
        for consumer in self.list().await?.iter().filter(|consumer| is_pipeline_consumer(&consumer.name)) {
            self.remove(&consumer.name).await?;
        }
        Ok(())
    }

    pub async fn list(&self) -> Result<Vec<Consumer>> {
        let (folder, mut consumers) = (&self.folder, Vec::new());
        for file in folder.list_recursively().await? {
            if let Some(name) = file.name.strip_prefix(PREFIX)
                && let Some(stored) = folder.read_json::<ConsumerFile>(&file.name).await?
            {
                consumers.push(Consumer {
                    name: unescape_name(name),
                    next_snapshot: stored.next_snapshot,
                    updated_at: file.modified,
                });
            }
        }
        consumers.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(consumers)
    }
}
