//! Reads the change stream as a log, and keeps the list of followed collections up to date.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;

use super::catalog::{self, CollectionUuids};
use super::collection::{Collection, initial_columns};
use super::connection::Connection;
use super::event_count::EventCount;
use super::lookups::Lookups;
use super::stream::{ResumePoint, Segment, Stream, StreamError, lacks_event_at};
use super::time::ClusterTime;
use super::{copy, projection};
use crate::changelog::{Position, TableId};
use crate::connector::masks::Masks;
use crate::connector::{ChangeSender, LagTracker, SourceContext};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::sources::database::{
    CopyFn, LogReader, NEW_SERVER_REASON, OTHER_SERVER_HELP, SERVER_RESTORED_REASON, Tables, saved_log_state,
};
use crate::sources::documents::ID_FIELD;
use crate::sources::mapping::TypeMapping;

pub struct MongoLog {
    pub(super) connection: Connection,
    pub(super) lookups: Lookups,
    /// Whether there may be selected collections that are not followed.
    pub(super) needs_listing: bool,
    /// The collections in which several documents may have the same `_id`.
    pub(super) sharded_collections: BTreeSet<TableId>,
    pub(super) event_count: EventCount,
    masks: Masks,
    stream: Stream,
    pending_segment: Option<Result<Segment, String>>,
    resume_point: ResumePoint,
    /// All events up to this time have been applied.
    reached: ClusterTime,
    in_transaction: bool,
    /// The cluster time and the collections at the start of this run. Cleared once the stream has reached that time.
    startup_listing: Option<(ClusterTime, CollectionUuids)>,
    /// Whether truncates reach the sink. If not, a collection that is created again keeps its earlier columns.
    follows_removals: bool,
    env: Environment,
}

fn wrong_deployment_error() -> Error {
    Error::setup("this pipeline was started on another MongoDB deployment: this one has none of its collections")
        .help(OTHER_SERVER_HELP)
}

impl MongoLog {
    pub async fn open(
        connection: Connection,
        start: &SourceContext,
        output: ChangeSender,
    ) -> Result<(Self, Tables<Self>)> {
        let listing = catalog::list(&connection).await?;
        let now = connection.cluster_time().await?;
        let resume_point =
            start.resume_state.as_ref().map(saved_log_state).transpose()?.unwrap_or(ResumePoint::at(now));
        let mut tables = Tables::open(output, start, TypeMapping::default()).await?;
        for id in tables.ids().iter().filter(|id| !catalog::is_selected(&connection, id)) {
            tables.release_table(id).await?;
        }
        let mut log = Self {
            lookups: Lookups::default(),
            needs_listing: true,
            sharded_collections: BTreeSet::new(),
            event_count: EventCount::starting_at(&resume_point),
            masks: start.masks.clone(),
            stream: Stream::open(
                &connection,
                resume_point.clone(),
                projection::for_change_events(&tables.ids(), &start.masks),
            ),
            pending_segment: None,
            reached: resume_point.time.previous(),
            resume_point,
            in_transaction: false,
            startup_listing: Some((now, listing)),
            follows_removals: start.forwards_truncates,
            env: start.env.clone(),
            connection,
        };
        if start.is_new_server || (start.accepts_new_server && log.all_collections_replaced(&tables)) {
            log.startup_listing = None;
            log.reset_and_copy_all(&mut tables, NEW_SERVER_REASON).await?;
        } else if log.was_server_restored(now).await? {
            log.reset_and_copy_all(&mut tables, SERVER_RESTORED_REASON).await?;
        } else if log.all_collections_replaced(&tables) {
            // No checkpoint may be taken until the stream has shown whether the collections were all dropped.
            log.lookups.consistent_from = now;
        }
        for id in tables.ids() {
            log.refresh_sharding(&tables, &id).await;
            if tables
                .source_schema(&id)
                .is_some_and(|collection| collection.whole_documents != log.connection.config.whole_documents)
            {
                log.copy_again(&mut tables, &id, "the option `documents` has changed").await?;
            }
        }
        Ok((log, tables))
    }

    /// Logs the patterns of a collection's excluded fields. An excluded field never becomes a column, so this message
    /// is the only sign that a collection has inherited an exclusion rule.
    fn log_excluded_fields(&self, id: &TableId) {
        let names = Vec::from_iter(self.masks.excluded_patterns(id).iter().map(ToString::to_string));
        if !names.is_empty() {
            tracing::info!("these fields of {id} are left out: {}", names.join(", "));
        }
    }

