//! The status of a pipeline, as `inlet status` and the status page report it.

mod catalog;
mod table;

use std::collections::{BTreeMap, BTreeSet};

pub use catalog::Catalog;
use serde::Serialize;
pub use table::Table;

use self::table::TableFacts;
use crate::changelog::CheckpointId;
use crate::connector::CatalogState;
use crate::connector::masks::Treatment;
use crate::environment::{Environment, Millis};
use crate::error::Result;
use crate::pipeline::journal::{Heartbeat, Journal, Record, SnapshotSet};
use crate::pipeline::{Activity, DataAge, Report};
use crate::registry::REGISTRY;
use crate::routing::{MaskReport, routed_tables};
use crate::sinks::lake::rescue_tags;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    /// A process is running, but it cannot reach the source or the lake.
    Retrying,
    Stopped,
}

#[derive(Serialize)]
pub struct Pipeline {
    pub name: String,
    pub source: String,
    pub state: State,
    /// Whether any process runs the pipeline. This is also true while it is retrying.
    pub running: bool,
    /// The error that made the pipeline retry or stop.
    pub trouble: Option<String>,
    /// The name of the group, if several processes share the pipeline through `--group`.
    pub group: Option<String>,
    pub processes: usize,
    pub checkpoint: CheckpointId,
    pub checkpoint_time: String,
    pub checkpoint_age_ms: u64,
    pub position: Option<String>,
    /// The age of the data that readers see. For a stopped pipeline this is an upper bound.
    pub lag_ms: Option<u64>,
    /// The size of the log that the source's server retains only for this pipeline. It is unknown for a stopped
    /// pipeline, because the server goes on adding to that log.
    pub held_log_bytes: Option<u64>,
    pub held_log_bytes_at_checkpoint: Option<u64>,
    pub changes: u64,
    pub changes_per_second: u64,
    pub dead_letters: u64,
    /// How many values became NULL because no lake type holds them, by `db.table.column`.
    pub nulled_values: BTreeMap<String, u64>,
    /// The columns that are hashed or excluded, each with which of the two applies. The key is the column's name in the
    /// source, as `db.table.column`.
    pub hidden_columns: BTreeMap<String, Treatment>,
    pub warnings: Vec<String>,
    pub catalogs: Vec<Catalog>,
    pub tables: Vec<Table>,
}

impl Pipeline {
    pub async fn read(journal: &Journal, env: &Environment) -> Result<Option<Self>> {
        let (set, heartbeats) = (journal.newest_snapshot_set().await?, journal.heartbeats().list().await?);
        let Some(mut record) = journal.newest_record().await? else { return Ok(None) };
        if REGISTRY.can_copy_again(&record.source_type) {
            // An unreadable routing state stops the pipeline, which reports that error.
            record.report.routed_tables = routed_tables(record.routing.as_ref()).unwrap_or_default();
        }
        Ok(Some(Self::new(&journal.name, &record, set.as_ref(), &record.report, &heartbeats, env.now())))
    }

