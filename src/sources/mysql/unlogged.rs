//! Tables whose rows can change without row events of their own: MERGE tables and their members, MEMORY tables, tables
//! that are kept on another server, and those behind foreign keys that the user may not read.
//!
//! Such a table is marked as stale when it may have changed, and is then copied again. It can go stale with every
//! statement, so such a copy runs to its end, and the table takes the log's rows while it waits for the next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::catalog::{self, CatalogTable};
use super::changes::Operation;
use super::engine::Engine;
use super::events::{RowsEvent, TableMap};
use super::log::MySqlLog;
use crate::changelog::TableId;
use crate::error::{Kind, Result};
use crate::sources::database::Tables;

/// Nothing tells when a remote table has changed, so it is always stale.
const SHORTEST_PAUSE_OF_REMOTE_TABLE: Duration = Duration::from_secs(30);

#[derive(Default, Serialize, Deserialize)]
pub struct Unlogged {
    /// The followed tables whose row events do not say what they hold, and are passed over.
    only_copied: BTreeSet<TableId>,
    /// Each followed MERGE table with each of its members. Former members stay, since the log may be from their time.
    members: BTreeSet<(TableId, TableId)>,
    stale: BTreeSet<TableId>,
    #[serde(skip)]
    remote: BTreeSet<TableId>,
    /// The tables that a cascade can reach through a table whose own foreign keys are unknown.
    #[serde(skip)]
    pub behind_unknown_keys: BTreeSet<TableId>,
    /// When each stale or remote table was last seen being copied in this run.
    #[serde(skip)]
    last_copies: BTreeMap<TableId, Instant>,
}

impl Unlogged {
    pub fn is_only_copied(&self, id: &TableId) -> bool {
        self.only_copied.contains(id)
    }

    /// For a table that the run resumes with. Returns false if its rows were taken from a log that does not tell them.
    pub fn resume(&mut self, id: &TableId, engine: Engine) -> bool {
        match engine {
            Engine::Remote => drop(self.remote.insert(id.clone())),
            Engine::Memory => drop(self.stale.insert(id.clone())),
            _ => {}
        }
        engine.logs_its_rows() || self.is_only_copied(id)
    }

    /// For every copy that starts, whatever its reason.
    pub fn note_copy(&mut self, id: &TableId, found: &CatalogTable) {
        for (set, belongs) in
            [(&mut self.only_copied, !found.engine.logs_its_rows()), (&mut self.remote, found.engine == Engine::Remote)]
        {
            match belongs {
                true => set.insert(id.clone()),
                false => set.remove(id),
            };
        }
        self.members.retain(|(merge, _)| merge != id || found.engine == Engine::Merge);
        self.members.extend(found.definition.members.iter().map(|member| (id.clone(), member.clone())));
        if self.stale.remove(id) || found.engine == Engine::Remote {
            self.last_copies.insert(id.clone(), Instant::now());
        }
    }

    /// The stale tables whose next copy may start. A run that ends by itself copies each of them `once`.
    fn due(&mut self, tables: &Tables<MySqlLog>, once: bool) -> Vec<TableId> {
        let (now, is_followed) = (Instant::now(), |id: &TableId| tables.shape(id).is_some());
        for set in [&mut self.only_copied, &mut self.stale, &mut self.remote] {
            set.retain(is_followed);
        }
        self.members.retain(|(merge, _)| is_followed(merge));
        self.last_copies.retain(|id, _| is_followed(id));
        self.last_copies.iter_mut().filter(|(id, _)| tables.is_copying(id)).for_each(|(_, last)| *last = now);
        let is_due = |id: &&TableId| match self.last_copies.get(id) {
            // Such a run cannot wait for another copy to end, because it would end with it.
            last if once => last.is_none(),
            Some(last) if self.remote.contains(id) && now < *last + SHORTEST_PAUSE_OF_REMOTE_TABLE => false,
            _ => !tables.is_copying(id) && tables.backoff.pause_end(id).is_none(),
        };
        self.stale.union(&self.remote).filter(is_due).cloned().collect()
    }
}

impl MySqlLog {
    pub(super) async fn copy_stale_tables(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        for id in self.memo.unlogged.due(tables, self.once) {
            self.copy_table_again(tables, &id, "it may have changed in a way that the log does not tell").await?;
        }
        tables.gauges.set_stale_tables(
            self.memo.unlogged.stale.iter().filter(|id| !tables.is_copying(id)).map(TableId::to_string).collect(),
        );
        Ok(())
    }

