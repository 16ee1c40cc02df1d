//! Registers the `mongodb` source, with its configuration keys and the form of its URLs.

use std::sync::Arc;

use super::MongoSource;
use crate::connector::{SourceDescriptor, UrlForm};
use crate::error::Result;
use crate::settings::{Block, KeySet, PASSWORD_KEYS};
use crate::sources::database::COPY_KEYS;
use crate::sources::url::{ClusterAddress, UrlParts, is_inlet_key, set_decoded};

pub const KEYS: KeySet = KeySet(include_str!("keys.txt"));

pub static DESCRIPTOR: SourceDescriptor = SourceDescriptor {
    kind: "mongodb",
    title: "MongoDB",
    url: UrlForm { schemes: &["mongodb", "mongodb+srv"], example: "mongodb://host/db", set_keys },
    keys: &[COPY_KEYS, PASSWORD_KEYS, KEYS],
    selection_keys: &["database"],
    can_copy_again: true,
    build: |block, defaults| Ok(Arc::new(MongoSource::parse(block, defaults)?)),
};
inventory::submit!(&DESCRIPTOR);

/// Translates a source URL into configuration keys of `block`. `rest` is the part of the URL after `://`.
fn set_keys(block: &mut Block, scheme: &str, rest: &str) -> Result<()> {
    let url = UrlParts::split(rest);
    let ClusterAddress { hosts, path, parameters } = url.cluster_address()?;
    url.set_credentials(block);
    // The default scheme is left unset, because `set_decoded` skips empty values.
    let scheme = if scheme == KEYS.default_of("scheme") { "" } else { scheme };
    set_decoded(block, &[("scheme", scheme), ("hosts", hosts), ("database", path)]);
    let (for_inlet, for_driver): (Vec<_>, Vec<_>) = parameters.into_iter().partition(|(name, _)| is_inlet_key(name));
    set_decoded(block, &for_inlet);
    if !for_driver.is_empty() {
        let options = Vec::from_iter(for_driver.iter().map(|(name, value)| format!("{name}={value}")));
        block.set("connection.options", options.join("&"));
    }
    Ok(())
}
