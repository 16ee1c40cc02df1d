//! The configuration keys that all database sources have in common.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::CopyLimits;
use crate::connector::{ConnectorDefaults, Selection};
use crate::error::{Error, Result};
use crate::settings::{Block, KeySet, Secret, comma_separated, one_of};
use crate::sources::mapping::TypeMapping;
use crate::sources::tls::{Tls, TlsMode};
use crate::units::{parse_duration, parse_flag};

pub const SERVER_KEYS: KeySet = KeySet(include_str!("server_keys.txt"));

/// What differs between the kinds of database server in these common keys.
pub struct ServerDialect {
    pub port: u16,
    pub password_variable: &'static str,
    /// What `metadata.list` may name.
    pub allowed_metadata: &'static [&'static str],
    /// Keys of JDBC and Debezium, each with inlet's own key for the same setting.
    pub synonyms: &'static [(&'static str, &'static str)],
}

#[derive(Clone)]
pub struct ServerConfig {
    pub hostname: String,
    pub port: u16,
    /// The hosts after the first, if the settings list several. [`Self::each_host`] gives a way to connect to them.
    pub other_hosts: Vec<(String, u16)>,
    /// The client library's parameters that have no key of their own, with values that the source has checked.
    pub parameters: BTreeMap<String, String>,
    /// The replica that `copy-from` names. Apart from how to connect, its settings are those of the source.
    pub copy_from: Option<Arc<ServerConfig>>,
    pub username: String,
    pub password: Option<Secret>,
    pub database: Option<String>,
    pub tls: Tls,
    pub connect_timeout: Duration,
    pub selection: Selection,
    pub copy_limits: CopyLimits,
    pub mapping: TypeMapping,
    pub metadata_columns: Vec<String>,
    pub reports_schema_changes: bool,
}

impl ServerConfig {
    /// `tls_mode` applies if the block names no mode.
    pub fn parse(
        block: &mut Block,
        defaults: ConnectorDefaults,
        dialect: &ServerDialect,
        tls_mode: TlsMode,
    ) -> Result<Self> {
        for (synonym, key) in dialect.synonyms.iter().chain(&[("host", "hostname")]) {
            resolve_synonym(block, synonym, key)?;
        }
        // Debezium's other values for these keys would omit changes or truncate times.
        block.optional("debezium.skipped.operations", one_of(&["none"]))?;
        block.optional("debezium.time.precision.mode", one_of(&["adaptive", "adaptive_time_microseconds"]))?;
        block.optional("debezium.snapshot.mode", |mode| match mode {
            "initial" => Ok(()),
            _ => Err("`scan.startup.mode` says whether the tables are copied".into()),
        })?;
        let metadata = block.optional("metadata.list", |list| {
            comma_separated(list)
                .iter()
                .map(|name| one_of(dialect.allowed_metadata)(name))
                .collect::<Result<Vec<_>, _>>()
        })?;
        let is_listed = |name: &&&str| metadata.as_ref().is_some_and(|listed| listed.contains(name));
        let port = block.optional("port", |text| text.parse().map_err(|_| format!("`{text}` is not a port")))?;

        Ok(Self {
            hostname: block.required_text("hostname")?,
            port: port.unwrap_or(dialect.port),
            other_hosts: Vec::new(),
            parameters: BTreeMap::new(),
            copy_from: None,
            username: block.required_text("username")?,
            password: block.text("password").or_else(|| std::env::var(dialect.password_variable).ok()).map(Secret),
            database: block.text("database"),
            tls: Tls::parse(block, tls_mode)?,
            connect_timeout: SERVER_KEYS.read(block, "connect.timeout", parse_flink_duration)?,
            selection: Selection::parse(block)?,
            copy_limits: CopyLimits::parse(block, defaults)?,
            mapping: TypeMapping::parse(block, defaults.is_mirror_mode)?,
            metadata_columns: dialect.allowed_metadata.iter().filter(is_listed).map(ToString::to_string).collect(),
            reports_schema_changes: SERVER_KEYS.read(block, "schema-change.enabled", parse_flag)?,
        })
    }

    /// One configuration for each host, in the order of the settings. A connection goes only to `hostname`.
    pub fn each_host(&self) -> Vec<Self> {
        let hosts = std::iter::once((self.hostname.clone(), self.port)).chain(self.other_hosts.clone());
        hosts.map(|(hostname, port)| Self { hostname, port, other_hosts: Vec::new(), ..self.clone() }).collect()
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub fn wants_commit_times(&self) -> bool {
        self.metadata_columns.iter().any(|name| name == "op_ts")
    }

    pub fn url(&self, scheme: &str) -> String {
        format!(
            "{scheme}://{}@{}:{}/{}",
            self.username,
            self.hostname,
            self.port,
            self.database.as_deref().unwrap_or("")
        )
    }

    pub fn unreachable_error(&self, cause: impl std::fmt::Display) -> Error {
        Error::unreachable(format!("cannot connect to {}:{}: {cause}", self.hostname, self.port))
            .help("check the host and the port, and that the server is running and accepts connections from here")
    }

    /// Puts a time limit on the whole login, because a wrong port can accept a connection and then never answer.
    pub async fn with_connect_timeout<T>(&self, connecting: impl Future<Output = Result<T>>) -> Result<T> {
        let silent =
            |_| self.unreachable_error(format!("no answer in {}", humantime::format_duration(self.connect_timeout)));
        tokio::time::timeout(self.connect_timeout, connecting).await.map_err(silent)?
    }
}

/// Parses a duration as Flink does, which also accepts a bare number of milliseconds and ISO 8601's `PT30S`.
fn parse_flink_duration(text: &str) -> Result<Duration, String> {
    text.parse().map(Duration::from_millis).or_else(|_| parse_duration(text.strip_prefix("PT").unwrap_or(text)))
}

/// Renames the key `synonym` in the block to `key`. Fails if the block has both keys, with different values.
fn resolve_synonym(block: &mut Block, synonym: &str, key: &str) -> Result<()> {
    let value_of =
        |name: &str| block.settings.iter().find(|setting| setting.key == name).map(|setting| setting.value.clone());
    match (value_of(synonym), value_of(key)) {
        (Some(value), Some(own)) if !value.eq_ignore_ascii_case(&own) => {
            return block.reject_key(synonym, &format!("another key gives `{key}` another value"));
        }
        (Some(_), None) => {
            let synonyms = block.settings.iter_mut().filter(|setting| setting.key == synonym);
            synonyms.for_each(|setting| setting.key = key.into());
        }
        _ => {}
    }
    block.text(synonym);
    Ok(())
}
