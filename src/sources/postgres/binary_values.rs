//! Values in Postgres's binary form, as COPY sends them.

use chrono::{DateTime, Datelike};

use super::pgoutput::EPOCH_MICROS;
use crate::changelog::{DataType, Datum};
use crate::sources::values::{BadValue, DecodeResult, MICROS_PER_DAY, infinity_misfit, nearest_misfit, utf8};

#[inline(always)]
pub fn decode<'a>(lake: &DataType, bytes: &'a [u8]) -> DecodeResult<'a> {
    Ok(match lake {
        DataType::Boolean => Datum::Boolean(fixed_bytes(bytes)? != [0]),
        DataType::SmallInt => Datum::Integer(i16::from_be_bytes(fixed_bytes(bytes)?).into()),
        DataType::Int => Datum::Integer(i32::from_be_bytes(fixed_bytes(bytes)?).into()),
        DataType::BigInt => Datum::Integer(i64::from_be_bytes(fixed_bytes(bytes)?)),
        DataType::Float => Datum::float(
            Some(f32::from_be_bytes(fixed_bytes(bytes)?)).filter(|value| !value.is_nan()).unwrap_or(f32::NAN),
        ),
        DataType::Double => Datum::float(
            Some(f64::from_be_bytes(fixed_bytes(bytes)?)).filter(|value| !value.is_nan()).unwrap_or(f64::NAN),
        ),
        DataType::Decimal { scale, .. } => decode_numeric(bytes, *scale)?,
        DataType::String => Datum::text(utf8(bytes)?),
        DataType::Bytes => Datum::bytes(bytes),
        DataType::Date => match i32::from_be_bytes(fixed_bytes(bytes)?) {
            end @ (i32::MIN | i32::MAX) => return Err(infinity_misfit(end < 0, lake)),
            days => Datum::Integer(i64::from(days) + EPOCH_MICROS / MICROS_PER_DAY),
        },
        DataType::Timestamp | DataType::TimestampTz => match i64::from_be_bytes(fixed_bytes(bytes)?) {
            end @ (i64::MIN | i64::MAX) => return Err(infinity_misfit(end < 0, lake)),
            micros => Datum::Integer(micros.checked_add(EPOCH_MICROS).ok_or_else(|| far_future_misfit(micros, lake))?),
        },
        _ => return Err(BadValue::Malformed),
    })
}

/// Handles a timestamp in the last thirty years of Postgres's range. Postgres counts from the year 2000, so these
/// timestamps overflow a 64-bit count of microseconds since 1970.
#[cold]
fn far_future_misfit(micros: i64, lake: &DataType) -> BadValue {
    // The calendar repeats every 400 years, so an earlier date that `chrono` knows has the same day and time.
    const MICROS_PER_400_YEARS: i64 = 146_097 * MICROS_PER_DAY;
    let Some(earlier) = DateTime::from_timestamp_micros(micros % MICROS_PER_400_YEARS + EPOCH_MICROS) else {
        return BadValue::Malformed;
    };
    let year = i64::from(earlier.year()) + micros / MICROS_PER_400_YEARS * 400;
    let rest = earlier.format("%m-%d %H:%M:%S%.6f").to_string();
    let zone = if *lake == DataType::TimestampTz { "+00" } else { "" };
    nearest_misfit(
        format!("{year}-{}{zone}", rest.trim_end_matches('0').trim_end_matches('.')),
        Datum::Integer(i64::MAX),
    )
}

fn fixed_bytes<const N: usize>(bytes: &[u8]) -> Result<[u8; N], BadValue> {
    bytes.try_into().map_err(|_| BadValue::Malformed)
}

/// Decodes a `numeric`: a header with the first digit's weight and the sign, followed by digits in base 10,000.
fn decode_numeric(bytes: &[u8], scale: u8) -> DecodeResult<'static> {
    let ([_count, weight, sign, _scale, digits @ ..], []) = bytes.as_chunks::<2>() else {
        return Err(BadValue::Malformed);
    };
    // 0 is positive and 0x4000 is negative. Any other sign marks a value that is not a finite number.
    let sign = match u16::from_be_bytes(*sign) {
        0 => 1,
        0x4000 => -1,
        _ => return Err(nearest_misfit("NaN", Datum::Null)),
    };
    let mut exponent = 4 * i32::from(i16::from_be_bytes(*weight)) + i32::from(scale);
    let mut unscaled = Some(0i128);
    for digit in digits.iter().map(|digit| u16::from_be_bytes(*digit)) {
        let power = 10i128.checked_pow(exponent.unsigned_abs());
        let part = power.and_then(|power| {
            if exponent < 0 { Some(i128::from(digit) / power) } else { power.checked_mul(digit.into()) }
        });
        unscaled = unscaled.zip(part).and_then(|(sum, part)| sum.checked_add(part));
        exponent -= 4;
    }
    unscaled.map(|value| Datum::Decimal(sign * value)).ok_or(BadValue::Malformed)
}
