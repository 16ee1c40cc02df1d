//! Fetches the documents that change events do not contain. That is needed for updates in collections without
//! post-images, and for changed ids on a sharded cluster.
//!
//! The server's own `updateLookup` runs one query for each update. It also returns a later version of the document,
//! which would expose parts of transactions. Instead, inlet batches the lookups of a segment (a sequence of events that
//! are applied together), and reads the documents from a snapshot at the segment's end.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bson::{Bson, Document, RawDocument, doc};
use futures::TryStreamExt;
use mongodb::raw_batch_cursor::RawBatchCursor;

use super::catalog;
use super::collection::{id_of, lake_key};
use super::connection::Connection;
use super::events::{fail_collection, write_document};
use super::log::MongoLog;
use super::projection::Projection;
use super::sharded::groups::IdGroups;
use super::time::ClusterTime;
use crate::changelog::{RowKind, TableId};
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::sources::database::Tables;
use crate::sources::documents::{ID_FIELD, invalid_bson_error};
use crate::units::MIB;

const MAX_ID_BYTES_PER_QUERY: usize = MIB;

/// The bytes of a [`lake_key`], and the kind of change that its document is written as.
type PendingLookup = (Vec<u8>, RowKind);

#[derive(Default)]
pub struct Lookups {
    pending: BTreeMap<TableId, HashMap<Vec<u8>, RowKind>>,
    /// Set when a lookup has read documents that are newer than the stream's position. The lake is consistent again
    /// once the stream has reached this time.
    pub consistent_from: ClusterTime,
    /// The collections that were gone or replaced when their documents were looked up.
    pub missing_collections: BTreeSet<TableId>,
    warned_collections: BTreeSet<TableId>,
}

impl Lookups {
    /// Queues a document for lookup. `kind` is `Insert` only if the lake cannot have the id yet.
    pub fn enqueue(&mut self, id: &TableId, key: &RawDocument, kind: RowKind) -> Result<()> {
        self.pending.entry(id.clone()).or_default().entry(lake_key(key)?.into_bytes()).or_insert(kind);
        Ok(())
    }

    /// Cancels the lookup of a document, because a later event has supplied or deleted the document.
    pub fn cancel(&mut self, id: &TableId, document: &RawDocument) -> Result<()> {
        if let Some(keys) = self.pending.get_mut(id) {
            keys.remove(lake_key(document)?.as_bytes());
        }
        Ok(())
    }

    pub fn cancel_all(&mut self, id: &TableId) {
        self.pending.remove(id);
    }

    /// Looks up the queued documents as they were at `time`, and writes them. `time` must not be before the last event
    /// that has been applied.
    pub async fn run(
        &mut self,
        time: ClusterTime,
        connection: &Connection,
        tables: &mut Tables<MongoLog>,
    ) -> Result<()> {
        for (id, keys) in std::mem::take(&mut self.pending) {
            let (count, mut wanted, mut bytes) = (keys.len(), Vec::new(), 0);
            for (nth, (key, kind)) in keys.into_iter().enumerate() {
                bytes += key.len();
                wanted.push((key, kind));
                if bytes > MAX_ID_BYTES_PER_QUERY || nth + 1 == count {
                    if let Err(error) = self.fetch(&id, &wanted, time, connection, tables).await {
                        fail_collection(tables, &id, error).await?;
                    }
                    (wanted, bytes) = (Vec::new(), 0);
                }
            }
        }
        Ok(())
    }

    async fn fetch(
        &mut self,
        id: &TableId,
        wanted: &[PendingLookup],
        time: ClusterTime,
        connection: &Connection,
        tables: &mut Tables<MongoLog>,
    ) -> Result<()> {
        match query_and_write(id, wanted, doc! {"level": "snapshot", "atClusterTime": time}, connection, tables).await {
            Err(error) if matches!(error.kind(), Kind::Setup | Kind::Data) => {}
            outcome => return outcome,
        }
        // The server keeps snapshots for only five minutes, so fall back to the current documents. The lake is
        // consistent again once the stream has caught up with them. A sharded cluster is still read in one snapshot,
        // because a document that moves between shards could otherwise be returned twice.
        let is_capped = catalog::is_capped(connection, id).await;
        let level = if connection.is_sharded && !is_capped { "snapshot" } else { "majority" };
        match query_and_write(id, wanted, doc! {"level": level, "afterClusterTime": time}, connection, tables).await {
            Err(error) if is_collection_missing(id, &error, connection, tables).await? => {
                self.missing_collections.insert(id.clone());
            }
            Err(error) => return Err(error),
            // Older servers cannot read a capped collection in a snapshot at all, so advancing `consistent_from` would
            // delay checkpoints forever. It is not needed, because no transaction can write to a capped collection.
            Ok(()) if is_capped => return Ok(()),
            Ok(()) if self.warned_collections.insert(id.clone()) => {
                InternalEvent::DocumentVersionsExpired { table: id.to_string() }.emit()
            }
            Ok(()) => {}
        }
        self.consistent_from = connection.cluster_time().await?;
        Ok(())
    }
}

