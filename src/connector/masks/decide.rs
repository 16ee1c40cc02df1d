//! Works out one table's mask, which lists its hidden columns, from the rules and from the masks that the table
//! [inherits](super::inherit).

use std::collections::BTreeMap;

use super::inherit::InheritedMasks;
use super::rules::{MaskRules, Projection};
use super::table_mask::{CatalogIds, HiddenColumn, RuleMatch, TableMask};
use super::{SchemaEvent, State};
use crate::changelog::{Column, TableId, TableSchema, is_unfit_column};

/// The inputs from which a table's mask is computed when the table gets a schema.
pub struct MaskInputs<'a> {
    pub rules: &'a MaskRules,
    pub state: &'a State,
    pub id: &'a TableId,
    pub schema: &'a TableSchema,
    pub identity: Option<&'a CatalogIds>,
    pub schema_event: SchemaEvent<'a>,
}

impl<'a> MaskInputs<'a> {
    pub fn compute_mask(&self) -> TableMask {
        let inherited = self.inherited_masks();
        let mut mask = TableMask {
            columns: self.schema.columns.iter().map(|column| column.name.clone()).collect(),
            identity: self.identity.cloned(),
            transform_of: self.transform_table(&inherited),
            ancestors: self
                .previous_mask()
                .filter(|_| self.is_resumed())
                .map(|own| own.ancestors.clone())
                .unwrap_or_default(),
            found_nested: self.previous_mask().map(|own| own.found_nested.clone()).unwrap_or_default(),
            ..TableMask::default()
        };
        if let Some(own) = self.previous_mask().filter(|_| !self.rules.has_catalog) {
            let is_gone = |name: &&String| own.hidden.contains_key(*name) && self.schema.column(name).is_none();
            mask.found_nested.extend(own.columns.iter().filter(is_gone).cloned());
        }
        // This maps each name that may be hidden to whether the name is a pattern.
        let mut names = BTreeMap::from_iter(inherited.iter().map(|(name, hidden)| (name.as_str(), hidden.is_pattern)));
        // A source without a catalog does not list its columns, so a field appears with its first value. The mask must
        // have the rule for such a field before that happens.
        for (glob, _) in self.rules.columns.hiding_globs().filter(|_| !self.rules.has_catalog) {
            let last_part = Some(glob.column_text()).filter(|_| glob.matches_table(self.id));
            names.extend(last_part.map(|text| (text, text.contains(['*', '?', '[', '{', '\\']))));
            names.extend(glob.nested_paths_in(self.id).map(|path| (path, true)));
        }
        names.extend(self.columns().iter().map(|column| (column.name.as_str(), false)));
        for (name, is_pattern) in names {
            let hidden = self.decide_column(name, &inherited, mask.transform_of.as_ref());
            mask.hidden.extend(hidden.map(|hidden| (name.to_owned(), HiddenColumn { is_pattern, ..hidden })));
        }
        mask
    }

    /// Decides whether one column is hidden. A matching glob has priority, then an inherited mask, and then the
    /// transform.
    fn decide_column(
        &self,
        name: &str,
        inherited: &InheritedMasks,
        transform_of: Option<&TableId>,
    ) -> Option<HiddenColumn> {
        if let Some(hidden) = self.rules.matched_by_glob(self.id, name) {
            return Some(hidden);
        }
        let no_projection = Projection::default();
        let projection = transform_of.and_then(|table| self.rules.projection(table)).unwrap_or(&no_projection);
        let by_transform = transform_of.and_then(|table| self.rules.matched_by_transform(table, name));
        let is_revealed = |hidden: &HiddenColumn| {
            // A column may be hidden only because it has the name of another table's hidden column. This table's
            // transform reveals such a column by passing it through. That does not count if the other table has the
            // same transform, because the transform may have been written for that table only.
            let is_shared = hidden.rule.table != *self.id
                && self.rules.projection(&hidden.rule.table).is_some_and(|other| std::ptr::eq(other, projection));
            let is_named = transform_of == Some(self.id) && !is_shared && projection.passed_through.contains(name);
            self.rules.columns.reveals(self.id, name) || (hidden.is_namesake && is_named)
        };
        let Some(hidden) = inherited.get(name).filter(|hidden| !is_revealed(hidden)) else { return by_transform };
        // Suppose that `ssn` has been renamed to `note`. A projection that has both `HASH(ssn)` and `SUBSTR(note, 1,
        // 9)` was written for a different `note`, so it must not decide what happens to this column.
        let old_name = &hidden.rule.column;
        let means_other_column =
            old_name != name && projection.referenced.contains(name) && projection.referenced.contains(old_name);
        Some(match (self.alias(name, inherited, projection), by_transform) {
            (Some(alias), _) => HiddenColumn { known_as: Some(alias.to_owned()), ..hidden.clone() },
            (None, Some(own)) if (hidden.rule.is_transform || hidden.is_namesake) && !means_other_column => {
                HiddenColumn { is_namesake: hidden.is_namesake, ..own }
            }
            _ => HiddenColumn { known_as: None, ..hidden.clone() },
        })
    }

    /// Returns the old name of a renamed column, if the projection hides that name and the name can refer to no other
    /// column.
    pub(super) fn alias<'b>(
        &self,
        name: &str,
        inherited: &'b InheritedMasks,
        projection: &Projection,
    ) -> Option<&'b str> {
        let RuleMatch { column: old_name, is_transform, .. } = &inherited.get(name)?.rule;
        let is_hidden_by_it = projection.referenced.contains(old_name) && projection.treatment(old_name).is_some();
        if !is_transform || old_name == name || !is_hidden_by_it {
            return None;
        }
        // Several columns may claim the old name. A column that has that name now ranks first, then the renamed column,
        // and last a namesake, which has only its name in common with the renamed column. In a tie, the transform keeps
        // the column that it used before.
        let claim = |column: &'a Column| match inherited.get(&column.name) {
            Some(hidden) if hidden.rule.column != *old_name => None,
            _ if column.name == *old_name => Some(((0, false), column.name.as_str())),
            hidden => hidden
                .map(|hidden| ((1 + u8::from(hidden.is_namesake), hidden.known_as.is_none()), column.name.as_str())),
        };
        let claims = Vec::from_iter(self.columns().iter().filter_map(claim));
        let best = claims.iter().map(|(rank, _)| rank).min()?;
        claims.iter().filter(|(rank, _)| rank == best).map(|(_, name)| *name).eq([name]).then_some(old_name)
    }

    /// Whether the table has appeared after the initial tables, which are the ones that the user wrote the rules for.
    pub(super) fn is_added_later(&self) -> bool {
        self.state.has_initial_tables && !self.is_resumed() && !self.state.schemas.contains_key(self.id)
    }

    pub(super) fn is_resumed(&self) -> bool {
        matches!(self.schema_event, SchemaEvent::Resumed)
    }

    /// The mask that a table of this name has had so far.
    pub(super) fn previous_mask(&self) -> Option<&'a TableMask> {
        self.state.masks.get(self.id).map(|mask| &**mask)
    }

    /// The source's own columns, without `_unfit`. That column is a JSON object of the values that did not fit their
    /// types, and its members are masked one by one.
    pub(super) fn columns(&self) -> &'a [Column] {
        match self.schema.columns.split_last() {
            Some((last, others)) if self.rules.has_catalog && is_unfit_column(last) => others,
            _ => &self.schema.columns,
        }
    }
}
