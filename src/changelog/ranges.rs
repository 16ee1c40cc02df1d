//! A part of a table's rows, described by the values of one column, as the bounds of partitions describe it.

use std::ops::{Bound, RangeBounds};

use arrow::array::{Array, BooleanArray};

use super::{DataType, Datum, TableSchema};

/// The lower and the upper end of a range of values. NULL counts as lower than every other value.
pub type ValueRange = (Bound<Datum<'static>>, Bound<Datum<'static>>);

/// The rows whose value in one column lies in any of several ranges.
#[derive(Clone, Debug, PartialEq)]
pub struct RowRanges {
    pub column: String,
    /// The column's type, which the ends of the ranges have too.
    pub data_type: DataType,
    pub ranges: Vec<ValueRange>,
}

impl RowRanges {
    /// The index of the column in `schema`. `None` unless the schema has the column, with the same type.
    pub fn column_in(&self, schema: &TableSchema) -> Option<usize> {
        schema.columns.iter().position(|column| column.name == self.column && column.data_type == self.data_type)
    }

    pub fn contains<'a>(&self, value: &Datum<'a>) -> bool {
        let ranges: &[(Bound<Datum<'a>>, Bound<Datum<'a>>)] = &self.ranges;
        ranges.iter().any(|range| range.contains(value))
    }

    /// For each of the column's values, whether it lies in one of the ranges.
    pub fn matches(&self, values: &dyn Array) -> BooleanArray {
        BooleanArray::from_iter((0..values.len()).map(|row| Some(self.contains(&Datum::at(values, row)))))
    }
}
