//! Parses the URL of `copy-from`. What the URL leaves out is taken from the source's configuration.

use super::server::{ServerConfig, ServerDialect, parse_flink_duration, parse_hosts};
use crate::error::{Error, Result};
use crate::settings::{Block, Password};
use crate::sources::tls::{CaSource, Tls};

/// The client parameters that say which server to reach, and so cannot apply to another. Some proxies route by
/// `options`.
const ROUTING_PARAMETERS: [&str; 3] = ["hostaddr", "target_session_attrs", "options"];

pub(super) fn parse_replica(url: &str, source: &ServerConfig, dialect: &ServerDialect) -> Result<ServerConfig> {
    let example = format!("write the replica's URL, such as {}://replica.example.com", dialect.schemes[0]);
    let is_own_scheme = |(scheme, _): &(&str, &str)| dialect.schemes.contains(&scheme.to_ascii_lowercase().as_str());
    let Some((_, rest)) = url.split_once("://").filter(is_own_scheme) else {
        return Err(Error::usage("it is not a URL of the source's kind").help(example));
    };
    let mut block = Block::new("source");
    (dialect.read_url)(&mut block, rest).map_err(|error| error.or_help(&example))?;
    if block.peek("hostname").is_none() {
        return Err(Error::usage("the URL names no host").help(example));
    }
    let ((hostname, port), other_hosts) = parse_hosts(&mut block, dialect)?;
    let username = block.text("username").unwrap_or_else(|| source.username.clone());
    let password = match Password::parse_given(&mut block, "password")? {
        Some(password) => password,
        // A password command gets the user's name in `INLET_USER`, so it can also serve a different user.
        None if username == source.username || matches!(source.password, Password::Command(_)) => {
            source.password.clone()
        }
        None => Password::parse(&mut block, dialect.keys, "password")?,
    };
    let mut parameters = source.parameters.clone();
    parameters.retain(|name, _| !ROUTING_PARAMETERS.contains(&name.as_str()));
    parameters.extend(dialect.parameter_keys.read_all(&mut block)?);
    let replica = ServerConfig {
        hostname,
        port,
        other_hosts,
        parameters,
        username,
        password,
        database: block.text("database").or_else(|| source.database.clone()),
        tls: parse_tls(&mut block, &source.tls, dialect)?,
        connect_timeout: block.optional("connect.timeout", parse_flink_duration)?.unwrap_or(source.connect_timeout),
        ..source.clone()
    };
    block.reject_unknown_keys().map(|()| replica)
}

/// The replica's certificate is verified against the source's certificate authorities, unless the URL names other
/// authorities or a mode that does not verify.
fn parse_tls(block: &mut Block, source: &Tls, dialect: &ServerDialect) -> Result<Tls> {
    let may_verify = block.peek("ssl.mode").is_none_or(|mode| mode.to_ascii_lowercase().starts_with("verify"));
    match source.ca.as_ref().filter(|_| may_verify && block.peek("ssl.ca").is_none()) {
        Some(CaSource::File(path)) => block.set("ssl.ca", path.to_string_lossy()),
        Some(CaSource::System) => block.set("ssl.ca", "system"),
        None => {}
    }
    let tls = Tls::parse(block, dialect.keys, Some(source.mode))?;
    let client_identity = tls.client_identity.clone().or_else(|| source.client_identity.clone());
    Ok(Tls { client_identity, ..tls })
}
