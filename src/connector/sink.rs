//! The contract between the pipeline and a sink, which takes part in checkpoints as one side of a two-phase commit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;

use super::{
    GroupCommits, Maintenance, MaintenanceShare, Role, RowRetention, RowReuse, SinkCatalog, SinkPhase, SinkTableInfo,
    Staging, TableRules, TableSnapshot, Warehouse,
};
use crate::changelog::{Change, CheckpointId, SavedState, TableId};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::Folder;

/// A parsed `sink` block. The pipeline opens a new [`Sink`] from it at its start and after each failure.
pub trait SinkConfig: Send + Sync {
    /// The name under which checkpoints record this kind of sink.
    fn kind(&self) -> &'static str;

    /// Names the sink in the log, so the text must contain no password. `warehouse` is the folder of the checkpoints.
    fn describe(&self, warehouse: &Folder) -> String;

    fn open(&self, context: &SinkContext) -> Result<Box<dyn Sink>>;

    /// `None` unless the sink is a lake.
    fn warehouse(&self) -> Option<&dyn Warehouse> {
        None
    }

    /// `None` for a sink whose tables have neither options nor partitions.
    fn table_rules(&self) -> Option<&dyn TableRules> {
        None
    }
}

impl dyn SinkConfig + '_ {
    pub fn is_lake(&self) -> bool {
        self.warehouse().is_some()
    }
}

/// What the pipeline passes to a sink when it opens the sink.
pub struct SinkContext<'a> {
    /// The warehouse, or the folder of the checkpoints if the sink is not a lake.
    pub warehouse: &'a Folder,
    pub env: &'a Environment,
    pub pipeline: &'a str,
    /// An id that is unique to the pipeline and its warehouse, and is the same in every run.
    pub identity: &'a str,
    /// The budget of the whole process, in bytes.
    pub memory: usize,
    pub source_can_copy_again: bool,
    pub role: Role,
    pub maintenance_share: MaintenanceShare,
}

/// A flag with which a sink asks that updates also include the values that did not change. The sink may set it at any
/// time, and the source reads it through a clone. A source that cannot meet the request ignores it.
#[derive(Clone, Default)]
pub struct WholeRowsRequest(Arc<AtomicBool>);

impl WholeRowsRequest {
    pub fn make(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_made(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// An open sink. It keeps this delivery contract:
///
/// - Readers of a lake do not see applied changes until `commit`. Readers of a stream may see a change at once, and may
///   see it again after a failure.
/// - The state that `prepare` returns is stored with the source's position before `commit` is called. The process may
///   die at any moment. `recover` must then finish the commit from that state alone, and must be harmless if the commit
///   has already finished.
/// - After `recover`, the source sends again whatever came after that position.
/// - After an error the sink is dropped, and a new one recovers. The exception is an error of `apply` that [concerns
///   only its table](Error::is_table_fault). If the source is a database, the pipeline then calls `roll_back` for that
///   table, and the other tables continue.
///
/// Only the first four methods are required. The last six return optional capabilities.
#[async_trait]
pub trait Sink: Send {
    /// Called first, with the newest stored state if there is one. A call of `commit` follows.
    async fn recover(&mut self, state: Option<&SavedState>) -> Result<()>;

    /// Applies one change. The call may wait, to limit memory use.
    async fn apply(&mut self, table: TableId, change: Change) -> Result<()>;

    /// Makes all applied changes durable. If the state equals the stored one, no `commit` follows.
    async fn prepare(&mut self, checkpoint: CheckpointId) -> Result<SavedState>;

    /// Makes the prepared changes visible, and returns every table as of this checkpoint.
    async fn commit(&mut self) -> Result<Vec<TableSnapshot<SinkPhase>>>;

    /// Whether the sink needs the old row of an update, and the whole row of a delete. Called after `recover`.
    fn wants_old_images(&self) -> bool {
        false
    }

    fn whole_rows_request(&self) -> WholeRowsRequest {
        WholeRowsRequest::default()
    }

    /// The tables that only a new copy can repair, each with the reason.
    fn tables_needing_copy(&self) -> BTreeMap<TableId, String> {
        BTreeMap::new()
    }

    /// Checks that the applied rows are consistent with their tables, if `apply` has deferred that check. Called before
    /// `prepare`.
    async fn check_rows(&mut self) -> Result<()> {
        Ok(())
    }

    /// Returns a table that has diverged from its source, with the error. Instead of failing, a sink may roll only that
    /// table back to the last checkpoint, and report it here once. Called after `apply` and `check_rows`.
    fn take_diverged(&mut self) -> Option<(TableId, Error)> {
        None
    }

    /// Discards the table's unfinished copy and its changes since the last checkpoint, unless readers have already seen
    /// them. The table's next change starts a copy, drops it or releases it. Returns a description of the table after
    /// the rollback, or `None` if the pipeline has never committed it.
    async fn roll_back(&mut self, _table: &TableId) -> Result<Option<SinkTableInfo>> {
        Ok(Some(SinkTableInfo::default()))
    }

    /// Tells a sink without [`Staging`] that the copy that is starting adds to the table's rows, and does not replace
    /// them.
    fn mark_copy_as_additive(&mut self, _table: &TableId) {}

    fn catalog(&mut self) -> Option<&mut dyn SinkCatalog> {
        None
    }

    fn staging(&mut self) -> Option<&mut dyn Staging> {
        None
    }

    fn row_reuse(&mut self) -> Option<&mut dyn RowReuse> {
        None
    }

    fn row_retention(&mut self) -> Option<&mut dyn RowRetention> {
        None
    }

    fn maintenance(&mut self) -> Option<&mut dyn Maintenance> {
        None
    }

    fn group_commits(&mut self) -> Option<&mut dyn GroupCommits> {
        None
    }
}
