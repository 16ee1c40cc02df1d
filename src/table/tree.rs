//! A set of data files, by bucket, with the hash indexes of those buckets that are dynamic.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::format::{Bucket, DataFile, Entry, IndexFile, Level, Partition, Vectors};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree {
    files: BTreeMap<Bucket, Vec<Arc<DataFile>>>,
    hashes: BTreeMap<Bucket, IndexFile>,
}

impl Tree {
    /// Adds and deletes files as the entries of a manifest say.
    pub fn apply(&mut self, entries: impl IntoIterator<Item = Entry>) {
        for entry in entries {
            let (file, live) = (entry.file(), self.files.entry(entry.file().bucket.clone()).or_default());
            match &entry {
                Entry::Add(_) => live.push(file.clone()),
                Entry::Delete(_) => live.retain(|live| !same(live, file)),
            }
        }
        self.files.retain(|_, files| !files.is_empty());
    }

    pub fn add(&mut self, files: impl IntoIterator<Item = Arc<DataFile>>) {
        self.apply(files.into_iter().map(Entry::Add));
    }

    /// Adds the files and the hash indexes of `other`. Returns the hash indexes that those of `other` have replaced.
    pub fn join(&mut self, other: &Tree) -> Vec<IndexFile> {
        self.add(other.files().cloned());
        self.index(other.hashes().cloned())
    }

    /// Gives the named files these deletion vectors. Returns whether the tree has all of those files.
    pub fn mask(&mut self, vectors: &Vectors) -> bool {
        let mut found = 0;
        for file in self.files.values_mut().flatten() {
            if let Some(vector) = vectors.get(&file.name) {
                Arc::make_mut(file).vector = Some(vector.clone());
                found += 1;
            }
        }
        found == vectors.len()
    }

    /// Makes each of `hashes` the hash index of its bucket. Returns the indexes that were replaced.
    pub fn index(&mut self, hashes: impl IntoIterator<Item = IndexFile>) -> Vec<IndexFile> {
        hashes.into_iter().filter_map(|file| self.hashes.insert(file.bucket.clone(), file)).collect()
    }

    pub fn hashes(&self) -> impl Iterator<Item = &IndexFile> {
        self.hashes.values()
    }

    pub(super) fn forget_hashes(&mut self, partitions: &HashSet<Partition>) {
        self.hashes.retain(|bucket, _| !partitions.contains(&bucket.partition));
    }

    /// The entries of this tree's index manifest.
    pub fn index_files(&self) -> Vec<IndexFile> {
        let mut files = BTreeMap::new();
        for (data, vector) in self.files().filter_map(|file| Some((file, file.vector.as_ref()?))) {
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
        files.into_values().chain(self.hashes().cloned()).collect()
    }

    /// Finds the file with the same bucket, level and name in this tree. The result may have a different deletion
    /// vector.
    pub(super) fn find(&self, file: &DataFile) -> Option<&Arc<DataFile>> {
        self.bucket(&file.bucket).iter().find(|live| same(live, file))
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
    pub fn down_from(&self, level: Level) -> Tree {
        self.files().filter(|file| file.level >= level).cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// The entries that build this tree from nothing.
    pub fn entries(&self) -> Vec<Entry> {
        self.files().cloned().map(Entry::Add).collect()
    }
}

fn same(a: &DataFile, b: &DataFile) -> bool {
    a.level == b.level && a.name == b.name
}

impl FromIterator<Arc<DataFile>> for Tree {
    fn from_iter<I: IntoIterator<Item = Arc<DataFile>>>(files: I) -> Self {
        let mut tree = Self::default();
        tree.add(files);
        tree
    }
}
