//! Finds the staged copies that a killed process has left behind under `_inlet/<pipeline>/`.
//!
//! A staged copy is a temporary table that holds the copied rows of a source table until they are merged into their
//! target table.

use super::{saved_tables, state_folder};
use crate::changelog::SavedState;
use crate::connector::STAGING_DATABASE;
use crate::environment::Environment;
use crate::error::Result;
use crate::storage::{Folder, ListedFile};
use crate::table::{TableFolder, list_database_tables};

/// The files of the staged copies that the newest checkpoint does not list. `state` is the sink's part of that
/// checkpoint.
pub async fn abandoned_staged_files(
    warehouse: &Folder,
    pipeline: &str,
    state: Option<&SavedState>,
    env: &Environment,
) -> Result<Vec<ListedFile>> {
    let (parent, mut files) = (state_folder(warehouse, pipeline), Vec::new());
    // `saved_tables` can parse only the state of a lake sink. Other sinks stage no copies, so for them this loop is
    // empty and `state` is never parsed.
    for id in list_database_tables(&parent, STAGING_DATABASE).await? {
        if !saved_tables(state)?.contains(&id) {
            files.extend(TableFolder::open(&parent, &id, env).await?.files().await?);
        }
    }
    Ok(files)
}
