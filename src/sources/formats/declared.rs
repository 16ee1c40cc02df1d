//! Column types that a Kafka Connect schema declares, and how their values are written in JSON.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::object::string;
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::sources::values::parse_decimal;

#[derive(Clone, PartialEq)]
pub struct Declared {
    pub lake: DataType,
    /// Microseconds in one unit of a timestamp that is written as a number.
    micros_per_unit: i64,
}

/// The columns of the rows in an envelope's schema.
pub fn columns(schema: &str) -> Result<Vec<(String, Declared)>> {
    let schema: Value = serde_json::from_str(schema).map_err(Error::data)?;
    let mut parts = schema["fields"].as_array().into_iter().flatten();
    let row = parts.find(|part| part["field"] == "after" || part["field"] == "before");
    let column = |field: &Value| {
        let name = field["field"].as_str().unwrap_or_default();
        let unsupported = || {
            let kind = field["name"].as_str().or(field["type"].as_str()).unwrap_or("nothing");
            Error::data(format!("the column {name} is declared as {kind}, which is not implemented"))
                .help("have the connector leave the column out, or write it as a string")
        };
        Ok((name.to_owned(), declared(field).ok_or_else(unsupported)?))
    };
    row.and_then(|row| row["fields"].as_array()).into_iter().flatten().map(column).collect()
}

fn declared(field: &Value) -> Option<Declared> {
    let logical = field["name"].as_str().and_then(|name| name.rsplit('.').next()).unwrap_or_default();
    let parameter = |name: &str| field["parameters"][name].as_str()?.parse::<u8>().ok().map(i32::from);
    let lake = match (field["type"].as_str()?, logical) {
        ("boolean", _) => DataType::Boolean,
        ("int8", "") => DataType::TinyInt,
        ("int16", "") => DataType::SmallInt,
        ("int32", "" | "Year") => DataType::Int,
        ("int64", "") => DataType::BigInt,
        ("float" | "float32", _) => DataType::Float,
        ("double" | "float64", _) => DataType::Double,
        ("int32", "Date") => DataType::Date,
        ("int64", "Timestamp" | "MicroTimestamp") => DataType::Timestamp,
        ("string", "ZonedTimestamp") => DataType::TimestampTz,
        ("string", _) => DataType::String,
        ("bytes", "Decimal") => {
            DataType::decimal(parameter("connect.decimal.precision").unwrap_or(38), parameter("scale")?)?
        }
        ("bytes", "") => DataType::Bytes,
        _ => return None,
    };
    Some(Declared { lake, micros_per_unit: if logical == "Timestamp" { 1000 } else { 1 } })
}

/// The value of non-null `json` in a column of type `lake`, or `None` if it has none.
pub fn value<'a>(json: &'a str, lake: &DataType, declared: Option<&Declared>) -> Option<Datum<'a>> {
    let base64 = || BASE64_STANDARD.decode(string(json)?.as_bytes()).ok();
    // Connect writes NaN and the infinities as strings.
    let number = json.trim_matches('"');
    Some(match lake {
        DataType::Boolean => Datum::Boolean(json.parse().ok()?),
        DataType::TinyInt | DataType::SmallInt | DataType::Int | DataType::BigInt | DataType::Date => {
            Datum::Integer(json.parse().ok()?)
        }
        DataType::Float => Datum::float(number.parse::<f32>().ok()?),
        DataType::Double => Datum::float(number.parse::<f64>().ok()?),
        DataType::String if json.starts_with('"') => Datum::Text(string(json)?),
        DataType::String => Datum::text(json),
        DataType::Bytes => Datum::bytes(base64()?),
        DataType::Timestamp => Datum::Integer(json.parse::<i64>().ok()?.checked_mul(declared?.micros_per_unit)?),
        DataType::TimestampTz => {
            Datum::Integer(chrono::DateTime::parse_from_rfc3339(&string(json)?).ok()?.timestamp_micros())
        }
        DataType::Decimal { precision, scale } => {
            let unscaled = match json.starts_with('"') {
                true => {
                    let bytes = base64().filter(|bytes| bytes.len() <= 16 && declared.is_some())?;
                    let (first, rest) = bytes.split_first()?;
                    rest.iter().fold(i128::from(*first as i8), |value, byte| value << 8 | i128::from(*byte))
                }
                false => parse_decimal(json.as_bytes(), *scale)?,
            };
            (unscaled.unsigned_abs() < 10u128.pow((*precision).into())).then_some(Datum::Decimal(unscaled))?
        }
        DataType::Array(_) => return None,
    })
}
