//! Decides which columns are hidden, and keeps them hidden.
//!
//! The user's rules name tables and columns, but a mask stays with its column even if these names change. So [`Masks`]
//! sees every schema that a source sends, traces each column back through renames and copies, and gives the table a
//! [`TableMask`]. The router hashes or drops the columns that the mask names, and stores the mask in each checkpoint.
//! The decision is made on the source's side, because a source must know at once which columns it may not query.

mod decide;
mod fields;
mod inherit;
mod json_members;
mod keyed_hash;
mod review;
mod rules;
mod table_mask;
mod trace;
mod unmatched;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use fields::FieldMask;
use globset::Glob;
pub use inherit::TableFamily;
pub use keyed_hash::KeyedHash;
pub use review::how_to_reveal;
pub use rules::{ColumnRules, MaskRules, Projection, TransformRule};
pub use table_mask::{CatalogIds, HiddenColumn, RuleMatch, TableMask, TableMasks, Treatment, prune_masks};
use tracing::subscriber::NoSubscriber;

use self::decide::MaskInputs;
use self::review::review_mask;
use self::unmatched::KnownTables;
use super::DiscoveredTable;
use crate::changelog::{ColumnOrigin, TableId, TableSchema};
use crate::error::Result;

/// How a source has learned a table's schema.
#[derive(Clone, Copy)]
pub enum SchemaEvent<'a> {
    /// The table is as it was at the checkpoint.
    Resumed,
    /// The table has been altered, and these are the origins of its columns.
    Altered(&'a [ColumnOrigin]),
    /// The source knows only how the table is now.
    Discovered,
}

/// The masks of one session, which lasts from a start or a reconnect to the next one. All clones share them.
#[derive(Clone, Default)]
pub struct Masks {
    rules: Arc<MaskRules>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    masks: TableMasks,
    /// The tables whose changed masks have not been sent to the router yet.
    changed: BTreeSet<TableId>,
    /// The last schema of each table seen in this session. Dropped tables stay, because swapping two tables looks like
    /// a drop.
    schemas: BTreeMap<TableId, Arc<TableSchema>>,
    identities: BTreeMap<TableId, CatalogIds>,
    /// The groups of tables that share rows, keyed by their parent table.
    families: BTreeMap<TableId, TableFamily>,
    /// The masks for nested fields, for each table of messages or documents that has a mask.
    field_masks: BTreeMap<TableId, Arc<FieldMask>>,
    /// Whether all initial tables are known. These are the tables that the user wrote the rules for. Tables that appear
    /// later inherit masks.
    has_initial_tables: bool,
    /// Whether the rules have been checked against the current `schemas`.
    are_rules_checked: bool,
}

impl State {
    /// Records in a table's mask which of its hidden names have matched a nested field.
    fn record_found_fields(&mut self, id: &TableId) {
        let Some((fields, mask)) = self.field_masks.get(id).zip(self.masks.get_mut(id)) else { return };
        for name in fields.matched_names() {
            if !mask.found_nested.contains(name) {
                Arc::make_mut(mask).found_nested.insert(name.clone());
                self.changed.insert(id.clone());
            }
        }
    }
}

impl Masks {
    /// Starts from a checkpoint's masks. They stay in force even if their rules have been removed. The one exception is
    /// an edit of a table's own transform that the user has accepted with `on-edit`.
    pub fn new(rules: Arc<MaskRules>, stored: &TableMasks) -> Self {
        let mut state = State { masks: stored.clone(), ..State::default() };
        for (id, mask) in state.masks.iter_mut().filter(|_| rules.accepts_edits) {
            let is_lifted = |HiddenColumn { rule, .. }: &HiddenColumn| {
                rule.is_transform && rule.table == *id && !rules.hides(id, &rule.column)
            };
            if mask.hidden.values().any(is_lifted) {
                Arc::make_mut(mask).hidden.retain(|_, hidden| !is_lifted(hidden));
                state.changed.insert(id.clone());
            }
        }
        Self { rules, state: Arc::new(Mutex::new(state)) }
    }

    /// Whether anything at all may be hidden in this pipeline.
    pub fn is_active(&self) -> bool {
        self.rules.may_hide_columns() || self.state().masks.values().any(|mask| !mask.hidden.is_empty())
    }

    /// Whether a value of this column must stay out of logs and dead letters. If `table` is `None`, a column of this
    /// name in any table counts.
    pub fn hides(&self, table: Option<&TableId>, column: &str) -> bool {
        let state = self.state();
        match table.filter(|id| state.schemas.contains_key(id)) {
            Some(id) => {
                let mask = state.masks.get(id);
                self.rules.hides(mask.and_then(|mask| mask.transform_of.as_ref()).unwrap_or(id), column)
                    || mask.is_some_and(|mask| mask.find_hidden(column).is_some())
            }
            None => {
                table.map_or_else(|| self.rules.hides_in_any_table(column), |id| self.rules.hides(id, column))
                    || state.masks.values().any(|mask| mask.find_hidden(column).is_some())
            }
        }
    }

