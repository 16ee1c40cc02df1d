//! Measures how old the lake's copy of a heartbeat table gets, while a test's application keeps updating that table.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use super::Lake;

/// The table whose one row the application sets to [`now_ms`].
pub const HEARTBEAT_TABLE: &str =
    "CREATE TABLE heartbeat (id INT PRIMARY KEY, at BIGINT); INSERT INTO heartbeat VALUES (1, 0);";
pub const MAX_HEARTBEAT_AGE: Duration = Duration::from_secs(10);
/// Makes inlet treat even a small table like a large one, whose rewrite must not delay the heartbeat.
pub const REWRITE_IN_BACKGROUND: &str = "--set=inlet.background-rewrite-size=1B";

pub fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

#[derive(Default)]
pub struct Freshness {
    newest_heartbeat: AtomicU64,
    /// The greatest age that has been measured since [`Self::assert_stayed_fresh`] was last called.
    greatest_age_ms: AtomicU64,
    /// False during the first copy and during failovers.
    is_measuring: AtomicBool,
    has_ended: AtomicBool,
}

impl Freshness {
    /// Reads the heartbeat of a lake database until the test ends.
    pub fn keep_watching(&self, lake: &Lake, database: &str) {
        while !self.has_ended() {
            let was_measuring = self.is_measuring.load(Relaxed);
            let answer = lake.try_sql(&format!("SELECT at FROM {database}.heartbeat"), "csv").stdout;
            let at = answer.lines().nth(1).map_or(0, |at| at.parse().unwrap());
            let newest = self.newest_heartbeat.fetch_max(at, Relaxed).max(at);
            if was_measuring && self.is_measuring.load(Relaxed) {
                self.greatest_age_ms.fetch_max(now_ms().saturating_sub(newest), Relaxed);
            }
            sleep(Duration::from_millis(300));
        }
    }

    pub fn set_measuring(&self, is_measuring: bool) {
        self.is_measuring.store(is_measuring, Relaxed);
    }

    pub fn has_heartbeat_after(&self, time_ms: u64) -> bool {
        self.newest_heartbeat.load(Relaxed) > time_ms
    }

    pub fn assert_stayed_fresh(&self, event: &str) {
        let age = Duration::from_millis(self.greatest_age_ms.swap(0, Relaxed));
        println!("{event}: the heartbeat was at most {age:?} old");
        assert!(age <= MAX_HEARTBEAT_AGE);
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    /// Returns a guard that ends the test's background threads, also if the test fails.
    pub fn end_on_drop(&self) -> impl Drop {
        struct Guard<'a>(&'a AtomicBool);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        Guard(&self.has_ended)
    }
}
