//! Copies a collection in chunks. A chunk starts at a position in the `_id` index (the query's `min` option), because
//! the index orders ids of all types. A `$gt` filter would match ids of only one type.

use std::sync::Arc;

use bson::{Document, RawDocument, RawDocumentBuf, cstr, doc};
use futures::TryStreamExt;

use super::collection::{Collection, id_of};
use super::connection::{Connection, from_base64, to_base64};
use super::log::MongoLog;
use super::projection::Projection;
use super::sharded;
use crate::changelog::RowKind;
use crate::connector::KeyBound;
use crate::error::Result;
use crate::sources::database::CopyJob;
use crate::sources::documents::ID_FIELD;

pub fn chunk_bound_at(document: &RawDocument) -> Result<KeyBound> {
    let mut key = RawDocumentBuf::new();
    key.append(cstr!("_id"), id_of(document)?);
    Ok(vec![to_base64(&key)])
}

pub fn chunk_query(
    collection: &Collection,
    job: &CopyJob<MongoLog>,
    projection: &Projection,
    limit: i64,
) -> Result<Document> {
    let mut query = doc! {
        "find": &job.table.table, "hint": {ID_FIELD: 1}, "sort": {ID_FIELD: 1}, "limit": limit,
        "readConcern": {"level": "majority", "afterClusterTime": collection.copied_from},
    };
    if let Some(bound) = &job.resume_after {
        query.insert("min", from_base64(&bound.concat())?);
    }
    projection.apply_to(&mut query);
    Ok(query)
}

pub async fn copy(connection: Connection, collection: Arc<Collection>, mut job: CopyJob<MongoLog>) -> Result<()> {
    let connection = connection.with_read_preference().await?;
    if connection.is_sharded {
        return sharded::copy::copy(connection, collection, job).await;
    }
    // `min` is inclusive, so a chunk's query also returns the last document of the previous chunk, unless that document
    // has been deleted.
    let limit = i64::from(job.chunk_rows) + 1;
    let explain = |error| connection.convert_error(error);
    let (projection, hidden_fields) =
        (Projection::for_collection(&job.table, &job.masks), job.masks.field_mask(&job.table));
    loop {
        let mut batches = connection
            .cursor(&job.table.database, chunk_query(&collection, &job, &projection, limit)?)
            .await
            .map_err(explain)?;
        let (mut count, mut upper) = (0, job.resume_after.clone());
        while let Some(batch) = batches.try_next().await.map_err(explain)? {
            let (mut documents, mut last, mut rejected) = (projection.documents(&batch)?, None, None);
            while let Some(document) = documents.next().transpose()? {
                count += 1;
                if count == 1 && Some(chunk_bound_at(document)?) == job.resume_after {
                    continue;
                }
                if !collection.try_append(
                    document,
                    0,
                    RowKind::Insert,
                    hidden_fields.as_deref(),
                    &mut job.rows.builder,
                )? {
                    rejected = Some(document);
                    break;
                }
                last = Some(document);
                if job.rows.builder.is_full() {
                    job.send_rows().await?;
                }
            }
            upper = last.map(chunk_bound_at).transpose()?.or(upper);
            if let Some(rejected) = rejected {
                // Extend the schema for the rest of the batch too, so that the copy does not restart for each new
                // field.
                let mut grown = Collection::clone(&collection);
                std::iter::once(Ok(rejected))
                    .chain(documents)
                    .try_for_each(|document| grown.widen_for(document?, 0, RowKind::Insert))?;
                grown.columns.log_widening(&job.table, &collection.columns);
                if upper != job.resume_after {
                    job.end_chunk(upper).await?;
                }
                return job.restart_with_schema(grown);
            }
        }
        if !job.end_chunk(upper.filter(|_| count == limit)).await? {
            return Ok(());
        }
    }
}
