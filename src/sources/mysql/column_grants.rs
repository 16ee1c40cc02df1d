//! Supports tables in which the user may read only some columns. The binlog contains all columns of such a table, but
//! the catalog lists only the granted ones, and the server refuses `SHOW CREATE TABLE`.

use mysql_async::Row;

use super::Config;
use super::connection::{Connection, quote_identifier, quote_table};
use super::table::MySqlTable;
use crate::changelog::{ReferentialAction, TableId};
use crate::error::{Kind, Result};
use crate::sources::mysql_dialect::sql::{AlterClause, ForeignKey};

/// A placeholder for the columns of a foreign key when the user cannot see all of them. No table has a column with this
/// name, so inlet never works out which child rows a cascade has changed, and copies the child table again instead.
const UNGRANTED_COLUMN: &str = "";

pub async fn may_read_all_columns(connection: &mut Connection, id: &TableId) -> Result<bool> {
    match connection.query_all::<Row>(&format!("SELECT * FROM {} LIMIT 0", quote_table(id)), ()).await {
        Err(error) if error.kind() == Kind::Unreachable => Err(error),
        outcome => Ok(!outcome.is_err_and(|error| error.kind() == Kind::Setup)),
    }
}

/// Reads the foreign keys that change the table's rows from `information_schema`. MySQL lists them for a user who has
/// only column grants, but MariaDB does not.
pub async fn foreign_keys(connection: &mut Connection, id: &TableId) -> Result<Vec<ForeignKey>> {
    let sql = "SELECT CONSTRAINT_NAME, UNIQUE_CONSTRAINT_SCHEMA, REFERENCED_TABLE_NAME, DELETE_RULE, UPDATE_RULE, UNIQUE_CONSTRAINT_NAME \
               FROM information_schema.REFERENTIAL_CONSTRAINTS WHERE CONSTRAINT_SCHEMA = ? AND TABLE_NAME = ? ORDER BY 1";
    type KeyRow = (String, String, String, String, String, Option<String>);
    let action = |rule: &str| match rule {
        "CASCADE" => Some(ReferentialAction::Cascade),
        "SET NULL" => Some(ReferentialAction::SetNull),
        _ => None,
    };
    let mut keys = Vec::new();
    for (name, database, table, on_delete, on_update, index) in
        connection.query_all::<KeyRow>(sql, (&id.database, &id.table)).await?
    {
        let (on_delete, on_update) = (action(&on_delete), action(&on_update));
        if on_delete.or(on_update).is_none() {
            continue;
        }
        let sql = "SELECT COLUMN_NAME, REFERENCED_COLUMN_NAME FROM information_schema.KEY_COLUMN_USAGE WHERE TABLE_SCHEMA = ? \
                   AND TABLE_NAME = ? AND CONSTRAINT_NAME = ? AND REFERENCED_COLUMN_NAME IS NOT NULL ORDER BY ORDINAL_POSITION";
        let mut pairs: Vec<(String, String)> = connection.query_all(sql, (&id.database, &id.table, &name)).await?;
        // The only way to know whether the user sees all columns of the key is to count the columns of the parent's
        // index.
        let sql = "SELECT count(*) FROM information_schema.STATISTICS WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? AND INDEX_NAME = ?";
        if pairs.is_empty() || connection.query_one::<usize>(sql, (&database, &table, index)).await? != pairs.len() {
            pairs = vec![(UNGRANTED_COLUMN.into(), UNGRANTED_COLUMN.into())];
        }
        let (columns, parent_columns) = pairs.into_iter().unzip();
        let parent = TableId::new(database, table);
        keys.push(ForeignKey { name: Some(name), columns, parent, parent_columns, on_delete, on_update });
    }
    Ok(keys)
}

/// Warns of the columns that an ALTER TABLE has added to `table`, since grants on single columns do not cover them.
pub fn warn_of_ungranted_columns(config: &Config, id: &TableId, table: &MySqlTable, clauses: &[AlterClause]) {
    for clause in clauses.iter().filter(|_| table.ungranted_positions.is_some()) {
        if let AlterClause::Add(column, _) = clause
            && table.position_of(&column.name).is_none()
            && !config.server.selection.columns.excludes(id, &column.name)
        {
            tracing::warn!(
                "the new column {} of {id} is not mirrored until the user has `GRANT SELECT ({}) ON {}`",
                column.name,
                quote_identifier(&column.name),
                quote_table(id)
            );
        }
    }
}
