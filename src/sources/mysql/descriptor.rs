//! The keys of the `mysql` source.

use std::sync::Arc;

use super::MySqlSource;
use super::url::{CLIENT_KEYS, SCHEMES, set_keys};
use crate::connector::{SourceDescriptor, UrlForm};
use crate::settings::{KeySet, PASSWORD_KEYS};
use crate::sources::database::{COPY_KEYS, SERVER_KEYS};
use crate::sources::tls::TLS_KEYS;

pub const KEYS: KeySet = KeySet(include_str!("keys.txt"));

pub static DESCRIPTOR: SourceDescriptor = SourceDescriptor {
    kind: "mysql",
    title: "MySQL",
    url: UrlForm { schemes: SCHEMES, example: "mysql://user:password@host:3306/db", set_keys },
    keys: &[COPY_KEYS, SERVER_KEYS, PASSWORD_KEYS, TLS_KEYS, KEYS, CLIENT_KEYS],
    selection_keys: &["database"],
    can_copy_again: true,
    build: |block, defaults| Ok(Arc::new(MySqlSource::parse(block, defaults)?)),
};
inventory::submit!(&DESCRIPTOR);
