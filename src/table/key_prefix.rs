//! Turns the first bytes of a [sortable](super::Layout::sortable_keys) key into a number. Most comparisons of keys are
//! decided by comparing these numbers alone.

pub const PREFIX_BYTES: usize = size_of::<u128>();

/// If the prefixes of two keys differ, they are in the same order as the keys.
#[inline]
pub fn prefix_of(key: &[u8]) -> u128 {
    // A key of at least 8 bytes, such as one `BIGINT`, needs no loop. It is read as its first and its last 8 bytes,
    // which may overlap.
    let start = &key[..key.len().min(PREFIX_BYTES)];
    let missing_bits = 8 * (PREFIX_BYTES - start.len()) as u32;
    match start.first_chunk().zip(start.last_chunk()) {
        Some((high, low)) => {
            u128::from(u64::from_be_bytes(*high)) << 64 | u128::from(u64::from_be_bytes(*low)) << missing_bits
        }
        None => start.iter().fold(0u128, |number, byte| number << 8 | u128::from(*byte)).unbounded_shl(missing_bits),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_keep_the_order_of_keys_of_any_length() {
        let keys: [&[u8]; 8] = [&[], &[0, 255], &[1], &[1, 0, 1], &[1; 15], &[1; 16], &[2; 40], &[255]];
        assert!(keys.is_sorted() && keys.map(prefix_of).is_sorted_by(|a, b| a < b));
        assert_eq!(prefix_of(&[1; 16]), prefix_of(&[1; 17]));
    }

    #[test]
    fn a_prefix_is_the_key_padded_with_zeros() {
        for length in 0..=PREFIX_BYTES {
            let padded = std::array::from_fn(|nth| if nth < length { 0xa1 + nth as u8 } else { 0 });
            assert_eq!(prefix_of(&padded[..length]), u128::from_be_bytes(padded));
        }
    }
}
