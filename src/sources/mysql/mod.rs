//! MySQL: a chunked copy, and the row binlog by GTID or by file and offset.

mod cascades;
mod catalog;
mod changes;
mod charset;
mod connection;
mod copy;
mod ddl;
mod events;
mod json;
mod lexer;
mod log;
mod position;
mod start;
mod statement;
mod types;
mod values;

use std::sync::Arc;

use async_trait::async_trait;

use self::connection::Connection;
use self::log::MySqlLog;
use super::database::{self, Server};
use super::{Defaults, Link, Source};
use crate::changelog::TableId;
use crate::error::Result;
use crate::settings::Block;
use crate::units::{parse_count, parse_flag};

pub const PASSWORD_VARIABLE: &str = "MYSQL_PWD";
const SYSTEM_DATABASES: [&str; 4] = ["mysql", "information_schema", "performance_schema", "sys"];

pub struct MySqlSource(Arc<Config>);

struct Config {
    server: Server,
    server_id: Option<u32>,
    tinyint1_is_boolean: bool,
}

impl Config {
    fn selects(&self, id: &TableId) -> bool {
        let in_scope = match &self.server.database {
            Some(database) => *database == id.database,
            None => !SYSTEM_DATABASES.contains(&id.database.as_str()),
        };
        in_scope && self.server.selection.includes(id)
    }
}

impl MySqlSource {
    pub fn parse(block: &mut Block, defaults: Defaults) -> Result<Self> {
        // Flink needs a range of ids, one for each reader. inlet has one reader.
        let server_id =
            block.optional("server-id", |range| parse_count(range.split('-').next().unwrap_or(range), 1))?;
        let as_boolean = block.optional("treat-tinyint1-as-boolean.enabled", parse_flag)?;
        let server = Server::parse(block, defaults, 3306, PASSWORD_VARIABLE)?;
        Ok(Self(Arc::new(Config { server, server_id, tinyint1_is_boolean: as_boolean.unwrap_or(!defaults.mirror) })))
    }
}

#[async_trait]
impl Source for MySqlSource {
    fn kind(&self) -> &'static str {
        "mysql"
    }

    fn describe(&self) -> String {
        self.0.server.url("mysql")
    }

    fn default_name(&self) -> String {
        self.0.server.database.clone().unwrap_or("mysql".into())
    }

    async fn check(&self) -> Result<()> {
        start::check(&mut Connection::open(&self.0.server).await?).await
    }

    async fn run(&self, link: Link) -> Result<()> {
        let Link { start, outlet, requests, .. } = link;
        let (log, tables) = MySqlLog::open(&self.0, &start, outlet).await?;
        database::follow(log, tables, requests, start.once, self.0.server.copy_connections).await
    }
}
