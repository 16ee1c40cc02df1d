//! The parts of a URL that several sources read in the same way. No error here repeats a password.

use percent_encoding::percent_decode_str;

use super::tls::{TlsMode, parse_mode};
use crate::error::{Error, Result};
use crate::settings::Block;

/// The parameters that the URLs of Postgres and MySQL have in common, as either server's tools spell them, and the key
/// that each sets.
const SERVER_PARAMETERS: &[(&[&str], &str)] = &[
    (&["user"], "username"),
    (&["password"], "password"),
    (&["password-file"], "password-file"),
    (&["host"], "hostname"),
    (&["port"], "port"),
    (&["dbname", "database"], "database"),
    (&["sslmode", "ssl-mode", "sslMode"], "ssl.mode"),
    (&["sslrootcert", "ssl-ca"], "ssl.ca"),
    (&["sslcert", "ssl-cert"], "ssl.cert"),
    (&["sslkey", "ssl-key"], "ssl.key"),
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
    "key.format",
    "protobuf.",
    "format",
    "bad-messages",
];

/// The part of a URL after `://`. It is still percent-encoded.
pub struct UrlParts<'a> {
    pub user: &'a str,
    pub password: &'a str,
    /// Everything after the credentials.
    pub address: &'a str,
}

impl<'a> UrlParts<'a> {
    pub fn split(rest: &'a str) -> Self {
        Self::split_before_parameters(rest, |name| server_key(name).is_some() || is_inlet_key(name))
    }

    /// Users often leave `/`, `?`, `#` and `@` unescaped in passwords, so the credentials end at the last `@` outside
    /// the query parameters. Without a path, a `?` starts the parameters only if `is_parameter` knows the next name.
    pub fn split_before_parameters(rest: &'a str, is_parameter: impl Fn(&str) -> bool) -> Self {
        let in_parameters = |at: &usize| {
            rest[..*at].match_indices('?').any(|(mark, _)| {
                let is_after_path = rest[..mark].contains('/') && !rest[..mark].contains('?');
                rest[mark + 1..*at].split_once('=').is_some_and(|(name, _)| is_after_path || is_parameter(name))
            })
        };
        let at = rest.rmatch_indices('@').map(|(at, _)| at).find(|at| !in_parameters(at));
        let (credentials, address) = at.map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        Self { user, password, address }
    }

    /// Sets the keys for the credentials, the hosts and the database, where the URL has these parts. Returns the
    /// decoded parameters, in which a `+` stands for itself.
    pub fn set_server_keys(
        &self,
        block: &mut Block,
        is_parameter: impl Fn(&str) -> bool,
    ) -> Result<Vec<(String, String)>> {
        let ClusterAddress { hosts, path, parameters } = self.address_parts();
        // The error does not name the parameter, because that may be the rest of a password with an `&` in it.
        if parameters.iter().skip_while(|(name, _)| *name != "password").any(|(name, _)| !is_parameter(&decode(name))) {
            return Err(Error::usage("a URL parameter that comes after the password is not supported")
                .help("in a password, write `&` as %26; or put the password last, to see which parameter it is"));
        }
        let (names, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(split_host).collect::<Result<_>>()?;
        let ports = if ports.iter().all(|port| port.is_empty()) { String::new() } else { ports.join(",") };
        set_decoded(block, &[("hostname", &names.join(",")), ("port", &ports)]);
        self.set_credentials(block);
        set_decoded(block, &[("database", path)]);
        Ok(parameters.into_iter().map(|(name, value)| (decode(name), decode(value))).collect())
    }

    pub fn set_credentials(&self, block: &mut Block) {
        set_decoded(block, &[("username", self.user), ("password", self.password)]);
    }

    pub fn cluster_address(&self) -> Result<ClusterAddress<'a>> {
        let address = self.address_parts();
        if address.hosts.is_empty() { Err(missing_part_error("host")) } else { Ok(address) }
    }

    fn address_parts(&self) -> ClusterAddress<'a> {
        let (place, query) = self.address.split_once('?').unwrap_or((self.address, ""));
        let (hosts, path) = place.split_once('/').unwrap_or((place, ""));
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        let parameters = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
        ClusterAddress { hosts, path: path.trim_matches('/'), parameters }
    }
}

