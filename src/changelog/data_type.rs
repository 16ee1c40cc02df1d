//! The column types that a lake table can hold, and their SQL names.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::sync::Arc;

use arrow::datatypes::{DataType as Arrow, Field, TimeUnit};
use serde::{Deserialize, Serialize};

use super::Column;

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
    /// A date and time without a time zone, with microsecond precision.
    Timestamp,
    /// An instant in time, with microsecond precision.
    TimestampTz,
    /// A timestamp with millisecond precision. It is an instant if `zoned` is true.
    CoarseTimestamp {
        zoned: bool,
    },
    /// Milliseconds since midnight.
    Time,
    Array(Box<DataType>),
    /// Holds the key type and the value type.
    Map(Box<[DataType; 2]>),
    Row(Vec<Column>),
}

const SIMPLE_TYPES: [DataType; 12] = {
    use DataType::*;
    [Boolean, TinyInt, SmallInt, Int, BigInt, Float, Double, String, Bytes, Date, Timestamp, TimestampTz]
};

impl DataType {
    /// Returns `None` if no lake decimal can hold every value of that precision and scale.
    pub fn decimal(precision: i32, scale: i32) -> Option<Self> {
        let (precision, scale) = (precision.max(scale) + (-scale).max(0), scale.max(0));
        (1..=38).contains(&precision).then_some(Self::Decimal { precision: precision as u8, scale: scale as u8 })
    }

    /// Returns the lake type of an Arrow array that a source has built.
    pub fn from_arrow(arrow: &Arrow) -> Option<Self> {
        match arrow {
            Arrow::Decimal128(precision, scale) => Self::decimal((*precision).into(), (*scale).into()),
            Arrow::List(element) => Some(Self::Array(Box::new(Self::from_arrow(element.data_type())?))),
            Arrow::Time32(_) => Some(Self::Time),
            Arrow::Timestamp(TimeUnit::Millisecond, zone) => Some(Self::CoarseTimestamp { zoned: zone.is_some() }),
            Arrow::Map(entry, _) => match Self::from_arrow(entry.data_type())? {
                Self::Row(parts) => {
                    let types = Vec::from_iter(parts.into_iter().map(|part| part.data_type));
                    Some(Self::Map(Box::new(types.try_into().ok()?)))
                }
                _ => None,
            },
            Arrow::Struct(members) => {
                let member = |field: &Arc<Field>| Some(Column::new(field.name(), Self::from_arrow(field.data_type())?));
                members.iter().map(member).collect::<Option<_>>().map(Self::Row)
            }
            _ => SIMPLE_TYPES.into_iter().find(|plain| plain.to_arrow() == *arrow),
        }
    }

    pub fn to_arrow(&self) -> Arrow {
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
            Self::CoarseTimestamp { zoned } => Arrow::Timestamp(TimeUnit::Millisecond, zoned.then(|| "UTC".into())),
            Self::Time => Arrow::Time32(TimeUnit::Millisecond),
            Self::Array(element) => Arrow::List(Arc::new(Field::new("element", element.to_arrow(), true))),
            Self::Map(parts) => {
                let entry =
                    [Field::new("key", parts[0].to_arrow(), false), Field::new("value", parts[1].to_arrow(), true)];
                Arrow::Map(Arc::new(Field::new_struct("key_value", entry.to_vec(), false)), false)
            }
            Self::Row(members) => Arrow::Struct(
                members.iter().map(|member| Field::new(&member.name, member.data_type.to_arrow(), true)).collect(),
            ),
        }
    }

    pub fn is_nested(&self) -> bool {
        matches!(self, Self::Array(_) | Self::Map(_) | Self::Row(_))
    }

    pub fn is_integer(&self) -> bool {
        matches!(self, Self::TinyInt | Self::SmallInt | Self::Int | Self::BigInt)
    }

    pub fn is_number(&self) -> bool {
        self.is_integer() || matches!(self, Self::Float | Self::Double | Self::Decimal { .. })
    }

    pub fn is_timestamp(&self) -> bool {
        matches!(self, Self::Timestamp | Self::TimestampTz | Self::CoarseTimestamp { .. })
    }

    pub fn is_instant(&self) -> bool {
        matches!(self, Self::TimestampTz | Self::CoarseTimestamp { zoned: true })
    }

    pub fn has_date(&self) -> bool {
        self.is_timestamp() || *self == Self::Date
    }

    /// The precision and the scale of a decimal, or of the decimal that holds every value of an integer type.
    pub fn precision_and_scale(&self) -> Option<(u8, u8)> {
        match self {
            Self::TinyInt => Some((3, 0)),
            Self::SmallInt => Some((5, 0)),
            Self::Int => Some((10, 0)),
            Self::BigInt => Some((19, 0)),
            Self::Decimal { precision, scale } => Some((*precision, *scale)),
            _ => None,
        }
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
            Self::CoarseTimestamp { zoned: false } => "TIMESTAMP(3)",
            Self::CoarseTimestamp { zoned: true } => "TIMESTAMP(3) WITH LOCAL TIME ZONE",
            Self::Time => "TIME(3)",
            Self::Array(element) => return write!(f, "ARRAY<{element}>"),
            Self::Map(parts) => return write!(f, "MAP<{}, {}>", parts[0], parts[1]),
            Self::Row(members) => {
                let members =
                    Vec::from_iter(members.iter().map(|member| format!("{} {}", member.name, member.data_type)));
                return write!(f, "ROW<{}>", members.join(", "));
            }
        })
    }
}

