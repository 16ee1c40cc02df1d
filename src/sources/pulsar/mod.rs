//! The Pulsar source. It reads through one exclusive subscription, which makes the brokers retain each message until a
//! checkpoint includes it.
//!
//! The `pulsar` crate supplies the protocol's types and framing. inlet does not use the crate's consumer, for two
//! reasons. That consumer cannot decompress the Snappy format that Pulsar's other clients write. It also hides the
//! subscription's acknowledged position, which inlet needs in order to detect that unread messages are gone.

mod chunks;
mod cluster;
mod connection;
mod cursor;
mod descriptor;
mod entries;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod partition;
mod protobuf_schemas;
mod reader;
mod schemas;
mod server_resources;

use std::sync::Arc;

use async_trait::async_trait;
use descriptor::DESCRIPTOR;

use self::cluster::{Cluster, ServiceConfig, partition_url};
use self::reader::PulsarQueue;
use super::queue::{self, QueueConfig, StartupMode};
use crate::connector::{Findings, Link, ServerResources, Source, SourceDescriptor};
use crate::error::{Error, Result};
use crate::settings::Block;

pub struct PulsarSource {
    service: Arc<ServiceConfig>,
    subscription: Option<String>,
    config: Arc<QueueConfig>,
}

impl PulsarSource {
    pub fn parse(block: &mut Block) -> Result<Self> {
        let (service, config) = (ServiceConfig::parse(block)?, QueueConfig::parse(block, descriptor::KEYS)?);
        if matches!(config.startup, StartupMode::SpecificOffsets(_) | StartupMode::GroupOffsets) {
            let error = Error::usage("`scan.startup.mode`: Pulsar has neither offsets nor groups");
            return Err(block.locate_error(
                error.help("use earliest, latest or timestamp; a subscription that exists starts where it is"),
            ));
        }
        config.topics.iter().try_for_each(|topic| service.full_name(topic).map(drop))?;
        Ok(Self { service: Arc::new(service), subscription: block.text("subscription"), config: Arc::new(config) })
    }

    fn subscription(&self, identity: &str) -> String {
        self.subscription.clone().unwrap_or_else(|| format!("inlet-{identity}"))
    }
}

#[async_trait]
impl Source for PulsarSource {
    fn descriptor(&self) -> &'static SourceDescriptor {
        &DESCRIPTOR
    }

    fn describe(&self) -> String {
        format!("{}/{}", self.service.url, self.config.describe())
    }

    fn default_name(&self) -> String {
        self.config.default_name()
    }

    async fn check(&self) -> Result<()> {
        Cluster::new(self.service.clone()).0.topics(&self.config).await.map(drop)
    }

    async fn run_all_checks(&self, findings: &mut Findings) -> Result<()> {
        let found = Cluster::new(self.service.clone()).0.topics(&self.config).await?;
        findings.pass("the brokers answer; a subscription will hold what the lake lacks");
        let has = |topic: &str| {
            let name = self.service.full_name(topic).unwrap_or_default();
            found.iter().any(|(existing, numbers)| {
                *existing == name || numbers.iter().any(|nth| partition_url(existing, *nth).ends_with(&name))
            })
        };
        self.config.examine_topics(found.len(), has, findings);
        Ok(())
    }

    fn server_resources(&self) -> Option<&dyn ServerResources> {
        Some(self)
    }

    async fn run(&self, link: Link) -> Result<()> {
        let subscription = self.subscription(&link.context.owner.identity);
        let queue = PulsarQueue::new(self.service.clone(), subscription, self.config.clone(), link.context.once);
        queue::run_read_loop(queue, &self.config, link).await
    }
}
