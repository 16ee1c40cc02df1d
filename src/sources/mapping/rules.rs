//! The options that change the default types of `inlet sync`, and the lake type that they choose for a column.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::declared::{Choice, Declared};
use super::recast::Recast;
use super::wide_decimal::ScaleChooser;
use crate::changelog::{DataType, Size};

/// One option that changes the default types of `inlet sync`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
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
pub struct Rules(pub BTreeSet<Rule>);

impl Rules {
    pub fn has(&self, rule: Rule) -> bool {
        self.0.contains(&rule)
    }

    /// Chooses the lake type for a declared type. `None` leaves the column as it is decoded.
    pub fn choose(&self, declared: Declared, decoded: &DataType) -> Option<Choice> {
        if let DataType::Array(element) = decoded {
            let choice = self.choose(declared, element)?;
            return Some(Choice { data_type: DataType::Array(Box::new(choice.data_type)), ..choice });
        }
        self.by_option(declared, decoded).or_else(|| self.has(Rule::Flink).then(|| as_flink(declared, decoded))?)
    }

    fn by_option(&self, declared: Declared, decoded: &DataType) -> Option<Choice> {
        use DataType::{BigInt, Bytes, Double, Map, String};
        let (data_type, recast) = match declared {
            Declared::Text(_) if self.has(Rule::CharToString) => return Some(Choice::kept(decoded, None)),
            Declared::Json if self.has(Rule::SpacedJson) => return Some(Choice::kept(decoded, None)),
            Declared::LongText if self.has(Rule::LongtextToBytes) => (Bytes, Recast::Utf8),
            Declared::UnsignedBigInt if self.has(Rule::BigintUnsignedToBigint) => (BigInt, Recast::Signed),
            Declared::Numeric if self.has(Rule::DecimalToDouble) => (Double, Recast::Double),
            Declared::Numeric if self.has(Rule::DecimalToString) => (String, Recast::Text),
            Declared::Numeric if *decoded == String => (ScaleChooser::default().data_type(), Recast::Decimal),
            Declared::WideDecimal if !self.has(Rule::Flink) => (ScaleChooser::default().data_type(), Recast::Decimal),
            Declared::Money if self.has(Rule::DecimalToDouble) => (Double, Recast::Money),
            Declared::Money if self.has(Rule::DecimalToString) => (String, Recast::Money),
            Declared::Interval if self.has(Rule::IntervalToString) => (String, Recast::Interval),
            Declared::Bytea if self.has(Rule::BinaryToBase64) => (String, Recast::Text),
            Declared::Bytea if self.has(Rule::BinaryToHex) => (String, Recast::Hex),
            Declared::Hstore if self.has(Rule::HstoreToMap) => (Map(Box::new([String, String])), Recast::Hstore),
            _ => return None,
        };
        Some(Choice::recast(data_type, recast))
    }
}

fn as_flink(declared: Declared, decoded: &DataType) -> Option<Choice> {
    use DataType::{Array, BigInt, Boolean, Bytes, CoarseTimestamp, Decimal, Double, String, Time, TimestampTz};
    Some(match declared {
        Declared::Text(size) | Declared::Binary(size) => Choice::kept(decoded, Some(size)),
        Declared::Timestamp(digits @ ..=3) => {
            let coarse = CoarseTimestamp { zoned: *decoded == TimestampTz };
            Choice::recast(coarse, Recast::Coarse).sized(Size::Digits(digits))
        }
        Declared::Timestamp(digits) => Choice::kept(decoded, Some(Size::Digits(digits))),
        Declared::Time(digits) => Choice::recast(Time, Recast::Time).sized(Size::Digits(digits)),
        Declared::RoundedFloat => Choice::recast(Double, Recast::Double),
        Declared::Set => Choice::recast(Array(Box::new(String)), Recast::Members),
        Declared::Json => Choice::recast(String, Recast::CompactJson),
        Declared::BitField(width) => {
            Choice::recast(Bytes, Recast::Reversed).sized(Size::Fixed(width.div_ceil(8).into()))
        }
        Declared::Spatial => Choice::recast(String, Recast::Spatial),
        Declared::Oid => Choice::recast(BigInt, Recast::Signed),
        Declared::Interval => Choice::recast(BigInt, Recast::Interval),
        Declared::Money => Choice::recast(Decimal { precision: 38, scale: 2 }, Recast::Money),
        Declared::BitString(1) => Choice::recast(Boolean, Recast::Bits(1)),
        Declared::BitString(width) => Choice::recast(Bytes, Recast::Bits(width)).sized(Size::Fixed(width)),
        Declared::Hstore => Choice::recast(String, Recast::Hstore),
        Declared::Point => Choice::recast(String, Recast::Point),
        Declared::LongText | Declared::UnsignedBigInt | Declared::WideDecimal | Declared::Numeric | Declared::Bytea => {
            return None;
        }
    })
}
