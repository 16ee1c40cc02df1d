//! Reads Kafka Connect schemas, and decodes the values of the logical types that Connect and Debezium define.

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, Timelike};
use num_bigint::BigInt;
use serde_json::Value;

use super::debezium::ENVELOPE_MEMBERS;
use super::declared::{
    self, Declarations, DeclaredType, DecodedMember, Encoding, SchemaCache, SharedDeclarations, decode_base64,
};
use super::nested_json::{array_of, map_of, row_of};
use super::object::{self, JsonObject, parse_json_string};
use crate::changelog::{DataType, Datum, decode_signed_big_endian};
use crate::error::Result;
use crate::sources::columns::Cell;
use crate::sources::values::calendar_end;

const NANOS_PER_SECOND: i64 = 1_000_000_000;
/// Debezium encodes Postgres's `infinity` and `-infinity` timestamps as several different numbers. The absolute value
/// of each is at least this large.
const INFINITY_THRESHOLD: u64 = 9_223_372_036_825_200_000;
/// The last date that Postgres supports, in days since 1970. Debezium encodes the date `infinity` as a later day. Older
/// Debezium releases send an overflowed number instead.
const LAST_POSTGRES_DAY: i32 = 2_145_042_905;
const OVERFLOWED_INFINITY_DAYS: i32 = -2_147_472_692;
const NEGATIVE_INFINITY_DAYS: i32 = -2_147_472_691;
/// The largest scale that Postgres allows.
const MAX_SCALE: u32 = 16_383;

/// The logical types whose values are not written as plain JSON.
#[derive(Clone)]
pub enum LogicalType {
    /// The value is either the unscaled integer as big-endian bytes in base64, or a JSON number.
    Decimal {
        scale: i32,
    },
    /// An object with the unscaled value and its scale.
    VariableScaleDecimal,
    Date,
    Timestamp {
        micros_per_unit: i64,
    },
    /// The value is stored as text, because the lake's timestamps have at most microsecond precision.
    NanoTimestamp,
    Time {
        nanos_per_unit: i64,
    },
    Iso8601,
    /// The value is a bit string as little-endian bytes, with trailing zero bytes omitted.
    Bits {
        length: usize,
    },
}

/// Returns the columns that a schema declares. The schema is parsed only if no recent message had the same one.
pub fn read_schema(json: &str, schemas: &mut SchemaCache) -> Result<SharedDeclarations> {
    schemas.get_or_parse(json, |json| Ok(declarations(&object::parse(json, "schema")?)))
}

/// Returns the columns that `schema` declares, whether it describes a Debezium envelope or a plain row. Returns `None`
/// if the schema describes no rows, or if the envelope holds documents instead of rows.
pub fn declarations(schema: &Value) -> Option<Declarations> {
    let parts = schema["fields"].as_array()?;
    let part = |name: &str| parts.iter().find(|part| part["field"] == name);
    let columns_of = |name: &str| part(name)?["fields"].as_array();
    let rows = columns_of("after").or_else(|| columns_of("before"));
    let is_of_envelope = |part: &Value| part["field"].as_str().is_some_and(|name| ENVELOPE_MEMBERS.contains(&name));
    let is_envelope = (part("op").is_some() && columns_of("source").is_some())
        || (rows.is_some() && parts.iter().all(is_of_envelope));
    let column = |field: &Value| Some((field["field"].as_str()?.to_owned(), declared_type_of(field)));
    let columns = if is_envelope { rows? } else { parts }.iter().filter_map(column).collect();
    Some(Declarations { columns, is_plain_row: !is_envelope })
}

