//! One simulated process. A fault may be injected into any of its calls to the store or the database.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::database::Database;
use super::store::Store;
use super::world::{Effect, World};
use crate::changelog::TableId;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::Folder;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Refusal,
    LostReply,
    /// The caller gives up, and the request takes effect afterwards.
    LateEffect,
    Stall,
    CrashBefore,
    CrashAfter,
    /// The whole process freezes, as under SIGSTOP or in a paused virtual machine.
    FreezeBefore,
    FreezeAfter,
}

use Fault::*;

const FAULTS: [Fault; 8] = [Refusal, LostReply, LateEffect, Stall, CrashBefore, CrashAfter, FreezeBefore, FreezeAfter];

#[derive(Clone)]
pub struct Process {
    pub(super) world: Arc<World>,
    pub env: Environment,
    pub(super) has_frozen: CancellationToken,
    name: Arc<str>,
    crashed: CancellationToken,
    /// The time at which a frozen process resumes.
    frozen_until: Arc<Mutex<Instant>>,
    store_requests: Arc<AtomicU32>,
}

impl Process {
    pub(super) fn new(world: &Arc<World>, name: String) -> Self {
        let (has_frozen, crashed, store_requests) = Default::default();
        let frozen_until = Arc::new(Mutex::new(Instant::now()));
        Self {
            world: world.clone(),
            env: world.env(),
            has_frozen,
            name: name.into(),
            crashed,
            frozen_until,
            store_requests,
        }
    }

    pub fn database(&self) -> &Database {
        &self.world.database
    }

    pub(super) fn warehouse(&self) -> Folder {
        Folder::from_store(Store::for_process(self))
    }

    pub(super) fn record(&self, effect: Effect) {
        self.world.record(&self.name, effect);
    }

    pub(super) fn report_violation(&self, violation: String) {
        self.record(Effect::Violation(violation));
    }

    pub fn note_connection(&self) {
        self.record(Effect::Connected);
    }

    pub fn note_chunk(&self, after: Option<i64>) {
        self.record(Effect::ChunkRead { after });
    }

    pub fn note_copy_request(&self, table: &TableId, reason: &str) {
        self.record(Effect::CopyRequested { table: table.clone(), reason: reason.into() });
    }

    pub async fn acknowledge(&self, position: usize) -> Result<()> {
        let acknowledge = move |process: &Self| {
            process.database().purge_before(position);
            process.record(Effect::Acknowledged(position));
        };
        self.call(1, acknowledge).await
    }

    /// Runs the process's work. Returns `None` if the process has crashed.
    pub(super) async fn run(&self, work: impl Future<Output = Result<()>>) -> Option<Result<()>> {
        let outcome = self.crashed.run_until_cancelled(Box::pin(work)).await;
        self.crashed.cancel();
        if let Some(outcome) = &outcome {
            self.record(Effect::Note(
                outcome.as_ref().map_or_else(|error| format!("failed: {error}"), |()| "ended".into()),
            ));
        }
        outcome
    }

    pub(super) fn store_requests(&self) -> u32 {
        self.store_requests.load(Relaxed)
    }

    /// Like [`Self::call`], for a request to the object store.
    pub(super) async fn call_store<T>(
        &self,
        weight: u32,
        effect: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T> {
        self.store_requests.fetch_add(1, Relaxed);
        self.call(weight, effect).await
    }

    /// Simulates a request to a server. The probability of a fault is `weight` times the world's fault rate.
    pub async fn call<T>(&self, weight: u32, effect: impl FnOnce(&Self) -> T + Send + 'static) -> Result<T> {
        let world = &self.world;
        sleep(world.random_millis(1..8)).await;
        self.wait_until_running().await;
        let fault = world.draw_fault(weight).then(|| world.random_choice(&FAULTS));
        let Some(fault) = fault else { return Ok(effect(self)) };
        self.record(Effect::Note(format!("{fault:?}")));
        let failure = Err(Error::unreachable("a simulated fault"));
        match fault {
            Refusal => return failure,
            LateEffect => {
                let (process, delay) = (self.clone(), sleep(world.random_millis(1..3000)));
                tokio::spawn(async move {
                    delay.await;
                    effect(&process);
                });
                return failure;
            }
            Stall => sleep(world.random_millis(100..8000)).await,
            CrashBefore => self.crashed.cancel(),
            FreezeBefore => self.freeze(),
            LostReply | CrashAfter | FreezeAfter => {}
        }
        self.wait_until_running().await;
        let reply = effect(self);
        match fault {
            LostReply => return failure,
            CrashAfter => self.crashed.cancel(),
            FreezeAfter => self.freeze(),
            _ => {}
        }
        self.wait_until_running().await;
        Ok(reply)
    }

    fn freeze(&self) {
        *self.frozen_until.lock().unwrap() = Instant::now() + self.world.random_millis(1000..40_000);
        self.has_frozen.cancel();
    }

    async fn wait_until_running(&self) {
        loop {
            let thaws = *self.frozen_until.lock().unwrap();
            if self.crashed.is_cancelled() {
                return std::future::pending().await;
            } else if thaws <= Instant::now() {
                return;
            }
            sleep_until(thaws).await;
        }
    }
}
