//! What checkpoints remember of a table's hidden columns.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use globset::Glob;
use serde::{Deserialize, Serialize};

use super::rules::glob_ignoring_case;
use crate::changelog::{Column, TableId, TableSchema};

/// The mask of each source table. A table that is gone keeps its entry, because its columns may reappear in another
/// table.
pub type TableMasks = BTreeMap<TableId, Arc<TableMask>>;

/// How a column is hidden. The variants are ordered from the weakest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Treatment {
    Hash,
    Exclude,
}

impl Display for Treatment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Hash { "hashed" } else { "left out" })
    }
}

/// The numeric ids by which a server knows a table and its columns. They do not change in a rename.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CatalogIds {
    pub table: u32,
    pub columns: Vec<i16>,
}

/// The column that one of the user's rules has matched.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RuleMatch {
    #[serde(flatten)]
    pub table: TableId,
    pub column: String,
    /// Whether the rule is a projection, and not a glob.
    pub is_transform: bool,
}

/// How and why one column is hidden.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct HiddenColumn {
    pub treatment: Treatment,
    pub rule: RuleMatch,
    /// If the table's transform hides the column, this is the name by which the transform knows it. If this is `None`,
    /// the treatment is applied before the transform sees the column.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub known_as: Option<String>,
    /// Whether this column is a *namesake*: it has only its name in common with the column that the rule has matched.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_namesake: bool,
    /// Whether this entry's name is a glob. A glob covers the fields of messages and documents that have not appeared
    /// yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pattern: bool,
}

impl HiddenColumn {
    pub(super) fn for_namesake(&self) -> Self {
        Self { is_namesake: true, ..self.clone() }
    }

    /// The glob for the columns that this entry hides. `name` is the entry's key in [`TableMask::hidden`].
    pub(super) fn glob(&self, name: &str) -> Option<Glob> {
        glob_ignoring_case(&if self.is_pattern { name.to_owned() } else { globset::escape(name) }).ok()
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TableMask {
    /// The column names in the table's last schema.
    pub(super) columns: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) identity: Option<CatalogIds>,
    /// The hidden columns by name. An entry stays when its column is dropped, so the column is hidden again if it
    /// returns.
    pub hidden: BTreeMap<String, HiddenColumn>,
    /// The names in `hidden` that have matched a nested field, or a former column of messages.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) found_nested: BTreeSet<String>,
    /// The table whose transform applies: this one, or one that it has been renamed or copied from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transform_of: Option<TableId>,
    /// Whether the table is not mirrored at all, because this mask cannot be applied to it. For example, the table may
    /// have inherited an exclusion for its key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_withheld: bool,
    /// Whether the table has been dropped, or is no longer selected.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_gone: bool,
    /// The masks of the tables that this table was renamed or copied from, according to the log. They are kept until
    /// this table's next schema is known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) ancestors: Vec<TableMask>,
}

impl TableMask {
    /// The entry that hides this column. A name that is not in the table's last schema may also match a pattern, or a
    /// hidden name in different letter case.
    pub(super) fn find_hidden(&self, column: &str) -> Option<&HiddenColumn> {
        if self.columns.iter().any(|name| name == column) {
            return self.hidden.get(column);
        }
        let lowercase = column.to_lowercase();
        let matches_column = |(name, hidden): &(&String, &HiddenColumn)| match hidden.is_pattern {
            true => hidden.glob(name).is_some_and(|glob| glob.compile_matcher().is_match(column)),
            false => name.to_lowercase() == lowercase,
        };
        self.hidden.get(column).or_else(|| self.hidden.iter().find(matches_column).map(|(_, hidden)| hidden))
    }

    /// The hidden columns that must be masked before the transform runs, because the transform does not hide them
    /// itself.
    pub fn masked_before_transform(&self) -> impl Iterator<Item = (&String, &HiddenColumn)> {
        self.hidden.iter().filter(|(_, hidden)| hidden.known_as.is_none())
    }

    /// If this table has inherited its transform, returns the table that it came from. `id` is this table's name.
    pub fn inherited_transform(&self, id: &TableId) -> Option<&TableId> {
        self.transform_of.as_ref().filter(|table| *table != id && !self.is_gone)
    }

    /// The hidden columns that the table has now.
    pub fn current_hidden_columns(&self) -> impl Iterator<Item = (&String, &HiddenColumn)> {
        self.hidden.iter().filter(|(name, _)| !self.is_gone && self.columns.contains(name))
    }

    /// Whether a key column must also stay out of inlet's own files. An integer column that a projection merely omits,
    /// as one that feeds an aggregating table does, is assumed to be a serial id. It may be stored, so that the table's
    /// copy can resume.
    pub fn is_secret_key_column(&self, column: &Column) -> bool {
        let is_omitted = |hidden: &HiddenColumn| hidden.known_as.is_some() && hidden.treatment == Treatment::Exclude;
        self.hidden.get(&column.name).is_some_and(|hidden| !(is_omitted(hidden) && column.data_type.is_integer()))
    }

    /// The schema's columns that the source must not read. Key columns are always read, even for a table that is not
    /// mirrored, because a source cannot follow a table without its key.
    pub(super) fn excluded_columns(&self, schema: &TableSchema) -> BTreeSet<String> {
        let key = schema.key_names();
        let excluded = self.masked_before_transform().filter(|(_, hidden)| hidden.treatment == Treatment::Exclude);
        let names = excluded.map(|(name, _)| name);
        names.filter(|name| schema.column(name).is_some() && !key.contains(name)).cloned().collect()
    }

    pub(super) fn is_worth_storing(&self) -> bool {
        !self.hidden.is_empty() || self.transform_of.is_some()
    }

    pub(super) fn add_ancestor(&mut self, parent: &Self) {
        let own = Self { ancestors: Vec::new(), ..parent.clone() };
        for ancestor in parent.ancestors.iter().cloned().chain([own]).filter(Self::is_worth_storing) {
            if !self.ancestors.contains(&ancestor) {
                self.ancestors.push(ancestor);
            }
        }
    }
}

/// Removes the masks of tables that are gone and have nothing for other tables to inherit. That is so if no rule has
/// matched the table, and the remaining tables hide all of its hidden names.
pub fn prune_masks(masks: &mut TableMasks) {
    let present = masks.values().filter(|mask| !mask.is_gone);
    let names = BTreeSet::from_iter(present.flat_map(|mask| mask.hidden.keys().cloned()));
    masks.retain(|id, mask| {
        let is_needed = |(name, hidden): (&String, &HiddenColumn)| hidden.rule.table == *id || !names.contains(name);
        let has_rule = mask.transform_of.as_ref() == Some(id);
        !mask.is_gone || has_rule || !mask.ancestors.is_empty() || mask.hidden.iter().any(is_needed)
    });
}
