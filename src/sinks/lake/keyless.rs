//! Checkpoint work for a table without a key: masking deleted rows with deletion vectors, and compacting files.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::uncommitted::UncommittedChanges;
use crate::connector::Role;
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::table::compact::CompactionMode;
use crate::table::format::ManifestFile;
use crate::table::{Layout, Tree, append};

/// A table with more deletes than this gets all of the [`SearchMemory`].
const MAX_DELETES_FOR_ONE_SHARE: i64 = 10_000;

/// Divides the memory that tables use to search their files for deleted rows.
pub struct SearchMemory(Semaphore);

impl SearchMemory {
    const SHARES: u32 = 8;
}

impl Default for SearchMemory {
    fn default() -> Self {
        Self(Semaphore::new(Self::SHARES as usize))
    }
}

impl UncommittedChanges {
    /// Turns the flushed deletes into deletion vectors, which may also mask rows in the committed files, `base`.
    pub async fn mask_deleted_rows(&mut self, layout: &Arc<Layout>, base: Option<&Tree>) -> Result<()> {
        // A flush writes the deletes to files of their own, called retractions. No snapshot refers to these files.
        let (retractions, rows): (Vec<_>, Vec<_>) =
            self.logged.files.files().cloned().partition(|file| append::is_retraction(file));
        if retractions.is_empty() {
            return Ok(());
        } else if self.lake.role != Role::Alone {
            let cause = format!("{} has no key, so its updates and deletes need a single writer", self.folder.id);
            return Err(Error::data(cause).help("run without --group"));
        }
        // With more memory, more deletes share one pass over the table.
        let deletes = retractions.iter().map(|file| file.rows).sum::<i64>();
        let shares = if deletes > MAX_DELETES_FOR_ONE_SHARE { SearchMemory::SHARES } else { 1 };
        let _permit = self.lake.search_memory.0.acquire_many(shares).await.map_err(Error::internal)?;
        let memory = self.lake.buffer_bytes() / 2 / SearchMemory::SHARES as usize * shares as usize;
        for (file, vector) in Job::spawn(append::retract(layout.clone(), self.applied_to(base), memory)).await? {
            self.obsolete.add_indexes(&self.folder, self.vectors.insert(file, vector).map(|replaced| replaced.file));
        }
        self.logged.files = rows.into_iter().collect();
        self.obsolete.add_data(layout, &retractions);
        Ok(())
    }

    /// Runs the compactions that are due, and returns their manifest for the checkpoint's record.
    ///
    /// A consumer group deletes no rows of such a table, so its members compact outside the checkpoints instead.
    pub async fn compact_keyless(&self, layout: &Arc<Layout>, base: Option<&Tree>) -> Result<Option<ManifestFile>> {
        if self.lake.role != Role::Alone || layout.has_key() || layout.options.write_only {
            return Ok(None);
        }
        let (resources, tree, mut entries) = (&self.lake.resources, self.applied_to(base), Vec::new());
        for (_, files) in Vec::from_iter(
            tree.buckets().filter(|(_, files)| append::needs_compaction(layout, files, CompactionMode::Due)),
        ) {
            let compaction =
                append::compact(layout.clone(), files.to_vec(), CompactionMode::Due, resources.row_group_bytes);
            entries.extend(resources.run(compaction).await?);
        }
        layout.write_manifest(&entries).await
    }
}
