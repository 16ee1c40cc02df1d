//! The keys that the blocks of all database sources have.

use std::time::Duration;

use super::CopyLimits;
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::settings::{Block, Secret, one_of};
use crate::sources::Defaults;
use crate::sources::selection::{Globs, Selection};
use crate::sources::tls::{Tls, TlsMode};
use crate::units::parse_duration;

#[derive(Clone)]
pub struct Server {
    pub hostname: String,
    pub port: u16,
    pub username: String,
    pub password: Option<Secret>,
    pub database: Option<String>,
    pub tls: Tls,
    pub connect_timeout: Duration,
    pub selection: Selection,
    pub copy: CopyLimits,
    text_columns: Globs,
}

impl Server {
    pub fn parse(block: &mut Block, defaults: Defaults, default_port: u16, password_variable: &str) -> Result<Self> {
        block.optional("scan.startup.mode", one_of(&["initial"]))?;
        block.optional("schema-change.enabled", one_of(&["true"]))?;
        block.pass_over(&["server-time-zone", "scan.snapshot.fetch.size", "heartbeat.interval"]);
        let port = block.optional("port", |text| text.parse().map_err(|_| format!("`{text}` is not a port")))?;

        Ok(Self {
            hostname: block.required_text("hostname")?,
            port: port.unwrap_or(default_port),
            username: block.required_text("username")?,
            password: block.text("password").or_else(|| std::env::var(password_variable).ok()).map(Secret),
            database: block.text("database"),
            tls: Tls::parse(block, TlsMode::Prefer)?,
            connect_timeout: block.optional("connect.timeout", parse_duration)?.unwrap_or(Duration::from_secs(15)),
            selection: Selection::parse(block)?,
            copy: CopyLimits::parse(block, defaults)?,
            text_columns: block.optional("columns.as-text", Globs::parse)?.unwrap_or_default(),
        })
    }

    pub fn wants_text(&self, table: &TableId, column: &str) -> bool {
        self.text_columns.matches(&[&table.database, &table.table, column])
    }

    pub fn url(&self, scheme: &str) -> String {
        format!(
            "{scheme}://{}@{}:{}/{}",
            self.username,
            self.hostname,
            self.port,
            self.database.as_deref().unwrap_or("")
        )
    }

    pub fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        Error::unreachable(format!("cannot connect to {}:{}: {cause}", self.hostname, self.port))
            .help("check the host and the port, and that the server is running and accepts connections from here")
    }

    /// Bounds a whole log-in, because a wrong port can accept a connection and then say nothing.
    pub async fn within_timeout<T>(&self, connecting: impl Future<Output = Result<T>>) -> Result<T> {
        let silent = |_| self.unreachable(format!("no answer in {}", humantime::format_duration(self.connect_timeout)));
        tokio::time::timeout(self.connect_timeout, connecting).await.map_err(silent)?
    }
}
