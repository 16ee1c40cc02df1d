//! The lake sink: writes the pipeline's tables as Paimon tables, under one memory budget.
//!
//! [`LakeSink`] passes each change to its [`LakeTable`]. It also owns the work that spans tables: flushes, cascades of
//! foreign keys, background maintenance, and the publishing of views, which are Iceberg or Delta metadata for a table's
//! files.
//!
//! A *staged copy* is a table in the pipeline's own folder. It holds a source table's copied rows until the copy is
//! complete and is merged into its target. A *detached* table was rolled back, and ignores all changes until it is
//! copied again.

mod cascades;
mod catalog_keys;
mod checkpoint;
mod columns;
mod commits;
mod compared_copy;
mod config;
mod deferred;
mod descriptor;
mod divergence;
mod dry_run;
mod flushes;
mod group;
mod held;
mod hudi;
mod iceberg_compatibility;
mod iceberg_sink;
mod keyless;
mod lake_table;
mod leftovers;
mod maintenance;
mod options;
mod ownership;
mod rescales;
mod rescue;
mod reuse;
mod rewrites;
mod schedule;
mod schemas;
mod store_keys;
mod stored;
#[cfg(test)]
mod tests;
mod uncommitted;
mod views;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
pub use config::{LakeConfig, PROPERTIES_PREFIX, VIEWS_KEY, WAREHOUSE_KEY};
pub use descriptor::LAKE_KIND;
use futures::stream::BoxStream;
pub use leftovers::abandoned_staged_files;
pub use options::OWNER_OPTION;
pub use rescue::rescue_tags;

use self::cascades::CascadeQueue;
use self::checkpoint::SavedTable;
use self::flushes::Flushes;
use self::hudi::HudiRefreshes;
use self::lake_table::{LakeTable, Phase};
use self::maintenance::BackgroundJobs;
use self::reuse::RenamedRows;
use self::uncommitted::RowSource;
use self::views::Publications;
use crate::catalogs::{CatalogOwner, Catalogs};
use crate::changelog::{Change, ChangeBatch, CheckpointId, SavedState, TableId};
use crate::connector::{
    CatchUp, GroupCommits, Maintenance, MaintenanceShare, ReopenedSink, Role, RowRetention, RowReuse, STAGING_DATABASE,
    Sink, SinkCatalog, SinkContext, SinkPhase, SinkTableInfo, Staging, TableMark, TableSnapshot,
};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::{Folder, MAX_CONCURRENT_CALLS, concurrently, concurrently_with_limit, escape_name};
use crate::table::compact::RewriteResources;
use crate::table::format::Settings;
use crate::table::read::Scan;
use crate::table::views::VIEWS_OPTION;
use crate::table::{
    COMMIT_USER_PREFIX, LookupCache, MergeEngine, Options, ReplacedRetention, TableFolder, list_tables,
};
use crate::units::MIB;

/// The memory reserved for the program itself, for batches in transit, and for a minimal flush and compaction.
const FIXED_MEMORY: usize = 80 * MIB;
const MEMORY_PER_BUSY_TABLE: usize = 4 * MIB;
const MAX_BUSY_TABLES: usize = 128;
/// The reason for a copy that the user has requested.
pub const RECOPY_REQUESTED: &str = "`inlet recopy` requested it";

/// What all tables of one pipeline share.
struct LakeContext {
    /// `None` if a command has opened the sink under a maintenance lease. The sink then changes no options and does no
    /// maintenance.
    pub config: Option<LakeConfig>,
    /// The outside catalogs. A sink without a `config` never starts them.
    pub catalogs: Catalogs,
    /// The table options that transforms have requested.
    requested_options: Mutex<BTreeMap<TableId, Settings>>,
    pub warehouse: Folder,
    pub env: Environment,
    pub pipeline: String,
    /// The Paimon commit user. It is unique to the pipeline in this warehouse, and is the same in every run.
    pub commit_user: String,
    /// The memory budget of the whole process.
    pub memory: usize,
    pub source_can_copy_again: bool,
    pub role: Role,
    pub maintenance_share: MaintenanceShare,
    pub resources: RewriteResources,
    pub search_memory: keyless::SearchMemory,
    lookup_cache: Arc<LookupCache>,
    /// Held during a background rewrite. The memory budget has room for only one at a time.
    pub rewrite_lock: tokio::sync::Mutex<()>,
}

