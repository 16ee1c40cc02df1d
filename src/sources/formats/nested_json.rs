//! Decodes JSON arrays and objects as the nested types that a schema declares.

use std::sync::LazyLock;

use indexmap::IndexMap;

use super::declared::{DeclaredType, DecodedMember, Encoding};
use super::object::{JsonObject, parse_json_string};
use super::record::normalize_map;
use super::scanner::Scanner;
use crate::changelog::{Column, DataType, Datum, value_to_text, write_json_string};
use crate::sources::columns::{Cell, find_with_hint, storable_type};

static TEXT: LazyLock<DeclaredType> = LazyLock::new(|| DeclaredType::plain(DataType::String));
static ARRAY_OF_TEXT: LazyLock<DeclaredType> = LazyLock::new(|| array_of(DeclaredType::plain(DataType::String)));

#[derive(Clone)]
pub enum Nested {
    Array(DeclaredType),
    /// Holds the key type and the value type.
    Map([DeclaredType; 2]),
    Row(IndexMap<String, DeclaredType>),
}

pub fn array_of(element: DeclaredType) -> DeclaredType {
    declare(DataType::Array(Box::new(element.lake_type.clone())), Nested::Array(element))
}

pub fn map_of(key: DeclaredType, value: DeclaredType) -> DeclaredType {
    declare(DataType::Map(Box::new([key.lake_type.clone(), value.lake_type.clone()])), Nested::Map([key, value]))
}

pub fn row_of(members: IndexMap<String, DeclaredType>) -> DeclaredType {
    let columns = members.iter().map(|(name, member)| Column::new(name, member.lake_type.clone()));
    declare(DataType::Row(columns.collect()), Nested::Row(members))
}

fn declare(lake_type: DataType, nested: Nested) -> DeclaredType {
    match storable_type(&lake_type) == lake_type {
        true => DeclaredType { lake_type, encoding: Encoding::Nested(Box::new(nested)) },
        false => DeclaredType::plain(DataType::String),
    }
}

/// Returns the type that keeps records, maps and arrays of arrays as JSON text.
#[inline]
pub fn as_json_text(declared: &DeclaredType) -> &DeclaredType {
    match &declared.lake_type {
        DataType::Row(_) | DataType::Map(_) => &TEXT,
        DataType::Array(element) if matches!(**element, DataType::Array(_)) => &TEXT,
        DataType::Array(element) if element.is_nested() => &ARRAY_OF_TEXT,
        _ => declared,
    }
}

impl Nested {
    /// If any part of the value does not fit its declared type, the cell is text that holds the whole value.
    pub fn decode_value<'a>(&'a self, lake: &'a DataType, json: &'a str) -> Cell<'a> {
        let mut all_fit = true;
        match self.decode_items(json, &mut all_fit).map(Datum::List) {
            Some(list) if all_fit => Cell::new(list, lake),
            Some(list) => Cell::text(value_to_text(&list, lake)),
            None if let Some(text) = parse_json_string(json) => Cell::text(text),
            None => Cell::text(json),
        }
    }

    /// Returns `None` if the JSON has another shape, or a member that is not declared.
    fn decode_items<'a>(&'a self, json: &'a str, all_fit: &mut bool) -> Option<Vec<Datum<'a>>> {
        let items = |json: &'a str| Scanner::scan_all(json, Scanner::items);
        let mut values = Vec::new();
        match self {
            Self::Array(element) => {
                for item in items(json)? {
                    values.push(decode_item(element, item, all_fit)?);
                }
            }
            // Connect writes a map whose keys are not strings as an array of pairs.
            Self::Map([key, value]) if json.starts_with('[') => {
                for pair in items(json)? {
                    let [first, second] = items(pair)?[..] else { return None };
                    let first = decode_item(key, first, all_fit).filter(|key| !key.is_null())?;
                    values.push(Datum::List(vec![first, decode_item(value, second, all_fit)?]));
                }
                normalize_map(&mut values);
            }
            Self::Map([key, value]) => {
                for (name, json) in JsonObject::parse(json).ok()?.0 {
                    let key = if key.lake_type == DataType::String {
                        Datum::Text(name)
                    } else {
                        let mut quoted = String::new();
                        write_json_string(&mut quoted, &name);
                        decode_item(key, &quoted, all_fit)?.into_owned()
                    };
                    values.push(Datum::List(vec![key, decode_item(value, json, all_fit)?]));
                }
                normalize_map(&mut values);
            }
            Self::Row(members) => {
                values.resize(members.len(), Datum::Null);
                for (nth, (name, json)) in JsonObject::parse(json).ok()?.0.into_iter().enumerate() {
                    match find_with_hint(members, nth, &name) {
                        Some((index, member)) => values[index] = decode_item(member, json, all_fit)?,
                        None if json == "null" => {}
                        None => return None,
                    }
                }
            }
        }
        Some(values)
    }
}

fn decode_item<'a>(declared: &'a DeclaredType, json: &'a str, all_fit: &mut bool) -> Option<Datum<'a>> {
    match &declared.encoding {
        _ if json == "null" => Some(Datum::Null),
        Encoding::Nested(nested) => nested.decode_items(json, all_fit).map(Datum::List),
        _ => Some(match declared.decode_value(json)? {
            DecodedMember::Cell(cell) if *cell.data_type == declared.lake_type => cell.value,
            DecodedMember::Cell(cell) => {
                *all_fit = false;
                cell.into_text()
            }
            DecodedMember::Null | DecodedMember::ZeroDate => Datum::Null,
        }),
    }
}
