//! Renames the data files that only tags keep, if Hudi's readers cannot parse their [names](file_name).
//!
//! Those readers fail while a table's folder has any such file. A refresh of the Hudi view replaces the table's current
//! files, and old snapshots expire, but a tag may stay for good.
//!
//! A file gets the same new name in all tags, and the oldest tag changes first. So the tags still share their files, and
//! each file still belongs to one contiguous range of tags and snapshots, which expiry relies on.

use std::sync::Arc;

use tokio::io::AsyncWriteExt;

use super::check_safe_to_delete_files;
use crate::error::Result;
use crate::storage::Folder;
use crate::table::commit::ENTRIES_PER_MANIFEST;
use crate::table::format::{DataFile, ManifestFile, Snapshot, SnapshotId, file_name};
use crate::table::{Garbage, Layout, Tree, Version, views};
use crate::units::MIB;

const COPY_CHUNK_BYTES: usize = 8 * MIB;

/// Returns the number of tags whose files it has renamed. No other expiry of the table may run meanwhile. An
/// interruption leaves all tags readable, and some orphans.
pub async fn rename_tagged_files(layout: &Layout) -> Result<usize> {
    let folder = &layout.folder;
    let Some(retained) = folder.snapshots.retained_ids().await? else { return Ok(0) };
    let earliest = SnapshotId(*retained.start());
    let (mut renamed, mut garbage) = (Vec::new(), Garbage::default());
    for tag in folder.tags.list().await? {
        if tag.snapshot.id >= earliest {
            break;
        }
        let version = Version::load(folder, tag.snapshot.clone()).await?;
        if version.tree.files().any(|file| file_name::for_hudi(&file.name).is_some()) {
            check_safe_to_delete_files(layout).await?;
            let tag_layout = Layout::load(folder, tag.snapshot.schema_id).await?;
            let tree = copy_files(&tag_layout, &version.tree).await?;
            renamed.push((tag.name, write_manifests(&tag_layout, tag.snapshot, &tree).await?));
            garbage.add_version(&tag_layout, &version);
        }
    }
    if renamed.is_empty() {
        return Ok(0);
    }
    for (name, snapshot) in &renamed {
        folder.tags.replace_snapshot(name, snapshot).await?;
    }
    views::update_tags(layout).await?;
    garbage.keep_version(&Version::load(folder, folder.snapshots.get_existing(earliest).await?).await?);
    for tag in folder.tags.list().await? {
        garbage.keep_version(&Version::load(folder, tag.snapshot).await?);
    }
    garbage.delete().await.map(|()| renamed.len())
}

/// Returns `tree` with copies in place of the files that need a new name. They keep their deletion vectors.
async fn copy_files(layout: &Layout, tree: &Tree) -> Result<Tree> {
    let mut files = Vec::new();
    for file in tree.files() {
        let (folder, mut copy) = (layout.folder_of(file)?, DataFile::clone(file));
        if let Some(name) = file_name::for_hudi(&file.name) {
            copy_data_file(&folder, file, &name).await?;
            copy.name = name;
        }
        for index in &mut copy.extra_files {
            if let Some(name) = file_name::for_hudi(index) {
                let bytes = folder.read(index).await?.ok_or_else(|| folder.missing_file_error(index))?;
                folder.write(&name, bytes).await?;
                *index = name;
            }
        }
        files.push(Arc::new(copy));
    }
    let mut copies = Tree::from_iter(files);
    copies.set_hash_indexes(tree.hash_indexes().cloned());
    Ok(copies)
}

/// Does nothing if the copy was made for another tag.
async fn copy_data_file(folder: &Folder, file: &DataFile, name: &str) -> Result<()> {
    if folder.contains_file(name).await? {
        return Ok(());
    }
    let mut upload = folder.upload(name);
    for start in (0..file.size).step_by(COPY_CHUNK_BYTES) {
        let range = start..file.size.min(start + COPY_CHUNK_BYTES as u64);
        for bytes in folder.read_ranges(&file.name, &[range]).await? {
            upload.put(bytes).await.map_err(|error| folder.operation_error("write", name, &error))?;
        }
    }
    upload.shutdown().await.map_err(|error| folder.operation_error("write", name, &error))
}

/// Returns `snapshot` with new manifests, which list the files of `tree`.
async fn write_manifests(layout: &Layout, mut snapshot: Snapshot, tree: &Tree) -> Result<Snapshot> {
    let (store, entries, indexes) = (&layout.folder.manifests, tree.entries(), tree.index_files());
    let mut manifests = Vec::new();
    for chunk in entries.chunks(ENTRIES_PER_MANIFEST) {
        manifests.extend(layout.write_manifest(chunk).await?);
    }
    snapshot.base_manifest_list = store.write::<ManifestFile>("manifest-list", &manifests).await?.0;
    snapshot.delta_manifest_list = store.write::<ManifestFile>("manifest-list", &[]).await?.0;
    snapshot.delta_record_count = Some(0);
    snapshot.index_manifest =
        if indexes.is_empty() { None } else { Some(store.write("index-manifest", &indexes).await?.0) };
    // The changelog has expired with the snapshot.
    (snapshot.changelog_manifest_list, snapshot.changelog_record_count) = (None, None);
    // Java Paimon records the sizes of the lists, and would read the new ones by those.
    snapshot.other.retain(|member, _| !member.ends_with("ManifestListSize"));
    Ok(snapshot)
}
