//! What a checkpoint holds of the followed tables, and how a run takes them up again.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::copy::{Chunks, Copy};
use super::{Log, Shape, Tables};
use crate::changelog::{Origin, SavedState, SourceState, TableId};
use crate::connector::{ChangeSender, Start};
use crate::error::Result;
use crate::sources::mapping::{Learned, Plan, TypeMapping};

#[derive(Serialize, Deserialize)]
pub(super) struct Saved<S> {
    memo: serde_json::Value,
    pub tables: Vec<SavedTable<S>>,
    #[serde(default)]
    pub mapping: TypeMapping,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedTable<S> {
    #[serde(flatten)]
    pub id: TableId,
    pub shape: Arc<S>,
    copy: Option<Chunks>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    learned: Option<Learned>,
}

impl<S: Shape> SavedTable<S> {
    /// The plan that the table had at the checkpoint, whose mapping this must be.
    pub fn plan(&self, mapping: &TypeMapping) -> Plan {
        self.shape.plan(&self.id, mapping).restored(self.learned.as_ref().unwrap_or(&Learned::default()))
    }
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
    pub async fn open(output: ChangeSender, start: &Start, mapping: TypeMapping) -> Result<Self> {
        let Some(state) = &start.resume else { return Ok(Self::new(output, start, mapping)) };
        let saved: Saved<L::Shape> = state.details.read()?;
        let mut tables = Self::new(output, start, mapping.after(&saved.mapping));
        for table in saved.tables {
            let before = table.plan(&saved.mapping);
            let SavedTable { id, shape, copy, .. } = table;
            let plan = shape.plan(&id, &tables.mapping).after(&before, &Origin::by_name(&before.decoded, |_| true));
            if plan.maps_like(&before) {
                tables.copies.extend(copy.map(|chunks| (id.clone(), Copy::new(0, chunks, false))));
            } else {
                let retyped = Some("its types are mapped differently now");
                tables.copies.insert(id.clone(), Copy { retyped, ..Copy::new(0, Chunks::Void, false) });
            }
            tables.follow(&id, shape, plan);
            tables.output.resumed(&id, before.schema.clone()).await?;
            tables.note_excluded(&id);
        }
        Ok(tables)
    }

    pub(super) fn state(&self, log: &L) -> Result<SourceState> {
        let tables = self.followed.iter().map(|(id, table)| SavedTable {
            id: id.clone(),
            shape: table.shape.clone(),
            copy: self.copies.get(id).map(|copy| copy.saved(self.masks().hides_key(id))),
            learned: Some(table.plan.learned()).filter(|learned| *learned != Learned::default()),
        });
        let saved = Saved { memo: log.memo(), tables: tables.collect(), mapping: self.mapping.clone() };
        Ok(SourceState { position: log.position(), details: SavedState::of(&saved)? })
    }
}
