//! Reads Debezium's change events, for tables and for MongoDB collections. An event may be wrapped in Kafka Connect's
//! `schema` and `payload`.

use std::borrow::Cow;

use super::ddl::{self, CdcTool};
use super::declared::{SchemaCache, SharedDeclarations};
use super::event::{Action, DdlTopics, Event, Name, OmittedColumns, RowChange, columns_of_key};
use super::object::JsonObject;
use super::producer::Producer;
use super::scanner::Scanner;
use super::{connect, document_changes, plain};
use crate::error::{Error, Result};
use crate::sources::documents::ID_FIELD;

pub const ENVELOPE_MEMBERS: &[&str] = &["before", "after", "op", "source", "transaction", "ts_ms", "ts_us", "ts_ns"];
const FULL_DOCUMENT_HELP: &str = "run the connector with capture.mode=change_streams_update_full";

#[derive(Default)]
struct Envelope<'a> {
    operation: Option<Name<'a>>,
    before: Option<RawImage<'a>>,
    after: Option<RawImage<'a>>,
    source: SourceInfo<'a>,
    /// Kafka Connect's schema, as JSON.
    schema: Option<&'a str>,
    /// Whether the event has a `patch`, which old versions of the MongoDB connector sent instead of the document.
    has_patch: bool,
    /// The fields that an update of a document has changed, as JSON.
    update_description: Option<&'a str>,
}

#[derive(Default)]
struct SourceInfo<'a> {
    /// The name of the connector.
    name: Option<Name<'a>>,
    db: Option<Name<'a>>,
    schema: Option<Name<'a>>,
    table: Option<Name<'a>>,
    collection: Option<Name<'a>>,
    /// The names of the key columns, as JSON. `inlet changes` writes them here, because its output has no message keys.
    primary_key: Option<&'a str>,
}

enum RawImage<'a> {
    Row(JsonObject<'a>),
    /// A MongoDB document, as Extended JSON.
    Document(Cow<'a, str>),
}

impl<'a> Envelope<'a> {
    fn parse(json: &'a str) -> Option<Self> {
        let mut envelope = Self::default();
        Scanner::scan_all(json, |scanner| envelope.scan(scanner, false)).map(|()| envelope)
    }

    fn scan(&mut self, scanner: &mut Scanner<'a>, is_payload: bool) -> Option<()> {
        let scan_image = |scanner: &mut Scanner<'a>| match scanner.peek()? {
            b'"' => scanner.string().map(RawImage::Document),
            _ => JsonObject::scan(scanner).map(RawImage::Row),
        };
        scanner.for_each_member(|scanner, name| {
            match name.as_ref() {
                "op" => self.operation = scanner.optional(Scanner::string)?,
                "before" => self.before = scanner.optional(scan_image)?,
                "after" => self.after = scanner.optional(scan_image)?,
                "source" => drop(scanner.optional(|scanner| self.source.scan(scanner))?),
                "schema" if !is_payload => self.schema = scanner.optional(Scanner::value)?,
                "payload" if !is_payload => drop(scanner.optional(|scanner| self.scan(scanner, true))?),
                "patch" => self.has_patch = scanner.optional(Scanner::value)?.is_some(),
                "updateDescription" => self.update_description = scanner.optional(Scanner::value)?,
                _ => drop(scanner.value()?),
            }
            Some(())
        })
    }
}

