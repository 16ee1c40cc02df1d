//! The state of one polled table (see `polling.rs`): the checksum of its rows in the lake, and when it is next checked
//! or copied.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::check_round::CheckOutcome;
use super::checksum::{Checksum, ChecksumScan};

/// After a check, a busy table is not checked again for this many times as long as the check took. The same factor
/// applies to the pause after copying the tables that routes merge into one.
const BUSY_PAUSE_FACTOR: u32 = 4;
/// After migrations have interrupted this many checks in a row, the table is copied instead, because a copy can resume
/// after an interruption.
const MAX_INTERRUPTIONS: u32 = 3;

/// The shared cell in which a copy job stores its checksum and its duration.
pub type CopyResult = Arc<OnceLock<ChecksumScan>>;

#[derive(Default)]
pub struct PolledTable {
    pub copy_result: CopyResult,
    pub was_copied_in_this_run: bool,
    /// Whether the source is known to have changed in a way that the lake lacks.
    pub is_stale: bool,
    /// A number that changes when the server's statistics show a change that the log lacks.
    pub activity_counter: u64,
    /// The value of `activity_counter` when the last check began.
    activity_at_last_check: u64,
    /// The end of the table's pause, if it was copied together with others.
    paused_until: Option<Instant>,
    /// The change of the checksum that the logged rows have caused since the copy.
    logged_delta: Checksum,
    last_check: Option<ChecksumScan>,
    /// How many checks have been interrupted since a check last completed.
    interruptions: u32,
}

impl PolledTable {
    /// Restores a table from the checksum that a checkpoint has stored.
    pub fn restored(checksum: Checksum) -> Self {
        let copy = ChecksumScan { checksum, duration: Duration::ZERO, ended_at: Instant::now() };
        Self { copy_result: Arc::new(copy.into()), ..Self::default() }
    }

    pub fn stale() -> Self {
        Self { is_stale: true, ..Self::default() }
    }

    pub fn being_copied() -> Self {
        Self { was_copied_in_this_run: true, ..Self::default() }
    }

    /// The checksum of the rows in the lake. `None` during a copy, and for a stale table.
    pub fn checksum(&self) -> Option<Checksum> {
        self.copy_result.get().filter(|_| !self.is_stale).map(|copy| copy.checksum + self.logged_delta)
    }

    pub fn add_to_checksum(&mut self, difference: Checksum) {
        self.logged_delta = self.logged_delta + difference;
    }

    pub fn truncate(&mut self) {
        self.logged_delta = Checksum::default() - self.copy_result.get().map(|copy| copy.checksum).unwrap_or_default();
    }

    /// Starts the pause that follows a group of copies. `took` is how long the copies took together.
    pub fn start_pause(&mut self, took: Duration) {
        self.paused_until = Some(Instant::now() + took * BUSY_PAUSE_FACTOR);
    }

    pub fn is_pause_over(&self) -> bool {
        self.copy_result.get().is_some() && self.paused_until.is_none_or(|end| end <= Instant::now())
    }

    /// Whether the pause since the last check or copy is over. `quiet_pause` replaces [`BUSY_PAUSE_FACTOR`] if the
    /// statistics show no change since the last check.
    pub fn is_due_for_check(&self, quiet_pause: u32) -> bool {
        let is_quiet = self.last_check.is_some() && self.activity_counter == self.activity_at_last_check;
        let pause = if is_quiet { quiet_pause } else { BUSY_PAUSE_FACTOR };
        self.last_check
            .as_ref()
            .or(self.copy_result.get())
            .is_some_and(|last| last.ended_at.elapsed() >= last.duration * pause)
    }

    pub fn last_check_duration(&self) -> Option<Duration> {
        self.last_check.map(|check| check.duration)
    }

    pub fn begin_check(&mut self) {
        self.activity_at_last_check = self.activity_counter;
    }

    /// Marks the table as stale, unless the check has found the `expected` checksum or can be retried. `is_last_round`
    /// means that the run ends by itself (`--once`), so that no later check would retry it.
    pub fn end_check(&mut self, check: CheckOutcome, expected: Checksum, is_last_round: bool) {
        (self.last_check, self.interruptions) = match check {
            CheckOutcome::Scanned(scan) => (Some(scan), 0),
            CheckOutcome::Failed | CheckOutcome::Interrupted => (None, self.interruptions + 1),
        };
        self.is_stale |= match check {
            CheckOutcome::Scanned(scan) => scan.checksum != expected,
            CheckOutcome::Failed => true,
            CheckOutcome::Interrupted => is_last_round || self.interruptions >= MAX_INTERRUPTIONS,
        };
    }
}
