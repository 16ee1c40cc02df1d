//! Merges the sorted runs of a section into one, keeping the newest version of each key.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{filter_record_batch, interleave_record_batch};
use arrow::datatypes::{Int8Type, Int64Type};
use arrow::row::{Row, Rows};

use super::file::FileReader;
use super::{Projection, Section};
use crate::changelog::RowKind;
use crate::error::Result;
use crate::table::Layout;
use crate::table::format::DataFile;

pub struct Merge {
    /// Runs that need their next batch.
    drained: Vec<Run>,
    cursors: Vec<Cursor>,
}

struct Run {
    projection: Arc<Projection>,
    files: std::vec::IntoIter<Arc<DataFile>>,
    open: Option<FileReader>,
}

struct Cursor {
    run: Run,
    batch: RecordBatch,
    keys: Rows,
    sequences: ScalarBuffer<i64>,
    row: usize,
}

impl Merge {
    pub fn new(projection: &Arc<Projection>, section: Section) -> Self {
        let run = |files: Vec<_>| Run { projection: projection.clone(), files: files.into_iter(), open: None };
        Self { drained: section.runs.into_iter().map(run).collect(), cursors: Vec::new() }
    }

    /// The next batch in key order. Deletes are rows like any other here.
    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        if let ([only], []) = (self.drained.as_mut_slice(), self.cursors.as_slice()) {
            return only.next().await;
        }
        while let Some(mut run) = self.drained.pop() {
            if let Some(batch) = run.next().await? {
                self.cursors.push(Cursor::new(run, batch)?);
            }
        }
        if self.cursors.is_empty() {
            return Ok(None);
        }
        let winners = winners_until_a_batch_ends(&mut self.cursors);
        let batches: Vec<&RecordBatch> = self.cursors.iter().map(|cursor| &cursor.batch).collect();
        let merged = interleave_record_batch(&batches, &winners)?;
        self.drained.extend(self.cursors.extract_if(.., |cursor| cursor.is_done()).map(|cursor| cursor.run));
        Ok(Some(merged))
    }
}

/// Returns (cursor, row) pairs. There are few runs, so a sorted list of them beats a heap.
fn winners_until_a_batch_ends(cursors: &mut [Cursor]) -> Vec<(usize, usize)> {
    let mut order: Vec<usize> = (0..cursors.len()).collect();
    order.sort_by(|&a, &b| cursors[a].key().cmp(&cursors[b].key()));
    let mut winners = Vec::new();
    loop {
        let key = cursors[order[0]].key();
        let tied = 1 + order[1..].iter().take_while(|&&other| cursors[other].key() == key).count();
        let newest = order[..tied].iter().copied().max_by_key(|&it| cursors[it].sequence()).unwrap_or(order[0]);
        winners.push((newest, cursors[newest].row));

        order[..tied].iter().for_each(|&it| cursors[it].row += 1);
        if order[..tied].iter().any(|&it| cursors[it].is_done()) {
            return winners;
        }
        for mut place in (0..tied).rev() {
            while place + 1 < order.len() && cursors[order[place]].key() > cursors[order[place + 1]].key() {
                order.swap(place, place + 1);
                place += 1;
            }
        }
    }
}

impl Run {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            if let Some(reader) = &mut self.open
                && let Some(batch) = reader.next().await?
            {
                return Ok(Some(batch));
            }
            self.open = None;
            let Some(file) = self.files.next() else { return Ok(None) };
            self.open = Some(FileReader::open(&self.projection, &file).await?);
        }
    }
}

impl Cursor {
    fn new(run: Run, batch: RecordBatch) -> Result<Self> {
        let layout = &run.projection.layout;
        let keys = layout.sortable(&batch.columns()[..layout.key.len()])?;
        let sequences = batch.column(layout.key.len()).as_primitive::<Int64Type>().values().clone();
        Ok(Self { run, batch, keys, sequences, row: 0 })
    }

    fn key(&self) -> Row<'_> {
        self.keys.row(self.row)
    }

    fn sequence(&self) -> i64 {
        self.sequences[self.row]
    }

    fn is_done(&self) -> bool {
        self.row == self.batch.num_rows()
    }
}

pub fn without_deletes(layout: &Layout, batch: RecordBatch) -> Result<RecordBatch> {
    if !layout.has_key() {
        return Ok(batch);
    }
    let kinds = batch.column(layout.key.len() + 1).as_primitive::<Int8Type>();
    let kept = BooleanArray::from_unary(kinds, |kind| !RowKind::retracts(kind));
    Ok(if kept.false_count() == 0 { batch } else { filter_record_batch(&batch, &kept)? })
}
