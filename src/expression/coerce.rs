//! Finds the common type of several values, and converts the values to it. A [`Term`] is a part of an expression that
//! has a type and can be evaluated.

use arrow::compute::{CastOptions, cast_with_options};

use super::call::Call;
use super::functions::{cast, decimal_to_float, to_instant};
use super::term::Term;
use crate::changelog::{self, Column, DataType, Datum, MergeRules};
use crate::error::{Error, Result};

/// Returns the type that all `terms` can be converted to. A bare NULL is compatible with any type, and constant text is
/// compatible with a date or a timestamp.
pub fn common_type(terms: &[Term]) -> Result<DataType> {
    let any_date = terms.iter().any(|term| term.data_type.has_date());
    let adapts = |term: &Term| term.is_untyped_null || (any_date && matches!(term.as_constant(), Some(Datum::Text(_))));
    let mut types = terms.iter().filter(|term| !adapts(term)).map(|term| &term.data_type);
    let first = types.next().cloned().unwrap_or(DataType::String);
    types.try_fold(first, |common, next| {
        merge(&common, next).ok_or_else(|| {
            Error::usage(format!("{common} and {next} have no common type")).help("convert one of them with CAST")
        })
    })
}

/// The common type of two types. Two nested types have one if they differ only in the types of their numbers.
fn merge(one: &DataType, other: &DataType) -> Option<DataType> {
    let part = |one: &DataType, other: &DataType| merge(one, other).filter(|_| one == other || !one.has_date());
    match (one, other) {
        _ if one == other => Some(one.clone()),
        (DataType::Array(one), DataType::Array(other)) => Some(DataType::Array(Box::new(part(one, other)?))),
        (DataType::Map(one), DataType::Map(other)) => {
            Some(DataType::Map(Box::new([part(&one[0], &other[0])?, part(&one[1], &other[1])?])))
        }
        (DataType::Row(one), DataType::Row(other)) if one.len() == other.len() => {
            let member = |(one, other): (&Column, &Column)| {
                let data_type = part(&one.data_type, &other.data_type).filter(|_| one.name == other.name)?;
                Some(Column::new(&one.name, data_type))
            };
            one.iter().zip(other).map(member).collect::<Option<_>>().map(DataType::Row)
        }
        _ => changelog::common_type(one, other, MergeRules::Expression),
    }
}

/// Converts `term` to the type `to`, which must be a result of [`common_type`] for `term` and other terms.
pub fn widen(term: Term, to: &DataType, call: &mut Call) -> Result<Term> {
    if term.is_untyped_null {
        Ok(Term::null(to.clone()))
    } else if term.data_type == *to {
        Ok(term)
    } else if to.is_number() {
        Ok(widen_number(term, to))
    } else if to.is_nested() {
        Ok(cast_with_arrow(term, to).fallible())
    } else if let Some(Datum::Text(text)) = term.as_constant() {
        let time = if to.is_instant() { to_instant(term.clone(), call) } else { cast(term.clone(), to, call) }?;
        match time.as_constant() {
            Some(_) if time.data_type == *to => Ok(time),
            Some(_) => Ok(cast_with_arrow(time, to)),
            None => {
                Err(Error::usage(format!("'{text}' is not a valid time")).help("write it as '2024-12-31 23:59:59'"))
            }
        }
    } else if to.is_instant() {
        to_instant(term, call)
    } else {
        cast(term, to, call)
    }
}

pub fn widen_number(term: Term, to: &DataType) -> Term {
    match to {
        _ if term.data_type == *to => term,
        // A common type is capped at 38 digits, so a type of that size may be too small for some values.
        DataType::Decimal { precision: 38, .. } => cast_with_arrow(term, to).fallible(),
        DataType::Float | DataType::Double if matches!(term.data_type, DataType::Decimal { .. }) => {
            decimal_to_float(term, to)
        }
        _ => cast_with_arrow(term, to),
    }
}

fn cast_with_arrow(term: Term, to: &DataType) -> Term {
    let (name, arrow) = (to.to_string(), to.to_arrow());
    Term::by_column(vec![term], to.clone(), move |values, _| {
        cast_with_options(&values[0].array, &arrow, &CastOptions { safe: false, ..CastOptions::default() })
            .map_err(|_| Error::data(format!("{name} cannot hold the value")))
    })
}
