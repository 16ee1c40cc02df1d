//! The connection on which the log reader queries the server, and what its queries are known to see.

use std::sync::Arc;

use super::blocking::{BlockingCanceller, BlockingMonitor};
use super::connection::{Connection, quote_literal};
use super::hosts::{Host, Instance};
use super::locks::is_lock_timeout;
use super::pgoutput::Cell;
use super::snapshot::{Snapshot, Transaction, wait_until_visible};
use super::table::{PostgresTable, TableColumn};
use crate::changelog::TableId;
use crate::error::{Error, Kind, Result};
use crate::sources::database::ServerConfig;

pub struct Session {
    /// The settings, with only the host that the session reads.
    pub server: Arc<ServerConfig>,
    pub instance: Instance,
    pub connection: Connection,
    /// Cancels a statement on `connection` if it blocks another session. Statements that lock a table run under it.
    pub canceller: BlockingCanceller,
    pub monitor: BlockingMonitor,
    /// Whether the pipeline may hide any column.
    pub has_masks: bool,
    /// The snapshot in which the catalog was last read and compared with the followed tables. Every later query sees at
    /// least as much.
    pub catalog_snapshot: Snapshot,
}

impl Session {
    pub fn new(Host { server, connection, instance }: Host) -> Self {
        let monitor = BlockingMonitor::new(server.clone());
        Self {
            server,
            instance,
            connection,
            canceller: monitor.canceller(),
            monitor,
            has_masks: false,
            catalog_snapshot: Snapshot::default(),
        }
    }

    /// Reads the `columns` of the source row that now has the same key as `row`. The query sees `transaction`, and
    /// possibly later transactions.
    pub async fn read_by_key(
        &self,
        transaction: Transaction,
        id: &TableId,
        table: &PostgresTable,
        row: &[Cell<'_>],
        columns: impl Iterator<Item = &TableColumn>,
    ) -> Result<Option<Vec<Option<String>>>> {
        let columns = Vec::from_iter(columns.map(TableColumn::select_expression)).join(", ");
        let key = table.key.iter().map(|&index| match row.get(index) {
            Some(Cell::Text(text)) => quote_literal(&String::from_utf8_lossy(text)),
            _ => "NULL".to_owned(),
        });
        let (relation, key) = (table.relation_sql(id), Vec::from_iter(key).join(", "));
        let connection = &self.connection;
        if !self.catalog_snapshot.sees(transaction) {
            wait_until_visible(connection, &[transaction.xid]).await?;
        }
        let names = table.same_names_condition(id, self.has_masks);
        let sql = format!("SELECT {columns} FROM {relation} WHERE {names} AND ({}) = ({key})", table.key_list());
        self.canceller.retry(connection, || connection.first_row_as_text(&sql)).await
    }
}

/// Whether a query for a table's values has failed because of that table alone: the table was altered or is locked, or
/// the user may no longer read it. The caller then starts a new copy, which waits for the lock or reports the cause.
pub fn is_table_read_error(error: &Error) -> bool {
    matches!(error.kind(), Kind::Data | Kind::Setup) || is_lock_timeout(error)
}
