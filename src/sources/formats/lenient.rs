//! Deserializes a message whose rows hold `NaN` or an infinity, which `serde_json` refuses.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Error as _, IntoDeserializer, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};

use super::object::{self, JsonObject};
use super::scanner::Scanner;
use crate::error::Result;

/// Like [`object::parse`], but accepts these words in a [`JsonObject`] and in members that `T` ignores. `T` must not
/// contain itself, because nothing limits the depth.
#[inline]
pub fn parse<'a, T: Deserialize<'a>>(json: &'a str, what: &str) -> Result<T> {
    object::parse(json, what).or_else(|error| {
        let valid = Scanner::scan_all(json, Scanner::value);
        valid.and_then(|json| T::deserialize(ScannedValue(json)).ok()).ok_or(error)
    })
}

/// JSON that the scanner has accepted, without whitespace around it.
struct ScannedValue<'a>(&'a str);

impl<'de> IntoDeserializer<'de, serde_json::Error> for ScannedValue<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for ScannedValue<'de> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        let mut strict = serde_json::Deserializer::from_str(self.0);
        Deserializer::deserialize_any(&mut strict, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        let mut strict = serde_json::Deserializer::from_str(self.0);
        Deserializer::deserialize_newtype_struct(&mut strict, name, visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        if self.0 == "null" { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        visitor.visit_unit()
    }

    /// A [`JsonObject`] scans its own text.
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        visitor.visit_borrowed_str(self.0)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        let items = Scanner::scan_all(self.0, Scanner::items).ok_or_else(|| serde_json::Error::custom("no array"))?;
        visitor.visit_seq(SeqDeserializer::<_, serde_json::Error>::new(items.into_iter().map(ScannedValue)))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _fields: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        let object =
            Scanner::scan_all(self.0, JsonObject::scan).ok_or_else(|| serde_json::Error::custom("no object"))?;
        let members = object.0.into_iter().map(|(name, json)| (name, ScannedValue(json)));
        visitor.visit_map(MapDeserializer::<_, serde_json::Error>::new(members))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct tuple tuple_struct
        enum identifier
    }
}

#[cfg(test)]
mod tests {
    use super::super::declared::SchemaCache;
    use super::super::format::Format;
    use super::super::late_rows::first_row;

    #[test]
    fn the_rows_of_every_format_may_hold_non_finite_numbers() {
        for (format, message) in [
            (Format::MaxwellJson, r#"{"type": "insert", "table": "t", "ts": NaN, "old": null, "data": ROW}"#),
            (Format::CanalJson, r#"{"type": "INSERT", "isDdl": false, "mysqlType": {"x": "double"}, "data": [ROW]}"#),
            (Format::OggJson, r#"{"op_type": "I", "primary_keys": ["id"], "after": ROW}"#),
            (Format::AwsDmsJson, r#"{"metadata": {"record-type": "data", "operation": "load"}, "data": ROW}"#),
        ] {
            let mut schemas = SchemaCache::default();
            let json = message.replace("ROW", r#"{"id": 1, "x": -Infinity}"#);
            let event = format.read(&json, None, None, &mut schemas).unwrap().unwrap();
            assert_eq!(first_row(&event).unwrap().0.get("x"), Some("-Infinity"), "{json}");
            for row in [r#"{"x": nan}"#, "NaN", r#""{}""#] {
                assert!(format.read(&message.replace("ROW", row), None, None, &mut schemas).is_err(), "{row}");
            }
        }
    }
}
