//! Deletes the Hudi view's old commits and copies, or the whole view.
//!
//! Deleting a commit hides the files of its instant. So a commit stays for as long as the view has one of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::timeline::{HudiState, PROPERTIES_FILE, Timeline, commit_file, folder_at, reservation_file, state_file};
use super::{commit, is_enabled, is_partition_marker, refresh_now};
use crate::error::Result;
use crate::storage::concurrently;
use crate::table::compact::RewriteResources;
use crate::table::consumers::HUDI_CONSUMER;
use crate::table::format::SnapshotId;
use crate::table::{Layout, TableFolder, Version};
use crate::units::MIB;

/// How many states are kept before the one that readers see, for the queries that began with them.
const MAX_EARLIER_STATES: usize = 4;
/// The memory budget of a refresh that is expected to rewrite nothing.
const REFRESH_MEMORY: usize = 256 * MIB;

/// Deletes the oldest states, and those of the snapshots before `earliest`. The state that readers see always stays.
pub async fn clean(table: &TableFolder, earliest: SnapshotId) -> Result<()> {
    let timeline = Timeline::list(table).await?;
    let states = timeline.states().await?;
    let Some(index) = states.iter().rposition(|state| timeline.is_committed(state)) else { return Ok(()) };
    let shown = &states[index];
    // A state of a later snapshot than the shown one was rolled back.
    let has_snapshot = |state: &HudiState| (earliest..=shown.provenance.snapshot).contains(&state.provenance.snapshot);
    let earlier = states[..index].iter().rev().take(MAX_EARLIER_STATES).take_while(|state| has_snapshot(state)).count();
    let (expired, kept) = states.split_at(index - earlier);

    let mut needed = BTreeSet::from_iter(kept.iter().map(HudiState::instant));
    for state in kept {
        needed.extend(state.files.instants());
    }
    // A later commit than the shown one belongs to a state that is newer than this listing.
    let (instants, newest) = (timeline.instants(), shown.instant());
    for instant in &instants {
        if *instant < newest && !needed.contains(instant) {
            timeline.folder.delete(&commit_file(instant)).await?;
        }
    }
    for state in expired {
        let instant = state.instant();
        if needed.contains(&instant) && instants.contains(&instant) {
            timeline.folder.write(&commit_file(&instant), commit::empty_replace_commit()).await?;
        }
        delete_copies(table, state).await?;
        timeline.folder.delete(&state_file(state.number)).await?;
    }
    for time in timeline.reservations() {
        if time < shown.time.0 {
            timeline.folder.delete(&reservation_file(time)).await?;
        }
    }
    Ok(())
}

async fn delete_copies(table: &TableFolder, state: &HudiState) -> Result<()> {
    let mut deletions = Vec::new();
    for (path, name) in state.copies.iter() {
        let (folder, name) = (folder_at(table, path), name.clone());
        deletions.push(async move { folder.delete(&name).await });
    }
    concurrently(deletions).await.map(drop)
}

/// Makes the view's commits stop naming the partitions whose files have been deleted. No checkpoint of the table may be
/// in progress.
pub async fn forget_history(layout: &Arc<Layout>, version: &mut Version) -> Result<()> {
    if is_enabled(layout) {
        refresh_now(layout, version, &RewriteResources::for_memory_budget(REFRESH_MEMORY)).await?;
        clean(&layout.folder, SnapshotId(i64::MAX)).await?;
    }
    Ok(())
}

/// Deletes the view. Readers fail from the first step on, and never find only some of the rows.
pub async fn remove(table: &TableFolder) -> Result<()> {
    let timeline = Timeline::list(table).await?;
    if timeline.names.is_empty() || commit::is_foreign(&timeline).await? {
        return Ok(());
    }
    timeline.folder.delete(PROPERTIES_FILE).await?;
    // The copies of a damaged state are left to the search for orphans.
    for state in timeline.states().await.unwrap_or_default() {
        delete_copies(table, &state).await?;
    }
    let mut markers = table.root.list_recursively().await?;
    markers.retain(is_partition_marker);
    concurrently(markers.iter().map(|file| file.folder.delete(&file.name)).collect()).await?;
    table.consumers.remove(HUDI_CONSUMER).await?;
    // The commits go first, because inlet's own files show that the rest is not another writer's.
    let mut names = timeline.names;
    names.sort();
    for name in names {
        timeline.folder.delete(&name).await?;
    }
    Ok(())
}
