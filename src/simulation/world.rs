//! What all processes of a simulation share: the random generator, the clock, the files, the database, and the history
//! of events. After a run, the [audit](super::audit) replays that history and checks inlet's guarantees against it.

use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use object_store::path::Path;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

use super::database::Database;
use super::store::Files;
use crate::changelog::TableId;
use crate::environment::{Environment, Millis};

/// The time at which the simulated clock starts: 2100-01-01.
const START_MILLIS: i64 = 4_102_444_800_000;

pub enum Effect {
    Wrote(Path, Bytes),
    Deleted(Path),
    /// A pipeline has acknowledged this position, so the database may purge its log up to it.
    Acknowledged(usize),
    /// A pipeline has connected to the database.
    Connected,
    /// A pipeline has asked its source for a new copy of a table.
    CopyRequested {
        table: TableId,
        reason: String,
    },
    /// A copy has read the chunk that starts after this key or, in a table without a key, after this many rows.
    ChunkRead {
        after: Option<i64>,
    },
    /// A note for a person who reads the history. The audit ignores it.
    Note(String),
    /// A violated guarantee that an actor has detected itself, without the audit.
    Violation(String),
}

pub struct Event {
    pub time: Millis,
    pub actor: String,
    pub effect: Effect,
}

impl Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ms, {}: ", self.time.0 - START_MILLIS, self.actor)?;
        match &self.effect {
            Effect::Wrote(path, _) => write!(f, "wrote {path}"),
            Effect::Deleted(path) => write!(f, "deleted {path}"),
            Effect::Acknowledged(position) => write!(f, "acknowledged {position}"),
            Effect::Connected => f.write_str("connected"),
            Effect::CopyRequested { table, reason } => write!(f, "asked for a copy of {table}: {reason}"),
            Effect::ChunkRead { after } => write!(f, "read the chunk after {after:?}"),
            Effect::Note(text) | Effect::Violation(text) => f.write_str(text),
        }
    }
}

pub struct World {
    pub files: Files,
    pub database: Database,
    random: Mutex<StdRng>,
    started_at: Instant,
    history: Mutex<Vec<Event>>,
    /// How many of 10,000 calls get a fault.
    fault_rate: AtomicU32,
}

impl World {
    pub fn new(seed: u64) -> Arc<Self> {
        let (files, database, history, fault_rate) = Default::default();
        let random = Mutex::new(StdRng::seed_from_u64(seed));
        Arc::new(Self { files, database, random, started_at: Instant::now(), history, fault_rate })
    }

    pub fn random(&self) -> MutexGuard<'_, StdRng> {
        self.random.lock().unwrap()
    }

    pub fn random_below(&self, bound: usize) -> usize {
        self.random().random_range(0..bound)
    }

    pub fn random_choice<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.random_below(choices.len())]
    }

    pub fn random_millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random().random_range(range))
    }

    pub fn now(&self) -> Millis {
        Millis(START_MILLIS + self.started_at.elapsed().as_millis() as i64)
    }

    /// Creates the environment of one machine, whose clock is off by up to half a second.
    pub fn env(&self) -> Environment {
        let (began, start) = (self.started_at, START_MILLIS - 500 + self.random_below(1000) as i64);
        Environment::new(
            move || Millis(start + began.elapsed().as_millis() as i64),
            StdRng::from_rng(&mut *self.random()),
        )
    }

    pub fn set_fault_rate(&self, of_10_000: u32) {
        self.fault_rate.store(of_10_000, Relaxed);
    }

    /// Decides whether a call gets a fault. The probability is `weight` times the fault rate.
    pub fn draw_fault(&self, weight: u32) -> bool {
        self.random().random_range(0..10_000) < weight * self.fault_rate.load(Relaxed)
    }

    pub fn record(&self, actor: &str, effect: Effect) {
        self.history.lock().unwrap().push(Event { time: self.now(), actor: actor.into(), effect });
    }

    pub fn has_event(&self, is_wanted: impl Fn(&Effect) -> bool) -> bool {
        self.history.lock().unwrap().iter().any(|event| is_wanted(&event.effect))
    }

    pub fn take_history(&self) -> Vec<Event> {
        std::mem::take(&mut self.history.lock().unwrap())
    }
}
