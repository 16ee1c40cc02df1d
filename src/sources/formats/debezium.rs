//! Debezium's envelope, with or without Kafka Connect's `schema` and `payload` around it, for tables and for MongoDB.

use std::borrow::Cow;

use super::connect;
use super::declared::{Schemas, Shared};
use super::event::{Action, Event, Image, Name, RowChange, columns_of_key};
use super::object::{self, Object};
use super::scanner::Scanner;
use crate::error::{Error, Result};
use crate::sources::documents::{ID, parse_document};

#[derive(Default)]
struct Envelope<'a> {
    operation: Option<Name<'a>>,
    before: Option<Side<'a>>,
    after: Option<Side<'a>>,
    source: Source<'a>,
    /// Kafka Connect's, as JSON.
    schema: Option<&'a str>,
    /// What the connector for MongoDB once sent in place of the document.
    has_patch: bool,
}

#[derive(Default)]
struct Source<'a> {
    db: Option<Name<'a>>,
    schema: Option<Name<'a>>,
    table: Option<Name<'a>>,
    collection: Option<Name<'a>>,
    /// What `inlet changes` says in place of a message key, as JSON.
    primary_key: Option<&'a str>,
}

enum Side<'a> {
    Row(Object<'a>),
    /// As Extended JSON.
    Document(Cow<'a, str>),
}

impl<'a> Envelope<'a> {
    fn parse(json: &'a str) -> Option<Self> {
        let mut envelope = Self::default();
        Scanner::whole(json, |scanner| envelope.scan(scanner, false)).map(|()| envelope)
    }

    fn scan(&mut self, scanner: &mut Scanner<'a>, is_payload: bool) -> Option<()> {
        let side = |scanner: &mut Scanner<'a>| match scanner.peek()? {
            b'"' => scanner.string().map(Side::Document),
            _ => Object::scan(scanner).map(Side::Row),
        };
        scanner.members(|scanner, name| {
            match name.as_ref() {
                "op" => self.operation = scanner.optional(Scanner::string)?,
                "before" => self.before = scanner.optional(side)?,
                "after" => self.after = scanner.optional(side)?,
                "source" => drop(scanner.optional(|scanner| self.source.scan(scanner))?),
                "schema" if !is_payload => self.schema = scanner.optional(Scanner::value)?,
                "payload" if !is_payload => drop(scanner.optional(|scanner| self.scan(scanner, true))?),
                "patch" => self.has_patch = scanner.optional(Scanner::value)?.is_some(),
                _ => drop(scanner.value()?),
            }
            Some(())
        })
    }
}

impl<'a> Source<'a> {
    fn scan(&mut self, scanner: &mut Scanner<'a>) -> Option<()> {
        scanner.members(|scanner, name| {
            let member = match name.as_ref() {
                "db" => &mut self.db,
                "schema" => &mut self.schema,
                "table" => &mut self.table,
                "collection" => &mut self.collection,
                "primary_key" => return scanner.value().map(|names| self.primary_key = Some(names)),
                _ => return scanner.value().map(drop),
            };
            *member = scanner.optional(Scanner::string)?.filter(|name| !name.is_empty());
            Some(())
        })
    }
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
    let short =
        without_known_schema(json, schemas).and_then(|(payload, declared)| Some((Envelope::parse(payload)?, declared)));
    let Some((mut envelope, mut declared)) = short.or_else(|| Some((Envelope::parse(json)?, None))) else {
        Object::parse(json)?;
        return Err(Error::data("not a Debezium event: `before`, `after`, `op` or `source` is of the wrong type"));
    };
    if let Some(schema) = envelope.schema {
        declared = schemas.get(schema, |schema| Ok(connect::declarations(&object::parse(schema, "schema")?)))?;
    }
    let Some(operation) = envelope.operation.take() else { return without_operation(json) };
    let Source { db, schema, table, collection, primary_key } = std::mem::take(&mut envelope.source);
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
            let named = || serde_json::from_str(primary_key?).ok();
            columns = key.map(|key| columns_of_key(key, after.as_ref().or(before.as_ref()))).or_else(named);
            Action::Rows(vec![match (operation.as_ref(), after) {
                ("d", _) => RowChange::delete(before.unwrap_or_default()),
                (_, None) => return Err(Error::data(format!("the event `{operation}` has no `after`"))),
                ("u", Some(after)) => RowChange::update(before, after),
                (_, Some(after)) => RowChange::insert(after),
            }])
        }
        other => return Err(Error::data(format!("`{other}` is not one of Debezium's operations"))),
    };

    Ok(Some(Event { database: schema.or(db), key: columns, declared, ..Event::new(table.or(collection), action) }))
}

/// The schema is most of a message, and the same in nearly all, so it is compared and not parsed.
fn without_known_schema<'a>(json: &'a str, schemas: &mut Schemas) -> Option<(&'a str, Shared)> {
    let (declared, rest) = schemas.strip(json.strip_prefix("{\"schema\":")?)?;
    Some((rest.strip_prefix(",\"payload\":")?.strip_suffix('}')?, declared))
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
        let by_key = key.and_then(|key| key.string("id")).map(|id| Side::Document(format!("{{\"{ID}\":{id}}}").into()));
        let before = document(envelope.before.or(by_key))?;
        let before = before.ok_or_else(|| Error::data("the delete has neither `before` nor a message key"))?;
        return Ok(Action::Rows(vec![RowChange { is_update: false, before: Some(before), after: None }]));
    }
    let capture_mode = "capture.mode=change_streams_update_full";
    match document(envelope.after)? {
        Some(after) => {
            Ok(Action::Rows(vec![RowChange { is_update: operation == "u", before: None, after: Some(after) }]))
        }
        None if operation == "u" && !envelope.has_patch => Ok(Action::Warn(format!(
            "an update has no document. With {capture_mode} that only means that its delete follows; \
             without it, the lake misses all updates"
        ))),
        None => Err(Error::data("the event has no document").help(format!("run the connector with {capture_mode}"))),
    }
}
