//! Buckets, and the hash that assigns a key to one. Readers use the hash to skip buckets, so it must match Paimon's
//! exactly.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::binary_row::empty_row;

/// The values of the partition columns, as a serialized BinaryRow.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Partition(pub Arc<[u8]>);

/// The only partition of a table without partition columns.
impl Default for Partition {
    fn default() -> Self {
        Self(empty_row().into())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Bucket {
    pub partition: Partition,
    pub number: i32,
}

impl Bucket {
    pub fn folder_name(&self) -> String {
        format!("bucket-{}", self.number)
    }
}

pub fn fixed_bucket(hash: i32, buckets: i32) -> i32 {
    (hash % buckets).abs()
}

/// MurmurHash3 x86-32 with seed 42, of a BinaryRow. A row's length is a multiple of 4 bytes, so the algorithm's tail
/// step is not needed.
pub fn hash(row: &[u8]) -> i32 {
    let mixed = row.as_chunks::<4>().0.iter().fold(42u32, |state, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
        (state ^ word).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
    });
    let mut state = mixed ^ row.len() as u32;
    state = (state ^ state >> 16).wrapping_mul(0x85eb_ca6b);
    state = (state ^ state >> 13).wrapping_mul(0xc2b2_ae35);
    (state ^ state >> 16) as i32
}

#[cfg(test)]
mod tests {
    use super::super::binary_row;
    use super::*;
    use crate::changelog::{DataType, Datum};

    #[test]
    fn hashes_equal_java_paimons() {
        for (data_type, value, expected) in [
            (DataType::Int, Datum::Integer(1), 1465514398),
            (DataType::Int, Datum::Integer(-1), 1133687267),
            (DataType::BigInt, Datum::Integer(-1), -821098432),
            (DataType::String, Datum::text("abc"), -101922419),
            (DataType::String, Datum::text("abcdefgh"), -843760178),
            (DataType::Decimal { precision: 20, scale: 2 }, Datum::Decimal(-150), 635775811),
            (DataType::Timestamp, Datum::Integer(-1), 1236894319),
        ] {
            let mut row = Vec::new();
            binary_row::write(&mut row, &[data_type], |_| value.clone());
            assert_eq!(hash(&row), expected, "{value:?}");
        }
    }
}
