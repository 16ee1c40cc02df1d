//! Publishes the tables' views (their Iceberg or Delta metadata) in the background, and keeps expiry away from the
//! snapshots that are still in use.
//!
//! Each table has a Paimon consumer, which *holds* a snapshot: no engine expires that snapshot or a later one. The held
//! snapshot is that of the last checkpoint, or an earlier one if a view still shows that. So a table without views
//! moves its consumer as part of each checkpoint, and a table with views moves it after each publication.
//!
//! A consumer group also publishes between checkpoints. Those publications do not move the consumer, because the last
//! checkpoint's snapshot is still in use.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::lake_table::{LakeTable, Phase};
use super::{LakeContext, OWNER_OPTION, Tables};
use crate::catalogs::{Catalogs, TableNote, TableRole};
use crate::changelog::TableId;
use crate::connector::Role;
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::storage::{concurrently, concurrently_with_limit};
use crate::table::format::{Schema, SnapshotId};
use crate::table::views::{self, ViewOptions, ViewPublisher};
use crate::table::{Layout, TableFolder, Version, list_tables};

/// The maximum number of waiting publications for one table. Each checkpoint normally gets its own publication. If the
/// queue is full, a new publication replaces the newest waiting one, so that slow views neither fill the memory nor
/// fall further and further behind.
const MAX_WAITING: usize = 4;

/// The state of a table at one checkpoint, and the views in which to publish it.
struct Publication {
    views: ViewOptions,
    layout: Arc<Layout>,
    version: Version,
    /// The id of `version`, if it is a checkpoint's.
    checkpoint: Option<SnapshotId>,
    role: TableRole,
}

/// Keeps one table's views and its consumer up to date. It moves to a background job for each publication.
struct Worker {
    publisher: ViewPublisher,
    consumer: Consumer,
    catalogs: Catalogs,
}

/// The pipeline's consumer of one table.
struct Consumer {
    folder: TableFolder,
    name: String,
    /// `None` until this process has written the consumer.
    held_snapshot: Option<SnapshotId>,
}

impl Consumer {
    /// Holds the checkpoint's snapshot, or the one that a view shows if that is older.
    async fn hold(&mut self, checkpoint: Option<SnapshotId>, published: Option<SnapshotId>) -> Result<()> {
        let oldest = checkpoint.map(|id| published.map_or(id, |published| id.min(published)));
        if let Some(id) = oldest.filter(|_| oldest != self.held_snapshot) {
            self.folder.consumers.set_position(&self.name, id).await?;
            // The process that this one has replaced may have compacted the table and expired the snapshot meanwhile.
            if let Some(id) = checkpoint.filter(|_| self.held_snapshot.is_none())
                && !self.folder.snapshots.has(id).await?
            {
                let table = &self.folder.id;
                return Err(Error::unreachable(format!("another process has expired snapshot {id} of {table}"))
                    .help("run again; nothing is lost"));
            }
            self.held_snapshot = oldest;
        }
        Ok(())
    }
}

impl Worker {
    async fn publish(mut self, Publication { views, layout, version, checkpoint, role }: Publication) -> Result<Self> {
        let published = self.publisher.publish(&views, &layout, &version).await?;
        self.consumer.hold(checkpoint, published).await?;
        self.catalogs.note_table(TableNote { layout: &layout, version: &version, role }, true);
        Ok(self)
    }
}

/// The publications of one table, which run one at a time and in order.
struct TableQueue {
    /// `None` while a publication is running.
    worker: Option<Worker>,
    waiting: VecDeque<Publication>,
    /// The snapshot that the consumer held when the worker was last idle.
    held_snapshot: Option<SnapshotId>,
}

impl TableQueue {
    fn new(lake: &LakeContext, folder: &TableFolder) -> Self {
        let consumer = Consumer { folder: folder.clone(), name: lake.commit_user.clone(), held_snapshot: None };
        Self {
            worker: Some(Worker { publisher: ViewPublisher::default(), consumer, catalogs: lake.catalogs.clone() }),
            waiting: VecDeque::new(),
            held_snapshot: None,
        }
    }

