//! What a column's declaration says beyond its decoded type, and which lake type the rules make of that.

use serde::{Deserialize, Serialize};

use super::recast::Recast;
use crate::changelog::{DataType, Size};

/// Of an array, this describes the elements.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Declared {
    Text(Size),
    Binary(Size),
    /// With its digits of a second, as is the next.
    Timestamp(u8),
    Time(u8),
    // MySQL's.
    LongText,
    UnsignedBigInt,
    /// Of more than 38 digits.
    WideDecimal,
    RoundedFloat,
    Set,
    Json,
    BitField(u8),
    Spatial,
    // Postgres's.
    Numeric,
    Bytea,
    Oid,
    Interval,
    Money,
    BitString(u32),
    Hstore,
    Point,
}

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
