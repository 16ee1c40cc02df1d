//! Maxwell's messages: one row each, with the old values of the columns that changed.

use serde::Deserialize;

use super::event::{Action, Event, Name, RowChange, unapplied_ddl};
use super::object::{self, Object, Text, name, names};
use crate::error::{Error, Result};

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Record<'a> {
    r#type: Text<'a>,
    database: Option<Text<'a>>,
    table: Option<Text<'a>>,
    data: Option<Object<'a>>,
    old: Option<Object<'a>>,
    primary_key_columns: Option<Vec<Text<'a>>>,
    sql: Option<Text<'a>>,
}

pub fn recognises(message: &Object) -> bool {
    let kinds = ["insert", "update", "delete", "bootstrap-", "table-", "database-"];
    let known = message.string("type").is_some_and(|kind| kinds.iter().any(|start| kind.starts_with(start)));
    known && message.has("database") && (message.has("data") || message.has("sql"))
}

pub fn read<'a>(json: &'a str, key: Option<&Object<'a>>) -> Result<Option<Event<'a>>> {
    let record: Record = object::parse(json, "Maxwell message")?;
    let kind = record.r#type.0.as_ref();
    let row = || record.data.ok_or_else(|| Error::data(format!("the {kind} has no `data`")));
    let action = match kind {
        "insert" | "bootstrap-insert" => Action::Rows(vec![RowChange::insert(row()?)]),
        "update" => Action::Rows(vec![RowChange::update_from(record.old, row()?)]),
        "delete" => Action::Rows(vec![RowChange::delete(row()?)]),
        "table-drop" => Action::Drop,
        "table-alter" | "database-drop" => unapplied_ddl(&name(record.sql).unwrap_or(kind.into())),
        "bootstrap-start" | "bootstrap-complete" | "table-create" | "database-create" | "database-alter" => {
            return Ok(None);
        }
        other => return Err(Error::data(format!("`{other}` is not one of Maxwell's types"))),
    };
    let key = names(record.primary_key_columns).or_else(|| columns_of_key(key?));
    Ok(Some(Event {
        database: name(record.database),
        key,
        ignores_case: true,
        ..Event::new(name(record.table), action)
    }))
}

/// The message key has `pk.<column>` for each column, or a random `_uuid` for a table without a key.
fn columns_of_key<'a>(key: &Object) -> Option<Vec<Name<'a>>> {
    let columns =
        Vec::from_iter(key.0.iter().filter_map(|(name, _)| Some(name.strip_prefix("pk.")?.to_owned().into())));
    (!columns.is_empty() || key.has("_uuid")).then_some(columns)
}
