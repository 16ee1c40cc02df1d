//! Reads the entries of all partitions as they arrive. An entry is one message, a batch of messages, or a chunk of a
//! message. It is decoded completely, so a checkpoint never splits a batch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::join_all;
use pulsar::Payload;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::chunks::{Chunk, is_chunk};
use super::cluster::{Cluster, ServiceConfig, local_name};
use super::connection::{Delivery, Entry};
use super::cursor::{Cursor, EntryId};
use super::entries;
use super::partition::{CONSUMER_ID_STEP, Partition, Positions};
use super::schemas::{SchemaCache, TopicSchema};
use crate::connector::Link;
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::sources::formats::{Decoder, Message, MessagePosition, OtherPartitions};
use crate::sources::queue::{Cursors, END_PROBE_INTERVAL, Queue, QueueConfig, StartupMode, earliest_read_time};

const MAX_ENTRIES_PER_READ: usize = 64;
const POLL_TIMEOUT: Duration = Duration::from_millis(50);
/// Incomplete chunked messages may take this part of the memory budget. Further ones wait in temporary files.
const CHUNK_MEMORY_DIVISOR: usize = 16;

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
    schemas: SchemaCache,
    /// The request for the ends of `partitions` that is under way.
    end_probe: Option<AbortOnDropHandle<PartitionEnds>>,
    last_probed: Instant,
}

struct PartitionEnds {
    ends: Vec<Option<Positions>>,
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
            schemas: SchemaCache::default(),
            end_probe,
            last_probed: Instant::now(),
        }
    }

    /// `refreshed` has the partitions whose positions were fetched after this entry had arrived.
    async fn handle_entry(
        &mut self,
        entry: &mut Entry,
        refreshed: &mut BTreeSet<usize>,
        decoder: &mut Decoder,
        link: &Link,
    ) -> Result<()> {
        let Entry { command, payload, .. } = entry;
        let free_memory = if is_chunk(payload) { self.free_chunk_memory(link) } else { 0 };
        let index = (command.consumer_id % CONSUMER_ID_STEP) as usize;
        let unknown_consumer = || Error::internal("a message came for an unknown consumer");
        let partition = self.partitions.get_mut(index).ok_or_else(unknown_consumer)?;
        let (id, time) = (EntryId::from(&command.message_id), Millis(payload.metadata.publish_time as i64));
        if partition.is_read_by(command.consumer_id) && partition.may_have_gap_before(id) {
            if refreshed.insert(index) {
                partition.refresh_positions().await?;
            }
            partition.recover_skipped_entries(&self.config).await?;
        }
        // A consumer that has been replaced still delivers entries until its permits are used up.
        if !partition.is_read_by(command.consumer_id) {
            return Ok(());
        }
        let count = payload.metadata.num_messages_in_batch().max(1) as usize;
        partition.use_permits(count, payload.data.len() / count)?;
        let is_new = partition.note_entry(id, time, &self.config)?;
        if matches!(self.config.startup, StartupMode::Timestamp(start) if time < start) {
            return Ok(());
        }
        let mut joined = Ok(());
        if is_chunk(payload) {
            let chunk = Chunk { id, payload: &*payload, first_read_at: is_new.then(|| link.context.env.now()) };
            match partition.chunks.add(&chunk, free_memory, link.context.limits) {
                Ok(Some(whole)) => payload.data = whole,
                Ok(None) => return Ok(()),
                Err(error) => joined = Err(error),
            }
        } else if !is_new {
            return Ok(());
        }
        // A run with `--once` may end before it knows up to when it has read.
        if is_new && partition.chunks.first_needed().is_some() {
            partition.chunks.skip_overdue(time.min(link.context.env.now()));
        }
        let (topic, number) = (partition.topic.as_str(), partition.number);
        let is_totally_ordered = self.topics.get(topic).is_some_and(|partitions| partitions.len() == 1);
        let message = |index| Message {
            origin: topic,
            default_table: local_name(topic),
            position: MessagePosition::Entry { partition: number, ledger: id.ledger, entry: id.entry, index },
            time: Some(time),
            key: None,
            value: None,
            is_totally_ordered,
            is_compacted: false,
            other_partitions: OtherPartitions::ReadOnce,
            generation: None,
        };
        if let Err(error) = joined {
            return decoder.handle_bad_message(&message(0), error, link).await;
        }
        let version = payload.metadata.schema_version();
        let schema = self.schemas.get(&partition.connection, (topic, number), version, &self.config.format).await?;
        decode_entry(payload, &schema, message, decoder, link).await
    }

    /// The memory that is left for incomplete chunked messages.
    fn free_chunk_memory(&self, link: &Link) -> usize {
        let used: usize = self.partitions.iter().map(|partition| partition.chunks.memory_bytes()).sum();
        (link.context.memory / CHUNK_MEMORY_DIVISOR).saturating_sub(used)
    }
}

