//! Numbers that a source writes in decimal digits. This module finds the types that hold such a number exactly, and
//! records how the number was written.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, StringArray};
use serde::{Deserialize, Serialize};

use super::{DataType, Datum, value_to_text};

/// Any number of up to 15 digits survives a round trip through a DOUBLE.
const DOUBLE_ROUND_TRIP_LIMIT: u128 = 10u128.pow(15);
/// The powers of ten that a DOUBLE holds exactly.
const POWERS_OF_TEN: [f64; 23] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20,
    1e21, 1e22,
];

/// The number `coefficient` × 10^`exponent`. The coefficient does not end in a zero, so each number has one form.
#[derive(Clone, Copy, Debug)]
pub struct Numeral {
    is_negative: bool,
    coefficient: u128,
    exponent: i32,
    /// How many digits were written after the point. `None` if the number was written with an exponent.
    pub written_places: Option<u32>,
}

impl Numeral {
    /// Parses text such as `-12.50` or `1.5E-8`. Returns `None` for any other text, and for a number with far more
    /// digits than any type holds.
    #[inline(always)]
    pub fn parse(text: &str) -> Option<Self> {
        let (is_negative, text) = text.strip_prefix('-').map_or((false, text), |rest| (true, rest));
        let (whole, rest) = split_digits(text.as_bytes());
        let (fraction, rest) = rest.strip_prefix(b".").map_or((&[][..], rest), split_digits);
        let power = match rest {
            _ if whole.is_empty() => return None,
            [] => None,
            [b'e' | b'E', power @ ..] => Some(str::from_utf8(power).ok()?.parse::<i16>().ok()?),
            _ => return None,
        };
        let kept_fraction = trim_trailing_zeros(fraction);
        let kept_whole = if kept_fraction.is_empty() { trim_trailing_zeros(whole) } else { whole };
        let mut digits = kept_whole.iter().chain(kept_fraction).map(|digit| digit - b'0');
        // Most numbers fit in 64 bits, where the arithmetic is several times faster.
        let coefficient = match kept_whole.len() + kept_fraction.len() {
            ..=19 => digits.fold(0, |value, digit| value * 10 + u64::from(digit)).into(),
            _ => digits.try_fold(0u128, |value, digit| value.checked_mul(10)?.checked_add(digit.into()))?,
        };
        let shift = i32::try_from(whole.len() - kept_whole.len()).ok()? - i32::try_from(kept_fraction.len()).ok()?;
        Some(Self {
            is_negative,
            coefficient,
            exponent: if coefficient == 0 { 0 } else { shift.checked_add(power.unwrap_or(0).into())? },
            written_places: power.is_none().then_some(fraction.len() as u32),
        })
    }

    /// Creates a numeral from the unscaled value of a DECIMAL. An integer has the scale 0.
    #[inline]
    pub fn from_unscaled(unscaled: i128, scale: u8) -> Self {
        let mut coefficient = unscaled.unsigned_abs();
        let mut exponent = if coefficient == 0 { 0 } else { -i32::from(scale) };
        while coefficient != 0 && coefficient.is_multiple_of(10) {
            coefficient /= 10;
            exponent += 1;
        }
        Self { is_negative: unscaled < 0, coefficient, exponent, written_places: Some(scale.into()) }
    }

    /// Returns how many digits the number needs before the decimal point.
    #[inline]
    pub fn whole_digits(&self) -> u32 {
        let log10 =
            u64::try_from(self.coefficient).map_or_else(|_| self.coefficient.checked_ilog10(), u64::checked_ilog10);
        log10.map_or(0, |log10| (log10 + 1).saturating_add_signed(self.exponent))
    }

    /// Returns how many digits the number needs after the decimal point.
    #[inline]
    pub fn places(&self) -> u32 {
        self.exponent.min(0).unsigned_abs()
    }

    /// Returns the number's unscaled value in a DECIMAL of this scale, or `None` if it would need rounding.
    #[inline]
    pub fn unscaled(&self, scale: u8) -> Option<i128> {
        let zeros = u32::try_from(self.exponent.checked_add(scale.into())?).ok()?;
        let magnitude = i128::try_from(self.coefficient.checked_mul(10u128.checked_pow(zeros)?)?).ok()?;
        Some(if self.is_negative { -magnitude } else { magnitude })
    }

    /// Returns the DOUBLE that prints as this number, if there is one. `text` is the text that the number was parsed
    /// from.
    #[inline]
    pub fn as_exact_double(&self, text: &str) -> Option<f64> {
        match POWERS_OF_TEN.get(self.exponent.unsigned_abs() as usize) {
            // Both operands are exact, so the result is rounded once, as parsing would round it.
            Some(power) if self.coefficient < DOUBLE_ROUND_TRIP_LIMIT => {
                let coefficient = self.coefficient as i64 as f64;
                let magnitude = if self.exponent < 0 { coefficient / power } else { coefficient * power };
                Some(if self.is_negative { -magnitude } else { magnitude })
            }
            _ => text.parse().ok().filter(|double| self.is_shortest_text_of(*double)),
        }
    }

