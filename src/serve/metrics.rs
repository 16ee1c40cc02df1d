//! Renders a pipeline's metrics in Prometheus's text format. A metric whose value is unknown is left out.

use crate::connector::{TableSize, TableState};
use crate::events;
use crate::pipeline::{Activity, ProcessMetrics, Report, reported_state};

struct MetricsText {
    pipeline: String,
    text: String,
}

fn escape_label_value(value: &str) -> String {
    value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

impl MetricsText {
    /// Appends one metric family, which is a counter if its name ends in `_total`. Each value is paired with its labels
    /// other than `pipeline`.
    fn add_family(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (String, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.text += &format!("# HELP inlet_{name} {help}\n# TYPE inlet_{name} {kind}\n");
        for (labels, value) in values {
            self.text += &format!("inlet_{name}{{pipeline=\"{}\"{labels}}} {value}\n", self.pipeline);
        }
    }

    fn add_single(&mut self, name: &str, help: &str, value: Option<f64>) {
        self.add_family(name, help, value.map(|value| (String::new(), value)));
    }
}

fn label(name: &str, value: impl ToString) -> String {
    format!(",{name}=\"{}\"", escape_label_value(&value.to_string()))
}

pub fn render(pipeline: &str, process: &ProcessMetrics, report: &Report, warnings: u64) -> String {
    let mut metrics = MetricsText { pipeline: escape_label_value(pipeline), text: String::new() };
    let (is_ready, (time, duration)) = (process.activity == Activity::Running, process.last_checkpoint.unzip());
    metrics.add_family("build_info", "The release.", [(label("version", env!("CARGO_PKG_VERSION")), 1.0)]);
    for (name, help, value) in [
        ("ready", "Whether the process follows its source.", u64::from(is_ready)),
        ("changes_total", "Rows that the log has brought this process.", process.changes),
        ("copied_rows_total", "Rows that this process has copied.", process.copied_rows),
        ("checkpoints_total", "Checkpoints, with those that had nothing to write.", process.checkpoints),
        ("retries_total", "Starts from the last checkpoint after a failed connection.", process.retries),
        ("warnings_total", "Warnings in the log.", warnings),
        ("dead_letters_total", "Bad messages and diverted rows, over all runs.", report.dead_letters),
        ("inserts_only_tables", "Tables that are polled, and have a remedy.", report.inserts_only.len() as u64),
    ] {
        metrics.add_single(name, help, Some(value as f64));
    }
    let events = events::counts().into_iter().map(|(name, count)| (label("event", name), count as f64));
    metrics.add_family("events_total", "How often each event has happened in this process.", events);
    let lag = report.lag_ms.filter(|_| is_ready).map(|lag| lag as f64 / 1000.0);
    metrics.add_single("lag_seconds", "How old the last change was when it was read.", lag);
    metrics.add_single("last_checkpoint_timestamp_seconds", "When it ended.", time.map(|time| time.0 as f64 / 1000.0));
    metrics.add_single(
        "last_checkpoint_duration_seconds",
        "How long it took.",
        duration.map(|duration| duration.as_secs_f64()),
    );
    metrics.add_single(
        "held_log_bytes",
        "The log that the source keeps for this pipeline.",
        report.held_log_bytes.map(|bytes| bytes as f64),
    );
    let nulled = report.nulled_values.iter().map(|(column, count)| (label("column", column), *count as f64));
    metrics.add_family("nulled_values_total", "Values that no lake type holds, over all runs.", nulled);
    let copies = report.copies.iter().map(|(table, copy)| (label("table", table), copy));
    metrics.add_family(
        "copy_rows",
        "Rows of a copy in progress.",
        copies.clone().map(|(table, copy)| (table, copy.rows as f64)),
    );
    let estimates = copies.map(|(table, copy)| (table, copy.estimated_rows.max(copy.rows) as f64));
    metrics.add_family("copy_estimated_rows", "Rows that it is expected to have.", estimates);

    let tables = process
        .last_published
        .iter()
        .flat_map(|newest| &newest.1.tables)
        .filter(|table| table.state != TableState::Dropped);
    let current = tables.clone().map(|table| {
        let is_current = reported_state(table, report) == TableState::Current;
        (label("table", &table.id), f64::from(is_current))
    });
    metrics.add_family("table_current", "Whether the table is at the checkpoint, and awaits no copy.", current);
    let sizes = |measure: fn(&TableSize) -> u64| {
        tables.clone().filter_map(move |table| Some((label("table", &table.id), measure(table.size.as_ref()?) as f64)))
    };
    metrics.add_family("table_rows", "Its rows, with versions that are yet to be merged.", sizes(|size| size.rows));
    metrics.add_family("table_bytes", "The size of its data files.", sizes(|size| size.bytes));
    metrics.add_family("table_files", "Its data files.", sizes(|size| size.files));
    metrics.add_family(
        "table_level_0_files",
        "Those that await compaction.",
        sizes(|size| size.levels.first().copied().unwrap_or(0)),
    );
    metrics.text
}
