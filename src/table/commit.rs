//! Makes files visible by creating the next snapshot. A writer that loses the race for a snapshot id reloads the table
//! and tries again.

use std::collections::HashSet;

use super::format::{CommitKind, Entry, IndexFile, ManifestFile, Partition, Settings, Snapshot, SnapshotId, Vectors};
use super::snapshots::Hint;
use super::{Garbage, Keep, Layout, TableFolder, Tree, Version};
use crate::changelog::CheckpointId;
use crate::error::{Error, Result};

const ENTRIES_PER_MANIFEST: usize = 20_000;
const ATTEMPTS: usize = 100;
/// The names of all of inlet's commit users start with this.
pub const OUR_USERS: &str = "inlet-";
/// The snapshot property `checkpoint.<user>` holds the newest checkpoint that this user has committed.
const CHECKPOINT: &str = "checkpoint.";
/// This snapshot property holds the id of the marker snapshot that was committed before orphan files were last removed.
pub(super) const CLEANED: &str = "inlet.cleaned";
/// This snapshot property holds the id of the last [purge](super::maintenance::purge).
pub(super) const PURGED: &str = "inlet.purged";
/// This snapshot property marks an overwrite that a reader of changes can continue past without missing a change.
pub(super) const CHANGES_ARE_COMPLETE: &str = "inlet.changes-are-complete";

/// Identifies a commit by its Paimon commit user and its checkpoint.
#[derive(Clone, Copy)]
pub struct Author<'a> {
    pub user: &'a str,
    pub checkpoint: CheckpointId,
}

/// The changes that a checkpoint makes to a table. Another writer's commit invalidates them only if it removes a file
/// that `vectors` refers to, or changes the number of buckets.
pub struct CheckpointDelta<'a> {
    /// The manifest of the new data files. It has no entries that delete files.
    pub manifest: Option<&'a ManifestFile>,
    pub changelog: Option<&'a ManifestFile>,
    pub vectors: &'a Vectors,
    pub hashes: &'a [IndexFile],
    /// Whether the new files replace all existing files of the table.
    pub replaces: bool,
    /// How long a tag keeps the rows that are replaced.
    pub keep: Keep,
}

/// How a commit derives its base manifests from those of the previous snapshot.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Base {
    /// The commit reuses the previous snapshot's manifests.
    #[default]
    Kept,
    /// The commit lists the same files in new manifests, which have no entries for deleted files.
    Relisted,
    /// The commit starts without manifests. A commit that replaces all rows needs this, because the old entries may
    /// have keys of other types.
    Empty,
}

/// The contents of a snapshot that is about to be committed.
pub(super) struct Commit {
    pub kind: CommitKind,
    pub user: String,
    /// Paimon's commit identifier. By default it is the id of the snapshot before.
    pub identifier: Option<i64>,
    pub base: Base,
    pub manifest: Option<ManifestFile>,
    pub entries: Vec<Entry>,
    /// The manifest of the changelog files, and the number of rows in them.
    pub changelog: Option<(ManifestFile, i64)>,
    pub vectors: Vectors,
    pub hashes: Vec<IndexFile>,
    pub dropped_partitions: HashSet<Partition>,
    pub properties: Settings,
}

impl Commit {
    /// Returns an empty maintenance commit. Maintenance has its own commit user, because the commit identifiers of a
    /// pipeline's user must keep increasing.
    pub fn of_maintenance(kind: CommitKind) -> Self {
        let (base, manifest, entries, changelog, vectors, hashes, dropped_partitions, properties) = Default::default();
        // Released versions have stored this name in their snapshots.
        let user = format!("{OUR_USERS}upkeep");
        Self {
            kind,
            user,
            identifier: None,
            base,
            manifest,
            entries,
            changelog,
            vectors,
            hashes,
            dropped_partitions,
            properties,
        }
    }

    pub fn with_complete_changes(mut self) -> Self {
        self.properties.insert(CHANGES_ARE_COMPLETE.into(), "true".into());
        self
    }
}

/// Whether a pipeline made this snapshot at a checkpoint.
pub fn is_checkpoint(snapshot: &Snapshot) -> bool {
    snapshot.property(&format!("{CHECKPOINT}{}", snapshot.commit_user)).is_some()
}

