//! MySQL's column types, and which lake type each gets.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::sql::{SqlMode, Token, tokenize};
use crate::changelog::DataType;

/// A column's MySQL type, with every parameter that is needed to decode its values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ColumnType {
    /// `flag` is true for `TINYINT(1)`, which usually holds a boolean.
    Integer {
        bytes: u8,
        unsigned: bool,
        flag: bool,
    },
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Bit {
        width: u8,
    },
    Text(Encoding),
    /// `BINARY(n)` is padded with zeros to n bytes. The binlog omits that padding.
    Bytes {
        padded_to: u8,
    },
    Enum(Vec<String>),
    Set(Vec<String>),
    Json,
    Year,
    Date,
    DateTime {
        digits: u8,
    },
    Timestamp {
        digits: u8,
    },
    Time {
        digits: u8,
    },
    Geometry,
    Uuid,
    Inet4,
    Inet6,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoding {
    pub charset: String,
    pub collation: String,
}

/// The limit that a type puts on values, beyond its [`ColumnType`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Capacity {
    /// The length of a `CHAR` or a `BINARY`.
    Padded(u64),
    /// The maximum length of a `VARCHAR` or a `VARBINARY`.
    Characters(u64),
    /// The maximum size of a `TEXT` or `BLOB` type.
    Bytes(u64),
    /// A decimal or a float that is unsigned, or a float that is declared with a precision, as in `FLOAT(10)`.
    Narrowed,
    /// A float with a number of decimal places.
    Rounded,
}

fn arguments(tokens: &[Token]) -> impl Iterator<Item = &Token> {
    let enclosed = tokens.get(1) == Some(&Token::Symbol('('));
    let inside = tokens.iter().skip(2).take_while(move |token| enclosed && **token != Token::Symbol(')'));
    inside.filter(|token| **token != Token::Symbol(','))
}

fn is_unsigned(tokens: &[Token]) -> bool {
    tokens.iter().any(|token| token.is_keyword("unsigned") || token.is_keyword("zerofill"))
}

impl Encoding {
    /// Whether this character set is certain to store the text unchanged. Some legacy character sets lack even parts of
    /// ASCII.
    pub fn can_store(&self, text: &str) -> bool {
        match self.charset.as_str() {
            "utf8mb4" => true,
            "utf8mb3" | "utf8" => text.chars().all(|c| c.len_utf8() < 4),
            "latin1" | "ascii" => text.is_ascii(),
            _ => text.chars().all(|c| c.is_ascii_alphanumeric() || " -_.,".contains(c)),
        }
    }
}

impl Capacity {
    pub fn from_tokens(tokens: &[Token]) -> Option<Self> {
        let length = arguments(tokens).next().and_then(|token| token.word()?.parse().ok());
        Some(match tokens.first()?.word()?.to_ascii_lowercase().as_str() {
            "char" | "binary" => Self::Padded(length.unwrap_or(1)),
            "varchar" | "varbinary" => Self::Characters(length?),
            // `TEXT(n)` and `BLOB(n)` get no capacity, because n only makes the server choose one of these four sizes.
            "tinytext" | "tinyblob" => Self::Bytes(0xff),
            "text" | "blob" if length.is_none() => Self::Bytes(0xffff),
            "mediumtext" | "mediumblob" => Self::Bytes(0xff_ffff),
            "longtext" | "longblob" => Self::Bytes(0xffff_ffff),
            "decimal" | "numeric" if is_unsigned(tokens) => Self::Narrowed,
            "float" | "double" if arguments(tokens).count() == 2 => Self::Rounded,
            "float" | "double" if is_unsigned(tokens) || length.is_some() => Self::Narrowed,
            _ => return None,
        })
    }

    /// How many characters are sure to fit.
    /// A character can take up to four bytes.
    pub fn guaranteed_length(self) -> u64 {
        match self {
            Self::Padded(length) | Self::Characters(length) => length,
            Self::Bytes(bytes) => bytes / 4,
            Self::Narrowed | Self::Rounded => 0,
        }
    }

    /// Whether every value within the `old` capacity stays as it is in this one. A padded type drops trailing spaces.
    pub fn keeps_values_of(self, old: Self) -> bool {
        match (old, self) {
            (Self::Bytes(old), Self::Bytes(new)) | (Self::Padded(old), Self::Padded(new)) => new >= old,
            (Self::Padded(old) | Self::Characters(old), Self::Characters(_) | Self::Bytes(_)) => {
                self.guaranteed_length() >= old
            }
            _ => false,
        }
    }
}

