//! Which tables a pipeline follows: globs as on the command line, or Flink CDC's regular expressions.

use fancy_regex::Regex;
use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

use super::TableNaming;
use super::masks::ColumnRules;
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::settings::Block;

/// Comma-separated globs. A glob without a dot matches the last part of a qualified name. A glob with one dot matches
/// the last two parts.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Globs {
    text: String,
    globs: Vec<Vec<GlobMatcher>>,
}

impl Globs {
    pub fn parse(text: &str) -> Result<Self, String> {
        let compile = |part| match GlobBuilder::new(part).backslash_escape(true).build() {
            Ok(glob) => Ok(glob.compile_matcher()),
            Err(error) => Err(error.to_string()),
        };
        let globs = split_outside_brackets(text, ',').into_iter();
        globs
            .map(|glob| split_outside_brackets(glob.trim(), '.').into_iter().map(compile).collect())
            .collect::<Result<_, _>>()
            .map(|globs| Self { text: text.to_owned(), globs })
    }

    pub fn matches(&self, name: &[&str]) -> bool {
        self.globs.iter().any(|glob| {
            glob.len() <= name.len() && glob.iter().rev().zip(name.iter().rev()).all(|(glob, part)| glob.is_match(part))
        })
    }
}

impl From<Globs> for String {
    fn from(globs: Globs) -> String {
        globs.text
    }
}

impl TryFrom<String> for Globs {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
    }
}

/// Comma-separated alternatives of dot-separated regular expressions, in which `\.` stands for any character.
#[derive(Clone)]
pub struct Patterns {
    alternatives: Vec<Pattern>,
    /// The alternatives that have no dot, and so match nothing.
    invalid_alternatives: Vec<String>,
}

#[derive(Clone)]
struct Pattern {
    text: String,
    /// The first part of a three-part name, as in Postgres's `database.schema.table`. It is kept both compiled and as
    /// text.
    catalog: Option<(Regex, String)>,
    database: Regex,
    table: Regex,
}

impl Patterns {
    pub fn parse(text: &str) -> Result<Self, String> {
        let malformed = |text: &str| format!("`{text}` is not like db.table; write `\\.*` for any name");
        let (mut patterns, mut invalid_alternatives) = (Vec::new(), Vec::new());
        for alternative in split_outside_brackets(text, ',').into_iter().map(str::trim).filter(|text| !text.is_empty())
        {
            let (catalog, database, table) = match split_outside_brackets(alternative, '.')[..] {
                [database, table] => (None, database, table),
                [catalog, database, table] => (Some((compile_anchored(catalog)?, catalog.to_owned())), database, table),
                [_] => {
                    invalid_alternatives.push(alternative.to_owned());
                    continue;
                }
                _ => return Err(malformed(alternative)),
            };
            let text = alternative.to_owned();
            patterns.push(Pattern {
                text,
                catalog,
                database: compile_anchored(database)?,
                table: compile_anchored(table)?,
            });
        }
        if patterns.is_empty() {
            return Err(malformed(text));
        }
        invalid_alternatives
            .iter()
            .for_each(|alternative| tracing::warn!("`{alternative}` is not like db.table, and matches no table"));
        Ok(Self { alternatives: patterns, invalid_alternatives })
    }

    /// A pattern of three parts matches by its last two.
    pub fn matches(&self, id: &TableId) -> bool {
        self.alternatives.iter().any(|pattern| pattern.matches(id))
    }

    /// If `naming` gives names three parts, only a pattern of three parts can match.
    pub fn matches_with_naming(&self, naming: &TableNaming, id: &TableId) -> bool {
        let Some(catalog) = naming.database.as_deref().filter(|_| naming.includes_database) else {
            return self.matches(id);
        };
        let has_catalog = |pattern: &Pattern| pattern.catalog.as_ref().is_some_and(|(own, _)| is_match(own, catalog));
        self.alternatives.iter().any(|pattern| has_catalog(pattern) && pattern.matches(id))
    }

    /// Returns each alternative as a separate `Patterns`, with its text.
    pub fn alternatives(&self) -> impl Iterator<Item = (&str, Self)> {
        let of = |alternatives| Self { alternatives, invalid_alternatives: Vec::new() };
        let idle = self.invalid_alternatives.iter().map(move |text| (text.as_str(), of(Vec::new())));
        self.alternatives.iter().map(move |pattern| (pattern.text.as_str(), of(vec![pattern.clone()]))).chain(idle)
    }
}

impl Pattern {
    fn matches(&self, id: &TableId) -> bool {
        is_match(&self.database, &id.database) && is_match(&self.table, &id.table)
    }
}

