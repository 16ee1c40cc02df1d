//! Opens the binlog where the last checkpoint left it, and keeps track of transactions and the position.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use mysql_async::BinlogStream;
use mysql_async::binlog::events::{Event, EventData, QueryEvent};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::cascades::{Edge, Graph};
use super::changes::Route;
use super::charset::Charsets;
use super::connection::{Connection, failure, lost};
use super::mariadb::{self, GtidEvent};
use super::position::{AnyGtid, Executed, FilePosition, Gtid};
use super::review::Expected;
use super::snapshot::Snapshot;
use super::table::Table;
use super::values::little_endian;
use super::xa::Held;
use super::{Config, copy, start};
use crate::changelog::{Collation, Position, TableId};
use crate::error::{Error, Result};
use crate::host::{Host, Millis};
use crate::sources::Start;
use crate::sources::database::{CopyJob, Log, Tables, saved_memo};
use crate::sources::link::Outlet;

/// The server sends heartbeats several times a second, so this much silence means a dead link.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
const IGNORABLE: u16 = 0x80;

#[derive(Serialize, Deserialize)]
pub struct Memo {
    server: String,
    pub executed: Executed,
    /// The foreign keys of tables that a cascade can come through, and that are not followed.
    pub unfollowed_keys: BTreeSet<Edge>,
    /// XA transactions that await their verdict.
    pub prepared: BTreeMap<String, Held>,
}

#[derive(Default)]
pub struct Transaction {
    pub gtid: Option<AnyGtid>,
    /// Whether it has had a BEGIN. If not, it is a single statement.
    pub begun: bool,
    pub changes_nothing: bool,
    /// For an XA transaction.
    pub held: Option<Held>,
    pub xid: String,
    pub touched: BTreeSet<TableId>,
    committed: Option<Millis>,
}

pub struct MySqlLog {
    pub(super) config: Arc<Config>,
    pub(super) connection: Connection,
    pub(super) memo: Memo,
    pub(super) transaction: Option<Transaction>,
    /// By the number of their table map.
    pub(super) routes: HashMap<u64, Route>,
    pub(super) charsets: Charsets,
    /// How often in a row each table's rows did not fit a shape that had just been read.
    pub(super) misfits: HashMap<TableId, u32>,
    pub(super) folds_names: bool,
    pub(super) graph: Graph,
    /// By name. `None` for those that cannot be imitated.
    pub(super) collations: HashMap<String, Option<Arc<Collation>>>,
    pub(super) expected: BTreeMap<TableId, Expected>,
    /// Transactions that queries are known to see.
    pub(super) visible: Option<Executed>,
    stream: BinlogStream,
    received: Option<Event>,
    heard: Instant,
    /// The end of the last whole transaction, and of the last event.
    reached: FilePosition,
    offset: u64,
    host: Host,
}