    /// Whether this number is the shortest text that parses to `double`. Two texts can be equally short and equally
    /// close. Then `serde_json` chooses one and the standard library the other, so both are tried.
    fn is_shortest_text_of(&self, double: f64) -> bool {
        let mut buffer = std::io::Cursor::new([0; 32]);
        let written = serde_json::to_writer(&mut buffer, &double).map(|()| buffer.position() as usize);
        let json_text = written.ok().and_then(|length| str::from_utf8(&buffer.get_ref()[..length]).ok());
        json_text.is_some_and(|text| self.equals_text(text)) || self.equals_text(&format!("{double:e}"))
    }

    /// Whether the text is this number, however it is spelled.
    pub fn equals_text(&self, text: &str) -> bool {
        let value =
            |numeral: &Self| (numeral.is_negative && numeral.coefficient != 0, numeral.coefficient, numeral.exponent);
        Self::parse(text).is_some_and(|other| value(&other) == value(self))
    }

    /// Formats the number without an exponent. Zeros are appended until it has `min_places` digits after the point.
    fn plain_text(&self, min_places: u32) -> String {
        let places = self.places().max(min_places);
        let zeros = "0".repeat(places.saturating_add_signed(self.exponent) as usize);
        let digits = format!("{:0>1$}", format!("{}{zeros}", self.coefficient), places as usize + 1);
        let (whole, fraction) = digits.split_at(digits.len() - places as usize);
        let (sign, point) = (if self.is_negative { "-" } else { "" }, if places > 0 { "." } else { "" });
        format!("{sign}{whole}{point}{fraction}")
    }
}

#[inline]
fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(|byte| !byte.is_ascii_digit()).unwrap_or(text.len()))
}

#[inline]
fn trim_trailing_zeros(digits: &[u8]) -> &[u8] {
    &digits[..digits.iter().rposition(|digit| *digit != b'0').map_or(0, |last| last + 1)]
}

/// How a source has written the numbers of one column: `10`, `10.0` or `10.00`. A numeric column does not store this,
/// but it is needed if the column is later converted to text. If the source has mixed spellings, the shortest is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NumberSpelling {
    /// The fewest digits after the point that a whole number has had.
    whole_places: Option<u8>,
    /// The fewest digits after the point that a number with a fraction has had.
    fraction_places: Option<u8>,
    /// Whether very large and very small numbers have an exponent.
    pub has_exponents: bool,
}

impl NumberSpelling {
    pub const INTEGERS: Self = Self { whole_places: Some(0), fraction_places: None, has_exponents: false };

    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    /// Returns this spelling, updated for one more number of the column.
    #[inline(always)]
    pub fn updated_for(self, numeral: &Numeral) -> Self {
        let Some(places) = numeral.written_places else { return Self { has_exponents: true, ..self } };
        let fewest = |known: Option<u8>| Some(known.unwrap_or(u8::MAX).min(places.try_into().unwrap_or(u8::MAX)));
        match numeral.places() {
            0 => Self { whole_places: fewest(self.whole_places), ..self },
            _ => Self { fraction_places: fewest(self.fraction_places), ..self },
        }
    }

    pub fn format_value(self, value: &Datum, data_type: &DataType) -> String {
        let usual = value_to_text(value, data_type);
        let numeral = Numeral::parse(&usual).filter(|numeral| numeral.written_places.is_some() || !self.has_exponents);
        let respelled = numeral.and_then(|numeral| {
            let places = if numeral.places() == 0 { self.whole_places } else { self.fraction_places };
            Some(numeral.plain_text(places?.into()))
        });
        respelled.unwrap_or(usual)
    }

    pub fn format_array(self, numbers: &dyn Array, data_type: &DataType) -> ArrayRef {
        let text = |row| numbers.is_valid(row).then(|| self.format_value(&Datum::at(numbers, row), data_type));
        Arc::new(StringArray::from_iter((0..numbers.len()).map(text)))
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn double(text: &str) -> Option<f64> {
        Numeral::parse(text)?.as_exact_double(text)
    }

    #[test]
    fn a_double_is_used_only_for_numbers_that_survive_a_round_trip() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..20_000 {
            let any = f64::from_bits(random.random());
            let short = f64::from(random.random::<i32>()) / 1000.0;
            for value in [any, short, random.random::<f32>().into()].into_iter().filter(|value| value.is_finite()) {
                for text in [format!("{value:?}"), format!("{value:E}"), serde_json::to_string(&value).unwrap()] {
                    assert_eq!(double(&text).map(f64::to_bits), Some(value.to_bits()), "{text}");
                }
            }
        }
        for text in ["12345678901234567.89", "9007199254740993.0", "0.10000000000000001", "1e400", "1e-400", "2e-324"] {
            assert_eq!(double(text), None, "{text}");
        }
    }

    #[test]
    fn a_decimal_is_exact_or_refused() {
        let unscaled = |text, scale| Numeral::parse(text)?.unscaled(scale);
        assert_eq!([unscaled("100e-2", 0), unscaled("-1.5E-7", 8), unscaled("0e99", 2)], [Some(1), Some(-15), Some(0)]);
        for text in ["0.125", "1e39", "", "-", ".5", "1e", "1x", "NaN"] {
            assert_eq!(unscaled(text, 2), None, "{text}");
        }
    }
}
