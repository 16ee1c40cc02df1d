//! Runs the copies of a few tables at a time, each on its own connection and thread.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::copy::Chunks;
use super::{Log, Tables};
use crate::changelog::{Change, TableId};
use crate::connector::masks::Masks;
use crate::connector::{Bound, Defaults};
use crate::environment::Job;
use crate::error::{Error, Kind, Result};
use crate::settings::{Block, Keys};
use crate::sources::rows::{DecodedRows, Rows};
use crate::units::parse_count;

const ATTEMPTS: u32 = 4;
/// A chunk is halved after each interruption, at most this often, so that it can end between two of them.
const MOST_HALVINGS: u32 = 8;

pub(super) struct Note<L: Log> {
    table: TableId,
    generation: u64,
    job_began: Instant,
    pub news: News<L>,
}

pub(super) enum News<L: Log> {
    Rows(DecodedRows),
    Progress(Chunks),
    /// Asks that the log stand still until the snapshot is known.
    Snapshot {
        paused: oneshot::Sender<()>,
        taken: oneshot::Receiver<L::Snapshot>,
    },
    /// The job has met a row that only this shape holds, and has ended.
    Outgrown(L::Shape),
    /// The job has given its chunk up for this reason, and has ended.
    Abandoned(&'static str),
    Failed(Error),
}

struct Sender<L: Log> {
    table: TableId,
    generation: u64,
    job_began: Instant,
    notes: mpsc::Sender<Note<L>>,
}

fn ended<T>(_: T) -> Error {
    Error::internal("the source has ended")
}

impl<L: Log> Sender<L> {
    fn note(&self, news: News<L>) -> Note<L> {
        Note { table: self.table.clone(), generation: self.generation, job_began: self.job_began, news }
    }

    async fn send(&self, news: News<L>) -> Result<()> {
        self.notes.send(self.note(news)).await.map_err(ended)
    }
}

pub const COPY_KEYS: Keys = Keys(include_str!("copy_keys.txt"));

/// How hard the copies may work the server.
#[derive(Clone, Copy)]
pub struct CopyLimits {
    chunk_rows: u32,
    pub connections: usize,
    rate: Option<u32>,
}

impl CopyLimits {
    pub fn parse(block: &mut Block, defaults: Defaults) -> Result<Self> {
        let chunk_rows = COPY_KEYS.read(block, "scan.incremental.snapshot.chunk.size", |text| parse_count(text, 1))?;
        Ok(Self {
            // Under a limit, the waiting is done between statements.
            chunk_rows: chunk_rows.min(defaults.copy_rate.unwrap_or(u32::MAX)),
            connections: defaults.copy_connections,
            rate: defaults.copy_rate,
        })
    }

    pub(super) fn throttle(&self) -> Option<Arc<Throttle>> {
        self.rate.map(|rate| Arc::new(Throttle { rate, free: Mutex::new(Instant::now()) }))
    }
}

/// Holds all copies together to a number of rows a second.
pub(super) struct Throttle {
    rate: u32,
    /// When the rows so far are paid for.
    free: Mutex<Instant>,
}

impl Throttle {
    fn spend(&self, rows: usize) -> Instant {
        let mut free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        let cost = Duration::from_secs(rows as u64) / self.rate;
        // The time that reading these rows took counts, but a pause before that earns no burst.
        *free = (*free + cost).max(Instant::now());
        *free
    }
}

pub struct CopyJob<L: Log> {
    pub table: TableId,
    /// The rows up to this key are copied.
    pub after: Option<Bound>,
    pub chunk_rows: u32,
    /// If only some chunks are wanted: the keys after which the further ones start.
    pub(super) further: Option<VecDeque<Bound>>,
    pub rows: Rows,
    /// The columns that the server must not be asked for. The rows hold NULL in them.
    pub excluded: BTreeSet<String>,
    pub masks: Masks,
    /// How many copies of this table have been given up since it was last whole.
    pub restarts: u32,
    sender: Sender<L>,
    throttle: Option<Arc<Throttle>>,
    /// Rows that `send_rows` has taken, and the time from which the throttle lets them pass.
    unsent: Option<(DecodedRows, Option<Instant>)>,
}

impl<L: Log> CopyJob<L> {
    /// One that is part of no pipeline, with the channel that it sends to.
    pub(super) fn apart(
        table: &TableId,
        rows: Rows,
        masks: Masks,
        chunk_rows: u32,
        throttle: Option<Arc<Throttle>>,
    ) -> (Self, mpsc::Receiver<Note<L>>) {
        let (notes, received) = mpsc::channel(1);
        let (sender, table) =
            (Sender { table: table.clone(), generation: 0, job_began: Instant::now(), notes }, table.clone());
        let (excluded, after, further) = (masks.excluded(&table), None, None);
        let job = Self {
            table,
            after,
            chunk_rows,
            further,
            rows,
            excluded,
            masks,
            restarts: 0,
            sender,
            throttle,
            unsent: None,
        };
        (job, received)
    }

