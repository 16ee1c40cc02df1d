//! Chooses which runs to merge, by the rules of Paimon's universal compaction.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Compaction;
use crate::error::Result;
use crate::table::format::{Bucket, DataFile, Level};
use crate::table::read::sections;
use crate::table::{Layout, Options};

/// A merge holds a row group of each run in memory, so this bounds its size.
const MOST_RUNS_AT_ONCE: usize = 12;

struct Run {
    level: Level,
    size: u64,
    files: Vec<Arc<DataFile>>,
}

/// Newest first: each file of level 0, then each level.
fn runs(files: &[Arc<DataFile>]) -> Vec<Run> {
    let mut files = files.to_vec();
    files.sort_by_key(|file| (file.level, Reverse(file.max_sequence), Reverse(file.created)));
    let runs = files.chunk_by(|a, b| a.level == b.level && a.level > Level::ZERO);
    runs.map(|run| Run { level: run[0].level, size: run.iter().map(|file| file.size).sum(), files: run.to_vec() })
        .collect()
}

pub fn run_count(files: &[Arc<DataFile>]) -> usize {
    runs(files).len()
}

/// The compaction that one bucket's files call for, if any.
pub fn pick(layout: &Layout, bucket: Bucket, files: &[Arc<DataFile>]) -> Result<Option<Compaction>> {
    let runs = runs(files);
    let Some(mut count) = newest_to_merge(&layout.options, &runs) else { return Ok(None) };
    // The result goes just above the next older run, and level 0 is no place for it.
    while runs.get(count).is_some_and(|next| next.level <= Level(1)) {
        count += 1;
    }
    let files_of = |runs: &[Run]| runs.iter().flat_map(|run| run.files.clone()).collect::<Vec<_>>();
    let inputs = files_of(&runs[..count]);

    // A huge transaction leaves more overlapping runs than fit in memory: thin them out first.
    if sections(layout, &inputs)?.iter().any(|section| section.runs.len() > MOST_RUNS_AT_ONCE) {
        let fresh = &runs[..runs.partition_point(|run| run.level == Level::ZERO)];
        let windows = fresh.windows(fresh.len().clamp(2, MOST_RUNS_AT_ONCE));
        if let Some(smallest) = windows.min_by_key(|window| window.iter().map(|run| run.size).sum::<u64>()) {
            return Ok(Some(Compaction {
                bucket,
                inputs: files_of(smallest),
                output: Level::ZERO,
                drop_deletes: false,
            }));
        }
    }
    let output = runs.get(count).map_or(layout.options.top_level(), |next| Level(next.level.0 - 1));
    Ok(Some(Compaction { bucket, inputs, output, drop_deletes: count == runs.len() }))
}

fn newest_to_merge(options: &Options, runs: &[Run]) -> Option<usize> {
    if options.write_only || runs.len() < options.compaction_trigger.max(2) {
        return None;
    }
    let size_of_newest = |count: usize| runs[..count].iter().map(|run| u128::from(run.size)).sum::<u128>();
    let oldest = u128::from(runs.last()?.size);
    if size_of_newest(runs.len() - 1) * 100 > oldest * u128::from(options.max_size_amplification_percent) {
        return Some(runs.len());
    }
    // Takes in older runs for as long as each is no larger than all before it together.
    let extended = |mut count: usize| {
        let margin = 100 + u128::from(options.size_ratio_percent);
        while runs.get(count).is_some_and(|next| size_of_newest(count) * margin >= u128::from(next.size) * 100) {
            count += 1;
        }
        count
    };
    let excess = runs.len() - options.compaction_trigger;
    [extended(1), extended(excess + 1)].into_iter().find(|count| *count > 1)
}
