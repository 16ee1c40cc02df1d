//! Converts a decoded value to its column's lake type.
//!
//! A *misfit* is a value that the lake type cannot hold. The error then says what to do instead: widen the column, make
//! it text, or store the nearest value and keep the exact text (`nearest_misfit`).

use super::{postgres_text, spatial, wide_decimal};
use crate::changelog::{DataType, Datum, hex, parse_decimal, parse_digits, value_to_text};
use crate::sources::values::{BadValue, DecodeResult, MICROS_PER_DAY, Misfit, collect_array, nearest_misfit};

/// A conversion from a column's decoded type to its lake type.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueConversion {
    Text,
    Hex,
    Utf8,
    SignedInteger,
    /// Converts the BOOLEAN of a `TINYINT(1)` to an integer.
    BooleanToInteger,
    /// Parses the text of a number whose declaration allows more than 38 digits.
    Decimal,
    Double,
    TruncateToMillis,
    Time,
    SetToArray,
    CompactJson,
    /// Reverses the bytes, so that the lowest byte comes first.
    ReverseBytes,
    Spatial,
    Point,
    Interval,
    Money,
    Bits(u32),
    Hstore,
}

impl ValueConversion {
    /// Whether the conversion is lossless, so that different values stay different. `TruncateToMillis` is lossless,
    /// because it is chosen only for columns with at most three fractional digits.
    pub fn is_lossless(self) -> bool {
        matches!(
            self,
            Self::Text
                | Self::Hex
                | Self::Utf8
                | Self::SignedInteger
                | Self::BooleanToInteger
                | Self::TruncateToMillis
                | Self::ReverseBytes
        )
    }

    pub fn apply(self, value: &Datum, from: &DataType, to: &DataType) -> DecodeResult<'static> {
        Ok(match (self, value, from, to) {
            (_, Datum::Null, ..) => Datum::Null,
            (_, Datum::List(items), DataType::Array(from), DataType::Array(to)) => {
                let elements = items.iter().map(|item| self.apply(item, from, to));
                return collect_array(elements, || postgres_text::format_array(items, from));
            }
            (Self::Text, ..) => Datum::text(value_to_text(value, from)),
            (Self::Hex, Datum::Bytes(bytes), ..) => Datum::text(hex(bytes)),
            (Self::ReverseBytes, Datum::Bytes(bytes), ..) => Datum::bytes(Vec::from_iter(bytes.iter().rev().copied())),
            (Self::SignedInteger, Datum::Decimal(number), ..) => {
                Datum::Integer((*number).try_into().map_err(|_| Misfit::NeedsWiderType(Datum::Decimal(*number)))?)
            }
            (Self::BooleanToInteger, Datum::Boolean(flag), ..) => Datum::Integer((*flag).into()),
            (Self::Decimal, Datum::Text(text), _, DataType::Decimal { scale, .. }) => {
                return wide_decimal::parse_wide_decimal(text, *scale);
            }
            (Self::Double, Datum::Float(number), ..) => Datum::Float(*number),
            (Self::Double, ..) => return parse_double(&value_to_text(value, from)),
            (Self::TruncateToMillis, Datum::Integer(micros), ..) => Datum::Integer(micros - micros % 1000),
            (_, Datum::Text(text), ..) => return self.convert_text(text, to).unwrap_or(Err(BadValue::Malformed)),
            _ => return Err(BadValue::Malformed),
        })
    }

    /// Returns `None` if the text is not of the expected form.
    fn convert_text(self, text: &str, to: &DataType) -> Option<DecodeResult<'static>> {
        Some(Ok(match self {
            Self::Utf8 => Datum::bytes(text.as_bytes().to_vec()),
            Self::SignedInteger => Datum::Integer(text.parse().ok()?),
            Self::Time => match parse_time_micros(text)? {
                micros @ 0..MICROS_PER_DAY if micros % 1000 == 0 => Datum::Integer(micros / 1000),
                micros => {
                    return Some(Err(nearest_misfit(text, Datum::Integer(micros.clamp(0, MICROS_PER_DAY - 1) / 1000))));
                }
            },
            Self::SetToArray if text.is_empty() => Datum::List(Vec::new()),
            Self::SetToArray => Datum::List(text.split(',').map(|member| Datum::text(member.to_owned())).collect()),
            Self::CompactJson => Datum::text(without_spaces(text)),
            Self::Spatial => Datum::text(spatial::wkt_to_geojson(text)?),
            Self::Point => Datum::text(spatial::point_to_geojson(text)?),
            Self::Interval => return postgres_text::convert_interval(text, to),
            Self::Money => return Some(postgres_text::convert_money(text, to)),
            Self::Bits(width) => return Some(postgres_text::convert_bit_string(text, width)),
            Self::Hstore => postgres_text::convert_hstore(text, to)?,
            Self::Text
            | Self::Hex
            | Self::BooleanToInteger
            | Self::Decimal
            | Self::Double
            | Self::TruncateToMillis
            | Self::ReverseBytes => {
                return None;
            }
        }))
    }
}

