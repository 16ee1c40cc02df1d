//! Decimal numbers of up to 76 digits, for rounding as Java's `BigDecimal` does.

use arrow::datatypes::i256;

use crate::changelog::{DataType, Datum};

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    /// A half goes away from zero.
    HalfUp,
    Down,
    Floor,
    Ceiling,
}

#[derive(Clone, Copy)]
pub struct ExactDecimal {
    pub unscaled: i256,
    pub scale: i32,
}

/// Returns `None` for a power of more than 76 digits.
pub fn power_of_ten(exponent: i32) -> Option<i256> {
    let exponent = u32::try_from(exponent).ok()?;
    10i128.checked_pow(exponent).map(i256::from_i128).or_else(|| i256::from_i128(10).checked_pow(exponent))
}

pub fn fits_precision(unscaled: i128, precision: u8) -> bool {
    unscaled.unsigned_abs() < 10u128.pow(precision.into())
}

impl ExactDecimal {
    pub fn new(unscaled: i128, scale: impl Into<i32>) -> Self {
        Self { unscaled: i256::from_i128(unscaled), scale: scale.into() }
    }

    /// Converts a value to an exact decimal. A float becomes the shortest decimal that parses back to it. Returns
    /// `None` for NaN, the infinities and values that are not numbers.
    pub fn from_datum(value: &Datum, data_type: &DataType) -> Option<Self> {
        match (value, data_type) {
            (Datum::Boolean(value), _) => Some(Self::new((*value).into(), 0)),
            (Datum::Integer(value), _) => Some(Self::new((*value).into(), 0)),
            (Datum::Decimal(unscaled), DataType::Decimal { scale, .. }) => Some(Self::new(*unscaled, *scale)),
            (Datum::Float(value), DataType::Float) => Self::parse(&format!("{:e}", value.0 as f32)),
            (Datum::Float(value), _) => Self::parse(&format!("{:e}", value.0)),
            (Datum::Text(text), _) => Self::parse(text),
            _ => None,
        }
    }

    /// Parses a number. Significant digits after the 70th are dropped, since they cannot affect a rounding to 38
    /// digits.
    pub fn parse(text: &str) -> Option<Self> {
        let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let unsigned = number.strip_prefix(['+', '-']).unwrap_or(number);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let digits = || whole.bytes().chain(fraction.bytes());
        if digits().next().is_none() || !digits().all(|digit| digit.is_ascii_digit()) {
            return None;
        }
        let mut significant = digits().skip_while(|digit| *digit == b'0');
        let append =
            |value: i256, digit: u8| value.wrapping_mul(10.into()).wrapping_add(i32::from(digit - b'0').into());
        let magnitude = significant.by_ref().take(70).fold(i256::ZERO, append);
        let scale = fraction.len() as i64 - significant.count() as i64 - i64::from(exponent.parse::<i32>().ok()?);
        let unscaled = if number.starts_with('-') { magnitude.wrapping_neg() } else { magnitude };
        Some(Self { unscaled, scale: scale.clamp(-1_000_000, 1_000_000) as i32 })
    }

    pub fn digits(self) -> i32 {
        match self.unscaled.to_i128() {
            Some(small) => small.unsigned_abs().checked_ilog10().map_or(1, |log| log as i32 + 1),
            None => self.unscaled.wrapping_abs().to_string().len() as i32,
        }
    }

    /// Rounds to at most `scale` digits after the point. A negative scale rounds before the point.
    pub fn rounded(self, scale: i32, rounding: Rounding) -> Self {
        if scale >= self.scale {
            return self;
        }
        let unit = power_of_ten(self.scale.saturating_sub(scale)).unwrap_or(i256::MAX);
        let (whole, rest) = (self.unscaled.wrapping_div(unit), self.unscaled.wrapping_rem(unit));
        let away = match rounding {
            Rounding::HalfUp => rest.wrapping_abs() >= unit.wrapping_sub(rest.wrapping_abs()),
            Rounding::Down => false,
            Rounding::Floor => rest.is_negative(),
            Rounding::Ceiling => rest.is_positive(),
        };
        Self { unscaled: if away { whole.wrapping_add(rest.signum()) } else { whole }, scale }
    }

    /// Converts the number to this scale and returns its unscaled value, or `None` if that does not fit in 128 bits.
    pub fn unscaled_at(self, scale: u8, rounding: Rounding) -> Option<i128> {
        match self.rounded(scale.into(), rounding) {
            Self { unscaled: i256::ZERO, .. } => Some(0),
            rounded => {
                rounded.unscaled.checked_mul(power_of_ten(i32::from(scale).saturating_sub(rounded.scale))?)?.to_i128()
            }
        }
    }

    /// The nearest value of `to`, which is FLOAT or DOUBLE.
    pub fn to_float(self, to: &DataType) -> f64 {
        match self.unscaled.to_i128() {
            // Both numbers are exact as doubles, so their quotient is rounded once.
            Some(small)
                if *to == DataType::Double && small.unsigned_abs() < 1 << 53 && (0..=18).contains(&self.scale) =>
            {
                small as f64 / 10i64.pow(self.scale as u32) as f64
            }
            _ => parse_float(&format!("{}e{}", self.unscaled, -i64::from(self.scale)), to).unwrap_or(f64::NAN),
        }
    }
}

pub fn parse_float(text: &str, to: &DataType) -> Option<f64> {
    if *to == DataType::Float { text.parse::<f32>().ok().map(f64::from) } else { text.parse().ok() }
}
