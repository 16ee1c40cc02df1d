//! The code that database sources share: copying tables in chunks while the log is followed, and handing over from the
//! copy to the log.
//!
//! The copy of a table with a key is exact without locks or a snapshot. It starts from a log position before which
//! every change is visible to queries. The chunks are staged, and the log's changes from that position on take
//! precedence over them. The table is published once the log has been read past the moment at which the last chunk was
//! read. That log position is the copy's *handover*.
//!
//! The log cannot overwrite a row that has no key. A table without a key is therefore read in one snapshot of the
//! source, and gets from the log exactly the transactions that this snapshot does not see.
//!
//! A source implements [`LogReader`] for its server, keeps its tables in [`Tables`], and passes both to [`follow`].

mod advice;
mod backlog;
mod copier;
mod copies;
mod copy_job;
mod followed_table;
mod inspect;
mod partial_copy;
mod read_loop;
mod renames;
mod replica_config;
mod saved_state;
mod sending;
mod server;
mod snapshot_progress;
mod table_read;
mod tables;
mod watchdog;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use advice::{advise_on_missing_key, advise_on_types};
use async_trait::async_trait;
pub use copier::{COPY_KEYS, CopyLimits};
pub use copy_job::{CopyFn, CopyJob};
pub use followed_table::FollowedTable;
pub use inspect::{ListedTable, inspect};
pub use partial_copy::{awaited_ranges, copy_ranges, delete_ranges, ranges_condition};
pub use read_loop::{follow, truncate};
pub use renames::{Rename, rename_tables};
pub use saved_state::{saved_log_state, saved_schemas};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use server::{SERVER_KEYS, ServerConfig, ServerDialect};
pub use snapshot_progress::{COPIED_ROWS_CHANGED_REASON, SnapshotProgress};
pub use tables::Tables;
pub use watchdog::{Ping, with_watchdog};

use super::mapping::{DeclaredType, MappingPlan, TypeMapping};
use crate::changelog::{ColumnOrigin, Position, TableId, TableSchema};
use crate::connector::masks::CatalogIds;
use crate::error::Result;

/// A reason to copy every table again.
pub const SERVER_RESTORED_REASON: &str =
    "the server lacks changes that the lake already has, as it would after a restore from a backup";
/// The reason to copy every table again after `--accept-new-server`.
pub const NEW_SERVER_REASON: &str = "the pipeline has moved to a new server";
/// The remedy for a checkpoint that is from another server.
pub const OTHER_SERVER_HELP: &str = "check the source's address; to mirror this one too, use another warehouse; if the \
                                     database has moved or was upgraded, run once with --accept-new-server";

/// A table's definition as the source knows it at its position in the log. Checkpoints store it.
pub trait SourceSchema: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The table's columns and key, in the types that its values are decoded to.
    fn schema(&self) -> TableSchema;

    /// The column's declared type, if the lake type depends on more than the decoded type.
    fn declared_type(&self, _column: usize) -> Option<DeclaredType> {
        None
    }

    /// Whether a foreign key can change the table's rows without row events in the log.
    fn is_cascade_target(&self) -> bool {
        false
    }

    /// Whether the log lacks some of the table's changes. The source then checks the table from time to time, and
    /// copies it again when it has changed. Such a table is read in one snapshot, even if it has a key.
    fn is_polled(&self) -> bool {
        false
    }

    /// Whether the copy that starts with this schema reads the table in one snapshot, even if it has a key, and keeps a
    /// [backlog] of the log's changes.
    fn needs_backlog(&self) -> bool {
        false
    }

    /// What identifies the table and its columns across renames, if the server has such a thing.
    fn identity(&self) -> Option<CatalogIds> {
        None
    }

    /// How the decoded columns map to the lake's.
    fn plan(&self, id: &TableId, mapping: &TypeMapping) -> MappingPlan {
        mapping.plan(id, self.schema(), |column| self.declared_type(column))
    }

    /// For each column, the column of the earlier schema that it corresponds to, judging by the two schemas alone.
    fn column_origins(&self, _before: &Self) -> Vec<ColumnOrigin> {
        ColumnOrigin::by_name(&self.schema(), |_| true)
    }
}

