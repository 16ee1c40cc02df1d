//! Maps a data file's statistics to the table's current columns.

use crate::changelog::Datum;
use crate::error::Result;
use crate::table::Layout;
use crate::table::format::{DataFile, Field, binary_row};

/// The statistics of one column. A bound is NULL if it is unknown. The bounds cover masked rows too.
pub struct ColumnBounds<'a> {
    pub field: &'a Field,
    /// The field's position among the table's columns.
    pub index: usize,
    pub nulls: Option<i64>,
    pub min: Datum<'a>,
    pub max: Datum<'a>,
}

/// The file's statistics for each column that is not nested.
pub fn column_bounds<'a>(layout: &'a Layout, file: &'a DataFile) -> Result<Vec<ColumnBounds<'a>>> {
    let (stored, stats) = (layout.schema_of(file)?, &file.value_stats);
    let of_field = |(index, field): (usize, &'a Field)| {
        let Some(old) = stored.fields.iter().find(|old| old.id == field.id) else {
            return Some(ColumnBounds { field, index, nulls: Some(file.rows), min: Datum::Null, max: Datum::Null });
        };
        let stats_index = file.stats_index(stored, old)?;
        let [min, max] =
            [&stats.min, &stats.max].map(|row| match binary_row::field(row, stats_index, &old.data_type) {
                Some(Datum::Float(value)) if value.0.is_nan() => Datum::Null,
                bound => bound.unwrap_or(Datum::Null),
            });
        Some(ColumnBounds { field, index, nulls: stats.null_counts.get(stats_index).copied().flatten(), min, max })
    };
    Ok(layout
        .schema
        .fields
        .iter()
        .enumerate()
        .filter(|(_, field)| !field.data_type.is_nested())
        .filter_map(of_field)
        .collect())
}
