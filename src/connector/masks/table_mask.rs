//! What checkpoints remember of a table's hidden columns.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use globset::Glob;
use serde::{Deserialize, Serialize};

use super::rules::glob_ignoring_case;
use crate::changelog::{Column, TableId, TableSchema};

/// By source table. A table that is gone keeps its entry, since its columns may turn up in another.
pub type TableMasks = BTreeMap<TableId, Arc<TableMask>>;

/// In order of how much it hides.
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

/// The numbers by which a server knows a table and its columns, whatever their names.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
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

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Hidden {
    pub treatment: Treatment,
    pub rule: RuleMatch,
    /// If the table's transform hides the column itself: the name by which the transform knows it. Otherwise the
    /// treatment is enforced before the transform sees the column.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub known_as: Option<String>,
    /// Whether it has only its name in common with the column that the rule has matched.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_namesake: bool,
    /// Whether its name is a glob, for the fields of messages and documents that are yet to come.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pattern: bool,
}

impl Hidden {
    pub(super) fn for_namesake(&self) -> Self {
        Self { is_namesake: true, ..self.clone() }
    }

    /// Matches the columns that an entry of this name stands for.
    pub(super) fn glob(&self, name: &str) -> Option<Glob> {
        glob_ignoring_case(&if self.is_pattern { name.to_owned() } else { globset::escape(name) }).ok()
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TableMask {
    /// The names in the table's last schema.
    pub(super) columns: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) identity: Option<Identity>,
    /// By name. A name stays when its column goes, so that it is hidden if it comes back.
    pub hidden: BTreeMap<String, Hidden>,
    /// Those of these names that have matched a field within a value.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) found_nested: BTreeSet<String>,
    /// The table whose transform applies: this one, or one that it has been renamed or copied from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transform_of: Option<TableId>,
    /// Whether the table is not mirrored at all, because it has inherited an exclusion for its key or for every column.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_withheld: bool,
    /// Whether the table has been dropped, or is no longer selected.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_gone: bool,
    /// The masked tables that the log has shown it to descend from, until its next schema is known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) ancestors: Vec<TableMask>,
}

impl TableMask {
    /// A name that the table has not had may match a pattern, or a hidden name in another case.
    pub(super) fn hidden_as(&self, column: &str) -> Option<&Hidden> {
        if self.columns.iter().any(|name| name == column) {
            return self.hidden.get(column);
        }
        let lowercase = column.to_lowercase();
        let stands_for_it = |(name, hidden): &(&String, &Hidden)| match hidden.is_pattern {
            true => hidden.glob(name).is_some_and(|glob| glob.compile_matcher().is_match(column)),
            false => name.to_lowercase() == lowercase,
        };
        self.hidden.get(column).or_else(|| self.hidden.iter().find(stands_for_it).map(|(_, hidden)| hidden))
    }

    /// The hidden columns that the table's transform does not take care of.
    pub fn enforced(&self) -> impl Iterator<Item = (&String, &Hidden)> {
        self.hidden.iter().filter(|(_, hidden)| hidden.known_as.is_none())
    }

    /// The other table whose transform this one has now, under the name `id`.
    pub fn inherited_transform(&self, id: &TableId) -> Option<&TableId> {
        self.transform_of.as_ref().filter(|table| *table != id && !self.is_gone)
    }

    /// The hidden columns that the table has now.
    pub fn present(&self) -> impl Iterator<Item = (&String, &Hidden)> {
        self.hidden.iter().filter(|(name, _)| !self.is_gone && self.columns.contains(name))
    }

    /// Whether a column of the key must stay out of inlet's own files too. An integer that a projection omits, as one
    /// for totals does, is taken for a serial number, so that such a table's copy can be resumed.
    pub fn guards_key_column(&self, column: &Column) -> bool {
        let is_omitted = |hidden: &Hidden| hidden.known_as.is_some() && hidden.treatment == Treatment::Exclude;
        self.hidden.get(&column.name).is_some_and(|hidden| !(is_omitted(hidden) && column.data_type.is_integer()))
    }

    /// A source cannot follow a table without its key, so that is read even for a table that is withheld.
    pub(super) fn excluded_among(&self, schema: &TableSchema) -> BTreeSet<String> {
        let key = schema.key_names();
        let excluded = self.enforced().filter(|(_, hidden)| hidden.treatment == Treatment::Exclude);
        let names = excluded.map(|(name, _)| name);
        names.filter(|name| schema.column(name).is_some() && !key.contains(name)).cloned().collect()
    }

    pub(super) fn is_worth_storing(&self) -> bool {
        !self.hidden.is_empty() || self.transform_of.is_some()
    }

    pub(super) fn descend_from(&mut self, parent: &Self) {
        let own = Self { ancestors: Vec::new(), ..parent.clone() };
        for ancestor in parent.ancestors.iter().cloned().chain([own]).filter(Self::is_worth_storing) {
            if !self.ancestors.contains(&ancestor) {
                self.ancestors.push(ancestor);
            }
        }
    }
}

/// Forgets the tables that are gone and have nothing to pass on: no rule has matched them, and tables that are still
/// there hide all of their hidden names.
pub fn prune(masks: &mut TableMasks) {
    let present = masks.values().filter(|mask| !mask.is_gone);
    let names = BTreeSet::from_iter(present.flat_map(|mask| mask.hidden.keys().cloned()));
    masks.retain(|id, mask| {
        let is_needed = |(name, hidden): (&String, &Hidden)| hidden.rule.table == *id || !names.contains(name);
        let has_rule = mask.transform_of.as_ref() == Some(id);
        !mask.is_gone || has_rule || !mask.ancestors.is_empty() || mask.hidden.iter().any(is_needed)
    });
}