    pub fn new(
        name: &str,
        record: &Record,
        set: Option<&SnapshotSet>,
        report: &Report,
        heartbeats: &[Heartbeat],
        now: Millis,
    ) -> Self {
        let alive = Vec::from_iter(heartbeats.iter().filter(|heartbeat| heartbeat.is_alive(record, now)));
        let final_heartbeat =
            heartbeats.iter().rfind(|heartbeat| heartbeat.is_current_writer(record) && heartbeat.activity.is_final());
        let (state, trouble) = match alive.iter().find(|heartbeat| heartbeat.activity == Activity::Retrying) {
            Some(heartbeat) => (State::Retrying, heartbeat.error.clone()),
            None if !alive.is_empty() => (State::Running, None),
            None => (
                State::Stopped,
                final_heartbeat.map(|heartbeat| heartbeat.error.clone().unwrap_or("it was torn down".into())),
            ),
        };
        let is_torn_down =
            alive.is_empty() && final_heartbeat.is_some_and(|heartbeat| heartbeat.activity == Activity::TornDown);
        let held = alive.iter().filter_map(|heartbeat| heartbeat.held_log_bytes).max();
        let held_at_checkpoint = report.held_log_bytes.filter(|_| !is_torn_down);
        // An unreadable routing state is ignored here. It stops the pipeline, and the pipeline reports that error.
        let masks = MaskReport::from_state(record.routing.as_ref(), REGISTRY.can_copy_again(&record.source_type))
            .unwrap_or_default();
        let ages = data_ages(record, report, heartbeats, now);
        let table_lag_ms = |name: &str| ages.iter().filter_map(|(age, time)| age.table_lag_ms(name, *time)).max();
        // A *rescue tag* is a Paimon tag that keeps a table's rows from before the pipeline lost its position in the
        // log. If the source was restored from an older backup, the tag may hold the only copy of the newer rows.
        let facts =
            TableFacts { report, alive: &alive, rescue_tags: rescue_tags(record.sink.as_ref()), lag_ms: &table_lag_ms };
        let tables = facts.list_tables(set.map(|set| set.tables.as_slice()).unwrap_or_default());
        let table_warnings = Vec::from_iter(tables.iter().flat_map(Table::warnings));
        Self {
            name: name.to_owned(),
            source: record.source_type.clone(),
            state,
            running: state != State::Stopped,
            trouble,
            group: record.group.as_ref().map(|group| group.name.clone()),
            processes: alive.len(),
            checkpoint: record.id,
            checkpoint_time: record.time.rfc3339(),
            checkpoint_age_ms: now.since(record.time).as_millis() as u64,
            position: set.and_then(|set| Some(set.position.clone()?.0)),
            lag_ms: ages.iter().filter_map(|(age, time)| age.lag_ms(*time)).max(),
            held_log_bytes: held.or(held_at_checkpoint).filter(|_| state != State::Stopped),
            held_log_bytes_at_checkpoint: held_at_checkpoint,
            changes: report.changes,
            changes_per_second: alive.iter().map(|heartbeat| heartbeat.changes_per_second).sum(),
            dead_letters: report.dead_letters,
            nulled_values: report.nulled_values.clone(),
            hidden_columns: masks.columns,
            warnings: [pipeline_warnings(name, report), table_warnings, masks.warnings].concat(),
            catalogs: Vec::new(),
            tables,
        }
    }

    pub fn with_catalogs(mut self, states: Vec<CatalogState>, now: Millis) -> Self {
        self.catalogs = states.into_iter().map(|state| Catalog::new(state, now)).collect();
        self.warnings.extend(self.catalogs.iter().flat_map(Catalog::warnings));
        self
    }

    /// Leaves out the tables that are not wanted, and the warnings about them.
    pub fn retain_tables(&mut self, is_wanted: impl Fn(&Table) -> bool) {
        let removed = self.tables.extract_if(.., |table| !is_wanted(table));
        let unwanted_warnings = BTreeSet::from_iter(removed.flat_map(|table| table.warnings()));
        self.warnings.retain(|warning| !unwanted_warnings.contains(warning));
    }
}

/// Returns each running process's [`DataAge`], or the newest stored one if no process runs. Each comes with the time at
/// which its lag is to be measured.
///
/// The lag of a running process is measured at the time of its heartbeat, unless the next heartbeat is overdue.
/// Otherwise an idle pipeline would show a growing lag between two heartbeats. The lag of a stopped pipeline is
/// measured now, because the source may have changed at any time since it stopped.
fn data_ages<'a>(
    record: &Record,
    report: &'a Report,
    heartbeats: &'a [Heartbeat],
    now: Millis,
) -> Vec<(&'a DataAge, Millis)> {
    let own = heartbeats.iter().filter(|heartbeat| heartbeat.is_current_writer(record));
    let on_time_since = Millis(now.0 - Heartbeat::RENEW_INTERVAL.as_millis() as i64);
    // A process at rest would have renewed its heartbeat early if its lag had grown.
    let measured_at = |heartbeat: &Heartbeat| {
        let is_on_time = heartbeat.is_at_rest && on_time_since.since(heartbeat.time) <= heartbeat.renew_interval();
        if is_on_time { heartbeat.time } else { heartbeat.time.max(on_time_since) }
    };
    let running =
        own.clone().filter(|heartbeat| heartbeat.is_alive(record, now) && heartbeat.data_age.complete_as_of.is_some());
    let running = Vec::from_iter(running.map(|heartbeat| (&heartbeat.data_age, measured_at(heartbeat))));
    if !running.is_empty() {
        return running;
    }
    let stored = own.map(|heartbeat| &heartbeat.data_age).chain([&report.data_age]);
    Vec::from_iter(stored.max_by_key(|age| age.complete_as_of).map(|age| (age, now)))
}

fn pipeline_warnings(pipeline: &str, report: &Report) -> Vec<String> {
    let dead_letters = report.dead_letters.saturating_sub(report.replayed_dead_letters.unwrap_or(0));
    let mut all = Vec::from_iter(
        (dead_letters > 0).then(|| format!("{dead_letters} bad messages are in dead_letters.{pipeline}")),
    );
    all.extend(report.nulled_values.iter().map(|(column, count)| format!("{count} values of {column} became NULL")));
    all
}
