//! The formats, and how each is detected from a message.

use serde::{Deserialize, Serialize};

use super::declared::{SchemaCache, SharedDeclarations};
use super::event::Event;
use super::message::{Message, message_text};
use super::message_key::MessageKey;
use super::object::JsonObject;
use super::tables::DEFAULT_DATABASE;
use super::{FormatConfig, canal, change_stream, debezium, dms, maxwell, ogg, plain};
use crate::changelog::TableId;
use crate::error::Result;
use crate::settings::choice;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// Each message is a row, which replaces any earlier one with its key.
    Json,
    DebeziumJson,
    DebeziumAvro,
    CanalJson,
    MaxwellJson,
    OggJson,
    AwsDmsJson,
    Avro,
    Protobuf,
    JsonSchema,
    /// The events of MongoDB's own Kafka connector.
    MongodbJson,
    MongodbAvro,
}

const NAMES: &[(&str, Format)] = &[
    ("json", Format::Json),
    ("debezium-json", Format::DebeziumJson),
    ("debezium-bson", Format::DebeziumJson),
    ("debezium-avro", Format::DebeziumAvro),
    ("canal-json", Format::CanalJson),
    ("maxwell-json", Format::MaxwellJson),
    ("ogg-json", Format::OggJson),
    ("aws-dms-json", Format::AwsDmsJson),
    ("avro", Format::Avro),
    ("protobuf", Format::Protobuf),
    ("json-schema", Format::JsonSchema),
    ("mongodb-json", Format::MongodbJson),
    ("mongodb-avro", Format::MongodbAvro),
];

impl Format {
    pub fn parse(name: &str) -> Result<Self, String> {
        choice(NAMES)(name)
    }

    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(_, format)| *format == self).map_or("", |(name, _)| name)
    }

    /// Whether a schema from outside the message describes it.
    pub fn is_described(self) -> bool {
        matches!(self, Self::DebeziumAvro | Self::MongodbAvro | Self::Avro | Self::Protobuf | Self::JsonSchema)
    }

    /// Whether its messages can be Debezium's change events.
    pub fn may_be_debezium(self) -> bool {
        matches!(self, Self::DebeziumJson | Self::DebeziumAvro | Self::Avro | Self::Protobuf | Self::JsonSchema)
    }

    /// Detects the format of a message that no schema describes. Returns `None` for a Debezium heartbeat, which does not
    /// show whether its topic holds change envelopes or flattened rows.
    pub fn detect(value: &[u8], message: &Message, config: &FormatConfig) -> Result<Option<Self>> {
        if change_stream::recognises(message_text(value)?) {
            return Ok(Some(Self::MongodbJson));
        }
        Ok(Some(match JsonObject::parse(message_text(value)?)? {
            object if debezium::is_heartbeat(&object) && !can_be_a_row(&object, message, config) => return Ok(None),
            object if debezium::recognises(&object) => Self::DebeziumJson,
            object if canal::recognises(&object) => Self::CanalJson,
            object if maxwell::recognises(&object) => Self::MaxwellJson,
            object if ogg::recognises(&object) => Self::OggJson,
            object if dms::recognises(&object) => Self::AwsDmsJson,
            _ => Self::Json,
        }))
    }

    /// Reads one message. Returns `None` if it changes no table. A binary message has already been converted to JSON,
    /// and `registered` holds the columns that its schema declares.
    pub fn read<'a>(
        self,
        json: &'a str,
        key: Option<&JsonObject<'a>>,
        registered: SharedDeclarations,
        schemas: &mut SchemaCache,
    ) -> Result<Option<Event<'a>>> {
        match self {
            Self::Json => plain::read(json, key, schemas).map(Some),
            Self::Avro | Self::Protobuf | Self::JsonSchema
                if registered.as_ref().is_none_or(|row| row.is_plain_row) =>
            {
                Ok(Some(plain::row_event(Some(JsonObject::parse(json)?), key, registered)))
            }
            Self::DebeziumJson | Self::DebeziumAvro | Self::Avro | Self::Protobuf | Self::JsonSchema => {
                debezium::read(json, key, registered, schemas)
            }
            Self::CanalJson => canal::read(json, schemas),
            Self::MaxwellJson => maxwell::read(json, key),
            Self::OggJson => ogg::read(json),
            Self::AwsDmsJson => dms::read(json),
            Self::MongodbJson | Self::MongodbAvro => change_stream::read(json),
        }
    }
}

/// Whether a message that looks like a heartbeat may be a row with one column. A heartbeat holds only a timestamp, so
/// the decision rests on the message key, the topic's name and the configured primary key.
fn can_be_a_row(heartbeat: &JsonObject, message: &Message, config: &FormatConfig) -> bool {
    let key = message.key.and_then(MessageKey::parse).and_then(|key| key.members);
    let configured = config.configured_key(&[&TableId::new(DEFAULT_DATABASE, message.default_table)]);
    !key.is_some_and(|key| key.has("serverName"))
        && !message.origin.contains("debezium-heartbeat")
        && configured.is_none_or(|columns| columns.iter().all(|column| heartbeat.has(column)))
}
