//! Opens the binlog where the last checkpoint left it, and keeps track of the position.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use mysql_async::BinlogStream;
use mysql_async::binlog::events::Event;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::changes::Route;
use super::charset::Charsets;
use super::connection::{Connection, failure, lost};
use super::dispatch::Transaction;
use super::foreign_keys::{Edge, Graph};
use super::landmark::Landmark;
use super::past::Scanner;
use super::position::{Executed, FilePosition};
use super::programs::Programs;
use super::replication::{self, Trace, UNLOGGED_CHANGES};
use super::review::Expected;
use super::snapshot::Snapshot;
use super::statement_writes::{CatalogLead, UpdateTimes};
use super::table::Table;
use super::unlogged::Unlogged;
use super::xa::{Held, store_prepared};
use super::{Config, catalog, copy, start};
use crate::changelog::{Collation, Position, TableId};
use crate::connector::{ChangeSender, Start};
use crate::environment::{Environment, Millis};
use crate::error::{Kind, Result};
use crate::sources::database::{CopyJob, Log, RESTORED, Tables, saved_memo};

/// The server sends heartbeats several times a second, so this much silence means a dead link.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);

/// An event states its end in 32 bits, which one huge transaction can outgrow. No stream can start there, so the next
/// checkpoint waits for the next file, which follows that transaction at once.
const PAST_4_GIB: u64 = 1 << 32;

/// Events that the server makes up, and those inside a compressed transaction, state no end.
fn offset_after(before: u64, stated: u32) -> u64 {
    let has_wrapped = stated > 0 && u64::from(stated) + (1 << 31) < before;
    if has_wrapped { PAST_4_GIB } else { before.max(stated.into()) }
}

#[derive(Serialize, Deserialize)]
pub struct Memo {
    pub server: String,
    pub executed: Executed,
    /// The foreign keys of tables that a cascade can come through, and that are not followed.
    pub unfollowed_keys: BTreeSet<Edge>,
    /// XA transactions that await their verdict.
    #[serde(serialize_with = "store_prepared")]
    pub prepared: BTreeMap<String, Held>,
    landmark: Option<Landmark>,
    /// What the server had replicated when its tables were last copied, if it does not log what it replicates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicated: Option<Trace>,
    #[serde(default)]
    pub unlogged: Unlogged,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog_lead: Option<CatalogLead>,
}

pub struct MySqlLog {
    pub(super) config: Arc<Config>,
    pub(super) connection: Connection,
    pub(super) memo: Memo,
    pub(super) transaction: Option<Transaction>,
    /// By the number of their table map.
    pub(super) routes: HashMap<u64, Route>,
    /// The numbers of the current statement's table maps.
    pub(super) statement_maps: Vec<u64>,
    pub(super) charsets: Charsets,
    /// How often in a row each table's rows did not fit a shape that had just been read.
    pub(super) misfits: HashMap<TableId, u32>,
    pub(super) folds_names: bool,
    pub(super) graph: Graph,
    /// By name. `None` for those that cannot be imitated.
    pub(super) collations: HashMap<String, Option<Arc<Collation>>>,
    pub(super) expected: BTreeMap<TableId, Expected>,
    /// New tables of the catalog, each with the place in the log that is to be reached before its copy.
    pub(super) postponed: BTreeMap<TableId, FilePosition>,
    /// Transactions that queries are known to see.
    pub(super) visible: Option<Executed>,
    stream: BinlogStream,
    received: Option<Event>,
    heard: Instant,
    /// The end of the last whole transaction, and of the last event.
    pub(super) reached: FilePosition,
    pub(super) offset: u64,
    pub(super) file_opened: Option<i64>,
    pub(super) event_time: Millis,
    pub(super) env: Environment,
    /// Whether the run ends where the log ended at its start.
    pub(super) once: bool,
    /// The tables that foreign keys refer to, and whose own keys the user may not read.
    pub(super) unreadable_parents: BTreeSet<TableId>,
    /// Both are read when a write in statement format needs them.
    pub(super) programs: Option<Programs>,
    pub(super) update_times: Option<UpdateTimes>,
}

