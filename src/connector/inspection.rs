//! The interface through which `inlet verify` reads a source's tables while the pipeline runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::mpsc;

use super::masks::{Masks, Sighting};
use crate::changelog::{ChangeBatch, SourceState, TableId, TableSchema};
use crate::environment::Job;
use crate::error::Result;

/// The capability of a database to answer queries about its tables. No method changes anything.
#[async_trait]
pub trait Inspector: Send + Sync {
    /// Whether a first run would find a table to follow.
    async fn selects_a_table(&self) -> Result<bool>;

    /// Returns the tables that a checkpoint follows, ready to be read.
    async fn inspect(&self, state: &SourceState) -> Result<Inspection>;

    /// Records where the log ends now. Returns a test for the checkpoints of the pipeline that `state` is from.
    async fn log_end(&self, state: &SourceState) -> Result<LogEnd>;
}

/// The key at which a range of rows ends, with each column in the server's text format. Only the server compares
/// bounds.
pub type Bound = Vec<String>;
/// Returns whether a checkpoint includes everything that was in the log when [`Inspector::log_end`] was called.
pub type LogEnd = Box<dyn Fn(&SourceState) -> Result<bool> + Send + Sync>;

/// The keys after which the wanted ranges start, or `None` for all ranges.
pub type Starts = Option<Vec<Option<Bound>>>;

pub struct Inspection {
    pub tables: BTreeMap<TableId, Inspected>,
    /// Selected tables that the checkpoint does not follow.
    pub unfollowed: Vec<TableId>,
    /// How many tables may be read at once.
    pub connections: usize,
}

pub struct Inspected {
    pub schema: Arc<TableSchema>,
    pub estimated_rows: u64,
    /// How the table in the source's catalog differs from its schema in the checkpoint, if it does.
    pub drift: Option<String>,
    /// Whether foreign key cascades can change the table's rows.
    pub takes_cascades: bool,
    /// Whether the log lacks some of the table's changes, so that the source has to poll the table.
    pub is_polled: bool,
    pub masks: Masks,
    pub reader: Box<dyn Fn(Starts, Masks) -> Reading + Send + Sync>,
}

/// One item of a [`Reading`].
pub enum Piece {
    Rows(ChangeBatch),
    /// The previous batch again, with its values formatted as they would be if they came from the log.
    Respelled(ChangeBatch),
    /// The next range starts after this key.
    Next(Bound),
}

/// A running read of a table's key ranges.
pub struct Reading {
    pub pieces: mpsc::Receiver<Piece>,
    pub job: Job<()>,
}

impl Reading {
    pub async fn next(&mut self) -> Result<Option<Piece>> {
        match self.pieces.recv().await {
            Some(piece) => Ok(Some(piece)),
            None => (&mut self.job).await.map(|()| None),
        }
    }
}

impl Inspection {
    /// Applies these masks, so that later reads do not ask the server for excluded columns.
    pub fn mask(&mut self, masks: &Masks) -> Result<()> {
        for (id, table) in &mut self.tables {
            masks.observe(id, &table.schema, Sighting::Resumed)?;
            table.masks = masks.clone();
        }
        Ok(())
    }
}

impl Inspected {
    /// Reads all ranges in key order, or only the ranges that start after the given keys. A selected range may include
    /// some rows of the following range.
    pub fn read(&self, starts: Starts) -> Reading {
        (self.reader)(starts, self.masks.clone())
    }
}
