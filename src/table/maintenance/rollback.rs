//! Rolls a table back to an earlier snapshot. The later snapshots are deleted, with their tags and their files.

use super::check_safe_to_delete_files;
use crate::error::Result;
use crate::table::compact::{CompactionMode, RewriteResources, compact_table};
use crate::table::format::{IndexFile, ManifestEntry, ManifestFile, Snapshot, SnapshotId};
use crate::table::snapshots::Hint;
use crate::table::views::{Freshness, ViewPublisher, hudi};
use crate::table::{Garbage, Layout, SnapshotSelector, TableFolder, Version};
use crate::units::MIB;

const COMPACTION_MEMORY: usize = 256 * MIB;

/// Rolls the table back, and returns the id of the snapshot that is now the newest. If a rollback is interrupted,
/// calling this again completes it.
pub async fn roll_back(layout: &Layout, selector: &SnapshotSelector) -> Result<SnapshotId> {
    let folder = &layout.folder;
    let mut target = folder.resolve_snapshot(selector).await?;
    check_safe_to_delete_files(layout).await?;
    let later = Vec::from_iter(folder.snapshots.ids().await?.into_iter().map(SnapshotId).filter(|id| *id > target.id));
    let tags = Vec::from_iter(folder.tags.list().await?.into_iter().filter(|tag| tag.snapshot.id > target.id));
    let mut garbage = Garbage::default();
    for (nth, id) in later.iter().enumerate() {
        let snapshot = folder.snapshots.get_existing(*id).await?;
        add_new_files(&mut garbage, layout, &snapshot).await?;
        if nth == 0 {
            garbage.add_version(layout, &Version::load(folder, snapshot).await?);
        }
    }
    for tag in &tags {
        garbage.add_version(layout, &Version::load(folder, tag.snapshot.clone()).await?);
    }
    // A file that an earlier snapshot shares with a later one is in the target too, so keeping the target's files is
    // enough.
    garbage.keep_version(&Version::load(folder, target.clone()).await?);

    if folder.snapshots.get(target.id).await?.is_none() {
        // The target is a tag whose snapshot has expired, and the changelog has expired with it.
        (target.changelog_manifest_list, target.changelog_record_count) = (None, None);
        // If a gap in the ids follows the oldest snapshot, a concurrent expiry takes that snapshot for the leftover of
        // a paused writer. It deletes the snapshot unless the `EARLIEST` hint names it, so the hint is written first.
        folder.snapshots.write_hint(Hint::Earliest, target.id).await?;
        folder.snapshots.create(&target).await?;
    }
    folder.snapshots.write_hint(Hint::Latest, target.id).await?;
    for id in later.iter().rev() {
        folder.snapshots.delete(*id).await?;
    }
    for tag in &tags {
        folder.tags.delete_tag_file(&tag.name).await?;
    }
    // The ids of the deleted snapshots will be used again, and a consumer that is past them would skip the new
    // snapshots.
    for consumer in folder.consumers.list().await?.iter().filter(|consumer| consumer.next_snapshot > target.id) {
        folder.consumers.set_position(&consumer.name, target.id.next()).await?;
    }
    let target_schema = folder.schemas.get(target.schema_id).await?;
    if !target_schema.has_same_definition(&layout.schema) {
        folder.schemas.create(&target_schema.copy_as_next(&layout.schema, folder.env.now())).await?;
    }
    republish_views(folder).await?;
    garbage.delete().await.map(|()| target.id)
}

/// Publishes the table's views again. Views show a checkpoint's rows only after its compaction, which the rollback
/// may have undone.
async fn republish_views(folder: &TableFolder) -> Result<()> {
    let (Some(layout), mut version) = (Layout::latest(folder).await?, Version::latest(folder).await?) else {
        return Ok(());
    };
    let resources = RewriteResources::for_memory_budget(COMPACTION_MEMORY);
    if layout.options.views.is_enabled()
        && layout.compacts_at_checkpoints()
        && Freshness::for_layout(&layout) == Freshness::Checkpoint
    {
        compact_table(&layout, &mut version, CompactionMode::Due, &resources).await?;
    }
    Box::pin(hudi::refresh_now(&layout, &mut version, &resources)).await?;
    ViewPublisher::default().publish(&layout.options.views, &layout, &version).await.map(drop)
}

/// Adds to `garbage` all files that may be new in `snapshot`.
async fn add_new_files(garbage: &mut Garbage, layout: &Layout, snapshot: &Snapshot) -> Result<()> {
    let folder = &layout.folder;
    let (changelog_manifests, changelog) = folder.manifests.changelog_files(snapshot).await?;
    let base: Vec<ManifestFile> = folder.manifests.read(&snapshot.base_manifest_list).await?;
    let delta: Vec<ManifestFile> = folder.manifests.read(&snapshot.delta_manifest_list).await?;
    garbage.add_data(
        layout,
        folder.manifests.entries(&delta).await?.iter().filter_map(ManifestEntry::added).chain(&changelog),
    );
    if let Some(name) = &snapshot.index_manifest {
        garbage.add_indexes(folder, folder.manifests.read::<IndexFile>(name).await?.into_iter().map(|file| file.name));
    }
    let lists = [&snapshot.base_manifest_list, &snapshot.delta_manifest_list]
        .into_iter()
        .chain(&snapshot.index_manifest)
        .cloned();
    garbage.add_manifests(
        folder,
        base.into_iter().chain(delta).map(|manifest| manifest.name).chain(lists).chain(changelog_manifests),
    );
    Ok(())
}
