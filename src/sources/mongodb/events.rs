//! Turns change events into changes of the followed collections.

use bson::{RawBsonRef, RawDocument};

use super::bad_documents::to_dead_letter;
use super::catalog;
use super::collection::{AppendOutcome, Collection, id_of, lake_key};
use super::connection::Connection;
use super::log::MongoLog;
use super::stream::Segment;
use super::time::ClusterTime;
use crate::changelog::{RowKind, TableId};
use crate::error::{Error, Result};
use crate::sources::database::{LogReader, Tables};
use crate::sources::documents::for_each_field;

#[derive(Default)]
struct Event<'a> {
    operation: &'a str,
    time: ClusterTime,
    namespace: Option<&'a RawDocument>,
    renamed_to: Option<&'a RawDocument>,
    key: Option<&'a RawDocument>,
    document: Option<&'a RawDocument>,
    is_in_transaction: bool,
}

impl<'a> Event<'a> {
    fn parse(raw: &'a RawDocument) -> Result<Self> {
        let mut event = Self::default();
        for_each_field(raw, |name, value| {
            match (name, value) {
                ("operationType", RawBsonRef::String(operation)) => event.operation = operation,
                ("clusterTime", RawBsonRef::Timestamp(time)) => event.time = time.into(),
                ("ns", _) => event.namespace = value.as_document(),
                ("to", _) => event.renamed_to = value.as_document(),
                ("documentKey", _) => event.key = value.as_document(),
                ("fullDocument", _) => event.document = value.as_document(),
                ("txnNumber", _) => event.is_in_transaction = true,
                _ => {}
            }
            Ok(())
        })?;
        Ok(event)
    }
}

fn table_id(namespace: Option<&RawDocument>) -> Option<TableId> {
    Some(TableId::new(namespace?.get_str("db").ok()?, namespace?.get_str("coll").ok()?))
}

/// Appends a document as a row, after adding or widening columns if necessary. `ordinal` numbers the documents that
/// have the same `_id`, from 0. Only a sharded collection can have more than one.
pub async fn write_document(
    connection: &Connection,
    tables: &mut Tables<MongoLog>,
    id: &TableId,
    document: &RawDocument,
    ordinal: usize,
    kind: RowKind,
) -> Result<()> {
    // If the document does not fit, the columns grow, and the second attempt must succeed.
    for _ in 0..2 {
        let hidden_fields = tables.masks().field_mask(id);
        let Some(table) = tables.get_mut(id) else { return Ok(()) };
        let outcome =
            table.source_schema.try_append(document, ordinal, kind, hidden_fields.as_deref(), &mut table.rows.builder);
        match outcome.map_err(|error| error.with_context(id))? {
            AppendOutcome::Appended => return tables.send_if_due(id).await,
            AppendOutcome::NeedsColumns => {}
            AppendOutcome::Invalid(cause) => {
                let letter = to_dead_letter(id, document, cause, tables.masks(), connection.config.uses_dead_letters);
                return Box::pin(tables.add_dead_letter(letter.map_err(|error| error.with_context(id))?)).await;
            }
        }
        let mut grown = Collection::clone(&table.source_schema);
        grown.widen_for(document, ordinal, kind);
        grown.columns.log_widening(id, &table.source_schema.columns);
        Box::pin(tables.extend_schema(id, grown)).await?;
    }
    Err(Error::internal(format!("a document does not fit the columns of {id}, which have grown for it")))
}

/// Sets a collection aside if its changes cannot be read. Returns the error if it is not the collection's fault.
pub async fn fail_collection(tables: &mut Tables<MongoLog>, id: &TableId, error: Error) -> Result<()> {
    if error.is_table_fault() { tables.fail_table(id, error).await } else { Err(error) }
}

