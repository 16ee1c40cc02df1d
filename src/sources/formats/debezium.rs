//! Debezium's envelope, with or without Kafka Connect's `schema` and `payload` around it, for tables and for MongoDB.

use std::borrow::Cow;
use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::connect;
use super::declared::Schemas;
use super::event::{Action, Event, Image, RowChange, columns_of_key};
use super::object::{self, Object, Text, name};
use crate::error::{Error, Result};
use crate::sources::documents::{ID, parse_document};

const WHAT: &str = "Debezium event";

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Envelope<'a> {
    op: Option<Text<'a>>,
    before: Option<Side<'a>>,
    after: Option<Side<'a>>,
    source: Option<Source<'a>>,
    schema: Option<&'a RawValue>,
    payload: Option<Box<Envelope<'a>>>,
    /// What a connector for MongoDB once sent in place of the document.
    patch: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Source<'a> {
    db: Option<Text<'a>>,
    schema: Option<Text<'a>>,
    table: Option<Text<'a>>,
    collection: Option<Text<'a>>,
}

enum Side<'a> {
    Row(Object<'a>),
    /// As Extended JSON.
    Document(String),
}

pub fn recognises(message: &Object) -> bool {
    let images = message.has("before") || message.has("after");
    let connector = message.object("source").is_some_and(|source| source.has("connector"));
    message.is_wrapper() || (message.has("op") && (images || connector)) || is_aside(message)
}

/// A heartbeat, the border of a transaction, or a record of the schema history.
fn is_aside(event: &Object) -> bool {
    let heartbeat = event.has("ts_ms") && event.0.len() == 1;
    heartbeat || (event.has("status") && event.has("event_count")) || (event.has("ddl") && event.has("source"))
}

pub fn read<'a>(json: &'a str, key: Option<&Object<'a>>, schemas: &mut Schemas) -> Result<Option<Event<'a>>> {
    let (mut envelope, mut declared) = match with_known_schema(json, schemas) {
        Some((envelope, declared)) => (envelope, declared),
        None => (object::parse::<Envelope>(json, WHAT)?, None),
    };
    if let Some(payload) = envelope.payload.take() {
        if let Some(schema) = envelope.schema {
            declared =
                schemas.get(schema.get(), |schema| Ok(connect::declarations(&object::parse(schema, "schema")?)))?;
        }
        envelope = *payload;
    }
    let Some(Text(operation)) = envelope.op.take() else { return without_operation(json) };
    let source = envelope.source.take().unwrap_or_default();
    let collection = name(source.collection);
    let mut columns = None;
    let action = match operation.as_ref() {
        "m" => return Ok(None),
        "t" => Action::Truncate,
        "c" | "r" | "u" | "d" if collection.is_some() => {
            columns = Some(vec![Cow::from(ID)]);
            document_change(&operation, envelope, key)?
        }
        "c" | "r" | "u" | "d" => {
            let (before, after) = (row(envelope.before)?, row(envelope.after)?);
            columns = key.map(|key| columns_of_key(key, after.as_ref().or(before.as_ref())));
            Action::Rows(vec![match (operation.as_ref(), after) {
                ("d", _) => RowChange::delete(before.unwrap_or_default()),
                (_, None) => return Err(Error::data(format!("the event `{operation}` has no `after`"))),
                ("u", Some(after)) => RowChange::update(before, after),
                (_, Some(after)) => RowChange::insert(after),
            }])
        }
        other => return Err(Error::data(format!("`{other}` is not one of Debezium's operations"))),
    };
    let database = name(source.schema).or(name(source.db));
    Ok(Some(Event { database, key: columns, declared, ..Event::new(name(source.table).or(collection), action) }))
}

/// The schema is most of a message, and the same in nearly all, so it is compared and not parsed.
fn with_known_schema<'a>(json: &'a str, schemas: &mut Schemas) -> Option<(Envelope<'a>, super::declared::Shared)> {
    let (declared, rest) = schemas.strip(json.strip_prefix("{\"schema\":")?)?;
    Some((serde_json::from_str(rest.strip_prefix(",\"payload\":")?.strip_suffix('}')?).ok()?, declared))
}

fn without_operation<'a>(json: &str) -> Result<Option<Event<'a>>> {
    let message = Object::parse(json)?;
    let event = if message.is_wrapper() { message.object("payload") } else { Some(message) };
    match event.is_none_or(|event| is_aside(&event)) {
        true => Ok(None),
        false => Err(Error::data("not a Debezium event: it has no `op`").help("for plain rows, use --format json")),
    }
}

fn row(side: Option<Side<'_>>) -> Result<Option<Object<'_>>> {
    match side {
        Some(Side::Row(row)) => Ok(Some(row)),
        Some(Side::Document(_)) => Err(Error::data("a row is a string, and `source` names no collection")),
        None => Ok(None),
    }
}

fn document_change<'a>(operation: &str, envelope: Envelope<'a>, key: Option<&Object>) -> Result<Action<'a>> {
    let document = |side| match side {
        Some(Side::Document(text)) => parse_document(&text).map(|it| Some(Image::Document(it))),
        Some(Side::Row(_)) => Err(Error::data("a document is an object, and not the string that Debezium writes")),
        None => Ok(None),
    };
    if operation == "d" {
        let by_key = key.and_then(|key| key.string("id")).map(|id| Side::Document(format!("{{\"{ID}\":{id}}}")));
        let before = document(envelope.before.or(by_key))?;
        let before = before.ok_or_else(|| Error::data("the delete has neither `before` nor a message key"))?;
        return Ok(Action::Rows(vec![RowChange { is_update: false, before: Some(before), after: None }]));
    }
    let capture_mode = "capture.mode=change_streams_update_full";
    match document(envelope.after)? {
        Some(after) => {
            Ok(Action::Rows(vec![RowChange { is_update: operation == "u", before: None, after: Some(after) }]))
        }
        None if operation == "u" && envelope.patch.is_none() => Ok(Action::Warn(format!(
            "an update has no document. With {capture_mode} that only means that its delete follows; \
             without it, the lake misses all updates"
        ))),
        None => Err(Error::data("the event has no document").help(format!("run the connector with {capture_mode}"))),
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Side<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Side<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a row")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                Object::collect(map).map(Side::Row)
            }

            fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
                Ok(Side::Document(text.to_owned()))
            }
        }

        deserializer.deserialize_any(Either)
    }
}
