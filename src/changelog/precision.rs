//! How many digits numbers need, and which types hold that many exactly.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{DataType, Numeral};

/// The largest precision of a DECIMAL.
pub const MAX_PRECISION: u32 = 38;
/// A DOUBLE holds every integer up to this one.
pub const EXACT_IN_DOUBLE: u64 = 1 << 53;

/// How many digits some numbers need before the point, and after it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Digits {
    pub whole: u32,
    pub places: u32,
}

impl Digits {
    /// `None` unless the type is an integer or a DECIMAL.
    pub fn of_type(data_type: &DataType) -> Option<Self> {
        let (precision, scale) = data_type.precision_and_scale()?;
        Some(Self { whole: (precision - scale).into(), places: scale.into() })
    }

    /// The last zeros of `1.50` count, as they tell the scale at the source. A long run of them does not, since it
    /// would leave no room before the point.
    #[inline]
    pub fn of(numeral: &Numeral) -> Self {
        let written = numeral.written_places.filter(|places| *places <= MAX_PRECISION / 2);
        Self { whole: numeral.whole_digits(), places: written.unwrap_or(numeral.places()) }
    }

    /// Enough digits for the numbers of both.
    #[inline]
    pub fn with(self, other: Self) -> Self {
        Self { whole: self.whole.max(other.whole), places: self.places.max(other.places) }
    }

    /// With as many digits before the point as an INT has, if they fit, so that the type need not change for each.
    pub fn with_room_to_grow(self) -> Self {
        Self { whole: self.whole.max(MAX_PRECISION.saturating_sub(self.places).min(10)), ..self }
    }

    /// `None` if no DECIMAL has so many digits.
    #[inline]
    pub fn decimal(self) -> Option<&'static DataType> {
        static BY_PRECISION_AND_SCALE: LazyLock<Vec<Vec<DataType>>> = LazyLock::new(|| {
            let of_precision =
                |precision| (0..=precision).map(|scale| DataType::Decimal { precision, scale }).collect();
            (1..=MAX_PRECISION as u8).map(of_precision).collect()
        });
        let precision = self.whole.saturating_add(self.places).max(1);
        BY_PRECISION_AND_SCALE.get(precision as usize - 1)?.get(self.places as usize)
    }
}
