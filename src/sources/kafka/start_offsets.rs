//! Finds the offset at which to start reading each partition, and checks that the partition still has that offset.

use std::fmt::{self, Display};

use rdkafka::Offset;
use serde::{Deserialize, Serialize};

use super::brokers::{Brokers, PartitionId};
use crate::error::{Error, Result};
use crate::sources::queue::{Cursors, QueueConfig, ReadTime, StartupMode};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub next: i64,
    /// The last message that was read. The source reads it again after a restart, to tell a topic that was deleted and
    /// recreated from one that has only grown.
    pub last_message: Option<MessageMarker>,
}

/// Identifies a message by its offset and timestamp, so that the source notices a different message at that offset.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct MessageMarker {
    pub offset: i64,
    pub time: Option<i64>,
}

impl Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.next.fmt(f)
    }
}

pub struct PartitionProgress {
    pub cursor: Cursor,
    /// The Kafka consumer's fetch position. After a restart it is behind `cursor.next` until the last message has been
    /// read again.
    pub fetch_position: i64,
    /// The end offset of the partition's committed messages at the time the source discovered the partition. The
    /// partition has caught up once `fetch_position` reaches this offset.
    pub end_offset: i64,
    pub read_time: ReadTime<i64>,
}

/// Returns the starting position of each partition in `ids`. A saved cursor takes precedence over `startup`. An offset
/// outside the partition's current range is an error, unless `scan.lost-position` allows the gap.
pub fn find(
    brokers: &Brokers,
    ids: &[PartitionId],
    saved: &Cursors<Cursor>,
    startup: &StartupMode,
    config: &QueueConfig,
) -> Result<Vec<PartitionProgress>> {
    let (firsts, ends) = (brokers.offsets_at(ids, Offset::Beginning)?, brokers.offsets_at(ids, Offset::End)?);
    let looked_up = match startup {
        StartupMode::Timestamp(time) => brokers.offsets_at(ids, Offset::Offset(time.0))?,
        StartupMode::GroupOffsets => brokers.committed_offsets(ids)?,
        _ => vec![None; ids.len()],
    };
    let mut partitions = Vec::new();
    for (nth, (topic, number)) in ids.iter().enumerate() {
        let leaderless =
            || Error::unreachable(format!("{topic}, partition {number}, has no leader")).help("check the brokers");
        let (first, end) = firsts[nth].zip(ends[nth]).ok_or_else(leaderless)?;
        let next = match startup {
            StartupMode::Earliest => first,
            StartupMode::Latest => end,
            StartupMode::Timestamp(_) => looked_up[nth].map_or(end, |offset| offset.min(end)),
            StartupMode::GroupOffsets => looked_up[nth].unwrap_or(first),
            StartupMode::SpecificOffsets(given) => {
                let matching = given.iter().find(|given| {
                    given.partition == *number && given.topic.as_ref().is_none_or(|named| named == topic)
                });
                matching.map_or(first, |given| given.offset)
            }
        };
        let mut cursor = saved
            .get(topic)
            .and_then(|of_topic| of_topic.get(number))
            .copied()
            .unwrap_or(Cursor { next, last_message: None });
        let loss = match cursor.next {
            next if next < first => {
                Some(format!("the next offset is {next}, and retention has removed all before {first}"))
            }
            next if next > end => Some(format!(
                "the next offset is {next}, but the partition ends at {end}, so the topic may have been recreated"
            )),
            _ => None,
        };
        if let Some(cause) = loss {
            config.handle_lost_position(topic, *number, &cause)?;
            cursor = Cursor { next: first, last_message: None };
        }
        let fetch_position =
            cursor.last_message.map(|last| last.offset).filter(|offset| *offset >= first).unwrap_or(cursor.next);
        partitions.push(PartitionProgress { cursor, fetch_position, end_offset: end, read_time: ReadTime::default() });
    }
    if let StartupMode::SpecificOffsets(given) = startup {
        let exists = |topic: &Option<String>, partition| {
            ids.iter().any(|id| id.1 == partition && topic.as_ref().is_none_or(|named| *named == id.0))
        };
        if let Some(unmatched) = given.iter().find(|given| !exists(&given.topic, given.partition)) {
            return Err(Error::setup(format!(
                "an offset is given for a partition {} that does not exist",
                unmatched.partition
            ))
            .help("correct scan.startup.specific-offsets"));
        }
    }
    Ok(partitions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_checkpoint_of_version_1_opens() {
        let position = crate::sources::queue::restore_stored::<Cursor>("1/kafka.json");
        assert_eq!(position, "shop2/0 at 1250, shop2/1 at 1234, shop2/2 at 1192");
    }
}
