//! Log lines on stderr, above the progress bars if there are any. The last warnings are kept for the status page.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use indicatif::{MultiProgress, ProgressDrawTarget};
use regex::Regex;
use serde::Serialize;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::field::VisitOutput;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultVisitor, Writer, debug_fn};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, fmt};

use crate::environment::{Environment, Millis};

const MAX_WARNINGS_KEPT: usize = 20;
/// This is a global because the logger that fills it is global too.
static WARNINGS: Mutex<Warnings> = Mutex::new(Warnings { count: 0, last: VecDeque::new() });

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone)]
pub struct Warnings {
    pub count: u64,
    /// The latest warnings, newest first. A repeated warning appears only once.
    pub last: VecDeque<Warning>,
}

#[derive(Clone, Serialize)]
pub struct Warning {
    time: Millis,
    text: String,
    /// The name of the typed event, if the warning is one, and the table that the event names.
    pub event: Option<String>,
    pub table: Option<String>,
}

pub fn warnings() -> Warnings {
    WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// Sets up logging, and returns the container for progress bars. `INLET_LOG` sets the level. Libraries' messages are
/// not logged, because they can contain queries and addresses.
pub fn start(format: Format, env: &Environment) -> MultiProgress {
    let bars = MultiProgress::new();
    let level = std::env::var("INLET_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    let above = bars.clone();
    let text = fmt::layer()
        .with_target(false)
        .fmt_fields(debug_fn(write_only_message))
        .with_writer(move || StderrAboveBars(above.clone()));
    if format == Format::Json {
        bars.set_draw_target(ProgressDrawTarget::hidden());
    }
    let messages = MessageLayer { format, env: env.clone() };
    let layers = tracing_subscriber::registry().with((format == Format::Text).then_some(text)).with(messages);
    // A program that embeds inlet may have set up its own logging, which then stays.
    let _ = layers.with(Targets::new().with_target("inlet", level)).try_init();
    bars
}

/// A text line leaves out the fields of a typed event (one that `events.rs` defines), because its message already says
/// the same.
fn write_only_message(writer: &mut Writer<'_>, field: &Field, value: &dyn std::fmt::Debug) -> std::fmt::Result {
    let mut visitor = DefaultVisitor::new(writer.by_ref(), true);
    if field.name() == "message" {
        visitor.record_debug(field, value);
    }
    visitor.finish()
}

/// Formats a line of the JSON log. It has `timestamp`, `level` and `message`, plus the fields in `members`.
pub fn json_line(
    time: Millis,
    level: Level,
    message: &str,
    members: impl IntoIterator<Item = (String, Value)>,
) -> String {
    let mut line = serde_json::json!({"timestamp": time.rfc3339(), "level": level.as_str(), "message": message});
    for (name, value) in members {
        line[name] = value;
    }
    format!("{line}\n")
}

/// The tracing layer that keeps the latest warnings, and writes the JSON log if that format is chosen. Every tracing
/// event has a message. A typed event also has the field `json`, which holds its name and fields as an object.
struct MessageLayer {
    format: Format,
    env: Environment,
}

impl<S: Subscriber> Layer<S> for MessageLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (time, level, mut text) = (self.env.now(), *event.metadata().level(), String::new());
        let mut members = Map::new();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| match field.name() {
            "json" => members = serde_json::from_str(&format!("{value:?}")).unwrap_or_default(),
            _ => text += &format!("{value:?}"),
        });
        let member = |name: &str| Some(members.get(name)?.as_str()?.to_owned());
        let (event, table) = (member("event"), member("table"));
        if self.format == Format::Json {
            // A closed stderr is no reason to stop a pipeline.
            let _ = io::stderr().write_all(json_line(time, level, &text, members).as_bytes());
        }
        if level == Level::WARN {
            let mut warnings = WARNINGS.lock().unwrap_or_else(PoisonError::into_inner);
            warnings.count += 1;
            warnings.last.retain(|warning| warning.text != text);
            warnings.last.push_front(Warning { time, text, event, table });
            warnings.last.truncate(MAX_WARNINGS_KEPT);
        }
    }
}

/// Writes log lines to stderr, above the progress bars.
struct StderrAboveBars(MultiProgress);

impl Write for StderrAboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A closed stderr is no reason to stop a pipeline.
        let _ = self.0.suspend(|| io::stderr().write_all(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Replaces passwords, tokens and secrets in `text` with stars. Errors need this because they can repeat a URL that the
/// user has typed in the wrong place, such as a path or an unexpected argument.
pub fn redact_passwords(text: &str) -> String {
    let hide = |text: String, (pattern, stars): (&str, &str)| match Regex::new(pattern) {
        Ok(pattern) => pattern.replace_all(&text, stars).into_owned(),
        Err(_) => text,
    };
    let in_credentials = r"(^|[\s'`])((?:\w+:/+)?[^\s:@'`]+:)(?:[^\s/]\S*)?@";
    let hidden = [(in_credentials, "$1$2***@"), (r"(?i)((?:password|token|secret)=)[^\s&']+", "$1***")]
        .into_iter()
        .fold(text.to_owned(), hide);
    // The example URLs in help texts have this placeholder, which must stay readable.
    hidden.replace("user:***@host", "user:password@host")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_are_hidden_wherever_a_url_lands() {
        for text in [
            "found 'mysql://me:s3cret@db/x'",
            "cannot read postgres:/me:s3/c@ret@db/x: no",
            "me:s3cret@db",
            "a?password=s3cret",
        ] {
            assert!(!redact_passwords(text).contains("s3") && !redact_passwords(text).contains("ret"), "{text}");
        }
        for text in ["postgres://me@db:5432/x", "Access denied for user 'me'@'host' (using password: YES)"] {
            assert_eq!(redact_passwords(text), text);
        }
    }
}
