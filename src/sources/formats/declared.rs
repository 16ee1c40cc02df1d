//! Decodes the value of one JSON member. The value has the type that its message declares, or else a type that is
//! inferred from the JSON.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indexmap::IndexMap;

use super::nested_json::Nested;
use super::object::parse_json_string;
use super::{canal, connect};
use crate::changelog::{DataType, Datum, Numeral, parse_json_value, parse_scientific};
use crate::error::Result;
use crate::sources::columns::Cell;
use crate::sources::mysql_dialect::ColumnType;

/// How many schemas are cached. Most pipelines have fewer tables than this.
const MAX_CACHED_SCHEMAS: usize = 2048;

/// The declared type of a decimal whose precision and scale are unknown. The column widens from here to fit its values.
pub const ANY_DECIMAL: DataType = DataType::Decimal { precision: 1, scale: 0 };

pub enum DecodedMember<'a> {
    Null,
    /// MySQL's all-zero date, which means NULL.
    ZeroDate,
    Cell(Cell<'a>),
}

/// The type that a message declares for a column, and how its values are written.
#[derive(Clone)]
pub struct DeclaredType {
    pub lake_type: DataType,
    pub encoding: Encoding,
}

#[derive(Clone)]
pub enum Encoding {
    /// The value is ordinary JSON. Dates are days, timestamps are microseconds, and bytes are base64.
    Plain,
    Connect(connect::LogicalType),
    Canal(ColumnType),
    Nested(Box<Nested>),
    /// A JSON number, which widens its column if no DOUBLE holds it.
    ExactDouble,
    /// The value is JSON as inlet writes it for a decoded value. Any other JSON widens the column.
    Written,
    /// A value that is not of this type widens the column, because nothing has validated the message.
    OrInferred(Box<DeclaredType>),
}

#[derive(Clone)]
pub struct Declarations {
    pub columns: IndexMap<String, DeclaredType>,
    /// Whether the message is itself a row with these columns, and not a change envelope that contains such rows.
    pub is_plain_row: bool,
}

/// The columns that a schema declares, if any. All messages with that schema share them.
pub type SharedDeclarations = Option<Arc<Declarations>>;

impl DeclaredType {
    pub fn plain(lake_type: DataType) -> Self {
        Self { lake_type, encoding: Encoding::Plain }
    }

    pub fn written(lake_type: DataType) -> Self {
        Self { lake_type, encoding: Encoding::Written }
    }

    pub fn or_inferred(self) -> Self {
        Self { lake_type: self.lake_type.clone(), encoding: Encoding::OrInferred(Box::new(self)) }
    }

    /// Decodes a value. Returns `None` if the JSON is not a valid value of this type.
    #[inline]
    pub fn decode_value<'a>(&'a self, json: &'a str) -> Option<DecodedMember<'a>> {
        match &self.encoding {
            _ if json == "null" => Some(DecodedMember::Null),
            Encoding::Plain => decode_plain(json, &self.lake_type),
            Encoding::Connect(logical) => logical.decode_value(&self.lake_type, json),
            Encoding::Canal(kind) => canal::decode_value(kind, &self.lake_type, json),
            Encoding::Nested(nested) => Some(DecodedMember::Cell(nested.decode_value(&self.lake_type, json))),
            Encoding::ExactDouble => decode_exact_double(json),
            Encoding::Written => decode_written(json, &self.lake_type).or_else(|| decode_inferred(json)),
            Encoding::OrInferred(declared) => declared.decode_value(json).or_else(|| decode_inferred(json)),
        }
    }
}

fn decode_exact_double(json: &str) -> Option<DecodedMember<'_>> {
    let double = match Numeral::parse(json) {
        Some(numeral) => numeral.as_exact_double(json),
        None => json.trim_matches('"').parse().ok().filter(|double: &f64| !double.is_finite()),
    };
    double.map(|double| DecodedMember::Cell(Cell::new(Datum::float(double), &DataType::Double)))
}

fn decode_written<'a>(json: &'a str, lake: &'a DataType) -> Option<DecodedMember<'a>> {
    if lake.is_integer() || *lake == DataType::String {
        return decode_plain(json, lake);
    }
    parse_json_value(json, lake).map(|value| DecodedMember::Cell(Cell::new(value, lake)))
}

