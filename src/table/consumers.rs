//! Consumers: named readers, each of which keeps every engine's expiry away from the snapshots that it has yet to read.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::commit::OUR_USERS;
use super::format::SnapshotId;
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::storage::{Folder, escape_name, unescape_name};

const PREFIX: &str = "consumer-";
/// What the name of a command's consumer starts with. One that a killed command leaves behind lapses by itself.
pub const COMMAND_PREFIX: &str = "inlet-command-";
const COMMAND_LIFETIME: Duration = Duration::from_secs(2 * 86_400);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    next_snapshot: SnapshotId,
}

pub struct Consumer {
    pub name: String,
    pub next: SnapshotId,
    pub moved: Millis,
}

impl Consumer {
    /// `lifetime` is that of users' consumers.
    pub fn has_lapsed(&self, lifetime: Option<Duration>, now: Millis) -> bool {
        let lifetime = if self.name.starts_with(COMMAND_PREFIX) { Some(COMMAND_LIFETIME) } else { lifetime };
        !is_pipeline(&self.name) && lifetime.is_some_and(|lifetime| now.since(self.moved) > lifetime)
    }
}

/// Whether the consumer of this name is a pipeline that holds its cut.
pub fn is_pipeline(name: &str) -> bool {
    name.strip_prefix(OUR_USERS)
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

    /// Keeps `snapshot` and those after it.
    pub async fn hold(&self, consumer: &str, snapshot: SnapshotId) -> Result<()> {
        let json = serde_json::to_vec(&Stored { next_snapshot: snapshot }).map_err(Error::internal)?;
        self.folder.write(&file_name(consumer), json).await
    }

    pub async fn remove(&self, consumer: &str) -> Result<()> {
        self.folder.delete(&file_name(consumer)).await
    }

    /// For a table that no pipeline follows, whose snapshots these consumers would hold for ever.
    pub async fn remove_pipelines(&self) -> Result<()> {
        for consumer in self.list().await?.iter().filter(|consumer| is_pipeline(&consumer.name)) {
            self.remove(&consumer.name).await?;
        }
        Ok(())
    }

    pub async fn list(&self) -> Result<Vec<Consumer>> {
        let (folder, mut consumers) = (&self.folder, Vec::new());
        for file in folder.walk().await? {
            if let Some(name) = file.name.strip_prefix(PREFIX)
                && let Some(stored) = folder.read_json::<Stored>(&file.name).await?
            {
                consumers.push(Consumer {
                    name: unescape_name(name),
                    next: stored.next_snapshot,
                    moved: file.modified,
                });
            }
        }
        consumers.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(consumers)
    }
}
