//! `inlet status` reports on a warehouse's pipelines. It reads only the lake, and does not contact the sources.

use std::time::Duration;

use indicatif::HumanBytes;
use serde::Serialize;

use super::lake::empty_warehouse_error;
use super::output::{format_table, print, print_json};
use super::progress::lag_text;
use crate::changelog::escape_control_chars;
use crate::connector::{TableSize, ViewsStatus};
use crate::environment::Environment;
use crate::error::Result;
use crate::pipeline::journal::Journal;
use crate::status::{Pipeline, State, Table};
use crate::storage::Folder;
use crate::table::list_tables;

#[derive(clap::Args)]
pub struct Arguments {
    warehouse: String,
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
        pipelines.extend(Pipeline::read(&journal, env).await?);
    }
    if pipelines.is_empty() && list_tables(&warehouse).await?.is_empty() {
        return Err(empty_warehouse_error(&warehouse));
    }
    match arguments.json {
        true => print_json(&Status { pipelines }),
        false if pipelines.is_empty() => print("no pipeline writes to this warehouse\n").map(drop),
        false => print(&Vec::from_iter(pipelines.iter().map(render)).join("\n")).map(drop),
    }
}

fn render(pipeline: &Pipeline) -> String {
    let Pipeline { name, source, checkpoint, checkpoint_time, changes, processes, running, .. } = pipeline;
    let age = humantime::format_duration(Duration::from_secs(pipeline.checkpoint_age_ms / 1000));
    let state = match pipeline.state {
        State::Running => "running",
        State::Retrying => "retrying",
        State::Stopped => "stopped",
    };
    let error = pipeline.trouble.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    let as_of = if *running { "" } else { " at that checkpoint" };
    let rate = if *running { format!(", {} a second", pipeline.changes_per_second) } else { String::new() };
    let facts = [
        ("pipeline", Some(format!("{name} ({source})"))),
        ("state", Some(format!("{state}{error}"))),
        ("group", pipeline.group.as_ref().map(|group| format!("{group}, processes: {processes}"))),
        ("checkpoint", Some(format!("{checkpoint}, at {checkpoint_time}, {age} ago"))),
        ("position", Some(pipeline.position.clone().unwrap_or("none yet".into()))),
        ("lag", Some(format!("{}{as_of}", lag_text(pipeline.lag_ms)))),
        ("log held", pipeline.held_log_bytes.map(|bytes| format!("{}{as_of}", HumanBytes(bytes)))),
        ("changes", Some(format!("{changes}{rate}"))),
    ];
    let facts = facts.into_iter().chain(pipeline.warnings.iter().map(|warning| ("warning", Some(warning.clone()))));
    let text = String::from_iter(
        facts.filter_map(|(label, fact)| Some(format!("{label:<12}{}\n", escape_control_chars(&fact?)))),
    );
    let header = ["table", "state", "snapshot", "rows", "files", "by level", "size", "schema changed", "views"];
    let columns = header.len() - usize::from(pipeline.tables.iter().all(|table| table.views.is_none()));
    let rows = pipeline.tables.iter().map(|table| row(table)[..columns].to_vec());
    format!("{text}\n{}", format_table(&header[..columns], rows.collect()))
}

fn row(table: &Table) -> [String; 9] {
    let polled = if table.inserts_only { ", polled" } else { "" };
    let copy = table.copied_rows.zip(table.estimated_rows).map(|(rows, all)| format!(" ({rows} of about {all} rows)"));
    let size = |text: fn(&TableSize) -> String| table.size.as_ref().map(text).unwrap_or_default();
    [
        table.name.clone(),
        format!("{}{polled}{}", table.state.name(), copy.unwrap_or_default()),
        table.snapshot.map(|id| id.to_string()).unwrap_or_default(),
        size(|size| format!("{}{}", if size.rows_are_exact { "" } else { "<= " }, size.rows)),
        size(|size| size.files.to_string()),
        size(|size| Vec::from_iter(size.levels.iter().map(u64::to_string)).join("/")),
        size(|size| HumanBytes(size.bytes).to_string()),
        table.schema_changed.clone().unwrap_or_default(),
        table.views.as_ref().map(views_text).unwrap_or_default(),
    ]
}

fn views_text(views: &ViewsStatus) -> String {
    match views.as_of.as_str() {
        "checkpoint" => views.formats.join(", "),
        event => format!("{}, as of the last {event}", views.formats.join(", ")),
    }
}
