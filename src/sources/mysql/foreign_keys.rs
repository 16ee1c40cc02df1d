//! Tracks foreign keys, to find the tables that a change of a row can cascade to.

use std::collections::{BTreeSet, HashMap};

use super::catalog;
use super::connection::Connection;
use super::log::MySqlTables;
use super::names::{NameCase, same_name};
use crate::changelog::{ReferentialAction, TableId};
use crate::error::{Kind as ErrorKind, Result};
use crate::sources::mysql_dialect::sql::ForeignKey;

/// A child table, and one of its foreign keys.
pub type ForeignKeyEdge = (TableId, ForeignKey);

/// The foreign keys that have an action, by the table that they refer to.
#[derive(Default)]
pub struct ForeignKeyGraph {
    /// The `schema_revision` of the followed tables when the graph was built.
    revision: Option<u64>,
    by_parent: HashMap<TableId, Vec<ForeignKeyEdge>>,
}

/// A foreign key whose action is triggered, because rows of its parent table are deleted or updated.
#[derive(Clone, PartialEq)]
pub struct TriggeredAction {
    pub edge: ForeignKeyEdge,
    /// True if the parent's rows are deleted, false if they are updated.
    pub is_parent_deleted: bool,
}

impl TriggeredAction {
    pub fn action(&self) -> Option<ReferentialAction> {
        if self.is_parent_deleted { self.edge.1.on_delete } else { self.edge.1.on_update }
    }

    /// Whether the result depends on which of the two keys the server acts on first.
    pub fn conflicts_with(&self, other: &TriggeredAction) -> bool {
        let ((child, key), (other_child, other_key)) = (&self.edge, &other.edge);
        let overlap = child == other_child
            && key != other_key
            && key.columns.iter().any(|column| other_key.columns.contains(column));
        overlap && self.action() == Some(ReferentialAction::SetNull)
    }

    pub fn deletes_children(&self) -> bool {
        self.is_parent_deleted && self.action() == Some(ReferentialAction::Cascade)
    }
}

impl ForeignKeyGraph {
    /// Returns the foreign keys that act when rows of `parent` are deleted, or updated if `is_parent_deleted` is false.
    pub fn triggered_actions(
        &self,
        parent: &TableId,
        is_parent_deleted: bool,
    ) -> impl Iterator<Item = TriggeredAction> {
        let edges = self.by_parent.get(parent).into_iter().flatten();
        edges
            .map(move |edge| TriggeredAction { edge: edge.clone(), is_parent_deleted })
            .filter(|triggered| triggered.action().is_some())
    }

    /// Returns the tables that any change in one of the `parents` can cascade to.
    pub fn descendants(&self, parents: &BTreeSet<TableId>) -> BTreeSet<TableId> {
        let mut actions = Vec::from_iter(
            parents.iter().flat_map(|id| self.triggered_actions(id, true).chain(self.triggered_actions(id, false))),
        );
        self.add_transitive_actions(&mut actions);
        actions.into_iter().map(|triggered| triggered.edge.0).collect()
    }

    /// Extends `actions` with all further actions that they trigger, directly or indirectly.
    pub fn add_transitive_actions(&self, actions: &mut Vec<TriggeredAction>) {
        let mut next = 0;
        while let Some(triggered) = actions.get(next).cloned() {
            let is_changed = |name: &String| triggered.edge.1.columns.iter().any(|column| same_name(column, name));
            for next_action in self.triggered_actions(&triggered.edge.0, triggered.deletes_children()) {
                if (next_action.is_parent_deleted || next_action.edge.1.parent_columns.iter().any(is_changed))
                    && !actions.contains(&next_action)
                {
                    actions.push(next_action);
                }
            }
            next += 1;
        }
    }
}

/// The foreign keys that can change the rows of followed tables.
pub struct ForeignKeys {
    name_case: NameCase,
    graph: ForeignKeyGraph,
    /// The foreign keys of tables that are not followed, and that a cascade can pass through.
    unfollowed_keys: BTreeSet<ForeignKeyEdge>,
    /// The tables that foreign keys refer to, and whose own foreign keys the user may not read.
    unreadable_parents: BTreeSet<TableId>,
    /// The tables that a cascade can reach through one of the unreadable parents.
    unreadable_key_descendants: BTreeSet<TableId>,
    /// The unfollowed tables whose foreign keys the last call of [`Self::load_unfollowed_keys`] tried to read.
    examined_parents: BTreeSet<TableId>,
    /// The `schema_revision` at the last call of [`Self::has_unexamined_parents`].
    examined_revision: Option<u64>,
}

