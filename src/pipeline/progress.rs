//! The progress of a pipeline. The terminal and the status page read it live, and `inlet status` reads it from the
//! newest *record*, which is the file that stores a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::journal::{Heartbeat, Record, SnapshotSet};
use super::{Activity, DataAge, ProcessMetrics, reported_state};
use crate::changelog::{Change, RowKind, TableId};
use crate::connector::{Backoff, SetAside, SourceMetrics, TableState};
use crate::environment::Millis;
use crate::error::Error;
use crate::events::InternalEvent;
use crate::logging::redact_passwords;

/// With more lag than this, a process at rest renews its heartbeat as often as any other, so that `status` shows the lag.
const MAX_LAG_AT_REST: Duration = Duration::from_secs(5);

/// The figures that each record stores for `inlet status`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Report {
    /// How many row changes were read from the log, over all runs.
    pub changes: u64,
    #[serde(default)]
    pub data_age: DataAge,
    /// The copies in progress, by `db.table`.
    pub copies: BTreeMap<String, CopyReport>,
    /// How many values became NULL because no lake type holds them, by `db.table.column`.
    pub nulled_values: BTreeMap<String, u64>,
    /// The tables that are checked and recopied periodically because the log lacks some of their changes, each with the
    /// SQL that would make the source log them all.
    #[serde(default, rename = "inserts_only")]
    pub polled_tables: BTreeMap<String, String>,
    /// The tables that are known to be behind their source, and wait for their next copy.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub stale_tables: BTreeSet<String>,
    /// The source's tables that have failed or are skipped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub set_aside: Vec<SetAsideTable>,
    /// The source tables of each table that a route has renamed or merged. The other fields name source tables.
    /// This is not stored, because it is [derived](crate::routing::routed_tables) from the record's routing state.
    #[serde(skip)]
    pub routed_tables: BTreeMap<String, Vec<String>>,
    /// Bad messages that went to the dead-letter table, over all runs.
    #[serde(default)]
    pub dead_letters: u64,
    /// How many of them have been replayed, and have left that table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replayed_dead_letters: Option<u64>,
    /// The size of the log that the server retains only for this pipeline, if the source can measure it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_log_bytes: Option<u64>,
}

impl Report {
    /// The names of the source tables that are written to a table of the sink.
    pub fn source_names(&self, table: &TableId) -> Vec<String> {
        let name = table.to_string();
        self.routed_tables.get(&name).cloned().unwrap_or_else(|| vec![name])
    }

    /// The names of the sink's tables that a route writes this source table to.
    fn routed_names<'a>(&'a self, source: &'a str) -> impl Iterator<Item = &'a String> {
        let has_source = move |sources: &[String]| sources.iter().any(|name| name == source);
        self.routed_tables.iter().filter(move |(_, sources)| has_source(sources)).map(|(target, _)| target)
    }

    /// Whether no copy is under way, and the same tables are polled or stale as in the `earlier` report.
    pub(super) fn is_quiet_since(&self, earlier: &Self) -> bool {
        self.copies.is_empty()
            && self.polled_tables == earlier.polled_tables
            && self.stale_tables == earlier.stale_tables
    }

