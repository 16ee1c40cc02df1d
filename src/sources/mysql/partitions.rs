//! Follows a table's partitions through the statements that change them, and finds the range of rows that each holds.
//!
//! When the binlog shows that a partition was dropped, the catalog no longer has its bounds. So they are part of the
//! table's source schema.

use std::ops::Bound;

use chrono::{NaiveDate, NaiveDateTime, NaiveTime};

use super::names::same_name;
use super::table::MySqlTable;
use crate::changelog::{DataType, Datum, RowRanges, ValueRange};
use crate::sources::mysql_dialect::ColumnType;
use crate::sources::mysql_dialect::sql::{
    Literal, Partition, PartitionChange, PartitionFunction, PartitionValues, Partitioning, TO_DAYS_AT_EPOCH,
};
use crate::sources::values::MICROS_PER_DAY;

/// Returns the partitions after a change, or `None` if they are not known. That includes any change that may have lost
/// rows without naming the partitions that it empties.
pub fn after_change(before: &Partitioning, change: &PartitionChange) -> Option<Partitioning> {
    let mut after = before.clone();
    match change {
        PartitionChange::Add(added) => after.partitions.extend(added.clone()?),
        PartitionChange::Drop(names) => {
            positions(before, names)?;
            after.partitions.retain(|partition| !names.iter().any(|name| same_name(name, &partition.name)));
        }
        PartitionChange::Reorganize(names, new) => {
            // New ranges must cover the old ones. New lists need not, and the server deletes the rows that they omit.
            new.iter().all(|partition| matches!(partition.values, PartitionValues::LessThan(_))).then_some(())?;
            let replaced = positions(before, names)?;
            drop(after.partitions.splice(*replaced.iter().min()?..=*replaced.iter().max()?, new.iter().cloned()));
        }
        PartitionChange::Truncate(_) | PartitionChange::Exchange(..) => {}
    }
    Some(after)
}

/// Returns the ranges of the rows in the named partitions, or `None` if they are not known.
pub fn ranges_of(table: &MySqlTable, names: &[String]) -> Option<RowRanges> {
    let partitioning = table.partitioning.as_ref()?;
    let column = &table.columns[table.position_of(&partitioning.column)?];
    // Other types, such as YEAR, are integers in the lake without being compared as such.
    let is_integer = matches!(column.kind, ColumnType::Integer { .. }) && column.lake_type.is_integer();
    let value = |literal: &Literal| match (literal, partitioning.function) {
        (Literal::Number(number), None) if is_integer => number.parse().ok().map(Datum::Integer),
        (literal, function) => first_time(literal, function, &column.lake_type).map(Datum::Integer),
    };
    let upper = |partition: &Partition| match &partition.values {
        PartitionValues::LessThan(Some(limit)) => value(limit),
        _ => None,
    };
    let mut ranges: Vec<ValueRange> = Vec::new();
    for index in positions(partitioning, names)? {
        let partition = &partitioning.partitions[index];
        match &partition.values {
            PartitionValues::LessThan(limit) => {
                // The first partition also has NULL, and the all-zero date, which is NULL in the lake.
                let lower = match partitioning.partitions[..index].last() {
                    Some(previous) => Bound::Included(upper(previous)?),
                    None => Bound::Unbounded,
                };
                ranges
                    .push((lower, if limit.is_some() { Bound::Excluded(upper(partition)?) } else { Bound::Unbounded }));
            }
            PartitionValues::In(literals) if is_integer => {
                for literal in literals {
                    let listed = if *literal == Literal::Null { Datum::Null } else { value(literal)? };
                    ranges.push((Bound::Included(listed.clone()), Bound::Included(listed)));
                }
            }
            PartitionValues::In(_) => return None,
        }
    }
    Some(RowRanges { column: column.name.clone(), data_type: column.lake_type.clone(), ranges })
}

fn positions(partitioning: &Partitioning, names: &[String]) -> Option<Vec<usize>> {
    let position = |name: &String| partitioning.partitions.iter().position(|known| same_name(&known.name, name));
    names.iter().map(position).collect()
}

/// The earliest date or time for which `function` is not less than `limit`, as a value of `data_type`.
fn first_time(limit: &Literal, function: Option<PartitionFunction>, data_type: &DataType) -> Option<i64> {
    let micros_of = |time: NaiveDateTime| time.and_utc().timestamp_micros();
    let start_of = |day: NaiveDate| micros_of(day.and_time(NaiveTime::MIN));
    let start_of_year = |year: i32| NaiveDate::from_ymd_opt(year, 1, 1).map(start_of);
    let micros = match (limit, function, data_type) {
        (Literal::Number(seconds), Some(PartitionFunction::UnixTimestamp), DataType::TimestampTz) => {
            seconds.parse::<i64>().ok().filter(|seconds| *seconds > 0)?.checked_mul(1_000_000)?
        }
        (_, _, DataType::TimestampTz) => return None,
        (Literal::Number(days), Some(PartitionFunction::ToDays), _) => {
            days.parse::<i64>().ok()?.checked_sub(TO_DAYS_AT_EPOCH)?.checked_mul(MICROS_PER_DAY)?
        }
        (Literal::Number(year), Some(PartitionFunction::Year), _) => start_of_year(year.parse().ok()?)?,
        (Literal::Text(text), None, _) => match text.parse::<NaiveDate>() {
            Ok(day) => start_of(day),
            Err(_) => micros_of(NaiveDateTime::parse_from_str(text, "%Y-%m-%d %H:%M:%S").ok()?),
        },
        _ => return None,
    };
    // The server reads a short year differently, and its calendar differs in the year 0.
    (start_of_year(1000)?..start_of_year(10_000)?).contains(&micros).then_some(())?;
    match data_type {
        DataType::Date if micros % MICROS_PER_DAY == 0 => Some(micros / MICROS_PER_DAY),
        DataType::Timestamp | DataType::TimestampTz => Some(micros),
        _ => None,
    }
}
