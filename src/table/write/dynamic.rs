//! Assigns dynamic buckets. A known key stays in the bucket whose index has its hash. A new key goes to a bucket that
//! has room.
//!
//! The indexes are read at each flush and not kept, so that memory does not grow with the table.

use std::collections::{BTreeMap, HashMap};

use super::assign::{Assignments, BucketKeyCounts, BucketRef};
use crate::error::Result;
use crate::table::format::IndexFile;
use crate::table::{Layout, Tree};

/// Assigns each row to its bucket. On entry, `assignments` has each key's hash in place of the bucket's number. Returns
/// the new indexes of the buckets that have received new keys.
pub async fn assign(layout: &Layout, earlier: &Tree, assignments: &mut Assignments) -> Result<Vec<IndexFile>> {
    let mut locations: Vec<HashMap<i32, Option<i32>>> = vec![HashMap::new(); assignments.partitions.len()];
    assignments
        .row_buckets
        .iter()
        .flatten()
        .for_each(|target| _ = locations[target.partition as usize].insert(target.number, None));
    let mut key_counts = Vec::new();
    for (partition, locations) in assignments.partitions.iter().zip(&mut locations) {
        let indexes = Vec::from_iter(earlier.hash_indexes().filter(|index| index.bucket.partition == *partition));
        let (mut unknown, filter) = (locations.len(), HashFilter::from_hashes(locations));
        // Recent keys are the likeliest to change.
        for index in indexes.iter().rev() {
            if unknown == 0 {
                break;
            }
            for hash in layout.folder.indexes.read_hashes(index).await? {
                if filter.may_contain(hash)
                    && let Some(location @ None) = locations.get_mut(&hash)
                {
                    (*location, unknown) = (Some(index.bucket.number), unknown - 1);
                }
            }
        }
        key_counts
            .push(BucketKeyCounts(indexes.iter().map(|index| (index.bucket.number, index.hash_count())).collect()));
    }

    let mut added: BTreeMap<BucketRef, Vec<i32>> = BTreeMap::new();
    for target in assignments.row_buckets.iter_mut().flatten() {
        let (partition, hash) = (target.partition, target.number);
        target.number = *locations[partition as usize].entry(hash).or_default().get_or_insert_with(|| {
            let number = key_counts[partition as usize].choose_bucket(layout, hash);
            added.entry(BucketRef { partition, number }).or_default().push(hash);
            number
        });
    }
    let mut grown = Vec::new();
    for (target, hashes) in added {
        let bucket = assignments.bucket(target);
        let known = match earlier.hash_indexes().find(|index| index.bucket == bucket) {
            Some(index) => layout.folder.indexes.read_hashes(index).await?,
            None => Vec::new(),
        };
        grown.push(layout.folder.indexes.write_hashes(bucket, known.into_iter().chain(hashes)).await?);
    }
    Ok(grown)
}

/// A quick test of whether a hash may occur in the current flush. A bucket has far more hashes than a flush, and this
/// test avoids a map lookup for nearly all of them.
struct HashFilter(Vec<bool>);

impl HashFilter {
    fn from_hashes<T>(hashes: &HashMap<i32, T>) -> Self {
        // At most one slot in 16 is set, so few other hashes pass the test.
        let mut slots = vec![false; (16 * hashes.len()).next_power_of_two()];
        let mask = slots.len() - 1;
        hashes.keys().for_each(|hash| slots[*hash as usize & mask] = true);
        Self(slots)
    }

    fn may_contain(&self, hash: i32) -> bool {
        self.0[hash as usize & (self.0.len() - 1)]
    }
}
