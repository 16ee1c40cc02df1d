//! The keys and the URLs of the `kafka` source.

use std::sync::Arc;

use super::KafkaSource;
use crate::connector::{SourceDescriptor, UrlForm};
use crate::error::Result;
use crate::kafka_client::{LOGIN_KEYS, SERVERS_KEY};
use crate::schema_registry::REGISTRY_KEYS;
use crate::settings::{Block, KeySet, PASSWORD_KEYS};
use crate::sources::formats::FORMAT_KEYS;
use crate::sources::queue::QUEUE_KEYS;
use crate::sources::url::{ClusterAddress, UrlParts, decode, is_inlet_key, set_topics};

pub const KEYS: KeySet = KeySet(include_str!("keys.txt"));

pub static DESCRIPTOR: SourceDescriptor = SourceDescriptor {
    kind: "kafka",
    title: "Kafka",
    url: UrlForm { schemes: &["kafka", "redpanda"], example: "kafka://host:9092/topic", set_keys },
    keys: &[PASSWORD_KEYS, QUEUE_KEYS, KEYS, LOGIN_KEYS, FORMAT_KEYS, REGISTRY_KEYS],
    selection_keys: &["topic", "topic-pattern"],
    can_copy_again: false,
    build: |block, _| Ok(Arc::new(KafkaSource::parse(block)?)),
};
inventory::submit!(&DESCRIPTOR);

fn set_keys(block: &mut Block, _: &str, rest: &str) -> Result<()> {
    let url = UrlParts::split(rest);
    let ClusterAddress { hosts, path, parameters } = url.cluster_address()?;
    url.set_credentials(block);
    block.set(SERVERS_KEY, hosts);
    set_topics(block, path);
    for (name, value) in parameters {
        block.set(if is_inlet_key(name) { name.to_owned() } else { format!("properties.{name}") }, decode(value));
    }
    Ok(())
}
