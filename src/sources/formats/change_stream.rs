//! Reads the change stream events that MongoDB's own Kafka connector sends.
//!
//! By default, the connector gives Kafka Connect each event as a string of Extended JSON. Connect's converter writes
//! that string as it is, as a JSON string, or as the `payload` of a wrapper. With `output.format.value=schema`, the
//! event is an object whose documents are such strings.

use std::borrow::Cow;

use super::document_changes::{document_in, read_delete, read_full_document, read_partial_update};
use super::event::{Action, Event, Name, OmittedColumns};
use super::object::{self, BorrowedText, JsonObject, parse_json_string};
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::sources::documents::ID_FIELD;

const FULL_DOCUMENT_HELP: &str = "run the connector with change.stream.full.document=updateLookup";
const DATA_OPERATIONS: &[&str] = &["insert", "update", "replace", "delete", "drop", "rename", "dropDatabase"];
/// The operations that change no document.
const OTHER_OPERATIONS: &[&str] = &[
    "invalidate",
    "create",
    "modify",
    "createIndexes",
    "dropIndexes",
    "shardCollection",
    "reshardCollection",
    "refineCollectionShardKey",
];

/// Returns the event's own JSON, without what Connect's converter has put around it.
fn event_json(message: &str) -> Result<Cow<'_, str>> {
    if message.starts_with('"') {
        return object::parse::<BorrowedText>(message, "JSON string").map(|text| text.0);
    }
    // An event starts with its `_id`, and need not be scanned twice.
    if message.starts_with("{\"_id\"") {
        return Ok(message.into());
    }
    let wrapper = JsonObject::parse(message)?;
    let payload = wrapper.get("payload").filter(|_| wrapper.is_connect_wrapper());
    Ok(payload.map_or(message.into(), |payload| parse_json_string(payload).unwrap_or(payload.into())))
}

/// A plain row may have a member `operationType` too, so the event must also name a database, as MongoDB does.
pub fn recognises(message: &str) -> bool {
    let Ok(json) = event_json(message) else { return false };
    let Ok(event) = JsonObject::parse(&json) else { return false };
    let Some(operation) = event.string("operationType").filter(|_| event.has(ID_FIELD)) else { return false };
    match event.object("ns") {
        Some(namespace) => namespace.has("db") && [DATA_OPERATIONS, OTHER_OPERATIONS].concat().contains(&&*operation),
        None => operation == "invalidate" && event.has("clusterTime"),
    }
}

pub fn read<'a>(message: &str) -> Result<Option<Event<'a>>> {
    let json = event_json(message)?;
    let event = JsonObject::parse(&json)?;
    let operation = event.string("operationType").ok_or_else(|| {
        Error::data("not a MongoDB change event: it has no `operationType`")
            .help("run the connector with publish.full.document.only=false")
    })?;
    if OTHER_OPERATIONS.contains(&&*operation) {
        return Ok(None);
    }
    let (database, collection) = names_in(&event, "ns");
    let (document, key) = (document_in(&event, "fullDocument"), document_in(&event, "documentKey"));
    let key = key.as_deref().map(JsonObject::parse).transpose()?;
    // An `_id` can be null. The key's other members are the shard key.
    let id = key.and_then(|key| key.get(ID_FIELD).or(key.has(ID_FIELD).then_some("null")));
    let no_namespace = || {
        Error::data(format!("the event `{operation:.40}` does not name its collection"))
            .help("keep the member `ns` in the connector's `pipeline`")
    };
    let action = match &*operation {
        "dropDatabase" if database.is_some() => Action::DropDatabase,
        _ if database.is_none() || collection.is_none() => return Err(no_namespace()),
        "update" if document.is_none() => read_partial_update(event.get("updateDescription"), id, FULL_DOCUMENT_HELP),
        // A replacement always holds its document, so it does not show that the connector looks up those of updates.
        "insert" | "replace" | "update" => {
            read_full_document(document.as_deref(), operation == "update", FULL_DOCUMENT_HELP)?
        }
        "delete" => read_delete(document_in(&event, "fullDocumentBeforeChange").as_deref(), id)?,
        "drop" => Action::Drop,
        "rename" => {
            let table_id = |member| match names_in(&event, member) {
                (Some(database), Some(collection)) => Ok(TableId::new(&*database, &*collection)),
                _ => Err(no_namespace()),
            };
            Action::RenameTables(vec![[table_id("ns")?, table_id("to")?]])
        }
        other => return Err(Error::data(format!("`{other:.40}` is not one of MongoDB's operations"))),
    };
    let omitted_columns =
        if matches!(action, Action::PartialUpdate(_)) { OmittedColumns::Unchanged } else { OmittedColumns::Null };
    Ok(Some(Event { database, key: Some(vec![ID_FIELD.into()]), omitted_columns, ..Event::new(collection, action) }))
}

/// Returns the database and the collection in a member that holds a namespace.
fn names_in<'a>(event: &JsonObject, member: &str) -> (Option<Name<'a>>, Option<Name<'a>>) {
    let namespace = event.object(member).unwrap_or_default();
    let name = |part| namespace.string(part).filter(|name| !name.is_empty()).map(|name| name.into_owned().into());
    (name("db"), name("coll"))
}
