//! A set of data files, by bucket, with the hash indexes of those buckets that are dynamic.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::format::{Bucket, DataFile, DeletionVectors, IndexFile, Level, ManifestEntry, Partition};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree {
    files: BTreeMap<Bucket, Vec<Arc<DataFile>>>,
    hash_indexes: BTreeMap<Bucket, IndexFile>,
}

impl Tree {
    /// Adds and deletes files as the entries of a manifest say.
    pub fn apply(&mut self, entries: impl IntoIterator<Item = ManifestEntry>) {
        for entry in entries {
            let (file, live) = (entry.file(), self.files.entry(entry.file().bucket.clone()).or_default());
            match &entry {
                ManifestEntry::Add(_) => live.push(file.clone()),
                ManifestEntry::Delete(_) => live.retain(|live| !is_same_file(live, file)),
            }
        }
        self.files.retain(|_, files| !files.is_empty());
    }

    pub fn add(&mut self, files: impl IntoIterator<Item = Arc<DataFile>>) {
        self.apply(files.into_iter().map(ManifestEntry::Add));
    }

    /// Adds the files and the hash indexes of `other`. Returns the hash indexes that those of `other` have replaced.
    pub fn add_tree(&mut self, other: &Tree) -> Vec<IndexFile> {
        self.add(other.files().cloned());
        self.set_hash_indexes(other.hash_indexes().cloned())
    }

    /// Gives the named files these deletion vectors. Returns whether the tree has all of those files.
    pub fn set_deletion_vectors(&mut self, vectors: &DeletionVectors) -> bool {
        let mut found = 0;
        for file in self.files.values_mut().flatten() {
            if let Some(vector) = vectors.get(&file.name) {
                Arc::make_mut(file).deletion_vector = Some(vector.clone());
                found += 1;
            }
        }
        found == vectors.len()
    }

    /// Makes each of `indexes` the hash index of its bucket. Returns the indexes that were replaced.
    pub fn set_hash_indexes(&mut self, indexes: impl IntoIterator<Item = IndexFile>) -> Vec<IndexFile> {
        indexes.into_iter().filter_map(|file| self.hash_indexes.insert(file.bucket.clone(), file)).collect()
    }

    pub fn hash_indexes(&self) -> impl Iterator<Item = &IndexFile> {
        self.hash_indexes.values()
    }

    pub(super) fn remove_hash_indexes(&mut self, partitions: &HashSet<Partition>) {
        self.hash_indexes.retain(|bucket, _| !partitions.contains(&bucket.partition));
    }

    /// The entries of this tree's index manifest.
    pub fn index_files(&self) -> Vec<IndexFile> {
        let mut files = BTreeMap::new();
        for (data, vector) in self.files().filter_map(|file| Some((file, file.deletion_vector.as_ref()?))) {
            let empty = || IndexFile {
                name: vector.file.clone(),
                size: vector.file_size,
                bucket: data.bucket.clone(),
                vectors: None,
            };
            files
                .entry(&vector.file)
                .or_insert_with(empty)
                .vectors
                .get_or_insert_default()
                .insert(data.name.clone(), vector.clone());
        }
        files.into_values().chain(self.hash_indexes().cloned()).collect()
    }

    /// Finds the file with the same bucket, level and name in this tree. The result may have a different deletion
    /// vector.
    pub(super) fn find(&self, file: &DataFile) -> Option<&Arc<DataFile>> {
        self.bucket(&file.bucket).iter().find(|live| is_same_file(live, file))
    }

    pub(super) fn bucket(&self, bucket: &Bucket) -> &[Arc<DataFile>] {
        self.files.get(bucket).map_or(&[], Vec::as_slice)
    }

    pub fn buckets(&self) -> impl Iterator<Item = (&Bucket, &[Arc<DataFile>])> {
        self.files.iter().map(|(bucket, files)| (bucket, files.as_slice()))
    }

    pub fn partitions(&self) -> impl Iterator<Item = Vec<&Arc<DataFile>>> {
        let mut partitions: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.files().for_each(|file| partitions.entry(&file.bucket.partition).or_default().push(file));
        partitions.into_values()
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        self.files.values().flatten()
    }

    /// The files of `level` and of the higher levels, which hold the older rows.
    pub fn at_or_above_level(&self, level: Level) -> Tree {
        self.files().filter(|file| file.level >= level).cloned().collect()
    }

    /// The same files, without deletion vectors and hash indexes.
    pub(super) fn without_indexes(&self) -> Tree {
        let without_vector = |file: &Arc<DataFile>| match file.deletion_vector {
            Some(_) => Arc::new(DataFile { deletion_vector: None, ..DataFile::clone(file) }),
            None => file.clone(),
        };
        self.files().map(without_vector).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// The entries that build this tree from nothing.
    pub fn entries(&self) -> Vec<ManifestEntry> {
        self.files().cloned().map(ManifestEntry::Add).collect()
    }
}

fn is_same_file(a: &DataFile, b: &DataFile) -> bool {
    a.level == b.level && a.name == b.name
}

impl FromIterator<Arc<DataFile>> for Tree {
    fn from_iter<I: IntoIterator<Item = Arc<DataFile>>>(files: I) -> Self {
        let mut tree = Self::default();
        tree.add(files);
        tree
    }
}
