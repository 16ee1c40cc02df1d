//! Parses numbers from decimal digits. A number that would need rounding is refused.

use super::Numeral;

/// Parses a number such as `-123.45`, and returns its unscaled value at `scale`. Returns `None` if the text has another
/// form, or if the number would need rounding.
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

/// Parses 1 to 18 decimal digits.
#[inline]
pub fn parse_digits(digits: &[u8]) -> Option<i64> {
    if (1..=18).contains(&digits.len()) { append_digits(0, digits) } else { None }
}

#[inline]
fn append_digits(value: i64, digits: &[u8]) -> Option<i64> {
    digits.iter().try_fold(value, |value, digit| digit.is_ascii_digit().then(|| value * 10 + i64::from(digit - b'0')))
}

/// Like [`parse_decimal`], but also accepts an exponent. Java writes a small decimal that way, as in `1.5E-8`.
pub fn parse_scientific(text: &str, scale: u8) -> Option<i128> {
    parse_decimal(text.as_bytes(), scale).or_else(|| Numeral::parse(text)?.unscaled(scale))
}

#[cfg(test)]
mod tests {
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
}