/// Returns the folder that holds a pipeline's checkpoints and staged copies.
fn state_folder(warehouse: &Folder, pipeline: &str) -> Folder {
    warehouse.child("_inlet").child(&escape_name(pipeline))
}

/// Returns the tables that are listed in the lake sink's checkpoint state.
pub fn saved_tables(state: Option<&SavedState>) -> Result<BTreeSet<TableId>> {
    Ok(SavedState::read_or_default::<Vec<TableId>>(state)?.into_iter().collect())
}

impl LakeContext {
    fn new(config: Option<LakeConfig>, context: &SinkContext) -> Arc<Self> {
        let cache_bytes = config.as_ref().map_or(0, |config| config.lookup_cache_bytes);
        Arc::new(Self {
            catalogs: config.as_ref().map(|config| config.catalogs.clone()).unwrap_or_default(),
            config,
            lookup_cache: LookupCache::new(cache_bytes, context.memory, context.env),
            warehouse: context.warehouse.clone(),
            env: context.env.clone(),
            pipeline: context.pipeline.to_owned(),
            commit_user: format!("{COMMIT_USER_PREFIX}{}", context.identity),
            memory: context.memory,
            requested_options: Mutex::default(),
            source_can_copy_again: context.source_can_copy_again,
            role: context.role,
            maintenance_share: context.maintenance_share.clone(),
            resources: RewriteResources::for_memory_budget(context.memory),
            search_memory: Default::default(),
            rewrite_lock: Default::default(),
        })
    }

    async fn folder(&self, id: &TableId) -> Result<TableFolder> {
        let parent = match id.database == STAGING_DATABASE {
            true => state_folder(&self.warehouse, &self.pipeline),
            false => self.warehouse.clone(),
        };
        Ok(TableFolder::open(&parent, id, &self.env).await?.with_lookup_cache(&self.lookup_cache))
    }

    fn options_of(&self, id: &TableId) -> Settings {
        let asked = self.requested_options.lock().unwrap_or_else(PoisonError::into_inner).get(id).cloned();
        let config = self.config.as_ref().filter(|_| id.database != STAGING_DATABASE);
        config.map(|config| config.options_of(id, asked.unwrap_or_default())).unwrap_or_default()
    }

    /// Adds the views that the run's catalogs need to a table's `requested` options. `stored` are its present options.
    /// A table for which views are requested gets exactly those.
    fn request_catalog_views(&self, id: &TableId, requested: &mut Settings, stored: &Settings) {
        let needed = self.catalogs.settings().needed_views();
        if !needed.is_empty() && id.database != STAGING_DATABASE && !requested.contains_key(VIEWS_OPTION) {
            let present = stored.get(VIEWS_OPTION).map_or("none", String::as_str);
            requested.insert(VIEWS_OPTION.into(), config::with_views(present, &needed));
        }
    }

    /// The memory for the write buffers of all tables. The rest of the budget is for batches in transit, Parquet
    /// encoders, compaction, and what the allocator holds back.
    fn buffer_bytes(&self) -> usize {
        (self.memory.saturating_sub(FIXED_MEMORY) / 2).clamp(self.memory * 3 / 16, self.memory * 3 / 8)
    }

    /// How many tables may flush or commit concurrently. Checkpointing one table takes nine sequential requests, so on
    /// an object store many tables must be processed at the same time.
    fn max_concurrent_tables(&self) -> usize {
        match self.warehouse.is_remote() {
            true => (self.memory / MEMORY_PER_BUSY_TABLE).clamp(MAX_CONCURRENT_CALLS, MAX_BUSY_TABLES),
            false => MAX_CONCURRENT_CALLS,
        }
    }

    /// The memory for queued cascades. It counts against the memory for write buffers.
    fn cascade_bytes(&self) -> usize {
        self.memory / 8
    }
}

type Tables = BTreeMap<TableId, LakeTable>;

