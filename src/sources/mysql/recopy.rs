//! Copies tables again when the binlog cannot express what has happened to them.

use std::collections::BTreeSet;
use std::slice;

use super::catalog::{self, CatalogTable};
use super::log::MySqlTables;
use super::read_position::ReadPosition;
use super::table::MySqlTable;
use super::tracker::TableTracker;
use crate::changelog::TableId;
use crate::error::Result;

impl TableTracker {
    /// Starts a table's copy from the current position, or drops the table if it is gone.
    pub async fn copy_again(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        id: &TableId,
        reason: &str,
    ) -> Result<()> {
        let mut pending = vec![(id.clone(), reason)];
        while let Some((id, reason)) = pending.pop() {
            // The definition is read afresh, so a pending comparison of the table's schema with the catalog is dropped.
            self.clear_expected_schema(&id);
            let (before, current) =
                (tables.source_schema(&id).cloned(), self.session.read_table_definition(position, &id).await?);
            // The unread part of the binlog may still contain a cascade through a foreign key that has since been
            // dropped. The new schema lacks that key, so inlet could not pass such a cascade on to the tables that
            // refer to this one. They are copied again too.
            let is_gone = |key| current.as_ref().is_none_or(|(current, _)| !current.foreign_keys.contains(key));
            if before.iter().flat_map(|before| &before.foreign_keys).any(is_gone) {
                let children = self.foreign_keys.referencing_keys(tables, &id).into_iter().map(|(child, _)| child);
                let behind = children.filter(|child| *child != id && position.schema_of(tables, child).is_some());
                let reason = "a table that it refers to has lost a foreign key";
                pending.extend(BTreeSet::from_iter(behind).into_iter().map(|child| (child, reason)));
            }
            match current {
                Some((table, found)) => self.start_copy(tables, &id, (table, &found), reason).await?,
                None if before.is_some() => {
                    catalog::confirm_dropped(&self.session.config.server, slice::from_ref(&id)).await?;
                    tables.drop_table(&id).await?;
                }
                None => {}
            }
        }
        Ok(())
    }

    pub(super) async fn start_copy(
        &mut self,
        tables: &mut MySqlTables,
        id: &TableId,
        (table, found): (MySqlTable, &CatalogTable),
        reason: &str,
    ) -> Result<()> {
        // A `MERGE` table and its members share their rows, so a column that is hashed or excluded in one of them must
        // be hidden in all of them.
        tables.masks().record_families(found.merge_family(id));
        tables.start_copy(id, table, found.size, reason).await?;
        self.unlogged.record_copy_start(id, found);
        // If cascades can reach the table, this tells a sink such as Kafka to keep the copied rows for them.
        tables.send_cascade_notice(id).await
    }

    pub async fn copy_again_if_changed(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        id: &TableId,
    ) -> Result<()> {
        let current = self.session.read_table_definition(position, id).await?;
        let is_unchanged = current
            .zip(tables.source_schema(id))
            .is_some_and(|((current, _), known)| current.same_columns(known) && current.key_index == known.key_index);
        if is_unchanged { Ok(()) } else { self.copy_again(tables, position, id, "its definition has changed").await }
    }

    /// Copies each of the given tables again. Skips tables that are not followed, and tables whose copy already
    /// includes the current transaction.
    pub async fn copy_each_again(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        ids: BTreeSet<TableId>,
        reason: &str,
    ) -> Result<()> {
        for id in ids {
            if position.schema_of(tables, &id).is_some() {
                self.copy_again(tables, position, &id, reason).await?;
            }
        }
        Ok(())
    }

    pub async fn copy_all_again(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        reason: &str,
    ) -> Result<()> {
        self.copy_each_again(tables, position, tables.ids().into_iter().collect(), reason).await
    }

    /// Copies tables again whose rows have changed, but whose definitions have not. A copy that is still waiting to
    /// start is left alone, because it will see the change.
    pub async fn copy_changed_rows(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        mut ids: BTreeSet<TableId>,
        reason: &str,
    ) -> Result<()> {
        ids.iter().for_each(|id| self.unlogged.mark_merge_tables_stale(tables, position, id));
        ids.retain(|id| !tables.copies.is_deferred(id));
        self.copy_each_again(tables, position, ids, reason).await
    }

    /// Copies tables again whose rows have changed in an unknown way, along with all tables that those changes can have
    /// cascaded to.
    pub async fn copy_with_descendants(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        mut ids: BTreeSet<TableId>,
        reason: &str,
    ) -> Result<()> {
        let descendants = self.foreign_keys.graph(tables).descendants(&ids);
        ids.extend(descendants);
        self.copy_changed_rows(tables, position, ids, reason).await
    }

    /// Copies the stale tables (see `unlogged.rs`) that are due for a new copy. `once` is true if the run exits when it
    /// has caught up.
    pub async fn copy_stale_tables(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        once: bool,
    ) -> Result<()> {
        for id in self.unlogged.tables_due_for_copy(tables, once) {
            self.copy_again(tables, position, &id, "it may have changes that the binlog does not record").await?;
        }
        let stale = self.unlogged.stale_tables().iter().filter(|id| !tables.copies.is_copying(id));
        tables.gauges.set_stale_tables(stale.map(TableId::to_string).collect());
        Ok(())
    }

    /// Starts the copy of each table that is marked as needing one, once no cascade can reach it through another
    /// table that is still being copied.
    pub async fn start_deferred_copies(&mut self, tables: &mut MySqlTables, position: &ReadPosition) -> Result<()> {
        let held = tables.copies.tables_needing_copy();
        let may_propagate_cascade = |id: &TableId| {
            tables.copies.is_copying(id)
                && !held.contains(id)
                && tables.source_schema(id).is_some_and(|table| !table.foreign_keys.is_empty())
        };
        let can_start = |id: &&TableId| {
            tables
                .source_schema(id)
                .is_some_and(|table| !table.foreign_keys.iter().any(|key| may_propagate_cascade(&key.parent)))
        };
        for id in Vec::from_iter(held.iter().filter(can_start)) {
            self.copy_again(
                tables,
                position,
                id,
                "its copy was postponed until the tables that it references were ready",
            )
            .await?;
        }
        Ok(())
    }
}
