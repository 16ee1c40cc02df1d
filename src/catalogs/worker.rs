//! The background tasks that keep one catalog current, and store how far it is behind.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::queue::Queue;
use super::registrar::Registrar;
use crate::changelog::TableId;
use crate::connector::CatalogState;
use crate::environment::Environment;
use crate::error::{Kind, Result};

const MAX_CONCURRENT_UPDATES: usize = 4;
/// How often one entry is compared with what was stored, to notice that a catalog has lost entries.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// A catalog that works, and is behind by less than this, is stored as current. So a catalog that keeps up costs no
/// writes of its state.
const MIN_STORED_LAG: Duration = Duration::from_secs(2);

pub struct Worker {
    registrar: Registrar,
    pipeline: String,
    env: Environment,
    queue: Mutex<Queue>,
    changed: Notify,
    /// Counts the requests to try all tables at once, and the requests that have been carried out.
    requested_rounds: watch::Sender<u64>,
    finished_rounds: watch::Sender<u64>,
    /// The state that this process has stored last.
    stored_state: tokio::sync::Mutex<Option<CatalogState>>,
}

impl Worker {
    pub fn new(registrar: Registrar, queue: Queue, pipeline: &str, env: &Environment) -> Arc<Self> {
        Arc::new(Self {
            registrar,
            pipeline: pipeline.to_owned(),
            env: env.clone(),
            queue: Mutex::new(queue),
            changed: Notify::new(),
            requested_rounds: watch::Sender::new(0),
            finished_rounds: watch::Sender::new(0),
            stored_state: tokio::sync::Mutex::default(),
        })
    }

    pub fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wake(&self) {
        self.changed.notify_one();
    }

    pub async fn keep_current(&self) {
        let (mut requests, mut next_probe) = (self.requested_rounds.subscribe(), Instant::now() + PROBE_INTERVAL);
        loop {
            let request = *requests.borrow_and_update();
            let is_requested = request > *self.finished_rounds.borrow();
            let due = self.queue().due_tables(is_requested);
            let is_idle = due.is_empty();
            if !is_idle {
                self.update_tables(due).await;
            }
            self.finished_rounds.send_replace(request);
            let has_outage = self.queue().outage_pause().is_some();
            // An outage that a probe has found can only be ended by another probe.
            if (has_outage && is_idle) || (!has_outage && next_probe <= Instant::now()) {
                next_probe = Instant::now() + PROBE_INTERVAL;
                tokio::select! {
                    () = self.probe() => {}
                    _ = requests.changed() => continue,
                }
            }
            let (pause, next_retry) = {
                let queue = self.queue();
                (queue.outage_pause(), queue.next_retry())
            };
            let next_work = next_retry.map_or(next_probe, |retry| retry.min(next_probe));
            tokio::select! {
                _ = requests.changed() => {}
                () = self.changed.notified(), if pause.is_none() => {}
                () = sleep_until(pause.map_or(next_work, |pause| Instant::now() + pause)) => {}
            }
        }
    }

    /// Gives up as soon as the catalog cannot be reached.
    async fn update_tables(&self, tables: Vec<TableId>) {
        let mut updates = stream::iter(tables).map(|id| self.update_table(id)).buffer_unordered(MAX_CONCURRENT_UPDATES);
        while let Some(is_reachable) = updates.next().await {
            if !is_reachable {
                return;
            }
        }
        self.queue().note_answers();
    }

    async fn update_table(&self, id: TableId) -> bool {
        let Some((target, mut registration)) = self.queue().begin_update(&id) else { return true };
        let outcome = self.registrar.update(&target, &mut registration).await;
        self.queue().end_update(&id, registration, outcome)
    }

    /// If one entry is not as it was stored, others may not be either, so all are then updated.
    async fn probe(&self) {
        let next = self.queue().next_to_probe();
        let is_intact = match next {
            Some((id, version)) => self.registrar.stored_version(&id).await.map(|stored| stored == Some(version)),
            None => Ok(true),
        };
        let mut queue = self.queue();
        match is_intact {
            Err(error) if error.kind() == Kind::Unreachable => queue.note_outage(&error),
            Ok(true) => queue.note_answers(),
            Ok(false) | Err(_) => {
                queue.note_change_of_all(self.env.now());
                self.wake();
            }
        }
    }

    /// Waits until each table that is behind has been tried once more, or the catalog has been found unreachable.
    pub async fn try_all_now(&self) {
        self.requested_rounds.send_modify(|count| *count += 1);
        let request = *self.requested_rounds.borrow();
        // The wait cannot fail, because `self` has the sender.
        let _ = self.finished_rounds.subscribe().wait_for(|finished| *finished >= request).await;
    }

    pub async fn keep_reporting(&self) {
        loop {
            sleep(REPORT_INTERVAL).await;
            let (mut state, has_tables) = {
                let queue = self.queue();
                (queue.state(), queue.has_tables())
            };
            // Until the sink has named its tables, the state of the earlier run is the better one.
            if !has_tables && self.stored_state.lock().await.is_none() {
                continue;
            }
            let is_brief = state.behind_since.is_some_and(|since| self.env.now().since(since) < MIN_STORED_LAG);
            if is_brief && state.outage.is_none() && state.refused_tables.is_empty() {
                (state.behind_since, state.tables_behind) = (None, 0);
            }
            // If the lake cannot be written, the pipeline finds that out too, and reports it.
            let _ = self.store_state(state).await;
        }
    }

    pub async fn store_state(&self, state: CatalogState) -> Result<()> {
        let mut stored = self.stored_state.lock().await;
        if self.queue().is_handed_over {
            *stored = None;
        } else if stored.as_ref() != Some(&state) {
            self.registrar.folder.write_state(&self.pipeline, &state).await?;
            *stored = Some(state);
        }
        Ok(())
    }
}
