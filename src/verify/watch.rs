//! Where the pipeline is, as its journal tells.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::inspector_of;
use crate::changelog::{CheckpointId, SourceState, TableId};
use crate::connector::TableSnapshot;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::pipeline::journal::{Journal, SnapshotSet};
use crate::pipeline::{Activity, Definition};
use crate::storage::Folder;

const LOOK_EVERY: Duration = Duration::from_millis(100);
const ASK_EVERY: Duration = Duration::from_secs(1);
const SAY_EVERY: Duration = Duration::from_secs(20);

struct Seen {
    time: Instant,
    cut: SnapshotSet,
    record: CheckpointId,
    state: SourceState,
    is_running: bool,
    /// If the pipeline is retrying.
    trouble: Option<String>,
}

pub struct Waited {
    pub is_running: bool,
    /// Whether the lake lacks some of the log, which no pipeline is there to apply.
    pub is_behind: bool,
}

/// Tables that are compared side by side share its looks.
pub struct Watch<'a> {
    definition: &'a Definition,
    journal: Journal,
    env: &'a Environment,
    seen: Mutex<Option<Rc<Seen>>>,
    asked: Cell<Option<Instant>>,
    has_lagged: Cell<bool>,
}

impl<'a> Watch<'a> {
    pub fn new(definition: &'a Definition, warehouse: &Folder, env: &'a Environment) -> Self {
        let (seen, asked, has_lagged) = Default::default();
        Self { definition, journal: Journal::new(warehouse, &definition.name), env, seen, asked, has_lagged }
    }

    async fn look(&self) -> Result<Rc<Seen>> {
        let mut last = self.seen.lock().await;
        if let Some(seen) = last.as_ref().filter(|seen| seen.time.elapsed() < LOOK_EVERY) {
            return Ok(seen.clone());
        }
        let (record, heartbeats) = (self.journal.newest_record().await?, self.journal.heartbeats().list().await?);
        let (Some(record), Some(cut)) = (record, self.journal.newest_snapshot_set().await?) else {
            return Err(unstarted());
        };
        let heartbeat = heartbeats.into_iter().rfind(|heartbeat| heartbeat.is_alive(&record, self.env.now()));
        let (is_running, trouble) =
            (heartbeat.is_some(), heartbeat.filter(|it| it.activity == Activity::Retrying).and_then(|it| it.trouble));
        let state = record.source.ok_or_else(unstarted)?;
        Ok(last
            .insert(Rc::new(Seen { time: Instant::now(), cut, record: record.id, state, is_running, trouble }))
            .clone())
    }

    /// In the newest cut.
    pub async fn table(&self, id: &TableId) -> Result<Option<TableSnapshot>> {
        Ok(self.look().await?.cut.tables.iter().find(|table| table.id == *id).cloned())
    }

    /// Waits until the lake has all that the source's log has now, or the pipeline turns out not to run.
    pub async fn catch_up(&self) -> Result<Waited> {
        let is_past_end = inspector_of(self.definition)?.log_end(&self.look().await?.state).await?;
        let (mut first_past, mut said) = (None, Instant::now());
        loop {
            let seen = self.look().await?;
            first_past = first_past.or(is_past_end(&seen.state)?.then_some(seen.record));
            let is_behind = first_past.is_none_or(|record| seen.cut.id < record);
            if !is_behind || !seen.is_running {
                self.has_lagged.set(self.has_lagged.get() || is_behind);
                return Ok(Waited { is_running: seen.is_running, is_behind });
            }
            if said.elapsed() > SAY_EVERY {
                if let Some(trouble) = &seen.trouble {
                    return Err(Error::setup(format!("the pipeline is stuck: {trouble}")).help("mend that first"));
                }
                tracing::info!("waiting for the pipeline, which is at {}", seen.state.position.0);
                said = Instant::now();
            }
            if first_past.is_none() && self.asked.get().is_none_or(|then| then.elapsed() > ASK_EVERY) {
                self.asked.set(Some(Instant::now()));
                // Who may only read the lake waits for the next checkpoint instead.
                let _ = self.journal.ask_for_checkpoint().await;
            }
            sleep(LOOK_EVERY).await;
        }
    }

    pub fn has_lagged(&self) -> bool {
        self.has_lagged.get()
    }

    /// Has the next look see what this process has just done.
    pub async fn forget(&self) {
        *self.seen.lock().await = None;
    }
}

pub fn unstarted() -> Error {
    Error::setup("the pipeline has no checkpoint yet").help("let it run first")
}
