//! A second consumer, which reads ranges of partitions out of turn and leaves the source's own consumer where it is.

use std::ops::Range;
use std::time::Duration;

use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message as _, Offset};

use super::brokers::{Brokers, PartitionId, partition_list};
use super::{default_group_id, prefetch};
use crate::connector::Link;
use crate::error::{Error, Result};
use crate::kafka_client::Properties;

const POLL_TIMEOUT: Duration = Duration::from_millis(50);

pub struct ExtraConsumer {
    pub brokers: Brokers,
}

/// The messages of one range of offsets.
pub struct RangeReader<'a> {
    brokers: &'a Brokers,
    unread: Range<i64>,
}

impl ExtraConsumer {
    pub async fn connect(properties: &Properties, link: &Link) -> Result<Self> {
        let mut client = properties.login_config().await?;
        if client.get("group.id").is_none() {
            client.set("group.id", default_group_id(&link.context.owner.identity));
        }
        // A fetch that waits at the end of one partition would delay the next partition.
        client.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10");
        // This consumer reads one partition at a time, and so from one broker.
        Ok(Self { brokers: Brokers::connect(prefetch::with_limits(client, link.context.memory, 1), properties)? })
    }

    /// Returns the offsets that each of the partitions has now.
    pub fn bounds(&self, ids: &[PartitionId]) -> Result<Vec<Range<i64>>> {
        let firsts = self.brokers.offsets_at(ids, Offset::Beginning)?;
        let ends = self.brokers.offsets_at(ids, Offset::End)?;
        let leaderless = || Error::unreachable("a partition has no leader").help("check the brokers");
        let range = |(first, end): (Option<i64>, Option<i64>)| first.zip(end).map(|(first, end)| first..end);
        firsts.into_iter().zip(ends).map(|bounds| range(bounds).ok_or_else(leaderless)).collect()
    }

    pub fn read(&self, (topic, number): &PartitionId, offsets: Range<i64>) -> Result<RangeReader<'_>> {
        if !offsets.is_empty() {
            let partition = partition_list([(topic.as_str(), *number, Offset::Offset(offsets.start))].into_iter())?;
            self.brokers.consumer.assign(&partition).map_err(|error| self.brokers.explain_error(error))?;
        }
        Ok(RangeReader { brokers: &self.brokers, unread: offsets })
    }
}

impl<'a> RangeReader<'a> {
    pub async fn next(&mut self) -> Result<Option<BorrowedMessage<'a>>> {
        let brokers = self.brokers;
        while !self.unread.is_empty() {
            match brokers.consumer.poll(POLL_TIMEOUT) {
                Some(Ok(polled)) if polled.offset() < self.unread.end => {
                    self.unread.start = polled.offset() + 1;
                    return Ok(Some(polled));
                }
                Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => break,
                Some(Err(error)) if !Brokers::is_transient(&error) => return Err(brokers.explain_error(error)),
                Some(Err(_)) | None => {}
            }
            // The task can be cancelled only while it waits.
            tokio::task::yield_now().await;
        }
        Ok(None)
    }
}
