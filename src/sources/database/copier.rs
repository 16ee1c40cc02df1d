//! Runs the copies of a few tables at a time, within the limit on connections, and handles their messages.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::copies::ChunkProgress;
use super::copy_job::{JobEvent, JobId, JobMessage, JobSettings};
use super::table_read::TableRead;
use super::{LogReader, Tables};
use crate::changelog::{Change, TableId};
use crate::connector::{ConnectionWaiter, ConnectorDefaults, CopyConnections, CopyStage, SetAside};
use crate::environment::Job;
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::settings::{Block, KeySet};
use crate::units::parse_count;

/// How many times a chunk is tried before its table fails.
const MAX_CHUNK_ATTEMPTS: u32 = 4;
/// How many times a chunk is tried if the copy's connection fails. The pauses between attempts double, and add up to
/// about a minute. A failed table loses the chunks that were already copied, so a brief shortage of connections must
/// not make it fail.
const MAX_CONNECTION_ATTEMPTS: u32 = 8;
const FIRST_CONNECTION_PAUSE: Duration = Duration::from_millis(500);
/// The chunk size is halved after each interruption, at most this many times, so that a chunk can finish between two
/// interruptions.
const MAX_CHUNK_HALVINGS: u32 = 8;
/// A job that waits for a lock keeps its connection for at least this long, which is enough to find the lock's holder.
const MIN_BLOCKED_TIME: Duration = Duration::from_secs(2);
/// The rows that wait for earlier chunks may take the memory budget divided by this.
const READ_AHEAD_DIVISOR: usize = 16;

pub const COPY_KEYS: KeySet = KeySet(include_str!("copy_keys.txt"));

/// Limits on the load that copies put on the server.
#[derive(Clone, Copy)]
pub struct CopyLimits {
    chunk_rows: u32,
    pub connections: usize,
    rate: Option<u32>,
}

impl CopyLimits {
    pub fn parse(block: &mut Block, defaults: ConnectorDefaults) -> Result<Self> {
        let chunk_rows = COPY_KEYS.read(block, "scan.incremental.snapshot.chunk.size", |text| parse_count(text, 1))?;
        Ok(Self {
            // With a rate limit, a chunk holds at most one second's worth of rows, so that the job waits between
            // queries and not during them.
            chunk_rows: chunk_rows.min(defaults.copy_rate.unwrap_or(u32::MAX)),
            connections: defaults.copy_connections,
            rate: defaults.copy_rate,
        })
    }

    pub(super) fn throttle(&self) -> Option<Arc<Throttle>> {
        self.rate.map(|rate| {
            Arc::new(Throttle { rate, next_allowed_at: Mutex::new(Instant::now()), is_limiting: false.into() })
        })
    }
}

/// Limits the rows per second of all copies together.
pub(super) struct Throttle {
    rate: u32,
    /// The earliest time at which the rate limit allows all rows counted so far to have been sent.
    next_allowed_at: Mutex<Instant>,
    is_limiting: AtomicBool,
}

impl Throttle {
    /// Counts rows that have been read, and returns when they may be sent.
    pub fn reserve_rows(&self, rows: usize) -> Instant {
        let mut free = self.next_allowed_at.lock().unwrap_or_else(PoisonError::into_inner);
        let cost = Duration::from_secs(rows as u64) / self.rate;
        // The time spent reading these rows counts towards the wait. Idle time before that does not allow a burst.
        let now = Instant::now();
        *free = (*free + cost).max(now);
        self.is_limiting.store(*free > now, Relaxed);
        *free
    }

    /// Whether the latest rows had to wait, so that another connection would not make a copy faster.
    pub fn is_limiting(&self) -> bool {
        self.is_limiting.load(Relaxed)
    }
}

pub(super) struct Copier<L: LogReader> {
    running: BTreeMap<TableId, (JobId, Job<()>)>,
    limits: CopyLimits,
    connections: CopyConnections,
    /// Exists while a copy is queued, so that the running copies take no additional connections.
    queue_waiter: Option<ConnectionWaiter>,
    /// How much of one chunk may wait for the table's earlier chunks.
    buffer_bytes: usize,
    throttle: Option<Arc<Throttle>>,
    sender: mpsc::Sender<JobMessage<L>>,
    pub messages: mpsc::Receiver<JobMessage<L>>,
}

