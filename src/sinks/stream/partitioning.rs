//! Which partition of its topic each message of a table goes to.
//!
//! Kafka orders messages only within a partition. A client's own partitioner moves keys to other partitions when the
//! topic grows, and a reader could then see a key's older changes last. So a table keeps the partitioning with which
//! its first message was sent.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(tag = "strategy", rename_all = "kebab-case")]
pub enum Partitioning {
    AllToZero,
    /// Hashes the message key, in CSV or JSON form as `csv_keys` says, to one of the topic's first `partitions`.
    HashByKey {
        hash: Hash,
        csv_keys: bool,
        partitions: u32,
    },
}

/// The hash functions of librdkafka's partitioners.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hash {
    Murmur2,
    Crc32,
    Fnv1a,
}

impl Partitioning {
    /// The number of partitions that this partitioning uses.
    pub fn partitions(self) -> u32 {
        match self {
            Self::AllToZero => 1,
            Self::HashByKey { partitions, .. } => partitions,
        }
    }

    pub fn hashes_keys(self) -> bool {
        self != Self::AllToZero
    }
}

impl Hash {
    /// Returns the hash function of a librdkafka partitioner, or `None` for `random`, which ignores the key.
    pub fn from_partitioner(name: &str) -> Option<Self> {
        match name.trim_end_matches("_random") {
            "murmur2" => Some(Self::Murmur2),
            "consistent" => Some(Self::Crc32),
            "fnv1a" => Some(Self::Fnv1a),
            _ => None,
        }
    }

    /// The partition that librdkafka chooses for this key in a topic of that size.
    pub fn partition(self, key: &[u8], partitions: u32) -> i32 {
        let hash = match self {
            Self::Murmur2 => murmur2(key) & i32::MAX.cast_unsigned(),
            Self::Crc32 => crc32fast::hash(key),
            Self::Fnv1a => fnv1a(key).cast_signed().unsigned_abs(),
        };
        (hash % partitions.max(1)).cast_signed()
    }
}

/// MurmurHash2, with the seed of Kafka's Java client.
fn murmur2(key: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const FACTOR: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = SEED ^ key.len() as u32;
    for word in words {
        let word = u32::from_le_bytes(*word).wrapping_mul(FACTOR);
        hash = hash.wrapping_mul(FACTOR) ^ (word ^ (word >> 24)).wrapping_mul(FACTOR);
    }
    if !tail.is_empty() {
        let word = tail.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte));
        hash = (hash ^ word).wrapping_mul(FACTOR);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(FACTOR);
    hash ^ (hash >> 15)
}

fn fnv1a(key: &[u8]) -> u32 {
    key.iter().fold(0x811c_9dc5, |hash: u32, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193))
}
