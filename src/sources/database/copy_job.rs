//! What a source's copy code works with: a [`CopyJob`] reads chunks of one table on one connection. A
//! [`TableRead`](super::table_read::TableRead) gives it the chunks, and passes its events on to the source's loop.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::Instant;

use super::copier::Throttle;
use super::copies::ChunkProgress;
use super::{LogReader, SnapshotProgress};
use crate::changelog::{RowRanges, TableId, TableSchema};
use crate::connector::masks::Masks;
use crate::connector::{KeyBound, TableWaits};
use crate::error::{Error, Result};
use crate::sources::dead_letters::DeadLetter;
use crate::sources::rows::{DecodedRows, RowBuffer};

/// Opens a connection, and reads the job's chunks on it. It is called once for each connection of a table's copy.
pub type CopyFn<L> = Box<dyn Fn(CopyJob<L>) -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// Which read of a table a message is from.
#[derive(Clone)]
pub(super) struct JobId {
    pub table: TableId,
    /// Distinguishes this read from the table's earlier reads, whose messages are ignored.
    pub generation: u64,
    pub started_at: Instant,
}

pub(super) enum JobEvent<L: LogReader> {
    /// Rows, and the progress that a copy in one snapshot has made with them, if it can be resumed.
    Rows(DecodedRows, Option<SnapshotProgress>),
    /// A row that cannot be decoded, and that the user wants in the dead-letter table.
    DeadLetter(Box<DeadLetter>),
    /// A chunk has ended.
    Progress {
        chunks: ChunkProgress,
        /// When the read of the next chunk began, if it has begun already.
        next_began_at: Option<Instant>,
    },
    /// Asks the loop to stop reading the log, to answer on `paused`, and to wait until the snapshot is `taken`.
    TakeSnapshot {
        paused: oneshot::Sender<()>,
        taken: oneshot::Receiver<L::Snapshot>,
    },
    /// The job has ended, because it found a row that fits only this larger schema.
    SchemaGrew {
        larger: L::SourceSchema,
        /// The last key of the chunk's rows so far, if it has any.
        copied_up_to: Option<KeyBound>,
    },
    /// The job has ended without completing its chunk, for this reason.
    Abandoned(&'static str),
    Failed(Error),
}

pub(super) type JobMessage<L> = (JobId, JobEvent<L>);

/// An event that waits for its turn, with its share of its chunk's buffer.
pub(super) type BufferedEvent<L> = (JobEvent<L>, Option<OwnedSemaphorePermit>);

/// A chunk that a job is to read.
pub(super) struct Chunk<L: LogReader> {
    pub after: Option<KeyBound>,
    pub rows: u32,
    pub events: mpsc::UnboundedSender<BufferedEvent<L>>,
    /// How many bytes of rows may wait in `events`. A larger batch may wait there alone.
    pub buffer_bytes: u32,
}

/// What decides which job reads which chunk.
pub(super) enum ChunkMessage<L: LogReader> {
    /// The newest chunk's end is known. The next chunk starts after this key, or there is none. `is_early` says that
    /// the newest chunk has yet to be read.
    NextStart { after: Option<KeyBound>, is_early: bool },
    /// The job with this number wants a chunk. It ends if `reply` is dropped.
    Idle { job: usize, reply: oneshot::Sender<Chunk<L>> },
    /// The oldest chunk has been passed on.
    Delivered { rows: usize, bytes: usize },
}

/// What all jobs of one read of a table have in common. [`CopyJob`] describes the fields.
pub(super) struct JobSettings {
    pub table: TableId,
    pub schema: Arc<TableSchema>,
    pub excluded_columns: BTreeSet<String>,
    pub masks: Masks,
    pub restarts: u32,
    pub snapshot_progress: Option<SnapshotProgress>,
    pub ranges: Option<Arc<RowRanges>>,
    pub waits: TableWaits,
    pub throttle: Option<Arc<Throttle>>,
}

pub(super) fn source_ended_error<T>(_: T) -> Error {
    Error::internal("the source has ended")
}

/// Where the events of a job's latest chunk go.
struct ChunkOutput<L: LogReader> {
    events: mpsc::UnboundedSender<BufferedEvent<L>>,
    buffer_bytes: u32,
    free_bytes: Arc<Semaphore>,
}

pub struct CopyJob<L: LogReader> {
    pub table: TableId,
    /// The job's chunk starts after this key.
    pub resume_after: Option<KeyBound>,
    pub chunk_rows: u32,
    /// Set if only the rows in these ranges are wanted. The table then has a key.
    pub ranges: Option<Arc<RowRanges>>,
    /// If only some chunks are wanted, the keys after which the remaining chunks start.
    pub(super) remaining_chunk_starts: Option<VecDeque<KeyBound>>,
    pub rows: RowBuffer,
    /// The columns that the user has excluded, which no query may read. The rows hold NULL in them.
    pub excluded_columns: BTreeSet<String>,
    pub masks: Masks,
    /// How many copies of this table have been abandoned since the table was last complete.
    pub restarts: u32,
    /// Set if the table is read in one snapshot, and the pipeline could resume that copy. A job that starts with some
    /// rows here must check that its snapshot starts with the same rows, and skip them. The job counts the rows that it
    /// sends, and the source keeps the checksum current. A source that has no such checksum takes this out.
    pub snapshot_progress: Option<SnapshotProgress>,
    /// Where the job reports what it is waiting for. The wait ends with the job's next rows or chunk.
    pub waits: TableWaits,
    /// The table's first job has the number 0.
    number: usize,
    messages: mpsc::UnboundedSender<ChunkMessage<L>>,
    /// `None` until the job gets its first chunk.
    output: Option<ChunkOutput<L>>,
    /// The copy's progress at the end of the job's chunk, once that end is known.
    progress_at_end: Option<ChunkProgress>,
    throttle: Option<Arc<Throttle>>,
    /// Rows that `send_rows` has taken but not yet sent, their bytes, and the time from which the throttle allows
    /// sending them.
    unsent: Option<(JobEvent<L>, usize, Option<Instant>)>,
}

impl<L: LogReader> CopyJob<L> {
    /// A job that has no chunk yet.
    pub(super) fn new(settings: &JobSettings, number: usize, messages: mpsc::UnboundedSender<ChunkMessage<L>>) -> Self {
        Self {
            table: settings.table.clone(),
            resume_after: None,
            chunk_rows: 1,
            ranges: settings.ranges.clone(),
            remaining_chunk_starts: None,
            rows: RowBuffer::new(&settings.table, &settings.schema),
            excluded_columns: settings.excluded_columns.clone(),
            masks: settings.masks.clone(),
            restarts: settings.restarts,
            snapshot_progress: settings.snapshot_progress.clone(),
            waits: settings.waits.clone(),
            number,
            messages,
            output: None,
            progress_at_end: None,
            throttle: settings.throttle.clone(),
            unsent: None,
        }
    }

