//! Tracks tables whose rows can change without row events of their own: MERGE tables and their members, MEMORY tables,
//! tables that are stored on another server, and tables that a cascade can reach through foreign keys that the user may
//! not read.
//!
//! Such a table is marked as stale when it may have changed, and is then copied again. Every statement can make it
//! stale again, so a running copy is allowed to finish instead of being restarted. While the table waits for its next
//! copy, its row events are still applied.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::catalog::{self, CatalogTable};
use super::connection::Connection;
use super::engine::Engine;
use super::foreign_keys::ForeignKeys;
use super::log::MySqlTables;
use super::read_position::ReadPosition;
use super::row_events::{Operation, RowsEvent, TableMap};
use super::table::MySqlTable;
use super::table_maps::TableMaps;
use crate::changelog::TableId;
use crate::connector::masks::TableFamily;
use crate::error::{Kind, Result};

/// The minimum pause between two copies of a remote table. Changes to such a table cannot be detected, so it is always
/// stale.
const MIN_REMOTE_COPY_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UnloggedChanges {
    /// The followed tables whose row events do not describe their contents. Those events are skipped.
    #[serde(rename = "only_copied")]
    copy_only_tables: BTreeSet<TableId>,
    /// Pairs of a followed MERGE table and one of its members. Former members are kept, because the reader may still be
    /// at a position at which they were members.
    members: BTreeSet<(TableId, TableId)>,
    stale: BTreeSet<TableId>,
    /// The stale tables whose copy was allowed to finish without the binlog's changes (see `recopy.rs`). Their row
    /// events are skipped until their next copy.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    outdated: BTreeSet<TableId>,
    #[serde(skip)]
    remote: BTreeSet<TableId>,

    /// When each stale or remote table was last seen being copied in this run.
    #[serde(skip)]
    last_copied_at: BTreeMap<TableId, Instant>,
    /// The stale tables that were being copied when [`Self::tables_due_for_copy`] was last called.
    #[serde(skip)]
    were_copying: BTreeSet<TableId>,
}

impl UnloggedChanges {
    pub fn is_copy_only(&self, id: &TableId) -> bool {
        self.copy_only_tables.contains(id) || self.is_outdated(id)
    }

    pub fn is_outdated(&self, id: &TableId) -> bool {
        self.outdated.contains(id)
    }

    /// Records that the table's running copy gets no more changes from the log.
    pub fn mark_outdated(&mut self, id: &TableId) {
        self.outdated.insert(id.clone());
        self.stale.insert(id.clone());
        self.last_copied_at.insert(id.clone(), Instant::now());
    }

    /// The followed MERGE tables with their members.
    pub fn merge_families(&self) -> impl Iterator<Item = TableFamily> {
        let mut members: BTreeMap<&TableId, BTreeSet<TableId>> = BTreeMap::new();
        for (merge, member) in &self.members {
            members.entry(merge).or_default().insert(member.clone());
        }
        members.into_iter().map(|(merge, members)| TableFamily { parent: merge.clone(), members, columns: None })
    }

    /// Records the engine of a table that the run resumes with. Returns false if the table needs a new copy, because it
    /// was built from row events although its engine's events do not describe its contents.
    pub fn try_resume_table(&mut self, id: &TableId, engine: Engine) -> bool {
        match engine {
            Engine::Remote => drop(self.remote.insert(id.clone())),
            Engine::Memory => drop(self.stale.insert(id.clone())),
            _ => {}
        }
        engine.logs_its_rows() || self.is_copy_only(id)
    }

    /// Must be called for every copy that starts, whatever its reason.
    pub fn record_copy_start(&mut self, id: &TableId, found: &CatalogTable) {
        for (set, belongs) in [
            (&mut self.copy_only_tables, !found.engine.logs_its_rows()),
            (&mut self.remote, found.engine == Engine::Remote),
        ] {
            match belongs {
                true => set.insert(id.clone()),
                false => set.remove(id),
            };
        }
        self.members.retain(|(merge, _)| merge != id || found.engine == Engine::Merge);
        self.members.extend(found.definition.members.iter().map(|member| (id.clone(), member.clone())));
        self.outdated.remove(id);
        if self.stale.remove(id) || found.engine == Engine::Remote {
            self.last_copied_at.insert(id.clone(), Instant::now());
        }
    }

    /// Returns the stale tables whose next copy may start. A run that exits when it has caught up (`once`) copies each
    /// of them only once.
    pub fn tables_due_for_copy(&mut self, tables: &MySqlTables, once: bool) -> Vec<TableId> {
        let (now, is_followed) = (Instant::now(), |id: &TableId| tables.source_schema(id).is_some());
        for set in [&mut self.copy_only_tables, &mut self.stale, &mut self.outdated, &mut self.remote] {
            set.retain(is_followed);
        }
        self.members.retain(|(merge, _)| is_followed(merge));
        self.last_copied_at.retain(|id, _| is_followed(id));
        self.last_copied_at.iter_mut().filter(|(id, _)| tables.copies.is_copying(id)).for_each(|(_, last)| *last = now);
        // A copy that has just finished must be published by a checkpoint before the next one starts.
        let copying = self.stale.iter().filter(|id| tables.copies.is_copying(id)).cloned().collect();
        let were_copying = std::mem::replace(&mut self.were_copying, copying);
        let is_due = |id: &&TableId| match self.last_copied_at.get(id) {
            // A `once` run cannot wait for a running copy to finish, because the run would exit at that point.
            last if once => last.is_none(),
            Some(last) if self.remote.contains(id) && now < *last + MIN_REMOTE_COPY_PAUSE => false,
            _ => !tables.copies.is_copying(id) && !were_copying.contains(*id) && tables.backoff.pause_end(id).is_none(),
        };
        self.stale.union(&self.remote).filter(is_due).cloned().collect()
    }

