//! Builds arrays, maps and rows, and searches arrays.

use super::{Function, UNLIMITED, function};
use crate::changelog::{Column, DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::coerce::{common_type, widen};
use crate::expression::lower::too_deep_error;
use crate::expression::term::{RowArguments, Term};

pub const OPERATORS: &[Function] = &[function("ARRAY", 1..=UNLIMITED, array)];

pub const FUNCTIONS: &[Function] = &[
    function("MAP", 2..=UNLIMITED, map),
    function("ROW", 1..=UNLIMITED, row),
    function("ARRAY_CONTAINS", 2..=2, |call| {
        Ok(Term::by_row_with_nulls(search_arguments(call)?, DataType::Boolean, |row| {
            Ok(if row.0[0].is_null() { Datum::Null } else { Datum::Boolean(row.0[0].items().contains(&row.0[1])) })
        }))
    }),
    function("ARRAY_POSITION", 2..=2, |call| {
        Ok(Term::by_row(search_arguments(call)?, DataType::Int, |row| {
            let index = row.0[0].items().iter().position(|item| *item == row.0[1]);
            Ok(Datum::Integer(index.map_or(0, |index| index as i64 + 1)))
        }))
    }),
    function("ELEMENT", 1..=1, only_element),
];

fn array(call: &mut Call) -> Result<Term> {
    let element = common_type(&call.arguments)?;
    let elements = call.widen_all(call.arguments.clone(), &element)?;
    Ok(Term::by_row_with_nulls(elements, storable(DataType::Array(Box::new(element)))?, list_of_arguments))
}

fn row(call: &mut Call) -> Result<Term> {
    let member = |(nth, term): (usize, &Term)| Column::new(format!("f{nth}"), term.data_type.clone());
    let data_type = storable(DataType::Row(call.arguments.iter().enumerate().map(member).collect()))?;
    Ok(Term::by_row_with_nulls(call.arguments.clone(), data_type, list_of_arguments))
}

fn list_of_arguments(row: RowArguments<'_>) -> Result<Datum<'_>> {
    Ok(Datum::List(row.0.to_vec()))
}

/// A key that repeats keeps its first place and gets its last value.
fn map(call: &mut Call) -> Result<Term> {
    let count = call.argument_count();
    if !count.is_multiple_of(2) {
        return Err(Error::usage("the last key has no value").help("write MAP[key, value, key, value]"));
    }
    let [keys, values] = [0, 1].map(|first| Vec::from_iter(call.arguments.iter().skip(first).step_by(2).cloned()));
    let types = [common_type(&keys)?, common_type(&values)?];
    if types[0].is_nested() {
        return Err(Error::usage(format!("the keys of a map cannot be {}", types[0])).help("convert them with CAST"));
    }
    let arguments = [call.widen_all(keys, &types[0])?, call.widen_all(values, &types[1])?].concat();
    Ok(Term::by_row_with_nulls(arguments, storable(DataType::Map(Box::new(types)))?, move |row| {
        let (keys, values) = row.0.split_at(count / 2);
        let mut entries = Vec::<Vec<Datum>>::new();
        for (key, value) in keys.iter().zip(values) {
            if key.is_null() {
                return Err(Error::data("a key of the map is NULL").help("give it a default with COALESCE"));
            }
            match entries.iter().position(|entry| entry[0] == *key) {
                Some(earlier) => entries[earlier][1] = value.clone(),
                None => entries.push(vec![key.clone(), value.clone()]),
            }
        }
        Ok(Datum::List(entries.into_iter().map(Datum::List).collect()))
    }))
}

/// Checkpoints store a column's type as text, and the parser of that text limits its depth.
fn storable(data_type: DataType) -> Result<DataType> {
    data_type.to_string().parse::<DataType>().map(|_| data_type).map_err(|_| too_deep_error())
}

/// Returns the first argument, which must be an array, and the type of its elements.
fn array_argument(call: &Call) -> Result<(Term, DataType)> {
    let of_text = DataType::Array(Box::new(DataType::String));
    let array = call.typed_argument(0, "an array", of_text, |data_type| matches!(data_type, DataType::Array(_)))?;
    let element = if let DataType::Array(element) = &array.data_type { (**element).clone() } else { DataType::String };
    Ok((array, element))
}

/// Returns the array and the value to search it for, converted so that equal values have the same form.
fn search_arguments(call: &mut Call) -> Result<Vec<Term>> {
    let ((array, element), value) = (array_argument(call)?, call.argument(1)?);
    let common = match common_type(&[Term::null(element.clone()), value.clone()])? {
        DataType::Float => DataType::Double,
        other => other,
    };
    if common.is_instant() != element.is_instant() || holds_map(&common) {
        return Err(Error::usage(format!("{element} and {} cannot be compared", value.data_type))
            .help("search for a value of the elements' type that holds no map"));
    }
    Ok(vec![widen(array, &DataType::Array(Box::new(common.clone())), call)?, widen(value, &common, call)?])
}

/// Two equal maps may list their entries in different orders.
fn holds_map(data_type: &DataType) -> bool {
    match data_type {
        DataType::Array(element) => holds_map(element),
        DataType::Row(members) => members.iter().any(|member| holds_map(&member.data_type)),
        other => matches!(other, DataType::Map(_)),
    }
}

fn only_element(call: &mut Call) -> Result<Term> {
    let (array, element) = array_argument(call)?;
    Ok(Term::by_row(vec![array], element, |row| match row.0[0].items() {
        [] => Ok(Datum::Null),
        [only] => Ok(only.clone()),
        items => Err(Error::data(format!("the array has {} elements", items.len())).help("take the first with `x[1]`")),
    }))
}
