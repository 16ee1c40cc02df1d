//! Reads a URL as `psql` does. What the URL leaves out comes from its service, then from the `PG*` environment
//! variables, and then from libpq's defaults.

use std::path::Path;

use super::client_files::{home_file, service_parameters, variable};
use crate::error::{Error, Result};
use crate::settings::{Block, KeySet};
use crate::sources::url::{UrlParts, require_part, server_key, set_parameter, unknown_parameter_error};

pub const SCHEMES: &[&str] = &["postgres", "postgresql"];
pub const LIBPQ_KEYS: KeySet = KeySet(include_str!("libpq_keys.txt"));
/// Where Linux distributions put the server's socket. Postgres's own builds use `/tmp`.
const SOCKET_FOLDER: &str = "/var/run/postgresql";
/// libpq's environment variables, with the parameter that each stands for. `PGPASSWORD` and `PGPASSFILE` are read when
/// they are needed, so they also serve a pipeline file.
const VARIABLES: [(&str, &str); 23] = [
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGPORT", "port"),
    ("PGDATABASE", "dbname"),
    ("PGUSER", "user"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGOPTIONS", "options"),
    ("PGAPPNAME", "application_name"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLSNI", "sslsni"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMAXPROTOCOLVERSION", "ssl_max_protocol_version"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
];

/// Sets the keys for a source's URL, with all of libpq's fallbacks.
pub fn set_keys(block: &mut Block, _: &str, rest: &str) -> Result<()> {
    let service = set_url_parts(block, rest)?;
    add_service(block, service.or_else(|| variable("PGSERVICE")))?;
    let from_variable = |(name, parameter): (&str, &str)| Some((parameter.to_owned(), variable(name)?));
    add_missing(block, VARIABLES.into_iter().filter_map(from_variable))?;
    let defaults = default_parameters(block);
    add_missing(block, defaults)?;
    require_part(block, "username", "user")
}

/// Sets only the keys that the URL and its service name.
pub fn read_url(block: &mut Block, rest: &str) -> Result<()> {
    let service = set_url_parts(block, rest)?;
    add_service(block, service)
}

/// Returns the service that the URL names.
fn set_url_parts(block: &mut Block, rest: &str) -> Result<Option<String>> {
    let is_parameter = |name: &str| name == "service" || to_setting(name, "0").is_ok();
    let url = UrlParts::split_before_parameters(rest, is_parameter);
    let mut service = None;
    for (name, value) in url.set_server_keys(block, is_parameter)? {
        if name == "service" {
            service = Some(value);
        } else if let Some((key, value)) = to_setting(&name, &value)? {
            set_parameter(block, key, value)?;
        }
    }
    Ok(service)
}

fn add_service(block: &mut Block, service: Option<String>) -> Result<()> {
    service.map_or(Ok(()), |service| add_missing(block, service_parameters(&service)?))
}

/// Sets the key of each parameter, unless the block has it already.
fn add_missing(block: &mut Block, parameters: impl IntoIterator<Item = (String, String)>) -> Result<()> {
    let mut fallbacks = Block::new(&block.name);
    for (name, value) in parameters {
        if let Some((key, value)) = to_setting(&name, &value)? {
            set_parameter(&mut fallbacks, key, value)?;
        }
    }
    fallbacks.settings.retain(|setting| block.peek(&setting.key).is_none());
    block.settings.extend(fallbacks.settings);
    Ok(())
}

/// Returns the key and the value that a parameter stands for, or `None` if it asks for the default.
fn to_setting(name: &str, value: &str) -> Result<Option<(String, String)>> {
    let own = format!("libpq.{name}");
    let (key, value) = match (name, value) {
        ("publication", _) => ("publication.name", value.to_owned()),
        ("slot", _) => ("slot.name", value.to_owned()),
        ("ssl", "true") | ("requiressl", "1") => ("ssl.mode", "require".into()),
        ("requiressl", _) => return Ok(None),
        ("connect_timeout", _) => match value.trim().parse::<i32>() {
            Ok(seconds @ 1..) => ("connect.timeout", format!("{seconds}s")),
            Ok(_) => return Ok(None),
            Err(_) => return Err(Error::usage("connect_timeout is not a number").help("give it in seconds")),
        },
        _ => match server_key(name).or(LIBPQ_KEYS.contains(&own).then_some(own.as_str())) {
            Some(key) => (key, value.to_owned()),
            None => return Err(unknown_parameter_error(name, "psql")),
        },
    };
    Ok((!value.is_empty()).then(|| (key.to_owned(), value)))
}

/// libpq's defaults, some of which depend on the keys that the block has so far.
fn default_parameters(block: &Block) -> Vec<(String, String)> {
    let socket_folder = if Path::new(SOCKET_FOLDER).is_dir() { SOCKET_FOLDER } else { "/tmp" };
    let user = block.peek("username").map(String::from).or_else(|| whoami::username().ok());
    let file = |name: &str| home_file(&format!(".postgresql/{name}")).map(|path| path.to_string_lossy().into_owned());
    let insists_on_tls = block.peek("ssl.mode").is_some_and(|mode| mode == "require" || mode.starts_with("verify"));
    let key = file("postgresql.key");
    let has_key = key.is_some() || block.peek("ssl.key").is_some();
    let certificate = block.peek("ssl.cert").map(String::from).or_else(|| file("postgresql.crt").filter(|_| has_key));
    let defaults = [
        ("host", Some(block.peek("libpq.hostaddr").unwrap_or(socket_folder).to_owned())),
        ("user", user.clone()),
        ("dbname", user),
        ("sslrootcert", file("root.crt").filter(|_| insists_on_tls)),
        ("sslcrl", file("root.crl").filter(|_| insists_on_tls)),
        ("sslkey", key.filter(|_| certificate.is_some())),
        ("sslcert", certificate),
    ];
    defaults.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}