/// Returns the lake type and the encoding of one field. An unknown logical type is treated as its underlying type.
fn declared_type_of(field: &Value) -> DeclaredType {
    let name = field["name"].as_str().and_then(|name| name.rsplit('.').next()).unwrap_or_default();
    let parameter = |name: &str| {
        let value = &field["parameters"][name];
        value.as_str().map_or_else(|| value.as_i64()?.try_into().ok(), |text| text.parse::<i16>().ok()).map(i32::from)
    };
    let (lake_type, logical) = match (field["type"].as_str().unwrap_or_default(), name) {
        ("bytes", "Decimal") if let Some(scale) = parameter("scale") => {
            let lake_type = DataType::decimal(parameter("connect.decimal.precision").unwrap_or(38), scale);
            (lake_type.unwrap_or(DataType::String), LogicalType::Decimal { scale })
        }
        ("bytes", "Bits") => {
            (DataType::Bytes, LogicalType::Bits { length: parameter("length").unwrap_or(0).max(0) as usize })
        }
        ("struct", "VariableScaleDecimal") => (declared::ANY_DECIMAL, LogicalType::VariableScaleDecimal),
        ("int32", "Date") => (DataType::Date, LogicalType::Date),
        ("int64", "Timestamp") => (DataType::Timestamp, LogicalType::Timestamp { micros_per_unit: 1000 }),
        ("int64", "MicroTimestamp") => (DataType::Timestamp, LogicalType::Timestamp { micros_per_unit: 1 }),
        ("int64", "NanoTimestamp") => (DataType::String, LogicalType::NanoTimestamp),
        ("int32", "Time") => (DataType::String, LogicalType::Time { nanos_per_unit: 1_000_000 }),
        ("int64", "MicroTime") => (DataType::String, LogicalType::Time { nanos_per_unit: 1000 }),
        ("int64", "NanoTime") => (DataType::String, LogicalType::Time { nanos_per_unit: 1 }),
        ("string", "ZonedTimestamp") => (DataType::TimestampTz, LogicalType::Iso8601),
        ("string", "IsoTimestamp") => (DataType::Timestamp, LogicalType::Iso8601),
        ("string", "IsoDate") => (DataType::Date, LogicalType::Iso8601),
        ("array", _) => return array_of(element_type_of(&field["items"])),
        ("map", _) => return map_of(element_type_of(&field["keys"]), element_type_of(&field["values"])),
        ("struct", _) => {
            let member = |member: &Value| Some((member["field"].as_str()?.to_owned(), element_type_of(member)));
            return row_of(field["fields"].as_array().into_iter().flatten().filter_map(member).collect());
        }
        (underlying, _) => return DeclaredType::plain(plain_type(underlying)),
    };
    DeclaredType { lake_type, encoding: Encoding::Connect(logical) }
}

/// Returns the type of a value inside a nested one. Such a type does not widen to fit later values, so a decimal of
/// variable scale is stored as text.
pub fn element_type_of(field: &Value) -> DeclaredType {
    let mut element = declared_type_of(field);
    if matches!(element.encoding, Encoding::Connect(LogicalType::VariableScaleDecimal)) {
        element.lake_type = DataType::String;
    }
    element
}

/// Whether a record that has the fields for which `has` is true is Debezium's envelope.
pub fn is_envelope(has: impl Fn(&str) -> bool) -> bool {
    ["op", "source", "after"].into_iter().all(&has) && (has("before") || has("ts_ms"))
}

fn plain_type(underlying: &str) -> DataType {
    match underlying {
        "boolean" => DataType::Boolean,
        "int8" => DataType::TinyInt,
        "int16" => DataType::SmallInt,
        "int32" => DataType::Int,
        "int64" => DataType::BigInt,
        "float" | "float32" => DataType::Float,
        "double" | "float64" => DataType::Double,
        "bytes" => DataType::Bytes,
        _ => DataType::String,
    }
}

