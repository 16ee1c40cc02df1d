//! Writes that a session has logged as statements, without their rows. The tables that one can have changed are copied
//! again.
//!
//! The catalog tells which tables those are, if the user may see the triggers, views and routines on the way. If not,
//! every table is in doubt, except those of which the server can tell that they have not been written.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::log::MySqlLog;
use super::position::Executed;
use super::programs::{Programs, Reach, folded};
use super::start;
use crate::changelog::TableId;
use crate::error::Result;
use crate::sources::database::Tables;
use crate::sources::mysql_dialect::sql::{Statement, Verb, Writes};

const REASON: &str = "a session logged a statement and not its rows (see binlog_format)";
/// The clock that a table's time of update is from can lag behind that of the log by a few milliseconds.
const CLOCK_LAG_MILLISECONDS: i64 = 50;

/// Statements have been judged by a catalog that is ahead of the log, and that lacks whatever was dropped in between.
#[derive(Serialize, Deserialize)]
pub struct CatalogLead {
    /// The transactions that the catalog had seen.
    until: Executed,
    /// What the statements were found to write, by [`folded`] name.
    written: BTreeSet<TableId>,
}

/// When InnoDB's tables were last written, in seconds, as far as the server remembers.
pub struct UpdateTimes {
    covers: Executed,
    times: Vec<(TableId, i64)>,
}

impl MySqlLog {
    /// `databases` are all that the statement has used, if its event says.
    pub(super) async fn follow_write(
        &mut self,
        tables: &mut Tables<Self>,
        writes: &Writes,
        databases: Option<Vec<String>>,
    ) -> Result<()> {
        let followed = tables.ids();
        let is_followed =
            |database: &str| followed.iter().any(|id| id.database.to_lowercase() == database.to_lowercase());
        let programs = match &mut self.programs {
            Some(programs) => programs,
            empty => empty.insert(Programs::read(&mut self.connection).await?),
        };
        let reach = programs.reach(&mut self.connection, writes).await?;
        let mut changed = self.written_with_cascades(tables, &reach).await?;
        let concerns_pipeline = !changed.is_empty()
            || writes.names_database(is_followed)
            || databases.iter().flatten().any(|database| is_followed(database));
        if !concerns_pipeline {
            return Ok(());
        }
        self.note_catalog_lead(&reach).await?;
        let mut in_doubt = BTreeSet::new();
        if reach.unknown.is_some() {
            let is_used =
                |id: &&TableId| databases.as_ref().is_none_or(|used| used.contains(&id.database.to_lowercase()));
            in_doubt.extend(followed.iter().filter(is_used).cloned());
            let descendants = self.graph(tables).descendants(&in_doubt);
            in_doubt.extend(descendants);
        }
        if let Some(held) = self.transaction.as_mut().and_then(|transaction| transaction.held.as_mut()) {
            changed.append(&mut in_doubt);
            held.lost.extend(changed);
            return Ok(());
        }
        self.copy_changed_rows(tables, changed, REASON).await?;
        in_doubt.retain(|id| self.follows(tables, id).is_some() && !tables.is_waiting(id));
        self.rule_out_unwritten(&mut in_doubt).await?;
        self.copy_changed_rows(tables, in_doubt, &format!("{REASON}, and {}", reach.unknown.unwrap_or_default())).await
    }

    /// The followed tables among those that are written, and among those that their foreign keys act on.
    async fn written_with_cascades(&mut self, tables: &Tables<Self>, reach: &Reach) -> Result<BTreeSet<TableId>> {
        let (mut changed, mut hits) = (BTreeSet::new(), Vec::new());
        for (name, verb) in &reach.written {
            let id = self.stored(tables, name.clone());
            self.mark_stale_after_statement(tables, &id).await?;
            if *verb != Verb::Insert {
                hits.extend(self.graph(tables).hits(&id, *verb == Verb::Delete));
                self.mark_stale_behind_unknown_keys(tables);
                let has_unseen_keys = |id: &TableId| tables.shape(id).is_some_and(|table| table.has_unseen_keys);
                self.mark_stale_with_descendants(tables, tables.ids().into_iter().filter(has_unseen_keys).collect());
            }
            changed.insert(id);
        }
        self.graph(tables).spread(&mut hits);
        changed.extend(hits.into_iter().map(|hit| hit.edge.0));
        changed.retain(|id| tables.shape(id).is_some());
        Ok(changed)
    }

