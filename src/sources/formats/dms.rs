//! Reads the JSON of AWS Database Migration Service (DMS). Data records hold rows, and control records report DDL. The
//! `create-table` control record names the primary key.

use serde::Deserialize;

use super::event::{Action, Event, OmittedColumns, RowChange, RowImage, unapplied_ddl};
use super::lenient;
use super::object::{self, BorrowedText, JsonObject, into_names, non_empty_name};
use crate::error::{Error, Result};

/// The default prefix of the columns that the DMS transformation `add-before-image-columns` adds.
const OLD_VALUE_PREFIX: &str = "BI_";

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", bound(deserialize = "'de: 'a"))]
struct Record<'a> {
    metadata: Metadata<'a>,
    data: Option<JsonObject<'a>>,
    before_image: Option<JsonObject<'a>>,
    control: Option<JsonObject<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", bound(deserialize = "'de: 'a"))]
struct Metadata<'a> {
    record_type: BorrowedText<'a>,
    operation: BorrowedText<'a>,
    schema_name: Option<BorrowedText<'a>>,
    table_name: Option<BorrowedText<'a>>,
}

pub fn recognises(message: &JsonObject) -> bool {
    message.object("metadata").is_some_and(|metadata| metadata.has("record-type") && metadata.has("operation"))
}

pub fn read(json: &str) -> Result<Option<Event<'_>>> {
    let Record { metadata, data, before_image, control } = lenient::parse(json, "DMS record")?;
    let mut key = None;
    let action = match (metadata.record_type.0.as_ref(), metadata.operation.0.as_ref(), data.map(split_old_values)) {
        ("data", "load" | "insert", Some((row, _))) => Action::Rows(vec![RowChange::insert(row)]),
        ("data", "update", Some((row, old))) => {
            Action::Rows(vec![RowChange::update_with_omitted_nulls(before_image.or(old), row)])
        }
        ("data", "delete", Some((row, _))) => Action::Rows(vec![RowChange::delete(row)]),
        ("control", "create-table", _) => {
            let columns = control.and_then(|control| control.object("table-def")?.get("primary-key"));
            key = into_names(columns.map(|columns| object::parse(columns, "key")).transpose()?);
            Action::Create
        }
        ("control", "truncate-table", _) => Action::Truncate,
        ("control", "drop-table", _) => Action::Drop,
        ("control", operation, _) => unapplied_ddl(operation),
        (kind, operation, _) => {
            return Err(Error::data(format!("`{kind}` `{operation}` is not a DMS record with a row")));
        }
    };
    Ok(Some(Event {
        database: non_empty_name(metadata.schema_name),
        key,
        omitted_columns: OmittedColumns::UnchangedOrNull,
        ..Event::new(non_empty_name(metadata.table_name), action)
    }))
}

fn split_old_values(data: JsonObject<'_>) -> (JsonObject<'_>, Option<JsonObject<'_>>) {
    let (mut row, mut old) = (JsonObject::default(), JsonObject::default());
    for (name, json) in &data.0 {
        match name.strip_prefix(OLD_VALUE_PREFIX).filter(|column| data.has(column)) {
            Some(column) => old.0.push((column.to_owned().into(), json)),
            None => row.0.push((name.clone(), json)),
        }
    }
    (row, Some(old).filter(|old| !old.0.is_empty()))
}

/// Removes the old values of hidden columns. If DMS leaves out a column `x` because it is NULL, the old value `BI_x`
/// looks like a separate column, and would otherwise be stored.
pub fn drop_hidden_old_values(action: &mut Action, is_hidden: impl Fn(&str) -> bool) {
    let Action::Rows(changes) = action else { return };
    for image in changes.iter_mut().flat_map(|change| [&mut change.before, &mut change.after]) {
        if let Some(RowImage::Json(row)) = image {
            row.0.retain(|(name, _)| !name.strip_prefix(OLD_VALUE_PREFIX).is_some_and(&is_hidden));
        }
    }
}
