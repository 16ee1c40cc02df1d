//! Decides whether a run starts another session after one has failed, and how soon. A session is the part of a run that
//! uses one connection to the source and one open sink.
//!
//! A table has *diverged* if it no longer matches its source, and only a new copy can repair it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Definition;
use crate::changelog::TableId;
use crate::error::{Error, Kind};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// How many times a run with `--once` retries without progress. Such a run is meant to end, so it must not retry
/// forever.
const MAX_RETRIES_WITH_ONCE: u32 = 5;

pub(super) enum Retry {
    /// Retry at once, and copy this table again because it has diverged.
    WithCopyOf(TableId),
    After(Duration),
    Never,
}

#[derive(Default)]
pub(super) struct Retries {
    /// How many sessions have failed since the last progress.
    failures: u32,
    /// The sink's tables whose divergence has ended a session, each with the reason. This is kept only in memory, until
    /// the next session has stored the start of their copies.
    diverged: BTreeMap<TableId, String>,
    /// The tables that have diverged since the last progress.
    diverged_before: BTreeSet<TableId>,
}

impl Retries {
    /// The sink's tables that the next session has to copy again, each with the reason.
    pub fn diverged(&self) -> &BTreeMap<TableId, String> {
        &self.diverged
    }

    /// Notes that a session has stored a checkpoint. The copies are *stuck* if some were unfinished throughout the
    /// session, and none got further than it had been before. A checkpoint then does not count as progress. It may hold
    /// a later log position, or a copy that has started over, but the run is no closer to its end.
    pub fn record_checkpoint(&mut self, are_copies_stuck: bool) {
        self.diverged.clear();
        if !are_copies_stuck {
            *self = Self::default();
        }
    }

    pub fn on_failure(&mut self, error: &Error, definition: &Definition) -> Retry {
        let diverged = error.table().filter(|_| definition.source.can_copy_again());
        // The first divergence of a table does not count as a failure, because a new copy normally repairs it.
        if diverged.is_none_or(|table| !self.diverged_before.insert(table.clone())) {
            self.failures += 1;
        }
        if definition.once && self.failures > MAX_RETRIES_WITH_ONCE {
            return Retry::Never;
        }
        match diverged {
            // If the table diverges again before its copy has even started, another attempt will not help.
            Some(table) if self.diverged.contains_key(table) => Retry::Never,
            Some(table) => {
                self.diverged.insert(table.clone(), error.to_string());
                Retry::WithCopyOf(table.clone())
            }
            // `can_replay` says whether the source can read again what it has read since the last checkpoint.
            None if error.kind() == Kind::Unreachable && definition.source.properties().can_replay => {
                let doublings = self.failures.saturating_sub(1);
                Retry::After(FIRST_PAUSE.saturating_mul(2u32.saturating_pow(doublings)).min(MAX_PAUSE))
            }
            None => Retry::Never,
        }
    }
}
