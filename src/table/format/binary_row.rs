//! Paimon's BinaryRow: the bytes of keys and statistics in manifests, and the input of the bucket hash.
//!
//! A row is a null bitmap, one 8-byte slot for each field, and then the values that do not fit their slots.

use crate::changelog::{DataType, Datum, decode_signed_big_endian, twos_complement_width};

/// The header has one byte for the row kind, and then one null bit for each field. It is padded to a multiple of 8
/// bytes.
fn header_size(fields: usize) -> usize {
    (fields + 71) / 64 * 8
}

/// Replaces the contents of `row` with the given values.
pub fn write<'a>(row: &mut Vec<u8>, types: &[DataType], mut value_of: impl FnMut(usize) -> Datum<'a>) {
    let header = header_size(types.len());
    row.clear();
    row.resize(header + 8 * types.len(), 0);
    for (index, data_type) in types.iter().enumerate() {
        let slot = match (value_of(index), data_type) {
            (Datum::Null | Datum::List(_), _) => {
                row[1 + index / 8] |= 1 << (index % 8);
                // Java reserves the space even for a NULL in a key or a partition, and hashes and compares the row with
                // that space.
                match data_type {
                    DataType::Timestamp | DataType::TimestampTz => append(row, &[], 8),
                    DataType::Decimal { precision: 19.., .. } => append(row, &[], 16),
                    _ => 0,
                }
            }
            (Datum::Boolean(value), _) => value.into(),
            (Datum::Integer(value), DataType::TinyInt) => (value as u8).into(),
            (Datum::Integer(value), DataType::SmallInt) => (value as u16).into(),
            (Datum::Integer(value), DataType::Int | DataType::Date | DataType::Time) => (value as u32).into(),
            (Datum::Integer(micros), DataType::CoarseTimestamp { .. }) => micros.div_euclid(1000) as u64,
            (Datum::Integer(micros), DataType::Timestamp | DataType::TimestampTz) => {
                // The milliseconds are appended. The slot has their offset, and the nanoseconds within the millisecond.
                append(row, &micros.div_euclid(1000).to_le_bytes(), 8) | (micros.rem_euclid(1000) as u64 * 1000)
            }
            (Datum::Integer(value), _) => value as u64,
            (Datum::Float(value), DataType::Float) => (value.0 as f32).to_bits().into(),
            (Datum::Float(value), _) => value.0.to_bits(),
            (Datum::Decimal(value), DataType::Decimal { precision: ..=18, .. }) => value as u64,
            (Datum::Decimal(value), _) => {
                let length = twos_complement_width(value);
                append(row, &value.to_be_bytes()[16 - length..], 16) | length as u64
            }
            (Datum::Text(text), _) => write_variable_length(row, text.as_bytes()),
            (Datum::Bytes(bytes), _) => write_variable_length(row, &bytes),
        };
        row[header + 8 * index..][..8].copy_from_slice(&slot.to_le_bytes());
    }
}

/// Returns the slot for a text or bytes. Up to 7 bytes are stored in the slot itself, whose last byte then has its top
/// bit set and holds the length. A longer value is appended, and the slot has its offset and its length.
fn write_variable_length(row: &mut Vec<u8>, bytes: &[u8]) -> u64 {
    if bytes.len() > 7 {
        return append(row, bytes, bytes.len().next_multiple_of(8)) | bytes.len() as u64;
    }
    let mut slot = [0; 8];
    slot[..bytes.len()].copy_from_slice(bytes);
    slot[7] = 0x80 | bytes.len() as u8;
    u64::from_le_bytes(slot)
}

/// Appends `bytes` in a space of `width`, and returns their offset in the upper half of a slot.
fn append(row: &mut Vec<u8>, bytes: &[u8], width: usize) -> u64 {
    let offset = row.len();
    row.extend_from_slice(bytes);
    row.resize(offset + width, 0);
    (offset as u64) << 32
}

/// A row as manifests store it, with the number of its fields in front.
pub fn serialize<'a>(types: &[DataType], value_of: impl FnMut(usize) -> Datum<'a>) -> Vec<u8> {
    let mut row = Vec::new();
    write(&mut row, types, value_of);
    [&(types.len() as u32).to_be_bytes(), row.as_slice()].concat()
}

