//! Opens the slot's stream where the last checkpoint left it, and keeps track of transactions.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::changes::RowChange;
use super::connection::{Connection, lost};
use super::generated::Queue;
use super::lsn::Lsn;
use super::pgoutput::{self, Message};
use super::publication::Publication;
use super::replication::Stream;
use super::review::Reviewer;
use super::route::Route;
use super::slot::Slot;
use super::snapshot::{Snapshot, Transaction, wait_until_visible};
use super::table::Table;
use super::{PostgresSource, copy};
use crate::changelog::{Position, TableId};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::sources::Start;
use crate::sources::database::{CopyJob, Log, Tables, saved_memo};
use crate::sources::link::Outlet;

/// Copied rows get their turn even inside a huge transaction.
const MESSAGES_AT_ONCE: usize = 1024;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Memo {
    /// Log positions mean nothing on another cluster.
    system: String,
    slot: String,
    publication: Publication,
}

pub struct PostgresLog {
    pub(super) reviewer: Reviewer,
    /// How the stream last described each table, by oid.
    pub(super) routes: BTreeMap<u32, Route>,
    /// The oid of the last description, if no change has followed it.
    pub(super) described: Option<u32>,
    pub(super) queue: Queue,
    /// Transactions that were passed over for a table whose snapshot is yet to be taken.
    pub(super) unconfirmed: Vec<u32>,
    stream: Stream,
    transaction: Option<Transaction>,
    position: Lsn,
    memo: Memo,
    host: Host,
}

impl PostgresLog {
    pub async fn open(
        source: &PostgresSource,
        start: &Start,
        outlet: Outlet,
        acknowledged: watch::Receiver<Option<Position>>,
    ) -> Result<(Self, Tables<Self>)> {
        let connection = Connection::open(&source.server).await?;
        let saved: Option<Memo> = start.resume.as_ref().map(saved_memo).transpose()?;
        let memo = memo(source, start, saved.as_ref(), &connection).await?;
        let mut tables = Tables::new(outlet, start)?;
        let mut reviewer = Reviewer::new(source.server.clone(), connection, memo.publication.clone());

        let slot = Slot { connection: &reviewer.connection, name: &memo.slot };
        slot.free().await?;
        let resume: Option<Lsn> = start.resume.as_ref().map(|state| state.position.0.parse()).transpose()?;
        for name in memo.publication.missing(&reviewer.connection).await?.iter().filter(|_| memo.publication.ours) {
            // A slot cannot decode the log from before its publication.
            slot.remove().await?;
            memo.publication.create(&reviewer.connection, name).await?;
        }
        let position = match resume {
            Some(position) if saved.as_ref() == Some(&memo) && slot.reaches_back_to(position).await? => {
                reviewer.review(&mut tables, None).await?;
                position
            }
            _ => {
                // Whatever can be refused is refused first, so that a failed start leaves no slot to fill the disk.
                reviewer.publish_selected().await?;
                slot.remove().await?;
                let position = slot.create().await?;
                let reason = "the replication slot or its publication was lost, so the log has a gap";
                reviewer.review(&mut tables, Some(reason)).await?;
                position
            }
        };
        let stream =
            Stream::start(&source.server, &memo.slot, &memo.publication.names(), position, acknowledged).await?;
        let log = Self {
            reviewer,
            routes: BTreeMap::new(),
            described: None,
            queue: Queue::default(),
            unconfirmed: Vec::new(),
            stream,
            transaction: None,
            position,
            memo,
            host: start.host.clone(),
        };
        Ok((log, tables))
    }

    fn transaction(&self) -> Result<Transaction> {
        self.transaction.ok_or_else(|| Error::internal("the server sent a change outside a transaction"))
    }
}

async fn memo(source: &PostgresSource, start: &Start, saved: Option<&Memo>, connection: &Connection) -> Result<Memo> {
    let system: String = connection.one("SELECT system_identifier::text FROM pg_control_system()", &[]).await?.get(0);
    let system = format!("{system}/{}", source.server.database.as_deref().unwrap_or_default());
    if saved.is_some_and(|saved| saved.system != system) {
        return Err(Error::setup("this pipeline was started on another Postgres server or database")
            .help("check the source's address; to mirror this one, use another warehouse"));
    }
    let own_name = format!("inlet_{}", start.identity);
    let slot = source.slot.clone().or(saved.map(|saved| saved.slot.clone())).unwrap_or(own_name.clone());
    if let Some(saved) = saved.filter(|saved| saved.slot != slot) {
        tracing::warn!(
            "the slot {0} is no longer used; release its log with `SELECT pg_drop_replication_slot('{0}')`",
            saved.slot
        );
    }
    let given = source.publication.clone().map(|name| Publication { ours: name == own_name, name });
    let publication = given.or(saved.map(|saved| saved.publication.clone()));
    Ok(Memo { system, slot, publication: publication.unwrap_or(Publication { name: own_name, ours: true }) })
}

