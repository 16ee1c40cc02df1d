//! A schema that describes the keys or the values of messages, wherever it comes from: a registry, Pulsar or a file.

use std::borrow::Cow;
use std::sync::Arc;

use serde::de::IgnoredAny;

use super::avro::AvroSchema;
use super::declared::{Declarations, DeclaredType, SharedDeclarations};
use super::format::Format;
use super::message::message_text;
use super::record::{Field, FieldType, RecordType, ValueBudget, ValueDecoder};
use super::{change_stream, connect, json_schema, lenient};
use crate::changelog::{DataType, Datum, value_to_text, write_json};
use crate::connector::Limits;
use crate::error::{Error, Result};
use crate::schema_registry::SchemaReference;

/// The only column of a table whose messages are not records.
const VALUE_COLUMN: &str = "value";

/// The schemas of one message's key and value.
#[derive(Clone, Default)]
pub struct MessageSchemas {
    pub key: Option<Arc<MessageSchema>>,
    pub value: Option<Arc<MessageSchema>>,
}

pub struct MessageSchema {
    /// The format of a topic whose first message has this schema.
    pub(super) format: Format,
    body: Body,
}

enum Body {
    /// An Avro schema is kept too, because [`Format::DebeziumAvro`] reads its messages as Kafka Connect does.
    Binary(Box<RecordSchema>, Option<AvroSchema>),
    Json(SharedDeclarations),
}

/// The schema of a binary format, seen as the columns of a row.
pub struct RecordSchema {
    pub record: RecordType,
    /// Of two schemas of a topic, the newer one has the higher version.
    pub version: u64,
    /// The type that the decoder returns. If it is not a ROW, `record` has it as its only field.
    data_type: DataType,
    decoder: Box<dyn ValueDecoder>,
    /// The columns of the rows, if the messages are Debezium's. Such messages are converted to JSON.
    debezium_columns: SharedDeclarations,
}

/// A key or a value, without any framing, and its schema.
pub struct Described<'m> {
    pub schema: Arc<MessageSchema>,
    pub bytes: &'m [u8],
}

/// What a message's value holds.
pub enum Content<'a> {
    Tombstone,
    /// JSON, and the columns that its schema declares.
    Json(Cow<'a, str>, SharedDeclarations),
    Record(Record<'a>),
}

/// A decoded row, with the schemas of its message.
pub struct Record<'a> {
    /// A value for each field of the [`RecordSchema`].
    pub values: Vec<Datum<'a>>,
    pub schema: &'a Arc<MessageSchema>,
    pub key_schema: Option<&'a Arc<MessageSchema>>,
}

impl MessageSchema {
    pub fn binary(format: Format, value_type: FieldType, decoder: Box<dyn ValueDecoder>, version: u64) -> Self {
        Self { format, body: Body::Binary(Box::new(RecordSchema::new(value_type, decoder, version)), None) }
    }

    pub fn avro(text: &str, references: &[SchemaReference], version: u64) -> Result<Self> {
        let avro = AvroSchema::parse(text, references)?;
        let (value_type, decoder) = avro.decoder();
        let schema = RecordSchema::new(value_type, decoder, version);
        let is_from_connect = avro.is_from_connect() || schema.debezium_columns.is_some();
        let format = if is_from_connect { Format::DebeziumAvro } else { Format::Avro };
        Ok(Self { format, body: Body::Binary(Box::new(schema), Some(avro)) })
    }

    pub fn json(text: &str, references: &[SchemaReference]) -> Result<Self> {
        let declarations = json_schema::declarations(text, references)?;
        Ok(Self { format: Format::JsonSchema, body: Body::Json(Some(Arc::new(declarations))) })
    }

    /// Pulsar describes JSON messages with an Avro schema. Its producers do not agree on how to write logical types.
    pub fn json_with_avro_schema(text: &str) -> Result<Self> {
        let declarations = AvroSchema::parse(text, &[])?.declare_columns().map(|mut declarations| {
            let columns = std::mem::take(&mut declarations.columns).into_iter();
            declarations.columns = columns.map(|(name, declared)| (name, declared.or_inferred())).collect();
            Arc::new(declarations)
        });
        Ok(Self { format: Format::JsonSchema, body: Body::Json(declarations) })
    }

    /// Whether the bytes are a value of this schema.
    pub(super) fn accepts(&self, bytes: &[u8], budget: &mut ValueBudget) -> bool {
        match &self.body {
            Body::Binary(schema, _) => schema.decoder.decode(bytes, budget).is_ok(),
            Body::Json(_) => serde_json::from_slice::<IgnoredAny>(bytes).is_ok(),
        }
    }

    /// Whether the values are binary records with at least one field.
    pub(super) fn is_record(&self) -> bool {
        self.record_schema().is_some_and(|schema| !schema.key_fields().is_empty())
    }

    /// Returns `None` if the messages are JSON.
    pub(super) fn record_schema(&self) -> Option<&RecordSchema> {
        match &self.body {
            Body::Binary(schema, _) => Some(schema.as_ref()),
            Body::Json(_) => None,
        }
    }
}

