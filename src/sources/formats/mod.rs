//! Message formats: from one JSON message to changes of a table whose columns grow with the messages.

mod debezium;
mod declared;
mod inferred;
mod object;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::inferred::{InferredTable, SavedColumns};
use self::object::Object;
use super::link::Outlet;
use crate::changelog::{Change, TableId};
use crate::error::{Error, Result};
use crate::settings::{Block, one_of};

const MESSAGES_BETWEEN_SENDS: u32 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Format {
    /// Each message is a row, which replaces any earlier one with its key.
    Json,
    DebeziumJson,
}

#[derive(Clone)]
pub struct FormatConfig {
    /// Told from the first message if it is not given.
    format: Option<Format>,
    /// By `db.table`, and under the empty name for all other tables.
    keys: BTreeMap<String, Vec<String>>,
}

impl FormatConfig {
    pub fn parse(block: &mut Block) -> Result<Self> {
        let format = block.optional("format", one_of(&["json", "debezium-json"]))?;
        let format = format.map(|name| if name == "json" { Format::Json } else { Format::DebeziumJson });
        let of_all = block.text("primary-key").map(|columns| (String::new(), columns));
        let of_one = block.prefixed("primary-key.").into_iter().map(|setting| (setting.key, setting.value));
        let split = |columns: String| columns.split(',').map(|name| name.trim().to_owned()).collect();
        Ok(Self { format, keys: of_one.chain(of_all).map(|(table, columns)| (table, split(columns))).collect() })
    }
}

/// What one message says of one row.
struct RowChange<'a> {
    /// `None` if the message names no table.
    table: Option<TableId>,
    before: Option<Object<'a>>,
    /// Neither image means that the table was truncated.
    after: Option<Object<'a>>,
    /// The Kafka Connect schema that came with the message, as JSON.
    schema: Option<&'a str>,
    /// The JSON that stands for an unchanged value.
    placeholders: &'static [&'static str],
}

#[derive(Default, Serialize, Deserialize)]
pub struct SavedDecoder {
    format: Option<Format>,
    tables: Vec<(TableId, SavedColumns)>,
}

pub struct Decoder {
    config: FormatConfig,
    tables: BTreeMap<TableId, InferredTable>,
    /// Messages, and their bytes.
    unsent: (u32, usize),
}

impl Decoder {
    pub fn new(mut config: FormatConfig, saved: SavedDecoder) -> Self {
        config.format = config.format.or(saved.format);
        let mut decoder = Self { config, tables: BTreeMap::new(), unsent: (0, 0) };
        for (id, mut columns) in saved.tables {
            columns.key = decoder.configured_key(&id).unwrap_or(columns.key);
            decoder.tables.insert(id.clone(), InferredTable::new(id, columns));
        }
        decoder
    }

    pub fn save(&self) -> SavedDecoder {
        let tables = self.tables.iter().map(|(id, table)| (id.clone(), table.saved.clone()));
        SavedDecoder { format: self.config.format, tables: tables.collect() }
    }

    fn configured_key(&self, id: &TableId) -> Option<Vec<String>> {
        self.config.keys.get(&id.to_string()).or(self.config.keys.get("")).cloned()
    }

    /// `unnamed` is the table of messages that name none.
    pub async fn decode(&mut self, message: &str, unnamed: &TableId, outlet: &Outlet) -> Result<()> {
        if message == "null" && self.config.format != Some(Format::Json) {
            return Ok(());
        }
        let object = Object::parse(message)?;
        let guess = || if debezium::recognises(&object) { Format::DebeziumJson } else { Format::Json };
        let change = match *self.config.format.get_or_insert_with(guess) {
            Format::Json => {
                Some(RowChange { table: None, before: None, after: Some(object), schema: None, placeholders: &[] })
            }
            Format::DebeziumJson => debezium::read(object)?,
        };
        let Some(change) = change else { return Ok(()) };
        let id = change.table.as_ref().unwrap_or(unnamed);
        let truncates = change.before.is_none() && change.after.is_none();
        if !self.tables.contains_key(id) && !truncates {
            let keyless = || {
                Error::data(format!("{id} has no key, and tables without one are not implemented"))
                    .help(format!("name its key with --primary-key id, or --primary-key {id}:id"))
            };
            let columns =
                SavedColumns { key: self.configured_key(id).ok_or_else(keyless)?, columns: Default::default() };
            self.tables.insert(id.clone(), InferredTable::new(id.clone(), columns));
        }
        match self.tables.get_mut(id) {
            Some(table) if truncates => {
                table.send_rows(outlet).await?;
                outlet.change(id, Change::Truncate).await?;
            }
            Some(table) => table.apply(&change, outlet).await?,
            None => {}
        }
        self.unsent = (self.unsent.0 + 1, self.unsent.1 + message.len());
        if self.unsent.0 >= MESSAGES_BETWEEN_SENDS || self.unsent.1 >= 4 * crate::units::MIB {
            self.send_rows(outlet).await?;
        }
        Ok(())
    }

    pub async fn send_rows(&mut self, outlet: &Outlet) -> Result<()> {
        self.unsent = (0, 0);
        for table in self.tables.values_mut() {
            table.send_rows(outlet).await?;
        }
        Ok(())
    }
}
