//! Makes files visible by creating the next snapshot. A writer that loses the race for a snapshot id reloads the table
//! and tries again.

use std::collections::HashSet;

use super::format::{
    CommitKind, DeletionVectors, IndexFile, ManifestEntry, ManifestFile, Partition, Settings, Snapshot, SnapshotId,
};
use super::snapshots::Hint;
use super::{Garbage, Layout, ReplacedRetention, TableFolder, Tree, Version};
use crate::changelog::CheckpointId;
use crate::environment::Millis;
use crate::error::{Error, Result};

pub(super) const ENTRIES_PER_MANIFEST: usize = 20_000;
const MAX_COMMIT_ATTEMPTS: usize = 100;
/// The names of all of inlet's commit users start with this.
pub const COMMIT_USER_PREFIX: &str = "inlet-";
/// The snapshot property `checkpoint.<user>` holds the newest checkpoint that this user has committed.
const CHECKPOINT_PROPERTY_PREFIX: &str = "checkpoint.";
/// This snapshot property holds the id of the empty snapshot that was committed before orphan files were last removed.
/// A compaction that began before that snapshot cannot commit, because its files may be gone.
pub(super) const ORPHAN_CLEANUP_PROPERTY: &str = "inlet.cleaned";
/// This snapshot property holds the id of the last [purge](super::maintenance::purge).
pub(super) const LAST_PURGE_PROPERTY: &str = "inlet.purged";
/// This snapshot property holds the time, in milliseconds, at which a checkpoint last changed the table's rows.
const ROWS_CHANGED_PROPERTY: &str = "inlet.changed";
/// This snapshot property marks an overwrite that a reader of changes can continue past without missing a change.
pub(super) const COMPLETE_CHANGES_PROPERTY: &str = "inlet.changes-are-complete";

/// Identifies a commit by its Paimon commit user and its checkpoint.
#[derive(Clone, Copy)]
pub struct CommitIdentity<'a> {
    pub user: &'a str,
    pub checkpoint: CheckpointId,
}

/// The changes that a checkpoint makes to a table. Another writer's commit invalidates them only if it removes a file
/// that `vectors` refers to, or changes the number of buckets.
pub struct CheckpointDelta<'a> {
    /// The manifest of the new data files. It has no entries that delete files.
    pub manifest: Option<&'a ManifestFile>,
    pub changelog: Option<&'a ManifestFile>,
    pub vectors: &'a DeletionVectors,
    pub hash_indexes: &'a [IndexFile],
    /// Whether the new files replace all existing files of the table.
    pub is_overwrite: bool,
    /// Whether an overwrite has the same rows as the files that it replaces. It is then committed as maintenance.
    pub is_rescale: bool,
    /// How long a tag keeps the rows that are replaced.
    pub replaced_retention: ReplacedRetention,
}

/// How a commit derives its base manifests from those of the previous snapshot.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum BaseManifests {
    /// The commit reuses the previous snapshot's manifests.
    #[default]
    Reused,
    /// The commit lists the same files in new manifests, which have no entries for deleted files.
    Rewritten,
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
    pub base: BaseManifests,
    pub manifest: Option<ManifestFile>,
    pub entries: Vec<ManifestEntry>,
    /// The manifest of the changelog files, and the number of rows in them.
    pub changelog: Option<(ManifestFile, i64)>,
    pub vectors: DeletionVectors,
    pub hash_indexes: Vec<IndexFile>,
    pub dropped_partitions: HashSet<Partition>,
    pub properties: Settings,
}

impl Commit {
    /// Returns an empty maintenance commit. Maintenance has its own commit user, because the commit identifiers of a
    /// pipeline's user must keep increasing.
    pub fn for_maintenance(kind: CommitKind) -> Self {
        let (base, manifest, entries, changelog, vectors, hash_indexes, dropped_partitions, properties) =
            Default::default();
        // The name is `upkeep`, and not `maintenance`, because released versions have stored it in their snapshots.
        let user = format!("{COMMIT_USER_PREFIX}upkeep");
        Self {
            kind,
            user,
            identifier: None,
            base,
            manifest,
            entries,
            changelog,
            vectors,
            hash_indexes,
            dropped_partitions,
            properties,
        }
    }

