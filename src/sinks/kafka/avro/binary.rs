//! Writes values in Avro's binary encoding, with the types that [`super::schemas`] declares for them.

use crate::changelog::{DataType, Datum, twos_complement_width, value_to_text};

/// The branches of the union `["null", T]`, as zigzag integers.
pub const NULL_BRANCH: u8 = 0;
pub const VALUE_BRANCH: u8 = 2;

fn write_long(bytes: &mut Vec<u8>, number: i64) {
    let mut rest = ((number << 1) ^ (number >> 63)).cast_unsigned();
    while rest >= 0x80 {
        bytes.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    bytes.push(rest as u8);
}

/// Writes a value of the type `bytes` or `string`.
pub fn write_bytes(bytes: &mut Vec<u8>, value: impl AsRef<[u8]>) {
    write_long(bytes, value.as_ref().len() as i64);
    bytes.extend_from_slice(value.as_ref());
}

/// Writes a value of the union of `null` and the column's type.
pub fn write_optional(bytes: &mut Vec<u8>, value: &Datum, data_type: &DataType) {
    bytes.push(if value.is_null() { NULL_BRANCH } else { VALUE_BRANCH });
    match (value, data_type) {
        (Datum::Null, _) => {}
        (Datum::Boolean(value), _) => bytes.push((*value).into()),
        (Datum::Integer(_), _) if data_type.is_instant() => write_bytes(bytes, value_to_text(value, data_type)),
        (Datum::Integer(number), _) => write_long(bytes, *number),
        (Datum::Float(number), DataType::Float) => bytes.extend((number.0 as f32).to_le_bytes()),
        (Datum::Float(number), _) => bytes.extend(number.0.to_le_bytes()),
        (Datum::Decimal(unscaled), _) => {
            write_bytes(bytes, &unscaled.to_be_bytes()[size_of::<i128>() - twos_complement_width(*unscaled)..])
        }
        (Datum::Text(text), _) => write_bytes(bytes, text.as_bytes()),
        (Datum::Bytes(value), _) => write_bytes(bytes, value),
        (Datum::List(values), DataType::Row(members)) => {
            values.iter().zip(members).for_each(|(value, member)| write_optional(bytes, value, &member.data_type))
        }
        (Datum::List(items), _) => write_block(bytes, items, data_type),
    }
}

/// Writes the elements of an array or the entries of a map as one block, and then the empty block that ends them.
fn write_block(bytes: &mut Vec<u8>, items: &[Datum], data_type: &DataType) {
    if !items.is_empty() {
        write_long(bytes, items.len() as i64);
    }
    for item in items {
        match (data_type, item.items()) {
            (DataType::Array(element), _) => write_optional(bytes, item, element),
            (DataType::Map(parts), [key, value]) => {
                write_bytes(bytes, value_to_text(key, &parts[0]));
                write_optional(bytes, value, &parts[1]);
            }
            _ => {}
        }
    }
    write_long(bytes, 0);
}