    /// Whether this job joins one that has already read a chunk of the table.
    pub fn is_additional(&self) -> bool {
        self.number > 0
    }

    pub(super) fn start_chunk(&mut self, Chunk { after, rows, events, buffer_bytes }: Chunk<L>) {
        self.resume_after = after;
        self.chunk_rows = rows;
        let free_bytes = Arc::new(Semaphore::new(buffer_bytes as usize));
        self.output = Some(ChunkOutput { events, buffer_bytes, free_bytes });
    }

    /// Returns whether there is a chunk for this job. A source that calls [`Self::announce_chunk_end`] must call this
    /// once it has connected, because an additional job starts without a chunk.
    pub async fn wait_for_first_chunk(&mut self) -> bool {
        self.output.is_some() || self.wait_for_next_chunk().await
    }

    async fn wait_for_next_chunk(&mut self) -> bool {
        let (reply, chunk) = oneshot::channel();
        // If the read has ended, `reply` is dropped.
        let _ = self.messages.send(ChunkMessage::Idle { job: self.number, reply });
        chunk.await.map(|chunk| self.start_chunk(chunk)).is_ok()
    }

    /// Says where the job's chunk will end, before its rows are read, so that another connection can read the next
    /// chunk meanwhile. The same key must then be passed to [`Self::end_chunk`].
    pub fn announce_chunk_end(&mut self, upper: &Option<KeyBound>) -> Result<()> {
        self.progress_at_end = Some(self.send_next_start(upper.clone(), true)?);
        Ok(())
    }

