//! Makes files visible by creating the next snapshot. Whoever loses the race for a number reloads and tries again.

use std::collections::BTreeMap;

use super::format::{CommitKind, Entry, ManifestFile, Snapshot, SnapshotId, Vectors};
use super::{Layout, TableFolder, Tree, Version};
use crate::changelog::CheckpointId;
use crate::error::{Error, Result};

const ENTRIES_PER_MANIFEST: usize = 20_000;
const ATTEMPTS: usize = 100;

/// Who commits, and as part of which checkpoint.
#[derive(Clone, Copy)]
pub struct Author<'a> {
    pub user: &'a str,
    pub checkpoint: CheckpointId,
}

/// What a checkpoint does to a table. No other commit can make it invalid, unless it removes a file that is masked here.
pub struct Delta<'a> {
    /// Only adds files.
    pub manifest: Option<&'a ManifestFile>,
    pub vectors: &'a Vectors,
    /// Whether the new files are all that the table holds from now on.
    pub replaces: bool,
}

struct Commit<'a> {
    kind: CommitKind,
    user: String,
    identifier: i64,
    manifest: Option<&'a ManifestFile>,
    entries: Vec<Entry>,
    vectors: &'a Vectors,
    properties: BTreeMap<String, String>,
}

/// The snapshot property that holds a user's newest checkpoint. Compactions repeat it, so that it outlives the
/// expiry of the snapshot that set it.
fn checkpoint_property(user: &str) -> String {
    format!("checkpoint.{user}")
}

impl Version {
    /// Commits a checkpoint's delta, unless that has happened already.
    pub async fn commit(&mut self, layout: &Layout, author: Author<'_>, delta: Delta<'_>) -> Result<()> {
        let folder = &layout.folder;
        for _ in 0..ATTEMPTS {
            if self.last_checkpoint(folder, author.user).await? >= Some(author.checkpoint) {
                return Ok(());
            }
            let replaces = delta.replaces && !self.tree.is_empty();
            if replaces {
                self.tag_before_replacement(folder).await?;
            }
            let commit = Commit {
                kind: if replaces { CommitKind::Overwrite } else { CommitKind::Append },
                user: author.user.to_owned(),
                identifier: author.checkpoint.0,
                manifest: delta.manifest,
                entries: folder.entries(delta.manifest.map_or(&[], std::slice::from_ref)).await?,
                vectors: delta.vectors,
                properties: [(checkpoint_property(author.user), author.checkpoint.to_string())].into(),
            };
            if self.try_commit(layout, commit, delta.replaces).await? {
                return Ok(());
            }
        }
        Err(contended(folder))
    }

    /// Commits a compaction. Returns false, with nothing changed, if its inputs have left the table.
    pub async fn commit_compaction(&mut self, layout: &Layout, user: &str, entries: &[Entry]) -> Result<bool> {
        let Some(manifest) = layout.folder.write_manifest(entries, layout.schema.id).await? else { return Ok(true) };
        let committed = self.commit_listed_compaction(layout, user, &manifest, entries).await?;
        if !committed {
            layout.folder.delete_manifest(&manifest.name).await?;
        }
        Ok(committed)
    }

    /// The same, for entries that are in a manifest already.
    pub async fn commit_listed_compaction(
        &mut self,
        layout: &Layout,
        user: &str,
        manifest: &ManifestFile,
        entries: &[Entry],
    ) -> Result<bool> {
        let folder = &layout.folder;
        for _ in 0..ATTEMPTS {
            if !self.tree.can_apply(entries) {
                return Ok(false);
            }
            let checkpoint = self.last_checkpoint(folder, user).await?;
            let commit = Commit {
                kind: CommitKind::Compact,
                user: format!("{user}-compaction"),
                identifier: self.id().map_or(0, |id| id.0),
                manifest: Some(manifest),
                entries: entries.to_vec(),
                vectors: &Vectors::new(),
                properties: checkpoint.map(|id| (checkpoint_property(user), id.to_string())).into_iter().collect(),
            };
            if self.try_commit(layout, commit, false).await? {
                return Ok(true);
            }
        }
        Err(contended(folder))
    }

