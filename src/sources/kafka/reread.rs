//! Reads a range of some partitions a second time, with a consumer of its own. The decoder asks for this when a
//! truncate or a drop arrives after newer rows from other partitions.

use std::time::Duration;

use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::{Message as _, Offset};

use super::brokers::{Brokers, PartitionId, partition_list};
use super::reader::{TopicProperties, to_message};
use super::start_offsets::MessageMarker;
use super::{default_group_id, prefetch};
use crate::connector::Link;
use crate::error::Result;
use crate::kafka_client::Properties;
use crate::sources::formats::{Decoder, OtherPartitions, RereadRequest};

const POLL_TIMEOUT: Duration = Duration::from_millis(50);

/// `ends` has, for each partition, the offset of the first message that has not been read yet.
pub async fn reread(
    properties: &Properties,
    ends: Vec<(PartitionId, i64)>,
    wanted: &RereadRequest,
    decoder: &mut Decoder,
    link: &Link,
) -> Result<()> {
    let mut client = properties.login_config().await?;
    if client.get("group.id").is_none() {
        client.set("group.id", default_group_id(&link.context.owner.identity));
    }
    client.set("enable.partition.eof", "true");
    // This consumer reads one partition at a time, and so from one broker.
    let brokers = Brokers::connect(prefetch::with_limits(client, link.context.memory, 1), properties)?;
    let ids = Vec::from_iter(ends.iter().map(|(id, _)| id.clone()));
    // Each partition is read from the time of the truncate or drop. Kafka's client takes that time in place of an
    // offset.
    let starts = brokers.offsets_at(&ids, Offset::Offset(wanted.removal.time.0))?;
    for (((topic, number), end), start) in ends.into_iter().zip(starts) {
        let Some(start) = start.filter(|start| *start < end) else { continue };
        let partition = partition_list([(topic.as_str(), number, Offset::Offset(start))].into_iter())?;
        brokers.consumer.assign(&partition).map_err(|error| brokers.explain_error(error))?;
        loop {
            let polled = match brokers.consumer.poll(POLL_TIMEOUT) {
                Some(Ok(polled)) if polled.offset() < end => polled,
                Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => break,
                Some(Err(error)) if Brokers::is_transient(&error) => continue,
                Some(Err(error)) => return Err(brokers.explain_error(error)),
                None => {
                    // The task can be cancelled only while it waits.
                    tokio::task::yield_now().await;
                    continue;
                }
            };
            let topic_info = TopicProperties {
                is_totally_ordered: false,
                is_compacted: false,
                other_partitions: OtherPartitions::ReadOnce,
            };
            let marker = MessageMarker { offset: polled.offset(), time: polled.timestamp().to_millis() };
            decoder.decode_again(&to_message(&polled, &topic, marker, topic_info), wanted, link).await?;
        }
    }
    Ok(())
}