    fn send_next_start(&mut self, upper: Option<KeyBound>, is_early: bool) -> Result<ChunkProgress> {
        if upper.is_some() && upper == self.resume_after {
            return Err(Error::internal("the server's chunk bounds do not advance"));
        }
        let after = self.remaining_chunk_starts.as_mut().map_or(upper, VecDeque::pop_front);
        self.messages.send(ChunkMessage::NextStart { after: after.clone(), is_early }).map_err(source_ended_error)?;
        Ok(if after.is_some() { ChunkProgress::After(after) } else { ChunkProgress::Done })
    }

    /// Sets the checksum of all rows so far, those in `rows` included. See [`Self::snapshot_progress`].
    pub fn set_checksum(&mut self, checksum: u64) {
        if let Some(progress) = &mut self.snapshot_progress {
            progress.checksum = checksum;
        }
    }

    /// Sends the rows collected so far. Cancelling this call loses no rows, because the next call sends them.
    pub async fn send_rows(&mut self) -> Result<()> {
        self.send_unsent().await?;
        let Some(rows) = self.rows.finish()? else { return Ok(()) };
        self.waits.clear(&self.table);
        let due = self.throttle.as_ref().map(|throttle| throttle.reserve_rows(rows.batch.rows()));
        if let Some(progress) = &mut self.snapshot_progress {
            progress.rows += rows.batch.rows() as u64;
        }
        let bytes = rows.batch.memory_bytes();
        self.unsent = Some((JobEvent::Rows(rows, self.snapshot_progress.clone()), bytes, due));
        self.send_unsent().await
    }

    async fn send_unsent(&mut self) -> Result<()> {
        let Some((_, bytes, due)) = self.unsent else { return Ok(()) };
        if let Some(due) = due {
            tokio::time::sleep_until(due).await;
        }
        let output = self.output()?;
        let reserving = output.free_bytes.clone().acquire_many_owned(bytes.min(output.buffer_bytes as usize) as u32);
        let share = reserving.await.map_err(source_ended_error)?;
        let Some((rows, ..)) = self.unsent.take() else { return Ok(()) };
        self.output()?.events.send((rows, Some(share))).map_err(source_ended_error)
    }

    pub fn send_dead_letter(&self, letter: DeadLetter) -> Result<()> {
        self.send(JobEvent::DeadLetter(Box::new(letter)))
    }

    /// Ends the chunk whose last key is `upper`. `None` means the end of the table. Returns whether the job has another
    /// chunk to read. That chunk need not be adjacent to this one.
    pub async fn end_chunk(&mut self, upper: Option<KeyBound>) -> Result<bool> {
        self.waits.clear(&self.table);
        self.send_rows().await?;
        let chunks = match self.progress_at_end.take() {
            Some(chunks) => chunks,
            None => self.send_next_start(upper, false)?,
        };
        self.send(JobEvent::Progress { chunks, next_began_at: None })?;
        Ok(self.wait_for_next_chunk().await)
    }

    /// Ends this job. A new job continues after the key `copied_up_to`, or else at the start of this chunk. It uses
    /// the `larger` schema, which must have all columns of the job's own.
    pub async fn restart_with_schema(mut self, larger: L::SourceSchema, copied_up_to: Option<KeyBound>) -> Result<()> {
        if copied_up_to.is_some() {
            self.send_rows().await?;
        }
        self.send(JobEvent::SchemaGrew { larger, copied_up_to })
    }

    /// Ends this job. A new job reads the chunk again, or the whole table if the table is read in one snapshot. This
    /// does not count as a failure.
    pub fn abandon(self, reason: &'static str) -> Result<()> {
        self.send(JobEvent::Abandoned(reason))
    }

    /// Takes a snapshot of the source at a known point in the log, for a table that is read in one snapshot. `take`
    /// runs once every change read from the log is visible to queries. The log is paused until `take` returns.
    pub async fn take_snapshot(&mut self, take: impl Future<Output = Result<L::Snapshot>>) -> Result<()> {
        let (paused, is_paused) = oneshot::channel();
        let (snapshot_sender, taken) = oneshot::channel();
        self.send(JobEvent::TakeSnapshot { paused, taken })?;
        is_paused.await.map_err(source_ended_error)?;
        snapshot_sender.send(take.await?).map_err(source_ended_error)
    }

    fn send(&self, event: JobEvent<L>) -> Result<()> {
        self.output()?.events.send((event, None)).map_err(source_ended_error)
    }

    fn output(&self) -> Result<&ChunkOutput<L>> {
        self.output.as_ref().ok_or_else(|| Error::internal("a copy job has no chunk"))
    }
}