impl Version {
    /// Commits a checkpoint's delta, unless that has happened already.
    pub async fn commit(&mut self, layout: &Layout, author: Author<'_>, delta: CheckpointDelta<'_>) -> Result<()> {
        let (folder, property) = (&layout.folder, format!("{CHECKPOINT}{}", author.user));
        for _ in 0..ATTEMPTS {
            if self.inherited(folder).await?.get(&property).and_then(|id| id.parse().ok()) >= Some(author.checkpoint.0)
            {
                return Ok(());
            }
            let replaces = delta.replaces && !self.tree.is_empty();
            if replaces {
                folder.tags.keep_replaced(self, delta.keep).await?;
            } else if !delta.replaces && self.needs_rescaling(layout) {
                return Err(Error::setup(format!("another writer has changed the number of buckets of {}", folder.id))
                    .help("roll the table back with that writer, and use `inlet table rescale`"));
            }
            let entries_of = async |manifest: Option<&ManifestFile>| {
                folder.manifests.entries(manifest.map_or(&[], std::slice::from_ref)).await
            };
            let changelog_rows = entries_of(delta.changelog).await?.iter().map(|entry| entry.file().rows).sum();
            let commit = Commit {
                user: author.user.to_owned(),
                identifier: Some(author.checkpoint.0),
                base: if delta.replaces { Base::Empty } else { Base::Kept },
                manifest: delta.manifest.cloned(),
                entries: entries_of(delta.manifest).await?,
                changelog: delta.changelog.cloned().map(|manifest| (manifest, changelog_rows)),
                vectors: delta.vectors.clone(),
                hashes: delta.hashes.to_vec(),
                properties: [(property.clone(), author.checkpoint.to_string())].into(),
                ..Commit::of_maintenance(if replaces { CommitKind::Overwrite } else { CommitKind::Append })
            };
            let commit = if replaces && layout.has_changelog() { commit.with_complete_changes() } else { commit };
            if self.try_commit(layout, &commit).await? {
                return Ok(());
            }
        }
        Err(contended(folder))
    }

    /// Whether `author` has committed this version's snapshot.
    pub fn is_by(&self, author: Author<'_>) -> bool {
        let snapshot = self.snapshot.as_ref();
        snapshot.is_some_and(|snapshot| {
            snapshot.commit_user == author.user && snapshot.commit_identifier == author.checkpoint.0
        })
    }

    /// Whether this user has committed a checkpoint to the table.
    pub async fn has_checkpoint_of(&self, folder: &TableFolder, user: &str) -> Result<bool> {
        Ok(self.inherited(folder).await?.contains_key(&format!("{CHECKPOINT}{user}")))
    }

    /// Whether some files were written for a number of buckets that differs from the layout's.
    pub fn needs_rescaling(&self, layout: &Layout) -> bool {
        layout.options.buckets > 0 && self.tree.files().any(|file| file.total_buckets != layout.options.buckets)
    }

    /// Tries to commit, and tries again after each lost race, for as long as `is_valid` accepts the newest version and
    /// its inherited properties. Returns whether the commit was made.
    pub(super) async fn commit_while(
        &mut self,
        layout: &Layout,
        commit: &Commit,
        is_valid: impl Fn(&Version, &Settings) -> bool,
    ) -> Result<bool> {
        for _ in 0..ATTEMPTS {
            if !is_valid(self, &self.inherited(&layout.folder).await?) {
                return Ok(false);
            }
            if self.try_commit(layout, commit).await? {
                return Ok(true);
            }
        }
        Err(contended(&layout.folder))
    }

    /// Returns the snapshot properties that each of inlet's commits copies from the previous one. Copying them
    /// preserves them when the snapshot that set them expires.
    pub(super) async fn inherited(&self, folder: &TableFolder) -> Result<Settings> {
        let mut candidate = self.snapshot.clone();
        while let Some(snapshot) = candidate {
            if snapshot.commit_user.starts_with(OUR_USERS) {
                let all = snapshot.properties.into_iter().flatten();
                let is_inherited = |name: &str| name.starts_with(CHECKPOINT) || [CLEANED, PURGED].contains(&name);
                return Ok(all.filter(|(name, _)| is_inherited(name)).collect());
            }
            candidate = folder.snapshots.get(snapshot.id.previous()).await?;
        }
        Ok(Settings::new())
    }

