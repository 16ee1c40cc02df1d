//! Which tables a change of a row can cascade to.

use std::collections::{BTreeSet, HashMap};

use super::catalog;
use super::log::MySqlLog;
use super::table::same_name;
use crate::changelog::{Action, TableId};
use crate::error::{Kind as ErrorKind, Result};
use crate::sources::database::Tables;
use crate::sources::mysql_dialect::sql::ForeignKey;

/// A child, and one of its keys.
pub type Edge = (TableId, ForeignKey);

#[derive(Default)]
pub struct Graph {
    /// That of the tables which it was made from.
    revision: Option<u64>,
    by_parent: HashMap<TableId, Vec<Edge>>,
}

/// How an edge is reached: its parent's rows are deleted, or updated.
#[derive(Clone, PartialEq)]
pub struct Hit {
    pub edge: Edge,
    pub deleted: bool,
}

impl Hit {
    pub fn action(&self) -> Option<Action> {
        if self.deleted { self.edge.1.on_delete } else { self.edge.1.on_update }
    }

    /// Whether the result depends on which of the two the server takes first.
    pub fn competes_with(&self, other: &Hit) -> bool {
        let ((child, key), (other_child, other_key)) = (&self.edge, &other.edge);
        let overlap =
            child == other_child && key != other_key && key.columns.iter().any(|it| other_key.columns.contains(it));
        overlap && self.action() == Some(Action::SetNull)
    }

    pub fn deletes_children(&self) -> bool {
        self.deleted && self.action() == Some(Action::Cascade)
    }
}

impl Graph {
    pub fn hits(&self, parent: &TableId, deleted: bool) -> impl Iterator<Item = Hit> {
        let edges = self.by_parent.get(parent).into_iter().flatten();
        edges.map(move |edge| Hit { edge: edge.clone(), deleted }).filter(|hit| hit.action().is_some())
    }

    /// The tables that any change of these can cascade to.
    pub fn descendants(&self, parents: &BTreeSet<TableId>) -> BTreeSet<TableId> {
        let mut hits = Vec::from_iter(parents.iter().flat_map(|id| self.hits(id, true).chain(self.hits(id, false))));
        self.spread(&mut hits);
        hits.into_iter().map(|hit| hit.edge.0).collect()
    }

    /// Adds all that the given hits lead to.
    pub fn spread(&self, hits: &mut Vec<Hit>) {
        let mut next = 0;
        while let Some(hit) = hits.get(next).cloned() {
            let changed = |name: &String| hit.edge.1.columns.iter().any(|column| same_name(column, name));
            for onward in self.hits(&hit.edge.0, hit.deletes_children()) {
                if (onward.deleted || onward.edge.1.parent_columns.iter().any(changed)) && !hits.contains(&onward) {
                    hits.push(onward);
                }
            }
            next += 1;
        }
    }
}

impl MySqlLog {
    pub(super) fn graph(&mut self, tables: &Tables<Self>) -> &Graph {
        if self.graph.revision != Some(tables.revision) {
            let keys = |id: TableId| {
                Vec::from_iter(
                    tables.shape(&id).iter().flat_map(|it| &it.foreign_keys).map(|key| (id.clone(), key.clone())),
                )
            };
            let mut by_parent = HashMap::<_, Vec<_>>::new();
            let unfollowed = self.memo.unfollowed_keys.iter().filter(|(child, _)| tables.shape(child).is_none());
            for (child, mut key) in tables.ids().into_iter().flat_map(keys).chain(unfollowed.cloned()) {
                key.parent = self.stored(tables, key.parent);
                by_parent.entry(key.parent.clone()).or_default().push((child, key));
            }
            self.graph = Graph { revision: Some(tables.revision), by_parent };
        }
        &self.graph
    }

    /// The tables with a key to this one that acts.
    pub(super) fn children(&mut self, tables: &Tables<Self>, parent: &TableId) -> Vec<Edge> {
        self.graph(tables).by_parent.get(parent).cloned().unwrap_or_default()
    }

    /// Learns the keys of the tables that are not followed, but that a cascade can come through. Known ones stay,
    /// because the log may be from before their removal.
    pub(super) async fn learn_unfollowed_keys(&mut self, tables: &Tables<Self>) -> Result<()> {
        let (mut pending, mut seen) = (Vec::from_iter(self.graph(tables).by_parent.keys().cloned()), BTreeSet::new());
        let mut unreadable = BTreeSet::new();
        while let Some(id) = pending.pop() {
            if tables.shape(&id).is_some() || !seen.insert(id.clone()) {
                continue;
            }
            let definition = match catalog::definition(&mut self.connection, &id).await {
                Err(error) if error.kind() == ErrorKind::Setup => {
                    unreadable.insert(id.clone());
                    None
                }
                definition => definition?,
            };
            for key in definition.into_iter().flat_map(|definition| definition.foreign_keys) {
                pending.push(key.parent.clone());
                self.memo.unfollowed_keys.insert((id.clone(), key));
            }
        }
        for id in unreadable.difference(&self.unreadable_parents) {
            tracing::warn!(
                "cannot read the foreign keys of {id}, so after any update or delete on the server, the tables that \
                 refer to it are copied again; grant SELECT on it"
            );
        }
        self.graph.revision = None;
        self.memo.unlogged.behind_unknown_keys = self.graph(tables).descendants(&unreadable);
        self.unreadable_parents = unreadable;
        Ok(())
    }
}
