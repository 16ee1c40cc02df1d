//! Takes tables from the catalog: at the start, when the log cannot say what has become of them, and to check a replay.

use std::collections::{BTreeMap, BTreeSet};
use std::slice;

use super::catalog::{self, CatalogTable};
use super::connection::qualified;
use super::log::MySqlLog;
use super::position::{Executed, FilePosition};
use super::table::Table;
use super::{snapshot, start};
use crate::changelog::TableId;
use crate::error::{Kind, Result};
use crate::sources::database::{Log, Tables};

/// What a table's shape must be once the log has been read up to `at`, unless a statement before that changes it.
pub struct Expected {
    table: Table,
    at: FilePosition,
}

impl MySqlLog {
    /// Copies the selected tables that are not followed yet. With a `gap`, every table is copied again for that reason.
    pub(super) async fn select_tables(&mut self, tables: &mut Tables<Self>, gap: Option<&str>) -> Result<()> {
        let copied = self.start_of_copy().await?;
        let found = catalog::read(&mut self.connection, &self.config, None).await?;
        for id in tables.ids().iter().filter(|id| !self.config.selects(id)) {
            tables.release(id).await?;
        }
        let missing = Vec::from_iter(tables.ids().into_iter().filter(|id| gap.is_some() && !found.contains_key(id)));
        catalog::confirm_gone(&self.config.server, &missing).await?;
        for id in &missing {
            note_possible_renames(tables, id, &found);
            tables.drop_table(id).await?;
        }
        if found.is_empty() && tables.ids().is_empty() {
            tracing::info!("no table that this user can see is selected; tables are copied as they are created");
        }
        // The log may yet show that a new table is a renamed one with hidden columns.
        let must_wait = gap.is_none() && tables.masks().is_active() && !tables.ids().is_empty();
        let end = self.end().await?;
        // A table is judged by the names that the hidden columns of the others have now.
        let mut in_order = Vec::from_iter(&found);
        in_order.sort_by_key(|(id, _)| !tables.masks().has_masked(id, None));
        for (id, found) in in_order {
            let remapped =
                |known: &Table| known.columns.iter().any(|it| it.lake != self.config.lake_type(id, &it.name, &it.kind));
            let reason = match tables.shape(id) {
                Some(_) if !self.memo.unlogged.resume(id, found.engine) => {
                    gap.or(Some("the log does not tell its rows"))
                }
                Some(known) => gap.or(remapped(known).then_some("its types are mapped differently now")),
                None if must_wait => {
                    self.postponed.insert(id.clone(), end.clone());
                    None
                }
                None => Some("it is new"),
            };
            if let Some(reason) = reason {
                let table = found.supported(id, &self.config, &self.charsets, copied.clone())?;
                self.start_copy(tables, id, (table, found), reason).await?;
            }
        }
        self.memo.unfollowed_keys.retain(|(child, _)| tables.shape(child).is_none());
        self.learn_unfollowed_keys(tables).await
    }

