//! One level of a JSON object, with its values left as text until their column's type is known.

use std::borrow::Cow;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::scanner::Scanner;
use crate::error::{Error, Result};

#[derive(Clone, Default)]
pub struct JsonObject<'a>(pub Vec<(Cow<'a, str>, &'a str)>);

/// A string that serde borrows from the input where possible. Serde never borrows a plain `Cow` inside an `Option` or a
/// `Vec`.
#[derive(Deserialize)]
pub struct BorrowedText<'a>(#[serde(borrow)] pub Cow<'a, str>);

pub fn non_empty_name(text: Option<BorrowedText<'_>>) -> Option<Cow<'_, str>> {
    text.map(|text| text.0).filter(|name| !name.is_empty())
}

pub fn into_names(texts: Option<Vec<BorrowedText<'_>>>) -> Option<Vec<Cow<'_, str>>> {
    texts.map(|texts| texts.into_iter().map(|text| text.0).collect())
}

/// Parses JSON. `what` names the expected thing in the error.
pub fn parse<'a, T: Deserialize<'a>>(json: &'a str, what: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        // `serde_json` always reports "line 1", which the user could mistake for a line of the file.
        let text = error.to_string();
        let cause = text.rsplit_once(" at line ").map_or(text.as_str(), |(cause, _)| cause);
        Error::data(format!("not a valid {what}: {:.200} (column {})", redact_value(cause), error.column()))
    })
}

/// Removes the value from an error such as `invalid type: string "…", expected …`. The value that `serde_json` quotes
/// may belong to a hidden column.
fn redact_value(cause: &str) -> String {
    match cause.rsplit_once(", expected ") {
        Some((found, expected)) => {
            format!("{}, expected {expected}", found.split(['"', '`']).next().unwrap_or_default().trim_end())
        }
        None => cause.to_owned(),
    }
}

impl<'a> JsonObject<'a> {
    pub fn parse(json: &'a str) -> Result<Self> {
        // If the scanner refuses the JSON, `serde_json` parses it again to say what is wrong.
        Scanner::scan_all(json, Self::scan).map_or_else(|| parse(json, "JSON object"), Ok)
    }

    pub fn scan(scanner: &mut Scanner<'a>) -> Option<Self> {
        let mut members = Vec::with_capacity(16);
        scanner.for_each_member(|scanner, name| scanner.value().map(|json| members.push((name, json))))?;
        Some(Self(members))
    }

    /// Returns the JSON of a member, or `None` if the member is missing or null.
    pub fn get(&self, name: &str) -> Option<&'a str> {
        self.0.iter().rev().find(|(key, _)| key == name).map(|(_, json)| *json).filter(|json| *json != "null")
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(key, _)| key == name)
    }

    /// Whether all of its members have one of these names.
    pub fn has_only(&self, names: &[&str]) -> bool {
        self.0.iter().all(|(name, _)| names.contains(&name.as_ref()))
    }

    pub fn has_object(&self, name: &str) -> bool {
        self.get(name).is_some_and(|json| json.starts_with('{'))
    }

    pub fn names(&self) -> Vec<Cow<'a, str>> {
        self.0.iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn object(&self, name: &str) -> Option<JsonObject<'a>> {
        Self::parse(self.get(name)?).ok()
    }

    pub fn string(&self, name: &str) -> Option<Cow<'a, str>> {
        parse_json_string(self.get(name)?)
    }

    /// Returns this object's members followed by those of `top`, which override them.
    pub fn overlaid_with(&self, top: JsonObject<'a>) -> Self {
        Self(self.0.iter().cloned().chain(top.0).collect())
    }

    /// Whether the object is Kafka Connect's wrapper, with `schema` and `payload`.
    pub fn is_connect_wrapper(&self) -> bool {
        self.has("payload") && self.has_only(&["schema", "payload"])
    }
}

/// Returns the text of a JSON string. A parser must already have validated `json`.
#[inline]
pub fn parse_json_string(json: &str) -> Option<Cow<'_, str>> {
    let inside = json.strip_prefix('"')?.strip_suffix('"')?;
    match memchr::memchr(b'\\', inside.as_bytes()) {
        None => Some(inside.into()),
        Some(_) => serde_json::from_str::<String>(json).ok().map(Cow::Owned),
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for JsonObject<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct MembersVisitor;

        impl<'de> Visitor<'de> for MembersVisitor {
            type Value = JsonObject<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            /// Takes the object's JSON, which only the deserializer in [`super::lenient`] passes.
            fn visit_borrowed_str<E: serde::de::Error>(self, json: &'de str) -> Result<Self::Value, E> {
                Scanner::scan_all(json, JsonObject::scan).ok_or_else(|| E::custom("no object"))
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut members = Vec::with_capacity(16);
                while let Some((BorrowedText(key), value)) = map.next_entry::<BorrowedText, &RawValue>()? {
                    members.push((key, value.get()));
                }
                Ok(JsonObject(members))
            }
        }

        deserializer.deserialize_map(MembersVisitor)
    }
}
