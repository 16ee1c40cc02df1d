//! What a sink says of each of its tables after a commit. The pipeline stores it, for queries and for `inlet status`.

use serde::{Deserialize, Serialize};

use crate::changelog::TableId;
use crate::environment::Millis;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableSnapshot {
    #[serde(flatten)]
    pub id: TableId,
    pub state: TableState,
    /// The numbers of the table's snapshot and schema, in a sink that numbers them.
    pub snapshot: Option<i64>,
    pub schema: Option<i64>,
    /// A better number of buckets, if the table's buckets have outgrown their target size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suggested_buckets: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub views: Option<ViewsStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<TableSize>,
    /// When the table's newest schema took the place of another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema_changed: Option<Millis>,
}

impl TableSnapshot {
    /// For a sink that has nothing to say of a table but its state.
    pub fn new(id: TableId, state: TableState) -> Self {
        Self {
            id,
            state,
            snapshot: None,
            schema: None,
            suggested_buckets: None,
            views: None,
            size: None,
            schema_changed: None,
        }
    }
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
pub struct ViewsStatus {
    pub formats: Vec<String>,
    /// The event as of which the views show the rows: `checkpoint`, `compaction` or `full compaction`.
    pub as_of: String,
    /// Why the views are stuck at an earlier snapshot.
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
