//! The values of the keys `listen` and `listen.*`: where the HTTP server listens, and whom it answers.

use std::fmt::{self, Display};
use std::net::Ipv4Addr;

#[derive(Clone)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    /// A port alone is on loopback.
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

/// Whom the server answers.
#[derive(Clone)]
pub struct Access {
    /// The bearer token. If there is none here, the server looks for one in its environment.
    pub token: Option<String>,
    /// Whether to answer everyone if there is no token.
    pub allows_anonymous: bool,
}
