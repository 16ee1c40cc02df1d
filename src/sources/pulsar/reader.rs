//! Reads the entries of all partitions as they arrive. An entry is one message or a batch of messages. It is decoded
//! completely, so a checkpoint never splits a batch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::join_all;
use pulsar::Payload;
use pulsar::message::proto::CommandMessage;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::cluster::{Cluster, ServiceConfig, local_name};
use super::connection::Delivery;
use super::entries;
use super::partition::{EntryId, Partition};
use crate::connector::Link;
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::sources::formats::{Decoder, Message, MessagePosition, OtherPartitions};
use crate::sources::queue::{Cursors, END_PROBE_INTERVAL, Queue, QueueConfig, StartupMode, earliest_read_time};

const MAX_ENTRIES_PER_READ: usize = 64;
const POLL_TIMEOUT: Duration = Duration::from_millis(50);

pub struct PulsarQueue {
    cluster: Cluster,
    deliveries: mpsc::UnboundedReceiver<Delivery>,
    service: Arc<ServiceConfig>,
    subscription: String,
    config: Arc<QueueConfig>,
    once: bool,
    partitions: Vec<Partition>,
    topics: BTreeMap<String, BTreeSet<i32>>,
    reported_missing_topics: BTreeSet<String>,
    /// The request for the ends of `partitions` that is under way.
    end_probe: Option<AbortOnDropHandle<PartitionEnds>>,
    last_probed: Instant,
}

struct PartitionEnds {
    ends: Vec<Option<EntryId>>,
    asked_at: Millis,
}

impl PulsarQueue {
    pub fn new(service: Arc<ServiceConfig>, subscription: String, config: Arc<QueueConfig>, once: bool) -> Self {
        let (cluster, deliveries) = Cluster::new(service.clone());
        let (partitions, topics, reported_missing_topics, end_probe) = Default::default();
        Self {
            cluster,
            deliveries,
            service,
            subscription,
            config,
            once,
            partitions,
            topics,
            reported_missing_topics,
            end_probe,
            last_probed: Instant::now(),
        }
    }

    async fn handle_entry(
        &mut self,
        command: CommandMessage,
        payload: Payload,
        decoder: &mut Decoder,
        link: &Link,
    ) -> Result<()> {
        let unknown_consumer = || Error::internal("a message came for an unknown consumer");
        // The partition with the index `i` has the consumer ids `2 * i` and `2 * i + 1`.
        let partition = self.partitions.get_mut(command.consumer_id as usize / 2).ok_or_else(unknown_consumer)?;
        let (id, time) = (EntryId::from(&command.message_id), Millis(payload.metadata.publish_time as i64));
        let count = payload.metadata.num_messages_in_batch().max(1) as usize;
        partition.use_permits(count, payload.data.len() / count)?;
        partition.check_for_gap(id, &self.config)?;
        let is_new = id > partition.last_read;
        partition.last_read = partition.last_read.max(id);
        partition.last_publish_time = Some(time);
        if !is_new || matches!(self.config.startup, StartupMode::Timestamp(start) if time < start) {
            return Ok(());
        }
        let message = |index, key, value| Message {
            origin: &partition.topic,
            default_table: local_name(&partition.topic),
            position: MessagePosition::Entry { partition: partition.number, ledger: id.ledger, entry: id.entry, index },
            time: Some(time),
            key,
            value,
            is_totally_ordered: self.topics.get(&partition.topic).is_some_and(|partitions| partitions.len() == 1),
            is_compacted: false,
            other_partitions: OtherPartitions::ReadOnce,
            generation: None,
        };
        let plain = match entries::decompress(&payload, link.context.limits) {
            Ok(plain) => plain,
            Err(error) => return decoder.handle_bad_message(&message(0, None, Some(&payload.data)), error, link).await,
        };
        match entries::split(&payload, &plain) {
            Ok(messages) => {
                for batched in &messages {
                    decoder
                        .decode(
                            &Message { key: batched.key.as_deref(), ..message(batched.index, None, batched.value) },
                            link,
                        )
                        .await?;
                }
                Ok(())
            }
            Err(error) => decoder.handle_bad_message(&message(0, None, Some(&plain)), error, link).await,
        }
    }
}

