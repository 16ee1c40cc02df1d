//! What a checkpoint has to do for a table without a key: mask its deleted rows, and compact it.

use tokio::sync::Semaphore;

use super::lake_table::LakeTable;
use crate::connector::Role;
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::table::append;
use crate::table::compact::Depth;
use crate::table::format::ManifestFile;

const FEW_DELETES: i64 = 10_000;

/// Shares out the memory in which tables look for their deleted rows.
pub struct Searches(Semaphore);

impl Searches {
    const SHARES: u32 = 8;
}

impl Default for Searches {
    fn default() -> Self {
        Self(Semaphore::new(Self::SHARES as usize))
    }
}

impl LakeTable {
    /// Has the deletes of a table without a key take effect. Its buffers must have been flushed.
    pub async fn mask_retracted_rows(&mut self) -> Result<()> {
        let Some(layout) = self.writing.clone().filter(|layout| !layout.has_key()) else { return Ok(()) };
        let (retractions, rows): (Vec<_>, Vec<_>) =
            self.logged.files.files().cloned().partition(|it| append::is_retraction(it));
        if retractions.is_empty() {
            return Ok(());
        } else if self.lake.role != Role::Alone {
            return Err(Error::data(format!(
                "{} has no key, so its updates and deletes need a single writer",
                self.folder.id
            ))
            .help("run without --group"));
        }
        // The more deletes share a pass over the table, the better, so a large number of them gets all the memory.
        let shares =
            if retractions.iter().map(|file| file.rows).sum::<i64>() > FEW_DELETES { Searches::SHARES } else { 1 };
        let lake = self.lake.clone();
        let _held = lake.searches.0.acquire_many(shares).await.map_err(Error::internal)?;
        let memory = lake.buffer_bytes() / 2 / Searches::SHARES as usize * shares as usize;
        for (file, vector) in Job::spawn(append::retract(layout.clone(), self.flushed(), memory)).await? {
            self.obsolete.add_indexes(&self.folder, self.vectors.insert(file, vector).map(|replaced| replaced.file));
        }
        self.logged.files = rows.into_iter().collect();
        self.obsolete.add_data(&layout, &retractions);
        Ok(())
    }

    /// A group masks no rows, so its leader can compact apart from the checkpoints.
    pub async fn compact_without_key(&self) -> Result<Option<ManifestFile>> {
        let is_alone = self.lake.role == Role::Alone;
        let Some(layout) = self.writing.as_ref().filter(|it| is_alone && !it.has_key() && !it.options.write_only)
        else {
            return Ok(None);
        };
        let (resources, mut entries) = (&self.lake.resources, Vec::new());
        for (_, files) in
            Vec::from_iter(self.flushed().buckets().filter(|(_, files)| append::has_work(layout, files, Depth::Due)))
        {
            entries.extend(
                resources
                    .run(append::compact(layout.clone(), files.to_vec(), Depth::Due, resources.row_group_bytes))
                    .await?,
            );
        }
        layout.write_manifest(&entries).await
    }
}
