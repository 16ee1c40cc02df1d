//! Decodes messages one at a time, applies each to its table, and handles bad messages.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::config::FormatConfig;
use super::context::MessageContext;
use super::declared::SchemaCache;
use super::event::Event;
use super::format::Format;
use super::framing::{FramedSchemas, KeyFormat, SchemaSource, find_schema};
use super::lookahead::LookaheadRequest;
use super::message::{Message, MessagePosition, message_text};
use super::message_key::MessageKey;
use super::message_schema::{Content, Described, MessageSchemas};
use super::object::JsonObject;
use super::plain;
use super::removal_order::RereadRequest;
use super::state::TableState;
use super::tables::{DroppedDatabase, MessageTables};
use super::tombstones::{self, DeleteHistory};
use crate::changelog::TableId;
use crate::connector::{ChangeSender, Link};
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::sources::dead_letters::DeadLetters;
use crate::units::MIB;

/// The memory limit for the unsent rows of all tables together.
const MAX_UNSENT_BYTES: usize = 8 * MIB;
static NO_SCHEMAS: MessageSchemas = MessageSchemas { key: None, value: None };

#[derive(Default, Serialize, Deserialize)]
pub struct SavedDecoder {
    /// The format of all topics or files, if one was given.
    format: Option<Format>,
    /// The format that was detected for each topic or file.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    formats: BTreeMap<String, Format>,
    /// The format that was detected for the keys of each topic whose messages have schemas.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    key_formats: BTreeMap<String, KeyFormat>,
    tables: Vec<(TableId, TableState)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    dropped_databases: Vec<DroppedDatabase>,
}

pub struct Decoder {
    config: FormatConfig,
    detected_formats: BTreeMap<String, Format>,
    schema_cache: SchemaCache,
    framed: FramedSchemas,
    deletes: DeleteHistory,
    pub(super) tables: MessageTables,
    pub(super) dead_letters: DeadLetters,
}

impl Decoder {
    pub fn new(mut config: FormatConfig, saved: SavedDecoder, pipeline: &str) -> Self {
        config.format = config.format.or(saved.format);
        Self {
            tables: MessageTables::new(saved.tables, saved.dropped_databases, &config),
            config,
            detected_formats: saved.formats,
            schema_cache: SchemaCache::default(),
            framed: FramedSchemas::new(saved.key_formats),
            deletes: DeleteHistory::default(),
            dead_letters: DeadLetters::new(pipeline),
        }
    }

    /// Sends the pipeline the schema of each table that was restored from the checkpoint.
    pub async fn send_resumed_tables(&self, output: &ChangeSender) -> Result<()> {
        for table in self.tables.iter() {
            if table.is_selected && table.has_columns() {
                output.send_resumed(&table.id, table.state.columns.table_schema().into()).await?;
            }
        }
        Ok(())
    }

    /// Sends all buffered rows, and returns the state that a decoder needs to resume from here.
    pub async fn flush_and_save(&mut self, output: &ChangeSender) -> Result<SavedDecoder> {
        self.send_rows(output).await?;
        let known = self.tables.iter().filter(|table| table.state != TableState::default());
        Ok(SavedDecoder {
            format: self.config.format,
            formats: self.detected_formats.clone(),
            key_formats: self.framed.key_formats.clone(),
            tables: known.map(|table| (table.id.clone(), table.state.clone())).collect(),
            dropped_databases: self.tables.dropped_databases.clone(),
        })
    }

    async fn send_rows(&mut self, output: &ChangeSender) -> Result<()> {
        self.tables.send_rows(output).await?;
        self.dead_letters.send_rows(output).await
    }

    /// Notes that a Kafka partition has no messages at these offsets, which come just before the next message.
    pub fn note_gap(&mut self, topic: &str, partition: i32, offsets: Range<i64>) {
        self.deletes.note_gap(topic, partition, offsets);
    }

    /// Decodes one message. A reader that can deliver messages again must call [`Self::take_lookahead`]
    /// and [`Self::take_reread`] after each.
    pub async fn decode(&mut self, message: &Message<'_>, link: &Link) -> Result<()> {
        self.decode_described(message, &NO_SCHEMAS, link).await
    }

