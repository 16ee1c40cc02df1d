//! Shows a table's tags as tags of its Iceberg view.
//!
//! A tag outlives the view's history, and may be older than the view. So each tagged Paimon snapshot gets an Iceberg
//! snapshot of its own, which has no parent. That snapshot's manifests and delete files are in a subfolder, and no other
//! snapshot uses them. The snapshot is unpartitioned, because the table's partitions may change later. Readers still skip
//! its files by their statistics.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::deletes::DeleteWriter;
use super::manifest::{ManifestWriter, SnapshotIds};
use super::metadata::{Metadata, TagSnapshot};
use super::{FORMAT, MAX_MANIFEST_ENTRIES, MetadataFolder, summary_totals};
use crate::error::{Kind, Result};
use crate::storage::concurrently;
use crate::table::views::state::{FilesByName, ViewState};
use crate::table::views::{MAX_COMMIT_ATTEMPTS, commit_conflict_error, compatibility};
use crate::table::{Layout, Tag, Version};

/// Gives the view the tags that the table has now, and deletes the files of those that are gone.
pub async fn update(folder: &MetadataFolder, layout: &Layout) -> Result<()> {
    // The files of a snapshot are written only once, however often the commit has to be repeated.
    let mut written = HashMap::new();
    for _ in 0..MAX_COMMIT_ATTEMPTS {
        // Another process writes a subfolder only for a tag that it has seen. So if the tags are listed after the
        // subfolders, a subfolder without a tag is certain to be unneeded.
        let subfolders = folder.tag_folders().await?;
        let latest = folder.latest_metadata().await?;
        let Some((number, mut metadata)) = latest.filter(|(_, metadata)| metadata.is_view_at(folder)) else {
            return Ok(());
        };
        let mut tags = layout.folder.tags.list().await?;
        tags.retain(|tag| is_wanted(layout, tag));
        let (mut snapshot_ids, mut omitted) = (BTreeMap::new(), BTreeSet::new());
        for tag in &tags {
            let list = tag.snapshot.delta_manifest_list.as_str();
            if metadata.tag_snapshot_id(&tag.snapshot).is_none() && !metadata.omits_tags_of(list) {
                let key = (list.to_owned(), metadata.has_row_ids());
                if !written.contains_key(&key) {
                    written.insert(key.clone(), write_or_warn(folder, &metadata, layout, tag).await?);
                }
                if let Some(Some(snapshot)) = written.get(&key) {
                    metadata.add_tag_snapshot(snapshot);
                }
            }
            if let Some(id) = metadata.tag_snapshot_id(&tag.snapshot) {
                snapshot_ids.insert(tag.name.as_str(), id);
            } else {
                omitted.insert(list);
            }
        }
        if !metadata.set_tags(&snapshot_ids, &omitted) {
            for (_, subfolder) in subfolders.iter().filter(|(id, _)| tags.iter().all(|tag| tag.snapshot.id != *id)) {
                subfolder.clear().await?;
                subfolder.remove_if_empty().await?;
            }
            return Ok(());
        }
        // The next round also follows a successful commit, because a tag may have been deleted meanwhile.
        folder.commit(number + 1, &metadata).await?;
    }
    Err(commit_conflict_error(&folder.files))
}

/// The tags in which inlet keeps replaced rows are left out, because a table may get one at every checkpoint. So are
/// the tags from before an upgrade of the table's files, whose schema would bring back the field id 0.
fn is_wanted(layout: &Layout, tag: &Tag) -> bool {
    let is_before_upgrade = layout.options.upgrades_files
        && layout.schemas().any(|schema| schema.id == tag.snapshot.schema_id && schema.has_field_id_zero());
    // In Iceberg, `main` names the table's current state.
    tag.name != "main" && !tag.holds_replaced_rows() && !is_before_upgrade
}

/// Returns `None` if Iceberg cannot show the tag's rows.
async fn write_or_warn(
    folder: &MetadataFolder,
    metadata: &Metadata,
    layout: &Layout,
    tag: &Tag,
) -> Result<Option<TagSnapshot>> {
    let table = &layout.folder;
    let loaded = async {
        let layout = Layout::load(table, tag.snapshot.schema_id).await?;
        Version::load(table, tag.snapshot.clone()).await.map(|version| (layout, version))
    };
    let cause = match loaded.await {
        Ok((layout, version)) => {
            let is_complete = |state: &ViewState| state.files.len() == version.tree.files().count();
            match ViewState::for_version(&layout, &version).filter(is_complete) {
                // The table may have had other views, or none, when it was tagged.
                Some(state) => {
                    match compatibility::unpublishable_reason_in(&[&FORMAT], &layout, state.files.values()) {
                        Some(cause) => cause,
                        None => return write_snapshot(folder, metadata, &state, tag).await.map(Some),
                    }
                }
                None => "some of its rows are in files that no compaction has merged".into(),
            }
        }
        Err(error) if matches!(error.kind(), Kind::Data | Kind::Setup) => error.to_string(),
        Err(error) => return Err(error),
    };
    tracing::warn!("the Iceberg view of {} leaves out the tag {}: {cause}", table.id, tag.name);
    Ok(None)
}

async fn write_snapshot(
    folder: &MetadataFolder,
    metadata: &Metadata,
    state: &ViewState<'_>,
    tag: &Tag,
) -> Result<TagSnapshot> {
    // Sequence numbers only order a snapshot's own files, and the view has used the first one already.
    let snapshot_ids = SnapshotIds { sequence: 1, ..metadata.next_snapshot_ids(&state.layout.folder.env) };
    let (folder, previous_files) = (&folder.for_tag(tag.snapshot.id, snapshot_ids.snapshot), &FilesByName::new());
    let (first_row_id, uses_puffin) = (metadata.has_row_ids().then_some(0), metadata.has_row_ids());
    let writer = ManifestWriter { folder, state, previous_files, snapshot_ids, first_row_id, is_for_tag: true };
    let delete_writer = DeleteWriter { folder: &folder.files, state, previous_files, snapshot_ids, uses_puffin };

    let (data, rows) = writer.new_files(&[]);
    let (deletes, _) = delete_writer.write(&[], &[]).await?;
    let chunks = data.chunks(MAX_MANIFEST_ENTRIES).chain(deletes.chunks(MAX_MANIFEST_ENTRIES));
    let manifests = concurrently(chunks.map(|entries| writer.write_manifest(entries)).collect()).await?;
    let list = writer.write_list(&manifests, None).await?;
    Ok(TagSnapshot::new(&writer, &list, summary_totals(state, &manifests), rows, tag.snapshot.time_millis))
}
