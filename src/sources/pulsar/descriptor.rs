//! The keys and the URLs of the `pulsar` source.

use std::sync::Arc;

use super::PulsarSource;
use crate::connector::{SourceDescriptor, UrlForm};
use crate::error::Result;
use crate::schema_registry::REGISTRY_KEYS;
use crate::settings::{Block, KeySet, PASSWORD_KEYS};
use crate::sources::formats::FORMAT_KEYS;
use crate::sources::queue::QUEUE_KEYS;
use crate::sources::tls::TLS_KEYS;
use crate::sources::url::{ClusterAddress, UrlParts, set_decoded, set_topics};

pub const KEYS: KeySet = KeySet(include_str!("keys.txt"));

pub static DESCRIPTOR: SourceDescriptor = SourceDescriptor {
    kind: "pulsar",
    title: "Pulsar",
    url: UrlForm { schemes: &["pulsar", "pulsar+ssl"], example: "pulsar://host:6650/topic", set_keys },
    keys: &[PASSWORD_KEYS, TLS_KEYS, QUEUE_KEYS, KEYS, FORMAT_KEYS, REGISTRY_KEYS],
    selection_keys: &["topic", "topic-pattern"],
    can_copy_again: false,
    build: |block, _| Ok(Arc::new(PulsarSource::parse(block)?)),
};
inventory::submit!(&DESCRIPTOR);

fn set_keys(block: &mut Block, scheme: &str, rest: &str) -> Result<()> {
    let url = UrlParts::split(rest);
    let ClusterAddress { hosts, path, parameters } = url.cluster_address()?;
    block.set("service-url", format!("{scheme}://{hosts}"));
    let (namespace, topics) = path.rsplit_once('/').filter(|_| path.contains('*')).unwrap_or(("", path));
    set_decoded(block, &[("namespace", namespace)]);
    set_topics(block, topics);
    set_decoded(block, &[("token", if url.password.is_empty() { url.user } else { url.password })]);
    set_decoded(block, &parameters);
    Ok(())
}
