//! Finds the schemas of messages in Confluent's framing, which is a zero byte, the id of a schema in a registry, and
//! then the data.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::config::FormatConfig;
use super::format::Format;
use super::message::{Message, MessagePosition};
use super::message_schema::{Described, MessageSchema, MessageSchemas};
use super::protobuf;
use super::record::ValueBudget;
use crate::connector::Limits;
use crate::error::{Error, Result};
use crate::schema_registry::{RegisteredSchema, RegistryClient};

/// The lengths of the keys that start with a zero byte by chance: a 64-bit integer and a UUID.
const BINARY_KEY_LENGTHS: [usize; 2] = [8, 16];

/// What a registry has under one id.
pub trait SchemaSelector: Send + Sync {
    /// Takes what follows the id in a message, and returns the schema and the data. One Protobuf file can define many
    /// types, of which the message's first bytes choose one.
    fn select<'a>(&mut self, payload: &'a [u8]) -> Result<(Arc<MessageSchema>, &'a [u8])>;
}

impl SchemaSelector for Arc<MessageSchema> {
    fn select<'a>(&mut self, payload: &'a [u8]) -> Result<(Arc<MessageSchema>, &'a [u8])> {
        Ok((self.clone(), payload))
    }
}

/// How the keys of a topic are written. A key's bytes alone do not say, because a binary number can look like a frame.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyFormat {
    Registry,
    Raw,
}

pub enum SchemaSource<'m> {
    /// The message is JSON without a schema, or a tombstone.
    None,
    /// The reader or the configuration has the schema.
    Known(Arc<MessageSchema>),
    /// Holds the schema's id and the rest of the message.
    Registry(u32, &'m [u8]),
}

#[derive(Default)]
pub struct FramedSchemas {
    client: Option<RegistryClient>,
    by_id: BTreeMap<u32, Box<dyn SchemaSelector>>,
    /// The format that was detected for the keys of each topic.
    pub key_formats: BTreeMap<String, KeyFormat>,
}

/// Returns the schema's id and the rest of the message.
#[inline]
fn split_frame(message: &[u8]) -> Option<(u32, &[u8])> {
    let &[0, a, b, c, d, ref payload @ ..] = message else { return None };
    Some((u32::from_be_bytes([a, b, c, d]), payload))
}

/// Decides what describes a message's value. `known` is the format of its topic, unless this is the first message.
#[inline]
pub fn find_schema<'m>(
    message: &Message<'m>,
    supplied: &MessageSchemas,
    known: Option<Format>,
    config: &FormatConfig,
) -> Result<SchemaSource<'m>> {
    let is_json = known.is_some_and(|known| !known.is_described());
    let Some(value) = message.value else { return Ok(SchemaSource::None) };
    match &supplied.value {
        // A topic that has been read as JSON without its schema keeps the types that were inferred.
        Some(schema) if is_json && schema.record_schema().is_none() => Ok(SchemaSource::None),
        Some(schema) => Ok(SchemaSource::Known(schema.clone())),
        // A topic that began with JSON may have moved to the registry since, unless the user has named its format.
        None if is_json && (config.registry.is_none() || config.format.is_some()) => Ok(SchemaSource::None),
        None if matches!(message.position, MessagePosition::Line(_)) => Ok(SchemaSource::None),
        None if let Some((id, payload)) = split_frame(value) => Ok(SchemaSource::Registry(id, payload)),
        None if let Some(schema) = &config.schemas.value => Ok(SchemaSource::Known(schema.clone())),
        None if is_json || known.is_none() || matches!(value.trim_ascii(), b"" | b"null") => Ok(SchemaSource::None),
        None if known == Some(Format::Protobuf) && config.registry.is_none() => {
            Err(Error::setup("the messages are Protobuf, and nothing describes them")
                .help("set protobuf.descriptor-file and protobuf.message"))
        }
        None => Err(Error::data("it does not start with a zero and a schema id, as Confluent's framing does")),
    }
}

impl FramedSchemas {
    pub fn new(key_formats: BTreeMap<String, KeyFormat>) -> Self {
        Self { key_formats, ..Self::default() }
    }

