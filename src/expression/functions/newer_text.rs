//! The string functions that Flink CDC has added since version 3.6.

use std::borrow::Cow;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::general_purpose::{GeneralPurpose, NO_PAD, PAD};
use base64::prelude::BASE64_STANDARD;

use super::text::{char_count, slice_chars, string_function};
use super::{Function, UNLIMITED, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::term::{RowArguments, Term, check_length};

pub const FUNCTIONS: &[Function] = &[
    function("LTRIM", 1..=2, |call| {
        string_function(trim_arguments(call)?, |row| {
            Ok(row.text(0).trim_start_matches(|c| row.text(1).contains(c)).into())
        })
    }),
    function("RTRIM", 1..=2, |call| {
        string_function(trim_arguments(call)?, |row| {
            Ok(row.text(0).trim_end_matches(|c| row.text(1).contains(c)).into())
        })
    }),
    function("BTRIM", 1..=2, |call| {
        string_function(trim_arguments(call)?, |row| Ok(row.text(0).trim_matches(|c| row.text(1).contains(c)).into()))
    }),
    function("LEFT", 2..=2, |call| {
        string_function(vec![call.text(0)?, call.integer(1)?], |row| {
            Ok(slice_chars(row.text(0), 0, length_argument(row)))
        })
    }),
    function("RIGHT", 2..=2, |call| {
        string_function(vec![call.text(0)?, call.integer(1)?], |row| {
            Ok(slice_chars(row.text(0), char_count(row.text(0)).saturating_sub(length_argument(row)), usize::MAX))
        })
    }),
    function("LPAD", 3..=3, |call| pad(call, |text, filling| [filling, text].concat())),
    function("RPAD", 3..=3, |call| pad(call, |text, filling| [text, filling].concat())),
    function("REPLACE", 3..=3, |call| string_function(call.texts()?, replace)),
    function("CONCAT_WS", 2..=UNLIMITED, |call| {
        Ok(Term::by_row_with_nulls(call.texts()?, DataType::String, concat_with_separator))
    }),
    function("REPEAT", 2..=2, |call| string_function(vec![call.text(0)?, call.integer(1)?], repeat)),
    function("OVERLAY", 3..=4, overlay),
    function("LOCATE", 2..=3, |call| position(call, 1, 0)),
    function("INSTR", 2..=2, |call| position(call, 0, 1)),
    function("STARTSWITH", 2..=2, |call| string_predicate(call, |text, part| text.starts_with(part))),
    function("ENDSWITH", 2..=2, |call| string_predicate(call, |text, part| text.ends_with(part))),
    function("TO_BASE64", 1..=1, |call| {
        string_function(vec![call.text_or_bytes(0)?], |row| Ok(BASE64_STANDARD.encode(row.bytes(0)).into()))
    }),
    function("FROM_BASE64", 1..=1, |call| {
        string_function(call.texts()?, |row| {
            Ok(String::from_utf8_lossy(&decode_base64(row.text(0))?).into_owned().into())
        })
    }),
    function("FROM_BASE64_BINARY", 1..=1, |call| {
        Ok(Term::by_row(call.texts()?, DataType::Bytes, |row| decode_base64(row.text(0)).map(Datum::bytes)))
    }),
];

fn trim_arguments(call: &Call) -> Result<Vec<Term>> {
    Ok(vec![call.text(0)?, call.text_or(1, " ")?])
}

fn length_argument(row: RowArguments) -> usize {
    row.integer(1).try_into().unwrap_or(0)
}

fn pad(call: &Call, join: fn(&str, &str) -> String) -> Result<Term> {
    Ok(Term::by_row(vec![call.text(0)?, call.integer(1)?, call.text(2)?], DataType::String, move |row| {
        if row.integer(1) < 0 || row.text(2).is_empty() {
            return Ok(Datum::Null);
        }
        let missing = length_argument(row).saturating_sub(char_count(row.text(0)));
        let repeats = missing.div_ceil(char_count(row.text(2)));
        check_length(repeats.saturating_mul(row.text(2).len()))?;
        Ok(Datum::text(join(
            &slice_chars(row.text(0), 0, length_argument(row)),
            &slice_chars(&row.text(2).repeat(repeats), 0, missing),
        )))
    }))
}

fn replace(row: RowArguments<'_>) -> Result<Cow<'_, str>> {
    if row.text(1).is_empty() {
        return Ok(row.text(0).into());
    }
    check_length(row.text(0).matches(row.text(1)).count().saturating_mul(row.text(2).len()) + row.text(0).len())?;
    Ok(row.text(0).replace(row.text(1), row.text(2)).into())
}

fn concat_with_separator(row: RowArguments<'_>) -> Result<Datum<'_>> {
    let parts = Vec::from_iter((1..row.0.len()).filter(|nth| !row.0[*nth].is_null()).map(|nth| row.text(nth)));
    check_length(parts.iter().map(|part| part.len() + row.text(0).len()).sum())?;
    Ok(if row.0[0].is_null() { Datum::Null } else { Datum::text(parts.join(row.text(0))) })
}

fn repeat(row: RowArguments<'_>) -> Result<Cow<'_, str>> {
    check_length(row.text(0).len().saturating_mul(length_argument(row)))?;
    Ok(row.text(0).repeat(length_argument(row)).into())
}

/// Returns the first two arguments. They are both bytes if one of them is, and otherwise both text.
fn text_or_byte_pair(call: &Call) -> Result<Vec<Term>> {
    let has_bytes = call.arguments.iter().take(2).any(|argument| argument.data_type == DataType::Bytes);
    let bytes = |nth| call.typed_argument(nth, "BYTES", DataType::Bytes, |data_type| *data_type == DataType::Bytes);
    (0..2).map(|nth| if has_bytes { bytes(nth) } else { call.text(nth) }).collect()
}

/// The length of a text in characters, or of a binary value in bytes.
fn length_of(value: &Datum) -> usize {
    match value {
        Datum::Text(text) => char_count(text),
        Datum::Bytes(bytes) => bytes.len(),
        _ => 0,
    }
}

/// The byte at which the character of this index starts. An index beyond the end gives the end.
fn byte_offset(value: &Datum, index: usize) -> usize {
    match value {
        Datum::Text(text) => text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset),
        other => index.min(length_of(other)),
    }
}

/// Finds a part. `whole` and `part` say which argument is which. A third argument is the position to start at.
fn position(call: &Call, whole: usize, part: usize) -> Result<Term> {
    let arguments = [text_or_byte_pair(call)?, vec![call.integer_or(2, 1)?]].concat();
    Ok(Term::by_row(arguments, DataType::Int, move |row| {
        // As in Flink CDC, the empty text is at position 1 wherever the search starts.
        let skipped = if row.bytes(part).is_empty() { 0 } else { row.integer(2).max(1) as usize - 1 };
        let start = byte_offset(&row.0[whole], skipped);
        let offset = memchr::memmem::find(&row.bytes(whole)[start..], row.bytes(part)).map(|offset| start + offset);
        let index = offset.map(|offset| match &row.0[whole] {
            Datum::Text(text) => char_count(&text[..offset]),
            _ => offset,
        });
        Ok(Datum::Integer(index.map_or(0, |index| index as i64 + 1)))
    }))
}

/// As in Flink CDC, a position outside the value changes nothing, and a length below 1 replaces all the rest.
fn overlay(call: &mut Call) -> Result<Term> {
    let mut arguments = text_or_byte_pair(call)?;
    for nth in 2..call.argument_count() {
        arguments.push(call.integer(nth)?);
    }
    let data_type = arguments[0].data_type.clone();
    Ok(Term::by_row(arguments, data_type, |row| {
        let value = &row.0[0];
        if !(1..=length_of(value) as i64).contains(&row.integer(2)) {
            return Ok(value.clone());
        }
        let first = row.integer(2) as usize - 1;
        let replaced = if row.0.len() > 3 { row.integer(3).max(0) as usize } else { length_of(&row.0[1]) };
        let after = if replaced == 0 { usize::MAX } else { first.saturating_add(replaced) };
        let (start, end) = (byte_offset(value, first), byte_offset(value, after));
        Ok(match value {
            Datum::Text(text) => Datum::text([&text[..start], row.text(1), &text[end..]].concat()),
            _ => Datum::bytes([&row.bytes(0)[..start], row.bytes(1), &row.bytes(0)[end..]].concat()),
        })
    }))
}

fn string_predicate(call: &Call, holds: fn(&[u8], &[u8]) -> bool) -> Result<Term> {
    Ok(Term::by_row(text_or_byte_pair(call)?, DataType::Boolean, move |row| {
        Ok(Datum::Boolean(holds(row.bytes(0), row.bytes(1))))
    }))
}

/// Decodes as Java does: the padding may be left out, but not in part, and unused bits need not be zero.
fn decode_base64(text: &str) -> Result<Vec<u8>> {
    static PADDED: GeneralPurpose = GeneralPurpose::new(&STANDARD, PAD.with_decode_allow_trailing_bits(true));
    static UNPADDED: GeneralPurpose = GeneralPurpose::new(&STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));
    let engine = if text.ends_with('=') { &PADDED } else { &UNPADDED };
    engine.decode(text).map_err(|_| Error::data("the text is not Base64").help("leave such values out with IF or CASE"))
}
