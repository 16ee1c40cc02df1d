//! The tables of a server as `information_schema` has them now.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Config;
use super::connection::Connection;
use super::position::Executed;
use super::types::Kind;
use crate::changelog::{Column, DataType, SizeEstimate, TableId, TableSchema};
use crate::error::{Error, Result};
use crate::sources::database::Shape;

/// What checkpoints remember of a table.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub columns: Vec<TableColumn>,
    /// Names, in key order.
    pub key: Vec<String>,
    /// The transactions that the copy holds.
    pub copied: Executed,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TableColumn {
    pub name: String,
    pub kind: Kind,
    pub lake: DataType,
}

#[derive(Default)]
pub struct CatalogTable {
    pub size: SizeEstimate,
    columns: Vec<CatalogColumn>,
    key: Vec<String>,
}

struct CatalogColumn {
    name: String,
    column_type: String,
    kind: Option<Kind>,
    nullable: bool,
    /// The catalog spells labels in utf8mb3, with `?` for any character that this lacks.
    labels_in_doubt: bool,
}

/// The selected tables, or only the one named.
pub async fn read(
    connection: &mut Connection,
    config: &Config,
    only: Option<&TableId>,
) -> Result<BTreeMap<TableId, CatalogTable>> {
    let (filter, names) = match (only, &config.server.database) {
        (Some(id), _) => ("TABLE_SCHEMA = ? AND TABLE_NAME = ?", vec![id.database.clone(), id.table.clone()]),
        (None, Some(database)) => ("TABLE_SCHEMA = ?", vec![database.clone()]),
        (None, None) => ("TRUE", Vec::new()),
    };
    let select = |columns: &str, view: &str, rest: &str| {
        format!("SELECT TABLE_SCHEMA, TABLE_NAME, {columns} FROM information_schema.{view} WHERE {filter} {rest}")
    };

    let mut tables = BTreeMap::new();
    let sql = select("TABLE_ROWS, DATA_LENGTH", "TABLES", "AND TABLE_TYPE = 'BASE TABLE'");
    for (database, name, rows, bytes) in
        connection.all::<(String, String, Option<u64>, Option<u64>)>(&sql, names.clone()).await?
    {
        let size = SizeEstimate { rows: rows.unwrap_or(0), bytes: bytes.unwrap_or(0) };
        tables.insert(TableId::new(database, name), CatalogTable { size, ..CatalogTable::default() });
    }
    tables.retain(|id, _| config.selects(id));

    type ColumnRow = (String, String, String, String, Option<String>, Option<String>, bool);
    let columns = "COLUMN_NAME, COLUMN_TYPE, CHARACTER_SET_NAME, COLLATION_NAME, IS_NULLABLE = 'YES'";
    let sql = select(columns, "COLUMNS", "ORDER BY ORDINAL_POSITION");
    for (database, table, name, column_type, charset, collation, nullable) in
        connection.all::<ColumnRow>(&sql, names.clone()).await?
    {
        if let Some(table) = tables.get_mut(&TableId::new(database, table)) {
            let wide =
                charset.as_ref().is_some_and(|name| ["utf8mb4", "utf16", "utf16le", "utf32"].contains(&name.as_str()));
            let (kind, labels_in_doubt) =
                (Kind::parse(&column_type, charset, collation), wide && column_type.contains('?'));
            table.columns.push(CatalogColumn { name, column_type, kind, nullable, labels_in_doubt });
        }
    }

    let sql = select("COLUMN_NAME", "STATISTICS", "AND INDEX_NAME = 'PRIMARY' ORDER BY SEQ_IN_INDEX");
    for (database, table, column) in connection.all::<(String, String, String)>(&sql, names).await? {
        if let Some(table) = tables.get_mut(&TableId::new(database, table)) {
            table.key.push(column);
        }
    }
    // A table without columns was dropped between the queries.
    tables.retain(|_, table| !table.columns.is_empty());
    Ok(tables)
}

impl Config {
    pub fn column(&self, table: &TableId, name: &str, kind: Kind) -> TableColumn {
        let lake = kind.lake_type(self.server.wants_text(table, name), self.tinyint1_is_boolean);
        TableColumn { name: name.to_owned(), kind, lake }
    }
}

impl CatalogTable {
    /// The kind of a column that may hold NULL.
    pub fn nullable_kind(&self, name: &str) -> Option<&Kind> {
        self.columns.iter().find(|column| column.name == name && column.nullable)?.kind.as_ref()
    }

    pub fn supported(&self, id: &TableId, config: &Config, copied: Executed) -> Result<Table> {
        let refuse = |cause: String, remedy: &str| {
            Error::setup(format!("cannot mirror {id}: {cause}"))
                .help(format!("{remedy}, or leave it out with --exclude '{id}'"))
        };
        if self.key.is_empty() || !self.key.iter().all(|name| self.columns.iter().any(|column| column.name == *name)) {
            return Err(refuse(
                "it has no primary key, and such tables are not implemented".into(),
                "add a primary key",
            ));
        }
        let column = |column: &CatalogColumn| match &column.kind {
            Some(_) if column.labels_in_doubt => Err(refuse(
                format!("a label of {} holds `?`, which is also how the server shows emoji there", column.name),
                "change the column to VARCHAR or to the character set utf8mb3",
            )),
            Some(kind) => Ok(config.column(id, &column.name, kind.clone())),
            None => Err(refuse(
                format!("the type {} of {} is not implemented", column.column_type, column.name),
                "change the type",
            )),
        };
        let columns = self.columns.iter().map(column).collect::<Result<_>>()?;
        Ok(Table { columns, key: self.key.clone(), copied })
    }
}

impl Table {
    pub fn position_of(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase())
    }

    pub fn same_columns(&self, other: &Table) -> bool {
        (&self.columns, &self.key) == (&other.columns, &other.key)
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &TableColumn> {
        self.key.iter().filter_map(|name| self.columns.get(self.position_of(name)?))
    }
}

impl Shape for Table {
    fn schema(&self) -> TableSchema {
        let columns = self.columns.iter().map(|it| Column { name: it.name.clone(), data_type: it.lake.clone() });
        TableSchema {
            columns: columns.collect(),
            key: self.key.iter().filter_map(|name| self.position_of(name)).collect(),
        }
    }
}
