//! Converts a column to another type, and fails if that would change a value. Text is parsed as the target type, or as
//! JSON if the target type is nested.

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, Timelike};
use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::{ColumnBuilder, DataType, Datum, MAX_EXACT_DOUBLE_INTEGER, array_to_text, parse_scientific, value_to_text};
use crate::error::{Error, Result};

pub fn convert(array: &ArrayRef, from: &DataType, to: &DataType) -> Result<ArrayRef> {
    if from == to {
        return Ok(array.clone());
    } else if array.null_count() == array.len() {
        return Ok(new_null_array(&to.to_arrow(), array.len()));
    } else if *to == DataType::String {
        return Ok(array_to_text(array, from));
    } else if (from.widens_to(to) || (from.is_integer() && to.is_integer()) || is_millis_to_micros(from, to))
        && let Ok(cast) =
            cast_with_options(array, &to.to_arrow(), &CastOptions { safe: false, ..CastOptions::default() })
    {
        return Ok(cast);
    }
    let mut builder = ColumnBuilder::new(to, array.len(), 0);
    for value in (0..array.len()).map(|row| Datum::at_nested(array, row)) {
        if convert_value(&value, from, to).is_none_or(|converted| builder.push(&converted).is_err()) {
            return Err(Error::data(format!("{to} cannot hold `{:.80}`", value_to_text(&value, from))));
        }
    }
    builder.finish()
}

fn is_millis_to_micros(from: &DataType, to: &DataType) -> bool {
    let in_micros = |zoned| if zoned { DataType::TimestampTz } else { DataType::Timestamp };
    matches!(from, DataType::CoarseTimestamp { zoned } if in_micros(*zoned) == *to)
}

/// Converts one value. Returns `None` if that would change it. The members of rows are matched by name.
pub fn convert_value<'a>(value: &Datum<'a>, from: &DataType, to: &DataType) -> Option<Datum<'a>> {
    match (value, from, to) {
        (Datum::Null, ..) => Some(Datum::Null),
        _ if from == to => Some(value.clone()),
        (Datum::Boolean(value), ..) if to.is_integer() => Some(Datum::Integer((*value).into())),
        _ if from.is_timestamp() && to.is_timestamp() => Some(value.clone()),
        // Without a schema, Debezium's dates arrive as integers that count days.
        (_, _, DataType::Date) if from.is_integer() => Some(value.clone()),
        (Datum::List(items), DataType::Array(from), DataType::Array(to)) => {
            items.iter().map(|item| convert_value(item, from, to)).collect::<Option<_>>().map(Datum::List)
        }
        (Datum::List(entries), DataType::Map(from), DataType::Map(to)) => {
            let entry = |entry: &Datum<'a>| {
                let parts = entry.items().iter().zip(from.iter().zip(to.iter()));
                parts.map(|(part, (from, to))| convert_value(part, from, to)).collect::<Option<_>>().map(Datum::List)
            };
            entries.iter().map(entry).collect::<Option<_>>().map(Datum::List)
        }
        (Datum::List(values), DataType::Row(from), DataType::Row(to)) => {
            let mut converted = vec![Datum::Null; to.len()];
            for (value, member) in values.iter().zip(from) {
                let index = to.iter().position(|other| other.name == member.name)?;
                converted[index] = convert_value(value, &member.data_type, &to[index].data_type)?;
            }
            Some(Datum::List(converted))
        }
        _ => parse(&value_to_text(value, from), to),
    }
}