pub struct LakeSink {
    lake: Arc<LakeContext>,
    tables: Tables,
    cascades: CascadeQueue,
    flushes: Flushes,
    maintenance: BackgroundJobs,
    views: Publications,
    hudi: HudiRefreshes,
    /// The tables that were reset after a [divergence], which has not been reported to the pipeline yet. A table has
    /// diverged if the log updates or deletes a row that the lake does not have.
    diverged: BTreeMap<TableId, Error>,
    /// The rows of the tables whose source tables have been renamed since the last checkpoint.
    renamed: BTreeMap<TableId, RenamedRows>,
    wants_old_images: bool,
}

impl LakeSink {
    pub fn new(config: Option<LakeConfig>, context: &SinkContext) -> Self {
        let lake = LakeContext::new(config, context);
        Self {
            wants_old_images: lake.config.as_ref().is_some_and(LakeConfig::wants_old_images),
            cascades: CascadeQueue::default(),
            flushes: Flushes::new(&lake),
            maintenance: BackgroundJobs::new(&lake),
            views: Publications::new(&lake),
            hudi: HudiRefreshes::new(&lake),
            diverged: BTreeMap::new(),
            renamed: BTreeMap::new(),
            tables: Tables::new(),
            lake,
        }
    }

    /// Whether a table that the pipeline has, or may take over, needs old images.
    async fn any_table_wants_old_images(lake: &LakeContext, tables: &Tables) -> Result<bool> {
        let wants = async |id: TableId| {
            if let Some(table) = tables.get(&id) {
                return Ok(table.schemas.current.as_ref().is_some_and(|layout| layout.options.needs_old_images()));
            }
            let folder = lake.folder(&id).await?;
            let Some(newest) = folder.schemas.latest_id().await? else { return Ok(false) };
            // A table that cannot be read is rejected later, when a change for it arrives.
            Ok(folder.schemas.get(newest).await.is_ok_and(|schema| {
                Options::from_stored(&schema.options).is_ok_and(|options| options.needs_old_images())
            }))
        };
        Ok(concurrently(list_tables(&lake.warehouse).await?.into_iter().map(wants).collect()).await?.contains(&true))
    }

    /// Returns a table that is about to be truncated or dropped. If a tag must preserve the table's rows, the rows
    /// since the last checkpoint are first queued as a separate commit.
    async fn prepare_for_removal(&mut self, id: &TableId) -> Result<&mut LakeTable> {
        let table = self.table(id).await?;
        if table.tag_retention == ReplacedRetention::Forever && table.phase == Phase::Live {
            self.flushes.flush_table(&mut self.tables, id).await?;
            self.table(id).await?.queue_superseded_commit().await?;
        }
        self.table(id).await
    }

    /// Returns the table, after opening and claiming it if it is new to the pipeline.
    async fn table(&mut self, id: &TableId) -> Result<&mut LakeTable> {
        if !self.tables.contains_key(id) {
            // The future is boxed because it is large. Otherwise each caller would have room for it on its stack.
            let open = Box::pin(async {
                let mut table = LakeTable::open(&self.lake, id).await?;
                table.claim().await?;
                table.apply_options().await.map(|()| table)
            });
            let table = open.await?;
            self.tables.insert(id.clone(), table);
        }
        self.tables.get_mut(id).ok_or_else(|| Error::internal("a table vanished"))
    }
}

#[async_trait]
impl Sink for LakeSink {
    async fn recover(&mut self, state: Option<&SavedState>) -> Result<()> {
        let saved: Vec<SavedTable> = SavedState::read_or_default(state)?;
        let restored = concurrently(saved.into_iter().map(|table| table.restore(&self.lake)).collect()).await?;
        self.tables = restored.into_iter().flatten().map(|table| (table.id().clone(), table)).collect();
        self.wants_old_images = self.wants_old_images
            || (self.lake.config.is_some() && Self::any_table_wants_old_images(&self.lake, &self.tables).await?);
        if self.lake.config.is_some() && self.lake.role != Role::Follower {
            views::protect_former_tables(&self.lake, &self.tables).await?;
            let LakeContext { catalogs, warehouse, env, pipeline, .. } = &*self.lake;
            let has_written = &|options: &Settings| options.get(OWNER_OPTION) == Some(pipeline);
            let (takes_over, tables) = (self.lake.may_take_over(), self.tables.keys().cloned().collect());
            Box::pin(catalogs.start(CatalogOwner { warehouse, env, pipeline, takes_over, tables, has_written }))
                .await?;
        } else {
            self.lake.catalogs.hand_over();
        }
        Ok(())
    }

