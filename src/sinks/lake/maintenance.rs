//! Runs compactions and snapshot expiry in the background. Both can be abandoned at any moment without harm.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::group::is_in_share;
use super::lake_table::{LakeTable, Phase};
use super::schedule::recheck_interval;
use super::uncommitted::RowSource;
use super::views::Publications;
use super::{LakeContext, Tables};
use crate::catalogs::Catalogs;
use crate::changelog::TableId;
use crate::connector::{CatchUp, Role};
use crate::environment::{Job, Millis};
use crate::error::Result;
use crate::storage::{concurrently, concurrently_with_limit};
use crate::table::compact::{self, CompactionMode, CompactionResult};
use crate::table::format::{Bucket, SnapshotId};
use crate::table::views::hudi;
use crate::table::{Layout, Tree, maintenance};

/// The minimum time before a dropped table's files are deleted. Migrations often drop a table and immediately create it
/// again. A process that another one has replaced cannot commit, but nothing stops it from deleting files. Without this
/// delay, it could delete the new table.
const DROP_GRACE: Duration = Duration::from_secs(3600);

/// The bucket that a compaction works on.
#[derive(Clone, PartialEq, Eq, Hash)]
struct CompactionTarget {
    table: TableId,
    /// Which staged rows of a running copy the bucket belongs to, or `None` for a bucket of the committed table.
    source: Option<RowSource>,
    bucket: Bucket,
}

struct FinishedCompaction {
    target: CompactionTarget,
    layout: Arc<Layout>,
    /// The `epoch` of the table's uncommitted changes, and the table's snapshot, when the compaction began. The epoch
    /// changes whenever the uncommitted files are discarded.
    started_from: (uuid::Uuid, Option<SnapshotId>),
    outcome: Result<CompactionResult>,
}

enum FinishedJob {
    Compaction(Box<FinishedCompaction>),
    /// The tables whose expiry has succeeded, each with its [next time](maintenance::next_expiry_time).
    Expiry(Result<Vec<(TableId, Option<Millis>)>>),
}

pub struct BackgroundJobs {
    lake: Arc<LakeContext>,
    running: FuturesUnordered<BoxFuture<'static, FinishedJob>>,
    done: Vec<FinishedJob>,
    /// The running compactions, each with the number of shares that it takes. Each thread counts as several shares, so
    /// that several small compactions can run in place of a large one.
    compacting: HashMap<CompactionTarget, u32>,
    is_expiring: bool,
    /// Whether the run is about to end. No more files will then arrive for a batch of small files.
    is_ending: bool,
}

impl BackgroundJobs {
    pub fn new(lake: &Arc<LakeContext>) -> Self {
        Self {
            lake: lake.clone(),
            running: FuturesUnordered::new(),
            done: Vec::new(),
            compacting: HashMap::new(),
            is_expiring: false,
            is_ending: false,
        }
    }

    #[cfg(test)]
    pub fn is_compacting(&self) -> bool {
        !self.compacting.is_empty()
    }

    #[cfg(test)]
    pub fn is_expiring(&self) -> bool {
        self.is_expiring
    }

    /// Waits until a job has finished. The caller must then call [`advance`](Self::advance). This is cancel safe.
    pub async fn wait(&mut self) {
        match self.running.next().await {
            Some(done) => self.done.push(done),
            None => std::future::pending().await,
        }
    }

    /// Commits the compactions that have ended, and starts the next ones.
    pub async fn advance(&mut self, tables: &mut Tables) -> Result<()> {
        while let Some(Some(done)) = self.running.next().now_or_never() {
            self.done.push(done);
        }
        let mut finished = BTreeMap::<TableId, Vec<FinishedCompaction>>::new();
        while let Some(done) = self.done.pop() {
            match done {
                FinishedJob::Compaction(compacted) => {
                    self.compacting.remove(&compacted.target);
                    finished.entry(compacted.target.table.clone()).or_default().push(*compacted);
                }
                FinishedJob::Expiry(result) => {
                    self.is_expiring = false;
                    for (id, next_expiry) in result? {
                        if let Some(table) = tables.get_mut(&id) {
                            table.schedule.next_expiry = next_expiry;
                        }
                    }
                }
            }
        }
        let commits = tables.iter_mut().filter_map(|(id, table)| Some(apply_compactions(table, finished.remove(id)?)));
        concurrently_with_limit(self.lake.max_concurrent_tables(), commits.collect()).await?;
        tables
            .values_mut()
            .filter(|table| table.schedule.may_need_compaction)
            .try_for_each(|table| self.start_compactions(table))
    }

