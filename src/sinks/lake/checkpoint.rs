//! Checkpointing for one table: what the table saves in the checkpoint record, how it commits, and how it is restored.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::commits::{CommitQueue, PendingCommit, is_default};
use super::lake_table::{LakeTable, Phase};
use super::rescales::is_automatic;
use super::rescue::RescueTags;
use super::rewrites::SavedRewrite;
use super::uncommitted::RowSource;
use super::{LakeContext, hudi};
use crate::changelog::{CheckpointId, TableId};
use crate::connector::{Role, SinkPhase, TableSnapshot, ViewsStatus};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::table::compact::Conversion;
use crate::table::format::{ManifestFile, Schema, SnapshotId};
use crate::table::views::{self, Freshness};
use crate::table::{ReplacedRetention, Tree};

/// A table as a checkpoint's record stores it. The fields without a comment are those of [`LakeTable`] and its parts.
#[derive(Serialize, Deserialize)]
pub struct SavedTable {
    #[serde(flatten)]
    id: TableId,
    phase: Phase,
    /// The newest snapshot before this checkpoint. If the table is found at an older one, it has been tampered with.
    snapshot: Option<SnapshotId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pending: Option<PendingCommit>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    staged: Option<StagedCopy>,
    #[serde(rename = "awaits_copy", default, skip_serializing_if = "std::ops::Not::not")]
    needs_copy: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    is_copy_lost: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    superseded: Vec<PendingCommit>,
    /// How long a tag keeps the rows that the table's next truncate, drop or new copy replaces.
    #[serde(default, skip_serializing_if = "is_default")]
    keep: ReplacedRetention,
    #[serde(default, skip_serializing_if = "is_default")]
    has_distinct_keys: bool,
    /// The tags that were created when the log position was lost. They keep rows that a restored source may lack.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    rescue_tags: BTreeSet<String>,
    /// When a refresh of the Hudi view was last prepared. It only makes this record differ from the one before, so that
    /// an idle pipeline takes the checkpoint that publishes the view.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    hudi_prepared: Option<Millis>,
}

/// The schemas and the files of a running copy or rewrite, from which it resumes after a restart.
#[derive(Serialize, Deserialize)]
pub struct StagedCopy {
    schemas: Vec<Schema>,
    /// The files of the changes that the log has delivered during the copy.
    logged: Option<ManifestFile>,
    /// The files of the copied rows.
    copied: Option<ManifestFile>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rewrite: Option<SavedRewrite>,
    /// Whether the copied rows that equal the committed ones are staged without their values.
    #[serde(default, skip_serializing_if = "is_default")]
    is_compared: bool,
}

impl SavedTable {
    /// Opens the table and completes the checkpoint's commits. Returns `None` if the pipeline no longer owns the table.
    pub async fn restore(self, lake: &Arc<LakeContext>) -> Result<Option<LakeTable>> {
        let mut table = LakeTable::open(lake, &self.id).await?;
        if table.stored.version.id() < self.snapshot && self.phase != Phase::Dropped {
            let lost = format!("{} has lost snapshots that this pipeline committed", self.id);
            let help = format!("restore {}, or sync into a new warehouse", table.stored.folder);
            return Err(Error::data(lost).help(help));
        }
        // The folder of a dropped table may have been deleted, and used for someone else's table since.
        if self.phase == Phase::Dropped
            && self.pending.is_none()
            && let Some(layout) = &table.stored.layout
            && !lake.has_created(layout, &table.stored.version).await?
        {
            return Ok(None);
        }
        table.phase = self.phase;
        table.needs_copy = self.needs_copy || self.is_copy_lost;
        table.has_lost_its_copy = self.is_copy_lost;
        table.tag_retention = self.keep;
        table.commits = CommitQueue::from_saved(self.superseded, self.pending);
        table.commit_queued().await?;
        table.rescue_tags = RescueTags::restore(&table.stored.folder, self.rescue_tags).await?;
        table.schemas.current = table.stored.layout.clone();
        // This flag says that each key identifies one source row, so that the stored row can serve as the old row of an
        // update. It is never set in a consumer group.
        table.uncommitted.has_distinct_keys =
            lake.role == Role::Alone && (self.has_distinct_keys || table.stored.version.tree.is_empty());
        if let Some(staged) = self.staged {
            table.compares_copy = staged.is_compared;
            let mut previous_layout = None;
            for schema in staged.schemas {
                previous_layout = table.schemas.current.clone();
                table.schemas.push(schema)?;
            }
            table.uncommitted.restore_staged(RowSource::Log, staged.logged).await?;
            table.uncommitted.restore_staged(RowSource::Copy, staged.copied).await?;
            if let Some(SavedRewrite { origins, replaces, deferred }) = staged.rewrite {
                let from = previous_layout.ok_or_else(|| Error::internal("a rewrite lacks its schemas"))?;
                table.uncommitted.replaces_committed = replaces;
                table.start_background_rewrite(Conversion { from, to: table.schemas.layout()?, origins }, deferred);
            }
        }
        table.uncommitted.advance_sequence_past(&table.stored.version.tree);
        table.apply_options().await?;
        Ok(Some(table))
    }
}

