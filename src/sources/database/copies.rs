//! The progress of each table's copy: which chunks have been read, and at which log position the table may be
//! published. That position is called the copy's *handover*. A table's *job* stands here for all tasks that read its
//! chunks, which start and end together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backlog::Backlog;
use super::partial_copy::PartialCopy;
use super::{LogReader, SnapshotProgress};
use crate::changelog::{Cascade, CascadingForeignKey, TableId};
use crate::connector::KeyBound;
use crate::error::Result;

/// Which chunks of a table have been read. Checkpoints store this.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ChunkProgress {
    /// The rows up to this key have been copied. `None` if no row has been copied yet.
    After(Option<KeyBound>),
    Done,
    /// The chunks read so far are unusable, so the table needs a new copy. Its changes are skipped until the new copy
    /// starts.
    #[serde(rename = "void")]
    NeedsCopy,
}

/// The unfinished copy of one table.
pub(super) struct TableCopy<L: LogReader> {
    /// Distinguishes the messages of the current job from those of a job that it has replaced.
    pub generation: u64,
    pub chunks: ChunkProgress,
    /// The log position from which the table may be published. It is known once all chunks have been read.
    pub handover: Option<L::LogPosition>,
    /// How many times the job has failed since it last completed a chunk.
    pub failures: u32,
    /// How long the next job waits before it connects, after the connection of the last one has failed.
    pub pause: Duration,
    /// How many copies of the table have been abandoned since the table was last complete.
    pub restarts: u32,
    /// How many times the job was interrupted because another statement needed the table's lock.
    pub interruptions: u32,
    /// Why the table is copied. This is set only while the copy waits for a back-off pause to end. The copy starts over
    /// after the pause. Until then it reads no chunks, and the table's changes in the log are skipped.
    pub deferred_reason: Option<String>,
    /// Whether the whole table is read in one snapshot of the source, and not in chunks.
    pub in_one_snapshot: bool,
    pub snapshot: Option<L::Snapshot>,
    /// The rows that the copy in one snapshot has sent, if it can be resumed after them.
    pub snapshot_progress: Option<SnapshotProgress>,
    pub backlog: Option<Backlog>,
    /// Set if only the rows of some partitions are copied.
    pub partial: Option<PartialCopy<L>>,
    /// Whether a foreign-key cascade has affected the table during this copy. The sink has yet to apply the cascade to
    /// the chunks, and checkpoints do not store the cascade.
    pub has_cascade: bool,
    /// Whether the log has delivered a partial row for this table, which is a row that lacks some columns' values.
    pub has_partial_rows: bool,
    /// Why the table needs a new copy, if the cause is that its columns need other types in the lake.
    pub retype_reason: Option<&'static str>,
    /// Whether the sink has been sent any rows of the table since the copy began or was resumed.
    pub has_sent_rows: bool,
}

impl<L: LogReader> TableCopy<L> {
    fn new(generation: u64, chunks: ChunkProgress, in_one_snapshot: bool) -> Self {
        Self {
            generation,
            chunks,
            handover: None,
            failures: 0,
            pause: Duration::ZERO,
            restarts: 0,
            interruptions: 0,
            deferred_reason: None,
            in_one_snapshot,
            snapshot: None,
            snapshot_progress: None,
            backlog: None,
            partial: None,
            has_cascade: false,
            has_partial_rows: false,
            retype_reason: None,
            has_sent_rows: false,
        }
    }

    /// Returns the progress that a checkpoint stores. A copy that a later run could not resume is stored as
    /// [`ChunkProgress::NeedsCopy`]. `is_key_hidden` says whether a mask hides a column of the table's key.
    pub fn progress_to_save(&self, is_key_hidden: bool) -> ChunkProgress {
        match self.chunks {
            _ if self.partial.is_some() => ChunkProgress::NeedsCopy,
            _ if self.in_one_snapshot || self.deferred_reason.is_some() => ChunkProgress::NeedsCopy,
            ChunkProgress::After(_) if self.has_cascade => ChunkProgress::NeedsCopy,
            // A chunk's bound is a value of the key, which must not be stored if the key is hidden.
            ChunkProgress::After(Some(_)) if is_key_hidden => ChunkProgress::NeedsCopy,
            _ => self.chunks.clone(),
        }
    }
}

/// The unfinished copies of a source's tables.
pub struct Copies<L: LogReader> {
    pub(super) by_table: BTreeMap<TableId, TableCopy<L>>,
    /// Whether the jobs and the handovers have to be planned again.
    pub(super) needs_planning: bool,
    /// The tables with a value that its column's type in the lake cannot hold. The loop that reads the log starts their
    /// new copies at once.
    pub(super) outgrown_tables: BTreeSet<TableId>,
    last_generation: u64,
    last_postponed_cascade: u64,
    /// The most memory that the backlogs of all tables may take together.
    max_backlog_bytes: usize,
}