impl<'a> SourceInfo<'a> {
    fn scan(&mut self, scanner: &mut Scanner<'a>) -> Option<()> {
        scanner.for_each_member(|scanner, name| {
            let member = match name.as_ref() {
                "name" => &mut self.name,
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

/// Whether a message is in Debezium's format. A plain row may have members with the same names, so the values are
/// checked too.
pub fn recognises(message: &JsonObject) -> bool {
    if !message.is_connect_wrapper() {
        return is_envelope(message) || is_transaction_marker(message) || is_schema_change(message);
    }
    let has_connect_schema = message.object("schema").is_some_and(|schema| schema.has("fields"));
    let has_null_schema = message.has("schema") && message.get("schema").is_none();
    has_connect_schema
        || (has_null_schema && message.get("payload").is_none_or(|payload| payload.starts_with('{')))
        || message.object("payload").is_some_and(|payload| is_envelope(&payload))
}

fn is_envelope(event: &JsonObject) -> bool {
    let Some(operation) = event.string("op") else { return false };
    let changes_row =
        matches!(&*operation, "c" | "r" | "u" | "d") && (event.has_object("before") || event.has_object("after"));
    match event.object("source") {
        Some(source) => changes_row || ["connector", "table", "collection"].iter().any(|name| source.has(name)),
        None => changes_row && event.has_only(ENVELOPE_MEMBERS),
    }
}

pub fn is_heartbeat(event: &JsonObject) -> bool {
    event.has("ts_ms") && event.0.len() == 1
}

fn is_transaction_marker(event: &JsonObject) -> bool {
    is_begin_or_end(event) && event.has("event_count") && event.has("data_collections")
}

fn is_begin_or_end(event: &JsonObject) -> bool {
    event.has("id") && event.string("status").is_some_and(|status| status == "BEGIN" || status == "END")
}

fn is_schema_change(event: &JsonObject) -> bool {
    let members =
        ["source", "position", "ts_ms", "ts_us", "ts_ns", "databaseName", "schemaName", "ddl", "tableChanges"];
    // A plain row may have `ddl` and `source` columns too, so the event must also have a member typical of Debezium.
    let has_debezium_member =
        |source: JsonObject| source.has("connector") || event.has("databaseName") || event.has("tableChanges");
    event.has("ddl") && event.has_only(&members) && event.object("source").is_some_and(has_debezium_member)
}

/// Reads one message. For an Avro message, `registered` holds the columns that its schema in the registry declares.
pub fn read<'a>(
    json: &'a str,
    key: Option<&JsonObject<'a>>,
    registered: SharedDeclarations,
    schemas: &mut SchemaCache,
) -> Result<Option<Event<'a>>> {
    let is_plain_row = |declared: &SharedDeclarations| declared.as_ref().is_some_and(|declared| declared.is_plain_row);
    let stripped = match strip_cached_schema(json, schemas) {
        Some((payload, declared))
            if is_plain_row(&declared)
                && let Ok(row) = JsonObject::parse(payload) =>
        {
            return read_without_envelope(Some(row), key, declared, true);
        }
        stripped => stripped.and_then(|(payload, declared)| Some((Envelope::parse(payload)?, declared))),
    };
    if let Some((mut envelope, mut declared)) = stripped.or_else(|| Some((Envelope::parse(json)?, registered.clone())))
        && let Some(operation) = envelope.operation.take()
    {
        if let Some(schema) = envelope.schema {
            declared = connect::read_schema(schema, schemas)?;
        }
        if !is_plain_row(&declared) {
            return read_change_event(&operation, envelope, key, declared);
        }
    }
    let message = JsonObject::parse(json)?;
    if !message.is_connect_wrapper() {
        let is_row = is_plain_row(&registered) || plain::is_flattened(&message);
        return read_without_envelope(Some(message), key, registered, is_row);
    }
    let declared = message.get("schema").map_or(Ok(None), |schema| connect::read_schema(schema, schemas))?;
    let payload = message.get("payload").map(JsonObject::parse).transpose()?;
    let has_null_schema = message.has("schema") && message.get("schema").is_none();
    let is_row =
        is_plain_row(&declared) || (has_null_schema && payload.as_ref().is_some_and(|payload| !payload.has("op")));
    read_without_envelope(payload, key, declared, is_row)
}

fn read_change_event<'a>(
    operation: &str,
    mut envelope: Envelope<'a>,
    key: Option<&JsonObject<'a>>,
    declarations: SharedDeclarations,
) -> Result<Option<Event<'a>>> {
    let SourceInfo { name, db, schema, table, collection, primary_key } = std::mem::take(&mut envelope.source);
    let mut columns = None;
    let action = match operation {
        // `m` is a message that an application has written to the log. It changes no table.
        "m" => return Ok(None),
        "t" => Action::Truncate,
        "c" | "r" | "u" | "d" if collection.is_some() => {
            columns = Some(vec![Cow::from(ID_FIELD)]);
            let (before, after) = (expect_document(envelope.before)?, expect_document(envelope.after)?);
            let id = key.and_then(|key| key.string("id"));
            match (operation, after) {
                ("d", _) => document_changes::read_delete(before.as_deref(), id.as_deref())?,
                ("u", None) if !envelope.has_patch => document_changes::read_partial_update(
                    envelope.update_description,
                    id.as_deref(),
                    FULL_DOCUMENT_HELP,
                ),
                (_, after) => {
                    document_changes::read_full_document(after.as_deref(), operation == "u", FULL_DOCUMENT_HELP)?
                }
            }
        }
        "c" | "r" | "u" | "d" => {
            let (before, after) = (expect_row(envelope.before)?, expect_row(envelope.after)?);
            let named = || serde_json::from_str(primary_key?).ok();
            columns = key.map(|key| columns_of_key(key, after.as_ref().or(before.as_ref()))).or_else(named);
            Action::Rows(vec![match (operation, after) {
                ("d", _) => RowChange::delete(before.unwrap_or_default()),
                (_, None) => return Err(Error::data(format!("the event `{operation}` has no `after`"))),
                ("u", Some(after)) => RowChange::update(before, after),
                (_, Some(after)) => RowChange::insert(after),
            }])
        }
        other => return Err(Error::data(format!("`{other}` is not one of Debezium's operations"))),
    };
    let omitted_columns =
        if matches!(action, Action::PartialUpdate(_)) { OmittedColumns::Unchanged } else { OmittedColumns::Null };
    // Of Debezium's sources, only MySQL and MariaDB have tables but no schemas.
    let is_mysql = schema.is_none() && table.is_some() && name.is_some();
    // If the source has schemas, as Postgres does, the schema names the lake's database.
    let (database, catalog) = if schema.is_some() { (schema, db) } else { (db, None) };
    let producer = Producer { connector: name, catalog };
    Ok(Some(Event {
        database,
        producer,
        key: columns,
        declarations,
        omitted_columns,
        ddl_topics: if is_mysql { DdlTopics::NamedAfterConnector } else { DdlTopics::None },
        ..Event::new(table.or(collection), action)
    }))
}

/// Returns the payload of a message that starts with a cached schema. The schema makes up most of a message and rarely
/// changes, so it is compared as text instead of being parsed.
fn strip_cached_schema<'a>(json: &'a str, schemas: &mut SchemaCache) -> Option<(&'a str, SharedDeclarations)> {
    let (declared, rest) = schemas.strip_cached_prefix(json.strip_prefix("{\"schema\":")?)?;
    Some((rest.strip_prefix(",\"payload\":")?.strip_suffix('}')?, declared))
}

