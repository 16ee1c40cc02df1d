//! The columns of one target, and how they follow the columns of its inputs.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::changelog::{Alteration, Column, ColumnOrigin, TableId, TableSchema};
use crate::error::Result;
use crate::routing::Rules;
use crate::routing::behavior::{SchemaChangeBehavior, SchemaChangeMode};
use crate::routing::column_mapping::ColumnMapping;
use crate::routing::evolve::{EvolvedSchema, InputChange, evolve};

#[derive(Default)]
pub struct TargetColumns {
    pub schema: Arc<TableSchema>,
    /// Whether the target is new, so that it takes whatever columns the inputs have, regardless of
    /// `schema.change.behavior`.
    pub is_new: bool,
    /// The columns that an input no longer has, but the target keeps. The target's older rows keep their values in
    /// these columns.
    pub lost_columns: BTreeSet<String>,
}

impl TargetColumns {
    /// Which schema changes the target follows at the moment.
    pub fn behavior(&self, rules: &Rules) -> SchemaChangeBehavior {
        match rules.behavior.mode {
            _ if self.is_new => SchemaChangeBehavior::EVOLVE,
            // Without a catalog, columns come from values and are never dropped. A column that has had only NULLs must
            // be free to get its type later.
            SchemaChangeMode::Lenient | SchemaChangeMode::Preserve if !rules.source_has_catalog => {
                rules.behavior.with_mode(SchemaChangeMode::Evolve)
            }
            _ => rules.behavior.clone(),
        }
    }

    /// Returns the columns that the target `id` would have after this change, without applying them.
    pub fn alteration_for(&self, id: &TableId, change: &InputChange, rules: &Rules) -> Result<Alteration> {
        Ok(evolve(id, &self.schema, change, &self.behavior(rules))?.alteration)
    }

    /// Like [`Self::alteration_for`], for an input that the target already has. It also records the columns that the
    /// input loses.
    pub fn follow_input_change(
        &mut self,
        id: &TableId,
        change: &InputChange,
        is_widening: bool,
        rules: &Rules,
    ) -> Result<EvolvedSchema> {
        let behavior = if is_widening {
            self.behavior(rules).for_widening()
        } else if !self.is_new && self.removes_or_reuses_a_name(change) {
            rules.behavior.clone()
        } else {
            self.behavior(rules)
        };
        let evolved = evolve(id, &self.schema, change, &behavior)?;
        let is_lost = |name: &&String| {
            change.new.schema.column(name).is_none() && evolved.alteration.schema.column(name).is_some()
        };
        let old_names = change.old.iter().flat_map(|old| &old.columns).map(|column| &column.name);
        self.lost_columns.extend(old_names.filter(is_lost).cloned());
        Ok(evolved)
    }

    /// Whether the change removes a column, or brings back the name of a lost column. Values can only add columns and
    /// change their types, so such a change is a real schema change even for a source without a catalog.
    fn removes_or_reuses_a_name(&self, InputChange { old, new, .. }: &InputChange) -> bool {
        old.is_some_and(|old| {
            let is_back = |name: &String| old.column(name).is_none() && new.schema.column(name).is_some();
            old.columns.iter().any(|column| new.schema.column(&column.name).is_none())
                || self.lost_columns.iter().any(is_back)
        })
    }

    /// Sets the columns of a table that the sink already had. The table keeps its own columns in their order, and takes
    /// the input's types, key and additional columns.
    pub fn adopt_existing_table(&mut self, input: &TableSchema) {
        let stored = self.schema.columns.iter().map(|column| input.column(&column.name).unwrap_or(column));
        let added = input.columns.iter().filter(|column| self.schema.column(&column.name).is_none());
        self.schema = with_key_of(input, stored.chain(added).cloned().collect());
        self.is_new = false;
    }

    /// The columns that the target `id` gets if an input's rules were edited and its old rows stay. A column that the
    /// new rules lack is dropped only if `drops_others` is set.
    pub fn alteration_after_edit(
        &self,
        id: &TableId,
        mapping: &ColumnMapping,
        drops_others: bool,
    ) -> Result<Alteration> {
        let new =
            Alteration { schema: mapping.schema.clone(), origins: ColumnOrigin::by_name(&mapping.schema, |_| true) };
        let change = InputChange { source: &mapping.program.id, old: None, new: &new, is_shared: true };
        let all = evolve(id, &self.schema, &change, &SchemaChangeBehavior::EVOLVE)?.alteration;
        if !drops_others {
            return Ok(all);
        }
        let columns = mapping.schema.columns.iter().filter_map(|column| all.schema.column(&column.name));
        let schema = with_key_of(&all.schema, columns.cloned().collect());
        Ok(Alteration { origins: ColumnOrigin::by_name(&schema, |name| self.schema.column(name).is_some()), schema })
    }
}

/// Builds a schema of `columns`, whose key has the same column names as the key of `keyed`.
fn with_key_of(keyed: &TableSchema, columns: Vec<Column>) -> Arc<TableSchema> {
    let names = keyed.key_names();
    let key = names.iter().filter_map(|name| columns.iter().position(|column| column.name == *name)).collect();
    Arc::new(TableSchema { columns, key })
}
