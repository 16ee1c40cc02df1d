//! What a sink reports about each of its tables after a commit. The pipeline stores this for queries and `inlet
//! status`.

use serde::{Deserialize, Serialize};

use super::SetAside;
use crate::changelog::TableId;
use crate::environment::Millis;

/// One table as of a checkpoint. A sink returns it with a [`SinkPhase`], and the pipeline stores it with a
/// [`TableState`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableSnapshot<State = TableState> {
    #[serde(flatten)]
    pub id: TableId,
    pub state: State,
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
    /// When a checkpoint last changed the table's rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows_changed: Option<Millis>,
    /// When the table's schema last changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema_changed: Option<Millis>,
    /// Why the table is `failed` or `skipped`. Only the pipeline sets this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set_aside: Option<SetAside>,
}

impl TableSnapshot<SinkPhase> {
    /// Creates an entry for a sink that reports only a table's phase.
    pub fn new(id: TableId, state: SinkPhase) -> Self {
        Self {
            id,
            state,
            snapshot: None,
            schema: None,
            suggested_buckets: None,
            views: None,
            size: None,
            rows_changed: None,
            schema_changed: None,
            set_aside: None,
        }
    }

    pub fn with_state(self, state: TableState) -> TableSnapshot {
        let Self {
            id,
            state: _,
            snapshot,
            schema,
            suggested_buckets,
            views,
            size,
            rows_changed,
            schema_changed,
            set_aside,
        } = self;
        TableSnapshot {
            id,
            state,
            snapshot,
            schema,
            suggested_buckets,
            views,
            size,
            rows_changed,
            schema_changed,
            set_aside,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableSize {
    /// Unless `rows_are_exact`, this counts versions of a row that no compaction has merged yet.
    pub rows: u64,
    pub rows_are_exact: bool,
    /// How many deletes no compaction has applied yet. `rows` may still count the rows that they have deleted.
    #[serde(default)]
    pub unmerged_deletes: u64,
    pub files: u64,
    pub bytes: u64,
    /// The number of files on each level of the LSM tree, starting with level 0.
    pub levels: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ViewsStatus {
    pub formats: Vec<String>,
    /// How current the table's Iceberg or Delta views are. They show its rows as of the last `checkpoint`, `compaction`
    /// or `full compaction`. If the table has only a Hudi view, this is `refresh`.
    pub as_of: String,
    /// Why the views are stuck at an earlier snapshot.
    pub obstacle: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hudi: Option<HudiStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HudiStatus {
    /// The view has the rows that the table had at this time, in RFC 3339 format. `None` until it first exists.
    pub as_of: Option<String>,
    pub snapshot: Option<i64>,
    /// Whether `snapshot` is the table's newest.
    pub is_current: bool,
    /// Why the view is not refreshed, or cannot be read.
    pub obstacle: Option<String>,
}

/// What a sink is doing with a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SinkPhase {
    /// The table has every change that the sink was given.
    Live,
    /// A copy of the table has started, and has not finished.
    Copying,
    /// The sink is rewriting the table in the background, and defers the table's changes until it has finished.
    Rewriting,
    /// The sink could not follow a change, so the table differs from its source until its next copy.
    NeedsCopy,
    Dropped,
    /// The table was rolled back, and takes no changes until its next copy.
    Detached,
}

/// The state of a table that readers and users see. Only the pipeline decides it, from the sink's phase, the routing
/// state and the pending copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TableState {
    /// Equal to the source at the checkpoint's position.
    Current,
    /// Awaits its first copy, and has no contents.
    Copying,
    /// Awaits a new copy, and holds its contents of an earlier checkpoint.
    Recopying,
    /// Its files are being rewritten for new columns. It holds its contents of an earlier checkpoint.
    Rewriting,
    /// Known to be behind its source, and waits for its next copy to start. This is reported, but never stored.
    Stale,
    /// [Set aside](SetAside) because of a fault. It holds its contents of an earlier checkpoint, if it has had any.
    Failed,
    /// [Set aside](SetAside) because tables of its kind cannot be mirrored.
    Skipped,
    /// Gone from the source. A tag holds its last contents for a while.
    Dropped,
    /// Rolled back, and not followed until it is copied again.
    Detached,
}

impl TableState {
    pub const ALL: [Self; 9] = [
        Self::Current,
        Self::Copying,
        Self::Recopying,
        Self::Rewriting,
        Self::Stale,
        Self::Failed,
        Self::Skipped,
        Self::Dropped,
        Self::Detached,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Copying => "copying",
            Self::Recopying => "recopying",
            Self::Rewriting => "rewriting",
            Self::Stale => "stale",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
            Self::Dropped => "dropped",
            Self::Detached => "detached",
        }
    }
}