    fn is_busy(&self) -> bool {
        self.worker.is_none() || !self.waiting.is_empty()
    }

    /// Queues a publication of what the table has just committed, or moves the consumer at once if none is needed.
    async fn enqueue(&mut self, table: &LakeTable, is_checkpoint: bool) -> Result<()> {
        let Some(layout) = &table.stored.layout else { return Ok(()) };
        let (asked, version) = (&layout.options.views, &table.stored.version);
        if !is_checkpoint && (!asked.is_enabled() || table.phase != Phase::Live || !self.waiting.is_empty()) {
            return Ok(());
        } else if table.lake.role != Role::Alone {
            table.stored.require_known_schemas()?;
        }
        let checkpoint = version.id().filter(|_| is_checkpoint);
        let views = if table.phase == Phase::Dropped { asked.kept_after_drop() } else { asked.clone() };
        let role = match table.phase {
            Phase::Dropped => TableRole::Dropped,
            Phase::Released => TableRole::Former,
            _ => TableRole::Followed,
        };
        // If the table's next schema changes the options of the views, nothing is published under the old options.
        // Otherwise a view that cannot be published would stop the very run that turns it off.
        let mut is_needed = table.schemas.current.as_ref().is_none_or(|next| next.options.views == *asked);
        if let Some(worker) = self.worker.as_mut().filter(|_| self.waiting.is_empty()) {
            is_needed &= !worker.publisher.is_up_to_date(&views, layout, version);
            if !is_needed {
                worker.consumer.hold(checkpoint, None).await?;
                worker.catalogs.note_table(TableNote { layout, version, role }, false);
            } else if worker.consumer.held_snapshot.is_none() {
                // The table may have no consumer yet, and its snapshot must not expire before it is published.
                worker.consumer.hold(checkpoint, views::oldest_published_snapshot(layout).await?).await?;
            }
            self.held_snapshot = worker.consumer.held_snapshot;
        }
        if is_needed {
            self.waiting.truncate(MAX_WAITING - 1);
            self.waiting.push_back(Publication {
                views,
                layout: layout.clone(),
                version: version.clone(),
                checkpoint,
                role,
            });
        }
        Ok(())
    }
}

/// The publications of all tables. Those of a table that leaves the pipeline are still carried out.
pub struct Publications {
    lake: Arc<LakeContext>,
    queues: BTreeMap<TableId, TableQueue>,
    /// The tables whose next publication can start, in the order in which they became ready.
    ready: VecDeque<TableId>,
    running: FuturesUnordered<BoxFuture<'static, (TableId, Result<Worker>)>>,
    finished: Vec<(TableId, Result<Worker>)>,
}

impl Publications {
    pub fn new(lake: &Arc<LakeContext>) -> Self {
        let (queues, ready, running, finished) = Default::default();
        Self { lake: lake.clone(), queues, ready, running, finished }
    }

    /// Starts publishing what the tables have just committed.
    pub async fn publish_committed(&mut self, tables: &Tables) -> Result<()> {
        self.publish(tables, true).await
    }

    /// Starts publishing what the members of a group have committed since this one's last checkpoint. A table that
    /// already has a publication waiting is left for the next call.
    pub async fn publish_between_checkpoints(&mut self, tables: &Tables) -> Result<()> {
        self.publish(tables, false).await
    }

    async fn publish(&mut self, tables: &Tables, is_checkpoint: bool) -> Result<()> {
        self.advance()?;
        for (id, table) in tables {
            self.queues.entry(id.clone()).or_insert_with(|| TableQueue::new(&self.lake, &table.stored.folder));
        }
        let follows = self.queues.iter_mut().filter_map(|(id, queue)| Some((id, queue, tables.get(id)?)));
        let follows = follows.map(|(id, queue, table)| async move {
            let was_busy = queue.is_busy();
            queue.enqueue(table, is_checkpoint).await?;
            Ok((!was_busy && queue.is_busy()).then(|| id.clone()))
        });
        let newly_ready = concurrently_with_limit(self.lake.max_concurrent_tables(), follows.collect()).await?;
        self.ready.extend(newly_ready.into_iter().flatten());
        self.queues
            .retain(|id, queue| queue.is_busy() || tables.get(id).is_some_and(|table| table.phase != Phase::Released));
        self.advance()
    }

