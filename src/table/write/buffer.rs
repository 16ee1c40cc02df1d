//! Holds one table's changes until they are written as level-0 files, bucket by bucket.

use std::sync::Arc;

use arrow::array::{Int8Array, Int64Array};

use super::{Context, Flushed, Input, Records, absent, admit, place, removals, sort};
use crate::changelog::ChangeBatch;
use crate::error::Result;
use crate::table::format::Sequence;
use crate::table::{Layout, Placement, append};

#[derive(Default)]
pub struct Buffer {
    batches: Vec<ChangeBatch>,
    /// For each batch, the sequence number of its first row.
    starts: Vec<Sequence>,
    memory: usize,
}

impl Buffer {
    /// Rows count up from `start`, except that copied rows all share their one number.
    pub fn push(&mut self, batch: ChangeBatch, start: Sequence) {
        self.memory += batch.memory() + batch.rows() * sort::BYTES_PER_ROW;
        self.batches.push(batch);
        self.starts.push(start);
    }

    /// The bytes that the buffer holds, and will need for its flush.
    pub fn memory(&self) -> usize {
        self.memory
    }

    pub fn rows(&self) -> usize {
        self.batches.iter().map(ChangeBatch::rows).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Whether the flush needs all earlier changes to be in files.
    pub fn looks_back(&self, layout: &Layout) -> bool {
        matches!(layout.placement, Placement::Dynamic | Placement::CrossPartition)
            || self
                .batches
                .iter()
                .any(|batch| !batch.absent.is_empty() || removals::in_doubt(layout, batch).next().is_some())
    }

    pub async fn flush(mut self, layout: Arc<Layout>, context: Context) -> Result<Flushed> {
        absent::fill(&layout, &context, &mut self.batches).await?;
        removals::settle(&layout, &context, &mut self.batches).await?;
        // Rows are scattered over the buffer. The more are gathered at once, the more of them share a cache line.
        let rows_per_batch = ((4 * context.row_group_bytes).saturating_mul(self.rows()) / self.memory.max(1)).max(1);
        let mut records = Vec::new();
        for (batch, start) in self.batches.into_iter().zip(self.starts) {
            let step = i64::from(start != Sequence::COPIED);
            let numbered = Records {
                sequences: Int64Array::from_iter_values((0..batch.rows() as i64).map(|row| start.0 + row * step)),
                kinds: Int8Array::from_iter_values(batch.kinds.iter().map(|kind| *kind as i8)),
                columns: batch.columns,
            };
            records.push(if context.input == Input::Stored { numbered } else { admit::admit(&layout, numbered)? });
        }
        let mut flushed = Flushed::default();
        let placed = place::place(&layout, &context, &mut records, &mut flushed.files).await?;
        if !layout.has_key() {
            flushed.files.add(append::flush(&layout, &records, &placed.by_bucket(), context.row_group_bytes).await?);
            return Ok(flushed);
        }
        sort::write_sorted(&layout, &context, records, placed, rows_per_batch, &mut flushed).await?;
        Ok(flushed)
    }
}
