//! The lake sink: keeps one Paimon table for each source table, under one memory budget.

mod cascades;
mod checkpoint;
mod config;
mod flushes;
mod keyless;
mod lake_table;
mod schemas;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
pub use config::{LakeConfig, PROPERTIES_PREFIX, WAREHOUSE_KEY};

use self::cascades::Window;
use self::checkpoint::SavedTable;
use self::flushes::Flushes;
use self::lake_table::{LakeTable, Lane, Phase};
use self::upkeep::Upkeep;
use super::{CatchUp, Sink, TableCut};
use crate::changelog::{Change, CheckpointId, TableId};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::storage::{Folder, concurrently};
use crate::units::MIB;

/// What all tables of one pipeline share.
pub struct Lake {
    pub config: LakeConfig,
    pub warehouse: Folder,
    pub host: Host,
    pub pipeline: String,
    /// Unique to the pipeline in this warehouse, and the same in every run.
    pub commit_user: String,
    /// The budget of the whole process.
    pub memory: usize,
    /// Whether a table may lose a column, or see one renamed.
    pub may_drop_columns: bool,
    pub searches: keyless::Searches,
}

impl Lake {
    /// The rest is for batches in transit, Parquet encoders, compaction and what the allocator holds back.
    fn buffer_bytes(&self) -> usize {
        self.memory * 3 / 8
    }

    /// Taken from the buffers' share while cascades wait.
    fn cascade_bytes(&self) -> usize {
        self.memory / 8
    }

    /// A merge holds one row group for each of its runs.
    fn row_group_bytes(&self) -> usize {
        (self.memory / 128).clamp(MIB / 2, 64 * MIB)
    }
}

type Tables = BTreeMap<TableId, LakeTable>;

pub struct LakeSink {
    lake: Arc<Lake>,
    tables: Tables,
    cascades: Window,
    flushes: Flushes,
    upkeep: Upkeep,
}

impl LakeSink {
    pub fn new(lake: Lake) -> Self {
        let lake = Arc::new(lake);
        Self {
            cascades: Window::default(),
            flushes: Flushes::new(&lake),
            upkeep: Upkeep::new(&lake),
            tables: Tables::new(),
            lake,
        }
    }

    async fn table(&mut self, id: &TableId) -> Result<&mut LakeTable> {
        if !self.tables.contains_key(id) {
            self.tables.insert(id.clone(), LakeTable::open(&self.lake, id).await?);
        }
        self.tables.get_mut(id).ok_or_else(|| Error::internal("a table vanished"))
    }
}

#[async_trait]
impl Sink for LakeSink {
    async fn recover(&mut self, state: Option<&serde_json::Value>) -> Result<()> {
        let saved: Vec<SavedTable> = match state {
            Some(state) => serde_json::from_value(state.clone()).map_err(Error::internal)?,
            None => Vec::new(),
        };
        let restored = concurrently(saved.into_iter().map(|table| table.restore(&self.lake)).collect()).await?;
        self.tables = restored.into_iter().map(|table| (table.folder.id.clone(), table)).collect();
        Ok(())
    }

    async fn apply(&mut self, id: TableId, change: Change) -> Result<()> {
        if !matches!(change, Change::Rows(_) | Change::CopiedRows(_) | Change::CopiedChunk | Change::Cascade(_)) {
            self.cascades.resolve(&mut self.tables, &mut self.flushes).await?;
        }
        match change {
            Change::Rows(batch) if self.cascades.holds_back(&id) => self.cascades.push_rows(id, batch),
            Change::Cascade(cascade) => self.cascades.push_cascade(cascade),
            Change::Rows(batch) => self.table(&id).await?.push(Lane::Logged, batch),
            Change::CopiedRows(batch) => self.table(&id).await?.push(Lane::Copied, batch),
            Change::Schema(schema) => {
                self.flushes.flush_table(&mut self.tables, &id).await?;
                self.table(&id).await?.evolve(schema).await?;
            }
            Change::Alter(alteration) => {
                self.flushes.flush_table(&mut self.tables, &id).await?;
                self.table(&id).await?.alter(alteration).await?;
            }
            Change::CopyStarted { alteration, size } => self.table(&id).await?.start_copy(&alteration, size)?,
            Change::CopiedChunk => {}
            Change::CopiedAll => {
                self.flushes.flush_table(&mut self.tables, &id).await?;
                cascades::correct_copy(&id, &mut self.tables, &mut self.flushes).await?;
                self.flushes.flush_table(&mut self.tables, &id).await?;
            }
            Change::CopyFinished => {
                self.flushes.flush_table(&mut self.tables, &id).await?;
                self.table(&id).await?.finish_copy()?;
            }
            Change::Truncate => self.table(&id).await?.truncate(),
            Change::Drop => self.table(&id).await?.drop_table(),
            Change::Release => self.table(&id).await?.release(),
        }
        if self.cascades.bytes() > self.lake.cascade_bytes() {
            self.cascades.resolve(&mut self.tables, &mut self.flushes).await?;
        }
        self.flushes
            .stay_in_budget(&mut self.tables, self.lake.buffer_bytes().saturating_sub(self.cascades.bytes()))
            .await
    }

    async fn prepare(&mut self, checkpoint: CheckpointId) -> Result<serde_json::Value> {
        self.cascades.resolve(&mut self.tables, &mut self.flushes).await?;
        self.flushes.flush_all(&mut self.tables).await?;
        let saved = concurrently(self.tables.values_mut().map(|table| table.prepare(checkpoint)).collect()).await?;
        serde_json::to_value(Vec::from_iter(saved.into_iter().flatten())).map_err(Error::internal)
    }

    async fn commit(&mut self) -> Result<Vec<TableCut>> {
        let cuts = concurrently(self.tables.values_mut().map(LakeTable::commit).collect()).await?;
        self.tables.retain(|_, table| table.phase != Phase::Released);
        Ok(cuts.into_iter().flatten().collect())
    }

    async fn needs_tending(&mut self) {
        self.upkeep.wait().await;
    }

    async fn tend(&mut self) -> Result<()> {
        self.upkeep.tend(&mut self.tables).await
    }

    async fn catch_up(&mut self, until: CatchUp) -> Result<()> {
        self.upkeep.catch_up(&mut self.tables, until).await
    }
}
