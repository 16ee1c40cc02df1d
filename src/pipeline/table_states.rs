//! The state of each of the source's tables. It decides when the source is asked for a new copy of a table, and which
//! tables' changes are ignored.
//!
//! ```text
//!            routing or the sink           the copy              the source
//!              finds a fault                is due                 answers
//!   Current ─────────────────► NeedsCopy ──────────► Requested ───────────► NotFollowed
//!    ▲   │                                               │
//!    │   │ the source starts a copy by itself            │ the source answers
//!    │   ▼                                               │
//!   Copying ◄────────────────────────────────────────────┘
//!    ▲
//!    │ a retry succeeds
//!    │
//!   SetAside ◄──── from any state: the table fails, or the source skips it
//! ```
//!
//! Each checkpoint record lists the tables that are set aside. The other states do not have to survive a crash. When
//! routing or the sink finds that a table needs a copy, it stores that need in the same checkpoint as the log position
//! at which the table fell behind. Every later checkpoint repeats the need, until one stores the start of the copy. So
//! a lost request is simply made again.

use std::collections::BTreeMap;

use super::SetAsideTable;
use super::set_aside::SetAsideTables;
use crate::changelog::{Change, TableId};
use crate::connector::{Backoff, TableRequest};
use crate::events::InternalEvent;
use crate::routing::NeedsCopy;

enum State {
    /// The table follows the log.
    Current,
    /// Only a new copy can repair the table, and the source has not been asked for one yet.
    NeedsCopy(NeedsCopy),
    /// The source has been asked for a copy, and has not answered yet.
    Requested,
    /// The source is copying the table, and has read this many chunks.
    Copying { chunks: u64 },
    /// The source has answered that it does not follow the table, so it is not asked again.
    NotFollowed,
    /// The table has failed or is skipped, and its changes are ignored until the source starts a new copy.
    SetAside {
        /// Whether the source has stopped following the table.
        is_confirmed: bool,
    },
}

/// What a change means for the copy of its table.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CopyStep {
    Started,
    Rows,
    ChunkEnded,
    Finished,
    /// The table was dropped or released. A released table keeps its rows, but the pipeline no longer follows it.
    TableLeft,
    None,
}

impl CopyStep {
    pub fn of(change: &Change) -> Self {
        match change {
            Change::CopyStarted { .. } | Change::PartialCopyStarted(_) => Self::Started,
            Change::CopiedRows(_) => Self::Rows,
            Change::ChunkCopied { .. } | Change::AllRowsCopied => Self::ChunkEnded,
            Change::CopyFinished | Change::CopiedFrom(_) => Self::Finished,
            Change::Drop | Change::Release => Self::TableLeft,
            Change::Schema(_)
            | Change::Alter(_)
            | Change::Rows(_)
            | Change::Cascade(_)
            | Change::Truncate
            | Change::CopyResumed
            | Change::RenamedAway => Self::None,
        }
    }
}

/// Selects which of the needed copies are requested now.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DueCopies {
    /// Only the tables whose changes routing discards until their new copy starts. Waiting would only make them more
    /// stale. These are not the tables that the source skips, which are set aside.
    DiscardingOnly,
    /// Also the tables that still apply the log's changes, unless they are in a back-off pause. Their copies are
    /// requested once per checkpoint interval, so that a table that keeps diverging is not copied continuously.
    NotPaused,
    /// All tables that need a copy. This is used at the start of a session and at the end of a run.
    All,
}

#[derive(Default)]
pub(super) struct TableStates {
    /// A table that is not listed is `Current`.
    states: BTreeMap<TableId, State>,
    /// For each unfinished copy, the highest number of chunks that any checkpoint has stored. This is kept across
    /// [sessions](super::session), so a copy that starts over makes progress only once it gets further than before.
    max_stored_chunks: BTreeMap<TableId, u64>,
    /// Whether a copy has finished since the last checkpoint.
    has_finished_copy: bool,
    /// Whether a checkpoint of this session has advanced a copy, or has had no unfinished copy.
    has_progressed: bool,
    /// Why tables were set aside, and when each is retried. This is kept across sessions.
    set_aside: SetAsideTables,
}