    async fn apply(&mut self, id: TableId, change: Change) -> Result<()> {
        let Some(change) = held::hold(self, &id, change).await? else { return Ok(()) };
        let Some(change) = rewrites::defer(self, &id, change).await? else { return Ok(()) };
        if !self.should_apply(&id, &change)? {
            return Ok(());
        }
        let is_detached = self.tables.get(&id).is_some_and(|table| table.phase == Phase::Detached);
        let change = match change {
            Change::Cascade(mut cascade) => {
                compared_copy::check_cascade(&mut self.tables, &id, &cascade)?;
                self.cascades.postponed.restore(&mut cascade);
                CascadeQueue::prune(&mut cascade, &self.tables).map(|()| Change::Cascade(cascade))?
            }
            Change::Drop if is_detached => Change::Release,
            Change::CopyStarted { .. } | Change::Release => change,
            _ if is_detached => return Ok(()),
            Change::Rows(batch) => Change::Rows(self.table(&id).await?.schemas.conform(batch)?),
            Change::CopiedRows(batch) => Change::CopiedRows(self.table(&id).await?.schemas.conform(batch)?),
            change => change,
        };
        if !matches!(change, Change::Rows(_) | Change::CopiedRows(_) | Change::ChunkCopied { .. } | Change::Cascade(_))
        {
            self.cascades.resolve(&mut self.tables, &mut self.flushes).await?;
        }
        match change {
            Change::Rows(batch) if self.cascades.holds_back(&id) => self.cascades.push_rows(id, batch),
            Change::Cascade(cascade) => self.cascades.push_cascade(cascade),
            Change::Rows(batch) => self.table(&id).await?.push(RowSource::Log, batch)?,
            Change::CopiedRows(batch) => self.table(&id).await?.push(RowSource::Copy, batch)?,
            Change::Schema(schema) => {
                self.flushes.flush_table(&mut self.tables, &id).await?;
                self.table(&id).await?.evolve(schema).await?;
            }
            Change::Alter(alteration) => {
                self.flushes.flush_table(&mut self.tables, &id).await?;
                self.table(&id).await?.alter(alteration).await?;
            }
            Change::CopyStarted { alteration, size } => {
                self.cascades.postponed.forget(&id);
                self.table(&id).await?.start_copy(&alteration, size)?;
            }
            Change::CopyResumed => {
                self.flushes.flush_table(&mut self.tables, &id).await?;
                self.table(&id).await?.resume_copy()?;
            }
            Change::ChunkCopied { .. } => {}
            Change::PartialCopyStarted(_) | Change::RenamedAway | Change::CopiedFrom(_) => {
                return Err(Error::internal("routing has passed on a change that is only for routing"));
            }
            Change::AllRowsCopied => {
                self.flushes.flush_table(&mut self.tables, &id).await?;
                cascades::correct_copy(&id, &mut self.tables, &mut self.flushes).await?;
                self.flushes.flush_table(&mut self.tables, &id).await?;
                compared_copy::apply_differences(self, &id).await?;
            }
            Change::CopyFinished => {
                self.flushes.flush_table(&mut self.tables, &id).await?;
                compared_copy::apply_differences(self, &id).await?;
                self.table(&id).await?.finish_copy().await?;
            }
            Change::Truncate => self.prepare_for_removal(&id).await?.truncate(),
            Change::Drop => self.prepare_for_removal(&id).await?.drop_table(),
            Change::Release => self.table(&id).await?.release(),
        }
        if self.cascades.bytes() > self.lake.cascade_bytes() {
            self.cascades.resolve(&mut self.tables, &mut self.flushes).await?;
        }
        self.stay_in_budget().await
    }

