//! Schedules the [refreshes](Refresh) of the tables' Hudi views.
//!
//! A view that is behind its table is refreshed once its interval has passed, and at the end of a run. The files are
//! written in the background. The table's next checkpoint then commits them, and publishes the view.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::lake_table::{LakeTable, Phase};
use super::stored::StoredTable;
use super::views::Publications;
use super::{LakeContext, OWNER_OPTION, Tables};
use crate::changelog::TableId;
use crate::connector::{CatchUp, HudiStatus, Role};
use crate::environment::{Job, Millis};
use crate::error::{Error, Result};
use crate::storage::{MAX_CONCURRENT_CALLS, concurrently_with_limit};
use crate::table::Layout;
use crate::table::views::hudi::{self, Refresh, ShownView};
use crate::units::MIB;

/// The refresh of a smaller table mostly waits for I/O, so it does not count as one of the compaction threads.
const LARGE_TABLE_BYTES: u64 = 8 * MIB as u64;

/// What the pipeline knows about one table's Hudi view.
#[derive(Default)]
pub struct HudiProgress {
    shown: Option<ShownView>,
    /// A refresh whose files have been written.
    pub prepared: Option<Refresh>,
    /// When this process last prepared a refresh, or failed to. Records store it, so that a checkpoint follows.
    pub last_prepared: Option<Millis>,
    /// The next refresh is due one interval after this time.
    interval_start: Millis,
    /// Why the last refresh has failed.
    error: Option<String>,
    /// Whether the table was dropped, so that a publication may still be removing its view.
    was_dropped: bool,
}

impl HudiProgress {
    pub async fn load(stored: &StoredTable) -> Self {
        let mut progress = Self::default();
        if stored.layout.as_deref().is_some_and(hudi::is_enabled) {
            progress.reload(stored).await;
            let shown_time = progress.shown.as_ref().map(|shown| shown.time);
            progress.interval_start = shown_time.unwrap_or_default().min(stored.folder.env.now());
        }
        progress
    }

    /// Reads the view. One that cannot be read counts as missing, so a refresh is tried and reports the error.
    async fn reload(&mut self, stored: &StoredTable) {
        self.shown = ShownView::load(&stored.folder).await.ok().flatten();
        self.interval_start = stored.folder.env.now();
    }

    fn is_current(&self, layout: &Layout, stored: &StoredTable) -> bool {
        self.shown.as_ref().is_some_and(|shown| shown.shows(layout, &stored.version))
    }

    /// Why readers fail on the view, if they do.
    fn unreadable_reason(&self, layout: &Layout) -> Option<String> {
        let file = self.shown.as_ref().and_then(|shown| shown.unreadable_file.as_ref());
        let reason = file.map(|file| {
            format!(
                "Hudi's readers fail on the name of {file}, which an earlier release or another program wrote; \
                 tag the earlier snapshots that you want to keep, and then run `inlet table expire --keep 1` and \
                 `inlet table clean --older-than 0s`"
            )
        });
        reason.or_else(|| hudi::unreadable_column_reason(&layout.schema))
    }

    pub fn status(&self, stored: &StoredTable) -> Option<HudiStatus> {
        let layout = stored.layout.as_deref().filter(|layout| hudi::is_enabled(layout))?;
        Some(HudiStatus {
            as_of: self.shown.as_ref().map(|shown| shown.time.rfc3339()),
            snapshot: self.shown.as_ref().map(|shown| shown.snapshot().0),
            is_current: self.is_current(layout, stored),
            obstacle: self.error.clone().or_else(|| self.unreadable_reason(layout)),
        })
    }
}

/// The table's layout, if the table is to have a Hudi view.
fn layout_with_view(table: &LakeTable) -> Option<Arc<Layout>> {
    // If the table's next schema turns the view off, a view that cannot be refreshed must not stop the run.
    let stays_on = table.schemas.current.as_deref().is_none_or(hudi::is_enabled);
    let has_rows = table.phase != Phase::Dropped && table.stored.version.snapshot.is_some();
    table.stored.layout.clone().filter(|layout| hudi::is_enabled(layout) && stays_on && has_rows)
}

/// Whether the table's view is behind, and is for this process to refresh.
pub fn needs_refresh(table: &LakeTable) -> bool {
    let lake = &table.lake;
    lake.config.is_some()
        && lake.role != Role::Follower
        && layout_with_view(table).is_some_and(|layout| {
            layout.schema.options.get(OWNER_OPTION) == Some(&lake.pipeline)
                && !table.hudi.is_current(&layout, &table.stored)
        })
}

/// Whether the table may compact only as part of a checkpoint. In a table without a key, a compaction by a process that
/// has been fenced could otherwise remove the files that its successor's deletion vectors point at.
fn records_compactions(table: &LakeTable) -> bool {
    table.lake.role == Role::Alone && table.stored.layout.as_ref().is_some_and(|layout| !layout.has_key())
}

