//! Pulsar's own schemas. An entry names the version of its topic's schema, and the broker has the schema itself.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use pulsar::message::proto::schema::Type;
use pulsar::message::proto::{CommandGetSchema, Schema};

use super::cluster::partition_url;
use super::connection::{Connection, broker_error, command};
use super::entries::SingleMessage;
use super::protobuf_schemas::{self, PARSING_INFO_PROPERTY};
use crate::error::{Error, Result};
use crate::sources::formats::{FormatConfig, MessageSchema, MessageSchemas};

/// The property that says how many bytes precede an Avro value. Pulsar's Debezium connectors set it when they leave
/// Confluent's header in place.
const AVRO_OFFSET_PROPERTY: &str = "__AVRO_READ_OFFSET__";

type Properties = BTreeMap<String, String>;

/// One version of a topic's schema. The default is for messages without a schema.
#[derive(Default)]
pub struct TopicSchema {
    pub schemas: MessageSchemas,
    /// Whether the payload holds both the key and the value.
    is_inline: bool,
    key_offset: usize,
    value_offset: usize,
}

/// The schema of a key or a value, as Pulsar describes it.
struct Part<'a> {
    /// The name of a constant of Pulsar's `SchemaType`.
    kind: &'a str,
    data: &'a [u8],
    properties: Properties,
}

#[derive(Default)]
pub struct SchemaCache {
    /// By topic, and then by version. The partitions of a topic share its schemas.
    topics: HashMap<String, HashMap<Vec<u8>, Arc<TopicSchema>>>,
    without_schema: Arc<TopicSchema>,
}

impl SchemaCache {
    /// No error here is of the kind `Data`, because the message itself may be good.
    pub async fn get(
        &mut self,
        connection: &Connection,
        (topic, partition): (&str, i32),
        version: &[u8],
        config: &FormatConfig,
    ) -> Result<Arc<TopicSchema>> {
        if version.is_empty() {
            return Ok(self.without_schema.clone());
        }
        if let Some(schema) = self.topics.get(topic).and_then(|versions| versions.get(version)) {
            return Ok(schema.clone());
        }
        let number = version.try_into().map_or(0, u64::from_be_bytes);
        let fetched = fetch(connection, partition_url(topic, partition), version).await;
        let parsed = fetched.and_then(|schema| TopicSchema::parse(&schema, number, config));
        let schema =
            Arc::new(parsed.map_err(|error| error.with_context(format!("version {number} of {topic}'s schema")))?);
        self.topics.entry(topic.to_owned()).or_default().insert(version.to_vec(), schema.clone());
        Ok(schema)
    }
}

async fn fetch(connection: &Connection, topic: String, version: &[u8]) -> Result<Schema> {
    let schema_version = Some(version.to_vec());
    let ask = |request_id| command!(GetSchema, get_schema: CommandGetSchema { request_id, topic, schema_version });
    let mut answer = connection.request(ask).await?.get_schema_response.unwrap_or_default();
    answer.schema.take().ok_or_else(|| {
        broker_error(answer.error_code, answer.error_message())
            .help("check the token, and that the topic's schema has not been deleted")
    })
}

fn unusable_schema(cause: &str) -> Error {
    Error::setup(cause)
        .help("have the producer use the schema type AVRO, JSON or PROTOBUF_NATIVE, or KEY_VALUE of these")
}

impl TopicSchema {
    pub fn parse(schema: &Schema, version: u64, config: &FormatConfig) -> Result<Self> {
        let properties =
            Properties::from_iter(schema.properties.iter().map(|pair| (pair.key.clone(), pair.value.clone())));
        let kind = match Type::try_from(schema.r#type) {
            Ok(Type::KeyValue) => return Self::parse_key_value(&schema.schema_data, &properties, version, config),
            Ok(Type::Avro) => "AVRO",
            Ok(Type::Json) => "JSON",
            Ok(Type::Protobuf) => "PROTOBUF",
            Ok(Type::ProtobufNative) => "PROTOBUF_NATIVE",
            // A type that is newer than the protocol's definitions is `EXTERNAL`, whose messages say what they hold.
            Ok(Type::None | Type::String) | Err(_) => "BYTES",
            Ok(other) => other.as_str_name(),
        };
        let value = Part { kind, data: &schema.schema_data, properties };
        let schemas = MessageSchemas { key: None, value: value.compile_value(version, config)? };
        Ok(Self { schemas, value_offset: value.offset(), ..Self::default() })
    }

