//! The tables that a database source follows: their shapes, their unsent rows, and the state of their copies.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Bound, Log, Shape};
use crate::changelog::{Alteration, Change, Origin, SizeEstimate, SourceState, TableId, TableSchema};
use crate::error::{Error, Result};
use crate::sources::link::Outlet;
use crate::sources::rows::Rows;
use crate::sources::{Gauges, Start};
use crate::units::MIB;

/// The most that the unsent rows of all tables may take, looked at every so many rows.
const UNSENT_BYTES: usize = 8 * MIB;
const ROWS_BETWEEN_LOOKS: u32 = 64;

pub struct Followed<S> {
    pub shape: Arc<S>,
    pub rows: Rows,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Chunks {
    /// The rows up to this key are copied, or none are.
    After(Option<Bound>),
    Done,
    /// It has to be started over.
    Void,
}

pub(super) struct Copy<L: Log> {
    /// Tells this copy's messages from those of one that it has replaced.
    pub generation: u64,
    pub chunks: Chunks,
    /// Where in the log the table may be published.
    pub handover: Option<L::Mark>,
    /// How often its job has failed since the last whole chunk.
    pub failures: u32,
    pub restarts: u32,
    /// Whether it is read in one snapshot.
    pub exact: bool,
    pub snapshot: Option<L::Snapshot>,
    /// Whether a cascade has reached it. Its chunks are yet to undergo that, and no checkpoint holds it.
    cascaded: bool,
    /// Whether the log has brought it a row with absent values.
    has_partial_rows: bool,
}

impl<L: Log> Copy<L> {
    fn new(generation: u64, chunks: Chunks, exact: bool) -> Self {
        Self {
            generation,
            chunks,
            handover: None,
            failures: 0,
            restarts: 0,
            exact,
            snapshot: None,
            cascaded: false,
            has_partial_rows: false,
        }
    }

    fn saved(&self) -> Chunks {
        if self.exact || (self.cascaded && self.chunks != Chunks::Done) { Chunks::Void } else { self.chunks.clone() }
    }
}

pub struct Tables<L: Log> {
    followed: BTreeMap<TableId, Followed<L::Shape>>,
    pub(super) copies: BTreeMap<TableId, Copy<L>>,
    pub(super) copies_changed: bool,
    pub(super) outlet: Outlet,
    pub gauges: Arc<Gauges>,
    old_images: bool,
    generations: u64,
    /// Changes whenever a shape does.
    pub revision: u64,
    calls: u32,
}

#[derive(Serialize, Deserialize)]
struct Saved<S> {
    memo: serde_json::Value,
    tables: Vec<SavedTable<S>>,
}

#[derive(Serialize, Deserialize)]
struct SavedTable<S> {
    #[serde(flatten)]
    id: TableId,
    shape: Arc<S>,
    copy: Option<Chunks>,
}

/// What [`Log::memo`] returned at the barrier that this state is from.
pub fn saved_memo<T: DeserializeOwned>(state: &SourceState) -> Result<T> {
    T::deserialize(&state.details["memo"]).map_err(Error::internal)
}

impl<L: Log> Tables<L> {
    pub fn new(outlet: Outlet, start: &Start) -> Result<Self> {
        let (gauges, old_images, resume) = (start.gauges.clone(), start.old_images, start.resume.as_ref());
        let (followed, copies) = Default::default();
        let mut tables = Self {
            followed,
            copies,
            copies_changed: true,
            outlet,
            gauges,
            old_images,
            generations: 0,
            revision: 0,
            calls: 0,
        };
        let saved = resume.map(|state| Saved::deserialize(&state.details)).transpose().map_err(Error::internal)?;
        for SavedTable { id, shape, copy } in saved.map_or_else(Vec::new, |saved| saved.tables) {
            tables.follow(&id, shape);
            tables.copies.extend(copy.map(|chunks| (id, Copy::new(0, chunks, false))));
        }
        Ok(tables)
    }

