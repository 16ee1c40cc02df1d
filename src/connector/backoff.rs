//! Delays the copies of a table that needs to be copied again and again, whatever the cause.
//!
//! The first few copies in a row start at once. Each further copy waits for a pause that doubles every time. The pause
//! is also at least several times as long as the previous copy, so the source is free of copies most of the time. This
//! state is kept in memory: it survives a reconnect, but not a restart of the process.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::changelog::TableId;

/// This is enough for a table's first copy and a migration of two steps.
const COPIES_WITHOUT_PAUSE: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// The limit for the doubling. The pause after a long copy can still be longer, because of [`PAUSE_FACTOR`].
const MAX_DOUBLED_PAUSE: Duration = Duration::from_secs(30);
/// A pause is at least this many times as long as the copy before it.
const PAUSE_FACTOR: u32 = 4;
/// The most that one gap between two reads adds to a copy's duration. A copy that is silent for longer is assumed to be
/// waiting for a lock or for the lake, which puts no load on the source.
const MAX_READ_GAP: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Backoff(Arc<Mutex<BTreeMap<TableId, CopyHistory>>>);

struct CopyHistory {
    /// How many copies have followed each other closely.
    copies: u32,
    /// How long the last copy has spent reading the source.
    read_duration: Duration,
    last_read: Instant,
    is_waiting: bool,
}

impl CopyHistory {
    fn pause(&self) -> Duration {
        let doubled = FIRST_PAUSE * 2u32.saturating_pow(self.copies.saturating_sub(COPIES_WITHOUT_PAUSE));
        doubled.min(MAX_DOUBLED_PAUSE).max(self.read_duration * PAUSE_FACTOR)
    }

    fn pause_end(&self) -> Option<Instant> {
        Some(self.last_read + self.pause()).filter(|end| self.copies >= COPIES_WITHOUT_PAUSE && *end > Instant::now())
    }

    /// Whether the last copy was so long ago that the next one starts a new series.
    fn has_series_ended(&self) -> bool {
        self.last_read.elapsed() > 2 * self.pause().max(MAX_DOUBLED_PAUSE)
    }
}

impl Backoff {
    /// When the pause before the table's next copy ends. `None` if a copy may start now.
    pub fn pause_end(&self, table: &TableId) -> Option<Instant> {
        self.histories().get(table)?.pause_end()
    }

    /// Returns whether the table's next copy has to wait. Call this only for a table that needs a copy, because the
    /// table is then listed as waiting until its pause ends.
    pub fn defer_if_paused(&self, table: &TableId) -> bool {
        let must_wait = self.pause_end(table).is_some();
        if let Some(history) = self.histories().get_mut(table) {
            history.is_waiting |= must_wait;
        }
        must_wait
    }

    pub fn waiting_tables(&self) -> Vec<TableId> {
        self.histories()
            .iter()
            .filter(|(_, history)| history.is_waiting && history.pause_end().is_some())
            .map(|(table, _)| table.clone())
            .collect()
    }

    /// Ends all pauses.
    pub fn clear(&self) {
        self.histories().clear();
    }

    pub fn forget(&self, table: &TableId) {
        self.histories().remove(table);
    }

    pub fn record_copy_start(&self, table: &TableId) {
        let mut histories = self.histories();
        let earlier =
            histories.get(table).filter(|history| !history.has_series_ended()).map_or(0, |history| history.copies);
        let history = CopyHistory {
            copies: earlier + 1,
            read_duration: Duration::ZERO,
            last_read: Instant::now(),
            is_waiting: false,
        };
        histories.insert(table.clone(), history);
    }

    /// Notes that the table's copy has been reading the source from `since` until now.
    pub fn record_read_time(&self, table: &TableId, since: Instant) {
        if let Some(history) = self.histories().get_mut(table) {
            history.read_duration += since.max(history.last_read).elapsed().min(MAX_READ_GAP);
            history.last_read = Instant::now();
        }
    }

    fn histories(&self) -> MutexGuard<'_, BTreeMap<TableId, CopyHistory>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Copies the table as soon as it may, and returns the seconds that it had to wait.
    async fn copy(backoff: &Backoff, seconds: u64) -> u64 {
        let (table, asked) = (TableId::new("shop", "orders"), Instant::now());
        if backoff.defer_if_paused(&table) {
            assert_eq!(backoff.waiting_tables(), std::slice::from_ref(&table));
            tokio::time::sleep_until(backoff.pause_end(&table).unwrap()).await;
        }
        let began = Instant::now();
        backoff.record_copy_start(&table);
        assert_eq!(backoff.waiting_tables(), []);
        for _ in 0..seconds {
            tokio::time::sleep(Duration::from_secs(1)).await;
            backoff.record_read_time(&table, began);
        }
        (began - asked).as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_grow_with_the_number_and_the_length_of_the_copies() {
        let (backoff, mut waits) = (Backoff::default(), Vec::new());
        for seconds in [0, 0, 0, 0, 0, 0, 0, 0, 0, 100, 0] {
            waits.push(copy(&backoff, seconds).await);
        }
        assert_eq!(waits, [0, 0, 0, 1, 2, 4, 8, 16, 30, 30, 400]);
        tokio::time::sleep(Duration::from_secs(61)).await;
        assert_eq!([copy(&backoff, 0).await, copy(&backoff, 0).await], [0, 0]);
    }
}
