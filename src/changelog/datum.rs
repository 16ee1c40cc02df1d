//! A single value. Decoders pass such values to Arrow builders, and readers take them out of arrays.

use std::borrow::Cow;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{
    DataType as Arrow, Date32Type, Decimal128Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
    Time32MillisecondType, TimeUnit, TimestampMicrosecondType, TimestampMillisecondType,
};
use serde::{Deserialize, Serialize};

/// One value of a column. Two values of the same column compare in the order that Paimon uses for keys.
#[derive(Clone, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Datum<'a> {
    Null,
    Boolean(bool),
    /// Any integer, a date in days, a time in milliseconds, or a timestamp in microseconds.
    Integer(i64),
    Float(Float),
    /// The unscaled value. The scale is in the column's type.
    Decimal(i128),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// An array's elements, a row's members, or a map's entries. Each map entry is itself a list of a key and a value.
    List(Vec<Datum<'a>>),
}

/// A float in total order, which puts NaN last and -0 before 0. It is stored as its bits, because JSON has no NaN.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "u64", into = "u64")]
pub struct Float(pub f64);

impl From<u64> for Float {
    fn from(bits: u64) -> Self {
        Self(f64::from_bits(bits))
    }
}

impl From<Float> for u64 {
    fn from(float: Float) -> Self {
        float.0.to_bits()
    }
}

impl PartialEq for Float {
    fn eq(&self, other: &Self) -> bool {
        self.0.total_cmp(&other.0).is_eq()
    }
}

impl PartialOrd for Float {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.0.total_cmp(&other.0))
    }
}

impl<'a> Datum<'a> {
    pub fn float(value: impl Into<f64>) -> Self {
        Self::Float(Float(value.into()))
    }

    pub fn text(value: impl Into<Cow<'a, str>>) -> Self {
        Self::Text(value.into())
    }

    pub fn bytes(value: impl Into<Cow<'a, [u8]>>) -> Self {
        Self::Bytes(value.into())
    }

    /// Returns the value at `row`. Returns `Null` for a nested type, which is never a key and has no statistics.
    pub fn at(array: &'a dyn Array, row: usize) -> Self {
        if array.is_null(row) {
            return Self::Null;
        }
        match array.data_type() {
            Arrow::Boolean => Self::Boolean(array.as_boolean().value(row)),
            Arrow::Int8 => Self::Integer(array.as_primitive::<Int8Type>().value(row).into()),
            Arrow::Int16 => Self::Integer(array.as_primitive::<Int16Type>().value(row).into()),
            Arrow::Int32 => Self::Integer(array.as_primitive::<Int32Type>().value(row).into()),
            Arrow::Int64 => Self::Integer(array.as_primitive::<Int64Type>().value(row)),
            Arrow::Date32 => Self::Integer(array.as_primitive::<Date32Type>().value(row).into()),
            Arrow::Timestamp(TimeUnit::Microsecond, _) => {
                Self::Integer(array.as_primitive::<TimestampMicrosecondType>().value(row))
            }
            Arrow::Timestamp(TimeUnit::Millisecond, _) => {
                Self::Integer(array.as_primitive::<TimestampMillisecondType>().value(row).saturating_mul(1000))
            }
            Arrow::Time32(TimeUnit::Millisecond) => {
                Self::Integer(array.as_primitive::<Time32MillisecondType>().value(row).into())
            }
            Arrow::Float32 => Self::float(array.as_primitive::<Float32Type>().value(row)),
            Arrow::Float64 => Self::float(array.as_primitive::<Float64Type>().value(row)),
            Arrow::Decimal128(..) => Self::Decimal(array.as_primitive::<Decimal128Type>().value(row)),
            Arrow::Utf8 => Self::text(array.as_string::<i32>().value(row)),
            Arrow::Binary => Self::bytes(array.as_binary::<i32>().value(row)),
            _ => Self::Null,
        }
    }

    /// Like `at`, but also reads values of nested types.
    pub fn at_nested(array: &'a dyn Array, row: usize) -> Self {
        let items = |offsets: &[i32], items: &'a dyn Array| {
            Self::List((offsets[row]..offsets[row + 1]).map(|item| Self::at_nested(items, item as usize)).collect())
        };
        match array.data_type() {
            _ if array.is_null(row) => Self::Null,
            Arrow::List(_) => items(array.as_list::<i32>().value_offsets(), array.as_list::<i32>().values()),
            Arrow::Map(..) => items(array.as_map().value_offsets(), array.as_map().entries()),
            Arrow::Struct(_) => {
                Self::List(array.as_struct().columns().iter().map(|member| Self::at_nested(member, row)).collect())
            }
            _ => Self::at(array, row),
        }
    }

    /// Returns the items of a list, or an empty slice for any other value.
    pub fn items(&self) -> &[Datum<'a>] {
        if let Self::List(items) = self { items } else { &[] }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// Whether dropping the value may free memory.
    #[inline(always)]
    pub fn owns_memory(&self) -> bool {
        matches!(self, Self::Text(Cow::Owned(_)) | Self::Bytes(Cow::Owned(_)) | Self::List(_))
    }

    pub fn into_owned(self) -> Datum<'static> {
        match self {
            Self::Null => Datum::Null,
            Self::Boolean(value) => Datum::Boolean(value),
            Self::Integer(value) => Datum::Integer(value),
            Self::Float(value) => Datum::Float(value),
            Self::Decimal(value) => Datum::Decimal(value),
            Self::Text(value) => Datum::text(value.into_owned()),
            Self::Bytes(value) => Datum::bytes(value.into_owned()),
            Self::List(values) => Datum::List(values.into_iter().map(Datum::into_owned).collect()),
        }
    }
}

/// Returns the smallest number of bytes that holds `number` in two's complement.
pub fn twos_complement_width(number: i128) -> usize {
    // The XOR turns the leading sign bits into zeros. 136 is the 128 bits, plus 1 for the sign, plus 7 to round up.
    (136 - (number ^ (number >> 127)).leading_zeros() as usize) / 8
}

/// Decodes a big-endian number in two's complement, which is how Java writes the unscaled value of a decimal. Returns
/// `None` unless there are 1 to 16 bytes.
pub fn decode_signed_big_endian(bytes: &[u8]) -> Option<i128> {
    let (first, rest) = bytes.split_first().filter(|_| bytes.len() <= 16)?;
    Some(rest.iter().fold(i128::from(*first as i8), |value, byte| value << 8 | i128::from(*byte)))
}
