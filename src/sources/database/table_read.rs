//! Reads one table's chunks on as many connections as are free, and passes them on in key order.
//!
//! Each connection has a [`CopyJob`]. A job asks the server where its chunk ends before it reads the rows, and the next
//! job starts from there at once. So the jobs read adjacent chunks of equal size, whatever the key's type and
//! distribution. The rows of a chunk wait in a bounded buffer until all earlier chunks have been passed on.
//!
//! The receiver thus gets what a single connection would have sent. One key describes the copy's progress, and the files
//! that the lake writes for the copy do not overlap, so they need no compaction.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::task::Poll;

use futures::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::Instant;

use super::LogReader;
use super::copies::ChunkProgress;
use super::copy_job::{
    BufferedEvent, Chunk, ChunkMessage, CopyFn, CopyJob, JobEvent, JobId, JobMessage, JobSettings, source_ended_error,
};
use crate::connector::{CopyConnections, KeyBound};
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::events::InternalEvent;
use crate::units::MIB;

const MIN_BUFFER_BYTES: usize = 2 * MIB;
const MAX_BUFFER_BYTES: usize = 256 * MIB;

pub(super) struct TableRead<L: LogReader> {
    pub settings: JobSettings,
    pub copy: CopyFn<L>,
    /// The first chunk starts after this key.
    pub after: Option<KeyBound>,
    /// If only some chunks are wanted, the keys after which the others start. They are read on one connection.
    pub later_starts: Option<VecDeque<KeyBound>>,
    pub max_chunk_rows: u32,
    /// How much of one chunk may wait for earlier chunks.
    pub buffer_bytes: usize,
    /// Where additional connections come from. The caller has acquired the first one.
    pub connections: CopyConnections,
}

impl<L: LogReader> TableRead<L> {
    /// Sends the events of all chunks to `output`. If a chunk cannot be completed, the last event says why.
    pub async fn run(self, id: JobId, output: mpsc::Sender<JobMessage<L>>) -> Result<()> {
        let (message_sender, messages) = mpsc::unbounded_channel();
        let (chunk_sender, chunks) = mpsc::unbounded_channel();
        let assigning = Jobs::start(self, message_sender.clone(), chunk_sender).run(messages).map(Ok);
        let outcome = futures::future::try_join(assigning, deliver(chunks, message_sender, &id, &output)).await;
        match outcome {
            Ok(_) => Ok(()),
            Err(last_event) => output.send((id, last_event)).await.map_err(source_ended_error),
        }
    }
}

/// A chunk that a job has begun, and that has not been passed on completely.
struct StartedChunk<L: LogReader> {
    events: mpsc::UnboundedReceiver<BufferedEvent<L>>,
    began_at: Instant,
}

/// Passes on the events of one chunk after another. The error is the event that ends the read early.
async fn deliver<L: LogReader>(
    mut chunks: mpsc::UnboundedReceiver<StartedChunk<L>>,
    messages: mpsc::UnboundedSender<ChunkMessage<L>>,
    id: &JobId,
    output: &mpsc::Sender<JobMessage<L>>,
) -> Result<(), JobEvent<L>> {
    let (mut next, mut is_done) = (None, false);
    while let Some(mut chunk) = if next.is_some() { next.take() } else { chunks.recv().await } {
        let (mut rows, mut bytes, mut has_ended) = (0, 0, false);
        while !has_ended && let Some((mut event, _buffer_share)) = chunk.events.recv().await {
            match &mut event {
                JobEvent::Rows(decoded, _) => {
                    rows += decoded.batch.rows();
                    bytes += decoded.batch.memory_bytes();
                }
                // The last chunk is read until its job ends, so that the job can close its connection.
                JobEvent::Progress { chunks: ChunkProgress::Done, .. } => is_done = true,
                JobEvent::Progress { next_began_at, .. } => {
                    has_ended = true;
                    next = chunks.try_recv().ok();
                    *next_began_at = next.as_ref().map(|next| next.began_at);
                }
                JobEvent::TakeSnapshot { .. } | JobEvent::DeadLetter(_) => {}
                JobEvent::SchemaGrew { .. } | JobEvent::Abandoned(_) | JobEvent::Failed(_) => return Err(event),
            }
            output.send((id.clone(), event)).await.map_err(|error| JobEvent::Failed(source_ended_error(error)))?;
        }
        if !has_ended {
            break;
        }
        // The send fails only if all jobs have ended.
        let _ = messages.send(ChunkMessage::Delivered { rows, bytes });
    }
    if is_done { Ok(()) } else { Err(JobEvent::Failed(Error::internal("a copy job has left its chunk unfinished"))) }
}

