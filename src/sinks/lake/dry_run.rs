//! A sink that writes nothing. It only determines which of a lake's tables a real run would not be allowed to write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;

use super::ownership::{Occupant, check_nothing_is_lost};
use super::stored::StoredTable;
use super::{LakeConfig, LakeContext, saved_tables};
use crate::changelog::{Change, CheckpointId, SavedState, TableId, TableSchema};
use crate::connector::{DryRun, Sink, SinkCatalog, SinkContext, SinkPhase, SinkTableInfo, TableSnapshot};
use crate::error::{Error, Kind, Result};
use crate::table::format::Settings;
use crate::table::list_tables;

pub struct LakeDryRun {
    lake: Arc<LakeContext>,
    /// The tables that the pipeline's last checkpoint lists.
    owned_tables: BTreeSet<TableId>,
    /// The columns of the empty tables that someone else has created.
    precreated: BTreeMap<TableId, TableSchema>,
    refusals: BTreeMap<TableId, Error>,
}

impl LakeDryRun {
    pub fn new(config: &LakeConfig, context: &SinkContext) -> Self {
        let lake = LakeContext::new(Some(config.clone()), context);
        Self { lake, owned_tables: BTreeSet::new(), precreated: BTreeMap::new(), refusals: BTreeMap::new() }
    }

    /// Fails if the pipeline may not write the table. Returns the table's columns if a run would have to keep them.
    async fn check_may_write(&self, id: &TableId) -> Result<Option<TableSchema>> {
        match self.lake.check_may_claim(&StoredTable::open(&self.lake, id).await?).await? {
            Occupant::EmptyTable(columns) if !self.lake.may_take_over() => Ok(Some(columns)),
            _ => Ok(None),
        }
    }
}

#[async_trait]
impl Sink for LakeDryRun {
    async fn recover(&mut self, state: Option<&SavedState>) -> Result<()> {
        self.owned_tables = saved_tables(state)?;
        Ok(())
    }

    async fn apply(&mut self, id: TableId, change: Change) -> Result<()> {
        if let Change::CopyStarted { alteration, .. } = change
            && let Some(precreated) = self.precreated.get(&id)
            && let Err(error) = check_nothing_is_lost(&id, precreated, &alteration.schema)
        {
            self.refusals.insert(id, error);
        }
        Ok(())
    }

    async fn prepare(&mut self, _: CheckpointId) -> Result<SavedState> {
        SavedState::from_value(&())
    }

    async fn commit(&mut self) -> Result<Vec<TableSnapshot<SinkPhase>>> {
        Ok(Vec::new())
    }

    fn catalog(&mut self) -> Option<&mut dyn SinkCatalog> {
        Some(self)
    }
}

#[async_trait]
impl SinkCatalog for LakeDryRun {
    fn set_table_options(&mut self, _: &TableId, _: Settings) {}

    async fn inspect(&mut self, id: &TableId, _: Settings) -> Result<SinkTableInfo> {
        if !self.owned_tables.contains(id) {
            match self.check_may_write(id).await {
                Ok(columns) => self.precreated.extend(columns.map(|schema| (id.clone(), schema))),
                Err(error) if error.kind() == Kind::Unreachable => return Err(error),
                Err(error) => drop(self.refusals.insert(id.clone(), error)),
            }
        }
        Ok(SinkTableInfo { schema: self.precreated.get(id).cloned(), combines_rows: false })
    }
}

#[async_trait]
impl DryRun for LakeDryRun {
    async fn try_existing_tables(&mut self) -> Result<()> {
        for id in list_tables(&self.lake.warehouse).await? {
            self.inspect(&id, Settings::new()).await?;
        }
        Ok(())
    }

    fn into_refusals(self: Box<Self>) -> BTreeMap<TableId, Error> {
        self.refusals
    }
}
