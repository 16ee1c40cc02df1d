//! Decides which of the source's schema changes reach the sink. The settings are `schema.change.behavior`, and the
//! sink's lists `include.schema.changes` and `exclude.schema.changes`.

use std::fmt::Display;

use crate::error::{Error, Result, closest_match};
use crate::settings::{Block, choice, comma_separated};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SchemaChangeMode {
    Exception,
    Evolve,
    /// Follows the changes that remove no data.
    Lenient,
    /// The default unless the pipeline's `mode` is `mirror`. Like `Lenient`, it keeps the columns that the source has
    /// dropped or renamed. Unlike `Lenient`, it keeps the rows, and the columns that the source still has, equal to the
    /// source. The rows that a truncate or a drop removes stay in a tag.
    Preserve,
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SchemaChangeKind {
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

const CHANGE_KIND_NAMES: [(&str, SchemaChangeKind); 8] = [
    ("add.column", SchemaChangeKind::AddColumn),
    ("alter.column.type", SchemaChangeKind::AlterType),
    ("create.table", SchemaChangeKind::CreateTable),
    ("drop.column", SchemaChangeKind::DropColumn),
    ("drop.table", SchemaChangeKind::DropTable),
    ("rename.column", SchemaChangeKind::RenameColumn),
    ("truncate.table", SchemaChangeKind::Truncate),
    ("alter.table.comment", SchemaChangeKind::AlterComment),
];
const CHANGE_GROUP_NAMES: [&str; 8] = ["add", "alter", "create", "drop", "rename", "table", "column", "all"];

#[derive(Clone, Debug)]
pub struct SchemaChangeBehavior {
    pub mode: SchemaChangeMode,
    excluded: Vec<SchemaChangeKind>,
}

impl SchemaChangeBehavior {
    pub const EVOLVE: Self = Self { mode: SchemaChangeMode::Evolve, excluded: Vec::new() };

    pub fn parse(pipeline: &mut Block, sink: &mut Block, mirror: bool) -> Result<Self> {
        // The sinks support every change that `evolve` can ask for, so `try_evolve` never has to skip one.
        let modes = [
            ("exception", SchemaChangeMode::Exception),
            ("evolve", SchemaChangeMode::Evolve),
            ("try_evolve", SchemaChangeMode::Evolve),
            ("lenient", SchemaChangeMode::Lenient),
            ("ignore", SchemaChangeMode::Ignore),
        ];
        let default = if mirror { SchemaChangeMode::Evolve } else { SchemaChangeMode::Preserve };
        let mode = pipeline.optional("schema.change.behavior", choice(&modes))?.unwrap_or(default);
        let included = sink.optional("include.schema.changes", parse_change_kinds)?.unwrap_or_default();
        let mut excluded = match sink.optional("exclude.schema.changes", parse_change_kinds)? {
            None if mode == SchemaChangeMode::Lenient => vec![SchemaChangeKind::DropTable, SchemaChangeKind::Truncate],
            given => given.unwrap_or_default(),
        };
        let is_left_out = |event: &SchemaChangeKind| !included.is_empty() && !included.contains(event);
        excluded.extend(
            CHANGE_KIND_NAMES
                .map(|(_, event)| event)
                .into_iter()
                .filter(|event| *event != SchemaChangeKind::CreateTable && is_left_out(event)),
        );
        Ok(Self { mode, excluded })
    }

    pub fn allows(&self, event: SchemaChangeKind) -> bool {
        !self.excluded.contains(&event)
            && (self.mode != SchemaChangeMode::Ignore || event == SchemaChangeKind::CreateTable)
    }

    pub fn with_mode(&self, mode: SchemaChangeMode) -> Self {
        Self { mode, excluded: self.excluded.clone() }
    }

    /// The behavior for a column that widens because of a value. The source's schema has not changed in that case, so
    /// neither the mode nor the sink's lists can block the widening.
    pub fn for_widening(&self) -> Self {
        let mode = if matches!(self.mode, SchemaChangeMode::Exception | SchemaChangeMode::Ignore) {
            SchemaChangeMode::Lenient
        } else {
            self.mode
        };
        Self { mode, excluded: Vec::new() }
    }

    pub fn mirrors_columns(&self) -> bool {
        self.mode == SchemaChangeMode::Evolve
            && CHANGE_KIND_NAMES.iter().all(|(tag, event)| !tag.contains("column") || self.allows(*event))
    }

    /// Whether the sink is to follow a change that has happened. `what` describes the change for the error of the mode
    /// `exception`.
    pub fn should_apply(&self, event: SchemaChangeKind, what: impl Display) -> Result<bool> {
        match self.allows(event) {
            true if self.mode == SchemaChangeMode::Exception => {
                Err(Error::data(format!("{what}, and `schema.change.behavior` is `exception`"))
                    .help("set it to `evolve`, `lenient` or `ignore`, and run the pipeline again")
                    .stops_pipeline())
            }
            is_allowed => Ok(is_allowed),
        }
    }
}

/// Lists the kinds of column change that are followed. Checkpoints store a digest of this text.
impl Display for SchemaChangeBehavior {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut followed =
            CHANGE_KIND_NAMES.iter().filter(|(tag, event)| tag.contains("column") && self.allows(*event));
        followed.try_for_each(|(tag, _)| write!(f, "{tag} "))
    }
}

fn parse_change_kinds(list: &str) -> Result<Vec<SchemaChangeKind>, String> {
    let mut events = Vec::new();
    for word in comma_separated(&list.to_ascii_lowercase().replace(';', ",")) {
        let names = || CHANGE_KIND_NAMES.iter().map(|(tag, _)| *tag).chain(CHANGE_GROUP_NAMES);
        if !names().any(|name| name == word) {
            let suggestion = closest_match(&word, names()).map(|name| format!("did you mean `{name}`?"));
            let all = || format!("they are {}", Vec::from_iter(names()).join(", "));
            return Err(format!("`{word}` is not a kind of schema change; {}", suggestion.unwrap_or_else(all)));
        }
        let named = |tag: &str| word == "all" || word == tag || tag.split('.').any(|part| part == word);
        events.extend(CHANGE_KIND_NAMES.iter().filter(|(tag, _)| named(tag)).map(|(_, event)| *event));
    }
    Ok(events)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed_changes(mode: &str, lists: &[(&str, &str)]) -> String {
        let (mut pipeline, mut sink) = (Block::new("pipeline"), Block::new("sink"));
        pipeline.set("schema.change.behavior", mode);
        lists.iter().for_each(|(list, tags)| sink.set(format!("{list}.schema.changes"), *tags));
        let behavior = SchemaChangeBehavior::parse(&mut pipeline, &mut sink, false).unwrap();
        Vec::from_iter(CHANGE_KIND_NAMES[..7].iter().filter(|(_, event)| behavior.allows(*event)).map(|(tag, _)| *tag))
            .join(" ")
    }

    #[test]
    fn the_exclude_list_overrides_the_include_list_and_the_default_of_lenient() {
        let lists = [("include", "column"), ("exclude", "drop, alter")];
        assert_eq!(allowed_changes("evolve", &lists), "add.column create.table rename.column");
        assert!(!allowed_changes("lenient", &[]).contains("truncate.table"));
        assert!(allowed_changes("lenient", &[("exclude", "")]).contains("truncate.table"));
        assert_eq!(allowed_changes("ignore", &[]), "create.table");
    }
}
