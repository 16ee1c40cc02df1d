//! Chooses a DECIMAL for a column whose declaration allows more digits than the 38 that the lake has.
//!
//! The precision is always 38. The scale is the largest that a value has needed so far.

use serde::{Deserialize, Serialize};

use crate::changelog::{DataType, Datum, DigitCounts, MAX_PRECISION, parse_decimal};
use crate::sources::values::{BadValue, DecodeResult, nearest_misfit};

const MAX_UNSCALED: i128 = 10i128.pow(MAX_PRECISION) - 1;
/// A value with up to this many digits before the point always fits, even if the scale has to shrink. That still leaves
/// 18 of the 38 digits for the fraction. Rounding to 18 places distorts a sum far less than capping a large number
/// does.
const GUARANTEED_INTEGER_DIGITS: u32 = 20;

/// Remembers the digits that a column's values have needed, and chooses the scale from them.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ScaleChooser {
    whole: u32,
    scale: u32,
    /// How many numbers were inserted since the table's copy began. `too_long` counts those with more than 38 digits.
    numbers: u64,
    too_long: u64,
}

impl ScaleChooser {
    pub fn data_type(self) -> DataType {
        DataType::Decimal { precision: MAX_PRECISION as u8, scale: self.scale() }
    }

    pub fn scale(self) -> u8 {
        self.scale.min(MAX_PRECISION) as u8
    }

    /// Whether most of the column's values have more than 38 digits, so that the column should be text.
    pub fn is_mostly_too_long(self) -> bool {
        self.too_long > self.numbers / 2
    }

    pub fn reset_counts(&mut self) {
        (self.numbers, self.too_long) = (0, 0);
    }

    /// Adjusts the scale to these values, as far as 38 digits allow. Each value comes with a flag that says whether its
    /// row was inserted.
    pub fn adjust_to_values<'a>(&mut self, values: impl Iterator<Item = (&'a str, bool)>) {
        let mut larger = Vec::new();
        for (text, is_inserted) in values {
            let Some(digits) = count_digits(text) else { continue };
            self.numbers += u64::from(is_inserted);
            self.too_long += u64::from(is_inserted && digits.whole + digits.places > MAX_PRECISION);
            if digits.whole > self.whole || digits.places > self.scale {
                larger.push(digits);
            }
        }
        let wholes = || larger.iter().map(|digits| digits.whole);
        self.whole = wholes().filter(|whole| *whole <= GUARANTEED_INTEGER_DIGITS).fold(self.whole, u32::max);
        let fitting = larger.iter().filter(|digits| self.whole.max(digits.whole) + digits.places <= MAX_PRECISION);
        let room = MAX_PRECISION.saturating_sub(self.whole);
        self.scale = fitting.map(|digits| digits.places).fold(self.scale.min(room), u32::max);
        self.whole = wholes().filter(|whole| whole + self.scale <= MAX_PRECISION).fold(self.whole, u32::max);
    }
}

/// Counts the digits that a number such as `-012.340` needs before and after the point. Returns `None` for NaN and the
/// infinities. A `Numeral` cannot be used here, because these numbers can have any length.
fn count_digits(text: &str) -> Option<DigitCounts> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_number = whole.ends_with(|last: char| last.is_ascii_digit());
    is_number.then(|| DigitCounts {
        whole: whole.trim_start_matches(['-', '0']).len() as u32,
        places: fraction.trim_end_matches('0').len() as u32,
    })
}

/// Parses a number's text as a DECIMAL(38, `scale`).
pub fn parse_wide_decimal(text: &str, scale: u8) -> DecodeResult<'static> {
    let parse = |text: &str| {
        parse_decimal(text.as_bytes(), scale).filter(|unscaled| (-MAX_UNSCALED..=MAX_UNSCALED).contains(unscaled))
    };
    if let Some(exact) = parse(text) {
        return Ok(Datum::Decimal(exact));
    } else if text == "NaN" {
        return Err(nearest_misfit(text, Datum::Null));
    } else if !text.is_ascii() {
        return Err(BadValue::Malformed);
    }
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let kept = text.find('.').map_or(text.len(), |point| text.len().min(point + 1 + usize::from(scale)));
    let rounds_up = text.as_bytes().get(kept).is_some_and(|next| *next >= b'5');
    let magnitude =
        parse(&text[..kept]).map_or(MAX_UNSCALED, |cut| MAX_UNSCALED.min(cut.abs() + i128::from(rounds_up)));
    Err(nearest_misfit(text, Datum::Decimal(sign * magnitude)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chooser_after(batches: &[&[&str]]) -> ScaleChooser {
        let mut chooser = ScaleChooser::default();
        batches.iter().for_each(|batch| chooser.adjust_to_values(batch.iter().map(|text| (*text, true))));
        chooser
    }

    #[test]
    fn the_scale_holds_all_values_that_one_type_can() {
        let (huge, thirty_places) = ("9".repeat(37), format!("0.{}", "3".repeat(30)));
        for (batches, scale) in [
            (&[&["999.99", "-1199.500", "NaN", "-Infinity"][..]][..], 2),
            (&[&["1"], &["0.33333333333333333333"], &["12.5"]], 20),
            (&[&["0.25", &huge]], 2),
            (&[&[&huge], &["0.25", "0.5"]], 1),
            (&[&[&thirty_places], &["10000000000"]], 27),
            (&[&["1.5", &format!("0.{}", "3".repeat(50)), "2"]], 1),
        ] {
            assert_eq!(chooser_after(batches).scale, scale, "{batches:?}");
        }
    }

    #[test]
    fn text_is_for_a_majority_of_long_numbers() {
        let long = "7".repeat(39);
        assert!(!chooser_after(&[&["1", &long, "NaN"]]).is_mostly_too_long());
        assert!(chooser_after(&[&["1", &long], &[&long]]).is_mostly_too_long());
    }

    #[test]
    fn a_number_that_does_not_fit_gets_the_nearest_that_does() {
        assert_eq!(parse_wide_decimal("-1.500", 2), Ok(Datum::Decimal(-150)));
        for (text, nearest) in [
            ("-0.005", Datum::Decimal(-1)),
            ("0.9949", Datum::Decimal(99)),
            (&"9".repeat(37), Datum::Decimal(MAX_UNSCALED)),
            (&format!("{}.999", "9".repeat(36)), Datum::Decimal(MAX_UNSCALED)),
            ("-Infinity", Datum::Decimal(-MAX_UNSCALED)),
            ("NaN", Datum::Null),
        ] {
            assert_eq!(parse_wide_decimal(text, 2), Err(nearest_misfit(text, nearest)));
        }
    }
}
