//! Formats a file's partition values and statistics for the Delta log.

use std::collections::BTreeMap;

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::actions::PartitionValues;
use super::names;
use crate::changelog::{DataType, Datum, value_to_text};
use crate::error::{Error, Result};
use crate::table::Layout;
use crate::table::format::DataFile;
use crate::table::views::state::ViewState;
use crate::table::views::statistics::column_bounds;

/// Partition values that at least one reader interprets as NULL.
const NULL_SPELLINGS: [&str; 3] = ["", "NULL", "__HIVE_DEFAULT_PARTITION__"];

/// Whether the log can represent the partition values of all files. Readers take a partition column's value from the
/// log, not from the file. So if any value cannot be represented, the view is unpartitioned, and readers skip files by
/// their statistics.
pub fn can_represent_partitions(state: &ViewState) -> Result<bool> {
    let layout = state.layout;
    if layout.partitioning.columns.is_empty() || layout.partitioning.columns.len() == layout.schema.fields.len() {
        return Ok(false);
    }
    let distinct = BTreeMap::from_iter(state.files.values().map(|file| (&file.bucket.partition, file)));
    distinct.values().try_fold(true, |all, file| Ok(all && partition_values(layout, file)?.is_some()))
}

/// Returns the partition values of a file, or `None` if the log cannot represent one of them.
pub fn partition_values(layout: &Layout, file: &DataFile) -> Result<Option<PartitionValues>> {
    let names = names::column_names(&layout.schema);
    let formatted = |(value, index): (Datum, &usize)| {
        let (field, name) = (&layout.schema.fields[*index], names[*index].clone());
        let text = match (&value, &field.data_type) {
            (Datum::Null, _) => return Some((name, None)),
            // ClickHouse reads a wrong value from the partition of a decimal that does not fit in 64 bits.
            (_, DataType::Decimal { precision: 19.., .. }) => return None,
            (Datum::Integer(days), DataType::Date) => format_date(*days)?,
            (Datum::Integer(micros), DataType::Timestamp) => to_date_time(*micros)?.format("%F %T%.6f").to_string(),
            (Datum::Integer(micros), DataType::TimestampTz) => to_date_time(*micros)?.format("%FT%T%.6fZ").to_string(),
            (value, data_type) => value_to_text(value, data_type),
        };
        NULL_SPELLINGS.iter().all(|null| !text.eq_ignore_ascii_case(null)).then_some((name, Some(text)))
    };
    Ok(layout.partition_values(&file.bucket)?.into_iter().zip(&layout.partitioning.columns).map(formatted).collect())
}

fn has_four_digit_year(date: &impl Datelike) -> bool {
    (1..=9999).contains(&date.year())
}

fn format_date(days: i64) -> Option<String> {
    NaiveDate::from_epoch_days(days.try_into().ok()?).filter(has_four_digit_year).map(|date| date.to_string())
}

fn to_date_time(micros: i64) -> Option<NaiveDateTime> {
    DateTime::from_timestamp_micros(micros).map(|time| time.naive_utc()).filter(has_four_digit_year)
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Statistics<'a> {
    num_records: i64,
    min_values: BTreeMap<&'a str, Box<RawValue>>,
    max_values: BTreeMap<&'a str, Box<RawValue>>,
    null_count: BTreeMap<&'a str, i64>,
    tight_bounds: bool,
}

pub fn statistics(layout: &Layout, file: &DataFile) -> Result<String> {
    let names = names::column_names(&layout.schema);
    let mut statistics =
        Statistics { num_records: file.rows, tight_bounds: file.deletion_vector.is_none(), ..Statistics::default() };
    for column in column_bounds(layout, file)? {
        let (name, data_type) = (names[column.index].as_str(), &column.field.data_type);
        statistics.null_count.extend(column.nulls.map(|nulls| (name, nulls)));
        if let Some((min, max)) = format_bound(&column.min, data_type, 0).zip(format_bound(&column.max, data_type, 999))
        {
            statistics.min_values.insert(name, min);
            statistics.max_values.insert(name, max);
        }
    }
    serde_json::to_string(&statistics).map_err(Error::internal)
}

/// Formats a minimum or a maximum as JSON. Delta's statistics have millisecond precision, so a timestamp is truncated
/// to milliseconds after `margin` microseconds have been added.
fn format_bound(value: &Datum, data_type: &DataType, margin: i64) -> Option<Box<RawValue>> {
    let json = match (value, data_type) {
        (Datum::Integer(days), DataType::Date) => to_raw_value(&format_date(*days)?),
        (Datum::Integer(micros), DataType::Timestamp | DataType::TimestampTz) => {
            let format = if *data_type == DataType::Timestamp { "%FT%T%.3f" } else { "%FT%T%.3fZ" };
            to_raw_value(&to_date_time(micros.checked_add(margin)?)?.format(format).to_string())
        }
        (Datum::Integer(_) | Datum::Decimal(_), _) => RawValue::from_string(value_to_text(value, data_type)),
        (Datum::Float(number), _) if number.0.is_finite() => to_raw_value(&number.0),
        (Datum::Text(text), _) => to_raw_value(text),
        _ => return None,
    };
    json.ok()
}
