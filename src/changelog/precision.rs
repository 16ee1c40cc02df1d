//! Counts the digits that numbers need, and finds the DECIMAL type that holds them exactly.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{DataType, Numeral};

/// The largest precision of a DECIMAL.
pub const MAX_PRECISION: u32 = 38;
/// A DOUBLE holds every integer up to this one.
pub const MAX_EXACT_DOUBLE_INTEGER: u64 = 1 << 53;

/// How many digits a set of numbers needs before the decimal point (`whole`) and after it (`places`).
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct DigitCounts {
    pub whole: u32,
    pub places: u32,
}

impl DigitCounts {
    /// Returns `None` unless the type is an integer or a DECIMAL.
    pub fn from_type(data_type: &DataType) -> Option<Self> {
        let (precision, scale) = data_type.precision_and_scale()?;
        Some(Self { whole: (precision - scale).into(), places: scale.into() })
    }

    /// Trailing zeros, as in `1.50`, are counted, because they show the scale at the source. They are not counted if
    /// more than 19 digits follow the point, because that would leave too few digits before it.
    #[inline]
    pub fn from_numeral(numeral: &Numeral) -> Self {
        let written = numeral.written_places.filter(|places| *places <= MAX_PRECISION / 2);
        Self { whole: numeral.whole_digits(), places: written.unwrap_or(numeral.places()) }
    }

    /// Returns enough digits for the numbers of both `self` and `other`.
    #[inline]
    pub fn union(self, other: Self) -> Self {
        Self { whole: self.whole.max(other.whole), places: self.places.max(other.places) }
    }

    /// Reserves 10 digits before the point, as an INT has, or as many as fit. The column's type then need not change
    /// each time its values gain a digit.
    pub fn with_room_to_grow(self) -> Self {
        Self { whole: self.whole.max(MAX_PRECISION.saturating_sub(self.places).min(10)), ..self }
    }

    /// Returns the DECIMAL type with these digits, or `None` if there are too many.
    #[inline]
    pub fn decimal_type(self) -> Option<&'static DataType> {
        static BY_PRECISION_AND_SCALE: LazyLock<Vec<Vec<DataType>>> = LazyLock::new(|| {
            let of_precision =
                |precision| (0..=precision).map(|scale| DataType::Decimal { precision, scale }).collect();
            (1..=MAX_PRECISION as u8).map(of_precision).collect()
        });
        let precision = self.whole.saturating_add(self.places).max(1);
        BY_PRECISION_AND_SCALE.get(precision as usize - 1)?.get(self.places as usize)
    }
}