    #[inline]
    pub async fn describe<'m>(&mut self, id: u32, payload: &'m [u8], config: &FormatConfig) -> Result<Described<'m>> {
        if !self.by_id.contains_key(&id) {
            Box::pin(self.fetch(id, config)).await?;
        }
        let selector = self.by_id.get_mut(&id).ok_or_else(|| unknown_id_error(id, self.client.as_ref()))?;
        selector.select(payload).map(|(schema, bytes)| Described { schema, bytes })
    }

    /// Returns `None` if the key is not in the framing. `has_value` says that the message's value was described.
    #[inline]
    pub async fn describe_key<'m>(
        &mut self,
        topic: &str,
        key: &'m [u8],
        has_value: bool,
        config: &FormatConfig,
        limits: Limits,
    ) -> Result<Option<Described<'m>>> {
        let format = match config.key_format.or_else(|| self.key_formats.get(topic).copied()) {
            Some(format) => format,
            None if config.registry.is_none() || key.is_empty() => KeyFormat::Raw,
            None => {
                let format = Box::pin(self.detect_key_format(key, has_value, config, limits)).await?;
                self.key_formats.extend(has_value.then(|| (topic.to_owned(), format)));
                format
            }
        };
        let Some((id, payload)) = split_frame(key).filter(|_| format == KeyFormat::Registry) else { return Ok(None) };
        self.describe(id, payload, config).await.map(Some).map_err(|error| {
            let remedy =
                format!("{}; if the keys have no schema, set key.format=raw", error.remedy().unwrap_or("check it"));
            error.with_context("its key").help(remedy)
        })
    }

    async fn detect_key_format(
        &mut self,
        key: &[u8],
        has_value: bool,
        config: &FormatConfig,
        limits: Limits,
    ) -> Result<KeyFormat> {
        let Some((id, payload)) = split_frame(key) else { return Ok(KeyFormat::Raw) };
        if !BINARY_KEY_LENGTHS.contains(&key.len()) {
            return Ok(KeyFormat::Registry);
        }
        // Registries start their ids at 1. This spares a request for the keys that are small integers.
        if id == 0 || config.bad_schema_ids.contains(&id) {
            return Ok(KeyFormat::Raw);
        }
        if !self.by_id.contains_key(&id) {
            self.fetch(id, config).await?;
        }
        let Some(selector) = self.by_id.get_mut(&id) else {
            // A producer registers the key's schema before the value's. So a registry that has the second has the first.
            return Ok(if has_value { KeyFormat::Raw } else { KeyFormat::Registry });
        };
        let is_valid =
            selector.select(payload).is_ok_and(|(schema, bytes)| schema.accepts(bytes, &mut ValueBudget::new(limits)));
        Ok(if is_valid { KeyFormat::Registry } else { KeyFormat::Raw })
    }

    /// Adds the schema to the known ones, if the registry has it.
    async fn fetch(&mut self, id: u32, config: &FormatConfig) -> Result<()> {
        if config.bad_schema_ids.contains(&id) {
            return Err(Error::data(format!("it names schema {id}, which is listed in schema.registry.bad-ids")));
        }
        let no_registry = || {
            Error::setup("the messages name their schemas by id, and no registry is named")
                .help("set schema.registry.url")
        };
        let client = match self.client.take() {
            Some(client) => client,
            None => RegistryClient::new(config.registry.as_ref().ok_or_else(no_registry)?)?,
        };
        let Some(registered) = self.client.insert(client).fetch(id).await? else { return Ok(()) };
        let selector = compile(&registered, config).map_err(|error| {
            let remedy = format!("{}; or {}", error.remedy().unwrap_or("check the schema"), bad_ids_remedy(id));
            Error::setup(format!("cannot use schema {id}: {error}")).help(remedy)
        })?;
        self.by_id.insert(id, selector);
        Ok(())
    }
}

fn compile(registered: &RegisteredSchema, config: &FormatConfig) -> Result<Box<dyn SchemaSelector>> {
    let RegisteredSchema { id, kind, text, references } = registered;
    let schema = match kind.as_str() {
        "AVRO" => MessageSchema::avro(text, references, (*id).into())?,
        "JSON" => MessageSchema::json(text, references)?,
        "PROTOBUF" => return protobuf::from_registry(registered, &config.protobuf),
        other => return Err(Error::setup(format!("{other:.40} is not a kind of schema that inlet reads"))),
    };
    Ok(Box::new(Arc::new(schema)))
}

/// A registry's node can lag for any time, so the pipeline tries again, and the message does not become a dead letter.
#[cold]
fn unknown_id_error(id: u32, client: Option<&RegistryClient>) -> Error {
    Error::unreachable(format!("{} does not have schema {id}", client.map_or("the registry", RegistryClient::url)))
        .help(format!("check schema.registry.url; if no such schema exists, {}", bad_ids_remedy(id)))
}

fn bad_ids_remedy(id: u32) -> String {
    format!("set schema.registry.bad-ids={id} and use --dead-letters")
}