/// Compiles a regular expression that must match a whole part of a name. A lone `*` is not a valid expression, but
/// Flink CDC's manual uses it to mean any name.
fn compile_anchored(part: &str) -> Result<Regex, String> {
    let expression = if part == "*" { ".*".into() } else { part.replace("\\.", ".") };
    Regex::new(&format!("(?i)^(?:{expression})$")).map_err(|_| format!("`{part}` is not a regular expression"))
}

/// An error counts as no match. Names are short, so only a pathological expression can reach the backtracking limit.
fn is_match(expression: &Regex, name: &str) -> bool {
    expression.is_match(name).unwrap_or(false)
}

/// Splits at separators that are neither escaped nor inside brackets.
pub(super) fn split_outside_brackets(text: &str, separator: char) -> Vec<&str> {
    let (mut depth, mut escaped) = (0, false);
    let splits_here = |c: char| {
        let literal = escaped;
        escaped = c == '\\' && !literal;
        depth += if literal { 0 } else { i32::from("([{".contains(c)) - i32::from(")]}".contains(c)) };
        c == separator && depth <= 0 && !literal
    };
    text.split(splits_here).collect()
}

/// The settings of a source that choose its tables and hide its columns.
#[derive(Clone)]
pub struct Selection {
    patterns: Option<Patterns>,
    excluded_patterns: Option<Patterns>,
    globs: Option<Globs>,
    excluded_globs: Globs,
    /// The globs that hide columns. They are used where no checkpoint says which columns are hidden.
    pub columns: ColumnRules,
}

impl Selection {
    pub fn parse(block: &mut Block) -> Result<Self> {
        Ok(Self {
            patterns: block.optional("tables", Patterns::parse)?,
            excluded_patterns: block.optional("tables.exclude", Patterns::parse)?,
            globs: block.optional("tables.glob", Globs::parse)?,
            excluded_globs: block.optional("tables.exclude.glob", Globs::parse)?.unwrap_or_default(),
            // The pipeline reads these keys too, so they stay in the block.
            columns: ColumnRules::parse(&mut block.clone())?,
        })
    }

    /// The Postgres database that `tables` names.
    pub fn catalog(&self) -> Result<Option<&str>> {
        let mut names = self
            .patterns
            .iter()
            .flat_map(|patterns| &patterns.alternatives)
            .filter_map(|pattern| Some(pattern.catalog.as_ref()?.1.as_str()));
        let first = names.next();
        match names.all(|name| Some(name) == first) {
            true => Ok(first),
            false => Err(Error::usage("`tables`: all must be in one database").help("write a pipeline for each")),
        }
    }

    pub fn has_patterns(&self) -> bool {
        self.patterns.is_some()
    }

    pub fn includes(&self, id: &TableId) -> bool {
        let parts = [id.database.as_str(), id.table.as_str()];
        self.patterns.as_ref().is_none_or(|patterns| patterns.matches(id))
            && self.globs.as_ref().is_none_or(|globs| globs.matches(&parts))
            && !self.excluded_patterns.as_ref().is_some_and(|patterns| patterns.matches(id))
            && !self.excluded_globs.matches(&parts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(settings: &[(&str, &str)]) -> Vec<String> {
        let mut block = Block::new("source");
        settings.iter().for_each(|(key, value)| block.set(*key, *value));
        let selection = Selection::parse(&mut block).unwrap();
        let tables = [("shop", "orders"), ("shop", "orders_12"), ("shop", "audit_1"), ("sales", "orders")];
        let ids = tables.map(|(database, table)| TableId::new(database, table));
        ids.iter().filter(|id| selection.includes(id)).map(TableId::to_string).collect()
    }

    #[test]
    fn globs_match_the_table_or_the_qualified_name() {
        assert_eq!(selected(&[("tables.glob", "orders, audit_*")]), ["shop.orders", "shop.audit_1", "sales.orders"]);
        assert_eq!(selected(&[("tables.glob", "shop.*"), ("tables.exclude.glob", "*_[0-9]*")]), ["shop.orders"]);
    }

    #[test]
    fn a_glob_without_a_dot_never_matches_the_database() {
        assert_eq!(selected(&[("tables.glob", "s*")]), [""; 0]);
    }

    #[test]
    fn flink_patterns_match_whole_parts() {
        assert_eq!(selected(&[("tables", r"SHOP.orders_\d{1,2}, sales.\.*")]), ["shop.orders_12", "sales.orders"]);
        assert_eq!(selected(&[("tables", r"db.\.*.orders"), ("tables.exclude", "db.sales.orders")]), ["shop.orders"]);
        assert_eq!(selected(&[("tables", r"sales.*, shop.(?!orders)\.*, shop_\.*")]), ["shop.audit_1", "sales.orders"]);
    }
}