    /// Decodes a message whose reader knows the schemas of its key or its value, which then have no framing.
    pub async fn decode_described(
        &mut self,
        message: &Message<'_>,
        schemas: &MessageSchemas,
        link: &Link,
    ) -> Result<()> {
        match self.try_decode(message, schemas, None, link).await {
            Ok(()) => Ok(()),
            Err(error) => Box::pin(self.handle_bad_message(message, error, link)).await,
        }
    }

    /// Returns a request to look ahead for `ALTER TABLE` statements, if the last message caused one. That message has
    /// then not been applied. It must be decoded again once the statements have gone through [`Self::decode_ahead`].
    pub fn take_lookahead(&mut self) -> Option<LookaheadRequest> {
        self.tables.pending_lookahead.take()
    }

    /// Applies a message before its turn if it is an `ALTER TABLE`. A bad message is left for its turn.
    pub async fn decode_ahead(&mut self, message: &Message<'_>, link: &Link) -> Result<()> {
        self.tables.is_looking_ahead = true;
        let outcome = self.decode_without_dead_letters(message, link).await;
        self.tables.is_looking_ahead = false;
        outcome.or_else(|error| if error.kind() == Kind::Data { Ok(()) } else { Err(error) })
    }

    pub(super) async fn decode_without_dead_letters(&mut self, message: &Message<'_>, link: &Link) -> Result<()> {
        self.try_decode(message, &NO_SCHEMAS, None, link).await
    }

    /// The format of a topic or a file, unless it has yet to be detected.
    #[inline]
    pub(super) fn format_of(&self, origin: &str) -> Option<Format> {
        self.config.format.or_else(|| self.detected_formats.get(origin).copied())
    }

    /// Returns a request to read messages again, if the last message caused one. A truncate or a drop does so, because
    /// it also removes the newer rows that other partitions have already delivered. Those messages must go through
    /// [`Self::decode_again`] before any new message is decoded, and before the next checkpoint.
    pub fn take_reread(&mut self) -> Option<RereadRequest> {
        self.tables.pending_reread.take()
    }

    pub async fn decode_again(&mut self, message: &Message<'_>, reread: &RereadRequest, link: &Link) -> Result<()> {
        match self.try_decode(message, &NO_SCHEMAS, Some(reread), link).await {
            // The message became a dead letter the first time.
            Err(error) if error.kind() == Kind::Data && self.config.uses_dead_letters => Ok(()),
            Err(error) => self.handle_bad_message(message, error, link).await,
            Ok(()) => Ok(()),
        }
    }

    /// Handles a message that could not be applied. It becomes a dead letter if dead letters are enabled and its own
    /// data caused the error. Otherwise the error is returned, with the message's position and a remedy.
    pub async fn handle_bad_message(&mut self, message: &Message<'_>, error: Error, link: &Link) -> Result<()> {
        if error.kind() == Kind::Data && self.config.uses_dead_letters {
            let (letter, place) = (message.to_dead_letter(&error), format!("{}, {}", message.origin, message.position));
            return self.dead_letters.add(letter, &place, &link.output, &link.context.metrics).await;
        }
        let remedy = match message.position {
            MessagePosition::Line(_) => "correct or remove that line, and run again",
            _ => "check the format and the key",
        };
        let error = error.with_context(format!("{}, {}", message.origin, message.position)).or_help(remedy);
        Err(match error.remedy().filter(|_| error.kind() == Kind::Data) {
            Some(remedy) => {
                let remedy = format!("{remedy}; or keep such messages in a table and go on, with --dead-letters");
                error.help(remedy)
            }
            None => error,
        })
    }

