//! The contract between the pipeline and a sink, which takes part in checkpoints as one side of a two-phase commit.

use std::collections::BTreeMap;

use async_trait::async_trait;

use super::{
    GroupCommits, History, Maintenance, Role, SinkCatalog, SinkPhase, Staging, TableRules, TableSnapshot, Warehouse,
};
use crate::changelog::{Change, CheckpointId, SavedState, TableId};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::Folder;

/// A parsed `sink` block. The pipeline opens a new [`Sink`] from it at its start and after each failure.
pub trait SinkConfig: Send + Sync {
    /// The name under which checkpoints record this kind of sink.
    fn kind(&self) -> &'static str;

    /// Names the sink in the log, so the text must hold no password. `home` is the folder of the checkpoints.
    fn describe(&self, home: &Folder) -> String;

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

/// What a pipeline tells the sink that it opens.
pub struct SinkContext<'a> {
    /// The warehouse, or the folder of the checkpoints if the sink is no lake.
    pub warehouse: &'a Folder,
    pub env: &'a Environment,
    pub pipeline: &'a str,
    /// Unique to the pipeline and its warehouse, and the same in every run.
    pub identity: &'a str,
    /// The budget of the whole process, in bytes.
    pub memory: usize,
    pub source_can_copy_again: bool,
    pub role: Role,
}

/// An open sink. It keeps this delivery contract:
///
/// - Readers of a lake see nothing that was applied until `commit`. Those of a stream may see it at once, and again.
/// - The state that `prepare` returns is stored with the source's position before `commit` is called. The process may
///   die at any moment; `recover` must then finish the commit from that state alone, and be harmless if it is finished.
/// - After `recover`, the source sends again whatever came after that position.
/// - After an error the sink is dropped, and a new one recovers.
///
/// Only the first four methods are required. The last five return optional capabilities.
#[async_trait]
pub trait Sink: Send {
    /// Comes first, with the newest stored state if there is one, and is followed by a `commit`.
    async fn recover(&mut self, state: Option<&SavedState>) -> Result<()>;

    /// Takes one change. It may wait, to keep memory in bounds.
    async fn apply(&mut self, table: TableId, change: Change) -> Result<()>;

    /// Makes all applied changes durable. If the state equals the stored one, no `commit` follows.
    async fn prepare(&mut self, checkpoint: CheckpointId) -> Result<SavedState>;

    /// Makes the prepared changes visible, and returns every table as of this checkpoint.
    async fn commit(&mut self) -> Result<Vec<TableSnapshot<SinkPhase>>>;

    /// Whether the sink needs the old row of an update, and the whole row of a delete. It is asked after `recover`.
    fn wants_old_images(&self) -> bool {
        false
    }

    /// The tables that only a new copy can set right, each with the reason.
    fn tables_needing_copy(&self) -> BTreeMap<TableId, String> {
        BTreeMap::new()
    }

    /// Comes before `prepare`. It finds out whether the applied rows fit the tables, where `apply` has put that off.
    async fn check_rows(&mut self) -> Result<()> {
        Ok(())
    }

    /// A sink that finds a table diverged from its source may, instead of failing, take that table alone back to the last
    /// checkpoint. This returns each such table once, with the error. It is called after `apply` and `check_rows`.
    fn take_diverged(&mut self) -> Option<(TableId, Error)> {
        None
    }

    /// Tells a sink without [`Staging`] that a copy starts which adds to the table's rows, and does not replace them.
    fn extend_copy(&mut self, _table: &TableId) {}

    fn catalog(&mut self) -> Option<&mut dyn SinkCatalog> {
        None
    }

    fn staging(&mut self) -> Option<&mut dyn Staging> {
        None
    }

    fn history(&mut self) -> Option<&mut dyn History> {
        None
    }

    fn maintenance(&mut self) -> Option<&mut dyn Maintenance> {
        None
    }

    fn group_commits(&mut self) -> Option<&mut dyn GroupCommits> {
        None
    }
}