impl MySqlLog {
    pub async fn open(config: &Arc<Config>, start: &Start, outlet: Outlet) -> Result<(Self, Tables<Self>)> {
        let mut connection = Connection::open(&config.server).await?;
        let about = if connection.mariadb {
            "SELECT CONCAT('mariadb-', @@server_id), TRUE, @@lower_case_table_names > 0"
        } else {
            connection.execute("SET information_schema_stats_expiry = 0").await?;
            "SELECT @@server_uuid, @@gtid_mode = 'ON', @@lower_case_table_names > 0"
        };
        let (server, has_gtids, folds_names): (String, bool, bool) = connection.one(about, ()).await?;
        let saved: Option<Memo> = start.resume.as_ref().map(saved_memo).transpose()?;
        let (memo, gap) = match saved {
            Some(memo) if start::reaches_back_to(&mut connection, &memo.executed, memo.server == server).await? => {
                (Memo { server, ..memo }, None)
            }
            saved => {
                let executed = start::executed(&mut connection, has_gtids).await?;
                let gap = saved.map(|memo| {
                    format!("the server has purged its log after {}, where this pipeline stopped", memo.executed)
                });
                (Memo { server, executed, unfollowed_keys: BTreeSet::new(), prepared: BTreeMap::new() }, gap)
            }
        };
        // Far above the ids that people give their servers.
        let own_id = u32::from_str_radix(start.identity.get(..8).unwrap_or_default(), 16).unwrap_or(0) | 1 << 30;
        let reader = Connection::open(&config.server).await?;
        let stream = start::stream(reader, config.server_id.unwrap_or(own_id), &memo.executed).await?;
        let reached =
            if let Executed::Before(position) = &memo.executed { position.clone() } else { FilePosition::default() };
        let mut log = Self {
            config: config.clone(),
            charsets: Charsets::read(&mut connection).await?,
            connection,
            memo,
            transaction: None,
            routes: HashMap::new(),
            misfits: HashMap::new(),
            folds_names,
            graph: Graph::default(),
            collations: HashMap::new(),
            expected: BTreeMap::new(),
            visible: None,
            stream,
            received: None,
            heard: Instant::now(),
            offset: reached.offset,
            reached,
            host: start.host.clone(),
        };
        let mut tables = Tables::new(outlet, start.gauges.clone(), start.resume.as_ref())?;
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

    /// The same, unless the table's copy holds the transaction's rows.
    pub(super) fn target(&self, tables: &Tables<Self>, id: &TableId) -> Option<Arc<Table>> {
        let held =
            tables.awaits_start(id) || tables.snapshot(id).is_some_and(|snapshot| self.is_before(&snapshot.sees_all));
        self.follows(tables, id).filter(|_| !held)
    }

    fn begin(&mut self, gtid: Option<AnyGtid>, commit_micros: u64) -> Result<&mut Transaction> {
        if self.transaction.is_some() {
            return Err(Error::data(
                "a transaction in the log has no end, or is compressed in a way that cannot be read",
            )
            .help("sync into a new warehouse, and report this"));
        }
        if gtid.is_none() && matches!(self.memo.executed, Executed::Gtids(_)) {
            return Err(lost("the server has stopped assigning GTIDs"));
        }
        let committed = (commit_micros > 0).then_some(Millis((commit_micros / 1000) as i64));
        Ok(self.transaction.insert(Transaction { gtid, committed, ..Transaction::default() }))
    }

    pub(super) fn end_transaction(&mut self, tables: &Tables<Self>) {
        let Some(transaction) = self.transaction.take() else { return };
        self.forget_old_routes();
        transaction.committed.inspect(|committed| tables.gauges.read_commit_of(*committed, self.host.now()));
        transaction.gtid.into_iter().for_each(|gtid| self.memo.executed.add(gtid));
    }

    async fn apply(&mut self, event: &Event, tables: &mut Tables<Self>) -> Result<()> {
        let code = event.header().event_type_raw();
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::data(format!("the log has an event of type {code} that cannot be read: {cause}"))
                .help("sync into a new warehouse, and report this")
        };
        match code {
            19 | 23..=25 | 30..=32 | 39 | 166..=171 => self.row_event(tables, code, event.data()).await?,
            2 | 165 => {
                let query: QueryEvent = event.read_event().map_err(|error| unreadable(&error))?;
                let inflated = (code == 165)
                    .then(|| mariadb::inflate(query.query_raw()).ok_or_else(|| unreadable(&"it is damaged")));
                self.statement(tables, &query, inflated.transpose()?.as_deref().unwrap_or(query.query_raw())).await?;
            }
            4 => {
                let (offset, name) =
                    without_checksum(event).split_at_checked(8).ok_or_else(|| unreadable(&"it is too short"))?;
                self.offset = little_endian(offset);
                self.reached = FilePosition::new(String::from_utf8_lossy(name).into_owned(), self.offset);
            }
            162 => {
                let header = event.header();
                let start =
                    GtidEvent::parse(event.data(), header.server_id()).ok_or_else(|| unreadable(&"it is too short"))?;
                let transaction =
                    self.begin(Some(AnyGtid::MariaDb(start.gtid)), u64::from(header.timestamp()) * 1_000_000)?;
                (transaction.begun, transaction.changes_nothing) = (!start.standalone, start.changes_nothing);
                transaction.held = start.prepares_xa.then(Held::default);
            }
            16 => self.end_transaction(tables),
            27 => tables.gauges.caught_up(),
            18 => self.copy_all_again(tables, "the server logged a LOAD DATA without its rows").await?,
            26 => self.copy_all_again(tables, "the server reports that changes are missing from its log").await?,
            38 => self.prepare_xa(tables, event.data().first() == Some(&1)).await?,
            // Framing, the context of statements, and the wrapper whose contents the driver yields next.
            3 | 5 | 9 | 11 | 13 | 14 | 15 | 17 | 28 | 29 | 35 | 36 | 37 | 40 | 160 | 161 | 163 | 164 => {}
            _ => match event.read_data().map_err(|error| unreadable(&error))? {
                Some(EventData::GtidEvent(event)) => {
                    let origin = (
                        uuid::Uuid::from_bytes(event.sid()),
                        event.tag().map(|tag| tag.to_string()).unwrap_or_default(),
                    );
                    self.begin(
                        Some(AnyGtid::MySql(Gtid { origin, number: event.gno() })),
                        event.immediate_commit_timestamp(),
                    )?;
                }
                Some(EventData::AnonymousGtidEvent(event)) => {
                    self.begin(None, event.0.immediate_commit_timestamp())?;
                }
                _ if event.header().flags_raw() & IGNORABLE != 0 => {}
                _ => return Err(unreadable(&"the type is unknown")),
            },
        }
        Ok(())
    }
}

/// MariaDB names the first file before it says that events have checksums, so the driver leaves that one on.
fn without_checksum(event: &Event) -> &[u8] {
    let Some((body, checksum)) = event.data().split_last_chunk() else { return event.data() };
    let (header, mut crc) = (event.header(), flate2::Crc::new());
    crc.update(&header.timestamp().to_le_bytes());
    crc.update(&[header.event_type_raw()]);
    [header.server_id(), header.event_size(), header.log_pos()].iter().for_each(|it| crc.update(&it.to_le_bytes()));
    crc.update(&header.flags_raw().to_le_bytes());
    crc.update(body);
    if crc.sum().to_le_bytes() == *checksum { body } else { event.data() }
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
        // Events that the server makes up, and those inside a compressed transaction, have no offset.
        self.offset = self.offset.max(event.header().log_pos().into());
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
        self.transaction.is_some()
    }

    fn reached(&self) -> &FilePosition {
        &self.reached
    }

    async fn end(&mut self) -> Result<FilePosition> {
        start::log_end(&mut self.connection).await
    }

    async fn review(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        self.check_expected(tables).await?;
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

    fn copy(&self, table: Arc<Table>, job: CopyJob<Snapshot>) -> BoxFuture<'static, Result<()>> {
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
