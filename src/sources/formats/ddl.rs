//! Interprets the MySQL DDL statements that Canal, Maxwell and Debezium forward, and works out how each changes the
//! rows in the lake.

use super::canal;
use super::declared::{DeclaredType, DecodedMember};
use super::event::{Action, Event, Name, unapplied_ddl};
use super::tables::DEFAULT_DATABASE;
use crate::changelog::{ColumnOrigin, DataType, Datum, Numeral, TableId};
use crate::sources::columns::{InferredColumn, InferredSchema};
use crate::sources::mysql_dialect::ColumnType;
use crate::sources::mysql_dialect::sql::{
    AlterClause, ColumnDefinition, Literal, SqlMode, Statement, classify, tokenize,
};

/// The tool that sent the statement. It determines the type that a new column's values will have.
#[derive(Clone, Copy, PartialEq)]
pub enum CdcTool {
    Canal,
    Maxwell,
    Debezium,
}

/// An `ALTER TABLE` that changes the contents of existing rows.
pub struct ColumnChanges {
    pub statement: String,
    changes: Vec<ColumnChange>,
}

enum ColumnChange {
    /// A new column. Existing rows get `value`, which is JSON.
    Add {
        name: String,
        declared: DeclaredType,
        value: String,
    },
    /// Existing rows may get values that only the server knows. Examples are a default of the current time, and values
    /// that were converted to a new type.
    Unknown,
    Rename {
        from: String,
        to: String,
    },
    Drop(String),
}

/// Turns a statement into an event. Returns `None` for a statement that changes no rows. `database` and `table` are the
/// names in the message that carried the statement.
pub fn read<'a>(sql: &str, database: Option<Name>, table: Option<Name>, tool: CdcTool) -> Option<Event<'a>> {
    // The server may ignore the case of names. The message's spelling is preferred, because row messages use it too.
    let as_named = |written: String, named: &Option<Name>| {
        named.as_deref().filter(|named| named.eq_ignore_ascii_case(&written)).map_or(written, String::from).into()
    };
    let of_table = |id: TableId, action| Event {
        database: Some(as_named(id.database, &database)),
        ..Event::new(Some(as_named(id.table, &table)), action)
    };
    Some(match classify(sql, database.as_deref().unwrap_or(DEFAULT_DATABASE), SqlMode::default()) {
        Statement::DropDatabase(name) => {
            Event { database: Some(as_named(name, &database)), ..Event::new(None, Action::DropDatabase) }
        }
        Statement::Drop(tables) => Event::new(None, Action::DropTables(tables)),
        Statement::Truncate(table) => of_table(table, Action::Truncate),
        Statement::Alter(table, clauses) => {
            let changes = Vec::from_iter(clauses.into_iter().flat_map(|clause| column_changes(clause, tool)));
            let changes = ColumnChanges { statement: sql.to_owned(), changes };
            of_table(table, Action::Alter(Some(changes).filter(|alter| !alter.changes.is_empty())?))
        }
        Statement::Redefine { tables, renames, .. } => match renames_of(sql, &tables).filter(|_| renames) {
            Some(renames) => Event::new(None, Action::RenameTables(renames)),
            None => of_table(tables.into_iter().next()?, unapplied_ddl(sql)),
        },
        Statement::Unknown(_) if table.is_some() => {
            let owned = |name: Option<Name>| name.map(|name| name.into_owned().into());
            Event { database: owned(database), ..Event::new(owned(table), unapplied_ddl(sql)) }
        }
        _ => return None,
    })
}

/// Returns the old and the new name of each renamed table. Returns `None` if one table takes the place of another, as
/// at the end of an online schema change. After such a swap, the name stands for the same rows as before. Also returns
/// `None` for a statement about partitions, which can name two tables without renaming either.
fn renames_of(sql: &str, tables: &[TableId]) -> Option<Vec<[TableId; 2]>> {
    let (pairs, []) = tables.as_chunks::<2>() else { return None };
    let is_swap = pairs.iter().any(|[_, new]| pairs.iter().any(|[old, _]| old == new));
    let moves_partition = tokenize(sql, SqlMode::default()).iter().any(|token| token.is_keyword("partition"));
    (!is_swap && !moves_partition).then(|| pairs.to_vec())
}

fn column_changes(clause: AlterClause, tool: CdcTool) -> Vec<ColumnChange> {
    match clause {
        AlterClause::Add(column, _) => match &column.default {
            None | Some(Literal::Null) if column.nullable != Some(false) && !column.auto_increment => Vec::new(),
            _ => vec![add_with_default(column, tool).unwrap_or(ColumnChange::Unknown)],
        },
        AlterClause::Change(from, column, _) => {
            vec![ColumnChange::Rename { from, to: column.name }, ColumnChange::Unknown]
        }
        AlterClause::Rename(from, to) => vec![ColumnChange::Rename { from, to }],
        AlterClause::Drop(name) => vec![ColumnChange::Drop(name)],
        _ => Vec::new(),
    }
}

