//! Polls the assigned partitions, and keeps their cursors, which say how far each has been read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message as _, Offset};

use super::brokers::{Brokers, partition_list};
use super::end_probe::{EndProbe, PartitionEnd};
use super::member::AssignedPartitions;
use super::reread::{Lookahead, redeliver, reread};
use super::start_offsets::{self, Cursor, MessageMarker, PartitionProgress};
use super::{KafkaSource, admin, header};
use crate::connector::Link;
use crate::environment::Millis;
use crate::error::Result;
use crate::kafka_client::{GENERATION_HEADER, Properties};
use crate::sources::formats::{Decoder, Message, MessagePosition, OtherPartitions, Replay, RereadRequest};
use crate::sources::queue::{Cursors, Queue, QueueConfig, StartupMode, earliest_read_time};

const MAX_MESSAGES_PER_READ: usize = 2048;
const POLL_TIMEOUT: Duration = Duration::from_millis(50);

pub struct KafkaQueue {
    end_probe: EndProbe,
    brokers: Brokers,
    properties: Properties,
    config: Arc<QueueConfig>,
    once: bool,
    /// This process's partitions, if it is in a group. The other partitions have cursors too, which stay where they
    /// were found.
    assignment: Option<AssignedPartitions>,
    /// Each topic's partitions, by number.
    topics: BTreeMap<String, Vec<PartitionProgress>>,
    /// Whether each topic is compacted. The brokers are asked only at the first message whose key is not a JSON object.
    is_compacted: BTreeMap<String, bool>,
    reported_missing_topics: BTreeSet<String>,
    lookahead: Lookahead,
}

/// The properties of a topic that the decoder needs. See the fields of the same names in [`Message`].
#[derive(Clone, Copy)]
pub struct TopicProperties {
    pub is_totally_ordered: bool,
    pub is_compacted: bool,
    pub other_partitions: OtherPartitions,
}

impl KafkaQueue {
    pub fn new(brokers: Brokers, source: KafkaSource, once: bool, assignment: Option<AssignedPartitions>) -> Self {
        let KafkaSource { properties, config } = source;
        let (end_probe, topics, is_compacted, reported_missing_topics, lookahead) = Default::default();
        Self {
            end_probe,
            brokers,
            properties,
            config,
            once,
            assignment,
            topics,
            is_compacted,
            reported_missing_topics,
            lookahead,
        }
    }

    fn reads_partition(&self, topic: &str, number: i32) -> bool {
        self.assignment.as_ref().is_none_or(|assigned| assigned.contains(topic, number))
    }

    /// Advances the cursors to the consumer's positions. This is needed because the consumer skips transaction markers
    /// and aborted messages without delivering them.
    fn advance_cursors(&mut self) -> Result<()> {
        if !self.brokers.is_assigned {
            return Ok(());
        }
        for position in self.brokers.consumer.position().map_err(|error| self.brokers.explain_error(error))?.elements()
        {
            let partition = self
                .topics
                .get_mut(position.topic())
                .and_then(|partitions| partitions.get_mut(position.partition() as usize));
            if let (Some(partition), Offset::Offset(offset)) = (partition, position.offset()) {
                (partition.fetch_position, partition.cursor.next) = (offset, partition.cursor.next.max(offset));
            }
        }
        Ok(())
    }

    fn partitions(&self) -> impl Iterator<Item = (&str, i32, &PartitionProgress)> {
        self.topics.iter().flat_map(|(topic, partitions)| {
            (0..).zip(partitions).map(move |(number, partition)| (topic.as_str(), number, partition))
        })
    }

    /// Delivers the requested messages a second time, up to each partition's cursor. The decoder asks for this when a
    /// truncate or a drop arrives after newer rows from other partitions.
    async fn read_again(&mut self, wanted: &RereadRequest, decoder: &mut Decoder, link: &Link) -> Result<()> {
        let covered = self.partitions().filter(|(topic, number, _)| wanted.covers(topic, *number));
        let with_messages = covered.filter(|(.., partition)| partition.cursor.last_message.is_some());
        let ends = Vec::from_iter(
            with_messages.map(|(topic, number, partition)| ((topic.to_owned(), number), partition.cursor.next)),
        );
        if ends.is_empty() { Ok(()) } else { reread(&self.properties, ends, wanted, decoder, link).await }
    }