    pub fn with_complete_changes(mut self) -> Self {
        self.properties.insert(COMPLETE_CHANGES_PROPERTY.into(), "true".into());
        self
    }
}

/// Whether a pipeline made this snapshot at a checkpoint.
pub fn is_checkpoint(snapshot: &Snapshot) -> bool {
    snapshot.property(&format!("{CHECKPOINT_PROPERTY_PREFIX}{}", snapshot.commit_user)).is_some()
}

impl Version {
    /// Commits a checkpoint's delta, unless that has happened already.
    pub async fn commit(
        &mut self,
        layout: &Layout,
        author: CommitIdentity<'_>,
        delta: CheckpointDelta<'_>,
    ) -> Result<()> {
        let (folder, property) = (&layout.folder, format!("{CHECKPOINT_PROPERTY_PREFIX}{}", author.user));
        for _ in 0..MAX_COMMIT_ATTEMPTS {
            if self.inherited_properties(folder).await?.get(&property).and_then(|id| id.parse().ok())
                >= Some(author.checkpoint.0)
            {
                return Ok(());
            }
            let replaces = delta.is_overwrite && !self.tree.is_empty();
            if replaces && !delta.is_rescale {
                folder.tags.tag_replaced_rows(self, delta.replaced_retention).await?;
            } else if !delta.is_overwrite && self.needs_rescaling(layout) {
                return Err(Error::setup(format!("another writer has changed the number of buckets of {}", folder.id))
                    .help("roll the table back with that writer, and use `inlet table rescale`"));
            }
            let entries_of = async |manifest: Option<&ManifestFile>| {
                folder.manifests.entries(manifest.map_or(&[], std::slice::from_ref)).await
            };
            let changelog_rows = entries_of(delta.changelog).await?.iter().map(|entry| entry.file().rows).sum();
            let mut properties = Settings::from([(property.clone(), author.checkpoint.to_string())]);
            if !delta.is_rescale && (delta.is_overwrite || delta.manifest.is_some() || !delta.vectors.is_empty()) {
                properties.insert(ROWS_CHANGED_PROPERTY.into(), folder.env.now().0.to_string());
            }
            let commit = Commit {
                user: author.user.to_owned(),
                identifier: Some(author.checkpoint.0),
                base: if delta.is_overwrite { BaseManifests::Empty } else { BaseManifests::Reused },
                manifest: delta.manifest.cloned(),
                entries: entries_of(delta.manifest).await?,
                changelog: delta.changelog.cloned().map(|manifest| (manifest, changelog_rows)),
                vectors: delta.vectors.clone(),
                hash_indexes: delta.hash_indexes.to_vec(),
                properties,
                ..Commit::for_maintenance(if replaces { CommitKind::Overwrite } else { CommitKind::Append })
            };
            let commit = if delta.is_rescale {
                let Commit { kind, user, identifier, .. } = Commit::for_maintenance(CommitKind::Overwrite);
                Commit { kind, user, identifier, ..commit }.with_complete_changes()
            } else if replaces && layout.has_changelog() {
                commit.with_complete_changes()
            } else {
                commit
            };
            if self.try_commit(layout, &commit).await? {
                return Ok(());
            }
        }
        Err(commit_conflict_error(folder))
    }

    /// Whether `author` has committed this version's snapshot.
    pub fn is_committed_by(&self, author: CommitIdentity<'_>) -> bool {
        let snapshot = self.snapshot.as_ref();
        snapshot.is_some_and(|snapshot| {
            snapshot.commit_user == author.user && snapshot.commit_identifier == author.checkpoint.0
        })
    }

    /// When a checkpoint last changed the table's rows. It is unknown if another writer has made this snapshot.
    pub fn rows_changed(&self) -> Option<Millis> {
        self.snapshot.as_ref()?.property(ROWS_CHANGED_PROPERTY)?.parse().ok().map(Millis)
    }