impl MySqlLog {
    pub async fn open(config: &Arc<Config>, start: &Start, output: ChangeSender) -> Result<(Self, Tables<Self>)> {
        let mut connection = Connection::open(&config.server).await?;
        catalog::want_fresh_sizes(&mut connection).await?;
        let server = start::server_name(&mut connection).await?;
        let has_gtids = connection.mariadb || connection.one("SELECT @@gtid_mode = 'ON'", ()).await?;
        let folds_names = connection.one("SELECT @@lower_case_table_names > 0", ()).await?;
        let server_id = start::reader_id(&mut connection, config.server_id, &start.env).await?;
        let mut charsets = Charsets::read(&mut connection).await?;
        // The server may have been restarted with a filter since the run began.
        start::require_whole_log(&mut connection).await?;
        let logs_all = replication::logs_what_it_replicates(&mut connection).await?;
        if !logs_all && replication::is_running(&mut connection).await? {
            return Err(replication::refusal(&connection, Kind::Unreachable));
        }
        let trace = Trace::read(&mut connection).await?;
        let (mut saved, mut gap) = (start.resume.as_ref().map(saved_memo::<Memo>).transpose()?, None);
        if let Some(memo) = &mut saved {
            let same_server = memo.server == server;
            // Each server has files of its own.
            memo.landmark.take_if(|_| !same_server);
            let has_unlogged_changes = match memo.replicated.as_ref().filter(|_| same_server) {
                Some(earlier) => trace.has_moved_since(earlier),
                None => !logs_all && trace.may_be_past(&memo.executed),
            };
            if let Some(landmark) = &memo.landmark
                && landmark.is_gone(&mut connection, &config.server, server_id).await?
            {
                gap = Some(RESTORED.to_owned());
            } else if !start::reaches_back_to(&mut connection, &memo.executed, same_server).await? {
                gap =
                    Some(format!("the server has purged its log after {}, where this pipeline stopped", memo.executed));
            } else if has_unlogged_changes {
                gap = Some(UNLOGGED_CHANGES.to_owned());
            }
        }
        let replicated = (!logs_all).then_some(trace);
        let mut memo = match saved.filter(|_| gap.is_none()) {
            Some(memo) => Memo { server, replicated, ..memo },
            None => Memo {
                server,
                executed: start::executed(&mut connection, has_gtids).await?,
                unfollowed_keys: BTreeSet::new(),
                prepared: BTreeMap::new(),
                landmark: None,
                replicated,
                unlogged: Unlogged::default(),
                catalog_lead: None,
            },
        };
        let mut tables = Tables::open(output, start, config.server.mapping.clone()).await?;
        if gap.as_deref().is_some_and(|gap| gap != UNLOGGED_CHANGES) && !config.bounded {
            tables.note_lost_position().await?;
        }
        if let Some(from) = config.log_start.as_ref().filter(|_| start.resume.is_none()) {
            let scanner = Scanner { config, connection: &mut connection, charsets: &mut charsets, server_id };
            memo.executed = scanner.start(from, has_gtids, &mut tables).await?;
        }
        let stream = start::stream(&config.server, server_id, &memo.executed, true).await?;
        let reached =
            if let Executed::Before(position) = &memo.executed { position.clone() } else { FilePosition::default() };
        let mut log = Self {
            config: config.clone(),
            charsets,
            connection,
            memo,
            transaction: None,
            routes: HashMap::new(),
            statement_maps: Vec::new(),
            misfits: HashMap::new(),
            folds_names,
            graph: Graph::default(),
            collations: HashMap::new(),
            expected: BTreeMap::new(),
            postponed: BTreeMap::new(),
            visible: None,
            stream,
            received: None,
            heard: Instant::now(),
            offset: reached.offset,
            reached,
            file_opened: None,
            event_time: Millis(0),
            env: start.env.clone(),
            once: start.once,
            unreadable_parents: BTreeSet::new(),
            programs: None,
            update_times: None,
        };
        log.select_tables(&mut tables, gap.as_deref()).await?;
        Ok((log, tables))
    }

    pub(super) fn is_part_of(&self, executed: &Executed) -> bool {
        executed.includes(self.transaction.as_ref().and_then(|transaction| transaction.gtid.as_ref()), &self.reached)
    }

    /// Whether the current transaction is before a place between two transactions.
    pub(super) fn is_before(&self, place: &FilePosition) -> bool {
        place.reaches(&self.reached, self.offset)
    }

    /// The shape of a followed table, unless that is from after the current transaction.
    pub(super) fn follows(&self, tables: &Tables<Self>, id: &TableId) -> Option<Arc<Table>> {
        tables.shape(id).filter(|table| !tables.is_copying(id) || !self.is_part_of(&table.copied)).cloned()
    }