    /// Runs the maintenance that is due, and waits for as many background jobs as `until` requires. Call this only
    /// right after a checkpoint, when nothing is uncommitted except for running copies.
    pub async fn catch_up(&mut self, tables: &mut Tables, views: &mut Publications, until: CatchUp) -> Result<()> {
        self.is_ending = until == CatchUp::UntilIdle;
        let recheck = recheck_interval(&self.lake, tables.len());
        for table in tables.values_mut().filter(|table| table.visible_phase() == Phase::Live) {
            table.schedule.run_between_checkpoints(&mut table.stored, self.is_ending, recheck).await?;
        }
        self.advance(tables).await?;
        if !self.is_expiring {
            self.start_expiry(tables, views, recheck).await?;
        }
        while !self.running.is_empty() && (until == CatchUp::UntilIdle || tables.values().any(has_too_many_runs)) {
            self.wait().await;
            self.advance(tables).await?;
        }
        Ok(())
    }

    fn start_compactions(&mut self, table: &mut LakeTable) -> Result<()> {
        let (mut unchecked, mut is_full) = (std::mem::take(&mut table.schedule.unchecked_buckets), false);
        let (may_collect, mut is_collecting) = (!self.is_ending && !table.schedule.looks_up_rows, false);
        for (source, layout, tree) in compactable_trees(table) {
            for (bucket, files) in tree.buckets() {
                is_full = self.compacting.values().sum::<u32>() as usize >= self.lake.resources.shares;
                let target = CompactionTarget { table: table.id().clone(), source, bucket: bucket.clone() };
                if is_full {
                    break;
                } else if self.compacting.contains_key(&target) || !is_own(table, source, bucket) {
                    continue;
                }
                let pick = |depth| compact::pick_compaction(layout, bucket, files, depth, &self.lake.resources);
                let stale =
                    if unchecked.remove(bucket) && source.is_none() { pick(CompactionMode::Stale)? } else { None };
                if may_collect
                    && source.is_none()
                    && stale.is_none()
                    && compact::is_collecting_batch(layout, files, &self.lake.resources)
                {
                    is_collecting = true;
                    continue;
                }
                let mode = if source.is_some() { CompactionMode::DueKeepingDeletes } else { CompactionMode::Due };
                let Some(picked) = stale.map_or_else(|| pick(mode), |picked| Ok(Some(picked)))? else { continue };
                self.compacting.insert(target.clone(), picked.shares(layout));
                let job = Job::spawn(picked.run(layout.clone(), self.lake.resources.row_group_bytes));
                let (layout, started_from) = (layout.clone(), (table.uncommitted.epoch, table.stored.version.id()));
                self.running.push(
                    job.map(move |outcome| {
                        FinishedJob::Compaction(Box::new(FinishedCompaction { target, layout, started_from, outcome }))
                    })
                    .boxed(),
                );
            }
        }
        table.schedule.unchecked_buckets = unchecked;
        table.schedule.may_need_compaction = is_full || is_collecting;
        Ok(())
    }

    async fn start_expiry(&mut self, tables: &mut Tables, views: &mut Publications, recheck: Duration) -> Result<()> {
        let mut due = Vec::new();
        for (id, table) in
            tables.iter_mut().filter(|(_, table)| table.phase != Phase::Detached && !table.are_files_in_use())
        {
            if table.rescale.is_active() {
                continue;
            }
            let held = views.held_snapshot(id);
            let recheck = if table.phase == Phase::Dropped { DROP_GRACE } else { recheck };
            let Some(layout) = table.schedule.take_due_expiry(&table.stored, held, recheck) else { continue };
            let newest = table.stored.version.snapshot.as_ref();
            let is_recent = newest.is_some_and(|snapshot| self.lake.env.now().since(snapshot.time_millis) < DROP_GRACE);
            if table.phase == Phase::Dropped && !is_recent && !table.stored.folder.tags.has_unexpired_tag().await? {
                // A view that is still being published would write into the folder again.
                if views.is_busy_with(id) {
                    views.finish().await?;
                }
                table.stored.remove().await?;
                table.schemas.current = None;
                table.phase = Phase::Released;
                views.forget(id);
            } else {
                due.push((layout, held));
            }
        }
        if !due.is_empty() {
            self.is_expiring = true;
            self.running.push(Job::spawn(expire_all(due, self.lake.catalogs.clone())).map(FinishedJob::Expiry).boxed());
        }
        Ok(())
    }
}

