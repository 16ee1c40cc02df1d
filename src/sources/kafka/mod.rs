//! Kafka, and whatever speaks its protocol. Partitions are assigned by hand and their offsets kept in the checkpoint;
//! the consumer group only hears of them afterwards, for the sake of lag monitors.

mod brokers;
mod reader;
mod starts;

use std::sync::Arc;

use async_trait::async_trait;

use self::brokers::Brokers;
use self::reader::KafkaQueue;
use super::queue::{self, QueueConfig};
use super::{Link, Source};
use crate::error::Result;
use crate::host::Job;
use crate::kafka_client::Properties;
use crate::settings::Block;

/// librdkafka would hold 64 MiB, and pause for a second whenever that is reached.
const DEFAULTS: &[(&str, &str)] =
    &[("queued.max.messages.kbytes", "16384"), ("fetch.queue.backoff.ms", "10"), ("check.crcs", "true")];
const FIXED: &[(&str, &str)] =
    &[("enable.auto.commit", "false"), ("isolation.level", "read_committed"), ("auto.offset.reset", "error")];

pub struct KafkaSource {
    properties: Properties,
    config: Arc<QueueConfig>,
}

impl KafkaSource {
    pub fn parse(block: &mut Block) -> Result<Self> {
        block.optional("properties.auto.offset.reset", |text| match text {
            // A new pipeline starts there anyway.
            "earliest" => Ok(()),
            _ => Err("`scan.startup.mode` and `scan.lost-position` decide this".into()),
        })?;
        Ok(Self {
            properties: Properties::parse(block, DEFAULTS, FIXED)?,
            config: Arc::new(QueueConfig::parse(block)?),
        })
    }
}

#[async_trait]
impl Source for KafkaSource {
    fn kind(&self) -> &'static str {
        "kafka"
    }

    fn describe(&self) -> String {
        format!("kafka://{}/{}", self.properties.servers, self.config.describe())
    }

    fn default_name(&self) -> String {
        self.config.default_name()
    }

    async fn check(&self) -> Result<()> {
        let (properties, config) = (self.properties.clone(), self.config.clone());
        Job::spawn(async move { Brokers::connect(&properties, None)?.topics(&config).map(drop) }).await
    }

    async fn run(&self, link: Link) -> Result<()> {
        let brokers = Brokers::connect(&self.properties, Some(&link.start.identity))?;
        queue::follow(KafkaQueue::new(brokers, self.config.clone(), link.start.once), &self.config, link).await
    }
}
