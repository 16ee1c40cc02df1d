//! The contract between a binary format, such as Avro or Protobuf, and the tables. A format describes its values with a
//! [`FieldType`], and decodes them with a [`ValueDecoder`]. Everything else is the same for all formats.

use std::cmp::Ordering;

use crate::changelog::{Column, DataType, Datum};
use crate::connector::Limits;
use crate::error::{Error, Result};

/// How deeply the values of a message may be nested. Only a recursive type can reach this depth.
pub const MAX_VALUE_DEPTH: usize = 128;
/// How deeply a [`FieldType`] may be nested. A format declares anything deeper as text, and decodes it as JSON.
pub const MAX_TYPE_DEPTH: usize = 16;
/// How many fields a [`FieldType`] may have at all levels together, before a format declares further records as text.
/// If each named type used the previous one twice, a small schema would otherwise double in size at every step.
pub const MAX_TYPE_FIELDS: usize = 10_000;
/// What one nested value counts as, against the limit on a message's size.
const BYTES_PER_VALUE: usize = size_of::<Datum<'static>>();

#[derive(Clone, Debug, PartialEq)]
pub enum FieldType {
    /// Any type that is not nested. A record that contains itself is text where it recurs, and holds JSON there.
    Scalar(DataType),
    Array(Box<FieldType>),
    /// Holds the key type and the value type.
    Map(DataType, Box<FieldType>),
    Record(RecordType),
}

#[derive(Clone, Debug, PartialEq)]
pub struct RecordType {
    /// The full name. Field numbers are compared only between records of the same name.
    pub name: String,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    /// Protobuf's number of the field, which stays the same when the field is renamed.
    pub number: Option<u32>,
    /// The names that the field has had before, according to an Avro schema.
    pub aliases: Vec<String>,
    pub field_type: FieldType,
}

impl Field {
    pub fn new(name: impl Into<String>, field_type: FieldType) -> Self {
        Self { name: name.into(), number: None, aliases: Vec::new(), field_type }
    }
}

impl FieldType {
    pub fn data_type(&self) -> DataType {
        match self {
            Self::Scalar(data_type) => data_type.clone(),
            Self::Array(element) => DataType::Array(Box::new(element.data_type())),
            Self::Map(key, value) => DataType::Map(Box::new([key.clone(), value.data_type()])),
            Self::Record(record) => DataType::Row(
                record.fields.iter().map(|field| Column::new(&field.name, field.field_type.data_type())).collect(),
            ),
        }
    }
}

/// Decodes the messages that were written with one schema.
pub trait ValueDecoder: Send + Sync {
    /// Decodes all of `bytes` as one value of the schema's [`FieldType`].
    ///
    /// - A record is a [`Datum::List`] with one value for each field, in the order of the fields. An array is a list of
    ///   its elements. A map is a list of entries with different keys, and each entry is a list of a key and a value.
    /// - Any value but a map's key may be NULL.
    /// - A value must be within the range of its type. Otherwise it must be a [`Datum::Text`], and its column or member
    ///   then becomes text.
    /// - An error is of the kind `Data`, and does not quote the message, which may hold hidden values.
    fn decode<'a>(&'a self, bytes: &'a [u8], budget: &mut ValueBudget) -> Result<Datum<'a>>;
}

/// Limits what one message may decode to. A few bytes can stand for many values, such as an array of NULLs.
pub struct ValueBudget {
    limits: Limits,
    bytes: usize,
}

impl ValueBudget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, bytes: 0 }
    }

    /// Counts the elements of an array or a map, or the fields of a record. Call it before allocating them.
    #[inline]
    pub fn count_values(&mut self, count: usize) -> Result<()> {
        self.count_bytes(count.saturating_mul(BYTES_PER_VALUE))
    }

    /// Counts text that comes from the schema and not from the message, such as the names in a recursive value's JSON.
    #[inline]
    pub fn count_bytes(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        self.limits.check_message(self.bytes).map_err(|error| error.with_context("once it is decoded"))
    }
}

/// Refuses a value that has more than [`MAX_VALUE_DEPTH`] levels above it.
#[inline]
pub fn check_depth(depth: usize) -> Result<()> {
    if depth <= MAX_VALUE_DEPTH {
        return Ok(());
    }
    Err(Error::data(format!("its values are nested more than {MAX_VALUE_DEPTH} levels deep")))
}

/// Keeps only the last of a map's entries with the same key, because the lake's readers refuse such a map. It also sorts
/// the entries by key. Writers send them in any order, and a table without a key finds a row by its values.
pub fn normalize_map(entries: &mut Vec<Datum>) {
    entries.reverse();
    entries.sort_by(|one, other| one.items().first().partial_cmp(&other.items().first()).unwrap_or(Ordering::Equal));
    entries.dedup_by(|one, other| one.items().first() == other.items().first());
}
