//! Assigns buckets in a table whose key lacks a partition column. No reader merges across buckets, so each flush has to
//! look up where its keys are stored.
//!
//! Under `deduplicate`, a row moves to another partition when its partition values change, and a delete is written to
//! its old bucket. Under the other merge engines, a row stays in its first partition.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, UInt32Array};
use arrow::compute::take;

use super::assign::{Assignments, BucketKeyCounts, BucketRef};
use super::lookup::{LookupResult, PrimaryKeys};
use super::{FlushContext, FlushInput, SequencedBatch};
use crate::changelog::{ColumnBuilder, Datum, RowKind};
use crate::error::Result;
use crate::table::{Layout, MergeEngine};

/// One row of the records, as it is to be written.
struct RoutedRow {
    row: usize,
    kind: RowKind,
    target: BucketRef,
}

/// Assigns each row to its bucket. On entry, `assignments` holds the partition that each row's own values select.
pub async fn assign(
    layout: &Arc<Layout>,
    context: &FlushContext,
    records: &mut [SequencedBatch],
    assignments: &mut Assignments,
) -> Result<()> {
    let rows_move = layout.engine.kind == MergeEngine::Deduplicate;
    let keys = PrimaryKeys::new(layout, records.iter().map(|batch| &batch.columns[..]))?;
    let all = || records.iter().enumerate().flat_map(|(index, batch)| (0..batch.rows()).map(move |row| (index, row)));
    let stored = match context.input {
        FlushInput::Copy | FlushInput::Rewrite => LookupResult::default(),
        _ => keys.look_up(&context.earlier_files, &Vec::from_iter(all()), &[], !rows_move).await?,
    };
    let mut locations: HashMap<&[u8], BucketRef> = HashMap::new();
    for (key, (batch, _)) in &stored.positions {
        let bucket = &stored.batches[*batch].0;
        locations.insert(
            key,
            BucketRef { partition: assignments.partition_index(&bucket.partition.0), number: bucket.number },
        );
    }
    let mut key_counts = Vec::from_iter(assignments.partitions.iter().map(|partition| {
        let buckets = context.earlier_files.buckets().filter(|(bucket, _)| bucket.partition == *partition);
        BucketKeyCounts(
            buckets
                .map(|(bucket, files)| (bucket.number, files.iter().map(|file| file.live_rows() as u64).sum()))
                .collect(),
        )
    }));

    let mut scratch = Vec::new();
    for (index, batch) in records.iter_mut().enumerate() {
        let mut routed: Vec<RoutedRow> = Vec::with_capacity(batch.rows());
        for (row, own_partition) in assignments.row_buckets[index].iter().map(|target| target.partition).enumerate() {
            let (key, mut kind) = (keys.key_at((index, row)), RowKind::from_stored(batch.kinds.value(row)));
            let retracts = RowKind::is_retraction(kind as i8);
            let target = match locations.get(key).copied() {
                Some(location) if !rows_move || retracts || location.partition == own_partition => location,
                None if rows_move && retracts => continue,
                location => {
                    match (
                        location,
                        routed
                            .last_mut()
                            .filter(|last| last.kind == RowKind::Before && keys.key_at((index, last.row)) == key),
                    ) {
                        (_, Some(old_image)) => old_image.kind = RowKind::Delete,
                        (Some(target), None) => routed.push(RoutedRow { row, kind: RowKind::Delete, target }),
                        (None, None) => {}
                    }
                    kind = if location.is_some() { RowKind::Insert } else { kind };
                    let hash = layout
                        .bucket_hash(&mut scratch, |part| Datum::at(&batch.columns[layout.trimmed_key[part]], row));
                    let target = BucketRef {
                        partition: own_partition,
                        number: key_counts[own_partition as usize].choose_bucket(layout, hash),
                    };
                    locations.insert(key, target);
                    target
                }
            };
            if rows_move && kind == RowKind::Delete {
                locations.remove(key);
            }
            routed.push(RoutedRow { row, kind, target });
        }
        *batch = routed_records(layout, batch, &routed, assignments)?;
        assignments.row_buckets[index] = routed.iter().map(|routed| routed.target).collect();
    }
    Ok(())
}

/// The routed rows as records. Each gets the partition values of the bucket that it goes to.
fn routed_records(
    layout: &Layout,
    batch: &SequencedBatch,
    routed: &[RoutedRow],
    assignments: &Assignments,
) -> Result<SequencedBatch> {
    let rows = UInt32Array::from_iter_values(routed.iter().map(|routed| routed.row as u32));
    let mut columns = batch.columns.iter().map(|column| take(column, &rows, None)).collect::<Result<Vec<_>, _>>()?;
    let mut builders = Vec::from_iter(
        layout.partitioning.types.iter().map(|data_type| ColumnBuilder::new(data_type, routed.len(), 0)),
    );
    for same_partition in routed.chunk_by(|a, b| a.target.partition == b.target.partition) {
        let bucket = assignments.bucket(same_partition[0].target);
        for (builder, value) in builders.iter_mut().zip(layout.partition_values(&bucket)?) {
            same_partition.iter().try_for_each(|_| builder.push(&value).map(drop))?;
        }
    }
    for (column, builder) in layout.partitioning.columns.iter().zip(&mut builders) {
        columns[*column] = builder.finish()?;
    }
    let sequences = take(&batch.sequences, &rows, None)?.as_primitive().clone();
    Ok(SequencedBatch { columns, sequences, kinds: routed.iter().map(|routed| routed.kind as i8).collect() })
}
