//! Opens the slot's stream where the last checkpoint left it, and keeps track of transactions.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::watch;

use super::changes::RowChange;
use super::config::Config;
use super::connection::lost;
use super::copy;
use super::generated::Queue;
use super::landmark::Landmark;
use super::lsn::Lsn;
use super::pgoutput::{self, Message};
use super::review::Reviewer;
use super::route::Route;
use super::slot::Slot;
use super::snapshot::{Snapshot, Transaction, wait_until_visible};
use super::start::{self, Memo};
use super::stream::Stream;
use super::table::Table;
use crate::changelog::{Position, TableId};
use crate::connector::{ChangeSender, Start};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::sources::database::{CopyJob, Log, Tables};

/// Copied rows get their turn even inside a huge transaction.
const MESSAGES_AT_ONCE: usize = 1024;
/// The application cannot update a published table that has lost its identity, so that must not wait for a checkpoint.
const LOOK_FOR_LOST_IDENTITIES_EVERY: Duration = Duration::from_millis(800);

pub struct PostgresLog {
    pub(super) reviewer: Reviewer,
    /// How the stream last described each table, by oid.
    pub(super) routes: BTreeMap<u32, Route>,
    /// The oid of the last description, if no change has followed it.
    pub(super) described: Option<u32>,
    pub(super) queue: Queue,
    /// Transactions that the next snapshot of a copy or of a check has to see.
    pub(super) unconfirmed: Vec<u32>,
    stream: Stream,
    transaction: Option<Transaction>,
    position: Lsn,
    memo: Memo,
    env: Environment,
    looked_for_lost_identities: Instant,
}

impl PostgresLog {
    pub async fn open(
        config: &Config,
        start: &Start,
        began: &OnceLock<Lsn>,
        output: ChangeSender,
        acknowledged: watch::Receiver<Option<Position>>,
    ) -> Result<(Self, Tables<Self>)> {
        let mut tables = Tables::open(output, start, config.server.mapping.clone()).await?;
        let (reviewer, memo, position) = start::prepare(config, start, began, &mut tables).await?;
        let stream =
            Stream::start(&config.server, &memo.slot, &memo.publication.names(), position, acknowledged).await?;
        let mut log = Self {
            reviewer,
            routes: BTreeMap::new(),
            described: None,
            queue: Queue::default(),
            unconfirmed: Vec::new(),
            stream,
            transaction: None,
            position,
            memo,
            env: start.env.clone(),
            looked_for_lost_identities: Instant::now(),
        };
        log.start_checks(&tables).await?;
        Ok((log, tables))
    }

    /// Brings the tables into line with the catalog, and copies those that are stale and due.
    pub(super) async fn review_catalog(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        self.generate(tables).await?;
        self.reviewer.position = self.position;
        self.reviewer.review(tables, None).await
    }

    async fn decode_messages(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        for _ in 0..MESSAGES_AT_ONCE {
            let body = match self.stream.inbox.take()? {
                Some((b'd', body)) => body,
                Some((b'c' | b'C', _)) => return Err(lost("the server has ended the stream")),
                // Version 18 only warns where earlier ones fail. The routine's name is the same in every language.
                Some((b'N', notice)) if memchr::memmem::find(&notice, b"\0RLoadPublications\0").is_some() => {
                    return Err(Error::setup(
                        "the server leaves changes out, because the publication did not exist then",
                    )
                    .help("run `inlet teardown`; the next run copies the tables again"));
                }
                Some(_) => continue,
                None => break,
            };
            match pgoutput::parse(&body)
                .ok_or_else(|| Error::internal("the server sent an unknown replication message"))?
            {
                Message::Row { relation, is_update, old, new } => {
                    let transaction = self.transaction()?;
                    self.row(tables, relation, RowChange { transaction, is_update, old, old_is_whole: false, new })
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
                Message::Begin(transaction) => self.transaction = Some(transaction),
                Message::Commit { end, time } => {
                    (self.transaction, self.position) = (None, self.position.max(end));
                    self.memo.landmark = Some(Landmark { end, time });
                    tables.gauges.read_commit_of(time, self.env.now());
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

    fn transaction(&self) -> Result<Transaction> {
        self.transaction.ok_or_else(|| Error::internal("the server sent a change outside a transaction"))
    }
}

#[async_trait]
impl Log for PostgresLog {
    type Mark = Lsn;
    type Shape = Table;
    type Snapshot = Snapshot;

    async fn receive(&mut self) -> Result<()> {
        tokio::select! {
            biased;
            filled = self.stream.inbox.fill() => filled,
            () = self.reviewer.poller.receive() => Ok(()),
        }
    }

    async fn decode(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        if let Err(error) = self.decode_messages(tables).await {
            if error.kind() != Kind::Unreachable {
                self.reviewer.check_publication().await?;
            }
            return Err(error);
        }
        self.stream.confirm(&self.reviewer.connection, self.position, self.transaction.is_some()).await?;
        // An idle stream gets here too, since the server answers a report every second.
        if self.looked_for_lost_identities.elapsed() >= LOOK_FOR_LOST_IDENTITIES_EVERY {
            if self.memo.publication.blocks_writes(&self.reviewer.connection).await? {
                self.review_catalog(tables).await?;
            }
            self.looked_for_lost_identities = Instant::now();
        }
        if self.transaction.is_none() && self.reviewer.poller.has_results(self.position) {
            self.generate(tables).await?;
            if self.reviewer.poller.compare()? {
                self.review_catalog(tables).await?;
            }
        }
        Ok(())
    }

    fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    fn is_checking(&self) -> bool {
        self.reviewer.poller.is_checking()
    }

    fn reached(&self) -> &Lsn {
        &self.position
    }

    async fn end(&mut self) -> Result<Lsn> {
        self.reviewer.connection.log_end().await
    }

    async fn review(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        let slot = Slot { connection: &self.reviewer.connection, name: &self.memo.slot };
        tables.gauges.set_held_log_bytes(slot.held_bytes().await?);
        if !self.reviewer.names.values().any(|id| tables.is_copying(id)) {
            self.reviewer.poller.note_end_of_copies();
        }
        self.review_catalog(tables).await?;
        if !self.reviewer.poller.is_once() && self.reviewer.may_poll(tables) {
            self.start_checks(tables).await?;
        }
        Ok(())
    }

    async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()> {
        self.generate(tables).await?;
        self.reviewer.copy_again(tables, id, reason).await
    }

    async fn wait_until_all_is_visible(&mut self) -> Result<()> {
        wait_until_visible(&self.reviewer.connection, &std::mem::take(&mut self.unconfirmed)).await
    }

    async fn review_table(&mut self, _: &TableId, tables: &mut Tables<Self>) -> Result<()> {
        self.review_catalog(tables).await
    }

    fn copy(&self, table: Arc<Table>, job: CopyJob<Self>) -> BoxFuture<'static, Result<()>> {
        let result = table.polled.then(|| self.reviewer.poller.copy_result(table.oid));
        copy::copy(self.reviewer.watcher.clone(), table, job, result).boxed()
    }

    fn position(&self) -> Position {
        Position(self.position.to_string())
    }

    fn memo(&self) -> serde_json::Value {
        serde_json::json!(Memo { checksums: self.reviewer.poller.checksums(), ..self.memo.clone() })
    }

    async fn close(self) -> Result<()> {
        self.stream.close(&self.reviewer.connection).await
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