impl MongoLog {
    /// Applies a segment, which is a batch of events from the change stream, and returns the time of its last event.
    pub(super) async fn apply_segment(
        &mut self,
        segment: &Segment,
        tables: &mut Tables<Self>,
    ) -> Result<Option<ClusterTime>> {
        let (mut newest, mut namespace, mut id) = (None, None, None);
        for event in &segment.events {
            let event = Event::parse(event)?;
            newest = Some(event.time);
            if !self.event_count.count_if_new(event.time) {
                continue;
            }
            if event.namespace != namespace {
                (namespace, id) = (event.namespace, table_id(event.namespace));
            }
            if let Some((from, to)) = id.as_ref().zip(table_id(event.renamed_to)) {
                // The fields that are hidden in a collection must stay hidden under its new name.
                tables.masks().record_ancestor(from, &to);
            }
            if let Some(id) = id.as_ref().filter(|id| self.needs_event(id, event.time, tables))
                && let Err(error) = self.apply_event(id, &event, tables).await
            {
                fail_collection(tables, id, error).await?;
            }
            if let Some(target) = table_id(event.renamed_to).filter(|id| self.needs_event(id, event.time, tables)) {
                self.copy_again(tables, &target, "another collection was renamed to it").await?;
            }
        }
        if let Some(time) = segment.snapshot_time.or(newest) {
            // These events were logged after the snapshot's time, but the snapshot may already include their
            // transactions. Their documents are looked up too, so that the lake gets no partial transaction.
            for event in &segment.late_events {
                let event = Event::parse(event)?;
                if let Some((id, key)) = table_id(event.namespace).zip(event.key)
                    && self.needs_event(&id, time, tables)
                {
                    self.lookups.enqueue(&id, key, RowKind::Update)?;
                }
            }
            self.lookups.run(time, &self.connection, tables).await?;
        }
        Ok(newest)
    }

    /// Whether the collection is followed and its copy does not already include the changes at `time`. If the user
    /// has selected the collection but it is not followed yet, this sets `needs_listing`, so that inlet lists the
    /// server's collections again and copies the new ones.
    fn needs_event(&mut self, id: &TableId, time: ClusterTime, tables: &Tables<Self>) -> bool {
        let collection = tables.source_schema(id);
        if collection.is_none() && !self.needs_listing {
            self.needs_listing = catalog::is_selected(&self.connection, id) && !tables.is_set_aside(id);
        }
        collection.is_some_and(|collection| time > collection.copied_from)
    }

    async fn apply_event(&mut self, id: &TableId, event: &Event<'_>, tables: &mut Tables<Self>) -> Result<()> {
        let (kind, document) = match (event.operation, event.document, event.key) {
            ("insert" | "update" | "replace" | "delete", _, Some(key)) if self.needs_lookup(id, event) => {
                // An insert in a transaction may not be new to the lake. The document may have moved from another
                // shard. Or an earlier lookup may have found it, because a snapshot can include a transaction that is
                // logged later (see `sharded/rounds.rs`).
                let is_new = event.operation == "insert" && !event.is_in_transaction;
                return self.lookups.enqueue(id, key, if is_new { RowKind::Insert } else { RowKind::Update });
            }
            ("insert", Some(document), _) => (RowKind::Insert, document),
            ("update" | "replace", Some(document), Some(key)) if changes_lake_key(key, document)? => {
                self.lookups.cancel(id, key)?;
                write_document(&self.connection, tables, id, key, 0, RowKind::Delete).await?;
                (RowKind::Insert, document)
            }
            ("update" | "replace", Some(document), _) => (RowKind::Update, document),
            ("update", None, Some(key)) => return self.lookups.enqueue(id, key, RowKind::Update),
            ("delete", _, Some(key)) => (RowKind::Delete, key),
            ("drop" | "rename", ..) => {
                self.lookups.cancel_all(id);
                return tables.drop_table(id).await;
            }
            ("shardCollection", ..) => {
                self.sharded_collections.insert(id.clone());
                return Ok(());
            }
            ("reshardCollection", ..) => return self.copy_again(tables, id, "it was resharded or moved").await,
            (
                "create"
                | "createIndexes"
                | "dropIndexes"
                | "modify"
                | "refineCollectionShardKey"
                | "startIndexBuild"
                | "commitIndexBuild"
                | "abortIndexBuild",
                ..,
            ) => return Ok(()),
            (other, ..) => return self.copy_again(tables, id, &format!("its event `{other}` is not understood")).await,
        };
        self.lookups.cancel(id, document)?;
        write_document(&self.connection, tables, id, document, 0, kind).await
    }

    /// Whether the event only identifies a changed document, which must then be read from the server (see
    /// `lookups.rs`). On a sharded cluster, that applies to transactions and to sharded collections.
    fn needs_lookup(&self, id: &TableId, event: &Event) -> bool {
        self.connection.is_sharded && (event.is_in_transaction || self.sharded_collections.contains(id))
    }
}

/// Whether a replacement changes the document's key in the lake. The server treats some ids as equal that are different
/// keys in the lake, such as a Decimal128 and an integer of the same value.
fn changes_lake_key(old: &RawDocument, new: &RawDocument) -> Result<bool> {
    Ok(id_of(old)? != id_of(new)? && lake_key(old)? != lake_key(new)?)
}
