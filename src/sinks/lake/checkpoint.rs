//! A table's part of a checkpoint: what goes into the record, and how that is committed or restored.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Lake;
use super::lake_table::{LakeTable, Lane, Phase};
use crate::changelog::{CheckpointId, TableId};
use crate::error::{Error, Result};
use crate::sinks::{TableCut, TableState};
use crate::table::format::{ManifestFile, Schema, SnapshotId, Vectors};
use crate::table::{Author, Delta, Layout, Tree};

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
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pending {
    checkpoint: CheckpointId,
    schemas: Vec<Schema>,
    manifest: Option<ManifestFile>,
    replaces: bool,
    #[serde(default, skip_serializing_if = "Vectors::is_empty")]
    vectors: Vectors,
    /// Only without a key. A compaction that committed apart could move rows that a record has masked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    compaction: Option<ManifestFile>,
}

#[derive(Serialize, Deserialize)]
struct Staged {
    schemas: Vec<Schema>,
    logged: Option<ManifestFile>,
    copied: Option<ManifestFile>,
}

impl SavedTable {
    pub async fn restore(self, lake: &Arc<Lake>) -> Result<LakeTable> {
        let mut table = LakeTable::open(lake, &self.id).await?;
        if table.version.id() < self.snapshot && self.phase != Phase::Dropped {
            let lost = format!("{} has lost snapshots that this pipeline committed", self.id);
            return Err(Error::data(lost).help(format!("restore {}, or sync into a new warehouse", table.folder)));
        }
        table.phase = self.phase;
        table.pending = self.pending;
        table.commit_pending().await?;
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
        table.apply_options()?;
        Ok(table)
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
            self.mask_retracted_rows().await?;
            let compaction = self.compact_without_key().await?;
            let files = std::mem::take(&mut self.logged.files);
            self.pending = Some(Pending {
                checkpoint,
                manifest: self.folder.write_manifest(&files.entries(), self.layout()?.schema.id).await?,
                schemas: std::mem::take(&mut self.new_schemas),
                replaces: std::mem::take(&mut self.replaces),
                vectors: std::mem::take(&mut self.vectors),
                compaction,
            });
        }
        let (id, phase, pending) = (self.folder.id.clone(), self.phase, self.pending.clone());
        let remains = phase != Phase::Released || pending.is_some();
        Ok(remains.then(|| SavedTable { id, phase, snapshot: self.version.id(), pending, staged }))
    }

    async fn save_staged(&mut self, lane: Lane) -> Result<Option<ManifestFile>> {
        let (folder, schema) = (self.folder.clone(), self.layout()?.schema.id);
        let staged = self.lane(lane);
        if let Some((manifest, _)) = staged.saved.as_ref().filter(|(_, listed)| *listed == staged.files) {
            return Ok(Some(manifest.clone()));
        }
        let manifest = folder.write_manifest(&staged.files.entries(), schema).await?;
        let stale = std::mem::replace(&mut staged.saved, manifest.clone().map(|it| (it, staged.files.clone())));
        self.obsolete_manifests.extend(stale.map(|(manifest, _)| manifest.name));
        Ok(manifest)
    }

    pub async fn commit(&mut self) -> Result<Option<TableCut>> {
        self.commit_pending().await?;
        for file in std::mem::take(&mut self.obsolete_files) {
            self.folder.delete_data(&file).await?;
        }
        for name in std::mem::take(&mut self.obsolete_manifests) {
            self.folder.delete_manifest(&name).await?;
        }
        for name in std::mem::take(&mut self.obsolete_indexes) {
            self.folder.delete_index(&name).await?;
        }
        let snapshot = self.version.id();
        if let Some(id) = snapshot.filter(|_| snapshot != self.held) {
            self.folder.hold(&self.lake.commit_user, id).await?;
            self.held = snapshot;
        }
        let state = match self.phase {
            Phase::Live => TableState::Current,
            Phase::Copying if snapshot.is_none() => TableState::Copying,
            Phase::Copying => TableState::Recopying,
            Phase::Dropped => TableState::Dropped,
            Phase::Released => return Ok(None),
        };
        let schema = self.committed.as_ref().map(|layout| layout.schema.id);
        Ok(Some(TableCut { id: self.folder.id.clone(), state, snapshot, schema }))
    }

    /// Each step does nothing if an earlier process, or one that is being fenced, has done it.
    async fn commit_pending(&mut self) -> Result<()> {
        let Some(pending) = self.pending.take() else { return Ok(()) };
        for schema in pending.schemas {
            self.folder.create_schema(&schema).await?;
            self.committed = Some(Layout::after(self.committed.as_deref(), &self.folder, schema)?);
        }
        self.writing = self.committed.clone();
        let author = Author { user: &self.lake.commit_user, checkpoint: pending.checkpoint };
        let delta =
            Delta { manifest: pending.manifest.as_ref(), vectors: &pending.vectors, replaces: pending.replaces };
        self.version.commit(&*self.layout()?, author, delta).await?;
        if let Some(manifest) = &pending.compaction {
            let (layout, entries) = (self.layout()?, self.folder.entries(std::slice::from_ref(manifest)).await?);
            self.version.commit_listed_compaction(&layout, author.user, manifest, &entries).await?;
        }
        self.may_need_compaction = true;
        Ok(())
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
        assert_eq!(Vec::from_iter(pending.vectors.values().map(|vector| vector.masked_rows)), [3]);
        assert!(pending.compaction.is_some() && tables[1].staged.is_some());
    }
}
