//! Chooses which runs to merge, by the rules of Paimon's universal compaction. Those rules only compare sizes, and a
//! delete is much smaller than the row that it removes. So a further rule counts the deleted records.

use std::cmp::Reverse;
use std::sync::Arc;

use super::batch::Batch;
use super::record_expiry::RecordExpiry;
use super::{Compaction, CompactionMode, RewriteResources};
use crate::error::Result;
use crate::table::format::{Bucket, DataFile, Level};
use crate::table::read::sections;
use crate::table::{Layout, Options};

/// A compaction that only removes deleted rows is worth its commit if it removes this many records, or if the bucket has
/// this many bytes.
const MIN_RECORDS_TO_RECLAIM: i128 = 200;
const MIN_BYTES_TO_RECLAIM: u64 = 32 * 1024;
/// A merge that leaves a residual writes two runs, so it must take this many to reduce the number of runs.
const MIN_RUNS_WITH_RESIDUAL: usize = 3;

struct SortedRun {
    level: Level,
    size: u64,
    files: Vec<Arc<DataFile>>,
}

/// A bucket's sorted runs, newest first. Each file of level 0 is a run, and so is each higher level.
fn runs(files: &[Arc<DataFile>]) -> Vec<SortedRun> {
    let mut files = files.to_vec();
    files.sort_by_key(|file| (file.level, Reverse(file.max_sequence), Reverse(file.created)));
    let runs = files.chunk_by(|a, b| a.level == b.level && a.level > Level::ZERO);
    runs.map(|run| SortedRun { level: run[0].level, size: run.iter().map(|file| file.size).sum(), files: run.to_vec() })
        .collect()
}

pub fn run_count(files: &[Arc<DataFile>]) -> usize {
    runs(files).len()
}

/// Whether a bucket has so many sorted runs that writing has to wait for compaction.
pub fn has_too_many_runs(layout: &Layout, files: &[Arc<DataFile>], resources: &RewriteResources) -> bool {
    let (count, limit) = (run_count(files), layout.options.stop_trigger());
    count > limit && count - Batch::among(layout, files, resources).map_or(0, Batch::uncounted_runs) > limit
}

/// Whether the bucket has enough runs for a compaction, which is better put off until their [batch](super::batch) is
/// complete.
pub fn is_collecting_batch(layout: &Layout, files: &[Arc<DataFile>], resources: &RewriteResources) -> bool {
    run_count(files) >= layout.options.compaction_trigger
        && Batch::among(layout, files, resources).is_some_and(|batch| !batch.is_complete)
        && !is_mostly_deleted(&layout.options, files)
}

