//! Opens the slot's stream where the last checkpoint left it, and keeps track of transactions.
//!
//! A table is *polled* if the log lacks some of its changes. A *check* compares its checksum with the server's, and the
//! table is copied again if they differ. See `polling.rs`.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::FutureExt;
use tokio::sync::watch;

use super::catalog_version::EndedTransactions;
use super::changes::ChangeApplier;
use super::config::Config;
use super::connection::{MISSING_OBJECT_HELP, connection_lost};
use super::copy;
use super::copy_server::CopySource;
use super::hosts::Host;
use super::inheritance::families;
use super::lag_probe::LagProbe;
use super::lsn::Lsn;
use super::marker::LastCommitMarker;
use super::pgoutput::{self, Message};
use super::reconcile::Reconciler;
use super::row_change::RowChange;
use super::session::Session;
use super::slot::Slot;
use super::snapshot::{Snapshot, Transaction};
use super::start::{self, LogState};
use super::stream::ReplicationStream;
use super::table::PostgresTable;
use crate::changelog::{Change, Position, TableId};
use crate::connector::{ChangeSender, SourceContext};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::sources::database::{CopyFn, LogReader, Tables, saved_schemas, truncate};

/// The most messages to decode in one call, so that copied rows are still handled during a huge transaction.
const MAX_MESSAGES_PER_DECODE: usize = 1024;
/// How often to look for published tables that have lost their replica identity. The application cannot update such a
/// table, so this check cannot wait for a checkpoint.
const IDENTITY_CHECK_INTERVAL: Duration = Duration::from_millis(800);

pub struct PostgresLog {
    reconciler: Reconciler,
    changes: ChangeApplier,
    stream: ReplicationStream,
    transaction: Option<Transaction>,
    position: Lsn,
    state: LogState,
    lag_probe: LagProbe,
    env: Environment,
    last_identity_check: Instant,
    /// The transactions that had ended before the last of these checks that found no such table.
    checked_transactions: EndedTransactions,
    /// The tables' [`Tables::schema_revision`] when [`LogState::queried_at`] was last updated.
    queried_revision: u64,
}

impl PostgresLog {
    pub async fn open(
        (config, host): (&Config, Host),
        start: &SourceContext,
        began: &OnceLock<Lsn>,
        output: ChangeSender,
        acknowledged: watch::Receiver<Option<Position>>,
    ) -> Result<(Self, Tables<Self>)> {
        if let Some(state) = start.resume_state.as_ref().filter(|_| output.masks().is_active()) {
            let saved = saved_schemas::<PostgresTable>(state)?;
            output.masks().record_families(families(saved.iter().map(|(id, table)| (id, &**table))));
        }
        let mut tables = Tables::open(output, start, config.server.mapping.clone()).await?;
        let queried_revision = tables.schema_revision;
        let (reconciler, state, position) = start::prepare(config, host, start, began, &mut tables).await?;
        let server = &reconciler.session.server;
        let stream =
            ReplicationStream::start(server, &state.slot, &state.publication.names(), position, acknowledged).await?;
        let mut log = Self {
            reconciler,
            changes: ChangeApplier::default(),
            stream,
            transaction: None,
            position,
            state,
            lag_probe: LagProbe::default(),
            env: start.env.clone(),
            last_identity_check: Instant::now(),
            checked_transactions: EndedTransactions::default(),
            queried_revision,
        };
        log.start_checks(&tables).await?;
        Ok((log, tables))
    }

    /// Reconciles the tables with the catalog, and copies the polled tables that have changed and are due for a copy.
    async fn reconcile_catalog(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        self.changes.flush(&mut self.reconciler, tables).await?;
        self.reconciler.reconcile(tables, self.position, None).await
    }

    /// Reconciles the tables at once if a published table has lost its replica identity.
    async fn check_identities(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        let connection = &self.reconciler.session.connection;
        let transactions = EndedTransactions::read(connection).await?;
        if !transactions.is_same_as(&self.checked_transactions)
            && self.state.publication.blocks_writes(connection).await?
        {
            return self.reconcile_catalog(tables).await;
        }
        self.checked_transactions = transactions;
        Ok(())
    }

    /// Starts to check the polled tables that are due. The caller must first flush the changes that wait for the values
    /// of their generated columns.
    async fn start_checks(&mut self, tables: &Tables<Self>) -> Result<()> {
        let due = self.reconciler.tables_due_for_check(tables);
        if due.is_empty() {
            return Ok(());
        }
        self.wait_until_all_is_visible().await?;
        self.reconciler.poller.start_round(&self.reconciler.session, due).await
    }

