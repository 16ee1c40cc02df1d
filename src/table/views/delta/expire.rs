//! Cuts the Delta log off at a checkpoint, or removes it.

use super::log::{HINT, Listing, Log, folder_of, is_foreign, lacks_start};
use super::vectors;
use crate::error::Result;
use crate::table::TableFolder;
use crate::table::format::SnapshotId;
use crate::table::views::state::Provenance;

/// `earliest` is the oldest Paimon snapshot that stays. Without one, only the view's present state does.
pub async fn expire(table: &TableFolder, earliest: Option<SnapshotId>) -> Result<()> {
    let folder = folder_of(table);
    let listing = Listing::of(&folder).await?;
    if lacks_start(table, &listing).await? {
        return Ok(());
    }
    let start = match earliest {
        Some(_) => listing.oldest_start(),
        None => listing.checkpoints().next_back(),
    };
    let is_retained = |provenance: &Provenance| earliest.is_some_and(|earliest| provenance.snapshot >= earliest);
    let mut oldest = Log::replay(&folder, &listing, start, is_retained).await?;
    let Some(version) = oldest.version.filter(|version| *version > 0 && oldest.is_ours()) else { return Ok(()) };
    oldest.write_checkpoint().await?;
    // Oldest first, and a checkpoint before its commit, so that what an interruption leaves can be replayed.
    for (_, name) in listing.0.iter().take_while(|(older, _)| *older < version) {
        folder.delete(name).await?;
    }
    vectors::delete_unneeded_files(table, version, oldest.files.values().filter_map(|add| add.deletion_vector.as_ref()))
        .await
}

/// Deletes the view. The newest version goes first, so that an interruption leaves an earlier version.
pub async fn remove(table: &TableFolder) -> Result<()> {
    if is_foreign(table).await? {
        return Ok(());
    }
    let folder = folder_of(table);
    folder.delete(HINT).await?;
    for (_, name) in Listing::of(&folder).await?.0.iter().rev() {
        folder.delete(name).await?;
    }
    vectors::folder_of(table).clear().await
}
