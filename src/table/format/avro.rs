//! Reads and writes Avro container files. Fields are read by name, so that the files of other writers and other
//! versions can be read too.

use apache_avro::types::Value;
use apache_avro::{Codec, Reader, Schema, Writer, ZstandardSettings};
use serde_json::json;

pub trait AvroRecord: Sized {
    fn schema() -> serde_json::Value;
    fn to_avro(&self) -> Value;
    fn from_avro(fields: Fields) -> Result<Self, String>;

    fn encode(records: &[Self]) -> Result<Vec<u8>, apache_avro::Error> {
        let schema = Schema::parse(Self::schema())?;
        let mut writer = Writer::with_codec(&schema, Vec::new(), Codec::Zstandard(ZstandardSettings::new(1)))?;
        for record in records {
            writer.append_value(record.to_avro())?;
        }
        writer.into_inner()
    }

    fn decode(bytes: &[u8]) -> Result<Vec<Self>, String> {
        let reader = Reader::new(bytes).map_err(|error| error.to_string())?;
        reader.map(|value| Self::from_avro(Fields(&value.map_err(|error| error.to_string())?))).collect()
    }
}

pub fn read_values(bytes: &[u8]) -> Result<Vec<Value>, apache_avro::Error> {
    Reader::new(bytes)?.collect()
}

pub fn record_schema(name: &str, fields: impl IntoIterator<Item = serde_json::Value>) -> serde_json::Value {
    json!({"type": "record", "name": name, "fields": Vec::from_iter(fields)})
}

pub fn required_field(name: &str, kind: impl Into<serde_json::Value>) -> serde_json::Value {
    json!({"name": name, "type": kind.into()})
}

pub fn optional_field(name: &str, kind: impl Into<serde_json::Value>) -> serde_json::Value {
    json!({"name": name, "type": ["null", kind.into()], "default": null})
}

pub fn record<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    Value::Record(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}

pub fn optional(value: Option<Value>) -> Value {
    Value::Union(value.is_some().into(), Box::new(value.unwrap_or(Value::Null)))
}

/// The fields of a decoded record.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Value);

fn unwrap_union(value: &Value) -> &Value {
    if let Value::Union(_, inner) = value { inner } else { value }
}

impl<'a> Fields<'a> {
    fn get<T>(self, name: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> Result<T, String> {
        let found = match unwrap_union(self.0) {
            Value::Record(fields) => fields.iter().find(|(field, _)| field == name),
            _ => None,
        };
        found.and_then(|(_, value)| read(unwrap_union(value))).ok_or_else(|| format!("a record has no valid {name}"))
    }

    pub fn as_long(value: &Value) -> Option<i64> {
        match value {
            Value::Int(value) => Some((*value).into()),
            Value::Long(value) | Value::TimestampMillis(value) => Some(*value),
            _ => None,
        }
    }

    pub fn as_string(value: &Value) -> Option<String> {
        if let Value::String(text) = value { Some(text.clone()) } else { None }
    }

    pub fn long(self, name: &str) -> Result<i64, String> {
        self.get(name, Self::as_long)
    }

    pub fn string(self, name: &str) -> Result<String, String> {
        self.get(name, Self::as_string)
    }

    pub fn bytes(self, name: &str) -> Result<Vec<u8>, String> {
        self.get(name, |value| if let Value::Bytes(bytes) = value { Some(bytes.clone()) } else { None })
    }

    pub fn record(self, name: &str) -> Result<Fields<'a>, String> {
        self.get(name, |value| Some(Fields(value)))
    }

    /// The records of an array, which may be missing.
    pub fn records(self, name: &str) -> impl Iterator<Item = Fields<'a>> {
        let items = self.get(name, |value| if let Value::Array(items) = value { Some(items) } else { None });
        items.into_iter().flatten().map(Fields)
    }

    pub fn array<T>(self, name: &str, read: fn(&Value) -> Option<T>) -> Option<Vec<Option<T>>> {
        let items = self.get(name, |value| if let Value::Array(items) = value { Some(items) } else { None });
        Some(items.ok()?.iter().map(unwrap_union).map(read).collect())
    }
}
