//! CAST and TRY_CAST, and the final conversion of a result to the type that its computed column is declared with.

use std::sync::Arc;

use arrow::array::{AsArray, Decimal128Array};
use arrow::datatypes::Decimal128Type;

use super::arithmetic::overflow_error;
use super::java_text::{java_trim, parse_java_float, to_text};
use super::time_conversion::{parse_iso_timestamp, to_date, to_wall_clock};
use crate::changelog::{DataType, Datum, DeclaredSize, value_to_text};
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::coerce::widen_number;
use crate::expression::exact_decimal::{ExactDecimal, Rounding, fits_precision};
use crate::expression::syntax::quoted;
use crate::expression::term::Term;

/// What happens to a value that cannot be converted to the requested type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnFailure {
    Error,
    Null,
}

impl OnFailure {
    pub fn null_or_error(self, error: impl FnOnce() -> Error) -> Result<Datum<'static>> {
        if self == Self::Null { Ok(Datum::Null) } else { Err(error()) }
    }
}

pub fn cast(term: Term, to: &DataType, call: &mut Call) -> Result<Term> {
    cast_with(term, (to, None), OnFailure::Error, call)
}

/// Casts `term` to the type `to`. `size` is the precision of a timestamp, or the maximum length of a text.
pub fn cast_with(
    term: Term,
    (to, size): (&DataType, Option<DeclaredSize>),
    on_failure: OnFailure,
    call: &mut Call,
) -> Result<Term> {
    let (from, target) = (term.data_type.clone(), to.clone());
    let is_scalar = from.is_number() || matches!(from, DataType::String | DataType::Boolean);
    let is_time = from.has_date() || from == DataType::String;
    let term = match to {
        _ if term.is_untyped_null => Term::null(target),
        DataType::String => return Ok(enforce_max_length(cast_to_text(term, on_failure), size, on_failure)),
        DataType::Timestamp if is_time => to_wall_clock(null_if_invalid_time(term, on_failure), call),
        DataType::Date if is_time => to_date(null_if_invalid_time(term, on_failure), call),
        _ if from == *to => term,
        _ if from.is_integer() && from.widens_to(to) => widen_number(term, to),
        _ if is_scalar && (to.is_number() || *to == DataType::Boolean) => {
            Term::by_row(vec![term], target.clone(), move |row| {
                let unfit = || {
                    Error::data(format!("{target} cannot hold {}", quoted(&value_to_text(&row.0[0], &from))))
                        .help("cast to a type that holds it, or use TRY_CAST to get NULL")
                };
                cast_value(&row.0[0], &from, &target).map_or_else(|| on_failure.null_or_error(unfit), Ok)
            })
        }
        _ => {
            return Err(Error::usage(format!("{from} cannot be cast to {to}"))
                .help("UNIX_TIMESTAMP and TO_TIMESTAMP_LTZ convert between times and numbers"));
        }
    };
    Ok(term.with_size(size))
}

/// A TINYINT is true unless it is 0, as in MySQL.
pub fn as_condition(term: Term) -> Term {
    match term.data_type {
        DataType::TinyInt => Term::by_row(vec![term], DataType::Boolean, |row| Ok(Datum::Boolean(row.integer(0) != 0))),
        _ => term,
    }
}

fn cast_to_text(term: Term, on_failure: OnFailure) -> Term {
    if term.data_type != DataType::Bytes {
        return to_text(term);
    }
    Term::by_row(vec![term], DataType::String, move |row| match std::str::from_utf8(row.bytes(0)) {
        Ok(text) => Ok(Datum::text(text)),
        Err(_) => on_failure
            .null_or_error(|| Error::data("the bytes are not valid UTF-8").help("TO_BASE64 encodes any bytes as text")),
    })
}

fn enforce_max_length(text: Term, size: Option<DeclaredSize>, on_failure: OnFailure) -> Term {
    let Some(DeclaredSize::Varying(max_length)) = size else { return text.with_size(None) };
    Term::by_row(vec![text], DataType::String, move |row| match row.text(0).chars().nth(max_length as usize) {
        None => Ok(Datum::text(row.text(0))),
        Some(_) => on_failure.null_or_error(|| {
            Error::data(format!("the text is longer than {max_length} characters"))
                .help(format!("cast to STRING to keep all of it, or cut it with LEFT(…, {max_length})"))
        }),
    })
}

/// For TRY_CAST, replaces text that is not a valid date or timestamp with NULL, so that parsing it later cannot fail.
fn null_if_invalid_time(term: Term, on_failure: OnFailure) -> Term {
    if term.data_type != DataType::String || on_failure == OnFailure::Error {
        return term;
    }
    Term::by_row(vec![term], DataType::String, |row| {
        Ok(if parse_iso_timestamp(row.text(0)).is_ok() { Datum::text(row.text(0)) } else { Datum::Null })
    })
}

pub fn decimal_to_float(term: Term, to: &DataType) -> Term {
    let (from, to) = (term.data_type.clone(), to.clone());
    Term::by_row(vec![term], to.clone(), move |row| {
        Ok(cast_to_float(&row.0[0], &from, &to).map_or(Datum::Null, Datum::float))
    })
}