/// Parses a decimal to the nearest DOUBLE. This is used only where the mapping asks for a DOUBLE.
pub fn parse_double(decimal: &str) -> DecodeResult<'static> {
    decimal.parse::<f64>().map(Datum::float).map_err(|_| BadValue::Malformed)
}

/// Parses a time such as `-838:59:59.5` to microseconds.
pub fn parse_time_micros(text: &str) -> Option<i64> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text.trim_start_matches('+')), |text| (-1, text));
    let (hours, (minutes, seconds)) =
        text.split_once(':').and_then(|(hours, rest)| Some((hours, rest.split_once(':')?)))?;
    let minutes = i128::from(parse_digits(hours.as_bytes())?) * 60 + i128::from(parse_digits(minutes.as_bytes())?);
    (sign * (minutes * 60_000_000).checked_add(parse_decimal(seconds.as_bytes(), 6)?)?).try_into().ok()
}

fn without_spaces(json: &str) -> String {
    let (mut quoted, mut escaped, mut compact) = (false, false, json.to_owned());
    compact.retain(|character| {
        quoted ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        quoted || character != ' '
    });
    compact
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the text of the converted value, prefixed with `!` if the value is a misfit.
    fn converted_text(conversion: ValueConversion, text: &str, to: &str) -> String {
        let to = to.parse().unwrap();
        match conversion.apply(&Datum::text(text), &DataType::String, &to) {
            Ok(value) => value_to_text(&value, &to),
            Err(BadValue::Misfit(misfit)) if *misfit == Misfit::NeedsText => "!text".into(),
            Err(BadValue::Misfit(misfit)) => format!("!{}", value_to_text(misfit.substitute(), &to)),
            Err(BadValue::Malformed) => panic!("{text} is malformed"),
        }
    }

    #[test]
    fn a_value_is_kept_or_flagged() {
        for (conversion, text, to, expected) in [
            (ValueConversion::Time, "23:59:59.999000", "TIME", "23:59:59.999"),
            (ValueConversion::Time, "01:02:03.0045", "TIME", "!01:02:03.004"),
            (ValueConversion::Time, "24:00:00", "TIME", "!23:59:59.999"),
            (ValueConversion::Time, "-00:00:01", "TIME", "!00:00:00"),
            (ValueConversion::Double, "1000000000000000000000.00", "DOUBLE", "1e21"),
            (ValueConversion::Double, "9007199254740993", "DOUBLE", "9007199254740992.0"),
            (ValueConversion::CompactJson, r#"{"a b": ["\\", "\" ,"]}"#, "STRING", r#"{"a b":["\\","\" ,"]}"#),
            (ValueConversion::Interval, "-1 days +02:00:00.5", "BIGINT", "-79199500000"),
            (ValueConversion::Interval, "1 mon", "BIGINT", "!2629800000000"),
            (ValueConversion::Interval, "178000000 years", "BIGINT", "!9223372036854775807"),
            (ValueConversion::Interval, "1 year 2 mons 3 days -04:05:06.7", "STRING", "P1Y2M3DT-4H-5M-6.7S"),
            (ValueConversion::Money, "-$1,234.50", "DECIMAL(38, 2)", "-1234.50"),
            (ValueConversion::Money, "(1.234,50 €)", "STRING", "-1234.50"),
            (ValueConversion::Money, "￥1,234", "DECIMAL(38, 2)", "!text"),
            (ValueConversion::Bits(12), "101000000011", "BYTES", "Awo="),
            (ValueConversion::Bits(12), "1", "BYTES", "!AQ=="),
            (
                ValueConversion::Hstore,
                r#""a"=>NULL, "b\""=>"=>, \\""#,
                "MAP<STRING, STRING>",
                r#"{"a":null,"b\"":"=>, \\"}"#,
            ),
        ] {
            assert_eq!(converted_text(conversion, text, to), expected, "{text}");
        }
    }
}