    async fn last_checkpoint(&self, folder: &TableFolder, user: &str) -> Result<Option<CheckpointId>> {
        let mut candidate = self.snapshot.clone();
        while let Some(snapshot) = candidate {
            let property = snapshot.properties.as_ref().and_then(|it| it.get(&checkpoint_property(user)));
            if let Some(id) = property.and_then(|text| text.parse().ok()) {
                return Ok(Some(CheckpointId(id)));
            }
            candidate = folder.snapshot(SnapshotId(snapshot.id.0 - 1)).await?;
        }
        Ok(None)
    }

    /// Returns false, with `self` brought up to date, if another commit came first.
    async fn try_commit(&mut self, layout: &Layout, commit: Commit<'_>, from_nothing: bool) -> Result<bool> {
        let folder = &layout.folder;
        // A replacement starts its manifests afresh: the old entries may have keys of other types.
        let (mut tree, mut manifests) =
            if from_nothing { Default::default() } else { (self.tree.clone(), self.manifests.clone()) };
        let mut written = Vec::new();
        if manifests.len() >= layout.options.manifest_merge_min_count {
            manifests = merged_manifests(layout, &tree).await?;
            written.extend(manifests.iter().map(|manifest| manifest.name.clone()));
        }
        let delta = commit.manifest.map_or(&[][..], std::slice::from_ref);
        let ((base_manifest_list, _), (delta_manifest_list, _)) = futures::try_join!(
            folder.write_avro("manifest-list", &manifests),
            folder.write_avro("manifest-list", delta)
        )?;
        written.extend([base_manifest_list.clone(), delta_manifest_list.clone()]);
        manifests.extend_from_slice(delta);
        tree.apply(commit.entries);
        if !tree.mask(commit.vectors) {
            let cause = format!("another writer has rewritten files of {} in which rows are being deleted", folder.id);
            return Err(
                Error::setup(cause).help("stop the other jobs that write this table, and sync into a new warehouse")
            );
        }
        let index_manifest = match tree.index_files() {
            files if files.is_empty() => None,
            files if files == self.tree.index_files() => {
                self.snapshot.as_ref().and_then(|it| it.index_manifest.clone())
            }
            files => {
                Some(folder.write_avro("index-manifest", &files).await?.0).inspect(|name| written.push(name.clone()))
            }
        };

        let id = SnapshotId(self.id().map_or(1, |id| id.0 + 1));
        let snapshot = Snapshot {
            version: 3,
            id,
            schema_id: layout.schema.id,
            base_manifest_list,
            delta_manifest_list,
            index_manifest,
            commit_user: commit.user,
            commit_identifier: commit.identifier,
            commit_kind: commit.kind,
            time_millis: folder.host.now(),
            total_record_count: Some(rows(&tree)),
            delta_record_count: Some(rows(&tree) - rows(&self.tree)),
            properties: Some(commit.properties),
        };
        // The number is also free if others have used it and expired it since, but then ours has expired too.
        let current = match self.id() {
            Some(id) => folder.snapshot(id).await?.is_some(),
            None => folder.latest_snapshot().await?.is_none(),
        };
        if !current || !folder.snapshots().create_json(&format!("snapshot-{id}"), &snapshot).await? {
            for name in written {
                folder.delete_manifest(&name).await?;
            }
            *self = Self::latest(folder).await?;
            return Ok(false);
        }
        *self = Self { snapshot: Some(snapshot), tree, manifests };
        if id == SnapshotId(1) {
            folder.snapshots().write("EARLIEST", id.to_string()).await?;
        }
        folder.snapshots().write("LATEST", id.to_string()).await?;
        Ok(true)
    }
}

async fn merged_manifests(layout: &Layout, tree: &Tree) -> Result<Vec<ManifestFile>> {
    let mut manifests = Vec::new();
    for entries in tree.entries().chunks(ENTRIES_PER_MANIFEST) {
        manifests.extend(layout.folder.write_manifest(entries, layout.schema.id).await?);
    }
    Ok(manifests)
}

fn rows(tree: &Tree) -> i64 {
    tree.files().map(|file| file.rows).sum()
}

fn contended(folder: &TableFolder) -> Error {
    Error::setup(format!("cannot commit to {}: other writers came first {ATTEMPTS} times", folder.id))
        .help("stop the other jobs that write this table")
}
