//! Rewrites the footer of a Parquet file, so that older readers can open a file with FLOAT or DOUBLE columns.
//!
//! The Parquet library always declares the IEEE 754 total order for these columns. Readers that predate that order, such
//! as Polars 1.41 and deltalake 1.1, refuse the whole file. Every reader knows the type-defined order. It differs in
//! that readers do not count NaNs, so a column chunk that holds a NaN must have no bounds.

use parquet::basic::{ColumnOrder, Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataWriter, RowGroupMetaData};
use parquet::file::statistics::{Statistics, ValueStatistics};

/// The two column orders in Thrift's compact encoding. Each is a union whose member is an empty struct.
const TYPE_DEFINED_ORDER: [u8; 3] = [0x1c, 0, 0];
const TOTAL_ORDER: [u8; 3] = [0x2c, 0, 0];

/// Declares the type-defined order for all columns. `tail` is the end of the file, and must hold the whole footer.
pub fn use_type_defined_order(tail: &mut Vec<u8>, metadata: &ParquetMetaData) -> Result<()> {
    let orders = metadata.file_metadata().column_orders().map_or(&[][..], Vec::as_slice);
    if !orders.contains(&ColumnOrder::IEEE_754_TOTAL_ORDER) {
        return Ok(());
    }
    let unexpected = || ParquetError::General("the footer does not end with the column orders".into());
    if metadata.row_groups().iter().flat_map(RowGroupMetaData::columns).any(has_nan) {
        tail.truncate(footer_start(tail).ok_or_else(unexpected)?);
        let groups = metadata.row_groups().iter().map(without_bounds_of_nans).collect::<Result<_>>()?;
        // This metadata has no page indexes, so it keeps pointing at those that are in the file already.
        ParquetMetaDataWriter::new(&mut *tail, &ParquetMetaData::new(metadata.file_metadata().clone(), groups))
            .finish()?;
    }
    // The list of orders is the footer's last field. One byte that ends the footer's struct follows it.
    let length = orders.len() * TOTAL_ORDER.len();
    let start = tail.len().checked_sub(length + 1 + FOOTER_SIZE).ok_or_else(unexpected)?;
    for order in tail[start..start + length].as_chunks_mut::<3>().0 {
        match *order {
            TYPE_DEFINED_ORDER | TOTAL_ORDER => *order = TYPE_DEFINED_ORDER,
            _ => return Err(unexpected()),
        }
    }
    Ok(())
}

/// A file ends with the footer's metadata, the length of that metadata, and a magic number.
fn footer_start(tail: &[u8]) -> Option<usize> {
    let (before, trailer) = tail.split_last_chunk::<FOOTER_SIZE>()?;
    before.len().checked_sub(u32::from_le_bytes(*trailer.first_chunk::<4>()?) as usize)
}

fn has_nan(chunk: &ColumnChunkMetaData) -> bool {
    chunk.statistics().and_then(Statistics::nan_count_opt).is_some_and(|count| count > 0)
}

fn without_bounds_of_nans(group: &RowGroupMetaData) -> Result<RowGroupMetaData> {
    let mut group = group.clone();
    for chunk in group.columns_mut().iter_mut().filter(|chunk| has_nan(chunk)) {
        let (nulls, nans) = chunk.statistics().map_or((None, None), |old| (old.null_count_opt(), old.nan_count_opt()));
        let counts = match chunk.column_type() {
            Type::FLOAT => Statistics::Float(ValueStatistics::new(None, None, None, nulls, false).with_nan_count(nans)),
            _ => Statistics::Double(ValueStatistics::new(None, None, None, nulls, false).with_nan_count(nans)),
        };
        // The column index has the bounds of each page.
        let builder = chunk.clone().into_builder().set_column_index_offset(None).set_column_index_length(None);
        *chunk = builder.set_statistics(counts).build()?;
    }
    Ok(group)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Float32Array, Float64Array, Int32Array, RecordBatch};
    use bytes::Bytes;
    use parquet::arrow::ArrowWriter;
    use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
    use parquet::file::metadata::PageIndexPolicy;

    use super::*;

    #[test]
    fn only_chunks_with_a_nan_lose_their_bounds() {
        for (value, keeps_bounds) in [(2.0, true), (f64::NAN, false)] {
            let columns: [(&str, ArrayRef); 3] = [
                ("id", Arc::new(Int32Array::from(vec![1, 2]))),
                ("double", Arc::new(Float64Array::from(vec![1.0, value]))),
                ("float", Arc::new(Float32Array::from(vec![-0.0, 2.0]))),
            ];
            let batch = RecordBatch::try_from_iter(columns).unwrap();
            let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
            writer.write(&batch).unwrap();
            let metadata = writer.finish().unwrap();
            let mut file = std::mem::take(writer.inner_mut());
            use_type_defined_order(&mut file, &metadata).unwrap();

            let options = ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Optional);
            let reader = ParquetRecordBatchReaderBuilder::try_new_with_options(Bytes::from(file), options).unwrap();
            let orders = reader.metadata().file_metadata().column_orders().unwrap();
            assert!(orders.iter().all(|order| matches!(order, ColumnOrder::TYPE_DEFINED_ORDER(_))), "{orders:?}");
            let kept = Vec::from_iter(reader.metadata().row_group(0).columns().iter().map(|chunk| {
                [
                    chunk.statistics().unwrap().min_bytes_opt().is_some(),
                    chunk.column_index_offset().is_some(),
                    chunk.offset_index_offset().is_some(),
                ]
            }));
            assert_eq!(kept, [[true; 3], [keeps_bounds, keeps_bounds, true], [true; 3]]);
            assert_eq!(has_nan(reader.metadata().row_group(0).column(1)), !keeps_bounds);
            assert_eq!(reader.build().unwrap().next().unwrap().unwrap().columns(), batch.columns());
        }
    }
}
