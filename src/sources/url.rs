//! The source of `inlet sync`, as the `source` block that it stands for. No error here repeats a password.

use percent_encoding::percent_decode_str;
use url::Url;

use crate::error::{Error, Result};
use crate::kafka_client;
use crate::settings::Block;

const FORMS: &str = "a source is postgres://user:password@host:5432/db, mysql://user:password@host:3306/db, \
                     mongodb://host/db, kafka://host:9092/topic, pulsar://host:6650/topic, \
                     a file or folder of JSON lines, or - for standard input";
/// URL parameters as each server's own tools spell them, and the key that each sets.
const PARAMETERS: &[(&[&str], &str)] = &[
    (&["user"], "username"),
    (&["password"], "password"),
    (&["host"], "hostname"),
    (&["port"], "port"),
    (&["sslmode", "ssl-mode", "sslMode"], "ssl.mode"),
    (&["sslrootcert", "ssl-ca"], "ssl.ca"),
    (&["sslcert", "ssl-cert"], "ssl.cert"),
    (&["sslkey", "ssl-key"], "ssl.key"),
    (&["publication"], "publication.name"),
    (&["slot"], "slot.name"),
    (&["server-id"], "server-id"),
];
/// The variables from which `psql` takes what a URL does not say about TLS. To ignore them would weaken the connection.
const POSTGRES_TLS_VARIABLES: [(&str, &str); 2] = [("PGSSLMODE", "ssl.mode"), ("PGSSLROOTCERT", "ssl.ca")];
/// How the keys start that are inlet's own, in a URL whose other parameters are the client library's.
const OWN_KEYS: &[&str] = &[
    "topic-pattern",
    "scan.",
    "schema.registry.",
    "metadata.list",
    "metadata.prefix",
    "properties.",
    "documents",
    "value.format",
    "format",
    "bad-messages",
];

/// What follows the scheme and the credentials. There may be several hosts, which `Url` does not take.
struct Address<'a> {
    hosts: &'a str,
    path: &'a str,
    /// Not decoded.
    parameters: Vec<(&'a str, &'a str)>,
}

/// Returns the block, and the variable in which that server's own tools look for a password.
pub fn describe_location(location: &str) -> Result<(Block, &'static str)> {
    let mut block = Block::new("source");
    let (scheme, rest) = location.split_once("://").unwrap_or(("", location));
    let scheme = scheme.to_ascii_lowercase();
    let (kind, password_variable) = match scheme.as_str() {
        "postgres" | "postgresql" => ("postgres", super::postgres::PASSWORD_VARIABLE),
        "mysql" | "mariadb" => ("mysql", super::mysql::PASSWORD_VARIABLE),
        "mongodb" | "mongodb+srv" => ("mongodb", super::mongodb::PASSWORD_VARIABLE),
        "kafka" | "redpanda" => ("kafka", kafka_client::PASSWORD_VARIABLE),
        "pulsar" | "pulsar+ssl" => ("pulsar", super::pulsar::PASSWORD_VARIABLE),
        "" | "file" => ("file", ""),
        _ => return Err(Error::usage(format!("{scheme}:// sources are not supported")).help(FORMS)),
    };
    block.set("type", kind);
    if kind == "file" {
        block.set("path", if scheme.is_empty() { rest.to_owned() } else { decode(rest) });
        return Ok((block, password_variable));
    }
    // Passwords hold `/`, `#` and `@` more often than people escape them, so the last `@` ends the credentials.
    let in_parameters =
        |at: &usize| rest[..*at].split_once('?').is_some_and(|(path, query)| path.contains('/') && query.contains('='));
    let at = rest.rmatch_indices('@').map(|(at, _)| at).find(|at| !in_parameters(at));
    let (credentials, address) = at.map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    match kind {
        "postgres" | "mysql" => describe_database(&mut block, kind, [user, password], address)?,
        "pulsar" => describe_pulsar(
            &mut block,
            &scheme,
            if password.is_empty() { user } else { password },
            &Address::parse(address)?,
        ),
        _ => {
            let address = Address::parse(address)?;
            set_decoded(&mut block, &[("username", user), ("password", password)]);
            if kind == "kafka" {
                describe_kafka(&mut block, &address)
            } else {
                describe_mongodb(&mut block, &scheme, &address)
            }
        }
    }
    Ok((block, password_variable))
}

fn lacks(part: &str) -> Error {
    Error::usage(format!("the source URL names no {part}")).help(FORMS)
}