    /// Ignores an error that the client recovers from. After any other error the client may skip messages, so that
    /// error is returned. The run then restarts from its checkpoint, which also detects deleted messages.
    fn ignore_if_transient(&self, error: KafkaError) -> Result<()> {
        match error.rdkafka_error_code() {
            _ if matches!(error, KafkaError::PartitionEOF(_)) || Brokers::is_transient(&error) => Ok(()),
            Some(Code::AllBrokersDown) => self.brokers.topics(&self.config).map(drop),
            _ => Err(self.brokers.explain_error(error)),
        }
    }
}

#[async_trait]
impl Queue for KafkaQueue {
    type Cursor = Cursor;

    async fn discover(&mut self, saved: &Cursors<Cursor>, startup: &StartupMode) -> Result<()> {
        let found = self.brokers.topics(&self.config)?;
        for topic in self.config.topics.iter().filter(|topic| !found.contains_key(*topic)) {
            if self.reported_missing_topics.insert(topic.clone()) {
                QueueConfig::handle_missing_topic(topic, self.once && !saved.contains_key(topic))?;
            }
        }
        let known = |topic: &String| self.topics.get(topic).map_or(0, Vec::len) as i32;
        let new = Vec::from_iter(
            found.iter().flat_map(|(topic, count)| (known(topic)..*count).map(|number| (topic.clone(), number))),
        );
        if new.is_empty() {
            return Ok(());
        }
        let partitions = start_offsets::find(&self.brokers, &new, saved, startup, &self.config)?;
        let assigned = partition_list(
            new.iter().zip(&partitions).filter(|((topic, number), _)| self.reads_partition(topic, *number)).map(
                |((topic, number), partition)| (topic.as_str(), *number, Offset::Offset(partition.fetch_position)),
            ),
        )?;
        if assigned.count() > 0 {
            self.brokers.consumer.incremental_assign(&assigned).map_err(|error| self.brokers.explain_error(error))?;
            self.brokers.is_assigned = true;
        }
        for ((topic, _), partition) in new.into_iter().zip(partitions) {
            self.topics.entry(topic).or_default().push(partition);
        }
        Ok(())
    }

    async fn read(&mut self, decoder: &mut Decoder, link: &Link) -> Result<()> {
        let (mut has_read, mut replaced, mut reread_request) = (false, None, None);
        for nth in 0..MAX_MESSAGES_PER_READ {
            let polled = match self.brokers.consumer.poll(if nth == 0 { POLL_TIMEOUT } else { Duration::ZERO }) {
                Some(Ok(polled)) => polled,
                Some(Err(error)) => return self.ignore_if_transient(error),
                None => break,
            };
            let (topic, number) = (polled.topic(), polled.partition());
            let Some(partitions) = self.topics.get_mut(topic) else { continue };
            let is_totally_ordered = partitions.len() == 1;
            let Some(PartitionProgress { cursor, .. }) = partitions.get_mut(number as usize) else { continue };
            let marker = MessageMarker { offset: polled.offset(), time: polled.timestamp().to_millis() };
            if marker.offset >= cursor.next {
                if !std::mem::replace(&mut has_read, true) {
                    link.context.metrics.lag.note_change();
                }
                if marker.offset > cursor.next {
                    decoder.note_gap(topic, number, cursor.next..marker.offset);
                }
                let has_bare_key = polled.key().is_some_and(|key| !key.starts_with(b"{"));
                if has_bare_key && !self.is_compacted.contains_key(topic) {
                    let is_compacted = Box::pin(admin::is_compacted(&self.properties, topic)).await?;
                    self.is_compacted.insert(topic.to_owned(), is_compacted);
                }
                let is_compacted = has_bare_key && self.is_compacted.get(topic) == Some(&true);
                let other_partitions =
                    if self.assignment.is_some() { OtherPartitions::Shared } else { OtherPartitions::Rereadable };
                let topic_info = TopicProperties { is_totally_ordered, is_compacted, other_partitions };
                let message = to_message(&polled, topic, marker, topic_info);
                decoder.decode(&message, link).await?;
                let advanced = Cursor { next: marker.offset + 1, last_message: Some(marker) };
                if let Some(request) = decoder.take_lookahead() {
                    Box::pin(self.lookahead.run(&self.properties, &self.topics, &request, decoder, link)).await?;
                    Box::pin(decoder.decode(&message, link)).await?;
                    if let Some(partition) = self.topics.get_mut(topic).and_then(|all| all.get_mut(number as usize)) {
                        partition.cursor = advanced;
                    }
                    continue;
                }
                *cursor = advanced;
                reread_request = decoder.take_reread();
                if reread_request.is_some() {
                    break;
                }
            } else if cursor.last_message.is_some_and(|last| last.offset <= marker.offset && last.time != marker.time) {
                // After a restart, the last message before the cursor is read again. Its time has changed, so it is not
                // the message that was read before.
                let cause = format!(
                    "offset {} holds a different message than before, so the topic may have been recreated",
                    marker.offset
                );
                self.config.handle_lost_position(topic, number, &cause)?;
                *cursor = Cursor { next: 0, last_message: None };
                replaced = Some(partition_list([(topic, number, Offset::Beginning)].into_iter())?);
                break;
            }
        }
        if let Some(wanted) = reread_request {
            Box::pin(self.read_again(&wanted, decoder, link)).await?;
        }
        if let Some(partition) = replaced {
            let consumer = &self.brokers.consumer;
            consumer
                .incremental_unassign(&partition)
                .and_then(|()| consumer.incremental_assign(&partition))
                .map_err(|error| self.brokers.explain_error(error))?;
        }
        Ok(())
    }