impl<L: LogReader> Copies<L> {
    /// `memory` is the budget of the whole process.
    pub(super) fn new(memory: usize) -> Self {
        Self {
            by_table: BTreeMap::new(),
            needs_planning: true,
            outgrown_tables: BTreeSet::new(),
            last_generation: 0,
            last_postponed_cascade: 0,
            max_backlog_bytes: memory / 8,
        }
    }

    pub fn is_copying(&self, id: &TableId) -> bool {
        self.by_table.contains_key(id)
    }

    /// Whether the table's copy reads only the rows of some partitions.
    pub fn is_partial(&self, id: &TableId) -> bool {
        self.by_table.get(id).is_some_and(|copy| copy.partial.is_some())
    }

    /// Whether copied rows of the table are still to come.
    pub fn awaits_rows(&self, id: &TableId) -> bool {
        self.by_table.get(id).is_some_and(|copy| copy.chunks != ChunkProgress::Done)
    }

    /// Whether the table's copy has yet to start, so that it will contain every change that is now being read from the
    /// log.
    pub fn awaits_start(&self, id: &TableId) -> bool {
        self.by_table.get(id).is_some_and(|copy| {
            let awaits_snapshot = copy.in_one_snapshot && copy.snapshot.is_none();
            copy.deferred_reason.is_some() || copy.chunks == ChunkProgress::NeedsCopy || awaits_snapshot
        })
    }

    /// Whether the table's copy in one snapshot was interrupted, and has yet to take its new snapshot.
    pub fn awaits_resumption(&self, id: &TableId) -> bool {
        self.by_table.get(id).is_some_and(|copy| copy.snapshot_progress.is_some() && copy.snapshot.is_none())
    }

    /// Whether the table's copy waits for the end of a [back-off](crate::connector::Backoff) pause.
    pub fn is_deferred(&self, id: &TableId) -> bool {
        self.by_table.get(id).is_some_and(|copy| copy.deferred_reason.is_some())
    }

    /// The snapshot of the source in which the table is being read, if it is read in one.
    pub fn snapshot(&self, id: &TableId) -> Option<&L::Snapshot> {
        self.by_table.get(id)?.snapshot.as_ref()
    }

    /// Whether a partial row from the log has to be read in full from the source, because the copied chunks may lack
    /// that row. If the row's key has changed, this is so even after the last chunk, because the chunks may have missed
    /// the row both under its old key and under its new key.
    ///
    /// If the row has to be read, the handover is planned again, so that it lies after that read.
    pub fn must_reread_row(&mut self, id: &TableId, key_changed: bool) -> bool {
        let Some(copy) = self.by_table.get_mut(id).filter(|copy| key_changed || copy.chunks != ChunkProgress::Done)
        else {
            return false;
        };
        self.needs_planning |= copy.handover.take().is_some();
        true
    }

    /// Records that a foreign-key cascade has affected the table. The copy then starts over if the process ends before
    /// the last chunk.
    pub fn note_cascade(&mut self, id: &TableId) {
        if let Some(copy) = self.by_table.get_mut(id) {
            copy.has_cascade = true;
        }
    }

    /// Records that the log has delivered a partial row. Returns false if the table's copy has already had a cascade.
    ///
    /// A copy can handle partial rows or cascades, but not both. A chunk may hold a version of a row that is newer
    /// than the cascade. If the cascade deletes that row, only a later change with all of its values can restore it.
    pub fn note_partial_row(&mut self, id: &TableId) -> bool {
        self.by_table.get_mut(id).is_none_or(|copy| {
            copy.has_partial_rows = true;
            !copy.has_cascade
        })
    }

    pub fn has_partial_rows(&self, id: &TableId) -> bool {
        self.by_table.get(id).is_some_and(|copy| copy.has_partial_rows)
    }

    pub fn has_backlog(&self, id: &TableId) -> bool {
        self.by_table.get(id).is_some_and(|copy| copy.backlog.is_some())
    }

    pub fn tables_with_backlog(&self) -> Vec<TableId> {
        self.by_table.iter().filter(|(_, copy)| copy.backlog.is_some()).map(|(id, _)| id.clone()).collect()
    }

    pub(super) fn backlog_mut(&mut self, id: &TableId) -> Option<&mut Backlog> {
        self.by_table.get_mut(id)?.backlog.as_mut()
    }

    /// If the backlogs take too much memory, returns the table with the largest one.
    pub fn table_with_overfull_backlog(&self) -> Option<TableId> {
        let sizes = self.by_table.iter().filter_map(|(id, copy)| Some((copy.backlog.as_ref()?.bytes, id)));
        let total: usize = sizes.clone().map(|(bytes, _)| bytes).sum();
        sizes.max().filter(|_| total > self.max_backlog_bytes).map(|(_, id)| id.clone())
    }

