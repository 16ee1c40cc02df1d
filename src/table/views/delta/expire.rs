//! Expires the old versions of the Delta log, or removes the whole log.

use super::log::{DeltaLog, LAST_CHECKPOINT_FILE, LogListing, is_foreign, is_missing_first_commits, log_folder};
use super::vectors;
use crate::error::Result;
use crate::table::TableFolder;
use crate::table::format::SnapshotId;
use crate::table::views::state::Provenance;

/// Expires old versions. `earliest` is the oldest Paimon snapshot to keep. If it is `None`, only the view's current
/// state is kept.
pub async fn expire(table: &TableFolder, earliest: Option<SnapshotId>) -> Result<()> {
    let folder = log_folder(table);
    let listing = LogListing::list(&folder).await?;
    // A paused process may write a commit after the log was removed. Such a log lacks its start, so it is left alone.
    if is_missing_first_commits(table, &listing).await? {
        return Ok(());
    }
    let start = match earliest {
        Some(_) => listing.oldest_replay_checkpoint(),
        None => listing.checkpoints().next_back(),
    };
    let is_retained = |provenance: &Provenance| earliest.is_some_and(|earliest| provenance.snapshot >= earliest);
    let mut oldest = DeltaLog::replay(&folder, &listing, start, is_retained).await?;
    let Some(version) = oldest.version.filter(|version| *version > 0 && oldest.is_ours()) else { return Ok(()) };
    oldest.write_checkpoint().await?;
    // Files are deleted oldest first, and a checkpoint before its commit, so that the log can still be replayed after
    // an interruption.
    for (_, name) in listing.0.iter().take_while(|(older, _)| *older < version) {
        folder.delete(name).await?;
    }
    vectors::delete_unneeded_files(table, version, oldest.files.values().filter_map(|add| add.deletion_vector.as_ref()))
        .await
}

/// Deletes the view. The newest version is deleted first, so that an interruption leaves a valid earlier version.
pub async fn remove(table: &TableFolder) -> Result<()> {
    if is_foreign(table).await? {
        return Ok(());
    }
    let folder = log_folder(table);
    folder.delete(LAST_CHECKPOINT_FILE).await?;
    for (_, name) in LogListing::list(&folder).await?.0.iter().rev() {
        folder.delete(name).await?;
    }
    for name in vectors::FOLDERS {
        table.root.child(name).clear().await?;
    }
    Ok(())
}
