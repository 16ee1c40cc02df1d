//! Decides which tables are followed, and keeps their schemas in line with the server's catalog.

use std::collections::{BTreeMap, BTreeSet};

use super::catalog::{self, CatalogTable};
use super::foreign_keys::{Edge, ForeignKeys};
use super::log::MySqlTables;
use super::names::NameCase;
use super::position::FilePosition;
use super::read_position::ReadPosition;
use super::session::Session;
use super::table::MySqlTable;
use super::unlogged::UnloggedChanges;
use crate::changelog::TableId;
use crate::error::Result;
use crate::events::InternalEvent;

/// The schema that a table must have once the log has been read up to `at`, unless a statement before that changes it.
struct Expected {
    table: MySqlTable,
    at: FilePosition,
}

/// Takes tables from the catalog: at the start of a run, whenever the log cannot say what has become of a table (see
/// `recopy.rs`), and to check a schema that was derived from an ALTER TABLE.
pub struct TableTracker {
    pub session: Session,
    pub name_case: NameCase,
    pub foreign_keys: ForeignKeys,
    pub unlogged: UnloggedChanges,
    expected: BTreeMap<TableId, Expected>,
    /// New tables of the catalog, each with the place in the log that has to be reached before its copy starts.
    postponed: BTreeMap<TableId, FilePosition>,
}

impl TableTracker {
    pub fn new(
        session: Session,
        name_case: NameCase,
        unfollowed_keys: BTreeSet<Edge>,
        unlogged: UnloggedChanges,
    ) -> Self {
        let foreign_keys = ForeignKeys::new(name_case, unfollowed_keys);
        Self { session, name_case, foreign_keys, unlogged, expected: BTreeMap::new(), postponed: BTreeMap::new() }
    }

    /// Copies the selected tables that are not followed yet. With a `gap`, every table is copied again for that reason.
    pub async fn select_tables(
        &mut self,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        gap: Option<&str>,
    ) -> Result<()> {
        let config = self.session.config.clone();
        let copied = self.session.start_of_copy(position).await?;
        let found = catalog::read(&mut self.session.connection, &config, None).await?;
        for id in tables.ids().iter().filter(|id| !config.selects(id)) {
            tables.release(id).await?;
        }
        let missing = Vec::from_iter(tables.ids().into_iter().filter(|id| gap.is_some() && !found.contains_key(id)));
        catalog::confirm_gone(&config.server, &missing).await?;
        for id in &missing {
            note_possible_renames(tables, id, &found);
            tables.drop_table(id).await?;
        }
        if found.is_empty() && tables.ids().is_empty() {
            tracing::info!("no table that this user can see is selected; tables are copied as they are created");
        }
        // The log may yet show that a new table is a renamed one with hidden columns.
        let must_wait = gap.is_none() && tables.masks().is_active() && !tables.ids().is_empty();
        let end = self.session.log_end().await?;
        tables.masks().note_families(found.iter().filter_map(|(id, found)| found.family(id)));
        // Tables with hidden columns go first, because the others are judged by the present names of those columns.
        let mut in_order = Vec::from_iter(&found);
        in_order.sort_by_key(|(id, _)| !tables.masks().has_masked(id, None));
        for (id, found) in in_order {
            let remapped = |known: &MySqlTable| {
                known.columns.iter().any(|column| column.lake != config.lake_type(id, &column.name, &column.kind))
            };
            let reason = match tables.source_schema(id) {
                Some(_) if !self.unlogged.resume(id, found.engine) => gap.or(Some("the log does not tell its rows")),
                Some(known) => gap.or(remapped(known).then_some("its types are mapped differently now")),
                None if must_wait => {
                    self.postponed.insert(id.clone(), end.clone());
                    None
                }
                None => Some("it is new"),
            };
            if let Some(reason) = reason {
                let table = found.to_table(id, &config, &self.session.charsets, copied.clone())?;
                self.start_copy(tables, id, (table, found), reason).await?;
            }
        }
        self.foreign_keys.forget_followed(tables);
        self.learn_unfollowed_keys(tables).await
    }

    pub async fn learn_unfollowed_keys(&mut self, tables: &MySqlTables) -> Result<()> {
        self.foreign_keys.learn_unfollowed(&mut self.session.connection, tables).await
    }

    pub async fn copy_postponed_tables(&mut self, tables: &mut MySqlTables, position: &ReadPosition) -> Result<()> {
        for (id, _) in Vec::from_iter(self.postponed.extract_if(.., |_, place| *place <= position.reached)) {
            if tables.source_schema(&id).is_none() {
                self.copy_again(tables, position, &id, "it is new").await?;
                self.learn_unfollowed_keys(tables).await?;
            }
        }
        Ok(())
    }

    /// Notes what the catalog says of a table whose schema has just been derived, for [`Self::check_expected`].
    pub async fn expect_catalog(&mut self, position: &ReadPosition, id: &TableId) -> Result<()> {
        self.forget_expected(id);
        if let Some((table, _)) = self.session.look_up(position, id).await? {
            let at = self.session.log_end().await?;
            self.expected.insert(id.clone(), Expected { table, at });
        }
        Ok(())
    }

    pub fn forget_expected(&mut self, id: &TableId) {
        self.expected.remove(id);
    }

    /// Copies each table again whose derived schema differs from the catalog's, once the log has caught up with that.
    pub async fn check_expected(&mut self, tables: &mut MySqlTables, position: &ReadPosition) -> Result<()> {
        let due = Vec::from_iter(self.expected.extract_if(.., |_, expected| expected.at <= position.reached));
        for (id, expected) in due {
            let reason = match tables.source_schema(&id) {
                Some(derived) if derived.key != expected.table.key => "another unique index can be its key",
                Some(derived) if !derived.same_columns(&expected.table) => {
                    let cause = "the catalog has it otherwise than its statements led to expect";
                    InternalEvent::TableDiverged { table: id.to_string(), cause: cause.into() }.emit();
                    cause
                }
                _ => continue,
            };
            self.copy_again(tables, position, &id, reason).await?;
        }
        Ok(())
    }
}

/// A table that has vanished in a gap of the log may have been renamed to any new one. If a new table has all of its
/// columns, their names tell which are hidden.
fn note_possible_renames(tables: &MySqlTables, vanished: &TableId, found: &BTreeMap<TableId, CatalogTable>) {
    let Some(old) = tables.source_schema(vanished) else { return };
    let new = Vec::from_iter(found.iter().filter(|(id, _)| tables.source_schema(id).is_none()));
    let has_all_columns = |names: Vec<String>| old.columns.iter().all(|column| names.contains(&column.name));
    if !new.iter().any(|(_, table)| has_all_columns(table.column_names())) {
        new.iter().for_each(|(id, _)| tables.masks().note_descent(vanished, id));
    }
}
