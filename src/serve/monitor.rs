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
use crate::environment::{Environment, Millis};
use crate::logging::{self, Warning};
use crate::pipeline::{Activity, ProcessMetrics, Progress, Report, Sample};
use crate::status::Pipeline;

const PAGE_SECURITY_POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:";
const PAGE_FILES: [(&str, &str, &str); 5] = [
    ("/", "text/html", include_str!("page/index.html")),
    ("/page/style.css", "text/css", include_str!("page/style.css")),
    ("/page/main.js", "text/javascript", include_str!("page/main.js")),
    ("/page/parts.js", "text/javascript", include_str!("page/parts.js")),
    ("/page/chart.js", "text/javascript", include_str!("page/chart.js")),
];

pub struct Monitor {
    pub name: String,
    /// Descriptions of the source and the sink, without passwords.
    pub source: String,
    pub sink: String,
    pub progress: Progress,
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
    /// The progress of the source's tables, whose names may differ from those in the lake.
    report: Report,
    logged_warnings: Vec<Warning>,
    /// `None` until the pipeline has started.
    pipeline: Option<Pipeline>,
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

    fn status(&self, process: &ProcessMetrics, report: &Report) -> Option<Pipeline> {
        let ((record, snapshots), now) = (process.last_published.as_deref()?, self.env.now());
        Some(Pipeline::new(
            &self.name,
            record,
            Some(snapshots),
            report,
            &[self.progress.heartbeat("", &record.writer, now)],
            now,
        ))
    }
}

async fn status_page_data(State(monitor): State<Arc<Monitor>>) -> Json<StatusPageData> {
    let (process, report) = (monitor.progress.metrics(), monitor.progress.report().unwrap_or_default());
    Json(StatusPageData {
        name: monitor.name.clone(),
        source: monitor.source.clone(),
        sink: monitor.sink.clone(),
        version: env!("CARGO_PKG_VERSION"),
        now: monitor.env.now(),
        pipeline: monitor.status(&process, &report),
        activity: process.activity,
        checked: process.last_checkpoint.map(|(time, _)| time),
        trouble: process.error,
        samples: process.samples.into(),
        report,
        logged_warnings: logging::warnings().last.into(),
    })
}

async fn scrape_metrics(State(monitor): State<Arc<Monitor>>) -> impl IntoResponse {
    let (process, report) = (monitor.progress.metrics(), monitor.progress.report().unwrap_or_default());
    let text = metrics::render(&monitor.name, &process, &report, logging::warnings().count);
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn readiness(State(monitor): State<Arc<Monitor>>) -> (StatusCode, &'static str) {
    match monitor.progress.metrics().activity {
        Activity::Running => (StatusCode::OK, "ready\n"),
        Activity::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "retrying\n"),
    }
}
