//! The job that reads one table's chunks, and the messages that it sends to the source's loop. A source's copy code
//! works with [`CopyJob`].

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::LogReader;
use super::copier::Throttle;
use super::copies::ChunkProgress;
use crate::changelog::TableId;
use crate::connector::masks::Masks;
use crate::connector::{KeyBound, TableWaits};
use crate::error::{Error, Result};
use crate::sources::rows::{DecodedRows, RowBuffer};

/// Which job a message is from.
#[derive(Clone)]
pub(super) struct JobId {
    pub table: TableId,
    /// Distinguishes this job from the table's earlier jobs, whose messages are ignored.
    pub generation: u64,
    pub started_at: Instant,
}

pub(super) enum JobEvent<L: LogReader> {
    Rows(DecodedRows),
    Progress(ChunkProgress),
    /// Asks the loop to stop reading the log, to answer on `paused`, and to wait until the snapshot is `taken`.
    TakeSnapshot {
        paused: oneshot::Sender<()>,
        taken: oneshot::Receiver<L::Snapshot>,
    },
    /// The job has ended, because it found a row that fits only this larger schema.
    SchemaGrew(L::SourceSchema),
    /// The job has ended without completing its chunk, for this reason.
    Abandoned(&'static str),
    Failed(Error),
}

pub(super) type JobMessage<L> = (JobId, JobEvent<L>);

fn source_ended_error<T>(_: T) -> Error {
    Error::internal("the source has ended")
}

pub struct CopyJob<L: LogReader> {
    pub table: TableId,
    /// The rows up to this key have been copied.
    pub resume_after: Option<KeyBound>,
    pub chunk_rows: u32,
    /// If only some chunks are wanted, the keys after which the remaining chunks start.
    pub(super) remaining_chunk_starts: Option<VecDeque<KeyBound>>,
    pub rows: RowBuffer,
    /// The columns that the user has excluded, which no query may read. The rows hold NULL in them.
    pub excluded_columns: BTreeSet<String>,
    pub masks: Masks,
    /// How many copies of this table have been abandoned since the table was last complete.
    pub restarts: u32,
    /// Where the job reports what it is waiting for. The wait ends with the job's next rows or chunk.
    pub waits: TableWaits,
    id: JobId,
    messages: mpsc::Sender<JobMessage<L>>,
    throttle: Option<Arc<Throttle>>,
    /// Rows that `send_rows` has taken but not yet sent, and the time from which the throttle allows sending them.
    unsent: Option<(DecodedRows, Option<Instant>)>,
}

impl<L: LogReader> CopyJob<L> {
    /// A job that reads the whole table into `rows`.
    pub(super) fn new(
        id: JobId,
        rows: RowBuffer,
        masks: Masks,
        chunk_rows: u32,
        throttle: Option<Arc<Throttle>>,
        messages: mpsc::Sender<JobMessage<L>>,
    ) -> Self {
        Self {
            table: id.table.clone(),
            resume_after: None,
            chunk_rows,
            remaining_chunk_starts: None,
            rows,
            excluded_columns: masks.excluded_columns(&id.table),
            masks,
            restarts: 0,
            waits: TableWaits::default(),
            id,
            messages,
            throttle,
            unsent: None,
        }
    }

    /// Sends the rows collected so far. Cancelling this call loses no rows, because the next call sends them.
    pub async fn send_rows(&mut self) -> Result<()> {
        self.send_unsent().await?;
        let Some(rows) = self.rows.finish()? else { return Ok(()) };
        self.waits.clear(&self.table);
        let due = self.throttle.as_ref().map(|throttle| throttle.reserve_rows(rows.batch.rows()));
        self.unsent = Some((rows, due));
        self.send_unsent().await
    }

    async fn send_unsent(&mut self) -> Result<()> {
        let Some(&(_, due)) = self.unsent.as_ref() else { return Ok(()) };
        if let Some(due) = due {
            tokio::time::sleep_until(due).await;
        }
        let permit = self.messages.reserve().await.map_err(source_ended_error)?;
        if let Some((rows, _)) = self.unsent.take() {
            permit.send((self.id.clone(), JobEvent::Rows(rows)));
        }
        Ok(())
    }

    /// Ends the chunk whose last key is `upper`. `None` means the end of the table. Returns whether another chunk
    /// follows.
    pub async fn end_chunk(&mut self, upper: Option<KeyBound>) -> Result<bool> {
        if upper.is_some() && upper == self.resume_after {
            return Err(Error::internal("the server's chunk bounds do not advance"));
        }
        self.waits.clear(&self.table);
        self.send_rows().await?;
        self.resume_after = self.remaining_chunk_starts.as_mut().map_or(upper, VecDeque::pop_front);
        let chunks = if self.resume_after.is_some() {
            ChunkProgress::After(self.resume_after.clone())
        } else {
            ChunkProgress::Done
        };
        self.send(JobEvent::Progress(chunks)).await?;
        Ok(self.resume_after.is_some())
    }

    /// Ends this job. A new job continues after the last completed chunk, with the larger schema.
    pub async fn restart_with_schema(self, larger: L::SourceSchema) -> Result<()> {
        self.send(JobEvent::SchemaGrew(larger)).await
    }

    /// Ends this job. A new job reads the chunk again, or the whole table if the table is read in one snapshot. This
    /// does not count as a failure.
    pub async fn abandon(self, reason: &'static str) -> Result<()> {
        self.send(JobEvent::Abandoned(reason)).await
    }

    /// Takes a snapshot of the source at a known point in the log, for a table that is read in one snapshot. `take`
    /// runs once every change read from the log is visible to queries. The log is paused until `take` returns.
    pub async fn take_snapshot(&mut self, take: impl Future<Output = Result<L::Snapshot>>) -> Result<()> {
        let (paused, is_paused) = oneshot::channel();
        let (snapshot_sender, taken) = oneshot::channel();
        self.send(JobEvent::TakeSnapshot { paused, taken }).await?;
        is_paused.await.map_err(source_ended_error)?;
        snapshot_sender.send(take.await?).map_err(source_ended_error)
    }

    fn send(&self, event: JobEvent<L>) -> impl Future<Output = Result<()>> + use<L> {
        let (messages, message) = (self.messages.clone(), (self.id.clone(), event));
        async move { messages.send(message).await.map_err(source_ended_error) }
    }
}
