//! Copies a collection of a sharded cluster. An `_id` is unique only within a shard, so several documents can share
//! one. They form a *group*, and a chunk never ends inside a group.

use std::sync::Arc;

use bson::{Bson, RawDocument, RawDocumentBuf, doc};

use super::groups::{IdGroup, IdGroups};
use crate::changelog::{RowKind, TableId};
use crate::error::Result;
use crate::sources::database::CopyJob;
use crate::sources::documents::{ID_FIELD, invalid_bson_error};
use crate::sources::mongodb::collection::{Collection, id_of};
use crate::sources::mongodb::connection::{Connection, from_base64};
use crate::sources::mongodb::copy::{append, chunk_bound_at, chunk_query};
use crate::sources::mongodb::log::MongoLog;
use crate::sources::mongodb::projection::Projection;

/// When a document does not fit the schema, the schema is also extended for this many following ids, so that the copy
/// does not restart for each new field.
const SCHEMA_LOOKAHEAD_IDS: usize = 1000;

pub async fn copy(connection: Connection, collection: Arc<Collection>, mut job: CopyJob<MongoLog>) -> Result<()> {
    let hidden_fields = job.masks.field_mask(&job.table);
    loop {
        let mut chunk = Chunk::open(&connection, &collection, &job).await?;
        let mut last_key = None;
        while let Some(group) = chunk.next().await? {
            for (ordinal, document) in group.documents.iter().enumerate() {
                if !append(&connection, &collection, document, ordinal, hidden_fields.as_deref(), &mut job)? {
                    let grown = chunk.widened_schema(&group).await?;
                    grown.columns.log_widening(&job.table, &collection.columns);
                    let copied_up_to = last_key.as_deref().map(chunk_bound_at).transpose()?;
                    return job.restart_with_schema(grown, copied_up_to).await;
                }
            }
            last_key = Some(group.key);
            if job.rows.builder.is_full() {
                job.send_rows().await?;
            }
        }
        let upper = chunk.ends_at.as_deref().map(chunk_bound_at).transpose()?;
        if !job.end_chunk(upper).await? {
            return Ok(());
        }
    }
}

struct Chunk<'a> {
    connection: &'a Connection,
    collection: &'a Collection,
    table: TableId,
    projection: Projection,
    groups: IdGroups,
    /// The result of a second query for a single id. It replaces the group that the chunk's query returned for that id.
    reread_groups: Option<IdGroups>,
    documents_left: usize,
    /// The id at which the chunk reached its size limit. `None` if the collection ended first.
    ends_at: Option<RawDocumentBuf>,
}

impl<'a> Chunk<'a> {
    async fn open(connection: &'a Connection, collection: &'a Collection, job: &CopyJob<MongoLog>) -> Result<Self> {
        let projection = Projection::for_collection(&job.table, &job.masks);
        let mut query = chunk_query(collection, job)?;
        query.insert("limit", i64::from(job.chunk_rows));
        projection.apply_to(&mut query);
        if let Some(bound) = &job.resume_after {
            query.insert("filter", doc! {ID_FIELD: {"$ne": from_base64(&bound.concat())?.remove(ID_FIELD)}});
        }
        let batches =
            connection.cursor(&job.table.database, query).await.map_err(|error| connection.convert_error(error))?;
        Ok(Self {
            connection,
            collection,
            table: job.table.clone(),
            groups: IdGroups::new(batches, projection.clone()),
            projection,
            reread_groups: None,
            documents_left: job.chunk_rows as usize,
            ends_at: None,
        })
    }

    async fn next(&mut self) -> Result<Option<IdGroup>> {
        loop {
            if let Some(groups) = &mut self.reread_groups {
                match groups.next(self.connection).await? {
                    Some(group) => return Ok(Some(group)),
                    None => self.reread_groups = None,
                }
            }
            let Some(group) = self.groups.next(self.connection).await? else { return Ok(None) };
            self.documents_left = self.documents_left.saturating_sub(group.documents.len());
            // A group is read again in two cases. The query's limit may have cut the last group short. And a group with
            // more documents than expected may contain the same document twice if it is changing shards, because the
            // shards are read at different times. Such a duplicate must not extend the table's key with the column that
            // numbers the documents of one id.
            if self.documents_left == 0 {
                self.ends_at = Some(group.key.clone());
            } else if group.documents.len() <= self.collection.rows_per_id() {
                return Ok(Some(group));
            }
            self.read_in_one_snapshot(&group.key).await?;
        }
    }

    async fn read_in_one_snapshot(&mut self, key: &RawDocument) -> Result<()> {
        let mut query = doc! {
            "find": &self.table.table, "filter": {ID_FIELD: {"$eq": Bson::try_from(id_of(key)?).map_err(invalid_bson_error)?}},
            "readConcern": {"level": "snapshot", "afterClusterTime": self.collection.copied_from},
        };
        self.projection.apply_to(&mut query);
        let batches = self.connection.cursor(&self.table.database, query).await;
        let batches = batches.map_err(|error| self.connection.convert_error(error))?;
        self.reread_groups = Some(IdGroups::new(batches, self.projection.clone()));
        Ok(())
    }

    /// Returns a schema that fits the documents of `rejected` and of the groups that follow it.
    async fn widened_schema(&mut self, rejected: &IdGroup) -> Result<Collection> {
        let mut grown = self.collection.clone();
        let mut grow = |group: &IdGroup| {
            for (ordinal, document) in group.documents.iter().enumerate() {
                grown.widen_for(document, ordinal, RowKind::Insert);
            }
        };
        grow(rejected);
        for _ in 0..SCHEMA_LOOKAHEAD_IDS {
            let Some(group) = self.next().await? else { break };
            grow(&group);
        }
        Ok(grown)
    }
}
