//! Finds the tables that share columns by inheritance, so that a column that the user excludes or hashes in one of the
//! tables is hidden in all of them.

use std::collections::BTreeMap;

use super::table::PostgresTable;
use crate::changelog::TableId;
use crate::connector::masks::TableFamily;

/// Returns a family for each of these tables that others inherit from. A family is a parent and the tables whose rows
/// it includes.
pub fn families<'a>(tables: impl Iterator<Item = (&'a TableId, &'a PostgresTable)> + Clone) -> Vec<TableFamily> {
    let names = BTreeMap::from_iter(tables.clone().map(|(id, table)| (table.oid, id)));
    let family = |(id, table): (&TableId, &PostgresTable)| TableFamily {
        parent: id.clone(),
        members: table.storage.iter().filter_map(|member| names.get(&member.oid).copied().cloned()).collect(),
        columns: Some(table.columns.iter().map(|column| column.name.clone()).collect()),
    };
    tables.filter(|(_, table)| table.has_children).map(family).collect()
}
