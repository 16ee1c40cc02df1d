//! Shows the progress of a running pipeline. A terminal gets progress bars and a live status line. Otherwise a log line
//! is written periodically.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::{Instant, sleep};

use crate::environment::Environment;
use crate::pipeline::{Progress, Report};

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// More bars would not fit on a screen. A table that is waiting gets its bar when its copy starts.
const MAX_BARS: usize = 12;

pub async fn show(progress: &Progress, terminal: &MultiProgress, env: &Environment) -> Infallible {
    let mut screen = (!terminal.is_hidden()).then(|| Screen::new(terminal));
    let mut rate = Rate::default();
    loop {
        if let Some(report) = progress.report() {
            let per_second = rate.update(report.changes);
            let lag = lag_text(report.data_age.lag_ms(env.now()));
            let following = format!("following: {} changes/s, lag {lag}", HumanCount(per_second));
            match &mut screen {
                Some(screen) => screen.draw(&report, following),
                None => log(&report, (per_second > 0).then_some(following)),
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
    match lag_ms {
        None => "unknown".into(),
        Some(lag @ ..120_000) => format!("{:.1} s", lag as f64 / 1000.0),
        Some(lag) => humantime::format_duration(Duration::from_secs(lag / 1000)).to_string(),
    }
}

/// Says how far a copy has come.
pub fn copied_text(rows: u64, expected: Option<u64>) -> String {
    expected.map_or_else(|| format!("{rows} rows so far"), |all| format!("{rows} of about {all} rows"))
}

fn log(report: &Report, following: Option<String>) {
    for (table, copy) in report.copies.iter().filter(|(_, copy)| copy.rows > 0) {
        tracing::info!("copying {table}: {}", copied_text(copy.rows, copy.expected_rows()));
    }
    if let Some(following) = following {
        tracing::info!("{following}");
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

    fn draw(&mut self, report: &Report, following: String) {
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
                bar.set_length(copy.expected_rows().unwrap_or(copy.rows));
                bar.set_position(copy.rows);
            }
        }
        self.status_line.set_message(match report.copies.len() {
            0 => following,
            left => format!("tables left to copy: {left}"),
        });
        self.status_line.tick();
    }
}
