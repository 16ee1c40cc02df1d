//! The configuration keys that all message sources share.

use std::collections::BTreeMap;

use super::format::Format;
use super::framing::KeyFormat;
use super::message::MetadataColumn;
use super::message_schema::MessageSchemas;
use super::protobuf::ProtobufConfig;
use crate::changelog::TableId;
use crate::connector::Selection;
use crate::error::Result;
use crate::schema_registry::RegistryConfig;
use crate::settings::{Block, KeySet, choice, comma_separated, one_of};

pub const FORMAT_KEYS: KeySet = KeySet(include_str!("keys.txt"));

#[derive(Clone)]
pub struct FormatConfig {
    /// The format, if the user has given it. Otherwise it is detected from each topic's first message.
    pub(super) format: Option<Format>,
    /// The primary keys that the user has configured, by `db.table`. The entry with the empty name applies to all other
    /// tables. An empty list means that the table has no key.
    primary_keys: BTreeMap<String, Vec<String>>,
    /// The metadata to store, each with the name of its column.
    pub(super) metadata: Vec<(String, MetadataColumn)>,
    pub(super) uses_dead_letters: bool,
    pub(super) selection: Selection,
    pub(super) registry: Option<RegistryConfig>,
    pub(super) bad_schema_ids: Vec<u32>,
    pub(super) key_format: Option<KeyFormat>,
    /// The schemas of the messages that do not name their own.
    pub(super) schemas: MessageSchemas,
    pub(super) protobuf: ProtobufConfig,
}

impl FormatConfig {
    pub fn parse(block: &mut Block) -> Result<Self> {
        let format = block.optional("format", Format::parse)?.or(block.optional("value.format", Format::parse)?);
        let default_key = block.text("primary-key").map(|columns| (String::new(), columns));
        let per_table = block.take_prefixed("primary-key.").into_iter().map(|setting| (setting.key, setting.value));
        let primary_keys =
            per_table.chain(default_key).map(|(table, columns)| (table, comma_separated(&columns))).collect();
        let prefix = FORMAT_KEYS.text(block, "metadata.prefix");
        let metadata = block.optional("metadata.list", |list| {
            comma_separated(list)
                .iter()
                .map(|name| Ok((format!("{prefix}{name}"), MetadataColumn::parse(name)?)))
                .collect()
        })?;
        let uses_dead_letters =
            FORMAT_KEYS.read(block, "bad-messages", one_of(&["stop", "dead-letter"]))? == "dead-letter";
        let protobuf = ProtobufConfig::parse(block)?;
        Ok(Self {
            format,
            primary_keys,
            metadata: metadata.unwrap_or_default(),
            uses_dead_letters,
            selection: Selection::parse(block)?,
            registry: RegistryConfig::parse(block)?,
            bad_schema_ids: block.optional("schema.registry.bad-ids", parse_ids)?.unwrap_or_default(),
            key_format: block
                .optional("key.format", choice(&[("registry", KeyFormat::Registry), ("raw", KeyFormat::Raw)]))?,
            schemas: protobuf.read_descriptor_file(block)?,
            protobuf,
        })
    }

    pub fn is_binary(&self) -> bool {
        self.format.is_some_and(Format::is_described) || self.has_descriptor_file()
    }

    pub fn has_descriptor_file(&self) -> bool {
        self.schemas.value.is_some()
    }

    /// Returns the configured primary key for the first of `names` that has one. Falls back to the key for all tables.
    pub(super) fn configured_key(&self, names: &[&TableId]) -> Option<&Vec<String>> {
        names.iter().find_map(|id| self.primary_keys.get(&id.to_string())).or(self.primary_keys.get(""))
    }
}

fn parse_ids(list: &str) -> Result<Vec<u32>, String> {
    comma_separated(list).iter().map(|id| id.parse().map_err(|_| format!("`{id}` is not the id of a schema"))).collect()
}
