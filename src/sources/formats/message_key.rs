//! Parses the key of a queue message, and works out which row of a table it identifies.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::message::message_text;
use super::object::{JsonObject, parse_json_string};
use crate::changelog::{DataType, Numeral, hex};
use crate::sources::columns::InferredColumn;

/// A column that holds the raw message key. A table whose messages are rows, and not change events, may use it as its
/// primary key.
pub const KEY_COLUMN: &str = "_key";

#[derive(Clone)]
pub struct MessageKey<'a> {
    /// The key without Kafka Connect's wrapper.
    bytes: &'a [u8],
    /// `None` unless the key is a JSON object with members.
    pub members: Option<JsonObject<'a>>,
}

/// How a table's message keys encode the value of its key column. It applies to keys that are not JSON objects.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyForm {
    /// The value's text: `ann`, `17`.
    Text,
    /// A JSON string: `"ann"`.
    Quoted,
    /// An integer as Kafka's serializers write it.
    BigEndian,
    /// At least one message key differed from its row's key value, so a tombstone's key does not identify a row.
    Unrelated,
}

impl<'a> MessageKey<'a> {
    /// Returns `None` for an empty object or a null payload. Both mean that the message has no key.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let object =
            message_text(bytes).ok().filter(|text| text.starts_with('{')).and_then(|text| JsonObject::parse(text).ok());
        let (bytes, members) = match object {
            Some(wrapper) if wrapper.is_connect_wrapper() && wrapper.has("schema") => {
                let payload = wrapper.get("payload")?;
                (payload.as_bytes(), payload.starts_with('{').then(|| JsonObject::parse(payload).ok()).flatten())
            }
            members => (bytes, members),
        };
        members.as_ref().is_none_or(|members| !members.0.is_empty()).then_some(Self { bytes, members })
    }

    /// Returns the value to store in [`KEY_COLUMN`], as JSON. A key that is not printable text is written as `\x` and
    /// hexadecimal digits. So is text that starts with `\x`, so that different keys stay different.
    pub fn to_raw_key_json(&self) -> String {
        let text = self.as_printable_text().filter(|text| !text.starts_with("\\x"));
        to_json_string(&text.map_or_else(|| format!("\\x{}", hex(self.bytes)).into(), Cow::from))
    }

    /// Returns the form that matches both this key and all earlier keys, whose form is `so_far`. `json` is the value of
    /// the key column in this message's row.
    pub fn infer_form(&self, json: &str, so_far: Option<KeyForm>) -> KeyForm {
        let fits = |form: &KeyForm| match form {
            KeyForm::Text => parse_json_string(json).unwrap_or(json.into()).as_bytes() == self.bytes,
            KeyForm::Quoted => self
                .as_printable_text()
                .and_then(parse_json_string)
                .is_some_and(|key| Some(key) == parse_json_string(json)),
            KeyForm::BigEndian => self.as_big_endian_integer().is_some_and(|number| json.parse() == Ok(number)),
            KeyForm::Unrelated => false,
        };
        let forms = [KeyForm::Text, KeyForm::Quoted, KeyForm::BigEndian].into_iter();
        forms.filter(|form| so_far.is_none_or(|known| known == *form)).find(fits).unwrap_or(KeyForm::Unrelated)
    }

    /// Decodes this key as a value of the key column, and returns it as JSON. Returns `None` if the key is not such a
    /// value. If no row has established the `form` yet, the form is guessed from the key itself.
    pub fn decode_for_column(&self, column: &InferredColumn, form: Option<KeyForm>) -> Option<String> {
        let takes_numbers = column.had_numbers || column.data_type.as_ref().is_some_and(DataType::is_number);
        let guess_form = || match self.as_printable_text() {
            Some(text) if is_json_string(text) => KeyForm::Quoted,
            None if takes_numbers => KeyForm::BigEndian,
            _ => KeyForm::Text,
        };
        match (form.unwrap_or_else(guess_form), str::from_utf8(self.bytes).ok()) {
            (KeyForm::Text, Some(text)) if takes_numbers && Numeral::parse(text).is_some() => Some(text.into()),
            (KeyForm::Text, Some(text @ ("true" | "false"))) => Some(text.into()),
            (KeyForm::Text, text) => text.map(to_json_string),
            (KeyForm::Quoted, text) => text.filter(|text| is_json_string(text)).map(String::from),
            (KeyForm::BigEndian, _) => self.as_big_endian_integer().map(|number| number.to_string()),
            (KeyForm::Unrelated, _) => None,
        }
    }

    fn as_printable_text(&self) -> Option<&'a str> {
        str::from_utf8(self.bytes).ok().filter(|text| !text.contains(char::is_control))
    }

    fn as_big_endian_integer(&self) -> Option<i64> {
        Some(match *self.bytes {
            [high, low] => i16::from_be_bytes([high, low]).into(),
            [a, b, c, d] => i32::from_be_bytes([a, b, c, d]).into(),
            _ => i64::from_be_bytes(self.bytes.try_into().ok()?),
        })
    }
}

fn to_json_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn is_json_string(text: &str) -> bool {
    text.starts_with('"') && text.ends_with('"') && serde_json::from_str::<String>(text).is_ok()
}
