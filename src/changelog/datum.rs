//! One value, on its way from a decoder into an Arrow builder, or picked out of an array.

use std::borrow::Cow;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{
    DataType as Arrow, Date32Type, Decimal128Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
    Time32MillisecondType, TimeUnit, TimestampMicrosecondType, TimestampMillisecondType,
};

/// Two values of one column compare as Paimon orders keys.
#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum Datum<'a> {
    Null,
    Boolean(bool),
    /// Any integer, a date in days, a time in milliseconds, or a timestamp in microseconds.
    Integer(i64),
    Float(Float),
    /// Unscaled: the column's type has the scale.
    Decimal(i128),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// An array's elements, a row's members, or a map's entries, each a list of its key and its value.
    List(Vec<Datum<'a>>),
}

/// A float in total order, which puts NaN last and -0 before 0.
#[derive(Clone, Copy, Debug)]
pub struct Float(pub f64);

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

    /// The value at `row`, or `Null` for a type that is never a key and has no statistics.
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

    /// Like `at`, and of nested types too.
    pub fn with_elements(array: &'a dyn Array, row: usize) -> Self {
        let items = |offsets: &[i32], items: &'a dyn Array| {
            Self::List((offsets[row]..offsets[row + 1]).map(|item| Self::with_elements(items, item as usize)).collect())
        };
        match array.data_type() {
            _ if array.is_null(row) => Self::Null,
            Arrow::List(_) => items(array.as_list::<i32>().value_offsets(), array.as_list::<i32>().values()),
            Arrow::Map(..) => items(array.as_map().value_offsets(), array.as_map().entries()),
            Arrow::Struct(_) => {
                Self::List(array.as_struct().columns().iter().map(|member| Self::with_elements(member, row)).collect())
            }
            _ => Self::at(array, row),
        }
    }

    /// Empty unless this is a list.
    pub fn items(&self) -> &[Datum<'a>] {
        if let Self::List(items) = self { items } else { &[] }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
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

/// How many bytes the number takes in two's complement.
pub fn shortest_width(number: i128) -> usize {
    (136 - (number ^ (number >> 127)).leading_zeros() as usize) / 8
}

/// A number in two's complement, as Java writes the digits of a decimal. `None` unless it has 1 to 16 bytes.
pub fn signed_big_endian(bytes: &[u8]) -> Option<i128> {
    let (first, rest) = bytes.split_first().filter(|_| bytes.len() <= 16)?;
    Some(rest.iter().fold(i128::from(*first as i8), |value, byte| value << 8 | i128::from(*byte)))
}
