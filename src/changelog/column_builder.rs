//! An Arrow builder for any lake type.

use std::sync::Arc;

use arrow::array::{
    ArrayBuilder, ArrayRef, AsArray, BinaryBuilder, BooleanBuilder, Date32Builder, Decimal128Builder, Float32Builder,
    Float64Builder, Int8Builder, Int16Builder, Int32Builder, Int64Builder, ListArray, MapArray, NullBufferBuilder,
    StringBuilder, StructArray, Time32MillisecondBuilder, TimestampMicrosecondBuilder, TimestampMillisecondBuilder,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType as Arrow, FieldRef, Fields};

use super::{DataType, Datum};
use crate::error::{Error, Result};

pub enum ColumnBuilder {
    Boolean(BooleanBuilder),
    TinyInt(Int8Builder),
    SmallInt(Int16Builder),
    Int(Int32Builder),
    BigInt(Int64Builder),
    Float(Float32Builder),
    Double(Float64Builder),
    Decimal(Decimal128Builder),
    String(StringBuilder),
    Bytes(BinaryBuilder),
    Date(Date32Builder),
    Timestamp(TimestampMicrosecondBuilder),
    CoarseTimestamp(TimestampMillisecondBuilder),
    Time(Time32MillisecondBuilder),
    List {
        field: FieldRef,
        is_map: bool,
        elements: Box<ColumnBuilder>,
        lengths: Vec<usize>,
        validity: NullBufferBuilder,
    },
    Row {
        fields: Fields,
        members: Vec<ColumnBuilder>,
        validity: NullBufferBuilder,
    },
}

impl ColumnBuilder {
    pub fn new(data_type: &DataType, rows: usize, bytes: usize) -> Self {
        match data_type {
            DataType::Boolean => Self::Boolean(BooleanBuilder::with_capacity(rows)),
            DataType::TinyInt => Self::TinyInt(Int8Builder::with_capacity(rows)),
            DataType::SmallInt => Self::SmallInt(Int16Builder::with_capacity(rows)),
            DataType::Int => Self::Int(Int32Builder::with_capacity(rows)),
            DataType::BigInt => Self::BigInt(Int64Builder::with_capacity(rows)),
            DataType::Float => Self::Float(Float32Builder::with_capacity(rows)),
            DataType::Double => Self::Double(Float64Builder::with_capacity(rows)),
            DataType::Decimal { .. } => {
                Self::Decimal(Decimal128Builder::with_capacity(rows).with_data_type(data_type.to_arrow()))
            }
            DataType::String => Self::String(StringBuilder::with_capacity(rows, bytes)),
            DataType::Bytes => Self::Bytes(BinaryBuilder::with_capacity(rows, bytes)),
            DataType::Date => Self::Date(Date32Builder::with_capacity(rows)),
            DataType::Timestamp | DataType::TimestampTz => {
                Self::Timestamp(TimestampMicrosecondBuilder::with_capacity(rows).with_data_type(data_type.to_arrow()))
            }
            DataType::CoarseTimestamp { .. } => Self::CoarseTimestamp(
                TimestampMillisecondBuilder::with_capacity(rows).with_data_type(data_type.to_arrow()),
            ),
            DataType::Time => Self::Time(Time32MillisecondBuilder::with_capacity(rows)),
            DataType::Array(element) => Self::list(data_type, Self::new(element, 0, 0)),
            DataType::Map(key_and_value) => Self::list(
                data_type,
                Self::row(child_fields(child_fields(&data_type.to_arrow())[0].data_type()), key_and_value.iter()),
            ),
            DataType::Row(members) => {
                Self::row(child_fields(&data_type.to_arrow()), members.iter().map(|member| &member.data_type))
            }
        }
    }

    fn list(data_type: &DataType, elements: Self) -> Self {
        let (field, is_map) = (child_fields(&data_type.to_arrow())[0].clone(), matches!(data_type, DataType::Map(_)));
        Self::List {
            field,
            is_map,
            elements: Box::new(elements),
            lengths: Vec::new(),
            validity: NullBufferBuilder::new(0),
        }
    }

