//! The formats, and how each is told from a message.

use serde::{Deserialize, Serialize};

use super::declared::Schemas;
use super::event::{Event, RowChange};
use super::message::{Place, text};
use super::object::Object;
use super::{avro, canal, debezium, dms, maxwell, ogg};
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
];

impl Format {
    pub fn parse(name: &str) -> Result<Self, String> {
        choice(NAMES)(name)
    }

    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(_, format)| *format == self).map_or("", |(name, _)| name)
    }

    pub fn recognise(message: &[u8], place: Place) -> Result<Self> {
        if avro::recognises(message) && !matches!(place, Place::Line(_)) {
            return Ok(Self::DebeziumAvro);
        }
        Ok(match Object::parse(text(message)?)? {
            object if debezium::recognises(&object) => Self::DebeziumJson,
            object if canal::recognises(&object) => Self::CanalJson,
            object if maxwell::recognises(&object) => Self::MaxwellJson,
            object if ogg::recognises(&object) => Self::OggJson,
            object if dms::recognises(&object) => Self::AwsDmsJson,
            _ => Self::Json,
        })
    }

    /// `None` for a message that changes no table. Avro has been turned into JSON by now.
    pub fn read<'a>(self, json: &'a str, key: Option<&Object<'a>>, schemas: &mut Schemas) -> Result<Option<Event<'a>>> {
        match self {
            Self::Json => Ok(Some(Event::plain(RowChange::insert(Object::parse(json)?), key))),
            Self::DebeziumJson | Self::DebeziumAvro => debezium::read(json, key, schemas),
            Self::CanalJson => canal::read(json, schemas),
            Self::MaxwellJson => maxwell::read(json, key),
            Self::OggJson => ogg::read(json),
            Self::AwsDmsJson => dms::read(json),
        }
    }
}
