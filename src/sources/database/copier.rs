//! Runs the copies of a few tables at a time, each on its own connection and thread.

use std::collections::BTreeMap;

use tokio::sync::mpsc;

use super::tables::Chunks;
use super::{Log, Tables};
use crate::changelog::{Change, ChangeBatch, TableId};
use crate::error::{Error, Kind, Result};
use crate::host::Job;
use crate::sources::rows::Rows;

const ATTEMPTS: u32 = 4;

/// A key as the server spells it, part by part. Only the server compares these.
pub type Bound = Vec<String>;

pub(super) struct Note {
    table: TableId,
    generation: u64,
    news: News,
}

enum News {
    Rows(ChangeBatch),
    Progress(Chunks),
    Failed(Error),
}

#[derive(Clone)]
struct Sender {
    table: TableId,
    generation: u64,
    notes: mpsc::Sender<Note>,
}

impl Sender {
    async fn send(&self, news: News) -> Result<()> {
        let note = Note { table: self.table.clone(), generation: self.generation, news };
        self.notes.send(note).await.map_err(|_| Error::internal("the source has ended"))
    }
}

pub struct CopyJob {
    pub table: TableId,
    /// The rows up to this key are copied.
    pub after: Option<Bound>,
    pub rows: Rows,
    sender: Sender,
}

impl CopyJob {
    pub async fn send_rows(&mut self) -> Result<()> {
        match self.rows.builder.finish()? {
            Some(batch) => self.sender.send(News::Rows(batch)).await,
            None => Ok(()),
        }
    }

    /// Ends the chunk that reaches up to `upper`, or to the table's end. Returns whether another follows.
    pub async fn end_chunk(&mut self, upper: Option<Bound>) -> Result<bool> {
        if upper.is_some() && upper == self.after {
            return Err(Error::internal("the server's chunk bounds do not advance"));
        }
        self.send_rows().await?;
        self.after = upper;
        let chunks = if self.after.is_some() { Chunks::After(self.after.clone()) } else { Chunks::Done };
        self.sender.send(News::Progress(chunks)).await?;
        Ok(self.after.is_some())
    }
}

pub(super) struct Copier {
    running: BTreeMap<TableId, (u64, Job<()>)>,
    connections: usize,
    sender: mpsc::Sender<Note>,
    pub notes: mpsc::Receiver<Note>,
}

impl Copier {
    pub fn new(connections: usize) -> Self {
        let (sender, notes) = mpsc::channel(1);
        Self { running: BTreeMap::new(), connections, sender, notes }
    }

    /// Stops the jobs of copies that are done or replaced, and starts waiting ones.
    pub fn schedule<L: Log>(&mut self, log: &L, tables: &mut Tables<L>) {
        self.running.retain(|id, (generation, _)| {
            tables.copies.get(id).is_some_and(|copy| copy.generation == *generation && copy.chunks != Chunks::Done)
        });
        let waiting = tables.copies.iter().filter_map(|(id, copy)| match &copy.chunks {
            Chunks::After(after) if !self.running.contains_key(id) => {
                Some((id.clone(), copy.generation, after.clone()))
            }
            _ => None,
        });
        let gauges = tables.gauges.clone();
        for (table, generation, after) in Vec::from_iter(waiting.take(self.connections - self.running.len())) {
            let Some(followed) = tables.get_mut(&table) else { continue };
            let sender = Sender { table: table.clone(), generation, notes: self.sender.clone() };
            let rows = Rows::new(&table, &followed.rows.schema, &gauges);
            let copying =
                log.copy(followed.shape.clone(), CopyJob { table: table.clone(), after, rows, sender: sender.clone() });
            let job = Job::spawn(async move {
                let Err(error) = Job::spawn_reader(copying).await else { return Ok(()) };
                sender.send(News::Failed(error)).await
            });
            self.running.insert(table, (generation, job));
        }
    }
}

impl Note {
    pub async fn apply<L: Log>(self, log: &mut L, tables: &mut Tables<L>) -> Result<()> {
        let Self { table, generation, news } = self;
        let Some(copy) = tables.copies.get_mut(&table).filter(|copy| copy.generation == generation) else {
            return Ok(());
        };
        match news {
            News::Rows(batch) => tables.outlet.change(&table, Change::CopiedRows(batch)).await?,
            News::Progress(chunks) => {
                tables.copies_changed |= chunks == Chunks::Done;
                (copy.chunks, copy.failures) = (chunks, 0);
            }
            News::Failed(error) => {
                if error.kind() == Kind::Data {
                    log.review_table(&table, tables).await?;
                }
                let Some(copy) = tables.copies.get_mut(&table).filter(|copy| copy.generation == generation) else {
                    return Ok(());
                };
                // DDL can fail a query and leave the table as it was: a rebuild, or a rename there and back.
                copy.failures += 1;
                if error.kind() != Kind::Data || copy.failures == ATTEMPTS {
                    return Err(error.within(format!("cannot copy {table}")));
                }
                tables.generations += 1;
                (copy.generation, tables.copies_changed) = (tables.generations, true);
            }
        }
        Ok(())
    }
}
