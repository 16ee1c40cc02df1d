//! Conditions that let a scan skip buckets, files and row groups. They never drop single rows.

use std::collections::BTreeSet;

use crate::changelog::Datum;
use crate::error::Result;
use crate::table::Layout;
use crate::table::format::{Bucket, DataFile, Stats, binary_row};

/// Past this many combinations of key values, hashing them costs more than it saves.
const MOST_KEYS: usize = 10_000;

/// Values have the column's type and are not NULL.
#[derive(Clone, Debug)]
pub enum Condition {
    AtLeast(Datum<'static>),
    AtMost(Datum<'static>),
    /// In ascending order.
    OneOf(Vec<Datum<'static>>),
}

impl Condition {
    pub fn one_of(mut values: Vec<Datum<'static>>) -> Self {
        values.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
        values.dedup();
        Self::OneOf(values)
    }

    fn may_match(&self, min: &Datum, max: &Datum) -> bool {
        match self {
            _ if min.is_null() || max.is_null() => true,
            Self::AtLeast(bound) => max >= bound,
            Self::AtMost(bound) => min <= bound,
            Self::OneOf(values) => values.get(values.partition_point(|it| it < min)).is_some_and(|it| it <= max),
        }
    }
}

/// Conditions that all hold, each on a column given by its index in the schema.
#[derive(Clone, Debug, Default)]
pub struct Filter(pub Vec<(usize, Condition)>);

impl Filter {
    pub(super) fn restricts(&self, column: usize) -> bool {
        self.0.iter().any(|(restricted, _)| *restricted == column)
    }

    pub(super) fn may_match(&self, column: usize, min: &Datum, max: &Datum) -> bool {
        self.0.iter().all(|(restricted, condition)| *restricted != column || condition.may_match(min, max))
    }

    /// The only buckets that can match, if the conditions name whole keys.
    pub(super) fn buckets(&self, layout: &Layout) -> Option<BTreeSet<Bucket>> {
        layout.key.first()?;
        let mut keys = vec![Vec::new()];
        for column in &layout.key {
            let values = self.0.iter().find_map(|(restricted, condition)| match condition {
                Condition::OneOf(values) if restricted == column => Some(values),
                _ => None,
            })?;
            if keys.len() * values.len() > MOST_KEYS {
                return None;
            }
            keys = keys.iter().flat_map(|key| values.iter().map(move |value| [key, &[value][..]].concat())).collect();
        }
        Some(keys.iter().map(|key| layout.bucket_of(&mut Vec::new(), |part| key[part].clone())).collect())
    }

    /// A file that fails this can be skipped by itself.
    pub(super) fn may_match_keys(&self, layout: &Layout, file: &DataFile) -> bool {
        let mut parts = layout.key.iter().zip(&layout.key_types).enumerate();
        parts.all(|(part, (&column, data_type))| self.may_match_stats(column, &file.key_stats, part, data_type))
    }

    /// A file that fails this may still hold the newer version of a row that matches in another file.
    pub(in crate::table) fn may_match_values(&self, layout: &Layout, file: &DataFile) -> Result<bool> {
        let stored = &layout.schema_of(file)?.fields;
        Ok(file.value_stats_columns.is_some()
            || self.0.iter().all(|(column, _)| {
                let wanted = &layout.schema.fields[*column];
                let index = stored.iter().position(|it| it.id == wanted.id && it.data_type == wanted.data_type);
                index.is_none_or(|index| self.may_match_stats(*column, &file.value_stats, index, &wanted.data_type))
            }))
    }

    fn may_match_stats(&self, column: usize, stats: &Stats, index: usize, kind: &crate::changelog::DataType) -> bool {
        let bound = |row| binary_row::field(row, index, kind).unwrap_or(Datum::Null);
        self.may_match(column, &bound(&stats.min), &bound(&stats.max))
    }
}
