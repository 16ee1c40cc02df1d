//! The log of an `inlet` process, parsed from its JSON format. Tests assert on typed events, so rewording a message
//! cannot make an assertion pass or fail.

#[expect(dead_code, reason = "tests read events, and never emit them")]
#[path = "../../../src/events.rs"]
mod events;

use std::fmt::{self, Display};

pub use events::InternalEvent as Event;
use serde_json::Value;

/// The environment variables that make a process write the log that [`Log::parse`] reads. Some events are logged only
/// at debug level.
pub const LOG_SETTINGS: [(&str, &str); 2] = [("INLET_LOG_FORMAT", "json"), ("INLET_LOG", "debug")];

pub struct Log {
    lines: Vec<Line>,
}

struct Line {
    raw: String,
    /// Null for a line that the logger did not write, such as a panic's.
    json: Value,
    event: Option<Event>,
}

/// Whether the table part of `table`, which has the form `database.table`, equals `name`.
fn is_named(table: &str, name: &str) -> bool {
    table.split_once('.').unwrap().1 == name
}

impl Log {
    /// Parses a process's stderr. An incomplete last line is skipped, because the process may still be writing it.
    pub fn parse(stderr: &str) -> Self {
        let line = |raw: &str| {
            let json: Value = serde_json::from_str(raw).unwrap_or_default();
            let event = json.get("event").map(|_| serde_json::from_value(json.clone()).unwrap());
            Line { raw: raw.to_owned(), json, event }
        };
        Self { lines: stderr.split_inclusive('\n').filter_map(|raw| raw.strip_suffix('\n')).map(line).collect() }
    }

    pub fn append(&mut self, later: Self) {
        self.lines.extend(later.lines);
    }

    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.lines.iter().filter_map(|line| line.event.as_ref())
    }

    pub fn has(&self, is_wanted: impl Fn(&Event) -> bool) -> bool {
        self.events().any(is_wanted)
    }

    pub fn retried(&self) -> bool {
        self.has(|event| matches!(event, Event::Retrying { .. }))
    }

    /// Whether the process needed a table copied again, or went back to a checkpoint.
    pub fn repeated_work(&self) -> bool {
        self.recopied_any() || self.retried() || self.has(|event| matches!(event, Event::GroupOvertook { .. }))
    }

    /// Whether the process began a first copy, or began or deferred a recopy.
    pub fn began_any_copy(&self) -> bool {
        self.recopied_any() || self.has(|event| matches!(event, Event::CopyStarted { .. }))
    }

    /// Whether the process began a copy, or finished one that an earlier process had begun.
    pub fn copied_any(&self) -> bool {
        self.began_any_copy() || self.has(|event| matches!(event, Event::CopyFinished { .. }))
    }

    /// How many copies of the named table the process began, counting both first copies and recopies.
    pub fn copies_of(&self, name: &str) -> usize {
        let is_first = |event: &&Event| matches!(event, Event::CopyStarted { table } if is_named(table, name));
        self.events().filter(is_first).count() + self.recopies_of(name)
    }

    /// How many recopies of the named table the process began.
    pub fn recopies_of(&self, name: &str) -> usize {
        self.events()
            .filter(|event| matches!(event, Event::RecopyStarted { table, .. } if is_named(table, name)))
            .count()
    }

    /// The table of each recopy that began or was deferred.
    fn needed_recopies(&self) -> impl Iterator<Item = &str> {
        self.events().filter_map(|event| match event {
            Event::RecopyStarted { table, .. } | Event::RecopyDeferred { table, .. } => Some(table.as_str()),
            _ => None,
        })
    }

    pub fn recopied_any(&self) -> bool {
        self.needed_recopies().next().is_some()
    }

    /// How many times the process began or deferred a recopy of the named table.
    pub fn needed_recopies_of(&self, name: &str) -> usize {
        self.needed_recopies().filter(|table| is_named(table, name)).count()
    }

    pub fn has_diverged(&self, name: &str) -> bool {
        self.has(|event| matches!(event, Event::TableDiverged { table, .. } if is_named(table, name)))
    }

    fn warnings(&self) -> impl Iterator<Item = &str> {
        self.lines.iter().filter(|line| line.json["level"] == "WARN").filter_map(|line| line.json["message"].as_str())
    }

    pub fn warned(&self) -> bool {
        self.warnings().next().is_some()
    }

    /// Whether a warning contains `text`. This is for tests of a warning's wording.
    pub fn warned_about(&self, text: &str) -> bool {
        self.warnings().any(|warning| warning.contains(text))
    }

    /// Whether a name or a value that the test has supplied, such as a secret, appears anywhere in the log.
    pub fn mentions(&self, value: &str) -> bool {
        self.to_string().contains(value)
    }
}

/// Prints a fatal error as the text log format does, so that `Outcome::assert_failure` works with both formats.
impl Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Line { raw, json, event } in &self.lines {
            match (json["level"].as_str(), json["message"].as_str(), event) {
                (Some("ERROR"), Some(message), _) => writeln!(f, "error: {message}")?,
                (Some(level), Some(message), Some(event)) => writeln!(f, "{level} {message} [{event:?}]")?,
                (Some(level), Some(message), None) => writeln!(f, "{level} {message}")?,
                _ => writeln!(f, "{raw}")?,
            }
            if let Some(help) = json["help"].as_str() {
                writeln!(f, "  help: {help}")?;
            }
        }
        Ok(())
    }
}

/// inlet copies a table again when it finds that the table has diverged. That would hide the bug from a comparison of
/// rows, so tests check the log as well.
#[track_caller]
pub fn assert_never_diverged(log: &Log) {
    assert!(!log.has(|event| matches!(event, Event::TableDiverged { .. })), "{log}");
}