    pub(super) fn state(&self, log: &L) -> Result<SourceState> {
        let tables = self.followed.iter().map(|(id, table)| SavedTable {
            id: id.clone(),
            shape: table.shape.clone(),
            copy: self.copies.get(id).map(Copy::saved),
        });
        let details = serde_json::to_value(Saved { memo: log.memo(), tables: tables.collect() });
        Ok(SourceState { position: log.position(), details: details.map_err(Error::internal)? })
    }

    pub fn ids(&self) -> Vec<TableId> {
        self.followed.keys().cloned().collect()
    }

    pub fn shape(&self, id: &TableId) -> Option<&Arc<L::Shape>> {
        self.followed.get(id).map(|table| &table.shape)
    }

    pub fn get(&self, id: &TableId) -> Option<&Followed<L::Shape>> {
        self.followed.get(id)
    }

    pub fn get_mut(&mut self, id: &TableId) -> Option<&mut Followed<L::Shape>> {
        self.followed.get_mut(id)
    }

    pub fn is_copying(&self, id: &TableId) -> bool {
        self.copies.contains_key(id)
    }

    /// Whether copied rows are still to come.
    pub fn awaits_rows(&self, id: &TableId) -> bool {
        self.copies.get(id).is_some_and(|copy| copy.chunks != Chunks::Done)
    }

    /// Whether its copy will start later than all of the log that is being read.
    pub fn awaits_start(&self, id: &TableId) -> bool {
        self.copies.get(id).is_some_and(|copy| copy.chunks == Chunks::Void || (copy.exact && copy.snapshot.is_none()))
    }

    pub fn snapshot(&self, id: &TableId) -> Option<&L::Snapshot> {
        self.copies.get(id)?.snapshot.as_ref()
    }

    /// Whether a changed row with absent values has to be read from the source, because the copy may lack it. A row
    /// that moves can be missed under both of its keys. The handover then waits for the log to pass that reading.
    pub fn must_read_again(&mut self, id: &TableId, key_changed: bool) -> bool {
        let Some(copy) = self.copies.get_mut(id).filter(|copy| key_changed || copy.chunks != Chunks::Done) else {
            return false;
        };
        self.copies_changed |= copy.handover.take().is_some();
        true
    }

    /// The table's copy then starts over if the process ends before its last chunk.
    pub fn note_cascade(&mut self, id: &TableId) {
        self.copies.get_mut(id).into_iter().for_each(|copy| copy.cascaded = true);
    }

    /// A copy can take partial rows or cascades, but not both: a cascade may delete a row that was read ahead of the
    /// log, and only a whole row brings that back. Returns false if it has had a cascade.
    pub fn note_partial_row(&mut self, id: &TableId) -> bool {
        self.copies.get_mut(id).is_none_or(|copy| {
            copy.has_partial_rows = true;
            !copy.cascaded
        })
    }

    pub fn has_partial_rows(&self, id: &TableId) -> bool {
        self.copies.get(id).is_some_and(|copy| copy.has_partial_rows)
    }

    /// Stops following a table until `copy` is called for it. Returns false if it is not followed at all.
    pub fn void_copy(&mut self, id: &TableId) -> bool {
        if self.followed.contains_key(id) {
            self.restart(id, Chunks::Void, false);
        }
        self.followed.contains_key(id)
    }

    pub fn void_copies(&self) -> Vec<TableId> {
        self.copies.iter().filter(|(_, copy)| copy.chunks == Chunks::Void).map(|(id, _)| id.clone()).collect()
    }

    fn restart(&mut self, id: &TableId, chunks: Chunks, exact: bool) {
        (self.generations, self.copies_changed) = (self.generations + 1, true);
        let restarts = self.copies.get(id).map_or(0, |copy| copy.restarts + 1);
        self.copies.insert(id.clone(), Copy { restarts, ..Copy::new(self.generations, chunks, exact) });
    }

    fn follow(&mut self, id: &TableId, shape: Arc<L::Shape>) -> Arc<TableSchema> {
        self.revision += 1;
        let schema = Arc::new(shape.schema());
        let mut rows = Rows::new(id, &schema, &self.gauges);
        rows.old_images = self.old_images;
        self.followed.insert(id.clone(), Followed { shape, rows });
        schema
    }