#[async_trait]
impl Log for PostgresLog {
    type Mark = Lsn;
    type Shape = Table;
    type Snapshot = Snapshot;

    async fn receive(&mut self) -> Result<()> {
        self.stream.inbox.fill().await
    }

    async fn decode(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        for _ in 0..MESSAGES_AT_ONCE {
            let body = match self.stream.inbox.take()? {
                Some((b'd', body)) => body,
                Some((b'c' | b'C', _)) => return Err(lost("the server has ended the stream")),
                Some(_) => continue,
                None => break,
            };
            match pgoutput::parse(&body)
                .ok_or_else(|| Error::internal("the server sent an unknown replication message"))?
            {
                Message::Row { relation, is_update, old, new } => {
                    self.row(tables, relation, RowChange { transaction: self.transaction()?, is_update, old, new })
                        .await?
                }
                Message::Truncate(relations) => {
                    self.described = None;
                    self.truncate(tables, self.transaction()?, &relations).await?
                }
                Message::Relation(relation) => {
                    self.described = Some(relation.oid);
                    self.routes.insert(relation.oid, Route::new(relation));
                }
                Message::Begin { commit, xid } => self.transaction = Some(Transaction { commit, xid }),
                Message::Commit { end, time } => {
                    (self.transaction, self.position) = (None, self.position.max(end));
                    tables.gauges.read_commit_of(time, self.host.now());
                    break;
                }
                Message::Keepalive(sent) if self.transaction.is_none() => {
                    if sent == self.position {
                        tables.gauges.caught_up();
                    }
                    self.position = self.position.max(sent);
                    break;
                }
                Message::Keepalive(_) | Message::Aside => {}
            }
        }
        Ok(())
    }

    fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    fn reached(&self) -> &Lsn {
        &self.position
    }

    async fn end(&mut self) -> Result<Lsn> {
        // The stream carries only flushed log. If there is more, an empty message's commit has it flushed.
        let sql =
            "SELECT CASE WHEN pg_current_wal_flush_lsn() >= pg_current_wal_insert_lsn() THEN pg_current_wal_flush_lsn()
                               ELSE pg_logical_emit_message(true, 'inlet', '') END::text,
                          set_config('synchronous_commit', 'local', true)";
        self.reviewer.connection.one(sql, &[]).await?.get::<_, &str>(0).parse()
    }

    async fn review(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        self.generate(tables).await?;
        self.reviewer.position = self.position;
        self.reviewer.review(tables, None).await
    }

    async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()> {
        self.generate(tables).await?;
        self.reviewer.copy_again(tables, id, reason).await
    }

    async fn wait_until_all_is_visible(&mut self) -> Result<()> {
        wait_until_visible(&self.reviewer.connection, &std::mem::take(&mut self.unconfirmed)).await
    }

    async fn review_table(&mut self, _: &TableId, tables: &mut Tables<Self>) -> Result<()> {
        self.review(tables).await
    }

    fn copy(&self, table: Arc<Table>, job: CopyJob<Self>) -> BoxFuture<'static, Result<()>> {
        copy::copy(self.reviewer.server.clone(), table, job).boxed()
    }

    fn position(&self) -> Position {
        Position(self.position.to_string())
    }

    fn memo(&self) -> serde_json::Value {
        serde_json::json!(self.memo)
    }

    async fn close(self) -> Result<()> {
        self.stream.close().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::database::restore_stored;

    #[test]
    fn a_stored_checkpoint_of_version_1_opens() {
        let (tables, memo) = restore_stored::<PostgresLog, Memo>("1/postgres.json");
        let ids = tables.ids();
        assert_eq!(
            Vec::from_iter(ids.iter().map(|id| (&*id.table, tables.is_copying(id)))),
            [("bag", false), ("bare", false), ("big", true), ("kinds", false)]
        );
        assert!(memo.publication.ours && tables.shape(&ids[3]).unwrap().past.is_some());
    }
}