/// Returns the change that adds a column with its default value. Returns `None` unless the value is known for certain,
/// and the CDC tool is known to write later values of the column in the same form.
fn add_with_default(column: ColumnDefinition, tool: CdcTool) -> Option<ColumnChange> {
    let word = column.data_type.first()?.word()?.to_ascii_lowercase();
    let written = match column.default {
        _ if column.auto_increment => return None,
        Some(Literal::Number(text) | Literal::Text(text)) => Some(text),
        None => None,
        Some(_) => return None,
    };
    let text = |text: &str| Some((DeclaredType::plain(DataType::String), serde_json::Value::from(text).to_string()));
    let (declared, value) = match (ColumnType::parse(&column.data_type, None), written) {
        (None, written) if word == "char" => text(written.unwrap_or_default().trim_end_matches(' ')),
        (None, written) if word == "varchar" || word.ends_with("text") => text(&written.unwrap_or_default()),
        (Some(ColumnType::Enum(labels)), written) => {
            text(labels.iter().find(|label| written.as_ref().is_none_or(|default| default == *label))?)
        }
        (Some(ColumnType::Decimal { .. }), _) if tool == CdcTool::Debezium => None,
        (Some(kind @ (ColumnType::Integer { .. } | ColumnType::Decimal { .. } | ColumnType::Double)), written) => {
            let (lake, number) = (canal::declared_type_of(kind).lake_type, written.unwrap_or("0".into()));
            let scale = if let DataType::Decimal { scale, .. } = lake { scale } else { 0 };
            let needs_no_rounding = Numeral::parse(&number)?.places() <= scale.into() || lake == DataType::Double;
            needs_no_rounding.then(|| (DeclaredType::plain(lake), number))
        }
        (Some(kind @ (ColumnType::Date | ColumnType::DateTime { .. })), Some(written)) if tool == CdcTool::Canal => {
            Some((canal::declared_type_of(kind), text(&written)?.1)).filter(|(declared, json)| {
                matches!(declared.decode_value(json), Some(DecodedMember::Cell(cell)) if *cell.data_type == declared.lake_type)
            })
        }
        _ => None,
    }?;
    Some(ColumnChange::Add { name: column.name, declared, value })
}

/// A table's columns after an `ALTER TABLE`.
pub struct AlteredColumns {
    pub columns: InferredSchema,
    pub origins: Vec<ColumnOrigin>,
    /// Whether `origins` describes everything that the statement does to existing rows.
    pub is_complete: bool,
}

impl ColumnChanges {
    pub fn apply_to(&self, before: &InferredSchema) -> AlteredColumns {
        let mut is_complete = true;
        let mut after = Vec::new();
        // All clauses of a statement name the columns as they were before it, so two columns can swap their names.
        for (name, column) in &before.columns {
            let new_name = self.changes.iter().find_map(|change| match change {
                ColumnChange::Rename { from, to }
                    if from.eq_ignore_ascii_case(name) && !to.eq_ignore_ascii_case(name) =>
                {
                    Some(Some(to))
                }
                ColumnChange::Drop(dropped) if dropped.eq_ignore_ascii_case(name) => Some(None),
                _ => None,
            });
            let kept = new_name.unwrap_or(Some(name));
            after.extend(kept.map(|kept| (kept.clone(), column.clone(), ColumnOrigin::Column(name.clone()))));
        }
        for change in &self.changes {
            match change {
                ColumnChange::Add { name, declared, value }
                    if let Some((column, value)) = column_with_value(declared, value) =>
                {
                    after.push((name.clone(), column, ColumnOrigin::Value(value)));
                }
                ColumnChange::Add { .. } | ColumnChange::Unknown => is_complete = false,
                ColumnChange::Rename { .. } | ColumnChange::Drop(_) => {}
            }
        }
        let new_name = |old: &String| after.iter().find(|(.., origin)| origin.column() == Some(old));
        let key: Option<_> = before.key.iter().map(|old| new_name(old).map(|(name, ..)| name.clone())).collect();
        let columns = after.iter().map(|(name, column, _)| (name.clone(), column.clone())).collect();
        match key.map(|key| InferredSchema { key, columns, plain_ids: before.plain_ids }) {
            Some(columns) if columns.columns.len() == after.len() && !after.is_empty() => {
                AlteredColumns { columns, origins: after.into_iter().map(|(.., origin)| origin).collect(), is_complete }
            }
            // A key column was dropped, or two columns have one name because the statement has already been applied.
            _ => AlteredColumns { columns: before.clone(), origins: before.origins(before), is_complete: false },
        }
    }
}

/// Creates a column of the declared type. Returns it with `json` converted to that type.
fn column_with_value(declared: &DeclaredType, json: &str) -> Option<(InferredColumn, Datum<'static>)> {
    let DecodedMember::Cell(cell) = declared.decode_value(json)? else { return None };
    let mut column = InferredColumn::default();
    column.widen_for_type(&declared.lake_type);
    column.widen_for_cell(&cell);
    let value = column.try_convert(cell).ok()?.into_owned();
    Some((column, value))
}
