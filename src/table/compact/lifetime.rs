//! Finds the records that are older than `record-level.expire-time`.

use arrow::array::RecordBatch;

use crate::changelog::{DataType, Datum};
use crate::table::Layout;
use crate::table::format::{DataFile, binary_row};

/// An integer time at or above this value is in milliseconds. A smaller one is in seconds.
const FIRST_MILLIS: i64 = 1_000_000_000_000;

pub struct Lifetime {
    column: usize,
    /// The cutoff, in seconds since 1970. Records with an earlier time have expired.
    limit: i64,
}

impl Lifetime {
    pub fn of(layout: &Layout) -> Option<Self> {
        let limit = layout.folder.env.now().0 / 1000 - layout.options.record_lifetime?.as_secs() as i64;
        Some(Self { column: layout.schema.position(layout.options.record_time_column.as_ref()?)?, limit })
    }

    fn is_past(&self, time: &Datum, data_type: &DataType) -> bool {
        match time {
            Datum::Integer(micros) if data_type.is_timestamp() => micros / 1_000_000 < self.limit,
            Datum::Integer(millis @ FIRST_MILLIS..) => millis / 1000 < self.limit,
            Datum::Integer(seconds) => *seconds < self.limit,
            _ => false,
        }
    }

    /// Whether a record has expired. `batch` is a batch of a sorted run, with all table columns.
    pub fn has_ended(&self, layout: &Layout, batch: &RecordBatch, row: usize) -> bool {
        let time = Datum::at(batch.column(layout.first_value() + self.column), row);
        self.is_past(&time, &layout.schema.fields[self.column].data_type)
    }

    /// Whether the file's statistics show an expired record.
    pub fn ends_in(&self, layout: &Layout, file: &DataFile) -> bool {
        let earliest = || {
            let stored = layout.schema_of(file).ok()?;
            let field = stored.fields.iter().find(|field| field.id == layout.schema.fields[self.column].id)?;
            Some(self.is_past(
                &binary_row::field(&file.value_stats.min, file.stats_index(stored, field)?, &field.data_type)?,
                &field.data_type,
            ))
        };
        earliest() == Some(true)
    }
}
