//! Hashes each row into 64 bits. A digest depends only on the values, and not on how an array lays them out.

use arrow::array::{Array, ArrayRef, AsArray, downcast_primitive_array};
use arrow::datatypes::{DataType, ToByteSlice};
use twox_hash::XxHash64;

use crate::changelog::Datum;

pub fn digests<'a>(rows: usize, columns: impl Iterator<Item = &'a ArrayRef>) -> Vec<u64> {
    let mut digests = vec![0; rows];
    for column in columns {
        add_column(&mut digests, column.as_ref());
    }
    digests
}

/// The common types are read straight from their arrays, since making a `Datum` costs as much as hashing it.
fn add_column(digests: &mut [u64], column: &dyn Array) {
    if column.data_type().is_primitive() && !column.data_type().is_floating() {
        downcast_primitive_array! {
            column => return add_values(digests, column.iter(), |digest, value| XxHash64::oneshot(digest, value.to_byte_slice())),
            _ => {}
        }
    }
    if *column.data_type() == DataType::Utf8 {
        return add_values(digests, column.as_string::<i32>().iter(), |digest, value| {
            XxHash64::oneshot(digest, value.as_bytes())
        });
    }
    for (row, digest) in digests.iter_mut().enumerate() {
        *digest = add_datum(*digest, &Datum::at_nested(column, row));
    }
}

fn add_values<T>(digests: &mut [u64], values: impl Iterator<Item = Option<T>>, add: impl Fn(u64, T) -> u64) {
    for (digest, value) in digests.iter_mut().zip(values) {
        *digest = value.map_or_else(|| add_datum(*digest, &Datum::Null), |value| add(*digest, value));
    }
}

fn add_datum(digest: u64, value: &Datum) -> u64 {
    match value {
        Datum::Null => XxHash64::oneshot(!digest, &[]),
        Datum::Boolean(value) => XxHash64::oneshot(digest, &[u8::from(*value)]),
        Datum::Integer(value) => XxHash64::oneshot(digest, &value.to_le_bytes()),
        // All NaNs get the same digest. A copy has the server's exact bits of a NaN, but the log has only the text
        // `NaN`.
        Datum::Float(value) if value.0.is_nan() => XxHash64::oneshot(digest, &[]),
        Datum::Float(value) => XxHash64::oneshot(digest, &value.0.to_le_bytes()),
        Datum::Decimal(value) => XxHash64::oneshot(digest, &value.to_le_bytes()),
        Datum::Text(value) => XxHash64::oneshot(digest, value.as_bytes()),
        Datum::Bytes(value) => XxHash64::oneshot(digest, value),
        Datum::List(items) => items.iter().fold(XxHash64::oneshot(digest, &items.len().to_le_bytes()), add_datum),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Arc;

    use arrow::array::StringArray;

    use super::*;

    #[test]
    fn rows_differ_by_where_a_value_or_a_null_is() {
        let left = [Some("a"), None, Some(""), Some("a"), Some("ab"), Some("a"), None, Some("")];
        let right = [None, Some("a"), Some("a"), Some(""), Some(""), Some("b"), None, Some("")];
        let columns = [left, right].map(|values| Arc::new(StringArray::from(values.to_vec())) as ArrayRef);
        assert_eq!(HashSet::<u64>::from_iter(digests(8, columns.iter())).len(), 8);
    }
}
