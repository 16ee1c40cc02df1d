//! Tracks the time up to which readers of the sink see all of the source's changes. The lag is the age of that time.
//!
//! The time advances only when the source shows how far it has read, and when a checkpoint has been committed. So the
//! lag grows by itself during a stall, and no code has to notice the stall or know its cause.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::environment::Millis;

#[derive(Default)]
pub struct LagTracker(Mutex<Times>);

#[derive(Default)]
struct Times {
    /// The source has read every change that was committed before this time.
    read_up_to: Option<Millis>,
    /// The time of the first change that the source has read since its last barrier.
    first_since_barrier: Option<Millis>,
    /// What `first_since_barrier` was at each barrier whose checkpoint is not committed yet, oldest first.
    uncommitted_barriers: VecDeque<Option<Millis>>,
}

impl Times {
    /// The time up to which readers will see all changes, once the given number of further `checkpoints` are committed.
    fn complete_after(&self, checkpoints: usize) -> Option<Millis> {
        let uncommitted = self.uncommitted_barriers.iter().skip(checkpoints).find_map(|first| *first);
        uncommitted.or(self.first_since_barrier).or(self.read_up_to)
    }
}

impl LagTracker {
    /// Notes that the source has read every change from before `time`. An idle source should call this about once a
    /// second, but only on evidence from its server: a silent link looks like an idle one.
    pub fn set_read_up_to(&self, time: Millis) {
        self.lock().read_up_to = Some(time);
    }

    /// Like [`Self::set_read_up_to`], for a source that may have reported a later time already.
    pub fn advance_read_up_to(&self, time: Millis) {
        let mut times = self.lock();
        times.read_up_to = times.read_up_to.max(Some(time));
    }

    /// Notes that the source has read a change whose time it does not know. The change counts as no older than the last
    /// [`Self::set_read_up_to`]. One call between two barriers is enough.
    pub fn note_change(&self) {
        let mut times = self.lock();
        times.first_since_barrier = times.first_since_barrier.or(times.read_up_to);
    }

    /// Notes that the source has read a transaction from a log that is in commit order. `committed` comes from the
    /// server's clock, which may be ahead of `now`.
    pub fn note_commit(&self, committed: Millis, now: Millis) {
        let (mut times, committed) = (self.lock(), committed.min(now));
        times.read_up_to = Some(committed);
        times.first_since_barrier.get_or_insert(committed);
    }

    pub(super) fn note_barrier(&self) {
        let mut times = self.lock();
        let first = times.first_since_barrier.take();
        times.uncommitted_barriers.push_back(first);
    }

    /// Notes that the checkpoint at the oldest barrier has been committed.
    pub fn note_checkpoint(&self) {
        self.lock().uncommitted_barriers.pop_front();
    }

    /// Forgets the changes that were read and not committed, because a new session reads them again. The first session
    /// of a process starts from `initial`.
    pub fn restart(&self, initial: Millis) {
        let mut times = self.lock();
        *times = Times { read_up_to: times.complete_after(0).or(Some(initial)), ..Times::default() };
    }

    /// Readers see every change that was committed before this time. `None` until the first session starts.
    pub fn complete_as_of(&self) -> Option<Millis> {
        self.lock().complete_after(0)
    }

    /// What [`Self::complete_as_of`] will be once the checkpoint that is being taken has been committed.
    pub fn complete_after_checkpoint(&self) -> Option<Millis> {
        self.lock().complete_after(1)
    }

    fn lock(&self) -> MutexGuard<'_, Times> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_stays_at_the_oldest_change_that_no_checkpoint_has_committed() {
        let lag = LagTracker::default();
        lag.restart(Millis(1));
        lag.set_read_up_to(Millis(10));
        assert_eq!(lag.complete_as_of(), Some(Millis(10)));

        lag.note_commit(Millis(11), Millis(12));
        lag.note_commit(Millis(13), Millis(14));
        lag.note_barrier();
        lag.set_read_up_to(Millis(20));
        lag.note_change();
        lag.set_read_up_to(Millis(30));
        assert_eq!([lag.complete_as_of(), lag.complete_after_checkpoint()], [11, 20].map(|time| Some(Millis(time))));
        lag.note_checkpoint();
        assert_eq!(lag.complete_as_of(), Some(Millis(20)));
        lag.note_barrier();
        lag.note_checkpoint();
        assert_eq!(lag.complete_as_of(), Some(Millis(30)));
    }

    #[test]
    fn a_new_session_goes_back_to_what_was_committed() {
        let lag = LagTracker::default();
        lag.restart(Millis(1));
        lag.note_commit(Millis(99), Millis(5));
        lag.note_barrier();
        lag.set_read_up_to(Millis(20));
        lag.restart(Millis(30));
        assert_eq!([lag.complete_as_of(), lag.complete_after_checkpoint()], [Some(Millis(5)); 2]);
    }
}
