//! The source for Kafka, and for other servers that speak its protocol.
//!
//! The source assigns partitions to its consumer itself, and stores their offsets in the checkpoint. It commits the
//! offsets to a consumer group only afterwards, so that lag monitors work. With `--group`, a [`Member`] decides which
//! partitions this process reads.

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
use descriptor::DESCRIPTOR;

use self::brokers::Brokers;
use self::member::KafkaMember;
use self::reader::KafkaQueue;
use super::queue::{self, QueueConfig};
use crate::connector::{ConsumerGroups, Findings, Footprint, Link, Member, Source, SourceDescriptor};
use crate::environment::Job;
use crate::error::Result;
use crate::kafka_client::Properties;
use crate::settings::Block;

/// By default, librdkafka buffers 64 MiB, and pauses for a second whenever that buffer is full.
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
            // `earliest` is accepted, because a new pipeline starts there by default.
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
