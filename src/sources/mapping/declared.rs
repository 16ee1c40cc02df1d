//! What a column's declaration says beyond its decoded type, and the lake type that is chosen for it.

use serde::{Deserialize, Serialize};

use super::recast::Recast;
use crate::changelog::{DataType, Size};

/// A declared type that the mapping treats specially. For an array, this describes the elements.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Declared {
    Text(Size),
    Binary(Size),
    /// A timestamp with its number of fractional second digits. `Time` carries the same number.
    Timestamp(u8),
    Time(u8),
    // MySQL's types.
    LongText,
    UnsignedBigInt,
    /// A decimal of more than 38 digits.
    WideDecimal,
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
pub struct Choice {
    pub data_type: DataType,
    pub size: Option<Size>,
    pub recast: Option<Recast>,
}

impl Choice {
    pub fn kept(data_type: &DataType, size: Option<Size>) -> Self {
        // Paimon has no type of length 0.
        let size = size.filter(|size| !matches!(size, Size::Fixed(0) | Size::Varying(0)));
        Self { data_type: data_type.clone(), size, recast: None }
    }

    pub fn recast(data_type: DataType, recast: Recast) -> Self {
        Self { data_type, size: None, recast: Some(recast) }
    }

    pub fn sized(self, size: Size) -> Self {
        Self { size: Some(size), ..self }
    }
}
