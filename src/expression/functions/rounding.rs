//! ABS and the rounding functions. An integer, a decimal or a float gives a result of the same kind.

use super::arithmetic::overflow_error;
use super::text::string_function;
use super::{Function, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::exact_decimal::{ExactDecimal, Rounding, fits_precision};
use crate::expression::term::{RowArguments, Term};

pub const FUNCTIONS: &[Function] = &[
    function("ABS", 1..=1, abs),
    function("CEIL", 1..=1, |call| round_to_integer(call, Rounding::Ceiling, f64::ceil)),
    function("CEILING", 1..=1, |call| round_to_integer(call, Rounding::Ceiling, f64::ceil)),
    function("FLOOR", 1..=1, |call| round_to_integer(call, Rounding::Floor, f64::floor)),
    function("ROUND", 1..=2, round),
    function("TRUNCATE", 2..=2, truncate),
];

/// Reports an overflow if `function` returns `None`, or a value that the type `to` cannot hold.
fn with_overflow_check(
    arguments: Vec<Term>,
    to: DataType,
    function: impl Fn(RowArguments) -> Option<Datum<'static>> + Send + Sync + 'static,
) -> Result<Term> {
    Ok(Term::by_row(arguments, to.clone(), move |row| {
        let holds = |value: &Datum| match (value, &to) {
            (Datum::Decimal(unscaled), DataType::Decimal { precision, .. }) => fits_precision(*unscaled, *precision),
            (Datum::Integer(number), DataType::TinyInt) => i8::try_from(*number).is_ok(),
            (Datum::Integer(number), DataType::SmallInt) => i16::try_from(*number).is_ok(),
            (Datum::Integer(number), DataType::Int) => i32::try_from(*number).is_ok(),
            _ => true,
        };
        function(row).filter(holds).ok_or_else(|| overflow_error(&to))
    }))
}

fn abs(call: &mut Call) -> Result<Term> {
    let number = call.number(0)?;
    with_overflow_check(vec![number.clone()], number.data_type, |row| match &row.0[0] {
        Datum::Float(number) => Some(Datum::float(number.0.abs())),
        Datum::Decimal(unscaled) => unscaled.checked_abs().map(Datum::Decimal),
        _ => row.integer(0).checked_abs().map(Datum::Integer),
    })
}

fn round_to_integer(call: &mut Call, rounding: Rounding, round_float: fn(f64) -> f64) -> Result<Term> {
    let number = call.number(0)?;
    let from = number.data_type.clone();
    let to = if let DataType::Decimal { precision, .. } = from {
        DataType::Decimal { precision, scale: 0 }
    } else {
        from.clone()
    };
    with_overflow_check(vec![number], to, move |row| match &row.0[0] {
        Datum::Float(number) => Some(Datum::float(round_float(number.0))),
        Datum::Integer(number) => Some(Datum::Integer(*number)),
        decimal => ExactDecimal::from_datum(decimal, &from)?.unscaled_at(0, rounding).map(Datum::Decimal),
    })
}

fn round(call: &mut Call) -> Result<Term> {
    let (number, places) = (call.number(0)?, call.integer_or(1, 0)?);
    let from = number.data_type.clone();
    let to = match (&from, places.as_constant()) {
        (&DataType::Decimal { precision, scale }, Some(Datum::Integer(places))) if places < scale.into() => {
            let kept = places.max(0) as u8;
            // Rounding can add a digit before the point, as from 9.9 to 10.
            DataType::Decimal { precision: (precision - scale + 1 + kept).min(38), scale: kept }
        }
        _ => from.clone(),
    };
    let scale = to.precision_and_scale().map_or(0, |(_, scale)| scale);
    with_overflow_check(vec![number, places], to, move |row| {
        let places = row.integer(1).clamp(-1000, 1000) as i32;
        let rounded = ExactDecimal::from_datum(&row.0[0], &from).map(|exact| exact.rounded(places, Rounding::HalfUp));
        match &row.0[0] {
            Datum::Float(number) => Some(Datum::float(rounded.map_or(number.0, |decimal| decimal.to_float(&from)))),
            Datum::Decimal(_) => rounded?.unscaled_at(scale, Rounding::Down).map(Datum::Decimal),
            _ => rounded?.unscaled_at(0, Rounding::Down)?.try_into().ok().map(Datum::Integer),
        }
    })
}

/// Truncates as Paimon does: a text to its first characters, and a number down to a multiple of the width.
fn truncate(call: &mut Call) -> Result<Term> {
    let accepts = |data_type: &DataType| *data_type == DataType::String || data_type.precision_and_scale().is_some();
    let (value, width) =
        (call.typed_argument(0, "text, an integer or a decimal", DataType::Int, accepts)?, call.constant_integer(1)?);
    if width < 1 {
        return Err(Error::usage(format!("the width is {width}")).help("give a width of 1 or more"));
    } else if value.data_type == DataType::String {
        return string_function(vec![value, call.integer(1)?], |row| {
            Ok(super::text::slice_chars(row.text(0), 0, row.integer(1) as usize))
        });
    }
    with_overflow_check(vec![value.clone()], value.data_type, move |row| match row.0[0] {
        Datum::Decimal(unscaled) => unscaled.checked_sub(unscaled.rem_euclid(width.into())).map(Datum::Decimal),
        _ => row.integer(0).checked_sub(row.integer(0).rem_euclid(width)).map(Datum::Integer),
    })
}
