//! How far the binlog has been read, and which transaction the reader is in.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::connection::connection_lost;
use super::log::MySqlTables;
use super::marker::LastCommitMarker;
use super::position::{AnyGtid, ExecutedSet, FilePosition};
use super::table::MySqlTable;
use crate::changelog::TableId;
use crate::environment::Millis;
use crate::error::{Error, Result};

/// The offset that stands for any position beyond 4 GiB in a file. An event's header stores its end offset in 32 bits,
/// which one huge transaction can overflow. No stream can start at such a position, so the next checkpoint waits for
/// the next file, which the server opens right after that transaction.
const PAST_4_GIB: u64 = 1 << 32;

#[derive(Default)]
pub struct Transaction {
    pub gtid: Option<AnyGtid>,
    /// Whether the transaction has had a BEGIN. If not, it is a single statement.
    pub has_begin: bool,
    /// Whether the transaction is the start or the rollback of an ALTER that MariaDB logs in two phases.
    pub changes_nothing: bool,
    /// The tables that the transaction's row events have changed so far.
    pub changed_tables: BTreeSet<TableId>,
    pub commit_time: Option<Millis>,
}

pub struct ReadPosition {
    /// The transactions that have been read to their end.
    pub executed: ExecutedSet,
    /// The end of the last whole transaction.
    pub reached: FilePosition,
    pub transaction: Option<Transaction>,
    /// The time in the header of the current event.
    pub event_time: Millis,
    pub marker: Option<LastCommitMarker>,
    /// When the server opened the current file, in seconds.
    pub file_opened_at: Option<i64>,
    /// The end of the current event in its file.
    offset: u64,
}

impl ReadPosition {
    pub fn new(executed: ExecutedSet, marker: Option<LastCommitMarker>) -> Self {
        let reached = if let ExecutedSet::Before(place) = &executed { place.clone() } else { FilePosition::default() };
        let offset = reached.offset;
        Self { executed, reached, transaction: None, event_time: Millis(0), marker, file_opened_at: None, offset }
    }

    /// `stated_end` is the end of the event according to its header.
    pub fn begin_event(&mut self, stated_end: u32) {
        self.offset = offset_after(self.offset, stated_end);
    }

    pub fn end_event(&mut self) {
        if self.transaction.is_none() {
            self.reached.offset = self.offset;
            if let ExecutedSet::Before(place) = &mut self.executed {
                place.clone_from(&self.reached);
            }
        }
    }

    pub fn enter_file(&mut self, start: FilePosition) {
        self.offset = start.offset;
        self.reached = start;
        self.file_opened_at = None;
    }

    pub fn begin_transaction(&mut self, gtid: Option<AnyGtid>, commit_micros: u64) -> Result<&mut Transaction> {
        if self.transaction.is_some() {
            return Err(Error::data(
                "a transaction in the log has no end, or is compressed in a way that cannot be read",
            )
            .help("sync into a new warehouse, and report this"));
        }
        if gtid.is_none() && matches!(self.executed, ExecutedSet::Gtids(_)) {
            return Err(connection_lost("the server has stopped assigning GTIDs"));
        }
        let commit_time = (commit_micros > 0).then_some(Millis((commit_micros / 1000) as i64));
        Ok(self.transaction.insert(Transaction { gtid, commit_time, ..Transaction::default() }))
    }

    /// Counts the current transaction as executed, and returns it.
    pub fn end_transaction(&mut self) -> Option<Transaction> {
        let mut transaction = self.transaction.take()?;
        if let Some(gtid) = transaction.gtid.take() {
            self.executed.add(gtid);
        }
        Some(transaction)
    }

    /// Whether a later run could start its stream here.
    pub fn is_resumable(&self) -> bool {
        self.transaction.is_none() && self.offset != PAST_4_GIB
    }

    /// Moves the marker, which detects a restored server, to the current position. The marker never moves back,
    /// although a stream that resumes by GTID may begin before the position at which the previous stream ended.
    pub fn advance_marker(&mut self) {
        if let Some(file_opened_at) = self.file_opened_at
            && self.marker.as_ref().is_none_or(|marker| marker.position < self.reached)
        {
            self.marker = Some(LastCommitMarker { position: self.reached.clone(), file_opened_at });
        }
    }

    pub fn executed_with_current(&self) -> ExecutedSet {
        let mut executed = self.executed.clone();
        if let Some(gtid) = self.current_gtid() {
            executed.add(gtid.clone());
        }
        executed
    }

    fn current_gtid(&self) -> Option<&AnyGtid> {
        self.transaction.as_ref()?.gtid.as_ref()
    }

    /// Whether the current transaction is one of `executed`.
    pub fn is_part_of(&self, executed: &ExecutedSet) -> bool {
        executed.includes(self.current_gtid(), &self.reached)
    }

    /// Whether the current transaction is before `place`, which lies between two transactions.
    pub fn is_before(&self, place: &FilePosition) -> bool {
        place.reaches(&self.reached, self.offset)
    }

    /// Returns the schema that a followed table has at this position. Returns `None` if the table is not followed, or
    /// if its copy read the schema after the current transaction. In that case the copy already reflects the
    /// transaction.
    pub fn schema_of(&self, tables: &MySqlTables, id: &TableId) -> Option<Arc<MySqlTable>> {
        tables
            .source_schema(id)
            .filter(|table| !tables.copies.is_copying(id) || !self.is_part_of(&table.copied))
            .cloned()
    }
}

/// Returns the offset after an event. Artificial events, and events inside a compressed transaction, have no end offset
/// in their header.
fn offset_after(before: u64, stated: u32) -> u64 {
    // The 32-bit offset is taken to have overflowed if it has gone back by more than 2 GiB.
    let has_wrapped = stated > 0 && u64::from(stated) + (1 << 31) < before;
    if has_wrapped { PAST_4_GIB } else { before.max(stated.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_that_wraps_stays_past_all_others() {
        let ends = [120, 0, 4_294_000_000, 0, 8000, 3_000_000_000];
        let offsets = ends.into_iter().scan(4, |offset, end| {
            *offset = offset_after(*offset, end);
            Some(*offset)
        });
        assert_eq!(Vec::from_iter(offsets), [120, 120, 4_294_000_000, 4_294_000_000, PAST_4_GIB, PAST_4_GIB]);
    }
}