    async fn try_decode(
        &mut self,
        message: &Message<'_>,
        schemas: &MessageSchemas,
        reread: Option<&RereadRequest>,
        link: &Link,
    ) -> Result<()> {
        let limits = link.context.limits;
        limits.check_message(message.value.map_or(0, <[u8]>::len))?;
        let known = self.format_of(message.origin);
        let value = message.value.filter(|value| !matches!(value.trim_ascii(), b"" | b"null"));
        let described = match (find_schema(message, schemas, known, &self.config)?, message.value) {
            (SchemaSource::Known(schema), Some(bytes)) => Some(Described { schema, bytes }),
            (SchemaSource::Registry(id, payload), _) => Some(self.framed.describe(id, payload, &self.config).await?),
            _ => None,
        };
        let replaces_delete = value.is_none()
            && described.is_none()
            && known.is_some_and(Format::may_be_debezium)
            && self.deletes.lacks_delete(message)
            && self.tables.iter().any(|table| tombstones::has_events_from(table, message.origin));
        let format = match (known, value) {
            _ if let Some(described) = &described => {
                known.filter(|known| known.is_described()).or_else(|| Some(described.detect_format(limits)))
            }
            (Some(format), Some(_)) | (Some(format @ Format::Json), None) => Some(format),
            (None, Some(value)) => Format::detect(value, message, &self.config)?,
            // Among change events, a tombstone matters only if its delete event is gone. It always matters for plain
            // rows, which are messages that hold a row and not a change event.
            (known, None) => known.filter(|_| replaces_delete || self.tables.has_plain_rows(message)),
        };
        let Some(format) = format else { return Ok(()) };
        let may_have_frame = format.is_described()
            || self.config.key_format.is_some()
            || self.framed.key_formats.contains_key(message.origin);
        let described_key = match (message.key, schemas.key.as_ref()) {
            (None, _) => None,
            (Some(bytes), Some(schema)) => Some(Described { schema: schema.clone(), bytes }),
            (Some(bytes), None) => {
                let (topic, config) = (message.origin, &self.config);
                let framed = match may_have_frame {
                    true => self.framed.describe_key(topic, bytes, described.is_some(), config, limits).await?,
                    false => None,
                };
                framed.or_else(|| Some(Described { schema: config.schemas.key.clone()?, bytes }))
            }
        };
        let read_key = || match &described_key {
            Some(key) => key.read_key(format, limits),
            None => Ok(message.key.map(Cow::Borrowed)),
        };
        let key_schema = described_key.as_ref().map(|key| &key.schema);
        let content = match (&described, value) {
            (Some(described), _) => described.read_value(format, key_schema, limits)?,
            (None, Some(value)) => Content::Json(message_text(value)?.into(), None),
            (None, None) => Content::Tombstone,
        };
        let context = MessageContext { config: &self.config, start: &link.context, output: &link.output, reread };
        if let Content::Record(record) = &content {
            let bare_key = if key_schema.is_some_and(|schema| schema.is_record()) { None } else { read_key()? };
            if self.tables.try_append(record, bare_key.as_deref(), message, &context).await? {
                return self.limit_unsent_rows(&link.output).await;
            }
        }
        let key = read_key()?;
        let key = key.as_deref().and_then(MessageKey::parse);
        let members = key.as_ref().and_then(|key| key.members.as_ref());
        let json;
        let event = match content {
            Content::Json(text, registered) => {
                json = text;
                format.read(&json, members, registered, &mut self.schema_cache)?
            }
            Content::Record(record) => {
                Some(Event { record: Some(record), ..plain::row_event(Some(JsonObject::default()), members, None) })
            }
            Content::Tombstone if replaces_delete => {
                let (described_key, schemas) = (described_key.as_ref(), &mut self.schema_cache);
                let declared = tombstones::declared_key_types(message, described_key, format, limits, schemas)?;
                tombstones::delete_event(&self.tables, message.origin, members, declared, format)?
            }
            Content::Tombstone => {
                let is_typed_tombstone =
                    (format.is_described() || described_key.is_some()) && format != Format::DebeziumAvro;
                Some(Event { is_typed_tombstone, ..plain::row_event(None, members, None) })
            }
        };
        if let Some(event) = event {
            if !self.tables.is_looking_ahead {
                self.deletes.note_event(&event, message);
            }
            self.tables.apply(event, key.as_ref(), message, &context).await?;
        }
        if known.is_none() {
            InternalEvent::FormatDetected { origin: message.origin.to_owned(), format: format.name().into() }.emit();
            self.detected_formats.insert(message.origin.to_owned(), format);
        }
        self.limit_unsent_rows(&link.output).await
    }

    #[inline]
    async fn limit_unsent_rows(&mut self, output: &ChangeSender) -> Result<()> {
        if self.tables.unsent_bytes() > MAX_UNSENT_BYTES {
            Box::pin(self.send_rows(output)).await?;
        }
        Ok(())
    }
}
