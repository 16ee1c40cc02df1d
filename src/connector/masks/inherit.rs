//! Finds the masks that a table inherits. They come from its own earlier schema, from the tables that it was renamed or
//! copied from, from the tables that it shares rows with, and from namesakes. A *namesake* is a column that has only
//! its name in common with a hidden column.

use std::collections::{BTreeMap, BTreeSet};

use super::SchemaEvent;
use super::decide::MaskInputs;
use super::fields::paths_after_renames;
use super::rules::Projection;
use super::table_mask::{HiddenColumn, TableMask, Treatment};
use super::trace::{Evidence, hidden_origin};
use crate::changelog::{Column, TableId, UNFIT_COLUMN};

/// Hidden columns by their present names.
pub type InheritedMasks = BTreeMap<String, HiddenColumn>;

/// A parent table and the tables whose rows it includes, such as a Postgres parent and its children, or a MySQL `MERGE`
/// table and its members. Each of the parent's columns is the same column in all of these tables.
#[derive(Clone)]
pub struct TableFamily {
    pub parent: TableId,
    pub members: BTreeSet<TableId>,
    /// The parent's columns, if a member can have more.
    pub columns: Option<BTreeSet<String>>,
}

impl TableFamily {
    /// The other tables of the family that share this column.
    fn relatives(&self, id: &TableId, column: &str) -> impl Iterator<Item = &TableId> {
        let has_table = self.parent == *id || self.members.contains(id);
        let has_column = has_table && self.columns.as_ref().is_none_or(|names| names.contains(column));
        let all = has_column.then(|| self.members.iter().chain([&self.parent]));
        all.into_iter().flatten().filter(move |other| *other != id)
    }
}

/// An earlier masked table that is the same as the current table, or that the current table may have come from.
#[derive(Clone, Copy)]
struct Predecessor<'a> {
    mask: &'a TableMask,
    evidence: Evidence<'a>,
    relation: Relation,
}

#[derive(Clone, Copy, PartialEq)]
enum Relation {
    /// The table of the same name, as it was last seen.
    Itself,
    /// The log, the server's table id or the table's name shows that the current table comes from this predecessor.
    Ancestor,
    /// The current table merely has the same columns, or it resembles a predecessor that has just disappeared.
    LookAlike,
}

impl<'a> MaskInputs<'a> {
    /// The columns that are hidden because of an earlier table. That table may be an earlier version of this one.
    pub(super) fn inherited_masks(&self) -> InheritedMasks {
        let predecessors = self.predecessors();
        let hidden = |(index, column): (usize, &Column)| {
            let hidden =
                self.mask_from_predecessors(index, &predecessors).or_else(|| self.mask_from_family(column, index));
            let hidden = hidden.or_else(|| self.mask_from_same_name(column, index))?;
            Some((column.name.clone(), hidden))
        };
        let mut inherited = InheritedMasks::from_iter(self.columns().iter().enumerate().filter_map(hidden));
        for (name, hidden) in self.absent_hidden_names(&predecessors) {
            if self.schema.column(&name).is_none() {
                inherited.entry(name).or_insert(hidden);
            }
        }
        inherited
    }

    /// The strictest mask among the earlier columns that the column at `index` may have come from.
    fn mask_from_predecessors(&self, index: usize, predecessors: &[Predecessor]) -> Option<HiddenColumn> {
        let name = &self.schema.columns[index].name;
        let was_visible = self.was_visible(name);
        let origin = |Predecessor { mask, evidence, relation }: &Predecessor| {
            let mut hidden = hidden_origin(mask, self.schema, index, *evidence)?;
            // A match in a look-alike counts as a namesake only under the rule's own column name. If the look-alike
            // also has the new name of a renamed hidden column, that is no coincidence.
            hidden.is_namesake |= *relation == Relation::LookAlike && hidden.rule.column == *name;
            // During an online schema change of an unrelated table `forms`, its helper table may inherit a mask for
            // `ssn` by name alone. When the helper table replaces `forms`, the column `forms.ssn` must stay visible.
            (!(hidden.is_namesake && was_visible && *relation != Relation::Itself)).then_some(hidden)
        };
        predecessors.iter().rev().filter_map(origin).max_by_key(|hidden| (hidden.treatment, !hidden.is_namesake))
    }

    /// The strictest mask that the column has in the tables with which this one shares rows.
    fn mask_from_family(&self, column: &Column, index: usize) -> Option<HiddenColumn> {
        let name = &column.name;
        let in_relative = |id: &TableId| {
            let remembered =
                || self.state.masks.get(id)?.hidden.get(name).filter(|hidden| !hidden.is_namesake).cloned();
            self.rules
                .matched_by_glob(id, name)
                .or_else(|| self.rules.matched_by_transform(id, name))
                .or_else(remembered)
        };
        let relatives = self.state.families.values().flat_map(|family| family.relatives(self.id, name));
        let masks = relatives.filter_map(in_relative).filter(|hidden| !self.is_omitted_serial(hidden, index));
        masks.max_by_key(|hidden| hidden.treatment).map(|hidden| hidden.for_namesake())
    }

