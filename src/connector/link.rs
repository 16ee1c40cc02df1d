//! The channels between a running source and the pipeline. The source holds a [`Link`], and the pipeline holds a
//! [`Control`].
//!
//! A *barrier* is the message with which a source marks a place between its changes where a checkpoint may be taken.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::{mpsc, watch};

use super::masks::{Masks, SchemaEvent, TableMasks};
use super::{Backoff, Limits, ResourceOwner, SetAside, SourceMetrics};
use crate::changelog::{Alteration, BatchBuilder, Change, ChangeBatch, Position, SourceState, TableId, TableSchema};
use crate::environment::Environment;
use crate::error::{Error, Result};

const BATCHES_IN_TRANSIT: usize = 4;

/// A message from the source to the pipeline.
pub enum Message {
    /// The schema of a table at the position that a run resumes from, with the [masks](super::masks) (records of hidden
    /// columns) that the current rules have changed. These messages come before all others.
    Resumed(TableId, Arc<TableSchema>, TableMasks),
    /// The masks that have changed. This message comes before the schema that the masks apply to.
    Masks(TableMasks),
    Change(TableId, Change),
    /// A value did not fit its column, so the column was widened, or the table got the column `_unfit`, which keeps
    /// such values as text. The schema at the source is unchanged, so `schema.change.behavior` does not apply.
    Widened(TableId, Alteration),
    /// The log does not continue from the checkpoint, so the source may have been restored from an older backup. This
    /// message comes before the copies and drops that the lost position causes.
    PositionLost,
    /// The source has dealt with one table of a [`TableRequest::Copy`]. If it follows the table, the copy has started,
    /// or the source's next barrier stores that the copy is still to come.
    CopyRequestAnswered {
        table: TableId,
        is_followed: bool,
    },
    /// The source sends no more row changes of this table, even if it is in the middle of a transaction. The table's
    /// next change, if there is one, starts a new copy, drops the table or releases it.
    SetAside(TableId, SetAside),
    /// A checkpoint may be taken here.
    Barrier {
        state: SourceState,
        /// Whether the source has reached its end. No message follows, unless a [`TableRequest`] gives the source more
        /// to do.
        is_last: bool,
    },
}

/// Asks for a barrier at the end of the current transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BarrierRequest {
    Checkpoint,
    /// Asks for a last barrier, after which the source ends.
    Stop,
}

/// A request from the pipeline about individual tables. Only a source that can copy its tables again gets these
/// requests. The source handles them before it reads any of its log, and later before each barrier.
pub enum TableRequest {
    /// Asks the source to copy these tables again, and to answer for each of them. The map gives the reason for each
    /// copy. One request has all the tables, because tables that share a target table should start their copies
    /// together.
    Copy(BTreeMap<TableId, String>),
    /// Asks the source to stop following a table in which the pipeline has found a fault. If the source still follows
    /// the table, it answers with [`Message::SetAside`].
    SetAside(TableId, SetAside),
    /// Asks the source to retry these tables, which are set aside.
    Retry(BTreeSet<TableId>),
}

/// The settings and shared state that a source gets when it starts.
pub struct SourceContext {
    /// Identifies the pipeline as the owner of what it creates on the server, such as a slot or a consumer group.
    pub owner: ResourceOwner,
    pub pipeline: String,
    pub resume_state: Option<SourceState>,
    /// The tables that are set aside. The source ignores them until a [`TableRequest::Retry`] names them.
    pub set_aside: BTreeMap<TableId, SetAside>,
    /// Whether to stop at the current end of the source's log.
    pub once: bool,
    /// Whether the user allows the source to drop a replication slot that the pipeline did not create.
    pub take_over: bool,
    /// Whether the user allows the source to go on with another server, if it finds that `resume_state` is not from
    /// this one.
    pub accepts_new_server: bool,
    /// Whether `resume_state` is from another server, which the user has replaced with this one. The source must keep
    /// the state's tables, discard its log position, report the lost position, and copy every table again.
    pub is_new_server: bool,
    /// Whether updates must include the old row, and deletes the whole row, if the log has these rows.
    pub needs_old_images: bool,
    pub whole_rows: super::WholeRowsRequest,
    /// Whether the sink is a lake, and no route, transform or check acts on the rows.
    pub rows_reach_lake_unchanged: bool,
    /// Whether truncates reach the sink.
    pub forwards_truncates: bool,
    /// Whether the sink has the capability [`RowReuse`](super::RowReuse).
    pub can_reuse_rows: bool,
    /// The rows of the source's dead-letter table, if the user has asked for a replay.
    pub dead_letters_to_replay: Vec<ChangeBatch>,
    pub masks: Masks,
    pub limits: Limits,
    /// The memory budget of the whole process, in bytes.
    pub memory: usize,
    pub env: Environment,
    pub metrics: Arc<SourceMetrics>,
    pub backoff: Backoff,
}

