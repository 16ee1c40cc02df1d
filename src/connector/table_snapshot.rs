//! What a sink says of each of its tables after a commit. The pipeline stores it, for queries and for `inlet status`.

use serde::{Deserialize, Serialize};

use crate::changelog::TableId;
use crate::environment::Millis;
use crate::table::format::{SchemaId, SnapshotId};
use crate::table::views::{Format, Freshness};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableSnapshot {
    #[serde(flatten)]
    pub id: TableId,
    pub state: TableState,
    pub snapshot: Option<SnapshotId>,
    pub schema: Option<SchemaId>,
    /// If its buckets have outgrown their target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suggested_buckets: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub views: Option<ViewsStatus>,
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
pub struct ViewsStatus {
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