fn cast_value(value: &Datum, from: &DataType, to: &DataType) -> Option<Datum<'static>> {
    let exact = || {
        if let Datum::Text(text) = value {
            ExactDecimal::parse(java_trim(text))
        } else {
            ExactDecimal::from_datum(value, from)
        }
    };
    Some(match (value, to) {
        (Datum::Text(text), DataType::Boolean) => Datum::Boolean(match &*java_trim(text).to_ascii_lowercase() {
            "true" | "t" | "yes" | "y" | "on" | "1" => true,
            "false" | "f" | "no" | "n" | "off" | "0" => false,
            _ => return None,
        }),
        (_, DataType::Boolean) => Datum::Boolean(cast_to_float(value, from, &DataType::Double)? != 0.0),
        (_, DataType::Float | DataType::Double) => {
            let number = cast_to_float(value, from, to)?;
            let is_finite = if *to == DataType::Float { (number as f32).is_finite() } else { number.is_finite() };
            // A finite input must not overflow to an infinity. `exact` is `None` only for NaN and the infinities.
            Datum::float(Some(number).filter(|_| is_finite || exact().is_none())?)
        }
        (_, DataType::Decimal { precision, scale }) => Datum::Decimal(
            exact()?.unscaled_at(*scale, Rounding::HalfUp).filter(|digits| fits_precision(*digits, *precision))?,
        ),
        (Datum::Integer(number), _) => Datum::Integer(fit_integer((*number).into(), to)?),
        (Datum::Float(number), _) => {
            Datum::Integer(fit_integer(number.0.is_finite().then_some(number.0 as i128)?, to)?)
        }
        _ => Datum::Integer(fit_integer(exact()?.unscaled_at(0, Rounding::Down)?, to)?),
    })
}

fn cast_to_float(value: &Datum, from: &DataType, to: &DataType) -> Option<f64> {
    match value {
        Datum::Float(number) => Some(number.0),
        Datum::Text(text) => parse_java_float(text, to),
        _ => Some(ExactDecimal::from_datum(value, from)?.to_float(to)),
    }
}

fn fit_integer(whole: i128, to: &DataType) -> Option<i64> {
    match to {
        DataType::TinyInt => i8::try_from(whole).ok().map(i64::from),
        DataType::SmallInt => i16::try_from(whole).ok().map(i64::from),
        DataType::Int => i32::try_from(whole).ok().map(i64::from),
        _ => whole.try_into().ok(),
    }
}

pub fn has_microseconds(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp | DataType::TimestampTz)
}

/// Converts an expression's result to the type of its column. Intermediate results are not converted, and keep all
/// their digits.
///
/// Flink CDC limits a computed decimal to `max_precision` digits, and a computed timestamp to milliseconds. In inlet, a
/// timestamp keeps its microseconds if a CAST asks for them, or if it is computed from a column that has them.
pub fn cast_to_column_type(term: Term, max_precision: u8, reads_microseconds: bool) -> Term {
    let wants_microseconds =
        if let Some(DeclaredSize::Digits(digits)) = term.size { digits > 3 } else { reads_microseconds };
    let digits = if let Some(DeclaredSize::Digits(digits)) = term.size { digits.min(3) } else { 3 };
    match term.data_type.clone() {
        DataType::Decimal { precision, scale } if precision > max_precision => {
            narrow_decimal(term, scale, max_precision)
        }
        from if has_microseconds(&from) && wants_microseconds => term.with_size(None),
        from if from.is_timestamp() => {
            let coarse = Term::by_row(vec![term], DataType::CoarseTimestamp { zoned: from.is_instant() }, |row| {
                Ok(Datum::Integer(row.integer(0).div_euclid(1000).saturating_mul(1000)))
            });
            coarse.with_size(Some(DeclaredSize::Digits(digits)))
        }
        DataType::Time => term.with_size(Some(DeclaredSize::Digits(digits))),
        _ => term.with_size(None),
    }
}

fn narrow_decimal(term: Term, from_scale: u8, precision: u8) -> Term {
    let scale = from_scale.min(precision);
    let (to, limit) = (DataType::Decimal { precision, scale }, 10u128.pow(precision.into()));
    Term::by_column(vec![term], to.clone(), move |values, _| {
        let narrow = |wide: i128| {
            let unscaled = if scale == from_scale {
                Some(wide)
            } else {
                ExactDecimal::new(wide, from_scale).unscaled_at(scale, Rounding::HalfUp)
            };
            let help = "set `transform.decimal.precision.mode: UP_TO_38` in the pipeline block";
            unscaled.filter(|digits| digits.unsigned_abs() < limit).ok_or_else(|| overflow_error(&to).help(help))
        };
        let results: Decimal128Array = values[0].array.as_primitive::<Decimal128Type>().try_unary(narrow)?;
        Ok(Arc::new(results.with_data_type(to.to_arrow())))
    })
}
