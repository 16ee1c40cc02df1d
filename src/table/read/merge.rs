//! Merges sorted runs by key, and groups the versions of each key.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::row::{Row, Rows};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::{FileReader, Piece, Projection, Pruning, Section};
use crate::error::Result;
use crate::table::Layout;
use crate::table::engine::{Extent, Merger, RowIndex, gather};
use crate::table::format::Level;
use crate::table::key_prefix::prefix_of;

type Run = BoxStream<'static, Result<Piece>>;

pub struct Merge {
    layout: Arc<Layout>,
    /// The runs that need their next piece, each with whether it is only [consulted](Self::consult).
    drained: Vec<(Run, bool)>,
    cursors: Vec<Cursor>,
}

struct Cursor {
    run: Run,
    /// Whether the run is only [consulted](Merge::consult).
    consulted: bool,
    piece: Arc<Piece>,
    keys: Rows,
    row: usize,
    /// The start of the row's key as a number, which decides most comparisons.
    prefix: u128,
}

/// A range of consecutive keys, with all of their versions.
pub struct Step {
    pub pieces: Vec<Arc<Piece>>,
    pub batches: Vec<RecordBatch>,
    /// The index of the first piece that belongs to a [consulted](Merge::consult) run. All later pieces do too.
    pub first_consulted: usize,
    versions: Vec<RowIndex>,
    ends: Vec<usize>,
}

impl Merge {
    pub fn new(layout: &Arc<Layout>, runs: impl IntoIterator<Item = Run>) -> Self {
        Self {
            layout: layout.clone(),
            drained: runs.into_iter().map(|run| (run, false)).collect(),
            cursors: Vec::new(),
        }
    }

    pub fn of(projection: &Arc<Projection>, section: Section) -> Self {
        Self::new(
            &projection.layout,
            section.runs.into_iter().map(|files| FileReader::run(projection, files, Pruning::ByKey)),
        )
    }

    /// Adds a run that is only used for lookups. The merge returns one of its rows only if a regular run has the same
    /// key.
    pub fn consult(&mut self, run: Run) {
        self.drained.push((run, true));
    }

    /// The section's rows in key order, merged by the table's engine. The result includes deletes.
    pub fn rows(projection: &Arc<Projection>, mut section: Section) -> BoxStream<'static, Result<RecordBatch>> {
        if let [files] = &mut section.runs[..] {
            return FileReader::run(projection, std::mem::take(files), Pruning::ByAnyColumn)
                .map_ok(|piece| piece.batch)
                .boxed();
        }
        let next = async |(mut merge, projection): (Self, Arc<Projection>)| {
            let Some(step) = merge.step().await? else { return Ok(None) };
            Ok(Some((step.merged(&projection)?, (merge, projection))))
        };
        stream::try_unfold((Self::of(projection, section), projection.clone()), next).boxed()
    }

    /// The next range of keys, or `None` at the end.
    pub async fn step(&mut self) -> Result<Option<Step>> {
        while let Some((mut run, consulted)) = self.drained.pop() {
            if let Some(piece) = run.try_next().await? {
                let keys = self.layout.sortable(piece.batch.columns())?;
                let mut cursor = Cursor { run, consulted, piece: Arc::new(piece), keys, row: 0, prefix: 0 };
                cursor.advance(0);
                self.cursors.push(cursor);
            }
        }
        self.cursors.sort_by_key(|cursor| cursor.consulted);
        let first_consulted = self.cursors.partition_point(|cursor| !cursor.consulted);
        if first_consulted == 0 {
            return Ok(None);
        }
        let pieces = Vec::from_iter(self.cursors.iter().map(|cursor| cursor.piece.clone()));
        let batches = pieces.iter().map(|piece| piece.batch.clone()).collect();
        let mut step = Step { pieces, batches, first_consulted, versions: Vec::new(), ends: Vec::new() };
        let (leading, consulted) = self.cursors.split_at_mut(first_consulted);
        step.fill_until_a_piece_ends(leading, consulted);
        self.drained.extend(
            self.cursors.extract_if(.., |cursor| cursor.is_done()).map(|cursor| (cursor.run, cursor.consulted)),
        );
        Ok(Some(step))
    }
}