    /// Reopens the stream if its projection has to change, for example because a new collection is followed.
    fn update_projection(&mut self, tables: &Tables<Self>) {
        let full_document = projection::for_change_events(&tables.ids(), &self.masks);
        if full_document != self.stream.full_document {
            self.stream = Stream::open(&self.connection, self.resume_point.clone(), full_document);
        }
    }

    /// Updates the lag after a segment, which is a batch of change events. `newest` is the time of its last event.
    fn update_lag(&self, segment: &Segment, newest: Option<ClusterTime>, lag: &LagTracker) {
        let (now, first) = (self.env.now(), segment.events.first());
        if let Some(oldest) = first.and_then(|event| event.get_timestamp("clusterTime").ok()) {
            lag.note_commit(ClusterTime::from(oldest).millis(), now);
        }
        match newest {
            Some(newest) => lag.note_commit(newest.millis(), now),
            None if segment.ends_in_transaction => {}
            // The stream has advanced without events, so the server is skipping those of other databases. It may still
            // be far behind the present.
            None if segment.complete_up_to > self.reached => {
                lag.set_read_up_to(segment.complete_up_to.millis().min(now));
            }
            None => lag.set_read_up_to(now),
        }
    }

    async fn refresh_sharding(&mut self, tables: &Tables<Self>, id: &TableId) {
        // A collection has `ordinals` once two shards have had a document with the same `_id`.
        let has_repeated_ids = tables.source_schema(id).is_some_and(|collection| collection.ordinals.is_some());
        match has_repeated_ids || catalog::may_be_sharded(&self.connection, id).await {
            true => self.sharded_collections.insert(id.clone()),
            false => self.sharded_collections.remove(id),
        };
    }

    async fn was_server_restored(&self, now: ClusterTime) -> Result<bool> {
        match self.resume_point.last_event_time {
            _ if self.resume_point.time.previous() > now => Ok(true),
            Some(last_event) => lacks_event_at(&self.connection, last_event).await,
            None => Ok(false),
        }
    }

    /// Returns the followed collections that were missing, or had a different UUID, when this run began.
    fn replaced_collections(&self, tables: &Tables<Self>) -> Vec<TableId> {
        let Some((began, listing)) = &self.startup_listing else { return Vec::new() };
        let is_replaced = |id: &TableId| {
            tables
                .source_schema(id)
                .is_some_and(|known| known.copied_from < *began && listing.get(id) != Some(&known.uuid))
        };
        tables.ids().into_iter().filter(is_replaced).collect()
    }

    fn all_collections_replaced(&self, tables: &Tables<Self>) -> bool {
        let replaced_collections = self.replaced_collections(tables).len();
        replaced_collections > 0 && replaced_collections == tables.ids().len()
    }