    /// Makes one attempt to commit. If another commit came first, this reloads `self` and returns false.
    async fn try_commit(&mut self, layout: &Layout, commit: &Commit) -> Result<bool> {
        let folder = &layout.folder;
        let (mut tree, mut manifests) =
            if commit.base == Base::Empty { Default::default() } else { (self.tree.clone(), self.manifests.clone()) };
        let mut written = Vec::new();
        if commit.base == Base::Relisted
            || manifests.len() >= layout.options.manifest_merge_min_count + tree.files().count() / ENTRIES_PER_MANIFEST
        {
            manifests.clear();
            for entries in tree.entries().chunks(ENTRIES_PER_MANIFEST) {
                manifests.extend(layout.write_manifest(entries).await?);
            }
            written.extend(manifests.iter().map(|manifest| manifest.name.clone()));
        }
        tree.apply(commit.entries.iter().cloned());
        tree.index(commit.hashes.iter().cloned());
        tree.forget_hashes(&commit.dropped_partitions);
        if !tree.mask(&commit.vectors) {
            let cause = format!("another writer has rewritten files of {} in which rows are being deleted", folder.id);
            return Err(
                Error::setup(cause).help("stop the other jobs that write this table, and sync into a new warehouse")
            );
        }

        let write_list = async |manifests: &[ManifestFile]| {
            Ok::<_, Error>(folder.manifests.write("manifest-list", manifests).await?.0)
        };
        let changelog = async {
            let Some((manifest, _)) = &commit.changelog else { return Ok(None) };
            write_list(std::slice::from_ref(manifest)).await.map(Some)
        };
        let (indexes, old_indexes) =
            (tree.index_files(), self.snapshot.as_ref().and_then(|snapshot| snapshot.index_manifest.clone()));
        let indexes_changed = !indexes.is_empty() && indexes != self.tree.index_files();
        let index = async {
            if indexes_changed {
                Ok(Some(folder.manifests.write("index-manifest", &indexes).await?.0))
            } else {
                Ok(None)
            }
        };
        let (base_manifest_list, delta_manifest_list, changelog_manifest_list, new_indexes) =
            futures::try_join!(write_list(&manifests), write_list(commit.manifest.as_slice()), changelog, index)?;
        written.extend(
            [&base_manifest_list, &delta_manifest_list]
                .into_iter()
                .chain(&changelog_manifest_list)
                .chain(&new_indexes)
                .cloned(),
        );
        manifests.extend(commit.manifest.clone());

        let watermark = self.snapshot.iter().flat_map(|snapshot| snapshot.other.get_key_value("watermark"));
        let id = self.id().map_or(SnapshotId(1), SnapshotId::next);
        let mut properties = self.inherited(folder).await?;
        properties.extend(commit.properties.clone());
        properties.extend((commit.base == Base::Relisted).then(|| (PURGED.into(), id.to_string())));
        let snapshot = Snapshot {
            version: 3,
            id,
            schema_id: self.snapshot.as_ref().map_or(layout.schema.id, |last| last.schema_id.max(layout.schema.id)),
            base_manifest_list,
            delta_manifest_list,
            changelog_manifest_list,
            changelog_record_count: commit.changelog.as_ref().map(|(_, rows)| *rows),
            index_manifest: new_indexes.or(old_indexes).filter(|_| !indexes.is_empty()),
            commit_user: commit.user.clone(),
            commit_identifier: commit.identifier.unwrap_or(self.id().map_or(0, |id| id.0)),
            commit_kind: commit.kind,
            // Time travel does a binary search over the snapshots, so their times must not decrease even if the clock
            // goes backwards.
            time_millis: self.snapshot.iter().map(|last| last.time_millis).fold(folder.env.now(), Ord::max),
            total_record_count: Some(rows(&tree)),
            delta_record_count: Some(rows(&tree) - rows(&self.tree)),
            properties: Some(properties),
            other: watermark.map(|(name, value)| (name.clone(), value.clone())).collect(),
        };
        if !self.publish(folder, &snapshot).await? {
            let mut garbage = Garbage::default();
            garbage.add_manifests(folder, written);
            garbage.delete().await?;
            *self = Self::latest(folder).await?;
            return Ok(false);
        }
        folder.snapshots.undo_if_late(id).await?;
        *self = Self { snapshot: Some(snapshot), tree, manifests };
        if id == SnapshotId(1) {
            folder.snapshots.write_hint(Hint::Earliest, id).await?;
        }
        folder.snapshots.write_hint(Hint::Latest, id).await?;
        Ok(true)
    }

    /// Creates the snapshot's file. Returns false if `self` is no longer the newest version.
    async fn publish(&self, folder: &TableFolder, snapshot: &Snapshot) -> Result<bool> {
        // A free next id does not prove that `self` is the newest version. Other writers may have used that id and
        // expired it since, or may have rolled the table back.
        let is_current = match &self.snapshot {
            Some(known) => folder
                .snapshots
                .get(known.id)
                .await?
                .is_some_and(|stored| stored.delta_manifest_list == known.delta_manifest_list),
            None => folder.snapshots.latest().await?.is_none(),
        };
        Ok(is_current && folder.snapshots.create(snapshot).await?)
    }
}

fn rows(tree: &Tree) -> i64 {
    tree.files().map(|file| file.rows).sum()
}

fn contended(folder: &TableFolder) -> Error {
    Error::setup(format!("cannot commit to {}: other writers came first {ATTEMPTS} times", folder.id))
        .help("stop the other jobs that write this table")
}
