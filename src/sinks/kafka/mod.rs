//! Writes records to Kafka. A checkpoint waits until the brokers have acknowledged every message sent before it.

mod avro;
mod config;
mod deliveries;
mod messages;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer, ThreadedProducer};
use uuid::Uuid;

use self::avro::AvroEncoder;
use self::config::KafkaConfig;
use self::deliveries::{ClientLimit, DeliveryTracker, POLL_INTERVAL, client_limit_error};
use self::messages::{EncodedMessage, MessageEncoder};
use self::topics::Topics;
use super::stream::encoder::Encoder;
use super::stream::partitioning::Partitioning;
use super::stream::records::Record;
use super::stream::{Output, StreamTable};
use crate::changelog::{DataType, TableId};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::kafka_client::{GENERATION_HEADER, Properties};
use crate::schema_registry::RegistryClient;

pub struct KafkaOutput {
    config: KafkaConfig,
    identity: String,
    producer: Arc<ThreadedProducer<DeliveryTracker>>,
    topics: Topics,
    /// It is `Some` if the messages are Avro.
    registry: Option<RegistryClient>,
    encoders: BTreeMap<TableId, MessageEncoder>,
    /// A random id for this run. Together with the counter `keyless_messages`, it gives each row of a table without a
    /// key a unique message key. This matters because a compacted topic keeps only the last message of each key.
    run_id: Uuid,
    keyless_messages: u64,
}

impl KafkaOutput {
    pub fn new(config: &KafkaConfig, identity: &str, env: &Environment) -> Result<Self> {
        let deliveries = DeliveryTracker::new(config);
        let producer =
            config.properties.config().create_with_context(deliveries).map_err(Properties::creation_error)?;
        let producer = Arc::new(producer);
        Ok(Self {
            config: config.clone(),
            identity: identity.to_owned(),
            topics: Topics::new(&producer),
            producer,
            registry: config.avro.as_ref().map(|avro| RegistryClient::new(&avro.registry)).transpose()?,
            encoders: BTreeMap::new(),
            run_id: env.uuid(),
            keyless_messages: 0,
        })
    }

    fn headers(&self, table: &StreamTable) -> Vec<(String, String)> {
        let mut headers = self.config.headers.clone();
        if self.config.adds_table_id_headers {
            let names = [("namespace", ""), ("schemaName", &table.id.database), ("tableName", &table.id.table)];
            headers.extend(names.map(|(key, value)| (key.into(), value.into())));
        }
        // A truncate goes to only one partition. The generation rises with each truncate, so it shows a reader which
        // messages in the other partitions came before it.
        if table.partitioning.is_some_and(Partitioning::hashes_keys) {
            let generation = format!("{}:{}", self.identity, table.generation);
            headers.push((GENERATION_HEADER.to_string_lossy().into(), generation));
        }
        headers
    }

    fn encoder(&self, table: &StreamTable) -> Result<&MessageEncoder> {
        self.encoders.get(&table.id).ok_or_else(|| Error::internal("a table was not described"))
    }

    /// Registers the table's Avro schemas, unless this run has done so since the table's schema last changed.
    async fn register_schemas(&mut self, table: &StreamTable) -> Result<()> {
        if let (Some(avro), Some(registry)) = (&self.config.avro, &self.registry)
            && let Some(encoder) = self.encoders.get_mut(&table.id)
            && encoder.avro.is_none()
        {
            let registered = AvroEncoder::register(registry, avro.subject_strategy, table, avro.has_avro_keys);
            encoder.avro = Some(registered.await?);
        }
        Ok(())
    }

    /// Whether a tombstone follows each delete. A table without a key gets none, since each of its messages has a
    /// key of its own, and a reader needs them all.
    async fn needs_tombstones(&mut self, table: &StreamTable) -> Result<bool> {
        Ok(self.config.sends_tombstones
            && !table.schema.key.is_empty()
            && self.topics.compacted(&self.config.properties, &[table.destination.as_str()]).await? == [true])
    }