/// The next compaction that one bucket's files call for, if any.
pub fn pick_compaction(
    layout: &Layout,
    bucket: &Bucket,
    files: &[Arc<DataFile>],
    mode: CompactionMode,
    resources: &RewriteResources,
) -> Result<Option<Compaction>> {
    let (runs, options) = (runs(files), &layout.options);
    let level_zero_runs = &runs[..runs.partition_point(|run| run.level == Level::ZERO)];
    let top_level = runs.iter().map(|run| run.level).fold(options.top_level(), Level::max);
    let (expiry, now) = (RecordExpiry::for_layout(layout), layout.folder.env.now());
    let has_expired =
        || files.iter().any(|file| expiry.as_ref().is_some_and(|expiry| expiry.has_expired_records(layout, file)));
    let is_overdue = |file: &Arc<DataFile>| {
        file.level < top_level
            && options.optimization_interval.is_some_and(|interval| now.since(file.created) >= interval)
    };
    // `has_dropped_values` is true for a file that still holds a column that the table has dropped.
    let needs_rewrite = |file: &Arc<DataFile>| {
        let has_deletes = file.deletion_vector.is_some() || file.delete_rows.is_some_and(|count| count > 0);
        file.level < top_level || has_deletes || layout.history.has_dropped_values(file)
    };
    let batch = Batch::among(layout, files, resources);
    let uncounted = batch.map_or(0, Batch::uncounted_runs);
    let wanted = match mode {
        CompactionMode::Due if is_mostly_deleted(options, files) => Some(runs.len()),
        CompactionMode::Due | CompactionMode::DueKeepingDeletes => due_run_count(options, &runs, uncounted)
            .max((options.needs_lookup() && !level_zero_runs.is_empty()).then_some(level_zero_runs.len())),
        CompactionMode::Stale => (has_expired() || files.iter().any(is_overdue)).then_some(runs.len()),
        CompactionMode::Full => (has_expired() || files.iter().any(needs_rewrite)).then_some(runs.len()),
    };
    let Some(mut count) = wanted else { return Ok(None) };

    // The output goes one level below the next older run, and must not go to level 0. A merge that lacks the oldest
    // versions may have to keep a retraction as a second record, a *residual*, and that needs one more level.
    let may_leave_residual = layout.engine.may_leave_residual()
        && !options.needs_lookup()
        && files.iter().any(|file| file.delete_rows != Some(0));
    let output_levels = if may_leave_residual { 2 } else { 1 };
    while runs.get(count).is_some_and(|next| {
        next.level <= Level(output_levels) || (may_leave_residual && count < MIN_RUNS_WITH_RESIDUAL)
    }) {
        count += 1;
    }
    let files_of = |runs: &[SortedRun]| runs.iter().flat_map(|run| run.files.clone()).collect::<Vec<_>>();
    let (bucket, inputs, writes_changelog) = (bucket.clone(), files_of(&runs[..count]), true);

    // A huge transaction leaves more overlapping runs than fit in memory, so the smallest of them are merged first.
    // Their rows are written twice, so no more of them are merged than is necessary.
    let max_runs = resources.max_runs + batch.filter(|batch| batch.is_small).map_or(0, Batch::uncounted_runs);
    if level_zero_runs.len() >= MIN_RUNS_WITH_RESIDUAL
        && let Some(overlapping) = sections(layout, &inputs)?.iter().map(|section| section.runs.len()).max()
        && overlapping > max_runs
    {
        let count =
            (overlapping - max_runs + 1).clamp(MIN_RUNS_WITH_RESIDUAL, resources.max_runs).min(level_zero_runs.len());
        let windows = level_zero_runs.windows(count);
        let inputs = windows
            .min_by_key(|window| window.iter().map(|run| run.size).sum::<u64>())
            .map(files_of)
            .unwrap_or_default();
        return Ok(Some(Compaction {
            bucket,
            inputs,
            older_files: Vec::new(),
            output_level: Level::ZERO,
            includes_oldest: false,
            writes_changelog,
        }));
    }
    let output_level = runs.get(count).map_or(top_level, |next| Level(next.level.0 - output_levels));
    Ok(Some(Compaction {
        bucket,
        inputs,
        older_files: files_of(&runs[count..]),
        output_level,
        includes_oldest: count == runs.len() && mode != CompactionMode::DueKeepingDeletes,
        writes_changelog,
    }))
}

/// Whether the records that a full compaction would remove exceed the allowed size amplification. Each delete is taken
/// to remove one row besides itself.
fn is_mostly_deleted(options: &Options, files: &[Arc<DataFile>]) -> bool {
    let total = |count: fn(&DataFile) -> i64| files.iter().map(|file| i128::from(count(file))).sum::<i128>();
    let removed = total(|file| 2 * file.delete_rows.unwrap_or(0) + file.masked_rows());
    let remaining = (total(|file| file.rows) - removed).max(0);
    removed * 100 > remaining * i128::from(options.max_size_amplification_percent)
        && (removed >= MIN_RECORDS_TO_RECLAIM
            || files.iter().map(|file| file.size).sum::<u64>() >= MIN_BYTES_TO_RECLAIM)
}

/// How many of the newest runs are due to be merged, if any. The first `uncounted` runs form a batch with the next one.
fn due_run_count(options: &Options, runs: &[SortedRun], uncounted: usize) -> Option<usize> {
    let mut sizes = Vec::from_iter(runs.iter().map(|run| u128::from(run.size)));
    // A batch only puts off a compaction that is due, and never causes one.
    let due = universal_run_count(options, &sizes)?;
    if uncounted == 0 {
        return Some(due);
    }
    let batched: u128 = sizes.drain(..uncounted).sum();
    *sizes.first_mut()? += batched;
    Some(uncounted + universal_run_count(options, &sizes).unwrap_or(1))
}

/// How many of the newest runs Paimon's rules merge, if any. `runs` has the size of each run.
fn universal_run_count(options: &Options, runs: &[u128]) -> Option<usize> {
    if runs.len() < options.compaction_trigger.max(2) {
        return None;
    }
    let size_of_newest = |count: usize| runs[..count].iter().sum::<u128>();
    let oldest = *runs.last()?;
    if size_of_newest(runs.len() - 1) * 100 > oldest * u128::from(options.max_size_amplification_percent) {
        return Some(runs.len());
    }
    // Adds older runs for as long as the next one is no larger than all chosen runs together, plus the size ratio.
    let extended = |mut count: usize| {
        let margin = 100 + u128::from(options.size_ratio_percent);
        while runs.get(count).is_some_and(|next| size_of_newest(count) * margin >= next * 100) {
            count += 1;
        }
        count
    };
    // If no runs qualify by their sizes, enough of them are merged to get back to the trigger's number of runs.
    let excess = runs.len() - options.compaction_trigger;
    [extended(1), extended(excess + 1)].into_iter().find(|count| *count > 1)
}
