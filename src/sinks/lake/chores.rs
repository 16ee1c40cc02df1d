//! The upkeep that a pipeline waits for, because readers need it or no checkpoint may be under way, and when any is due.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::lake_table::{LakeTable, Phase};
use crate::connector::{CatchUp, Role};
use crate::environment::Millis;
use crate::error::Result;
use crate::table::compact::{Depth, settle};
use crate::table::format::{Bucket, SnapshotId};
use crate::table::upkeep::{GRACE, Orphans, expire_partitions, period_of};
use crate::table::{Layout, Placement};

const EXPIRE_BUSY_EVERY: Duration = Duration::from_secs(60);
const EXPIRE_IDLE_EVERY: Duration = Duration::from_secs(3600);
/// Expired records outstay their time by at most this share of it, which bounds how often a bucket is rewritten.
const RECORD_CHECKS_PER_LIFETIME: u32 = 10;

/// When each kind of upkeep last ran, and which snapshot was the newest then.
pub struct Schedule {
    expired: (Millis, Option<SnapshotId>),
    aged: (Millis, Option<SnapshotId>),
    cleaned: Millis,
    /// Checkpoints with changes since the last full compaction. A process that starts does not know.
    pub commits: Option<u32>,
    /// Buckets that background compaction has yet to look through for stale files.
    pub aging: HashSet<Bucket>,
}

impl Schedule {
    /// Orphans are searched once a day, also where each run is short.
    pub fn after(last_commit: Millis) -> Self {
        Self {
            expired: Default::default(),
            aged: Default::default(),
            cleaned: last_commit,
            commits: None,
            aging: HashSet::new(),
        }
    }
}

impl LakeTable {
    /// `None` if upkeep is left to others.
    fn tended_layout(&self) -> Option<Arc<Layout>> {
        let tends = self.lake.config.is_some() && self.lake.role != Role::Follower;
        self.committed.clone().filter(|layout| tends && !layout.options.write_only)
    }

    /// Does the compaction that shows a checkpoint's rows to every reader. `is_last` ends a wait for more checkpoints.
    pub async fn settle(&mut self, is_last: bool) -> Result<()> {
        let settles = |layout: &Layout| layout.settles() || (!layout.has_key() && self.lake.role == Role::Leader);
        let Some(layout) = self.tended_layout().filter(|layout| settles(layout) && self.phase == Phase::Live) else {
            return Ok(());
        };
        let is_due = |every| self.schedule.commits.is_none_or(|commits| commits >= every || (is_last && commits > 0));
        let depth = match layout.options.full_compaction_commits() {
            Some(every) if is_due(every) => Depth::Full,
            _ if std::mem::take(&mut self.may_need_settling) => Depth::Due,
            _ => return Ok(()),
        };
        settle(&layout, &mut self.version, depth, &self.lake.resources).await?;
        if depth == Depth::Full {
            self.schedule.commits = Some(0);
        }
        Ok(())
    }

    pub async fn do_chores(&mut self, until: CatchUp) -> Result<()> {
        let Some(layout) = self.tended_layout().filter(|_| self.phase == Phase::Live) else { return Ok(()) };
        let (now, is_last) = (self.lake.env.now(), until == CatchUp::Fully);
        self.settle(is_last).await?;

        let options = &layout.options;
        let intervals = [
            options.partition_expiry.lifetime.map(|_| options.partition_expiry.check_interval),
            options.record_lifetime.map(|lifetime| lifetime / RECORD_CHECKS_PER_LIFETIME),
            options.optimization_interval.map(|interval| interval.min(EXPIRE_BUSY_EVERY)),
        ];
        let (then, snapshot) = self.schedule.aged;
        if intervals
            .into_iter()
            .flatten()
            .any(|every| now.since(then) >= every || (is_last && snapshot != self.version.id()))
        {
            expire_partitions(&layout, &mut self.version).await?;
            if layout.settles() {
                settle(&layout, &mut self.version, Depth::Stale, &self.lake.resources).await?;
            } else {
                self.schedule.aging = self.version.tree.buckets().map(|(bucket, _)| bucket.clone()).collect();
                self.may_need_compaction = true;
            }
            self.schedule.aged = (now, self.version.id());
        }

        if std::mem::replace(&mut self.schedule.cleaned, now).date_time().date_naive() < now.date_time().date_naive() {
            match async { Orphans::find(&layout, GRACE).await?.remove(&layout, &mut self.version).await }.await {
                Ok(Orphans(files)) if files.is_empty() => {}
                Ok(Orphans(files)) => {
                    tracing::info!("removed {} files of {} that nothing names", files.len(), self.folder.id)
                }
                Err(error) => tracing::warn!("cannot look for orphans in {}: {error}", self.folder.id),
            }
        }
        Ok(())
    }

    /// The table's layout if it is time to tag and to expire, which this then notes.
    pub fn expiry_if_due(&mut self) -> Option<Arc<Layout>> {
        let (layout, now) = (self.tended_layout().filter(|_| self.phase != Phase::Detached)?, self.lake.env.now());
        let ((then, held), retention) = (self.schedule.expired, layout.options.retention);
        let every = match held == self.held {
            _ if period_of(&layout, then) != period_of(&layout, now) => Duration::ZERO,
            true => EXPIRE_IDLE_EVERY,
            false if retention.most.is_some() => Duration::ZERO,
            false => EXPIRE_BUSY_EVERY.min(retention.time),
        };
        (now.since(then) >= every).then(|| {
            self.schedule.expired = (now, self.held);
            layout
        })
    }

    /// A better number of buckets, if those of the largest partition have outgrown their target.
    pub fn suggested_buckets(&self) -> Option<u64> {
        let layout = self.committed.as_ref()?;
        let Placement::Fixed(count) = layout.placement else { return None };
        let largest =
            self.version.tree.partitions().map(|files| files.iter().map(|file| file.size).sum::<u64>()).max()?;
        let needed = largest.div_ceil(layout.options.bucket_target_size);
        (needed > count as u64).then(|| (2 * needed).next_power_of_two())
    }
}