impl ColumnType {
    /// Parses a type as the catalog or a statement spells it. `None` if it is not implemented.
    pub fn parse(tokens: &[Token], encoding: Option<Encoding>) -> Option<Self> {
        let number = |nth| arguments(tokens).nth(nth)?.word()?.parse::<u8>().ok();
        let label = |token: &Token| if let Token::Text(label) = token { Some(label.clone()) } else { None };
        let labels = || arguments(tokens).map(label).collect::<Option<_>>();
        let unsigned = is_unsigned(tokens);
        let integer = |bytes| Self::Integer { bytes, unsigned, flag: bytes == 1 && !unsigned && number(0) == Some(1) };
        Some(match tokens.first()?.word()?.to_ascii_lowercase().as_str() {
            "bool" | "boolean" => Self::Integer { bytes: 1, unsigned: false, flag: true },
            "tinyint" => integer(1),
            "smallint" => integer(2),
            "mediumint" => integer(3),
            "int" | "integer" => integer(4),
            "bigint" => integer(8),
            // In `FLOAT(p)`, p counts bits. The server makes the column a DOUBLE if p is above 24.
            "float" if number(0) > Some(24) && number(1).is_none() => Self::Double,
            "float" => Self::Float,
            "double" => Self::Double,
            "decimal" | "numeric" => {
                let precision = number(0).filter(|digits| *digits > 0).unwrap_or(10);
                Self::Decimal { precision, scale: number(1).unwrap_or(0).min(precision) }
            }
            "bit" => Self::Bit { width: number(0).unwrap_or(1) },
            "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => Self::Text(encoding?),
            "binary" => Self::Bytes { padded_to: number(0).unwrap_or(1) },
            "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => Self::Bytes { padded_to: 0 },
            "enum" => Self::Enum(labels()?),
            "set" => Self::Set(labels()?),
            "json" => Self::Json,
            "year" if number(0) != Some(2) => Self::Year,
            "date" => Self::Date,
            "datetime" => Self::DateTime { digits: number(0).unwrap_or(0) },
            "timestamp" => Self::Timestamp { digits: number(0).unwrap_or(0) },
            "time" => Self::Time { digits: number(0).unwrap_or(0) },
            "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring" | "multipolygon"
            | "geomcollection" | "geometrycollection" => Self::Geometry,
            "uuid" => Self::Uuid,
            "inet4" => Self::Inet4,
            "inet6" => Self::Inet6,
            _ => return None,
        })
    }

    /// Parses a type from a string. Also returns `None` for a character type, because the type alone does not give its
    /// encoding.
    pub fn parse_str(text: &str) -> Option<Self> {
        Self::parse(&tokenize(text, SqlMode(0)), None)
    }

    /// Returns the text of the ENUM or SET value that is stored as this number.
    pub fn label_text(&self, number: u64) -> Option<Cow<'_, str>> {
        match self {
            // Outside strict mode, an invalid label is stored as 0 and reads as the empty text.
            Self::Enum(_) if number == 0 => Some("".into()),
            Self::Enum(labels) => labels.get(number as usize - 1).map(Cow::from),
            Self::Set(labels) if u128::from(number) >> labels.len().min(64) == 0 => {
                let members = labels.iter().zip(0..64).filter(|(_, bit)| number >> bit & 1 == 1);
                Some(Vec::from_iter(members.map(|(label, _)| label.as_str())).join(",").into())
            }
            _ => None,
        }
    }

    pub fn labels(&self) -> &[String] {
        if let Self::Enum(labels) | Self::Set(labels) = self { labels } else { &[] }
    }

    /// `as_text` asks for dates and timestamps as text, and keeps `TINYINT(1)` a number. Otherwise `flags_as_boolean`
    /// makes `TINYINT(1)` a boolean.
    pub fn lake_type(&self, as_text: bool, flags_as_boolean: bool) -> DataType {
        match *self {
            Self::Integer { flag: true, .. } if flags_as_boolean && !as_text => DataType::Boolean,
            // The lake's integers are signed, so an unsigned integer needs one more byte.
            Self::Integer { bytes, unsigned, .. } => match bytes + u8::from(unsigned) {
                1 => DataType::TinyInt,
                2 => DataType::SmallInt,
                3 | 4 => DataType::Int,
                5..=8 => DataType::BigInt,
                _ => DataType::Decimal { precision: 20, scale: 0 },
            },
            Self::Float => DataType::Float,
            Self::Double => DataType::Double,
            Self::Decimal { precision, scale } => {
                DataType::decimal(precision.into(), scale.into()).unwrap_or(DataType::String)
            }
            Self::Bit { width: 1 } => DataType::Boolean,
            Self::Bit { .. } | Self::Bytes { .. } => DataType::Bytes,
            Self::Year => DataType::Int,
            Self::Date | Self::DateTime { .. } | Self::Timestamp { .. } if as_text => DataType::String,
            Self::Date => DataType::Date,
            Self::DateTime { .. } => DataType::Timestamp,
            Self::Timestamp { .. } => DataType::TimestampTz,
            Self::Text(_) | Self::Enum(_) | Self::Set(_) | Self::Json | Self::Time { .. } => DataType::String,
            Self::Geometry | Self::Uuid | Self::Inet4 | Self::Inet6 => DataType::String,
        }
    }
}
