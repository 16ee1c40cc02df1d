//! Conditions that let a scan skip partitions, buckets, files, row groups and pages. They never drop single rows.

use std::collections::BTreeSet;

use crate::changelog::Datum;
use crate::error::Result;
use crate::table::format::{Bucket, DataFile, Field, Schema, Stats, binary_row, bloom, fixed_bucket};
use crate::table::{BucketMode, Layout};

/// Past this many combinations of key values, hashing them costs more than it saves.
const MAX_KEY_COMBINATIONS: usize = 10_000;

/// A condition on one column. Its values have the column's type and are not NULL.
#[derive(Clone, Debug)]
pub enum Condition {
    AtLeast(Datum<'static>),
    AtMost(Datum<'static>),
    /// The column has one of these values, which are in ascending order.
    OneOf(Vec<Datum<'static>>),
}

impl Condition {
    pub fn one_of(mut values: Vec<Datum<'static>>) -> Self {
        values.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
        values.dedup();
        Self::OneOf(values)
    }

    /// Returns conditions that all of these values meet. The result lists the values if there are at most `max_listed`,
    /// and is their range otherwise.
    pub fn covering<'a>(values: impl ExactSizeIterator<Item = Datum<'a>> + Clone, max_listed: usize) -> Vec<Self> {
        if values.len() <= max_listed {
            return vec![Self::one_of(values.map(Datum::into_owned).collect())];
        }
        let lower_bound =
            values.clone().reduce(|a, b| if b < a { b } else { a }).map(|value| Self::AtLeast(value.into_owned()));
        lower_bound
            .into_iter()
            .chain(values.reduce(|a, b| if b > a { b } else { a }).map(|value| Self::AtMost(value.into_owned())))
            .collect()
    }

    fn may_match(&self, min: &Datum, max: &Datum) -> bool {
        match self {
            _ if min.is_null() || max.is_null() => true,
            Self::AtLeast(bound) => max >= bound,
            Self::AtMost(bound) => min <= bound,
            Self::OneOf(values) => {
                values.get(values.partition_point(|value| value < min)).is_some_and(|value| value <= max)
            }
        }
    }
}

/// A conjunction of conditions. Each condition is paired with the index of its column in the schema.
#[derive(Clone, Debug, Default)]
pub struct Filter(pub Vec<(usize, Condition)>);

impl Filter {
    pub(super) fn restricts(&self, column: usize) -> bool {
        self.0.iter().any(|(restricted, _)| *restricted == column)
    }

    pub(super) fn may_match(&self, column: usize, min: &Datum, max: &Datum) -> bool {
        self.0.iter().all(|(restricted, condition)| *restricted != column || condition.may_match(min, max))
    }

    /// Returns the buckets that can hold matching rows, if the conditions list the values of every bucket key column.
    pub(super) fn buckets(&self, layout: &Layout) -> Option<BTreeSet<i32>> {
        let BucketMode::Fixed(count) = layout.bucket_mode else { return None };
        let mut keys = vec![Vec::new()];
        for column in &layout.bucket_key {
            let values = self.0.iter().find_map(|(restricted, condition)| match condition {
                Condition::OneOf(values) if restricted == column => Some(values),
                _ => None,
            })?;
            if keys.len() * values.len() > MAX_KEY_COMBINATIONS {
                return None;
            }
            keys = keys.iter().flat_map(|key| values.iter().map(move |value| [key, &[value][..]].concat())).collect();
        }
        Some(
            keys.iter()
                .map(|key| fixed_bucket(layout.bucket_hash(&mut Vec::new(), |part| key[part].clone()), count))
                .collect(),
        )
    }

    pub(super) fn may_match_partition(&self, layout: &Layout, bucket: &Bucket) -> Result<bool> {
        let values = layout.partition_values(bucket)?;
        Ok(layout.partitioning.columns.iter().zip(&values).all(|(column, value)| {
            !self.restricts(*column) || (!value.is_null() && self.may_match(*column, value, value))
        }))
    }

    /// Whether the file may have a matching key. A file that has none can be skipped, whatever the other files hold.
    pub(super) fn may_match_keys(&self, layout: &Layout, file: &DataFile) -> bool {
        let mut parts = layout.trimmed_key.iter().zip(&layout.key_types).enumerate();
        parts.all(|(part, (&column, data_type))| self.may_match_stats(column, &file.key_stats, part, data_type))
    }

    /// Whether the file may have a matching row, by its statistics. A file that has none may still hold the newer
    /// version of a row that matches in another file.
    pub(in crate::table) fn may_match_values(&self, layout: &Layout, file: &DataFile) -> Result<bool> {
        let stored = layout.schema_of(file)?;
        Ok(self.0.iter().all(|(column, _)| {
            let field = stored_field(layout, stored, *column);
            field
                .and_then(|field| file.stats_index(stored, field))
                .zip(field)
                .is_none_or(|(index, field)| self.may_match_stats(*column, &file.value_stats, index, &field.data_type))
        }))
    }

    /// Like [`may_match_values`](Self::may_match_values), but by the file's bloom filters.
    pub(super) async fn may_match_index(&self, layout: &Layout, file: &DataFile) -> Result<bool> {
        let stored = layout.schema_of(file)?;
        let listed = Vec::from_iter(self.0.iter().filter_map(|(column, condition)| match condition {
            Condition::OneOf(values) => {
                Some((stored_field(layout, stored, *column).filter(|field| bloom::supports(&field.data_type))?, values))
            }
            _ => None,
        }));
        let index = match (&file.embedded_index, file.extra_files.iter().find(|name| name.ends_with(".index"))) {
            _ if listed.is_empty() => return Ok(true),
            (Some(embedded), _) => embedded.clone().into(),
            (None, Some(name)) => layout.folder_of(file)?.read(name).await?.unwrap_or_default(),
            (None, None) => return Ok(true),
        };
        Ok(listed.into_iter().all(|(field, values)| {
            let holds = |filter| {
                values.iter().any(|value| {
                    bloom::hash(value, &field.data_type).is_none_or(|hash| bloom::may_contain(filter, hash))
                })
            };
            bloom::find_filter(&index, &field.name).is_none_or(holds)
        }))
    }

    fn may_match_stats(&self, column: usize, stats: &Stats, index: usize, kind: &crate::changelog::DataType) -> bool {
        let bound = |row| binary_row::field(row, index, kind).unwrap_or(Datum::Null);
        self.may_match(column, &bound(&stats.min), &bound(&stats.max))
    }
}

/// Finds a column in the schema of a file. Returns `None` if the column was added or widened after the file was
/// written.
fn stored_field<'a>(layout: &Layout, stored: &'a Schema, column: usize) -> Option<&'a Field> {
    let wanted = &layout.schema.fields[column];
    stored.fields.iter().find(|field| field.id == wanted.id && field.data_type == wanted.data_type)
}
