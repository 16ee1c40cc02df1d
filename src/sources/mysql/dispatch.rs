//! Dispatches each binlog event to the part of the reader that handles it.

use mysql_async::binlog::events::{Event, EventData, ExecuteLoadQueryEvent, QueryEvent};

use super::cascades;
use super::codes::event::{
    COMMIT, COMPRESSED_QUERY, EXECUTE_LOAD_QUERY, FORMAT_DESCRIPTION, HEARTBEAT, INCIDENT, MARIADB_GTID, QUERY, ROTATE,
    TABLE_MAP, XA_PREPARE, has_rows, needs_no_handling,
};
use super::ddl::DdlApplier;
use super::event_fields::{
    fails_checksum, gtid_of, position_after_rotate, read_statement, statement_text, unreadable_event, used_databases,
};
use super::log::{MySqlLog, MySqlTables};
use super::mariadb::{self, GtidEvent};
use super::position::AnyGtid;
use super::replication::{GtidSequenceError, UNLOGGED_CHANGES};
use super::row_events::{RowsEvent, malformed_row_event, table_map_id};
use super::tracker::TableTracker;
use super::xa::BufferedXaEvents;
use crate::changelog::TableId;
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::sources::database::truncate;
use crate::sources::mysql_dialect::sql::{SqlMode, Statement};

/// The flag of an event that a reader may skip if it does not know the event's type.
const IGNORABLE_FLAG: u16 = 0x80;

impl MySqlLog {
    pub(super) async fn dispatch(&mut self, event: &Event, tables: &mut MySqlTables) -> Result<()> {
        let code = event.header().event_type_raw();
        if fails_checksum(event) {
            return Err(Error::data(format!("an event of type {code} fails its checksum")).help(
                "if a new run finds the same, the server's file is damaged: purge it, and the tables are copied again",
            ));
        }
        self.position.event_time = Millis(i64::from(event.header().timestamp()) * 1000);
        match code {
            _ if code == TABLE_MAP || has_rows(code) => self.handle_row_event(tables, code, event.data()).await?,
            QUERY | COMPRESSED_QUERY => {
                let query: QueryEvent = event.read_event().map_err(|error| unreadable_event(event, error))?;
                self.handle_query_event(tables, &query, &statement_text(event, &query)?).await?;
            }
            ROTATE => self.position.enter_file(position_after_rotate(event)?),
            FORMAT_DESCRIPTION => self.position.file_opened_at = Some(event.header().timestamp().into()),
            MARIADB_GTID => self.begin_mariadb_transaction(tables, event).await?,
            COMMIT => self.end_transaction(tables),
            // The server sends a heartbeat when it has nothing else to send.
            HEARTBEAT if self.position.transaction.is_none() => tables.metrics.lag.set_read_up_to(self.env.now()),
            HEARTBEAT => {}
            EXECUTE_LOAD_QUERY => {
                let load: ExecuteLoadQueryEvent = event.read_event().map_err(|error| unreadable_event(event, error))?;
                let query = QueryEvent::new(load.status_vars_raw(), load.schema_raw());
                self.handle_query_event(tables, &query, load.query_raw()).await?;
            }
            INCIDENT => {
                let reason = "the server reports that changes are missing from its log";
                self.tracker.copy_all_again(tables, &self.position, reason).await?;
                // MySQL gives an incident a GTID, but no commit.
                self.end_transaction(tables);
            }
            XA_PREPARE => {
                self.position.transaction.get_or_insert_default();
                // The first byte is 1 for `XA COMMIT … ONE PHASE`, which prepares and commits in one step.
                let also_commits = event.data().first() == Some(&1);
                if let Some(held) = self.xa.prepare(also_commits) {
                    self.commit_xa(tables, held).await?;
                }
                self.end_transaction(tables);
            }
            _ if needs_no_handling(code) => {}
            _ => match event.read_data().map_err(|error| unreadable_event(event, error))? {
                Some(EventData::GtidEvent(event)) => {
                    let gtid = AnyGtid::MySql(gtid_of(&event));
                    self.position.begin_transaction(Some(gtid), event.immediate_commit_timestamp())?;
                }
                Some(EventData::AnonymousGtidEvent(event)) => {
                    self.position.begin_transaction(None, event.0.immediate_commit_timestamp())?;
                }
                _ if event.header().flags_raw() & IGNORABLE_FLAG != 0 => {}
                _ => return Err(unreadable_event(event, "the type is unknown")),
            },
        }
        Ok(())
    }

