//! What can happen to a table, and how a source says where it is.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Cascade, ChangeBatch, Datum, SavedState, Spelling, TableSchema};

/// One step in a table's history. Steps apply in order.
#[derive(Debug)]
pub enum Change {
    /// Creates the table or changes its columns. Columns match by name, and old rows hold NULL in new ones.
    Schema(Arc<TableSchema>),
    Alter(Alteration),
    Rows(ChangeBatch),
    /// What changes of this table's rows do to the rows that refer to them.
    Cascade(Cascade),
    Truncate,
    Drop,
    /// The pipeline no longer follows the table, which keeps its contents.
    Release,
    /// Starts the table afresh, out of readers' sight. Changes that no checkpoint has committed yet are void.
    CopyStarted {
        /// The new schema. Its origins move no values here, and only say which columns are the same as before.
        alteration: Alteration,
        size: SizeEstimate,
    },
    /// Copied rows. They rank below all `Rows` since `CopyStarted`, whichever came first, and may repeat.
    /// Without a key, they are exactly the rows that those `Rows` start from.
    CopiedRows(ChangeBatch),
    /// A chunk of the copy has ended. The copy's next query did not begin before the previous chunk had ended.
    CopiedChunk,
    /// No more copied rows follow. Only from here on may values be absent from rows that the copy has.
    CopiedAll,
    /// The copy and the log together now equal the source: publish them at the next checkpoint.
    CopyFinished,
}

/// A table's new columns and key, and what its old rows hold in each column.
#[derive(Clone, Debug)]
pub struct Alteration {
    pub schema: Arc<TableSchema>,
    pub origins: Vec<Origin>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// The values of the column that had this name, which the new type holds exactly.
    Column(String),
    /// The numbers of the column that had this name, as the text that their source wrote.
    Numbers(String, Spelling),
    Value(Datum<'static>),
}

impl Origin {
    /// Matches columns by name, with NULL in new ones.
    pub fn by_name(schema: &TableSchema, existed: impl Fn(&str) -> bool) -> Vec<Self> {
        let origin = |name: &String| if existed(name) { Self::Column(name.clone()) } else { Self::Value(Datum::Null) };
        schema.columns.iter().map(|column| origin(&column.name)).collect()
    }

    pub fn column(&self) -> Option<&str> {
        if let Self::Column(name) | Self::Numbers(name, _) = self { Some(name) } else { None }
    }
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
    /// Whatever else the source needs, such as the schemas at that position and the progress of its copies.
    pub details: SavedState,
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
