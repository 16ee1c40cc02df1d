//! Keeps the rows that only the lake may have, because its source was restored from an older backup.
//!
//! A restore often looks like nothing more than a lost position. So whenever the position is lost, each table gets a
//! tag that does not expire, before new copies and drops take its rows away. Checkpoints remember these tags for `status`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::lake_table::LakeTable;
use crate::changelog::{DEAD_LETTERS, SavedState, TableId};
use crate::error::Result;
use crate::events::InternalEvent;

impl LakeTable {
    pub async fn rescue_rows(&mut self) -> Result<()> {
        if self.folder.id.database != DEAD_LETTERS
            && let Some(tag) = self.version.tag_for_ever(&self.folder).await?
        {
            InternalEvent::RowsRescued { table: self.folder.id.to_string(), tag: tag.clone() }.emit();
            self.rescue_tags.insert(tag);
        }
        Ok(())
    }

    /// Takes up those of a checkpoint's rescue tags that nobody has deleted since.
    pub async fn restore_rescue_tags(&mut self, names: BTreeSet<String>) -> Result<()> {
        for name in names {
            if self.folder.tag(&name).await?.is_some() {
                self.rescue_tags.insert(name);
            }
        }
        Ok(())
    }
}

/// The rescue tags of each table in a lake's part of a checkpoint.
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
