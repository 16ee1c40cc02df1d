//! The source of `inlet sync`, as the `source` block that it stands for. No error here repeats a password.

use percent_encoding::percent_decode_str;
use url::Url;

use crate::error::{Error, Result};
use crate::settings::Block;

const FORMS: &str = "a source is postgres://user:password@host:5432/db, mysql://user:password@host:3306/db, \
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

/// Returns the block, and the variable in which that server's own tools look for a password.
pub fn describe_location(location: &str) -> Result<(Block, &'static str)> {
    let mut block = Block::new("source");
    let (scheme, rest) = location.split_once("://").unwrap_or(("", location));
    let (kind, password_variable) = match scheme.to_ascii_lowercase().as_str() {
        "postgres" | "postgresql" => ("postgres", super::postgres::PASSWORD_VARIABLE),
        "mysql" | "mariadb" => ("mysql", super::mysql::PASSWORD_VARIABLE),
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
    let url = Url::parse(&format!("{kind}://{address}"));
    let url = url.map_err(|error| Error::usage(format!("the source URL is not valid: {error}")).help(FORMS))?;
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port().map(|port| port.to_string()).unwrap_or_default();
    let database = url.path().trim_matches('/');
    for (key, value) in
        [("hostname", host), ("port", &port), ("username", user), ("password", password), ("database", database)]
    {
        if !value.is_empty() {
            block.set(key, decode(value));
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
    match needed.iter().find(|(key, _)| !has(key) && (kind, *key) != ("mysql", "database")) {
        Some((_, part)) => Err(Error::usage(format!("the source URL names no {part}")).help(FORMS)),
        None => Ok((block, password_variable)),
    }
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
