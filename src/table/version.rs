//! A table's contents at one snapshot.

use super::commit::LAST_PURGE_PROPERTY;
use super::format::{IndexFile, ManifestFile, Snapshot, SnapshotId};
use super::{TableFolder, Tag, Tree};
use crate::error::Result;

/// A snapshot with its files and manifests. The default value stands for a table that has no snapshot yet.
#[derive(Clone, Default)]
pub struct Version {
    pub snapshot: Option<Snapshot>,
    pub tree: Tree,
    pub(super) manifests: Vec<ManifestFile>,
}

impl Version {
    pub async fn latest(folder: &TableFolder) -> Result<Self> {
        match folder.snapshots.latest().await? {
            Some(snapshot) => Self::load(folder, snapshot).await,
            None => Ok(Self::default()),
        }
    }

    pub async fn load(folder: &TableFolder, snapshot: Snapshot) -> Result<Self> {
        Self::default().load_successor(folder, snapshot).await
    }

    /// Loads `snapshot`. If it starts with all manifests of `self`, as most later snapshots do, they are not read again.
    async fn load_successor(&self, folder: &TableFolder, snapshot: Snapshot) -> Result<Self> {
        let mut manifests = folder.manifests.read::<ManifestFile>(&snapshot.base_manifest_list).await?;
        manifests.extend(folder.manifests.read::<ManifestFile>(&snapshot.delta_manifest_list).await?);
        let (mut tree, unread) = match manifests.strip_prefix(self.manifests.as_slice()) {
            Some(unread) => (self.tree.without_indexes(), unread),
            None => (Tree::default(), manifests.as_slice()),
        };
        tree.apply(folder.manifests.entries(unread).await?);
        if let Some(name) = &snapshot.index_manifest {
            let (vectors, hashes): (Vec<IndexFile>, _) =
                folder.manifests.read(name).await?.into_iter().partition(|index: &IndexFile| index.vectors.is_some());
            tree.set_deletion_vectors(&vectors.into_iter().filter_map(|file| file.vectors).flatten().collect());
            tree.set_hash_indexes(hashes);
        }
        Ok(Self { snapshot: Some(snapshot), tree, manifests })
    }

    /// Loads the table's newest snapshot, unless `self` already is that snapshot.
    pub async fn refresh(&mut self, folder: &TableFolder) -> Result<()> {
        // Snapshots are compared by the name of their manifest list, because a snapshot id can be reused after a
        // rollback.
        let known = self.snapshot.as_ref().map(|snapshot| &snapshot.delta_manifest_list);
        *self = match folder.snapshots.latest().await? {
            Some(latest) if known == Some(&latest.delta_manifest_list) => return Ok(()),
            Some(latest) => self.load_successor(folder, latest).await?,
            None => Self::default(),
        };
        Ok(())
    }

    pub fn id(&self) -> Option<SnapshotId> {
        self.snapshot.as_ref().map(|snapshot| snapshot.id)
    }

    /// The newest [purge](super::maintenance::purge) up to this snapshot.
    pub fn last_purge(&self) -> Option<SnapshotId> {
        self.snapshot.as_ref()?.property(LAST_PURGE_PROPERTY)?.parse().ok().map(SnapshotId)
    }

    /// Whether `tag` is one of inlet's temporary tags, and is older than the last purge.
    pub fn is_tag_purged(&self, tag: &Tag) -> bool {
        tag.is_temporary() && Some(tag.snapshot.id) < self.last_purge()
    }

    /// The names of the manifests, of all kinds, and the manifest lists that this version needs.
    pub fn metadata_files(&self) -> impl Iterator<Item = &String> {
        let lists =
            self.snapshot.iter().flat_map(|snapshot| [&snapshot.base_manifest_list, &snapshot.delta_manifest_list]);
        let index = self.snapshot.iter().flat_map(|snapshot| &snapshot.index_manifest);
        lists.chain(index).chain(self.manifests.iter().map(|manifest| &manifest.name))
    }
}
