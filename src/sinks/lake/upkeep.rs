//! Compaction and expiry in the background. Either may be abandoned.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, StreamExt};

use super::lake_table::{LakeTable, Lane, Phase};
use super::{Lake, Tables};
use crate::changelog::TableId;
use crate::connector::{CatchUp, Role};
use crate::environment::Job;
use crate::error::Result;
use crate::storage::{CALLS_AT_ONCE, at_once};
use crate::table::compact::{self, Depth, Outcome};
use crate::table::format::{Bucket, SnapshotId};
use crate::table::{Layout, Tree, upkeep};

/// Migrations drop a table and make it again at once. A removal cannot be fenced, so it stays well clear of that.
const DROP_GRACE: Duration = Duration::from_secs(3600);

/// A bucket of a staged lane, or of the committed table.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Target {
    table: TableId,
    lane: Option<Lane>,
    bucket: Bucket,
}

struct Compacted {
    target: Target,
    layout: Arc<Layout>,
    /// The table's epoch and snapshot when it began.
    began: (uuid::Uuid, Option<SnapshotId>),
    outcome: Result<Outcome>,
}

enum Done {
    Compaction(Box<Compacted>),
    Expiry(Result<()>),
}

pub struct Upkeep {
    lake: Arc<Lake>,
    running: FuturesUnordered<BoxFuture<'static, Done>>,
    done: Vec<Done>,
    /// Each with the shares that it takes.
    compacting: HashMap<Target, u32>,
    expiring: bool,
}

impl Upkeep {
    pub fn new(lake: &Arc<Lake>) -> Self {
        Self {
            lake: lake.clone(),
            running: FuturesUnordered::new(),
            done: Vec::new(),
            compacting: HashMap::new(),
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
        while let Some(Some(done)) = self.running.next().now_or_never() {
            self.done.push(done);
        }
        let mut finished = BTreeMap::<TableId, Vec<Compacted>>::new();
        while let Some(done) = self.done.pop() {
            match done {
                Done::Compaction(compacted) => {
                    self.compacting.remove(&compacted.target);
                    finished.entry(compacted.target.table.clone()).or_default().push(*compacted);
                }
                Done::Expiry(result) => {
                    self.expiring = false;
                    result?;
                }
            }
        }
        let commits = tables.iter_mut().filter_map(|(id, table)| Some(take_in_all(table, finished.remove(id)?)));
        at_once(self.lake.tables_at_once(), commits.collect()).await?;
        tables
            .values_mut()
            .filter(|table| table.may_need_compaction)
            .try_for_each(|table| self.start_compactions(table))
    }

    /// Follows a checkpoint, so that nothing is uncommitted but copies.
    pub async fn catch_up(&mut self, tables: &mut Tables, until: CatchUp) -> Result<()> {
        for table in tables.values_mut() {
            table.do_chores(until).await?;
        }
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
        let (mut aging, mut is_full) = (std::mem::take(&mut table.schedule.aging), false);
        for (lane, layout, tree) in trees(table) {
            for (bucket, files) in tree.buckets() {
                is_full = self.compacting.values().sum::<u32>() as usize >= self.lake.resources.shares;
                let target = Target { table: table.folder.id.clone(), lane, bucket: bucket.clone() };
                if is_full {
                    break;
                } else if self.compacting.contains_key(&target) {
                    continue;
                }
                let pick = |depth| compact::pick(layout, bucket, files, depth, &self.lake.resources);
                let stale = if aging.remove(bucket) && lane.is_none() { pick(Depth::Stale)? } else { None };
                let Some(picked) = stale.map_or_else(|| pick(Depth::Due), |it| Ok(Some(it)))? else { continue };
                let picked = if lane.is_some() { picked.keeping_deletes() } else { picked };
                self.compacting.insert(target.clone(), picked.shares(layout));
                let job = Job::spawn(picked.run(layout.clone(), self.lake.resources.row_group_bytes));
                let (layout, began) = (layout.clone(), (table.epoch, table.version.id()));
                self.running.push(
                    job.map(move |outcome| Done::Compaction(Box::new(Compacted { target, layout, began, outcome })))
                        .boxed(),
                );
            }
        }
        (table.schedule.aging, table.may_need_compaction) = (aging, is_full);
        Ok(())
    }

    async fn start_expiry(&mut self, tables: &mut Tables) -> Result<()> {
        let mut due = Vec::new();
        for table in tables.values_mut() {
            let Some(layout) = table.expiry_if_due() else { continue };
            let is_recent =
                table.version.snapshot.iter().any(|it| self.lake.env.now().since(it.time_millis) < DROP_GRACE);
            if table.phase == Phase::Dropped && !is_recent && !table.folder.has_live_tags().await? {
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
    let expire = async |layout: Arc<Layout>| {
        // Old files that stay cost only space, which is no reason to stop the pipeline.
        if let Err(error) = upkeep::tend(&layout, layout.options.retention).await {
            tracing::warn!("cannot expire old snapshots of {}: {error}", layout.folder.id);
        }
    };
    stream::iter(tables).for_each_concurrent(CALLS_AT_ONCE, expire).await;
    Ok(())
}

/// The trees of a table that are compacted in the background.
fn trees(table: &LakeTable) -> Vec<(Option<Lane>, &Arc<Layout>, &Tree)> {
    match (table.phase, &table.writing, &table.committed) {
        _ if table.lake.role == Role::Follower => Vec::new(),
        (_, Some(layout), _) if !layout.has_key() || layout.options.write_only => Vec::new(),
        (Phase::Copying, Some(layout), _) => {
            vec![
                (Some(Lane::Copied), layout.staging(), &table.copied.files),
                (Some(Lane::Logged), layout.staging(), &table.logged.files),
            ]
        }
        (Phase::Live, _, Some(layout)) if !table.replaces && layout.has_key() && !layout.settles() => {
            vec![(None, layout, &table.version.tree)]
        }
        _ => Vec::new(),
    }
}

fn is_clogged(table: &LakeTable) -> bool {
    let is_clogged = |layout: &Layout, files| compact::run_count(files) > layout.options.stop_trigger();
    trees(table).into_iter().any(|(_, layout, tree)| tree.buckets().any(|(_, files)| is_clogged(layout, files)))
}

async fn take_in_all(table: &mut LakeTable, finished: Vec<Compacted>) -> Result<()> {
    for compacted in finished {
        take_in(table, compacted).await?;
    }
    Ok(())
}

async fn take_in(
    table: &mut LakeTable,
    Compacted { target, layout, began: (epoch, base), outcome }: Compacted,
) -> Result<()> {
    table.may_need_compaction = true;
    if table.epoch != epoch {
        outcome.unwrap_or_default().discard(&layout, &mut table.obsolete);
    } else if let Some(lane) = target.lane {
        let entries = outcome?.entries;
        table.obsolete.add_replaced(&layout, &entries);
        table.lane(lane).files.apply(entries);
    } else if let Some(newest) = &table.committed {
        table.version.commit_compactions(newest, base, vec![outcome?]).await?;
    }
    Ok(())
}