    /// The columns of a table's last schema that the source must not be asked for.
    pub fn excluded_columns(&self, id: &TableId) -> BTreeSet<String> {
        let state = self.state();
        let known = state.masks.get(id).zip(state.schemas.get(id));
        known.map(|(mask, schema)| mask.excluded_columns(schema)).unwrap_or_default()
    }

    /// The columns that would be excluded if the table got this schema.
    pub fn would_exclude(&self, id: &TableId, schema: &TableSchema, identity: Option<&CatalogIds>) -> BTreeSet<String> {
        let state = self.state();
        let inputs = MaskInputs {
            rules: &self.rules,
            state: &state,
            id,
            schema,
            identity,
            schema_event: SchemaEvent::Discovered,
        };
        inputs.compute_mask().excluded_columns(schema)
    }

    /// The globs of the excluded fields, for a table whose fields are not known in advance.
    pub fn excluded_patterns(&self, id: &TableId) -> Vec<Glob> {
        let Some(mask) = self.state().masks.get(id).cloned() else { return Vec::new() };
        // If some fields may be revealed, patterns are left out, because a pattern would exclude those fields too.
        let has_exceptions = self.rules.columns.may_reveal_in(id);
        let excluded = mask.masked_before_transform().filter(|(_, hidden)| hidden.treatment == Treatment::Exclude);
        excluded
            .filter(|(_, hidden)| !(hidden.is_pattern && has_exceptions))
            .filter_map(|(name, hidden)| hidden.glob(name))
            .collect()
    }

    /// Whether a column is hashed before any transform sees it. The column need not exist yet.
    pub fn hashes(&self, id: &TableId, column: &str) -> bool {
        let remembered = || {
            let mask = self.state().masks.get(id)?.clone();
            mask.find_hidden(column).filter(|hidden| hidden.known_as.is_none()).map(|hidden| hidden.treatment)
        };
        self.rules.columns.treatment(id, column).or_else(remembered) == Some(Treatment::Hash)
    }

    /// Whether a field that has had both names has to be stored under the name `new`, for the globs to hide it. Unlike
    /// [`FieldMask::prefers_name`], this needs no schema of the table.
    pub fn prefers_name(&self, id: &TableId, old: &str, new: &str) -> bool {
        self.rules.columns.prefers_name(id, old, new)
    }

    /// What is hidden within the values of a table of messages or documents, as of its last schema.
    pub fn field_mask(&self, id: &TableId) -> Option<Arc<FieldMask>> {
        self.state().field_masks.get(id).cloned()
    }

    /// Whether the key of a table's last schema has a hidden column.
    pub fn hides_key(&self, id: &TableId) -> bool {
        let state = self.state();
        let known = state.masks.get(id).zip(state.schemas.get(id));
        known.is_some_and(|(mask, schema)| {
            schema.key.iter().any(|index| mask.is_secret_key_column(&schema.columns[*index]))
        })
    }

    /// Records the server's ids of a table and its columns. Call this before sending the schema that they belong to.
    pub fn record_identity(&self, id: &TableId, identity: CatalogIds) {
        self.state().identities.insert(id.clone(), identity);
    }

    /// Forgets the catalog ids of all tables and columns, because they came from another server. Masks are then matched
    /// to tables and columns by name.
    pub fn forget_identities(&self) {
        let state = &mut *self.state();
        state.identities.clear();
        for (id, mask) in state.masks.iter_mut().filter(|(_, mask)| mask.identity.is_some()) {
            Arc::make_mut(mask).identity = None;
            state.changed.insert(id.clone());
        }
    }

    /// Records which tables share rows. Call this before sending the schemas of those tables.
    pub fn record_families(&self, families: impl IntoIterator<Item = TableFamily>) {
        self.state().families.extend(families.into_iter().map(|family| (family.parent.clone(), family)));
    }

    /// Records that the table `to` was renamed from `from`, or was created like it. Call this before sending the next
    /// schema of `to`.
    pub fn record_ancestor(&self, from: &TableId, to: &TableId) {
        let mut state = self.state();
        let Some(parent) = state.masks.get(from).filter(|_| from != to).cloned() else { return };
        Arc::make_mut(state.masks.entry(to.clone()).or_default()).add_ancestor(&parent);
        state.changed.insert(to.clone());
    }

    pub fn record_table_removed(&self, id: &TableId) {
        let state = &mut *self.state();
        if let Some(mask) = state.masks.get_mut(id) {
            Arc::make_mut(mask).is_gone = true;
            state.changed.insert(id.clone());
        }
    }

