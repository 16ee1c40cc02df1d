//! Reads Oracle GoldenGate's JSON, in which an update may hold only the columns that changed.

use serde::Deserialize;

use super::event::{Action, Event, Name, OmittedColumns, RowChange};
use super::lenient;
use super::object::{BorrowedText, JsonObject, into_names, non_empty_name};
use super::producer::Producer;
use crate::error::{Error, Result};

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Operation<'a> {
    op_type: BorrowedText<'a>,
    /// `[container.]schema.table`
    table: Option<BorrowedText<'a>>,
    before: Option<JsonObject<'a>>,
    after: Option<JsonObject<'a>>,
    primary_keys: Option<Vec<BorrowedText<'a>>>,
}

pub fn recognises(message: &JsonObject) -> bool {
    let has_row = message.has_object("before") || message.has_object("after");
    message.string("op_type").is_some_and(|kind| matches!(&*kind, "I" | "U" | "D" | "T"))
        && (has_row || (message.has("table") && message.has("op_ts")))
}

pub fn read(json: &str) -> Result<Option<Event<'_>>> {
    let operation: Operation = lenient::parse(json, "GoldenGate message")?;
    let action = match (operation.op_type.0.as_ref(), operation.before, operation.after) {
        ("I", _, Some(after)) => Action::Rows(vec![RowChange::insert(after)]),
        ("U", Some(before), Some(after)) => {
            let after = before.overlaid_with(after);
            Action::Rows(vec![RowChange::update(Some(before), after)])
        }
        ("U", None, Some(after)) => Action::Rows(vec![RowChange::update(None, after)]),
        ("D", Some(before), _) => Action::Rows(vec![RowChange::delete(before)]),
        ("T", ..) => Action::Truncate,
        (kind @ ("I" | "U" | "D"), ..) => return Err(Error::data(format!("the operation `{kind}` has no row"))),
        (other, ..) => return Err(Error::data(format!("`{other}` is not one of GoldenGate's operations"))),
    };
    let qualified = non_empty_name(operation.table).unwrap_or_default();
    let mut parts = qualified.rsplit('.').filter(|part| !part.is_empty()).map(|part| Name::from(part.to_owned()));
    let (table, database, catalog) = (parts.next(), parts.next(), parts.next());
    Ok(Some(Event {
        database,
        key: into_names(operation.primary_keys),
        producer: Producer { connector: None, catalog },
        omitted_columns: OmittedColumns::Unchanged,
        ignores_case: true,
        ..Event::new(table, action)
    }))
}
