//! `PARSE_JSON` and subscripts of JSON. Where Flink CDC has a VARIANT, inlet has JSON text without spaces and with
//! sorted keys.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Function, function};
use crate::changelog::{DataType, Datum, write_json_string};
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::syntax::quoted;
use crate::expression::term::Term;

pub const FUNCTIONS: &[Function] = &[
    function("PARSE_JSON", 1..=2, |call| parse(call, Err)),
    function("TRY_PARSE_JSON", 1..=2, |call| parse(call, |_| Ok(Datum::Null))),
];

const MAX_DEPTH: usize = 128;

fn parse(call: &Call, on_failure: fn(Error) -> Result<Datum<'static>>) -> Result<Term> {
    let keys_may_repeat = if call.argument_count() == 2 {
        call.boolean(1)?
    } else {
        Term::constant(&Datum::Boolean(false), DataType::Boolean)?
    };
    let term = Term::by_row(vec![call.text(0)?, keys_may_repeat], DataType::String, move |row| {
        let (text, mut json) = (row.text(0), String::new());
        if text.is_empty() {
            return Ok(Datum::Null);
        }
        match serde_json::from_str(text)
            .and_then(|value| write_canonical(&mut json, value, row.0[1] == Datum::Boolean(true), 0))
        {
            Ok(()) => Ok(Datum::text(json)),
            Err(cause) => on_failure(
                Error::data(format!("cannot read {} as JSON: {cause}", quoted(text)))
                    .help("TRY_PARSE_JSON gives NULL instead, and a second argument TRUE lets keys repeat"),
            ),
        }
    });
    Ok(term)
}

/// Appends `value` in its canonical form. Numbers keep their digits.
fn write_canonical(json: &mut String, value: &RawValue, keys_may_repeat: bool, depth: usize) -> serde_json::Result<()> {
    let text = value.get();
    match text.as_bytes().first() {
        _ if depth > MAX_DEPTH => return Err(serde::de::Error::custom("it is nested too deeply")),
        Some(b'"') => write_json_string(json, &serde_json::from_str::<String>(text)?),
        Some(b'[') => {
            json.push('[');
            for (nth, element) in serde_json::from_str::<Vec<&RawValue>>(text)?.into_iter().enumerate() {
                json.extend((nth > 0).then_some(','));
                write_canonical(json, element, keys_may_repeat, depth + 1)?;
            }
            json.push(']');
        }
        Some(b'{') => {
            json.push('{');
            let members =
                serde_json::Deserializer::from_str(text).deserialize_map(MembersVisitor { keys_may_repeat })?;
            for (nth, (key, member)) in members.into_iter().enumerate() {
                json.extend((nth > 0).then_some(','));
                write_json_string(json, &key);
                json.push(':');
                write_canonical(json, member, keys_may_repeat, depth + 1)?;
            }
            json.push('}');
        }
        _ => json.push_str(text),
    }
    Ok(())
}

/// Collects the members of an object. If a key is repeated, its last value counts.
struct MembersVisitor {
    keys_may_repeat: bool,
}

impl<'a> Visitor<'a> for MembersVisitor {
    type Value = BTreeMap<String, &'a RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut members = BTreeMap::new();
        while let Some((key, value)) = entries.next_entry::<String, _>()? {
            if !self.keys_may_repeat && members.contains_key(&key) {
                return Err(serde::de::Error::custom(format!("the key {} repeats", quoted(&key))));
            }
            members.insert(key, value);
        }
        Ok(members)
    }
}

/// Implements `json[i]` and `json['key']`. Array indexes start at 1. The result is NULL if the text is not valid JSON.
pub fn subscript(call: &Call) -> Result<Term> {
    let index = call.typed_argument(1, "an integer or text", DataType::Int, |data_type| {
        data_type.is_integer() || *data_type == DataType::String
    })?;
    let term = Term::by_row(vec![call.argument(0)?, index], DataType::String, |row| {
        let found = || match &row.0[1] {
            Datum::Text(key) => serde_json::from_str::<BTreeMap<String, &RawValue>>(row.text(0)).ok()?.remove(&**key),
            _ => super::nested::element_at(&serde_json::from_str::<Vec<&RawValue>>(row.text(0)).ok()?, row.integer(1))
                .copied(),
        };
        Ok(found().map_or(Datum::Null, |json| Datum::text(json.get())))
    });
    Ok(term)
}
