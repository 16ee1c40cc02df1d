//! Finds the large values in batches. Batches and row groups are sized by the average width of their rows, which says
//! little if a few rows are thousands of times as wide as the others.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::DataType;

use super::engine::RowIndex;

const MIN_BYTES: usize = 32 * 1024;

/// A key in the footer of a Parquet file that has large values. Its value is a [`SizeHistograms`] in JSON.
pub const FOOTER_KEY: &str = "inlet.large-values";

/// For each column's name, the total bytes of its large values, by their size rounded up to a power of two.
pub type SizeHistograms = BTreeMap<String, BTreeMap<usize, usize>>;

/// Calls `found` with the column, the row and the size of each large value.
pub fn find(batch: &RecordBatch, mut found: impl FnMut(usize, usize, usize)) {
    for (column, array) in batch.columns().iter().enumerate() {
        bisect(array.as_ref(), 0..array.len(), &mut |row, bytes| found(column, row, bytes));
    }
}

/// Looks only at the ranges that have enough bytes to hold a large value, so small values cost almost nothing.
fn bisect(array: &dyn Array, rows: Range<usize>, found: &mut impl FnMut(usize, usize)) {
    match bytes_of(array, rows.clone()) {
        ..MIN_BYTES => {}
        bytes if rows.len() == 1 => found(rows.start, bytes),
        _ => {
            let middle = rows.start.midpoint(rows.end);
            bisect(array, rows.start..middle, found);
            bisect(array, middle..rows.end, found);
        }
    }
}

fn bytes_of(array: &dyn Array, rows: Range<usize>) -> usize {
    let span = |offsets: &[i32]| offsets[rows.start] as usize..offsets[rows.end] as usize;
    match array.data_type() {
        DataType::Utf8 => span(array.as_string::<i32>().value_offsets()).len(),
        DataType::Binary => span(array.as_binary::<i32>().value_offsets()).len(),
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            bytes_of(lists.values().as_ref(), span(lists.value_offsets()))
        }
        DataType::Map(..) => bytes_of(array.as_map().entries(), span(array.as_map().value_offsets())),
        DataType::Struct(_) => {
            array.as_struct().columns().iter().map(|member| bytes_of(member.as_ref(), rows.clone())).sum()
        }
        other => other.primitive_width().unwrap_or(0) * rows.len(),
    }
}

/// The rows of some batches that have large values, each with the bytes of those values.
pub struct LargeRows(HashMap<RowIndex, usize>);

impl LargeRows {
    pub fn of(batches: &[RecordBatch]) -> Self {
        let mut rows = HashMap::new();
        for (index, batch) in batches.iter().enumerate() {
            find(batch, |_, row, bytes| *rows.entry((index, row)).or_default() += bytes);
        }
        Self(rows)
    }

    #[inline]
    pub fn bytes(&self, rows: &[RowIndex]) -> usize {
        if self.0.is_empty() { 0 } else { rows.iter().filter_map(|row| self.0.get(row)).sum() }
    }

    /// Divides `rows` into parts. A part ends once its large values take `max_bytes`.
    pub fn split<'a>(&self, rows: &'a [RowIndex], max_bytes: usize) -> Vec<&'a [RowIndex]> {
        if self.0.is_empty() {
            return vec![rows];
        }
        let mut bytes = 0;
        let ends_part = |row: &RowIndex| {
            bytes += self.bytes(&[*row]);
            let is_full = bytes >= max_bytes;
            if is_full {
                bytes = 0;
            }
            is_full
        };
        rows.split_inclusive(ends_part).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, ListArray, StringArray};
    use arrow::datatypes::Int64Type;

    use super::*;

    #[test]
    fn large_texts_and_lists_are_found_in_a_slice_and_end_their_parts() {
        let length = |row: usize, large: &[usize]| if large.contains(&row) { MIN_BYTES } else { 100 };
        let texts = StringArray::from_iter_values((0..1000).map(|row| "x".repeat(length(row, &[0, 11, 999]))));
        let lists = (0..1000).map(|row| Some(vec![Some(1); length(row, &[11, 500])]));
        let columns: [(_, ArrayRef); 2] =
            [("text", Arc::new(texts)), ("list", Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists)))];
        let large = LargeRows::of(&[RecordBatch::try_from_iter(columns).unwrap().slice(10, 990)]);
        let expected = [((0, 1), 9 * MIN_BYTES), ((0, 490), 8 * MIN_BYTES), ((0, 989), MIN_BYTES)];
        assert_eq!(large.0, HashMap::from(expected));
        let rows = Vec::from_iter((0..990).map(|row| (0, row)));
        assert_eq!(Vec::from_iter(large.split(&rows, 10 * MIN_BYTES).iter().map(|part| part.len())), [491, 499]);
    }
}