    /// The same, unless the table's copy holds the transaction's rows, or its row events say nothing of its rows.
    pub(super) fn target(&self, tables: &Tables<Self>, id: &TableId) -> Option<Arc<Table>> {
        let held =
            tables.awaits_start(id) || tables.snapshot(id).is_some_and(|snapshot| self.is_before(&snapshot.sees_all));
        self.follows(tables, id).filter(|_| !held && !self.memo.unlogged.is_only_copied(id))
    }
}

#[async_trait]
impl Log for MySqlLog {
    type Mark = FilePosition;
    type Shape = Table;
    type Snapshot = Snapshot;

    async fn receive(&mut self) -> Result<()> {
        let next = tokio::time::timeout_at(self.heard + LONGEST_SILENCE, self.stream.next()).await;
        let next = next
            .map_err(|_| lost("the server has gone silent"))?
            .ok_or_else(|| lost("the server has ended the stream"))?;
        (self.received, self.heard) = (Some(next.map_err(failure)?), Instant::now());
        Ok(())
    }

    async fn decode(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        let Some(event) = self.received.take() else { return Ok(()) };
        self.offset = offset_after(self.offset, event.header().log_pos());
        self.apply(&event, tables).await?;
        if self.transaction.is_none() {
            self.reached.offset = self.offset;
            if let Executed::Before(position) = &mut self.memo.executed {
                position.clone_from(&self.reached);
            }
        }
        Ok(())
    }

    fn in_transaction(&self) -> bool {
        self.transaction.is_some() || self.offset == PAST_4_GIB
    }

    fn reached(&self) -> &FilePosition {
        &self.reached
    }

    async fn end(&mut self) -> Result<FilePosition> {
        start::log_end(&mut self.connection).await
    }

    async fn review(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        self.check_replication().await?;
        // A stream by GTID may begin before the place where the last one ended.
        if let Some(opened) = self.file_opened
            && self.memo.landmark.as_ref().is_none_or(|landmark| landmark.place < self.reached)
        {
            self.memo.landmark = Some(Landmark { place: self.reached.clone(), opened });
        }
        self.check_expected(tables).await?;
        self.copy_postponed_tables(tables).await?;
        self.copy_stale_tables(tables).await?;
        self.start_held_copies(tables).await
    }

    async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()> {
        self.copy_table_again(tables, id, reason).await
    }

    /// Taking a snapshot does that.
    async fn wait_until_all_is_visible(&mut self) -> Result<()> {
        Ok(())
    }

    async fn review_table(&mut self, id: &TableId, tables: &mut Tables<Self>) -> Result<()> {
        self.copy_again_if_changed(tables, id).await
    }

    fn copy(&self, table: Arc<Table>, job: CopyJob<Self>) -> BoxFuture<'static, Result<()>> {
        copy::copy(self.config.clone(), table, job).boxed()
    }

    fn position(&self) -> Position {
        Position(self.memo.executed.to_string())
    }

    fn memo(&self) -> serde_json::Value {
        serde_json::json!(self.memo)
    }

    async fn close(self) -> Result<()> {
        self.connection.close().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::database::restore_stored;

    #[test]
    fn an_offset_that_wraps_stays_past_all_others() {
        let ends = [120, 0, 4_294_000_000, 0, 8000, 3_000_000_000];
        let offsets = ends.into_iter().scan(4, |offset, end| {
            *offset = offset_after(*offset, end);
            Some(*offset)
        });
        assert_eq!(Vec::from_iter(offsets), [120, 120, 4_294_000_000, 4_294_000_000, PAST_4_GIB, PAST_4_GIB]);
    }

    #[test]
    fn a_stored_checkpoint_of_version_1_opens() {
        for (record, by_gtid) in [("1/mysql.json", false), ("1/mariadb.json", true)] {
            let (tables, memo) = restore_stored::<MySqlLog, Memo>(record);
            let ids = tables.ids();
            assert_eq!(
                Vec::from_iter(ids.iter().map(|id| (&*id.table, tables.is_copying(id)))),
                [("bag", false), ("big", true), ("kinds", false), ("top", false)]
            );
            assert_eq!(matches!(memo.executed, Executed::Domains(_)), by_gtid);
            assert_eq!((memo.prepared.len(), memo.unfollowed_keys.len()), (1, 1));
        }
    }
}