impl LakeTable {
    /// Returns the table's entry in the checkpoint record, or `None` if the table has left the pipeline. The buffers
    /// must have been flushed.
    pub async fn prepare(&mut self, checkpoint: CheckpointId) -> Result<Option<SavedTable>> {
        let mut staged = None;
        if self.phase == Phase::Copying {
            let layout = self.rows_layout()?;
            staged = Some(StagedCopy {
                schemas: self.schemas.uncommitted.clone(),
                logged: self.uncommitted.save_staged(&layout, RowSource::Log).await?,
                copied: self.uncommitted.save_staged(&layout, RowSource::Copy).await?,
                rewrite: None,
                is_compared: self.compares_copy,
            });
        } else if self.awaits_renamed_rows() || self.has_partial_copy {
            // The table is copied after a restart, and that copy starts from the columns that the table has now.
            let schemas = self.schemas.uncommitted.clone();
            staged = Some(StagedCopy { schemas, logged: None, copied: None, rewrite: None, is_compared: false });
        } else if let Some(rewrite) = &mut self.background_rewrite {
            staged = Some(StagedCopy {
                schemas: self.schemas.uncommitted.clone(),
                logged: self.uncommitted.save_staged(&rewrite.from, RowSource::Log).await?,
                copied: None,
                rewrite: Some(rewrite.save(self.uncommitted.replaces_committed).await?),
                is_compared: false,
            });
        } else if self.uncommitted.replaces_committed
            || self.uncommitted.has_flushed_changes()
            || !self.schemas.uncommitted.is_empty()
            || hudi::has_files_to_record(self)
        {
            let (commit, _) = self.take_commit(true).await?;
            if commit.replaces {
                self.tag_retention = ReplacedRetention::default();
            }
            self.commits.pending = Some(commit);
        }
        self.commits.renumber(checkpoint);
        Ok(self.to_saved(staged))
    }

    /// Queues the uncommitted rows as a [superseded commit](super::commits), just before the table is truncated or
    /// dropped. The buffers must have been flushed.
    pub async fn queue_superseded_commit(&mut self) -> Result<()> {
        if !self.uncommitted.has_flushed_changes() {
            return Ok(());
        }
        let (commit, added) = self.take_commit(false).await?;
        let mut files = if commit.replaces { Tree::default() } else { self.stored.version.tree.clone() };
        files.add_tree(&added);
        self.commits.push_superseded(commit, self.schemas.layout()?, files);
        Ok(())
    }

    /// Moves all uncommitted changes into one commit, and also returns the files that the commit adds. The commit queue
    /// assigns the checkpoint id later. `is_last` is false for a superseded commit.
    async fn take_commit(&mut self, is_last: bool) -> Result<(PendingCommit, Tree)> {
        self.mask_deleted_rows().await?;
        self.prepare_files_for_views().await?;
        let layout = self.schemas.layout()?;
        let mut rewrites_for_hudi = Vec::new();
        if is_last && hudi::has_files_to_record(self) {
            let files = self.flushed_files();
            if let Some(refresh) = &mut self.hudi.prepared {
                rewrites_for_hudi = refresh.offer_entries(&layout, &self.stored.version, &files);
            }
        }
        let compaction = match rewrites_for_hudi.is_empty() {
            true => self.uncommitted.compact_keyless(&layout, self.phase.base_files(&self.stored)).await?,
            false => layout.write_manifest(&rewrites_for_hudi).await?,
        };
        let changelog = self.uncommitted.write_changelog(&layout, self.commits.base(&self.stored)).await?;
        let files = std::mem::take(&mut self.uncommitted.logged.files);
        let commit = PendingCommit {
            checkpoint: CheckpointId(0),
            manifest: layout.write_manifest(&files.entries()).await?,
            hashes: files.hash_indexes().cloned().collect(),
            changelog,
            schemas: std::mem::take(&mut self.schemas.uncommitted),
            replaces: std::mem::take(&mut self.uncommitted.replaces_committed),
            is_rescale: false,
            keep: self.tag_retention,
            vectors: std::mem::take(&mut self.uncommitted.vectors),
            compaction,
        };
        Ok((commit, files))
    }

    /// Rewrites the files that the readers of an Iceberg or Delta view would misread. Call `mask_deleted_rows` first.
    async fn prepare_files_for_views(&mut self) -> Result<()> {
        let layout = self.schemas.layout()?;
        if !layout.options.views.is_enabled() || self.phase != Phase::Live {
            return Ok(());
        }
        if views::needs_rewrite(&layout, self.flushed_files().files()) {
            self.rewrite(Conversion::between(&layout, &layout)).await?;
        }
        // Views that are not refreshed at each checkpoint list only compacted files. Without a compaction they would
        // show only some of the new rows.
        if self.uncommitted.replaces_committed && Freshness::for_layout(&layout) != Freshness::Checkpoint {
            self.uncommitted.compact_logged(&layout).await?;
        }
        Ok(())
    }

