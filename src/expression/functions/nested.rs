//! Access to the elements of arrays and maps, and to the members of rows.

use super::{Function, function, json};
use crate::changelog::{Column, DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::term::Term;

pub const OPERATORS: &[Function] = &[function("[]", 2..=2, subscript)];

pub const FUNCTIONS: &[Function] = &[function("CARDINALITY", 1..=1, |call| {
    let accepts = |data_type: &DataType| matches!(data_type, DataType::Array(_) | DataType::Map(_));
    let items = call.typed_argument(0, "an array or a map", DataType::Int, accepts)?;
    Ok(Term::by_row(vec![items], DataType::Int, |row| Ok(Datum::Integer(row.0[0].items().len() as i64))))
})];

/// Returns the item at `position`, which starts at 1 as in SQL.
pub fn element_at<T>(items: &[T], position: i64) -> Option<&T> {
    items.get(usize::try_from(position).ok()?.checked_sub(1)?)
}

fn subscript(call: &mut Call) -> Result<Term> {
    let container = call.argument(0)?;
    match container.data_type.clone() {
        DataType::Array(element) => Ok(lookup_by_position(container, call.integer(1)?, *element)),
        DataType::Map(parts) => lookup_by_key(call, &parts[0], &parts[1]),
        DataType::Row(members) => {
            let (position, member) = find_row_member(call, &members)?;
            Ok(lookup_by_position(
                container,
                Term::constant(&Datum::Integer(position), DataType::Int)?,
                member.data_type.clone(),
            ))
        }
        DataType::String => json::subscript(call),
        other => {
            Err(Error::usage(format!("{other} has no parts")).help("use `x[…]` on an array, a map, a row or JSON text"))
        }
    }
}

fn lookup_by_position(container: Term, position: Term, part: DataType) -> Term {
    Term::by_row(vec![container, position], part, |row| {
        Ok(element_at(row.0[0].items(), row.integer(1)).cloned().unwrap_or(Datum::Null))
    })
}

fn lookup_by_key(call: &mut Call, key_type: &DataType, value_type: &DataType) -> Result<Term> {
    let key = call.argument(1)?;
    if key.data_type != *key_type && !(key.data_type.is_integer() && key_type.is_integer()) && !key.is_untyped_null {
        return Err(
            Error::usage(format!("the keys are {key_type}, not {}", key.data_type)).help("convert it with CAST")
        );
    }
    Ok(Term::by_row(vec![call.argument(0)?, key], value_type.clone(), |row| {
        let entry = row.0[0].items().iter().rfind(|entry| entry.items().first() == Some(&row.0[1]));
        Ok(entry.and_then(|entry| entry.items().get(1)).cloned().unwrap_or(Datum::Null))
    }))
}

/// Finds the member of a row that the index refers to. Members differ in type, so the index must be a constant.
fn find_row_member<'a>(call: &Call, members: &'a [Column]) -> Result<(i64, &'a Column)> {
    let index = call.argument(1)?;
    let is_meant = |(position, member): &(i64, &Column)| match index.as_constant() {
        Some(Datum::Integer(wanted)) => index.data_type.is_integer() && *position == wanted,
        Some(Datum::Text(name)) => member.name == name,
        _ => false,
    };
    (1..).zip(members).find(is_meant).ok_or_else(|| {
        Error::usage("this names no member of the row")
            .help(format!("write a number from 1 to {}, or a member's name in single quotes", members.len()))
    })
}
