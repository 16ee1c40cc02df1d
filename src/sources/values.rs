//! What all decoders share: the outcomes of decoding a value, and the arithmetic of decimals and dates.

use crate::changelog::Datum;

pub const MICROS_PER_DAY: i64 = 86_400_000_000;

pub type Decoded<'a> = Result<Datum<'a>, BadValue>;

#[derive(Debug, PartialEq)]
pub enum BadValue {
    /// A real value that the lake type cannot hold, such as a zero date. `instead` is NULL, or has NULL in its place.
    Unholdable { what: &'static str, instead: Box<Datum<'static>> },
    /// The same, where NULL would lose too much.
    NeedsText(&'static str),
    /// A value that a mapping which the user chose changes into another.
    Coerced { warning: &'static str, instead: Box<Datum<'static>> },
    /// Bytes that are no value of the column's type.
    Malformed,
}

pub fn unholdable(what: &'static str) -> BadValue {
    BadValue::Unholdable { what, instead: Box::new(Datum::Null) }
}

#[inline]
pub fn utf8(bytes: &[u8]) -> Result<&str, BadValue> {
    str::from_utf8(bytes).map_err(|_| BadValue::Malformed)
}

/// The unscaled value of `-123.45` at `scale`. `None` if it is no plain number, or would need rounding.
pub fn parse_decimal(text: &[u8], scale: u8) -> Option<i128> {
    let (negative, digits) = text.strip_prefix(b"-").map_or((false, text), |digits| (true, digits));
    let mut parts = digits.splitn(2, |byte| *byte == b'.');
    let (whole, fraction) = (parts.next().filter(|whole| !whole.is_empty())?, parts.next().unwrap_or_default());
    let (fraction, excess) = fraction.split_at(fraction.len().min(scale.into()));
    if excess.iter().any(|digit| *digit != b'0') {
        return None;
    }
    let missing = u32::from(scale) - fraction.len() as u32;
    // Most values fit in 64 bits, where the arithmetic is several times faster.
    let value = if whole.len() + usize::from(scale) <= 18 {
        (append_digits(append_digits(0, whole)?, fraction)? * 10i64.pow(missing)).into()
    } else {
        let append = |value: i128, chunk: &[u8]| {
            value.checked_mul(10i128.pow(chunk.len() as u32))?.checked_add(parse_digits(chunk)?.into())
        };
        whole.chunks(18).chain(fraction.chunks(18)).try_fold(0, append)?.checked_mul(10i128.checked_pow(missing)?)?
    };
    Some(if negative { -value } else { value })
}

/// One to eighteen decimal digits.
#[inline]
pub fn parse_digits(digits: &[u8]) -> Option<i64> {
    if (1..=18).contains(&digits.len()) { append_digits(0, digits) } else { None }
}

#[inline]
fn append_digits(value: i64, digits: &[u8]) -> Option<i64> {
    digits.iter().try_fold(value, |value, digit| digit.is_ascii_digit().then(|| value * 10 + i64::from(digit - b'0')))
}

/// Days since 1970 in the proleptic Gregorian calendar, or `None` if there is no such day. Postgres's dates go far
/// beyond the years that `chrono` takes.
#[inline]
pub fn days_since_epoch(year: i64, month: i64, day: i64) -> Option<i64> {
    const DAYS_BEFORE: [i64; 13] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365];
    let leap_days_through = |year: i64| year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    let first_of = |month: i64| {
        let before = DAYS_BEFORE.get(usize::try_from(month - 1).ok()?)?;
        Some((year - 1970) * 365 + before + leap_days_through(year - i64::from(month <= 2)) - leap_days_through(1969))
    };
    let days = first_of(month)? + day - 1;
    (day >= 1 && ((day <= 28 && month <= 12) || days < first_of(month + 1)?)).then_some(days)
}

#[cfg(test)]
mod tests {
    use chrono::{Datelike, NaiveDate};

    use super::*;

    #[test]
    fn decimals_are_exact_or_refused() {
        assert_eq!(parse_decimal(b"-0.05", 2), Some(-5));
        assert_eq!(parse_decimal(b"007", 3), Some(7000));
        assert_eq!(parse_decimal(b"1.500", 1), Some(15));
        assert_eq!(parse_decimal("9".repeat(38).as_bytes(), 0), Some(10i128.pow(38) - 1));
        for refused in ["1.25", "", "-", "NaN", "1e3", "1.2.0", &"9".repeat(40)] {
            assert_eq!(parse_decimal(refused.as_bytes(), 1), None, "{refused}");
        }
    }

    #[test]
    fn days_agree_with_chrono() {
        for date in NaiveDate::from_ymd_opt(-410, 1, 1).unwrap().iter_days().take(1_000_000) {
            let days = days_since_epoch(date.year().into(), date.month().into(), date.day().into());
            assert_eq!(days, Some(date.to_epoch_days().into()));
        }
        for (year, month, day) in [(0, 0, 0), (2023, 2, 29), (2024, 13, 1), (2024, 4, 31), (2024, 1, 0)] {
            assert_eq!(days_since_epoch(year, month, day), None);
        }
    }
}
