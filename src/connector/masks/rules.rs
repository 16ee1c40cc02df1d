//! The user's rules for hiding columns: three lists of globs, and the transforms' projections.

use std::collections::BTreeSet;

use globset::{Glob, GlobBuilder, GlobMatcher};

use super::table_mask::{HiddenColumn, RuleMatch, Treatment};
use crate::changelog::TableId;
use crate::connector::selection::split_outside_brackets;
use crate::connector::{Patterns, TableNaming};
use crate::error::{Error, Result};
use crate::settings::{Block, Secret, Setting};

pub(super) fn glob_ignoring_case(text: &str) -> Result<Glob, globset::Error> {
    GlobBuilder::new(text).backslash_escape(true).case_insensitive(true).build()
}

/// A glob of the form `column`, `table.column` or `database.table.column`. For messages and documents, the names of
/// nested fields may follow.
#[derive(Clone)]
pub(super) struct ColumnGlob {
    pub text: String,
    pub table: Vec<GlobMatcher>,
    pub column: GlobMatcher,
}

impl ColumnGlob {
    fn parse_list(list: &str) -> Result<Vec<Self>, String> {
        split_outside_brackets(list, ',').into_iter().map(|text| Self::parse(text.trim())).collect()
    }

    fn parse(text: &str) -> Result<Self, String> {
        let compile = |part: &&str| Ok(glob_ignoring_case(part).map_err(|error| error.to_string())?.compile_matcher());
        let parts = split_outside_brackets(text, '.');
        match parts.split_last().filter(|_| !parts.contains(&"")) {
            Some((column, table)) => {
                let table = table.iter().map(compile).collect::<Result<_, String>>()?;
                Ok(Self { text: text.to_owned(), table, column: compile(column)? })
            }
            None => Err(format!("`{text}` is not like password, users.ssn or public.users.*_token")),
        }
    }

    pub fn matches_table(&self, id: &TableId) -> bool {
        self.table.len() <= 2 && is_match(&self.table, id)
    }

    /// The paths of nested fields that this glob can mean in the table. In `users`, `users.profile.ssn` means
    /// `profile.ssn`.
    pub fn nested_paths_in(&self, id: &TableId) -> impl Iterator<Item = &str> {
        let lengths = (1..self.table.len().min(3)).filter(|length| is_match(&self.table[..*length], id));
        lengths.map(|length| &self.text[self.table[..length].iter().map(|part| part.glob().glob().len() + 1).sum()..])
    }

    /// Whether the glob matches the column. The glob also matches the text of its own last part, because a mask stores
    /// that text as the name for fields that have not appeared yet.
    pub fn matches(&self, id: &TableId, column: &str) -> bool {
        (self.matches_table(id) && (self.column.is_match(column) || self.column_text() == column))
            || self.nested_paths_in(id).any(|path| path.eq_ignore_ascii_case(column))
    }

    pub fn column_text(&self) -> &str {
        self.column.glob().glob()
    }
}

fn is_match(table: &[GlobMatcher], id: &TableId) -> bool {
    table.iter().rev().zip([&id.table, &id.database]).all(|(glob, part)| glob.is_match(part))
}

/// `--exclude-columns`, `--hash-columns` and `--reveal-columns`.
#[derive(Clone, Default)]
pub struct ColumnRules {
    exclude: Vec<ColumnGlob>,
    hash: Vec<ColumnGlob>,
    reveal: Vec<ColumnGlob>,
}

impl ColumnRules {
    pub fn parse(source: &mut Block) -> Result<Self> {
        let mut list = |key| source.optional(key, ColumnGlob::parse_list).map(Option::unwrap_or_default);
        Ok(Self { exclude: list("columns.exclude")?, hash: list("columns.hash")?, reveal: list("columns.reveal")? })
    }

    pub fn excludes(&self, id: &TableId, column: &str) -> bool {
        self.treatment(id, column) == Some(Treatment::Exclude)
    }

    pub fn may_exclude_in(&self, id: &TableId) -> bool {
        self.exclude.iter().any(|glob| glob.matches_table(id))
    }

    pub fn has_hash_rules(&self) -> bool {
        !self.hash.is_empty()
    }

    /// The globs that hide columns. The excluding globs come before the hashing ones.
    pub(super) fn hiding_globs(&self) -> impl Iterator<Item = (&ColumnGlob, Treatment)> {
        let excluding = self.exclude.iter().map(|glob| (glob, Treatment::Exclude));
        excluding.chain(self.hash.iter().map(|glob| (glob, Treatment::Hash)))
    }

    pub(super) fn treatment(&self, id: &TableId, column: &str) -> Option<Treatment> {
        let (_, treatment) = self.hiding_globs().find(|(glob, _)| glob.matches(id, column))?;
        Some(treatment).filter(|_| !self.reveals(id, column))
    }

    /// Whether a glob names `new` and not `old`, as a column or in the path of a nested field, and none hides `old`.
    pub(super) fn prefers_name(&self, id: &TableId, old: &str, new: &str) -> bool {
        let mut is_preferred = false;
        for (glob, _) in self.hiding_globs() {
            let is_path = glob.nested_paths_in(id).next().is_some();
            if !is_path && !glob.matches_table(id) {
                continue;
            }
            if glob.column.is_match(old) {
                return false;
            }
            let mut parts = glob.table.iter().skip(1).filter(|_| is_path).chain([&glob.column]);
            is_preferred |= parts.any(|part| part.is_match(new) && !part.is_match(old));
        }
        is_preferred
    }

