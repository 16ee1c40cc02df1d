//! The two ends of the connection between a running source and the pipeline.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{mpsc, watch};

use super::masks::{Masks, Sighting, TableMasks};
use super::{Backoff, Gauges, Limits, Owner};
use crate::changelog::{Alteration, BatchBuilder, Change, Position, SourceState, TableId, TableSchema};
use crate::environment::Environment;
use crate::error::{Error, Result};

const BATCHES_IN_TRANSIT: usize = 4;

pub enum Message {
    /// The columns and key of a table at the position that a run resumes from, with the masks that today's rules
    /// have changed. These come before all else.
    Resumed(TableId, Arc<TableSchema>, TableMasks),
    /// The masks that have changed. They come before the schema that they are for.
    Masks(TableMasks),
    Change(TableId, Change),
    /// A value has widened a column, or has given the table `_unfit`. The source's own schema is as it was, so
    /// `schema.change.behavior` has no say in it.
    Widened(TableId, Alteration),
    /// The log does not continue from the checkpoint, so the source may have been restored from an older backup. This
    /// comes before the copies and drops that follow from it.
    PositionLost,
    /// The source has dealt with one table of a [`TableRequest::Copy`]. If it follows the table, the copy has started,
    /// or the source's next barrier stores that the copy is still to come.
    CopyRequestAnswered {
        table: TableId,
        is_followed: bool,
    },
    /// A checkpoint may be taken here.
    Barrier {
        state: SourceState,
        /// Whether the source has come to its end. Nothing follows, unless a [`TableRequest`] gives it more to do.
        last: bool,
    },
}

/// Asks for a barrier at the end of the current transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Checkpoint,
    /// That barrier is to be the last.
    Stop,
}

/// What the pipeline asks of single tables. Only a source that can copy its tables again gets these. It serves them
/// before it reads any of its log, and later before each barrier.
pub enum TableRequest {
    /// Copy these tables again, each for its reason, and answer for each. They come together, because the copies of
    /// tables that share a target table should start together.
    Copy(BTreeMap<TableId, String>),
}

/// What a source is told at its start.
pub struct Start {
    pub owner: Owner,
    pub pipeline: String,
    pub resume: Option<SourceState>,
    /// Whether to end where the source ends now.
    pub once: bool,
    /// Whether the user allows the source to drop a replication slot that the pipeline did not create.
    pub take_over: bool,
    /// Whether updates are to bring the old row, and deletes the whole row, where the log has them.
    pub old_images: bool,
    /// Whether truncates reach the sink.
    pub follows_removals: bool,
    pub masks: Masks,
    pub limits: Limits,
    pub env: Environment,
    pub gauges: Arc<Gauges>,
    pub backoff: Backoff,
}

impl Start {
    #[cfg(any(test, fuzzing))]
    pub fn of_test(resume: Option<SourceState>) -> Self {
        Self {
            owner: Owner {
                identity: String::new(),
                had_another_identity: false,
                home: super::Home::default(),
                folder: crate::storage::Folder::in_memory(),
            },
            pipeline: "test".into(),
            resume,
            once: true,
            take_over: false,
            old_images: false,
            follows_removals: true,
            masks: Masks::default(),
            limits: Limits::default(),
            env: Environment::system(),
            gauges: Arc::default(),
            backoff: Backoff::default(),
        }
    }
}

/// The source's end.
pub struct Link {
    pub start: Start,
    pub output: ChangeSender,
    pub requests: Requests,
    /// The position of the newest checkpoint. It closes when the pipeline ends.
    pub acknowledged: watch::Receiver<Option<Position>>,
}

/// The pipeline's end.
pub struct Control {
    messages: mpsc::Receiver<Message>,
    requests: watch::Sender<Request>,
    table_requests: mpsc::UnboundedSender<TableRequest>,
    acknowledged: watch::Sender<Option<Position>>,
}

impl Link {
    pub fn new(start: Start) -> (Link, Control) {
        let (sender, messages) = mpsc::channel(BATCHES_IN_TRANSIT);
        let output = ChangeSender { sender, masks: start.masks.clone(), once: start.once };
        let (requests, for_barriers) = watch::channel(Request::Checkpoint);
        let (table_requests, for_tables) = mpsc::unbounded_channel();
        let (acknowledged, told) = watch::channel(start.resume.as_ref().map(|state| state.position.clone()));
        let link = Link { start, output, requests: Requests { for_barriers, for_tables }, acknowledged: told };
        (link, Control { messages, requests, table_requests, acknowledged })
    }
}

