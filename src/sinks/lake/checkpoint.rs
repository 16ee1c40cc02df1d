//! A table's part of a checkpoint: what goes into the record, and how that is committed or restored.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Lake;
use super::lake_table::{LakeTable, Lane, Phase};
use crate::changelog::{CheckpointId, TableId};
use crate::connector::{Reach, Role, TableSnapshot, TableState};
use crate::error::{Error, Result};
use crate::table::compact::{difference, flatten};
use crate::table::format::{Entry, IndexFile, ManifestFile, Schema, SnapshotId, Vectors};
use crate::table::{Author, Delta, Keep, Layout, Tree};

#[derive(Serialize, Deserialize)]
pub struct SavedTable {
    #[serde(flatten)]
    id: TableId,
    phase: Phase,
    /// The newest snapshot before this checkpoint. A table that lacks it has been tampered with.
    snapshot: Option<SnapshotId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pending: Option<Pending>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    staged: Option<Staged>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    awaits_copy: bool,
    /// Commits that come before the pending one. See [`super::superseded`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    superseded: Vec<Pending>,
    /// For a replacement that has yet to come, with the end of a copy.
    #[serde(default, skip_serializing_if = "is_default")]
    keep: Keep,
    #[serde(default, skip_serializing_if = "is_default")]
    has_distinct_keys: bool,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    rescue_tags: BTreeSet<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pending {
    pub checkpoint: CheckpointId,
    schemas: Vec<Schema>,
    manifest: Option<ManifestFile>,
    pub replaces: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    keep: Keep,
    #[serde(default, skip_serializing_if = "Vectors::is_empty")]
    vectors: Vectors,
    /// Only without a key. A compaction that committed apart could move rows that a record has masked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    compaction: Option<ManifestFile>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    changelog: Option<ManifestFile>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    hashes: Vec<IndexFile>,
}

#[derive(Serialize, Deserialize)]
pub struct Staged {
    schemas: Vec<Schema>,
    logged: Option<ManifestFile>,
    copied: Option<ManifestFile>,
}

impl SavedTable {
    /// `None` if the table is not the pipeline's any more.
    pub async fn restore(self, lake: &Arc<Lake>) -> Result<Option<LakeTable>> {
        let mut table = LakeTable::open(lake, &self.id).await?;
        if table.version.id() < self.snapshot && self.phase != Phase::Dropped {
            let lost = format!("{} has lost snapshots that this pipeline committed", self.id);
            return Err(Error::data(lost).help(format!("restore {}, or sync into a new warehouse", table.folder)));
        }
        // The folder of a dropped table may have been deleted, and used for someone else's table since.
        if self.phase == Phase::Dropped
            && self.pending.is_none()
            && let Some(layout) = &table.committed
            && !lake.has_created(layout, &table.version).await?
        {
            return Ok(None);
        }
        (table.phase, table.pending, table.awaits_copy) = (self.phase, self.pending, self.awaits_copy);
        (table.superseded.commits, table.keep) = (self.superseded, self.keep);
        table.commit_pending().await?;
        table.restore_rescue_tags(self.rescue_tags).await?;
        table.writing = table.committed.clone();
        table.has_distinct_keys = lake.role == Role::Alone && (self.has_distinct_keys || table.version.tree.is_empty());
        if let Some(staged) = self.staged {
            staged.schemas.into_iter().try_for_each(|schema| table.add_schema(schema))?;
            for (lane, manifest) in [(Lane::Logged, staged.logged), (Lane::Copied, staged.copied)] {
                let mut files = Tree::default();
                files.apply(table.folder.entries(manifest.as_slice()).await?);
                table.lane(lane).saved = manifest.map(|manifest| (manifest, files.clone()));
                table.lane(lane).files = files;
            }
        }
        table.number_above_stored_rows();
        table.apply_options().await?;
        Ok(Some(table))
    }
}

impl LakeTable {
    /// The buffers must have been flushed. `None` for a table that has left the pipeline.
    pub async fn prepare(&mut self, checkpoint: CheckpointId) -> Result<Option<SavedTable>> {
        let mut staged = None;
        if self.phase == Phase::Copying {
            let (logged, copied) = (self.save_staged(Lane::Logged).await?, self.save_staged(Lane::Copied).await?);
            staged = Some(Staged { schemas: self.new_schemas.clone(), logged, copied });
        } else if self.replaces
            || !self.new_schemas.is_empty()
            || !self.logged.files.is_empty()
            || !self.vectors.is_empty()
        {
            let (pending, _) = self.take_pending(checkpoint).await?;
            if pending.replaces {
                self.keep = Keep::default();
            }
            self.pending = Some(pending);
        }
        self.superseded.renumber(checkpoint);
        Ok(self.saved(staged))
    }

