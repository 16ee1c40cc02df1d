//! Deletes old snapshots and tags, and the files that only they need.
//!
//! Everything is read before anything is deleted, so a manifest that cannot be read costs no file.

use std::collections::HashSet;

use super::format::{Bucket, CommitKind, Entry, IndexFile, ManifestFile, Snapshot, SnapshotId};
use super::{Layout, TableFolder, Version};
use crate::error::Result;
use crate::storage::concurrently;

/// Bounds one pass, so that a long backlog does not hold up checkpoints.
const MOST_AT_ONCE: i64 = 500;

#[derive(Default)]
struct Garbage {
    data: HashSet<(Bucket, String)>,
    indexes: HashSet<String>,
    metadata: HashSet<String>,
}

impl Garbage {
    fn add(&mut self, version: &Version) {
        self.data.extend(version.tree.files().map(|file| (file.bucket, file.name.clone())));
        self.indexes.extend(version.tree.index_files().into_iter().map(|file| file.name));
        self.metadata.extend(version.metadata_files().cloned());
    }

    fn spare(&mut self, version: &Version) {
        for file in version.tree.files() {
            self.data.remove(&(file.bucket, file.name.clone()));
        }
        for file in version.tree.index_files() {
            self.indexes.remove(&file.name);
        }
        for name in version.metadata_files() {
            self.metadata.remove(name);
        }
    }

    /// Adds what `snapshot` needs and `next` may no longer need.
    async fn add_step(&mut self, folder: &TableFolder, snapshot: &Snapshot, next: &Snapshot) -> Result<()> {
        if next.commit_kind == CommitKind::Overwrite {
            self.add(&Version::of(folder, snapshot.clone()).await?);
            return Ok(());
        }
        for list in [&snapshot.base_manifest_list, &snapshot.delta_manifest_list] {
            self.metadata.extend(folder.read_avro::<ManifestFile>(list).await?.into_iter().map(|it| it.name));
            self.metadata.insert(list.clone());
        }
        if let Some(name) = snapshot.index_manifest.as_ref().filter(|_| snapshot.index_manifest != next.index_manifest)
        {
            self.indexes.extend(folder.read_avro::<IndexFile>(name).await?.into_iter().map(|file| file.name));
            self.metadata.insert(name.clone());
        }
        let mut delta: Vec<ManifestFile> = folder.read_avro(&next.delta_manifest_list).await?;
        delta.retain(|manifest| manifest.deleted > 0);
        for entry in folder.entries(&delta).await? {
            if let Entry::Delete(file) = entry {
                self.data.insert((file.bucket, file.name.clone()));
            }
        }
        Ok(())
    }
}

impl Layout {
    pub async fn expire(&self) -> Result<()> {
        let folder = &self.folder;
        let mut snapshots = self.expirable_and_next().await?;
        let tags = folder.tags().await?;
        if snapshots.len() < 2 && !tags.iter().any(|tag| tag.expired) {
            return Ok(());
        }
        let mut garbage = Garbage::default();
        for pair in snapshots.windows(2) {
            garbage.add_step(folder, &pair[0], &pair[1]).await?;
        }
        let Some(earliest) = snapshots.pop() else { return Ok(()) };
        let earliest_id = earliest.id;
        // A file is live in one unbroken range of snapshots, so the earliest stands for all that remain.
        let mut spared = vec![Version::of(folder, earliest).await?];
        for tag in tags.iter().filter(|tag| tag.snapshot.id < earliest_id) {
            let version = Version::of(folder, tag.snapshot.clone()).await?;
            if tag.expired { garbage.add(&version) } else { spared.push(version) }
        }
        spared.iter().for_each(|version| garbage.spare(version));

        // Snapshots and tags go first: an interruption then leaves spare files, and never a snapshot with holes.
        for snapshot in &snapshots {
            folder.snapshots().delete(&format!("snapshot-{}", snapshot.id)).await?;
        }
        folder.snapshots().write("EARLIEST", earliest_id.to_string()).await?;
        for tag in tags.iter().filter(|tag| tag.expired) {
            folder.tag_folder().delete(&tag.file).await?;
        }
        let data =
            garbage.data.into_iter().map(|(bucket, name)| async move { folder.bucket(bucket).delete(&name).await });
        concurrently(data.collect()).await?;
        concurrently(garbage.indexes.iter().map(|name| folder.delete_index(name)).collect()).await?;
        concurrently(garbage.metadata.iter().map(|name| folder.delete_manifest(name)).collect()).await.map(drop)
    }

    /// The snapshots that may go, oldest first, followed by the first that must stay.
    async fn expirable_and_next(&self) -> Result<Vec<Snapshot>> {
        let (folder, options) = (&self.folder, &self.options);
        let ids = folder.snapshots().numbered("snapshot-").await?;
        let (Some(&first), Some(&latest)) = (ids.first(), ids.last()) else { return Ok(Vec::new()) };
        let at_least = options.snapshots_retained_min.min(options.snapshots_retained_max);
        let held = folder.oldest_held().await?.map_or(latest, |id| id.0);
        let must_stay = (latest - at_least + 1).min(held).min(first + MOST_AT_ONCE).max(first);
        let mut snapshots = Vec::new();
        for id in first..=must_stay {
            let Some(snapshot) = folder.snapshot(SnapshotId(id)).await? else { break };
            // A snapshot is in use until the next one is made, so its age counts from then.
            let recent = folder.host.now().since(snapshot.time_millis) < options.snapshot_time_retained;
            if id > first && recent && latest - id + 2 <= options.snapshots_retained_max {
                break;
            }
            snapshots.push(snapshot);
        }
        Ok(snapshots)
    }
}
