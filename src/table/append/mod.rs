//! Tables without a key. Their files may hold duplicate rows, and deletion vectors mark ("mask") the deleted rows. With
//! a `bucket-key`, each bucket keeps its rows in the order of their arrival, like a partition of a queue.
//!
//! The order of inserts and deletes of equal rows does not matter. So a flush only separates them: inserts go into data
//! files, and deletes go into *retractions*. A retraction is a file of rows to delete, and no snapshot ever refers to
//! it. Before a commit, [`retract`] masks one stored row for each row of a retraction.

mod compact;
mod retract;

use std::sync::Arc;

pub use compact::{compact, needs_compaction};
pub use retract::retract;

use super::Layout;
use super::engine::{RowIndex, gather};
use super::format::{Bucket, DataFile, Level, Sequence};
use super::large_values::LargeRows;
use super::write::{RunWriter, SequencedBatch};
use crate::changelog::RowKind;
use crate::error::Result;

pub fn is_retraction(file: &DataFile) -> bool {
    file.delete_rows == Some(file.rows)
}

/// Writes each bucket's inserts as data files, and its deletes as retractions.
pub(super) async fn flush(
    layout: &Arc<Layout>,
    records: &[SequencedBatch],
    buckets: &[(Bucket, Vec<RowIndex>)],
    row_group_bytes: usize,
) -> Result<Vec<Arc<DataFile>>> {
    let batches = records.iter().map(|batch| batch.to_run_batch(layout)).collect::<Result<Vec<_>>>()?;
    let batch_rows = records.iter().map(SequencedBatch::rows).max().unwrap_or(0);
    let large_rows = LargeRows::of(&batches);
    let mut files = Vec::new();
    for (bucket, row_indexes) in buckets {
        let (retractions, rows): (Vec<RowIndex>, _) =
            row_indexes.iter().partition(|(batch, row)| RowKind::is_retraction(records[*batch].kinds.value(*row)));
        for (row_indexes, deletes) in [(rows, false), (retractions, true)] {
            let Some(&(batch, row)) = row_indexes.first() else { continue };
            let first = Sequence(records[batch].sequences.value(row));
            let mut writer =
                RunWriter::new(layout, bucket.clone(), Level::ZERO, row_group_bytes).with_first_sequence(first);
            // If all rows of the flush go to this writer, the batches are written as they are, without a copy.
            if row_indexes.len() == records.iter().map(SequencedBatch::rows).sum::<usize>() {
                for batch in &batches {
                    writer.write(batch).await?;
                }
            } else {
                for row_indexes in row_indexes.chunks(batch_rows) {
                    for part in large_rows.split(row_indexes, row_group_bytes) {
                        writer.write(&gather(&batches, part)?).await?;
                    }
                }
            }
            let marked = |file: Arc<DataFile>| {
                Arc::new(DataFile {
                    delete_rows: Some(if deletes { file.rows } else { 0 }),
                    ..Arc::unwrap_or_clone(file)
                })
            };
            files.extend(writer.finish().await?.into_iter().map(marked));
        }
    }
    Ok(files)
}
