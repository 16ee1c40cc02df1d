//! The catalogs of a running pipeline. The sink tells them what has changed, and never waits for them.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::files::CatalogFolder;
use super::queue::Queue;
use super::registrar::{OnFailure, Permission, Registrar, Registration, Target};
use super::settings::CatalogSettings;
use super::worker::Worker;
use crate::changelog::TableId;
use crate::connector::{CatalogState, Findings, OutsideCatalogs, STAGING_DATABASE};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::storage::{Folder, concurrently};
use crate::table::format::Settings;
use crate::table::{Layout, TableFolder, Version};

/// For this long, the end of a run keeps trying a catalog that cannot be reached.
const RETRY_TIME: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a run that is stopped waits for its catalogs, and then for the write of their states.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// What a table is to its pipeline.
#[derive(Clone, Copy, PartialEq)]
pub enum TableRole {
    Followed,
    /// The table has left the pipeline, and keeps its rows and its entries.
    Former,
    Dropped,
}

/// A table as it has just been committed.
#[derive(Clone, Copy)]
pub struct TableNote<'a> {
    pub layout: &'a Arc<Layout>,
    pub version: &'a Version,
    pub role: TableRole,
}

/// The pipeline that starts its catalogs.
pub struct CatalogOwner<'a> {
    pub warehouse: &'a Folder,
    pub env: &'a Environment,
    pub pipeline: &'a str,
    pub takes_over: bool,
    /// The tables of the pipeline's newest checkpoint.
    pub tables: BTreeSet<TableId>,
    /// Whether a table with these options was written by the pipeline.
    pub has_written: &'a (dyn Fn(&Settings) -> bool + Sync),
}

/// A handle that is shared by all sessions of a run. The tasks end when its last clone is dropped.
#[derive(Clone, Default)]
pub struct Catalogs {
    settings: CatalogSettings,
    running: Arc<OnceLock<Running>>,
}

struct Running {
    env: Environment,
    workers: Vec<Arc<Worker>>,
    /// Is cancelled once the pipeline's tables have left the catalogs that the run no longer names.
    have_left: CancellationToken,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

/// A catalog that the pipeline's tables have to leave.
struct FormerCatalog {
    registrar: Registrar,
    tables: Vec<TableFolder>,
}

impl Catalogs {
    pub fn new(settings: CatalogSettings) -> Self {
        Self { settings, running: Arc::default() }
    }

    pub fn settings(&self) -> &CatalogSettings {
        &self.settings
    }

    /// Call this at the start of each session, before any note. It reads the lake, and contacts no catalog.
    pub async fn start(&self, owner: CatalogOwner<'_>) -> Result<()> {
        match self.running.get() {
            // A command may have changed the tables between the sessions.
            Some(running) => running.workers.iter().for_each(|worker| worker.queue().resume()),
            None => {
                let (workers, former) = prepare(&self.settings, &owner).await?;
                self.running.get_or_init(|| Running::spawn(workers, former, &owner));
            }
        }
        Ok(())
    }

    /// Call this in place of [`start`](Self::start) if another member of the consumer group publishes the tables.
    pub fn hand_over(&self) {
        self.workers().for_each(|worker| worker.queue().hand_over());
    }

    fn workers(&self) -> impl Iterator<Item = &Arc<Worker>> {
        self.running.get().into_iter().flat_map(|running| &running.workers)
    }

    /// Notes a table whose views, if it has any, show this version. `is_published` says that they have just been written.
    pub fn note_table(&self, note: TableNote, is_published: bool) {
        let id = &note.layout.folder.id;
        if id.database != STAGING_DATABASE {
            self.note(|queue, env| {
                queue.note_table(note, env.now()) || (is_published && queue.note_view_change(id, env.now()))
            });
        }
    }

    /// Notes that a table's views have changed, which they can also do without a commit to the table.
    pub fn note_view_change(&self, table: &TableId) {
        self.note(|queue, env| queue.note_view_change(table, env.now()));
    }

