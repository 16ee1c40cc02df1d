//! Debezium's placeholder for a large value that an update left out because it did not change. Debezium gives it the
//! form of the column's type, so there are several.

use serde_json::value::RawValue;

use super::declared::base64;
use super::object::Object;
use crate::changelog::{Numeral, signed_big_endian};
use crate::kafka_client::UNAVAILABLE;

/// The placeholder as the element of an array of UUIDs.
const AS_UUID: &str = "\"b68a35a7-17ad-35b3-af2a-ae46edb4545a\"";
/// No form of the placeholder is longer, with any usual scale and spacing.
const LONGEST: usize = 4096;

#[inline]
pub fn is_unavailable(json: &str) -> bool {
    (UNAVAILABLE.len()..LONGEST).contains(&json.len())
        && match json.as_bytes().first() {
            Some(b'"') => is_string_form(json),
            Some(b'[') => is_array_form(json),
            Some(b'{') => is_map_form(json),
            _ => false,
        }
}

/// Whether a string is the placeholder: as text, as bytes in base64 and in hexadecimal, and an `hstore` as JSON.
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

/// Whether an object is an `hstore` as a map, which has the placeholder as its only key and value.
fn is_map_form(json: &str) -> bool {
    let starts_so = json[1..].trim_ascii_start().strip_prefix('"').is_some_and(|key| key.starts_with(UNAVAILABLE));
    starts_so && Object::parse(json).is_ok_and(|map| matches!(&map.0[..], [(_, value)] if is_string_form(value)))
}

/// An array of text, bytes or UUIDs has the placeholder as its only element. One of numbers, dates or times has an
/// element for each of its bytes.
fn is_array_form(json: &str) -> bool {
    let commas = memchr::memchr_iter(b',', json.as_bytes()).count();
    if commas == 0 {
        let element = json[1..].strip_suffix(']').unwrap_or_default().trim_ascii();
        return is_string_form(element) || element == AS_UUID;
    }
    // A decimal of variable scale is an object of two members, so it has a comma of its own.
    [UNAVAILABLE.len(), 2 * UNAVAILABLE.len()].contains(&(commas + 1))
        && serde_json::from_str::<[&RawValue; UNAVAILABLE.len()]>(json).is_ok_and(|elements| {
            elements.iter().zip(UNAVAILABLE.bytes()).all(|(element, byte)| is_byte(element.get(), byte))
        })
}

/// Whether an element is this byte as a number. A decimal's scale is not at hand here, so any scale is accepted.
fn is_byte(json: &str, byte: u8) -> bool {
    let is_scaled_byte = |unscaled: i128| {
        std::iter::successors(Some(i128::from(byte)), |scaled| scaled.checked_mul(10)).any(|scaled| scaled == unscaled)
    };
    match json.as_bytes().first() {
        Some(b'"') => base64(json).and_then(|bytes| signed_big_endian(&bytes)).is_some_and(is_scaled_byte),
        Some(b'{') => {
            let digits = Object::parse(json).ok().and_then(|decimal| decimal.get("value"));
            digits.is_some_and(|digits| digits.starts_with('"') && is_byte(digits, byte))
        }
        _ => Numeral::parse(json).and_then(|number| number.unscaled(0)) == Some(byte.into()),
    }
}
