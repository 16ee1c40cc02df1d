//! The keys of the `postgres` source.

use std::sync::Arc;

use super::PostgresSource;
use super::url::{LIBPQ_KEYS, SCHEMES, set_keys};
use crate::connector::{SourceDescriptor, UrlForm};
use crate::settings::{KeySet, PASSWORD_KEYS};
use crate::sources::database::{COPY_KEYS, SERVER_KEYS};
use crate::sources::tls::TLS_KEYS;

pub const KEYS: KeySet = KeySet(include_str!("keys.txt"));

pub static DESCRIPTOR: SourceDescriptor = SourceDescriptor {
    kind: "postgres",
    title: "Postgres",
    url: UrlForm { schemes: SCHEMES, example: "postgres://user:password@host:5432/db", set_keys },
    keys: &[COPY_KEYS, SERVER_KEYS, PASSWORD_KEYS, TLS_KEYS, KEYS, LIBPQ_KEYS],
    selection_keys: &["database", "publication.name"],
    can_copy_again: true,
    build: |block, defaults| Ok(Arc::new(PostgresSource::parse(block, defaults)?)),
};
inventory::submit!(&DESCRIPTOR);