/// Reads a message that is not a change envelope. It may be a heartbeat, a transaction marker, a schema change, a
/// flattened row, or a tombstone in Connect's wrapper.
fn read_without_envelope<'a>(
    payload: Option<JsonObject<'a>>,
    key: Option<&JsonObject<'a>>,
    declared: SharedDeclarations,
    is_row: bool,
) -> Result<Option<Event<'a>>> {
    match payload {
        Some(event) if is_heartbeat(&event) || is_transaction_marker(&event) => Ok(None),
        Some(event) if is_schema_change(&event) => Ok(read_schema_change(&event)),
        row if is_row => Ok(Some(plain::row_event(row, key, declared))),
        None => Ok(None),
        // A converter may have left out the members that are null.
        Some(event) if is_begin_or_end(&event) => Ok(None),
        Some(event) if event.has("op") => {
            Err(Error::data("not a Debezium event: `before`, `after`, `op` or `source` is of the wrong type"))
        }
        Some(_) => Err(Error::data("not a Debezium event: it has no `op`").help("for plain rows, use --format json")),
    }
}

/// Reads a schema change. Only MySQL's statements are understood. Statements from Debezium's snapshot are skipped: they
/// begin with drops, but only describe the existing tables.
fn read_schema_change<'a>(record: &JsonObject<'a>) -> Option<Event<'a>> {
    let source = record.object("source")?;
    let is_mysql = source.string("connector").is_none_or(|connector| connector == "mysql" || connector == "mariadb");
    let is_streamed = matches!(source.get("snapshot"), None | Some("false" | "\"false\""));
    let sql = record.string("ddl").filter(|_| is_mysql && is_streamed)?;
    let database = record.string("databaseName").or(source.string("db"));
    let event = ddl::read(&sql, database, source.string("table"), CdcTool::Debezium)?;
    Some(Event { producer: Producer { connector: source.string("name"), catalog: None }, ..event })
}

fn expect_row(image: Option<RawImage<'_>>) -> Result<Option<JsonObject<'_>>> {
    match image {
        Some(RawImage::Row(row)) => Ok(Some(row)),
        Some(RawImage::Document(_)) => Err(Error::data("a row is a string, and `source` names no collection")),
        None => Ok(None),
    }
}

fn expect_document(image: Option<RawImage<'_>>) -> Result<Option<Cow<'_, str>>> {
    match image {
        Some(RawImage::Document(text)) => Ok(Some(text)),
        Some(RawImage::Row(_)) => Err(Error::data("a document is an object, and not the string that Debezium writes")),
        None => Ok(None),
    }
}
