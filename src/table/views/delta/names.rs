//! Column names in the Delta view, which is the Delta metadata that inlet publishes over a Paimon table's files.
//! Delta's readers reject two names that differ only in case.
//!
//! The later of two such columns gets a numeric suffix, such as `Name_1` after `name`. The view then maps columns by
//! their ids. DuckDB ignores the ids, but it adds the same suffixes to the columns of a Parquet file, so it also finds
//! the right columns.

use std::collections::HashMap;

use crate::changelog::DataType;
use crate::table::format::{Field, Schema};

/// Returns the names that the view uses for the columns of a table, or for the fields of a struct.
///
/// The names are left unchanged if a suffix would produce another column's name, as with `a`, `A` and `a_1`. DuckDB
/// would then mix up the columns' values, or Spark their filters. It is better that both reject the table.
pub fn disambiguate<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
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

pub fn column_names(schema: &Schema) -> Vec<String> {
    disambiguate(schema.fields.iter().map(|field| &field.name))
}

/// Returns the first column of `schema` that Delta's readers would misread in a file written under `stored`.
///
/// A column is read correctly only if it has the same name and exactly the same type in the file as in the view. Delta
/// has table features for column ids and for type widening, but they do not help here: common readers reject type
/// widening, and return NULLs for a renamed column even if the view maps columns by their ids.
pub fn first_misread_column(schema: &Schema, stored: &Schema) -> Option<usize> {
    let old_names = column_names(stored);
    let is_read = |field: &Field, name: String| match stored.fields.iter().position(|old| old.id == field.id) {
        Some(index) => {
            let old = &stored.fields[index];
            old_names[index] == name && old.data_type == field.data_type && old.nested_ids() == field.nested_ids()
        }
        None => old_names.iter().all(|old| old.to_lowercase() != name.to_lowercase()),
    };
    schema.fields.iter().zip(column_names(schema)).position(|(field, name)| !is_read(field, name))
}

/// Whether any column or member has another name in the view than in the files.
pub fn needs_column_mapping(schema: &Schema) -> bool {
    has_renamed_member(Vec::from_iter(schema.fields.iter().map(|field| (&field.name, &field.data_type))))
}

fn has_renamed_member(members: Vec<(&String, &DataType)>) -> bool {
    let names = || members.iter().map(|(name, _)| *name);
    disambiguate(names()).iter().ne(names())
        || members.iter().any(|(_, data_type)| has_renamed_nested_member(data_type))
}

fn has_renamed_nested_member(data_type: &DataType) -> bool {
    match data_type {
        DataType::Array(element) => has_renamed_nested_member(element),
        DataType::Map(parts) => parts.iter().any(has_renamed_nested_member),
        DataType::Row(members) => {
            has_renamed_member(Vec::from_iter(members.iter().map(|member| (&member.name, &member.data_type))))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_columns_are_numbered_unless_the_number_is_ambiguous() {
        let numbered = |names: &str| disambiguate(Vec::from_iter(names.split(' ').map(String::from)).iter()).join(" ");
        assert_eq!(numbered("id name Name NAME"), "id name Name_1 NAME_2");
        assert_eq!(numbered("a_1 a A"), "a_1 a A_2");
        assert_eq!(numbered("a A a_1"), "a A a_1");
    }
}