    async fn begin_mariadb_transaction(&mut self, tables: &mut MySqlTables, event: &Event) -> Result<()> {
        let header = event.header();
        let start = GtidEvent::parse(event.data(), header.server_id())
            .ok_or_else(|| unreadable_event(event, "it is too short"))?;
        let commit_micros = u64::from(header.timestamp()) * 1_000_000;
        let transaction = self.position.begin_transaction(Some(AnyGtid::MariaDb(start.gtid)), commit_micros)?;
        transaction.has_begin = !start.is_standalone;
        // MariaDB can log an ALTER in two phases. The transaction that starts it or rolls it back changes nothing.
        transaction.changes_nothing = start.changes_nothing;
        if start.prepares_xa {
            self.xa.start();
        }
        let position = &self.position;
        match self.replication.check_sequence(&position.executed, start.gtid) {
            None => {}
            // A copy relies on GTID sequence numbers to decide which transactions it already contains.
            Some(GtidSequenceError::OutOfOrder) => {
                for id in Vec::from_iter(tables.ids().into_iter().filter(|id| tables.copies.is_copying(id))) {
                    let reason = "the GTIDs are out of order, which gtid_strict_mode prevents";
                    self.tracker.copy_again(tables, position, &id, reason).await?;
                }
            }
            Some(GtidSequenceError::Gap) => {
                self.tracker.copy_all_again(tables, position, UNLOGGED_CHANGES).await?;
                // Tables may have been created in the gap too.
                self.tracker.select_tables(tables, position, None).await?;
            }
        }
        Ok(())
    }

    fn end_transaction(&mut self, tables: &MySqlTables) {
        let Some(transaction) = self.position.end_transaction() else { return };
        self.rows.maps.end_transaction();
        self.xa.end_transaction();
        tables.metrics.lag.note_commit(transaction.commit_time.unwrap_or(self.position.event_time), self.env.now());
    }

    /// Handles a table map event or any kind of row event.
    async fn handle_row_event(&mut self, tables: &mut MySqlTables, code: u8, body: &[u8]) -> Result<()> {
        if code == TABLE_MAP {
            return self.rows.maps.add(table_map_id(body).ok_or_else(malformed_row_event)?, body);
        }
        let mut event = RowsEvent::parse(code, body).ok_or_else(malformed_row_event)?;
        if event.images.is_empty() || self.xa.buffer_if_xa(tables, &self.rows.maps, code, body)? {
            return Ok(());
        }
        let inflated;
        if event.is_compressed {
            inflated = mariadb::inflate(event.images).ok_or_else(malformed_row_event)?;
            event.images = &inflated;
        }
        let map = self.rows.maps.for_event(body)?.map.clone();
        let touched = &mut self.position.transaction.get_or_insert_default().changed_tables;
        if !touched.contains(&map.table) {
            touched.insert(map.table.clone());
        }
        let (tracker, position) = (&mut self.tracker, &self.position);
        // Some tables, such as MERGE tables, change without row events of their own. Those that this event may have
        // changed are marked as stale, and are copied again.
        tracker.unlogged.mark_stale_after_rows(
            tables,
            position,
            &mut tracker.foreign_keys,
            &self.rows.maps,
            &map,
            event,
        );
        if event.ends_statement {
            self.rows.maps.end_statement();
        }
        match self.rows.apply(tracker, tables, position, &map.table, event).await {
            Err(error) if error.is_table_fault() => tables.fail_table(&map.table, error).await?,
            outcome => outcome?,
        }
        cascades::propagate(tracker, tables, position, &mut self.rows.maps, &map.table, event).await?;
        tracker.limit_backlogs(tables);
        Ok(())
    }

    async fn handle_query_event(&mut self, tables: &mut MySqlTables, event: &QueryEvent<'_>, sql: &[u8]) -> Result<()> {
        let session = &mut self.tracker.session;
        let (statement, mode) = read_statement(&mut session.connection, &mut session.charsets, event, sql).await?;
        let transaction = self.position.transaction.get_or_insert_default();
        transaction.has_begin |= matches!(statement, Statement::Begin | Statement::XaStart);
        let ends =
            !transaction.has_begin || matches!(statement, Statement::Commit | Statement::Rollback { is_full: true });
        if !transaction.changes_nothing {
            // If the statement drops or replaces a trigger, a view or a routine, inlet may have misjudged which tables
            // an earlier write in statement format has changed. All tables are then copied again.
            self.statement_writes.recheck_earlier_writes(&mut self.tracker, tables, &self.position, &statement).await?;
            self.apply_statement(tables, event, statement, mode).await?;
        }
        if ends {
            self.end_transaction(tables);
        }
        Ok(())
    }

