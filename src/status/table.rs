//! The status of each of a pipeline's tables.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::changelog::TableId;
use crate::connector::{CopyStage, Globs, SetAside, SinkPhase, TableSize, TableSnapshot, TableState, ViewsStatus};
use crate::environment::Millis;
use crate::pipeline::journal::Heartbeat;
use crate::pipeline::{Report, SetAsideTable, reported_state};

#[derive(Serialize)]
pub struct Table {
    #[serde(skip)]
    id: TableId,
    pub name: String,
    /// The names of the source tables that are written to this one.
    #[serde(skip)]
    pub source_names: Vec<String>,
    pub state: TableState,
    /// Why the table has failed, and what to do about it.
    pub error: Option<String>,
    pub help: Option<String>,
    /// Why the table is skipped.
    pub reason: Option<String>,
    pub set_aside_since: Option<String>,
    /// The text that follows "waiting for". It is set only while the pipeline is running.
    pub waiting_for: Option<String>,
    /// The session at the source that the table waits for.
    pub blocked_by: Option<String>,
    pub lag_ms: Option<u64>,
    /// When a checkpoint last changed the table's rows.
    pub last_changed: Option<String>,
    #[serde(skip)]
    pub last_changed_time: Option<Millis>,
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
    /// The status of the table's Iceberg, Delta and Hudi metadata, if it has any.
    pub views: Option<ViewsStatus>,
    pub size: Option<TableSize>,
    /// When the table's schema last changed, in RFC 3339 format.
    pub schema_changed: Option<String>,
    /// The tags that keep the rows that the table had when the pipeline lost its position in the source's log. If the
    /// source was restored from a backup, it may lack these rows.
    pub rescue_tags: BTreeSet<String>,
}

/// The information about a pipeline's tables that does not come from the snapshot set.
pub(super) struct TableFacts<'a> {
    pub report: &'a Report,
    /// The heartbeats of the running processes.
    pub alive: &'a [&'a Heartbeat],
    pub rescue_tags: BTreeMap<TableId, BTreeSet<String>>,
    pub lag_ms: &'a dyn Fn(&str) -> Option<u64>,
}

impl TableFacts<'_> {
    /// Lists the tables of the snapshot set. After them come the source's tables that are not in the sink, because they
    /// are set aside or their first copy cannot start.
    pub fn list_tables(&self, published: &[TableSnapshot]) -> Vec<Table> {
        let mut tables = Vec::from_iter(published.iter().map(|table| self.describe(table)));
        let mut listed = BTreeSet::from_iter(
            tables.iter().flat_map(|table| table.source_names.iter().chain([&table.name])).cloned(),
        );
        let unpublished = |id, state| TableSnapshot::new(id, SinkPhase::Copying).with_state(state);
        for SetAsideTable { source, targets, cause, .. } in &self.report.set_aside {
            let has_target = targets.iter().any(|target| published.iter().any(|table| table.id == *target));
            if !has_target && listed.insert(source.to_string()) {
                let table = unpublished(source.clone(), cause.state());
                let table = self.describe(&TableSnapshot { set_aside: Some(cause.clone()), ..table });
                tables.push(Table { lag_ms: None, ..table });
            }
        }
        for name in self.alive.iter().flat_map(|heartbeat| heartbeat.waiting.keys()) {
            if listed.insert(name.clone()) {
                let (database, table) = name.split_once('.').unwrap_or(("", name));
                tables.push(self.describe(&unpublished(TableId::new(database, table), TableState::Copying)));
            }
        }
        tables
    }

    fn describe(&self, table: &TableSnapshot) -> Table {
        let (name, state) = (table.id.to_string(), reported_state(table, self.report));
        let source_names = self.report.source_names(&table.id);
        let copies = Vec::from_iter(source_names.iter().filter_map(|name| self.report.copies.get(name)));
        let remedy = source_names.iter().find_map(|name| self.report.polled_tables.get(name)).cloned();
        let (error, help, reason) = match table.set_aside.clone() {
            Some(SetAside::Failed { error, help }) => (Some(error), Some(help), None),
            Some(SetAside::Skipped { reason }) => (None, None, Some(reason)),
            None => (None, None, None),
        };
        let is_cause = |entry: &&SetAsideTable| entry.source == table.id || entry.targets.contains(&table.id);
        let set_aside = table.set_aside.as_ref().and_then(|_| self.report.set_aside.iter().find(is_cause));
        let wait =
            self.alive.iter().find_map(|heartbeat| source_names.iter().find_map(|name| heartbeat.waiting.get(name)));
        let has_lag = match table.state {
            TableState::Copying => wait.is_some(),
            TableState::Dropped => false,
            _ => true,
        };
        Table {
            id: table.id.clone(),
            state,
            error,
            help,
            reason,
            set_aside_since: set_aside.map(|entry| entry.since.rfc3339()),
            waiting_for: wait
                .map(|wait| &*wait.reason)
                .or_else(|| self.copy_wait(&source_names, state))
                .map(String::from),
            blocked_by: wait.and_then(|wait| wait.blocked_by.clone()),
            lag_ms: (self.lag_ms)(&name).filter(|_| has_lag),
            last_changed: table.rows_changed.map(Millis::rfc3339),
            last_changed_time: table.rows_changed,
            snapshot: table.snapshot,
            copied_rows: copies.iter().map(|copy| copy.rows).reduce(u64::saturating_add),
            estimated_rows: copies
                .iter()
                .map(|copy| copy.expected_rows())
                .sum::<Option<u64>>()
                .filter(|rows| *rows > 0),
            inserts_only: remedy.is_some(),
            remedy,
            suggested_buckets: table.suggested_buckets,
            views: table.views.clone(),
            size: table.size.clone(),
            schema_changed: table.schema_changed.map(Millis::rfc3339),
            rescue_tags: self.rescue_tags.get(&table.id).cloned().unwrap_or_default(),
            name,
            source_names,
        }
    }

    /// What keeps the table's copy from starting or from ending. The state is checked too, because a heartbeat can be
    /// older than the snapshot set.
    fn copy_wait(&self, source_names: &[String], state: TableState) -> Option<&'static str> {
        let stage = self
            .alive
            .iter()
            .find_map(|heartbeat| source_names.iter().find_map(|name| heartbeat.copy_stages.get(name).copied()));
        match (state, stage) {
            (TableState::Stale, None) if !self.alive.is_empty() => Some("its next copy"),
            (TableState::Stale | TableState::Copying | TableState::Recopying, _) => {
                stage.and_then(CopyStage::waiting_for)
            }
            _ => None,
        }
    }
}

impl Table {
    pub fn matches(&self, globs: &Globs) -> bool {
        globs.matches(&[&self.id.database, &self.id.table])
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let Self { name, state, remedy, suggested_buckets, views, rescue_tags, .. } = self;
        let mut all = Vec::from_iter(rescue_tags.iter().map(|tag| {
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
        let obstacle = views.iter().flat_map(|views| &views.hudi).flat_map(|hudi| &hudi.obstacle);
        all.extend(
            obstacle.map(|obstacle| format!("the Hudi view of {name} is behind or unreadable, because {obstacle}")),
        );
        all.extend(suggested_buckets.map(|buckets| {
            format!(
                "the buckets of {name} have outgrown their target; run `inlet table rescale WAREHOUSE {name} {buckets}`"
            )
        }));
        if *state == TableState::Detached {
            all.push(format!("{name} was rolled back, and takes no changes until `inlet recopy WAREHOUSE {name}`"));
        }
        all
    }
}