/// Whether the next checkpoint has to record the files of a refresh.
pub fn has_files_to_record(table: &LakeTable) -> bool {
    records_compactions(table)
        && table.visible_phase() == Phase::Live
        && table.hudi.prepared.as_ref().is_some_and(Refresh::has_rewrites)
}

/// Updates the view after the table has committed a checkpoint.
pub async fn after_commit(table: &mut LakeTable) -> Result<()> {
    if table.phase == Phase::Released {
        return refresh_leaving_table(table).await;
    }
    publish_prepared(table, true).await?;
    if layout_with_view(table).is_none() {
        // The view is being removed together with the table's other views.
        let was_dropped = table.hudi.was_dropped || table.phase == Phase::Dropped;
        table.hudi = HudiProgress { was_dropped, ..HudiProgress::default() };
    }
    Ok(())
}

/// Publishes the table's prepared refresh, if it has one. `may_compact` says that no commit of the table is unfinished.
async fn publish_prepared(table: &mut LakeTable, may_compact: bool) -> Result<()> {
    let Some(mut refresh) = table.hudi.prepared.take() else { return Ok(()) };
    let Some(layout) = layout_with_view(table) else { return refresh.discard().await };
    let compacts = may_compact && table.visible_phase() == Phase::Live && !records_compactions(table);
    let is_published = if compacts && !refresh.commit_rewrites(&layout, &mut table.stored.version).await? {
        refresh.discard().await.map(|()| false)?
    } else {
        Box::pin(refresh.publish(&table.stored.version)).await?
    };
    let known_reason = table.hudi.shown.as_ref().and(table.hudi.unreadable_reason(&layout));
    table.hudi.reload(&table.stored).await;
    table.lake.catalogs.note_view_change(table.id());
    table.hudi.error = (!is_published).then(|| "a cleanup or another process has interrupted its refresh".into());
    if let Some(reason) = table.hudi.unreadable_reason(&layout).filter(|_| known_reason.is_none()) {
        tracing::warn!("the Hudi view of {} cannot be read, because {reason}", table.id());
    }
    Ok(())
}

/// Refreshes the view of a table that is leaving the pipeline, since nothing would do so later. A failure only warns,
/// because a damaged table must be able to leave.
async fn refresh_leaving_table(table: &mut LakeTable) -> Result<()> {
    if let Some(refresh) = table.hudi.prepared.take() {
        refresh.discard().await?;
    }
    let Some(layout) = layout_with_view(table).filter(|_| needs_refresh(table)) else { return Ok(()) };
    if let Err(error) = Box::pin(hudi::refresh_now(&layout, &mut table.stored.version, &table.lake.resources)).await {
        let id = table.id();
        tracing::warn!("the Hudi view of {id} is behind until `inlet table compact` refreshes it: {error}");
    }
    table.lake.catalogs.note_view_change(table.id());
    Ok(())
}

type PreparedRefresh = (TableId, Result<Refresh>);

/// The background jobs that prepare the refreshes of all tables.
pub struct HudiRefreshes {
    lake: Arc<LakeContext>,
    waiting: VecDeque<TableId>,
    /// The tables that are waiting, or whose job is running.
    busy: BTreeSet<TableId>,
    /// The large tables whose job is running.
    large: BTreeSet<TableId>,
    running: FuturesUnordered<BoxFuture<'static, PreparedRefresh>>,
    finished: Vec<PreparedRefresh>,
}

impl HudiRefreshes {
    pub fn new(lake: &Arc<LakeContext>) -> Self {
        let (waiting, busy, large, running, finished) = Default::default();
        Self { lake: lake.clone(), waiting, busy, large, running, finished }
    }

    /// Waits until a job has finished. The caller must then call [`advance`](Self::advance). This is cancel safe.
    pub async fn wait(&mut self) {
        match self.running.next().await {
            Some(finished) => self.finished.push(finished),
            None => std::future::pending().await,
        }
    }

    /// Hands the prepared refreshes to their tables, and starts the next jobs. Returns the errors of the jobs that have
    /// failed, which are tried again after their interval.
    pub fn advance(&mut self, tables: &mut Tables) -> Vec<Error> {
        while let Some(Some(finished)) = self.running.next().now_or_never() {
            self.finished.push(finished);
        }
        let (now, mut errors) = (self.lake.env.now(), Vec::new());
        for (id, outcome) in std::mem::take(&mut self.finished) {
            self.busy.remove(&id);
            self.large.remove(&id);
            let Some(table) = tables.get_mut(&id).filter(|table| layout_with_view(table).is_some()) else { continue };
            (table.hudi.last_prepared, table.hudi.interval_start) = (Some(now), now);
            match outcome {
                Ok(refresh) => table.hudi.prepared = Some(refresh),
                Err(error) => {
                    tracing::warn!("cannot refresh the Hudi view of {id}: {error}");
                    table.hudi.error = Some(format!("its refresh has failed: {error}"));
                    errors.push(error);
                }
            }
        }
        for id in std::mem::take(&mut self.waiting) {
            let Some((table, layout)) = tables.get(&id).and_then(|table| Some((table, layout_with_view(table)?)))
            else {
                self.busy.remove(&id);
                continue;
            };
            if !self.try_start(table, layout) {
                self.waiting.push_back(id);
            }
        }
        errors
    }