    fn parse_key_value(data: &[u8], properties: &Properties, version: u64, config: &FormatConfig) -> Result<Self> {
        // A pair of plain bytes may have no schema data.
        let [key, value] = if data.is_empty() { Some([None, None]) } else { split_pair(data) }
            .ok_or_else(|| unusable_schema("it is not a pair of a key's schema and a value's"))?;
        let [key, value] = [("key", key), ("value", value)].map(|(name, data)| {
            let property = |suffix: &str| properties.get(&format!("{name}.schema.{suffix}"));
            Part {
                kind: property("type").map_or("BYTES", String::as_str),
                data: data.unwrap_or_default(),
                properties: property("properties").and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default(),
            }
        });
        Ok(Self {
            schemas: MessageSchemas {
                key: key.compile(version, config)?,
                value: value.compile_value(version, config)?,
            },
            is_inline: properties.get("kv.encoding.type").is_none_or(|encoding| encoding != "SEPARATED"),
            key_offset: key.offset(),
            value_offset: value.offset(),
        })
    }

    /// Returns a message's key and value, as [`Self::schemas`] describe them.
    pub fn key_and_value<'a>(&self, message: &'a SingleMessage<'_>) -> Result<[Option<&'a [u8]>; 2]> {
        let [key, value] = match message.value.filter(|_| self.is_inline) {
            Some(pair) => split_pair(pair).ok_or_else(|| Error::data("it is not a pair of a key and a value"))?,
            // The message's own key only chooses the partition, and is not in the key's schema.
            None if self.is_inline => [None, None],
            None => [message.key.as_deref(), message.value],
        };
        let skip = |bytes: Option<&'a [u8]>, offset: usize| {
            bytes.map(|bytes| bytes.get(offset..).ok_or_else(|| Error::data("it is cut short"))).transpose()
        };
        Ok([skip(key, self.key_offset)?, skip(value, self.value_offset)?])
    }
}

impl Part<'_> {
    fn offset(&self) -> usize {
        let property = self.properties.get(AVRO_OFFSET_PROPERTY).filter(|_| self.kind == "AVRO");
        property.and_then(|offset| offset.parse().ok()).unwrap_or(0)
    }

    /// Returns `None` for bytes that are read as if they had no schema. A key that is a number or a text is such bytes.
    fn compile(&self, version: u64, config: &FormatConfig) -> Result<Option<Arc<MessageSchema>>> {
        let text = String::from_utf8_lossy(self.data);
        let schema = match self.kind {
            "AVRO" => Some(MessageSchema::avro(&text, &[], version)?),
            // Some clients register JSON with a schema that is not Avro's. The JSON can be read without it.
            "JSON" => MessageSchema::json_with_avro_schema(&text).ok(),
            "PROTOBUF_NATIVE" => Some(protobuf_schemas::from_native(self.data, version, config)?),
            // The user's descriptor file knows the nested messages, which this type leaves out.
            "PROTOBUF" if config.has_descriptor_file() => None,
            "PROTOBUF" => {
                let fields = self.properties.get(PARSING_INFO_PROPERTY).map_or("", String::as_str);
                Some(protobuf_schemas::from_field_list(fields, version, config)?)
            }
            _ => None,
        };
        Ok(schema.map(Arc::new))
    }

    fn compile_value(&self, version: u64, config: &FormatConfig) -> Result<Option<Arc<MessageSchema>>> {
        match self.kind {
            "AVRO" | "JSON" | "PROTOBUF" | "PROTOBUF_NATIVE" | "BYTES" | "STRING" | "NONE" | "EXTERNAL" => {
                self.compile(version, config)
            }
            kind => Err(unusable_schema(&format!("a value of the type {} is not a row", kind.escape_debug()))),
        }
    }
}

/// Splits a key and a value. Each is preceded by its length, which is -1 for null.
fn split_pair(mut bytes: &[u8]) -> Option<[Option<&[u8]>; 2]> {
    let mut next = || match i32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?) {
        -1 => Some(None),
        length => bytes.split_off(..usize::try_from(length).ok()?).map(Some),
    };
    let pair = [next()?, next()?];
    bytes.is_empty().then_some(pair)
}
