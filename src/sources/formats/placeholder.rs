//! Recognises the placeholder that Debezium sends for a large value that an update did not change. Debezium encodes the
//! placeholder according to the column's type, so it has several forms.

use serde_json::value::RawValue;

use super::declared::decode_base64;
use super::object::JsonObject;
use crate::changelog::{Numeral, decode_signed_big_endian};
use crate::kafka_client::UNAVAILABLE_VALUE;

/// The placeholder as the element of an array of UUIDs.
const UUID_PLACEHOLDER: &str = "\"b68a35a7-17ad-35b3-af2a-ae46edb4545a\"";
/// No form of the placeholder is longer than this, with any usual decimal scale and JSON whitespace.
const MAX_PLACEHOLDER_BYTES: usize = 4096;

#[inline]
pub fn is_unavailable_placeholder(json: &str) -> bool {
    (UNAVAILABLE_VALUE.len()..MAX_PLACEHOLDER_BYTES).contains(&json.len())
        && match json.as_bytes().first() {
            Some(b'"') => is_string_form(json),
            Some(b'[') => is_array_form(json),
            Some(b'{') => is_map_form(json),
            _ => false,
        }
}

/// Whether a string is the placeholder. The forms are plain text, bytes in base64, bytes in hexadecimal, and an
/// `hstore` as JSON.
#[inline]
fn is_string_form(json: &str) -> bool {
    matches!(
        json,
        "\"__debezium_unavailable_value\""
            | "\"X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==\""
            | "\"5f5f646562657a69756d5f756e617661696c61626c655f76616c7565\""
            | r#""{\"__debezium_unavailable_value\":\"__debezium_unavailable_value\"}""#
    )
}

/// Whether an object is the placeholder for an `hstore`. That is a map with the placeholder as its only key and value.
fn is_map_form(json: &str) -> bool {
    let has_key = json[1..].trim_ascii_start().strip_prefix('"').is_some_and(|key| key.starts_with(UNAVAILABLE_VALUE));
    has_key && JsonObject::parse(json).is_ok_and(|map| matches!(&map.0[..], [(_, value)] if is_string_form(value)))
}

/// Whether an array is the placeholder. An array of text, bytes or UUIDs has the placeholder as its only element. An
/// array of numbers, dates or times has one element for each byte of the placeholder.
fn is_array_form(json: &str) -> bool {
    let commas = memchr::memchr_iter(b',', json.as_bytes()).count();
    if commas == 0 {
        let element = json[1..].strip_suffix(']').unwrap_or_default().trim_ascii();
        return is_string_form(element) || element == UUID_PLACEHOLDER;
    }
    // A decimal of variable scale is an object of two members, so it has a comma of its own.
    [UNAVAILABLE_VALUE.len(), 2 * UNAVAILABLE_VALUE.len()].contains(&(commas + 1))
        && serde_json::from_str::<[&RawValue; UNAVAILABLE_VALUE.len()]>(json).is_ok_and(|elements| {
            elements.iter().zip(UNAVAILABLE_VALUE.bytes()).all(|(element, byte)| equals_byte(element.get(), byte))
        })
}

/// Whether an array element is a number that equals `byte`. The scale of a decimal is not known here, so any scale is
/// accepted.
fn equals_byte(json: &str, byte: u8) -> bool {
    let is_scaled_byte = |unscaled: i128| {
        std::iter::successors(Some(i128::from(byte)), |scaled| scaled.checked_mul(10)).any(|scaled| scaled == unscaled)
    };
    match json.as_bytes().first() {
        Some(b'"') => {
            decode_base64(json).and_then(|bytes| decode_signed_big_endian(&bytes)).is_some_and(is_scaled_byte)
        }
        Some(b'{') => {
            let digits = JsonObject::parse(json).ok().and_then(|decimal| decimal.get("value"));
            digits.is_some_and(|digits| digits.starts_with('"') && equals_byte(digits, byte))
        }
        _ => Numeral::parse(json).and_then(|number| number.unscaled(0)) == Some(byte.into()),
    }
}
