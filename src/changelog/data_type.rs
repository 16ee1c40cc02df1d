//! The column types that a lake table can hold, spelled as in SQL.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::sync::Arc;

use arrow::datatypes::{DataType as Arrow, Field, FieldRef, TimeUnit};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum DataType {
    Boolean,
    TinyInt,
    SmallInt,
    Int,
    BigInt,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    String,
    Bytes,
    Date,
    /// A wall clock, to the microsecond.
    Timestamp,
    /// An instant, to the microsecond.
    TimestampTz,
    Array(Box<DataType>),
}

impl DataType {
    /// `None` if no lake decimal holds every value of that precision and scale.
    pub fn decimal(precision: i32, scale: i32) -> Option<Self> {
        let (precision, scale) = (precision.max(scale) + (-scale).max(0), scale.max(0));
        (1..=38).contains(&precision).then_some(Self::Decimal { precision: precision as u8, scale: scale as u8 })
    }

    pub fn arrow(&self) -> Arrow {
        match self {
            Self::Boolean => Arrow::Boolean,
            Self::TinyInt => Arrow::Int8,
            Self::SmallInt => Arrow::Int16,
            Self::Int => Arrow::Int32,
            Self::BigInt => Arrow::Int64,
            Self::Float => Arrow::Float32,
            Self::Double => Arrow::Float64,
            Self::Decimal { precision, scale } => Arrow::Decimal128(*precision, *scale as i8),
            Self::String => Arrow::Utf8,
            Self::Bytes => Arrow::Binary,
            Self::Date => Arrow::Date32,
            Self::Timestamp => Arrow::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => Arrow::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Array(element) => Arrow::List(element.as_list_element()),
        }
    }

    pub(super) fn as_list_element(&self) -> FieldRef {
        Arc::new(Field::new("element", self.arrow(), true))
    }

    /// Whether every Paimon reader converts stored values of this type to `wider` by itself, exactly.
    pub fn widens_to(&self, wider: &DataType) -> bool {
        use DataType::*;
        match (self, wider) {
            (TinyInt, SmallInt | Int | BigInt) | (SmallInt, Int | BigInt) | (Int, BigInt) | (Float, Double) => true,
            (Decimal { precision, scale }, Decimal { precision: more, scale: same }) => {
                precision <= more && scale == same
            }
            _ => self == wider,
        }
    }
}

impl Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Boolean => "BOOLEAN",
            Self::TinyInt => "TINYINT",
            Self::SmallInt => "SMALLINT",
            Self::Int => "INT",
            Self::BigInt => "BIGINT",
            Self::Float => "FLOAT",
            Self::Double => "DOUBLE",
            Self::Decimal { precision, scale } => return write!(f, "DECIMAL({precision}, {scale})"),
            Self::String => "STRING",
            Self::Bytes => "BYTES",
            Self::Date => "DATE",
            Self::Timestamp => "TIMESTAMP(6)",
            Self::TimestampTz => "TIMESTAMP(6) WITH LOCAL TIME ZONE",
            Self::Array(element) => return write!(f, "ARRAY<{element}>"),
        })
    }
}

impl FromStr for DataType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        use DataType::*;
        let inside = |open: &str, close: char| text.strip_prefix(open)?.strip_suffix(close);
        if let Some(element) = inside("ARRAY<", '>') {
            return Ok(Array(Box::new(element.parse()?)));
        }
        let decimal = || {
            let (precision, scale) = inside("DECIMAL(", ')')?.split_once(',')?;
            Self::decimal(precision.trim().parse::<u8>().ok()?.into(), scale.trim().parse::<u8>().ok()?.into())
        };
        let bounded = |names: [&str; 2], kind| names.iter().any(|name| text.starts_with(name)).then_some(kind);
        [Boolean, TinyInt, SmallInt, Int, BigInt, Float, Double, String, Bytes, Date, Timestamp, TimestampTz]
            .into_iter()
            .find(|plain| plain.to_string() == text)
            .or_else(decimal)
            .or_else(|| bounded(["CHAR(", "VARCHAR("], String))
            .or_else(|| bounded(["BINARY(", "VARBINARY("], Bytes))
            .ok_or_else(|| format!("the type {text} is not supported"))
    }
}

impl From<DataType> for String {
    fn from(data_type: DataType) -> String {
        data_type.to_string()
    }
}

impl TryFrom<String> for DataType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