    /// Makes one commit of all that is uncommitted. Also returns the files that it adds.
    pub async fn take_pending(&mut self, checkpoint: CheckpointId) -> Result<(Pending, Tree)> {
        self.mask_retracted_rows().await?;
        self.prepare_views().await?;
        let compaction = self.compact_without_key().await?;
        let changelog = self.changelog().await?;
        let files = std::mem::take(&mut self.logged.files);
        let pending = Pending {
            checkpoint,
            manifest: self.layout()?.write_manifest(&files.entries()).await?,
            hashes: files.hashes().cloned().collect(),
            changelog,
            schemas: std::mem::take(&mut self.new_schemas),
            replaces: std::mem::take(&mut self.replaces),
            keep: self.keep,
            vectors: std::mem::take(&mut self.vectors),
            compaction,
        };
        Ok((pending, files))
    }

    pub fn saved(&self, staged: Option<Staged>) -> Option<SavedTable> {
        let (id, phase, pending) = (self.folder.id.clone(), self.phase, self.pending.clone());
        let superseded = self.superseded.commits.clone();
        let remains = phase != Phase::Released || pending.is_some() || !superseded.is_empty();
        let has_distinct_keys = self.has_distinct_keys && self.writing.as_ref().is_some_and(|it| it.needs_old_rows());
        let snapshot = self.version.id().filter(|_| !self.may_rewind && phase != Phase::Detached);
        remains.then_some(SavedTable {
            id,
            phase,
            snapshot,
            pending,
            staged,
            awaits_copy: self.awaits_copy,
            superseded,
            keep: self.keep,
            has_distinct_keys,
            rescue_tags: self.rescue_tags.clone(),
        })
    }

    pub fn renumber(&mut self, checkpoint: CheckpointId) -> Reach {
        self.superseded.renumber(checkpoint);
        let Some(pending) = &mut self.pending else { return Reach::Nothing };
        pending.checkpoint = checkpoint;
        match pending.replaces {
            true => Reach::Contents,
            false if pending.schemas.is_empty() => Reach::Rows,
            false => Reach::Schema,
        }
    }

    /// Stream readers skip an overwrite, so the changelog of a replacement is its difference.
    async fn changelog(&mut self) -> Result<Option<ManifestFile>> {
        let (layout, mut files, resources) =
            (self.layout()?, std::mem::take(&mut self.logged.changelog), &self.lake.resources);
        files.sort_by_key(|file| file.min_sequence);
        if self.replaces && layout.has_changelog() {
            self.obsolete.add_data(&layout, &files);
            flatten(&layout, &mut self.logged.files, resources, &mut self.obsolete).await?;
            let old = self.last_contents().map(|(old, files)| (old.clone(), old.announced(files)));
            files = resources
                .run(difference(old, (layout.clone(), self.logged.files.clone()), resources.row_group_bytes))
                .await?;
        }
        layout.write_manifest(&Vec::from_iter(files.into_iter().map(Entry::Add))).await
    }

    async fn save_staged(&mut self, lane: Lane) -> Result<Option<ManifestFile>> {
        let layout = self.rows_layout()?;
        let staged = self.lane(lane);
        if let Some((manifest, _)) = staged.saved.as_ref().filter(|(_, listed)| *listed == staged.files) {
            return Ok(Some(manifest.clone()));
        }
        let manifest = layout.write_manifest(&staged.files.entries()).await?;
        let stale = std::mem::replace(&mut staged.saved, manifest.clone().map(|it| (it, staged.files.clone())));
        self.obsolete.add_manifests(&self.folder, stale.map(|(manifest, _)| manifest.name));
        Ok(manifest)
    }

