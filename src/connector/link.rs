//! The two ends of the connection between a running source and the pipeline.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{mpsc, watch};

use super::masks::{Masks, Sighting, TableMasks};
use super::{Backoff, Limits, Owner};
use crate::changelog::{Alteration, BatchBuilder, Change, Position, SourceState, TableId, TableSchema};
use crate::environment::{Environment, Millis};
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
    /// A checkpoint may be cut here.
    Barrier {
        state: SourceState,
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

pub struct Start {
    pub owner: Owner,
    pub pipeline: String,
    pub resume: Option<SourceState>,
    /// Whether to end where the source ends now.
    pub once: bool,
    /// Whether the user allows the source to drop a replication slot that the pipeline did not create.
    pub take_over: bool,
    /// Tables to copy again, each with the reason.
    pub diverged: BTreeMap<TableId, String>,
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
            diverged: BTreeMap::new(),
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
    acknowledged: watch::Sender<Option<Position>>,
}

impl Link {
    pub fn new(start: Start) -> (Link, Control) {
        let (sender, messages) = mpsc::channel(BATCHES_IN_TRANSIT);
        let output = ChangeSender { sender, masks: start.masks.clone(), once: start.once };
        let (requests, asked) = watch::channel(Request::Checkpoint);
        let (acknowledged, told) = watch::channel(start.resume.as_ref().map(|state| state.position.clone()));
        let link = Link { start, output, requests: Requests(asked), acknowledged: told };
        (link, Control { messages, requests, acknowledged })
    }
}

impl Control {
    /// `None` once the source has ended.
    pub async fn next(&mut self) -> Option<Message> {
        self.messages.recv().await
    }

    pub fn request(&self, request: Request) {
        self.requests.send_replace(request);
    }

    pub fn acknowledge(&self, position: &Position) {
        self.acknowledged.send_replace(Some(position.clone()));
    }
}

/// Requests that pile up count as one, the newest.
pub struct Requests(watch::Receiver<Request>);

impl Requests {
    pub async fn next(&mut self) -> Request {
        self.0.changed().await.map_or(Request::Stop, |()| *self.0.borrow_and_update())
    }

    pub fn waiting(&mut self) -> Option<Request> {
        self.0.has_changed().unwrap_or(false).then(|| *self.0.borrow_and_update())
    }
}

/// Every schema passes the masks here, so that no source can send a column unjudged.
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

/// What a source measures as it goes.
pub struct Gauges {
    /// Negative while unknown.
    lag_ms: AtomicI64,
    dead_letters: AtomicU64,
    held_log_bytes: Mutex<Option<u64>>,
    nulled_values: Mutex<BTreeMap<String, u64>>,
    inserts_only: Mutex<BTreeMap<String, String>>,
    stale_tables: Mutex<BTreeSet<String>>,
}

impl Default for Gauges {
    fn default() -> Self {
        Self {
            lag_ms: AtomicI64::new(-1),
            dead_letters: AtomicU64::default(),
            held_log_bytes: Mutex::default(),
            nulled_values: Mutex::default(),
            inserts_only: Mutex::default(),
            stale_tables: Mutex::default(),
        }
    }
}

impl Gauges {
    pub fn read_commit_of(&self, committed: Millis, now: Millis) {
        self.lag_ms.store(now.since(committed).as_millis() as i64, Ordering::Relaxed);
    }

    pub fn caught_up(&self) {
        self.lag_ms.store(0, Ordering::Relaxed);
    }

    pub fn lag_ms(&self) -> Option<u64> {
        self.lag_ms.load(Ordering::Relaxed).try_into().ok()
    }

    pub fn set_held_log_bytes(&self, bytes: Option<u64>) {
        *self.held_log_bytes.lock().unwrap_or_else(PoisonError::into_inner) = bytes;
    }

    /// How much log the server keeps for this pipeline alone.
    pub fn held_log_bytes(&self) -> Option<u64> {
        *self.held_log_bytes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether it is the first in this run.
    pub fn count_dead_letter(&self) -> bool {
        self.dead_letters.fetch_add(1, Ordering::Relaxed) == 0
    }

    pub fn dead_letters(&self) -> u64 {
        self.dead_letters.load(Ordering::Relaxed)
    }

    /// Counts a value that became NULL. Returns whether it is the column's first in this run.
    pub fn count_nulled(&self, column: String) -> bool {
        *self.counts().entry(column).and_modify(|count| *count += 1).or_insert(1) == 1
    }

    pub fn nulled_values(&self) -> BTreeMap<String, u64> {
        self.counts().clone()
    }

    /// Takes the remedy for each table whose changes the log does not all have. Returns those of before.
    pub fn set_inserts_only(&self, remedies: BTreeMap<String, String>) -> BTreeMap<String, String> {
        std::mem::replace(&mut self.inserts_only.lock().unwrap_or_else(PoisonError::into_inner), remedies)
    }

    pub fn inserts_only(&self) -> BTreeMap<String, String> {
        self.inserts_only.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Takes the tables that are known to be behind their source, and wait for their next copy.
    pub fn set_stale_tables(&self, tables: BTreeSet<String>) {
        *self.stale_tables.lock().unwrap_or_else(PoisonError::into_inner) = tables;
    }

    pub fn stale_tables(&self) -> BTreeSet<String> {
        self.stale_tables.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn reset(&self) {
        self.lag_ms.store(-1, Ordering::Relaxed);
        self.dead_letters.store(0, Ordering::Relaxed);
        self.counts().clear();
    }

    fn counts(&self) -> MutexGuard<'_, BTreeMap<String, u64>> {
        self.nulled_values.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
