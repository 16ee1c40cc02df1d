//! Keeps the most recent deletion vectors in memory. A checkpoint and its views read each vector several times, and a
//! vector grows with all deletes in its data file, and not only with those of the checkpoint.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use bytes::Bytes;

use super::lock;
use crate::table::format::DeletionVector;

/// The memory of an entry without its vector.
const BYTES_PER_ENTRY: usize = 256;

/// The unique name of an index file, which never changes, and a vector's offset in that file.
type VectorId = (String, u32);

pub struct VectorCache {
    max_bytes: usize,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    vectors: HashMap<VectorId, Bytes>,
    oldest_first: VecDeque<VectorId>,
    bytes: usize,
}

impl VectorCache {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, contents: Mutex::default() }
    }

    pub fn get(&self, vector: &DeletionVector) -> Option<Bytes> {
        lock(&self.contents).vectors.get(&(vector.file.clone(), vector.offset)).cloned()
    }

    /// Keeps a copy of the bytes in the vector's [range](DeletionVector::range), and drops the oldest vectors for it.
    pub fn insert(&self, vector: &DeletionVector, bytes: &[u8]) {
        let (id, size) = ((vector.file.clone(), vector.offset), bytes.len() + BYTES_PER_ENTRY);
        let mut contents = lock(&self.contents);
        if size > self.max_bytes || contents.vectors.contains_key(&id) {
            return;
        }
        while contents.bytes + size > self.max_bytes
            && let Some(oldest) = contents.oldest_first.pop_front()
        {
            let freed = contents.vectors.remove(&oldest).map_or(0, |bytes| bytes.len() + BYTES_PER_ENTRY);
            contents.bytes -= freed;
        }
        contents.bytes += size;
        contents.oldest_first.push_back(id.clone());
        contents.vectors.insert(id, Bytes::copy_from_slice(bytes));
    }
}
