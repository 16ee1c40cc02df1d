//! The committed state of a table in the warehouse: its newest schema and its newest snapshot.

use std::sync::Arc;

use super::LakeContext;
use super::commits::PendingCommit;
use crate::changelog::TableId;
use crate::connector::TableSize;
use crate::error::{Error, Kind, Result};
use crate::table::compact::{commit_recorded_compaction, run_count};
use crate::table::format::Level;
use crate::table::{BucketMode, CheckpointDelta, CommitIdentity, Layout, TableFolder, Version};

pub struct StoredTable {
    pub folder: TableFolder,
    /// The layout of the newest stored schema. It is `None` until the table's first commit.
    pub layout: Option<Arc<Layout>>,
    pub version: Version,
}

impl StoredTable {
    /// Reads the table, which need not exist yet. Fails if the pipeline cannot write it.
    pub async fn open(lake: &LakeContext, id: &TableId) -> Result<Self> {
        let folder = lake.folder(id).await?;
        let layout = Layout::latest(&folder).await?;
        if let Some(layout) = &layout {
            lake.check_writable(layout).await?;
        }
        let version = Version::latest(&folder).await?;
        Ok(Self { folder, layout, version })
    }

    pub fn id(&self) -> &TableId {
        &self.folder.id
    }

    /// Writes the commit's schemas and its snapshot, and returns the snapshot's layout. Each step is skipped if an
    /// earlier process has done it already. That process may still be running, and not yet have noticed that it was
    /// replaced.
    pub async fn commit(&mut self, author: CommitIdentity<'_>, commit: PendingCommit) -> Result<Arc<Layout>> {
        for schema in commit.schemas {
            self.folder.schemas.create(&schema).await?;
            if self.layout.as_ref().is_none_or(|newest| newest.schema.id < schema.id) {
                self.layout = Some(Layout::for_new_schema(self.layout.as_deref(), &self.folder, schema)?);
            }
        }
        let no_schema = || Error::internal(format!("{} has a commit and no schema", self.id()));
        let layout = self.layout.clone().ok_or_else(no_schema)?;
        let delta = CheckpointDelta {
            manifest: commit.manifest.as_ref(),
            changelog: commit.changelog.as_ref(),
            vectors: &commit.vectors,
            hash_indexes: &commit.hashes,
            is_overwrite: commit.replaces,
            is_rescale: commit.is_rescale,
            // This says how long a tag keeps the rows that an overwrite replaces.
            replaced_retention: commit.keep,
        };
        self.version.commit(&layout, author, delta).await?;
        // In a table without a key, a compaction is stored in the checkpoint, and is committed right after its rows.
        if let Some(manifest) = &commit.compaction {
            commit_recorded_compaction(&layout, &mut self.version, author, manifest).await?;
        }
        Ok(layout)
    }

    /// Reads what the other members of a consumer group have committed. Returns whether there was anything.
    pub async fn refresh(&mut self) -> Result<bool> {
        let before = self.version.id();
        self.version.refresh(&self.folder).await?;
        if self.version.id() < before {
            return Err(Error::new(Kind::GroupConflict, format!("{} has been removed", self.id())));
        }
        self.require_known_schemas()?;
        Ok(self.version.id() > before)
    }

    /// Fails if another member of a consumer group has committed files under a schema that this one has not loaded.
    pub fn require_known_schemas(&self) -> Result<()> {
        let known = self.layout.as_ref().map(|layout| layout.schema.id);
        if self.version.tree.files().any(|file| Some(file.schema_id) > known) {
            return Err(Error::new(
                Kind::GroupConflict,
                format!("another process has changed the schema of {}", self.id()),
            ));
        }
        Ok(())
    }

    /// Deletes the table from the warehouse.
    pub async fn remove(&mut self) -> Result<()> {
        self.folder.remove().await?;
        self.layout = None;
        self.version = Version::default();
        Ok(())
    }

    /// Returns the table's size, computed from its manifests alone.
    pub fn size(&self) -> Option<TableSize> {
        let (layout, tree) = (self.layout.as_ref()?, &self.version.tree);
        let is_masked = layout.options.deletion_vectors && tree.files().all(|file| file.level > Level::ZERO);
        let rows_are_exact = !layout.has_key() || is_masked || tree.buckets().all(|(_, files)| run_count(files) == 1);
        let mut size =
            TableSize { rows: 0, rows_are_exact, unmerged_deletes: 0, files: 0, bytes: 0, levels: Vec::new() };
        for file in tree.files() {
            let level = file.level.0.max(0) as usize;
            let masked = file.deletion_vector.as_ref().and_then(|vector| vector.masked_rows);
            size.rows += (file.rows - file.delete_rows.unwrap_or(0) - masked.unwrap_or(0)).max(0) as u64;
            if !rows_are_exact {
                size.unmerged_deletes += file.delete_rows.unwrap_or(0).max(0) as u64;
            }
            size.files += 1;
            size.bytes += file.size;
            size.levels.resize(size.levels.len().max(level + 1), 0);
            size.levels[level] += 1;
        }
        Some(size)
    }

    /// A better number of buckets, if the buckets of the largest partition have outgrown their target size.
    pub fn suggested_buckets(&self) -> Option<u64> {
        let layout = self.layout.as_ref()?;
        let BucketMode::Fixed(count) = layout.bucket_mode else { return None };
        let largest =
            self.version.tree.partitions().map(|files| files.iter().map(|file| file.size).sum::<u64>()).max()?;
        let needed = largest.div_ceil(layout.options.bucket_target_size);
        (needed > count as u64).then(|| (2 * needed).next_power_of_two())
    }
}
