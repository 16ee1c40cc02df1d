//! One value of a message or a document, before it is converted to its column's type.

use std::borrow::Cow;

use crate::changelog::{DataType, Datum, DigitCounts, MAX_EXACT_DOUBLE_INTEGER, Numeral, value_to_text};

/// A value that is not NULL, with its own type. The type of its column may be wider.
#[derive(Clone)]
pub struct Cell<'a> {
    pub value: Datum<'a>,
    pub data_type: &'a DataType,
    /// The number's text as the source wrote it. A float without this text came in binary form, and has no exact
    /// digits.
    pub(super) source_text: Option<Cow<'a, str>>,
}

impl<'a> Cell<'a> {
    #[inline]
    pub fn new(value: Datum<'a>, data_type: &'a DataType) -> Self {
        Self { value, data_type, source_text: None }
    }

    #[inline]
    pub fn text(text: impl Into<Cow<'a, str>>) -> Self {
        Self::new(Datum::text(text), &DataType::String)
    }

    /// Decodes a JSON number. Its type is the first of BIGINT, DOUBLE, DECIMAL and STRING that holds it exactly.
    /// `NaN`, `Infinity` and `-Infinity` are DOUBLEs.
    pub fn from_json_number(json: &'a str) -> Self {
        // An integer that is too large for a BIGINT has no digits after the point. It never becomes a DOUBLE.
        let double = || Numeral::parse(json).filter(|numeral| numeral.written_places != Some(0))?.as_exact_double(json);
        let (value, data_type) = match json.parse() {
            Ok(integer) => (Datum::Integer(integer), &DataType::BigInt),
            Err(_) if let Some(double) = double() => (Datum::float(double), &DataType::Double),
            Err(_)
                if json.ends_with(['N', 'y'])
                    && let Ok(non_finite) = json.parse::<f64>() =>
            {
                (Datum::float(non_finite), &DataType::Double)
            }
            Err(_) => return Self::decimal(json),
        };
        Self { value, data_type, source_text: Some(json.into()) }
    }

    /// Decodes a number that its source stores as a decimal. The cell is text if no DECIMAL holds the number.
    pub fn decimal(written: impl Into<Cow<'a, str>>) -> Self {
        let written = written.into();
        let exact = Numeral::parse(&written).and_then(|numeral| {
            let digits = DigitCounts::from_numeral(&numeral);
            Some((digits.decimal_type()?, numeral.unscaled(digits.places.try_into().ok()?)?))
        });
        match exact {
            Some((data_type, unscaled)) => {
                Self { value: Datum::Decimal(unscaled), data_type, source_text: Some(written) }
            }
            None => Self::text(written),
        }
    }

    /// Creates a decimal from its unscaled value and its scale. Returns `None` if no DECIMAL holds it.
    #[inline]
    pub fn from_unscaled(unscaled: i128, scale: u8) -> Option<Self> {
        let precision = unscaled.unsigned_abs().checked_ilog10().map_or(0, |log10| log10 + 1);
        let digits = DigitCounts { whole: precision.saturating_sub(scale.into()), places: scale.into() };
        Some(Self::new(Datum::Decimal(unscaled), digits.decimal_type()?))
    }

    /// Returns `None` unless the value is a number with exact decimal digits.
    #[inline]
    pub(super) fn numeral(&self) -> Option<Numeral> {
        match (&self.source_text, &self.value, self.data_type) {
            (Some(written), ..) => Numeral::parse(written),
            (_, Datum::Integer(value), data_type) if data_type.is_integer() => {
                Some(Numeral::from_unscaled((*value).into(), 0))
            }
            (_, Datum::Decimal(value), DataType::Decimal { scale, .. }) => Some(Numeral::from_unscaled(*value, *scale)),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn is_huge_integer(&self) -> bool {
        matches!((&self.value, self.data_type), (Datum::Integer(value), DataType::BigInt) if value.unsigned_abs() > MAX_EXACT_DOUBLE_INTEGER)
    }

    pub fn into_text(self) -> Datum<'a> {
        Datum::Text(self.source_text.unwrap_or_else(|| value_to_text(&self.value, self.data_type).into()))
    }
}
