//! The options that change the default types of `inlet sync`, and the lake type that they choose for a column.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::declared::{DeclaredType, TypeChoice};
use super::value_conversion::ValueConversion;
use super::wide_decimal::ScaleChooser;
use crate::changelog::{DataType, DeclaredSize};

/// One option that changes the default types of `inlet sync`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MappingRule {
    Flink,
    ToString,
    CharToString,
    #[serde(rename = "tinyint1-not-bool")]
    Tinyint1NotBool,
    LongtextToBytes,
    BigintUnsignedToBigint,
    SpacedJson,
    DecimalToDouble,
    DecimalToString,
    IntervalToString,
    BinaryToBase64,
    BinaryToHex,
    HstoreToMap,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct MappingRules(pub BTreeSet<MappingRule>);

impl MappingRules {
    pub fn has(&self, rule: MappingRule) -> bool {
        self.0.contains(&rule)
    }

    /// Chooses the lake type for a declared type. `None` leaves the column as it is decoded.
    pub fn choose(&self, declared: DeclaredType, decoded: &DataType) -> Option<TypeChoice> {
        if let DataType::Array(element) = decoded {
            let choice = self.choose(declared, element)?;
            return Some(TypeChoice { data_type: DataType::Array(Box::new(choice.data_type)), ..choice });
        }
        self.choose_by_option(declared, decoded)
            .or_else(|| self.has(MappingRule::Flink).then(|| choose_flink_type(declared, decoded))?)
    }

    fn choose_by_option(&self, declared: DeclaredType, decoded: &DataType) -> Option<TypeChoice> {
        use DataType::{BigInt, Bytes, Double, Map, String};
        let (data_type, conversion) = match declared {
            DeclaredType::Text(_) if self.has(MappingRule::CharToString) => {
                return Some(TypeChoice::unconverted(decoded, None));
            }
            DeclaredType::Json if self.has(MappingRule::SpacedJson) => {
                return Some(TypeChoice::unconverted(decoded, None));
            }
            DeclaredType::LongText if self.has(MappingRule::LongtextToBytes) => (Bytes, ValueConversion::Utf8),
            DeclaredType::UnsignedBigInt if self.has(MappingRule::BigintUnsignedToBigint) => {
                (BigInt, ValueConversion::SignedInteger)
            }
            DeclaredType::Numeric if self.has(MappingRule::DecimalToDouble) => (Double, ValueConversion::Double),
            DeclaredType::Numeric if self.has(MappingRule::DecimalToString) => (String, ValueConversion::Text),
            DeclaredType::Numeric if *decoded == String => {
                (ScaleChooser::default().data_type(), ValueConversion::Decimal)
            }
            DeclaredType::WideDecimal if !self.has(MappingRule::Flink) => {
                (ScaleChooser::default().data_type(), ValueConversion::Decimal)
            }
            DeclaredType::Money if self.has(MappingRule::DecimalToDouble) => (Double, ValueConversion::Money),
            DeclaredType::Money if self.has(MappingRule::DecimalToString) => (String, ValueConversion::Money),
            DeclaredType::Interval if self.has(MappingRule::IntervalToString) => (String, ValueConversion::Interval),
            DeclaredType::Bytea if self.has(MappingRule::BinaryToBase64) => (String, ValueConversion::Text),
            DeclaredType::Bytea if self.has(MappingRule::BinaryToHex) => (String, ValueConversion::Hex),
            DeclaredType::Hstore if self.has(MappingRule::HstoreToMap) => {
                (Map(Box::new([String, String])), ValueConversion::Hstore)
            }
            _ => return None,
        };
        Some(TypeChoice::converted(data_type, conversion))
    }
}

fn choose_flink_type(declared: DeclaredType, decoded: &DataType) -> Option<TypeChoice> {
    use DataType::{Array, BigInt, Boolean, Bytes, CoarseTimestamp, Decimal, Double, String, Time, TimestampTz};
    Some(match declared {
        DeclaredType::Text(size) | DeclaredType::Binary(size) => TypeChoice::unconverted(decoded, Some(size)),
        DeclaredType::Timestamp(digits @ ..=3) => {
            let coarse = CoarseTimestamp { zoned: *decoded == TimestampTz };
            TypeChoice::converted(coarse, ValueConversion::TruncateToMillis).with_size(DeclaredSize::Digits(digits))
        }
        DeclaredType::Timestamp(digits) => TypeChoice::unconverted(decoded, Some(DeclaredSize::Digits(digits))),
        DeclaredType::Time(digits) => {
            TypeChoice::converted(Time, ValueConversion::Time).with_size(DeclaredSize::Digits(digits))
        }
        DeclaredType::RoundedFloat => TypeChoice::converted(Double, ValueConversion::Double),
        DeclaredType::Set => TypeChoice::converted(Array(Box::new(String)), ValueConversion::SetToArray),
        DeclaredType::Json => TypeChoice::converted(String, ValueConversion::CompactJson),
        DeclaredType::BitField(width) => TypeChoice::converted(Bytes, ValueConversion::ReverseBytes)
            .with_size(DeclaredSize::Fixed(width.div_ceil(8).into())),
        DeclaredType::Spatial => TypeChoice::converted(String, ValueConversion::Spatial),
        DeclaredType::Oid => TypeChoice::converted(BigInt, ValueConversion::SignedInteger),
        DeclaredType::Interval => TypeChoice::converted(BigInt, ValueConversion::Interval),
        DeclaredType::Money => TypeChoice::converted(Decimal { precision: 38, scale: 2 }, ValueConversion::Money),
        DeclaredType::BitString(1) => TypeChoice::converted(Boolean, ValueConversion::Bits(1)),
        DeclaredType::BitString(width) => {
            TypeChoice::converted(Bytes, ValueConversion::Bits(width)).with_size(DeclaredSize::Fixed(width))
        }
        DeclaredType::Hstore => TypeChoice::converted(String, ValueConversion::Hstore),
        DeclaredType::Point => TypeChoice::converted(String, ValueConversion::Point),
        DeclaredType::LongText
        | DeclaredType::UnsignedBigInt
        | DeclaredType::WideDecimal
        | DeclaredType::Numeric
        | DeclaredType::Bytea => {
            return None;
        }
    })
}
