//! The metrics that a source updates while it runs, and that the pipeline reports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::{LagTracker, TableWaits};

/// What the unfinished copy of a table is doing.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CopyStage {
    /// All connections for copies are in use.
    Queued,
    /// The copy waits for the end of a [back-off](super::Backoff) pause.
    Paused,
    Reading,
    /// All rows have been read. They are published once a checkpoint passes the log position at which reading ended.
    Finishing,
}

impl CopyStage {
    /// Returns the text that follows "waiting for" in the status, or `None` if the copy is not waiting.
    pub fn waiting_for(self) -> Option<&'static str> {
        match self {
            Self::Queued => Some("a free connection for its copy"),
            Self::Paused => Some("the end of the pause before its next copy"),
            Self::Reading => None,
            Self::Finishing => Some("the checkpoint that publishes its copy"),
        }
    }
}

#[derive(Default)]
pub struct SourceMetrics {
    pub lag: LagTracker,
    copy_stages: Mutex<BTreeMap<String, CopyStage>>,
    dead_letters: AtomicU64,
    replayed_dead_letters: AtomicU64,
    held_log_bytes: Mutex<Option<u64>>,
    holds_much_log: AtomicBool,
    nulled_values: Mutex<BTreeMap<String, u64>>,
    polled_tables: Mutex<BTreeMap<String, String>>,
    stale_tables: Mutex<BTreeSet<String>>,
    pub waits: TableWaits,
}

impl SourceMetrics {
    /// Replaces the stages of all unfinished copies. The keys are the source's `db.table` names.
    pub fn set_copy_stages(&self, stages: BTreeMap<String, CopyStage>) {
        *self.copy_stages.lock().unwrap_or_else(PoisonError::into_inner) = stages;
    }

    pub fn copy_stages(&self) -> BTreeMap<String, CopyStage> {
        self.copy_stages.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_held_log_bytes(&self, bytes: Option<u64>) {
        *self.held_log_bytes.lock().unwrap_or_else(PoisonError::into_inner) = bytes;
    }

    /// The size of the log that the source's server retains only because this pipeline needs it.
    pub fn held_log_bytes(&self) -> Option<u64> {
        *self.held_log_bytes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_holds_much_log(&self, holds_much: bool) {
        self.holds_much_log.store(holds_much, Ordering::Relaxed);
    }

    /// Whether the server retains so much log for this pipeline that each new position should be stored at once.
    pub fn holds_much_log(&self) -> bool {
        self.holds_much_log.load(Ordering::Relaxed)
    }

    /// Counts a dead letter: a message or row that was set aside. Returns whether it is the first in this session, that
    /// is, since the last start or reconnect.
    pub fn count_dead_letter(&self) -> bool {
        self.dead_letters.fetch_add(1, Ordering::Relaxed) == 0
    }

    pub fn dead_letters(&self) -> u64 {
        self.dead_letters.load(Ordering::Relaxed)
    }

    pub fn count_replayed_dead_letters(&self, count: u64) {
        self.replayed_dead_letters.fetch_add(count, Ordering::Relaxed);
    }

    pub fn replayed_dead_letters(&self) -> u64 {
        self.replayed_dead_letters.load(Ordering::Relaxed)
    }

    /// Counts a value that became NULL. Returns whether it is the column's first in this session.
    pub fn count_nulled_value(&self, column: String) -> bool {
        *self.lock_nulled_values().entry(column).and_modify(|count| *count += 1).or_insert(1) == 1
    }

    pub fn nulled_values(&self) -> BTreeMap<String, u64> {
        self.lock_nulled_values().clone()
    }

    /// Replaces the list of tables for which the source's log omits some changes, and returns the previous list.
    /// `remedies` maps each table's name to the statements that would remove or reduce that limitation.
    pub fn set_polled_tables(&self, remedies: BTreeMap<String, String>) -> BTreeMap<String, String> {
        std::mem::replace(&mut self.polled_tables.lock().unwrap_or_else(PoisonError::into_inner), remedies)
    }

    pub fn polled_tables(&self) -> BTreeMap<String, String> {
        self.polled_tables.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Replaces the set of tables that are known to be out of date and are waiting for their next copy.
    pub fn set_stale_tables(&self, tables: BTreeSet<String>) {
        *self.stale_tables.lock().unwrap_or_else(PoisonError::into_inner) = tables;
    }

    pub fn stale_tables(&self) -> BTreeSet<String> {
        self.stale_tables.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Resets the waits and the counts of dead letters and nulled values when a session starts. The counts of earlier
    /// sessions are kept in the checkpoint from which the session resumes.
    pub fn reset(&self) {
        self.set_copy_stages(BTreeMap::new());
        self.dead_letters.store(0, Ordering::Relaxed);
        self.replayed_dead_letters.store(0, Ordering::Relaxed);
        self.lock_nulled_values().clear();
        self.waits.clear_all();
    }

    fn lock_nulled_values(&self) -> MutexGuard<'_, BTreeMap<String, u64>> {
        self.nulled_values.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
