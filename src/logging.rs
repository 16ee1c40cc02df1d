//! Log lines on stderr, above the progress bars if there are any. The last warnings are kept for the status page.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use indicatif::{MultiProgress, ProgressDrawTarget};
use regex::Regex;
use serde::Serialize;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, fmt};

use crate::environment::{Environment, Millis};

const MOST_WARNINGS_KEPT: usize = 20;
/// As global as the logger that fills it.
static WARNINGS: Mutex<Warnings> = Mutex::new(Warnings { count: 0, last: VecDeque::new() });

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone)]
pub struct Warnings {
    pub count: u64,
    /// Newest first, each text once.
    pub last: VecDeque<Warning>,
}

#[derive(Clone, Serialize)]
pub struct Warning {
    time: Millis,
    text: String,
}

pub fn warnings() -> Warnings {
    WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// `INLET_LOG` sets the level. Libraries stay silent, because their messages can hold queries and addresses.
pub fn start(format: Format, env: &Environment) -> MultiProgress {
    let bars = MultiProgress::new();
    let level = std::env::var("INLET_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    let above = bars.clone();
    let text = fmt::layer().with_target(false).with_writer(move || Above(above.clone()));
    if format == Format::Json {
        bars.set_draw_target(ProgressDrawTarget::hidden());
    }
    let messages = Messages { format, env: env.clone() };
    let layers = tracing_subscriber::registry().with((format == Format::Text).then_some(text)).with(messages);
    // A program that embeds inlet may have set up its own logging, which then stays.
    let _ = layers.with(Targets::new().with_target("inlet", level)).try_init();
    bars
}

pub fn json_line(time: Millis, level: Level, message: &str, help: Option<&str>) -> String {
    let mut line = serde_json::json!({"timestamp": time.rfc3339(), "level": level.as_str(), "message": message});
    if let Some(help) = help {
        line["help"] = help.into();
    }
    format!("{line}\n")
}

/// Keeps the warnings, and writes JSON if that is asked for. inlet's events have a message and no other field.
struct Messages {
    format: Format,
    env: Environment,
}

impl<S: Subscriber> Layer<S> for Messages {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (time, level, mut text) = (self.env.now(), *event.metadata().level(), String::new());
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| text += &format!("{value:?}"));
        if self.format == Format::Json {
            // A closed stderr is no reason to stop a pipeline.
            let _ = io::stderr().write_all(json_line(time, level, &text, None).as_bytes());
        }
        if level == Level::WARN {
            let mut warnings = WARNINGS.lock().unwrap_or_else(PoisonError::into_inner);
            warnings.count += 1;
            warnings.last.retain(|warning| warning.text != text);
            warnings.last.push_front(Warning { time, text });
            warnings.last.truncate(MOST_WARNINGS_KEPT);
        }
    }
}

struct Above(MultiProgress);

impl Write for Above {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A closed stderr is no reason to stop a pipeline.
        let _ = self.0.suspend(|| io::stderr().write_all(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A mistyped command line can put a URL where its text is repeated: as a path, or as an unexpected argument.
pub fn without_passwords(text: &str) -> String {
    let hide = |text: String, (pattern, stars): (&str, &str)| match Regex::new(pattern) {
        Ok(pattern) => pattern.replace_all(&text, stars).into_owned(),
        Err(_) => text,
    };
    let in_credentials = r"(^|[\s'`])((?:\w+:/+)?[^\s:@'`]+:)(?:[^\s/]\S*)?@";
    let hidden = [(in_credentials, "$1$2***@"), (r"(?i)((?:password|token|secret)=)[^\s&']+", "$1***")]
        .into_iter()
        .fold(text.to_owned(), hide);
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
            assert!(!without_passwords(text).contains("s3") && !without_passwords(text).contains("ret"), "{text}");
        }
        for text in ["postgres://me@db:5432/x", "Access denied for user 'me'@'host' (using password: YES)"] {
            assert_eq!(without_passwords(text), text);
        }
    }
}
