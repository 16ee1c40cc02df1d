//! Sorts a buffer's rows by bucket and key, and writes them: merged as a run, and as they came for the changelog.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::nullif;

use super::place::{Placed, Spot};
use super::{Records, RunWriter, admit};
use crate::changelog::RowKind;
use crate::error::Result;
use crate::table::Layout;
use crate::table::engine::{Extent, Merger, Place, gather};
use crate::table::format::{DataFile, Level};
use crate::table::read::Projection;

/// What a flush needs for each row, beside the row itself: its slot, its spot, its number and kind, and its key.
pub const BYTES_PER_ROW: usize = size_of::<Slot>() + size_of::<Spot>() + 9 + 24;

/// A row's place in the sort. Most keys differ within the prefix, which spares a visit to the key itself.
struct Slot {
    /// Once the slots are sorted, this counts the keys.
    prefix: u128,
    spot: Spot,
    batch: u32,
    row: u32,
}

impl Slot {
    fn place(&self) -> Place {
        (self.batch as usize, self.row as usize)
    }
}

pub struct Sorted<'a> {
    layout: &'a Arc<Layout>,
    records: &'a [Records],
    placed: Placed,
    /// The versions of a key are in log order.
    slots: Vec<Slot>,
    rows_per_batch: usize,
    row_group_bytes: usize,
}

impl<'a> Sorted<'a> {
    pub fn new(
        layout: &'a Arc<Layout>,
        records: &'a [Records],
        mut placed: Placed,
        rows_per_batch: usize,
        row_group_bytes: usize,
    ) -> Result<Self> {
        let keys =
            records.iter().map(|batch| layout.sortable(batch.as_run(layout)?.columns())).collect::<Result<Vec<_>>>()?;
        let mut slots = Vec::with_capacity(records.iter().map(Records::rows).sum());
        for (batch, (keys, spots)) in keys.iter().zip(std::mem::take(&mut placed.spots)).enumerate() {
            for (row, (key, spot)) in keys.iter().zip(spots).enumerate() {
                let mut prefix = [0; 16];
                let length = key.data().len().min(16);
                prefix[..length].copy_from_slice(&key.data()[..length]);
                slots.push(Slot { prefix: u128::from_be_bytes(prefix), spot, batch: batch as u32, row: row as u32 });
            }
        }
        let key = |slot: &Slot| keys[slot.batch as usize].row(slot.row as usize);
        slots.sort_unstable_by(|a, b| {
            let by_key = (a.spot, a.prefix).cmp(&(b.spot, b.prefix)).then_with(|| key(a).cmp(&key(b)));
            by_key.then_with(|| a.place().cmp(&b.place()))
        });
        for (nth, versions) in slots.chunk_by_mut(|a, b| a.prefix == b.prefix && key(a) == key(b)).enumerate() {
            versions.iter_mut().for_each(|slot| slot.prefix = nth as u128);
        }
        Ok(Self { layout, records, placed, slots, rows_per_batch, row_group_bytes })
    }

    fn buckets(&self) -> Vec<&[Slot]> {
        self.slots.chunk_by(|a, b| a.spot == b.spot).collect()
    }

    fn writer(&self, bucket: &[Slot]) -> RunWriter {
        RunWriter::new(self.layout, self.placed.bucket(bucket[0].spot), Level::ZERO, self.row_group_bytes)
    }

    pub async fn write_changelog(&self) -> Result<Vec<Arc<DataFile>>> {
        let batches = self.records.iter().map(|batch| batch.as_run(self.layout)).collect::<Result<Vec<_>>>()?;
        let mut files = Vec::new();
        for slots in self.buckets() {
            let mut writer = self.writer(slots).of_changelog();
            for slots in slots.chunks(self.rows_per_batch) {
                writer.write(&gather(&batches, &Vec::from_iter(slots.iter().map(Slot::place)))?).await?;
            }
            files.extend(writer.finish().await?);
        }
        Ok(files)
    }

    pub async fn write_runs(&self) -> Result<Vec<Arc<DataFile>>> {
        let batches = self.records.iter().map(|batch| self.as_stored(batch)).collect::<Result<Vec<_>>>()?;
        let (projection, mut files) = (Projection::everything(self.layout), Vec::new());
        for mut slots in self.buckets() {
            let (mut merged, mut owed) = (self.writer(slots), self.writer(slots));
            while !slots.is_empty() {
                let (rows, owed_rows) = self.merge_some(&projection, &batches, &mut slots)?;
                merged.write(&rows).await?;
                owed.write(&owed_rows).await?;
            }
            files.extend(owed.finish().await?.into_iter().chain(merged.finish().await?));
        }
        Ok(files)
    }

    /// Takes as many keys off the front of `slots` as make a batch.
    fn merge_some(
        &self,
        projection: &Projection,
        batches: &[RecordBatch],
        slots: &mut &[Slot],
    ) -> Result<(RecordBatch, RecordBatch)> {
        let (mut merger, mut versions, mut rows) =
            (Merger::new(projection, batches, Extent::Part), Vec::new(), Vec::new());
        let is_stored = |(batch, row): &Place| {
            admit::is_stored(self.layout, RowKind::of_stored(self.records[*batch].kinds.value(*row)))
        };
        let skips_some = self.layout.has_changelog() && !admit::is_stored(self.layout, RowKind::Before);
        for key in slots.chunk_by(|a, b| a.prefix == b.prefix).take(self.rows_per_batch) {
            *slots = &slots[key.len()..];
            versions.clear();
            versions.extend(key.iter().map(Slot::place).filter(|place| !skips_some || is_stored(place)));
            if !versions.is_empty() {
                rows.push(merger.merge(&mut versions)?);
            }
        }
        let batches = merger.finish()?;
        Ok((gather(&batches, &rows)?, gather(&batches, &merger.owed)?))
    }

    fn as_stored(&self, batch: &Records) -> Result<RecordBatch> {
        let mut batch = batch.clone();
        for column in self.layout.all_columns().into_iter().filter(|it| self.layout.engine.blanks_in_deletes(*it)) {
            let deletes = BooleanArray::from_unary(&batch.kinds, |kind| kind == RowKind::Delete as i8);
            batch.columns[column] = nullif(&batch.columns[column], &deletes)?;
        }
        batch.as_run(self.layout)
    }
}
