//! The key of a queue's message, and which row of a table it names.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::message::text;
use super::object::{Object, string};
use crate::changelog::{DataType, Numeral, hex};
use crate::sources::columns::Inferred;

/// A table of plain rows may have this column as its key. It holds the message key, whatever that is.
pub const KEY_COLUMN: &str = "_key";

pub struct MessageKey<'a> {
    /// The key without Kafka Connect's wrapper.
    bytes: &'a [u8],
    /// `None` unless the key is a JSON object with members.
    pub members: Option<Object<'a>>,
}

/// How the message keys of a table relate to its key column, if they are no objects.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyForm {
    /// The value's text: `ann`, `17`.
    Text,
    /// A JSON string: `"ann"`.
    Quoted,
    /// An integer as Kafka's serializers write it.
    BigEndian,
    /// Some key was not the value of its row, so a tombstone's key does not tell which row is meant.
    Unrelated,
}

impl<'a> MessageKey<'a> {
    /// Returns `None` for an empty object or a null payload, which both say that there is no key.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let object = text(bytes).ok().filter(|text| text.starts_with('{')).and_then(|text| Object::parse(text).ok());
        let (bytes, members) = match object {
            Some(wrapper) if wrapper.is_wrapper() && wrapper.has("schema") => {
                let payload = wrapper.get("payload")?;
                (payload.as_bytes(), payload.starts_with('{').then(|| Object::parse(payload).ok()).flatten())
            }
            members => (bytes, members),
        };
        members.as_ref().is_none_or(|members| !members.0.is_empty()).then_some(Self { bytes, members })
    }

    /// The JSON of the key's value in [`KEY_COLUMN`]. Bytes that are no text are `\x` and hexadecimal digits, and so is
    /// text that starts that way, so different keys stay different.
    pub fn as_column(&self) -> String {
        let text = self.printable().filter(|text| !text.starts_with("\\x"));
        quoted(&text.map_or_else(|| format!("\\x{}", hex(self.bytes)).into(), Cow::from))
    }

    /// The form that fits this key and all earlier ones. `json` is what this key's row has in the key column.
    pub fn form_beside(&self, json: &str, so_far: Option<KeyForm>) -> KeyForm {
        let fits = |form: &KeyForm| match form {
            KeyForm::Text => string(json).unwrap_or(json.into()).as_bytes() == self.bytes,
            KeyForm::Quoted => self.printable().and_then(string).is_some_and(|key| Some(key) == string(json)),
            KeyForm::BigEndian => self.big_endian().is_some_and(|number| json.parse() == Ok(number)),
            KeyForm::Unrelated => false,
        };
        let forms = [KeyForm::Text, KeyForm::Quoted, KeyForm::BigEndian].into_iter();
        forms.filter(|form| so_far.is_none_or(|known| known == *form)).find(fits).unwrap_or(KeyForm::Unrelated)
    }

    /// The JSON of the key's value in the key column. `None` if the key is no such value. Where no row has shown the
    /// form yet, the form is guessed from the key itself.
    pub fn as_value_of(&self, column: &Inferred, form: Option<KeyForm>) -> Option<String> {
        let takes_numbers = column.had_numbers || column.data_type.as_ref().is_some_and(DataType::is_number);
        let by_looks = || match self.printable() {
            Some(text) if is_json_string(text) => KeyForm::Quoted,
            None if takes_numbers => KeyForm::BigEndian,
            _ => KeyForm::Text,
        };
        match (form.unwrap_or_else(by_looks), str::from_utf8(self.bytes).ok()) {
            (KeyForm::Text, Some(text)) if takes_numbers && Numeral::parse(text).is_some() => Some(text.into()),
            (KeyForm::Text, Some(text @ ("true" | "false"))) => Some(text.into()),
            (KeyForm::Text, text) => text.map(quoted),
            (KeyForm::Quoted, text) => text.filter(|text| is_json_string(text)).map(String::from),
            (KeyForm::BigEndian, _) => self.big_endian().map(|number| number.to_string()),
            (KeyForm::Unrelated, _) => None,
        }
    }

    fn printable(&self) -> Option<&'a str> {
        str::from_utf8(self.bytes).ok().filter(|text| !text.contains(char::is_control))
    }

    fn big_endian(&self) -> Option<i64> {
        Some(match *self.bytes {
            [high, low] => i16::from_be_bytes([high, low]).into(),
            [a, b, c, d] => i32::from_be_bytes([a, b, c, d]).into(),
            _ => i64::from_be_bytes(self.bytes.try_into().ok()?),
        })
    }
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn is_json_string(text: &str) -> bool {
    text.starts_with('"') && text.ends_with('"') && serde_json::from_str::<String>(text).is_ok()
}
