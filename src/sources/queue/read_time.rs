//! Tracks the time up to which a partition has been read. The pipeline's lag is computed from that time.
//!
//! A partition that delivers nothing may be idle or unreachable, and a producer can give a message any timestamp. So
//! the source regularly asks the brokers for each partition's end position. Once it has read up to that position, it
//! has every message that was written before it asked. Until then, the messages' timestamps serve as an estimate.

use std::time::Duration;

use crate::environment::Millis;

/// How often a source asks the brokers where its partitions end.
pub const END_PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub struct ReadTime<Position> {
    read_up_to: Option<Millis>,
    /// An end position that the source has not reached yet, and the time at which the brokers were asked for it.
    target: Option<(Position, Millis)>,
}

impl<Position> Default for ReadTime<Position> {
    fn default() -> Self {
        Self { read_up_to: None, target: None }
    }
}

impl<Position: Ord> ReadTime<Position> {
    /// Records the partition's end position. An earlier target that has not been reached is kept, unless `end` is not
    /// beyond it.
    pub fn note_end(&mut self, end: Position, asked_at: Millis) {
        if self.target.as_ref().is_none_or(|(target, _)| end <= *target) {
            self.target = Some((end, asked_at));
        }
    }

    /// Returns the time up to which the partition has been read, if that is known. The source has read up to
    /// `position`, and its last message had the timestamp `last_message`.
    pub fn advance(&mut self, position: &Position, last_message: Option<Millis>) -> Option<Millis> {
        let reached = match self.target.take_if(|(target, _)| *position >= *target) {
            Some((_, asked_at)) => Some(asked_at),
            None => self.target.as_ref().zip(last_message).map(|((_, asked_at), time)| time.min(*asked_at)),
        };
        self.read_up_to = self.read_up_to.max(reached);
        self.read_up_to
    }
}

/// The time up to which all partitions have been read, if it is known for each. It is `now` if there are none.
pub fn earliest_read_time(partitions: impl Iterator<Item = Option<Millis>>, now: Millis) -> Option<Millis> {
    partitions.fold(Some(now), Ord::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_count_only_on_the_way_to_a_known_end() {
        let mut time = ReadTime::default();
        assert_eq!(time.advance(&0, Some(Millis(5))), None);
        time.note_end(10, Millis(100));
        time.note_end(20, Millis(200));
        assert_eq!(time.advance(&3, Some(Millis(7))), Some(Millis(7)));
        assert_eq!(time.advance(&4, Some(Millis(999))), Some(Millis(100)));
        assert_eq!(time.advance(&10, Some(Millis(999))), Some(Millis(100)));
        assert_eq!(time.advance(&20, Some(Millis(999))), Some(Millis(100)));
        time.note_end(20, Millis(300));
        assert_eq!(time.advance(&20, Some(Millis(1))), Some(Millis(300)));
    }
}