impl FromStr for DataType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text, 0).ok_or_else(|| format!("the type {text} is not supported"))
    }
}

fn parse(text: &str, depth: usize) -> Option<DataType> {
    use DataType::*;
    const MAX_DEPTH: usize = 32;
    let text = text.trim();
    if let Some((name, inside)) =
        text.strip_suffix('>').filter(|_| depth < MAX_DEPTH).and_then(|text| text.split_once('<'))
    {
        let inner = |text| parse(text, depth + 1);
        let member = |text: &str| {
            let (name, data_type) = text.trim().split_once(' ')?;
            Some(Column::new(name, parse(data_type, depth + 1)?))
        };
        return match (name.trim().to_ascii_uppercase().as_str(), &split_type_arguments(inside)[..]) {
            ("ARRAY", [element]) => Some(Array(Box::new(inner(element)?))),
            ("MAP", [key, value]) => Some(Map(Box::new([inner(key)?, inner(value)?]))),
            ("ROW", members) => members.iter().map(|text| member(text)).collect::<Option<_>>().map(Row),
            _ => None,
        };
    }
    let upper = text.to_ascii_uppercase();
    let (plain, zoned) = upper.strip_suffix(" WITH LOCAL TIME ZONE").map_or((&*upper, false), |plain| (plain, true));
    let (name, numbers) = match plain.strip_suffix(')').and_then(|text| text.split_once('(')) {
        Some((name, list)) => {
            (name, list.split(',').map(|number| number.trim().parse().ok()).collect::<Option<Vec<u32>>>()?)
        }
        None => (plain, Vec::new()),
    };
    match (name, &numbers[..]) {
        ("TIMESTAMP", [..=3]) => Some(CoarseTimestamp { zoned }),
        ("TIMESTAMP", [] | [4..=6]) => Some(if zoned { TimestampTz } else { Timestamp }),
        _ if zoned => None,
        ("TIME", [] | [_]) => Some(Time),
        ("DECIMAL", [precision @ ..=38, scale @ ..=38]) => DataType::decimal(*precision as i32, *scale as i32),
        ("CHAR" | "VARCHAR", [_]) => Some(String),
        ("BINARY" | "VARBINARY", [_]) => Some(Bytes),
        (_, []) => SIMPLE_TYPES.into_iter().find(|plain| plain.to_string() == name),
        _ => None,
    }
}

/// Splits a list at the commas that are outside all brackets.
fn split_type_arguments(list: &str) -> Vec<&str> {
    let mut depth = 0;
    let separates = |character| {
        depth += i32::from(matches!(character, '<' | '(')) - i32::from(matches!(character, '>' | ')'));
        character == ',' && depth == 0
    };
    list.split(separates).collect()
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
