//! Kafka, and whatever speaks its protocol. Partitions are assigned by hand and their offsets kept in the checkpoint;
//! the consumer group only hears of them afterwards, for the sake of lag monitors. With `--group`, a [`Member`] says
//! which partitions this process takes.

mod admin;
mod brokers;
mod descriptor;
mod footprint;
mod header;
mod member;
mod reader;
mod reread;
mod starts;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
pub use descriptor::DESCRIPTOR;

use self::brokers::Brokers;
use self::member::KafkaMember;
use self::reader::KafkaQueue;
use super::queue::{self, QueueConfig};
use crate::connector::{ConsumerGroups, Findings, Footprint, Link, Member, Source, SourceDescriptor};
use crate::environment::Job;
use crate::error::Result;
use crate::kafka_client::Properties;
use crate::settings::Block;

/// librdkafka would hold 64 MiB, and pause for a second whenever that is reached.
const DEFAULTS: &[(&str, &str)] =
    &[("queued.max.messages.kbytes", "16384"), ("fetch.queue.backoff.ms", "10"), ("check.crcs", "true")];
const FIXED: &[(&str, &str)] =
    &[("enable.auto.commit", "false"), ("isolation.level", "read_committed"), ("auto.offset.reset", "error")];

#[derive(Clone)]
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
            config: Arc::new(QueueConfig::parse(block, descriptor::KEYS)?),
        })
    }

    async fn topics(&self) -> Result<BTreeMap<String, i32>> {
        let Self { properties, config } = self.clone();
        Job::spawn(async move { Brokers::connect(properties.config(), &properties)?.topics(&config) }).await
    }
}

#[async_trait]
impl Source for KafkaSource {
    fn descriptor(&self) -> &'static SourceDescriptor {
        &DESCRIPTOR
    }

    fn describe(&self) -> String {
        format!("kafka://{}/{}", self.properties.servers, self.config.describe())
    }

    fn default_name(&self) -> String {
        self.config.default_name()
    }

    async fn check(&self) -> Result<()> {
        self.topics().await.map(drop)
    }

    async fn examine(&self, findings: &mut Findings) -> Result<()> {
        let found = self.topics().await?;
        findings.fine("the brokers answer");
        self.config.examine_topics(found.len(), |topic| found.contains_key(topic), findings);
        admin::advise_on_retention(&self.properties, found.keys(), findings).await
    }

    async fn run(&self, link: Link) -> Result<()> {
        let mut client = self.properties.config();
        if client.get("group.id").is_none() {
            client.set("group.id", own_group(&link.start.owner.identity));
        }
        let brokers = Brokers::connect(client, &self.properties)?;
        queue::follow(KafkaQueue::new(brokers, self.clone(), link.start.once, None), &self.config, link).await
    }

    fn footprint(&self) -> Option<&dyn Footprint> {
        Some(self)
    }

    fn consumer_groups(&self) -> Option<&dyn ConsumerGroups> {
        Some(self)
    }
}

#[async_trait]
impl ConsumerGroups for KafkaSource {
    async fn join(&self, group: &str, once: bool) -> Result<Box<dyn Member>> {
        Ok(Box::new(KafkaMember::join(self.clone(), group.to_owned(), once).await?))
    }
}

fn own_group(identity: &str) -> String {
    format!("inlet-{identity}")
}
