//! Finds the ranges of rows that partitions have brought or taken with them, so that only those rows are copied again.

use std::ops::Bound;

use super::pgoutput::Cell;
use super::table::{PostgresTable, RelationStorage, TableColumn};
use super::text_values;
use crate::changelog::{DataType, Datum, RowRanges, ValueRange};

/// The oids of `text` and `varchar`. Other types that are text in the lake can have several spellings of one value.
const TEXT_TYPES: [u32; 2] = [25, 1043];
/// The oids of `smallint`, `integer`, `bigint`, `date`, `timestamp` and `timestamptz`.
const ORDERED_TYPES: [u32; 6] = [21, 23, 20, 1082, 1114, 1184];

/// Whether nothing has happened to a partition that could have changed its rows without a trace in the log.
fn is_unchanged(old: &RelationStorage, new: &RelationStorage) -> bool {
    (old.oid, old.file, old.attached) == (new.oid, new.file, new.attached)
}

/// The partitions of `known` that were dropped, detached, truncated or rewritten since.
pub fn lost<'a>(known: &'a PostgresTable, now: &PostgresTable) -> Vec<&'a RelationStorage> {
    known.storage.iter().filter(|old| !now.storage.iter().any(|new| is_unchanged(old, new))).collect()
}

/// Returns the ranges that cover the `changed` partitions of `known`, under both their old and their present bounds.
/// Returns `None` if a bound is not understood, or if no partition is left that a partial copy would not read.
pub fn changed_ranges(known: &PostgresTable, now: &PostgresTable, changed: &[u32]) -> Option<RowRanges> {
    let is_changed = |storage: &&RelationStorage| changed.contains(&storage.oid);
    // A change of a column's type rewrites the partitions too.
    let is_same_table = (known.oid, &known.columns, known.columns_ever) == (now.oid, &now.columns, now.columns_ever);
    if !is_same_table || now.is_polled || now.storage.iter().all(|storage| is_changed(&storage)) {
        return None;
    }
    ranges_of(now, known.storage.iter().chain(&now.storage).filter(is_changed))
}

/// Whether a logged row of the partition `oid` lies in the `copied` ranges or within the partition's present bounds.
/// If not, the partition had other bounds for a while, which no read of the catalog has seen.
pub fn is_row_covered(table: &PostgresTable, oid: u32, row: &[Cell], copied: &RowRanges) -> bool {
    let cell = table.columns.iter().zip(row).find(|(column, _)| column.name == copied.column);
    let Some((column, Cell::Text(text))) = cell else { return false };
    let Ok(value) = text_values::decode(&column.mapping.lake, text) else { return false };
    let partition = table.storage.iter().find(|storage| storage.oid == oid);
    // The bounds of every changed partition are understood, so one without such bounds has not changed.
    copied.contains(&value)
        || partition.is_some_and(|partition| ranges_of(table, [partition]).is_none_or(|own| own.contains(&value)))
}

fn ranges_of<'a>(
    table: &PostgresTable,
    partitions: impl IntoIterator<Item = &'a RelationStorage>,
) -> Option<RowRanges> {
    let (column, mut ranges) = (table.column(table.partition_column?)?, Vec::new());
    for partition in partitions {
        for range in parse_bound(partition.bound.as_deref()?, column)? {
            if !ranges.contains(&range) {
                ranges.push(range);
            }
        }
    }
    Some(RowRanges { column: column.name.clone(), data_type: column.mapping.lake.clone(), ranges })
}

/// Parses `FOR VALUES FROM (…) TO (…)` or `FOR VALUES IN (…)`, as the server prints them for one column.
fn parse_bound(bound: &str, column: &TableColumn) -> Option<Vec<ValueRange>> {
    let (is_ordered, data_type) = (ORDERED_TYPES.contains(&column.type_oid), &column.mapping.lake);
    if let Some(range) = bound.strip_prefix("FOR VALUES FROM (").filter(|_| is_ordered) {
        let (lower, upper) = range.strip_suffix(')')?.split_once(") TO (")?;
        let value = |text: &str| parse_value(text.trim_matches('\''), data_type);
        let lower = if lower == "MINVALUE" { Bound::Unbounded } else { Bound::Included(value(lower)?) };
        let upper = if upper == "MAXVALUE" { Bound::Unbounded } else { Bound::Excluded(value(upper)?) };
        return Some(vec![(lower, upper)]);
    }
    let is_comparable = is_ordered || TEXT_TYPES.contains(&column.type_oid);
    let list = bound.strip_prefix("FOR VALUES IN (").filter(|_| is_comparable)?.strip_suffix(')')?;
    let range = |text: String| {
        parse_value(&text, data_type).map(|value| (Bound::Included(value.clone()), Bound::Included(value)))
    };
    split_list(list)?.into_iter().map(range).collect()
}

/// Returns the values in a list of literals. NULL is left out, because a column of the key never has it.
fn split_list(mut list: &str) -> Option<Vec<String>> {
    // What a backslash means depends on `standard_conforming_strings`.
    if list.contains('\\') {
        return None;
    }
    let mut values = Vec::new();
    while !list.is_empty() {
        if list.starts_with('\'') {
            // A doubled quote looks like the end of one literal and the start of the next.
            let mut parts = Vec::new();
            while let Some(rest) = list.strip_prefix('\'') {
                let (part, rest) = rest.split_once('\'')?;
                parts.push(part);
                list = rest;
            }
            values.push(parts.join("'"));
        } else {
            let (word, rest) = list.split_at(list.find(',').unwrap_or(list.len()));
            values.extend((word != "NULL").then(|| word.to_owned()));
            list = rest;
        }
        list = if list.is_empty() { list } else { list.strip_prefix(", ")? };
    }
    Some(values)
}

/// The lake stores the infinities in the years 1 and 9999, so only a date between those compares as at the source.
fn parse_value(text: &str, data_type: &DataType) -> Option<Datum<'static>> {
    let is_date = matches!(data_type, DataType::Date | DataType::Timestamp | DataType::TimestampTz);
    let year = text.split('-').next().and_then(|year| year.parse::<u32>().ok()).filter(|_| !text.ends_with("BC"));
    if is_date && !year.is_some_and(|year| (2..9999).contains(&year)) {
        return None;
    }
    text_values::decode(data_type, text.as_bytes()).ok().map(Datum::into_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_split_outside_its_quotes() {
        assert_eq!(split_list("'a, b', NULL, 'it''s', '', 7, 'NULL'").unwrap(), ["a, b", "it's", "", "7", "NULL"]);
        for unclear in ["'a", r"'a\b'", "'a'::text"] {
            assert_eq!(split_list(unclear), None, "{unclear}");
        }
    }

    #[test]
    fn a_date_near_an_infinity_is_no_bound() {
        assert_eq!(parse_value("1970-01-02", &DataType::Date), Some(Datum::Integer(1)));
        for date in ["infinity", "-infinity", "0001-01-01", "9999-12-31", "0044-03-15 BC", "12000-01-01"] {
            assert_eq!(parse_value(date, &DataType::Date), None, "{date}");
        }
    }
}