    /// Starts a table's copy, or starts it over. From now on the source must pass over the log before the copy's start.
    pub async fn copy(&mut self, id: &TableId, shape: L::Shape, size: SizeEstimate, reason: &str) -> Result<()> {
        match self.followed.contains_key(id) {
            true => tracing::warn!("copying {id} again: {reason}"),
            false => tracing::info!("copying {id}"),
        }
        let origins = shape.origins(self.shape(id).map_or(&shape, AsRef::as_ref));
        let schema = self.follow(id, Arc::new(shape));
        self.restart(id, Chunks::After(None), schema.key.is_empty());
        self.outlet.change(id, Change::CopyStarted { alteration: Alteration { schema, origins }, size }).await
    }

    /// Takes a new shape. While the table is being copied, its columns must stay as they are.
    pub async fn reshape(&mut self, id: &TableId, shape: L::Shape, origins: Vec<Origin>) -> Result<()> {
        let same = |schema: &TableSchema| *schema == shape.schema() && origins == Origin::by_name(schema, |_| true);
        if let Some(table) = self.followed.get_mut(id).filter(|table| same(&table.rows.schema)) {
            (table.shape, self.revision) = (Arc::new(shape), self.revision + 1);
            return Ok(());
        }
        tracing::info!("the columns of {id} have changed");
        self.send_rows(id).await?;
        let schema = self.follow(id, Arc::new(shape));
        self.outlet.change(id, Change::Alter(Alteration { schema, origins })).await
    }

    /// Takes a shape that holds all that the old one did. A copy goes on in it, from the end of its last chunk.
    pub async fn grow(&mut self, id: &TableId, shape: L::Shape) -> Result<()> {
        let origins = shape.origins(self.shape(id).map_or(&shape, AsRef::as_ref));
        self.renew_job(id);
        self.reshape(id, shape, origins).await
    }

    /// Has a copy's job replaced by another, which carries on from its last chunk.
    pub(super) fn renew_job(&mut self, id: &TableId) {
        if let Some(copy) = self.copies.get_mut(id) {
            self.generations += 1;
            (copy.generation, self.copies_changed) = (self.generations, true);
        }
    }

    /// Sends a change, after the table's rows so far.
    pub async fn send(&mut self, id: &TableId, change: Change) -> Result<()> {
        self.send_rows(id).await?;
        self.announce(id, change).await
    }

    /// Sends a change that may overtake the table's rows.
    pub async fn announce(&self, id: &TableId, change: Change) -> Result<()> {
        self.outlet.change(id, change).await
    }

    pub async fn drop_table(&mut self, id: &TableId) -> Result<()> {
        tracing::info!("{id} is gone from the source");
        self.forget(id, Change::Drop).await
    }

    pub async fn release(&mut self, id: &TableId) -> Result<()> {
        tracing::warn!("{id} is no longer selected; its lake table stays as it is");
        self.forget(id, Change::Release).await
    }

    async fn forget(&mut self, id: &TableId, last_change: Change) -> Result<()> {
        self.send_rows(id).await?;
        self.followed.remove(id);
        self.revision += 1;
        self.copies_changed |= self.copies.remove(id).is_some();
        self.outlet.change(id, last_change).await
    }

    /// To be called after adding to a table's rows.
    pub async fn send_if_due(&mut self, id: &TableId) -> Result<()> {
        if self.followed.get(id).is_some_and(|table| table.rows.builder.is_full()) {
            self.send_rows(id).await?;
        }
        self.calls = (self.calls + 1) % ROWS_BETWEEN_LOOKS;
        if self.calls == 0
            && self.followed.values().map(|table| table.rows.builder.bytes()).sum::<usize>() > UNSENT_BYTES
        {
            self.send_all_rows().await?;
        }
        Ok(())
    }

    pub(super) async fn send_all_rows(&mut self) -> Result<()> {
        for id in self.ids() {
            self.send_rows(&id).await?;
        }
        Ok(())
    }

    pub async fn send_rows(&mut self, id: &TableId) -> Result<()> {
        self.outlet.rows(id, self.followed.get_mut(id).map(|table| &mut table.rows.builder)).await
    }
}