/// A reader of a server's change log, which also has access to the server's catalog.
#[async_trait]
pub trait LogReader: Send + Sized + 'static {
    /// A position in the log. It needs to stay valid only for the life of the connection.
    type LogPosition: Ord + Clone + Send + Sync;
    type SourceSchema: SourceSchema;
    /// A snapshot of the source. It determines which transactions the copy of a table without a key contains.
    type Snapshot: Send + Sync + 'static;

    /// Waits until there is input to decode. Cancelling the wait loses nothing.
    async fn receive(&mut self) -> Result<()>;

    /// Decodes some of the received input. Returns at the end of a transaction at the latest.
    async fn decode(&mut self, tables: &mut Tables<Self>) -> Result<()>;

    fn in_transaction(&self) -> bool;

    /// Whether the source may still start a copy by itself, because it is checking polled tables or because a table
    /// waits for a lock. A run with `once` does not end before that.
    fn may_start_copies(&self) -> bool {
        false
    }

    /// The position up to which the log has been decoded.
    fn decoded_position(&self) -> &Self::LogPosition;

    /// Returns a position after everything that any query has seen so far. The reader reaches this position even if
    /// nothing more is written to the source.
    async fn end_position(&mut self) -> Result<Self::LogPosition>;

    /// Updates `tables` with the changes that the log does not show, such as changes of the catalog. Runs before each
    /// barrier, which is the message that marks where a checkpoint may be taken.
    async fn reconcile_tables(&mut self, tables: &mut Tables<Self>) -> Result<()>;

    /// Like [`Self::reconcile_tables`], for one table whose copy has failed. A change of the table's definition may
    /// have caused the failure.
    async fn reconcile_table(&mut self, table: &TableId, tables: &mut Tables<Self>) -> Result<()>;

    /// Starts a table's copy over, or drops the table if it is gone.
    async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()>;

    /// Tries tables again that were set aside. For each one, the source now or later starts a copy, sets it aside again,
    /// drops it if it is gone, or releases it if it is no longer selected. These tables are not followed.
    async fn retry_tables(&mut self, tables: &mut Tables<Self>, ids: &[TableId]) -> Result<()> {
        for id in ids {
            self.copy_again(tables, id, "it was set aside").await?;
        }
        Ok(())
    }

    /// Called before the copies that the pipeline has requested are started, with the reason for each.
    fn note_requested_copies(&mut self, _reasons: &BTreeMap<TableId, String>) {}

    /// Waits until a new snapshot would see every logged change that was skipped because its table's copy has not taken
    /// its snapshot yet.
    async fn wait_until_all_is_visible(&mut self) -> Result<()>;

    /// Returns the function that reads the table's chunks on a connection of its own.
    fn copy(&self, source_schema: Arc<Self::SourceSchema>) -> CopyFn<Self>;

    fn position(&self) -> Position;

    /// What the next run needs besides the position and the tables. It reads that back with [`saved_log_state`].
    fn log_state(&self) -> serde_json::Value;

    /// Confirms the last checkpoint to the server, and closes the connection.
    async fn close(self) -> Result<()>;
}

#[cfg(any(test, fuzzing))]
pub fn restore<L: LogReader, State: DeserializeOwned>(
    state: crate::changelog::SourceState,
) -> Option<(Tables<L>, State)> {
    let log_state = saved_log_state(&state).ok()?;
    let (link, _control) = crate::connector::Link::new(crate::connector::SourceContext::for_test(Some(state)));
    let flink = TypeMapping::parse(&mut crate::settings::Block::new("source"), false).ok()?;
    Some((futures::FutureExt::now_or_never(Tables::open(link.output, &link.context, flink))?.ok()?, log_state))
}

/// Restores the source's state from a checkpoint record in `tests/stored`.
#[cfg(test)]
pub fn restore_stored<L: LogReader, State: DeserializeOwned>(record: &str) -> (Tables<L>, State) {
    let state = serde_json::from_value(crate::stored_record(record)["source"].take()).unwrap();
    let (tables, log_state) = restore::<L, State>(state).unwrap();
    assert!(!tables.mapping.has(super::mapping::MappingRule::Flink));
    assert!(tables.copies.by_table.values().all(|copy| copy.retype_reason.is_none()));
    (tables, log_state)
}
