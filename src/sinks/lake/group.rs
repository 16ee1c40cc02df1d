//! How the members of a consumer group share the lake's tables.
//!
//! Every member adds level-0 files to every bucket, and each bucket is compacted by the member whose
//! [share](MaintenanceShare) it is in. That compaction also writes the bucket's deletion vectors. The leader publishes
//! the views, which show each bucket as of its last compaction.
//!
//! The shares only keep the members from repeating each other's work. A compaction commits only if the files that it
//! has merged or masked are unchanged, so one by a paused member is either still right or is discarded.

use async_trait::async_trait;

use super::LakeSink;
use super::lake_table::{LakeTable, Phase};
use crate::changelog::{CheckpointId, SavedState, TableId};
use crate::connector::{CommitScope, GroupCommits, MaintenanceShare, Role};
use crate::error::Result;
use crate::storage::concurrently_with_limit;
use crate::table::compact::{CompactionMode, compact_buckets};
use crate::table::format::{Bucket, Level};

/// Whether the bucket is in the share. The buckets of a partition are consecutive units, so they are spread evenly.
/// Tables and partitions start at different units, so that those with few buckets do not all go to one member.
pub fn is_in_share(share: &MaintenanceShare, table: &TableId, bucket: &Bucket) -> bool {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(table.database.as_bytes());
    hasher.update(table.table.as_bytes());
    hasher.update(&bucket.partition.0);
    share.contains(u64::from(hasher.finalize()) + u64::from(bucket.number.unsigned_abs()))
}

/// Whether the table may move on to later snapshots between two checkpoints. One whose rows are about to be replaced
/// stays at the snapshot that the replacement was made from.
fn can_follow(table: &LakeTable) -> bool {
    table.phase == Phase::Live && !table.uncommitted.replaces_committed && table.commits.is_empty()
}

/// Whether some readers see the table's new rows only once the group has written their deletion vectors.
fn needs_vectors(table: &LakeTable) -> bool {
    let layout = table.stored.layout.as_ref();
    layout.is_some_and(|layout| layout.has_key() && layout.options.deletion_vectors && !layout.options.write_only)
}

fn has_views(table: &LakeTable) -> bool {
    table.stored.layout.as_ref().is_some_and(|layout| layout.options.views.is_enabled())
}

async fn write_vectors(table: &mut LakeTable, share: &MaintenanceShare) -> Result<()> {
    let Some(layout) = table.stored.layout.clone() else { return Ok(()) };
    let is_selected = |bucket: &Bucket| is_in_share(share, &layout.folder.id, bucket);
    compact_buckets(&layout, &mut table.stored.version, CompactionMode::Due, &is_selected, &table.lake.resources).await
}

#[async_trait]
impl GroupCommits for LakeSink {
    async fn renumber(&mut self, checkpoint: CheckpointId, refresh: bool) -> Result<(SavedState, CommitScope)> {
        if refresh {
            concurrently_with_limit(
                self.lake.max_concurrent_tables(),
                self.tables.values_mut().map(LakeTable::refresh).collect(),
            )
            .await?;
        }
        let scope = self
            .tables
            .values_mut()
            .map(|table| table.commits.renumber(checkpoint))
            .max()
            .unwrap_or(CommitScope::Nothing);
        let saved = Vec::from_iter(self.tables.values().filter_map(|table| table.to_saved(None)));
        Ok((SavedState::from_value(&saved)?, scope))
    }

    async fn load_group_commits(&mut self, has_new_checkpoint: bool) -> Result<()> {
        let mut refreshes = Vec::new();
        for table in self.tables.values_mut() {
            let publishes = self.lake.role == Role::Leader && has_views(table);
            let is_due = if has_new_checkpoint {
                publishes || needs_vectors(table)
            } else {
                // The other members' compactions come without a checkpoint.
                publishes
                    && needs_vectors(table)
                    && table.stored.version.tree.files().any(|file| file.level == Level::ZERO)
            };
            if is_due && can_follow(table) {
                refreshes.push(table.refresh());
            }
        }
        concurrently_with_limit(self.lake.max_concurrent_tables(), refreshes).await.map(drop)
    }

    async fn make_rows_visible(&mut self, is_last: bool) -> Result<()> {
        let share = if is_last { MaintenanceShare::default() } else { self.lake.maintenance_share.clone() };
        let mut compactions = Vec::new();
        for table in self.tables.values_mut() {
            if can_follow(table) && needs_vectors(table) {
                compactions.push(write_vectors(table, &share));
            }
        }
        concurrently_with_limit(self.lake.max_concurrent_tables(), compactions).await?;
        if is_last {
            // A table that has a publication waiting would get no further one.
            self.views.finish().await?;
        }
        if is_last || self.lake.role == Role::Leader {
            self.views.publish_between_checkpoints(&self.tables).await?;
        }
        Ok(())
    }
}