    /// Returns the `group`'s report plus what this member has counted since its `earlier` report.
    pub(super) fn merged_into_group(&self, group: &Self, earlier: &Self) -> Self {
        let mut sum = Self { data_age: self.data_age.clone(), ..group.clone() };
        sum.changes += self.changes.saturating_sub(earlier.changes);
        sum.dead_letters += self.dead_letters.saturating_sub(earlier.dead_letters);
        for (column, count) in &self.nulled_values {
            *sum.nulled_values.entry(column.clone()).or_default() +=
                count.saturating_sub(earlier.nulled_values.get(column).copied().unwrap_or(0));
        }
        sum
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct CopyReport {
    pub rows: u64,
    /// This is 0 if the source has no statistics of the table.
    estimated_rows: u64,
}

impl CopyReport {
    /// How many rows the copy is expected to have in all, if the source can tell.
    pub fn expected_rows(self) -> Option<u64> {
        (self.estimated_rows > 0).then_some(self.estimated_rows.max(self.rows))
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SetAsideTable {
    /// The table's name at the source.
    pub source: TableId,
    /// The sink's tables that lack this table's changes. They may not exist yet if the table was never mirrored.
    pub targets: Vec<TableId>,
    pub cause: SetAside,
    /// When the table was first set aside. A failed retry does not change this time.
    pub since: Millis,
}

impl SetAsideTable {
    /// Returns this entry with `more` targets.
    pub(super) fn with_targets(&self, more: Vec<TableId>) -> Self {
        let targets = BTreeSet::from_iter(self.targets.iter().cloned().chain(more));
        Self { targets: Vec::from_iter(targets), ..self.clone() }
    }
}

/// A handle that the pipeline writes to, and that other threads read.
#[derive(Clone, Default)]
pub struct Progress {
    report: Arc<Mutex<Option<Report>>>,
    metrics: Arc<Mutex<ProcessMetrics>>,
    pub(super) source_metrics: Arc<SourceMetrics>,
    pub(super) backoff: Backoff,
}

impl Progress {
    /// `None` until the pipeline has started.
    pub fn report(&self) -> Option<Report> {
        let mut report = self.lock_report().clone()?;
        report.data_age.complete_as_of = self.source_metrics.lag.complete_as_of();
        report.held_log_bytes = self.source_metrics.held_log_bytes().or(report.held_log_bytes);
        report.dead_letters += self.source_metrics.dead_letters();
        let replayed = report.replayed_dead_letters.unwrap_or(0) + self.source_metrics.replayed_dead_letters();
        report.replayed_dead_letters = (replayed > 0).then_some(replayed);
        report.polled_tables = self.source_metrics.polled_tables();
        report.stale_tables = self.source_metrics.stale_tables();
        report.stale_tables.extend(self.backoff.waiting_tables().iter().map(TableId::to_string));
        for (column, count) in self.source_metrics.nulled_values() {
            *report.nulled_values.entry(column).or_default() += count;
        }
        Some(report)
    }

    /// The report for the record of the checkpoint that is being taken.
    pub(super) fn report_for_checkpoint(&self) -> Report {
        let mut report = self.report().unwrap_or_default();
        report.data_age.complete_as_of = self.source_metrics.lag.complete_after_checkpoint();
        report
    }

    /// Resets the report to the one in the record that a session starts from.
    pub(super) fn resume_from(&self, report: Report, now: Millis) {
        self.source_metrics.lag.restart(report.data_age.complete_as_of.unwrap_or(now));
        self.source_metrics.reset();
        // A stored report lacks the routes, so they stay as they are until the session has committed its record.
        let mut own = self.lock_report();
        let routed_tables = own.take().unwrap_or_default().routed_tables;
        *own = Some(Report { routed_tables, ..report });
    }

    pub(super) fn observe(&self, table: &TableId, change: &Change) {
        let Some(report) = &mut *self.lock_report() else { return };
        match change {
            Change::Rows(batch) => {
                let count = batch.kinds.iter().filter(|kind| **kind != RowKind::Before).count() as u64;
                report.changes += count;
                self.lock_metrics().changes += count;
            }
            Change::CopiedRows(batch) => {
                report.copies.entry(table.to_string()).or_default().rows += batch.rows() as u64;
                self.lock_metrics().copied_rows += batch.rows() as u64;
            }
            Change::CopyStarted { size, .. } => {
                if report.copies.is_empty() {
                    let mut metrics = self.lock_metrics();
                    (metrics.finished_copies, metrics.rows_of_finished_copies) = (0, 0);
                }
                report.copies.insert(table.to_string(), CopyReport { rows: 0, estimated_rows: size.rows });
            }
            Change::PartialCopyStarted(_) => drop(report.copies.insert(table.to_string(), CopyReport::default())),
            Change::CopyFinished | Change::CopiedFrom(_) => {
                let rows = report.copies.remove(&table.to_string()).unwrap_or_default().rows;
                InternalEvent::CopyFinished { table: table.to_string(), rows }.emit();
                let name = table.to_string();
                report.data_age.note_finished_copy(&name);
                for (target, _) in report.routed_tables.iter().filter(|(_, sources)| **sources == [name.as_str()]) {
                    report.data_age.note_finished_copy(target);
                }
                let mut metrics = self.lock_metrics();
                metrics.finished_copies += 1;
                metrics.rows_of_finished_copies += rows;
            }
            // `Release` means that the pipeline no longer follows the table. As after a drop, its copy will not finish.
            Change::Drop | Change::Release => drop(report.copies.remove(&table.to_string())),
            Change::Schema(_)
            | Change::Alter(_)
            | Change::Cascade(_)
            | Change::CopyResumed
            | Change::ChunkCopied { .. }
            | Change::AllRowsCopied
            | Change::Truncate
            | Change::RenamedAway => {}
        }
    }

    /// Replaces the list of the tables that are set aside.
    pub(super) fn set_aside(&self, tables: Vec<SetAsideTable>) {
        if let Some(report) = &mut *self.lock_report() {
            report.set_aside = tables;
        }
    }

    pub(super) fn set_routed_tables(&self, tables: BTreeMap<String, Vec<String>>) {
        if let Some(report) = &mut *self.lock_report() {
            report.routed_tables = tables;
        }
    }

    pub(super) fn forget_copy(&self, table: &TableId) {
        if let Some(report) = &mut *self.lock_report() {
            report.copies.remove(&table.to_string());
        }
    }

    pub fn metrics(&self) -> ProcessMetrics {
        self.lock_metrics().clone()
    }

    pub fn heartbeat(&self, process: &str, writer: &str, now: Millis) -> Heartbeat {
        let data_age = self.data_age();
        let metrics = self.lock_metrics();
        let mut heartbeat = Heartbeat::new(process, writer, metrics.activity, now);
        heartbeat.error = metrics.error.clone();
        heartbeat.waiting = self.source_metrics.waits.by_name();
        heartbeat.held_log_bytes = self.source_metrics.held_log_bytes();
        heartbeat.copy_stages = self.source_metrics.copy_stages();
        heartbeat.data_age = data_age;
        heartbeat.changes_per_second = metrics.samples.back().map_or(0, |sample| sample.changes_per_second);
        heartbeat.is_at_rest = metrics.is_at_rest
            && metrics.activity == Activity::Running
            && heartbeat.waiting.is_empty()
            && heartbeat.changes_per_second == 0
            && heartbeat.data_age.lag_ms(now).is_some_and(|lag| Duration::from_millis(lag) <= MAX_LAG_AT_REST);
        heartbeat
    }

    pub(super) fn set_at_rest(&self, is_at_rest: bool) {
        self.lock_metrics().is_at_rest = is_at_rest;
    }

    pub(super) fn sample(&self, now: Millis) {
        self.update_tables_behind();
        let lag_ms = self.data_age().lag_ms(now);
        self.lock_metrics().sample(now, lag_ms);
    }

    fn data_age(&self) -> DataAge {
        let mut age = self.lock_report().as_ref().map(|report| report.data_age.clone()).unwrap_or_default();
        age.complete_as_of = self.source_metrics.lag.complete_as_of();
        age
    }

    /// Updates the set of tables that may lack changes which the pipeline's other tables already have. Readers cannot
    /// see any rows of a table in its first copy, so such a table is included only while the source reports that it is
    /// waiting for something, such as a lock.
    fn update_tables_behind(&self) {
        let published = self.lock_metrics().last_published.clone();
        let (Some(report), Some(published)) = (self.report(), published) else { return };
        let (_, snapshot_set) = &*published;
        // Maps the name of each such table to whether its lag counts toward the lag of the whole pipeline.
        let mut behind = BTreeMap::new();
        for name in self.source_metrics.waits.by_name().keys() {
            behind.extend(report.routed_names(name).chain([name]).map(|name| (name.clone(), true)));
        }
        for table in snapshot_set.tables.iter().filter(|table| table.state != TableState::Copying) {
            let counts_toward_pipeline_lag = match reported_state(table, &report) {
                TableState::Current | TableState::Copying | TableState::Dropped => continue,
                TableState::Recopying | TableState::Rewriting | TableState::Stale => true,
                TableState::Failed | TableState::Skipped | TableState::Detached => false,
            };
            behind.insert(table.id.to_string(), counts_toward_pipeline_lag);
        }
        if let (Some(own), Some(complete_as_of)) = (&mut *self.lock_report(), report.data_age.complete_as_of) {
            own.data_age.set_tables_behind(behind, complete_as_of);
        }
    }

    pub(super) fn record_checkpoint(&self, now: Millis, took: Duration) {
        self.source_metrics.lag.note_checkpoint();
        let mut metrics = self.lock_metrics();
        metrics.activity = Activity::Running;
        metrics.error = None;
        metrics.last_checkpoint = Some((now, took));
        metrics.checkpoints += 1;
    }

    pub(super) fn record_group_coordination(&self, took: Duration) {
        *self.lock_metrics().group_coordination.get_or_insert_default() += took;
    }

    pub(super) fn record_snapshot_set(&self, record: &Record, set: SnapshotSet) {
        self.lock_metrics().last_published = Some(Arc::new((record.clone(), set)));
        self.update_tables_behind();
    }

    pub(super) fn record_error(&self, activity: Activity, error: &Error) {
        let remedy = error.remedy().map(|remedy| format!("; {remedy}")).unwrap_or_default();
        let mut metrics = self.lock_metrics();
        metrics.activity = activity;
        metrics.error = Some(redact_passwords(&format!("{error}{remedy}")));
        metrics.retries += u64::from(activity == Activity::Retrying);
    }

    fn lock_metrics(&self) -> MutexGuard<'_, ProcessMetrics> {
        self.metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_report(&self) -> MutexGuard<'_, Option<Report>> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
