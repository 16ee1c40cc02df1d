//! Writes records to Kafka. A checkpoint waits until the brokers have acknowledged every message sent before it.

mod config;
mod deliveries;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer, ThreadedProducer};
use uuid::Uuid;

use self::config::KafkaConfig;
use self::deliveries::{ClientLimit, DeliveryTracker, POLL_INTERVAL, client_limit_error};
use self::topics::Topics;
use super::stream::encoder::{Encoder, add_message_id};
use super::stream::partitioning::Partitioning;
use super::stream::records::Record;
use super::stream::{Output, StreamTable};
use crate::changelog::TableId;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::kafka_client::{GENERATION_HEADER, Properties};

pub struct KafkaOutput {
    config: KafkaConfig,
    identity: String,
    producer: Arc<ThreadedProducer<DeliveryTracker>>,
    topics: Topics,
    encoders: BTreeMap<TableId, Encoder>,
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

    fn encoder(&self, table: &StreamTable) -> Result<&Encoder> {
        self.encoders.get(&table.id).ok_or_else(|| Error::internal("a table was not described"))
    }

    /// Writes the message key, which is the table's name and the key columns, into `key`. Returns the key's partition.
    fn write_key_and_get_partition(
        &self,
        key: &mut String,
        encoder: &Encoder,
        table: &StreamTable,
        record: &Record,
    ) -> i32 {
        encoder.write_key(key, &table.schema, record, self.config.csv_keys);
        match table.partitioning {
            Some(Partitioning::HashByKey { hash, csv_keys, partitions }) if csv_keys == self.config.csv_keys => {
                hash.partition(key.as_bytes(), partitions)
            }
            Some(Partitioning::HashByKey { hash, csv_keys, partitions }) => {
                // The key format has changed since the table's partitioning was chosen. The key is still hashed in the
                // earlier format, so that its messages stay in the same partition.
                let mut key_in_first_format = String::new();
                encoder.write_key(&mut key_in_first_format, &table.schema, record, csv_keys);
                hash.partition(key_in_first_format.as_bytes(), partitions)
            }
            Some(Partitioning::AllToZero) | None => 0,
        }
    }
}

#[async_trait]
impl Output for KafkaOutput {
    async fn open(&mut self) -> Result<()> {
        self.config.properties.fetch_token().await?;
        self.config.properties.supply_tokens(&self.producer)?;
        self.topics.fetch_all().await
    }

    fn destination(&self, table: &TableId) -> String {
        self.config.topic_of(table)
    }

    async fn set_schema(&mut self, table: &StreamTable, _: bool) -> Result<()> {
        let encoder = Encoder::new(&table.id, &table.schema, self.config.format);
        self.encoders.insert(table.id.clone(), encoder);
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

        let encoder = self.encoder(table)?;
        let (topic, deliveries, headers) = (&table.destination, self.producer.context(), self.headers(table));
        let (mut key, mut value) = (String::new(), String::new());
        for (number, record) in (first_number..).zip(records) {
            key.clear();
            value.clear();
            let partition = self.write_key_and_get_partition(&mut key, encoder, table, record);
            if table.schema.key.is_empty() && record.keyed_row().is_some() {
                add_message_id(&mut key, self.run_id, number, self.config.csv_keys);
            }
            encoder.write_value(&mut value, &table.schema, record);
            let mut message = BaseRecord::to(topic).key(&key).payload(&value).partition(partition);
            let add =
                |all: OwnedHeaders, (key, value): &(String, String)| all.insert(Header { key, value: Some(value) });
            message.headers = (!headers.is_empty()).then(|| headers.iter().fold(OwnedHeaders::new(), add));
            deliveries.unacknowledged.fetch_add(1, Ordering::SeqCst);
            while let Err((error, unsent)) = self.producer.send(message) {
                let too_large = |limit| client_limit_error(topic, &key, key.len() + value.len(), limit);
                match error.rdkafka_error_code() {
                    Some(Code::QueueFull) if value.len() > self.config.queue_bytes() => {
                        return Err(too_large(ClientLimit::QueueSize));
                    }
                    Some(Code::QueueFull) => {}
                    Some(Code::MessageSizeTooLarge) => return Err(too_large(ClientLimit::MessageSize)),
                    _ => return Err(deliveries.explain(topic, &error)),
                }
                message = unsent;
                deliveries.check().await?;
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
        deliveries.check().await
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
        let partition =
            self.write_key_and_get_partition(&mut String::new(), self.encoder(table)?, table, &Record::Truncate);
        self.topics.end_offset(&table.destination, partition).await.map(Some)
    }
}
