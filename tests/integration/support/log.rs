//! The log of an `inlet` process, read from its JSON format. Tests learn what happened from its typed events, so a new
//! wording cannot make an assertion pass or fail.

#[expect(dead_code, reason = "tests read events, and never emit them")]
#[path = "../../../src/events.rs"]
mod events;

use std::fmt::{self, Display};

pub use events::InternalEvent as Event;
use serde_json::Value;

/// The variables that make a process write the log that [`Log::parse`] reads. Some events are logged only at this level.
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

/// Whether `table`, which is like `database.table`, has this name within its database.
fn is_named(table: &str, name: &str) -> bool {
    table.split_once('.').unwrap().1 == name
}

impl Log {
    /// A running process may be in the middle of its last line, which is then left out.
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

    /// Whether the process began a first copy, or needed a later one.
    pub fn began_any_copy(&self) -> bool {
        self.recopied_any() || self.has(|event| matches!(event, Event::CopyStarted { .. }))
    }

    /// Whether the process began a copy, or finished one that an earlier process had begun.
    pub fn copied_any(&self) -> bool {
        self.began_any_copy() || self.has(|event| matches!(event, Event::CopyFinished { .. }))
    }

    /// How many copies of the table with this name the process began, first or later ones.
    pub fn copies_of(&self, name: &str) -> usize {
        let is_first = |event: &&Event| matches!(event, Event::CopyStarted { table } if is_named(table, name));
        self.events().filter(is_first).count() + self.recopies_of(name)
    }

    /// How many later copies of the table with this name the process began.
    pub fn recopies_of(&self, name: &str) -> usize {
        self.events()
            .filter(|event| matches!(event, Event::RecopyStarted { table, .. } if is_named(table, name)))
            .count()
    }

    /// The reason of each later copy that began or was deferred.
    pub fn recopy_reasons(&self) -> impl Iterator<Item = &str> {
        self.events().filter_map(|event| match event {
            Event::RecopyStarted { reason, .. } | Event::RecopyDeferred { reason, .. } => Some(reason.as_str()),
            _ => None,
        })
    }

    pub fn recopied_any(&self) -> bool {
        self.recopy_reasons().next().is_some()
    }

    /// Whether a table was copied again, and the user was given a reason with this text. Assert only that it is true.
    pub fn recopied_because(&self, text: &str) -> bool {
        self.recopy_reasons().any(|reason| reason.contains(text))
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

    /// For tests of what a warning tells the user.
    pub fn warned_of(&self, text: &str) -> bool {
        self.warnings().any(|warning| warning.contains(text))
    }

    /// Whether a name or a value of the test's own, such as a secret, appears anywhere.
    pub fn mentions(&self, value: &str) -> bool {
        self.to_string().contains(value)
    }
}

/// Spells the error that ends a run as the text format does, so that `Outcome::failed` reads both formats.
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

/// A lake that turns out wrong is mended by a new copy, which would hide the fault from a comparison.
#[track_caller]
pub fn assert_never_diverged(log: &Log) {
    assert!(!log.has(|event| matches!(event, Event::TableDiverged { .. })), "{log}");
}