    /// Waits until a publication has finished. The caller must then call [`advance`](Self::advance). This is cancel
    /// safe.
    pub async fn wait(&mut self) {
        match self.running.next().await {
            Some(finished) => self.finished.push(finished),
            None => std::future::pending().await,
        }
    }

    /// Collects the publications that have ended, and starts the next ones. Fails if one of them has failed.
    pub fn advance(&mut self) -> Result<()> {
        while let Some(Some(finished)) = self.running.next().now_or_never() {
            self.finished.push(finished);
        }
        for (id, worker) in std::mem::take(&mut self.finished) {
            let (worker, Some(queue)) = (worker?, self.queues.get_mut(&id)) else { continue };
            queue.held_snapshot = worker.consumer.held_snapshot;
            queue.worker = Some(worker);
            self.ready.extend(queue.is_busy().then_some(id));
        }
        while self.running.len() < self.lake.max_concurrent_tables()
            && let Some(id) = self.ready.pop_front()
        {
            if let Some(queue) = self.queues.get_mut(&id)
                && let Some(publication) = queue.waiting.pop_front()
                && let Some(worker) = queue.worker.take()
            {
                self.running.push(Job::spawn(worker.publish(publication)).map(|worker| (id, worker)).boxed());
            }
        }
        Ok(())
    }

    /// Waits until the views show the last checkpoint. The wait may be cancelled.
    pub async fn finish(&mut self) -> Result<()> {
        self.advance()?;
        while !self.running.is_empty() {
            self.wait().await;
            self.advance()?;
        }
        Ok(())
    }

    /// Waits for the publications of tables that are leaving the pipeline. The next checkpoint record may omit these
    /// tables, so no later session would retry their publications.
    pub async fn finish_for_leaving_tables(&mut self, tables: &Tables) -> Result<()> {
        let is_leaving = |id: &TableId| tables.get(id).is_none_or(|table| table.phase == Phase::Released);
        if self.queues.iter().any(|(id, queue)| queue.is_busy() && is_leaving(id)) {
            self.finish().await?;
        }
        Ok(())
    }

    /// The oldest snapshot of the table that its consumer is known to hold.
    pub fn held_snapshot(&self, id: &TableId) -> Option<SnapshotId> {
        self.queues.get(id)?.held_snapshot
    }

    pub fn is_busy_with(&self, id: &TableId) -> bool {
        self.queues.get(id).is_some_and(TableQueue::is_busy)
    }

    /// Forgets a table that has been deleted, so that a new table of the same name gets a consumer again.
    pub fn forget(&mut self, id: &TableId) {
        self.queues.remove(id);
    }
}

/// Marks the views of tables that have left the pipeline as read-only. Release 0.1 did not protect their Delta logs
/// from `VACUUM`.
pub async fn protect_former_tables(lake: &LakeContext, followed: &Tables) -> Result<()> {
    let guard = async |id: TableId| {
        let folder = lake.folder(&id).await?;
        let Some(newest) = folder.schemas.latest_id().await? else { return Ok(()) };
        let is_former = |schema: Schema| {
            schema.options.get(OWNER_OPTION) == Some(&lake.pipeline) && schema.options.contains_key(views::VIEWS_OPTION)
        };
        if folder.schemas.get(newest).await.is_ok_and(is_former) { views::upgrade(&folder).await } else { Ok(()) }
    };
    let others = list_tables(&lake.warehouse).await?.into_iter().filter(|id| !followed.contains_key(id));
    concurrently(others.map(guard).collect()).await.map(drop)
}