enum JobState<L: LogReader> {
    Connecting,
    Idle(oneshot::Sender<Chunk<L>>),
    /// The job's error goes here, so that the earlier chunks are passed on before it.
    Reading(mpsc::UnboundedSender<BufferedEvent<L>>),
    Closing,
}

struct RunningJob<L: LogReader> {
    task: Job<()>,
    state: JobState<L>,
    /// `None` for the first job.
    spare_connection: Option<OwnedSemaphorePermit>,
}

enum NextChunk {
    /// The job of the newest chunk has not found its end yet.
    Unknown,
    After(KeyBound),
    None,
}

/// Starts and ends the jobs, and gives them their chunks.
struct Jobs<L: LogReader> {
    read: TableRead<L>,
    by_number: BTreeMap<usize, RunningJob<L>>,
    last_number: usize,
    /// The most jobs that have had a connection at the same time.
    peak: usize,
    next_chunk: NextChunk,
    undelivered_chunks: usize,
    /// The size of a row in the last chunk that was passed on.
    bytes_per_row: Option<usize>,
    /// Whether the source finds a chunk's end before it reads the chunk.
    has_early_bounds: bool,
    may_add_jobs: bool,
    messages: mpsc::UnboundedSender<ChunkMessage<L>>,
    started_chunks: mpsc::UnboundedSender<StartedChunk<L>>,
}

impl<L: LogReader> Jobs<L> {
    fn start(
        mut read: TableRead<L>,
        messages: mpsc::UnboundedSender<ChunkMessage<L>>,
        started_chunks: mpsc::UnboundedSender<StartedChunk<L>>,
    ) -> Self {
        let (mut first, after) = (CopyJob::new(&read.settings, 0, messages.clone()), read.after.take());
        first.remaining_chunk_starts = read.later_starts.take();
        let mut jobs = Self {
            read,
            by_number: BTreeMap::new(),
            last_number: 0,
            peak: 1,
            next_chunk: NextChunk::Unknown,
            undelivered_chunks: 0,
            bytes_per_row: None,
            has_early_bounds: false,
            may_add_jobs: first.remaining_chunk_starts.is_none(),
            messages,
            started_chunks,
        };
        let chunk = jobs.start_chunk(after);
        let state = JobState::Reading(chunk.events.clone());
        first.start_chunk(chunk);
        let task = Job::spawn_reader((jobs.read.copy)(first));
        jobs.by_number.insert(0, RunningJob { task, state, spare_connection: None });
        jobs
    }

