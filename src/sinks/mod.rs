//! Where changes go. A sink takes part in checkpoints as one side of a two-phase commit.

mod config;
pub mod lake;
mod stream;

use std::collections::BTreeMap;

use async_trait::async_trait;
pub use config::{LAKE, Role, SinkConfig, Surroundings};
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};
pub use stream::lines::Lines;

use crate::changelog::{Change, ChangeBatch, CheckpointId, SavedState, TableId, TableSchema};
use crate::error::{Error, Result};
use crate::host::Millis;
use crate::table::format::{SchemaId, Settings, SnapshotId};
use crate::table::views::{Format, Freshness};

/// The delivery contract:
///
/// - Readers of a lake see nothing that was applied until `commit`. Those of a stream may see it at once, and again.
/// - The state that `prepare` returns is stored with the source's position before `commit` is called. The process may
///   die at any moment; `recover` must then finish the commit from that state alone, and be harmless if it is finished.
/// - After `recover`, the source sends again whatever came after that position.
/// - After an error the sink is dropped, and a new one recovers.
#[async_trait]
pub trait Sink: Send {
    /// Comes first, with the newest stored state if there is one, and is followed by a `commit`.
    async fn recover(&mut self, state: Option<&SavedState>) -> Result<()>;

    /// May wait, to keep memory in bounds.
    async fn apply(&mut self, table: TableId, change: Change) -> Result<()>;

    /// Makes all applied changes durable. If the state equals the stored one, no `commit` follows.
    async fn prepare(&mut self, checkpoint: CheckpointId) -> Result<SavedState>;

    /// Makes the prepared changes visible, and returns every table as of this checkpoint.
    async fn commit(&mut self) -> Result<Vec<TableCut>>;

    /// In a group, between `prepare` and `commit`: takes in what the others have committed, if `refresh` says so, and
    /// returns the prepared state under another number.
    async fn renumber(&mut self, _checkpoint: CheckpointId, _refresh: bool) -> Result<(SavedState, Reach)> {
        Err(Error::internal("only a lake can be written by a group"))
    }

    /// Waits until background work needs `tend`. Cancelling the wait loses nothing.
    async fn needs_tending(&mut self) {
        std::future::pending().await
    }

    /// Takes in finished background work, and starts more.
    async fn tend(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for background work, as far as `until` says.
    async fn catch_up(&mut self, _until: CatchUp) -> Result<()> {
        Ok(())
    }

    /// Whether its tables need the old row of an update, and the whole row of a delete. Known after `recover`.
    fn wants_old_images(&self) -> bool {
        false
    }

    /// Table options besides the sink's own. They may come before `recover`.
    fn ask_for_options(&mut self, _table: &TableId, _options: Settings) {}

    /// Asks for table options too, and says what the sink has under that name.
    async fn inspect(&mut self, _table: &TableId, _options: Settings) -> Result<Known> {
        Ok(Known::default())
    }

    /// Whether it takes copies into the database [`STAGING`], which no reader sees. They are never finished, but released.
    fn can_stage(&self) -> bool {
        false
    }

    /// The rows that such a copy, or any table, has now, as inserts.
    async fn staged_rows(&mut self, table: &TableId) -> Result<BoxStream<'static, Result<ChangeBatch>>> {
        Err(Error::internal(format!("{table} is not staged")))
    }

    /// For a sink that cannot stage: starts a copy that adds to the table's rows.
    fn extend_copy(&mut self, _table: &TableId) {}

    /// Has the rows that the table's next truncate, drop or copy takes away kept for ever, if the sink has a history.
    fn keep_replaced_rows(&mut self, _table: &TableId) {}

    /// Says that the source may have gone back in time, as after a restore from a backup. A sink with a history keeps
    /// the committed rows of all its tables for ever, since it may have the only copy of the newer ones.
    async fn rescue_rows(&mut self) -> Result<()> {
        Ok(())
    }

    /// The tables that only a new copy can set right, each with the reason.
    fn stale_tables(&self) -> BTreeMap<TableId, String> {
        BTreeMap::new()
    }
}

/// How far a checkpoint's changes go.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Nothing,
    /// It adds files, whatever else has been added.
    Rows,
    /// It voids what others have written for the old schema.
    Schema,
    /// It also rests on all the rows that a table had.
    Contents,
}

pub const STAGING: &str = "staged copies";

#[derive(Default)]
pub struct Known {
    /// `None` if there is no such table yet.
    pub schema: Option<TableSchema>,
    /// Whether its merge engine does anything but keep each key's last row.
    pub combines: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CatchUp {
    /// Until more changes can be taken without making reads slow.
    Enough,
    /// Until nothing is left to do.
    Fully,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableCut {
    #[serde(flatten)]
    pub id: TableId,
    pub state: TableState,
    pub snapshot: Option<SnapshotId>,
    pub schema: Option<SchemaId>,
    /// If its buckets have outgrown their target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suggested_buckets: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub views: Option<ViewsCut>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<TableSize>,
    /// When its newest schema took the place of another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema_changed: Option<Millis>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableSize {
    /// Unless `rows_are_exact`, this counts versions of a row that no compaction has merged yet.
    pub rows: u64,
    pub rows_are_exact: bool,
    pub files: u64,
    pub bytes: u64,
    /// The number of files on each level, from 0.
    pub levels: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ViewsCut {
    pub formats: Vec<Format>,
    pub as_of: Freshness,
    /// Why they are stuck at an earlier snapshot.
    pub obstacle: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TableState {
    /// Equal to the source at the checkpoint's position.
    Current,
    /// Awaits its first copy, and has no contents.
    Copying,
    /// Awaits a new copy, and holds its contents of an earlier checkpoint.
    Recopying,
    /// Gone from the source. A tag holds its last contents for a while.
    Dropped,
    /// Rolled back, and not followed until it is copied again.
    Detached,
}

impl TableState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Copying => "copying",
            Self::Recopying => "recopying",
            Self::Dropped => "dropped",
            Self::Detached => "detached",
        }
    }
}
