//! Takes old snapshots out of the Iceberg view, which is the Iceberg metadata that inlet publishes over a Paimon table.
//! It also deletes the files in the view's `metadata` folder that only those snapshots need.
//!
//! A file's name contains the sequence number of the snapshot that wrote it. The file is needed by a consecutive range
//! of snapshots that starts at that one. So a file can be deleted if it is no newer than the oldest retained snapshot,
//! and that snapshot does not refer to it. This rule also deletes the files that a killed process has left behind.

use std::collections::HashSet;

use super::MetadataFolder;
use super::folder::version_number;
use super::manifest::Manifest;
use crate::error::Result;
use crate::storage::concurrently;
use crate::table::format::SnapshotId;
use crate::table::views::{MAX_COMMIT_ATTEMPTS, commit_conflict_error};

/// At least this many versions of the metadata file are kept, even if the view has fewer snapshots.
const MIN_METADATA_VERSIONS: usize = 10;

/// Expires old snapshots. `earliest` is the oldest Paimon snapshot to keep. If it is `None`, only the view's current
/// state is kept.
pub async fn expire(folder: &MetadataFolder, earliest: Option<SnapshotId>) -> Result<()> {
    let earliest = earliest.unwrap_or(SnapshotId(i64::MAX));
    for _ in 0..MAX_COMMIT_ATTEMPTS {
        // Only inlet's snapshots have a provenance, which names the Paimon snapshot that they were made from.
        let Some((number, mut metadata)) =
            folder.latest_metadata().await?.filter(|(_, metadata)| metadata.provenance().is_some())
        else {
            return Ok(());
        };
        if !metadata.drop_snapshots_before(earliest) || folder.commit(number + 1, &metadata).await? {
            let first_version = number + 1 - metadata.snapshot_count().max(MIN_METADATA_VERSIONS) as i64;
            return delete_unneeded_files(folder, earliest, metadata.sequence(), first_version).await;
        }
    }
    Err(commit_conflict_error(&folder.files))
}

pub(super) fn sequence_in_name(name: &str) -> Option<i64> {
    let mut parts = name.split('-');
    parts.next().filter(|prefix| ["list", "manifest", "deletes", "vectors"].contains(prefix))?;
    parts.next()?.parse().ok()
}

/// The Paimon snapshot in the name of a manifest list. Other files have none in their names.
fn snapshot_in_name(name: &str) -> Option<SnapshotId> {
    name.strip_prefix("list-")?.split('.').nth(1)?.parse().ok().map(SnapshotId)
}

async fn delete_unneeded_files(
    folder: &MetadataFolder,
    earliest: SnapshotId,
    newest: i64,
    first_version: i64,
) -> Result<()> {
    let names = folder.files.file_names().await?;
    let retained = names.iter().filter(|name| snapshot_in_name(name).is_some_and(|id| id >= earliest));
    let oldest = retained.filter_map(|name| sequence_in_name(name)).fold(newest, i64::min);
    // A failed commit attempt may have left a second manifest list with the same sequence number.
    let mut needed = HashSet::new();
    for list in names.iter().filter(|name| snapshot_in_name(name).is_some() && sequence_in_name(name) == Some(oldest)) {
        for Manifest { name, live_entries, .. } in Manifest::read_all(folder, list).await? {
            needed.extend(live_entries.into_iter().filter_map(|entry| Some(entry.delete_file?.name)).chain([name]));
        }
        needed.insert(list.clone());
    }
    if needed.is_empty() {
        return Ok(());
    }
    let mut versions = Vec::from_iter(names.iter().filter_map(|name| Some((version_number(name)?, name))));
    versions.sort_unstable();
    for (_, name) in versions.iter().take_while(|(number, _)| *number < first_version) {
        folder.files.delete(name).await?;
    }
    let is_unneeded =
        |name: &&String| sequence_in_name(name).is_some_and(|sequence| sequence <= oldest) && !needed.contains(*name);
    // Manifest lists are deleted first, so that no list ever refers to a deleted manifest.
    let (lists, others): (Vec<_>, Vec<_>) =
        names.iter().filter(is_unneeded).partition(|name| snapshot_in_name(name).is_some());
    for unneeded in [lists, others] {
        concurrently(unneeded.into_iter().map(|name| folder.files.delete(name)).collect()).await?;
    }
    Ok(())
}