    async fn reset_and_copy_all(&mut self, tables: &mut Tables<Self>, reason: &str) -> Result<()> {
        if self.all_collections_replaced(tables) {
            return Err(wrong_deployment_error());
        }
        tables.note_lost_position().await?;
        let now = self.connection.cluster_time().await?;
        (self.resume_point, self.reached, self.in_transaction, self.needs_listing) =
            (ResumePoint::at(now), now.previous(), false, true);
        self.event_count = EventCount::starting_at(&self.resume_point);
        self.stream = Stream::open(&self.connection, self.resume_point.clone(), self.stream.full_document.clone());
        for id in tables.ids() {
            self.copy_again(tables, &id, reason).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl LogReader for MongoLog {
    type LogPosition = ClusterTime;
    type SourceSchema = Collection;
    /// Snapshots are only needed for tables without a key, and every collection has a key.
    type Snapshot = ();

    async fn receive(&mut self) -> Result<()> {
        self.pending_segment = Some(match self.stream.segments.recv().await {
            Some(Ok(segment)) => Ok(segment),
            Some(Err(StreamError::PositionLost(reason))) => Err(reason),
            Some(Err(StreamError::Other(error))) => return Err(error),
            None => return Err(Error::internal("the change stream has ended")),
        });
        Ok(())
    }

    async fn decode(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        let segment = match self.pending_segment.take() {
            Some(Ok(segment)) => segment,
            Some(Err(reason)) => return self.reset_and_copy_all(tables, &reason).await,
            None => return Ok(()),
        };
        let newest = self.apply_segment(&segment, tables).await?;
        self.update_lag(&segment, newest, &tables.metrics.lag);
        let last_event = newest.or(self.resume_point.last_event_time);
        (self.resume_point, self.in_transaction) = (segment.end, segment.ends_in_transaction);
        self.resume_point.last_event_time = last_event;
        self.reached = self.reached.max(segment.complete_up_to);
        Ok(())
    }

    fn in_transaction(&self) -> bool {
        self.in_transaction || self.reached < self.lookups.consistent_from
    }

    fn decoded_position(&self) -> &ClusterTime {
        &self.reached
    }

    async fn end_position(&mut self) -> Result<ClusterTime> {
        self.connection.cluster_time().await
    }

    async fn reconcile_tables(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        if self.startup_listing.as_ref().is_some_and(|(began, _)| self.reached >= *began) {
            if self.all_collections_replaced(tables) {
                return Err(wrong_deployment_error());
            }
            let replaced_collections = self.replaced_collections(tables);
            if !replaced_collections.is_empty() {
                tables.note_lost_position().await?;
            }
            for id in replaced_collections {
                self.copy_again(tables, &id, "it is another collection now, and the oplog does not say how").await?;
            }
            self.startup_listing = None;
        }
        for id in std::mem::take(&mut self.lookups.missing_collections) {
            self.reconcile_table(&id, tables).await?;
        }
        if std::mem::take(&mut self.needs_listing) {
            let listing = catalog::list_all(&self.connection).await?;
            for id in listing.collections.into_keys().chain(listing.time_series) {
                if tables.source_schema(&id).is_none() && !tables.is_set_aside(&id) {
                    self.copy_again(tables, &id, "it is new").await?;
                }
            }
        }
        self.update_projection(tables);
        Ok(())
    }

    async fn reconcile_table(&mut self, id: &TableId, tables: &mut Tables<Self>) -> Result<()> {
        match catalog::uuid_of(&self.connection, id).await?.as_ref()
            == tables.source_schema(id).map(|collection| &collection.uuid)
        {
            true => Ok(()),
            false => self.copy_again(tables, id, "it was replaced while it was being read").await,
        }
    }

    async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()> {
        // Read the time before the UUID, so that the stream reports everything that happens to the collection
        // afterwards.
        let copied_from = self.connection.cluster_time().await?;
        let mut listing = catalog::list_one(&self.connection, id).await?;
        if listing.time_series.contains(id) {
            return tables.skip_table(id, catalog::TIME_SERIES_REASON).await;
        }
        let Some(uuid) = listing.collections.remove(id) else {
            return if tables.source_schema(id).is_some() { tables.drop_table(id).await } else { Ok(()) };
        };
        let whole_documents = self.connection.config.whole_documents;
        let kept = tables
            .source_schema(id)
            .filter(|old| old.whole_documents == whole_documents && (old.uuid == uuid || !self.follows_removals));
        let columns = kept.map_or_else(|| initial_columns(whole_documents), |old| old.columns.clone());
        let ordinals = kept.and_then(|old| old.ordinals.clone());
        let size = catalog::estimate_size(&self.connection, id).await;
        tables
            .start_copy(id, Collection { uuid, copied_from, whole_documents, columns, ordinals }, size, reason)
            .await?;
        self.log_excluded_fields(id);
        self.lookups.cancel_all(id);
        self.refresh_sharding(tables, id).await;
        Ok(())
    }

    async fn retry_tables(&mut self, tables: &mut Tables<Self>, ids: &[TableId]) -> Result<()> {
        for id in ids {
            if !catalog::is_selected(&self.connection, id) {
                tables.release_table(id).await?;
                continue;
            }
            self.copy_again(tables, id, "it was set aside").await?;
            if tables.get(id).is_none() && !tables.is_set_aside(id) {
                tables.drop_table(id).await?;
            }
        }
        Ok(())
    }

    async fn wait_until_all_is_visible(&mut self) -> Result<()> {
        Ok(())
    }

    fn copy(&self, collection: Arc<Collection>) -> CopyFn<Self> {
        let connection = self.connection.clone();
        Box::new(move |job| copy::copy(connection.clone(), collection.clone(), job).boxed())
    }

    fn position(&self) -> Position {
        Position(self.resume_point.time.to_string())
    }

    fn log_state(&self) -> serde_json::Value {
        match self.masks.hides(None, ID_FIELD) {
            true => serde_json::json!(self.resume_point.without_token(&self.event_count)),
            false => serde_json::json!(self.resume_point),
        }
    }

    async fn close(self) -> Result<()> {
        drop(self.stream);
        // Ends the cursor and the sessions, which would otherwise linger on the server.
        self.connection.client.shutdown().await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_checkpoint_of_version_1_opens() {
        let (tables, resume) = crate::sources::database::restore_stored::<MongoLog, ResumePoint>("1/mongodb.json");
        let id = TableId::new("store0", "drift");
        assert!(tables.copies.is_copying(&id) && tables.source_schema(&id).unwrap().columns.plain_ids.is_some());
        assert_eq!(resume.time.to_string(), "Timestamp(1798224551, 30)");
    }
}
