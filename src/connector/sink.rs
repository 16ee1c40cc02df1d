//! The contract between the pipeline and a sink, which takes part in checkpoints as one side of a two-phase commit.

use std::collections::BTreeMap;

use async_trait::async_trait;
use futures::stream::BoxStream;

use super::TableSnapshot;
use crate::changelog::{Change, ChangeBatch, CheckpointId, SavedState, TableId, TableSchema};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::Folder;
use crate::table::format::Settings;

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
    async fn commit(&mut self) -> Result<Vec<TableSnapshot>>;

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

/// What a pipeline tells its sink.
pub struct SinkContext<'a> {
    pub warehouse: &'a Folder,
    pub env: &'a Environment,
    pub pipeline: &'a str,
    /// Unique to the pipeline and its warehouse, and the same in every run.
    pub identity: &'a str,
    pub memory: usize,
    pub source_can_copy_again: bool,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Alone,
    /// Does the upkeep of a group's tables, and publishes their views.
    Leader,
    /// Only adds files.
    Follower,
}
