//! Deletes old snapshots and tags, and the files that only they need.
//!
//! Everything is read before anything is deleted, so no file is deleted if a manifest cannot be read.

use std::collections::HashSet;

use super::broken_tags::broken_tags;
use super::check_safe_to_delete_files;
use crate::error::{Kind, Result};
use crate::table::consumers::is_pipeline_consumer;
use crate::table::format::{CommitKind, IndexFile, ManifestEntry, ManifestFile, Snapshot, SnapshotId};
use crate::table::snapshots::Hint;
use crate::table::{Garbage, Layout, Retention, Tag, Version, views};

/// The most snapshots that expire in one pass, so that a long backlog does not hold up checkpoints.
const MAX_SNAPSHOTS_PER_PASS: i64 = 500;

#[derive(Default)]
pub struct ExpiredCounts {
    pub snapshots: usize,
    pub tags: usize,
}

/// Deletes the snapshots that `retention` does not keep, and the tags that `should_delete` accepts. Without a
/// retention, no snapshot is deleted.
pub async fn expire(
    layout: &Layout,
    retention: Option<Retention>,
    should_delete: impl Fn(&Tag) -> bool,
) -> Result<ExpiredCounts> {
    let error = match try_expire(layout, retention, &should_delete).await {
        Err(error) if error.kind() == Kind::Data => error,
        outcome => return outcome,
    };
    // A tag whose files cannot be read may have caused the error. If such a tag was made by inlet, or was to be deleted
    // anyway, it is deleted, and the expiry is tried again.
    let broken = broken_tags(&layout.folder, &should_delete).await?;
    if broken.is_empty() {
        return Err(error);
    }
    for name in &broken {
        tracing::warn!("deleting the tag {name} of {}, which cannot be read", layout.folder.id);
        layout.folder.tags.delete_tag_file(name).await?;
    }
    try_expire(layout, retention, &should_delete)
        .await
        .map(|expired| ExpiredCounts { tags: expired.tags + broken.len(), ..expired })
}

async fn try_expire(
    layout: &Layout,
    retention: Option<Retention>,
    should_delete: impl Fn(&Tag) -> bool,
) -> Result<ExpiredCounts> {
    let folder = &layout.folder;
    let mut snapshots = expirable_and_first_kept(layout, retention).await?;
    let (to_delete, tags): (Vec<_>, Vec<_>) = folder.tags.list().await?.into_iter().partition(should_delete);
    let Some(first) =
        snapshots.first().map(|snapshot| snapshot.id).filter(|_| snapshots.len() > 1 || !to_delete.is_empty())
    else {
        return Ok(ExpiredCounts::default());
    };
    check_safe_to_delete_files(layout).await?;

    let mut garbage = Garbage::default();
    for pair in snapshots.windows(2) {
        add_superseded_files(&mut garbage, layout, &pair[0], &pair[1]).await?;
    }
    let Some(earliest) = snapshots.pop() else { return Ok(ExpiredCounts::default()) };
    let earliest_id = earliest.id;
    for tag in to_delete.iter().filter(|tag| tag.snapshot.id < earliest_id) {
        garbage.add_version(layout, &Version::load(folder, tag.snapshot.clone()).await?);
    }
    // A file belongs to one contiguous range of snapshots. So if any remaining snapshot or tag needs a file, the
    // nearest remaining one before or after the deleted ones needs it too.
    let oldest = to_delete.iter().map(|tag| tag.snapshot.id).fold(first, SnapshotId::min);
    let nearest_before = tags.iter().map(|tag| tag.snapshot.id).filter(|id| *id < oldest).max().unwrap_or(oldest);
    garbage.keep_version(&Version::load(folder, earliest).await?);
    for tag in tags.iter().filter(|tag| (nearest_before..earliest_id).contains(&tag.snapshot.id)) {
        garbage.keep_version(&Version::load(folder, tag.snapshot.clone()).await?);
    }

    if !snapshots.is_empty() {
        views::expire(layout, earliest_id).await?;
    }
    // Snapshots and tags are deleted before their files. An interruption then leaves orphans, and never a snapshot
    // whose files are missing.
    for snapshot in &snapshots {
        folder.snapshots.delete(snapshot.id).await?;
    }
    folder.snapshots.write_hint(Hint::Earliest, earliest_id).await?;
    for tag in &to_delete {
        folder.tags.delete_tag_file(&tag.name).await?;
    }
    views::update_tags(layout).await?;
    // A tag may have been created meanwhile. Its creator checks afterwards that the snapshot still exists, so either
    // the creator sees this expiry, or this expiry sees the tag.
    let known: HashSet<_> = tags.into_iter().map(|tag| (tag.name, tag.snapshot.id)).collect();
    for tag in folder.tags.list().await?.into_iter().filter(|tag| !known.contains(&(tag.name.clone(), tag.snapshot.id)))
    {
        garbage.keep_version(&Version::load(folder, tag.snapshot).await?);
    }
    garbage.delete().await?;
    Ok(ExpiredCounts { snapshots: snapshots.len(), tags: to_delete.len() })
}