    /// Queues a message, and waits while the queue is full. A message without a `value` is a tombstone.
    async fn send(
        &self,
        topic: &str,
        encoded: &EncodedMessage,
        value: Option<&[u8]>,
        headers: &[(String, String)],
    ) -> Result<()> {
        let deliveries = self.producer.context();
        let mut message = BaseRecord::<[u8], [u8]>::to(topic).key(encoded.key()).partition(encoded.partition);
        message.payload = value;
        let add = |all: OwnedHeaders, (key, value): &(String, String)| all.insert(Header { key, value: Some(value) });
        message.headers = (!headers.is_empty()).then(|| headers.iter().fold(OwnedHeaders::new(), add));
        deliveries.unacknowledged.fetch_add(1, Ordering::SeqCst);
        while let Err((error, unsent)) = self.producer.send(message) {
            let value_bytes = value.map_or(0, <[u8]>::len);
            let too_large =
                |limit| client_limit_error(topic, &encoded.key_text, encoded.key().len() + value_bytes, limit);
            match error.rdkafka_error_code() {
                Some(Code::QueueFull) if value_bytes > self.config.queue_bytes() => {
                    return Err(too_large(ClientLimit::QueueSize));
                }
                Some(Code::QueueFull) => {}
                Some(Code::MessageSizeTooLarge) => return Err(too_large(ClientLimit::MessageSize)),
                _ => return Err(deliveries.explain(topic, &error)),
            }
            message = unsent;
            deliveries.check()?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

#[async_trait]
impl Output for KafkaOutput {
    async fn open(&mut self) -> Result<()> {
        self.config.properties.fetch_token().await?;
        self.config.properties.supply_tokens(&self.producer)?;
        self.topics.fetch_all().await
    }

    fn can_omit(&self, data_type: &DataType) -> bool {
        self.config.avro.is_none() || avro::placeholder(data_type).is_some()
    }

    fn destination(&self, table: &TableId) -> String {
        self.config.topic_of(table)
    }

    async fn set_schema(&mut self, table: &StreamTable, _: bool) -> Result<()> {
        let text = Encoder::new(&table.id, &table.schema, self.config.format);
        self.encoders.insert(table.id.clone(), MessageEncoder { text, csv_keys: self.config.csv_keys, avro: None });
        Ok(())
    }

    fn partitioning(&self, topic: &str) -> Option<Partitioning> {
        self.topics.partitions(topic).map(|partitions| self.config.partitioning(partitions))
    }

    fn partitions(&self, topic: &str) -> Option<u32> {
        self.topics.partitions(topic)
    }

    async fn write(&mut self, table: &mut StreamTable, records: &[Record<'_>]) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let partitions = self.topics.prepare_to_write(&table.destination).await?;
        table.partitioning.get_or_insert(self.config.partitioning(partitions));
        let first_number = self.keyless_messages;
        self.keyless_messages += if table.schema.key.is_empty() { records.len() as u64 } else { 0 };
        self.register_schemas(table).await?;
        let needs_tombstones = self.needs_tombstones(table).await?;

        let encoder = self.encoder(table)?;
        table.key_encoding = Some(encoder.key_encoding());
        let (topic, deliveries, headers) = (&table.destination, self.producer.context(), self.headers(table));
        let (mut message, mut largest_bytes) = (EncodedMessage::default(), 0);
        for (number, record) in (first_number..).zip(records) {
            encoder.encode(&mut message, table, record, self.run_id, number);
            let bytes = message.key().len() + message.value().len();
            if bytes > largest_bytes {
                largest_bytes = bytes;
                deliveries.note_size(topic, &message.key_text, bytes);
            }
            self.send(topic, &message, Some(message.value()), &headers).await?;
            if needs_tombstones && matches!(record, Record::Delete(_)) {
                self.send(topic, &message, None, &headers).await?;
            }
        }
        deliveries.check()
    }

    async fn flush(&mut self) -> Result<()> {
        self.producer.context().wait_for_all().await
    }

    async fn compacted(&mut self, topics: &[&str]) -> Result<Vec<bool>> {
        self.topics.compacted(&self.config.properties, topics).await
    }

    async fn end_offset(&mut self, table: &StreamTable) -> Result<Option<i64>> {
        if self.topics.partitions(&table.destination).is_none() {
            return Ok(Some(0));
        }
        let partition = self.encoder(table)?.write_key_and_get_partition(&mut String::new(), table, &Record::Truncate);
        self.topics.end_offset(&table.destination, partition).await.map(Some)
    }
}
