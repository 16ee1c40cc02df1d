//! What a checkpoint holds of the followed tables, and how a run takes them up again.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::copy::{Chunks, Copy};
use super::{Log, Shape, Tables};
use crate::changelog::{SavedState, SourceState, TableId};
use crate::error::Result;
use crate::sources::Start;
use crate::sources::link::Outlet;
use crate::sources::mapping::TypeMapping;

#[derive(Serialize, Deserialize)]
pub(super) struct Saved<S> {
    memo: serde_json::Value,
    pub tables: Vec<SavedTable<S>>,
    #[serde(default, skip_serializing_if = "TypeMapping::is_empty")]
    pub mapping: TypeMapping,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedTable<S> {
    #[serde(flatten)]
    pub id: TableId,
    pub shape: Arc<S>,
    copy: Option<Chunks>,
}

/// What [`Log::memo`] returned at the barrier that this state is from.
pub fn saved_memo<T: DeserializeOwned>(state: &SourceState) -> Result<T> {
    #[derive(Deserialize)]
    struct OnlyMemo<T> {
        memo: T,
    }
    Ok(state.details.read::<OnlyMemo<T>>()?.memo)
}

impl<L: Log> Tables<L> {
    /// Tells the pipeline of the tables that the run resumes with.
    pub async fn open(outlet: Outlet, start: &Start, mapping: TypeMapping) -> Result<Self> {
        let Some(state) = &start.resume else { return Ok(Self::new(outlet, start, mapping)) };
        let saved: Saved<L::Shape> = state.details.read()?;
        let mut tables = Self::new(outlet, start, mapping.after(&saved.mapping));
        for SavedTable { id, shape, copy } in saved.tables {
            let before = shape.plan(&id, &saved.mapping);
            tables.outlet.resumed(&id, before.schema.clone()).await?;
            if *tables.follow(&id, shape) == before {
                tables.copies.extend(copy.map(|chunks| (id, Copy::new(0, chunks, false))));
            } else {
                tables.copies.insert(id, Copy { remapped: true, ..Copy::new(0, Chunks::Void, false) });
            }
        }
        Ok(tables)
    }

    pub(super) fn state(&self, log: &L) -> Result<SourceState> {
        let tables = self.followed.iter().map(|(id, table)| SavedTable {
            id: id.clone(),
            shape: table.shape.clone(),
            copy: self.copies.get(id).map(Copy::saved),
        });
        let saved = Saved { memo: log.memo(), tables: tables.collect(), mapping: self.mapping.clone() };
        Ok(SourceState { position: log.position(), details: SavedState::of(&saved)? })
    }
}
