//! What database sources share: copying tables in chunks while the log is followed, and handing over between the two.
//!
//! A copy is exact without locks or a snapshot. It starts from a log position before which everything is visible.
//! Chunks are staged below the log's changes from there on, and the table is published once the log has been read past
//! the moment of the last chunk. That place in the log is the copy's *handover*.
//!
//! The log cannot overwrite a row that has no key. A table without a key is therefore read in one snapshot of the
//! source, and gets from the log exactly the transactions that this snapshot does not see.
//!
//! A source implements [`Log`] for its server, keeps its tables in [`Tables`], and hands both to [`follow`].

mod advice;
mod copier;
mod copies;
mod copy_job;
mod follow;
mod followed;
mod inspect;
mod saved;
mod sending;
mod server;
mod tables;
mod watchdog;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use advice::advise_on_types;
use async_trait::async_trait;
pub use copier::{COPY_KEYS, CopyLimits};
pub use copy_job::CopyJob;
pub use follow::{follow, truncate};
pub use followed::Followed;
use futures::future::BoxFuture;
pub use inspect::{Listed, inspect};
pub use saved::{saved_log_state, saved_schemas};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use server::{Dialect, SERVER_KEYS, Server};
pub use tables::Tables;
pub use watchdog::{Ping, with_watchdog};

use super::mapping::{Declared, Plan, TypeMapping};
use crate::changelog::{Origin, Position, TableId, TableSchema};
use crate::connector::masks::Identity;
use crate::error::Result;

/// A reason to copy every table again.
pub const RESTORED: &str = "the server no longer has all that the lake has, as after a restore from a backup";

/// A table's definition as the source knows it at its position in the log. Checkpoints store it.
pub trait SourceSchema: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The table's columns and key, in the types that its values are decoded to.
    fn schema(&self) -> TableSchema;

    /// What the source declares of a column beyond its decoded type, where that decides its lake type.
    fn declared(&self, _column: usize) -> Option<Declared> {
        None
    }

    /// Whether a foreign key can change the table's rows without row events in the log.
    fn takes_cascades(&self) -> bool {
        false
    }

    /// Whether the log lacks some of the table's changes. The source then checks the table from time to time, and copies
    /// it again when it has changed. Such a table is read in one snapshot, even if it has a key.
    fn is_polled(&self) -> bool {
        false
    }

    /// What identifies the table and its columns across renames, if the server has such a thing.
    fn identity(&self) -> Option<Identity> {
        None
    }

    /// How the decoded columns map to the lake's.
    fn plan(&self, id: &TableId, mapping: &TypeMapping) -> Plan {
        mapping.plan(id, self.schema(), |column| self.declared(column))
    }

    /// For each column, which column of the earlier schema it is, as far as the two schemas tell.
    fn origins(&self, _before: &Self) -> Vec<Origin> {
        Origin::by_name(&self.schema(), |_| true)
    }
}

/// A server's log, being read, and the server's catalog.
#[async_trait]
pub trait Log: Send + Sized + 'static {
    /// A place in the log, good for the life of the connection.
    type Mark: Ord + Clone + Send + Sync;
    type SourceSchema: SourceSchema;
    /// A snapshot of the source. It tells which transactions the copy of a table without a key holds.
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

    /// Does the same for one table whose copy has failed, since a change of its definition can be the cause.
    async fn review_table(&mut self, table: &TableId, tables: &mut Tables<Self>) -> Result<()>;

    /// Starts a table's copy over, or drops the table if it is gone.
    async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()>;

    /// Comes before the copies that the pipeline has asked for are started. It has their reasons.
    fn note_requested_copies(&mut self, _reasons: &BTreeMap<TableId, String>) {}

    /// Waits until a new snapshot would see every change that was passed over for the tables that await a snapshot.
    async fn wait_until_all_is_visible(&mut self) -> Result<()>;

    /// Copies a table from where the job says, on a connection of its own.
    fn copy(&self, source_schema: Arc<Self::SourceSchema>, job: CopyJob<Self>) -> BoxFuture<'static, Result<()>>;

    fn position(&self) -> Position;

    /// What the next run needs besides the position and the tables. It reads that back with [`saved_log_state`].
    fn log_state(&self) -> serde_json::Value;

    /// Ends the connection, after telling the server of the last checkpoint.
    async fn close(self) -> Result<()>;
}

#[cfg(any(test, fuzzing))]
pub fn restore<L: Log, State: DeserializeOwned>(state: crate::changelog::SourceState) -> Option<(Tables<L>, State)> {
    let log_state = saved_log_state(&state).ok()?;
    let (link, _control) = crate::connector::Link::new(crate::connector::Start::of_test(Some(state)));
    let flink = TypeMapping::parse(&mut crate::settings::Block::new("source"), false).ok()?;
    Some((futures::FutureExt::now_or_never(Tables::open(link.output, &link.start, flink))?.ok()?, log_state))
}

/// Opens the source's part of a record in `tests/stored`.
#[cfg(test)]
pub fn restore_stored<L: Log, State: DeserializeOwned>(record: &str) -> (Tables<L>, State) {
    let state = serde_json::from_value(crate::stored_record(record)["source"].take()).unwrap();
    let (tables, log_state) = restore::<L, State>(state).unwrap();
    assert!(!tables.mapping.has(super::mapping::Rule::Flink));
    assert!(tables.copies.by_table.values().all(|copy| copy.retyped.is_none()));
    (tables, log_state)
}
