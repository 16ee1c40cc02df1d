//! Encodes a row as a byte string, for use in memory and in the stored files. Each value is a type tag followed by its
//! content. Numbers and lengths are little-endian.

use crate::changelog::Datum;
use crate::error::{Error, Result};

const NULL: u8 = 0;
const BOOLEAN: u8 = 1;
const INTEGER: u8 = 2;
const FLOAT: u8 = 3;
const DECIMAL: u8 = 4;
const TEXT: u8 = 5;
const BYTES: u8 = 6;
const LIST: u8 = 7;

pub fn encode(value: &Datum, bytes: &mut Vec<u8>) {
    let mut fixed = |tag, content: &[u8]| {
        bytes.push(tag);
        bytes.extend_from_slice(content);
    };
    match value {
        Datum::Null => fixed(NULL, &[]),
        Datum::Boolean(flag) => fixed(BOOLEAN, &[u8::from(*flag)]),
        Datum::Integer(number) => fixed(INTEGER, &number.to_le_bytes()),
        Datum::Float(number) => fixed(FLOAT, &number.0.to_le_bytes()),
        Datum::Decimal(number) => fixed(DECIMAL, &number.to_le_bytes()),
        Datum::Text(text) => put_length_prefixed(TEXT, text.as_bytes(), bytes),
        Datum::Bytes(content) => put_length_prefixed(BYTES, content, bytes),
        Datum::List(items) => put_length_prefixed(LIST, &encode_row(items), bytes),
    }
}

pub fn encode_row(row: &[Datum]) -> Vec<u8> {
    let mut bytes = Vec::new();
    row.iter().for_each(|value| encode(value, &mut bytes));
    bytes
}

pub fn put_length_prefixed(tag: u8, content: &[u8], bytes: &mut Vec<u8>) {
    bytes.push(tag);
    bytes.extend_from_slice(&(content.len() as u32).to_le_bytes());
    bytes.extend_from_slice(content);
}

pub fn decode(mut row: &[u8]) -> Result<Vec<Datum<'_>>> {
    let mut values = Vec::new();
    while !row.is_empty() {
        values.push(take_value(&mut row).ok_or_else(|| Error::internal("a kept row cannot be read"))?);
    }
    Ok(values)
}

fn take_value<'a>(input: &mut &'a [u8]) -> Option<Datum<'a>> {
    Some(match *input.split_off_first()? {
        NULL => Datum::Null,
        BOOLEAN => Datum::Boolean(take(input)? != [0]),
        INTEGER => Datum::Integer(i64::from_le_bytes(take(input)?)),
        FLOAT => Datum::float(f64::from_le_bytes(take(input)?)),
        DECIMAL => Datum::Decimal(i128::from_le_bytes(take(input)?)),
        TEXT => Datum::text(str::from_utf8(take_length_prefixed(input)?).ok()?),
        BYTES => Datum::bytes(take_length_prefixed(input)?),
        LIST => Datum::List(decode(take_length_prefixed(input)?).ok()?),
        _ => return None,
    })
}

fn take<const LENGTH: usize>(input: &mut &[u8]) -> Option<[u8; LENGTH]> {
    input.split_off(..LENGTH)?.try_into().ok()
}

/// Reads the length and the content that [`put_length_prefixed`] has written after the tag, and returns the content.
pub fn take_length_prefixed<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_le_bytes(take(input)?);
    input.split_off(..length as usize)
}