    pub async fn commit(&mut self) -> Result<Option<TableSnapshot>> {
        self.commit_pending().await?;
        std::mem::take(&mut self.obsolete).delete().await?;
        self.settle(false).await?;
        let snapshot = self.version.id();
        if self.lake.role != Role::Follower {
            let shown = self.publish_views().await?;
            let held = snapshot.map(|id| shown.map_or(id, |shown| id.min(shown)));
            if let Some(id) = held.filter(|_| held != self.held) {
                self.folder.hold(&self.lake.commit_user, id).await?;
                self.held = held;
            }
        }
        let state = match self.phase {
            Phase::Live => TableState::Current,
            Phase::Copying if snapshot.is_none() => TableState::Copying,
            Phase::Copying => TableState::Recopying,
            Phase::Dropped => TableState::Dropped,
            Phase::Detached => TableState::Detached,
            Phase::Released => return Ok(None),
        };
        let schema = self.committed.as_ref().map(|layout| layout.schema.id);
        Ok(Some(TableSnapshot {
            id: self.folder.id.clone(),
            state,
            snapshot: snapshot.map(|id| id.0),
            schema: schema.map(|id| id.0),
            suggested_buckets: self.suggested_buckets(),
            views: self.views_cut(),
            size: self.size(),
            schema_changed: self.committed.as_ref().filter(|it| it.schema.id.0 > 0).map(|it| it.schema.time_millis),
        }))
    }

    /// Each step does nothing if an earlier process, or one that is being fenced, has done it.
    async fn commit_pending(&mut self) -> Result<()> {
        self.commit_superseded().await?;
        let Some(pending) = self.pending.take() else { return Ok(()) };
        let lake = self.lake.clone();
        let author = Author { user: &lake.commit_user, checkpoint: pending.checkpoint };
        self.writing = Some(self.commit_as(author, pending).await?);
        Ok(())
    }

    /// Returns the layout of the commit's snapshot.
    pub async fn commit_as(&mut self, author: Author<'_>, pending: Pending) -> Result<Arc<Layout>> {
        for schema in pending.schemas {
            self.folder.create_schema(&schema).await?;
            if self.committed.as_ref().is_none_or(|newest| newest.schema.id < schema.id) {
                self.committed = Some(Layout::after(self.committed.as_deref(), &self.folder, schema)?);
            }
        }
        let no_schema = || Error::internal(format!("{} has a commit and no schema", self.folder.id));
        let layout = self.committed.clone().ok_or_else(no_schema)?;
        let delta = Delta {
            manifest: pending.manifest.as_ref(),
            changelog: pending.changelog.as_ref(),
            vectors: &pending.vectors,
            hashes: &pending.hashes,
            replaces: pending.replaces,
            keep: pending.keep,
        };
        self.version.commit(&layout, author, delta).await?;
        if let Some(manifest) = &pending.compaction {
            self.version.commit_listed_compaction(&layout, author, manifest).await?;
        }
        self.keeps_given_columns = false;
        self.note_commit();
        Ok(layout)
    }

    pub fn note_commit(&mut self) {
        // Another writer may have added rows, which later ones have to outrank.
        self.number_above_stored_rows();
        self.schedule.commits = self.schedule.commits.map(|commits| commits + 1);
        (self.may_need_compaction, self.may_need_settling) = (true, true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_checkpoint_of_version_1_keeps_its_vectors() {
        let record = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/1/mariadb.json"));
        let tables =
            Vec::<SavedTable>::deserialize(&serde_json::from_str::<serde_json::Value>(record).unwrap()["sink"])
                .unwrap();
        let pending = tables[0].pending.as_ref().unwrap();
        assert_eq!(Vec::from_iter(pending.vectors.values().map(|vector| vector.masked_rows)), [Some(3)]);
        assert!(pending.compaction.is_some() && tables[1].staged.is_some());
    }

    #[test]
    fn a_stored_checkpoint_of_version_1_keeps_its_changelog_and_hash_indexes() {
        let tables = Vec::<SavedTable>::deserialize(&crate::stored_record("1/partitioned.json")["sink"]).unwrap();
        let pending = tables[0].pending.as_ref().unwrap();
        assert_eq!(
            Vec::from_iter(pending.hashes.iter().map(|index| (index.bucket.number, index.hash_count()))),
            [(0, 1), (0, 1)]
        );
        assert!(
            pending
                .changelog
                .as_ref()
                .is_some_and(|manifest| manifest.added == 2 && manifest.partition_stats.is_some())
        );
    }
}
