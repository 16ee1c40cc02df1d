//! MySQL's column types, and which lake type each gets.

use serde::{Deserialize, Serialize};

use super::lexer::{Token, tokens};
use crate::changelog::DataType;

/// All that decoding a column's values depends on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// `flag` marks `TINYINT(1)`.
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
    Text {
        charset: String,
        collation: String,
    },
    /// `BINARY(n)` is padded with zeros to n bytes, which the log leaves off.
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
}

impl Kind {
    /// Parses a type as the catalog or a statement spells it. `None` if it is not implemented.
    pub fn parse(column_type: &str, charset: Option<String>, collation: Option<String>) -> Option<Self> {
        Self::from_tokens(&tokens(column_type), charset, collation)
    }

    pub fn from_tokens(tokens: &[Token], charset: Option<String>, collation: Option<String>) -> Option<Self> {
        let Token::Word(name) = tokens.first()? else { return None };
        let enclosed = tokens.get(1) == Some(&Token::Symbol('('));
        let arguments = || tokens[1..].iter().take_while(|token| enclosed && **token != Token::Symbol(')'));
        let number = |nth| arguments().filter_map(|token| token.word()?.parse::<u8>().ok()).nth(nth);
        let labels = || {
            arguments()
                .filter_map(|token| if let Token::Text(label) = token { Some(label.clone()) } else { None })
                .collect()
        };
        let unsigned = tokens.iter().any(|token| token.is("unsigned") || token.is("zerofill"));
        let integer = |bytes| Self::Integer { bytes, unsigned, flag: bytes == 1 && !unsigned && number(0) == Some(1) };
        Some(match name.to_ascii_lowercase().as_str() {
            "bool" | "boolean" => Self::Integer { bytes: 1, unsigned: false, flag: true },
            "tinyint" => integer(1),
            "smallint" => integer(2),
            "mediumint" => integer(3),
            "int" | "integer" => integer(4),
            "bigint" => integer(8),
            "float" => Self::Float,
            "double" => Self::Double,
            "decimal" | "numeric" => {
                Self::Decimal { precision: number(0).unwrap_or(10), scale: number(1).unwrap_or(0) }
            }
            "bit" => Self::Bit { width: number(0).unwrap_or(1) },
            "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => {
                Self::Text { charset: charset?, collation: collation? }
            }
            "binary" => Self::Bytes { padded_to: number(0).unwrap_or(1) },
            "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => Self::Bytes { padded_to: 0 },
            "enum" => Self::Enum(labels()),
            "set" => Self::Set(labels()),
            "json" => Self::Json,
            "year" => Self::Year,
            "date" => Self::Date,
            "datetime" => Self::DateTime { digits: number(0).unwrap_or(0) },
            "timestamp" => Self::Timestamp { digits: number(0).unwrap_or(0) },
            "time" => Self::Time { digits: number(0).unwrap_or(0) },
            _ => return None,
        })
    }

    pub fn lake_type(&self, dates_as_text: bool, flags_as_boolean: bool) -> DataType {
        match *self {
            Self::Integer { flag: true, .. } if flags_as_boolean => DataType::Boolean,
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
            Self::Date | Self::DateTime { .. } | Self::Timestamp { .. } if dates_as_text => DataType::String,
            Self::Date => DataType::Date,
            Self::DateTime { .. } => DataType::Timestamp,
            Self::Timestamp { .. } => DataType::TimestampTz,
            Self::Text { .. } | Self::Enum(_) | Self::Set(_) | Self::Json | Self::Time { .. } => DataType::String,
        }
    }
}
