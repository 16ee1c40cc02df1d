//! Decides whether two spellings of a name refer to the same table or column.

use super::connection::Connection;
use super::log::MySqlTables;
use crate::changelog::TableId;
use crate::error::Result;

/// Whether a server ignores the case of table and database names (`lower_case_table_names`).
#[derive(Clone, Copy)]
pub struct NameCase {
    is_ignored: bool,
}

impl NameCase {
    pub async fn read(connection: &mut Connection) -> Result<Self> {
        Ok(Self { is_ignored: connection.query_one("SELECT @@lower_case_table_names > 0", ()).await? })
    }

    /// Turns a table's name as a statement has written it into the name that the server stores.
    pub fn stored_name(self, tables: &MySqlTables, written: TableId) -> TableId {
        match self.is_ignored {
            true => tables
                .ids()
                .into_iter()
                .find(|id| lowercased(id) == lowercased(&written))
                .unwrap_or(lowercased(&written)),
            false => written,
        }
    }

    pub fn is_same_database(self, one: &str, other: &str) -> bool {
        one == other || (self.is_ignored && same_name(one, other))
    }
}

/// Returns a table's name in lower case. On a case-sensitive server this can conflate two tables. That is safe, because
/// a statement then only appears to affect more tables than it does.
pub fn lowercased(id: &TableId) -> TableId {
    TableId::new(id.database.to_lowercase(), id.table.to_lowercase())
}

/// The names of columns, indexes and constraints ignore case.
pub fn same_name(a: &str, b: &str) -> bool {
    a == b || a.to_lowercase() == b.to_lowercase()
}