    fn note(&self, is_change: impl Fn(&mut Queue, &Environment) -> bool) {
        let Some(running) = self.running.get() else { return };
        for worker in &running.workers {
            if is_change(&mut worker.queue(), &running.env) {
                worker.wake();
            }
        }
    }
}

/// Finds the catalogs that the run keeps current, and those that its tables leave.
async fn prepare(
    settings: &CatalogSettings,
    owner: &CatalogOwner<'_>,
) -> Result<(Vec<Arc<Worker>>, Vec<FormerCatalog>)> {
    let CatalogOwner { warehouse, env, pipeline, takes_over, .. } = *owner;
    let mut folders = CatalogFolder::all(warehouse).await?;
    let named = settings.named.as_deref().unwrap_or_default();
    for address in named {
        let folder = CatalogFolder::new(warehouse, address);
        if !folders.iter().any(|stored| stored.id == folder.id && stored.address == *address) {
            folder.write_description().await?;
            folders.retain(|stored| stored.id != folder.id);
            folders.push(folder);
        }
    }
    let (mut workers, mut former) = (Vec::new(), Vec::new());
    for folder in folders {
        let (is_here, marked) = (folder.warehouse_url == warehouse.url(), folder.marked_tables().await?);
        let is_named = is_here && named.contains(&folder.address);
        let (mut own, deleted) = own_tables(&marked, owner).await?;
        let is_used = is_named || !own.is_empty();
        if is_used {
            own.extend(deleted);
        }
        if is_named || (is_used && is_here && settings.named.is_none()) {
            let mut queue = Queue::new(&folder.address, is_named, marked, folder.read_state(pipeline).await?);
            for table in own.into_iter().filter(|table| !owner.tables.contains(&table.id)) {
                match Target::read(table, false).await {
                    Ok(target) => queue.add_former_table(target, env.now()),
                    Err(error) if error.kind() == Kind::Unreachable => return Err(error),
                    Err(error) => tracing::warn!("an entry in {} stays as it is: {error}", folder.address),
                }
            }
            let permission = if takes_over && is_named { Permission::TakeOver } else { Permission::Create };
            workers.push(Worker::new(Registrar::new(folder, &settings.access, permission), queue, pipeline, env));
        } else {
            folder.delete_state(pipeline).await?;
            let registrar = Registrar::new(folder, &settings.access, Permission::UpdateOnly);
            former.extend(is_used.then_some(FormerCatalog { registrar, tables: own }));
        }
    }
    Ok((workers, former))
}

/// Of the `marked` tables, returns those that the pipeline writes or has written, and those that have been deleted.
async fn own_tables(
    marked: &BTreeSet<TableId>,
    owner: &CatalogOwner<'_>,
) -> Result<(Vec<TableFolder>, Vec<TableFolder>)> {
    let tables = concurrently(marked.iter().map(|id| find_owner(id, owner)).collect()).await?;
    let select =
        |wanted| tables.iter().filter(|(_, is_own)| *is_own == wanted).map(|(table, _)| table.clone()).collect();
    Ok((select(Some(true)), select(None)))
}

/// Returns the table's folder, and whether the pipeline has written the table. That is `None` if the table is gone.
async fn find_owner(id: &TableId, owner: &CatalogOwner<'_>) -> Result<(TableFolder, Option<bool>)> {
    let table = TableFolder::open(owner.warehouse, id, owner.env).await?;
    if owner.tables.contains(id) {
        return Ok((table, Some(true)));
    }
    let Some(newest) = table.schemas.latest_id().await? else { return Ok((table, None)) };
    let is_own = match table.schemas.get(newest).await {
        Err(error) if error.kind() == Kind::Unreachable => return Err(error),
        schema => schema.is_ok_and(|schema| (owner.has_written)(&schema.options)),
    };
    Ok((table, Some(is_own)))
}

impl FormerCatalog {
    async fn leave(&self, warehouse_url: &str) -> Result<()> {
        let CatalogFolder { address, warehouse_url: original, .. } = &self.registrar.folder;
        if original == warehouse_url {
            return self.registrar.withdraw(&self.tables, OnFailure::Forget).await;
        }
        // The original may still be in use, so its catalog is not even contacted.
        tracing::warn!(
            "the entries in {address} are for {original}, and this run leaves them alone; if this warehouse replaces \
             that one, run once with --catalog and --take-over"
        );
        for table in &self.tables {
            self.registrar.forget(table, &mut Registration::default()).await?;
        }
        Ok(())
    }
}

impl Running {
    fn spawn(workers: Vec<Arc<Worker>>, former: Vec<FormerCatalog>, owner: &CatalogOwner) -> Self {
        let (have_left, warehouse_url, mut tasks) = (CancellationToken::new(), owner.warehouse.url(), Vec::new());
        let leaving = have_left.clone().drop_guard();
        if !former.is_empty() {
            tasks.push(tokio::spawn(async move {
                let _leaving = leaving;
                for catalog in former {
                    if let Err(error) = catalog.leave(&warehouse_url).await {
                        tracing::warn!(
                            "cannot leave {}, which the next run tries again: {error}",
                            catalog.registrar.address()
                        );
                    }
                }
            }));
        }
        for worker in &workers {
            let (updater, reporter, have_left) = (worker.clone(), worker.clone(), have_left.clone());
            tasks.push(tokio::spawn(async move {
                // A former catalog may be this one under another URL, or with another format.
                have_left.cancelled().await;
                updater.keep_current().await;
            }));
            tasks.push(tokio::spawn(async move { reporter.keep_reporting().await }));
        }
        Self {
            env: owner.env.clone(),
            workers,
            have_left,
            _tasks: tasks.into_iter().map(AbortOnDropHandle::new).collect(),
        }
    }

