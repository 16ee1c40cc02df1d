//! What a column's declaration says beyond its decoded type, and the lake type that is chosen for it.

use serde::{Deserialize, Serialize};

use super::value_conversion::ValueConversion;
use crate::changelog::{DataType, DeclaredSize};

/// A declared type that the mapping treats specially. For an array, this describes the elements.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeclaredType {
    Text(DeclaredSize),
    Binary(DeclaredSize),
    /// A timestamp with its number of fractional second digits. `Time` carries the same number.
    Timestamp(u8),
    Time(u8),
    // MySQL's types.
    LongText,
    UnsignedBigInt,
    /// A decimal of more than 38 digits.
    WideDecimal,
    /// A float with a number of decimal places, such as `FLOAT(7,2)`.
    RoundedFloat,
    Set,
    Json,
    BitField(u8),
    Spatial,
    // Postgres's types.
    Numeric,
    Bytea,
    Oid,
    Interval,
    Money,
    BitString(u32),
    Hstore,
    Point,
}

/// A column's lake type, and the conversion of its decoded values to that type.
#[derive(Clone, PartialEq)]
pub struct TypeChoice {
    pub data_type: DataType,
    pub size: Option<DeclaredSize>,
    pub conversion: Option<ValueConversion>,
}

impl TypeChoice {
    pub fn unconverted(data_type: &DataType, size: Option<DeclaredSize>) -> Self {
        // Paimon has no type of length 0.
        let size = size.filter(|size| !matches!(size, DeclaredSize::Fixed(0) | DeclaredSize::Varying(0)));
        Self { data_type: data_type.clone(), size, conversion: None }
    }

    pub fn converted(data_type: DataType, conversion: ValueConversion) -> Self {
        Self { data_type, size: None, conversion: Some(conversion) }
    }

    pub fn with_size(self, size: DeclaredSize) -> Self {
        Self { size: Some(size), ..self }
    }
}
