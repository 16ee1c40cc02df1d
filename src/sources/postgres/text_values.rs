//! Values in Postgres's text form, under the session settings that inlet chooses.

use super::array_text;
use crate::changelog::{DataType, Datum, parse_decimal, parse_digits};
use crate::sources::values::{
    BadValue, DecodeResult, MICROS_PER_DAY, Misfit, collect_array, days_since_epoch, infinity_misfit, nearest_misfit,
    utf8,
};

#[inline(always)]
pub fn decode<'a>(lake: &DataType, text: &'a [u8]) -> DecodeResult<'a> {
    let value = match lake {
        DataType::Boolean => {
            [b"f", b"t"].iter().position(|spelling| *spelling == text).map(|index| Datum::Boolean(index == 1))
        }
        DataType::TinyInt | DataType::SmallInt | DataType::Int | DataType::BigInt => match parse_digits(text) {
            Some(value) => Some(Datum::Integer(value)),
            None => utf8(text)?.parse().ok().map(Datum::Integer),
        },
        DataType::Float => utf8(text)?.parse::<f32>().ok().map(Datum::float),
        DataType::Double => utf8(text)?.parse::<f64>().ok().map(Datum::float),
        DataType::Decimal { .. } if text == b"NaN" => return Err(nearest_misfit("NaN", Datum::Null)),
        DataType::Decimal { scale, .. } => parse_decimal(text, *scale).map(Datum::Decimal),
        DataType::String => Some(Datum::text(utf8(text)?)),
        DataType::Bytes => parse_bytea_hex(text).map(Datum::bytes),
        DataType::Date | DataType::Timestamp | DataType::TimestampTz if text.ends_with(b"infinity") => {
            return Err(infinity_misfit(text.starts_with(b"-"), lake));
        }
        DataType::Date => parse_date(text).map(|(days, _)| Datum::Integer(days)),
        DataType::Timestamp | DataType::TimestampTz => match parse_timestamp(text).map(i64::try_from) {
            Some(Ok(micros)) => Some(Datum::Integer(micros)),
            Some(Err(_)) => return Err(nearest_misfit(utf8(text)?, Datum::Integer(i64::MAX))),
            None => None,
        },
        DataType::Array(element) => return parse_array(element, text),
        DataType::CoarseTimestamp { .. } | DataType::Time | DataType::Map(_) | DataType::Row(_) => {
            return Err(BadValue::Malformed);
        }
    };
    value.ok_or(BadValue::Malformed)
}

fn parse_bytea_hex(text: &[u8]) -> Option<Vec<u8>> {
    let (pairs, []) = text.strip_prefix(b"\\x")?.as_chunks::<2>() else { return None };
    let nibble = |digit: u8| char::from(digit).to_digit(16);
    pairs.iter().map(|[high, low]| Some((nibble(*high)? << 4 | nibble(*low)?) as u8)).collect()
}

/// Parses the date at the start of `2024-02-29…` or `0044-03-15… BC`. Returns the days since 1970, and the remaining
/// text that `…` stands for.
fn parse_date(text: &[u8]) -> Option<(i64, &[u8])> {
    let (text, before_christ) = text.strip_suffix(b" BC").map_or((text, false), |text| (text, true));
    let (year, rest) = text.split_at(text.iter().take(8).position(|byte| *byte == b'-')?);
    let [b'-', m1, m2, b'-', d1, d2, rest @ ..] = rest else { return None };
    let year = if before_christ { 1 - parse_digits(year)? } else { parse_digits(year)? };
    Some((days_since_epoch(year, parse_digits(&[*m1, *m2])?, parse_digits(&[*d1, *d2])?)?, rest))
}

fn parse_timestamp(text: &[u8]) -> Option<i128> {
    let (days, time) = parse_date(text)?;
    let [b' ', h1, h2, b':', m1, m2, b':', seconds @ ..] = time.strip_suffix(b"+00").unwrap_or(time) else {
        return None;
    };
    let minutes = parse_digits(&[*h1, *h2])? * 60 + parse_digits(&[*m1, *m2])?;
    (i128::from(days) * i128::from(MICROS_PER_DAY) + i128::from(minutes * 60_000_000))
        .checked_add(parse_decimal(seconds, 6)?)
}

/// Parses `{1,NULL,"a \"b\""}`. The lake's ARRAY type cannot represent a second dimension, or bounds that do not start
/// at 1.
fn parse_array(element: &DataType, text: &[u8]) -> DecodeResult<'static> {
    if text.starts_with(b"[") || text.starts_with(b"{{") {
        return Err(Misfit::NeedsText.into());
    }
    let mut rest = text.strip_prefix(b"{").and_then(|text| text.strip_suffix(b"}")).ok_or(BadValue::Malformed)?;
    let elements = std::iter::from_fn(|| {
        (!rest.is_empty()).then(|| match array_text::next_item(&mut rest).ok_or(BadValue::Malformed)? {
            Some(item) => decode(element, &item).map(Datum::into_owned),
            None => Ok(Datum::Null),
        })
    });
    collect_array(elements, || String::from_utf8_lossy(text).into_owned())
}
