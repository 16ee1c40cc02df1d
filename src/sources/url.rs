//! The parts of a URL that several sources read in the same way. No error here repeats a password.

use percent_encoding::percent_decode_str;
use url::Url;

use crate::error::{Error, Result};
use crate::settings::Block;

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

/// The prefixes of inlet's own keys. They pick out inlet's parameters in a URL whose other parameters go to the client
/// library.
const INLET_KEY_PREFIXES: &[&str] = &[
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

/// The part of a URL after `://`. It is still percent-encoded.
pub struct UrlParts<'a> {
    pub user: &'a str,
    pub password: &'a str,
    address: &'a str,
}

impl<'a> UrlParts<'a> {
    /// Users often leave `/`, `#` and `@` unescaped in passwords, so the credentials end at the last `@` outside the
    /// query parameters.
    pub fn split(rest: &'a str) -> Self {
        let in_parameters = |at: &usize| {
            rest[..*at].split_once('?').is_some_and(|(path, query)| path.contains('/') && query.contains('='))
        };
        let at = rest.rmatch_indices('@').map(|(at, _)| at).find(|at| !in_parameters(at));
        let (credentials, address) = at.map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        Self { user, password, address }
    }

    /// Sets the configuration keys from the URL of a database that has one host. Each of the `fallbacks` applies unless
    /// a URL parameter sets the same key.
    pub fn set_server_keys(&self, block: &mut Block, fallbacks: Vec<(&str, String)>) -> Result<()> {
        let url = Url::parse(&format!("database://{}", self.address));
        let url = url.map_err(|error| Error::usage(format!("the source URL is not valid: {error}")))?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let port = url.port().map(|port| port.to_string()).unwrap_or_default();
        set_decoded(block, &[("hostname", host), ("port", &port)]);
        self.set_credentials(block);
        set_decoded(block, &[("database", url.path().trim_matches('/'))]);
        fallbacks.into_iter().for_each(|(key, value)| block.set(key, value));
        for (name, value) in url.query_pairs() {
            let Some((_, key)) = PARAMETERS.iter().find(|(names, _)| names.contains(&name.as_ref())) else {
                let known = Vec::from_iter(PARAMETERS.iter().map(|(names, _)| names[0])).join(", ");
                return Err(Error::usage(format!("the URL parameter `{name}` is not supported"))
                    .help(format!("the parameters are {known}")));
            };
            block.set(*key, value);
        }
        require_part(block, "hostname", "host")?;
        require_part(block, "username", "user")
    }

    pub fn set_credentials(&self, block: &mut Block) {
        set_decoded(block, &[("username", self.user), ("password", self.password)]);
    }

    pub fn cluster_address(&self) -> Result<ClusterAddress<'a>> {
        let (place, query) = self.address.split_once('?').unwrap_or((self.address, ""));
        let (hosts, path) = place.split_once('/').unwrap_or((place, ""));
        if hosts.is_empty() {
            return Err(missing_part_error("host"));
        }
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        let parameters = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
        Ok(ClusterAddress { hosts, path: path.trim_matches('/'), parameters })
    }
}

/// The part after the credentials in a URL that may list several hosts, which `Url` cannot parse. It is still
/// percent-encoded.
pub struct ClusterAddress<'a> {
    pub hosts: &'a str,
    pub path: &'a str,
    pub parameters: Vec<(&'a str, &'a str)>,
}

/// Sets `topic`, or `topic-pattern` if the path has a `*`, which then stands for any text.
pub fn set_topics(block: &mut Block, path: &str) {
    let topics = decode(path);
    if topics.contains('*') {
        block.set("topic-pattern", regex::escape(&topics).replace("\\*", ".*").replace(',', "|"));
    } else {
        set_decoded(block, &[("topic", path)]);
    }
}

/// Whether a parameter is one of inlet's keys, and not one of the client library's.
pub fn is_inlet_key(name: &str) -> bool {
    INLET_KEY_PREFIXES.iter().any(|start| name.starts_with(start))
}

/// Fails unless the URL has set `key`. `part` is the error message's name for the missing part of the URL.
pub fn require_part(block: &Block, key: &str, part: &str) -> Result<()> {
    if block.settings.iter().any(|setting| setting.key == key) { Ok(()) } else { Err(missing_part_error(part)) }
}

fn missing_part_error(part: &str) -> Error {
    Error::usage(format!("the source URL names no {part}"))
}

/// Sets each key to its percent-decoded value, and skips empty values.
pub fn set_decoded(block: &mut Block, settings: &[(&str, &str)]) {
    settings.iter().filter(|(_, value)| !value.is_empty()).for_each(|(key, value)| block.set(*key, decode(value)));
}

pub fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use crate::registry::REGISTRY;

    fn value(location: &str, key: &str) -> String {
        let (block, _) = REGISTRY.parse_source_url(location).unwrap();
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
