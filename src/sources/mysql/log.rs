//! The binlog reader. It combines the other modules, and implements the `LogReader` trait for the loop that all
//! database sources share.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;

use super::charset::Charsets;
use super::connection::Connection;
use super::copy::CopyContext;
use super::event_stream::EventStream;
use super::failover::AddressWatch;
use super::log_scan::LogScanner;
use super::log_state::{LogState, SourceServer};
use super::names::NameCase;
use super::position::FilePosition;
use super::read_position::ReadPosition;
use super::replication::{ReplicationCheck, UNLOGGED_CHANGES};
use super::row_applier::RowApplier;
use super::session::Session;
use super::snapshot::Snapshot;
use super::statement_writes::StatementWrites;
use super::table::MySqlTable;
use super::tracker::TableTracker;
use super::xa::XaTransactions;
use super::{Config, catalog, copy, server_log};
use crate::changelog::{Position, TableId};
use crate::connector::{ChangeSender, SourceContext};
use crate::environment::Environment;
use crate::error::Result;
use crate::sources::database::{CopyFn, LogReader, Tables, saved_log_state};

pub type MySqlTables = Tables<MySqlLog>;

/// The state of the binlog reader. `dispatch.rs` passes each event to the field that handles it.
pub struct MySqlLog {
    events: EventStream,
    address: AddressWatch,
    pub(super) position: ReadPosition,
    pub(super) tracker: TableTracker,
    pub(super) rows: RowApplier,
    pub(super) statement_writes: StatementWrites,
    pub(super) xa: XaTransactions,
    pub(super) replication: ReplicationCheck,
    pub(super) env: Environment,
    /// Whether the run stops once it reaches the position at which the binlog ended when the run started.
    stops_when_caught_up: bool,
}

impl MySqlLog {
    /// Opens the binlog where the last checkpoint left it, and starts the copies that the tables need.
    pub async fn open(
        config: &Arc<Config>,
        start: &SourceContext,
        output: ChangeSender,
    ) -> Result<(Self, Tables<Self>)> {
        let mut connection = Connection::open(&config.server).await?;
        catalog::prepare_session(&mut connection).await?;
        let name = server_log::server_name(&mut connection).await?;
        let has_gtids = connection.is_mariadb || connection.query_one("SELECT @@gtid_mode = 'ON'", ()).await?;
        let name_case = NameCase::read(&mut connection).await?;
        let reader_id = server_log::reader_id(&mut connection, config.server_id, &start.env).await?;
        let mut charsets = Charsets::read(&mut connection).await?;

        let saved = start.resume_state.as_ref().map(saved_log_state::<LogState>).transpose()?;
        let has_new_server = saved.as_ref().is_some_and(|saved| saved.server != name);
        let source = SourceServer { config, start, connection: &mut connection, name, has_gtids, reader_id };
        let (mut state, gap) = source.resume(saved).await?;
        output.masks().record_families(state.unlogged.merge_families());
        let mut tables = Tables::open(output, start, config.server.mapping.clone()).await?;
        if gap.as_deref().is_some_and(|gap| gap != UNLOGGED_CHANGES) && !config.is_bounded {
            tables.note_lost_position().await?;
        }
        // An unfinished copy has read ahead of the log, and so may have rows of transactions that a failover has lost.
        for id in tables.ids() {
            if has_new_server && tables.copies.is_copying(&id) {
                tables.mark_needs_copy(&id);
            }
        }
        if let Some(from) = config.log_start.as_ref().filter(|_| start.resume_state.is_none()) {
            let scanner =
                LogScanner { config, connection: &mut connection, charsets: &mut charsets, server_id: reader_id };
            state.executed = scanner.start(from, has_gtids, &mut tables).await?;
        }

        let events = EventStream::new(server_log::stream(&config.server, reader_id, &state.executed, true).await?);
        let session = Session::new(config.clone(), connection, charsets);
        let mut log = Self {
            events,
            address: AddressWatch::new(state.server.clone()),
            position: ReadPosition::new(state.executed, state.marker),
            tracker: TableTracker::new(session, name_case, state.unfollowed_keys, state.unlogged),
            rows: RowApplier::default(),
            statement_writes: StatementWrites::new(state.newer_catalog),
            xa: XaTransactions::new(state.prepared),
            replication: ReplicationCheck { server: state.server, trace_at_last_copy: state.replicated },
            env: start.env.clone(),
            stops_when_caught_up: start.once,
        };
        log.tracker.select_tables(&mut tables, &log.position, gap.as_deref()).await?;
        Ok((log, tables))
    }
}