/// Whether a query has failed because the followed collection is gone.
async fn is_collection_missing(
    id: &TableId,
    error: &Error,
    connection: &Connection,
    tables: &Tables<MongoLog>,
) -> Result<bool> {
    let followed = tables.source_schema(id).map(|collection| &collection.uuid);
    Ok(error.kind() == Kind::Data && catalog::uuid_of(connection, id).await?.as_ref() != followed)
}

fn key_document(key: &[u8]) -> Result<&RawDocument> {
    RawDocument::from_bytes(key).map_err(invalid_bson_error)
}

async fn query_and_write(
    id: &TableId,
    wanted: &[PendingLookup],
    read_concern: Document,
    connection: &Connection,
    tables: &mut Tables<MongoLog>,
) -> Result<()> {
    let Some(collection) = tables.source_schema(id) else { return Ok(()) };
    let ids = wanted.iter().map(|(key, _)| Bson::try_from(id_of(key_document(key)?)?).map_err(invalid_bson_error));
    // Without the UUID, a collection that is gone would look like one whose documents were deleted.
    let mut query = doc! {
        "find": &id.table, "collectionUUID": bson::Uuid::parse_str(&collection.uuid).map_err(Error::internal)?,
        "filter": {ID_FIELD: {"$in": ids.collect::<Result<Vec<_>>>()?}}, "sort": {ID_FIELD: 1},
        "batchSize": i32::MAX, "readConcern": read_concern,
    };
    let projection = Projection::for_collection(id, tables.masks());
    projection.apply_to(&mut query);
    let batches = connection.cursor(&id.database, query).await.map_err(|error| connection.convert_error(error))?;
    match connection.is_sharded {
        true => replace_rows_of_ids(id, wanted, IdGroups::new(batches, projection), connection, tables).await,
        false => write_updates(id, batches, &projection, connection, tables).await,
    }
}

/// Writes the documents that a query has found as updates. A missing document needs no handling, because its delete
/// event comes later in the stream.
async fn write_updates(
    id: &TableId,
    mut batches: RawBatchCursor,
    projection: &Projection,
    connection: &Connection,
    tables: &mut Tables<MongoLog>,
) -> Result<()> {
    while let Some(batch) = batches.try_next().await.map_err(|error| connection.convert_error(error))? {
        for document in projection.documents(&batch)? {
            write_document(connection, tables, id, document?, 0, RowKind::Update).await?;
        }
    }
    Ok(())
}

/// Replaces the rows of each wanted id with exactly the documents that the query has found for it.
async fn replace_rows_of_ids(
    id: &TableId,
    wanted: &[PendingLookup],
    mut groups: IdGroups,
    connection: &Connection,
    tables: &mut Tables<MongoLog>,
) -> Result<()> {
    let mut missing: BTreeMap<&[u8], RowKind> = wanted.iter().map(|(key, kind)| (key.as_slice(), *kind)).collect();
    while let Some(group) = groups.next(connection).await? {
        // An id that is new to one shard is not new to the lake if another shard has it too.
        let kind = missing.remove(group.key.as_bytes()).filter(|_| group.documents.len() == 1);
        for (ordinal, document) in group.documents.iter().enumerate() {
            write_document(connection, tables, id, document, ordinal, kind.unwrap_or(RowKind::Update)).await?;
        }
        delete_rows_from(group.documents.len(), id, &group.key, connection, tables).await?;
    }
    for key in missing.into_keys() {
        delete_rows_from(0, id, key_document(key)?, connection, tables).await?;
    }
    Ok(())
}

/// Deletes the rows that an id may have from the ordinal `first` on. Documents on different shards can share an `_id`.
/// The *ordinal* is a second key column that numbers such documents, starting from 0.
async fn delete_rows_from(
    first: usize,
    id: &TableId,
    key: &RawDocument,
    connection: &Connection,
    tables: &mut Tables<MongoLog>,
) -> Result<()> {
    for ordinal in first..tables.source_schema(id).map_or(0, |collection| collection.rows_per_id()) {
        write_document(connection, tables, id, key, ordinal, RowKind::Delete).await?;
    }
    Ok(())
}