async fn expire_all(
    tables: Vec<(Arc<Layout>, Option<SnapshotId>)>,
    catalogs: Catalogs,
) -> Result<Vec<(TableId, Option<Millis>)>> {
    let catalogs = &catalogs;
    let expiries = tables.into_iter().map(|(layout, held)| async move {
        // A failed expiry only wastes space, so it does not stop the pipeline.
        if let Err(error) = maintenance::tag_and_expire(&layout, layout.options.retention).await {
            tracing::warn!("cannot expire old snapshots of {}: {error}", layout.folder.id);
            return Ok(None);
        }
        catalogs.note_view_change(&layout.folder.id);
        Ok(maintenance::next_expiry_time(&layout, held).await.ok().map(|time| (layout.folder.id.clone(), time)))
    });
    Ok(concurrently(expiries.collect()).await?.into_iter().flatten().collect())
}

/// Returns the table's sets of files that are compacted in the background.
fn compactable_trees(table: &LakeTable) -> Vec<(Option<RowSource>, &Arc<Layout>, &Tree)> {
    match (table.phase, &table.schemas.current, &table.stored.layout) {
        (_, Some(layout), _) if !layout.has_key() || layout.options.write_only => Vec::new(),
        (Phase::Copying, Some(layout), _) => {
            vec![
                (Some(RowSource::Copy), layout.staging(), &table.uncommitted.copied.files),
                (Some(RowSource::Log), layout.staging(), &table.uncommitted.logged.files),
            ]
        }
        (Phase::Live, _, Some(layout))
            if !table.uncommitted.replaces_committed && layout.has_key() && !layout.compacts_at_checkpoints() =>
        {
            vec![(None, layout, &table.stored.version.tree)]
        }
        _ => Vec::new(),
    }
}

/// Whether this process compacts the bucket. No other process knows of its staged rows.
fn is_own(table: &LakeTable, source: Option<RowSource>, bucket: &Bucket) -> bool {
    source.is_some() || is_in_share(&table.lake.maintenance_share, table.id(), bucket)
}

/// Whether a bucket has so many sorted runs that writing has to wait for compaction.
fn has_too_many_runs(table: &LakeTable) -> bool {
    let is_over = |layout: &Layout, files| compact::has_too_many_runs(layout, files, &table.lake.resources);
    compactable_trees(table).into_iter().any(|(source, layout, tree)| {
        tree.buckets().any(|(bucket, files)| is_over(layout, files) && is_own(table, source, bucket))
    })
}

async fn apply_compactions(table: &mut LakeTable, finished: Vec<FinishedCompaction>) -> Result<()> {
    for compacted in finished {
        apply_compaction(table, compacted).await?;
    }
    Ok(())
}

/// Replaces the input files of a compaction with its output, unless the input has been discarded in the meantime.
async fn apply_compaction(
    table: &mut LakeTable,
    FinishedCompaction { target, layout, started_from: (epoch, base), outcome }: FinishedCompaction,
) -> Result<()> {
    table.schedule.may_need_compaction = true;
    if table.uncommitted.epoch != epoch {
        outcome.unwrap_or_default().discard(&layout, &mut table.uncommitted.obsolete);
    } else if let Some(source) = target.source {
        let entries = outcome?.entries;
        table.uncommitted.obsolete.add_replaced(&layout, &entries);
        table.uncommitted.rows(source).files.apply(entries);
    } else if let Some(newest) = &table.stored.layout {
        // A refresh of the Hudi view or another member of the group may have replaced the inputs, which may then have
        // expired.
        let is_in_group = table.lake.role != Role::Alone;
        if let (Err(_), Some(base)) = (&outcome, base)
            && (is_in_group || hudi::is_enabled(newest))
            && !table.stored.folder.snapshots.has(base).await?
        {
            return if is_in_group { table.refresh().await } else { Ok(()) };
        }
        compact::commit_compactions(newest, &mut table.stored.version, base, vec![outcome?]).await?;
    }
    Ok(())
}
