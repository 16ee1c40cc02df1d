//! The state of one polled table: the checksum of its rows in the lake, and when it is next checked or copied.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::check_round::Check;
use super::checksum::{Checksum, Scan};

/// After a check, a busy table is not checked again for this many times as long as the check took. The same factor
/// applies to the pause after copying the tables that routes merge into one.
const BUSY_PAUSE: u32 = 4;
/// After migrations have interrupted this many checks in a row, the table is copied instead, because a copy can resume
/// after an interruption.
const MOST_INTERRUPTIONS: u32 = 3;

/// The shared cell in which a copy job stores its checksum and its duration.
pub type CopyResult = Arc<OnceLock<Scan>>;

#[derive(Default)]
pub struct PolledTable {
    pub copy: CopyResult,
    pub was_copied_in_this_run: bool,
    /// Whether the source is known to have changed in a way that the lake lacks.
    pub is_stale: bool,
    /// A number that changes when the server's statistics show a change that the log lacks.
    pub activity: u64,
    /// The value of `activity` when the last check began.
    checked_activity: u64,
    /// The end of the table's pause, if it was copied together with others.
    rests_until: Option<Instant>,
    /// The change of the checksum that the logged rows have caused since the copy.
    logged: Checksum,
    last_check: Option<Scan>,
    /// How many checks have been interrupted since a check last completed.
    interruptions: u32,
}

impl PolledTable {
    /// Restores a table from the checksum that a checkpoint has stored.
    pub fn restored(checksum: Checksum) -> Self {
        let copy = Scan { checksum, took: Duration::ZERO, ended: Instant::now() };
        Self { copy: Arc::new(copy.into()), ..Self::default() }
    }

    pub fn stale() -> Self {
        Self { is_stale: true, ..Self::default() }
    }

    pub fn being_copied() -> Self {
        Self { was_copied_in_this_run: true, ..Self::default() }
    }

    /// The checksum of the rows in the lake. `None` during a copy, and for a stale table.
    pub fn checksum(&self) -> Option<Checksum> {
        self.copy.get().filter(|_| !self.is_stale).map(|copy| copy.checksum + self.logged)
    }

    pub fn add(&mut self, difference: Checksum) {
        self.logged = self.logged + difference;
    }

    pub fn truncate(&mut self) {
        self.logged = Checksum::default() - self.copy.get().map(|copy| copy.checksum).unwrap_or_default();
    }

    /// Starts the pause that follows a group of copies. `took` is how long the copies took together.
    pub fn rest_after(&mut self, took: Duration) {
        self.rests_until = Some(Instant::now() + took * BUSY_PAUSE);
    }

    pub fn has_rested(&self) -> bool {
        self.copy.get().is_some() && self.rests_until.is_none_or(|end| end <= Instant::now())
    }

    /// Whether the pause since the last check or copy is over. `quiet_pause` replaces [`BUSY_PAUSE`] if the statistics
    /// show no change since the last check.
    pub fn is_due_for_check(&self, quiet_pause: u32) -> bool {
        let is_quiet = self.last_check.is_some() && self.activity == self.checked_activity;
        let pause = if is_quiet { quiet_pause } else { BUSY_PAUSE };
        self.last_check.as_ref().or(self.copy.get()).is_some_and(|last| last.ended.elapsed() >= last.took * pause)
    }

    pub fn last_check_took(&self) -> Option<Duration> {
        self.last_check.map(|check| check.took)
    }

    pub fn begin_check(&mut self) {
        self.checked_activity = self.activity;
    }

    /// Marks the table as stale, unless the check has found the `expected` checksum or can be retried.
    pub fn end_check(&mut self, check: Check, expected: Checksum, is_last_round: bool) {
        (self.last_check, self.interruptions) = match check {
            Check::Scanned(scan) => (Some(scan), 0),
            Check::Failed | Check::Interrupted => (None, self.interruptions + 1),
        };
        self.is_stale |= match check {
            Check::Scanned(scan) => scan.checksum != expected,
            Check::Failed => true,
            Check::Interrupted => is_last_round || self.interruptions >= MOST_INTERRUPTIONS,
        };
    }
}
