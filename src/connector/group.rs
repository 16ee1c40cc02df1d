//! The capabilities that let several processes share one pipeline. The source distributes its partitions among the
//! processes, and the sink adds each process's files to what the others have committed.

use async_trait::async_trait;
use futures::future::BoxFuture;

use super::Link;
use crate::changelog::{CheckpointId, SavedState, SourceState};
use crate::error::Result;

/// The capability of a source to join a consumer group.
#[async_trait]
pub trait ConsumerGroups: Send + Sync {
    /// Makes this process a member of the group, until the result is dropped. `once` says that the run is meant to end.
    async fn join(&self, group: &str, once: bool) -> Result<Box<dyn Member>>;
}

/// One process's membership in a consumer group.
#[async_trait]
pub trait Member: Send + Sync {
    /// Waits until the group has given this process its partitions.
    async fn assignment(&mut self) -> Result<Assignment>;

    /// Waits until the last assignment is out of date. Cancelling the wait loses nothing.
    async fn wait_for_reassignment(&mut self);

    /// Adds what this process has read since `base` to the group's `newest` state. Returns `None` if another process
    /// has read any of the same messages. This check ensures that each message is applied only once.
    fn merge(
        &self,
        base: Option<&SourceState>,
        own: &SourceState,
        newest: Option<&SourceState>,
    ) -> Result<Option<MergedState>>;

    /// Whether the group as a whole has read every message that existed when this process started.
    fn has_reached_end_offsets(&self, state: Option<&SourceState>) -> Result<bool>;

    /// Leaves the group at once, so that the others need not wait for this member's timeout.
    async fn leave(self: Box<Self>);
}

/// The partitions that are currently assigned to a process.
pub struct Assignment {
    /// Whether this process is the group's leader.
    pub is_leader: bool,
    pub maintenance_share: MaintenanceShare,
    /// Does what [`Source::run`](super::Source::run) does, for these partitions only.
    pub read: Box<dyn FnOnce(Link) -> BoxFuture<'static, Result<()>> + Send + Sync>,
}

/// The part of the sink's maintenance that a process does. The default is all of it.
///
/// The sink numbers its units of maintenance, such as buckets, and they are assigned to the source's partitions in
/// turn. A member maintains the units of its own partitions. The shares of two members can overlap during a rebalance,
/// or while one of them is paused, so the sink must not rely on them for correctness.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MaintenanceShare {
    /// For each of the group's partitions, in an order that all members agree on: whether this process has it.
    partitions: Vec<bool>,
}

impl MaintenanceShare {
    pub fn of_partitions(partitions: Vec<bool>) -> Self {
        Self { partitions }
    }

    pub fn contains(&self, unit: u64) -> bool {
        unit.checked_rem(self.partitions.len() as u64).is_none_or(|index| self.partitions[index as usize])
    }
}

/// The group's source state with one member's progress added.
pub struct MergedState {
    pub state: SourceState,
    /// Whether this member's decoder has learned something new about the tables, such as a column. The rows that the
    /// other members have buffered were decoded without that knowledge.
    pub has_new_table_info: bool,
}

/// The capability of a sink to be written by several members of a consumer group.
#[async_trait]
pub trait GroupCommits: Send {
    /// Returns the prepared state with another checkpoint number. It is called between `prepare` and `commit`. If
    /// `refresh` is set, the sink first loads what the other members have committed.
    async fn renumber(&mut self, checkpoint: CheckpointId, refresh: bool) -> Result<(SavedState, CommitScope)>;

    /// Loads those commits of the other members that [`Self::make_rows_visible`] has to act on. It is called between
    /// checkpoints. `has_new_checkpoint` says whether any member has finished a checkpoint since the last call.
    async fn load_group_commits(&mut self, has_new_checkpoint: bool) -> Result<()>;

    /// Does this member's part of the work that shows the committed rows to every reader. If `is_last` is set, the run
    /// is ending, and the other members may have ended already. The sink then does their parts too.
    async fn make_rows_visible(&mut self, is_last: bool) -> Result<()>;
}

/// How much a checkpoint changes, which determines whether it conflicts with the work of other members.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CommitScope {
    Nothing,
    /// The checkpoint only adds files. It is valid whatever other members have added.
    Rows,
    /// The checkpoint changes a schema, which invalidates what other members have written for the old schema.
    Schema,
    /// The checkpoint replaces a table's contents, so it also depends on all the rows that the table had.
    Contents,
}

/// Which work a process does on the sink's tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The process is in no group, and does everything.
    Alone,
    /// The process does what a follower does, and also the work that concerns a table as a whole, such as expiring its
    /// snapshots and publishing its views.
    Leader,
    /// The process adds files, and does its [share](MaintenanceShare) of the compactions.
    Follower,
}
