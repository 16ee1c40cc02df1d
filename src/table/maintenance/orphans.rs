//! Finds and deletes orphans, which are files that no snapshot or tag refers to. Killed processes leave such files
//! behind.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use super::broken_tags::broken_tags;
use super::check_safe_to_delete_files;
use crate::error::{Kind, Result};
use crate::storage::{ListedFile, concurrently};
use crate::table::commit::{Commit, ORPHAN_CLEANUP_PROPERTY};
use crate::table::files::is_content_file;
use crate::table::format::{CommitKind, IndexFile, ManifestEntry, ManifestFile, SnapshotId};
use crate::table::views::{hudi, is_view_path};
use crate::table::{Layout, Version};

/// The minimum age of an orphan. A younger file may belong to a writer that has not committed yet.
pub const ORPHAN_MIN_AGE: Duration = Duration::from_secs(24 * 3600);

pub struct Orphans(pub Vec<ListedFile>);

impl Orphans {
    pub async fn find(layout: &Layout, older_than: Duration) -> Result<Self> {
        check_safe_to_delete_files(layout).await?;
        let (now, mut files) = (layout.folder.env.now(), layout.folder.files().await?);
        files.retain(|file| {
            let is_ours = match &file.parents[..] {
                path if is_view_path(path) => file.is_unfinished(),
                _ => is_content_file(file) || (hudi::is_enabled(layout) && hudi::is_partition_marker(file)),
            };
            is_ours && now.since(file.modified) >= older_than
        });
        Self(files).retain_unreferenced(layout).await
    }

    /// Keeps only the files that no snapshot, tag or Hudi view refers to.
    async fn retain_unreferenced(mut self, layout: &Layout) -> Result<Self> {
        if !self.0.is_empty() {
            let referenced = referenced_files(layout).await?;
            let in_hudi_view = hudi::FilesInUse::load(layout).await?;
            self.0.retain(|file| !referenced.contains(&file.name) && !in_hudi_view.contains(file));
        }
        Ok(self)
    }

    /// Deletes the orphans, and returns them. No checkpoint may be in progress. Compactions may be running, because
    /// this function first commits a marker snapshot, and a compaction that began before the marker cannot commit.
    pub async fn remove(self, layout: &Layout, version: &mut Version) -> Result<Self> {
        if self.0.is_empty() {
            return Ok(self);
        }
        while let Some(base) = version.id() {
            let mut commit = Commit::for_maintenance(CommitKind::Compact);
            commit.properties.insert(ORPHAN_CLEANUP_PROPERTY.into(), base.next().to_string());
            if version.commit_while(layout, &commit, |version, _| version.id() == Some(base)).await? {
                break;
            }
        }
        let orphans = self.retain_unreferenced(layout).await?;
        concurrently(orphans.0.iter().map(|file| file.folder.delete_listed(&file.name)).collect()).await?;
        Ok(orphans)
    }
}

/// Returns the name of every file that a snapshot or a tag refers to. The search starts again if an expiry deletes a
/// snapshot meanwhile.
async fn referenced_files(layout: &Layout) -> Result<HashSet<String>> {
    let mut broken = None;
    loop {
        let ids = layout.folder.snapshots.ids().await?;
        match files_referenced_by(layout, &ids, broken.as_deref().unwrap_or_default()).await {
            Err(_) if layout.folder.snapshots.ids().await?.first() != ids.first() => {}
            Err(error) if error.kind() == Kind::Data && broken.is_none() => {
                broken = Some(broken_tags(&layout.folder, |_| false).await?);
            }
            outcome => return outcome,
        }
    }
}

async fn files_referenced_by(layout: &Layout, ids: &[i64], broken: &[String]) -> Result<HashSet<String>> {
    let (folder, mut referenced) = (&layout.folder, HashSet::new());
    let mut snapshots =
        concurrently(ids.iter().map(|id| folder.snapshots.get_existing(SnapshotId(*id))).collect()).await?;
    for (manifests, files) in
        concurrently(snapshots.iter().map(|snapshot| folder.manifests.changelog_files(snapshot)).collect()).await?
    {
        referenced.extend(manifests.into_iter().chain(files.iter().flat_map(|file| file.file_names().cloned())));
    }
    snapshots.extend(
        folder.tags.list().await?.into_iter().filter(|tag| !broken.contains(&tag.name)).map(|tag| tag.snapshot),
    );

    let lists = BTreeSet::from_iter(
        snapshots.iter().flat_map(|snapshot| [&snapshot.base_manifest_list, &snapshot.delta_manifest_list]),
    );
    let indexes = BTreeSet::from_iter(snapshots.iter().flat_map(|snapshot| &snapshot.index_manifest));
    let listed = concurrently(lists.iter().map(|list| folder.manifests.read::<ManifestFile>(list)).collect()).await?;
    let manifests = BTreeMap::from_iter(listed.into_iter().flatten().map(|manifest| (manifest.name.clone(), manifest)));
    for manifest in manifests.values() {
        referenced.extend(
            folder
                .manifests
                .entries(std::slice::from_ref(manifest))
                .await?
                .iter()
                .filter_map(ManifestEntry::added)
                .flat_map(|file| file.file_names().cloned()),
        );
    }
    for files in concurrently(indexes.iter().map(|name| folder.manifests.read::<IndexFile>(name)).collect()).await? {
        referenced.extend(files.into_iter().map(|file| file.name));
    }
    referenced.extend(lists.into_iter().chain(indexes).chain(manifests.keys()).cloned());
    Ok(referenced)
}
