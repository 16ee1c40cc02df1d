//! A table's partition columns, and the values that they have in a bucket.

use std::cmp::Ordering;

use super::format::{Bucket, Entry, Stats, binary_row};
use crate::changelog::{DataType, Datum};

pub struct Partitioning {
    /// Indexes into the schema's fields. A table without partitions has none.
    pub columns: Vec<usize>,
    pub types: Vec<DataType>,
}

impl Partitioning {
    /// `None` if the bucket's partition is damaged.
    pub fn values<'a>(&self, bucket: &'a Bucket) -> Option<Vec<Datum<'a>>> {
        binary_row::fields(&bucket.partition.0, &self.types)
    }

    /// The range of the partitions in these entries, by which readers skip a manifest. `None` without partitions.
    pub fn stats(&self, entries: &[Entry]) -> Option<Stats> {
        if self.columns.is_empty() {
            return None;
        }
        let partitions = Vec::from_iter(entries.iter().filter_map(|entry| self.values(&entry.file().bucket)));
        let known = |index: usize| partitions.iter().map(move |values| &values[index]).filter(|value| !value.is_null());
        let bound = |order| {
            let further = |a, b| if Datum::partial_cmp(b, a) == Some(order) { b } else { a };
            binary_row::serialize(&self.types, |index| known(index).reduce(further).cloned().unwrap_or(Datum::Null))
        };
        let nulls = |index| Some((entries.len() - known(index).count()) as i64);
        Some(Stats {
            min: bound(Ordering::Less),
            max: bound(Ordering::Greater),
            null_counts: (0..self.columns.len()).map(nulls).collect(),
        })
    }
}