    async fn check_rows(&mut self) -> Result<()> {
        held::release_all(self).await?;
        rewrites::finish_ended(self).await?;
        self.look_up_changed_rows().await
    }

    fn take_diverged(&mut self) -> Option<(TableId, Error)> {
        self.diverged.pop_first()
    }

    async fn roll_back(&mut self, id: &TableId) -> Result<Option<SinkTableInfo>> {
        self.cascades.resolve(&mut self.tables, &mut self.flushes).await?;
        self.cascades.postponed.forget(id);
        self.diverged.remove(id);
        let Some(table) = self.tables.get_mut(id) else { return Ok(None) };
        let schema = table.roll_back().await?;
        Ok(schema.map(|schema| SinkTableInfo { schema: Some(schema), combines_rows: false }))
    }

    async fn prepare(&mut self, checkpoint: CheckpointId) -> Result<SavedState> {
        held::release_all(self).await?;
        self.require_no_divergence()?;
        self.renamed.clear();
        self.views.finish_for_leaving_tables(&self.tables).await?;
        self.cascades.resolve(&mut self.tables, &mut self.flushes).await?;
        self.flushes.flush_all(&mut self.tables).await?;
        Box::pin(rescales::prepare_ended(&mut self.tables, &mut self.views)).await?;
        let prepares = self.tables.values_mut().map(|table| table.prepare(checkpoint));
        let saved = concurrently_with_limit(self.lake.max_concurrent_tables(), prepares.collect()).await?;
        SavedState::from_value(&Vec::from_iter(saved.into_iter().flatten()))
    }

    async fn commit(&mut self) -> Result<Vec<TableSnapshot<SinkPhase>>> {
        let snapshots = concurrently_with_limit(
            self.lake.max_concurrent_tables(),
            self.tables.values_mut().map(LakeTable::commit).collect(),
        )
        .await?;
        if self.lake.role != Role::Follower {
            self.views.publish_committed(&self.tables).await?;
        }
        // An `inlet table` command has no main loop that would collect finished publications, so it waits for them
        // here.
        if self.lake.config.is_none() {
            self.views.finish().await?;
        }
        let released = Vec::from_iter(self.tables.extract_if(.., |_, table| table.phase == Phase::Released));
        for (_, table) in released.iter().filter(|(id, _)| id.database == STAGING_DATABASE) {
            table.stored.folder.remove().await?;
        }
        Ok(snapshots.into_iter().flatten().filter(|snapshot| snapshot.id.database != STAGING_DATABASE).collect())
    }

    fn tables_needing_copy(&self) -> BTreeMap<TableId, String> {
        let asked = self.tables.iter().filter(|(_, table)| table.needs_copy);
        let reason = |table: &LakeTable| match table.has_lost_its_copy {
            true => "its copy was interrupted, and cannot be resumed",
            false => RECOPY_REQUESTED,
        };
        asked.map(|(id, table)| (id.clone(), reason(table).into())).collect()
    }

    fn wants_old_images(&self) -> bool {
        self.wants_old_images
    }

    fn catalog(&mut self) -> Option<&mut dyn SinkCatalog> {
        Some(self)
    }

    fn staging(&mut self) -> Option<&mut dyn Staging> {
        Some(self)
    }

    fn row_reuse(&mut self) -> Option<&mut dyn RowReuse> {
        Some(self)
    }

    fn row_retention(&mut self) -> Option<&mut dyn RowRetention> {
        Some(self)
    }

    fn maintenance(&mut self) -> Option<&mut dyn Maintenance> {
        Some(self)
    }

    fn group_commits(&mut self) -> Option<&mut dyn GroupCommits> {
        Some(self)
    }
}

#[async_trait]
impl SinkCatalog for LakeSink {
    fn set_table_options(&mut self, id: &TableId, options: Settings) {
        if !options.is_empty() {
            let mut asked = self.lake.requested_options.lock().unwrap_or_else(PoisonError::into_inner);
            asked.entry(id.clone()).or_default().extend(options);
        }
    }

