//! Reads a URL as MySQL Shell does. Its parameters may also be options of the `mysql` client, or Connector/J's.

use super::descriptor::KEYS;
use crate::error::{Error, Result};
use crate::settings::{Block, KeySet};
use crate::sources::url::{UrlParts, require_part, server_key, set_parameter, unknown_parameter_error};

pub const SCHEMES: &[&str] = &["mysql", "mariadb"];
pub const CLIENT_KEYS: KeySet = KeySet(include_str!("client_keys.txt"));

pub fn set_keys(block: &mut Block, _: &str, rest: &str) -> Result<()> {
    read_url(block, rest)?;
    require_part(block, "hostname", "host")?;
    require_part(block, "username", "user")
}

pub fn read_url(block: &mut Block, rest: &str) -> Result<()> {
    let rest = encode_socket_path(rest);
    let is_parameter = |name: &str| to_setting(name, "0").is_ok();
    for (name, value) in UrlParts::split_before_parameters(&rest, is_parameter).set_server_keys(block, is_parameter)? {
        if let Some((key, value)) = to_setting(&name, &value)? {
            set_parameter(block, key, value)?;
        }
    }
    Ok(())
}

/// In place of the host, a URL may have a socket as `(/run/my.sock)` or as `/run%2Fmy.sock`. Returns the URL with the
/// path's slashes encoded, so that it splits like any other.
fn encode_socket_path(rest: &str) -> String {
    let address = UrlParts::split(rest).address;
    let credentials = &rest[..rest.len() - address.len()];
    let has_encoded_slash = |path: &&str| path.split(['/', '?']).next().is_some_and(|it| it.contains("%2F"));
    match address.strip_prefix("(/").and_then(|path| path.split_once(')')) {
        Some((path, after)) => format!("{credentials}%2F{}{after}", path.replace('/', "%2F")),
        None => match address.strip_prefix('/').filter(has_encoded_slash) {
            Some(path) => format!("{credentials}%2F{path}"),
            None => rest.to_owned(),
        },
    }
}

/// Returns the key and the value that a parameter stands for, or `None` if it asks for the default.
fn to_setting(name: &str, value: &str) -> Result<Option<(String, String)>> {
    // The `mysql` client accepts `_` in place of `-`. In MySQL Shell's URLs, a path is written in parentheses and a
    // list in brackets.
    let option = name.replace('_', "-").replace("tls-versions", "tls-version");
    let between = |[open, close]: [char; 2]| value.strip_prefix(open)?.strip_suffix(close);
    let bare = between(['(', ')']).or(between(['[', ']'])).filter(|_| name != "password").unwrap_or(value);
    let (client, jdbc) = (format!("client.{option}"), format!("jdbc.properties.{name}"));
    let is_off = matches!(value.to_ascii_lowercase().as_str(), "0" | "false" | "off");
    let (key, value) = match option.as_str() {
        "server-id" => ("server-id", bare.to_owned()),
        "socket" | "unix-socket" => ("hostname", bare.to_owned()),
        "schema" => ("database", bare.to_owned()),
        "ssl-capath" => ("ssl.ca", bare.to_owned()),
        "ssl" => ("ssl.mode", if is_off { "disable" } else { "require" }.to_owned()),
        "useSSL" if is_off => ("ssl.mode", "disable".to_owned()),
        "ssl-verify-server-cert" | "verifyServerCertificate" | "requireSSL" | "connect-timeout" if is_off => {
            return Ok(None);
        }
        "requireSSL" => ("ssl.mode", "require".to_owned()),
        "verifyServerCertificate" => ("ssl.mode", "verify-ca".to_owned()),
        "ssl-verify-server-cert" => ("ssl.mode", "verify-full".to_owned()),
        // MySQL Shell takes milliseconds, and the `mysql` client takes seconds. A number below 1000 is read as seconds,
        // because a timeout of less than a second is unlikely.
        "connect-timeout" => match value.parse::<u32>() {
            Ok(seconds @ ..1000) => ("connect.timeout", format!("{seconds}s")),
            Ok(milliseconds) => ("connect.timeout", format!("{milliseconds}ms")),
            Err(_) => return Err(Error::usage("connect-timeout is not a number").help("give it in milliseconds")),
        },
        _ => {
            let listed = [(CLIENT_KEYS, &client), (KEYS, &jdbc)].into_iter().find(|(keys, key)| keys.contains(key));
            match server_key(&option).or(listed.map(|(_, key)| key.as_str())) {
                Some(key) => (key, bare.to_owned()),
                None => return Err(unknown_parameter_error(name, "MySQL Shell")),
            }
        }
    };
    Ok(Some((key.to_owned(), value)))
}
