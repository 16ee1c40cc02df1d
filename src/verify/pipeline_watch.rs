//! Follows the progress of a pipeline, which may run in another process, by polling its journal.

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

const POLL_EVERY: Duration = Duration::from_millis(100);
const ASK_EVERY: Duration = Duration::from_secs(1);
const LOG_EVERY: Duration = Duration::from_secs(20);

struct PipelineState {
    time: Instant,
    cut: SnapshotSet,
    record: CheckpointId,
    state: SourceState,
    is_running: bool,
    /// The error, if the pipeline is retrying.
    trouble: Option<String>,
}

pub struct CatchUp {
    pub is_running: bool,
    /// Whether the lake is behind the source's log, because no pipeline is running to apply it.
    pub is_behind: bool,
}

/// Polls the pipeline's journal. All tables that are compared concurrently share one instance, and so share its
/// requests to the store.
pub struct PipelineWatch<'a> {
    definition: &'a Definition,
    journal: Journal,
    env: &'a Environment,
    seen: Mutex<Option<Rc<PipelineState>>>,
    asked: Cell<Option<Instant>>,
    has_lagged: Cell<bool>,
}

impl<'a> PipelineWatch<'a> {
    pub fn new(definition: &'a Definition, warehouse: &Folder, env: &'a Environment) -> Self {
        let (seen, asked, has_lagged) = Default::default();
        Self { definition, journal: Journal::new(warehouse, &definition.name), env, seen, asked, has_lagged }
    }

    async fn poll(&self) -> Result<Rc<PipelineState>> {
        let mut last = self.seen.lock().await;
        if let Some(seen) = last.as_ref().filter(|seen| seen.time.elapsed() < POLL_EVERY) {
            return Ok(seen.clone());
        }
        let (record, heartbeats) = (self.journal.newest_record().await?, self.journal.heartbeats().list().await?);
        let (Some(record), Some(cut)) = (record, self.journal.newest_snapshot_set().await?) else {
            return Err(no_checkpoint_yet());
        };
        let heartbeat = heartbeats.into_iter().rfind(|heartbeat| heartbeat.is_alive(&record, self.env.now()));
        let (is_running, trouble) = (
            heartbeat.is_some(),
            heartbeat
                .filter(|heartbeat| heartbeat.activity == Activity::Retrying)
                .and_then(|heartbeat| heartbeat.trouble),
        );
        let state = record.source.ok_or_else(no_checkpoint_yet)?;
        Ok(last
            .insert(Rc::new(PipelineState { time: Instant::now(), cut, record: record.id, state, is_running, trouble }))
            .clone())
    }

    /// The table's entry in the newest consistent snapshot set.
    pub async fn table(&self, id: &TableId) -> Result<Option<TableSnapshot>> {
        Ok(self.poll().await?.cut.tables.iter().find(|table| table.id == *id).cloned())
    }

    /// Waits until the lake includes everything that is in the source's log now. Returns early if the pipeline is not
    /// running.
    pub async fn catch_up(&self) -> Result<CatchUp> {
        let is_past_end = inspector_of(self.definition)?.log_end(&self.poll().await?.state).await?;
        let (mut first_past_end, mut logged_at) = (None, Instant::now());
        loop {
            let seen = self.poll().await?;
            first_past_end = first_past_end.or(is_past_end(&seen.state)?.then_some(seen.record));
            let is_behind = first_past_end.is_none_or(|record| seen.cut.id < record);
            if !is_behind || !seen.is_running {
                self.has_lagged.set(self.has_lagged.get() || is_behind);
                return Ok(CatchUp { is_running: seen.is_running, is_behind });
            }
            if logged_at.elapsed() > LOG_EVERY {
                if let Some(trouble) = &seen.trouble {
                    return Err(Error::setup(format!("the pipeline is stuck: {trouble}"))
                        .help("fix that error first, then verify again"));
                }
                tracing::info!("waiting for the pipeline, which is at {}", seen.state.position.0);
                logged_at = Instant::now();
            }
            if first_past_end.is_none() && self.asked.get().is_none_or(|then| then.elapsed() > ASK_EVERY) {
                self.asked.set(Some(Instant::now()));
                // If the user may only read the lake, this fails, and the loop waits for a regular checkpoint.
                let _ = self.journal.ask_for_checkpoint().await;
            }
            sleep(POLL_EVERY).await;
        }
    }

    pub fn has_lagged(&self) -> bool {
        self.has_lagged.get()
    }

    /// Drops the cached state, so that the next poll sees what this process has just committed.
    pub async fn invalidate(&self) {
        *self.seen.lock().await = None;
    }
}

pub fn no_checkpoint_yet() -> Error {
    Error::setup("the pipeline has no checkpoint yet").help("let it run first")
}
