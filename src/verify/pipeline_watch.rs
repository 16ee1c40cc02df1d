//! Follows the progress of a pipeline, which may run in another process, by polling its journal. The journal is the
//! folder that holds the pipeline's checkpoints and the heartbeats of its processes.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::require_inspector;
use crate::changelog::{CheckpointId, SourceState, TableId};
use crate::connector::TableSnapshot;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::pipeline::journal::{Journal, SnapshotSet};
use crate::pipeline::{Activity, Definition};
use crate::storage::Folder;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const CHECKPOINT_REQUEST_INTERVAL: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(20);

struct PipelineState {
    polled_at: Instant,
    snapshot_set: SnapshotSet,
    checkpoint_id: CheckpointId,
    source_state: SourceState,
    is_running: bool,
    /// The error, if the pipeline is retrying.
    error: Option<String>,
}

pub struct CatchUpOutcome {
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
    cached_state: Mutex<Option<Rc<PipelineState>>>,
    last_checkpoint_request: Cell<Option<Instant>>,
    has_lagged: Cell<bool>,
}

impl<'a> PipelineWatch<'a> {
    pub fn new(definition: &'a Definition, warehouse: &Folder, env: &'a Environment) -> Self {
        let (cached_state, last_checkpoint_request, has_lagged) = Default::default();
        Self {
            definition,
            journal: Journal::new(warehouse, &definition.name),
            env,
            cached_state,
            last_checkpoint_request,
            has_lagged,
        }
    }

    async fn poll(&self) -> Result<Rc<PipelineState>> {
        let mut last = self.cached_state.lock().await;
        if let Some(seen) = last.as_ref().filter(|seen| seen.polled_at.elapsed() < POLL_INTERVAL) {
            return Ok(seen.clone());
        }
        let (record, heartbeats) = (self.journal.newest_record().await?, self.journal.heartbeats().list().await?);
        let (Some(record), Some(snapshot_set)) = (record, self.journal.newest_snapshot_set().await?) else {
            return Err(no_checkpoint_yet());
        };
        let heartbeat = heartbeats.into_iter().rfind(|heartbeat| heartbeat.is_alive(&record, self.env.now()));
        let (is_running, error) = (
            heartbeat.is_some(),
            heartbeat
                .filter(|heartbeat| heartbeat.activity == Activity::Retrying)
                .and_then(|heartbeat| heartbeat.error),
        );
        let source_state = record.source.ok_or_else(no_checkpoint_yet)?;
        Ok(last
            .insert(Rc::new(PipelineState {
                polled_at: Instant::now(),
                snapshot_set,
                checkpoint_id: record.id,
                source_state,
                is_running,
                error,
            }))
            .clone())
    }

    /// The table's entry in the newest consistent snapshot set.
    pub async fn table(&self, id: &TableId) -> Result<Option<TableSnapshot>> {
        Ok(self.poll().await?.snapshot_set.tables.iter().find(|table| table.id == *id).cloned())
    }

    /// Waits until the lake includes everything that is in the source's log now. Returns early if the pipeline is not
    /// running.
    pub async fn catch_up(&self) -> Result<CatchUpOutcome> {
        let is_past_end = require_inspector(self.definition)?.log_end(&self.poll().await?.source_state).await?;
        // `first_past_end` is the first checkpoint seen that has reached the log's end. The lake includes it only once
        // a snapshot set of that checkpoint, or of a later one, has been published.
        let (mut first_past_end, mut logged_at) = (None, Instant::now());
        loop {
            let seen = self.poll().await?;
            first_past_end = first_past_end.or(is_past_end(&seen.source_state)?.then_some(seen.checkpoint_id));
            let is_behind = first_past_end.is_none_or(|record| seen.snapshot_set.id < record);
            if !is_behind || !seen.is_running {
                self.has_lagged.set(self.has_lagged.get() || is_behind);
                return Ok(CatchUpOutcome { is_running: seen.is_running, is_behind });
            }
            if logged_at.elapsed() > LOG_INTERVAL {
                if let Some(trouble) = &seen.error {
                    return Err(Error::setup(format!("the pipeline is stuck: {trouble}"))
                        .help("fix that error first, then verify again"));
                }
                tracing::info!("waiting for the pipeline, which is at {}", seen.source_state.position.0);
                logged_at = Instant::now();
            }
            if first_past_end.is_none()
                && self.last_checkpoint_request.get().is_none_or(|then| then.elapsed() > CHECKPOINT_REQUEST_INTERVAL)
            {
                self.last_checkpoint_request.set(Some(Instant::now()));
                // If the user may only read the lake, this fails, and the loop waits for a regular checkpoint.
                let _ = self.journal.request_checkpoint().await;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Whether any call of `catch_up` has returned with the lake still behind the log.
    pub fn has_lagged(&self) -> bool {
        self.has_lagged.get()
    }

    /// Drops the cached state, so that the next poll sees what this process has just committed.
    pub async fn invalidate(&self) {
        *self.cached_state.lock().await = None;
    }
}

pub fn no_checkpoint_yet() -> Error {
    Error::setup("the pipeline has no checkpoint yet").help("let it run first")
}
