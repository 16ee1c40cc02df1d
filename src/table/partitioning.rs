//! A table's partition columns, and the values that they have in a bucket.

use std::cmp::Ordering;

use super::format::{Bucket, ManifestEntry, Stats, binary_row};
use crate::changelog::{DataType, Datum};

pub struct Partitioning {
    /// Indexes into the schema's fields. A table without partitions has none.
    pub columns: Vec<usize>,
    pub types: Vec<DataType>,
}

impl Partitioning {
    /// Decodes the values of the bucket's partition columns. Returns `None` if the stored bytes are damaged.
    pub fn values<'a>(&self, bucket: &'a Bucket) -> Option<Vec<Datum<'a>>> {
        binary_row::fields(&bucket.partition.0, &self.types)
    }

    /// Computes the bounds of the partition values in these entries. Readers use the bounds to skip a manifest. Returns
    /// `None` for a table without partitions.
    pub fn stats(&self, entries: &[ManifestEntry]) -> Option<Stats> {
        if self.columns.is_empty() {
            return None;
        }
        let partitions = Vec::from_iter(entries.iter().filter_map(|entry| self.values(&entry.file().bucket)));
        let non_null =
            |index: usize| partitions.iter().map(move |values| &values[index]).filter(|value| !value.is_null());
        let bound = |order| {
            let more_extreme = |a, b| if Datum::partial_cmp(b, a) == Some(order) { b } else { a };
            binary_row::serialize(&self.types, |index| {
                non_null(index).reduce(more_extreme).cloned().unwrap_or(Datum::Null)
            })
        };
        let nulls = |index| Some((entries.len() - non_null(index).count()) as i64);
        Some(Stats {
            min: bound(Ordering::Less),
            max: bound(Ordering::Greater),
            null_counts: (0..self.columns.len()).map(nulls).collect(),
        })
    }
}