    fn try_start(&mut self, table: &LakeTable, layout: Arc<Layout>) -> bool {
        let (id, version, resources) = (table.id().clone(), &table.stored.version, &self.lake.resources);
        if self.running.len() >= MAX_CONCURRENT_CALLS.max(resources.threads + 1) {
            return false;
        }
        if version.tree.files().map(|file| file.size).sum::<u64>() >= LARGE_TABLE_BYTES {
            if self.large.len() >= resources.threads {
                return false;
            }
            self.large.insert(id.clone());
        }
        let job = Job::spawn(Refresh::prepare(layout, version.clone(), resources.row_group_bytes));
        self.running.push(job.map(move |outcome| (id, outcome)).boxed());
        true
    }

    /// Starts the refreshes that are due. If the run is about to end, this refreshes every view that is behind, and
    /// fails if it cannot. Call this only right after a checkpoint.
    pub async fn catch_up(&mut self, tables: &mut Tables, views: &mut Publications, until: CatchUp) -> Result<()> {
        if until != CatchUp::UntilIdle {
            return self.start_due(tables, views, false).await.map(drop);
        }
        // The refreshes that are under way may be of earlier snapshots, so they are finished first.
        self.wait_for_all(tables).await;
        let publications = tables.values_mut().filter(|table| !awaits_last_checkpoint(table));
        let publications = Vec::from_iter(publications.map(|table| publish_prepared(table, true)));
        concurrently_with_limit(self.lake.max_concurrent_tables(), publications).await?;

        let mut errors = self.start_due(tables, views, true).await?;
        errors.extend(self.wait_for_all(tables).await);
        let publications = tables.values_mut().filter(|table| !awaits_last_checkpoint(table));
        let publications = Vec::from_iter(publications.map(publish_or_fail));
        concurrently_with_limit(self.lake.max_concurrent_tables(), publications).await?;
        errors.into_iter().next().map_or(Ok(()), Err)
    }

    /// Publishes the refreshes that no checkpoint will follow. Their files stay the views' own.
    pub async fn finish(&mut self, tables: &mut Tables) -> Result<()> {
        let publications = Vec::from_iter(tables.values_mut().map(|table| publish_prepared(table, false)));
        concurrently_with_limit(self.lake.max_concurrent_tables(), publications).await.map(drop)
    }

    async fn wait_for_all(&mut self, tables: &mut Tables) -> Vec<Error> {
        let mut errors = self.advance(tables);
        while !self.running.is_empty() {
            self.wait().await;
            errors.extend(self.advance(tables));
        }
        errors
    }

    async fn start_due(
        &mut self,
        tables: &mut Tables,
        views: &mut Publications,
        is_ending: bool,
    ) -> Result<Vec<Error>> {
        let now = self.lake.env.now();
        for (id, table) in tables.iter_mut() {
            let Some(layout) = layout_with_view(table) else { continue };
            let is_due = is_ending || now.since(table.hudi.interval_start) >= layout.options.views.hudi_interval;
            if !is_due || self.busy.contains(id) || table.hudi.prepared.is_some() {
                continue;
            }
            if needs_refresh(table) {
                if std::mem::take(&mut table.hudi.was_dropped) && views.is_busy_with(id) {
                    views.finish().await?;
                }
                self.busy.insert(id.clone());
                self.waiting.push_back(id.clone());
            } else if !table.hudi.is_current(&layout, &table.stored)
                || table.hudi.shown.as_ref().is_some_and(|shown| shown.unreadable_file.is_some())
            {
                // The leader of the group may have refreshed the view, or the file may have been deleted.
                table.hudi.reload(&table.stored).await;
            }
        }
        Ok(self.advance(tables))
    }
}

/// Whether the table's refresh has all of its rows, and is best published by the checkpoint that ends the run.
fn awaits_last_checkpoint(table: &LakeTable) -> bool {
    has_files_to_record(table) && table.hudi.prepared.as_ref().map(Refresh::snapshot) == table.stored.version.id()
}

/// Like [`publish_prepared`], for the end of a run, when there is no later try.
async fn publish_or_fail(table: &mut LakeTable) -> Result<()> {
    let is_prepared = table.hudi.prepared.is_some();
    publish_prepared(table, true).await?;
    match table.hudi.error.as_ref().filter(|_| is_prepared) {
        Some(cause) => Err(Error::unreachable(format!("the Hudi view of {} is behind, because {cause}", table.id()))
            .help("run again; nothing is lost")),
        None => Ok(()),
    }
}