impl<L: LogReader> Copier<L> {
    /// `memory` is the budget of the whole process.
    pub fn new(limits: CopyLimits, memory: usize) -> Self {
        let (sender, messages) = mpsc::channel(1);
        Self {
            running: BTreeMap::new(),
            limits,
            connections: CopyConnections::new(limits.connections),
            queue_waiter: None,
            buffer_bytes: memory / READ_AHEAD_DIVISOR / limits.connections,
            throttle: limits.throttle(),
            sender,
            messages,
        }
    }

    /// Stops the jobs of copies that are done or replaced, and starts jobs for the copies that wait for a connection.
    pub fn schedule(&mut self, log: &L, tables: &Tables<L>) {
        self.running.retain(|id, (JobId { generation, .. }, _)| {
            let copy = tables.copies.by_table.get(id);
            copy.is_some_and(|copy| copy.generation == *generation && matches!(copy.chunks, ChunkProgress::After(_)))
        });
        // Tables that were locked at their last attempt go to the end of the queue. Among them, the table whose job was
        // replaced longest ago goes first.
        let mut queue = Vec::from_iter(&tables.copies.by_table);
        queue.sort_by_cached_key(|(table, copy)| tables.metrics.waits.is_blocked(table).then_some(copy.generation));
        let mut has_queue = false;
        for (table, copy) in queue {
            let (ChunkProgress::After(after), Some(followed)) = (&copy.chunks, tables.get(table)) else { continue };
            let awaits_log = copy.partial.as_ref().is_some_and(|partial| partial.starts_at.is_some());
            if self.running.contains_key(table) || copy.deferred_reason.is_some() || awaits_log {
                continue;
            } else if self.running.len() >= self.limits.connections {
                has_queue = true;
                break;
            }
            let settings = JobSettings {
                table: table.clone(),
                schema: followed.rows.schema.clone(),
                excluded_columns: followed.excluded_columns.clone(),
                masks: tables.masks().clone(),
                restarts: copy.restarts,
                snapshot_progress: (tables.can_resume_snapshot_copies && followed.rows.schema.key.is_empty())
                    .then(|| copy.snapshot_progress.clone().unwrap_or_default()),
                ranges: copy.partial.as_ref().map(|partial| partial.ranges.clone()),
                waits: tables.metrics.waits.clone(),
                throttle: self.throttle.clone(),
            };
            let read = TableRead {
                settings,
                copy: log.copy(followed.source_schema.clone()),
                after: after.clone(),
                later_starts: None,
                max_chunk_rows: (self.limits.chunk_rows >> copy.interruptions.min(MAX_CHUNK_HALVINGS)).max(1),
                buffer_bytes: self.buffer_bytes,
                connections: self.connections.clone(),
            };
            let id = JobId { table: table.clone(), generation: copy.generation, started_at: Instant::now() };
            let (pause, running_id, sender) = (copy.pause, id.clone(), self.sender.clone());
            let job = Job::spawn(async move {
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
                let _first_connection = read.connections.acquire().await?;
                read.run(id, sender).await
            });
            self.running.insert(table.clone(), (running_id, job));
        }
        self.queue_waiter = has_queue.then(|| self.connections.add_waiter());
        let stages = tables.copies.by_table.iter().map(|(table, copy)| {
            let stage = match copy.chunks {
                _ if self.running.contains_key(table) => CopyStage::Reading,
                _ if copy.deferred_reason.is_some() => CopyStage::Paused,
                ChunkProgress::Done => CopyStage::Finishing,
                ChunkProgress::After(_) | ChunkProgress::NeedsCopy => CopyStage::Queued,
            };
            (table.to_string(), stage)
        });
        tables.metrics.set_copy_stages(stages.collect());
    }

    /// If a copy waits for a connection, stops the jobs that wait for a lock and queues them again.
    pub fn requeue_blocked_jobs(&self, tables: &mut Tables<L>) {
        let copies = tables.copies.by_table.values();
        let ready =
            copies.filter(|copy| matches!(copy.chunks, ChunkProgress::After(_)) && copy.deferred_reason.is_none());
        if ready.count() <= self.limits.connections && !self.connections.has_waiters() {
            return;
        }
        for (table, (id, _)) in &self.running {
            // A new job cannot continue in the snapshot of another.
            let can_be_replaced = tables.copies.snapshot(table).is_none();
            if can_be_replaced && tables.metrics.waits.is_blocked(table) && id.started_at.elapsed() > MIN_BLOCKED_TIME {
                tables.copies.replace_job(table);
            }
        }
    }
}

