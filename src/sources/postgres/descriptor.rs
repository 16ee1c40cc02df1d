//! The keys and the URLs of the `postgres` source.

use std::sync::Arc;

use super::PostgresSource;
use super::config::PASSWORD_VARIABLE;
use crate::connector::{SourceDescriptor, UrlForm};
use crate::error::Result;
use crate::settings::{Block, KeySet};
use crate::sources::database::{COPY_KEYS, SERVER_KEYS};
use crate::sources::tls::TLS_KEYS;
use crate::sources::url::{UrlParts, require_part};

pub const KEYS: KeySet = KeySet(include_str!("keys.txt"));
/// The environment variables from which `psql` takes the TLS settings that a URL leaves out. Ignoring them could make
/// the connection less secure than the user expects.
const TLS_VARIABLES: [(&str, &str); 2] = [("PGSSLMODE", "ssl.mode"), ("PGSSLROOTCERT", "ssl.ca")];

pub static DESCRIPTOR: SourceDescriptor = SourceDescriptor {
    kind: "postgres",
    title: "Postgres",
    url: UrlForm {
        schemes: &["postgres", "postgresql"],
        example: "postgres://user:password@host:5432/db",
        password_variable: PASSWORD_VARIABLE,
        set_keys,
    },
    keys: &[COPY_KEYS, SERVER_KEYS, TLS_KEYS, KEYS],
    selection_keys: &["database", "publication.name"],
    can_copy_again: true,
    build: |block, defaults| Ok(Arc::new(PostgresSource::parse(block, defaults)?)),
};
inventory::submit!(&DESCRIPTOR);

fn set_keys(block: &mut Block, _: &str, rest: &str) -> Result<()> {
    let from_variable = |(variable, key)| Some((key, std::env::var(variable).ok().filter(|value| !value.is_empty())?));
    UrlParts::split(rest).set_server_keys(block, TLS_VARIABLES.into_iter().filter_map(from_variable).collect())?;
    require_part(block, "database", "database")
}
