//! How this process is doing, since it started: for metrics, the status page and its pulse.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::journal::{Cut, Record};
use crate::environment::Millis;

pub const SAMPLE_EVERY: Duration = Duration::from_secs(2);
/// A quarter of an hour.
const MOST_SAMPLES: usize = 450;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    #[default]
    Starting,
    Running,
    Retrying,
    Failed,
    /// The last word of `inlet teardown`.
    TornDown,
}

impl Activity {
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
pub struct Vitals {
    pub activity: Activity,
    pub trouble: Option<String>,
    pub changes: u64,
    pub copied_rows: u64,
    pub retries: u64,
    /// These count a checkpoint that had nothing to write, too.
    pub checkpoints: u64,
    pub last_checkpoint: Option<(Millis, Duration)>,
    /// The last that this process has cut.
    pub newest: Option<Arc<(Record, Cut)>>,
    pub samples: VecDeque<Sample>,
    /// The time and the two counts of the last sample.
    sampled: Option<(Millis, u64, u64)>,
}

impl Vitals {
    pub(super) fn sample(&mut self, time: Millis, lag_ms: Option<u64>) {
        let Some((then, changes, copied)) = self.sampled.replace((time, self.changes, self.copied_rows)) else {
            return;
        };
        let rate = |rows: u64| (rows as f64 / time.since(then).max(SAMPLE_EVERY / 2).as_secs_f64()).ceil() as u64;
        let (changes_per_second, copied_per_second) = (rate(self.changes - changes), rate(self.copied_rows - copied));
        self.samples.push_back(Sample { time, changes_per_second, copied_per_second, lag_ms });
        if self.samples.len() > MOST_SAMPLES {
            self.samples.pop_front();
        }
    }
}
