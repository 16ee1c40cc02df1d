//! MySQL and MariaDB: a chunked copy, and the row binlog by GTID or by file and offset.

mod cascades;
mod catalog;
mod changes;
mod charset;
mod collation;
mod connection;
mod copy;
mod ddl;
mod decoder;
mod defaults;
mod dispatch;
mod events;
mod foreign_keys;
mod geometry;
mod json;
mod json_diff;
mod labels;
mod log;
mod mariadb;
mod position;
mod replay;
mod review;
mod snapshot;
mod sql;
mod start;
mod table;
mod types;
mod values;
mod xa;

use std::sync::Arc;

use async_trait::async_trait;
pub use geometry::to_text as spatial_text;
pub use types::Kind;

use self::connection::Connection;
use self::log::MySqlLog;
use super::database::{self, Server};
use super::{Defaults, Link, Source};
use crate::changelog::{DataType, TableId};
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
    fn lake_type(&self, table: &TableId, column: &str, kind: &types::Kind) -> DataType {
        kind.lake_type(self.server.wants_text(table, column), self.tinyint1_is_boolean)
    }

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
        database::follow(log, tables, requests, &start, self.0.server.copy).await
    }
}