    pub fn stale_tables(&self) -> &BTreeSet<TableId> {
        &self.stale
    }

    /// Returns the schema with which the current transaction's rows are applied to a table. Returns `None` if the table
    /// is not followed, if its copy already includes those rows, or if its row events do not describe its contents.
    pub fn schema_for_rows(
        &self,
        tables: &MySqlTables,
        position: &ReadPosition,
        id: &TableId,
    ) -> Option<Arc<MySqlTable>> {
        let is_in_copy = tables.copies.awaits_start(id)
            || tables.copies.snapshot(id).is_some_and(|snapshot| snapshot.includes(position));
        position.schema_of(tables, id).filter(|_| !is_in_copy && !self.is_copy_only(id))
    }

    /// Marks as stale the tables that a row event of the `written` table may have changed.
    pub fn mark_stale_after_rows(
        &mut self,
        tables: &MySqlTables,
        position: &ReadPosition,
        keys: &mut ForeignKeys,
        maps: &TableMaps,
        written: &TableMap,
        event: RowsEvent,
    ) {
        if self.members.iter().any(|(merge, _)| *merge == written.table) {
            self.mark_stale(tables, position, &written.table);
        }
        self.mark_merge_tables_stale(tables, position, &written.table);
        // For a statement on a MERGE table, the binlog has a table map event for each member too. That reveals the
        // members even if the user cannot see the MERGE table, or if it is gone by now.
        if maps.statement_has_several_maps() && self.schema_for_rows(tables, position, &written.table).is_none() {
            let is_member = |map: &&TableMap| {
                let is_alike = map.table != written.table && map.columns == written.columns;
                is_alike && tables.source_schema(&map.table).is_none_or(|table| !table.innodb)
            };
            for member in maps.statement_maps().filter(is_member) {
                self.mark_stale(tables, position, &member.table);
                self.mark_merge_tables_stale(tables, position, &member.table);
            }
        }
        if event.operation != Operation::Insert && event.may_hide_cascades {
            self.mark_stale_after_cascades(tables, position, keys, maps.unreadable_key_targets(tables, &written.table));
        }
    }

    /// Marks as stale the tables that an update or a delete may have changed through foreign keys that the user cannot
    /// see. `reached` holds the followed tables that the change may have cascaded to and whose own foreign keys the
    /// user cannot see.
    pub fn mark_stale_after_cascades(
        &mut self,
        tables: &MySqlTables,
        position: &ReadPosition,
        keys: &mut ForeignKeys,
        reached: BTreeSet<TableId>,
    ) {
        for id in Vec::from_iter(keys.unreadable_key_descendants().difference(&self.stale).cloned()) {
            self.mark_stale(tables, position, &id);
        }
        if !reached.is_empty() {
            for id in keys.graph(tables).descendants(&reached).union(&reached) {
                self.mark_stale(tables, position, id);
            }
        }
    }

    /// Marks as stale the tables that a statement has changed by truncating or writing the table `id`: its members if
    /// it is a MERGE table, and the MERGE tables that it is a member of.
    pub async fn mark_stale_after_statement(
        &mut self,
        connection: &mut Connection,
        tables: &MySqlTables,
        position: &ReadPosition,
        id: &TableId,
    ) -> Result<()> {
        self.mark_merge_tables_stale(tables, position, id);
        let known = self.members.iter().filter(|(merge, _)| merge == id);
        let mut members = Vec::from_iter(known.map(|(_, member)| member.clone()));
        let could_be_affected = |id: &TableId| tables.source_schema(id).is_some_and(|table| !table.innodb);
        if tables.source_schema(id).is_none() && tables.ids().iter().any(could_be_affected) {
            match catalog::definition(connection, id).await {
                // The locked table may be a MERGE table with any members.
                Err(_) if connection.last_error_is_lock_timeout() => {
                    members.extend(tables.ids().into_iter().filter(could_be_affected));
                }
                Err(error) if error.kind() == Kind::Unreachable => return Err(error),
                definition => members.extend(definition.into_iter().flatten().flat_map(|table| table.members)),
            }
        }
        for member in members {
            self.mark_stale(tables, position, &member);
            self.mark_merge_tables_stale(tables, position, &member);
        }
        Ok(())
    }

    /// Marks as stale the MERGE tables that have the `changed` table as a member.
    pub fn mark_merge_tables_stale(&mut self, tables: &MySqlTables, position: &ReadPosition, changed: &TableId) {
        let merges = self.members.iter().filter(|(_, member)| member == changed);
        for merge in Vec::from_iter(merges.map(|(merge, _)| merge.clone())) {
            self.mark_stale(tables, position, &merge);
        }
    }

    /// Marks a table as stale, unless it is not followed or its copy includes the current transaction.
    fn mark_stale(&mut self, tables: &MySqlTables, position: &ReadPosition, id: &TableId) {
        if position.schema_of(tables, id).is_some() && !tables.copies.is_deferred(id) {
            self.stale.insert(id.clone());
        }
    }
}
