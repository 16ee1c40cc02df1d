//! Reads messages out of turn for the decoder: again after a truncate or a drop, again for a replay of dead letters, and
//! ahead for `ALTER TABLE` statements.

use std::collections::BTreeMap;

use rdkafka::message::BorrowedMessage;
use rdkafka::{Message as _, Offset};

use super::admin;
use super::brokers::PartitionId;
use super::extra_consumer::ExtraConsumer;
use super::reader::{TopicProperties, to_message};
use super::start_offsets::{MessageMarker, PartitionProgress};
use crate::connector::Link;
use crate::error::Result;
use crate::kafka_client::Properties;
use crate::sources::formats::{
    Decoder, LookaheadRequest, MessagePosition, OtherPartitions, Replay, RereadRequest, may_alter_table,
};

/// Each topic's partitions, by number.
type Topics = BTreeMap<String, Vec<PartitionProgress>>;

/// A message that is read out of turn must not cause another such read.
const OUT_OF_TURN: TopicProperties =
    TopicProperties { is_totally_ordered: false, is_compacted: false, other_partitions: OtherPartitions::ReadOnce };

fn marker_of(polled: &BorrowedMessage) -> MessageMarker {
    MessageMarker { offset: polled.offset(), time: polled.timestamp().to_millis() }
}

/// `ends` has, for each partition, the offset of the first message that has not been read yet.
pub async fn reread(
    properties: &Properties,
    ends: Vec<(PartitionId, i64)>,
    wanted: &RereadRequest,
    decoder: &mut Decoder,
    link: &Link,
) -> Result<()> {
    let consumer = ExtraConsumer::connect(properties, link).await?;
    let ids = Vec::from_iter(ends.iter().map(|(id, _)| id.clone()));
    // Each partition is read from the time of the truncate or drop. Kafka's client takes that time in place of an
    // offset.
    let starts = consumer.brokers.offsets_at(&ids, Offset::Offset(wanted.removal.time.0))?;
    for ((id, end), start) in ends.into_iter().zip(starts) {
        let mut messages = consumer.read(&id, start.unwrap_or(end)..end)?;
        while let Some(polled) = messages.next().await? {
            decoder.decode_again(&to_message(&polled, &id.0, marker_of(&polled), OUT_OF_TURN), wanted, link).await?;
        }
    }
    Ok(())
}

/// Delivers each partition that has dead letters, from the first of them up to the cursor.
pub async fn redeliver(properties: &Properties, topics: &Topics, replay: &mut Replay<'_>, link: &Link) -> Result<()> {
    let mut wanted = Vec::new();
    for (topic, start) in replay.starts() {
        if let MessagePosition::Offset { partition: number, offset } = start
            && let Some(partitions) = topics.get(&topic)
            && let Some(partition) = partitions.get(number as usize)
        {
            wanted.push(((topic, number), offset..partition.cursor.next, partitions.len() == 1));
        }
    }
    if wanted.is_empty() {
        return Ok(());
    }
    let consumer = ExtraConsumer::connect(properties, link).await?;
    let bounds = consumer.bounds(&Vec::from_iter(wanted.iter().map(|(id, ..)| id.clone())))?;
    for ((id, offsets, is_totally_ordered), kept) in wanted.into_iter().zip(bounds) {
        let mut is_compacted = None;
        let mut messages = consumer.read(&id, offsets.start.max(kept.start)..offsets.end)?;
        while let Some(polled) = messages.next().await? {
            let has_bare_key = polled.key().is_some_and(|key| !key.starts_with(b"{"));
            if has_bare_key && is_compacted.is_none() {
                is_compacted = Some(admin::is_compacted(properties, &id.0).await?);
            }
            let is_compacted = has_bare_key && is_compacted == Some(true);
            let topic_info = TopicProperties { is_totally_ordered, is_compacted, ..OUT_OF_TURN };
            replay.decode(&to_message(&polled, &id.0, marker_of(&polled), topic_info)).await?;
        }
    }
    Ok(())
}

/// Reads ahead of the cursors. It looks at no message twice, so all lookaheads together read a topic once at most.
#[derive(Default)]
pub struct Lookahead {
    /// For each partition, the first offset that has not been looked at.
    next: BTreeMap<PartitionId, i64>,
}

impl Lookahead {
    pub async fn run(
        &mut self,
        properties: &Properties,
        topics: &Topics,
        request: &LookaheadRequest,
        decoder: &mut Decoder,
        link: &Link,
    ) -> Result<()> {
        let (mut ids, mut cursors) = (Vec::new(), Vec::new());
        for (topic, partitions) in topics.iter().filter(|(topic, _)| request.covers(topic)) {
            ids.extend((0..partitions.len() as i32).map(|number| (topic.clone(), number)));
            cursors.extend(partitions.iter().map(|partition| partition.cursor.next));
        }
        // The messages of a single partition are in order.
        if ids.is_empty() || topics.values().map(Vec::len).sum::<usize>() == 1 {
            return Ok(());
        }
        tokio::time::sleep(request.delay(link.context.env.now())).await;
        let consumer = ExtraConsumer::connect(properties, link).await?;
        let bounds = consumer.bounds(&ids)?;
        let other_partitions = request.other_partitions;
        for ((id, cursor), kept) in ids.into_iter().zip(cursors).zip(bounds) {
            let next = self.next.entry(id.clone()).or_default();
            let mut messages = consumer.read(&id, cursor.max(*next).max(kept.start)..kept.end)?;
            while let Some(polled) = messages.next().await? {
                let marker = marker_of(&polled);
                if marker.time > Some(request.until.0) {
                    break;
                }
                if polled.payload().is_some_and(may_alter_table) {
                    let topic_info = TopicProperties { other_partitions, ..OUT_OF_TURN };
                    decoder.decode_ahead(&to_message(&polled, &id.0, marker, topic_info), link).await?;
                }
                *next = marker.offset + 1;
            }
        }
        Ok(())
    }
}
