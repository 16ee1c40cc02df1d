//! Paimon's file index. It has one bloom filter for each indexed column, which shows the values that a data file cannot
//! hold.

use std::f64::consts::LN_2;

use bytes::{Buf, BufMut};
use twox_hash::XxHash64;

use crate::changelog::{DataType, Datum};

const MAGIC: u64 = 1_493_475_289_347_502;
const VERSION: u32 = 1;
const INDEX_TYPE: &str = "bloom-filter";

pub fn supports(data_type: &DataType) -> bool {
    !data_type.is_nested() && !matches!(data_type, DataType::Boolean | DataType::Decimal { .. })
}

/// The hash by which a value is looked up in a filter, or `None` for NULL.
pub fn hash(value: &Datum, data_type: &DataType) -> Option<i64> {
    Some(match (value, data_type) {
        (Datum::Text(text), _) => XxHash64::oneshot(0, text.as_bytes()) as i64,
        (Datum::Bytes(bytes), _) => XxHash64::oneshot(0, bytes) as i64,
        (Datum::Integer(micros), DataType::CoarseTimestamp { .. }) => wang_hash(micros.div_euclid(1000)),
        (Datum::Integer(number), _) => wang_hash(*number),
        (Datum::Float(number), DataType::Float) => wang_hash(((number.0 as f32).to_bits() as i32).into()),
        (Datum::Float(number), _) => wang_hash(number.0.to_bits() as i64),
        _ => return None,
    })
}

/// Thomas Wang's 64-bit integer hash, with arithmetic shifts as in Paimon.
fn wang_hash(key: i64) -> i64 {
    let folded = |key: i64, shift: u32| key ^ (key >> shift);
    let key = folded((!key).wrapping_add(key << 21), 24);
    let key = folded(folded(key.wrapping_mul(265), 14).wrapping_mul(21), 28);
    key.wrapping_add(key << 31)
}

fn probed_bits(hash: i64, probes: i32, bits: usize) -> impl Iterator<Item = usize> {
    let combined = (1..=probes).map(move |probe| (hash as i32).wrapping_add(probe.wrapping_mul((hash >> 32) as i32)));
    combined.map(move |number| (if number < 0 { !number } else { number }) as usize % bits)
}

/// A filter sized for `items` values.
pub fn build_filter(hashes: &[i64], items: usize, false_positives: f64) -> Vec<u8> {
    let items = items.max(1) as f64;
    let bytes = ((-items * false_positives.ln() / (LN_2 * LN_2)) as usize).min(i32::MAX as usize - 8) / 8 + 1;
    let probes = ((bytes as f64 * 8.0 / items * LN_2).round() as i32).clamp(1, 127);
    let mut filter = probes.to_be_bytes().to_vec();
    filter.resize(4 + bytes, 0);
    for bit in hashes.iter().flat_map(|hash| probed_bits(*hash, probes, bytes * 8)) {
        filter[4 + bit / 8] |= 1 << (bit % 8);
    }
    filter
}

pub fn may_contain(filter: &[u8], hash: i64) -> bool {
    let Some((probes, bits)) = filter.split_first_chunk().filter(|(_, bits)| !bits.is_empty()) else { return true };
    probed_bits(hash, i32::from_be_bytes(*probes).min(127), bits.len() * 8)
        .all(|bit| bits[bit / 8] & (1 << (bit % 8)) != 0)
}

/// Encodes a name in Java's modified UTF-8: the length, and then each UTF-16 unit in one to three bytes.
fn encode_java_utf8(name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for unit in name.encode_utf16() {
        let tail = |shift: u16| 0x80 | (unit >> shift & 0x3f) as u8;
        match unit {
            1..0x80 => bytes.push(unit as u8),
            ..0x800 => bytes.extend([0xc0 | (unit >> 6) as u8, tail(0)]),
            _ => bytes.extend([0xe0 | (unit >> 12) as u8, tail(6), tail(0)]),
        }
    }
    [&(bytes.len() as u16).to_be_bytes()[..], &bytes].concat()
}

/// The index of one data file, from each column's name and filter.
pub fn encode_index(filters: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let kind = encode_java_utf8(INDEX_TYPE);
    // The 24 bytes are the magic number, the version, the length of the head, the number of columns, and the zero that
    // ends the head. The 12 bytes of a column are its number of indexes, and its filter's start and length.
    let head = 24 + filters.iter().map(|(name, _)| encode_java_utf8(name).len() + kind.len() + 12).sum::<usize>();
    let (mut bytes, mut start) = (MAGIC.to_be_bytes().to_vec(), head);
    [VERSION, head as u32, filters.len() as u32].into_iter().for_each(|number| bytes.put_u32(number));
    for (name, filter) in filters {
        bytes.extend([&encode_java_utf8(name)[..], &1u32.to_be_bytes(), &kind].concat());
        [start, filter.len()].into_iter().for_each(|number| bytes.put_u32(number as u32));
        start += filter.len();
    }
    bytes.put_u32(0);
    filters.iter().for_each(|(_, filter)| bytes.extend(filter));
    bytes
}

/// Returns the column's bloom filter, or `None` if the index has none or cannot be parsed.
pub fn find_filter<'a>(index: &'a [u8], column: &str) -> Option<&'a [u8]> {
    let mut head = index.strip_prefix(&MAGIC.to_be_bytes())?.strip_prefix(&VERSION.to_be_bytes())?.get(4..)?;
    let name_is = |head: &mut &[u8], name: &str| {
        let length = usize::from(u16::from_be_bytes(*head.first_chunk()?));
        Some(head.split_off(..2 + length)? == encode_java_utf8(name))
    };
    for _ in 0..head.try_get_u32().ok()? {
        let wanted = name_is(&mut head, column)?;
        for _ in 0..head.try_get_u32().ok()? {
            let is_bloom = name_is(&mut head, INDEX_TYPE)?;
            let (start, length) = (head.try_get_u32().ok()? as usize, head.try_get_u32().ok()? as usize);
            if wanted && is_bloom {
                return index.get(start..)?.get(..length);
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_finds_its_values_with_few_false_positives_and_a_truncated_index_is_ignored() {
        let hashes = Vec::from_iter((0..2000).filter_map(|number| hash(&Datum::Integer(number), &DataType::BigInt)));
        let bytes =
            encode_index(&[("a", build_filter(&[], 0, 0.1)), ("né𝄞", build_filter(&hashes[..1000], 1000, 0.01))]);
        let found = find_filter(&bytes, "né𝄞").unwrap();
        assert!(hashes[..1000].iter().all(|hash| may_contain(found, *hash)));
        assert!(hashes[1000..].iter().filter(|hash| may_contain(found, **hash)).count() < 30);
        assert!((0..bytes.len()).all(|length| find_filter(&bytes[..length], "né𝄞").is_none()));
    }
}
