//! Appends decoded values straight to Arrow builders.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayBuilder, ArrayRef, BinaryBuilder, BooleanBuilder, Date32Builder, Decimal128Builder, Float32Builder,
    Float64Builder, Int8Builder, Int16Builder, Int32Builder, Int64Builder, ListArray, NullBufferBuilder, StringBuilder,
    TimestampMicrosecondBuilder,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::FieldRef;

use super::{Absent, ChangeBatch, DataType, Datum, RowKind, TableSchema};
use crate::error::{Error, Result};
use crate::units::MIB;

const FULL_BYTES: usize = 2 * MIB;

/// Builds a [`ChangeBatch`]. A row is one `push` for each column, then `end_row`.
pub struct BatchBuilder {
    types: Vec<DataType>,
    columns: Vec<ColumnBuilder>,
    kinds: Vec<RowKind>,
    absent: Vec<Absent>,
    bytes: usize,
}

impl BatchBuilder {
    /// Starts empty: a database can have thousands of tables that rarely change.
    pub fn new(schema: &TableSchema) -> Self {
        let types: Vec<DataType> = schema.columns.iter().map(|column| column.data_type.clone()).collect();
        let columns = types.iter().map(|data_type| ColumnBuilder::new(data_type, 0, 0)).collect();
        Self { types, columns, kinds: Vec::new(), absent: Vec::new(), bytes: 0 }
    }

    #[inline(always)]
    pub fn push(&mut self, column: usize, value: &Datum) -> Result<()> {
        self.bytes += self.columns[column].push(value)?;
        Ok(())
    }

    /// Pushes a value that did not change. `key_changed` says that the last row was the delete of the old key.
    pub fn push_absent(&mut self, column: usize, key_changed: bool) -> Result<()> {
        let row = self.kinds.len();
        self.absent.push(Absent { row, column, old_key_row: row.saturating_sub(key_changed.into()) });
        self.push(column, &Datum::Null)
    }

    pub fn end_row(&mut self, kind: RowKind) {
        self.kinds.push(kind);
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_full(&self) -> bool {
        self.kinds.len() >= 8192 || self.bytes >= FULL_BYTES
    }

    /// Takes the rows so far, if there are any.
    pub fn finish(&mut self) -> Result<Option<ChangeBatch>> {
        if self.kinds.is_empty() {
            return Ok(None);
        }
        // After a full batch another is likely, and room made at once spares the copying of growth.
        let busy = self.is_full() && self.bytes < 2 * FULL_BYTES;
        self.bytes = 0;
        let mut columns = self.columns.iter_mut().map(ColumnBuilder::finish).collect::<Result<Vec<_>>>()?;
        if columns.iter().any(|column| column.len() != self.kinds.len()) {
            return Err(Error::internal("a row was left half built"));
        }
        for ((array, builder), data_type) in columns.iter_mut().zip(&mut self.columns).zip(&self.types) {
            let (rows, bytes) = (array.len(), array.to_data().get_slice_memory_size()?);
            if busy {
                *builder = ColumnBuilder::new(data_type, rows + rows / 16, bytes + bytes / 16);
            }
            // Batches wait in the write buffer, where spare capacity counts against the budget.
            if array.get_buffer_memory_size() > bytes + bytes / 2 {
                array.shrink_to_fit();
            }
        }
        Ok(Some(ChangeBatch {
            columns,
            kinds: std::mem::take(&mut self.kinds),
            absent: std::mem::take(&mut self.absent),
        }))
    }
}

/// An array that holds one value in all of its rows.
pub fn repeated(value: &Datum, data_type: &DataType, rows: usize) -> Result<ArrayRef> {
    let mut builder = ColumnBuilder::new(data_type, rows, 0);
    (0..rows).try_for_each(|_| builder.push(value).map(drop))?;
    builder.finish()
}

enum ColumnBuilder {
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
    List { field: FieldRef, elements: Box<ColumnBuilder>, lengths: Vec<usize>, present: NullBufferBuilder },
}

impl ColumnBuilder {
    fn new(data_type: &DataType, rows: usize, bytes: usize) -> Self {
        match data_type {
            DataType::Boolean => Self::Boolean(BooleanBuilder::with_capacity(rows)),
            DataType::TinyInt => Self::TinyInt(Int8Builder::with_capacity(rows)),
            DataType::SmallInt => Self::SmallInt(Int16Builder::with_capacity(rows)),
            DataType::Int => Self::Int(Int32Builder::with_capacity(rows)),
            DataType::BigInt => Self::BigInt(Int64Builder::with_capacity(rows)),
            DataType::Float => Self::Float(Float32Builder::with_capacity(rows)),
            DataType::Double => Self::Double(Float64Builder::with_capacity(rows)),
            DataType::Decimal { .. } => {
                Self::Decimal(Decimal128Builder::with_capacity(rows).with_data_type(data_type.arrow()))
            }
            DataType::String => Self::String(StringBuilder::with_capacity(rows, bytes)),
            DataType::Bytes => Self::Bytes(BinaryBuilder::with_capacity(rows, bytes)),
            DataType::Date => Self::Date(Date32Builder::with_capacity(rows)),
            DataType::Timestamp | DataType::TimestampTz => {
                Self::Timestamp(TimestampMicrosecondBuilder::with_capacity(rows).with_data_type(data_type.arrow()))
            }
            DataType::Array(element) => Self::List {
                field: element.as_list_element(),
                elements: Box::new(Self::new(element, 0, 0)),
                lengths: Vec::new(),
                present: NullBufferBuilder::new(0),
            },
        }
    }

    /// Returns about how many bytes the value takes.
    #[inline(always)]
    fn push(&mut self, value: &Datum) -> Result<usize> {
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
            (Self::List { elements, lengths, present, .. }, Datum::List(values)) => {
                lengths.push(values.len());
                present.append_non_null();
                return values.iter().try_fold(8, |bytes, value| Ok(bytes + elements.push(value)?));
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
            Self::List { lengths, present, .. } => {
                lengths.push(0);
                present.append_null();
            }
        }
    }

    fn finish(&mut self) -> Result<ArrayRef> {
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
            Self::List { field, elements, lengths, present } => {
                let offsets = OffsetBuffer::from_lengths(lengths.drain(..));
                return Ok(Arc::new(ListArray::try_new(field.clone(), offsets, elements.finish()?, present.finish())?));
            }
        };
        Ok(builder.finish())
    }
}

fn narrow<T: TryFrom<i64>>(value: i64) -> Result<T> {
    T::try_from(value).map_err(|_| Error::data(format!("{value} is out of its column's range")))
}
