//! What database sources share: copying tables in chunks while the log is followed, and handing over between the two.
//!
//! A copy is exact without locks or a snapshot. It starts from a log position before which everything is visible.
//! Chunks are staged below the log's changes from there on, and the table is published once the log has been read past
//! the moment of the last chunk.
//!
//! Without a key the log cannot overwrite a row, so such a table is read in one snapshot, and gets exactly the
//! transactions that this does not see.

mod advice;
mod cascades;
mod copier;
mod copy;
mod follow;
mod inspect;
mod lifeline;
mod saved;
mod sending;
mod server;
mod tables;

use std::sync::Arc;

pub use advice::advise_on_types;
use async_trait::async_trait;
pub use copier::{COPY_KEYS, CopyJob, CopyLimits};
pub use follow::{follow, truncate};
use futures::future::BoxFuture;
pub use inspect::{Listed, inspect};
pub use lifeline::{Lifeline, with_lifeline};
pub use saved::saved_memo;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use server::{Dialect, SERVER_KEYS, Server};
pub use tables::{Followed, Tables};

use super::mapping::{Declared, Plan, TypeMapping};
use crate::changelog::{Origin, Position, TableId, TableSchema};
use crate::connector::masks::Identity;
use crate::error::Result;

/// A reason to copy every table again.
pub const RESTORED: &str = "the server no longer has all that the lake has, as after a restore from a backup";

/// What a source knows of one table, as of its position.
pub trait Shape: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// In the types that its values are decoded to.
    fn schema(&self) -> TableSchema;

    fn declared(&self, _column: usize) -> Option<Declared> {
        None
    }

    /// Whether its rows can change without events of their own.
    fn takes_cascades(&self) -> bool {
        false
    }

    /// Whether the log lacks some of its changes, so that the source checks it from time to time and copies it again
    /// when it has changed. Such a table is read in one snapshot, even if it has a key.
    fn is_polled(&self) -> bool {
        false
    }

    fn identity(&self) -> Option<Identity> {
        None
    }

    fn plan(&self, id: &TableId, mapping: &TypeMapping) -> Plan {
        mapping.plan(id, self.schema(), |column| self.declared(column))
    }

    /// Which of an earlier shape's columns these are, as far as the two shapes tell.
    fn origins(&self, _before: &Self) -> Vec<Origin> {
        Origin::by_name(&self.schema(), |_| true)
    }
}

/// A server's log, being read, and the server's catalog.
#[async_trait]
pub trait Log: Send + Sized + 'static {
    /// A place in the log, good for the life of the connection.
    type Mark: Ord + Clone + Send + Sync;
    type Shape: Shape;
    /// Tells which transactions the copy of a table without a key holds.
    type Snapshot: Send + Sync + 'static;

    /// Waits until there is input to decode. Cancelling the wait loses nothing.
    async fn receive(&mut self) -> Result<()>;

    /// Decodes some of that input, and returns at the end of a transaction at the latest.
    async fn decode(&mut self, tables: &mut Tables<Self>) -> Result<()>;

    fn in_transaction(&self) -> bool;

    /// Whether a check of polled tables is under way, which may yet ask for a copy. A run with `once` waits for it.
    fn is_checking(&self) -> bool {
        false
    }

    /// Everything before this has been decoded.
    fn reached(&self) -> &Self::Mark;

    /// A mark past everything that a query has seen so far, which `reached` will get to without further writes.
    async fn end(&mut self) -> Result<Self::Mark>;

    /// Brings `tables` into line with whatever the log does not tell. Runs before each barrier.
    async fn review(&mut self, tables: &mut Tables<Self>) -> Result<()>;

    /// Does the same for a table whose copy has failed, which a change of its definition can cause.
    async fn review_table(&mut self, table: &TableId, tables: &mut Tables<Self>) -> Result<()>;

    /// Starts a table's copy over, or drops the table if it is gone.
    async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()>;

    /// Waits until a new snapshot would see what has been passed over for tables that await one.
    async fn wait_until_all_is_visible(&mut self) -> Result<()>;

    /// Copies a table from where the job says, on a connection of its own.
    fn copy(&self, shape: Arc<Self::Shape>, job: CopyJob<Self>) -> BoxFuture<'static, Result<()>>;

    fn position(&self) -> Position;

    /// Whatever else the next run needs to know. See [`saved_memo`].
    fn memo(&self) -> serde_json::Value;

    /// Ends the connection, after telling the server of the last checkpoint.
    async fn close(self) -> Result<()>;
}

#[cfg(any(test, fuzzing))]
pub fn restore<L: Log, Memo: DeserializeOwned>(state: crate::changelog::SourceState) -> Option<(Tables<L>, Memo)> {
    let memo = saved_memo(&state).ok()?;
    let (link, _control) = crate::connector::Link::new(crate::connector::Start::of_test(Some(state)));
    let flink = TypeMapping::parse(&mut crate::settings::Block::new("source"), false).ok()?;
    Some((futures::FutureExt::now_or_never(Tables::open(link.output, &link.start, flink))?.ok()?, memo))
}

/// Opens the source's part of a record in `tests/stored`.
#[cfg(test)]
pub fn restore_stored<L: Log, Memo: DeserializeOwned>(record: &str) -> (Tables<L>, Memo) {
    let state = serde_json::from_value(crate::stored_record(record)["source"].take()).unwrap();
    let (tables, memo) = restore::<L, Memo>(state).unwrap();
    assert!(!tables.mapping.has(super::mapping::Rule::Flink));
    assert!(tables.copies.values().all(|copy| copy.retyped.is_none()));
    (tables, memo)
}