    /// Whether the column is an integer key whose mask comes only from a projection that omits it. A projection that
    /// feeds an aggregating table usually omits the serial id. Such an id is not secret, so other tables do not inherit
    /// the mask for their own key of the same name.
    fn is_omitted_serial(&self, hidden: &HiddenColumn, index: usize) -> bool {
        let is_serial = self.schema.columns[index].data_type.is_integer() && self.schema.key.contains(&index);
        is_serial && hidden.rule.is_transform && hidden.treatment == Treatment::Exclude
    }

    /// The mask that a column gets because it has the same name as a hidden column.
    fn mask_from_same_name(&self, column: &Column, index: usize) -> Option<HiddenColumn> {
        let name = &column.name;
        if let Some(hidden) = self.previous_mask().and_then(|own| own.find_hidden(name)) {
            return Some(HiddenColumn { is_namesake: hidden.is_namesake || self.rules.has_catalog, ..hidden.clone() });
        } else if let Some(hidden) = self.mask_from_original_table(name) {
            return Some(hidden);
        }
        // A table whose schema was read from the catalog again may have been replaced by another table.
        let is_found_anew = self.rules.has_catalog && matches!(self.schema_event, SchemaEvent::Discovered);
        if !self.state.has_initial_tables || !(self.is_added_later() || is_found_anew) || self.was_visible(name) {
            return None;
        }
        let mut namesakes = self.namesake_source_masks().filter_map(|mask| mask.find_hidden(name));
        namesakes.find(|hidden| !self.is_omitted_serial(hidden, index)).map(HiddenColumn::for_namesake)
    }

    /// A helper table of an online schema change has the rules of its original, even if the pipeline starts with it.
    fn mask_from_original_table(&self, name: &str) -> Option<HiddenColumn> {
        let original = original_of_helper_table(self.id).filter(|_| !self.is_resumed() && !self.was_visible(name))?;
        self.rules.matched_by_glob(&original, name).or_else(|| self.rules.matched_by_transform(&original, name))
    }

    /// The names that stay hidden although no column has them now.
    fn absent_hidden_names(&self, predecessors: &[Predecessor]) -> Vec<(String, HiddenColumn)> {
        let mut names = Vec::from_iter(self.previous_mask().iter().flat_map(|own| own.hidden.clone()));
        if let (Some(own), SchemaEvent::Altered(origins)) = (self.previous_mask(), self.schema_event) {
            names.extend(paths_after_renames(own, self.schema, origins));
        }
        // Without a catalog, a table's first schema may lack fields that it has.
        if !self.rules.has_catalog {
            let ancestors = predecessors.iter().filter(|predecessor| predecessor.relation == Relation::Ancestor);
            names.extend(ancestors.flat_map(|ancestor| ancestor.mask.hidden.clone()));
            if self.is_added_later() {
                let inherited = self.namesake_source_masks().flat_map(|mask| &mask.hidden);
                names.extend(inherited.map(|(name, hidden)| (name.clone(), hidden.for_namesake())));
            }
        }
        names
    }

