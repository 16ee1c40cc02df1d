//! The well-known message types that stand for a single value, such as a timestamp.

use chrono::{DateTime, NaiveDate, SecondsFormat};

use crate::changelog::{DataType, Datum, decode_signed_big_endian};
use crate::sources::formats::connect::decimal_text;

const NANOS_PER_SECOND: i64 = 1_000_000_000;
/// The seconds since 1970 of the years 1 to 9999, which are the range of a `Timestamp`.
const TIMESTAMP_SECONDS: std::ops::RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;
const DECIMAL_PRECISION: u8 = 38;
const DECIMAL_SCALE: u8 = 9;
/// The time to write a number as text grows with the square of its length.
const MAX_DECIMAL_BYTES: usize = 64 << 10;

/// What becomes of a `Timestamp` that has more than the microseconds which a lake timestamp holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Nanoseconds {
    KeepAsText,
    Truncate,
}

#[derive(Clone, Copy)]
pub enum WellKnown {
    Timestamp(Nanoseconds),
    /// It becomes a number of seconds.
    Duration,
    Date,
    /// Confluent's decimal, whose scale is part of each value.
    Decimal,
}

impl WellKnown {
    pub fn from_name(full_name: &str, nanoseconds: Nanoseconds) -> Option<Self> {
        match full_name {
            "google.protobuf.Timestamp" => Some(Self::Timestamp(nanoseconds)),
            "google.protobuf.Duration" => Some(Self::Duration),
            "google.type.Date" => Some(Self::Date),
            "confluent.type.Decimal" => Some(Self::Decimal),
            _ => None,
        }
    }

    pub fn data_type(self) -> DataType {
        match self {
            Self::Timestamp(_) => DataType::TimestampTz,
            Self::Duration => DataType::Decimal { precision: 28, scale: 9 },
            Self::Date => DataType::Date,
            Self::Decimal => DataType::Decimal { precision: DECIMAL_PRECISION, scale: DECIMAL_SCALE },
        }
    }

    /// Combines the values of the message's fields. The result is text if the lake type cannot hold it, and `None` if
    /// the fields are not a valid value.
    pub fn combine(self, fields: &[Datum]) -> Option<Datum<'static>> {
        match (self, fields) {
            (Self::Timestamp(nanoseconds), &[Datum::Integer(seconds), Datum::Integer(nanos)]) => {
                timestamp(seconds, nanos, nanoseconds)
            }
            (Self::Duration, &[Datum::Integer(seconds), Datum::Integer(nanos)]) => {
                let total = i128::from(seconds) * i128::from(NANOS_PER_SECOND) + i128::from(nanos);
                Some(Datum::Decimal(total))
            }
            (Self::Date, &[Datum::Integer(year), Datum::Integer(month), Datum::Integer(day)]) => {
                // A zero stands for a part that the date lacks, such as the year of a birthday.
                let partial = || Datum::text(format!("{year:04}-{month:02}-{day:02}"));
                Some(epoch_days(year, month, day).map_or_else(partial, Datum::Integer))
            }
            (Self::Decimal, [Datum::Bytes(unscaled), _, Datum::Integer(scale)]) => {
                decimal(if unscaled.is_empty() { &[0] } else { &unscaled[..] }, (*scale).try_into().ok()?)
            }
            _ => None,
        }
    }
}

fn timestamp(seconds: i64, nanos: i64, nanoseconds: Nanoseconds) -> Option<Datum<'static>> {
    if !TIMESTAMP_SECONDS.contains(&seconds) || !(0..NANOS_PER_SECOND).contains(&nanos) {
        return None;
    }
    if nanos % 1000 == 0 || nanoseconds == Nanoseconds::Truncate {
        return Some(Datum::Integer(seconds * 1_000_000 + nanos / 1000));
    }
    Some(Datum::text(DateTime::from_timestamp(seconds, nanos as u32)?.to_rfc3339_opts(SecondsFormat::Nanos, true)))
}

fn epoch_days(year: i64, month: i64, day: i64) -> Option<i64> {
    let year = i32::try_from(year).ok().filter(|year| (1..=9999).contains(year))?;
    Some(NaiveDate::from_ymd_opt(year, month.try_into().ok()?, day.try_into().ok()?)?.to_epoch_days().into())
}

fn decimal(unscaled: &[u8], scale: i32) -> Option<Datum<'static>> {
    let rescale = |number: i128| {
        let added_places = i64::from(DECIMAL_SCALE) - i64::from(scale);
        let factor = 10i128.checked_pow(added_places.unsigned_abs().try_into().ok()?)?;
        if added_places >= 0 { number.checked_mul(factor) } else { (number % factor == 0).then(|| number / factor) }
    };
    let fits = |number: &i128| number.unsigned_abs() < 10u128.pow(DECIMAL_PRECISION.into());
    match decode_signed_big_endian(unscaled).and_then(rescale).filter(fits) {
        Some(number) => Some(Datum::Decimal(number)),
        None if unscaled.len() <= MAX_DECIMAL_BYTES => decimal_text(unscaled, scale).map(Datum::text),
        None => None,
    }
}
