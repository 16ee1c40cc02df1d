//! Commits the files that a compaction has written. The files are discarded if another commit has changed the
//! compaction's inputs.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::error::Result;
use crate::table::commit::{Commit, ORPHAN_CLEANUP_PROPERTY};
use crate::table::format::{
    CommitKind, DataFile, DeletionVectors, Level, ManifestEntry, ManifestFile, Settings, SnapshotId,
};
use crate::table::read::sections;
use crate::table::{CommitIdentity, Garbage, Layout, Tree, Version};

#[derive(Default)]
pub struct CompactionResult {
    /// The manifest entries that delete the inputs and add the result.
    pub entries: Vec<ManifestEntry>,
    pub(super) changelog: Vec<Arc<DataFile>>,
    pub(super) vectors: DeletionVectors,
    /// The data files that `vectors` refers to, in the state in which the compaction read them.
    pub(super) masked_files: Vec<Arc<DataFile>>,
}

impl From<Vec<ManifestEntry>> for CompactionResult {
    fn from(entries: Vec<ManifestEntry>) -> Self {
        Self { entries, ..Self::default() }
    }
}

impl CompactionResult {
    fn inputs(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        self.entries.iter().filter(|entry| entry.added().is_none()).map(ManifestEntry::file)
    }

    /// Adds the files that the compaction has written to `garbage`.
    pub fn discard(&self, layout: &Layout, garbage: &mut Garbage) {
        let is_new = |file: &&Arc<DataFile>| self.inputs().all(|input| input.name != file.name);
        garbage.add_data(
            layout,
            self.entries.iter().filter_map(ManifestEntry::added).filter(is_new).chain(&self.changelog),
        );
        garbage.add_indexes(&layout.folder, self.vectors.values().map(|vector| vector.file.clone()));
    }

    /// Whether this result can be committed on top of `tree`: its inputs must be unchanged, and each level that it adds
    /// to must stay one sorted run.
    pub fn is_valid_for(&self, layout: &Layout, tree: &Tree) -> bool {
        let unchanged = self
            .inputs()
            .chain(&self.masked_files)
            .all(|file| tree.find(file).is_some_and(|live| live.has_same_masked_rows(file)));
        let added = || self.entries.iter().filter_map(ManifestEntry::added).filter(|file| file.level > Level::ZERO);
        unchanged
            && BTreeSet::from_iter(added().map(|file| (&file.bucket, file.level))).into_iter().all(|(bucket, level)| {
                let staying =
                    tree.bucket(bucket).iter().filter(|file| self.inputs().all(|input| input.name != file.name));
                let files = staying.chain(added()).filter(|file| file.level == level && file.bucket == *bucket);
                sections(layout, files).is_ok_and(|sections| sections.iter().all(|section| section.runs.len() == 1))
            })
    }
}

/// Commits the results that are still valid as one snapshot, and deletes the files of the others. `base` is the
/// snapshot that the compactions started from. Returns whether all were committed.
pub async fn commit_compactions(
    layout: &Layout,
    version: &mut Version,
    base: Option<SnapshotId>,
    mut results: Vec<CompactionResult>,
) -> Result<bool> {
    let mut all_committed = true;
    // No snapshot refers to the new files yet, so a removal of orphan files after `base` may have deleted them. Each
    // such removal is recorded in a snapshot property.
    let is_untouched_by_orphan_search = |inherited: &Settings| {
        inherited.get(ORPHAN_CLEANUP_PROPERTY).and_then(|id| id.parse().ok()) <= base.map(|id| id.0)
    };
    results.retain(|result| !result.entries.is_empty());
    while !results.is_empty() {
        let entries = Vec::from_iter(results.iter().flat_map(|result| result.entries.clone()));
        let changelog =
            Vec::from_iter(results.iter().flat_map(|result| result.changelog.clone()).map(ManifestEntry::Add));
        let commit = Commit {
            manifest: layout.write_manifest(&entries).await?,
            changelog: layout
                .write_manifest(&changelog)
                .await?
                .map(|manifest| (manifest, changelog.iter().map(|entry| entry.file().rows).sum())),
            vectors: results.iter().flat_map(|result| result.vectors.clone()).collect(),
            entries,
            ..Commit::for_maintenance(CommitKind::Compact)
        };
        let is_valid = |version: &Version, inherited: &Settings| {
            is_untouched_by_orphan_search(inherited)
                && results.iter().all(|result| result.is_valid_for(layout, &version.tree))
        };
        if version.commit_while(layout, &commit, is_valid).await? {
            break;
        }
        let (mut garbage, cleaned) =
            (Garbage::default(), !is_untouched_by_orphan_search(&version.inherited_properties(&layout.folder).await?));
        garbage.add_manifests(
            &layout.folder,
            commit
                .manifest
                .into_iter()
                .chain(commit.changelog.map(|changelog| changelog.0))
                .map(|manifest| manifest.name),
        );
        results
            .extract_if(.., |result| cleaned || !result.is_valid_for(layout, &version.tree))
            .for_each(|result| result.discard(layout, &mut garbage));
        garbage.delete().await?;
        all_committed = false;
    }
    Ok(all_committed)
}

/// Commits a compaction whose manifest is stored in a checkpoint record. Does nothing if the table has had another
/// commit since that checkpoint.
pub async fn commit_recorded_compaction(
    layout: &Layout,
    version: &mut Version,
    author: CommitIdentity<'_>,
    manifest: &ManifestFile,
) -> Result<()> {
    if !version.is_committed_by(author) {
        return Ok(());
    }
    let (checkpoint, entries) = (version.id(), layout.folder.manifests.entries(std::slice::from_ref(manifest)).await?);
    if entries.iter().any(|entry| entry.added().is_none() && version.tree.find(entry.file()).is_none()) {
        return Ok(());
    }
    let commit = Commit { manifest: Some(manifest.clone()), entries, ..Commit::for_maintenance(CommitKind::Compact) };
    version.commit_while(layout, &commit, |version, _| version.id() == checkpoint).await.map(drop)
}