impl SourceContext {
    #[cfg(any(test, fuzzing))]
    pub fn for_test(resume_state: Option<SourceState>) -> Self {
        Self {
            owner: ResourceOwner {
                identity: String::new(),
                had_another_identity: false,
                location: super::CheckpointLocation::default(),
                folder: crate::storage::Folder::in_memory(),
            },
            pipeline: "test".into(),
            resume_state,
            set_aside: BTreeMap::new(),
            once: true,
            take_over: false,
            accepts_new_server: false,
            is_new_server: false,
            needs_old_images: false,
            whole_rows: Default::default(),
            rows_reach_lake_unchanged: false,
            forwards_truncates: true,
            can_reuse_rows: false,
            dead_letters_to_replay: Vec::new(),
            masks: Masks::default(),
            limits: Limits::default(),
            memory: 512 * crate::units::MIB,
            env: Environment::system(),
            metrics: Arc::default(),
            backoff: Backoff::default(),
        }
    }
}

/// The source's end of the channels.
pub struct Link {
    pub context: SourceContext,
    pub output: ChangeSender,
    pub requests: Requests,
    /// The position of the newest checkpoint. The channel closes when the pipeline ends.
    pub acknowledged: watch::Receiver<Option<Position>>,
}

/// The pipeline's end of the channels.
pub struct Control {
    messages: mpsc::Receiver<Message>,
    requests: watch::Sender<BarrierRequest>,
    table_requests: mpsc::UnboundedSender<TableRequest>,
    acknowledged: watch::Sender<Option<Position>>,
}

impl Link {
    pub fn new(context: SourceContext) -> (Link, Control) {
        let (sender, messages) = mpsc::channel(BATCHES_IN_TRANSIT);
        let output =
            ChangeSender { sender, masks: context.masks.clone(), once: context.once, metrics: context.metrics.clone() };
        let (requests, barrier_requests) = watch::channel(BarrierRequest::Checkpoint);
        let (table_requests, for_tables) = mpsc::unbounded_channel();
        let (acknowledged, acknowledgements) =
            watch::channel(context.resume_state.as_ref().map(|state| state.position.clone()));
        let link = Link {
            context,
            output,
            requests: Requests { barrier_requests, table_requests: for_tables },
            acknowledged: acknowledgements,
        };
        (link, Control { messages, requests, table_requests, acknowledged })
    }
}

impl Control {
    /// Waits for the next message. Returns `None` once the source has ended.
    pub async fn next(&mut self) -> Option<Message> {
        self.messages.recv().await
    }

    /// Asks for a barrier. After a request to stop, every later request is treated as a stop too.
    pub fn request_barrier(&self, request: BarrierRequest) {
        self.requests.send_modify(|newest| {
            *newest = if *newest == BarrierRequest::Stop { BarrierRequest::Stop } else { request }
        });
    }

    /// Adds a request to the queue that the source serves before its next barrier.
    pub fn queue_table_request(&self, request: TableRequest) {
        // If the source has ended, `next` says so.
        let _ = self.table_requests.send(request);
    }

    pub fn acknowledge(&self, position: &Position) {
        self.acknowledged.send_replace(Some(position.clone()));
    }
}

/// The pipeline's requests to the source.
pub struct Requests {
    /// Several pending requests for a barrier count as one.
    barrier_requests: watch::Receiver<BarrierRequest>,
    table_requests: mpsc::UnboundedReceiver<TableRequest>,
}

impl Requests {
    /// Waits for a request for a barrier.
    pub async fn next(&mut self) -> BarrierRequest {
        self.barrier_requests
            .changed()
            .await
            .map_or(BarrierRequest::Stop, |()| *self.barrier_requests.borrow_and_update())
    }

    /// Returns the pending request for a barrier, if there is one, without waiting.
    pub fn try_next(&mut self) -> Option<BarrierRequest> {
        self.barrier_requests.has_changed().unwrap_or(false).then(|| *self.barrier_requests.borrow_and_update())
    }

