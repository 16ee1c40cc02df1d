//! What this process has done since it started, for the metrics, the status page and its heartbeat.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::journal::{Record, SnapshotSet};
use crate::environment::Millis;

pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// This many samples cover 15 minutes.
const MAX_SAMPLES: usize = 450;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    #[default]
    Starting,
    Running,
    Retrying,
    Failed,
    /// This appears only in the heartbeat that `inlet teardown` leaves behind.
    TornDown,
}

impl Activity {
    /// Whether the process has ended.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Failed | Self::TornDown)
    }
}

#[derive(Clone, Copy, Serialize)]
pub struct Sample {
    pub time: Millis,
    pub changes_per_second: u64,
    pub copied_per_second: u64,
    pub lag_ms: Option<u64>,
}

#[derive(Clone, Default)]
pub struct ProcessMetrics {
    pub activity: Activity,
    /// The error that made the process retry or fail.
    pub error: Option<String>,
    /// Whether the session is [at rest](super::rest).
    pub(super) is_at_rest: bool,
    pub changes: u64,
    pub copied_rows: u64,
    /// How many table copies have finished, and how many rows they had. Both counts are reset when a copy starts while
    /// no other is running.
    pub finished_copies: u64,
    pub rows_of_finished_copies: u64,
    pub retries: u64,
    /// A checkpoint that had nothing to write counts too, here and in `last_checkpoint`.
    pub checkpoints: u64,
    /// When the last checkpoint ended, and how long it took.
    pub last_checkpoint: Option<(Millis, Duration)>,
    /// How long this member of a consumer group has spent on appending records and on loading the other members'
    /// commits, including its waits for those members. It is `None` outside a group.
    pub group_coordination: Option<Duration>,
    /// The last snapshot set that this process has published, with the record of its checkpoint. Such a set names the
    /// snapshots that show all tables at one position of the source.
    pub last_published: Option<Arc<(Record, SnapshotSet)>>,
    pub samples: VecDeque<Sample>,
    /// The time of the last sample, with `changes` and `copied_rows` as they were then.
    last_sample: Option<(Millis, u64, u64)>,
}

impl ProcessMetrics {
    pub(super) fn sample(&mut self, time: Millis, lag_ms: Option<u64>) {
        let Some((then, changes, copied)) = self.last_sample.replace((time, self.changes, self.copied_rows)) else {
            return;
        };
        let rate = |rows: u64| (rows as f64 / time.since(then).max(SAMPLE_INTERVAL / 2).as_secs_f64()).ceil() as u64;
        let (changes_per_second, copied_per_second) = (rate(self.changes - changes), rate(self.copied_rows - copied));
        self.samples.push_back(Sample { time, changes_per_second, copied_per_second, lag_ms });
        if self.samples.len() > MAX_SAMPLES {
            self.samples.pop_front();
        }
    }
}