    /// Takes out the tables that were last written before the current transaction committed. MariaDB's times cannot
    /// show that, because they say when the last writer began.
    async fn rule_out_unwritten(&mut self, in_doubt: &mut BTreeSet<TableId>) -> Result<()> {
        let committed = self.transaction.as_ref().and_then(|transaction| transaction.committed);
        let Some(committed) = committed.filter(|_| !self.connection.mariadb && !in_doubt.is_empty()) else {
            return Ok(());
        };
        if !self.update_times.as_ref().is_some_and(|known| self.is_part_of(&known.covers)) {
            let covers = self.start_of_copy().await?;
            // The server forgets a time when it closes a table, and can forget that of one partition alone.
            let sql = "SELECT TABLE_SCHEMA, TABLE_NAME, CAST(UNIX_TIMESTAMP(UPDATE_TIME) AS SIGNED) FROM information_schema.TABLES \
                       WHERE TABLE_SCHEMA = COALESCE(DATABASE(), TABLE_SCHEMA) AND ENGINE = 'InnoDB' \
                       AND UPDATE_TIME IS NOT NULL AND CREATE_OPTIONS NOT LIKE '%partitioned%'";
            let rows = self.connection.all::<(String, String, i64)>(sql, ()).await?;
            let times = rows.into_iter().map(|(database, table, time)| (TableId::new(database, table), time)).collect();
            self.update_times = Some(UpdateTimes { covers, times });
        }
        let earliest_write = (committed.0 - CLOCK_LAG_MILLISECONDS) / 1000;
        for (id, _) in self.update_times.iter().flat_map(|it| &it.times).filter(|(_, time)| *time < earliest_write) {
            in_doubt.remove(id);
        }
        Ok(())
    }

    async fn note_catalog_lead(&mut self, reach: &Reach) -> Result<()> {
        if self.programs.as_mut().is_some_and(|programs| std::mem::take(&mut programs.has_read_catalog)) {
            let by_gtid = !matches!(self.memo.executed, Executed::Before(_));
            let until = start::executed(&mut self.connection, by_gtid).await?;
            let written = self.memo.catalog_lead.take().map(|lead| lead.written).unwrap_or_default();
            self.memo.catalog_lead = Some(CatalogLead { until, written });
        }
        if let Some(lead) = self.memo.catalog_lead.as_mut().filter(|_| reach.unknown.is_none()) {
            lead.written.extend(reach.written.iter().map(|(name, _)| folded(name)));
        }
        Ok(())
    }

    /// For every statement that is no write. One that takes a trigger, a view or a routine away may show that an
    /// earlier write was judged without it.
    pub(super) async fn review_earlier_writes(
        &mut self,
        tables: &mut Tables<Self>,
        statement: &Statement,
    ) -> Result<()> {
        if matches!(statement, Statement::Begin | Statement::Commit | Statement::Write(_)) {
            return Ok(());
        }
        self.programs = None;
        let Some(lead) = self.memo.catalog_lead.take().filter(|lead| self.is_part_of(&lead.until)) else {
            return Ok(());
        };
        let may_have_been_used = match statement {
            Statement::DropProgram | Statement::DropDatabase(_) | Statement::Unknown(_) => !lead.written.is_empty(),
            // A table takes its triggers with it.
            Statement::Drop(names) | Statement::Redefine { tables: names, .. } => {
                names.iter().any(|name| lead.written.contains(&folded(name)))
            }
            _ => false,
        };
        if may_have_been_used {
            return self.copy_all_again(tables, &format!("{REASON}, and may have run a trigger that is gone")).await;
        }
        self.memo.catalog_lead = Some(lead);
        Ok(())
    }
}

/// The databases that a statement has used, through triggers and routines too, in lower case. MySQL lists up to 16 of
/// them among the variables of its event. The driver misreads that list.
pub fn used_databases(mut variables: &[u8]) -> Option<Vec<String>> {
    const DATABASES: u8 = 12;
    const TOO_MANY: u8 = 254;
    loop {
        let key = *variables.split_off_first()?;
        let text = |from: usize| variables.get(from).map(|length| 1 + usize::from(*length));
        let length = match key {
            7 | 8 => 2,
            0 | 3 | 10 => 4,
            4 => 6,
            1 | 9 => 8,
            5 | 6 => text(0)?,
            11 => text(0)? + text(text(0)?)?,
            DATABASES => {
                let (count, names) = variables.split_first().filter(|(count, _)| **count != TOO_MANY)?;
                let names = names.split(|byte| *byte == 0).take((*count).into());
                return Some(names.map(|name| String::from_utf8_lossy(name).to_lowercase()).collect());
            }
            _ => return None,
        };
        variables.split_off(..length)?;
    }
}