    /// Marks the tables that a row event of `written` may have changed.
    pub(super) fn mark_stale_after_rows(&mut self, tables: &Tables<Self>, written: &TableMap, event: RowsEvent) {
        if self.memo.unlogged.members.iter().any(|(merge, _)| *merge == written.table) {
            self.mark_stale(tables, &written.table);
        }
        self.mark_merges_stale(tables, &written.table);
        // A statement on a MERGE table maps the members too. That tells them even if the user cannot see the table, or
        // it is gone by now.
        if self.statement_maps.len() > 1 && self.target(tables, &written.table).is_none() {
            let maps = self.statement_maps.iter().filter_map(|number| self.routes.get(number)).map(|route| &route.map);
            let is_member = |map: &TableMap| {
                let is_alike = map.table != written.table && map.columns == written.columns;
                is_alike && tables.shape(&map.table).is_none_or(|table| !table.innodb)
            };
            let members = maps.filter(|map| is_member(map)).map(|map| map.table.clone());
            for member in Vec::from_iter(members) {
                self.mark_stale(tables, &member);
                self.mark_merges_stale(tables, &member);
            }
        }
        if event.operation != Operation::Insert && event.hides_cascades {
            self.mark_stale_behind_unknown_keys(tables);
            let reached = self.mapped_tables_with_unseen_keys(tables, &written.table);
            self.mark_stale_with_descendants(tables, reached);
        }
    }

    /// The followed tables whose foreign keys the user may not see, and that the current statement may cascade to. Only
    /// MariaDB hides the keys, and it maps every table that a cascade can reach, once more if that is the written one.
    pub(super) fn mapped_tables_with_unseen_keys(&self, tables: &Tables<Self>, written: &TableId) -> BTreeSet<TableId> {
        if self.statement_maps.len() < 2 {
            return BTreeSet::new();
        }
        let mapped = || self.statement_maps.iter().filter_map(|number| Some(&self.routes.get(number)?.map.table));
        let is_reached = |id: &&TableId| *id != written || mapped().filter(|other| other == id).count() > 1;
        mapped()
            .filter(|id| tables.shape(id).is_some_and(|table| table.has_unseen_keys))
            .filter(is_reached)
            .cloned()
            .collect()
    }

    pub(super) fn mark_stale_with_descendants(&mut self, tables: &Tables<Self>, ids: BTreeSet<TableId>) {
        if !ids.is_empty() {
            for id in self.graph(tables).descendants(&ids).union(&ids) {
                self.mark_stale(tables, id);
            }
        }
    }

    /// For any update or delete on the server.
    pub(super) fn mark_stale_behind_unknown_keys(&mut self, tables: &Tables<Self>) {
        let unlogged = &self.memo.unlogged;
        for id in Vec::from_iter(unlogged.behind_unknown_keys.difference(&unlogged.stale).cloned()) {
            self.mark_stale(tables, &id);
        }
    }

    /// A statement that truncates or writes a MERGE table changes its members, and one on a member its MERGE tables.
    pub(super) async fn mark_stale_after_statement(&mut self, tables: &Tables<Self>, id: &TableId) -> Result<()> {
        self.mark_merges_stale(tables, id);
        let known = self.memo.unlogged.members.iter().filter(|(merge, _)| merge == id);
        let mut members = Vec::from_iter(known.map(|(_, member)| member.clone()));
        let could_be_affected = |id: &TableId| tables.shape(id).is_some_and(|table| !table.innodb);
        if tables.shape(id).is_none() && tables.ids().iter().any(could_be_affected) {
            match catalog::definition(&mut self.connection, id).await {
                Err(error) if error.kind() == Kind::Unreachable => return Err(error),
                definition => members.extend(definition.into_iter().flatten().flat_map(|it| it.members)),
            }
        }
        for member in members {
            self.mark_stale(tables, &member);
            self.mark_merges_stale(tables, &member);
        }
        Ok(())
    }

    /// Marks the MERGE tables that have this member.
    pub(super) fn mark_merges_stale(&mut self, tables: &Tables<Self>, changed: &TableId) {
        let merges = self.memo.unlogged.members.iter().filter(|(_, member)| member == changed);
        for merge in Vec::from_iter(merges.map(|(merge, _)| merge.clone())) {
            self.mark_stale(tables, &merge);
        }
    }

    /// Passes over tables that are not followed, and those whose copy holds the current transaction.
    fn mark_stale(&mut self, tables: &Tables<Self>, id: &TableId) {
        if self.follows(tables, id).is_some() && !tables.is_waiting(id) {
            self.memo.unlogged.stale.insert(id.clone());
        }
    }
}