/// Acts on a job's message, unless the job has been replaced.
pub(super) async fn handle_message<L: LogReader>(
    message: JobMessage<L>,
    log: &mut L,
    tables: &mut Tables<L>,
) -> Result<()> {
    let (job, event) = message;
    let table = &job.table;
    let Some(copy) = tables.copies.by_table.get_mut(table).filter(|copy| copy.generation == job.generation) else {
        return Ok(());
    };
    tables.backoff.record_read_time(table, job.started_at);
    match event {
        JobEvent::Rows(rows, progress) => {
            copy.snapshot_progress = progress;
            tables.send_decoded(table, rows, true).await?;
        }
        JobEvent::DeadLetter(letter) => tables.add_dead_letter(*letter).await?,
        JobEvent::Progress { chunks, next_began_at } => {
            copy.chunks = chunks;
            copy.failures = 0;
            copy.pause = Duration::ZERO;
            if copy.chunks == ChunkProgress::Done {
                tables.copies.needs_planning = true;
                tables.send(table, Change::AllRowsCopied).await?;
            } else {
                let read_ahead = next_began_at.map_or(Duration::ZERO, |time| time.elapsed());
                tables.output.send_change(table, Change::ChunkCopied { read_ahead }).await?;
            }
        }
        JobEvent::TakeSnapshot { paused, taken } => {
            log.wait_until_all_is_visible().await?;
            // If the job fails in the meantime, it reports the failure in its next message.
            if paused.send(()).is_ok() {
                copy.snapshot = taken.await.ok();
            }
            if copy.snapshot.is_some() && copy.snapshot_progress.is_some() {
                tables.output.send_change(table, Change::CopyResumed).await?;
            }
        }
        JobEvent::SchemaGrew { larger, copied_up_to } => {
            if copied_up_to.is_some() {
                copy.chunks = ChunkProgress::After(copied_up_to);
                copy.failures = 0;
                // The rows of later chunks are discarded, so no query has read ahead.
                tables.output.send_change(table, Change::ChunkCopied { read_ahead: Duration::ZERO }).await?;
            }
            tables.extend_schema(table, larger).await?;
        }
        JobEvent::Abandoned(reason) if copy.in_one_snapshot => log.copy_again(tables, table, reason).await?,
        JobEvent::Abandoned(_) => {
            copy.interruptions += 1;
            tables.copies.replace_job(table);
        }
        JobEvent::Failed(error) => retry(&job, error, log, tables).await?,
    }
    Ok(())
}

/// Retries a failed job, or sets its table aside.
///
/// DDL can fail a query and still leave the table as it was, for example if the table is rebuilt, or is renamed and then
/// renamed back. A copy's connection can fail while the log's works, for example if the server has no connection left.
async fn retry<L: LogReader>(job: &JobId, error: Error, log: &mut L, tables: &mut Tables<L>) -> Result<()> {
    let id = &job.table;
    let max_attempts = match error.kind() {
        Kind::Data => log.reconcile_table(id, tables).await.map(|()| MAX_CHUNK_ATTEMPTS)?,
        // If the server itself is gone, this query fails too, and ends the session.
        Kind::Unreachable => log.end_position().await.map(|_| MAX_CONNECTION_ATTEMPTS)?,
        _ => 1,
    };
    // The reconciliation may have dropped the table, or started its copy over.
    let Some(copy) = tables.copies.by_table.get(id).filter(|copy| copy.generation == job.generation) else {
        return Ok(());
    };
    let (failures, error) = (copy.failures + 1, error.with_context(format!("cannot copy {id}")));
    if failures >= max_attempts {
        return tables.put_aside(id, SetAside::failed(&error)).await;
    }
    if copy.in_one_snapshot && !tables.copies.awaits_resumption(id) {
        log.copy_again(tables, id, &error.to_string()).await?;
    }
    tables.copies.replace_job(id);
    let Some(copy) = tables.copies.by_table.get_mut(id) else { return Ok(()) };
    copy.failures = failures;
    if error.kind() == Kind::Unreachable {
        copy.pause = FIRST_CONNECTION_PAUSE * 2u32.pow(failures - 1);
        let pause = humantime::format_duration(copy.pause).to_string();
        InternalEvent::CopyRetrying { table: id.to_string(), error: error.to_string(), pause }.emit();
        tables.metrics.waits.set(id, "a connection for its copy", None);
    }
    Ok(())
}
