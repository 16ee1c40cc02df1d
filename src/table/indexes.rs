//! A table's `index` folder: the files of deletion vectors, and the hash indexes of dynamic buckets.

use std::sync::Arc;

use bytes::Bytes;
use roaring::RoaringBitmap;

use super::folder::unique_name;
use super::format::{Bucket, DataFile, DeletionMasks, DeletionVector, DeletionVectors, IndexFile};
use super::lookup_cache::VectorCache;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::Folder;

#[derive(Clone)]
pub struct IndexStore {
    pub(super) folder: Folder,
    pub(super) vector_cache: Option<Arc<VectorCache>>,
    env: Environment,
}

impl IndexStore {
    pub(super) const FOLDER: &str = "index";

    pub(super) fn new(root: &Folder, env: &Environment) -> Self {
        Self { folder: root.child(Self::FOLDER), vector_cache: None, env: env.clone() }
    }

    /// Writes a file that no snapshot will name, and returns its name. If the writer dies, the file is an ordinary orphan.
    pub async fn write_file(&self, bytes: Vec<u8>) -> Result<String> {
        let name = unique_name("index", &self.env);
        self.folder.write(&name, bytes).await?;
        Ok(name)
    }

    pub async fn read_file(&self, name: &str) -> Result<Bytes> {
        self.folder.read(name).await?.ok_or_else(|| self.folder.missing_file_error(name))
    }

    /// Returns the positions of the file's deleted rows. The result is empty if the file has no deletion vector.
    pub(super) async fn read_mask(&self, file: &DataFile) -> Result<RoaringBitmap> {
        let Some(vector) = &file.deletion_vector else { return Ok(RoaringBitmap::new()) };
        let bytes = match self.vector_cache.as_ref().and_then(|cache| cache.get(vector)) {
            Some(bytes) => bytes,
            None => self.folder.read_ranges(&vector.file, &[vector.range()]).await?.pop().unwrap_or_default(),
        };
        let mask = DeletionVector::decode(&bytes)
            .ok_or_else(|| self.folder.corrupt_file_error(&vector.file, "a deletion vector fails its checksum"))?;
        self.cache_vector(vector, &bytes);
        Ok(mask)
    }

    fn cache_vector(&self, vector: &DeletionVector, bytes: &[u8]) {
        if let Some(cache) = &self.vector_cache {
            cache.insert(vector, bytes);
        }
    }

    /// Writes the complete masks of some data files as deletion vectors. `use_64_bits` selects 64-bit bitmaps. Readers
    /// expect all vectors of a bucket in one index file, so the new file also repeats the vectors of `other_files`,
    /// which are the bucket's other data files.
    pub(super) async fn write_vectors<'a>(
        &self,
        mut masks: DeletionMasks,
        other_files: impl Iterator<Item = &'a Arc<DataFile>>,
        use_64_bits: bool,
    ) -> Result<DeletionVectors> {
        for file in
            Vec::from_iter(other_files.filter(|file| file.deletion_vector.is_some() && !masks.contains_key(&file.name)))
        {
            masks.insert(file.name.clone(), self.read_mask(file).await?);
        }
        let name = unique_name("index", &self.env);
        let (vectors, bytes) = DeletionVector::encode(&name, masks, use_64_bits).map_err(Error::internal)?;
        let bytes = Bytes::from(bytes);
        self.folder.write(&name, bytes.clone()).await?;
        for vector in vectors.values() {
            self.cache_vector(vector, &bytes[vector.range().start as usize..vector.range().end as usize]);
        }
        Ok(vectors)
    }

    /// The hashes of all keys in a dynamic bucket.
    pub(super) async fn read_hashes(&self, index: &IndexFile) -> Result<Vec<i32>> {
        match self.folder.read(&index.name).await? {
            Some(bytes) if bytes.len() as u64 == index.size => {
                Ok(bytes.as_chunks().0.iter().copied().map(i32::from_be_bytes).collect())
            }
            Some(_) => Err(self.folder.corrupt_file_error(&index.name, "it is not of the size that its manifest has")),
            None => Err(self.folder.missing_file_error(&index.name)),
        }
    }

    pub(super) async fn write_hashes(&self, bucket: Bucket, hashes: impl Iterator<Item = i32>) -> Result<IndexFile> {
        let bytes = Vec::from_iter(hashes.flat_map(i32::to_be_bytes));
        let (name, size) = (unique_name("index", &self.env), bytes.len() as u64);
        self.folder.write(&name, bytes).await?;
        Ok(IndexFile { name, size, bucket, vectors: None })
    }
}