    async fn inspect(&mut self, id: &TableId, options: Settings) -> Result<SinkTableInfo> {
        held::release(self, id).await?;
        let before = self.lake.options_of(id);
        self.set_table_options(id, options);
        let mut asked = self.lake.options_of(id);
        if asked != before && self.tables.contains_key(id) {
            self.flushes.flush_table(&mut self.tables, id).await?;
            self.table(id).await?.apply_options().await?;
        }
        let table = self.table(id).await?;
        let layout = table.schemas.current.as_ref().filter(|_| table.phase != Phase::Dropped);
        Options::normalize_for_java(&mut asked);
        let engine = Options::from_stored(&asked).map_err(Error::usage)?.merging.engine;
        Ok(SinkTableInfo {
            schema: layout.map(|layout| layout.schema.table_schema()),
            combines_rows: table
                .schemas
                .current
                .iter()
                .map(|layout| layout.engine.kind)
                .chain([engine])
                .any(|kind| kind != MergeEngine::Deduplicate),
        })
    }
}

#[async_trait]
impl Staging for LakeSink {
    async fn staged_rows(&mut self, id: &TableId) -> Result<BoxStream<'static, Result<ChangeBatch>>> {
        let table = reuse::flushed_table(self, id).await?;
        Ok(Scan::full(&table.rows_layout()?, &table.flushed_files())?.inserts())
    }
}

#[async_trait]
impl RowRetention for LakeSink {
    fn keep_replaced_rows(&mut self, id: &TableId) {
        if let Some(table) = self.tables.get_mut(id) {
            table.tag_retention = ReplacedRetention::Forever;
        }
    }

    async fn keep_committed_rows(&mut self) -> Result<()> {
        let rescues = self.tables.values_mut().map(|table| table.rescue_tags.add(&table.stored));
        concurrently_with_limit(self.lake.max_concurrent_tables(), rescues.collect()).await?;
        Ok(())
    }
}

#[async_trait]
impl Maintenance for LakeSink {
    async fn wait_for_maintenance(&mut self) {
        tokio::select! {
            biased;
            () = self.views.wait() => {}
            () = self.maintenance.wait() => {}
            () = self.hudi.wait() => {}
        }
    }

    async fn maintain(&mut self) -> Result<()> {
        self.views.advance()?;
        self.hudi.advance(&mut self.tables);
        self.maintenance.advance(&mut self.tables).await
    }

    async fn catch_up(&mut self, until: CatchUp) -> Result<()> {
        // Expiry cannot remove a snapshot until the views have published a later one.
        if until == CatchUp::UntilIdle {
            self.views.finish().await?;
        }
        self.maintenance.catch_up(&mut self.tables, &mut self.views, until).await?;
        if self.lake.role == Role::Leader {
            self.views.publish_between_checkpoints(&self.tables).await?;
        }
        Box::pin(self.hudi.catch_up(&mut self.tables, &mut self.views, until)).await?;
        rescales::start_due(&mut self.tables, until).await;
        Ok(())
    }

    async fn wait_for_rewrites(&mut self) -> bool {
        // A held schema change may need a rewrite too. The caller's `check_rows` starts it.
        let mut has_rewrite = self.tables.values().any(|table| table.held.is_some());
        for table in self.tables.values_mut() {
            if let Some(rewrite) = &mut table.background_rewrite {
                rewrite.wait().await;
                has_rewrite = true;
            }
        }
        has_rewrite
    }

    async fn finish_publishing(&mut self) -> Result<()> {
        Box::pin(self.hudi.finish(&mut self.tables)).await?;
        self.views.finish().await
    }
}

impl ReopenedSink for LakeSink {
    fn mark(&mut self, id: &TableId, mark: TableMark) {
        let Some(table) = self.tables.get_mut(id) else { return };
        match mark {
            TableMark::NeedsCopy => table.needs_copy = table.phase != Phase::Dropped,
            TableMark::RollingBack if self.lake.source_can_copy_again => table.detach(),
            TableMark::RollingBack => {
                table.may_roll_back = true;
                table.uncommitted.has_distinct_keys = false;
            }
        }
    }
}

#[cfg(any(test, fuzzing))]
pub fn parse_saved(state: &SavedState) -> Option<()> {
    state.read::<Vec<SavedTable>>().ok().map(drop)
}
