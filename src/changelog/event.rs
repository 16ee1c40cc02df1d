//! The changes that can happen to a table, and the types that record a source's position.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cascade, ChangeBatch, Datum, NumberSpelling, RowRanges, SavedState, TableId, TableSchema};

/// One step in a table's history. Steps apply in order.
#[derive(Debug)]
pub enum Change {
    /// Creates the table or changes its columns. Columns match by name, and old rows hold NULL in new ones.
    Schema(Arc<TableSchema>),
    Alter(Alteration),
    Rows(ChangeBatch),
    /// Changes of this table's rows that foreign keys pass on to the rows that refer to them.
    Cascade(Cascade),
    Truncate,
    Drop,
    /// The pipeline no longer follows the table, which keeps its contents.
    Release,
    /// Starts a new copy of the table, which readers do not see yet. Changes that no checkpoint has committed are
    /// discarded.
    CopyStarted {
        /// The new schema. Its `origins` carry over no values, and only say which columns are the same as before.
        alteration: Alteration,
        size: SizeEstimate,
    },
    /// Starts a *partial copy*, which replaces only the rows in these ranges. For those rows, the changes that follow
    /// mean what they mean after `CopyStarted`. The other rows keep their history. Sending this again starts the copy
    /// over, with ranges that include the earlier ones.
    ///
    /// Routing turns this into calls of [`RowReuse`](crate::connector::RowReuse), so no sink receives it.
    PartialCopyStarted(Arc<RowRanges>),
    /// The table has been renamed, so `CopiedFrom` may ask for its present rows before the next checkpoint. A drop or a
    /// new copy follows. No sink receives this.
    RenamedAway,
    /// Takes the place of all rows and the end of the copy that has just started. The table has exactly the rows that
    /// this other table had at its `RenamedAway`. No sink receives this.
    CopiedFrom(TableId),
    /// Rows that the copy has read. They count as older than all `Rows` since `CopyStarted`, in whichever order they
    /// arrive, and the same row may be sent twice. In a table without a key, they are exactly the table's contents
    /// before the first of those `Rows`.
    CopiedRows(ChangeBatch),
    /// The copy of a table without a key goes on in a newer snapshot of the source. The copied rows so far stay. The
    /// `Rows` since `CopyStarted` are discarded, because that snapshot includes them. No stream sink receives this.
    CopyResumed,
    /// A chunk of the copy has ended.
    ChunkCopied {
        /// How long ago the oldest query began whose rows are still to come. Other connections may be reading later
        /// chunks already.
        read_ahead: Duration,
    },
    /// No more copied rows follow. Only after this may an update leave out values that have to be taken from copied
    /// rows.
    AllRowsCopied,
    /// The copied rows and the logged changes together now equal the source table. The sink publishes them at the next
    /// checkpoint.
    CopyFinished,
}

/// A table's new columns and key, and what its old rows hold in each column.
#[derive(Clone, Debug)]
pub struct Alteration {
    pub schema: Arc<TableSchema>,
    pub origins: Vec<ColumnOrigin>,
}

/// What a table's existing rows hold in one column after an alteration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ColumnOrigin {
    /// The values of the old column with this name. The new type holds them exactly.
    Column(String),
    /// The numbers of the old column with this name, converted to text in the way that the source wrote them.
    Numbers(String, NumberSpelling),
    /// The same constant in every row.
    Value(Datum<'static>),
}

impl ColumnOrigin {
    /// Returns origins that match columns by name. New columns get NULL.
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

/// A position between two transactions of a source, in the source's own notation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(pub String);

/// Everything that a source needs to resume from a checkpoint.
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
