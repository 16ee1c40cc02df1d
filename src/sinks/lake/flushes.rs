//! Turns buffers into files in the background, and holds all tables' buffers to one budget.

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::lake_table::{Lane, Phase};
use super::{Lake, Tables};
use crate::changelog::TableId;
use crate::error::Result;
use crate::host::Job;
use crate::table::Tree;
use crate::table::format::DataFile;
use crate::table::write::Earlier;

/// Enough to hide an object store's latency when many small tables flush.
const MOST_AT_ONCE: usize = 8;

pub struct Flushes {
    lake: Arc<Lake>,
    running: FuturesUnordered<BoxFuture<'static, Flushed>>,
    running_bytes: usize,
}

struct Flushed {
    table: TableId,
    lane: Lane,
    epoch: uuid::Uuid,
    bytes: usize,
    files: Result<Vec<Arc<DataFile>>>,
}

/// Every buffer that holds rows, with its size.
fn filled(tables: &Tables) -> impl Iterator<Item = (usize, &TableId, Lane)> {
    let buffers = tables.iter().flat_map(|(id, table)| {
        [(table.logged.buffer.memory(), id, Lane::Logged), (table.copied.buffer.memory(), id, Lane::Copied)]
    });
    buffers.filter(|(bytes, ..)| *bytes > 0)
}

impl Flushes {
    pub fn new(lake: &Arc<Lake>) -> Self {
        Self { lake: lake.clone(), running: FuturesUnordered::new(), running_bytes: 0 }
    }

    /// A flush starts at two thirds of the budget, and the rest fills while it runs. Larger runs need less compaction.
    pub async fn stay_in_budget(&mut self, tables: &mut Tables, budget: usize) -> Result<()> {
        loop {
            let waiting: usize = filled(tables).map(|(bytes, ..)| bytes).sum();
            if waiting + self.running_bytes > budget && !self.running.is_empty() {
                self.finish_one(tables).await?;
            } else if waiting > budget / 3 * 2
                && let Some((_, id, lane)) = filled(tables).max_by_key(|(bytes, ..)| *bytes)
            {
                self.start(id.clone(), lane, tables).await?;
            } else {
                return Ok(());
            }
        }
    }

    pub async fn flush_all(&mut self, tables: &mut Tables) -> Result<()> {
        for (id, lane) in Vec::from_iter(filled(tables).map(|(_, id, lane)| (id.clone(), lane))) {
            self.start(id, lane, tables).await?;
        }
        self.finish_all(tables).await
    }

    pub async fn flush_table(&mut self, tables: &mut Tables, id: &TableId) -> Result<()> {
        for lane in [Lane::Copied, Lane::Logged] {
            self.start(id.clone(), lane, tables).await?;
        }
        self.finish_all(tables).await
    }

    async fn start(&mut self, id: TableId, lane: Lane, tables: &mut Tables) -> Result<()> {
        // Absent values are looked up in files, so all earlier rows have to be in one.
        let looks_back = tables.get_mut(&id).is_some_and(|table| table.lane(lane).buffer.has_absent_values());
        while self.running.len() >= if looks_back { 1 } else { MOST_AT_ONCE } {
            self.finish_one(tables).await?;
        }
        let Some(table) = tables.get_mut(&id) else { return Ok(()) };
        let buffer = std::mem::take(&mut table.lane(lane).buffer);
        if buffer.is_empty() {
            return Ok(());
        }
        let (bytes, epoch) = (buffer.memory(), table.epoch);
        let files = if looks_back { table.flushed() } else { Tree::default() };
        let earlier = Earlier { files, may_lack_rows: table.phase == Phase::Copying };
        let job = Job::spawn(buffer.flush(table.layout()?, earlier, self.lake.row_group_bytes()));
        self.running.push(job.map(move |files| Flushed { table: id, lane, epoch, bytes, files }).boxed());
        self.running_bytes += bytes;
        Ok(())
    }

    async fn finish_all(&mut self, tables: &mut Tables) -> Result<()> {
        while !self.running.is_empty() {
            self.finish_one(tables).await?;
        }
        Ok(())
    }

    async fn finish_one(&mut self, tables: &mut Tables) -> Result<()> {
        let Some(flushed) = self.running.next().await else { return Ok(()) };
        self.running_bytes -= flushed.bytes;
        let Some(table) = tables.get_mut(&flushed.table) else { return Ok(()) };
        if table.epoch == flushed.epoch {
            table.lane(flushed.lane).files.add(flushed.files?);
            table.may_need_compaction |= table.phase == Phase::Copying;
        } else {
            table.obsolete_files.extend(flushed.files.unwrap_or_default());
        }
        Ok(())
    }
}