    /// Postpones the cascade for each foreign key whose child table has a backlog. That backlog gets a second cascade,
    /// which tells the sink to apply the postponed foreign keys once the child's copy has finished.
    pub(super) fn postpone_keys(&mut self, cascade: &mut Cascade) {
        for (id, copy) in &mut self.by_table {
            let Some(backlog) = &mut copy.backlog else { continue };
            let mut keys = cascade.foreign_keys.to_vec();
            let (number, mut resumed) = (self.last_postponed_cascade + 1, Vec::new());
            for key in keys.iter_mut().filter(|key| key.child == *id) {
                // Another table's columns may have changed by the time that the key is resumed.
                let parent_columns = if key.parent == *id { key.parent_columns.clone() } else { Vec::new() };
                resumed.push(CascadingForeignKey { parent_columns, awaits_copied_rows: false, ..key.clone() });
                key.postponed_as = Some(number);
            }
            if !resumed.is_empty() {
                self.last_postponed_cascade = number;
                cascade.foreign_keys = keys.into();
                let resuming = Cascade { resumes: Some(number), ..Cascade::new(resumed.into(), Vec::new()) };
                backlog.push_cascade(resuming, cascade.parent_changes.len());
            }
        }
    }

    /// The tables whose changes are skipped until a new copy starts.
    pub fn tables_needing_copy(&self) -> Vec<TableId> {
        let needing = self.by_table.iter().filter(|(_, copy)| copy.chunks == ChunkProgress::NeedsCopy);
        needing.map(|(id, _)| id.clone()).collect()
    }

    /// Why a table from [`Self::tables_needing_copy`] needs a new copy.
    pub fn reason_for_copy(&self, id: &TableId) -> &'static str {
        self.by_table
            .get(id)
            .and_then(|copy| copy.retype_reason)
            .unwrap_or("its copy was interrupted, and cannot be resumed")
    }

    /// Resumes a copy that a checkpoint has stored.
    pub(super) fn resume(&mut self, id: &TableId, chunks: ChunkProgress) {
        self.by_table.insert(id.clone(), TableCopy::new(0, chunks, false));
    }

    /// Resumes a copy in one snapshot. The table's changes are skipped until it has its new snapshot.
    pub(super) fn resume_in_new_snapshot(&mut self, id: &TableId, progress: SnapshotProgress) {
        let copy = TableCopy::new(0, ChunkProgress::After(None), true);
        self.by_table.insert(id.clone(), TableCopy { snapshot_progress: Some(progress), has_sent_rows: true, ..copy });
    }

    /// Gives the table a new copy, in place of any that it has.
    pub(super) fn restart(&mut self, id: &TableId, chunks: ChunkProgress, in_one_snapshot: bool) -> &mut TableCopy<L> {
        let (restarts, failures) = match self.by_table.remove(id) {
            // A deferred copy never started, so it does not count as a restart.
            Some(copy) if copy.deferred_reason.is_some() => (copy.restarts, copy.failures),
            Some(copy) => (copy.restarts + 1, 0),
            None => (0, 0),
        };
        self.last_generation += 1;
        self.needs_planning = true;
        let copy = TableCopy { restarts, failures, ..TableCopy::new(self.last_generation, chunks, in_one_snapshot) };
        self.by_table.entry(id.clone()).or_insert(copy)
    }

    /// Causes the job of the table's copy to be replaced. The new job continues after the last completed chunk.
    pub(super) fn replace_job(&mut self, id: &TableId) {
        if let Some(copy) = self.by_table.get_mut(id) {
            self.last_generation += 1;
            copy.generation = self.last_generation;
            self.needs_planning = true;
        }
    }

    /// Sets the handover of each copy whose chunks have all been read. Returns the latest handover, once every running
    /// copy has one.
    pub(super) async fn plan_handovers(&mut self, log: &mut L) -> Result<Option<L::LogPosition>> {
        for copy in
            self.by_table.values_mut().filter(|copy| copy.chunks == ChunkProgress::Done && copy.handover.is_none())
        {
            copy.handover = Some(log.end_position().await?);
        }
        let running = self
            .by_table
            .values()
            .filter(|copy| copy.chunks != ChunkProgress::NeedsCopy && copy.deferred_reason.is_none());
        let handovers: Option<Vec<L::LogPosition>> = running.map(|copy| copy.handover.clone()).collect();
        Ok(handovers.and_then(|positions| positions.into_iter().max()))
    }

    /// Removes the copies whose handover the log has `reached`, and returns their tables with their backlogs.
    pub(super) fn take_finished(&mut self, reached: &L::LogPosition) -> Vec<(TableId, Backlog)> {
        let finished =
            self.by_table.extract_if(.., |_, copy| copy.handover.as_ref().is_some_and(|handover| reached >= handover));
        let finished = Vec::from_iter(finished.map(|(id, copy)| (id, copy.backlog.unwrap_or_default())));
        self.needs_planning |= !finished.is_empty();
        finished
    }

    /// The tables whose copies wait for the end of a back-off pause, each with the reason for its copy.
    pub(super) fn deferred_copies(&self) -> Vec<(TableId, String)> {
        self.by_table.iter().filter_map(|(id, copy)| Some((id.clone(), copy.deferred_reason.clone()?))).collect()
    }

    pub(super) fn forget(&mut self, id: &TableId) {
        self.outgrown_tables.remove(id);
        self.needs_planning |= self.by_table.remove(id).is_some();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_table.is_empty()
    }
}
