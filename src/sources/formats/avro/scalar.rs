//! Avro's types that are not nested, with their logical types.

use std::sync::Arc;

use chrono::DateTime;
use uuid::Uuid;

use super::cursor::{Cursor, mismatch};
use crate::changelog::{DataType, Datum, decode_signed_big_endian};
use crate::error::Result;
use crate::sources::formats::connect::{decimal_text, time_text};
use crate::sources::formats::record::ValueBudget;

const MILLIS_PER_DAY: i64 = 86_400_000;
/// Writing a number as text takes quadratic time. This is enough for Postgres's longest `numeric`.
const MAX_DECIMAL_BYTES: usize = 64 * 1024;

#[derive(Clone)]
pub enum Scalar {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String,
    /// Holds the size of a `fixed`.
    Bytes(Option<usize>),
    Enum(Arc<[String]>),
    /// `limit` is the first unscaled value that is too large for the lake's DECIMAL, or zero if the type is text.
    Decimal {
        size: Option<usize>,
        scale: i32,
        limit: u128,
        lake_type: DataType,
    },
    /// A decimal with a scale for each value.
    BigDecimal,
    BinaryUuid,
    Date,
    TimeMillis,
    TimeMicros,
    Timestamp {
        micros_per_unit: i64,
        is_instant: bool,
    },
    /// It is stored as text, because the lake's timestamps have at most microsecond precision.
    NanoTimestamp {
        is_instant: bool,
    },
    Duration,
}

impl Scalar {
    pub fn decimal(size: Option<usize>, precision: usize, scale: usize) -> Self {
        let [precision, scale] = [precision, scale].map(|digits| i32::try_from(digits).unwrap_or(i32::MAX));
        let lake_type = DataType::decimal(precision, scale).unwrap_or(DataType::String);
        let limit = lake_type.precision_and_scale().map_or(0, |(precision, _)| 10u128.pow(precision.into()));
        Self::Decimal { size, scale, limit, lake_type }
    }