    async fn truncate(&mut self, tables: &mut Tables<Self>, oids: &[u32]) -> Result<()> {
        let transaction = self.transaction()?;
        for oid in self.changes.begin_truncate(&mut self.reconciler, tables, transaction, oids).await? {
            let Some((id, table)) = self.changes.target_table(&self.reconciler, tables, transaction, oid).await? else {
                continue;
            };
            if !table.is_polled {
                truncate(self, tables, &id).await?;
            } else if self.reconciler.poller.admit_truncate(&table, transaction, oids, tables.copies.is_copying(&id)) {
                tables.send(&id, Change::Truncate).await?;
            }
        }
        Ok(())
    }

    async fn decode_messages(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        for _ in 0..MAX_MESSAGES_PER_DECODE {
            // The tags are `d` for CopyData, `c` for CopyDone, `C` for CommandComplete and `N` for NoticeResponse.
            let body = match self.stream.reader.take()? {
                Some((b'd', body)) => body,
                Some((b'c' | b'C', _)) => return Err(connection_lost("the server has ended the stream")),
                // Version 18 only warns of a missing publication, where earlier versions fail. The warning is
                // recognized by the name of the server routine, which is the same in every language.
                Some((b'N', notice)) if memchr::memmem::find(&notice, b"\0RLoadPublications\0").is_some() => {
                    let cause = format!("the publication {} did not exist then", self.state.publication.name);
                    return Err(Error::data(cause).help(MISSING_OBJECT_HELP));
                }
                Some(_) => continue,
                None => break,
            };
            match pgoutput::parse(&body)
                .ok_or_else(|| Error::internal("the server sent an unknown replication message"))?
            {
                Message::Row { relation, is_update, old, new } => {
                    let transaction = self.transaction()?;
                    let change = RowChange { transaction, is_update, old, old_is_whole: false, new };
                    self.changes.apply_row_change(&mut self.reconciler, tables, self.position, relation, change).await?
                }
                Message::Truncate(relations) => self.truncate(tables, &relations).await?,
                Message::Relation(relation) => self.changes.apply_relation(relation),
                Message::Begin(transaction) => self.transaction = Some(transaction),
                Message::Commit { end, time } => {
                    (self.transaction, self.position) = (None, self.position.max(end));
                    self.state.marker = Some(LastCommitMarker { end, time });
                    tables.metrics.lag.note_commit(time, self.env.now());
                    self.lag_probe.cancel();
                    break;
                }
                Message::Keepalive(sent) if self.transaction.is_none() => {
                    self.position = self.position.max(sent);
                    let connection = &self.reconciler.session.connection;
                    self.lag_probe.measure(connection, self.position, &tables.metrics.lag, &self.env).await?;
                    break;
                }
                Message::Keepalive(_) | Message::Ignored => {}
            }
        }
        Ok(())
    }

    /// Gives up a slot whose log begins before the publication was created. The server cannot decode that part, so the
    /// next session creates a new slot, and copies the tables again.
    async fn abandon_slot(&mut self, cause: Error) -> Result<()> {
        if self.state.slot_is_adopted == Some(true) {
            return Err(cause.help("run `inlet teardown --take-over`; the next run copies the tables again"));
        }
        let slot = Slot { connection: &self.reconciler.session.connection, name: &self.state.slot };
        slot.terminate_own_reader().await?;
        slot.remove().await?;
        Err(Error::unreachable(cause).help("run inlet again, which copies the tables again"))
    }

    fn transaction(&self) -> Result<Transaction> {
        self.transaction.ok_or_else(|| Error::internal("the server sent a change outside a transaction"))
    }
}

#[async_trait]
impl LogReader for PostgresLog {
    type LogPosition = Lsn;
    type SourceSchema = PostgresTable;
    type Snapshot = Snapshot;

    async fn receive(&mut self) -> Result<()> {
        tokio::select! {
            biased;
            filled = self.stream.reader.fill() => filled,
            () = self.reconciler.poller.receive() => Ok(()),
        }
    }

    async fn decode(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        if let Err(error) = self.decode_messages(tables).await {
            if error.kind() != Kind::Unreachable {
                self.reconciler.check_publication().await?;
            }
            let lacks_publication =
                error.remedy() == Some(MISSING_OBJECT_HELP) && error.to_string().contains(&self.state.publication.name);
            return if lacks_publication { self.abandon_slot(error).await } else { Err(error) };
        }
        self.stream.confirm(&self.reconciler.session.connection, self.position, self.transaction.is_some()).await?;
        // This code also runs while the stream is idle, because the server answers a status report every second.
        if self.last_identity_check.elapsed() >= IDENTITY_CHECK_INTERVAL {
            self.check_identities(tables).await?;
            self.last_identity_check = Instant::now();
        }
        if self.transaction.is_none() && self.reconciler.postponed.is_retry_due() {
            self.reconcile_catalog(tables).await?;
        }
        if self.transaction.is_none() && self.reconciler.poller.has_results(self.position) {
            self.changes.flush(&mut self.reconciler, tables).await?;
            if self.reconciler.poller.compare_checksums()? {
                self.reconcile_catalog(tables).await?;
            }
        }
        Ok(())
    }

    fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    fn may_start_copies(&self) -> bool {
        self.reconciler.poller.is_checking() || !self.reconciler.postponed.is_empty()
    }

    fn decoded_position(&self) -> &Lsn {
        &self.position
    }

    async fn end_position(&mut self) -> Result<Lsn> {
        self.reconciler.session.connection.log_end().await
    }

    async fn reconcile_tables(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        let Session { connection, instance, .. } = &self.reconciler.session;
        if instance.is_standby && connection.replay_position().await?.is_none() {
            return Err(Error::unreachable("the standby has been promoted").help("run inlet again"));
        }
        let slot = Slot { connection, name: &self.state.slot }.state().await?;
        tables.metrics.set_held_log_bytes(slot.as_ref().and_then(|slot| slot.retained_bytes));
        tables.metrics.set_holds_much_log(slot.is_some_and(|slot| slot.holds_much_log()));
        if !self.reconciler.ids_by_oid.values().any(|id| tables.copies.is_copying(id)) {
            self.reconciler.poller.note_end_of_copies();
        }
        self.reconcile_catalog(tables).await?;
        if !self.reconciler.poller.is_once_run() && self.reconciler.may_poll(tables) {
            self.start_checks(tables).await?;
        }
        let is_copying = self.reconciler.ids_by_oid.values().any(|id| tables.copies.is_copying(id));
        if is_copying || self.queried_revision != tables.schema_revision {
            self.state.queried_at = self.reconciler.session.connection.wal_insert_position().await?;
            self.queried_revision = tables.schema_revision;
        }
        Ok(())
    }

    async fn retry_tables(&mut self, _: &mut Tables<Self>, ids: &[TableId]) -> Result<()> {
        // The reconciliation before the next barrier finds what has become of these tables.
        self.reconciler.retried.extend(ids.iter().cloned());
        Ok(())
    }

    async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()> {
        self.changes.flush(&mut self.reconciler, tables).await?;
        self.reconciler.copy_again(tables, id, reason).await
    }

    fn note_requested_copies(&mut self, _: &BTreeMap<TableId, String>) {
        self.reconciler.poller.note_requested_copies();
    }

    async fn wait_until_all_is_visible(&mut self) -> Result<()> {
        self.changes.wait_until_all_is_visible(&self.reconciler.session.connection).await
    }

    async fn reconcile_table(&mut self, _: &TableId, tables: &mut Tables<Self>) -> Result<()> {
        self.reconcile_catalog(tables).await
    }

    fn copy(&self, table: Arc<PostgresTable>) -> CopyFn<Self> {
        let result = table.is_polled.then(|| self.reconciler.poller.copy_result(table.oid));
        let Session { monitor, instance, .. } = &self.reconciler.session;
        let source = CopySource { monitor: monitor.clone(), instance: instance.clone(), timeline: self.state.timeline };
        Box::new(move |job| copy::copy(source.clone(), table.clone(), job, result.clone()).boxed())
    }

    fn position(&self) -> Position {
        Position(self.position.to_string())
    }

    fn log_state(&self) -> serde_json::Value {
        let (checksums, mut admitted) = (self.reconciler.poller.checksums(), self.reconciler.admitted.clone());
        // inlet's own publications filter no table.
        admitted.retain(|_| !self.state.publication.ours);
        serde_json::json!(LogState { checksums, admitted, ..self.state.clone() })
    }

    async fn close(self) -> Result<()> {
        self.stream.close(&self.reconciler.session.connection).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::database::restore_stored;

    #[test]
    fn a_stored_checkpoint_of_version_1_opens() {
        let (tables, state) = restore_stored::<PostgresLog, LogState>("1/postgres.json");
        let ids = tables.ids();
        assert_eq!(
            Vec::from_iter(ids.iter().map(|id| (&*id.table, tables.copies.is_copying(id)))),
            [("bag", false), ("bare", false), ("big", true), ("kinds", false)]
        );
        assert!(state.publication.ours && tables.source_schema(&ids[3]).unwrap().recent_changes.is_some());
    }
}