    async fn catch_up(&self) {
        self.have_left.cancelled().await;
        join_all(self.workers.iter().map(|worker| catch_up(worker))).await;
    }
}

async fn catch_up(worker: &Worker) {
    let deadline = Instant::now() + RETRY_TIME;
    loop {
        worker.try_all_now().await;
        let state = worker.queue().state();
        if state.outage.is_none() || state.tables_behind == 0 || deadline <= Instant::now() {
            return;
        }
        sleep(RETRY_PAUSE).await;
    }
}

#[async_trait]
impl OutsideCatalogs for Catalogs {
    fn are_named(&self) -> bool {
        self.settings.named.as_ref().is_some_and(|named| !named.is_empty())
    }

    fn states(&self) -> Vec<CatalogState> {
        let workers = self.workers().filter(|worker| !worker.queue().is_handed_over);
        let mut states = Vec::from_iter(workers.map(|worker| worker.queue().state()));
        states.sort_by(|one, other| one.catalog.cmp(&other.catalog));
        states
    }

    async fn finish(&self, stop: &CancellationToken) -> Result<()> {
        let Some(running) = self.running.get() else { return Ok(()) };
        tokio::select! {
            () = running.catch_up() => {}
            () = stop.cancelled().then(|()| sleep(STOP_TIMEOUT)) => {}
        }
        for worker in &running.workers {
            let state = worker.queue().state();
            // The state is only a report, so a failure to store it does not fail the run.
            let _ = timeout(STOP_TIMEOUT, worker.store_state(state)).await;
        }
        self.states().iter().try_for_each(require_current)
    }

    async fn check(
        &self,
        warehouse: &Folder,
        tables: &[TableId],
        takes_over: bool,
        env: &Environment,
        findings: &mut Findings,
    ) {
        super::check::check(&self.settings, warehouse, tables, takes_over, env, findings).await;
    }
}

fn require_current(state: &CatalogState) -> Result<()> {
    let CatalogState { catalog, tables_behind: count, .. } = state;
    if *count == 0 {
        return Ok(());
    }
    let behind = format!("the catalog {catalog} is behind in {count} of the lake's tables");
    Err(match (&state.outage, state.refused_tables.first_key_value()) {
        (Some(outage), _) => {
            Error::unreachable(format!("{behind}: {}", outage.error)).help(format!("{}; then run again", outage.help))
        }
        (None, Some((table, refusal))) => {
            Error::setup(format!("{behind}: {table}: {}", refusal.error)).help(&refusal.help)
        }
        (None, None) => Error::unreachable(behind).help("run again"),
    })
}
