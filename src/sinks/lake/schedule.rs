//! Tracks when each kind of maintenance is due for one table, and runs the kinds that the pipeline has to wait for.
//!
//! The pipeline waits for maintenance that readers need, and for maintenance that must not overlap a checkpoint. The
//! rest runs in the [background](super::maintenance).

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::LakeContext;
use super::group::is_in_share;
use super::stored::StoredTable;
use crate::connector::Role;
use crate::environment::Millis;
use crate::error::Result;
use crate::table::compact::{CompactionMode, compact_buckets, compact_table};
use crate::table::format::{Bucket, DataFile, Level, SnapshotId};
use crate::table::maintenance::{ORPHAN_MIN_AGE, Orphans, expire_partitions, tag_period_at};
use crate::table::{Layout, Version};

const BUSY_EXPIRY_INTERVAL: Duration = Duration::from_secs(60);
const IDLE_EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
/// How often to look for expired rows within `record-level.expire-time`. A row then outlives that time by at most a
/// tenth. More checks would rewrite a bucket more often.
const RECORD_CHECKS_PER_LIFETIME: u32 = 10;

/// When a kind of maintenance last ran, and at which snapshot.
#[derive(Clone, Copy, Default)]
struct LastRun {
    time: Millis,
    snapshot: Option<SnapshotId>,
}

pub struct MaintenanceSchedule {
    lake: Arc<LakeContext>,
    /// The last snapshot expiry. Its `snapshot` is the one that the pipeline's Paimon consumer held at that time.
    snapshot_expiry: LastRun,
    /// When an expiry can next find something to delete if the table does not change. `None` means never.
    pub next_expiry: Option<Millis>,
    /// The last check for expired partitions, expired records and overdue files. A file is *overdue* if it is older
    /// than `compaction.optimization-interval` and has not been compacted to the top level.
    age_check: LastRun,
    /// When this last checked whether the daily search for orphan files is due.
    orphan_check: Millis,
    /// When such a search last found no orphans.
    orphan_search: Option<Millis>,
    /// When this process took the table. The orphans of earlier processes are older than this.
    opened_at: Millis,
    /// `None` until this process has run a full compaction.
    commits_since_full_compaction: Option<u32>,
    /// Whether there may be rows that readers see only after a compaction.
    may_have_hidden_rows: bool,
    /// Whether background compaction should look at the table's files again.
    pub may_need_compaction: bool,
    /// Whether a flush has looked up earlier rows. Each further file slows such lookups, so compaction does not wait for
    /// a batch of small files.
    pub looks_up_rows: bool,
    /// The buckets in which background compaction has yet to look for expired records and overdue files.
    pub unchecked_buckets: HashSet<Bucket>,
}

/// How often a table that has nothing left to expire or to remove is checked for what other programs have left in it.
/// Requests to an object store cost money, so only about one table an hour is checked there.
pub fn recheck_interval(lake: &LakeContext, table_count: usize) -> Duration {
    match lake.warehouse.is_remote() {
        true => DAY.max(IDLE_EXPIRY_INTERVAL.saturating_mul(table_count.try_into().unwrap_or(u32::MAX))),
        false => DAY,
    }
}

impl MaintenanceSchedule {
    pub fn new(lake: &Arc<LakeContext>, version: &Version) -> Self {
        Self {
            lake: lake.clone(),
            snapshot_expiry: LastRun::default(),
            next_expiry: Some(lake.env.now()),
            age_check: LastRun::default(),
            // Starting from the last commit means that orphans are searched daily even if every run is short.
            orphan_check: version.snapshot.as_ref().map_or(lake.env.now(), |snapshot| snapshot.time_millis),
            orphan_search: None,
            opened_at: lake.env.now(),
            commits_since_full_compaction: None,
            may_have_hidden_rows: true,
            may_need_compaction: true,
            looks_up_rows: false,
            unchecked_buckets: HashSet::new(),
        }
    }

    pub fn note_commits(&mut self, count: u32) {
        self.commits_since_full_compaction = self.commits_since_full_compaction.map(|commits| commits + count);
        self.may_need_compaction = true;
        self.may_have_hidden_rows = true;
    }

    /// The table's layout, or `None` if this process leaves the table's maintenance to others.
    fn maintained_layout(&self, table: &StoredTable) -> Option<Arc<Layout>> {
        // There is no `config` if a command has opened the sink.
        table.layout.clone().filter(|layout| self.lake.config.is_some() && !layout.options.write_only)
    }

    /// Whether this process does the maintenance that concerns a table as a whole, and not single buckets.
    fn maintains_whole_tables(&self) -> bool {
        self.lake.role != Role::Follower
    }

    /// Compacts the buckets that are in this process's share.
    async fn compact(&self, layout: &Arc<Layout>, version: &mut Version, mode: CompactionMode) -> Result<()> {
        let LakeContext { role, maintenance_share, resources, .. } = &*self.lake;
        if *role == Role::Alone {
            return compact_table(layout, version, mode, resources).await;
        }
        let is_own = |bucket: &Bucket| is_in_share(maintenance_share, &layout.folder.id, bucket);
        Box::pin(compact_buckets(layout, version, mode, &is_own, resources)).await
    }