impl TableStates {
    /// Resets the states for a new session. `set_aside` is the list from the checkpoint that the session starts from.
    pub fn begin_session(&mut self, set_aside: &[SetAsideTable]) {
        let states = set_aside.iter().map(|table| (table.source.clone(), State::SetAside { is_confirmed: true }));
        *self = Self {
            states: states.collect(),
            max_stored_chunks: std::mem::take(&mut self.max_stored_chunks),
            set_aside: std::mem::take(&mut self.set_aside),
            ..Self::default()
        };
        self.set_aside.restore(set_aside);
    }

    pub fn is_set_aside(&self, table: &TableId) -> bool {
        matches!(self.states.get(table), Some(State::SetAside { .. }))
    }

    /// Whether the change must be ignored because its table is set aside. A new copy, a drop and a release are not
    /// ignored, because they end that state. Neither is a cascade, because it modifies other tables.
    pub fn should_ignore(&self, table: &TableId, change: &Change) -> bool {
        self.is_set_aside(table)
            && !matches!(change, Change::CopyStarted { .. } | Change::Drop | Change::Release | Change::Cascade(_))
    }

    /// Sets a table aside. `is_confirmed` says whether the source has already stopped following it.
    pub fn set_aside(&mut self, table: SetAsideTable, is_confirmed: bool) {
        self.max_stored_chunks.remove(&table.source);
        self.states.insert(table.source.clone(), State::SetAside { is_confirmed });
        self.set_aside.insert(table);
    }

    /// The tables that the next record is to list as set aside.
    pub fn set_aside_tables(&self) -> impl Iterator<Item = &SetAsideTable> {
        self.set_aside.reported()
    }

    /// Returns a request to retry the set-aside tables that are due, if there are any. The caller must send it.
    pub fn request_retries(&mut self) -> Option<TableRequest> {
        let states = &self.states;
        let due = self.set_aside.take_due(|table| matches!(states.get(table), Some(State::SetAside { .. })));
        (!due.is_empty()).then_some(TableRequest::Retry(due))
    }

    /// Notes that the session has resumed the table's unfinished copy.
    pub fn resume_copy(&mut self, table: &TableId) {
        let chunks = self.max_stored_chunks.get(table).copied().unwrap_or(0);
        self.set_unless_requested(table, State::Copying { chunks });
    }

    /// Notes a change that the sink has accepted.
    pub fn observe(&mut self, table: &TableId, step: CopyStep) {
        match step {
            CopyStep::Started => self.set_unless_requested(table, State::Copying { chunks: 0 }),
            CopyStep::Rows => self.set_aside.note_copied_rows(table),
            CopyStep::ChunkEnded => {
                if let Some(State::Copying { chunks }) = self.states.get_mut(table) {
                    *chunks += 1;
                }
                self.set_aside.note_copied_rows(table);
            }
            CopyStep::Finished | CopyStep::TableLeft => {
                if self.set_aside.remove(table) && step == CopyStep::Finished {
                    InternalEvent::TableRecovered { table: table.to_string() }.emit();
                }
                self.has_finished_copy |= step == CopyStep::Finished;
                self.max_stored_chunks.remove(table);
                self.set_unless_requested(table, State::Current);
            }
            CopyStep::None => {}
        }
    }

    /// Records the source's answer to a request. A table that the source follows is being copied from now on.
    pub fn record_copy_answer(&mut self, table: TableId, is_followed: bool) {
        if !self.is_set_aside(&table) {
            self.states.insert(table, if is_followed { State::Copying { chunks: 0 } } else { State::NotFollowed });
        }
    }

    /// Replaces the set of tables that need a copy.
    pub fn set_needed_copies(&mut self, needs: BTreeMap<TableId, NeedsCopy>) {
        self.states.retain(|_, state| !matches!(state, State::Current | State::NeedsCopy(_)));
        for (table, need) in needs {
            if !matches!(self.states.get(&table), Some(State::Requested | State::NotFollowed | State::SetAside { .. }))
            {
                self.states.insert(table, State::NeedsCopy(need));
            }
        }
    }

