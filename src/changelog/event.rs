//! What can happen to a table, and how a source says where it is.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ChangeBatch, TableSchema};

/// One step in a table's history. Steps apply in order.
#[derive(Debug)]
pub enum Change {
    /// Creates the table or changes its columns. Columns match by name, and old rows hold NULL in new ones.
    Schema(Arc<TableSchema>),
    Rows(ChangeBatch),
    Truncate,
    Drop,
    /// The pipeline no longer follows the table, which keeps its contents.
    Release,
    /// Starts the table afresh, out of readers' sight. Changes that no checkpoint has committed yet are void.
    CopyStarted {
        schema: Arc<TableSchema>,
        size: SizeEstimate,
    },
    /// Copied rows. They rank below all `Rows` since `CopyStarted`, whichever came first, and may repeat.
    CopiedRows(ChangeBatch),
    /// The copy and the log together now equal the source: publish them at the next checkpoint.
    CopyFinished,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SizeEstimate {
    pub rows: u64,
    pub bytes: u64,
}

/// A place between two transactions of a source, in the source's own notation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(pub String);

/// All that a source needs to carry on from a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceState {
    pub position: Position,
    /// Schemas at that position and copy progress. Only the source reads it.
    pub details: serde_json::Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CheckpointId(pub i64);

impl CheckpointId {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Display for CheckpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