fn parse(text: &str, to: &DataType) -> Option<Datum<'static>> {
    let micros =
        |time: NaiveDateTime| time.nanosecond().is_multiple_of(1000).then(|| time.and_utc().timestamp_micros());
    let wall_clock =
        || text.replacen(' ', "T", 1).parse().ok().or_else(|| Some(text.parse::<NaiveDate>().ok()?.into()));
    Some(match to {
        DataType::Boolean => Datum::Boolean(text.parse().ok()?),
        DataType::TinyInt | DataType::SmallInt | DataType::Int | DataType::BigInt => {
            Datum::Integer(parse_scientific(text, 0)?.try_into().ok()?)
        }
        DataType::Float => Datum::float(text.parse::<f32>().ok()?),
        DataType::Double
            if text.parse::<i64>().is_ok_and(|number| number.unsigned_abs() > MAX_EXACT_DOUBLE_INTEGER) =>
        {
            return None;
        }
        DataType::Double => Datum::float(text.parse::<f64>().ok()?),
        DataType::Decimal { precision, scale } => Datum::Decimal(
            parse_scientific(text, *scale)
                .filter(|unscaled| unscaled.unsigned_abs() < 10u128.pow((*precision).into()))?,
        ),
        DataType::String => Datum::text(text.to_owned()),
        DataType::Bytes => Datum::bytes(BASE64_STANDARD.decode(text).ok()?),
        DataType::Date => Datum::Integer(text.parse::<NaiveDate>().ok()?.to_epoch_days().into()),
        DataType::Time => {
            let time = text.parse::<NaiveTime>().ok().filter(|time| time.nanosecond().is_multiple_of(1_000_000))?;
            Datum::Integer((time - NaiveTime::MIN).num_milliseconds())
        }
        DataType::Timestamp | DataType::CoarseTimestamp { zoned: false } => Datum::Integer(micros(wall_clock()?)?),
        DataType::TimestampTz | DataType::CoarseTimestamp { zoned: true } => {
            Datum::Integer(micros(text.parse::<DateTime<FixedOffset>>().ok()?.naive_utc())?)
        }
        DataType::Array(element) => match serde_json::from_str::<Vec<&RawValue>>(text) {
            Ok(items) => {
                Datum::List(items.iter().map(|item| parse_json_value(item.get(), element)).collect::<Option<_>>()?)
            }
            // Text that is not an array becomes an array of one element, so that the aggregate function `collect`
            // accepts plain values.
            Err(_) if !text.starts_with('[') => Datum::List(vec![parse(text, element)?]),
            Err(_) => return None,
        },
        DataType::Map(parts) => {
            let entry = |(key, value): (String, &RawValue)| {
                Some(Datum::List(vec![parse(&key, &parts[0])?, parse_json_value(value.get(), &parts[1])?]))
            };
            Datum::List(parse_json_object(text)?.into_iter().map(entry).collect::<Option<_>>()?)
        }
        DataType::Row(columns) => {
            let mut json_members = parse_json_object(text)?;
            let values = columns.iter().map(|column| {
                json_members
                    .swap_remove(&column.name)
                    .map_or(Some(Datum::Null), |json| parse_json_value(json.get(), &column.data_type))
            });
            Datum::List(values.collect::<Option<_>>().filter(|_| json_members.is_empty())?)
        }
    })
}

fn parse_json_object(json: &str) -> Option<IndexMap<String, &RawValue>> {
    serde_json::from_str(json).ok()
}

/// Parses what `write_json` has written. Integers are not checked against the range of their type.
pub fn parse_json_value(json: &str, to: &DataType) -> Option<Datum<'static>> {
    match json {
        "null" => Some(Datum::Null),
        quoted if quoted.starts_with('"') => parse(&serde_json::from_str::<String>(quoted).ok()?, to),
        other => parse(other, to),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::changelog::constant_array;

    fn round_trip(text: &str, to: &str) -> Option<String> {
        let (to, array) = (to.parse().unwrap(), constant_array(&Datum::text(text), &DataType::String, 1).unwrap());
        Some(value_to_text(&Datum::at_nested(&convert(&array, &DataType::String, &to).ok()?, 0), &to))
    }

    #[test]
    fn a_value_is_kept_exactly_or_refused() {
        for (text, to) in [
            ("-12.50", "decimal(4,2)"),
            ("2024-02-29T01:02:03.004", "TIMESTAMP(3)"),
            ("23:59:59.999", "TIME"),
            (r#"{"a":[1,null],"b":null}"#, "MAP<STRING, ARRAY<INT>>"),
            (r#"[{"n":12345678901234567890.5,"d":"2020-01-01"}]"#, "ARRAY<ROW<n DECIMAL(21, 1), d DATE>>"),
        ] {
            assert_eq!(round_trip(text, to).as_deref(), Some(text));
        }
        for (text, to) in [
            ("128", "TINYINT"),
            ("1.5", "INT"),
            ("0.125", "DECIMAL(9,2)"),
            ("100", "DECIMAL(4,2)"),
            ("9007199254740993", "DOUBLE"),
            ("2024-02-29T01:02:03.0045", "TIMESTAMP(3)"),
            (r#"{"a":1,"unknown":2}"#, "ROW<a INT>"),
            ("[1,", "ARRAY<STRING>"),
        ] {
            assert_eq!(round_trip(text, to), None, "{text} as {to}");
        }
    }
}