impl Step {
    /// Collects keys until one of the pieces is used up. The runs are kept in a sorted list instead of a heap, because
    /// runs at the same key are then neighbours.
    fn fill_until_a_piece_ends(&mut self, cursors: &mut [Cursor], consulted: &mut [Cursor]) {
        let mut order: Vec<usize> = (0..cursors.len()).collect();
        order.sort_by(|&a, &b| cursors[a].compare(&cursors[b]));
        loop {
            let first = &cursors[order[0]];
            let key = first.key();
            if !consulted.iter_mut().all(|cursor| cursor.seek(key)) {
                return;
            }
            let tied = 1 + order[1..].iter().take_while(|&&other| cursors[other].compare(first).is_eq()).count();
            self.versions.extend(order[..tied].iter().map(|&run| (run, cursors[run].row)));
            self.versions.extend(
                (cursors.len()..)
                    .zip(&*consulted)
                    .filter(|(_, cursor)| cursor.key() == key)
                    .map(|(index, cursor)| (index, cursor.row)),
            );
            self.ends.push(self.versions.len());
            order[..tied].iter().for_each(|&run| cursors[run].advance(1));
            if order[..tied].iter().any(|&run| cursors[run].is_done()) {
                return;
            }
            for position in (0..tied).rev() {
                let moved = order[position];
                let is_below = |other: &usize| cursors[*other].compare(&cursors[moved]).is_lt();
                // A large run usually supplies many keys in a row, so its cursor seldom has to move in `order`.
                if order.get(position + 1).is_some_and(is_below) {
                    let end = position + 1 + order[position + 2..].partition_point(is_below);
                    order.copy_within(position + 1..=end, position);
                    order[end] = moved;
                }
            }
        }
    }

    /// Each key's versions.
    pub fn keys(&self) -> impl Iterator<Item = &[RowIndex]> {
        self.ends.iter().scan(0, |start, end| Some(&self.versions[std::mem::replace(start, *end)..*end]))
    }

    pub fn level(&self, (piece, _): RowIndex) -> Level {
        self.pieces[piece].level
    }

    fn merged(&self, projection: &Projection) -> Result<RecordBatch> {
        let (mut merger, mut versions) = (Merger::new(projection, &self.batches, Extent::Whole), Vec::new());
        let (mut rows, looks_up) = (Vec::with_capacity(self.ends.len()), projection.layout.options.looks_up());
        for key in self.keys() {
            if let [only] = key {
                rows.push(*only);
                continue;
            }
            key.clone_into(&mut versions);
            if looks_up {
                keep_current(self, &mut versions);
            }
            rows.push(merger.merge(&mut versions)?);
        }
        gather(&merger.finish()?, &rows)
    }
}

/// Drops the versions that a newer level supersedes. This is for tables whose levels above 0 hold fully merged rows.
/// Only the newest of those rows counts.
pub fn keep_current(step: &Step, versions: &mut Vec<RowIndex>) {
    let newest = versions.iter().map(|row_index| step.level(*row_index)).filter(|level| *level > Level::ZERO).min();
    versions.retain(|row_index| newest.is_none_or(|newest| step.level(*row_index) <= newest));
}

impl Cursor {
    fn key(&self) -> Row<'_> {
        self.keys.row(self.row)
    }

    #[inline]
    fn advance(&mut self, rows: usize) {
        self.row += rows;
        if !self.is_done() {
            self.prefix = prefix_of(self.key().data());
        }
    }

    #[inline(always)]
    fn compare(&self, other: &Self) -> Ordering {
        self.prefix.cmp(&other.prefix).then_with(|| self.key().cmp(&other.key()))
    }

    fn is_done(&self) -> bool {
        self.row == self.keys.num_rows()
    }

    /// Moves to the first row that is not below `key`, in strides that double. Returns whether the piece has one.
    fn seek(&mut self, key: Row) -> bool {
        let is_below = |row: usize| row < self.keys.num_rows() && self.keys.row(row) < key;
        let mut row = self.row;
        while is_below(row) {
            let mut stride = 1;
            while is_below(row + stride) {
                (row, stride) = (row + stride, stride * 2);
            }
            row += 1;
        }
        self.advance(row - self.row);
        !self.is_done()
    }
}