impl RecordSchema {
    fn new(value_type: FieldType, decoder: Box<dyn ValueDecoder>, version: u64) -> Self {
        let data_type = value_type.data_type();
        let record = match value_type {
            FieldType::Record(record) => record,
            other => RecordType { name: String::new(), fields: vec![Field::new(VALUE_COLUMN, other)] },
        };
        Self { debezium_columns: debezium_columns(&record).map(Arc::new), record, version, data_type, decoder }
    }

    /// The fields that a message key names. A key that is not a record has none.
    pub fn key_fields(&self) -> &[Field] {
        if matches!(self.data_type, DataType::Row(_)) { &self.record.fields } else { &[] }
    }

    fn to_json(&self, value: &Datum) -> String {
        let mut json = String::with_capacity(64);
        write_json(&mut json, value, &self.data_type);
        json
    }
}

/// Returns the columns of the rows, if the record is Debezium's envelope or a row that Debezium has flattened.
fn debezium_columns(record: &RecordType) -> Option<Declarations> {
    let field = |name: &str| record.fields.iter().find(|field| field.name == name);
    let is_envelope = connect::is_envelope(|name| field(name).is_some());
    let fields: &[Field] = match field("after").map(|after| &after.field_type) {
        Some(FieldType::Record(row)) if is_envelope => &row.fields,
        _ if is_envelope => &[],
        _ if field("__op").or(field("__deleted")).is_some() => &record.fields,
        _ => return None,
    };
    let column = |field: &Field| (field.name.clone(), DeclaredType::written(field.field_type.data_type()));
    Some(Declarations { columns: fields.iter().map(column).collect(), is_plain_row: !is_envelope })
}

impl Described<'_> {
    /// Returns the format of a topic that starts with this value. MongoDB's connector may declare no more than a string,
    /// so its events are recognised by their content.
    #[cold]
    pub fn detect_format(&self, limits: Limits) -> Format {
        let Body::Binary(_, Some(avro)) = &self.schema.body else { return self.schema.format };
        let json = avro.to_connect_json(self.bytes, &mut ValueBudget::new(limits));
        if json.is_ok_and(|json| change_stream::recognises(&json)) { Format::MongodbAvro } else { self.schema.format }
    }

    /// Decodes the value of a message in a topic of this `format`.
    #[inline]
    pub fn read_value<'a>(
        &'a self,
        format: Format,
        key_schema: Option<&'a Arc<MessageSchema>>,
        limits: Limits,
    ) -> Result<Content<'a>> {
        let budget = &mut ValueBudget::new(limits);
        let record = |values| Content::Record(Record { values, schema: &self.schema, key_schema });
        Ok(match &self.schema.body {
            Body::Binary(_, Some(avro)) if matches!(format, Format::DebeziumAvro | Format::MongodbAvro) => {
                match avro.to_connect_json(self.bytes, budget)? {
                    json if json == "null" => Content::Tombstone,
                    json => Content::Json(json.into(), avro.connect_declarations()),
                }
            }
            Body::Binary(schema, _) => match schema.decoder.decode(self.bytes, budget)? {
                Datum::Null => Content::Tombstone,
                value if schema.debezium_columns.is_some() => {
                    Content::Json(schema.to_json(&value).into(), schema.debezium_columns.clone())
                }
                Datum::List(values) if matches!(schema.data_type, DataType::Row(_)) => record(values),
                value => record(vec![value]),
            },
            Body::Json(declarations) => match message_text(self.bytes)? {
                "" | "null" => Content::Tombstone,
                json if json.starts_with('{') => Content::Json(json.into(), declarations.clone()),
                json => {
                    lenient::parse::<IgnoredAny>(json, "JSON value")?;
                    Content::Json(format!("{{\"{VALUE_COLUMN}\":{json}}}").into(), declarations.clone())
                }
            },
        })
    }

    /// Returns a key as a producer without a schema would have written it: a record as a JSON object, and any other
    /// value as its text. Returns `None` for a key that is NULL.
    pub fn read_key(&self, format: Format, limits: Limits) -> Result<Option<Cow<'_, [u8]>>> {
        let budget = &mut ValueBudget::new(limits);
        let in_key = |error: Error| error.with_context("its key");
        let text = match &self.schema.body {
            Body::Binary(_, Some(avro)) if format == Format::DebeziumAvro => {
                avro.to_connect_json(self.bytes, budget).map_err(in_key)?
            }
            Body::Binary(schema, _) => match schema.decoder.decode(self.bytes, budget).map_err(in_key)? {
                Datum::Null => return Ok(None),
                key @ Datum::List(_) => schema.to_json(&key),
                key => value_to_text(&key, &schema.data_type),
            },
            Body::Json(_) => return Ok(Some(self.bytes.into())),
        };
        Ok(Some(text.into_bytes().into()))
    }
}
