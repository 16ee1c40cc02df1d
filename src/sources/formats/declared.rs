//! Decodes the value of one JSON member. The value has the type that its message declares, or else a type that is
//! inferred from the JSON.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indexmap::IndexMap;

use super::object::string;
use super::{canal, connect};
use crate::changelog::{DataType, Datum, Numeral, parse_scientific};
use crate::error::Result;
use crate::sources::columns::Cell;
use crate::sources::mysql_dialect::ColumnType;

/// How many schemas are cached. Most pipelines have fewer tables than this.
const MOST_SCHEMAS: usize = 2048;

/// The declared type of a decimal whose precision and scale are unknown. The column widens from here to fit its values.
pub const ANY_DECIMAL: DataType = DataType::Decimal { precision: 1, scale: 0 };

pub enum Field<'a> {
    Null,
    /// MySQL's all-zero date, which means NULL.
    ZeroDate,
    Cell(Cell<'a>),
}

/// The type that a message declares for a column, and how its values are written.
pub struct Declared {
    pub lake: DataType,
    pub encoding: Encoding,
}

pub enum Encoding {
    /// The value is ordinary JSON. Dates are days, timestamps are microseconds, and bytes are base64.
    Plain,
    Connect(connect::Logical),
    Canal(ColumnType),
}

pub struct Declarations {
    pub columns: IndexMap<String, Declared>,
    /// Whether the message is itself a row with these columns, and not a change envelope that contains such rows.
    pub is_plain_row: bool,
}

/// The columns that a schema declares, if any. All messages with that schema share them.
pub type SharedDeclarations = Option<Arc<Declarations>>;

impl Declared {
    pub fn plain(lake: DataType) -> Self {
        Self { lake, encoding: Encoding::Plain }
    }

    /// Decodes a value. Returns `None` if the JSON is not a valid value of this type.
    #[inline]
    pub fn field<'a>(&'a self, json: &'a str) -> Option<Field<'a>> {
        match &self.encoding {
            _ if json == "null" => Some(Field::Null),
            Encoding::Plain => plain(json, &self.lake),
            Encoding::Connect(logical) => logical.field(&self.lake, json),
            Encoding::Canal(kind) => canal::field(kind, &self.lake, json),
        }
    }
}

/// Decodes a value that has no declared type. Returns `None` for a string with half of a surrogate pair.
#[inline]
pub fn inferred(json: &str) -> Option<Field<'_>> {
    Some(Field::Cell(match json.as_bytes() {
        [b'n', ..] => return Some(Field::Null),
        [b'"', ..] => Cell::text(string(json)?),
        [first @ (b't' | b'f'), ..] => Cell::new(Datum::Boolean(*first == b't'), &DataType::Boolean),
        [b'{' | b'[', ..] => Cell::text(json),
        _ => Cell::number(json),
    }))
}

/// Decodes ordinary JSON as a declared type. A number that does not fit the declared type gets a wider type, which then
/// widens the column.
#[inline]
pub fn plain<'a>(json: &'a str, lake: &'a DataType) -> Option<Field<'a>> {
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
        DataType::String if json.starts_with('"') => cell(Datum::Text(string(json)?)),
        DataType::String => cell(Datum::text(json)),
        DataType::Bytes => cell(Datum::bytes(base64(json)?)),
        DataType::Decimal { scale, .. } => {
            let unscaled = parse_scientific(json, *scale);
            unscaled
                .and_then(|unscaled| decimal(unscaled, lake))
                .or_else(|| json.parse::<f64>().ok().map(|_| Cell::decimal(json)))
        }
        _ => None,
    };
    cell.map(Field::Cell)
}

/// Returns `None` if the number has more digits than the type.
pub fn decimal(unscaled: i128, lake: &DataType) -> Option<Cell<'_>> {
    let DataType::Decimal { precision, .. } = lake else { return None };
    (unscaled.unsigned_abs() < 10u128.pow((*precision).into())).then(|| Cell::new(Datum::Decimal(unscaled), lake))
}

pub fn base64(json: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(string(json)?.as_bytes()).ok()
}

/// A cache of the schemas in recent messages, with the most recently used first. Each entry has the schema's text and
/// the columns that it declares.
#[derive(Default)]
pub struct Schemas(Vec<(Box<str>, SharedDeclarations)>);

impl Schemas {
    /// If `json` starts with a cached schema, returns that schema's declarations and the text that follows it.
    pub fn strip<'a>(&mut self, json: &'a str) -> Option<(SharedDeclarations, &'a str)> {
        let found = self.0.iter().position(|(text, _)| json.starts_with(&**text))?;
        self.0[..=found].rotate_right(1);
        self.0.first().map(|(text, declared)| (declared.clone(), &json[text.len()..]))
    }

    pub fn get(
        &mut self,
        schema: &str,
        read: impl FnOnce(&str) -> Result<Option<Declarations>>,
    ) -> Result<SharedDeclarations> {
        if let Some((declared, "")) = self.strip(schema) {
            return Ok(declared);
        }
        let declared = read(schema)?.map(Arc::new);
        self.0.truncate(MOST_SCHEMAS - 1);
        self.0.insert(0, (schema.into(), declared.clone()));
        Ok(declared)
    }
}
