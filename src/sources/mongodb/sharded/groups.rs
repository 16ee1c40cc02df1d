//! Groups the result of a query by `_id`, since each shard can have a document with the same one.

use std::collections::VecDeque;

use bson::RawDocumentBuf;
use futures::TryStreamExt;
use mongodb::raw_batch_cursor::RawBatchCursor;

use crate::error::Result;
use crate::sources::mongodb::collection::lake_key;
use crate::sources::mongodb::connection::Connection;
use crate::sources::mongodb::projection::Projection;

pub struct IdGroup {
    /// See [`lake_key`].
    pub key: RawDocumentBuf,
    /// The documents with this key, in the order of their bytes, so that the copy, the lookups and `inlet verify`
    /// number them in the same way.
    pub documents: Vec<RawDocumentBuf>,
}

pub struct IdGroups {
    batches: RawBatchCursor,
    projection: Projection,
    /// The groups that have not been returned yet. The last one may continue in the next batch.
    buffered: VecDeque<IdGroup>,
    is_exhausted: bool,
}

impl IdGroups {
    /// The query must sort by `_id`, and have this projection.
    pub fn new(batches: RawBatchCursor, projection: Projection) -> Self {
        Self { batches, projection, buffered: VecDeque::new(), is_exhausted: false }
    }

    pub async fn next(&mut self, connection: &Connection) -> Result<Option<IdGroup>> {
        while self.buffered.len() < 2 && !self.is_exhausted {
            let Some(batch) = self.batches.try_next().await.map_err(|error| connection.convert_error(error))? else {
                self.is_exhausted = true;
                break;
            };
            for document in self.projection.documents(&batch)? {
                let document = document?.to_owned();
                let key = lake_key(&document)?;
                match self.buffered.back_mut().filter(|group| group.key == key) {
                    Some(group) => group.documents.push(document),
                    None => self.buffered.push_back(IdGroup { key, documents: vec![document] }),
                }
            }
        }
        let Some(mut group) = self.buffered.pop_front() else { return Ok(None) };
        group.documents.sort_by(|one, other| one.as_bytes().cmp(other.as_bytes()));
        Ok(Some(group))
    }
}
