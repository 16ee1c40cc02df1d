//! Handles writes that a session has logged as statements instead of rows. Every table that such a statement can have
//! changed is copied again.
//!
//! The catalog shows which tables those are, if the user may see the triggers, views and routines involved. Otherwise,
//! every table counts as written, unless the server can show that it was not.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::log::MySqlTables;
use super::names::lowercased;
use super::position::ExecutedSet;
use super::programs::{StoredPrograms, WriteEffects};
use super::read_position::ReadPosition;
use super::server_log;
use super::session::Session;
use super::tracker::TableTracker;
use super::xa::BufferedXaEvents;
use crate::changelog::TableId;
use crate::error::Result;
use crate::sources::mysql_dialect::sql::{Statement, WriteKind, Writes};

const RECOPY_REASON: &str = "a session logged a statement and not its rows (see binlog_format)";
/// The clock behind a table's `UPDATE_TIME` can lag behind the binlog's commit times by a few milliseconds.
const CLOCK_LAG_MILLISECONDS: i64 = 50;

/// Records that statements were analyzed with a catalog that is newer than the reader's position in the binlog. Such a
/// catalog lacks any trigger, view or routine that was dropped in between.
#[derive(Clone, Serialize, Deserialize)]
pub struct NewerCatalog {
    /// The transactions that had been executed when the catalog was read.
    until: ExecutedSet,
    /// The tables that the statements were found to write, by [`lowercased`] name.
    written: BTreeSet<TableId>,
}

/// When InnoDB's tables were last written, in seconds, as far as the server remembers.
struct UpdateTimes {
    valid_up_to: ExecutedSet,
    times: Vec<(TableId, i64)>,
}

pub struct StatementWrites {
    /// The server's triggers, views and routines. They are read when a write first needs them.
    programs: Option<StoredPrograms>,
    update_times: Option<UpdateTimes>,
    newer_catalog: Option<NewerCatalog>,
}

impl StatementWrites {
    pub fn new(newer_catalog: Option<NewerCatalog>) -> Self {
        Self { programs: None, update_times: None, newer_catalog }
    }

    pub fn newer_catalog(&self) -> Option<&NewerCatalog> {
        self.newer_catalog.as_ref()
    }

    /// Copies again every table that a statement may have written. In an XA transaction, the tables are recorded in
    /// `held` instead, and are copied at the commit. `databases` lists all databases that the statement has used, if
    /// its event includes that list.
    pub async fn copy_written_tables(
        &mut self,
        tracker: &mut TableTracker,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        writes: &Writes,
        databases: Option<Vec<String>>,
        held: Option<&mut BufferedXaEvents>,
    ) -> Result<()> {
        let followed = tables.ids();
        let is_followed =
            |database: &str| followed.iter().any(|id| id.database.to_lowercase() == database.to_lowercase());
        let programs = match &mut self.programs {
            Some(programs) => programs,
            empty => empty.insert(StoredPrograms::read(&mut tracker.session.connection).await?),
        };
        let effects = programs.effects_of(&mut tracker.session.connection, writes).await?;
        let mut changed = written_with_cascades(tracker, tables, position, &effects).await?;
        let concerns_pipeline = !changed.is_empty()
            || writes.names_database(is_followed)
            || databases.iter().flatten().any(|database| is_followed(database));
        if !concerns_pipeline {
            return Ok(());
        }
        self.record_newer_catalog(&mut tracker.session.connection, position, &effects).await?;
        let mut maybe_written = BTreeSet::new();
        if effects.incomplete_reason.is_some() {
            let is_used =
                |id: &&TableId| databases.as_ref().is_none_or(|used| used.contains(&id.database.to_lowercase()));
            maybe_written.extend(followed.iter().filter(is_used).cloned());
            let descendants = tracker.foreign_keys.graph(tables).descendants(&maybe_written);
            maybe_written.extend(descendants);
        }
        if let Some(held) = held {
            changed.append(&mut maybe_written);
            held.tables_to_recopy.extend(changed);
            return Ok(());
        }
        tracker.copy_changed_rows(tables, position, changed, RECOPY_REASON).await?;
        maybe_written.retain(|id| position.schema_of(tables, id).is_some() && !tables.copies.is_deferred(id));
        self.rule_out_unwritten(&mut tracker.session, position, &mut maybe_written).await?;
        tracker
            .copy_changed_rows(
                tables,
                position,
                maybe_written,
                &format!("{RECOPY_REASON}, and {}", effects.incomplete_reason.unwrap_or_default()),
            )
            .await
    }

