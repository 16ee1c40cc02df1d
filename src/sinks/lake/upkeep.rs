//! Compaction and expiry, in the background. Neither changes a table's rows, so either may be abandoned.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::lake_table::{LakeTable, Lane, Phase};
use super::{Lake, Tables};
use crate::changelog::TableId;
use crate::error::Result;
use crate::host::Job;
use crate::sinks::CatchUp;
use crate::table::format::{Bucket, DataFile, Entry};
use crate::table::{Layout, Tree, compact};
use crate::units::MIB;

const MEMORY_PER_COMPACTION: usize = 256 * MIB;
const EXPIRE_BUSY_EVERY: Duration = Duration::from_secs(60);
const EXPIRE_IDLE_EVERY: Duration = Duration::from_secs(3600);

/// A bucket of a staged lane, or of the committed table.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Target {
    table: TableId,
    lane: Option<Lane>,
    bucket: Bucket,
}

enum Done {
    Compaction { target: Target, epoch: uuid::Uuid, entries: Result<Vec<Entry>> },
    Expiry(Result<()>),
}

pub struct Upkeep {
    lake: Arc<Lake>,
    running: FuturesUnordered<BoxFuture<'static, Done>>,
    done: Vec<Done>,
    compacting: HashSet<Target>,
    most_compactions: usize,
    expiring: bool,
}

impl Upkeep {
    pub fn new(lake: &Arc<Lake>) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            lake: lake.clone(),
            running: FuturesUnordered::new(),
            done: Vec::new(),
            compacting: HashSet::new(),
            most_compactions: (lake.memory / MEMORY_PER_COMPACTION).clamp(1, cores),
            expiring: false,
        }
    }

    pub async fn wait(&mut self) {
        match self.running.next().await {
            Some(done) => self.done.push(done),
            None => std::future::pending().await,
        }
    }

    pub async fn tend(&mut self, tables: &mut Tables) -> Result<()> {
        while let Some(done) = self.done.pop() {
            match done {
                Done::Compaction { target, epoch, entries } => {
                    self.compacting.remove(&target);
                    if let Some(table) = tables.get_mut(&target.table) {
                        take_in(table, target.lane, epoch, entries).await?;
                    }
                }
                Done::Expiry(result) => {
                    self.expiring = false;
                    result?;
                }
            }
        }
        tables
            .values_mut()
            .filter(|table| table.may_need_compaction)
            .try_for_each(|table| self.start_compactions(table))
    }

    pub async fn catch_up(&mut self, tables: &mut Tables, until: CatchUp) -> Result<()> {
        self.tend(tables).await?;
        if !self.expiring {
            self.start_expiry(tables).await?;
        }
        while !self.running.is_empty() && (until == CatchUp::Fully || tables.values().any(is_clogged)) {
            self.wait().await;
            self.tend(tables).await?;
        }
        Ok(())
    }

    fn start_compactions(&mut self, table: &mut LakeTable) -> Result<()> {
        for (lane, layout, tree) in trees(table) {
            for (bucket, files) in tree.buckets() {
                if self.compacting.len() >= self.most_compactions {
                    return Ok(());
                }
                let target = Target { table: table.folder.id.clone(), lane, bucket };
                if self.compacting.contains(&target) {
                    continue;
                }
                let Some(picked) = compact::pick(layout, bucket, files)? else { continue };
                let picked = if lane.is_some() { picked.keeping_deletes() } else { picked };
                let job = Job::spawn(picked.run(layout.clone(), self.lake.row_group_bytes()));
                let epoch = table.epoch;
                self.compacting.insert(target.clone());
                self.running.push(job.map(move |entries| Done::Compaction { target, epoch, entries }).boxed());
            }
        }
        table.may_need_compaction = false;
        Ok(())
    }

    async fn start_expiry(&mut self, tables: &mut Tables) -> Result<()> {
        let now = self.lake.host.now();
        let mut due = Vec::new();
        for table in tables.values_mut() {
            let Some(layout) = table.committed.clone().filter(|layout| !layout.options.write_only) else { continue };
            let every = match table.expired.1 == table.held {
                true => EXPIRE_IDLE_EVERY,
                false if layout.options.snapshots_retained_max < i64::MAX => Duration::ZERO,
                false => EXPIRE_BUSY_EVERY.min(layout.options.snapshot_time_retained),
            };
            if now.since(table.expired.0) < every {
                continue;
            }
            table.expired = (now, table.held);
            if table.phase == Phase::Dropped && !table.folder.has_live_tags().await? {
                table.folder.remove().await?;
                (table.phase, table.committed, table.writing) = (Phase::Released, None, None);
                (table.version, table.held) = Default::default();
            } else {
                due.push(layout);
            }
        }
        if !due.is_empty() {
            self.expiring = true;
            self.running.push(Job::spawn(expire_all(due)).map(Done::Expiry).boxed());
        }
        Ok(())
    }
}

async fn expire_all(tables: Vec<Arc<Layout>>) -> Result<()> {
    for layout in tables {
        // Old files that stay cost only space, which is no reason to stop the pipeline.
        if let Err(error) = layout.expire().await {
            tracing::warn!("cannot expire old snapshots of {}: {error}", layout.folder.id);
        }
    }
    Ok(())
}

/// The trees of a table that compaction looks after.
fn trees(table: &LakeTable) -> Vec<(Option<Lane>, &Arc<Layout>, &Tree)> {
    match (table.phase, &table.writing, &table.committed) {
        // Without a key, compaction is part of each checkpoint.
        (_, Some(layout), _) if !layout.has_key() => Vec::new(),
        (Phase::Copying, Some(layout), _) => {
            vec![(Some(Lane::Copied), layout, &table.copied.files), (Some(Lane::Logged), layout, &table.logged.files)]
        }
        (Phase::Live, _, Some(layout)) if !table.replaces => vec![(None, layout, &table.version.tree)],
        _ => Vec::new(),
    }
}

fn is_clogged(table: &LakeTable) -> bool {
    trees(table).into_iter().any(|(_, layout, tree)| {
        let options = &layout.options;
        !options.write_only && tree.buckets().any(|(_, files)| compact::run_count(files) > options.stop_trigger())
    })
}

async fn take_in(
    table: &mut LakeTable,
    lane: Option<Lane>,
    epoch: uuid::Uuid,
    entries: Result<Vec<Entry>>,
) -> Result<()> {
    table.may_need_compaction = true;
    if table.epoch != epoch {
        table.obsolete_files.extend(written_and_replaced(&entries.unwrap_or_default()).0);
        return Ok(());
    }
    let entries = entries?;
    let (written, replaced) = written_and_replaced(&entries);
    if let Some(lane) = lane {
        table.lane(lane).files.apply(entries);
        table.obsolete_files.extend(replaced);
    } else if let Some(layout) = &table.committed
        && !table.version.commit_compaction(layout, &table.lake.commit_user, &entries).await?
    {
        table.obsolete_files.extend(written);
    }
    Ok(())
}

/// Files that only change their level are in neither list.
fn written_and_replaced(entries: &[Entry]) -> (Vec<Arc<DataFile>>, Vec<Arc<DataFile>>) {
    let (mut added, mut deleted) = (Vec::new(), Vec::<Arc<DataFile>>::new());
    for entry in entries {
        match entry {
            Entry::Delete(file) => deleted.push(file.clone()),
            Entry::Add(file) => match deleted.iter().position(|old| old.name == file.name) {
                Some(moved) => drop(deleted.swap_remove(moved)),
                None => added.push(file.clone()),
            },
        }
    }
    (added, deleted)
}
