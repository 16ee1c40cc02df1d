//! Reads Maxwell's messages. Each holds one row, and an update also holds the old values of the columns that changed.

use serde::Deserialize;

use super::ddl::{self, CdcTool};
use super::event::{Action, DdlTopics, Event, Name, OmittedColumns, RowChange, unapplied_ddl};
use super::lenient;
use super::object::{BorrowedText, JsonObject, into_names, non_empty_name};
use crate::error::{Error, Result};

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Record<'a> {
    r#type: BorrowedText<'a>,
    database: Option<BorrowedText<'a>>,
    table: Option<BorrowedText<'a>>,
    data: Option<JsonObject<'a>>,
    old: Option<JsonObject<'a>>,
    primary_key_columns: Option<Vec<BorrowedText<'a>>>,
    sql: Option<BorrowedText<'a>>,
}

pub fn recognises(message: &JsonObject) -> bool {
    let kind = message.string("type").unwrap_or_default();
    let is_change = matches!(&*kind, "insert" | "update" | "delete") || kind.starts_with("bootstrap-");
    let is_ddl = kind.starts_with("table-") || kind.starts_with("database-");
    message.has("database")
        && ((is_change && message.has("table") && message.has_object("data")) || (is_ddl && message.has("sql")))
}

pub fn read<'a>(json: &'a str, key: Option<&JsonObject<'a>>) -> Result<Option<Event<'a>>> {
    let record: Record = lenient::parse(json, "Maxwell message")?;
    let kind = record.r#type.0.as_ref();
    let row = || record.data.ok_or_else(|| Error::data(format!("the {kind} has no `data`")));
    let action = match kind {
        "insert" | "bootstrap-insert" => Action::Rows(vec![RowChange::insert(row()?)]),
        "update" => Action::Rows(vec![RowChange::update_with_omitted_nulls(record.old, row()?)]),
        "delete" => Action::Rows(vec![RowChange::delete(row()?)]),
        "table-drop" => Action::Drop,
        "database-drop" => Action::DropDatabase,
        "table-alter" => match non_empty_name(record.sql) {
            Some(sql) => {
                return Ok(ddl::read(
                    &sql,
                    non_empty_name(record.database),
                    non_empty_name(record.table),
                    CdcTool::Maxwell,
                ));
            }
            None => unapplied_ddl(kind),
        },
        "bootstrap-start" | "bootstrap-complete" | "table-create" | "database-create" | "database-alter" => {
            return Ok(None);
        }
        other => return Err(Error::data(format!("`{other}` is not one of Maxwell's types"))),
    };
    let key = into_names(record.primary_key_columns).or_else(|| columns_of_key(key?));
    Ok(Some(Event {
        database: non_empty_name(record.database),
        key,
        omitted_columns: OmittedColumns::UnchangedOrNull,
        ignores_case: true,
        ddl_topics: DdlTopics::Any,
        ..Event::new(non_empty_name(record.table), action)
    }))
}

/// The message key has `pk.<column>` for each column, or a random `_uuid` for a table without a key.
fn columns_of_key<'a>(key: &JsonObject) -> Option<Vec<Name<'a>>> {
    let columns =
        Vec::from_iter(key.0.iter().filter_map(|(name, _)| Some(name.strip_prefix("pk.")?.to_owned().into())));
    (!columns.is_empty() || key.has("_uuid")).then_some(columns)
}