impl ForeignKeys {
    pub fn new(name_case: NameCase, unfollowed_keys: BTreeSet<ForeignKeyEdge>) -> Self {
        Self {
            name_case,
            graph: ForeignKeyGraph::default(),
            unfollowed_keys,
            unreadable_parents: BTreeSet::new(),
            unreadable_key_descendants: BTreeSet::new(),
            examined_parents: BTreeSet::new(),
            examined_revision: None,
        }
    }

    pub fn unfollowed_keys(&self) -> &BTreeSet<ForeignKeyEdge> {
        &self.unfollowed_keys
    }

    pub fn unreadable_key_descendants(&self) -> &BTreeSet<TableId> {
        &self.unreadable_key_descendants
    }

    /// Returns the graph, after rebuilding it if the schema of any table has changed.
    pub fn graph(&mut self, tables: &MySqlTables) -> &ForeignKeyGraph {
        if self.graph.revision != Some(tables.schema_revision) {
            // Cascades still pass through a table that has been set aside, so its foreign keys are kept.
            let earlier = std::mem::take(&mut self.graph.by_parent).into_values().flatten();
            self.unfollowed_keys.extend(earlier.filter(|(child, _)| tables.is_set_aside(child)));
            let keys = |id: TableId| {
                let keys = tables.source_schema(&id).into_iter().flat_map(|table| &table.foreign_keys);
                Vec::from_iter(keys.map(|key| (id.clone(), key.clone())))
            };
            let mut by_parent = HashMap::<_, Vec<_>>::new();
            let unfollowed = self.unfollowed_keys.iter().filter(|(child, _)| tables.source_schema(child).is_none());
            for (child, mut key) in tables.ids().into_iter().flat_map(keys).chain(unfollowed.cloned()) {
                key.parent = self.name_case.stored_name(tables, key.parent);
                by_parent.entry(key.parent.clone()).or_default().push((child, key));
            }
            self.graph = ForeignKeyGraph { revision: Some(tables.schema_revision), by_parent };
        }
        &self.graph
    }

    /// The foreign keys that refer to `parent` and have an action, each with its own table.
    pub fn referencing_keys(&mut self, tables: &MySqlTables, parent: &TableId) -> Vec<ForeignKeyEdge> {
        self.graph(tables).by_parent.get(parent).cloned().unwrap_or_default()
    }

    /// Removes from `unfollowed_keys` the keys of tables that are now followed, because their schemas contain those
    /// keys.
    pub fn remove_followed_keys(&mut self, tables: &MySqlTables) {
        self.unfollowed_keys.retain(|(child, _)| tables.source_schema(child).is_none());
    }

    /// Whether a foreign key refers to an unfollowed table whose own foreign keys inlet has not yet tried to read. It
    /// returns true at most once for each `schema_revision`.
    pub fn has_unexamined_parents(&mut self, tables: &MySqlTables) -> bool {
        if self.examined_revision.replace(tables.schema_revision) == Some(tables.schema_revision) {
            return false;
        }
        self.graph(tables);
        let is_known = |id: &TableId| tables.source_schema(id).is_some() || self.examined_parents.contains(id);
        !self.graph.by_parent.keys().all(is_known)
    }

    /// Reads the foreign keys of tables that are not followed but that a cascade can pass through. Keys that are
    /// already known are kept even if the catalog no longer has them, because the reader may not have reached their
    /// removal yet. Returns the tables that are locked, whose keys count as unreadable until the next call.
    pub async fn load_unfollowed_keys(
        &mut self,
        connection: &mut Connection,
        tables: &MySqlTables,
    ) -> Result<BTreeSet<TableId>> {
        let mut pending = Vec::from_iter(self.graph(tables).by_parent.keys().cloned());
        let (mut seen, mut unreadable, mut locked) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        while let Some(id) = pending.pop() {
            if tables.source_schema(&id).is_some() || !seen.insert(id.clone()) {
                continue;
            }
            let definition = match catalog::definition(connection, &id).await {
                Ok(definition) => definition,
                Err(_) if connection.last_error_is_lock_timeout() => {
                    locked.insert(id.clone());
                    None
                }
                Err(error) if error.kind() == ErrorKind::Unreachable => return Err(error),
                Err(_) => {
                    unreadable.insert(id.clone());
                    None
                }
            };
            for key in definition.into_iter().flat_map(|definition| definition.foreign_keys) {
                pending.push(key.parent.clone());
                self.unfollowed_keys.insert((id.clone(), key));
            }
        }
        for id in unreadable.difference(&self.unreadable_parents) {
            tracing::warn!(
                "cannot read the foreign keys of {id}, so after any update or delete on the server, the tables that \
                 refer to it are copied again; grant SELECT on it"
            );
        }
        self.graph.revision = None;
        self.unreadable_key_descendants = self.graph(tables).descendants(&(&unreadable | &locked));
        self.unreadable_parents = unreadable;
        self.examined_parents = seen;
        Ok(locked)
    }
}
