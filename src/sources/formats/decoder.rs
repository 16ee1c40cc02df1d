//! Takes messages one by one to their tables, and decides what becomes of a bad one.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::avro::{self, AvroDecoder};
use super::config::FormatConfig;
use super::context::Context;
use super::dead_letters::DeadLetters;
use super::declared::Schemas;
use super::format::Format;
use super::message::{Message, Place, text};
use super::message_key::MessageKey;
use super::plain;
use super::removal_order::Reread;
use super::state::TableState;
use super::tables::{DroppedDatabase, MessageTables};
use crate::changelog::TableId;
use crate::connector::{ChangeSender, Link};
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::units::MIB;

/// The most that the unsent rows of all tables may take.
const UNSENT_BYTES: usize = 8 * MIB;

#[derive(Default, Serialize, Deserialize)]
pub struct SavedDecoder {
    /// The format of all topics or files, if one was given.
    format: Option<Format>,
    /// The format that was detected for each topic or file.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    formats: BTreeMap<String, Format>,
    tables: Vec<(TableId, TableState)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    dropped_databases: Vec<DroppedDatabase>,
}

pub struct Decoder {
    config: FormatConfig,
    formats: BTreeMap<String, Format>,
    schemas: Schemas,
    avro: AvroDecoder,
    tables: MessageTables,
    dead_letters: DeadLetters,
}

impl Decoder {
    pub fn new(mut config: FormatConfig, saved: SavedDecoder, pipeline: &str) -> Self {
        config.format = config.format.or(saved.format);
        Self {
            tables: MessageTables::new(saved.tables, saved.dropped_databases, &config),
            config,
            formats: saved.formats,
            schemas: Schemas::default(),
            avro: AvroDecoder::default(),
            dead_letters: DeadLetters::new(pipeline),
        }
    }

    /// Tells the pipeline of the tables that the run resumes with.
    pub async fn send_resumed_tables(&self, output: &ChangeSender) -> Result<()> {
        for table in self.tables.iter() {
            if table.is_selected && table.has_columns() {
                output.resumed(&table.id, table.state.columns.schema().into()).await?;
            }
        }
        Ok(())
    }

    /// Sends all rows so far, and returns what a decoder needs to carry on from here.
    pub async fn flush_and_save(&mut self, output: &ChangeSender) -> Result<SavedDecoder> {
        self.send_rows(output).await?;
        let known = self.tables.iter().filter(|table| table.state != TableState::default());
        Ok(SavedDecoder {
            format: self.config.format,
            formats: self.formats.clone(),
            tables: known.map(|table| (table.id.clone(), table.state.clone())).collect(),
            dropped_databases: self.tables.dropped_databases.clone(),
        })
    }

    async fn send_rows(&mut self, output: &ChangeSender) -> Result<()> {
        self.tables.send_rows(output).await?;
        self.dead_letters.send_rows(output).await
    }

    /// Decodes one message. A reader that can deliver messages again must call [`Self::take_reread`] after each.
    pub async fn decode(&mut self, message: &Message<'_>, link: &Link) -> Result<()> {
        match self.try_decode(message, None, link).await {
            Ok(()) => Ok(()),
            Err(fault) => Box::pin(self.reject(message, fault, link)).await,
        }
    }

    /// The messages that must go through [`Self::decode_again`] before any other, and before a checkpoint.
    pub fn take_reread(&mut self) -> Option<Reread> {
        self.tables.reread.take()
    }

    pub async fn decode_again(&mut self, message: &Message<'_>, reread: &Reread, link: &Link) -> Result<()> {
        match self.try_decode(message, Some(reread), link).await {
            // The message became a dead letter the first time.
            Err(fault) if fault.kind() == Kind::Data && self.config.keeps_bad_messages => Ok(()),
            Err(fault) => self.reject(message, fault, link).await,
            Ok(()) => Ok(()),
        }
    }

    /// Stops at a message, or keeps it as a dead letter if the fault is its own.
    pub async fn reject(&mut self, message: &Message<'_>, fault: Error, link: &Link) -> Result<()> {
        if fault.kind() == Kind::Data && self.config.keeps_bad_messages {
            let context = Context { config: &self.config, start: &link.start, output: &link.output, reread: None };
            return self.dead_letters.keep(message, &fault, &context).await;
        }
        let remedy = match message.place {
            Place::Line(_) => "correct or remove that line, and run again",
            _ => "check the format and the key",
        };
        let fault = fault.within(format!("{}, {}", message.origin, message.place)).or_help(remedy);
        Err(match fault.remedy().filter(|_| fault.kind() == Kind::Data) {
            Some(remedy) => {
                let remedy = format!("{remedy}; or keep such messages in a table and go on, with --dead-letters");
                fault.help(remedy)
            }
            None => fault,
        })
    }

    async fn try_decode(&mut self, message: &Message<'_>, reread: Option<&Reread>, link: &Link) -> Result<()> {
        link.start.limits.check_message(message.value.map_or(0, <[u8]>::len))?;
        let known = self.config.format.or_else(|| self.formats.get(message.origin).copied());
        let value = message.value.filter(|value| !matches!(value.trim_ascii(), b"" | b"null"));
        let format = match (known, value) {
            (Some(format), Some(_)) | (Some(format @ Format::Json), None) => Some(format),
            (None, Some(value)) => Format::recognise(value, message, &self.config)?,
            // In a log of changes, a tombstone only repeats the delete before it.
            (known, None) => known.filter(|_| self.tables.has_plain_rows(message)),
        };
        let Some(format) = format else { return Ok(()) };
        let key = match message.key {
            Some(key) if format == Format::DebeziumAvro && avro::recognises(key) => {
                Some(Box::pin(self.avro.decode(key, self.config.registry.as_ref())).await?.0.into_bytes().into())
            }
            key => key.map(Cow::Borrowed),
        };
        let (json, registered) = match value {
            Some(value) if format == Format::DebeziumAvro => {
                let (json, declared) = Box::pin(self.avro.decode(value, self.config.registry.as_ref())).await?;
                (Some(json.into()), declared)
            }
            value => (value.map(text).transpose()?.map(Cow::Borrowed), None),
        };
        let key = key.as_deref().and_then(MessageKey::parse);
        let members = key.as_ref().and_then(|key| key.members.as_ref());
        let event = match &json {
            Some(json) => format.read(json, members, registered, &mut self.schemas)?,
            None => Some(plain::event(None, members, None)),
        };
        if let Some(event) = event {
            let context = Context { config: &self.config, start: &link.start, output: &link.output, reread };
            self.tables.apply(event, key.as_ref(), message, &context).await?;
        }
        if known.is_none() {
            InternalEvent::FormatDetected { origin: message.origin.to_owned(), format: format.name().into() }.emit();
            self.formats.insert(message.origin.to_owned(), format);
        }
        if self.tables.unsent_bytes() > UNSENT_BYTES {
            Box::pin(self.send_rows(&link.output)).await?;
        }
        Ok(())
    }
}
