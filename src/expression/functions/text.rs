//! String functions. Lengths and positions count characters.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, StringBuilder};
use arrow::buffer::{BooleanBuffer, OffsetBuffer};

use super::{Function, UNLIMITED, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::term::{RowArguments, Term, Values, check_length};

pub const OPERATORS: &[Function] = &[function("||", 2..=UNLIMITED, concat)];

pub const FUNCTIONS: &[Function] = &[
    function("CONCAT", 1..=UNLIMITED, concat),
    function("UPPER", 1..=1, |call| change_case(call, <[u8]>::to_ascii_uppercase, str::to_uppercase)),
    function("LOWER", 1..=1, |call| change_case(call, <[u8]>::to_ascii_lowercase, str::to_lowercase)),
    function("CHAR_LENGTH", 1..=1, char_length),
    function("CHARACTER_LENGTH", 1..=1, char_length),
    function("TRIM", 1..=1, |call| string_function(call.texts()?, |row| Ok(row.text(0).trim_matches(' ').into()))),
    function("SUBSTR", 2..=3, |call| {
        string_function(vec![call.text(0)?, call.integer(1)?, call.integer_or(2, i64::MAX)?], substring)
    }),
];

pub fn string_function(
    arguments: Vec<Term>,
    function: for<'a> fn(RowArguments<'a>) -> Result<Cow<'a, str>>,
) -> Result<Term> {
    Ok(Term::by_row(arguments, DataType::String, move |row| function(row).map(Datum::Text)))
}

pub fn char_count(text: &str) -> usize {
    if text.is_ascii() { text.len() } else { text.chars().count() }
}

pub fn slice_chars(text: &str, start: usize, length: usize) -> Cow<'_, str> {
    if text.is_ascii() {
        return text[start.min(text.len())..start.saturating_add(length).min(text.len())].into();
    }
    text.chars().skip(start).take(length).collect()
}

fn char_length(call: &mut Call) -> Result<Term> {
    Ok(Term::by_row(call.texts()?, DataType::Int, |row| Ok(Datum::Integer(char_count(row.text(0)) as i64))))
}

fn substring(row: RowArguments<'_>) -> Result<Cow<'_, str>> {
    let wanted = usize::try_from(row.integer(2))
        .map_err(|_| Error::data(format!("the length {} is negative", row.integer(2))))?;
    let start = match row.integer(1) {
        0 => Some(0),
        from_start @ 1.. => Some(from_start as usize - 1),
        from_end => char_count(row.text(0)).checked_sub(from_end.unsigned_abs() as usize),
    };
    Ok(start.map_or("".into(), |start| slice_chars(row.text(0), start, wanted)))
}

/// The bytes of the array's rows. The buffer of a sliced array holds other bytes too.
fn row_bytes(texts: &StringArray) -> &[u8] {
    let offsets = texts.value_offsets();
    &texts.value_data()[offsets[0] as usize..offsets[texts.len()] as usize]
}

fn change_case(call: &Call, convert_ascii: fn(&[u8]) -> Vec<u8>, convert_unicode: fn(&str) -> String) -> Result<Term> {
    Ok(Term::by_column(call.texts()?, DataType::String, move |values, rows| {
        let texts = values[0].array.as_string::<i32>();
        let bytes = row_bytes(texts);
        if bytes.is_ascii() {
            let offsets = OffsetBuffer::from_lengths(texts.offsets().lengths());
            return Ok(Arc::new(StringArray::try_new(offsets, convert_ascii(bytes).into(), texts.nulls().cloned())?));
        }
        let mut results = StringBuilder::with_capacity(rows, bytes.len());
        for text in texts {
            let changed = text.map(convert_unicode);
            check_length(results.values_slice().len() + changed.as_ref().map_or(0, String::len))?;
            results.append_option(changed);
        }
        Ok(Arc::new(results.finish()))
    }))
}

fn concat(call: &mut Call) -> Result<Term> {
    Ok(Term::by_column(call.texts()?, DataType::String, concat_kernel))
}

fn concat_kernel(values: &[Values], rows: usize) -> Result<ArrayRef> {
    let parts = Vec::from_iter(values.iter().map(|values| (values, values.array.as_string::<i32>())));
    let max_bytes =
        |(values, texts): &(&Values, &StringArray)| row_bytes(texts).len() * if values.is_scalar { rows } else { 1 };
    let capacity = parts.iter().map(max_bytes).sum();
    check_length(capacity)?;
    let (mut bytes, mut offsets) = (Vec::with_capacity(capacity), Vec::with_capacity(rows + 1));
    offsets.push(0);
    for row in 0..rows {
        for (values, texts) in &parts {
            bytes.extend_from_slice(texts.value(values.index(row)).as_bytes());
        }
        offsets.push(bytes.len() as i32);
    }
    let is_valid = |row: usize| parts.iter().all(|(values, texts)| texts.is_valid(values.index(row)));
    let has_nulls = parts.iter().any(|(_, texts)| texts.null_count() > 0);
    let nulls = has_nulls.then(|| BooleanBuffer::collect_bool(rows, is_valid).into());
    Ok(Arc::new(StringArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls)?))
}
