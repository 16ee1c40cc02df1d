//! Preserves rows that may exist only in the lake, because the source was restored from an older backup.
//!
//! To inlet, a restore often looks just like a lost log position. So whenever the position is lost, each table gets a
//! tag that never expires, before new copies and drops remove its rows. Checkpoints store the names of these tags for
//! `inlet status`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::stored::StoredTable;
use crate::changelog::{DEAD_LETTER_DATABASE, SavedState, TableId};
use crate::error::Result;
use crate::events::InternalEvent;
use crate::table::TableFolder;

/// The names of the tags that hold a table's rows from before a lost position.
#[derive(Default)]
pub struct RescueTags(BTreeSet<String>);

impl RescueTags {
    /// Restores the rescue tags that a checkpoint lists, except for those that have been deleted since.
    pub async fn restore(folder: &TableFolder, names: BTreeSet<String>) -> Result<Self> {
        let mut existing = BTreeSet::new();
        for name in names {
            if folder.tags.get(&name).await?.is_some() {
                existing.insert(name);
            }
        }
        Ok(Self(existing))
    }

    /// Tags the table's committed rows, if it has any.
    pub async fn add(&mut self, table: &StoredTable) -> Result<()> {
        if table.id().database != DEAD_LETTER_DATABASE
            && let Some(tag) = table.folder.tags.tag_permanently(&table.version).await?
        {
            InternalEvent::RowsRescued { table: table.id().to_string(), tag: tag.clone() }.emit();
            self.0.insert(tag);
        }
        Ok(())
    }

    pub fn names(&self) -> &BTreeSet<String> {
        &self.0
    }
}

/// Returns the rescue tags of each table in the lake sink's checkpoint state.
pub fn rescue_tags(state: Option<&SavedState>) -> BTreeMap<TableId, BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Saved {
        database: String,
        table: String,
        #[serde(default)]
        rescue_tags: BTreeSet<String>,
    }
    // The state of another kind of sink has no such tags.
    let tables: Vec<Saved> = SavedState::read_or_default(state).unwrap_or_default();
    tables.into_iter().map(|saved| (TableId::new(saved.database, saved.table), saved.rescue_tags)).collect()
}