pub fn empty_row() -> Vec<u8> {
    serialize(&[], |_| Datum::Null)
}

/// All fields of a serialized row, or `None` if the bytes are not such a row.
pub fn fields<'a>(serialized: &'a [u8], types: &[DataType]) -> Option<Vec<Datum<'a>>> {
    types.iter().enumerate().map(|(index, data_type)| field(serialized, index, data_type)).collect()
}

/// One field of a serialized row, or `None` if the bytes are not such a row.
pub fn field<'a>(serialized: &'a [u8], index: usize, data_type: &DataType) -> Option<Datum<'a>> {
    let (count, row) = serialized.split_first_chunk()?;
    let count = Some(u32::from_be_bytes(*count) as usize).filter(|count| index < *count)?;
    if row.get(1 + index / 8)? & (1 << (index % 8)) != 0 {
        return Some(Datum::Null);
    }
    let inline: &[u8; 8] = row.get(header_size(count) + 8 * index..)?.first_chunk()?;
    let slot = u64::from_le_bytes(*inline);
    let appended = |length: usize| row.get((slot >> 32) as usize..)?.get(..length);
    let variable = || match inline[7] {
        marker @ 0x80.. => inline.get(..usize::from(marker & 0x7f)),
        _ => appended(slot as u32 as usize),
    };
    Some(match data_type {
        DataType::Boolean => Datum::Boolean(inline[0] != 0),
        DataType::TinyInt => Datum::Integer((slot as i8).into()),
        DataType::SmallInt => Datum::Integer((slot as i16).into()),
        DataType::Int | DataType::Date | DataType::Time => Datum::Integer((slot as i32).into()),
        DataType::CoarseTimestamp { .. } => Datum::Integer((slot as i64).saturating_mul(1000)),
        DataType::BigInt => Datum::Integer(slot as i64),
        DataType::Float => Datum::float(f32::from_bits(slot as u32)),
        DataType::Double => Datum::float(f64::from_bits(slot)),
        DataType::Decimal { precision: ..=18, .. } => Datum::Decimal((slot as i64).into()),
        DataType::Decimal { .. } => Datum::Decimal(decode_signed_big_endian(appended(slot as u32 as usize)?)?),
        DataType::Timestamp | DataType::TimestampTz => {
            let millis = i64::from_le_bytes(*appended(8)?.first_chunk()?);
            Datum::Integer(millis.wrapping_mul(1000).wrapping_add(i64::from(slot as u32) / 1000))
        }
        DataType::String => Datum::text(str::from_utf8(variable()?).ok()?),
        DataType::Bytes => Datum::bytes(variable()?),
        DataType::Array(_) | DataType::Map(_) | DataType::Row(_) => Datum::Null,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_round_trips_and_a_truncated_row_is_rejected() {
        let wide = DataType::Decimal { precision: 38, scale: 2 };
        let mut cases = vec![
            (DataType::Boolean, Datum::Boolean(true)),
            (DataType::TinyInt, Datum::Integer(-128)),
            (DataType::SmallInt, Datum::Integer(-2)),
            (DataType::Date, Datum::Integer(-719_162)),
            (DataType::BigInt, Datum::Integer(i64::MIN)),
            (DataType::Float, Datum::float(-0.5)),
            (DataType::Double, Datum::Null),
            (DataType::Decimal { precision: 18, scale: 0 }, Datum::Decimal(-7)),
            (DataType::Timestamp, Datum::Integer(-1)),
            (DataType::Bytes, Datum::bytes(&[0xff; 7][..])),
        ];
        cases.extend([0, -1, 127, 128, -128, -129, 10i128.pow(38) - 1].map(|n| (wide.clone(), Datum::Decimal(n))));
        cases.extend((0..60).map(|length| (DataType::String, Datum::text("é".repeat(length)))));
        let (types, values): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
        let row = serialize(&types, |index| values[index].clone());
        for (index, value) in values.iter().enumerate() {
            assert_eq!(field(&row, index, &types[index]).as_ref(), Some(value));
        }
        for length in 0..row.len() - 8 {
            assert_eq!(field(&row[..length], types.len() - 1, &DataType::String), None);
        }
    }
}
