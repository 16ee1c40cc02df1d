//! Holds one table's changes until they are sorted and written as a level-0 file for each bucket.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int8Array, Int64Array, RecordBatch};
use arrow::compute::interleave;
use arrow::row::Rows;

use super::{Earlier, RunWriter, absent};
use crate::changelog::{ChangeBatch, Datum};
use crate::error::Result;
use crate::table::format::{Bucket, DataFile, Level, Sequence};
use crate::table::{Layout, append};

/// What sorting needs for each row, beside the row itself.
const SORT_BYTES_PER_ROW: usize = size_of::<Slot>() + 24;

#[derive(Default)]
pub struct Buffer {
    batches: Vec<ChangeBatch>,
    /// For each batch, the sequence number of its first row.
    starts: Vec<Sequence>,
    memory: usize,
}

/// A row's place in the sort. Most keys differ within the prefix, which spares a visit to the key itself.
struct Slot {
    prefix: u128,
    bucket: Bucket,
    batch: u32,
    row: u32,
}

impl Buffer {
    /// Rows count up from `start`, except that copied rows all share their one number.
    pub fn push(&mut self, batch: ChangeBatch, start: Sequence) {
        self.memory += batch.memory() + batch.rows() * SORT_BYTES_PER_ROW;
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

    pub fn has_absent_values(&self) -> bool {
        self.batches.iter().any(|batch| !batch.absent.is_empty())
    }

    /// Writes the last version of each key.
    pub async fn flush(
        mut self,
        layout: Arc<Layout>,
        earlier: Earlier,
        row_group_bytes: usize,
    ) -> Result<Vec<Arc<DataFile>>> {
        if !layout.has_key() {
            return append::flush(&layout, &self.batches, row_group_bytes).await;
        }
        let keys = self.batches.iter().map(|batch| layout.sortable(&layout.key_of(&batch.columns)));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        if self.has_absent_values() {
            absent::fill(&layout, &earlier, &mut self.batches, &keys).await?;
        }
        let slots = self.sorted(&layout, &keys);
        drop(keys);

        let rows = self.rows();
        // Rows are scattered over the buffer. The more are gathered at once, the more of them share a cache line.
        let rows_per_batch = ((4 * row_group_bytes).saturating_mul(rows) / self.memory.max(1)).max(1);
        let mut files = Vec::new();
        for bucket in slots.chunk_by(|a, b| a.bucket == b.bucket) {
            let mut writer = RunWriter::new(&layout, bucket[0].bucket, Level::ZERO, row_group_bytes);
            for slots in bucket.chunks(rows_per_batch) {
                writer.write(&self.gather(&layout, slots)?).await?;
            }
            files.extend(writer.finish().await?);
        }
        Ok(files)
    }

    /// The last change of each key, by bucket and key.
    fn sorted(&self, layout: &Layout, keys: &[Rows]) -> Vec<Slot> {
        let mut slots = Vec::with_capacity(keys.iter().map(Rows::num_rows).sum());
        let mut scratch = Vec::new();
        for (batch, (changes, keys)) in self.batches.iter().zip(keys).enumerate() {
            for (row, key) in keys.iter().enumerate() {
                let mut prefix = [0; 16];
                let length = key.data().len().min(16);
                prefix[..length].copy_from_slice(&key.data()[..length]);
                let bucket = layout.bucket_of(&mut scratch, |part| Datum::at(&changes.columns[layout.key[part]], row));
                slots.push(Slot { prefix: u128::from_be_bytes(prefix), bucket, batch: batch as u32, row: row as u32 });
            }
        }
        let key = |slot: &Slot| keys[slot.batch as usize].row(slot.row as usize);
        slots.sort_unstable_by(|a, b| {
            let by_key = (a.bucket, a.prefix).cmp(&(b.bucket, b.prefix)).then_with(|| key(a).cmp(&key(b)));
            by_key.then_with(|| (b.batch, b.row).cmp(&(a.batch, a.row)))
        });
        slots.dedup_by(|older, newest| older.prefix == newest.prefix && key(older) == key(newest));
        slots
    }

    fn gather(&self, layout: &Layout, slots: &[Slot]) -> Result<RecordBatch> {
        let places: Vec<(usize, usize)> = slots.iter().map(|slot| (slot.batch as usize, slot.row as usize)).collect();
        let mut values = Vec::new();
        for column in 0..layout.schema.fields.len() {
            let arrays: Vec<&dyn Array> = self.batches.iter().map(|batch| batch.columns[column].as_ref()).collect();
            values.push(interleave(&arrays, &places)?);
        }
        let sequences = places.iter().map(|&(batch, row)| match self.starts[batch] {
            Sequence::COPIED => Sequence::COPIED.0,
            start => start.0 + row as i64,
        });
        let kinds = places.iter().map(|&(batch, row)| self.batches[batch].kinds[row] as i8);
        let system: [ArrayRef; 2] =
            [Arc::new(Int64Array::from_iter_values(sequences)), Arc::new(Int8Array::from_iter_values(kinds))];
        let columns = layout.key_of(&values).into_iter().chain(system).chain(values).collect();
        Ok(RecordBatch::try_new(layout.run_schema(&layout.all_columns()), columns)?)
    }
}