    /// Cancelling this loses no rows: the next call sends them.
    pub async fn send_rows(&mut self) -> Result<()> {
        self.send_unsent().await?;
        let Some(rows) = self.rows.finish()? else { return Ok(()) };
        let due = self.throttle.as_ref().map(|throttle| throttle.spend(rows.batch.rows()));
        self.unsent = Some((rows, due));
        self.send_unsent().await
    }

    async fn send_unsent(&mut self) -> Result<()> {
        let Some(&(_, due)) = self.unsent.as_ref() else { return Ok(()) };
        if let Some(due) = due {
            tokio::time::sleep_until(due).await;
        }
        let place = self.sender.notes.reserve().await.map_err(ended)?;
        if let Some((rows, _)) = self.unsent.take() {
            place.send(self.sender.note(News::Rows(rows)));
        }
        Ok(())
    }

    /// Ends the chunk that reaches up to `upper`, or to the table's end. Returns whether another follows.
    pub async fn end_chunk(&mut self, upper: Option<Bound>) -> Result<bool> {
        if upper.is_some() && upper == self.after {
            return Err(Error::internal("the server's chunk bounds do not advance"));
        }
        self.send_rows().await?;
        self.after = self.further.as_mut().map_or(upper, VecDeque::pop_front);
        let chunks = if self.after.is_some() { Chunks::After(self.after.clone()) } else { Chunks::Done };
        self.sender.send(News::Progress(chunks)).await?;
        Ok(self.after.is_some())
    }

    /// Asks for a new job in a larger shape, from the end of the last chunk.
    pub async fn outgrow(self, shape: L::Shape) -> Result<()> {
        self.sender.send(News::Outgrown(shape)).await
    }

    /// Has a new job read the chunk again, which in one snapshot is the whole table. This does not count as a failure.
    pub async fn abandon(self, reason: &'static str) -> Result<()> {
        self.sender.send(News::Abandoned(reason)).await
    }

    /// For a table without a key. `take` runs once all of the log that has been read is visible, and no more of it is
    /// read until its result is known.
    pub async fn take_snapshot(&mut self, take: impl Future<Output = Result<L::Snapshot>>) -> Result<()> {
        let ((paused, is_paused), (tell, taken)) = (oneshot::channel(), oneshot::channel());
        self.sender.send(News::Snapshot { paused, taken }).await?;
        is_paused.await.map_err(ended)?;
        tell.send(take.await?).map_err(ended)
    }
}

pub(super) struct Copier<L: Log> {
    running: BTreeMap<TableId, (u64, Job<()>)>,
    limits: CopyLimits,
    throttle: Option<Arc<Throttle>>,
    sender: mpsc::Sender<Note<L>>,
    pub notes: mpsc::Receiver<Note<L>>,
}

impl<L: Log> Copier<L> {
    pub fn new(limits: CopyLimits) -> Self {
        let (sender, notes) = mpsc::channel(1);
        Self { running: BTreeMap::new(), limits, throttle: limits.throttle(), sender, notes }
    }

