//! The values of the keys `listen` and `listen.*`: the address of the HTTP server, and who may use it.

use std::fmt::{self, Display};
use std::net::Ipv4Addr;

#[derive(Clone)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Parses `HOST:PORT` or a bare port. A bare port means the loopback address.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (host, port) = text.trim().rsplit_once(':').unwrap_or(("", text.trim()));
        let port = port.parse().map_err(|_| format!("`{text}` is neither a port nor HOST:PORT"))?;
        let host = Some(host.trim_matches(['[', ']'])).filter(|host| !host.is_empty());
        Ok(Self { host: host.map_or(Ipv4Addr::LOCALHOST.to_string(), String::from), port })
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// Who may use the HTTP server.
#[derive(Clone)]
pub struct Access {
    /// The bearer token. If this is `None`, the server looks for a token in its environment.
    pub token: Option<String>,
    /// Whether the server accepts unauthenticated requests when no token is configured.
    pub allows_anonymous: bool,
}
