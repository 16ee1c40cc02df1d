//! Finds the records that are older than `record-level.expire-time`.

use arrow::array::RecordBatch;

use crate::changelog::{DataType, Datum};
use crate::table::Layout;
use crate::table::format::{DataFile, binary_row};

/// An integer time at or above this value is in milliseconds. A smaller one is in seconds.
const MIN_MILLIS_TIMESTAMP: i64 = 1_000_000_000_000;

pub struct RecordExpiry {
    column: usize,
    /// The cutoff, in seconds since 1970. Records with an earlier time have expired.
    cutoff_seconds: i64,
}

impl RecordExpiry {
    pub fn for_layout(layout: &Layout) -> Option<Self> {
        let cutoff_seconds = layout.folder.env.now().0 / 1000 - layout.options.record_lifetime?.as_secs() as i64;
        Some(Self { column: layout.schema.position(layout.options.record_time_column.as_ref()?)?, cutoff_seconds })
    }

    fn is_before_cutoff(&self, time: &Datum, data_type: &DataType) -> bool {
        match time {
            Datum::Integer(micros) if data_type.is_timestamp() => micros / 1_000_000 < self.cutoff_seconds,
            Datum::Integer(millis @ MIN_MILLIS_TIMESTAMP..) => millis / 1000 < self.cutoff_seconds,
            Datum::Integer(seconds) => *seconds < self.cutoff_seconds,
            _ => false,
        }
    }

    /// Whether a record has expired. `batch` is a batch of a sorted run, with all table columns.
    pub fn is_expired(&self, layout: &Layout, batch: &RecordBatch, row: usize) -> bool {
        let time = Datum::at(batch.column(layout.first_value_index() + self.column), row);
        self.is_before_cutoff(&time, &layout.schema.fields[self.column].data_type)
    }

    /// Whether the file's statistics show an expired record.
    pub fn has_expired_records(&self, layout: &Layout, file: &DataFile) -> bool {
        let earliest = || {
            let stored = layout.schema_of(file).ok()?;
            let field = stored.fields.iter().find(|field| field.id == layout.schema.fields[self.column].id)?;
            Some(self.is_before_cutoff(
                &binary_row::field(&file.value_stats.min, file.stats_index(stored, field)?, &field.data_type)?,
                &field.data_type,
            ))
        };
        earliest() == Some(true)
    }
}
