//! The status page, metrics and probes of a running pipeline. They are served from memory, so they work while the lake
//! or the source is down.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use serde::Serialize;

use super::metrics;
use crate::connector::{CopyStage, OutsideCatalogs, TableState};
use crate::environment::{Environment, Millis};
use crate::logging::{self, Warning};
use crate::pipeline::journal::Heartbeat;
use crate::pipeline::{Activity, ProcessMetrics, Progress, Report, Sample};
use crate::status::Pipeline;

const PAGE_SECURITY_POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:";
const PAGE_FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html", include_str!("page/index.html")),
    ("/page/style.css", "text/css", include_str!("page/style.css")),
    ("/page/main.js", "text/javascript", include_str!("page/main.js")),
    ("/page/parts.js", "text/javascript", include_str!("page/parts.js")),
    ("/page/chart.js", "text/javascript", include_str!("page/chart.js")),
    ("/page/copies.js", "text/javascript", include_str!("page/copies.js")),
    ("/page/patch.js", "text/javascript", include_str!("page/patch.js")),
    ("/page/problems.js", "text/javascript", include_str!("page/problems.js")),
    ("/page/tables.js", "text/javascript", include_str!("page/tables.js")),
];

pub struct Monitor {
    pub name: String,
    /// Descriptions of the source and the sink, without passwords.
    pub source: String,
    pub sink: String,
    pub progress: Progress,
    pub catalogs: Option<Arc<dyn OutsideCatalogs>>,
    pub env: Environment,
}

#[derive(Serialize)]
struct StatusPageData {
    name: String,
    source: String,
    sink: String,
    version: &'static str,
    now: Millis,
    activity: Activity,
    trouble: Option<String>,
    /// The time of the last checkpoint, whether or not it had anything to write.
    checked: Option<Millis>,
    samples: Vec<Sample>,
    copies: Vec<CopyInProgress>,
    finished_copies: u64,
    rows_of_finished_copies: u64,
    /// The last warnings in the log, except for those whose cause is known to be resolved.
    logged_warnings: Vec<Warning>,
    /// `None` until the pipeline has started.
    pipeline: Option<Pipeline>,
}

#[derive(Serialize)]
struct CopyInProgress {
    /// The table's name at the source, which may differ from that in the lake.
    name: String,
    rows: u64,
    estimated_rows: Option<u64>,
    stage: CopyStage,
    waiting_for: Option<String>,
}

impl Monitor {
    /// Returns the routes that need the token, and then those that are open because they hold no data.
    pub(super) fn routes(self) -> (Router, Router) {
        let monitor = Arc::new(self);
        let guarded = Router::new().route("/status.json", get(status_page_data)).route("/metrics", get(scrape_metrics));
        let mut open = Router::new().route("/healthz", get(async || "alive\n")).route("/readyz", get(readiness));
        for (path, kind, text) in PAGE_FILES {
            let headers = [
                (CONTENT_SECURITY_POLICY, PAGE_SECURITY_POLICY),
                (X_CONTENT_TYPE_OPTIONS, "nosniff"),
                (CACHE_CONTROL, "no-cache"),
            ];
            open = open
                .route(path, get(async move || (headers, [(CONTENT_TYPE, format!("{kind}; charset=utf-8"))], text)));
        }
        (guarded.with_state(monitor.clone()), open.with_state(monitor))
    }

    /// Returns what the process knows now. The status is `None` until the pipeline has started.
    fn observe(&self) -> (ProcessMetrics, Report, Heartbeat, Option<Pipeline>) {
        let (process, report) = (self.progress.metrics(), self.progress.report().unwrap_or_default());
        let published = process.last_published.as_deref();
        let writer = published.map_or("", |(record, _)| record.writer.as_str());
        let heartbeat = self.progress.heartbeat("", writer, self.env.now());
        let pipeline = published.map(|(record, set)| {
            let catalogs = self.catalogs.as_ref().map(|catalogs| catalogs.states()).unwrap_or_default();
            Pipeline::new(&self.name, record, Some(set), &report, std::slice::from_ref(&heartbeat), heartbeat.time)
                .with_catalogs(catalogs, heartbeat.time)
        });
        (process, report, heartbeat, pipeline)
    }
}

async fn status_page_data(State(monitor): State<Arc<Monitor>>) -> Json<StatusPageData> {
    let (process, report, heartbeat, pipeline) = monitor.observe();
    let mut logged_warnings = Vec::from(logging::warnings().last);
    logged_warnings.retain(|warning| !is_resolved(warning, process.activity, pipeline.as_ref()));
    Json(StatusPageData {
        name: monitor.name.clone(),
        source: monitor.source.clone(),
        sink: monitor.sink.clone(),
        version: env!("CARGO_PKG_VERSION"),
        now: heartbeat.time,
        pipeline,
        activity: process.activity,
        checked: process.last_checkpoint.map(|(time, _)| time),
        trouble: process.error,
        samples: process.samples.into(),
        copies: copies_in_progress(&report, &heartbeat),
        finished_copies: process.finished_copies,
        rows_of_finished_copies: process.rows_of_finished_copies,
        logged_warnings,
    })
}

fn copies_in_progress(report: &Report, heartbeat: &Heartbeat) -> Vec<CopyInProgress> {
    let copies = report.copies.iter().map(|(name, copy)| {
        let stage = heartbeat.copy_stages.get(name).copied().unwrap_or(CopyStage::Queued);
        let wait = heartbeat.waiting.get(name).map(|wait| wait.reason.as_str());
        let waiting_for = wait.or(stage.waiting_for()).map(String::from);
        CopyInProgress { name: name.clone(), rows: copy.rows, estimated_rows: copy.expected_rows(), stage, waiting_for }
    });
    copies.collect()
}

/// Whether the cause of a logged warning is known to be resolved. A failed connection is resolved once the pipeline
/// runs again. A warning about a table is resolved once that table is current or gone.
fn is_resolved(warning: &Warning, activity: Activity, pipeline: Option<&Pipeline>) -> bool {
    let Some((name, pipeline)) = warning.table.as_ref().zip(pipeline) else {
        return match warning.event.as_deref() {
            Some("retrying") => activity == Activity::Running,
            Some("catalog_unreachable") => {
                pipeline.iter().flat_map(|pipeline| &pipeline.catalogs).all(|catalog| catalog.error.is_none())
            }
            _ => false,
        };
    };
    let table = pipeline.tables.iter().find(|table| table.name == *name || table.source_names.contains(name));
    table.is_none_or(|table| matches!(table.state, TableState::Current | TableState::Dropped))
}

async fn scrape_metrics(State(monitor): State<Arc<Monitor>>) -> impl IntoResponse {
    let (process, report, heartbeat, pipeline) = monitor.observe();
    let warnings = logging::warnings().count;
    let text = metrics::render(&monitor.name, &process, &report, pipeline.as_ref(), warnings, heartbeat.time);
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn readiness(State(monitor): State<Arc<Monitor>>) -> (StatusCode, &'static str) {
    match monitor.progress.metrics().activity {
        Activity::Running => (StatusCode::OK, "ready\n"),
        Activity::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "retrying\n"),
    }
}
