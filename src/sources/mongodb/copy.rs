//! Copies a collection in chunks. A chunk starts at a position in the `_id` index (the query's `min` option), because
//! the index orders ids of all types. A `$gt` filter would match ids of only one type.

use std::sync::Arc;

use bson::{Document, RawDocument, RawDocumentBuf, cstr, doc};
use futures::TryStreamExt;

use super::bad_documents::to_dead_letter;
use super::collection::{AppendOutcome, Collection, id_of};
use super::connection::{Connection, documents, from_base64, to_base64};
use super::log::MongoLog;
use super::projection::Projection;
use super::sharded;
use crate::changelog::RowKind;
use crate::connector::KeyBound;
use crate::connector::masks::FieldMask;
use crate::error::Result;
use crate::sources::database::CopyJob;
use crate::sources::documents::ID_FIELD;

pub fn chunk_bound_at(document: &RawDocument) -> Result<KeyBound> {
    let mut key = RawDocumentBuf::new();
    key.append(cstr!("_id"), id_of(document)?);
    Ok(vec![to_base64(&key)])
}

/// A query for the documents from the start of the job's chunk on. `min` is inclusive, so it also returns the last
/// document of the previous chunk, unless that document has been deleted.
pub fn chunk_query(collection: &Collection, job: &CopyJob<MongoLog>) -> Result<Document> {
    let mut query = doc! {
        "find": &job.table.table, "hint": {ID_FIELD: 1}, "sort": {ID_FIELD: 1},
        "readConcern": {"level": "majority", "afterClusterTime": collection.copied_from},
    };
    if let Some(bound) = &job.resume_after {
        query.insert("min", from_base64(&bound.concat())?);
    }
    Ok(query)
}

/// Returns the last id of the job's chunk and the id that follows it, or `None` if the chunk is the last one.
async fn find_chunk_end(
    connection: &Connection,
    collection: &Collection,
    job: &CopyJob<MongoLog>,
) -> Result<Option<(KeyBound, KeyBound)>> {
    let explain = |error| connection.convert_error(error);
    let (mut query, mut ids) = (chunk_query(collection, job)?, Vec::new());
    let skipped = i64::from(job.chunk_rows) - i64::from(job.resume_after.is_none());
    query.extend(doc! {"projection": {ID_FIELD: 1}, "skip": skipped, "limit": 2});
    let mut batches = connection.cursor(&job.table.database, query).await.map_err(explain)?;
    while let Some(batch) = batches.try_next().await.map_err(explain)? {
        for document in documents(&batch)? {
            ids.push(chunk_bound_at(document?)?);
        }
    }
    Ok(<[KeyBound; 2]>::try_from(ids).ok().map(Into::into))
}

/// Adds a document to the job's rows, or to the dead letters. Returns false if columns have to be added or widened first.
#[inline]
pub fn append(
    connection: &Connection,
    collection: &Collection,
    document: &RawDocument,
    ordinal: usize,
    hidden_fields: Option<&FieldMask>,
    job: &mut CopyJob<MongoLog>,
) -> Result<bool> {
    match collection.try_append(document, ordinal, RowKind::Insert, hidden_fields, &mut job.rows.builder)? {
        AppendOutcome::Appended => Ok(true),
        AppendOutcome::NeedsColumns => Ok(false),
        AppendOutcome::Invalid(cause) => {
            let letter = to_dead_letter(&job.table, document, cause, &job.masks, connection.config.uses_dead_letters)?;
            job.send_dead_letter(letter).map(|()| true)
        }
    }
}

pub async fn copy(connection: Connection, collection: Arc<Collection>, mut job: CopyJob<MongoLog>) -> Result<()> {
    let connection = connection.with_read_preference().await?;
    if connection.is_sharded {
        return sharded::copy::copy(connection, collection, job).await;
    }
    if !job.wait_for_first_chunk().await {
        return Ok(());
    }
    let explain = |error| connection.convert_error(error);
    let (projection, hidden_fields) =
        (Projection::for_collection(&job.table, &job.masks), job.masks.field_mask(&job.table));
    loop {
        let (upper, following) = find_chunk_end(&connection, &collection, &job).await?.unzip();
        job.announce_chunk_end(&upper)?;
        let mut query = chunk_query(&collection, &job)?;
        // `max` is exclusive. A document that is inserted between the two ids may be read with the next chunk too.
        if let Some(bound) = following {
            query.insert("max", from_base64(&bound.concat())?);
        }
        projection.apply_to(&mut query);
        let mut batches = connection.cursor(&job.table.database, query).await.map_err(explain)?;
        let (mut is_first, mut copied_up_to) = (true, None);
        while let Some(batch) = batches.try_next().await.map_err(explain)? {
            let (mut documents, mut last, mut rejected) = (projection.documents(&batch)?, None, None);
            while let Some(document) = documents.next().transpose()? {
                if std::mem::take(&mut is_first) && Some(chunk_bound_at(document)?) == job.resume_after {
                    continue;
                }
                if !append(&connection, &collection, document, 0, hidden_fields.as_deref(), &mut job)? {
                    rejected = Some(document);
                    break;
                }
                last = Some(document);
                if job.rows.builder.is_full() {
                    job.send_rows().await?;
                }
            }
            copied_up_to = last.map(chunk_bound_at).transpose()?.or(copied_up_to);
            if let Some(rejected) = rejected {
                // Extend the schema for the rest of the batch too, so that the copy does not restart for each new
                // field.
                let mut grown = Collection::clone(&collection);
                for document in std::iter::once(Ok(rejected)).chain(documents) {
                    grown.widen_for(document?, 0, RowKind::Insert);
                }
                grown.columns.log_widening(&job.table, &collection.columns);
                return job.restart_with_schema(grown, copied_up_to).await;
            }
        }
        if !job.end_chunk(upper).await? {
            return Ok(());
        }
    }
}
