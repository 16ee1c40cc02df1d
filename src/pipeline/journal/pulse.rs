//! The file that each process renews every few seconds, by which the lake alone tells running from stopped.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{FORMAT_VERSION, Journal, Record};
use crate::environment::{Environment, Millis};
use crate::error::Result;
use crate::pipeline::Activity;
use crate::storage::{Folder, concurrently};

/// Several beats, so that a slow write or a clock that is a little off does not count as death.
const LIFETIME: Duration = Duration::from_secs(15);
const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Serialize, Deserialize)]
pub struct Pulse {
    version: u64,
    pub process: String,
    /// That of the records which it writes.
    writer: String,
    pub time: Millis,
    pub activity: Activity,
    /// Why it is retrying, or has failed.
    pub trouble: Option<String>,
    pub lag_ms: Option<u64>,
    pub changes_per_second: u64,
    pub held_log_bytes: Option<u64>,
}

impl Pulse {
    pub fn new(process: &str, writer: &str, activity: Activity, time: Millis) -> Self {
        let (trouble, lag_ms, changes_per_second, held_log_bytes) = Default::default();
        let (version, process, writer) = (FORMAT_VERSION, process.to_owned(), writer.to_owned());
        Self { version, process, writer, time, activity, trouble, lag_ms, changes_per_second, held_log_bytes }
    }

    /// False for a process that has been fenced, whether it knows or not.
    pub fn speaks_for(&self, newest: &Record) -> bool {
        self.writer == newest.writer
    }

    pub fn is_alive(&self, newest: &Record, now: Millis) -> bool {
        self.speaks_for(newest) && !self.activity.is_final() && now.since(self.time) < LIFETIME
    }
}

impl Journal {
    fn processes(&self) -> Folder {
        self.folder.child("processes")
    }

    /// Oldest first. One that cannot be understood, as from a later release, is left out.
    pub async fn pulses(&self) -> Result<Vec<Pulse>> {
        let (folder, names) = (self.processes(), self.processes().file_names().await?);
        let files = concurrently(names.iter().map(|name| folder.read(name)).collect()).await?;
        let mut pulses =
            Vec::from_iter(files.iter().flatten().filter_map(|it| serde_json::from_slice::<Pulse>(it).ok()));
        pulses.sort_by_key(|pulse| pulse.time);
        Ok(pulses)
    }

    /// The processes that are seen to renew their pulses. One that was killed a moment ago looks alive until its pulse
    /// lapses, so this can take that long.
    pub async fn running_processes(&self, newest: &Record, env: &Environment) -> Result<Vec<Pulse>> {
        let (before, mut has_waited) = (self.pulses().await?, false);
        loop {
            let mut pulses = self.pulses().await?;
            pulses.retain(|pulse| pulse.is_alive(newest, env.now()));
            let are_all_dead = pulses.is_empty();
            pulses.retain(|pulse| before.iter().all(|old| (&old.process, old.time) != (&pulse.process, pulse.time)));
            if are_all_dead || !pulses.is_empty() {
                return Ok(pulses);
            } else if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("waiting to see whether the pipeline still runs");
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    pub async fn write_pulse(&self, pulse: &Pulse) -> Result<()> {
        self.processes().write(&pulse.process, serde_json::json!(pulse).to_string()).await
    }

    pub async fn delete_pulse(&self, process: &str) -> Result<()> {
        self.processes().delete(process).await
    }
}
