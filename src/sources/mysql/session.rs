//! The connection on which the binlog reader queries the server, with caches for the results.

use std::collections::HashMap;
use std::sync::Arc;

use super::catalog::{self, CatalogTable};
use super::charset::{Charset, Charsets};
use super::connection::Connection;
use super::position::{ExecutedSet, FilePosition};
use super::read_position::ReadPosition;
use super::table::MySqlTable;
use super::{Config, collation, server_log, snapshot};
use crate::changelog::{Collation, TableId};
use crate::error::{Error, Result};
use crate::sources::mysql_dialect::Encoding;

/// What the catalog says about a table.
pub enum Definition {
    Found(Box<(MySqlTable, CatalogTable)>),
    /// The table does not exist, or the user may not see it.
    Missing,
    /// The definition cannot be read, because another session has locked the table.
    Locked,
    /// The table cannot be mirrored as it is.
    Refused(Error),
}

impl Definition {
    pub fn table(&self) -> Option<&MySqlTable> {
        if let Self::Found(found) = self { Some(&found.0) } else { None }
    }
}

pub struct Session {
    pub config: Arc<Config>,
    pub connection: Connection,
    pub charsets: Charsets,
    /// The collations that have been read, by name. The value is `None` if inlet cannot reproduce a collation's
    /// comparisons.
    collations: HashMap<String, Option<Arc<Collation>>>,
    /// The transactions that queries are known to see.
    known_visible: Option<ExecutedSet>,
}

impl Session {
    pub fn new(config: Arc<Config>, connection: Connection, charsets: Charsets) -> Self {
        Self { config, connection, charsets, collations: HashMap::new(), known_visible: None }
    }

    pub async fn log_end(&mut self) -> Result<FilePosition> {
        server_log::log_end(&mut self.connection).await
    }

    pub async fn charset(&mut self, name: &str) -> Result<Arc<Charset>> {
        self.charsets.get(&mut self.connection, name).await
    }

    /// Returns `None` if only the server can tell whether two texts are equal under the collation.
    pub async fn collation(&mut self, encoding: &Encoding) -> Result<Option<Arc<Collation>>> {
        if !self.collations.contains_key(&encoding.collation) {
            let read = collation::read(&mut self.connection, encoding).await?;
            self.collations.insert(encoding.collation.clone(), read);
        }
        Ok(self.collations[&encoding.collation].clone())
    }

    /// Reads a table's definition from the catalog. The definition is at least as recent as the position at which a
    /// copy would start now.
    pub async fn read_table_definition(&mut self, position: &ReadPosition, id: &TableId) -> Result<Definition> {
        let copied = self.visible_transactions(position).await?;
        if !catalog::wait_for_logged_ddl(&mut self.connection, id).await? {
            return Ok(Definition::Locked);
        }
        let found = catalog::read(&mut self.connection, &self.config, Some(id)).await?.remove(id);
        Ok(found.map_or(Definition::Missing, |found| self.to_definition(id, found, copied)))
    }

    /// `copied` is the set of transactions that the catalog's entry reflects.
    pub fn to_definition(&self, id: &TableId, found: CatalogTable, copied: ExecutedSet) -> Definition {
        match found.to_table(id, &self.config, &self.charsets, copied) {
            _ if found.is_locked => Definition::Locked,
            Ok(table) => Definition::Found(Box::new((table, found))),
            Err(refusal) => Definition::Refused(refusal),
        }
    }

    /// Waits until queries see the current transaction.
    pub async fn wait_until_visible(&mut self, position: &ReadPosition) -> Result<()> {
        if !self.known_visible.as_ref().is_some_and(|visible| position.is_part_of(visible)) {
            self.visible_transactions(position).await?;
        }
        Ok(())
    }

    /// Returns the transactions that a copy includes if it starts now. All of them are visible to queries. They include
    /// everything that has been read from the binlog, up to and including the current transaction.
    pub async fn visible_transactions(&mut self, position: &ReadPosition) -> Result<ExecutedSet> {
        let connection = &mut self.connection;
        // The three forms of a position are a binlog file and offset, MariaDB's GTID domains, and MySQL's GTID set.
        let visible = match position.executed_with_current() {
            ExecutedSet::Before(_) => ExecutedSet::Before(snapshot::visible_end(connection).await?),
            ExecutedSet::Domains(_) => {
                let logged = server_log::executed_set(connection, true).await?;
                snapshot::visible_end(connection).await.and(Ok(logged))?
            }
            ExecutedSet::Gtids(read) => {
                // The function returns 1 if its ten seconds have passed, and 0 once the transactions are executed.
                while connection.query_one("SELECT WAIT_FOR_EXECUTED_GTID_SET(?, 10)", (read.to_string(),)).await? {
                    tracing::info!("waiting for a logged transaction to become visible");
                }
                server_log::executed_set(connection, true).await?
            }
        };
        Ok(self.known_visible.insert(visible).clone())
    }
}
