//! The types of nested columns.

use std::collections::BTreeSet;

use crate::changelog::{Column, DataType, Datum};

/// How many nested types may enclose each other in a column.
const MAX_DEPTH: usize = 16;

/// Returns the type with text in place of each part that a table cannot have. Such a part is stored as JSON.
pub fn storable_type(data_type: &DataType) -> DataType {
    storable_at(data_type, 0)
}

fn storable_at(data_type: &DataType, depth: usize) -> DataType {
    let inner = |data_type: &DataType| storable_at(data_type, depth + 1);
    match data_type {
        _ if !data_type.is_nested() => data_type.clone(),
        _ if depth >= MAX_DEPTH => DataType::String,
        DataType::Array(element) => DataType::Array(Box::new(inner(element))),
        DataType::Map(parts) if !parts[0].is_nested() => DataType::Map(Box::new([parts[0].clone(), inner(&parts[1])])),
        DataType::Row(members) if are_storable(members) => {
            DataType::Row(members.iter().map(|member| Column::new(&member.name, inner(&member.data_type))).collect())
        }
        _ => DataType::String,
    }
}

/// Parquet has no empty group. The names must survive the SQL text of the type, and differ for engines that ignore case.
fn are_storable(members: &[Column]) -> bool {
    let is_plain = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-$@".contains(c));
    let mut names = BTreeSet::new();
    !members.is_empty()
        && members.iter().all(|member| is_plain(&member.name) && names.insert(member.name.to_lowercase()))
}

/// Returns the type with text wherever the value has text in place of the declared type, or `None` if it has none.
#[inline]
pub fn type_for_misfits(value: &Datum, declared: &DataType) -> Option<DataType> {
    match value {
        Datum::Text(_) if !matches!(declared, DataType::String) => Some(DataType::String),
        Datum::List(items) => type_for_nested_misfits(items, declared),
        _ => None,
    }
}

fn type_for_nested_misfits(items: &[Datum], declared: &DataType) -> Option<DataType> {
    let for_all = |items: &mut dyn Iterator<Item = &Datum>, declared: &DataType| {
        items.fold(None::<DataType>, |wider, item| type_for_misfits(item, wider.as_ref().unwrap_or(declared)).or(wider))
    };
    match declared {
        DataType::Array(element) => Some(DataType::Array(Box::new(for_all(&mut items.iter(), element)?))),
        DataType::Map(parts) => {
            let value = for_all(&mut items.iter().filter_map(|entry| entry.items().get(1)), &parts[1])?;
            Some(DataType::Map(Box::new([parts[0].clone(), value])))
        }
        DataType::Row(members) => {
            let mut wider = None;
            for (index, (item, member)) in items.iter().zip(members).enumerate() {
                if let Some(data_type) = type_for_misfits(item, &member.data_type) {
                    wider.get_or_insert_with(|| members.clone())[index].data_type = data_type;
                }
            }
            wider.map(DataType::Row)
        }
        _ => None,
    }
}
