//! The capabilities by which several processes share one pipeline: the source deals its partitions out among them, and
//! the sink adds each one's files to what the others have committed.

use async_trait::async_trait;
use futures::future::BoxFuture;

use super::Link;
use crate::changelog::{CheckpointId, SavedState, SourceState};
use crate::error::Result;

/// The source's side.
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
    async fn reassigned(&mut self);

    /// Adds what this process has read since `base` to the group's `newest` state. Returns `None` if another process
    /// has read any of that too, which is how each message comes to be applied once.
    fn merge(
        &self,
        base: Option<&SourceState>,
        own: &SourceState,
        newest: Option<&SourceState>,
    ) -> Result<Option<Merged>>;

    /// Whether the group as a whole has read all that was there when this process began.
    fn has_reached_goals(&self, state: Option<&SourceState>) -> Result<bool>;

    /// Leaves the group at once, so that the others need not wait for this member's timeout.
    async fn leave(self: Box<Self>);
}

/// The partitions that a process reads for now.
pub struct Assignment {
    /// Whether this process is the group's leader.
    pub leads: bool,
    /// Does what [`Source::run`](super::Source::run) does, for these partitions only.
    pub read: Box<dyn FnOnce(Link) -> BoxFuture<'static, Result<()>> + Send + Sync>,
}

/// One member's progress on top of its group's.
pub struct Merged {
    pub state: SourceState,
    /// Whether the member has learnt something of the tables, which the others' rows do not take into account.
    pub knows_more: bool,
}

/// The sink's side.
#[async_trait]
pub trait GroupCommits: Send {
    /// Comes between `prepare` and `commit`, and returns the prepared state under another checkpoint's number. If
    /// `refresh` is set, the sink first takes in what the other members have committed.
    async fn renumber(&mut self, checkpoint: CheckpointId, refresh: bool) -> Result<(SavedState, Reach)>;
}

/// How far a checkpoint's changes go.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Nothing,
    /// It adds files, whatever else has been added.
    Rows,
    /// It voids what others have written for the old schema.
    Schema,
    /// It also rests on all the rows that a table had.
    Contents,
}

/// What a process does for the sink's tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The process is in no group, and does everything.
    Alone,
    /// The process maintains the group's tables, and publishes their views.
    Leader,
    /// The process only adds files.
    Follower,
}
