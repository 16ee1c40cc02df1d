//! The interface through which `inlet verify` reads a source's tables while the pipeline runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::mpsc;

use super::CopyConnections;
use super::masks::{Masks, SchemaEvent};
use crate::changelog::{ChangeBatch, SourceState, TableId, TableSchema};
use crate::environment::Job;
use crate::error::Result;

/// The capability of a database to answer queries about its tables. No method changes anything.
#[async_trait]
pub trait Inspector: Send + Sync {
    /// Whether a first run would find a table to follow.
    async fn has_selected_table(&self) -> Result<bool>;

    /// Returns the tables that the pipeline was replicating at the checkpoint that saved `state`, ready to be read.
    async fn inspect(&self, state: &SourceState) -> Result<Inspection>;

    /// Returns a test for whether a checkpoint has reached the log's current end. `state` is from any checkpoint of the
    /// same pipeline.
    async fn log_end(&self, state: &SourceState) -> Result<LogEndCheck>;
}

/// The key at which a range of rows ends, with each column in the server's text format. Only the server compares
/// bounds.
pub type KeyBound = Vec<String>;
/// Returns whether a checkpoint includes everything that was in the log when [`Inspector::log_end`] was called.
pub type LogEndCheck = Box<dyn Fn(&SourceState) -> Result<bool> + Send + Sync>;

/// The keys after which the wanted ranges start, or `None` for all ranges. An inner `None` is the table's first range.
pub type RangeStarts = Option<Vec<Option<KeyBound>>>;

pub struct Inspection {
    pub tables: BTreeMap<TableId, InspectedTable>,
    /// The source's tables that match the pipeline's selection, but that it was not replicating at the checkpoint.
    pub unfollowed_tables: Vec<TableId>,
    /// A caller acquires one of these for each table that it reads. A large table's read takes more by itself.
    pub connections: CopyConnections,
}

pub struct InspectedTable {
    pub schema: Arc<TableSchema>,
    pub estimated_rows: u64,
    /// How the table in the source's catalog differs from its schema in the checkpoint, if it does.
    pub schema_drift: Option<String>,
    /// Whether foreign key cascades can change the table's rows.
    pub is_cascade_target: bool,
    /// Whether the log lacks some of the table's changes, so that the source has to poll the table.
    pub is_polled: bool,
    pub masks: Masks,
    pub reader: Box<dyn Fn(RangeStarts, Masks) -> RangeScan + Send + Sync>,
}

/// One item of a [`RangeScan`].
pub enum ScanItem {
    Rows(ChangeBatch),
    /// The previous batch again, with its values formatted as they would be if they came from the log. A JSON
    /// value can have different spacing in a copied row and in a row from the log, and the lake may hold either form.
    RowsInLogFormat(ChangeBatch),
    /// The next range starts after this key.
    NextRange(KeyBound),
}

/// A running read of a table's key ranges.
pub struct RangeScan {
    pub items: mpsc::Receiver<ScanItem>,
    pub job: Job<()>,
}

impl RangeScan {
    pub async fn next(&mut self) -> Result<Option<ScanItem>> {
        match self.items.recv().await {
            Some(piece) => Ok(Some(piece)),
            None => (&mut self.job).await.map(|()| None),
        }
    }
}

impl Inspection {
    /// Applies these masks, so that later reads do not ask the server for excluded columns.
    pub fn apply_masks(&mut self, masks: &Masks) -> Result<()> {
        for (id, table) in &mut self.tables {
            // This computes the table's mask from its schema in the checkpoint, as a pipeline does when it resumes.
            masks.observe_schema(id, &table.schema, SchemaEvent::Resumed)?;
            table.masks = masks.clone();
        }
        Ok(())
    }
}

impl InspectedTable {
    /// Reads all ranges in key order, or only the ranges that start after the given keys. A selected range may include
    /// some rows of the following range.
    pub fn read(&self, starts: RangeStarts) -> RangeScan {
        (self.reader)(starts, self.masks.clone())
    }
}
