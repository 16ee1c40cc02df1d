//! Decides which of the source's schema changes reach the sink. The settings are `schema.change.behavior`, and the
//! sink's lists `include.schema.changes` and `exclude.schema.changes`.

use std::fmt::Display;

use crate::error::{Error, Result, closest};
use crate::settings::{Block, choice, comma_separated};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Exception,
    Evolve,
    /// Follows the changes that remove no data.
    Lenient,
    /// The default outside mirror mode. Like `Lenient`, it keeps the columns that the source has dropped or renamed.
    /// Unlike `Lenient`, it keeps the rows, and the columns that the source still has, equal to the source. The rows
    /// that a truncate or a drop removes stay in a tag.
    Preserve,
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    AddColumn,
    AlterType,
    CreateTable,
    DropColumn,
    DropTable,
    RenameColumn,
    Truncate,
    /// The sink's lists may name this change, but no source sends it.
    AlterComment,
}

const TAGS: [(&str, Event); 8] = [
    ("add.column", Event::AddColumn),
    ("alter.column.type", Event::AlterType),
    ("create.table", Event::CreateTable),
    ("drop.column", Event::DropColumn),
    ("drop.table", Event::DropTable),
    ("rename.column", Event::RenameColumn),
    ("truncate.table", Event::Truncate),
    ("alter.table.comment", Event::AlterComment),
];
const GROUPS: [&str; 8] = ["add", "alter", "create", "drop", "rename", "table", "column", "all"];

#[derive(Clone, Debug)]
pub struct Behavior {
    pub mode: Mode,
    excluded: Vec<Event>,
}

impl Behavior {
    pub const EVOLVE: Self = Self { mode: Mode::Evolve, excluded: Vec::new() };

    pub fn parse(pipeline: &mut Block, sink: &mut Block, mirror: bool) -> Result<Self> {
        // The sinks support every change that `evolve` can ask for, so `try_evolve` never has to skip one.
        let modes = [
            ("exception", Mode::Exception),
            ("evolve", Mode::Evolve),
            ("try_evolve", Mode::Evolve),
            ("lenient", Mode::Lenient),
            ("ignore", Mode::Ignore),
        ];
        let default = if mirror { Mode::Evolve } else { Mode::Preserve };
        let mode = pipeline.optional("schema.change.behavior", choice(&modes))?.unwrap_or(default);
        let included = sink.optional("include.schema.changes", events)?.unwrap_or_default();
        let mut excluded = match sink.optional("exclude.schema.changes", events)? {
            None if mode == Mode::Lenient => vec![Event::DropTable, Event::Truncate],
            given => given.unwrap_or_default(),
        };
        let is_left_out = |event: &Event| !included.is_empty() && !included.contains(event);
        excluded.extend(
            TAGS.map(|(_, event)| event).into_iter().filter(|event| *event != Event::CreateTable && is_left_out(event)),
        );
        Ok(Self { mode, excluded })
    }

    pub fn admits(&self, event: Event) -> bool {
        !self.excluded.contains(&event) && (self.mode != Mode::Ignore || event == Event::CreateTable)
    }

    pub fn with_mode(&self, mode: Mode) -> Self {
        Self { mode, excluded: self.excluded.clone() }
    }

    /// The behavior for a column that widens because of a value. The source's schema has not changed in that case, so
    /// neither the mode nor the sink's lists can block the widening.
    pub fn for_widening(&self) -> Self {
        let mode = if matches!(self.mode, Mode::Exception | Mode::Ignore) { Mode::Lenient } else { self.mode };
        Self { mode, excluded: Vec::new() }
    }

    pub fn mirrors_columns(&self) -> bool {
        self.mode == Mode::Evolve && TAGS.iter().all(|(tag, event)| !tag.contains("column") || self.admits(*event))
    }

    /// Whether the sink is to follow a change that has happened. `what` describes the change for the error of the mode
    /// `exception`.
    pub fn follows(&self, event: Event, what: impl Display) -> Result<bool> {
        match self.admits(event) {
            true if self.mode == Mode::Exception => {
                Err(Error::data(format!("{what}, and `schema.change.behavior` is `exception`"))
                    .help("set it to `evolve`, `lenient` or `ignore`, and run the pipeline again"))
            }
            admitted => Ok(admitted),
        }
    }
}

/// Lists the kinds of column change that are followed. Checkpoints store a digest of this text.
impl Display for Behavior {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut followed = TAGS.iter().filter(|(tag, event)| tag.contains("column") && self.admits(*event));
        followed.try_for_each(|(tag, _)| write!(f, "{tag} "))
    }
}

fn events(list: &str) -> Result<Vec<Event>, String> {
    let mut events = Vec::new();
    for word in comma_separated(&list.to_ascii_lowercase().replace(';', ",")) {
        let names = || TAGS.iter().map(|(tag, _)| *tag).chain(GROUPS);
        if !names().any(|name| name == word) {
            let suggestion = closest(&word, names()).map(|name| format!("did you mean `{name}`?"));
            let all = || format!("they are {}", Vec::from_iter(names()).join(", "));
            return Err(format!("`{word}` is not a kind of schema change; {}", suggestion.unwrap_or_else(all)));
        }
        let named = |tag: &str| word == "all" || word == tag || tag.split('.').any(|part| part == word);
        events.extend(TAGS.iter().filter(|(tag, _)| named(tag)).map(|(_, event)| *event));
    }
    Ok(events)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(mode: &str, lists: &[(&str, &str)]) -> String {
        let (mut pipeline, mut sink) = (Block::new("pipeline"), Block::new("sink"));
        pipeline.set("schema.change.behavior", mode);
        lists.iter().for_each(|(list, tags)| sink.set(format!("{list}.schema.changes"), *tags));
        let behavior = Behavior::parse(&mut pipeline, &mut sink, false).unwrap();
        Vec::from_iter(TAGS[..7].iter().filter(|(_, event)| behavior.admits(*event)).map(|(tag, _)| *tag)).join(" ")
    }

    #[test]
    fn the_exclude_list_overrides_the_include_list_and_the_default_of_lenient() {
        let lists = [("include", "column"), ("exclude", "drop, alter")];
        assert_eq!(admitted("evolve", &lists), "add.column create.table rename.column");
        assert!(!admitted("lenient", &[]).contains("truncate.table"));
        assert!(admitted("lenient", &[("exclude", "")]).contains("truncate.table"));
        assert_eq!(admitted("ignore", &[]), "create.table");
    }
}
