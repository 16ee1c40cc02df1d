//! Refuses a rule that hides nothing because it is misspelt, or because an earlier rule matches all of its tables.
//!
//! A rule that has matched in an earlier run stays valid, so that a dropped table does not stop the next start.

use std::collections::BTreeSet;

use super::State;
use super::rules::{ColumnGlob, MaskRules, Projection, TransformRule};
use super::table_mask::Treatment;
use crate::changelog::TableId;
use crate::connector::Patterns;
use crate::error::{Error, Result, closest_match};

const ALLOW_UNMATCHED_HELP: &str = "if it is meant for one that is yet to come, add `--allow-unmatched-rules`";

/// The tables that have been seen so far. If more tables or columns may appear, an unmatched rule is refused only if it
/// seems to be meant for one of the known ones.
pub struct KnownTables<'a> {
    pub rules: &'a MaskRules,
    pub state: &'a State,
    pub has_all_tables: bool,
    pub has_all_columns: bool,
    /// The tables for which the catalog may not show all columns to this user.
    pub partly_visible_tables: &'a [&'a TableId],
}

impl KnownTables<'_> {
    pub fn check(&self) -> Result<()> {
        for rule in &self.rules.transforms {
            if let Some(projection) = &rule.projection {
                self.check_transform(rule, projection).map_err(|error| rule.setting.locate_error(error))?;
            }
        }
        let mut globs = self.rules.columns.hiding_globs().filter(|_| !self.rules.allows_unmatched);
        globs.try_for_each(|(glob, treatment)| self.check_glob(glob, treatment))
    }

    fn tables(&self) -> BTreeSet<&TableId> {
        self.state.schemas.keys().chain(self.state.masks.keys()).collect()
    }

    fn columns(&self) -> impl Iterator<Item = (&TableId, &str)> {
        self.state
            .schemas
            .iter()
            .flat_map(|(id, schema)| schema.columns.iter().map(move |column| (id, column.name.as_str())))
    }

    fn check_transform(&self, rule: &TransformRule, projection: &Projection) -> Result<()> {
        let matching = |patterns: &Patterns| {
            Vec::from_iter(self.tables().into_iter().filter(|id| patterns.matches_with_naming(&self.rules.naming, id)))
        };
        let applied_rules =
            Vec::from_iter(matching(&rule.tables).into_iter().flat_map(|id| self.rules.transforms_for(id).next()));
        if let Some(earlier) = applied_rules.first().filter(|_| self.has_all_tables)
            && !applied_rules.iter().any(|applied| std::ptr::eq(*applied, rule))
        {
            let (own, earlier) = (&rule.setting.value, &earlier.setting.value);
            return Err(Error::usage(format!(
                "the rule for `{own}` never applies: the one for `{earlier}` comes first"
            ))
            .help("put it before that one, or remove it; only a table's first rule applies"));
        }
        let names = Vec::from_iter(self.tables().into_iter().map(TableId::to_string));
        for (text, patterns) in rule.tables.alternatives().filter(|_| !self.rules.allows_unmatched) {
            let near = closest_match(text, names.iter().map(String::as_str));
            let is_suspect = || self.has_all_tables || near.is_some() || self.has_likely_table_for(projection);
            if matching(&patterns).is_empty() && is_suspect() {
                let help = near.map_or("correct the name;".into(), |name| format!("did you mean `{name}`?"));
                return Err(Error::usage(format!("`{text}` matches none of the source's tables"))
                    .help(format!("{help} {ALLOW_UNMATCHED_HELP}")));
            }
        }
        Ok(())
    }

    /// Whether some table has no transform, but seems to be the one that the projection is meant for. Such a table has
    /// a column that the projection hashes or replaces, or has all the columns that the projection lists.
    fn has_likely_table_for(&self, projection: &Projection) -> bool {
        let mut without_transform =
            self.state.schemas.iter().filter(|(id, _)| self.rules.transforms_for(id).next().is_none());
        without_transform.any(|(_, schema)| {
            let has = |name: &String| schema.column(name).is_some();
            projection.hashed.iter().chain(&projection.replaced).any(has)
                || (projection.is_explicit_list && projection.referenced.iter().all(has))
        })
    }

    fn check_glob(&self, glob: &ColumnGlob, treatment: Treatment) -> Result<()> {
        let has_matched = self.state.masks.iter().any(|(id, mask)| {
            let was_seen = |name: &&String| {
                self.rules.has_catalog || mask.columns.contains(name) || mask.found_nested.contains(*name)
            };
            mask.hidden.keys().filter(was_seen).any(|name| glob.matches(id, name))
        });
        let is_unseen =
            treatment == Treatment::Exclude && self.partly_visible_tables.iter().any(|id| glob.matches_table(id));
        if has_matched || is_unseen || self.columns().any(|(id, name)| glob.matches(id, name)) {
            return Ok(());
        }
        let has_table = self
            .tables()
            .iter()
            .any(|id| glob.matches_table(id) || (!self.rules.has_catalog && glob.nested_paths_in(id).next().is_some()));
        let in_table = self.columns().filter(|(id, _)| glob.matches_table(id) || !has_table);
        let near = closest_match(glob.column_text(), in_table.map(|(_, name)| name));
        // MongoDB is never asked for an excluded field, so the field is not seen even if the glob is correct.
        let is_unread = self.rules.can_copy_again && treatment == Treatment::Exclude;
        let is_suspect = self.has_all_columns
            || (near.is_some() && !is_unread)
            || (!has_table && (self.has_all_tables || self.names_a_column(glob)));
        if !is_suspect {
            return Ok(());
        }
        let (text, what) = (&glob.text, if has_table { "columns" } else { "tables" });
        let help = match near.filter(|_| has_table) {
            Some(name) => format!("did you mean `{name}`?"),
            None => "a glob is like password, users.ssn or public.users.*_token;".into(),
        };
        Err(Error::usage(format!("`{text}` is to be {treatment}, but matches none of the source's {what}"))
            .help(format!("{help} {ALLOW_UNMATCHED_HELP}")))
    }

    /// Whether any part of the glob matches a column. This happens if the glob misspells the table, or names a nested
    /// field.
    fn names_a_column(&self, glob: &ColumnGlob) -> bool {
        self.columns().any(|(_, name)| glob.table.iter().chain([&glob.column]).any(|part| part.is_match(name)))
    }
}
