//! Tracks foreign keys, to find the tables that a change of a row can cascade to.

use std::collections::{BTreeSet, HashMap};

use super::catalog;
use super::connection::Connection;
use super::log::MySqlTables;
use super::names::{NameCase, same_name};
use crate::changelog::{Action, TableId};
use crate::error::{Kind as ErrorKind, Result};
use crate::sources::mysql_dialect::sql::ForeignKey;

/// A child table, and one of its foreign keys.
pub type Edge = (TableId, ForeignKey);

/// The foreign keys that have an action, by the table that they refer to.
#[derive(Default)]
pub struct Graph {
    /// The revision of the followed tables that the graph was built from.
    revision: Option<u64>,
    by_parent: HashMap<TableId, Vec<Edge>>,
}

/// A foreign key whose action is triggered, because rows of its parent table are deleted or updated.
#[derive(Clone, PartialEq)]
pub struct Hit {
    pub edge: Edge,
    /// True if the parent's rows are deleted, false if they are updated.
    pub deleted: bool,
}

impl Hit {
    pub fn action(&self) -> Option<Action> {
        if self.deleted { self.edge.1.on_delete } else { self.edge.1.on_update }
    }

    /// Whether the result depends on which of the two keys the server acts on first.
    pub fn competes_with(&self, other: &Hit) -> bool {
        let ((child, key), (other_child, other_key)) = (&self.edge, &other.edge);
        let overlap = child == other_child
            && key != other_key
            && key.columns.iter().any(|column| other_key.columns.contains(column));
        overlap && self.action() == Some(Action::SetNull)
    }

    pub fn deletes_children(&self) -> bool {
        self.deleted && self.action() == Some(Action::Cascade)
    }
}

impl Graph {
    /// Returns the foreign keys that act when rows of `parent` are deleted, or updated if `deleted` is false.
    pub fn hits(&self, parent: &TableId, deleted: bool) -> impl Iterator<Item = Hit> {
        let edges = self.by_parent.get(parent).into_iter().flatten();
        edges.map(move |edge| Hit { edge: edge.clone(), deleted }).filter(|hit| hit.action().is_some())
    }

    /// Returns the tables that any change in one of the `parents` can cascade to.
    pub fn descendants(&self, parents: &BTreeSet<TableId>) -> BTreeSet<TableId> {
        let mut hits = Vec::from_iter(parents.iter().flat_map(|id| self.hits(id, true).chain(self.hits(id, false))));
        self.spread(&mut hits);
        hits.into_iter().map(|hit| hit.edge.0).collect()
    }

    /// Extends `hits` with all further actions that they trigger, directly or indirectly.
    pub fn spread(&self, hits: &mut Vec<Hit>) {
        let mut next = 0;
        while let Some(hit) = hits.get(next).cloned() {
            let is_changed = |name: &String| hit.edge.1.columns.iter().any(|column| same_name(column, name));
            for next_hit in self.hits(&hit.edge.0, hit.deletes_children()) {
                if (next_hit.deleted || next_hit.edge.1.parent_columns.iter().any(is_changed))
                    && !hits.contains(&next_hit)
                {
                    hits.push(next_hit);
                }
            }
            next += 1;
        }
    }
}

/// The foreign keys that can change the rows of followed tables.
pub struct ForeignKeys {
    name_case: NameCase,
    graph: Graph,
    /// The keys of tables that are not followed, and that a cascade can pass through.
    unfollowed_keys: BTreeSet<Edge>,
    /// The tables that foreign keys refer to, and whose own keys the user may not read.
    unreadable_parents: BTreeSet<TableId>,
    /// The tables that a cascade can reach through one of the unreadable parents.
    behind_unknown_keys: BTreeSet<TableId>,
}

impl ForeignKeys {
    pub fn new(name_case: NameCase, unfollowed_keys: BTreeSet<Edge>) -> Self {
        Self {
            name_case,
            graph: Graph::default(),
            unfollowed_keys,
            unreadable_parents: BTreeSet::new(),
            behind_unknown_keys: BTreeSet::new(),
        }
    }

    pub fn unfollowed_keys(&self) -> &BTreeSet<Edge> {
        &self.unfollowed_keys
    }

    pub fn behind_unknown_keys(&self) -> &BTreeSet<TableId> {
        &self.behind_unknown_keys
    }

    /// Returns the graph, after rebuilding it if the schema of any table has changed.
    pub fn graph(&mut self, tables: &MySqlTables) -> &Graph {
        if self.graph.revision != Some(tables.revision) {
            let keys = |id: TableId| {
                let keys = tables.source_schema(&id).into_iter().flat_map(|table| &table.foreign_keys);
                Vec::from_iter(keys.map(|key| (id.clone(), key.clone())))
            };
            let mut by_parent = HashMap::<_, Vec<_>>::new();
            let unfollowed = self.unfollowed_keys.iter().filter(|(child, _)| tables.source_schema(child).is_none());
            for (child, mut key) in tables.ids().into_iter().flat_map(keys).chain(unfollowed.cloned()) {
                key.parent = self.name_case.stored(tables, key.parent);
                by_parent.entry(key.parent.clone()).or_default().push((child, key));
            }
            self.graph = Graph { revision: Some(tables.revision), by_parent };
        }
        &self.graph
    }

    /// The foreign keys that refer to `parent` and have an action, each with its own table.
    pub fn children(&mut self, tables: &MySqlTables, parent: &TableId) -> Vec<Edge> {
        self.graph(tables).by_parent.get(parent).cloned().unwrap_or_default()
    }

    /// Removes from `unfollowed_keys` the keys of tables that are now followed, because their schemas contain those
    /// keys.
    pub fn forget_followed(&mut self, tables: &MySqlTables) {
        self.unfollowed_keys.retain(|(child, _)| tables.source_schema(child).is_none());
    }

    /// Reads the foreign keys of tables that are not followed but that a cascade can pass through. Keys that are
    /// already known are kept even if the catalog no longer has them, because the reader may not have reached their
    /// removal yet.
    pub async fn learn_unfollowed(&mut self, connection: &mut Connection, tables: &MySqlTables) -> Result<()> {
        let mut pending = Vec::from_iter(self.graph(tables).by_parent.keys().cloned());
        let (mut seen, mut unreadable) = (BTreeSet::new(), BTreeSet::new());
        while let Some(id) = pending.pop() {
            if tables.source_schema(&id).is_some() || !seen.insert(id.clone()) {
                continue;
            }
            let definition = match catalog::definition(connection, &id).await {
                Err(error) if error.kind() == ErrorKind::Setup => {
                    unreadable.insert(id.clone());
                    None
                }
                definition => definition?,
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
        self.behind_unknown_keys = self.graph(tables).descendants(&unreadable);
        self.unreadable_parents = unreadable;
        Ok(())
    }
}
