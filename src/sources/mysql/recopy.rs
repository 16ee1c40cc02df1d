//! Copies tables again when the binlog cannot express what has happened to them.
//!
//! A change that cannot be applied makes a running copy start over. So that a stream of such changes cannot keep a copy
//! from ending, a table's third copy in a row is read in one snapshot, with a backlog. Cascades and partial rows wait in
//! that backlog. Any other such change lets the copy finish as of an earlier time, and the table is then stale until its
//! next copy.

use std::collections::BTreeSet;

use super::log::MySqlTables;
use super::read_position::ReadPosition;
use super::session::Definition;
use super::table::MAX_INTERRUPTIONS;
use super::tracker::TableTracker;
use crate::changelog::TableId;
use crate::error::Result;
use crate::events::InternalEvent;

/// A change that coincides with the start of a snapshot interrupts a copy before it has read much, and the next attempt
/// may well succeed. So such changes may interrupt more copies than [`MAX_INTERRUPTIONS`].
const MAX_INTERRUPTIONS_AT_START: u32 = 5;

impl TableTracker {
    /// Starts a table's copy from the current position, or drops the table if it is gone. The copy of a locked table
    /// starts once the lock is released. A table that cannot be mirrored fails.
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
            if tables.is_set_aside(&id) {
                continue;
            }
            let current = match self.locked.contains(&id) {
                true => Definition::Locked,
                false => self.session.read_table_definition(position, &id).await?,
            };
            // The unread part of the binlog may still contain a cascade through a foreign key that has since been
            // dropped. The keys of a table that is locked or refused are remembered until its next copy.
            let is_gone = |key| match &current {
                Definition::Found(found) => !found.0.foreign_keys.contains(key),
                Definition::Missing => true,
                Definition::Locked | Definition::Refused(_) => false,
            };
            let before = tables.source_schema(&id).cloned();
            if before.iter().flat_map(|before| &before.foreign_keys).any(is_gone) {
                let children = self.foreign_keys.referencing_keys(tables, &id).into_iter().map(|(child, _)| child);
                let behind = children.filter(|child| *child != id && position.schema_of(tables, child).is_some());
                let reason = "a table that it refers to has lost a foreign key";
                pending.extend(BTreeSet::from_iter(behind).into_iter().map(|child| (child, reason)));
            }
            self.start_copy(tables, position, &id, current, reason).await?;
        }
        Ok(())
    }

    /// Like [`Self::copy_again`], with the table's definition at hand.
    pub(super) async fn start_copy(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        id: &TableId,
        definition: Definition,
        reason: &str,
    ) -> Result<()> {
        match definition {
            Definition::Found(found) => {
                let (mut table, found) = *found;
                table.interruptions = self.interruptions.get(id).copied().unwrap_or(0);
                tables.masks().record_families(found.merge_family(id));
                tables.start_copy(id, table, found.size, reason).await?;
                self.unlogged.record_copy_start(id, &found);
                tables.send_cascade_notice(id).await
            }
            Definition::Missing if tables.source_schema(id).is_some() => self.drop_if_gone(tables, id).await,
            Definition::Missing => Ok(()),
            Definition::Refused(refusal) => tables.fail_table(id, refusal).await,
            Definition::Locked => {
                self.locked.add(id, &self.session.config.server, &tables.gauges.waits);
                if !tables.mark_needs_copy(id) {
                    self.postponed_copies.entry(id.clone()).or_insert_with(|| position.reached.clone());
                }
                Ok(())
            }
        }
    }

    pub async fn copy_again_if_changed(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        id: &TableId,
    ) -> Result<()> {
        let current = self.session.read_table_definition(position, id).await?;
        let is_unchanged = current
            .table()
            .zip(tables.source_schema(id))
            .is_some_and(|(current, known)| current.same_columns(known) && current.key_index == known.key_index);
        if let Definition::Locked = current {
            self.locked.add(id, &self.session.config.server, &tables.gauges.waits);
        }
        if is_unchanged { Ok(()) } else { self.copy_again(tables, position, id, "its definition has changed").await }
    }

    /// Copies a table again because the current transaction has changed its rows in a way that cannot be applied. A
    /// copy that will see the change anyway is left alone, and so is one that is known to be outdated.
    pub async fn copy_after_missed_change(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        id: &TableId,
        reason: &str,
    ) -> Result<()> {
        let snapshot = tables.copies.snapshot(id);
        let is_covered = tables.copies.awaits_start(id) || snapshot.is_some_and(|snapshot| snapshot.includes(position));
        if is_covered || position.schema_of(tables, id).is_none() || self.unlogged.is_outdated(id) {
            return Ok(());
        }
        if tables.copies.is_copying(id) {
            let is_at_start = snapshot.is_some_and(|snapshot| snapshot.may_include(position));
            let limit = if is_at_start { MAX_INTERRUPTIONS_AT_START } else { MAX_INTERRUPTIONS };
            let count = self.interruptions.entry(id.clone()).or_default();
            if *count >= limit {
                self.let_copy_fall_behind(tables, id, reason);
                return Ok(());
            }
            *count += 1;
        }
        self.copy_again(tables, position, id, reason).await
    }

    /// Lets the table's copy finish without any further changes. The table is copied again after that.
    fn let_copy_fall_behind(&mut self, tables: &mut MySqlTables, id: &TableId, reason: &str) {
        InternalEvent::RecopyDeferred { table: id.to_string(), reason: reason.into() }.emit();
        tables.discard_backlog(id);
        self.unlogged.mark_outdated(id);
    }

    /// Gives up the largest backlog if the backlogs take too much memory.
    pub fn limit_backlogs(&mut self, tables: &mut MySqlTables) {
        // Only interrupted copies have a backlog, so most row events skip the search.
        if !self.interruptions.is_empty()
            && let Some(id) = tables.copies.table_with_overfull_backlog()
        {
            let reason = "more of its rows changed during its copy than fit in an eighth of --memory";
            self.let_copy_fall_behind(tables, &id, reason);
        }
    }

    /// Sends the backlogs that need not wait. The log must be between two transactions.
    pub async fn send_backlogs_early(&mut self, tables: &mut MySqlTables, position: &ReadPosition) -> Result<()> {
        for id in tables.copies.tables_with_backlog() {
            // Changes that the snapshot may see give an exact table only once all of them are applied.
            let end = tables.copies.snapshot(&id).and_then(|snapshot| snapshot.high_watermark.as_ref());
            if end.is_some_and(|end| *end <= position.reached) {
                tables.send_backlog_early(&id).await?;
            }
        }
        Ok(())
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

    /// Copies tables again whose rows have changed, but whose definitions have not.
    pub async fn copy_changed_rows(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        ids: BTreeSet<TableId>,
        reason: &str,
    ) -> Result<()> {
        ids.iter().for_each(|id| self.unlogged.mark_merge_tables_stale(tables, position, id));
        for id in &ids {
            self.copy_after_missed_change(tables, position, id, reason).await?;
        }
        Ok(())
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
        self.interruptions.retain(|id, _| tables.copies.is_copying(id) || self.unlogged.is_outdated(id));
        for id in self.unlogged.tables_due_for_copy(tables, once) {
            self.copy_again(tables, position, &id, "it may have changes that the binlog does not record").await?;
        }
        // An outdated copy counts as stale from its last row on, so that no checkpoint publishes it as current.
        let is_waiting = |id: &&TableId| match self.unlogged.is_outdated(id) {
            true => !tables.copies.awaits_rows(id),
            false => !tables.copies.is_copying(id),
        };
        let mut locked = tables.copies.tables_needing_copy();
        locked.retain(|id| self.locked.contains(id));
        let stale = self.unlogged.stale_tables().iter().filter(is_waiting).chain(&locked);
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
                .filter(|_| !self.locked.contains(id))
                .is_some_and(|table| !table.foreign_keys.iter().any(|key| may_propagate_cascade(&key.parent)))
        };
        for id in Vec::from_iter(held.iter().filter(can_start)) {
            self.copy_again(
                tables,
                position,
                id,
                "its copy had to wait for a lock, or for the tables that it references",
            )
            .await?;
        }
        Ok(())
    }
}