#[async_trait]
impl Queue for PulsarQueue {
    type Cursor = EntryId;

    fn default_table(topic: &str) -> String {
        local_name(topic).to_owned()
    }

    async fn discover(&mut self, saved: &Cursors<EntryId>, startup: &StartupMode) -> Result<()> {
        let found = self.cluster.topics(&self.config).await?;
        for topic in &self.config.topics {
            let name = self.service.full_name(topic)?;
            if !found.keys().any(|existing| {
                name.strip_prefix(existing).is_some_and(|rest| rest.is_empty() || rest.starts_with("-partition-"))
            }) && self.reported_missing_topics.insert(name.clone())
            {
                QueueConfig::handle_missing_topic(&name, self.once && !saved.contains_key(&name))?;
            }
        }
        for (topic, numbers) in &found {
            for &number in numbers {
                if self.topics.entry(topic.clone()).or_default().insert(number) {
                    let (index, saved) =
                        (self.partitions.len(), saved.get(topic).and_then(|of_topic| of_topic.get(&number)).copied());
                    let subscribed = Partition::subscribe(
                        &mut self.cluster,
                        (topic, number),
                        index,
                        &self.subscription,
                        saved,
                        startup,
                        &self.config,
                    );
                    self.partitions.push(subscribed.await?);
                }
            }
        }
        Ok(())
    }

    async fn read(&mut self, decoder: &mut Decoder, link: &Link) -> Result<()> {
        let mut deliveries = Vec::new();
        if tokio::time::timeout(POLL_TIMEOUT, self.deliveries.recv_many(&mut deliveries, MAX_ENTRIES_PER_READ))
            .await
            .is_ok()
        {
            link.context.metrics.lag.note_change();
        }
        for delivery in deliveries {
            let (command, payload) = delivery?;
            self.handle_entry(command, payload, decoder, link).await?;
        }
        Ok(())
    }

    fn has_caught_up(&mut self) -> Result<bool> {
        Ok(self.partitions.iter().all(Partition::has_caught_up))
    }

    fn read_up_to(&mut self, now: Millis) -> Result<Option<Millis>> {
        if let Some(answer) = self.end_probe.as_mut().and_then(FutureExt::now_or_never) {
            self.end_probe = None;
            let PartitionEnds { ends, asked_at } = answer.map_err(Error::internal)?;
            for (partition, end) in self.partitions.iter_mut().zip(ends) {
                if let Some(end) = end {
                    partition.read_time.note_end(end, asked_at);
                }
            }
        }
        if self.end_probe.is_none() && self.last_probed.elapsed() >= END_PROBE_INTERVAL {
            let requests = join_all(self.partitions.iter().map(Partition::fetch_end));
            let probe = tokio::spawn(async move { PartitionEnds { ends: requests.await, asked_at: now } });
            self.end_probe = Some(AbortOnDropHandle::new(probe));
            self.last_probed = Instant::now();
        }
        let times = self
            .partitions
            .iter_mut()
            .map(|partition| partition.read_time.advance(&partition.last_read, partition.last_publish_time));
        Ok(earliest_read_time(times, now))
    }

    fn cursors(&mut self) -> Result<Vec<(String, i32, EntryId)>> {
        Ok(self
            .partitions
            .iter()
            .map(|partition| (partition.topic.clone(), partition.number, partition.last_read))
            .collect())
    }

    async fn acknowledge(&mut self, last: bool) -> Result<()> {
        futures::future::try_join_all(self.partitions.iter().map(|partition| partition.acknowledge(last)))
            .await
            .map(drop)
    }
}
