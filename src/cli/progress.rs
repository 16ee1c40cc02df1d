//! Shows the progress of a running pipeline. A terminal gets progress bars and a live status line. Otherwise a log line
//! is written periodically.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::{Instant, sleep};

use crate::pipeline::{Progress, Report};

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// More bars would not fit on a screen. A table that is waiting gets its bar when its copy starts.
const MAX_BARS: usize = 12;

pub async fn show(progress: &Progress, terminal: &MultiProgress) -> Infallible {
    let mut screen = (!terminal.is_hidden()).then(|| Screen::new(terminal));
    let mut rate = Rate::default();
    loop {
        if let Some(report) = progress.report() {
            let per_second = rate.update(report.changes);
            match &mut screen {
                Some(screen) => screen.draw(&report, per_second),
                None => log(&report, per_second),
            }
        }
        sleep(if screen.is_some() { REDRAW_INTERVAL } else { LOG_INTERVAL }).await;
    }
}

#[derive(Default)]
struct Rate {
    last_sample: Option<(Instant, u64)>,
    per_second: u64,
}

impl Rate {
    fn update(&mut self, total: u64) -> u64 {
        let (then, before) = *self.last_sample.get_or_insert((Instant::now(), total));
        if then.elapsed() >= Duration::from_secs(1) {
            self.per_second = (total.saturating_sub(before) as f64 / then.elapsed().as_secs_f64()).ceil() as u64;
            self.last_sample = Some((Instant::now(), total));
        }
        self.per_second
    }
}

pub fn lag_text(lag_ms: Option<u64>) -> String {
    lag_ms.map_or("unknown".into(), |lag| format!("{:.1} s", lag as f64 / 1000.0))
}

fn streaming_status(report: &Report, per_second: u64) -> String {
    format!("following: {} changes/s, lag {}", HumanCount(per_second), lag_text(report.lag_ms))
}

fn log(report: &Report, per_second: u64) {
    for (table, copy) in report.copies.iter().filter(|(_, copy)| copy.rows > 0) {
        tracing::info!("copying {table}: {} of about {} rows", copy.rows, copy.estimated_rows.max(copy.rows));
    }
    if per_second > 0 {
        tracing::info!("{}", streaming_status(report, per_second));
    }
}

struct Screen<'a> {
    terminal: &'a MultiProgress,
    bars: BTreeMap<String, ProgressBar>,
    status_line: ProgressBar,
}

fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let rate = |state: &indicatif::ProgressState, out: &mut dyn std::fmt::Write| {
        write!(out, "{}", HumanCount(state.per_sec() as u64)).unwrap_or_default();
    };
    ProgressBar::hidden()
        .with_style(style.with_key("rate", rate).progress_chars("=> "))
        .with_finish(ProgressFinish::AndClear)
}

impl<'a> Screen<'a> {
    fn new(terminal: &'a MultiProgress) -> Self {
        Self { terminal, bars: BTreeMap::new(), status_line: terminal.add(bar("{spinner} {msg}")) }
    }

    fn draw(&mut self, report: &Report, per_second: u64) {
        self.bars.retain(|table, _| report.copies.contains_key(table));
        for (table, copy) in report.copies.iter().filter(|(_, copy)| copy.rows > 0) {
            if self.bars.len() < MAX_BARS && !self.bars.contains_key(table) {
                let new = bar("{prefix:24!} [{wide_bar}] {human_pos} rows, {rate} rows/s, {eta} left");
                self.bars.insert(
                    table.clone(),
                    self.terminal.insert_before(&self.status_line, new.with_prefix(table.clone())),
                );
            }
            if let Some(bar) = self.bars.get(table) {
                bar.set_length(copy.estimated_rows.max(copy.rows));
                bar.set_position(copy.rows);
            }
        }
        self.status_line.set_message(match report.copies.len() {
            0 => streaming_status(report, per_second),
            left => format!("tables left to copy: {left}"),
        });
        self.status_line.tick();
    }
}
