//! The state of a database source that a checkpoint stores.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::copies::ChunkProgress;
use super::{SnapshotProgress, SourceSchema};
use crate::changelog::{SourceState, TableId};
use crate::error::Result;
use crate::sources::mapping::{MappingPlan, TypeAdjustments, TypeMapping};

#[derive(Serialize, Deserialize)]
pub(super) struct SavedDatabaseState<S> {
    /// What [`LogReader::log_state`](super::LogReader::log_state) returned.
    #[serde(rename = "memo")]
    pub log_state: serde_json::Value,
    pub tables: Vec<SavedTable<S>>,
    #[serde(default)]
    pub mapping: TypeMapping,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedTable<S> {
    #[serde(flatten)]
    pub id: TableId,
    #[serde(rename = "shape")]
    pub source_schema: Arc<S>,
    /// The progress of the table's copy, if it has an unfinished one.
    pub copy: Option<ChunkProgress>,
    /// Set if a copy in one snapshot may go on in a new one. `copy` then says that the table needs a new copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot_progress: Option<SnapshotProgress>,
    /// The adjustments that the values so far have made to the table's lake types.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub learned: Option<TypeAdjustments>,
}

impl<S: SourceSchema> SavedTable<S> {
    /// How the table's columns mapped to the lake's at the checkpoint. `mapping` must be that checkpoint's.
    pub fn plan(&self, mapping: &TypeMapping) -> MappingPlan {
        self.source_schema
            .plan(&self.id, mapping)
            .with_adjustments(self.learned.as_ref().unwrap_or(&TypeAdjustments::default()))
    }
}

/// The tables that were followed at the barrier that `state` is from.
pub fn saved_schemas<S: SourceSchema>(state: &SourceState) -> Result<Vec<(TableId, Arc<S>)>> {
    Ok(state
        .details
        .read::<SavedDatabaseState<S>>()?
        .tables
        .into_iter()
        .map(|table| (table.id, table.source_schema))
        .collect())
}

/// What [`LogReader::log_state`](super::LogReader::log_state) returned at the barrier that `state` is from.
pub fn saved_log_state<T: DeserializeOwned>(state: &SourceState) -> Result<T> {
    #[derive(Deserialize)]
    struct WithoutTables<T> {
        #[serde(rename = "memo")]
        log_state: T,
    }
    Ok(state.details.read::<WithoutTables<T>>()?.log_state)
}