    /// Whether this user has committed a checkpoint to the table.
    pub async fn has_checkpoint_of(&self, folder: &TableFolder, user: &str) -> Result<bool> {
        Ok(self.inherited_properties(folder).await?.contains_key(&format!("{CHECKPOINT_PROPERTY_PREFIX}{user}")))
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
        for _ in 0..MAX_COMMIT_ATTEMPTS {
            if !is_valid(self, &self.inherited_properties(&layout.folder).await?) {
                return Ok(false);
            }
            if self.try_commit(layout, commit).await? {
                return Ok(true);
            }
        }
        Err(commit_conflict_error(&layout.folder))
    }

    /// Returns the snapshot properties that each of inlet's commits copies from the previous one. Copying them
    /// preserves them when the snapshot that set them expires.
    pub(super) async fn inherited_properties(&self, folder: &TableFolder) -> Result<Settings> {
        let mut candidate = self.snapshot.clone();
        while let Some(snapshot) = candidate {
            if snapshot.commit_user.starts_with(COMMIT_USER_PREFIX) {
                let all = snapshot.properties.into_iter().flatten();
                let is_inherited = |name: &str| {
                    name.starts_with(CHECKPOINT_PROPERTY_PREFIX)
                        || [ORPHAN_CLEANUP_PROPERTY, LAST_PURGE_PROPERTY, ROWS_CHANGED_PROPERTY].contains(&name)
                };
                return Ok(all.filter(|(name, _)| is_inherited(name)).collect());
            }
            candidate = folder.snapshots.get(snapshot.id.previous()).await?;
        }
        Ok(Settings::new())
    }

    /// Makes one attempt to commit. If another commit came first, this reloads `self` and returns false.
    async fn try_commit(&mut self, layout: &Layout, commit: &Commit) -> Result<bool> {
        let folder = &layout.folder;
        let (mut tree, mut manifests) = if commit.base == BaseManifests::Empty {
            Default::default()
        } else {
            (self.tree.clone(), self.manifests.clone())
        };
        let mut written = Vec::new();
        if commit.base == BaseManifests::Rewritten
            || manifests.len() >= layout.options.manifest_merge_min_count + tree.files().count() / ENTRIES_PER_MANIFEST
        {
            manifests.clear();
            for entries in tree.entries().chunks(ENTRIES_PER_MANIFEST) {
                manifests.extend(layout.write_manifest(entries).await?);
            }
            written.extend(manifests.iter().map(|manifest| manifest.name.clone()));
        }
        tree.apply(commit.entries.iter().cloned());
        tree.set_hash_indexes(commit.hash_indexes.iter().cloned());
        tree.remove_hash_indexes(&commit.dropped_partitions);
        if !tree.set_deletion_vectors(&commit.vectors) {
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
        let mut properties = self.inherited_properties(folder).await?;
        properties.extend(commit.properties.clone());
        properties
            .extend((commit.base == BaseManifests::Rewritten).then(|| (LAST_PURGE_PROPERTY.into(), id.to_string())));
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
            total_record_count: Some(total_rows(&tree)),
            delta_record_count: Some(total_rows(&tree) - total_rows(&self.tree)),
            properties: Some(properties),
            other: watermark.map(|(name, value)| (name.clone(), value.clone())).collect(),
        };
        if !self.try_create_snapshot(folder, &snapshot).await? {
            let mut garbage = Garbage::default();
            garbage.add_manifests(folder, written);
            garbage.delete().await?;
            self.refresh(folder).await?;
            return Ok(false);
        }
        folder.snapshots.undo_if_late(id).await?;
        if let Some(cache) = &folder.lookup_cache {
            cache.keep_only(&tree);
        }
        *self = Self { snapshot: Some(snapshot), tree, manifests };
        if id == SnapshotId(1) {
            folder.snapshots.write_hint(Hint::Earliest, id).await?;
        }
        folder.snapshots.write_hint(Hint::Latest, id).await?;
        Ok(true)
    }

    /// Creates the snapshot's file. Returns false if `self` is no longer the newest version.
    async fn try_create_snapshot(&self, folder: &TableFolder, snapshot: &Snapshot) -> Result<bool> {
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

fn total_rows(tree: &Tree) -> i64 {
    tree.files().map(|file| file.rows).sum()
}

fn commit_conflict_error(folder: &TableFolder) -> Error {
    Error::setup(format!("cannot commit to {}: other writers came first {MAX_COMMIT_ATTEMPTS} times", folder.id))
        .help("stop the other jobs that write this table")
}