    /// Returns the table's entry in the checkpoint record, or `None` if the table has left the pipeline.
    pub fn to_saved(&self, staged: Option<StagedCopy>) -> Option<SavedTable> {
        let needs_old_rows = self.schemas.current.as_ref().is_some_and(|layout| layout.needs_old_rows());
        let has_work_left = !self.commits.is_empty() || hudi::needs_refresh(self);
        (self.phase != Phase::Released || has_work_left).then(|| SavedTable {
            id: self.id().clone(),
            phase: self.visible_phase(),
            // The id is left out if a rollback is about to remove snapshots, or has done so. `restore` would otherwise
            // report those snapshots as lost.
            snapshot: self.stored.version.id().filter(|_| !self.may_roll_back && self.phase != Phase::Detached),
            pending: self.commits.pending.clone(),
            staged,
            needs_copy: self.needs_copy,
            is_copy_lost: self.awaits_renamed_rows()
                || (self.compares_copy && self.has_partial_copy)
                || (self.has_lost_its_copy && self.needs_copy),
            superseded: self.commits.superseded.clone(),
            keep: self.tag_retention,
            has_distinct_keys: self.uncommitted.has_distinct_keys && needs_old_rows,
            rescue_tags: self.rescue_tags.names().clone(),
            hudi_prepared: self.hudi.last_prepared,
        })
    }

    /// Makes the prepared changes visible. Returns the table's entry in the *snapshot set*, which is the file that
    /// names every table's snapshot at this checkpoint. Returns `None` if the table has left the pipeline.
    pub async fn commit(&mut self) -> Result<Option<TableSnapshot<SinkPhase>>> {
        self.commit_queued().await?;
        if !self.are_files_in_use() {
            std::mem::take(&mut self.uncommitted.obsolete).delete().await?;
        }
        // The members of a group wait for each other's commits, so they compact only afterwards.
        if self.phase == Phase::Live && self.lake.role == Role::Alone {
            self.schedule.compact_for_readers(&mut self.stored, false).await?;
        }
        Box::pin(hudi::after_commit(self)).await?;
        let snapshot = self.stored.version.id();
        let state = match self.visible_phase() {
            Phase::Live => SinkPhase::Live,
            Phase::Copying => SinkPhase::Copying,
            Phase::Rewriting => SinkPhase::Rewriting,
            Phase::Dropped => SinkPhase::Dropped,
            Phase::Detached => SinkPhase::Detached,
            Phase::Released => return Ok(None),
        };
        let layout = self.stored.layout.as_ref();
        let with_views = layout.filter(|layout| layout.options.views.is_enabled() && self.phase != Phase::Dropped);
        Ok(Some(TableSnapshot {
            id: self.id().clone(),
            state,
            snapshot: snapshot.map(|id| id.0),
            schema: layout.map(|layout| layout.schema.id.0),
            suggested_buckets: self.stored.suggested_buckets().filter(|_| !is_automatic(self)),
            views: with_views.map(|layout| ViewsStatus {
                formats: layout.options.views.formats.iter().map(|format| format.name.to_owned()).collect(),
                as_of: match layout.options.views.formats == [&views::hudi::FORMAT] {
                    true => "refresh".to_owned(),
                    false => Freshness::for_layout(layout).name().to_owned(),
                },
                hudi: self.hudi.status(&self.stored),
                obstacle: views::unpublishable_reason(layout, &self.stored.version),
            }),
            size: self.stored.size(),
            rows_changed: self.stored.version.rows_changed(),
            schema_changed: layout.filter(|layout| layout.schema.id.0 > 0).map(|layout| layout.schema.time_millis),
            set_aside: None,
        }))
    }

    /// Reads what the other members of a consumer group have committed.
    pub async fn refresh(&mut self) -> Result<()> {
        if self.stored.refresh().await? {
            self.note_commits(1);
        }
        Ok(())
    }

    async fn commit_queued(&mut self) -> Result<()> {
        let queue = std::mem::take(&mut self.commits);
        let has_pending = queue.pending.is_some();
        let count = queue.commit_all(&self.lake, &mut self.stored).await?;
        if has_pending {
            self.schemas.current = self.stored.layout.clone();
        }
        if count > 0 {
            // If someone else created the table, only the first commit had to keep the columns and key that they chose.
            self.schemas.precreated = None;
            self.note_commits(count);
        }
        Ok(())
    }

    fn note_commits(&mut self, count: u32) {
        // Another writer may have added rows. Later changes need higher sequence numbers than those rows.
        self.uncommitted.advance_sequence_past(&self.stored.version.tree);
        self.schedule.note_commits(count);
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
