//! Expressions computed over a small table. A case is `expression => TYPE: a value for each row`.

mod interface;
mod refusals;
mod values;

use super::fuzz::NOW;
use super::*;
use crate::changelog::{Column, DataType, Datum, DeclaredSize, value_to_text};
use crate::error::Result;

fn context() -> ExpressionContext {
    fuzz::context().unwrap()
}

fn columns() -> Vec<Column> {
    fuzz::table().unwrap().0
}

fn arrays() -> Vec<arrow::array::ArrayRef> {
    fuzz::table().unwrap().1
}

fn parse_and_bind(text: &str) -> Result<Expression> {
    parse_expression(text)?.bind(&columns(), &context())
}

/// Returns the result's type and its value in each row. If all three rows have the same value, it is listed once.
fn evaluate_to_text(text: &str) -> Result<String> {
    let expression = parse_and_bind(text)?;
    let (array, data_type) = (expression.evaluate(&arrays(), 3, NOW)?, expression.data_type());
    assert_eq!((array.data_type(), array.len()), (&data_type.to_arrow(), 3), "{text}");
    let mut values = Vec::from_iter((0..3).map(|row| value_to_text(&Datum::at_nested(&array, row), data_type)));
    if values.iter().all(|value| *value == values[0]) {
        values.truncate(1);
    }
    Ok(format!("{data_type}: {}", values.join("|")))
}

fn cases(lines: &str) -> impl Iterator<Item = (&str, &str)> {
    lines.lines().map(str::trim).filter(|line| !line.is_empty()).map(|line| line.split_once(" => ").unwrap())
}

fn check(lines: &str) {
    let mismatch = |(text, expected)| {
        let syntax = parse_expression(text).map(|parsed| parsed.to_string()).unwrap_or_default();
        let actual = evaluate_to_text(text).unwrap_or_else(|error| error.to_string());
        if actual != expected {
            return Some(format!("{text} => {actual}"));
        }
        assert_eq!(parse_expression(&syntax).unwrap().to_string(), syntax);
        None
    };
    let mismatches = Vec::from_iter(cases(lines).filter_map(mismatch));
    assert!(mismatches.is_empty(), "\n{}", mismatches.join("\n"));
}