impl LogicalType {
    pub fn decode_value<'a>(&'a self, lake: &'a DataType, json: &'a str) -> Option<DecodedMember<'a>> {
        Some(DecodedMember::Cell(match self {
            Self::Decimal { .. } if !json.starts_with('"') => return declared::decode_plain(json, lake),
            Self::Decimal { scale } => {
                let bytes = decode_base64(json)?;
                let unscaled = decode_signed_big_endian(&bytes)
                    .and_then(|unscaled| unscaled.checked_mul(10i128.checked_pow((-scale).max(0) as u32)?));
                unscaled
                    .and_then(|unscaled| declared::decimal_cell(unscaled, lake))
                    .or_else(|| decode_unbounded_decimal(&bytes, *scale, lake))?
            }
            Self::VariableScaleDecimal => {
                let parts = JsonObject::parse(json).ok()?;
                decode_unbounded_decimal(&decode_base64(parts.get("value")?)?, parts.get("scale")?.parse().ok()?, lake)?
            }
            Self::Date => match json.parse::<i32>().ok()? {
                NEGATIVE_INFINITY_DAYS => Cell::new(calendar_end(true, lake), lake),
                days if days > LAST_POSTGRES_DAY || days == OVERFLOWED_INFINITY_DAYS => {
                    Cell::new(calendar_end(false, lake), lake)
                }
                days => Cell::new(Datum::Integer(days.into()), lake),
            },
            Self::Timestamp { micros_per_unit } => match json.parse::<i64>().ok()? {
                endless if endless.unsigned_abs() >= INFINITY_THRESHOLD => {
                    Cell::new(calendar_end(endless < 0, lake), lake)
                }
                units => Cell::new(Datum::Integer(units.checked_mul(*micros_per_unit)?), lake),
            },
            Self::NanoTimestamp => {
                Cell::text(format!("{:?}", DateTime::from_timestamp_nanos(json.parse().ok()?).naive_utc()))
            }
            Self::Time { nanos_per_unit } => {
                Cell::text(time_text(json.parse::<i64>().ok()?.checked_mul(*nanos_per_unit)?))
            }
            Self::Iso8601 => return parse_iso_8601(json, lake),
            Self::Bits { length } => {
                let mut bytes = decode_base64(json)?;
                bytes.resize(bytes.len().max(length.div_ceil(8)), 0);
                bytes.reverse();
                Cell::new(Datum::bytes(bytes), lake)
            }
        }))
    }
}

/// Decodes a decimal that does not match its column's declared type. The cell gets a type that fits the value. If the
/// column is a text column, the cell is text.
fn decode_unbounded_decimal<'a>(unscaled: &[u8], scale: i32, lake: &DataType) -> Option<Cell<'a>> {
    let text = decimal_text(unscaled, scale)?;
    Some(if *lake == DataType::String { Cell::text(text) } else { Cell::decimal(text) })
}

pub fn decimal_text(unscaled: &[u8], scale: i32) -> Option<String> {
    let places = Some(scale.unsigned_abs()).filter(|places| *places <= MAX_SCALE && !unscaled.is_empty())? as usize;
    let number = BigInt::from_signed_bytes_be(unscaled);
    let (sign, digits) = (if number < BigInt::ZERO { "-" } else { "" }, number.magnitude().to_string());
    if scale <= 0 {
        return Some(format!("{sign}{digits}{}", "0".repeat(if digits == "0" { 0 } else { places })));
    }
    let digits = format!("{digits:0>0$}", places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    Some(format!("{sign}{whole}.{fraction}"))
}

/// Formats a time of day. A MySQL TIME value can be negative, or longer than a day.
pub fn time_text(nanos: i64) -> String {
    let (seconds, fraction) = ((nanos / NANOS_PER_SECOND).abs(), (nanos % NANOS_PER_SECOND).abs());
    let sign = if nanos < 0 { "-" } else { "" };
    let text = format!("{sign}{:02}:{:02}:{:02}.{fraction:09}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Parses a date or a timestamp. A timestamp that is more precise than a microsecond stays text.
pub fn parse_iso_8601<'a>(json: &'a str, lake: &'a DataType) -> Option<DecodedMember<'a>> {
    let text = parse_json_string(json)?;
    let (time, local) = (
        |time: NaiveDateTime| (time.and_utc().timestamp_micros(), time.nanosecond() % 1000),
        text.trim_end_matches('Z'),
    );
    let (value, extra_nanos) = match lake {
        _ if text.trim_start_matches(['+', '-']) == "infinity" => {
            return Some(DecodedMember::Cell(Cell::new(calendar_end(text.starts_with('-'), lake), lake)));
        }
        DataType::Date => (local.parse::<NaiveDate>().ok()?.to_epoch_days().into(), 0),
        DataType::Timestamp => time(local.parse().ok()?),
        _ => time(text.parse::<DateTime<FixedOffset>>().ok()?.naive_utc()),
    };
    Some(DecodedMember::Cell(if extra_nanos == 0 { Cell::new(Datum::Integer(value), lake) } else { Cell::text(text) }))
}