    pub(super) async fn copy_postponed_tables(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        let reached = self.reached().clone();
        for (id, _) in Vec::from_iter(self.postponed.extract_if(.., |_, place| *place <= reached)) {
            if tables.shape(&id).is_none() {
                self.copy_table_again(tables, &id, "it is new").await?;
                self.learn_unfollowed_keys(tables).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn copy_all_again(&mut self, tables: &mut Tables<Self>, reason: &str) -> Result<()> {
        self.copy_each_again(tables, tables.ids().into_iter().collect(), reason).await
    }

    /// Passes over tables that are not followed, and those whose copy holds the current transaction.
    pub(super) async fn copy_each_again(
        &mut self,
        tables: &mut Tables<Self>,
        ids: BTreeSet<TableId>,
        reason: &str,
    ) -> Result<()> {
        for id in ids {
            if self.follows(tables, &id).is_some() {
                self.copy_table_again(tables, &id, reason).await?;
            }
        }
        Ok(())
    }

    /// Starts a table's copy from here on, or drops the table if it is gone.
    pub(super) async fn copy_table_again(
        &mut self,
        tables: &mut Tables<Self>,
        id: &TableId,
        reason: &str,
    ) -> Result<()> {
        let mut pending = vec![(id.clone(), reason)];
        while let Some((id, reason)) = pending.pop() {
            self.expected.remove(&id);
            let (before, now) = (tables.shape(&id).cloned(), self.look_up(&id).await?);
            // The log may still bring a cascade through a key that is gone by now.
            let is_gone = |key| now.as_ref().is_none_or(|(now, _)| !now.foreign_keys.contains(key));
            if before.iter().flat_map(|before| &before.foreign_keys).any(is_gone) {
                let children = self.children(tables, &id).into_iter().map(|(child, _)| child);
                let behind = children.filter(|child| *child != id && self.follows(tables, child).is_some());
                pending.extend(
                    BTreeSet::from_iter(behind)
                        .into_iter()
                        .map(|child| (child, "a table that it refers to has lost a foreign key")),
                );
            }
            match now {
                Some((table, found)) => self.start_copy(tables, &id, (table, &found), reason).await?,
                None if before.is_some() => {
                    catalog::confirm_gone(&self.config.server, slice::from_ref(&id)).await?;
                    tables.drop_table(&id).await?;
                }
                None => {}
            }
        }
        Ok(())
    }

    async fn start_copy(
        &mut self,
        tables: &mut Tables<Self>,
        id: &TableId,
        (table, found): (Table, &CatalogTable),
        reason: &str,
    ) -> Result<()> {
        tables.copy(id, table, found.size, reason).await?;
        self.memo.unlogged.note_copy(id, found);
        tables.warn_of_cascades(id).await
    }

    pub(super) async fn copy_again_if_changed(&mut self, tables: &mut Tables<Self>, id: &TableId) -> Result<()> {
        let now = self.look_up(id).await?;
        match now
            .zip(tables.shape(id))
            .is_some_and(|((now, _), known)| now.same_columns(known) && now.key_index == known.key_index)
        {
            true => Ok(()),
            false => self.copy_table_again(tables, id, "its definition has changed").await,
        }
    }

    /// Notes the catalog's view of a table whose shape has just been derived.
    pub(super) async fn expect_catalog(&mut self, id: &TableId) -> Result<()> {
        self.expected.remove(id);
        if let Some((table, _)) = self.look_up(id).await? {
            let at = self.end().await?;
            self.expected.insert(id.clone(), Expected { table, at });
        }
        Ok(())
    }

    pub(super) async fn check_expected(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        let reached = self.reached().clone();
        for (id, expected) in Vec::from_iter(self.expected.extract_if(.., |_, expected| expected.at <= reached)) {
            let reason = match tables.shape(&id) {
                Some(derived) if derived.key != expected.table.key => "another unique index can be its key",
                Some(derived) if !derived.same_columns(&expected.table) => {
                    "the catalog has it otherwise than its statements led to expect"
                }
                _ => continue,
            };
            self.copy_table_again(tables, &id, reason).await?;
        }
        Ok(())
    }

    /// The table as it is where a copy would start, or later.
    async fn look_up(&mut self, id: &TableId) -> Result<Option<(Table, CatalogTable)>> {
        let copied = self.start_of_copy().await?;
        // DDL is logged before the catalog shows it, but holds its lock on the name until then.
        if let Err(error) = self.connection.execute(&format!("SELECT 1 FROM {} LIMIT 0", qualified(id))).await
            && error.kind() == Kind::Unreachable
        {
            return Err(error);
        }
        let Some(found) = catalog::read(&mut self.connection, &self.config, Some(id)).await?.remove(id) else {
            return Ok(None);
        };
        Ok(Some((found.supported(id, &self.config, &self.charsets, copied)?, found)))
    }

    /// Waits until queries see the current transaction.
    pub(super) async fn wait_until_visible(&mut self) -> Result<()> {
        if !self.visible.as_ref().is_some_and(|visible| self.is_part_of(visible)) {
            self.start_of_copy().await?;
        }
        Ok(())
    }

    /// Covers everything that has been read from the log, the current transaction included, and only what is visible.
    pub(super) async fn start_of_copy(&mut self) -> Result<Executed> {
        let mut read = self.memo.executed.clone();
        self.transaction.iter().filter_map(|transaction| transaction.gtid.clone()).for_each(|gtid| read.add(gtid));
        let connection = &mut self.connection;
        let visible = match read {
            Executed::Before(_) => Executed::Before(snapshot::visible_end(connection).await?),
            Executed::Domains(_) => {
                let logged = start::executed(connection, true).await?;
                snapshot::visible_end(connection).await.and(Ok(logged))?
            }
            Executed::Gtids(read) => {
                while connection.one("SELECT WAIT_FOR_EXECUTED_GTID_SET(?, 10)", (read.to_string(),)).await? {
                    tracing::info!("waiting for a logged transaction to become visible");
                }
                start::executed(connection, true).await?
            }
        };
        Ok(self.visible.insert(visible).clone())
    }
}

/// A table that has vanished in a gap of the log may have been renamed to any new one. If a new table has all of its
/// columns, their names tell which are hidden.
fn note_possible_renames(tables: &Tables<MySqlLog>, vanished: &TableId, found: &BTreeMap<TableId, CatalogTable>) {
    let Some(old) = tables.shape(vanished) else { return };
    let new = Vec::from_iter(found.iter().filter(|(id, _)| tables.shape(id).is_none()));
    let has_all_columns = |names: Vec<String>| old.columns.iter().all(|column| names.contains(&column.name));
    if !new.iter().any(|(_, table)| has_all_columns(table.column_names())) {
        new.iter().for_each(|(id, _)| tables.masks().note_descent(vanished, id));
    }
}
