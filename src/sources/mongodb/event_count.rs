//! Counts the events of the latest cluster time.
//!
//! A resume token contains the `_id` of its event's document. If the user has chosen to hide `_id`, the token must not
//! be stored. A checkpoint then keeps the cluster time and this count instead. The next run starts at that time and
//! skips that many events.

use super::stream::ResumePoint;
use super::time::ClusterTime;

pub struct EventCount {
    time: ClusterTime,
    applied: usize,
    left_to_skip: usize,
}

impl EventCount {
    pub fn starting_at(resume: &ResumePoint) -> Self {
        let applied = resume.applied_events.unwrap_or(0);
        Self { time: resume.time, applied, left_to_skip: applied }
    }

    /// Counts an event. Returns false for one that an earlier run has applied.
    pub fn count_if_new(&mut self, time: ClusterTime) -> bool {
        if time != self.time {
            *self = Self { time, applied: 0, left_to_skip: 0 };
        }
        let is_new = self.left_to_skip == 0;
        match is_new {
            true => self.applied += 1,
            false => self.left_to_skip -= 1,
        }
        is_new
    }

    pub fn applied_at(&self, time: ClusterTime) -> usize {
        if time == self.time { self.applied } else { 0 }
    }
}
