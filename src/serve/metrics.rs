//! Renders a pipeline's metrics in Prometheus's text format. A metric whose value is unknown is left out.

use crate::connector::TableState;
use crate::environment::Millis;
use crate::events;
use crate::pipeline::{Activity, ProcessMetrics, Report};
use crate::status::{Catalog, Pipeline, Table};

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

pub fn render(
    name: &str,
    process: &ProcessMetrics,
    report: &Report,
    status: Option<&Pipeline>,
    warnings: u64,
    now: Millis,
) -> String {
    let mut metrics = MetricsText { pipeline: escape_label_value(name), text: String::new() };
    add_process_metrics(&mut metrics, process, warnings);
    add_report_metrics(&mut metrics, report, now);
    let tables = status.iter().flat_map(|pipeline| &pipeline.tables);
    add_table_metrics(&mut metrics, &Vec::from_iter(tables.filter(|table| table.state != TableState::Dropped)));
    add_catalog_metrics(&mut metrics, status.map(|pipeline| pipeline.catalogs.as_slice()).unwrap_or_default());
    metrics.text
}

fn add_process_metrics(metrics: &mut MetricsText, process: &ProcessMetrics, warnings: u64) {
    let version = [(label("version", env!("CARGO_PKG_VERSION")), 1.0)];
    metrics.add_family("build_info", "This metric is always 1, and its label has the release of inlet.", version);
    let is_ready = process.activity == Activity::Running;
    for (name, help, value) in [
        ("ready", "This metric is 1 while the process follows its source, and 0 otherwise.", u64::from(is_ready)),
        ("changes_total", "The process has read this many row changes from the source's log.", process.changes),
        ("copied_rows_total", "The process has copied this many rows from the source's tables.", process.copied_rows),
        (
            "checkpoints_total",
            "The process has taken this many checkpoints, including those that had nothing to write.",
            process.checkpoints,
        ),
        (
            "retries_total",
            "The process has gone back to its last checkpoint this many times because a connection failed.",
            process.retries,
        ),
        ("warnings_total", "The process has logged this many warnings.", warnings),
    ] {
        metrics.add_single(name, help, Some(value as f64));
    }
    let events = events::counts().into_iter().map(|(name, count)| (label("event", name), count as f64));
    metrics.add_family("events_total", "The event has happened this many times in the process.", events);
    let (time, duration) = process.last_checkpoint.unzip();
    metrics.add_single(
        "last_checkpoint_timestamp_seconds",
        "The last checkpoint ended at this Unix time.",
        time.map(unix_seconds),
    );
    metrics.add_single(
        "last_checkpoint_duration_seconds",
        "The last checkpoint took this many seconds.",
        duration.map(|duration| duration.as_secs_f64()),
    );
    metrics.add_single(
        "group_coordination_seconds_total",
        "The process has spent this many seconds on coordination with the other members of its consumer group.",
        process.group_coordination.map(|duration| duration.as_secs_f64()),
    );
}

fn add_report_metrics(metrics: &mut MetricsText, report: &Report, now: Millis) {
    metrics.add_single(
        "lag_seconds",
        "Readers see every change that the source committed more than this many seconds ago.",
        report.data_age.lag_ms(now).map(seconds),
    );
    metrics.add_single(
        "held_log_bytes",
        "The source keeps this many bytes of its log for the pipeline.",
        report.held_log_bytes.map(|bytes| bytes as f64),
    );
    metrics.add_single(
        "dead_letters_total",
        "The pipeline has diverted this many bad messages and rows, over all runs.",
        Some(report.dead_letters as f64),
    );
    metrics.add_single(
        "inserts_only_tables",
        "The pipeline polls this many tables for which `inlet status` gives a remedy.",
        Some(report.polled_tables.len() as f64),
    );
    metrics.add_family(
        "nulled_values_total",
        "This many values of the column became NULL because no lake type holds them, over all runs.",
        report.nulled_values.iter().map(|(column, count)| (label("column", column), *count as f64)),
    );
    let copies = report.copies.iter().map(|(table, copy)| (label("table", table), copy));
    metrics.add_family(
        "copy_rows",
        "The unfinished copy of the table has read this many rows.",
        copies.clone().map(|(table, copy)| (table, copy.rows as f64)),
    );
    metrics.add_family(
        "copy_estimated_rows",
        "The unfinished copy of the table is expected to read this many rows in all.",
        copies.filter_map(|(table, copy)| Some((table, copy.expected_rows()? as f64))),
    );
}

fn add_table_metrics(metrics: &mut MetricsText, tables: &[&Table]) {
    for (name, help, state) in [
        ("failed_tables", "This many tables have failed, and are set aside.", TableState::Failed),
        ("skipped_tables", "This many tables are skipped, because they cannot be mirrored.", TableState::Skipped),
    ] {
        metrics.add_single(name, help, Some(tables.iter().filter(|table| table.state == state).count() as f64));
    }
    metrics.add_family(
        "table_state",
        "This metric is always 1, and its label has the state that the table is in.",
        tables.iter().map(|table| (label("table", &table.name) + &label("state", table.state.name()), 1.0)),
    );
    let mut add = |name: &str, help: &str, measure: fn(&Table) -> Option<f64>| {
        let values = tables.iter().filter_map(|table| Some((label("table", &table.name), measure(table)?)));
        metrics.add_family(name, help, values);
    };
    add("table_current", "This metric is 1 while the table is at the last checkpoint, and 0 otherwise.", |table| {
        (table.state != TableState::Skipped).then_some(f64::from(table.state == TableState::Current))
    });
    add(
        "table_lag_seconds",
        "Readers of the table see every change that the source committed more than this many seconds ago.",
        |table| table.lag_ms.map(seconds),
    );
    add(
        "table_last_change_timestamp_seconds",
        "A checkpoint last changed the table's rows at this Unix time.",
        |table| table.last_changed_time.map(unix_seconds),
    );
    add("table_rows", "The table has this many rows, including old versions that await compaction.", |table| {
        Some(table.size.as_ref()?.rows as f64)
    });
    add("table_bytes", "The table's data files have this many bytes.", |table| Some(table.size.as_ref()?.bytes as f64));
    add("table_files", "The table has this many data files.", |table| Some(table.size.as_ref()?.files as f64));
    add("table_level_0_files", "The table has this many data files on level 0, which await compaction.", |table| {
        Some(table.size.as_ref()?.levels.first().copied().unwrap_or(0) as f64)
    });
}

fn add_catalog_metrics(metrics: &mut MetricsText, catalogs: &[Catalog]) {
    let mut add = |name: &str, help: &str, measure: fn(&Catalog) -> f64| {
        metrics.add_family(
            name,
            help,
            catalogs.iter().map(|catalog| (label("catalog", &catalog.name), measure(catalog))),
        );
    };
    add(
        "catalog_lag_seconds",
        "The catalog has every change that the lake got more than this many seconds ago.",
        |catalog| seconds(catalog.lag_ms),
    );
    add("catalog_reachable", "This metric is 0 while the catalog cannot be reached, and 1 otherwise.", |catalog| {
        f64::from(catalog.error.is_none())
    });
    add("catalog_tables_behind", "The catalog's entries of this many tables are missing or behind.", |catalog| {
        catalog.tables_behind as f64
    });
    add("catalog_tables_refused", "The catalog answers, but refuses this many tables.", |catalog| {
        catalog.refused_tables.len() as f64
    });
}

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}

fn unix_seconds(time: Millis) -> f64 {
    time.0 as f64 / 1000.0
}