/// Decodes a value that has no declared type. Returns `None` for a string with half of a surrogate pair.
#[inline]
pub fn decode_inferred(json: &str) -> Option<DecodedMember<'_>> {
    Some(DecodedMember::Cell(match json.as_bytes() {
        [b'n', ..] => return Some(DecodedMember::Null),
        [b'"', ..] => Cell::text(parse_json_string(json)?),
        [first @ (b't' | b'f'), ..] => Cell::new(Datum::Boolean(*first == b't'), &DataType::Boolean),
        [b'{' | b'[', ..] => Cell::text(json),
        _ => Cell::from_json_number(json),
    }))
}

/// Decodes ordinary JSON as a declared type. A number that does not fit the declared type gets a wider type, which then
/// widens the column.
#[inline]
pub fn decode_plain<'a>(json: &'a str, lake: &'a DataType) -> Option<DecodedMember<'a>> {
    let integer = |bits: u32| match json.parse::<i64>() {
        Ok(value) if matches!(value >> (bits - 1), 0 | -1) => Some(Cell::new(Datum::Integer(value), lake)),
        Ok(value) => Some(Cell::new(Datum::Integer(value), &DataType::BigInt)),
        Err(_) => Numeral::parse(json).map(|_| Cell::decimal(json)),
    };
    // NaN and the infinities are written as strings.
    let number = || json.trim_matches('"');
    let cell = |value| Some(Cell::new(value, lake));
    let cell = match lake {
        DataType::Boolean => cell(Datum::Boolean(json.parse().ok()?)),
        DataType::TinyInt => integer(8),
        DataType::SmallInt => integer(16),
        DataType::Int => integer(32),
        DataType::BigInt => integer(64),
        DataType::Date => cell(Datum::Integer(json.parse::<i32>().ok()?.into())),
        DataType::Timestamp | DataType::TimestampTz => cell(Datum::Integer(json.parse().ok()?)),
        DataType::Float => cell(Datum::float(number().parse::<f32>().ok()?)),
        DataType::Double => cell(Datum::float(number().parse::<f64>().ok()?)),
        DataType::String if json.starts_with('"') => cell(Datum::Text(parse_json_string(json)?)),
        DataType::String => cell(Datum::text(json)),
        DataType::Bytes => cell(Datum::bytes(decode_base64(json)?)),
        DataType::Decimal { scale, .. } => {
            let unscaled = parse_scientific(json, *scale);
            unscaled
                .and_then(|unscaled| decimal_cell(unscaled, lake))
                .or_else(|| json.parse::<f64>().ok().map(|_| Cell::decimal(json)))
        }
        _ => None,
    };
    cell.map(DecodedMember::Cell)
}

/// Returns `None` if the number has more digits than the type.
pub fn decimal_cell(unscaled: i128, lake: &DataType) -> Option<Cell<'_>> {
    let DataType::Decimal { precision, .. } = lake else { return None };
    (unscaled.unsigned_abs() < 10u128.pow((*precision).into())).then(|| Cell::new(Datum::Decimal(unscaled), lake))
}

pub fn decode_base64(json: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(parse_json_string(json)?.as_bytes()).ok()
}

/// A cache of the schemas in recent messages, with the most recently used first. Each entry has the schema's text and
/// the columns that it declares.
#[derive(Default)]
pub struct SchemaCache(Vec<(Box<str>, SharedDeclarations)>);

impl SchemaCache {
    /// If `json` starts with a cached schema, returns that schema's declarations and the text that follows it.
    pub fn strip_cached_prefix<'a>(&mut self, json: &'a str) -> Option<(SharedDeclarations, &'a str)> {
        let found = self.0.iter().position(|(text, _)| json.starts_with(&**text))?;
        self.0[..=found].rotate_right(1);
        self.0.first().map(|(text, declared)| (declared.clone(), &json[text.len()..]))
    }

    pub fn get_or_parse(
        &mut self,
        schema: &str,
        read: impl FnOnce(&str) -> Result<Option<Declarations>>,
    ) -> Result<SharedDeclarations> {
        if let Some((declared, "")) = self.strip_cached_prefix(schema) {
            return Ok(declared);
        }
        let declared = read(schema)?.map(Arc::new);
        self.0.truncate(MAX_CACHED_SCHEMAS - 1);
        self.0.insert(0, (schema.into(), declared.clone()));
        Ok(declared)
    }
}