    /// Removes from `maybe_written` the tables that were last written before the current transaction committed. This
    /// does nothing on MariaDB, whose update times record when the last writing transaction began.
    async fn rule_out_unwritten(
        &mut self,
        session: &mut Session,
        position: &ReadPosition,
        maybe_written: &mut BTreeSet<TableId>,
    ) -> Result<()> {
        let committed = position.transaction.as_ref().and_then(|transaction| transaction.commit_time);
        let Some(committed) = committed.filter(|_| !session.connection.is_mariadb && !maybe_written.is_empty()) else {
            return Ok(());
        };
        if !self.update_times.as_ref().is_some_and(|known| position.is_part_of(&known.valid_up_to)) {
            let valid_up_to = session.visible_transactions(position).await?;
            // The server forgets a table's update time when it closes the table. It can also forget the time of a
            // single partition, so partitioned tables are left out.
            let sql = "SELECT TABLE_SCHEMA, TABLE_NAME, CAST(UNIX_TIMESTAMP(UPDATE_TIME) AS SIGNED) FROM information_schema.TABLES \
                       WHERE TABLE_SCHEMA = COALESCE(DATABASE(), TABLE_SCHEMA) AND ENGINE = 'InnoDB' \
                       AND UPDATE_TIME IS NOT NULL AND CREATE_OPTIONS NOT LIKE '%partitioned%'";
            let rows = session.connection.query_catalog::<(String, String, i64)>(sql, ()).await?.unwrap_or_default();
            let times = rows.into_iter().map(|(database, table, time)| (TableId::new(database, table), time)).collect();
            self.update_times = Some(UpdateTimes { valid_up_to, times });
        }
        let earliest_write = (committed.0 - CLOCK_LAG_MILLISECONDS) / 1000;
        for (id, _) in
            self.update_times.iter().flat_map(|known| &known.times).filter(|(_, time)| *time < earliest_write)
        {
            maybe_written.remove(id);
        }
        Ok(())
    }

    async fn record_newer_catalog(
        &mut self,
        connection: &mut Connection,
        position: &ReadPosition,
        effects: &WriteEffects,
    ) -> Result<()> {
        if self.programs.as_mut().is_some_and(|programs| std::mem::take(&mut programs.has_read_catalog)) {
            let by_gtid = !matches!(position.executed, ExecutedSet::Before(_));
            let until = server_log::executed_set(connection, by_gtid).await?;
            let written = self.newer_catalog.take().map(|newer| newer.written).unwrap_or_default();
            self.newer_catalog = Some(NewerCatalog { until, written });
        }
        if let Some(newer) = self.newer_catalog.as_mut().filter(|_| effects.incomplete_reason.is_none()) {
            newer.written.extend(effects.written.iter().map(|(name, _)| lowercased(name)));
        }
        Ok(())
    }

    /// Must be called for every statement. If the statement drops or replaces a trigger, a view or a routine, an
    /// earlier write may have been analyzed without that program. All tables are then copied again.
    pub async fn recheck_earlier_writes(
        &mut self,
        tracker: &mut TableTracker,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        statement: &Statement,
    ) -> Result<()> {
        if matches!(statement, Statement::Begin | Statement::Commit | Statement::Write(_)) {
            return Ok(());
        }
        self.programs = None;
        let Some(newer) = self.newer_catalog.take().filter(|newer| position.is_part_of(&newer.until)) else {
            return Ok(());
        };
        let may_have_been_used = match statement {
            Statement::DropStoredProgram | Statement::DropDatabase(_) | Statement::Unknown(_) => {
                !newer.written.is_empty()
            }
            // Dropping a table also drops its triggers.
            Statement::Drop(names) | Statement::Rename(names) | Statement::Redefine { tables: names, .. } => {
                names.iter().any(|name| newer.written.contains(&lowercased(name)))
            }
            _ => false,
        };
        if may_have_been_used {
            return tracker
                .copy_all_again(tables, position, &format!("{RECOPY_REASON}, and may have run a trigger that is gone"))
                .await;
        }
        self.newer_catalog = Some(newer);
        Ok(())
    }
}

/// Returns the followed tables that a statement writes, either directly or through the actions of foreign keys.
async fn written_with_cascades(
    tracker: &mut TableTracker,
    tables: &MySqlTables,
    position: &ReadPosition,
    effects: &WriteEffects,
) -> Result<BTreeSet<TableId>> {
    let TableTracker { session, name_case, foreign_keys, unlogged, .. } = tracker;
    let (mut changed, mut actions) = (BTreeSet::new(), Vec::new());
    for (name, verb) in &effects.written {
        let id = name_case.stored_name(tables, name.clone());
        unlogged.mark_stale_after_statement(&mut session.connection, tables, position, &id).await?;
        if *verb != WriteKind::Insert {
            actions.extend(foreign_keys.graph(tables).triggered_actions(&id, *verb == WriteKind::Delete));
            let has_unseen_keys =
                |id: &TableId| tables.source_schema(id).is_some_and(|table| table.has_unreadable_foreign_keys);
            let reached = tables.ids().into_iter().filter(has_unseen_keys).collect();
            unlogged.mark_stale_after_cascades(tables, position, foreign_keys, reached);
        }
        changed.insert(id);
    }
    foreign_keys.graph(tables).add_transitive_actions(&mut actions);
    changed.extend(actions.into_iter().map(|action| action.edge.0));
    changed.retain(|id| tables.source_schema(id).is_some());
    Ok(changed)
}