    async fn redeliver(&mut self, replay: &mut Replay<'_>, link: &Link) -> Result<()> {
        redeliver(&self.properties, &self.topics, replay, link).await
    }

    fn has_caught_up(&mut self) -> Result<bool> {
        self.advance_cursors()?;
        Ok(self.partitions().all(|(topic, number, partition)| {
            partition.fetch_position >= partition.end_offset || !self.reads_partition(topic, number)
        }))
    }

    fn read_up_to(&mut self, now: Millis) -> Result<Option<Millis>> {
        self.advance_cursors()?;
        for PartitionEnd { partition: (topic, number), offset, asked_at } in self.end_probe.take_answer() {
            if let Some(partition) = self.topics.get_mut(&topic).and_then(|all| all.get_mut(number as usize)) {
                partition.read_time.note_end(offset, asked_at);
            }
        }
        let own = self.partitions().filter(|(topic, number, _)| self.reads_partition(topic, *number));
        let own = Vec::from_iter(own.map(|(topic, number, _)| (topic.to_owned(), number)));
        if self.end_probe.is_due() && !own.is_empty() {
            self.end_probe.ask(&self.brokers, &own, now)?;
        }
        let times = own.iter().map(|(topic, number)| {
            let PartitionProgress { cursor, read_time, .. } = self.topics.get_mut(topic)?.get_mut(*number as usize)?;
            read_time.advance(&cursor.next, cursor.last_message.and_then(|last| last.time).map(Millis))
        });
        Ok(earliest_read_time(times, now))
    }

    fn cursors(&mut self) -> Result<Vec<(String, i32, Cursor)>> {
        self.advance_cursors()?;
        Ok(self.partitions().map(|(topic, number, partition)| (topic.to_owned(), number, partition.cursor)).collect())
    }

    async fn acknowledge(&mut self, last: bool) -> Result<()> {
        let own = self.partitions().filter(|(topic, number, _)| self.reads_partition(topic, *number));
        let offsets =
            Vec::from_iter(own.map(|(topic, number, partition)| ((topic.to_owned(), number), partition.cursor.next)));
        match &self.assignment {
            Some(assigned) => assigned.commit(offsets),
            None => self.brokers.commit(&offsets, if last { CommitMode::Sync } else { CommitMode::Async })?,
        }
        Ok(())
    }
}

pub fn to_message<'a>(
    polled: &'a BorrowedMessage,
    topic: &'a str,
    marker: MessageMarker,
    topic_info: TopicProperties,
) -> Message<'a> {
    let TopicProperties { is_totally_ordered, is_compacted, other_partitions } = topic_info;
    // inlet's own Kafka sink sets this header. Its number rises whenever the sink empties the table.
    let generation = header::value(polled, GENERATION_HEADER).and_then(|value| {
        let (writer, number) = str::from_utf8(value).ok()?.split_once(':')?;
        Some((writer, number.parse().ok()?))
    });
    Message {
        origin: topic,
        default_table: topic,
        position: MessagePosition::Offset { partition: polled.partition(), offset: marker.offset },
        time: marker.time.map(Millis),
        key: polled.key(),
        value: polled.payload(),
        is_totally_ordered,
        is_compacted,
        other_partitions,
        generation,
    }
}
