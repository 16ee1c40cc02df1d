//! Which tables a pipeline follows: globs as on the command line, or Flink CDC's regular expressions.

use globset::{GlobBuilder, GlobMatcher};
use regex::{Regex, RegexBuilder};

use crate::changelog::TableId;
use crate::error::Result;
use crate::settings::Block;

/// Comma-separated globs. One with no dot matches the last part of a qualified name, one with a dot the last two.
#[derive(Clone, Default)]
pub struct Globs(Vec<Vec<GlobMatcher>>);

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
            .map(Self)
    }

    pub fn matches(&self, name: &[&str]) -> bool {
        self.0.iter().any(|glob| {
            glob.len() <= name.len() && glob.iter().rev().zip(name.iter().rev()).all(|(glob, part)| glob.is_match(part))
        })
    }
}

/// Comma-separated alternatives of dot-separated regular expressions, in which `\.` stands for any character.
#[derive(Clone)]
pub struct Patterns {
    alternatives: Vec<Vec<Regex>>,
    /// The first part of the first alternative, if it has three: Postgres's `database.schema.table`.
    catalog: Option<String>,
}

impl Patterns {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut patterns = Self { alternatives: Vec::new(), catalog: None };
        for alternative in split_outside_brackets(text, ',') {
            let parts = split_outside_brackets(alternative.trim(), '.');
            match parts.as_slice() {
                [_, _] => {}
                [catalog, _, _] if patterns.catalog.get_or_insert_with(|| (*catalog).to_owned()) == catalog => {}
                [_, _, _] => return Err("all tables must be in one database".into()),
                _ => return Err(format!("`{alternative}` is not like db.table; write `\\.*` for any name")),
            }
            let compile = |part: &&str| {
                let whole = format!("^(?:{})$", part.replace("\\.", "."));
                RegexBuilder::new(&whole)
                    .case_insensitive(true)
                    .build()
                    .map_err(|_| format!("`{part}` is not a regular expression"))
            };
            patterns.alternatives.push(parts[parts.len() - 2..].iter().map(compile).collect::<Result<_, _>>()?);
        }
        Ok(patterns)
    }

    pub fn matches(&self, id: &TableId) -> bool {
        self.alternatives.iter().any(|parts| parts[0].is_match(&id.database) && parts[1].is_match(&id.table))
    }
}

/// Splits at separators that are neither escaped nor inside brackets.
fn split_outside_brackets(text: &str, separator: char) -> Vec<&str> {
    let (mut depth, mut escaped) = (0, false);
    let splits_here = |c: char| {
        let literal = escaped;
        escaped = c == '\\' && !literal;
        depth += if literal { 0 } else { i32::from("([{".contains(c)) - i32::from(")]}".contains(c)) };
        c == separator && depth <= 0 && !literal
    };
    text.split(splits_here).collect()
}

#[derive(Clone)]
pub struct Selection {
    patterns: Option<Patterns>,
    excluded_patterns: Option<Patterns>,
    globs: Option<Globs>,
    excluded_globs: Globs,
}

impl Selection {
    pub fn parse(block: &mut Block) -> Result<Self> {
        Ok(Self {
            patterns: block.optional("tables", Patterns::parse)?,
            excluded_patterns: block.optional("tables.exclude", Patterns::parse)?,
            globs: block.optional("tables.glob", Globs::parse)?,
            excluded_globs: block.optional("tables.exclude.glob", Globs::parse)?.unwrap_or_default(),
        })
    }

    /// The Postgres database that `tables` names.
    pub fn catalog(&self) -> Option<&str> {
        self.patterns.as_ref()?.catalog.as_deref()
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
    }
}
