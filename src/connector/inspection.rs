//! Reading a source's tables beside the running pipeline, which `inlet verify` does.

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

    /// Notes where the log ends now, in the terms of the pipeline that `state` is from.
    async fn log_end(&self, state: &SourceState) -> Result<LogEnd>;
}

/// The key at which a range of rows ends, with each column as the server spells it. Only the server compares these.
pub type Bound = Vec<String>;
/// Tells whether a checkpoint has all that the log held when [`Inspector::log_end`] was called.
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
    /// How the catalog differs from what the checkpoint knows.
    pub drift: Option<String>,
    pub takes_cascades: bool,
    /// Whether the log lacks some of its changes, so that the source checks it from time to time.
    pub is_polled: bool,
    pub masks: Masks,
    pub reader: Box<dyn Fn(Starts, Masks) -> Reading + Send + Sync>,
}

pub enum Piece {
    Rows(ChangeBatch),
    /// The rows of the previous piece again, with their values spelled as the log would spell them.
    Respelled(ChangeBatch),
    /// The next range starts after this key.
    Next(Bound),
}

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
    /// Keeps later reads from asking the server for the columns that these masks exclude.
    pub fn mask(&mut self, masks: &Masks) -> Result<()> {
        for (id, table) in &mut self.tables {
            masks.observe(id, &table.schema, Sighting::Resumed)?;
            table.masks = masks.clone();
        }
        Ok(())
    }
}

impl Inspected {
    /// Reads all ranges in key order, or only those that start after these keys. A chosen range may reach into the next.
    pub fn read(&self, starts: Starts) -> Reading {
        (self.reader)(starts, self.masks.clone())
    }
}