    fn row<'a>(fields: Fields, types: impl Iterator<Item = &'a DataType>) -> Self {
        Self::Row {
            fields,
            members: types.map(|data_type| Self::new(data_type, 0, 0)).collect(),
            validity: NullBufferBuilder::new(0),
        }
    }

    /// Appends a value, and returns its approximate size in bytes.
    #[inline(always)]
    pub fn push(&mut self, value: &Datum) -> Result<usize> {
        match (self, value) {
            (builder, Datum::Null) => builder.push_null(),
            (Self::Boolean(builder), Datum::Boolean(value)) => builder.append_value(*value),
            (Self::TinyInt(builder), Datum::Integer(value)) => builder.append_value(narrow(*value)?),
            (Self::SmallInt(builder), Datum::Integer(value)) => builder.append_value(narrow(*value)?),
            (Self::Int(builder), Datum::Integer(value)) => builder.append_value(narrow(*value)?),
            (Self::BigInt(builder), Datum::Integer(value)) => builder.append_value(*value),
            (Self::Date(builder), Datum::Integer(value)) => builder.append_value(narrow(*value)?),
            (Self::Timestamp(builder), Datum::Integer(value)) => builder.append_value(*value),
            (Self::Float(builder), Datum::Float(value)) => builder.append_value(value.0 as f32),
            (Self::Double(builder), Datum::Float(value)) => builder.append_value(value.0),
            (Self::Decimal(builder), Datum::Decimal(value)) => builder.append_value(*value),
            (Self::String(builder), Datum::Text(value)) => {
                builder.append_value(value);
                return Ok(4 + value.len());
            }
            (Self::Bytes(builder), Datum::Bytes(value)) => {
                builder.append_value(value);
                return Ok(4 + value.len());
            }
            (builder, value) => return builder.push_uncommon_type(value),
        }
        Ok(8)
    }

    fn push_uncommon_type(&mut self, value: &Datum) -> Result<usize> {
        match (self, value) {
            (Self::Time(builder), Datum::Integer(value)) => builder.append_value(narrow(*value)?),
            (Self::CoarseTimestamp(builder), Datum::Integer(micros)) if micros % 1000 == 0 => {
                builder.append_value(micros / 1000)
            }
            (Self::List { elements, lengths, validity, .. }, Datum::List(values)) => {
                lengths.push(values.len());
                validity.append_non_null();
                return values.iter().try_fold(8, |bytes, value| Ok(bytes + elements.push(value)?));
            }
            (Self::Row { members, validity, .. }, Datum::List(values)) if members.len() == values.len() => {
                validity.append_non_null();
                return members.iter_mut().zip(values).map(|(member, value)| member.push(value)).sum();
            }
            _ => return Err(Error::data("a value is not of its column's type")),
        }
        Ok(8)
    }

    fn push_null(&mut self) {
        match self {
            Self::Boolean(builder) => builder.append_null(),
            Self::TinyInt(builder) => builder.append_null(),
            Self::SmallInt(builder) => builder.append_null(),
            Self::Int(builder) => builder.append_null(),
            Self::BigInt(builder) => builder.append_null(),
            Self::Float(builder) => builder.append_null(),
            Self::Double(builder) => builder.append_null(),
            Self::Decimal(builder) => builder.append_null(),
            Self::String(builder) => builder.append_null(),
            Self::Bytes(builder) => builder.append_null(),
            Self::Date(builder) => builder.append_null(),
            Self::Timestamp(builder) => builder.append_null(),
            Self::CoarseTimestamp(builder) => builder.append_null(),
            Self::Time(builder) => builder.append_null(),
            Self::Row { members, validity, .. } => {
                members.iter_mut().for_each(Self::push_null);
                validity.append_null();
            }
            Self::List { lengths, validity, .. } => {
                lengths.push(0);
                validity.append_null();
            }
        }
    }

    pub fn finish(&mut self) -> Result<ArrayRef> {
        let builder: &mut dyn ArrayBuilder = match self {
            Self::Boolean(builder) => builder,
            Self::TinyInt(builder) => builder,
            Self::SmallInt(builder) => builder,
            Self::Int(builder) => builder,
            Self::BigInt(builder) => builder,
            Self::Float(builder) => builder,
            Self::Double(builder) => builder,
            Self::Decimal(builder) => builder,
            Self::String(builder) => builder,
            Self::Bytes(builder) => builder,
            Self::Date(builder) => builder,
            Self::Timestamp(builder) => builder,
            Self::CoarseTimestamp(builder) => builder,
            Self::Time(builder) => builder,
            Self::List { field, is_map, elements, lengths, validity } => {
                let (field, offsets, elements) =
                    (field.clone(), OffsetBuffer::from_lengths(lengths.drain(..)), elements.finish()?);
                return Ok(match is_map {
                    true => Arc::new(MapArray::try_new(
                        field,
                        offsets,
                        elements.as_struct().clone(),
                        validity.finish(),
                        false,
                    )?),
                    false => Arc::new(ListArray::try_new(field, offsets, elements, validity.finish())?),
                });
            }
            Self::Row { fields, members, validity } => {
                let members = members.iter_mut().map(Self::finish).collect::<Result<_>>()?;
                return Ok(Arc::new(StructArray::try_new(fields.clone(), members, validity.finish())?));
            }
        };
        Ok(builder.finish())
    }
}

/// Returns the child fields of an Arrow list, map or struct. Any other type has none.
pub fn child_fields(nested: &Arrow) -> Fields {
    match nested {
        Arrow::List(inner) | Arrow::Map(inner, _) => [inner.clone()].into(),
        Arrow::Struct(members) => members.clone(),
        _ => Fields::empty(),
    }
}

fn narrow<T: TryFrom<i64>>(value: i64) -> Result<T> {
    T::try_from(value).map_err(|_| Error::data("a value is out of its column's range"))
}
