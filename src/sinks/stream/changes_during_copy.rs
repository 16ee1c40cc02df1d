//! Tracks the changes that the log delivers for a table while the table is being copied.

use std::collections::HashSet;
use std::time::Duration;

use super::records::{Record, Row};
use crate::changelog::{ChangeBatch, TableSchema, value_to_text};
use crate::environment::Millis;

/// Changed keys are remembered for two periods, and this is a period's minimum length. It is far longer than a source
/// commit takes to become visible to the copy.
const MIN_PERIOD: Duration = Duration::from_secs(30);
/// The estimated memory for one remembered key, beyond its own text.
const BYTES_PER_KEY: usize = 48;

pub struct ChangesDuringCopy {
    /// The keys that have changed in the current period and in the previous one. Older keys are forgotten, because a
    /// chunk that is read now already includes their changes.
    changed_keys: [HashSet<Box<str>>; 2],
    period_start: Millis,
    /// The logged changes of a table without a key. They are held back until the copy ends, because a delete must
    /// follow the copied row that it removes. The copy of such a table starts over after a restart.
    held_batches: Vec<ChangeBatch>,
    bytes: [usize; 2],
}

/// Returns a row's key as text, so that the key stays the same when a column's type is widened.
fn key_of(schema: &TableSchema, row: Row) -> Box<str> {
    let part = |index: &usize| row.value(*index).map(|value| value_to_text(&value, &schema.columns[*index].data_type));
    schema.key.iter().filter_map(part).map(|text| format!("{}:{text}", text.len())).collect()
}

impl ChangesDuringCopy {
    pub fn new(now: Millis) -> Self {
        Self { changed_keys: Default::default(), period_start: now, held_batches: Vec::new(), bytes: [0; 2] }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.iter().sum()
    }

    pub fn record_keys(&mut self, schema: &TableSchema, batch: &ChangeBatch) {
        for key in Row::all(batch).map(|row| key_of(schema, row)) {
            let bytes = key.len() + BYTES_PER_KEY;
            self.bytes[0] += if self.changed_keys[0].insert(key) { bytes } else { 0 };
        }
    }

    pub fn hold_back(&mut self, batch: ChangeBatch) {
        self.bytes[0] += batch.memory_bytes();
        self.held_batches.push(batch);
    }

    pub fn into_held_batches(self) -> Vec<ChangeBatch> {
        self.held_batches
    }

    /// Removes the copied rows whose keys the log has changed, because they may be older than what was already sent.
    pub fn remove_outdated(&self, schema: &TableSchema, copied: &mut Vec<Record>) {
        if self.changed_keys.iter().any(|keys| !keys.is_empty()) {
            let has_changed = |key: Box<str>| self.changed_keys.iter().any(|keys| keys.contains(&key));
            copied.retain(|record| !record.keyed_row().is_some_and(|row| has_changed(key_of(schema, row))));
        }
    }

    /// Starts a new period if all rows that are still to come were read well after the present period began. The oldest
    /// of their queries began `read_ahead` before `now`.
    pub fn end_chunk(&mut self, now: Millis, read_ahead: Duration) {
        if now.since(self.period_start) >= MIN_PERIOD + read_ahead {
            self.changed_keys = [HashSet::new(), std::mem::take(&mut self.changed_keys[0])];
            (self.bytes, self.period_start) = ([0, self.bytes[0]], now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_remembered_while_a_query_from_before_its_change_is_pending() {
        let mut changes = ChangesDuringCopy::new(Millis(0));
        changes.changed_keys[0].insert("1:7".into());
        let mut is_remembered_at = |second: i64, read_ahead_seconds| {
            changes.end_chunk(Millis(second * 1000), Duration::from_secs(read_ahead_seconds));
            changes.changed_keys.iter().any(|keys| !keys.is_empty())
        };
        assert!(is_remembered_at(30, 0));
        assert!(is_remembered_at(100, 100));
        assert!(is_remembered_at(200, 200));
        assert!(!is_remembered_at(300, 1));
    }
}
