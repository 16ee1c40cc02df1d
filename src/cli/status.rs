//! `inlet status` reports on a warehouse's pipelines. It reads only the lake, and does not contact the sources.

use std::time::Duration;

use indicatif::HumanBytes;
use serde::Serialize;

use super::lake::empty_warehouse_error;
use super::output::{format_table, print, print_json};
use super::progress::{copied_text, lag_text};
use crate::catalogs::stored_states;
use crate::changelog::escape_control_chars;
use crate::connector::{Globs, TableSize, TableState, ViewsStatus};
use crate::environment::{Environment, Millis};
use crate::error::Result;
use crate::pipeline::journal::Journal;
use crate::status::{Catalog, Pipeline, State, Table};
use crate::storage::Folder;
use crate::table::list_tables;

const INEXACT_ROWS_NOTE: &str = "\nA count with <= includes deleted rows and old versions until compaction merges them. Queries do not see those.\n";

#[derive(clap::Args)]
pub struct Arguments {
    warehouse: String,
    /// Only these tables: comma-separated globs, such as orders,audit_* or sales.*
    #[arg(long, value_name = "GLOBS", value_parser = Globs::parse)]
    tables: Vec<Globs>,
    /// Only the tables in these states, such as failed,stale
    #[arg(long = "state", value_name = "STATES", value_delimiter = ',', value_parser = parse_state)]
    states: Vec<TableState>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Status {
    pipelines: Vec<Pipeline>,
}

pub async fn execute(arguments: Arguments, env: &Environment) -> Result<()> {
    let warehouse = Folder::open(&arguments.warehouse)?;
    let mut pipelines = Vec::new();
    for journal in Journal::all(&warehouse).await? {
        if let Some(pipeline) = Pipeline::read(&journal, env).await? {
            pipelines.push(pipeline.with_catalogs(stored_states(&warehouse, &journal.name).await?, env.now()));
        }
    }
    if pipelines.is_empty() && list_tables(&warehouse).await?.is_empty() {
        return Err(empty_warehouse_error(&warehouse));
    }
    let Arguments { tables: globs, states, json, .. } = arguments;
    let is_wanted = |table: &Table| {
        (globs.is_empty() || globs.iter().any(|globs| table.matches(globs)))
            && (states.is_empty() || states.contains(&table.state))
    };
    for pipeline in &mut pipelines {
        pipeline.retain_tables(is_wanted);
    }
    let as_text = |pipeline: &Pipeline| render(pipeline, !globs.is_empty() || !states.is_empty(), env.now());
    match json {
        true => print_json(&Status { pipelines }),
        false if pipelines.is_empty() => print("no pipeline writes to this warehouse\n").map(drop),
        false => print(&Vec::from_iter(pipelines.iter().map(as_text)).join("\n")).map(drop),
    }
}

fn parse_state(text: &str) -> Result<TableState, String> {
    let unknown = || format!("the states are {}", TableState::ALL.map(TableState::name).join(", "));
    TableState::ALL.into_iter().find(|state| state.name() == text).ok_or_else(unknown)
}

fn render(pipeline: &Pipeline, is_filtered: bool, now: Millis) -> String {
    let warnings = pipeline.warnings.iter().map(|warning| ("warning", Some(warning.clone())));
    let lines = pipeline_summary(pipeline)
        .into_iter()
        .chain(pipeline.catalogs.iter().map(catalog_summary))
        .chain(pipeline.tables.iter().flat_map(table_summary))
        .chain(warnings);
    let text = String::from_iter(
        lines.filter_map(|(label, text)| Some(format!("{label:<12}{}\n", escape_control_chars(&text?)))),
    );
    if is_filtered && pipeline.tables.is_empty() {
        return format!("{text}\nNo table matches the filter.\n");
    }
    let state = if pipeline.running { "state" } else { "state when stopped" };
    let header = [
        "table",
        state,
        "lag",
        "last changed",
        "snapshot",
        "rows",
        "files",
        "by level",
        "size",
        "schema changed",
        "views",
    ];
    let columns = header.len() - usize::from(pipeline.tables.iter().all(|table| table.views.is_none()));
    let rows = pipeline.tables.iter().map(|table| row(table, now)[..columns].to_vec());
    let has_inexact_rows = pipeline.tables.iter().flat_map(|table| &table.size).any(|size| !size.rows_are_exact);
    let note = if has_inexact_rows { INEXACT_ROWS_NOTE } else { "" };
    format!("{text}\n{}{note}", format_table(&header[..columns], rows.collect()))
}

/// A line above the list of tables, as its label and its text. A line without text is not printed.
type SummaryLine = (&'static str, Option<String>);

fn pipeline_summary(pipeline: &Pipeline) -> [SummaryLine; 8] {
    let Pipeline { name, source, checkpoint, checkpoint_time, changes, processes, running, .. } = pipeline;
    let age = ago(Duration::from_millis(pipeline.checkpoint_age_ms));
    let state = match pipeline.state {
        State::Running => "running",
        State::Retrying => "retrying",
        State::Stopped => "stopped",
    };
    let error = pipeline.trouble.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    let lag = match pipeline.lag_ms {
        Some(_) if !running => format!("up to {}, and growing", lag_text(pipeline.lag_ms)),
        lag => lag_text(lag),
    };
    let held = pipeline.held_log_bytes.map(|bytes| HumanBytes(bytes).to_string()).or_else(|| {
        Some(format!("unknown; it was {} at that checkpoint", HumanBytes(pipeline.held_log_bytes_at_checkpoint?)))
    });
    let rate = if *running { format!(", {} a second", pipeline.changes_per_second) } else { String::new() };
    [
        ("pipeline", Some(format!("{name} ({source})"))),
        ("state", Some(format!("{state}{error}"))),
        ("group", pipeline.group.as_ref().map(|group| format!("{group}, processes: {processes}"))),
        ("checkpoint", Some(format!("{checkpoint}, at {checkpoint_time}, {age}"))),
        ("position", Some(pipeline.position.clone().unwrap_or("none yet".into()))),
        ("lag", Some(lag)),
        ("log held", held),
        ("changes", Some(format!("{changes}{rate}"))),
    ]
}

fn catalog_summary(catalog: &Catalog) -> SummaryLine {
    let Catalog { name, registered_tables, tables_behind, lag_ms, .. } = catalog;
    let progress = match tables_behind {
        0 => "current".to_owned(),
        count => format!("behind by {}, tables behind: {count}", lag_text(Some(*lag_ms))),
    };
    ("catalog", Some(format!("{name}: {progress}, tables registered: {registered_tables}")))
}

/// Says why the table is set aside, and which session blocks it.
fn table_summary(table: &Table) -> [SummaryLine; 4] {
    let Table { name, error, help, reason, waiting_for, blocked_by, .. } = table;
    let since = table.set_aside_since.as_ref().map(|time| format!(", since {time}")).unwrap_or_default();
    let wait = waiting_for.as_ref().zip(blocked_by.as_ref());
    [
        ("failed", error.as_ref().map(|error| format!("{name}{since}: {error}"))),
        ("  help", help.clone()),
        ("skipped", reason.as_ref().map(|reason| format!("{name}: {reason}"))),
        ("blocked", wait.map(|(reason, session)| format!("{name} waits for {reason}, blocked by {session}"))),
    ]
}

fn row(table: &Table, now: Millis) -> [String; 11] {
    let polled = if table.inserts_only { ", polled" } else { "" };
    let copy = table.copied_rows.map(|rows| format!(" ({})", copied_text(rows, table.estimated_rows)));
    let wait = table.waiting_for.as_ref().map(|reason| format!(", waiting for {reason}"));
    let size = |text: fn(&TableSize) -> String| table.size.as_ref().map(text).unwrap_or_default();
    [
        table.name.clone(),
        format!("{}{polled}{}{}", table.state.name(), copy.unwrap_or_default(), wait.unwrap_or_default()),
        table.lag_ms.map(|lag| lag_text(Some(lag))).unwrap_or_default(),
        table.last_changed_time.map(|time| ago(now.since(time))).unwrap_or_default(),
        table.snapshot.map(|id| id.to_string()).unwrap_or_default(),
        size(rows_text),
        size(|size| size.files.to_string()),
        size(|size| Vec::from_iter(size.levels.iter().map(u64::to_string)).join("/")),
        size(|size| HumanBytes(size.bytes).to_string()),
        table.schema_changed.clone().unwrap_or_default(),
        table.views.as_ref().map(views_text).unwrap_or_default(),
    ]
}

fn ago(age: Duration) -> String {
    format!("{} ago", humantime::format_duration(Duration::from_secs(age.as_secs())))
}

fn rows_text(size: &TableSize) -> String {
    match size.unmerged_deletes {
        _ if size.rows_are_exact => size.rows.to_string(),
        0 => format!("<= {}", size.rows),
        deletes => format!("<= {} (deletes to merge: {deletes})", size.rows),
    }
}

fn views_text(views: &ViewsStatus) -> String {
    let formats = Vec::from_iter(views.formats.iter().map(String::as_str).filter(|name| *name != "hudi")).join(", ");
    let others = match views.as_of.as_str() {
        "refresh" => None,
        "checkpoint" => Some(formats),
        event => Some(format!("{formats}, as of the last {event}")),
    };
    let hudi = views.hudi.as_ref().map(|hudi| match &hudi.as_of {
        _ if hudi.is_current => "hudi".to_owned(),
        Some(time) => format!("hudi, as of {time}"),
        None => "hudi, not published yet".to_owned(),
    });
    Vec::from_iter(others.into_iter().chain(hudi)).join("; ")
}
