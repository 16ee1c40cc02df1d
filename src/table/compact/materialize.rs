//! Materializes a snapshot: writes the files with which a reader that can neither merge versions nor apply deletion
//! vectors finds the snapshot's rows. Each rewrite is also a valid compaction for as long as its inputs do not change.

use std::collections::HashSet;
use std::sync::Arc;

use futures::TryStreamExt;

use super::{Compaction, CompactionResult, SMALL_COMPACTION_BYTES};
use crate::error::Result;
use crate::storage::concurrently;
use crate::table::format::{Bucket, DataFile, Level, ManifestEntry};
use crate::table::read::{FileReader, Projection, Pruning};
use crate::table::write::RunWriter;
use crate::table::{Layout, MergeEngine, Tree};

pub struct Materialization {
    /// The [instant](crate::table::format::file_name) in the names of the new files.
    pub instant: String,
    /// The names of the files that may stay if they need no merge. All others are rewritten.
    pub reusable: HashSet<String>,
    pub row_group_bytes: usize,
}

impl Materialization {
    /// Returns the rewrites that turn `tree` into such files. Nothing is committed.
    pub async fn run(&self, layout: &Arc<Layout>, tree: &Tree) -> Result<Vec<CompactionResult>> {
        let (mut small, mut results) = (Vec::new(), Vec::new());
        for (bucket, files) in Vec::from_iter(tree.buckets()) {
            let rewrite = self.rewrite_bucket(layout, bucket, files);
            if files.iter().map(|file| file.size).sum::<u64>() < SMALL_COMPACTION_BYTES {
                small.push(Box::pin(rewrite));
            } else {
                results.extend(Box::pin(rewrite).await?);
            }
        }
        let of_small = concurrently(small).await?;
        results.extend(of_small.into_iter().flatten());
        Ok(results)
    }

    async fn rewrite_bucket(
        &self,
        layout: &Arc<Layout>,
        bucket: &Bucket,
        files: &[Arc<DataFile>],
    ) -> Result<Vec<CompactionResult>> {
        if needs_merge(layout, files) {
            let compaction = Compaction {
                bucket: bucket.clone(),
                inputs: files.to_vec(),
                older_files: Vec::new(),
                output_level: files.iter().map(|file| file.level).fold(layout.options.top_level(), Level::max),
                includes_oldest: true,
                writes_changelog: true,
            };
            return Ok(vec![compaction.run_for(layout.clone(), self.row_group_bytes, Some(self)).await?]);
        }
        let mut results = Vec::new();
        for file in files {
            if file.deletion_vector.is_some() || !self.reusable.contains(&file.name) {
                results.push(self.rewrite_file(layout, file).await?);
            }
        }
        Ok(results)
    }

    /// Writes the file's unmasked rows to the same level.
    async fn rewrite_file(&self, layout: &Arc<Layout>, file: &Arc<DataFile>) -> Result<CompactionResult> {
        let mut writer = RunWriter::new(layout, file.bucket.clone(), file.level, self.row_group_bytes)
            .with_first_sequence(file.min_sequence)
            .with_instant(Some(self.instant.clone()));
        if file.live_rows() > 0 {
            let mut batches =
                FileReader::read_run(&Projection::all_columns(layout), vec![file.clone()], Pruning::ByKey);
            while let Some(run_batch) = batches.try_next().await? {
                writer.write(&run_batch.batch).await?;
            }
        }
        let mut entries = vec![ManifestEntry::Delete(file.clone())];
        for new in writer.finish().await? {
            // Partitions can expire by the age of their files, so the rows keep their age.
            let new = DataFile { is_compacted: true, created: file.created, ..Arc::unwrap_or_clone(new) };
            entries.push(ManifestEntry::Add(Arc::new(new)));
        }
        Ok(entries.into())
    }
}

/// Whether a bucket may have deletes, or several versions of a key that no deletion vector masks.
fn needs_merge(layout: &Layout, files: &[Arc<DataFile>]) -> bool {
    let are_levels_disjoint = layout.options.deletion_vectors || layout.engine.kind == MergeEngine::FirstRow;
    let is_merged = |file: &Arc<DataFile>| {
        file.level > Level::ZERO && file.delete_rows == Some(0) && (are_levels_disjoint || file.level == files[0].level)
    };
    layout.has_key() && !files.iter().all(is_merged)
}