/// Adds to `garbage` the files that `snapshot` needs and that `next` may no longer need.
async fn add_superseded_files(
    garbage: &mut Garbage,
    layout: &Layout,
    snapshot: &Snapshot,
    next: &Snapshot,
) -> Result<()> {
    let folder = &layout.folder;
    let (manifests, changelog) = folder.manifests.changelog_files(snapshot).await?;
    garbage.add_manifests(folder, manifests);
    garbage.add_data(layout, &changelog);
    if next.commit_kind == CommitKind::Overwrite {
        garbage.add_version(layout, &Version::load(folder, snapshot.clone()).await?);
        return Ok(());
    }
    for list in [&snapshot.base_manifest_list, &snapshot.delta_manifest_list] {
        let listed = folder.manifests.read::<ManifestFile>(list).await?;
        garbage.add_manifests(folder, listed.into_iter().map(|manifest| manifest.name).chain([list.clone()]));
    }
    if let Some(name) = snapshot.index_manifest.as_ref().filter(|_| snapshot.index_manifest != next.index_manifest) {
        garbage.add_indexes(folder, folder.manifests.read::<IndexFile>(name).await?.into_iter().map(|file| file.name));
        garbage.add_manifests(folder, [name.clone()]);
    }
    let mut delta: Vec<ManifestFile> = folder.manifests.read(&next.delta_manifest_list).await?;
    delta.retain(|manifest| manifest.deleted > 0);
    garbage.add_data(
        layout,
        folder.manifests.entries(&delta).await?.iter().filter(|entry| entry.added().is_none()).map(ManifestEntry::file),
    );
    Ok(())
}

/// Returns the snapshots that may expire, oldest first, followed by the first snapshot that must be kept.
async fn expirable_and_first_kept(layout: &Layout, retention: Option<Retention>) -> Result<Vec<Snapshot>> {
    let folder = &layout.folder;
    let ids = folder.snapshots.delete_late_snapshots().await?;
    let (Some(&first), Some(&latest)) = (ids.first(), ids.last()) else { return Ok(Vec::new()) };
    let Some(retention) = retention else { return Ok(Vec::from_iter(folder.snapshots.get(SnapshotId(first)).await?)) };
    let max_count = retention.max_snapshots.unwrap_or(i64::MAX);
    // In a table without a key, a reader finds a snapshot's deletes by comparing it with the one before, which must
    // stay too.
    let extra_snapshots =
        |name: &str| i64::from(!layout.has_key() && layout.options.deletion_vectors && !is_pipeline_consumer(name));
    let oldest_needed = folder
        .consumers
        .list()
        .await?
        .iter()
        .map(|consumer| consumer.next_snapshot.0 - extra_snapshots(&consumer.name))
        .min()
        .unwrap_or(latest);
    let oldest_needed = views::oldest_published_snapshot(layout)
        .await?
        .map_or(oldest_needed, |published| oldest_needed.min(published.0));
    let first_kept = (latest - retention.min_snapshots.min(max_count).max(1) + 1)
        .min(oldest_needed)
        .min(first + MAX_SNAPSHOTS_PER_PASS)
        .max(first);
    let mut snapshots = Vec::new();
    for id in first..=first_kept {
        let Some(snapshot) = folder.snapshots.get(SnapshotId(id)).await? else { break };
        // A snapshot is in use until the next one is made, so its age counts from then. If this snapshot is recent, the
        // one before it is therefore kept. That leaves `latest - id + 2` snapshots, which must not exceed the maximum.
        let recent = folder.env.now().since(snapshot.time_millis) < retention.time;
        if id > first && recent && latest - id + 2 <= max_count {
            break;
        }
        snapshots.push(snapshot);
    }
    Ok(snapshots)
}
