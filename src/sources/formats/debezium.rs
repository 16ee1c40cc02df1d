//! Debezium's JSON envelope, with or without Kafka Connect's `schema` and `payload` around it.

use super::RowChange;
use super::object::Object;
use crate::changelog::TableId;
use crate::error::{Error, Result};

/// As text, and as the base64 of a binary column.
const UNAVAILABLE: &[&str] = &["\"__debezium_unavailable_value\"", "\"X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==\""];

fn is_wrapped(message: &Object) -> bool {
    message.has("payload") && message.0.iter().all(|(key, _)| key == "payload" || key == "schema")
}

pub fn recognises(message: &Object) -> bool {
    is_wrapped(message) || (message.has("op") && (message.has("before") || message.has("after")))
}

/// `None` for a message that changes no row.
pub fn read(message: Object<'_>) -> Result<Option<RowChange<'_>>> {
    let (schema, event) = match is_wrapped(&message) {
        true => (message.get("schema"), message.object("payload")?),
        false => (None, Some(message)),
    };
    let Some(event) = event else { return Ok(None) };
    let Some(operation) = event.string("op") else {
        let heartbeat = event.has("ts_ms") && event.0.len() == 1;
        let transaction = event.has("status") && event.has("event_count");
        return match heartbeat || transaction || event.has("ddl") {
            true => Ok(None),
            false => Err(Error::data("not a Debezium event: it has no `op`").help("for plain rows, use --format json")),
        };
    };
    let needed = |image: &str| {
        let missing = || Error::data(format!("the event `{operation}` has no `{image}`"));
        event.object(image)?.ok_or_else(missing).map(Some)
    };
    let (before, after) = match operation.as_ref() {
        "c" | "r" => (None, needed("after")?),
        "u" => (event.object("before")?, needed("after")?),
        "d" => (needed("before")?, None),
        "t" => (None, None),
        "m" => return Ok(None),
        other => return Err(Error::data(format!("`{other}` is not one of Debezium's operations"))),
    };
    let table = event.object("source")?.and_then(|source| {
        let name = |member| source.string(member).filter(|name| !name.is_empty());
        Some(TableId::new(name("schema").or_else(|| name("db")).unwrap_or("default".into()), name("table")?))
    });
    Ok(Some(RowChange { table, before, after, schema, placeholders: UNAVAILABLE }))
}