    /// The request for the copies that are `due`, if there are any. The caller must send it.
    pub fn request_copies(&mut self, due: DueCopies, backoff: &Backoff) -> Option<TableRequest> {
        let mut reasons = BTreeMap::new();
        for (table, state) in &mut self.states {
            let State::NeedsCopy(need) = state else { continue };
            if due == DueCopies::All
                || need.discards_changes
                || (due == DueCopies::NotPaused && !backoff.defer_if_paused(table))
            {
                reasons.insert(table.clone(), std::mem::take(&mut need.reason));
                *state = State::Requested;
            }
        }
        (!reasons.is_empty()).then_some(TableRequest::Copy(reasons))
    }

    pub fn awaits_answer(&self) -> bool {
        self.states.values().any(|state| matches!(state, State::Requested | State::SetAside { is_confirmed: false }))
    }

    /// Notes that a checkpoint has stored all that was observed so far.
    pub fn record_checkpoint(&mut self) {
        self.has_progressed |= std::mem::take(&mut self.has_finished_copy) || !self.is_copying();
        for (table, state) in &self.states {
            if let State::Copying { chunks } = *state
                && chunks > self.max_stored_chunks.get(table).copied().unwrap_or(0)
            {
                self.max_stored_chunks.insert(table.clone(), chunks);
                self.has_progressed = true;
            }
        }
    }

    /// Whether there were unfinished copies throughout the session, and no checkpoint has advanced any of them.
    pub fn are_copies_stuck(&self) -> bool {
        self.is_copying() && !self.has_progressed
    }

    fn is_copying(&self) -> bool {
        self.states.values().any(|state| matches!(state, State::Copying { .. }))
    }

    /// Sets the state that a message from the source implies. A table in the state `Requested` is not changed, because
    /// the requested copy supersedes everything that the source sends before it answers.
    fn set_unless_requested(&mut self, table: &TableId, state: State) {
        if !matches!(self.states.get(table), Some(State::Requested)) {
            self.states.insert(table.clone(), state);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn orders() -> TableId {
        TableId::new("shop", "orders")
    }

    /// Marks the table as needing a copy, and returns whether the source is asked for one.
    fn is_requested(tables: &mut TableStates, discards_changes: bool, due: DueCopies) -> bool {
        tables.set_needed_copies(BTreeMap::from([(orders(), NeedsCopy { reason: "a test".into(), discards_changes })]));
        tables.request_copies(due, &Backoff::default()).is_some()
    }

    #[test]
    fn only_a_table_whose_changes_are_skipped_is_copied_between_two_intervals() {
        assert!(is_requested(&mut TableStates::default(), true, DueCopies::DiscardingOnly));
        assert!(!is_requested(&mut TableStates::default(), false, DueCopies::DiscardingOnly));
        assert!(is_requested(&mut TableStates::default(), false, DueCopies::NotPaused));
    }

    #[test]
    fn the_source_is_not_asked_again_before_it_has_answered_or_after_it_has_declined() {
        let mut tables = TableStates::default();
        assert!(is_requested(&mut tables, true, DueCopies::All));
        tables.observe(&orders(), CopyStep::Started);
        assert!(tables.awaits_answer() && !is_requested(&mut tables, true, DueCopies::All));
        tables.record_copy_answer(orders(), true);
        assert!(is_requested(&mut tables, true, DueCopies::All));
        tables.record_copy_answer(orders(), false);
        assert!(!tables.awaits_answer() && !is_requested(&mut tables, true, DueCopies::All));
    }

    #[test]
    fn a_copy_is_stuck_unless_a_checkpoint_has_more_of_it_than_any_before() {
        let mut tables = TableStates::default();
        let mut is_stuck_after = |starts_over: bool, chunks: usize| {
            tables.begin_session(&[]);
            tables.resume_copy(&orders());
            if starts_over {
                tables.observe(&orders(), CopyStep::Started);
            }
            (0..chunks).for_each(|_| tables.observe(&orders(), CopyStep::ChunkEnded));
            tables.record_checkpoint();
            // No checkpoint stores this chunk.
            tables.observe(&orders(), CopyStep::ChunkEnded);
            tables.are_copies_stuck()
        };
        assert!(!is_stuck_after(true, 3));
        assert!(is_stuck_after(false, 0));
        assert!(!is_stuck_after(false, 1));
        assert!(is_stuck_after(true, 4));
        assert!(!is_stuck_after(true, 5));
    }
}