    /// Stops the jobs of copies that are done or replaced, and starts waiting ones.
    pub fn schedule(&mut self, log: &L, tables: &Tables<L>) {
        self.running.retain(|id, (generation, _)| {
            let copy = tables.copies.get(id);
            copy.is_some_and(|copy| copy.generation == *generation && matches!(copy.chunks, Chunks::After(_)))
        });
        for (table, copy) in &tables.copies {
            let (Chunks::After(after), Some(followed)) = (&copy.chunks, tables.get(table)) else { continue };
            if self.running.len() >= self.limits.connections
                || self.running.contains_key(table)
                || copy.deferred.is_some()
            {
                continue;
            }
            let sender = || Sender {
                table: table.clone(),
                generation: copy.generation,
                job_began: Instant::now(),
                notes: self.sender.clone(),
            };
            let job = CopyJob {
                table: table.clone(),
                after: after.clone(),
                chunk_rows: (self.limits.chunk_rows >> copy.interruptions.min(MOST_HALVINGS)).max(1),
                further: None,
                rows: Rows::new(table, &followed.rows.schema),
                excluded: followed.excluded.clone(),
                masks: tables.masks().clone(),
                restarts: copy.restarts,
                sender: sender(),
                throttle: self.throttle.clone(),
                unsent: None,
            };
            let (copying, sender) = (log.copy(followed.shape.clone(), job), sender());
            let job = Job::spawn(async move {
                let Err(error) = Job::spawn_reader(copying).await else { return Ok(()) };
                sender.send(News::Failed(error)).await
            });
            self.running.insert(table.clone(), (copy.generation, job));
        }
    }
}

impl<L: Log> Note<L> {
    pub async fn apply(self, log: &mut L, tables: &mut Tables<L>) -> Result<()> {
        let Self { table, generation, job_began, news } = self;
        let Some(copy) = tables.copies.get_mut(&table).filter(|copy| copy.generation == generation) else {
            return Ok(());
        };
        tables.backoff.note_reading(&table, job_began);
        match news {
            News::Rows(rows) => tables.send_decoded(&table, rows, true).await?,
            News::Progress(chunks) => {
                (copy.chunks, copy.failures) = (chunks, 0);
                if copy.chunks == Chunks::Done {
                    tables.copies_changed = true;
                    tables.send(&table, Change::CopiedAll).await?;
                } else {
                    tables.announce(&table, Change::CopiedChunk).await?;
                }
            }
            News::Snapshot { paused, taken } => {
                log.wait_until_all_is_visible().await?;
                // A job that fails meanwhile says so in its next note.
                if paused.send(()).is_ok() {
                    copy.snapshot = taken.await.ok();
                }
            }
            News::Outgrown(shape) => tables.grow(&table, shape).await?,
            News::Abandoned(reason) if copy.exact => log.copy_again(tables, &table, reason).await?,
            News::Abandoned(_) => {
                copy.interruptions += 1;
                tables.renew_job(&table);
            }
            News::Failed(error) => retry(&table, generation, error, log, tables).await?,
        }
        Ok(())
    }
}

/// DDL can fail a query and leave the table as it was: a rebuild, or a rename there and back.
async fn retry<L: Log>(id: &TableId, generation: u64, error: Error, log: &mut L, tables: &mut Tables<L>) -> Result<()> {
    if error.kind() == Kind::Data {
        log.review_table(id, tables).await?;
    }
    let Some(copy) = tables.copies.get(id).filter(|copy| copy.generation == generation) else { return Ok(()) };
    let failures = copy.failures + 1;
    if error.kind() != Kind::Data || failures == ATTEMPTS {
        return Err(error.within(format!("cannot copy {id}")));
    }
    if copy.exact {
        log.copy_again(tables, id, &error.to_string()).await?;
    }
    tables.renew_job(id);
    if let Some(copy) = tables.copies.get_mut(id) {
        copy.failures = failures;
    }
    Ok(())
}
