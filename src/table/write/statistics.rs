//! A data file's manifest statistics, taken from those that Parquet has computed anyway.

use arrow::datatypes::Schema;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::ParquetMetaData;

use super::file::column_order;
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::table::Layout;
use crate::table::format::{Stats, binary_row};

/// The statistics of a file's key columns, and those of the table's columns.
pub fn key_and_value_stats(layout: &Layout, metadata: &ParquetMetaData) -> Result<(Stats, Stats)> {
    let schema = layout.run_schema(&layout.all_columns()).project(&column_order(layout))?;
    let value_types = Vec::from_iter(layout.schema.fields.iter().map(|field| field.data_type.clone()));
    let stats = |first, types| column_stats(metadata, &schema, first, types).map_err(Error::internal);
    Ok((stats(value_types.len(), &layout.key_types)?, stats(0, &value_types)?))
}

/// The statistics of the columns from `first` on, which have the given types.
fn column_stats(metadata: &ParquetMetaData, schema: &Schema, first: usize, types: &[DataType]) -> ParquetResult<Stats> {
    let groups = metadata.row_groups();
    let (mut min, mut max, mut null_counts) = (Vec::new(), Vec::new(), Vec::new());
    for (field, data_type) in schema.fields()[first..].iter().zip(types) {
        let (mut low, mut high, mut nulls) = (Datum::Null, Datum::Null, None);
        if !data_type.is_nested() {
            let stats = StatisticsConverter::try_new(field.name(), schema, metadata.file_metadata().schema_descr())?;
            nulls = Some(stats.row_group_null_counts(groups)?.iter().flatten().sum::<u64>() as i64);
            // Parquet's bounds ignore NaN, and Paimon stores no bounds for binary columns.
            let has_nan = stats.row_group_nan_counts(groups)?.iter().flatten().any(|count| count > 0);
            if !has_nan && *data_type != DataType::Bytes {
                let (lows, highs) = (stats.row_group_mins(groups)?, stats.row_group_maxes(groups)?);
                let known = |bounds| {
                    (0..groups.len()).map(move |group| Datum::at(bounds, group)).filter(|bound| !bound.is_null())
                };
                low = known(&lows).reduce(|a, b| if b < a { b } else { a }).map_or(low, Datum::into_owned);
                high = known(&highs).reduce(|a, b| if b > a { b } else { a }).map_or(high, Datum::into_owned);
            }
        }
        min.push(low);
        max.push(high);
        null_counts.push(nulls);
    }
    let row = |values: Vec<Datum>| binary_row::serialize(types, |index| values[index].clone());
    Ok(Stats { min: row(min), max: row(max), null_counts })
}
