//! The source for Kafka, and for other servers that speak its protocol.
//!
//! The source assigns partitions to its consumer itself, and stores their offsets in the checkpoint. It commits the
//! offsets to a consumer group only afterwards, so that lag monitors work. With `--group`, a [`Member`] decides which
//! partitions this process reads.

mod admin;
mod brokers;
mod descriptor;
mod end_probe;
mod extra_consumer;
mod header;
mod member;
mod prefetch;
mod reader;
mod reread;
mod server_resources;
mod start_offsets;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use descriptor::DESCRIPTOR;

use self::brokers::Brokers;
use self::member::KafkaMember;
use self::reader::KafkaQueue;
use super::queue::{self, QueueConfig};
use crate::connector::{ConsumerGroups, Findings, Link, Member, ServerResources, Source, SourceDescriptor};
use crate::environment::Job;
use crate::error::Result;
use crate::kafka_client::Properties;
use crate::settings::Block;

/// By default, librdkafka pauses for a second whenever its queue of messages is full.
const DEFAULT_PROPERTIES: &[(&str, &str)] = &[("fetch.queue.backoff.ms", "10"), ("check.crcs", "true")];
const FIXED_PROPERTIES: &[(&str, &str)] =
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
            properties: Properties::parse(block, descriptor::KEYS, DEFAULT_PROPERTIES, FIXED_PROPERTIES)?,
            config: Arc::new(QueueConfig::parse(block, descriptor::KEYS)?),
        })
    }

    async fn topics(&self) -> Result<BTreeMap<String, i32>> {
        let Self { properties, config } = self.clone();
        let client = properties.login_config().await?;
        Job::spawn(async move { Brokers::connect(client, &properties)?.topics(&config) }).await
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

    async fn run_all_checks(&self, findings: &mut Findings) -> Result<()> {
        let found = self.topics().await?;
        findings.pass("the brokers answer");
        self.config.examine_topics(found.len(), |topic| found.contains_key(topic), findings);
        admin::advise_on_retention(&self.properties, found.keys(), findings).await
    }

    async fn run(&self, link: Link) -> Result<()> {
        let mut client = self.properties.login_config().await?;
        if client.get("group.id").is_none() {
            client.set("group.id", default_group_id(&link.context.owner.identity));
        }
        let brokers = Brokers::connect_to_read(client, &self.properties, &self.config, link.context.memory)?;
        queue::run_read_loop(KafkaQueue::new(brokers, self.clone(), link.context.once, None), &self.config, link).await
    }

    fn server_resources(&self) -> Option<&dyn ServerResources> {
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

fn default_group_id(identity: &str) -> String {
    format!("inlet-{identity}")
}