    pub fn data_type(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int,
            Self::Long => DataType::BigInt,
            Self::Float => DataType::Float,
            Self::Double => DataType::Double,
            Self::Bytes(_) => DataType::Bytes,
            Self::Decimal { lake_type, .. } => lake_type.clone(),
            Self::Date => DataType::Date,
            Self::TimeMillis => DataType::Time,
            Self::Timestamp { is_instant: true, .. } => DataType::TimestampTz,
            Self::Timestamp { is_instant: false, .. } => DataType::Timestamp,
            Self::Null
            | Self::String
            | Self::Enum(_)
            | Self::BigDecimal
            | Self::BinaryUuid
            | Self::TimeMicros
            | Self::NanoTimestamp { .. }
            | Self::Duration => DataType::String,
        }
    }

    /// Returns the type that a logical type is written as, or `None` if this is not a logical type.
    pub fn underlying(&self) -> Option<Self> {
        Some(match self {
            Self::Decimal { size, .. } => Self::Bytes(*size),
            Self::BigDecimal => Self::Bytes(None),
            Self::BinaryUuid => Self::Bytes(Some(16)),
            Self::Duration => Self::Bytes(Some(12)),
            Self::Date | Self::TimeMillis => Self::Int,
            Self::TimeMicros | Self::Timestamp { .. } | Self::NanoTimestamp { .. } => Self::Long,
            _ => return None,
        })
    }

    #[inline(always)]
    pub fn read<'a: 's, 's>(&'s self, cursor: &mut Cursor<'a>, budget: &mut ValueBudget) -> Result<Datum<'s>> {
        Ok(match self {
            Self::Null => Datum::Null,
            Self::Boolean => match cursor.array::<1>()? {
                [byte @ (0 | 1)] => Datum::Boolean(byte == 1),
                _ => return Err(mismatch("a boolean is neither 0 nor 1")),
            },
            Self::Int | Self::Date => Datum::Integer(cursor.int()?),
            Self::Long => Datum::Integer(cursor.long()?),
            Self::Float => Datum::float(f32::from_le_bytes(cursor.array()?)),
            Self::Double => Datum::float(f64::from_le_bytes(cursor.array()?)),
            Self::String => Datum::text(cursor.string()?),
            Self::Bytes(size) => Datum::bytes(read_bytes(cursor, *size)?),
            Self::Enum(symbols) => {
                let symbol = cursor.choose(&symbols[..])?;
                budget.count_bytes(symbol.len())?;
                Datum::text(symbol.as_str())
            }
            Self::Decimal { size, scale, limit, .. } => {
                let bytes = read_bytes(cursor, *size)?;
                match decode_unscaled(bytes).filter(|unscaled| unscaled.unsigned_abs() < *limit) {
                    Some(unscaled) => Datum::Decimal(unscaled),
                    None => decimal_as_text(bytes, (*scale).into(), budget)?,
                }
            }
            Self::BigDecimal => {
                let mut parts = Cursor::new(cursor.bytes()?);
                decimal_as_text(parts.bytes()?, parts.long()?, budget)?
            }
            Self::BinaryUuid => Datum::text(Uuid::from_bytes(cursor.array()?).to_string()),
            Self::TimeMillis => match cursor.int()? {
                millis @ 0..MILLIS_PER_DAY => Datum::Integer(millis),
                millis => Datum::text(time_text(millis * 1_000_000)),
            },
            Self::TimeMicros => {
                let micros = cursor.long()?;
                Datum::text(micros.checked_mul(1000).map_or_else(|| micros.to_string(), time_text))
            }
            Self::Timestamp { micros_per_unit, .. } => {
                let units = cursor.long()?;
                units.checked_mul(*micros_per_unit).map_or_else(|| Datum::text(units.to_string()), Datum::Integer)
            }
            Self::NanoTimestamp { is_instant } => nano_timestamp_text(cursor.long()?, *is_instant),
            Self::Duration => duration_text([cursor.array()?, cursor.array()?, cursor.array()?]),
        })
    }
}

#[inline(always)]
fn read_bytes<'a>(cursor: &mut Cursor<'a>, size: Option<usize>) -> Result<&'a [u8]> {
    match size {
        Some(size) => cursor.take(size),
        None => cursor.bytes(),
    }
}

/// A `fixed` may have more than 16 bytes, of which the first only repeat the sign.
#[inline]
fn decode_unscaled(bytes: &[u8]) -> Option<i128> {
    let (padding, digits) = bytes.split_at(bytes.len().saturating_sub(16));
    let unscaled = decode_signed_big_endian(digits)?;
    padding.iter().all(|byte| *byte == (unscaled >> 127) as u8).then_some(unscaled)
}

fn decimal_as_text(unscaled: &[u8], scale: i64, budget: &mut ValueBudget) -> Result<Datum<'static>> {
    let scale = i32::try_from(scale).ok().filter(|_| unscaled.len() <= MAX_DECIMAL_BYTES);
    let text = scale.and_then(|scale| decimal_text(unscaled, scale));
    let text = text.ok_or_else(|| mismatch("a decimal has no digits, or too many"))?;
    budget.count_bytes(text.len())?;
    Ok(Datum::text(text))
}

fn nano_timestamp_text(nanos: i64, is_instant: bool) -> Datum<'static> {
    Datum::text(format!("{:?}{}", DateTime::from_timestamp_nanos(nanos).naive_utc(), if is_instant { "Z" } else { "" }))
}

/// Writes a duration in the notation of ISO 8601.
fn duration_text(parts: [[u8; 4]; 3]) -> Datum<'static> {
    let [months, days, millis] = parts.map(u32::from_le_bytes);
    Datum::text(format!("P{months}M{days}DT{}.{:03}S", millis / 1000, millis % 1000))
}
