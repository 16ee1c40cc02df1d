//! The names of columns in the Delta view. Delta's readers refuse two that differ only in case.
//!
//! The later of two such columns gets a number, as `Name_1` after `name`, and the view then maps columns by their ids.
//! DuckDB ignores the ids, but gives the columns of a Parquet file the very same numbers, and so finds them too.

use std::collections::HashMap;

use crate::changelog::DataType;
use crate::table::format::{Field, Schema};

/// The names in the view, for the columns of a table or the members of a row.
///
/// They stay as they are where a number would give one the name of another, as with `a`, `A` and `a_1`. DuckDB would
/// then mix up their values, or Spark their filters, and it is better that both refuse the table.
pub fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let names = Vec::from_iter(names.cloned());
    let mut next_numbers = HashMap::<String, u32>::new();
    let mut distinct = Vec::new();
    for name in &names {
        let (folded, mut chosen) = (name.to_ascii_lowercase(), name.clone());
        if let Some(mut number) = next_numbers.get(&folded).copied() {
            while next_numbers.contains_key(&format!("{folded}_{number}")) {
                number += 1;
            }
            next_numbers.insert(folded, number);
            chosen = format!("{name}_{number}");
            if names.iter().any(|other| other.eq_ignore_ascii_case(&chosen)) {
                return names;
            }
        }
        next_numbers.insert(chosen.to_ascii_lowercase(), 1);
        distinct.push(chosen);
    }
    distinct
}

pub fn of_columns(schema: &Schema) -> Vec<String> {
    distinct(schema.fields.iter().map(|field| &field.name))
}

/// The view relies on names and exact types. Delta has table features for column ids and for wider types, but common
/// readers refuse the latter, and return NULLs for a renamed column.
pub fn first_misread_column(schema: &Schema, stored: &Schema) -> Option<usize> {
    let old_names = of_columns(stored);
    let is_read = |field: &Field, name: String| match stored.fields.iter().position(|old| old.id == field.id) {
        Some(index) => {
            let old = &stored.fields[index];
            old_names[index] == name && old.data_type == field.data_type && old.inner_ids() == field.inner_ids()
        }
        None => old_names.iter().all(|old| old.to_lowercase() != name.to_lowercase()),
    };
    schema.fields.iter().zip(of_columns(schema)).position(|(field, name)| !is_read(field, name))
}

/// Whether any column or member has another name in the view than in the files.
pub fn are_mapped(schema: &Schema) -> bool {
    any_differs(Vec::from_iter(schema.fields.iter().map(|field| (&field.name, &field.data_type))))
}

fn any_differs(members: Vec<(&String, &DataType)>) -> bool {
    let names = || members.iter().map(|(name, _)| *name);
    distinct(names()).iter().ne(names()) || members.iter().any(|(_, data_type)| any_differs_inside(data_type))
}

fn any_differs_inside(data_type: &DataType) -> bool {
    match data_type {
        DataType::Array(element) => any_differs_inside(element),
        DataType::Map(parts) => parts.iter().any(any_differs_inside),
        DataType::Row(members) => {
            any_differs(Vec::from_iter(members.iter().map(|member| (&member.name, &member.data_type))))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_columns_are_numbered_unless_the_number_is_ambiguous() {
        let numbered = |names: &str| distinct(Vec::from_iter(names.split(' ').map(String::from)).iter()).join(" ");
        assert_eq!(numbered("id name Name NAME"), "id name Name_1 NAME_2");
        assert_eq!(numbered("a_1 a A"), "a_1 a A_2");
        assert_eq!(numbered("a A a_1"), "a A a_1");
    }
}