    /// Waits for a request about tables. Returns `None` once the pipeline has closed the channel.
    pub async fn next_table_request(&mut self) -> Option<TableRequest> {
        self.table_requests.recv().await
    }

    /// Returns the oldest pending request about tables, if there is one, without waiting.
    pub fn try_next_table_request(&mut self) -> Option<TableRequest> {
        self.table_requests.try_recv().ok()
    }
}

/// Sends a source's messages to the pipeline. Every schema passes through [`Masks`] here, so a source cannot send a
/// column before it is decided whether to hide that column.
pub struct ChangeSender {
    sender: mpsc::Sender<Message>,
    masks: Masks,
    once: bool,
    metrics: Arc<SourceMetrics>,
}

impl ChangeSender {
    pub fn masks(&self) -> &Masks {
        &self.masks
    }

    pub async fn send_resumed(&self, table: &TableId, schema: Arc<TableSchema>) -> Result<()> {
        self.masks.observe_schema(table, &schema, SchemaEvent::Resumed)?;
        self.send(Message::Resumed(table.clone(), schema, self.masks.take_changes())).await
    }

    pub async fn send_change(&self, table: &TableId, change: Change) -> Result<()> {
        match &change {
            Change::Schema(schema) | Change::CopyStarted { alteration: Alteration { schema, .. }, .. } => {
                self.observe(table, schema, SchemaEvent::Discovered).await?;
            }
            Change::Alter(Alteration { schema, origins }) => {
                self.observe(table, schema, SchemaEvent::Altered(origins)).await?;
            }
            // `Release` means that the pipeline no longer follows the table, which keeps its contents.
            Change::Drop | Change::Release => self.masks.record_table_removed(table),
            _ => {}
        }
        self.send(Message::Change(table.clone(), change)).await
    }

    /// Sends a change of the source's dead-letter table, to which no rule for hiding columns applies.
    pub async fn send_unmasked(&self, table: &TableId, change: Change) -> Result<()> {
        self.send(Message::Change(table.clone(), change)).await
    }

    pub async fn send_widened(&self, table: &TableId, alteration: Alteration) -> Result<()> {
        self.observe(table, &alteration.schema, SchemaEvent::Altered(&alteration.origins)).await?;
        self.send(Message::Widened(table.clone(), alteration)).await
    }

    pub async fn send_position_lost(&self) -> Result<()> {
        self.send(Message::PositionLost).await
    }

    pub async fn send_set_aside(&self, table: &TableId, cause: SetAside) -> Result<()> {
        self.send(Message::SetAside(table.clone(), cause)).await
    }

    pub async fn answer_copy_request(&self, table: TableId, is_followed: bool) -> Result<()> {
        self.send(Message::CopyRequestAnswered { table, is_followed }).await
    }

    /// Sends a builder's rows, if it has any.
    pub async fn send_rows(&self, table: &TableId, builder: Option<&mut BatchBuilder>) -> Result<()> {
        match builder.map(BatchBuilder::finish).transpose()?.flatten() {
            Some(batch) => self.send_change(table, Change::Rows(batch)).await,
            None => Ok(()),
        }
    }

    pub async fn send_barrier(&self, state: SourceState, is_last: bool) -> Result<()> {
        // This fails if a rule for hiding columns has matched nothing and seems to be a mistake. The argument says
        // whether the source has read all of its messages.
        self.masks.on_barrier(is_last && self.once)?;
        self.send_masks().await?;
        // The lag tracker outlives the session, so it must not count a barrier that the pipeline never receives.
        let permit = self.sender.reserve().await.map_err(pipeline_ended_error)?;
        self.metrics.lag.note_barrier();
        permit.send(Message::Barrier { state, is_last });
        Ok(())
    }

    async fn observe(&self, table: &TableId, schema: &Arc<TableSchema>, event: SchemaEvent<'_>) -> Result<()> {
        self.masks.observe_schema(table, schema, event)?;
        self.send_masks().await
    }

    async fn send_masks(&self) -> Result<()> {
        let changed = self.masks.take_changes();
        if changed.is_empty() { Ok(()) } else { self.send(Message::Masks(changed)).await }
    }

    async fn send(&self, message: Message) -> Result<()> {
        self.sender.send(message).await.map_err(pipeline_ended_error)
    }
}

fn pipeline_ended_error<T>(_: T) -> Error {
    Error::internal("the pipeline has ended")
}
