//! The status of a pipeline, as `inlet status` and the status page report it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::changelog::CheckpointId;
use crate::connector::masks::Treatment;
use crate::connector::{TableSize, TableSnapshot, TableState, ViewsStatus};
use crate::environment::{Environment, Millis};
use crate::error::Result;
use crate::pipeline::journal::{Heartbeat, Journal, Record, SnapshotSet};
use crate::pipeline::{Activity, Report, reported_state};
use crate::registry::REGISTRY;
use crate::routing::MaskReport;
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
    /// For a stopped pipeline, this and `held_log_bytes` are as of its last checkpoint.
    pub lag_ms: Option<u64>,
    /// The size of the log that the source's server retains only for this pipeline.
    pub held_log_bytes: Option<u64>,
    pub changes: u64,
    pub changes_per_second: u64,
    pub dead_letters: u64,
    /// How many values became NULL because no lake type holds them, by `db.table.column`.
    pub nulled_values: BTreeMap<String, u64>,
    /// The columns that are hashed or excluded, each with which of the two applies. The key is the column's name in the
    /// source, as `db.table.column`.
    pub hidden_columns: BTreeMap<String, Treatment>,
    pub warnings: Vec<String>,
    pub tables: Vec<Table>,
}

#[derive(Serialize)]
pub struct Table {
    pub name: String,
    pub state: TableState,
    pub snapshot: Option<i64>,
    pub copied_rows: Option<u64>,
    pub estimated_rows: Option<u64>,
    /// Whether the log lacks some of the table's changes, usually its updates and deletes, and `remedy` would fix that.
    /// Such a table is polled: its checksum is compared with the source's, and it is copied again if they differ.
    pub inserts_only: bool,
    /// The SQL statements that would make the source log all of the table's changes.
    pub remedy: Option<String>,
    /// A better number of buckets, if the table's buckets have outgrown their target size.
    pub suggested_buckets: Option<u64>,
    /// The status of the table's Iceberg and Delta metadata, if it has any.
    pub views: Option<ViewsStatus>,
    pub size: Option<TableSize>,
    /// When the table's schema last changed, in RFC 3339 format.
    pub schema_changed: Option<String>,
    /// The tags that keep the rows that the table had when the pipeline lost its position in the source's log. If the
    /// source was restored from a backup, it may lack these rows.
    pub rescue_tags: BTreeSet<String>,
}

impl Pipeline {
    pub async fn read(journal: &Journal, env: &Environment) -> Result<Option<Self>> {
        let (set, heartbeats) = (journal.newest_snapshot_set().await?, journal.heartbeats().list().await?);
        let Some(record) = journal.newest_record().await? else { return Ok(None) };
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
        let held_log_bytes =
            alive.iter().filter_map(|heartbeat| heartbeat.held_log_bytes).max().or(report.held_log_bytes);
        // An unreadable routing state is ignored here. It stops the pipeline, and the pipeline reports that error.
        let masks = MaskReport::from_state(record.routing.as_ref(), REGISTRY.can_copy_again(&record.source_type))
            .unwrap_or_default();
        let mut tags = rescue_tags(record.sink.as_ref());
        let table = |table: &TableSnapshot| Table::new(table, report, tags.remove(&table.id).unwrap_or_default());
        let tables = Vec::from_iter(set.iter().flat_map(|set| &set.tables).map(table));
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
            lag_ms: match state {
                State::Running => alive.iter().filter_map(|heartbeat| heartbeat.lag_ms).max().or(report.lag_ms),
                State::Retrying => None,
                State::Stopped => report.lag_ms,
            },
            held_log_bytes: held_log_bytes.filter(|_| !is_torn_down),
            changes: report.changes,
            changes_per_second: alive.iter().map(|heartbeat| heartbeat.changes_per_second).sum(),
            dead_letters: report.dead_letters,
            nulled_values: report.nulled_values.clone(),
            hidden_columns: masks.columns,
            warnings: [warnings(name, report, &tables), masks.warnings].concat(),
            tables,
        }
    }
}

impl Table {
    fn new(table: &TableSnapshot, report: &Report, rescue_tags: BTreeSet<String>) -> Self {
        let name = table.id.to_string();
        let (copy, remedy) = (report.copies.get(&name), report.inserts_only.get(&name).cloned());
        Self {
            name,
            state: reported_state(table, report),
            snapshot: table.snapshot,
            copied_rows: copy.map(|copy| copy.rows),
            estimated_rows: copy.map(|copy| copy.estimated_rows.max(copy.rows)),
            inserts_only: remedy.is_some(),
            remedy,
            suggested_buckets: table.suggested_buckets,
            views: table.views.clone(),
            size: table.size.clone(),
            schema_changed: table.schema_changed.map(Millis::rfc3339),
            rescue_tags,
        }
    }
}

fn warnings(pipeline: &str, report: &Report, tables: &[Table]) -> Vec<String> {
    let dead_letters = report.dead_letters;
    let mut all = Vec::from_iter(
        (dead_letters > 0).then(|| format!("{dead_letters} bad messages are in dead_letters.{pipeline}")),
    );
    all.extend(report.nulled_values.iter().map(|(column, count)| format!("{count} values of {column} became NULL")));
    for Table { name, state, remedy, suggested_buckets, views, rescue_tags, .. } in tables {
        all.extend(rescue_tags.iter().map(|tag| {
            format!(
                "the tag {tag} keeps the rows that {name} had when the position in the source was lost, and does not \
                 expire; if the source was restored from a backup, the newer rows are only there, and if not, run \
                 `inlet table tag WAREHOUSE {name} {tag} --delete`"
            )
        }));
        all.extend(remedy.iter().map(|remedy| {
            format!(
                "{name} misses updates and deletes until it is polled and copied anew; to avoid that, run `{remedy}`"
            )
        }));
        let obstacle = views.iter().flat_map(|views| &views.obstacle);
        all.extend(obstacle.map(|obstacle| format!("the views of {name} are behind, because {obstacle}")));
        all.extend(suggested_buckets.map(|buckets| {
            format!(
                "the buckets of {name} have outgrown their target; run `inlet table rescale WAREHOUSE {name} {buckets}`"
            )
        }));
        if *state == TableState::Detached {
            all.push(format!("{name} was rolled back, and takes no changes until `inlet recopy WAREHOUSE {name}`"));
        }
    }
    all
}