    async fn apply_statement(
        &mut self,
        tables: &mut MySqlTables,
        event: &QueryEvent<'_>,
        statement: Statement,
        mode: SqlMode,
    ) -> Result<()> {
        match statement {
            Statement::Begin | Statement::Commit | Statement::DropStoredProgram | Statement::Unrelated => {}
            Statement::Rollback { .. } => self.roll_back(tables).await?,
            Statement::XaStart => self.xa.start(),
            Statement::XaEnd(xid) => self.xa.set_xid(xid),
            Statement::XaCommitOrRollback { xid, committed } => match self.xa.take_prepared(&xid) {
                Some(held) if committed => self.commit_xa(tables, held).await?,
                None if committed => {
                    let reason = "an XA transaction from before the pipeline committed";
                    self.tracker.copy_all_again(tables, &self.position, reason).await?;
                }
                _ => {}
            },
            Statement::Write(writes) => {
                let (databases, held) = (used_databases(event.status_vars_raw()), self.xa.current());
                self.statement_writes
                    .copy_written_tables(&mut self.tracker, tables, &self.position, &writes, databases, held)
                    .await?;
            }
            Statement::Truncate(name) => self.truncate(tables, name).await?,
            Statement::Create { table, like } => self.ddl(tables).create(table, like).await?,
            Statement::Alter(name, clauses) => self.ddl(tables).alter(name, &clauses, mode).await?,
            Statement::AlterPartitions(name, change) => self.ddl(tables).alter_partitions(name, change).await?,
            Statement::Rename(names) => self.ddl(tables).rename(names).await?,
            // This statement may have changed the tables in any way.
            Statement::Redefine { tables: names, renames } => self.ddl(tables).redefine(names, renames).await?,
            Statement::Drop(names) => self.ddl(tables).drop_tables(names).await?,
            Statement::DropDatabase(name) => self.ddl(tables).drop_database(&name).await?,
            Statement::Grant => self.ddl(tables).grant().await?,
            Statement::Unknown(names) => self.ddl(tables).unknown_statement(&names).await?,
        }
        Ok(())
    }

    fn ddl<'a>(&'a mut self, tables: &'a mut MySqlTables) -> DdlApplier<'a> {
        DdlApplier { tracker: &mut self.tracker, tables, position: &self.position }
    }

    async fn truncate(&mut self, tables: &mut MySqlTables, name: TableId) -> Result<()> {
        let TableTracker { session, name_case, unlogged, .. } = &mut self.tracker;
        let id = name_case.stored_name(tables, name);
        unlogged.mark_stale_after_statement(&mut session.connection, tables, &self.position, &id).await?;
        if self.position.schema_of(tables, &id).is_some() { truncate(self, tables, &id).await } else { Ok(()) }
    }

    /// Handles a ROLLBACK. The binlog does not say which of the transaction's rows it undoes, so every table that the
    /// transaction has changed is copied again. So are their *descendants*, the tables that foreign keys can have
    /// passed those changes on to.
    async fn roll_back(&mut self, tables: &mut MySqlTables) -> Result<()> {
        if let Some(held) = self.xa.current() {
            held.discard_events();
            return Ok(());
        }
        let touched = self.position.transaction.get_or_insert_default().changed_tables.clone();
        let reason = "a transaction rolled back changes that it had already logged";
        self.tracker.copy_with_descendants(tables, &self.position, touched, reason).await
    }

    async fn commit_xa(&mut self, tables: &mut MySqlTables, mut held: BufferedXaEvents) -> Result<()> {
        let reason = "an XA transaction changed it, and inlet could not buffer those changes until the commit";
        self.tracker
            .copy_with_descendants(tables, &self.position, std::mem::take(&mut held.tables_to_recopy), reason)
            .await?;
        for event in held.into_events() {
            let (code, body) = event?;
            self.handle_row_event(tables, code, &body).await?;
        }
        Ok(())
    }
}
