//! Holds one table's changes until they are written as level-0 files, bucket by bucket.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Int8Array, Int64Array};
use tokio::sync::Mutex;

use super::lookup::PrimaryKeys;
use super::{
    FlushContext, FlushInput, FlushResult, SequencedBatch, absent, assign, old_rows, parts, removals, row_kinds, sort,
};
use crate::changelog::ChangeBatch;
use crate::error::Result;
use crate::table::format::Sequence;
use crate::table::{BucketMode, Garbage, Layout, Tree, append, comparison};

#[derive(Default)]
pub struct WriteBuffer {
    batches: Vec<ChangeBatch>,
    /// For each batch, the sequence number of its first row.
    first_sequences: Vec<Sequence>,
    memory: usize,
}

/// What a flush needs to complete the changes that the log describes only in part.
pub struct FillContext {
    /// Whether no earlier change has inserted a row under a key that already had one. If so, the stored row of a key
    /// can serve as the old row of an update or a delete. See the module `old_rows`.
    pub has_distinct_keys: bool,
    /// A lock that all flushes share, so that only one of them at a time fills in many bytes of [absent] values. These
    /// are the unchanged values that the log has left out of a change.
    pub large_fill_lock: Arc<Mutex<()>>,
}

impl WriteBuffer {
    /// Adds a batch whose rows are numbered from `start`. If `start` is `Sequence::COPIED`, the rows come from the
    /// table's copy. They then all get that same number, which is lower than that of any change from the log.
    pub fn push(&mut self, batch: ChangeBatch, start: Sequence) {
        self.memory += memory_of(&batch);
        self.batches.push(batch);
        self.first_sequences.push(start);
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

    /// Whether the flush looks up earlier rows, and so needs all earlier changes to be in files. One such case is an
    /// *undecided* delete, whose effect depends on the sequence columns of its key's earlier versions.
    pub fn needs_earlier_rows(&self, layout: &Layout, has_distinct_keys: bool) -> bool {
        matches!(layout.bucket_mode, BucketMode::Dynamic | BucketMode::CrossPartition)
            || (has_distinct_keys && layout.needs_old_rows())
            || self.batches.iter().any(|batch| {
                !batch.unchanged_values.is_empty() || removals::undecided_deletes(layout, batch).next().is_some()
            })
    }

    /// Leaves only the key of each copied row that equals its row in `stored`. See the module [`comparison`].
    pub async fn confirm_equal_rows(&mut self, layout: &Arc<Layout>, stored: &Tree) -> Result<()> {
        comparison::confirm_equal_rows(layout, stored, &mut self.batches).await
    }

    /// Writes rows that have all of their values.
    pub async fn flush(self, layout: Arc<Layout>, context: FlushContext) -> Result<FlushResult> {
        let mut flush = self.start_flush(layout, context);
        flush.write(self.batches).await?;
        Ok(flush.result)
    }

    /// Writes changes from a log, after filling in the values and the old rows that they lack.
    pub async fn fill_and_flush(
        mut self,
        layout: Arc<Layout>,
        context: FlushContext,
        fill_context: FillContext,
    ) -> Result<FlushResult> {
        let has_absent = |batches: &[ChangeBatch]| batches.iter().any(|batch| !batch.unchanged_values.is_empty());
        if !layout.has_key() || !(layout.needs_old_rows() || has_absent(&self.batches)) {
            return self.flush(layout, context).await;
        }
        let primary_keys =
            |batches: &[ChangeBatch]| PrimaryKeys::new(&layout, batches.iter().map(|batch| &batch.columns[..]));
        let mut has_distinct_keys = fill_context.has_distinct_keys && layout.needs_old_rows();
        if has_distinct_keys {
            let keys = primary_keys(&self.batches)?;
            has_distinct_keys =
                old_rows::keys_stay_distinct(&layout, &context.earlier_files, &self.batches, &keys).await?;
        }
        for batch in &mut self.batches {
            // The values that an old row lacks are marked, so that they are filled in below. An aggregated column that
            // an update has left unchanged is neither retracted nor added again.
            old_rows::mark_incomplete(&layout, batch, has_distinct_keys)?;
            absent::skip_unchanged_aggregates(&layout, batch)?;
        }
        let mut flush = self.start_flush(layout.clone(), context);
        if has_absent(&self.batches) {
            let keys = primary_keys(&self.batches)?;
            parts::fill_and_write(&mut flush, &self.batches, &keys, &fill_context.large_fill_lock).await?;
        } else {
            flush.write(self.batches).await?;
        }
        Ok(FlushResult { has_distinct_keys, ..flush.result })
    }

    fn start_flush(&self, layout: Arc<Layout>, context: FlushContext) -> Flush {
        let unused_sequences =
            self.first_sequences.iter().copied().zip(self.batches.iter().map(ChangeBatch::rows)).collect();
        Flush { layout, context, unused_sequences, result: FlushResult::default() }
    }
}

fn memory_of(batch: &ChangeBatch) -> usize {
    batch.memory_bytes() + batch.rows() * sort::BYTES_PER_ROW
}

/// The state of a flush, which writes a buffer to files either at once or in several parts.
pub(super) struct Flush {
    pub layout: Arc<Layout>,
    pub context: FlushContext,
    /// The buffer's sequence numbers that no row has been given yet, as ranges of a start and a length. Rows get them
    /// in the order in which they are written, so that the files of a later part rank above those of an earlier one.
    unused_sequences: VecDeque<(Sequence, usize)>,
    result: FlushResult,
}

impl Flush {
    /// Writes one part. The changes of a key must be in log order, both within a part and across parts.
    pub async fn write(&mut self, mut batches: Vec<ChangeBatch>) -> Result<()> {
        let (layout, row_group_bytes) = (self.layout.clone(), self.context.row_group_bytes);
        removals::resolve_deletes(&layout, &self.context, &mut batches).await?;
        // The rows of an output batch are scattered over the buffer. The larger the batch, the more of its rows share a
        // cache line.
        let [rows, memory] = [ChangeBatch::rows, memory_of].map(|measure| batches.iter().map(measure).sum::<usize>());
        let rows_per_batch = ((4 * row_group_bytes).saturating_mul(rows) / memory.max(1)).max(1);
        let mut records = Vec::new();
        for batch in batches {
            let numbered = SequencedBatch {
                sequences: self.next_sequences(batch.rows()),
                kinds: Int8Array::from_iter_values(batch.kinds.iter().map(|kind| *kind as i8)),
                columns: batch.columns,
            };
            records.push(if self.context.input == FlushInput::Rewrite {
                numbered
            } else {
                row_kinds::filter_accepted(&layout, numbered)?
            });
        }
        let mut part = FlushResult::default();
        let assignments = assign::assign(&layout, &self.context, &mut records, &mut part.files).await?;
        if layout.has_key() {
            sort::write_sorted(&layout, &self.context, records, assignments, rows_per_batch, &mut part).await?;
        } else {
            part.files.add(append::flush(&layout, &records, &assignments.by_bucket(), row_group_bytes).await?);
        }
        self.context.earlier_files.add_tree(&part.files);
        self.result.changelog.extend(part.changelog);
        // `add_tree` returns the hash indexes of earlier parts that this part has replaced. Their files are deleted.
        let mut garbage = Garbage::default();
        garbage
            .add_indexes(&layout.folder, self.result.files.add_tree(&part.files).into_iter().map(|index| index.name));
        garbage.delete().await
    }

    fn next_sequences(&mut self, count: usize) -> Int64Array {
        let mut numbers = Vec::with_capacity(count);
        while numbers.len() < count
            && let Some((start, length)) = self.unused_sequences.pop_front()
        {
            let (taken, step) = (length.min(count - numbers.len()), i64::from(start != Sequence::COPIED));
            numbers.extend((0..taken as i64).map(|nth| start.0 + nth * step));
            if taken < length {
                self.unused_sequences.push_front((Sequence(start.0 + taken as i64 * step), length - taken));
            }
        }
        numbers.into()
    }
}
