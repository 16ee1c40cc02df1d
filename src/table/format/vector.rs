//! Deletion vectors. A vector marks ("masks") rows of a data file as deleted, by their positions in the file.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::{Buf, BufMut};
use roaring::{RoaringBitmap, RoaringTreemap};
use serde::{Deserialize, Serialize};

const FILE_VERSION: u8 = 1;
const MAGIC_32: [u8; 4] = 1_581_511_376u32.to_be_bytes();
const MAGIC_64: [u8; 4] = 1_681_511_377u32.to_le_bytes();

/// Where one data file's vector is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeletionVector {
    pub file: String,
    pub file_size: u64,
    pub offset: u32,
    pub length: u32,
    /// The number of masked rows. Early releases of Java Paimon did not store it.
    pub masked_rows: Option<i64>,
}

/// Deletion vectors, by the name of their data file.
pub type DeletionVectors = BTreeMap<String, DeletionVector>;
/// The positions of the deleted rows, by the name of their data file.
pub type DeletionMasks = BTreeMap<String, RoaringBitmap>;

impl DeletionVector {
    /// The number of bytes that frame each vector: four for its length before it, and four for its checksum after it.
    pub const FRAME_BYTES: u32 = 8;

    /// Encodes the masks as the index file `file`. `use_64_bits` asks for 64-bit bitmaps, which not all readers can
    /// read.
    pub fn encode(file: &str, masks: DeletionMasks, use_64_bits: bool) -> std::io::Result<(DeletionVectors, Vec<u8>)> {
        let (mut vectors, mut bytes) = (DeletionVectors::new(), vec![FILE_VERSION]);
        for (name, mut rows) in masks {
            rows.optimize();
            let (offset, masked_rows) = (bytes.len() as u32, Some(rows.len() as i64));
            let mut body = if use_64_bits { MAGIC_64 } else { MAGIC_32 }.to_vec();
            match use_64_bits {
                true => RoaringTreemap::from_bitmaps([(0, rows)]).serialize_into(&mut body)?,
                false => rows.serialize_into(&mut body)?,
            }
            bytes.put_u32(body.len() as u32);
            bytes.put_slice(&body);
            bytes.put_u32(crc32fast::hash(&body));
            // The recorded length includes the frame for a 64-bit vector, but not for a 32-bit one. `range` therefore
            // always adds the frame, and stops at the end of the file.
            let length = body.len() as u32 + if use_64_bits { Self::FRAME_BYTES } else { 0 };
            vectors.insert(name, Self { file: file.to_owned(), file_size: 0, offset, length, masked_rows });
        }
        vectors.values_mut().for_each(|vector| vector.file_size = bytes.len() as u64);
        Ok((vectors, bytes))
    }

    /// The bytes of the index file that `decode` needs.
    pub fn range(&self) -> Range<u64> {
        self.offset.into()
            ..(u64::from(self.offset) + u64::from(self.length) + u64::from(Self::FRAME_BYTES)).min(self.file_size)
    }

    /// Decodes one vector. Returns `None` if the bytes are damaged.
    pub fn decode(mut bytes: &[u8]) -> Option<RoaringBitmap> {
        let length = bytes.try_get_u32().ok()? as usize;
        let body = bytes.split_off(..length).filter(|body| bytes.try_get_u32() == Ok(crc32fast::hash(body)))?;
        match body.split_first_chunk()? {
            (&MAGIC_32, bitmap) => RoaringBitmap::deserialize_from(bitmap).ok(),
            (&MAGIC_64, bitmap) => {
                RoaringTreemap::deserialize_from(bitmap).ok()?.iter().map(|row| u32::try_from(row).ok()).collect()
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vectors_round_trip_and_any_damaged_byte_is_detected() {
        let masks = DeletionMasks::from([("a".into(), [0, 7, 70_000].into()), ("b".into(), [3].into())]);
        for use_64_bits in [false, true] {
            let (vectors, file) = DeletionVector::encode("index", masks.clone(), use_64_bits).unwrap();
            let stored = |name: &str| &file[vectors[name].range().start as usize..vectors[name].range().end as usize];
            assert_eq!(
                ["a", "b"].map(|name| DeletionVector::decode(stored(name))),
                ["a", "b"].map(|name| masks.get(name).cloned())
            );
            for position in 0..stored("b").len() {
                let mut damaged = stored("b").to_vec();
                damaged[position] ^= 1;
                assert_eq!(DeletionVector::decode(&damaged), None, "{position}");
            }
        }
    }
}