    pub(super) fn reveals(&self, id: &TableId, column: &str) -> bool {
        self.reveal.iter().any(|glob| glob.matches(id, column))
    }

    pub(super) fn may_reveal_in(&self, id: &TableId) -> bool {
        self.reveal.iter().any(|glob| glob.matches_table(id))
    }
}

/// What a transform does with a source table's columns, by their names.
#[derive(Clone, Default)]
pub struct Projection {
    /// Whether the projection lists its columns, and has no `*`.
    pub is_explicit_list: bool,
    /// The columns that the projection names and passes on unchanged.
    pub passed_through: BTreeSet<String>,
    /// The output names whose value is something other than the source column of the same name.
    pub replaced: BTreeSet<String>,
    pub hashed: BTreeSet<String>,
    /// The columns that the transform's projection or filter refers to.
    pub referenced: BTreeSet<String>,
}

impl Projection {
    /// How the projection hides a column, if it does. A column that is only used to compute other columns counts as
    /// excluded.
    pub(super) fn treatment(&self, column: &str) -> Option<Treatment> {
        let is_hidden =
            !self.passed_through.contains(column) && (self.is_explicit_list || self.replaced.contains(column));
        is_hidden.then(|| if self.hashed.contains(column) { Treatment::Hash } else { Treatment::Exclude })
    }
}

#[derive(Clone)]
pub struct TransformRule {
    pub tables: Patterns,
    /// The setting that `tables` was parsed from, which locates errors in the file.
    pub setting: Setting,
    /// `None` if the transform passes all rows and columns unchanged.
    pub projection: Option<Projection>,
}

#[derive(Default)]
pub struct MaskRules {
    pub columns: ColumnRules,
    /// The transforms in the order of the pipeline file. The first one that matches a table applies.
    pub transforms: Vec<TransformRule>,
    /// How many parts the source's table names have. A Postgres name can be `database.schema.table`.
    pub naming: TableNaming,
    /// Whether the source lists its tables' columns. Otherwise a column appears with its first value.
    pub has_catalog: bool,
    pub can_copy_again: bool,
    pub hash_key: Option<Secret>,
    /// Whether `on-edit` says that the user means to change the rules.
    pub accepts_edits: bool,
    /// Whether a rule may match no table or column (`--allow-unmatched-rules`).
    pub allows_unmatched: bool,
}

impl MaskRules {
    pub fn is_empty(&self) -> bool {
        self.columns.hiding_globs().next().is_none() && self.projections().next().is_none()
    }

    pub(super) fn transforms_for(&self, id: &TableId) -> impl Iterator<Item = &TransformRule> {
        self.transforms.iter().filter(|rule| rule.tables.matches_with_naming(&self.naming, id))
    }

    pub(super) fn projection(&self, id: &TableId) -> Option<&Projection> {
        self.transforms_for(id).next()?.projection.as_ref()
    }

    fn projections(&self) -> impl Iterator<Item = &Projection> {
        self.transforms.iter().filter_map(|rule| rule.projection.as_ref())
    }

    pub(super) fn matched_by_glob(&self, id: &TableId, column: &str) -> Option<HiddenColumn> {
        Some(hidden_by_rule(self.columns.treatment(id, column)?, id, column, false))
    }

    pub(super) fn matched_by_transform(&self, id: &TableId, column: &str) -> Option<HiddenColumn> {
        Some(hidden_by_rule(self.projection(id)?.treatment(column)?, id, column, true))
    }

    /// Whether a rule hides the column under its current table name and column name.
    pub(super) fn hides(&self, id: &TableId, column: &str) -> bool {
        let by_transform = || self.projection(id)?.treatment(column);
        self.columns.treatment(id, column).or_else(by_transform).is_some()
    }

    pub(super) fn hides_in_any_table(&self, column: &str) -> bool {
        self.columns.hiding_globs().any(|(glob, _)| glob.column.is_match(column))
            || self.projections().any(|projection| projection.treatment(column).is_some())
    }

    /// Whether any rule may hide a column. A projection with `*` hides nothing if all of its computed columns have new
    /// names.
    pub(super) fn may_hide_columns(&self) -> bool {
        self.columns.hiding_globs().next().is_some()
            || self.projections().any(|projection| projection.is_explicit_list || !projection.replaced.is_empty())
    }
}

fn hidden_by_rule(treatment: Treatment, table: &TableId, column: &str, is_transform: bool) -> HiddenColumn {
    let rule = RuleMatch { table: table.clone(), column: column.to_owned(), is_transform };
    HiddenColumn {
        treatment,
        rule,
        known_as: is_transform.then(|| column.to_owned()),
        // A *namesake* has only its name in common with the column that a rule has matched.
        is_namesake: false,
        is_pattern: false,
    }
}

pub(super) fn missing_hash_key(id: &TableId, column: &str) -> Error {
    Error::usage(format!("{id}.{column} is hashed, and this run has no key for that"))
        .help("set INLET_HASH_KEY, or run the pipeline from the file that has its `hash-key`")
}
