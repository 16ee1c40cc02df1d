//! Decides when a session is *at rest*, and what it then leaves out to save requests to an object store.
//!
//! A session is at rest while the source sends no changes, even if its position moves because other databases of the
//! server are written. The session then polls its journal less often, and stores the position only now and then.
//! Neither affects the data: a fenced process cannot commit however late it learns of that, and the source may discard
//! its log only up to a stored position.

use std::time::Duration;

use tokio::time::Instant;

use super::Progress;

/// How long after the source's last message a session may come to rest.
const QUIET_TIME: Duration = Duration::from_secs(10);
/// The same after a command has asked for a checkpoint. It is longer, because the command is likely to ask again.
const QUIET_TIME_AFTER_REQUEST: Duration = Duration::from_secs(60);
const JOURNAL_POLL_INTERVAL: Duration = Duration::from_secs(20);
/// How often a session at rest stores a position that has moved.
const RECORD_INTERVAL: Duration = Duration::from_secs(180);

pub(super) struct Rest {
    progress: Progress,
    /// The earliest time at which the session may come to rest. `None` if it never may.
    allowed_from: Option<Instant>,
    /// Whether the next checkpoint has to be stored, even if only the source's state has changed.
    needs_record: bool,
    /// When the journal is polled next. `None` unless the session is at rest.
    next_poll: Option<Instant>,
}

impl Rest {
    pub fn new(is_allowed: bool, progress: &Progress) -> Self {
        progress.set_at_rest(false);
        let allowed_from = is_allowed.then(|| Instant::now() + QUIET_TIME);
        Self { progress: progress.clone(), allowed_from, needs_record: true, next_poll: None }
    }

    /// While this is true, the sink has nothing uncommitted.
    pub fn is_at_rest(&self) -> bool {
        self.next_poll.is_some()
    }

    pub fn note_message(&mut self) {
        self.end_for(QUIET_TIME);
    }

    pub fn note_checkpoint_request(&mut self) {
        self.end_for(QUIET_TIME_AFTER_REQUEST);
    }

    /// Makes the session store all of its remaining checkpoints.
    pub fn note_last_barrier(&mut self) {
        self.allowed_from = None;
        self.set_at_rest(false);
    }

    /// Notes a checkpoint that is about to be stored, and returns whether its record may be left out. `is_quiet` says
    /// that only the source's state differs from the newest record, whose age is `record_age`.
    pub fn may_skip_record(&mut self, is_quiet: bool, record_age: Duration) -> bool {
        let needs_record = std::mem::take(&mut self.needs_record);
        self.set_at_rest(is_quiet && !needs_record && self.allowed_from.is_some_and(|time| time <= Instant::now()));
        self.is_at_rest() && record_age < RECORD_INTERVAL && !self.progress.source_metrics.holds_much_log()
    }

    /// Returns whether a poll of the journal is due, and then counts it as done. Unless the session is at rest, every
    /// poll is due.
    pub fn take_due_poll(&mut self) -> bool {
        let Some(next_poll) = &mut self.next_poll else { return true };
        let is_due = *next_poll <= Instant::now();
        if is_due {
            *next_poll = Instant::now() + JOURNAL_POLL_INTERVAL;
        }
        is_due
    }

    fn end_for(&mut self, quiet_time: Duration) {
        self.needs_record = true;
        self.allowed_from = self.allowed_from.map(|time| time.max(Instant::now() + quiet_time));
        self.set_at_rest(false);
    }

    fn set_at_rest(&mut self, is_at_rest: bool) {
        if is_at_rest != self.is_at_rest() {
            self.next_poll = is_at_rest.then(Instant::now);
            self.progress.set_at_rest(is_at_rest);
        }
    }
}
