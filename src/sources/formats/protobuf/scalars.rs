//! Protobuf's types other than messages: their lake types, and how their values are decoded.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::wire::{RawValue, decode_zigzag, wire_type};
use crate::changelog::{DataType, Datum};

/// The names of an enum's values, by their numbers.
pub type EnumNames = Arc<BTreeMap<i32, String>>;

#[derive(Clone)]
pub enum Scalar {
    Double,
    Float,
    Int32,
    Int64,
    Uint32,
    Uint64,
    Sint32,
    Sint64,
    Fixed32,
    Fixed64,
    Sfixed32,
    Sfixed64,
    Bool,
    String,
    Bytes,
    Enum(EnumNames),
}

impl Scalar {
    pub fn data_type(&self) -> DataType {
        match self {
            Self::Double => DataType::Double,
            Self::Float => DataType::Float,
            Self::Int32 | Self::Sint32 | Self::Sfixed32 => DataType::Int,
            Self::Int64 | Self::Sint64 | Self::Sfixed64 | Self::Uint32 | Self::Fixed32 => DataType::BigInt,
            Self::Uint64 | Self::Fixed64 => DataType::Decimal { precision: 20, scale: 0 },
            Self::Bool => DataType::Boolean,
            Self::String | Self::Enum(_) => DataType::String,
            Self::Bytes => DataType::Bytes,
        }
    }

    /// The wire type of the elements in a packed array. Strings and bytes cannot be packed.
    pub fn packed_wire_type(&self) -> Option<u8> {
        match self {
            Self::String | Self::Bytes => None,
            Self::Double | Self::Fixed64 | Self::Sfixed64 => Some(wire_type::FIXED64),
            Self::Float | Self::Fixed32 | Self::Sfixed32 => Some(wire_type::FIXED32),
            _ => Some(wire_type::VARINT),
        }
    }

    /// Writes the value into `slot`, which saves copying it. Returns `None` if the value has the wire
    /// type of another type, or if a string is not UTF-8.
    #[inline(always)]
    pub fn decode<'a>(&'a self, raw: RawValue<'a>, slot: &mut Datum<'a>) -> Option<()> {
        match (self, raw) {
            (Self::String, RawValue::Bytes(bytes)) => *slot = Datum::text(simdutf8::basic::from_utf8(bytes).ok()?),
            (Self::Bytes, RawValue::Bytes(bytes)) => *slot = Datum::bytes(bytes),
            (Self::Uint64, RawValue::Varint(number)) | (Self::Fixed64, RawValue::Fixed64(number)) => {
                *slot = Datum::Decimal(number.into())
            }
            (Self::Bool, RawValue::Varint(number)) => *slot = Datum::Boolean(number != 0),
            (Self::Double, RawValue::Fixed64(bits)) => *slot = Datum::float(f64::from_bits(bits)),
            (Self::Float, RawValue::Fixed32(bits)) => *slot = Datum::float(f32::from_bits(bits)),
            (Self::Enum(names), RawValue::Varint(number)) => {
                // A newer producer may send a number that the schema has no name for.
                let number = narrow(number)?;
                let name = names.get(&number);
                *slot = name.map_or_else(|| Datum::text(number.to_string()), |name| Datum::text(name.as_str()))
            }
            _ => *slot = Datum::Integer(self.decode_integer(raw)?),
        }
        Some(())
    }

    #[inline(always)]
    fn decode_integer(&self, raw: RawValue) -> Option<i64> {
        Some(match (self, raw) {
            (Self::Int32, RawValue::Varint(number)) => narrow(number)?.into(),
            (Self::Int64, RawValue::Varint(number)) | (Self::Sfixed64, RawValue::Fixed64(number)) => {
                number.cast_signed()
            }
            (Self::Uint32, RawValue::Varint(number)) => narrow(number)?.cast_unsigned().into(),
            (Self::Sint32, RawValue::Varint(number)) => decode_zigzag(narrow(number)?.cast_unsigned().into()),
            (Self::Sint64, RawValue::Varint(number)) => decode_zigzag(number),
            (Self::Fixed32, RawValue::Fixed32(number)) => number.into(),
            (Self::Sfixed32, RawValue::Fixed32(number)) => number.cast_signed().into(),
            _ => return None,
        })
    }
}

/// Reads a varint as 32 bits. Writers extend a negative number to either 32 or 64 bits. Returns `None` for a larger
/// number, where Protobuf's own parsers would cut off the upper bits.
#[inline]
fn narrow(number: u64) -> Option<i32> {
    u32::try_from(number).map(u32::cast_signed).or_else(|_| i32::try_from(number.cast_signed())).ok()
}