#[async_trait]
impl LogReader for MySqlLog {
    type LogPosition = FilePosition;
    type SourceSchema = MySqlTable;
    type Snapshot = Snapshot;

    async fn receive(&mut self) -> Result<()> {
        self.events.receive().await
    }

    async fn decode(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        let Some(event) = self.events.take() else { return Ok(()) };
        self.position.begin_event(event.header().log_pos());
        self.tracker.load_keys_if_needed(tables).await?;
        self.dispatch(&event, tables).await?;
        self.position.end_event();
        Ok(())
    }

    fn in_transaction(&self) -> bool {
        !self.position.is_resumable()
    }

    fn may_start_copies(&self) -> bool {
        !self.tracker.locked.is_empty()
    }

    fn decoded_position(&self) -> &FilePosition {
        &self.position.reached
    }

    async fn end_position(&mut self) -> Result<FilePosition> {
        self.tracker.session.log_end().await
    }

    async fn reconcile_tables(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        self.replication.require_no_unlogged_changes(&mut self.tracker.session.connection).await?;
        let session = &mut self.tracker.session;
        self.address.require_unmoved(&mut session.connection, &session.config.server).await?;
        self.position.advance_marker();
        self.tracker.refresh_unlocked_tables(tables, &self.position).await?;
        self.tracker.send_backlogs_early(tables, &self.position).await?;
        self.tracker.check_expected_schemas(tables, &self.position).await?;
        self.tracker.copy_postponed_tables(tables, &self.position).await?;
        self.tracker.copy_stale_tables(tables, &self.position, self.stops_when_caught_up).await?;
        self.tracker.start_deferred_copies(tables, &self.position).await
    }

    async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()> {
        self.tracker.copy_again(tables, &self.position, id, reason).await
    }

    async fn retry_tables(&mut self, tables: &mut Tables<Self>, ids: &[TableId]) -> Result<()> {
        self.tracker.retry_tables(tables, &self.position, ids).await
    }

    /// There is nothing to do here, because taking a snapshot already waits for all logged transactions.
    async fn wait_until_all_is_visible(&mut self) -> Result<()> {
        Ok(())
    }

    async fn reconcile_table(&mut self, id: &TableId, tables: &mut Tables<Self>) -> Result<()> {
        self.tracker.copy_again_if_changed(tables, &self.position, id).await
    }

    fn copy(&self, table: Arc<MySqlTable>) -> CopyFn<Self> {
        let (config, address) = (self.tracker.session.config.clone(), self.address.clone());
        let context = CopyContext { config, address, is_verification: false };
        Box::new(move |job| copy::copy(context.clone(), table.clone(), job).boxed())
    }

    fn position(&self) -> Position {
        Position(self.position.executed.to_string())
    }

    fn log_state(&self) -> serde_json::Value {
        serde_json::json!(LogState {
            server: self.replication.server.clone(),
            executed: self.position.executed.clone(),
            unfollowed_keys: self.tracker.foreign_keys.unfollowed_keys().clone(),
            prepared: self.xa.for_checkpoint(),
            marker: self.position.marker.clone(),
            replicated: self.replication.trace_at_last_copy.clone(),
            unlogged: self.tracker.unlogged.clone(),
            newer_catalog: self.statement_writes.newer_catalog().cloned(),
        })
    }

    async fn close(self) -> Result<()> {
        self.tracker.session.connection.close().await
    }
}

#[cfg(test)]
mod tests {
    use super::super::position::ExecutedSet;
    use super::*;
    use crate::sources::database::restore_stored;

    #[test]
    fn a_stored_checkpoint_of_version_1_opens() {
        for (record, by_gtid) in [("1/mysql.json", false), ("1/mariadb.json", true)] {
            let (tables, state) = restore_stored::<MySqlLog, LogState>(record);
            let ids = tables.ids();
            assert_eq!(
                Vec::from_iter(ids.iter().map(|id| (&*id.table, tables.copies.is_copying(id)))),
                [("bag", false), ("big", true), ("kinds", false), ("top", false)]
            );
            assert_eq!(matches!(state.executed, ExecutedSet::Domains(_)), by_gtid);
            assert_eq!((state.prepared.len(), state.unfollowed_keys.len()), (1, 1));
        }
    }
}