impl Control {
    /// `None` once the source has ended.
    pub async fn next(&mut self) -> Option<Message> {
        self.messages.recv().await
    }

    /// Once a stop has been asked for, every request is for a stop.
    pub fn request(&self, request: Request) {
        self.requests.send_modify(|newest| *newest = if *newest == Request::Stop { Request::Stop } else { request });
    }

    /// Adds a request to the queue that the source serves before its next barrier.
    pub fn queue(&self, request: TableRequest) {
        // If the source has ended, `next` says so.
        let _ = self.table_requests.send(request);
    }

    pub fn acknowledge(&self, position: &Position) {
        self.acknowledged.send_replace(Some(position.clone()));
    }
}

/// The pipeline's requests to the source.
pub struct Requests {
    /// Requests for a barrier that pile up count as one.
    for_barriers: watch::Receiver<Request>,
    for_tables: mpsc::UnboundedReceiver<TableRequest>,
}

impl Requests {
    /// Waits for a request for a barrier.
    pub async fn next(&mut self) -> Request {
        self.for_barriers.changed().await.map_or(Request::Stop, |()| *self.for_barriers.borrow_and_update())
    }

    /// The request for a barrier, if one has come.
    pub fn waiting(&mut self) -> Option<Request> {
        self.for_barriers.has_changed().unwrap_or(false).then(|| *self.for_barriers.borrow_and_update())
    }

    /// Waits for a request about tables. `None` once the pipeline has no more.
    pub async fn next_for_tables(&mut self) -> Option<TableRequest> {
        self.for_tables.recv().await
    }

    /// The oldest request about tables, if one has come.
    pub fn waiting_for_tables(&mut self) -> Option<TableRequest> {
        self.for_tables.try_recv().ok()
    }
}

/// Sends a source's messages to the pipeline. Every schema passes the masks here, so no source can send a column about
/// which they have not decided.
pub struct ChangeSender {
    sender: mpsc::Sender<Message>,
    masks: Masks,
    once: bool,
}

impl ChangeSender {
    pub fn masks(&self) -> &Masks {
        &self.masks
    }

    pub async fn resumed(&self, table: &TableId, schema: Arc<TableSchema>) -> Result<()> {
        self.masks.observe(table, &schema, Sighting::Resumed)?;
        self.send(Message::Resumed(table.clone(), schema, self.masks.take_changes())).await
    }

    pub async fn change(&self, table: &TableId, change: Change) -> Result<()> {
        match &change {
            Change::Schema(schema) | Change::CopyStarted { alteration: Alteration { schema, .. }, .. } => {
                self.observe(table, schema, Sighting::Found).await?;
            }
            Change::Alter(Alteration { schema, origins }) => {
                self.observe(table, schema, Sighting::Altered(origins)).await?;
            }
            Change::Drop | Change::Release => self.masks.note_gone(table),
            _ => {}
        }
        self.send(Message::Change(table.clone(), change)).await
    }

    pub async fn widened(&self, table: &TableId, alteration: Alteration) -> Result<()> {
        self.observe(table, &alteration.schema, Sighting::Altered(&alteration.origins)).await?;
        self.send(Message::Widened(table.clone(), alteration)).await
    }

    pub async fn position_lost(&self) -> Result<()> {
        self.send(Message::PositionLost).await
    }

    pub async fn answer_copy_request(&self, table: TableId, is_followed: bool) -> Result<()> {
        self.send(Message::CopyRequestAnswered { table, is_followed }).await
    }

    /// Sends a builder's rows, if it has any.
    pub async fn rows(&self, table: &TableId, builder: Option<&mut BatchBuilder>) -> Result<()> {
        match builder.map(BatchBuilder::finish).transpose()?.flatten() {
            Some(batch) => self.change(table, Change::Rows(batch)).await,
            None => Ok(()),
        }
    }

    pub async fn barrier(&self, state: SourceState, last: bool) -> Result<()> {
        self.masks.note_barrier(last && self.once)?;
        self.send_masks().await?;
        self.send(Message::Barrier { state, last }).await
    }

    async fn observe(&self, table: &TableId, schema: &Arc<TableSchema>, sighting: Sighting<'_>) -> Result<()> {
        self.masks.observe(table, schema, sighting)?;
        self.send_masks().await
    }

    async fn send_masks(&self) -> Result<()> {
        let changed = self.masks.take_changes();
        if changed.is_empty() { Ok(()) } else { self.send(Message::Masks(changed)).await }
    }

    async fn send(&self, message: Message) -> Result<()> {
        self.sender.send(message).await.map_err(|_| Error::internal("the pipeline has ended"))
    }
}
