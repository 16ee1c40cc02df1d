//! Finds each row's partition and bucket.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::{FlushContext, SequencedBatch, cross_partition, dynamic};
use crate::changelog::Datum;
use crate::error::{Error, Result};
use crate::table::engine::RowIndex;
use crate::table::format::{Bucket, Partition, binary_row, fixed_bucket};
use crate::table::{BucketMode, Layout, Tree};

/// A compact reference to a bucket. It is small enough to keep one for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BucketRef {
    /// An index into [`Assignments::partitions`].
    pub partition: u32,
    pub number: i32,
}

/// The bucket of each row in a flush.
#[derive(Default)]
pub struct Assignments {
    pub partitions: Vec<Partition>,
    partition_indexes: HashMap<Arc<[u8]>, u32>,
    /// The bucket of each row of each batch.
    pub row_buckets: Vec<Vec<BucketRef>>,
}

/// Assigns each row to a bucket. This may change the records, and adds the hash indexes that it writes to `written`.
pub async fn assign(
    layout: &Arc<Layout>,
    context: &FlushContext,
    records: &mut [SequencedBatch],
    written: &mut Tree,
) -> Result<Assignments> {
    let (mut assignments, mut scratch) = (Assignments::default(), Vec::new());
    for batch in &*records {
        let partitions = assignments.partitions_of(layout, batch);
        let max_partitions = layout.options.max_partitions_per_write;
        if assignments.partitions.len() > max_partitions {
            return Err(Error::data(format!(
                "one write to {} would touch more than {max_partitions} partitions",
                layout.folder.id
            ))
            .help("partition by a column with fewer values, or raise `inlet.max-partitions-per-write`"));
        }
        let mut hash =
            |row| layout.bucket_hash(&mut scratch, |part| Datum::at(&batch.columns[layout.bucket_key[part]], row));
        let row_buckets = partitions.into_iter().enumerate().map(|(row, partition)| match layout.bucket_mode {
            BucketMode::Fixed(count @ 2..) => BucketRef { partition, number: fixed_bucket(hash(row), count) },
            // The hash stands in for the bucket's number until `dynamic::assign` replaces it below.
            BucketMode::Dynamic => BucketRef { partition, number: hash(row) },
            _ => BucketRef { partition, number: 0 },
        });
        assignments.row_buckets.push(row_buckets.collect());
    }
    match layout.bucket_mode {
        BucketMode::Dynamic => {
            drop(written.set_hash_indexes(dynamic::assign(layout, &context.earlier_files, &mut assignments).await?))
        }
        BucketMode::CrossPartition => cross_partition::assign(layout, context, records, &mut assignments).await?,
        BucketMode::Fixed(_) | BucketMode::Unbucketed => {}
    }
    Ok(assignments)
}

impl Assignments {
    fn partitions_of(&mut self, layout: &Layout, batch: &SequencedBatch) -> Vec<u32> {
        if layout.partitioning.columns.is_empty() {
            return vec![self.partition_index(&Partition::default().0); batch.rows()];
        }
        // A serialized partition is its number of columns, in four bytes, followed by its values as a binary row.
        let (mut row_bytes, mut serialized) =
            (Vec::new(), (layout.partitioning.columns.len() as u32).to_be_bytes().to_vec());
        let mut last = None;
        let number = |row| {
            binary_row::write(&mut row_bytes, &layout.partitioning.types, |part| {
                Datum::at(&batch.columns[layout.partitioning.columns[part]], row)
            });
            if last.is_none() || serialized[4..] != row_bytes {
                serialized.splice(4.., row_bytes.iter().copied());
                last = Some(self.partition_index(&serialized));
            }
            last.unwrap_or_default()
        };
        (0..batch.rows()).map(number).collect()
    }

    /// The index of a partition in `partitions`, to which it is added if it is new.
    pub fn partition_index(&mut self, partition: &[u8]) -> u32 {
        self.partition_indexes.get(partition).copied().unwrap_or_else(|| {
            let (partition, number) = (Arc::<[u8]>::from(partition), self.partitions.len() as u32);
            self.partitions.push(Partition(partition.clone()));
            self.partition_indexes.insert(partition, number);
            number
        })
    }

    pub fn bucket(&self, target: BucketRef) -> Bucket {
        Bucket { partition: self.partitions[target.partition as usize].clone(), number: target.number }
    }

    /// Each bucket's rows, in log order.
    pub fn by_bucket(&self) -> Vec<(Bucket, Vec<RowIndex>)> {
        let mut buckets: BTreeMap<BucketRef, Vec<RowIndex>> = BTreeMap::new();
        for (batch, row_buckets) in self.row_buckets.iter().enumerate() {
            row_buckets
                .iter()
                .enumerate()
                .for_each(|(row, target)| buckets.entry(*target).or_default().push((batch, row)));
        }
        buckets.into_iter().map(|(target, row_indexes)| (self.bucket(target), row_indexes)).collect()
    }
}

/// How many keys each bucket of one partition holds.
#[derive(Default)]
pub struct BucketKeyCounts(pub BTreeMap<i32, u64>);

impl BucketKeyCounts {
    /// Counts a new key, and returns its bucket: the first that has room. `hash` spreads keys over the initial buckets,
    /// and over all buckets once the last one is full.
    pub fn choose_bucket(&mut self, layout: &Layout, hash: i32) -> i32 {
        let options = &layout.options;
        let max_buckets = options.max_buckets.unwrap_or(i32::MAX);
        let mut candidates =
            std::iter::once(fixed_bucket(hash, options.initial_buckets.min(max_buckets))).chain(0..max_buckets);
        let has_room = |number: &i32| self.0.get(number).is_none_or(|keys| *keys < options.bucket_target_rows);
        let number = candidates.find(has_room).unwrap_or_else(|| fixed_bucket(hash, max_buckets));
        *self.0.entry(number).or_default() += 1;
        number
    }
}
