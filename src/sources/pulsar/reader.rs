//! Reads the entries of all partitions as they arrive. Each entry is decoded completely, so a checkpoint never splits a
//! batch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pulsar::Payload;
use pulsar::message::proto::CommandMessage;
use tokio::sync::mpsc;

use super::cluster::{Cluster, Service, local_name};
use super::connection::Delivery;
use super::entries;
use super::partition::{EntryId, Partition};
use crate::connector::Link;
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::sources::formats::{Decoder, Message, OtherPartitions, Place};
use crate::sources::queue::{Cursors, Queue, QueueConfig, Startup};

const ENTRIES_IN_A_RUN: usize = 64;
const WAIT: Duration = Duration::from_millis(50);

pub struct PulsarQueue {
    cluster: Cluster,
    delivered: mpsc::UnboundedReceiver<Delivery>,
    service: Arc<Service>,
    subscription: String,
    config: Arc<QueueConfig>,
    once: bool,
    partitions: Vec<Partition>,
    topics: BTreeMap<String, BTreeSet<i32>>,
    reported_missing: BTreeSet<String>,
}

impl PulsarQueue {
    pub fn new(service: Arc<Service>, subscription: String, config: Arc<QueueConfig>, once: bool) -> Self {
        let (cluster, delivered) = Cluster::new(service.clone());
        let (partitions, topics, reported_missing) = Default::default();
        Self { cluster, delivered, service, subscription, config, once, partitions, topics, reported_missing }
    }

    async fn take(
        &mut self,
        command: CommandMessage,
        payload: Payload,
        decoder: &mut Decoder,
        link: &Link,
    ) -> Result<()> {
        let unknown_consumer = || Error::internal("a message came for an unknown consumer");
        let partition = self.partitions.get_mut(command.consumer_id as usize / 2).ok_or_else(unknown_consumer)?;
        let (id, time) = (EntryId::from(&command.message_id), Millis(payload.metadata.publish_time as i64));
        let count = payload.metadata.num_messages_in_batch().max(1) as usize;
        partition.use_permits(count, payload.data.len() / count)?;
        partition.check_for_gap(id, &self.config)?;
        let is_new = id > partition.read;
        partition.read = partition.read.max(id);
        if !is_new || matches!(self.config.startup, Startup::Time(start) if time < start) {
            return Ok(());
        }
        let message = |index, key, value| Message {
            origin: &partition.topic,
            table: local_name(&partition.topic),
            place: Place::Entry { partition: partition.number, ledger: id.ledger, entry: id.entry, index },
            time: Some(time),
            key,
            value,
            totally_ordered: self.topics.get(&partition.topic).is_some_and(|partitions| partitions.len() == 1),
            is_compacted: false,
            other_partitions: OtherPartitions::ReadOnce,
            generation: None,
        };
        link.start.gauges.read_commit_of(time, link.start.env.now());
        let plain = match entries::decompress(&payload, link.start.limits) {
            Ok(plain) => plain,
            Err(error) => return decoder.reject(&message(0, None, Some(&payload.data)), error, link).await,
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
            Err(error) => decoder.reject(&message(0, None, Some(&plain)), error, link).await,
        }
    }
}

#[async_trait]
impl Queue for PulsarQueue {
    type Cursor = EntryId;

    async fn discover(&mut self, saved: &Cursors<EntryId>, startup: &Startup) -> Result<()> {
        let found = self.cluster.topics(&self.config).await?;
        for topic in &self.config.topics {
            let name = self.service.full_name(topic)?;
            if !found.keys().any(|existing| {
                name.strip_prefix(existing).is_some_and(|rest| rest.is_empty() || rest.starts_with("-partition-"))
            }) && self.reported_missing.insert(name.clone())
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
        if tokio::time::timeout(WAIT, self.delivered.recv_many(&mut deliveries, ENTRIES_IN_A_RUN)).await.is_err() {
            link.start.gauges.caught_up();
        }
        for delivery in deliveries {
            let (command, payload) = delivery?;
            self.take(command, payload, decoder, link).await?;
        }
        Ok(())
    }

    fn has_caught_up(&mut self) -> Result<bool> {
        Ok(self.partitions.iter().all(Partition::has_caught_up))
    }

    fn cursors(&mut self) -> Result<Vec<(String, i32, EntryId)>> {
        Ok(self
            .partitions
            .iter()
            .map(|partition| (partition.topic.clone(), partition.number, partition.read))
            .collect())
    }

    async fn acknowledge(&mut self, last: bool) -> Result<()> {
        futures::future::try_join_all(self.partitions.iter().map(|partition| partition.acknowledge(last)))
            .await
            .map(drop)
    }
}
