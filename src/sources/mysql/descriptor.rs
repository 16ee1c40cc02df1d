//! The keys and the URLs of the `mysql` source.

use std::sync::Arc;

use super::MySqlSource;
use super::config::PASSWORD_VARIABLE;
use crate::connector::{SourceDescriptor, UrlForm};
use crate::error::Result;
use crate::settings::{Block, KeySet};
use crate::sources::database::{COPY_KEYS, SERVER_KEYS};
use crate::sources::tls::TLS_KEYS;
use crate::sources::url::UrlParts;

pub const KEYS: KeySet = KeySet(include_str!("keys.txt"));

pub static DESCRIPTOR: SourceDescriptor = SourceDescriptor {
    kind: "mysql",
    title: "MySQL",
    url: UrlForm {
        schemes: &["mysql", "mariadb"],
        example: "mysql://user:password@host:3306/db",
        password_variable: PASSWORD_VARIABLE,
        set_keys,
    },
    keys: &[COPY_KEYS, SERVER_KEYS, TLS_KEYS, KEYS],
    selection_keys: &["database"],
    can_copy_again: true,
    build: |block, defaults| Ok(Arc::new(MySqlSource::parse(block, defaults)?)),
};
inventory::submit!(&DESCRIPTOR);

fn set_keys(block: &mut Block, _: &str, rest: &str) -> Result<()> {
    UrlParts::split(rest).set_server_keys(block, Vec::new())
}