    fn predecessors(&self) -> Vec<Predecessor<'a>> {
        let by_numbers = |earlier: &TableMask| {
            let identity =
                self.identity.filter(|now| earlier.identity.as_ref().is_some_and(|before| before.table == now.table));
            identity.map(Evidence::ColumnIds)
        };
        let itself = self.previous_mask().map(|mask| {
            let evidence = match self.schema_event {
                SchemaEvent::Altered(origins) if self.rules.has_catalog => Evidence::Origins(origins),
                SchemaEvent::Altered(origins) => Evidence::PartialOrigins(origins),
                SchemaEvent::Resumed | SchemaEvent::Discovered => by_numbers(mask).unwrap_or(Evidence::Names),
            };
            Predecessor { mask, evidence, relation: Relation::Itself }
        });
        let mut all = Vec::from_iter(itself);
        if self.is_resumed() {
            return all;
        }
        let ancestor = |mask, evidence| Predecessor { mask, evidence, relation: Relation::Ancestor };
        if matches!(self.schema_event, SchemaEvent::Discovered) {
            all.extend(self.other_masks().filter_map(|mask| Some(ancestor(mask, by_numbers(mask)?))));
            let original = original_of_helper_table(self.id)
                .filter(|_| self.is_added_later())
                .and_then(|id| self.state.masks.get(&id));
            all.extend(original.map(|mask| ancestor(mask, Evidence::Names)));
        }
        all.extend(
            self.previous_mask().iter().flat_map(|own| &own.ancestors).map(|mask| ancestor(mask, Evidence::Names)),
        );
        if self.is_added_later() && all.iter().all(|predecessor| predecessor.relation != Relation::Ancestor) {
            let is_masked = |mask: &&TableMask| mask.columns.iter().any(|name| mask.hidden.contains_key(name));
            let alike =
                self.other_masks().filter(|mask| self.has_all_columns_of(mask) && self.has_only_columns_of(mask));
            let replaced = self.state.masks.iter().filter(|(id, mask)| self.may_replace(id, mask));
            let alike = alike.chain(replaced.map(|(_, mask)| &**mask)).filter(is_masked);
            all.extend(alike.map(|mask| Predecessor {
                mask,
                evidence: Evidence::Names,
                relation: Relation::LookAlike,
            }));
        }
        all
    }

    /// Whether the other table has disappeared in this session, and this table differs from it only in the names of
    /// some hidden columns. This table may then be a copy that replaced the other, and that was altered before inlet
    /// saw it.
    fn may_replace(&self, other: &TableId, mask: &TableMask) -> bool {
        let Some(schema) = self.state.schemas.get(other).filter(|_| mask.is_gone) else { return false };
        let before = Vec::from_iter(schema.columns.iter().filter(|column| column.name != UNFIT_COLUMN));
        let pairs = || before.iter().zip(self.columns());
        let may_be_same = |old: &Column, new: &Column| {
            old.data_type == new.data_type && (old.name == new.name || mask.hidden.contains_key(&old.name))
        };
        before.len() == self.columns().len()
            && pairs().all(|(old, new)| may_be_same(old, new))
            && pairs().any(|(old, new)| old.name == new.name)
    }

    /// The table whose transform applies to this one.
    pub(super) fn transform_table(&self, inherited: &InheritedMasks) -> Option<TableId> {
        if let Some(rule) = self.rules.transforms_for(self.id).next() {
            return rule.projection.as_ref().map(|_| self.id.clone());
        }
        let fits = |projection: &Projection| {
            let is_known_as =
                |name: &str, read: &str| name == read || self.alias(name, inherited, projection) == Some(read);
            let has = |read: &String| self.columns().iter().any(|column| is_known_as(&column.name, read));
            !self.rules.has_catalog || projection.referenced.iter().all(has)
        };
        let is_first_seen = !self.is_resumed() && !self.state.schemas.contains_key(self.id);
        let of_predecessor = |Predecessor { mask, evidence, relation }: Predecessor| {
            let table = mask.transform_of.clone()?;
            let projection = self.rules.projection(&table)?;
            // A table must not lose its filter because it has lost a column. The inherited transform fails instead, as
            // the table's own transform would.
            let is_same_table =
                relation == Relation::Itself || (is_first_seen && matches!(evidence, Evidence::ColumnIds(_)));
            (is_same_table || (is_first_seen && fits(projection))).then_some(table)
        };
        let original = || {
            original_of_helper_table(self.id).filter(|id| is_first_seen && self.rules.projection(id).is_some_and(fits))
        };
        self.predecessors().into_iter().find_map(of_predecessor).or_else(original)
    }

    /// The masked tables whose hidden names this table inherits. Messages cannot be read again, so hiding a column by
    /// mistake would lose its values. A table that is filled from a queue or a file therefore inherits only from a
    /// table that it may be a copy of.
    fn namesake_source_masks(&self) -> impl Iterator<Item = &'a TableMask> {
        let may_be_original = |mask: &TableMask| {
            mask.hidden.values().any(|hidden| !hidden.is_namesake)
                && (self.has_all_columns_of(mask) || self.has_only_columns_of(mask))
        };
        self.other_masks().filter(move |mask| self.rules.can_copy_again || may_be_original(mask))
    }

    fn other_masks(&self) -> impl Iterator<Item = &'a TableMask> {
        self.state.masks.iter().filter(|(other, _)| *other != self.id).map(|(_, mask)| &**mask)
    }

    fn has_all_columns_of(&self, other: &TableMask) -> bool {
        other.columns.iter().all(|name| self.schema.column(name).is_some() || name == UNFIT_COLUMN)
    }

    fn has_only_columns_of(&self, other: &TableMask) -> bool {
        self.columns().iter().all(|column| other.columns.contains(&column.name))
    }

    /// Whether this session has seen the column, and has not hidden it.
    fn was_visible(&self, name: &str) -> bool {
        self.state.schemas.get(self.id).is_some_and(|schema| schema.column(name).is_some())
            && self.previous_mask().is_none_or(|own| !own.hidden.contains_key(name))
    }
}

/// If `helper` is named like a helper table of pt-online-schema-change or gh-ost, returns the table that it is a copy
/// of.
fn original_of_helper_table(helper: &TableId) -> Option<TableId> {
    let inner = helper.table.strip_prefix('_')?.trim_start_matches('_');
    let name = ["_new", "_old", "_gho", "_del"].iter().find_map(|suffix| inner.strip_suffix(suffix))?;
    Some(TableId::new(&helper.database, name))
}