/// Splits `host:port` or `[address]:port`. Either part may be empty.
fn split_host(text: &str) -> Result<(&str, &str)> {
    let invalid = |cause| Error::usage(format!("the source URL is not valid: {cause}"));
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => {
            let (address, rest) = rest.split_once(']').ok_or_else(|| invalid("invalid IPv6 address"))?;
            (address, rest.strip_prefix(':').unwrap_or(rest))
        }
        None => text.split_once(':').unwrap_or((text, "")),
    };
    if port.is_empty() || port.parse::<u16>().is_ok() { Ok((host, port)) } else { Err(invalid("invalid port number")) }
}

/// The key that a parameter of any database server's URL sets.
pub fn server_key(parameter: &str) -> Option<&'static str> {
    SERVER_PARAMETERS.iter().find(|(names, _)| names.contains(&parameter)).map(|(_, key)| *key)
}

/// Sets the key of a parameter. Several parameters can ask for a mode of TLS, and then the strictest one applies,
/// whatever their order.
pub fn set_parameter(block: &mut Block, key: String, value: String) -> Result<()> {
    if let Some(earlier) = block.peek(&key).filter(|_| key == "ssl.mode") {
        let parse = |text: &str| parse_mode(text).map_err(|cause| Error::usage(cause).help("correct the mode of TLS"));
        let (earlier, later) = (parse(earlier)?, parse(&value)?);
        if earlier != later && earlier.min(later) == TlsMode::Disable {
            return Err(Error::usage("the URL's parameters turn TLS both on and off").help("keep only one of them"));
        } else if earlier > later {
            return Ok(());
        }
    }
    block.set(key, value);
    Ok(())
}

/// `client` is the program whose parameters the URL takes.
pub fn unknown_parameter_error(name: &str, client: &str) -> Error {
    Error::usage(format!("the URL parameter `{name}` is not supported"))
        .help(format!("remove it, or spell it as {client} does, like sslmode"))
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
    if block.peek(key).is_some() { Ok(()) } else { Err(missing_part_error(part)) }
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

    #[test]
    fn parameters_keep_a_plus_and_may_follow_the_host() {
        for scheme in ["postgres", "mysql"] {
            for place in ["db", "db:5", "db:5/shop", "other:pw@db"] {
                let location = format!("{scheme}://{place}?user=me@corp&password=a+b%2B@c#d&dbname=shop");
                let values = ["hostname", "username", "password", "database"].map(|key| value(&location, key));
                assert_eq!(values, ["db", "me@corp", "a+b+@c#d", "shop"], "{location}");
            }
            assert_eq!(value(&format!("{scheme}://me:12?a=b@db/shop"), "password"), "12?a=b");
        }
    }

    #[test]
    fn no_parameter_weakens_the_tls_that_another_asks_for() {
        for (scheme, strict, weak, mode) in [
            ("postgres", "sslmode=verify-full", "ssl=true", "verify-full"),
            ("postgres", "sslmode=verify-ca", "requiressl=1", "verify-ca"),
            ("mysql", "ssl-mode=VERIFY_IDENTITY", "ssl=true", "VERIFY_IDENTITY"),
            ("mysql", "ssl-verify-server-cert=1", "ssl=1", "verify-full"),
            ("mysql", "verifyServerCertificate=true", "ssl=1", "verify-ca"),
            ("mysql", "requireSSL=true", "ssl-mode=PREFERRED", "require"),
        ] {
            for (first, second) in [(strict, weak), (weak, strict)] {
                assert_eq!(value(&format!("{scheme}://me@db/shop?{first}&{second}"), "ssl.mode"), mode);
            }
            assert!(REGISTRY.parse_source_url(&format!("{scheme}://me@db/shop?{strict}&sslmode=disable")).is_err());
        }
    }

    #[test]
    fn hosts_may_be_lists_and_sockets() {
        let several = "postgres://me@one,[::1]:5433,%2Frun%2Fpostgresql:6/shop";
        assert_eq!([value(several, "hostname"), value(several, "port")], ["one,::1,/run/postgresql", ",5433,6"]);
        assert_eq!(value("postgres:///shop?host=/run/pg&user=me", "hostname"), "/run/pg");
        for socket in ["(/run/my.sock)/shop", "/run%2Fmy.sock/shop", "localhost/shop?socket=(/run/my.sock)"] {
            let location = format!("mysql://me@{socket}");
            assert_eq!([value(&location, "hostname"), value(&location, "database")], ["/run/my.sock", "shop"]);
        }
    }
}
