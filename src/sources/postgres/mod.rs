//! Postgres: binary COPY in chunks, and logical replication with `pgoutput`.

mod binary_values;
mod catalog;
mod changes;
mod connection;
mod copy;
mod difference;
mod generated;
mod log;
mod lsn;
mod pgoutput;
mod publication;
mod replication;
mod review;
mod route;
mod slot;
mod snapshot;
mod table;
mod text_values;
mod types;

use std::sync::Arc;

use async_trait::async_trait;

use self::connection::{Connection, identifier};
use self::log::PostgresLog;
use super::database::{self, Server};
use super::{Defaults, Link, Source};
use crate::error::{Error, Result};
use crate::settings::{Block, one_of};

pub const PASSWORD_VARIABLE: &str = "PGPASSWORD";
const OLDEST_VERSION: i32 = 14;

pub struct PostgresSource {
    server: Arc<Server>,
    slot: Option<String>,
    /// A publication that someone else keeps.
    publication: Option<String>,
}

impl PostgresSource {
    pub fn parse(block: &mut Block, defaults: Defaults) -> Result<Self> {
        let mut server = Server::parse(block, defaults, 5432, PASSWORD_VARIABLE)?;
        server.database = match server.database.take().or(server.selection.catalog().map(String::from)) {
            Some(database) => Some(database),
            None => Some(block.required_text("database")?),
        };
        block.optional("decoding.plugin.name", one_of(&["pgoutput"]))?;
        let slot = block.optional("slot.name", |name| {
            let valid =
                (1..64).contains(&name.len()) && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            if valid { Ok(name.to_owned()) } else { Err("use up to 63 small letters, digits and underscores".into()) }
        })?;
        let publication = block.text("publication.name").or(block.text("debezium.publication.name"));
        Ok(Self { server: Arc::new(server), slot, publication })
    }
}

#[async_trait]
impl Source for PostgresSource {
    fn kind(&self) -> &'static str {
        "postgres"
    }

    fn describe(&self) -> String {
        self.server.url("postgres")
    }

    fn default_name(&self) -> String {
        self.server.database.clone().unwrap_or_default()
    }

    async fn check(&self) -> Result<()> {
        let connection = Connection::open(&self.server).await?;
        let settings = "SELECT current_setting('server_version_num')::int / 10000, current_setting('wal_level'), pg_is_in_recovery()";
        let settings = connection.one(settings, &[]).await?;
        let (version, wal_level): (i32, String) = (settings.get(0), settings.get(1));
        if version < OLDEST_VERSION {
            return Err(Error::setup(format!("Postgres {version} is not supported"))
                .help(format!("use {OLDEST_VERSION} or newer")));
        }
        if settings.get(2) {
            return Err(Error::setup("the server is a standby, which is not supported").help("sync from the primary"));
        }
        if wal_level != "logical" {
            return Err(Error::setup(format!(
                "the server's wal_level is {wal_level}, so it has no logical log to follow"
            ))
            .help("run `ALTER SYSTEM SET wal_level = logical` and restart the server"));
        }
        // Hosted servers grant replication in ways of their own, so only an attempt can tell.
        replication::check_access(&self.server).await?;
        if let Some(name) = &self.publication {
            return publication::check_given(&connection, name).await;
        }
        let tables = catalog::read(&connection, &self.server, &[]).await?.0;
        match tables.iter().find(|(id, table)| self.server.selection.includes(id) && !table.readable) {
            Some((id, _)) => Err(catalog::unreadable(id, &identifier(&self.server.username))),
            None => Ok(()),
        }
    }

    async fn run(&self, link: Link) -> Result<()> {
        let Link { start, outlet, requests, acknowledged } = link;
        let (log, tables) = PostgresLog::open(self, &start, outlet, acknowledged).await?;
        database::follow(log, tables, requests, &start, self.server.copy).await
    }
}
