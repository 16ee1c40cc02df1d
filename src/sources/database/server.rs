//! The configuration keys that all database sources have in common.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::CopyLimits;
use super::replica_config::parse_replica;
use crate::connector::{ConnectorDefaults, Selection};
use crate::error::{Error, Result};
use crate::settings::{Block, KeySet, Password, Secret, comma_separated, one_of};
use crate::sources::mapping::TypeMapping;
use crate::sources::tls::{Tls, TlsMode};
use crate::units::{parse_duration, parse_flag};

pub const SERVER_KEYS: KeySet = KeySet(include_str!("server_keys.txt"));

/// What differs between the kinds of database server in these common keys.
pub struct ServerDialect {
    /// The source's own keys, which have the defaults of `port`, `password` and `ssl.mode`.
    pub keys: KeySet,
    /// The keys for [`ServerConfig::parameters`].
    pub parameter_keys: KeySet,
    pub schemes: &'static [&'static str],
    /// Sets the keys that the part of a URL after `://` names, and no defaults.
    pub read_url: fn(&mut Block, &str) -> Result<()>,
    pub takes_several_hosts: bool,
    /// What `metadata.list` may name.
    pub allowed_metadata: &'static [&'static str],
    /// Keys of JDBC and Debezium, each with inlet's own key for the same setting.
    pub synonyms: &'static [(&'static str, &'static str)],
}

#[derive(Clone)]
pub struct ServerConfig {
    pub hostname: String,
    pub port: u16,
    /// The hosts after the first, if the settings list several. [`Self::each_host`] returns a configuration for each.
    pub other_hosts: Vec<(String, u16)>,
    /// The client library's parameters that have no key of their own, with values that the source has checked.
    pub parameters: BTreeMap<String, String>,
    /// The replica that `copy-from` names. Apart from how to connect, its settings are those of the source.
    pub copy_from: Option<Arc<ServerConfig>>,
    pub username: String,
    pub password: Password,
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
    /// `tls_mode` is the mode that other keys imply. It applies if the block has no `ssl.mode`.
    pub fn parse(
        block: &mut Block,
        defaults: ConnectorDefaults,
        dialect: &ServerDialect,
        tls_mode: Option<TlsMode>,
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
        let ((hostname, port), other_hosts) = parse_hosts(block, dialect)?;

        Ok(Self {
            hostname,
            port,
            other_hosts,
            parameters: dialect.parameter_keys.read_all(block)?,
            copy_from: None,
            username: block.required_text("username")?,
            password: Password::parse(block, dialect.keys, "password")?,
            database: block.text("database"),
            tls: Tls::parse(block, dialect.keys, tls_mode)?,
            connect_timeout: SERVER_KEYS.read(block, "connect.timeout", parse_flink_duration)?,
            selection: Selection::parse(block)?,
            copy_limits: CopyLimits::parse(block, defaults)?,
            mapping: TypeMapping::parse(block, defaults.is_mirror_mode)?,
            metadata_columns: dialect.allowed_metadata.iter().filter(is_listed).map(ToString::to_string).collect(),
            reports_schema_changes: SERVER_KEYS.read(block, "schema-change.enabled", parse_flag)?,
        })
    }

    /// Takes `copy-from` out of the block. The replica inherits this configuration, which must therefore be complete.
    pub fn read_copy_from(&mut self, block: &mut Block, dialect: &ServerDialect) -> Result<()> {
        if let Some(setting) = block.take_setting("copy-from") {
            let replica = parse_replica(&setting.value, self, dialect);
            let locate = |error: Error| setting.locate_error(error.with_context("`copy-from`"));
            self.copy_from = Some(Arc::new(replica.map_err(locate)?));
        }
        Ok(())
    }

    /// One configuration for each host, in the order of the settings. A connection goes only to `hostname`.
    pub fn each_host(&self) -> Vec<Self> {
        let hosts = std::iter::once((self.hostname.clone(), self.port)).chain(self.other_hosts.clone());
        let only = |(index, (hostname, port)): (usize, HostAndPort)| {
            let mut parameters = self.parameters.clone();
            // libpq's `hostaddr` lists one address for each host.
            if let Some(addresses) = parameters.get_mut("hostaddr") {
                *addresses = addresses.split(',').nth(index).unwrap_or_default().to_owned();
            }
            Self { hostname, port, other_hosts: Vec::new(), parameters, ..self.clone() }
        };
        hosts.enumerate().map(only).collect()
    }

    /// Returns the password for one new connection. A password command gets the host, the port and the user in
    /// environment variables.
    pub async fn current_password(&self) -> Result<Option<Secret>> {
        let port = self.port.to_string();
        let login = [("INLET_HOST", &self.hostname), ("INLET_PORT", &port), ("INLET_USER", &self.username)];
        self.password.read(&login.map(|(name, value)| (name, value.as_str()))).await
    }

    /// As for the servers' own clients, a host that is a path stands for a Unix socket.
    pub fn is_unix_socket(&self) -> bool {
        cfg!(unix) && self.hostname.starts_with('/')
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub fn wants_commit_times(&self) -> bool {
        self.metadata_columns.iter().any(|name| name == "op_ts")
    }

    pub fn url(&self, scheme: &str) -> String {
        let others = String::from_iter(self.other_hosts.iter().map(|(host, port)| format!(",{host}:{port}")));
        let database = self.database.as_deref().unwrap_or("");
        format!("{scheme}://{}@{}:{}{others}/{database}", self.username, self.hostname, self.port)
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

type HostAndPort = (String, u16);

/// Takes `hostname` and `port` out of the block, and returns the first host and the others. One port applies to all
/// hosts, and an empty one in a list is the default.
pub(super) fn parse_hosts(block: &mut Block, dialect: &ServerDialect) -> Result<(HostAndPort, Vec<HostAndPort>)> {
    let names = block.required("hostname", |list| match Vec::from_iter(list.split(',').map(str::trim)) {
        names if names.contains(&"") => Err("a host's name is empty".into()),
        names if names.len() > 1 && !dialect.takes_several_hosts => {
            Err("give one address, which always leads to the primary".into())
        }
        names => Ok(Vec::from_iter(names.into_iter().map(String::from))),
    })?;
    let ports = dialect.keys.read(block, "port", |list| {
        let parse = |text: &str| {
            let text = Some(text.trim()).filter(|text| !text.is_empty()).unwrap_or(dialect.keys.default_of("port"));
            text.parse::<u16>().map_err(|_| format!("`{text}` is not a port"))
        };
        match list.split(',').map(parse).collect::<Result<Vec<u16>, String>>()? {
            ports if ports.len() == 1 || ports.len() == names.len() => Ok(ports),
            _ => Err("give one port, or one for each host".into()),
        }
    })?;
    let mut hosts = names.into_iter().zip(ports.into_iter().cycle());
    let first = hosts.next().ok_or_else(|| Error::internal("a list of hosts is empty"))?;
    Ok((first, hosts.collect()))
}

/// Parses a duration as Flink does, which also accepts a bare number of milliseconds and ISO 8601's `PT30S`.
pub(super) fn parse_flink_duration(text: &str) -> Result<Duration, String> {
    text.parse().map(Duration::from_millis).or_else(|_| parse_duration(text.strip_prefix("PT").unwrap_or(text)))
}

/// Renames the key `synonym` in the block to `key`. Fails if the block has both keys, with different values.
fn resolve_synonym(block: &mut Block, synonym: &str, key: &str) -> Result<()> {
    let value_of = |name: &str| block.peek(name).map(String::from);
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
