//! Interprets the MySQL DDL statements that Canal, Maxwell and Debezium forward, and works out how each changes the
//! rows in the lake.

use serde::{Deserialize, Serialize};

use super::canal;
use super::declared::{DeclaredType, DecodedMember, decode_plain};
use super::event::{Action, Event, Name, unapplied_ddl};
use super::tables::DEFAULT_DATABASE;
use crate::changelog::{ColumnOrigin, DataType, Datum, Numeral, TableId, write_json};
use crate::sources::columns::{InferredColumn, InferredSchema};
use crate::sources::mysql_dialect::ColumnType;
use crate::sources::mysql_dialect::sql::{
    AlterClause, ColumnDefinition, Literal, SqlMode, Statement, classify, classify_row_move, tokenize,
};

/// The tool that sent the statement. It determines the type that a new column's values will have.
#[derive(Clone, Copy, PartialEq)]
pub enum CdcTool {
    Canal,
    Maxwell,
    Debezium,
}

/// An `ALTER TABLE` that changes columns.
pub struct ColumnChanges {
    pub statement: String,
    pub changes: Vec<ColumnChange>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ColumnChange {
    /// A new column. Existing rows get the default, or else NULL.
    Add {
        name: String,
        default: Option<DefaultValue>,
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

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct DefaultValue {
    pub data_type: DataType,
    /// The value in the [plain encoding](super::declared::Encoding::Plain).
    pub json: String,
}

impl ColumnChange {
    /// The name that a column has only before this change.
    pub fn old_name(&self) -> Option<&str> {
        if let Self::Rename { from: name, .. } | Self::Drop(name) = self { Some(name) } else { None }
    }

    /// The name that a column has only after this change.
    pub fn new_name(&self) -> Option<&str> {
        if let Self::Rename { to: name, .. } | Self::Add { name, .. } = self { Some(name) } else { None }
    }
}

/// Returns the name that a column has after one statement, or `None` if the statement drops it. All clauses of a
/// statement name the columns as they were before it, so two columns can swap their names.
pub fn name_after<'a>(changes: &'a [ColumnChange], name: &'a str) -> Option<&'a str> {
    let change = changes.iter().find(|change| change.old_name().is_some_and(|old| old.eq_ignore_ascii_case(name)));
    change.map_or(Some(name), ColumnChange::new_name)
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
    let current_database = database.as_deref().unwrap_or(DEFAULT_DATABASE);
    if let Some(Statement::Rename(names)) = classify_row_move(sql, current_database, SqlMode::default()) {
        let renames = names.as_chunks::<2>().0.to_vec();
        return Some(Event::new(None, Action::MoveTables { renames, statement: sql.to_owned() }));
    }
    Some(match classify(sql, current_database, SqlMode::default()) {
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
    let rename =
        |from: String, to: String| (!from.eq_ignore_ascii_case(&to)).then_some(ColumnChange::Rename { from, to });
    match clause {
        AlterClause::Add(column, _) => {
            let may_be_null = column.nullable != Some(false) && !column.auto_increment;
            let is_null = may_be_null && matches!(column.default, None | Some(Literal::Null));
            let name = column.name.clone();
            let default = if is_null { None } else { default_value(column, tool) };
            let unknown = (!is_null && default.is_none()).then_some(ColumnChange::Unknown);
            [ColumnChange::Add { name, default }].into_iter().chain(unknown).collect()
        }
        AlterClause::Change(from, column, _) => {
            rename(from, column.name).into_iter().chain([ColumnChange::Unknown]).collect()
        }
        AlterClause::Rename(from, to) => Vec::from_iter(rename(from, to)),
        AlterClause::Drop(name) => vec![ColumnChange::Drop(name)],
        _ => Vec::new(),
    }
}

/// Returns the value that existing rows get in a new column. Returns `None` unless the value is known for certain, and
/// the CDC tool is known to write later values of the column in the same form.
fn default_value(column: ColumnDefinition, tool: CdcTool) -> Option<DefaultValue> {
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
    let DecodedMember::Cell(cell) = declared.decode_value(&value)? else { return None };
    // Dates and timestamps are written as their numbers.
    let is_integer = matches!(cell.value, Datum::Integer(_));
    let mut json = String::new();
    write_json(&mut json, &cell.value, if is_integer { &DataType::BigInt } else { cell.data_type });
    Some(DefaultValue { data_type: declared.lake_type.clone(), json })
}

/// A table's columns after an `ALTER TABLE`.
pub struct AlteredColumns {
    pub columns: InferredSchema,
    pub origins: Vec<ColumnOrigin>,
}

impl ColumnChanges {
    /// Whether it is known what the statement does to existing rows.
    pub fn is_fully_known(&self) -> bool {
        !self.changes.contains(&ColumnChange::Unknown)
    }

    /// Whether the statement brings a name that none of the `columns` has.
    pub fn has_new_name(&self, columns: &InferredSchema) -> bool {
        let is_new = |name: &str| !columns.columns.keys().any(|column| column.eq_ignore_ascii_case(name));
        self.changes.iter().filter_map(ColumnChange::new_name).any(is_new)
    }

    /// Whether the statement leaves the existing rows as they are.
    pub fn keeps_rows(&self) -> bool {
        self.changes.iter().all(|change| matches!(change, ColumnChange::Add { default: None, .. }))
    }

    /// Returns `None` if a key column is dropped, or if two columns would have one name. A new column without a default
    /// is left to the first row that has it.
    pub fn apply_to(&self, before: &InferredSchema) -> Option<AlteredColumns> {
        let mut after = Vec::new();
        for (name, column) in &before.columns {
            let kept = name_after(&self.changes, name);
            after.extend(kept.map(|kept| (kept.to_owned(), column.clone(), ColumnOrigin::Column(name.clone()))));
        }
        for change in &self.changes {
            if let ColumnChange::Add { name, default: Some(default) } = change {
                let (column, value) = column_with_value(default)?;
                after.push((name.clone(), column, ColumnOrigin::Value(value)));
            }
        }
        let key =
            before.key.iter().map(|old| name_after(&self.changes, old).map(String::from)).collect::<Option<_>>()?;
        let columns = after.iter().map(|(name, column, _)| (name.clone(), column.clone())).collect();
        let columns = InferredSchema { key, columns, ..before.clone() };
        (columns.columns.len() == after.len() && !after.is_empty())
            .then(|| AlteredColumns { columns, origins: after.into_iter().map(|(.., origin)| origin).collect() })
    }
}

/// Creates a column of the default's type. Returns it with the default converted to that type.
fn column_with_value(default: &DefaultValue) -> Option<(InferredColumn, Datum<'static>)> {
    let DecodedMember::Cell(cell) = decode_plain(&default.json, &default.data_type)? else { return None };
    let mut column = InferredColumn::default();
    column.widen_for_type(&default.data_type);
    column.widen_for_cell(&cell);
    let value = column.try_convert(cell).ok()?.into_owned();
    Some((column, value))
}
