//! Dynamic buckets: a key stays in the bucket whose index has its hash, and a new one goes where there is room.
//!
//! The indexes are read at each flush and not kept, so that memory does not grow with the table.

use std::collections::{BTreeMap, HashMap};

use super::place::{Fill, Placed, Spot};
use crate::error::Result;
use crate::table::format::IndexFile;
use crate::table::{Layout, Tree};

/// The spots come with each key's hash in place of its bucket. Returns the indexes that have grown.
pub async fn assign(layout: &Layout, earlier: &Tree, placed: &mut Placed) -> Result<Vec<IndexFile>> {
    let mut homes: Vec<HashMap<i32, Option<i32>>> = vec![HashMap::new(); placed.partitions.len()];
    placed.spots.iter().flatten().for_each(|spot| _ = homes[spot.partition as usize].insert(spot.number, None));
    let mut fills = Vec::new();
    for (partition, homes) in placed.partitions.iter().zip(&mut homes) {
        let indexes = Vec::from_iter(earlier.hashes().filter(|index| index.bucket.partition == *partition));
        let (mut unknown, sieve) = (homes.len(), Sieve::of(homes));
        // Recent keys are the likeliest to change.
        for index in indexes.iter().rev() {
            if unknown == 0 {
                break;
            }
            for hash in layout.folder.indexes.read_hashes(index).await? {
                if sieve.may_hold(hash)
                    && let Some(home @ None) = homes.get_mut(&hash)
                {
                    (*home, unknown) = (Some(index.bucket.number), unknown - 1);
                }
            }
        }
        fills.push(Fill(indexes.iter().map(|index| (index.bucket.number, index.hash_count())).collect()));
    }

    let mut added: BTreeMap<Spot, Vec<i32>> = BTreeMap::new();
    for spot in placed.spots.iter_mut().flatten() {
        let (partition, hash) = (spot.partition, spot.number);
        spot.number = *homes[partition as usize].entry(hash).or_default().get_or_insert_with(|| {
            let number = fills[partition as usize].admit(layout, hash);
            added.entry(Spot { partition, number }).or_default().push(hash);
            number
        });
    }
    let mut grown = Vec::new();
    for (spot, hashes) in added {
        let bucket = placed.bucket(spot);
        let known = match earlier.hashes().find(|index| index.bucket == bucket) {
            Some(index) => layout.folder.indexes.read_hashes(index).await?,
            None => Vec::new(),
        };
        grown.push(layout.folder.indexes.write_hashes(bucket, known.into_iter().chain(hashes)).await?);
    }
    Ok(grown)
}

/// Spares the map nearly all of the stored hashes, which are many times those of a flush.
struct Sieve(Vec<bool>);

impl Sieve {
    fn of<T>(hashes: &HashMap<i32, T>) -> Self {
        let mut slots = vec![false; (16 * hashes.len()).next_power_of_two()];
        let mask = slots.len() - 1;
        hashes.keys().for_each(|hash| slots[*hash as usize & mask] = true);
        Self(slots)
    }

    fn may_hold(&self, hash: i32) -> bool {
        self.0[hash as usize & (self.0.len() - 1)]
    }
}
