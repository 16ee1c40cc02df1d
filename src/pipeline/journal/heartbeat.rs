//! The file that each process renews every few seconds, so that the lake alone tells whether a pipeline runs.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{FORMAT_VERSION, Record};
use crate::connector::{CopyStage, TableWait};
use crate::environment::{Environment, Millis};
use crate::error::Result;
use crate::pipeline::{Activity, DataAge};
use crate::storage::{Folder, concurrently};

/// How long a heartbeat stays valid after its renewal is due. This spans several tries, so that a slow write or a
/// slightly wrong clock does not make a process look dead.
const GRACE: Duration = Duration::from_secs(11);
/// A multiple of [`Heartbeat::RENEW_INTERVAL`].
const RENEW_INTERVAL_AT_REST: Duration = Duration::from_secs(28);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Serialize, Deserialize)]
pub struct Heartbeat {
    version: u64,
    pub process: String,
    /// The [`Record::writer`] of the records that the process writes.
    writer: String,
    pub time: Millis,
    pub activity: Activity,
    /// The error that made the process retry or fail.
    #[serde(rename = "trouble")]
    pub error: Option<String>,
    #[serde(default)]
    pub data_age: DataAge,
    pub changes_per_second: u64,
    pub held_log_bytes: Option<u64>,
    /// What tables are waiting for, by the source's `db.table`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub waiting: BTreeMap<String, TableWait>,
    /// The stage of each unfinished copy, by the source's `db.table`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub copy_stages: BTreeMap<String, CopyStage>,
    /// Whether the process has nothing to do and no lag. It renews such a heartbeat less often while that stays so.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_at_rest: bool,
}

impl Heartbeat {
    pub const RENEW_INTERVAL: Duration = Duration::from_secs(4);

    pub fn new(process: &str, writer: &str, activity: Activity, time: Millis) -> Self {
        Self {
            version: FORMAT_VERSION,
            process: process.to_owned(),
            writer: writer.to_owned(),
            time,
            activity,
            error: None,
            data_age: DataAge::default(),
            changes_per_second: 0,
            held_log_bytes: None,
            waiting: BTreeMap::new(),
            copy_stages: BTreeMap::new(),
            is_at_rest: false,
        }
    }

    /// How long after this heartbeat the next one is due.
    pub fn renew_interval(&self) -> Duration {
        if self.is_at_rest { RENEW_INTERVAL_AT_REST } else { Self::RENEW_INTERVAL }
    }

    /// Whether this process is the writer of the `newest` record. It is false once another process has taken over, even
    /// if this one has not noticed yet.
    pub fn is_current_writer(&self, newest: &Record) -> bool {
        self.writer == newest.writer
    }

    pub fn is_alive(&self, newest: &Record, now: Millis) -> bool {
        self.is_current_writer(newest)
            && !self.activity.is_final()
            && now.since(self.time) < self.renew_interval() + GRACE
    }
}

/// The folder with the heartbeats of a pipeline's processes.
#[derive(Clone)]
pub struct Heartbeats(pub(super) Folder);

impl Heartbeats {
    /// Returns the heartbeats, oldest first. A heartbeat that cannot be parsed, such as one from a later release, is
    /// left out.
    pub async fn list(&self) -> Result<Vec<Heartbeat>> {
        let names = self.0.file_names().await?;
        let files = concurrently(names.iter().map(|name| self.0.read(name)).collect()).await?;
        let mut heartbeats: Vec<Heartbeat> =
            files.iter().flatten().filter_map(|json| serde_json::from_slice(json).ok()).collect();
        heartbeats.sort_by_key(|heartbeat| heartbeat.time);
        Ok(heartbeats)
    }

    /// The processes that are seen to renew their heartbeats. A process that was killed a moment ago looks alive until
    /// its heartbeat expires, so this call can take that long.
    pub async fn running_processes(&self, newest: &Record, env: &Environment) -> Result<Vec<Heartbeat>> {
        let before = self.list().await?;
        let is_renewed =
            |new: &Heartbeat| before.iter().all(|old| (&old.process, old.time) != (&new.process, new.time));
        let mut has_waited = false;
        loop {
            let mut heartbeats = self.list().await?;
            heartbeats.retain(|heartbeat| heartbeat.is_alive(newest, env.now()));
            let are_all_dead = heartbeats.is_empty();
            heartbeats.retain(is_renewed);
            if are_all_dead || !heartbeats.is_empty() {
                return Ok(heartbeats);
            } else if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("waiting to see whether the pipeline still runs");
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub async fn write(&self, heartbeat: &Heartbeat) -> Result<()> {
        self.0.write(&heartbeat.process, serde_json::json!(heartbeat).to_string()).await
    }

    pub async fn delete(&self, process: &str) -> Result<()> {
        self.0.delete(process).await
    }
}
