//! The string functions that Flink CDC has added since version 3.6.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::text::{char_count, slice_chars, string_function};
use super::{Function, UNLIMITED, function};
use crate::changelog::{DataType, Datum};
use crate::error::Result;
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
    function("LOCATE", 2..=2, |call| position(vec![call.text(1)?, call.text(0)?])),
    function("INSTR", 2..=2, |call| position(call.texts()?)),
    function("STARTSWITH", 2..=2, |call| string_predicate(call, |text, part| text.starts_with(part))),
    function("ENDSWITH", 2..=2, |call| string_predicate(call, |text, part| text.ends_with(part))),
    function("TO_BASE64", 1..=1, |call| {
        string_function(vec![call.text_or_bytes(0)?], |row| Ok(BASE64_STANDARD.encode(row.bytes(0)).into()))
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

fn position(text_and_part: Vec<Term>) -> Result<Term> {
    Ok(Term::by_row(text_and_part, DataType::Int, |row| {
        Ok(Datum::Integer(row.text(0).split_once(row.text(1)).map_or(0, |(before, _)| char_count(before) as i64 + 1)))
    }))
}

fn string_predicate(call: &Call, holds: fn(&str, &str) -> bool) -> Result<Term> {
    Ok(Term::by_row(call.texts()?, DataType::Boolean, move |row| Ok(Datum::Boolean(holds(row.text(0), row.text(1))))))
}
