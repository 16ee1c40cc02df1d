//! Opens the binlog where the last checkpoint left it, and keeps track of transactions and the position.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use mysql_async::BinlogStream;
use mysql_async::binlog::events::{Event, EventData};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::cascades::Cascades;
use super::catalog::Table;
use super::changes::{Operation, Route};
use super::charset::Charsets;
use super::connection::{Connection, failure, lost};
use super::position::{Executed, FilePosition, Gtid};
use super::{Config, copy, start};
use crate::changelog::{Position, TableId};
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
    pub cascades: Cascades,
    /// The tables that each prepared XA transaction has changed.
    pub prepared: BTreeMap<String, BTreeSet<TableId>>,
}

#[derive(Default)]
pub struct Transaction {
    pub gtid: Option<Gtid>,
    /// Whether it has had a BEGIN. If not, it is a single statement.
    pub begun: bool,
    pub xid: Option<String>,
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
    /// When the start of the newest copy is visible to queries.
    pub(super) visible: Instant,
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
        connection.execute("SET information_schema_stats_expiry = 0").await?;
        let about = "SELECT @@server_uuid, @@gtid_mode = 'ON', @@lower_case_table_names > 0";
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
                (Memo { server, executed, cascades: Cascades::default(), prepared: BTreeMap::new() }, gap)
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
            connection,
            memo,
            transaction: None,
            routes: HashMap::new(),
            charsets: Charsets::default(),
            misfits: HashMap::new(),
            folds_names,
            visible: Instant::now(),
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

    /// The shape of a followed table, unless its copy holds the current transaction already.
    pub(super) fn target(&self, tables: &Tables<Self>, id: &TableId) -> Option<Arc<Table>> {
        let gtid = self.transaction.as_ref().and_then(|transaction| transaction.gtid.as_ref());
        tables.shape(id).filter(|table| !table.copied.includes(gtid, &self.reached)).cloned()
    }

    fn begin(&mut self, gtid: Option<Gtid>, commit_micros: u64) -> Result<()> {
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
        self.transaction = Some(Transaction { gtid, committed, ..Transaction::default() });
        Ok(())
    }

    pub(super) fn end_transaction(&mut self, tables: &Tables<Self>) {
        let Some(transaction) = self.transaction.take() else { return };
        self.forget_old_routes();
        transaction.committed.inspect(|committed| tables.gauges.read_commit_of(*committed, self.host.now()));
        if let (Executed::Gtids(set), Some(gtid)) = (&mut self.memo.executed, transaction.gtid) {
            set.add(gtid);
        }
    }

    async fn apply(&mut self, event: &Event, tables: &mut Tables<Self>) -> Result<()> {
        let code = event.header().event_type_raw();
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::data(format!("the log has an event of type {code} that cannot be read: {cause}"))
                .help("sync into a new warehouse, and report this")
        };
        match code {
            19 => self.table_map(event.data())?,
            23 | 30 => self.rows(tables, Operation::Insert, event.data(), code > 29).await?,
            24 | 31 => self.rows(tables, Operation::Update, event.data(), code > 29).await?,
            25 | 32 => self.rows(tables, Operation::Delete, event.data(), code > 29).await?,
            39 => self.rows(tables, Operation::PartialUpdate, event.data(), true).await?,
            16 => self.end_transaction(tables),
            27 => tables.gauges.caught_up(),
            18 => self.copy_all_again(tables, "the server logged a LOAD DATA without its rows").await?,
            26 => self.copy_all_again(tables, "the server reports that changes are missing from its log").await?,
            38 => self.xa_prepared(tables, event.data().first() == Some(&1)).await?,
            // Framing, the context of statements, and the wrapper whose contents the driver yields next.
            3 | 5 | 9 | 11 | 13 | 14 | 15 | 17 | 28 | 29 | 35 | 36 | 37 | 40 => {}
            _ => match event.read_data().map_err(|error| unreadable(&error))? {
                Some(EventData::GtidEvent(event)) => {
                    let origin = (
                        uuid::Uuid::from_bytes(event.sid()),
                        event.tag().map(|tag| tag.to_string()).unwrap_or_default(),
                    );
                    self.begin(Some(Gtid { origin, number: event.gno() }), event.immediate_commit_timestamp())?;
                }
                Some(EventData::AnonymousGtidEvent(event)) => self.begin(None, event.0.immediate_commit_timestamp())?,
                Some(EventData::QueryEvent(event)) => self.statement(tables, &event.query(), &event.schema()).await?,
                Some(EventData::RotateEvent(event)) => {
                    self.reached = FilePosition::new(event.name().into_owned(), event.position());
                    self.offset = event.position();
                }
                _ if event.header().flags_raw() & IGNORABLE != 0 => {}
                _ => return Err(unreadable(&"the type is unknown")),
            },
        }
        Ok(())
    }
}

#[async_trait]
impl Log for MySqlLog {
    type Mark = FilePosition;
    type Shape = Table;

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

    /// The log tells of every change of the catalog.
    async fn review(&mut self, _: &mut Tables<Self>) -> Result<()> {
        Ok(())
    }

    async fn review_table(&mut self, id: &TableId, tables: &mut Tables<Self>) -> Result<()> {
        self.copy_again_if_changed(tables, id).await
    }

    fn copy(&self, table: Arc<Table>, job: CopyJob) -> BoxFuture<'static, Result<()>> {
        copy::copy(self.config.clone(), table, job, self.visible).boxed()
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
        let (tables, memo) = restore_stored::<MySqlLog, Memo>("1/mysql.json");
        let ids = tables.ids();
        assert_eq!(
            Vec::from_iter(ids.iter().map(|id| (&*id.table, tables.is_copying(id)))),
            [("big", true), ("kinds", false)]
        );
        assert!(matches!(memo.executed, Executed::Before(_)));
    }
}