/// `message` gives the message with an index within the entry, without its key and value.
async fn decode_entry<'a>(
    payload: &Payload,
    schema: &TopicSchema,
    message: impl Fn(usize) -> Message<'a> + Send + Sync,
    decoder: &mut Decoder,
    link: &Link,
) -> Result<()> {
    let plain = match entries::decompress(payload, link.context.limits) {
        Ok(plain) => plain,
        Err(error) => {
            return decoder
                .handle_bad_message(&Message { value: Some(&payload.data), ..message(0) }, error, link)
                .await;
        }
    };
    let batch = match entries::split(payload, &plain) {
        Ok(batch) => batch,
        Err(error) => {
            return decoder.handle_bad_message(&Message { value: Some(&plain), ..message(0) }, error, link).await;
        }
    };
    for single in &batch {
        let raw = Message { key: single.key.as_deref(), value: single.value, ..message(single.index) };
        match schema.key_and_value(single) {
            Ok([key, value]) => decoder.decode_described(&Message { key, value, ..raw }, &schema.schemas, link).await?,
            Err(error) => decoder.handle_bad_message(&raw, error, link).await?,
        }
    }
    Ok(())
}

#[async_trait]
impl Queue for PulsarQueue {
    type Cursor = Cursor;

    fn default_table(topic: &str) -> String {
        local_name(topic).to_owned()
    }

    async fn discover(&mut self, saved: &Cursors<Cursor>, startup: &StartupMode) -> Result<()> {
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
                        (self.partitions.len(), saved.get(topic).and_then(|of_topic| of_topic.get(&number)));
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
        let mut refreshed = BTreeSet::new();
        for delivery in deliveries {
            self.handle_entry(&mut delivery?, &mut refreshed, decoder, link).await?;
        }
        // If all of a partition's remaining messages have expired, no entry arrives that would show the gap.
        for partition in &mut self.partitions {
            if self.deliveries.is_empty() {
                partition.recover_skipped_entries(&self.config).await?;
            }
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
                    partition.note_probe(end, asked_at);
                }
            }
        }
        if self.end_probe.is_none() && self.last_probed.elapsed() >= END_PROBE_INTERVAL {
            let requests = join_all(self.partitions.iter().map(Partition::probe));
            let probe = tokio::spawn(async move { PartitionEnds { ends: requests.await, asked_at: now } });
            self.end_probe = Some(AbortOnDropHandle::new(probe));
            self.last_probed = Instant::now();
        }
        Ok(earliest_read_time(self.partitions.iter_mut().map(Partition::read_up_to), now))
    }

    fn cursors(&mut self) -> Result<Vec<(String, i32, Cursor)>> {
        Ok(self
            .partitions
            .iter()
            .map(|partition| (partition.topic.clone(), partition.number, partition.cursor()))
            .collect())
    }

    async fn acknowledge(&mut self, last: bool) -> Result<()> {
        futures::future::try_join_all(self.partitions.iter_mut().map(|partition| partition.acknowledge(last)))
            .await
            .map(drop)
    }
}