    /// Whether a table is known to have hidden columns, under this name or another. If a source finds several tables at
    /// once, it must send such tables first. The other tables may be copies of them, and may use the new names of their
    /// renamed columns.
    pub fn has_known_mask(&self, id: &TableId, identity: Option<&CatalogIds>) -> bool {
        let (state, number) = (self.state(), identity.map(|identity| identity.table));
        let has_number = |mask: &Arc<TableMask>| mask.identity.as_ref().is_some_and(|own| Some(own.table) == number);
        state.masks.contains_key(id) || state.masks.values().any(has_number)
    }

    /// Gives a table the mask for its new schema. Fails if the rules cannot be applied to it. The mask is stored even
    /// then, so that its columns are still hidden if the table is mirrored later.
    pub fn observe_schema(&self, id: &TableId, schema: &Arc<TableSchema>, schema_event: SchemaEvent) -> Result<()> {
        let state = &mut *self.state();
        if self.rules.is_empty() && state.masks.is_empty() {
            return Ok(());
        }
        state.record_found_fields(id);
        let identity = state.identities.get(id);
        let inputs = MaskInputs { rules: &self.rules, state, id, schema, identity, schema_event };
        let mut mask = inputs.compute_mask();
        let verdict = review_mask(&inputs, &mask);
        mask.is_withheld = verdict.is_err();
        if self.rules.has_catalog || mask.hidden.is_empty() {
            state.field_masks.remove(id);
        } else {
            state.field_masks.insert(id.clone(), Arc::new(FieldMask::new(id, schema, &mask, &self.rules)?));
        }
        let previous = state.masks.get(id);
        if previous.map_or(mask.is_withheld || mask.is_worth_storing(), |previous| **previous != mask) {
            state.masks.insert(id.clone(), Arc::new(mask));
            state.changed.insert(id.clone());
        }
        state.schemas.insert(id.clone(), schema.clone());
        state.has_initial_tables |= matches!(schema_event, SchemaEvent::Resumed);
        state.are_rules_checked = false;
        verdict
    }

    /// Whether the table's mask could not be applied to its last schema.
    pub fn is_withheld(&self, id: &TableId) -> bool {
        self.state().masks.get(id).is_some_and(|mask| mask.is_withheld)
    }

    /// Called before each checkpoint. For a source without a catalog, it fails if a rule matches nothing and seems to
    /// be a mistake. `has_read_all` is true if no more messages will come.
    pub fn on_barrier(&self, has_read_all: bool) -> Result<()> {
        let state = &mut *self.state();
        state.has_initial_tables |= !state.schemas.is_empty();
        for id in Vec::from_iter(state.field_masks.keys().cloned()) {
            state.record_found_fields(&id);
        }
        // If the source has a catalog, the rules were already checked against it before the run started.
        if !self.rules.has_catalog && state.has_initial_tables && (has_read_all || !state.are_rules_checked) {
            // A database without a catalog of columns (MongoDB) lists all of its tables, but may show a new field at
            // any time. For messages, the tables and the columns are both complete only after the last message.
            let has_all_columns = has_read_all && !self.rules.can_copy_again;
            let has_all_tables = has_all_columns || self.rules.can_copy_again;
            KnownTables { rules: &self.rules, state, has_all_tables, has_all_columns, partly_visible_tables: &[] }
                .check()?;
            state.are_rules_checked = true;
        }
        Ok(())
    }

    /// The masks that a catalog's tables would get. Fails for a rule that cannot be applied or matches nothing.
    pub fn masks_for_catalog(self, tables: &[DiscoveredTable]) -> Result<TableMasks> {
        self.record_families(tables.iter().filter_map(|table| table.family.clone()));
        // Logging is off here, because the run that follows logs the same warnings.
        tracing::subscriber::with_default(NoSubscriber::new(), || {
            tables.iter().try_for_each(|DiscoveredTable { id, schema, identity, .. }| {
                identity.iter().for_each(|identity| self.record_identity(id, identity.clone()));
                // A table that has already failed because of its mask must not keep the others from starting.
                let has_failed = self.is_withheld(id);
                self.observe_schema(id, schema, SchemaEvent::Discovered)
                    .or_else(|error| has_failed.then_some(()).ok_or(error))
            })
        })?;
        let partly_seen = Vec::from_iter(tables.iter().filter(|table| table.has_unseen_columns).map(|table| &table.id));
        let (rules, state) = (&*self.rules, &*self.state());
        KnownTables { rules, state, has_all_tables: true, has_all_columns: true, partly_visible_tables: &partly_seen }
            .check()?;
        Ok(state.masks.clone())
    }

    /// The masks that have changed since the last call.
    pub fn take_changes(&self) -> TableMasks {
        let state = &mut *self.state();
        let changed = std::mem::take(&mut state.changed).into_iter();
        changed.filter_map(|id| Some((id.clone(), state.masks.get(&id)?.clone()))).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