fn describe_database(block: &mut Block, kind: &str, [user, password]: [&str; 2], address: &str) -> Result<()> {
    let url = Url::parse(&format!("{kind}://{address}"));
    let url = url.map_err(|error| Error::usage(format!("the source URL is not valid: {error}")).help(FORMS))?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port().map(|port| port.to_string()).unwrap_or_default();
    let database = url.path().trim_matches('/');
    set_decoded(
        block,
        &[("hostname", host), ("port", &port), ("username", user), ("password", password), ("database", database)],
    );
    if kind == "postgres" {
        for (variable, key) in POSTGRES_TLS_VARIABLES {
            if let Some(value) = std::env::var(variable).ok().filter(|value| !value.is_empty()) {
                block.set(key, value);
            }
        }
    }
    for (name, value) in url.query_pairs() {
        let Some((_, key)) = PARAMETERS.iter().find(|(names, _)| names.contains(&name.as_ref())) else {
            let known = Vec::from_iter(PARAMETERS.iter().map(|(names, _)| names[0])).join(", ");
            return Err(Error::usage(format!("the URL parameter `{name}` is not supported"))
                .help(format!("the parameters are {known}")));
        };
        block.set(*key, value);
    }
    let has = |key: &str| block.settings.iter().any(|setting| setting.key == key);
    let needed = [("hostname", "host"), ("username", "user"), ("database", "database")];
    needed
        .iter()
        .find(|(key, _)| !has(key) && (kind, *key) != ("mysql", "database"))
        .map_or(Ok(()), |(_, part)| Err(lacks(part)))
}

impl<'a> Address<'a> {
    fn parse(address: &'a str) -> Result<Self> {
        let (place, query) = address.split_once('?').unwrap_or((address, ""));
        let (hosts, path) = place.split_once('/').unwrap_or((place, ""));
        let parameters = query.split('&').filter(|it| !it.is_empty()).map(|it| it.split_once('=').unwrap_or((it, "")));
        if hosts.is_empty() {
            Err(lacks("host"))
        } else {
            Ok(Self { hosts, path: path.trim_matches('/'), parameters: parameters.collect() })
        }
    }

    /// A `*` in the path makes it a pattern, in which it stands for anything.
    fn set_topics(&self, block: &mut Block) {
        let topics = decode(self.path);
        if topics.contains('*') {
            block.set("topic-pattern", regex::escape(&topics).replace("\\*", ".*").replace(',', "|"));
        } else {
            set_decoded(block, &[("topic", self.path)]);
        }
    }
}

fn is_own(name: &str) -> bool {
    OWN_KEYS.iter().any(|start| name.starts_with(start))
}

fn describe_mongodb(block: &mut Block, scheme: &str, address: &Address) {
    let (own, drivers): (Vec<_>, Vec<_>) = address.parameters.iter().copied().partition(|(name, _)| is_own(name));
    set_decoded(
        block,
        &[
            ("scheme", if scheme == "mongodb" { "" } else { scheme }),
            ("hosts", address.hosts),
            ("database", address.path),
        ],
    );
    set_decoded(block, &own);
    if !drivers.is_empty() {
        block.set(
            "connection.options",
            Vec::from_iter(drivers.iter().map(|(name, value)| format!("{name}={value}"))).join("&"),
        );
    }
}

fn describe_kafka(block: &mut Block, address: &Address) {
    block.set(kafka_client::SERVERS_KEY, address.hosts);
    address.set_topics(block);
    for (name, value) in &address.parameters {
        block.set(if is_own(name) { (*name).to_owned() } else { format!("properties.{name}") }, decode(value));
    }
}

fn describe_pulsar(block: &mut Block, scheme: &str, token: &str, address: &Address) {
    block.set("service-url", format!("{scheme}://{}", address.hosts));
    match address.path.rsplit_once('/').filter(|_| address.path.contains('*')) {
        Some((namespace, path)) => {
            set_decoded(block, &[("namespace", namespace)]);
            Address { hosts: address.hosts, path, parameters: Vec::new() }.set_topics(block);
        }
        None => address.set_topics(block),
    }
    set_decoded(block, &[("token", token)]);
    set_decoded(block, &address.parameters);
}

/// Leaves out the empty ones.
fn set_decoded(block: &mut Block, settings: &[(&str, &str)]) {
    settings.iter().filter(|(_, value)| !value.is_empty()).for_each(|(key, value)| block.set(*key, decode(value)));
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(location: &str, key: &str) -> String {
        let (block, _) = describe_location(location).unwrap();
        block.settings.into_iter().find(|setting| setting.key == key).unwrap().value
    }

    #[test]
    fn passwords_may_hold_anything() {
        for (written, meant) in [("p%40ss", "p@ss"), ("p@ss", "p@ss"), ("12/3#4?5", "12/3#4?5"), ("a:b", "a:b")] {
            let location = format!("postgres://me:{written}@[::1]:5433/my%20shop?sslrootcert=/home/a@b/ca.pem");
            assert_eq!(value(&location, "password"), meant);
            assert_eq!(value(&location, "hostname"), "::1");
            assert_eq!(value(&location, "database"), "my shop");
        }
    }
}