    /// Runs until all jobs have ended.
    async fn run(mut self, mut messages: mpsc::UnboundedReceiver<ChunkMessage<L>>) {
        while !self.by_number.is_empty() {
            let ended = poll_fn(|context| {
                let mut polled = self
                    .by_number
                    .iter_mut()
                    .map(|(number, job)| job.task.poll_unpin(context).map(|outcome| (*number, outcome)));
                polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            tokio::select! {
                biased;
                Some(message) = messages.recv() => self.handle(message),
                (number, outcome) = ended => self.remove_job(number, outcome),
            }
            self.end_unneeded_jobs();
            self.assign_next_chunk();
            self.add_job_if_useful();
        }
    }

    fn handle(&mut self, message: ChunkMessage<L>) {
        match message {
            ChunkMessage::NextStart { after, is_early } => {
                self.next_chunk = after.map_or(NextChunk::None, NextChunk::After);
                self.has_early_bounds = is_early;
            }
            ChunkMessage::Idle { job, reply } => {
                if let Some(job) = self.by_number.get_mut(&job) {
                    job.state = JobState::Idle(reply);
                }
                let connections = self.connected_jobs();
                if connections > self.peak {
                    self.peak = connections;
                    let table = self.read.settings.table.to_string();
                    InternalEvent::CopyConnectionAdded { table, connections }.emit();
                }
            }
            ChunkMessage::Delivered { rows, bytes } => {
                self.undelivered_chunks -= 1;
                self.bytes_per_row = bytes.checked_div(rows).or(self.bytes_per_row);
            }
        }
    }

    fn remove_job(&mut self, number: usize, outcome: Result<()>) {
        let (Some(job), Err(error)) = (self.by_number.remove(&number), outcome) else { return };
        self.may_add_jobs = false;
        match job.state {
            JobState::Reading(events) => drop(events.send((JobEvent::Failed(error), None))),
            // The server may have no connection left. The other jobs read the table without this one.
            JobState::Connecting => {
                tracing::info!("{} is read without an additional connection: {error}", self.read.settings.table)
            }
            JobState::Idle(_) | JobState::Closing => {}
        }
    }

    /// Ends the jobs that have no chunk, if no chunk is left or if another table waits for their connections.
    fn end_unneeded_jobs(&mut self) {
        let is_finished = matches!(self.next_chunk, NextChunk::None);
        let has_waiters = self.read.connections.has_waiters();
        self.by_number.retain(|_, job| {
            let is_unneeded = is_finished || (has_waiters && job.spare_connection.is_some());
            if is_unneeded && matches!(job.state, JobState::Idle(_)) {
                job.state = JobState::Closing;
            }
            !(is_unneeded && matches!(job.state, JobState::Connecting))
        });
    }

    fn connected_jobs(&self) -> usize {
        self.by_number.values().filter(|job| matches!(job.state, JobState::Idle(_) | JobState::Reading(_))).count()
    }

    fn assign_next_chunk(&mut self) {
        let idle = self.by_number.iter().find(|(_, job)| matches!(job.state, JobState::Idle(_)));
        let (NextChunk::After(after), Some((&number, _))) = (&self.next_chunk, idle) else { return };
        // There may be one chunk more than there are jobs, so that a job need not wait while its last rows are passed on.
        if self.undelivered_chunks > self.connected_jobs() {
            return;
        }
        let chunk = self.start_chunk(Some(after.clone()));
        if let Some(job) = self.by_number.get_mut(&number)
            && let JobState::Idle(reply) = std::mem::replace(&mut job.state, JobState::Reading(chunk.events.clone()))
        {
            // If the job has ended, the chunk stays unfinished, and `deliver` reports that.
            let _ = reply.send(chunk);
        }
    }

    fn start_chunk(&mut self, after: Option<KeyBound>) -> Chunk<L> {
        let (events, receiver) = mpsc::unbounded_channel();
        // The send fails only if the read has ended.
        let _ = self.started_chunks.send(StartedChunk { events: receiver, began_at: Instant::now() });
        self.next_chunk = NextChunk::Unknown;
        self.undelivered_chunks += 1;
        let max_rows = self.read.max_chunk_rows;
        let Some(bytes_per_row) = self.bytes_per_row.filter(|_| self.by_number.len() > 1) else {
            // A single job gains nothing from reading ahead, so only one batch may wait.
            return Chunk { after, rows: max_rows, events, buffer_bytes: 1 };
        };
        // A job whose chunk does not fit its buffer has to wait for the earlier chunks, so wide rows get shorter chunks.
        let buffer_bytes = self.read.buffer_bytes.clamp(MIN_BUFFER_BYTES, MAX_BUFFER_BYTES);
        let rows = (buffer_bytes / 4 * 3 / bytes_per_row.max(1)).clamp(1, max_rows as usize);
        Chunk { after, rows: rows as u32, events, buffer_bytes: buffer_bytes as u32 }
    }

    /// Adds a job if a chunk waits for one. The table's first chunk must have been passed on, because it shows how wide
    /// the rows are and whether the rate limit leaves room for another job.
    fn add_job_if_useful(&mut self) {
        let is_useful = self.may_add_jobs
            && self.has_early_bounds
            && self.bytes_per_row.is_some()
            && matches!(self.next_chunk, NextChunk::After(_))
            && self.by_number.contains_key(&0)
            && self.by_number.values().all(|job| matches!(job.state, JobState::Reading(_)))
            && !self.read.settings.throttle.as_ref().is_some_and(|throttle| throttle.is_limiting());
        if is_useful && let Some(permit) = self.read.connections.try_acquire_spare() {
            self.last_number += 1;
            let job = CopyJob::new(&self.read.settings, self.last_number, self.messages.clone());
            let task = Job::spawn_reader((self.read.copy)(job));
            let running = RunningJob { task, state: JobState::Connecting, spare_connection: Some(permit) };
            self.by_number.insert(self.last_number, running);
        }
    }
}
