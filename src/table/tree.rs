//! A set of data files, by bucket.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::format::{Bucket, DataFile, Entry, IndexFile, Vectors};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree(BTreeMap<Bucket, Vec<Arc<DataFile>>>);

fn same(a: &DataFile, b: &DataFile) -> bool {
    a.level == b.level && a.name == b.name
}

impl Tree {
    pub fn apply(&mut self, entries: impl IntoIterator<Item = Entry>) {
        for entry in entries {
            match entry {
                Entry::Add(file) => self.0.entry(file.bucket).or_default().push(file),
                Entry::Delete(file) => self.0.entry(file.bucket).or_default().retain(|live| !same(live, &file)),
            }
        }
    }

    pub fn add(&mut self, files: impl IntoIterator<Item = Arc<DataFile>>) {
        self.apply(files.into_iter().map(Entry::Add));
    }

    /// Replaces the vectors of the named files. Returns whether all of these are here.
    pub fn mask(&mut self, vectors: &Vectors) -> bool {
        let mut found = 0;
        for file in self.0.values_mut().flatten() {
            if let Some(vector) = vectors.get(&file.name) {
                Arc::make_mut(file).vector = Some(vector.clone());
                found += 1;
            }
        }
        found == vectors.len()
    }

    /// The entries of this tree's index manifest.
    pub(super) fn index_files(&self) -> Vec<IndexFile> {
        let mut files = BTreeMap::new();
        for (data, vector) in self.files().filter_map(|file| Some((file, file.vector.as_ref()?))) {
            let (name, size) = (vector.file.clone(), vector.file_size);
            let empty = IndexFile { name, size, bucket: data.bucket, vectors: Vectors::new() };
            files.entry(&vector.file).or_insert(empty).vectors.insert(data.name.clone(), vector.clone());
        }
        files.into_values().collect()
    }

    /// Whether every file that the entries delete is still here.
    pub fn can_apply(&self, entries: &[Entry]) -> bool {
        entries.iter().all(|entry| match entry {
            Entry::Add(_) => true,
            Entry::Delete(file) => self.0.get(&file.bucket).is_some_and(|live| live.iter().any(|it| same(it, file))),
        })
    }

    pub fn buckets(&self) -> impl Iterator<Item = (Bucket, &[Arc<DataFile>])> {
        self.0.iter().map(|(bucket, files)| (*bucket, files.as_slice()))
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        self.0.values().flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.files().next().is_none()
    }

    /// The entries that build this tree from nothing.
    pub fn entries(&self) -> Vec<Entry> {
        self.files().cloned().map(Entry::Add).collect()
    }
}

impl FromIterator<Arc<DataFile>> for Tree {
    fn from_iter<I: IntoIterator<Item = Arc<DataFile>>>(files: I) -> Self {
        let mut tree = Self::default();
        tree.add(files);
        tree
    }
}