    /// Runs the compaction that makes a checkpoint's rows visible to every reader. After the last checkpoint of a run
    /// (`is_last`), a full compaction does not wait for its usual number of commits.
    pub async fn compact_for_readers(&mut self, table: &mut StoredTable, is_last: bool) -> Result<()> {
        let Some(layout) = self.maintained_layout(table) else { return Ok(()) };
        // A table without a key is normally compacted as part of its checkpoint. A consumer group does it here.
        if !(layout.compacts_at_checkpoints() || (!layout.has_key() && self.lake.role != Role::Alone)) {
            return Ok(());
        }
        let commits = self.commits_since_full_compaction;
        let is_due =
            |commit_interval| commits.is_none_or(|commits| commits >= commit_interval || (is_last && commits > 0));
        let depth = match layout.options.full_compaction_commits() {
            Some(commit_interval) if is_due(commit_interval) => CompactionMode::Full,
            _ if std::mem::take(&mut self.may_have_hidden_rows) => CompactionMode::Due,
            _ => return Ok(()),
        };
        self.compact(&layout, &mut table.version, depth).await?;
        if depth == CompactionMode::Full {
            self.commits_since_full_compaction = Some(0);
        }
        // The compaction's commit may have come after another member's, and has then loaded that member's files.
        let share = &self.lake.maintenance_share;
        let is_new =
            |file: &Arc<DataFile>| file.level == Level::ZERO && is_in_share(share, &layout.folder.id, &file.bucket);
        if self.lake.role != Role::Alone && table.version.tree.files().any(is_new) {
            self.note_commits(u32::from(depth == CompactionMode::Full));
        }
        Ok(())
    }

    /// Runs whatever is due and must not overlap a checkpoint. `is_last` says that the run is about to end.
    /// `recheck` is the [`recheck_interval`].
    pub async fn run_between_checkpoints(
        &mut self,
        table: &mut StoredTable,
        is_last: bool,
        recheck: Duration,
    ) -> Result<()> {
        let Some(layout) = self.maintained_layout(table) else { return Ok(()) };
        let now = self.lake.env.now();
        self.compact_for_readers(table, is_last).await?;
        let version = &mut table.version;

        let options = &layout.options;
        let intervals = [
            options.partition_expiry.lifetime.map(|_| options.partition_expiry.check_interval),
            options.record_lifetime.map(|lifetime| lifetime / RECORD_CHECKS_PER_LIFETIME),
            options.optimization_interval.map(|interval| interval.min(BUSY_EXPIRY_INTERVAL)),
        ];
        let last = self.age_check;
        let is_due = |interval| now.since(last.time) >= interval || (is_last && last.snapshot != version.id());
        if intervals.into_iter().flatten().any(is_due) {
            if self.maintains_whole_tables() {
                expire_partitions(&layout, version).await?;
            }
            if layout.compacts_at_checkpoints() {
                self.compact(&layout, version, CompactionMode::Stale).await?;
            } else {
                self.unchecked_buckets = version.tree.buckets().map(|(bucket, _)| bucket.clone()).collect();
                self.may_need_compaction = true;
            }
            self.age_check = LastRun { time: now, snapshot: version.id() };
        }

        if self.maintains_whole_tables() && self.take_due_orphan_search(version, recheck) {
            let id = &layout.folder.id;
            match async { Orphans::find(&layout, ORPHAN_MIN_AGE).await?.remove(&layout, version).await }.await {
                Ok(Orphans(files)) if files.is_empty() => self.orphan_search = Some(now),
                Ok(Orphans(files)) => tracing::info!("removed {} orphan files of {id}", files.len()),
                Err(error) => tracing::warn!("cannot look for orphans in {id}: {error}"),
            }
        }
        Ok(())
    }

    /// Orphans are searched once a day, until a search finds none although all files of this pipeline were old enough.
    fn take_due_orphan_search(&mut self, version: &Version, recheck: Duration) -> bool {
        let (now, day) = (self.lake.env.now(), |time: Millis| time.date_time().date_naive());
        let last_write = version.snapshot.as_ref().map_or(self.opened_at, |last| last.time_millis.max(self.opened_at));
        let is_clean = self
            .orphan_search
            .is_some_and(|search| search.since(last_write) >= ORPHAN_MIN_AGE && now.since(search) + DAY <= recheck);
        day(std::mem::replace(&mut self.orphan_check, now)) < day(now) && !is_clean
    }

    /// Returns the table's layout if periodic tags and snapshot expiry are due, and then counts them as done. `held` is
    /// the oldest snapshot that the pipeline's consumer keeps. They are due after `recheck` at the latest.
    pub fn take_due_expiry(
        &mut self,
        table: &StoredTable,
        held: Option<SnapshotId>,
        recheck: Duration,
    ) -> Option<Arc<Layout>> {
        let layout = self.maintained_layout(table).filter(|_| self.maintains_whole_tables())?;
        let now = self.lake.env.now();
        let (last, retention) = (self.snapshot_expiry, layout.options.retention);
        // A new period needs its tag at once. If `held` has not moved, no new snapshot has been released, so a rare
        // check is enough. A limit on the number of snapshots is applied whenever `held` moves.
        let interval = if tag_period_at(&layout, last.time) != tag_period_at(&layout, now) {
            Duration::ZERO
        } else if last.snapshot == held {
            // Users often tag a table just after a change, so a table that had just changed is checked once more.
            let newest = table.version.snapshot.as_ref();
            let was_recent = newest.is_some_and(|newest| last.time.since(newest.time_millis) <= IDLE_EXPIRY_INTERVAL);
            if was_recent || self.next_expiry.is_some_and(|time| time <= now) { IDLE_EXPIRY_INTERVAL } else { recheck }
        } else if retention.max_snapshots.is_some() {
            Duration::ZERO
        } else {
            BUSY_EXPIRY_INTERVAL.min(retention.time)
        };
        (now.since(last.time) >= interval).then(|| {
            self.snapshot_expiry = LastRun { time: now, snapshot: held };
            self.next_expiry = Some(now);
            layout
        })
    }
}
