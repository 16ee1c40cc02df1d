//! The tables that a database source follows: their shapes, their plans, and the state of their copies.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::copy::{Chunks, Copy};
use super::{Log, Shape};
use crate::changelog::{Alteration, Change, Origin, SizeEstimate, TableId};
use crate::connector::masks::Masks;
use crate::connector::{Backoff, ChangeSender, Gauges, Start};
use crate::error::Result;
use crate::events::InternalEvent;
use crate::sources::mapping::{Outgrown, Plan, TypeMapping};
use crate::sources::rows::Rows;

pub struct Followed<S> {
    pub shape: Arc<S>,
    pub rows: Rows,
    /// The columns that the server must not be asked for.
    pub excluded: BTreeSet<String>,
    pub(super) plan: Plan,
}

pub struct Tables<L: Log> {
    pub(super) mapping: TypeMapping,
    pub(super) followed: BTreeMap<TableId, Followed<L::Shape>>,
    pub(super) copies: BTreeMap<TableId, Copy<L>>,
    pub(super) copies_changed: bool,
    /// The tables whose values have outgrown their types, and whose new copy is yet to start.
    pub(super) outgrown: BTreeSet<TableId>,
    pub(super) output: ChangeSender,
    pub gauges: Arc<Gauges>,
    pub backoff: Backoff,
    pub old_images: bool,
    generations: u64,
    /// Changes whenever a shape does.
    pub revision: u64,
    pub(super) calls: u32,
}

impl<L: Log> Tables<L> {
    pub(super) fn new(output: ChangeSender, start: &Start, mapping: TypeMapping) -> Self {
        Self {
            mapping,
            followed: BTreeMap::new(),
            copies: BTreeMap::new(),
            copies_changed: true,
            outgrown: BTreeSet::new(),
            output,
            gauges: start.gauges.clone(),
            backoff: start.backoff.clone(),
            old_images: start.old_images,
            generations: 0,
            revision: 0,
            calls: 0,
        }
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

    pub fn masks(&self) -> &Masks {
        self.output.masks()
    }

    /// The columns that would be excluded if the table took this shape.
    pub fn excluded_of(&self, id: &TableId, shape: &L::Shape) -> BTreeSet<String> {
        self.masks().would_exclude(id, &shape.schema(), shape.identity().as_ref())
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
        let awaits = |copy: &Copy<L>| copy.chunks == Chunks::Void || (copy.exact && copy.snapshot.is_none());
        self.is_waiting(id) || self.copies.get(id).is_some_and(awaits)
    }

    /// Whether its copy waits for the end of a pause. See [`Backoff`].
    pub fn is_waiting(&self, id: &TableId) -> bool {
        self.copies.get(id).is_some_and(|copy| copy.deferred.is_some())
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

    pub fn why_void(&self, id: &TableId) -> &'static str {
        self.copies.get(id).and_then(|copy| copy.retyped).unwrap_or("its copy was interrupted, and cannot be resumed")
    }

    fn restart(&mut self, id: &TableId, chunks: Chunks, exact: bool) {
        (self.generations, self.copies_changed) = (self.generations + 1, true);
        // A copy that has only waited was no attempt.
        let (restarts, failures) = match self.copies.get(id) {
            Some(copy) if copy.deferred.is_some() => (copy.restarts, copy.failures),
            Some(copy) => (copy.restarts + 1, 0),
            None => (0, 0),
        };
        self.copies.insert(id.clone(), Copy { restarts, failures, ..Copy::new(self.generations, chunks, exact) });
    }

    pub(super) fn follow(&mut self, id: &TableId, shape: Arc<L::Shape>, plan: Plan) {
        self.revision += 1;
        let mut rows = Rows::new(id, &plan.decoded);
        rows.old_images = self.old_images;
        if let Some(identity) = shape.identity() {
            self.masks().note_identity(id, identity);
        }
        let excluded = self.masks().excluded(id);
        self.followed.insert(id.clone(), Followed { shape, rows, excluded, plan });
    }

    /// Sends a followed table's new schema, which decides what is excluded of it.
    async fn send_schema(&mut self, id: &TableId, change: Change) -> Result<()> {
        self.output.change(id, change).await?;
        self.note_excluded(id);
        Ok(())
    }

    pub(super) fn note_excluded(&mut self, id: &TableId) {
        if let Some(table) = self.followed.get_mut(id) {
            table.excluded = self.output.masks().excluded(id);
        }
    }

    /// The plan for a table's next shape, with what the values so far have called for.
    fn next_plan(&self, id: &TableId, shape: &L::Shape, origins: &[Origin]) -> Plan {
        let plan = shape.plan(id, &self.mapping);
        match self.followed.get(id) {
            Some(table) => plan.after(&table.plan, origins),
            None => plan,
        }
    }

    /// Follows a table from here on, without the rows that it has. Its shape must be true of all the log to come.
    pub async fn follow_uncopied(&mut self, id: &TableId, shape: L::Shape) -> Result<()> {
        InternalEvent::CopySkipped { table: id.to_string() }.emit();
        let plan = shape.plan(id, &self.mapping);
        let schema = plan.schema.clone();
        self.follow(id, Arc::new(shape), plan);
        self.send_schema(id, Change::Schema(schema)).await
    }

    /// Starts a table's copy, or starts it over. From now on the source must pass over the log before the copy's start.
    pub async fn copy(&mut self, id: &TableId, shape: L::Shape, size: SizeEstimate, reason: &str) -> Result<()> {
        let (is_polled, must_wait) = (shape.is_polled(), self.backoff.defers(id));
        let table = id.to_string();
        match self.shape(id) {
            _ if must_wait && self.is_waiting(id) => {}
            _ if must_wait => InternalEvent::RecopyDeferred { table, reason: reason.into() }.emit(),
            Some(known) => {
                let routine = is_polled && known.is_polled();
                InternalEvent::RecopyStarted { table, reason: reason.into(), routine }.emit();
            }
            None => InternalEvent::CopyStarted { table }.emit(),
        }
        let mut origins = shape.origins(self.shape(id).map_or(&shape, AsRef::as_ref));
        let plan = self.next_plan(id, &shape, &origins).for_new_copy();
        let schema = plan.schema.clone();
        origins.extend(schema.columns.get(origins.len()).map(|unfit| Origin::Column(unfit.name.clone())));
        self.follow(id, Arc::new(shape), plan);
        self.outgrown.remove(id);
        self.restart(id, Chunks::After(None), is_polled || schema.key.is_empty());
        match self.copies.get_mut(id).filter(|_| must_wait) {
            Some(copy) => copy.deferred = Some(reason.to_owned()),
            None => self.backoff.note_start(id),
        }
        self.send_schema(id, Change::CopyStarted { alteration: Alteration { schema, origins }, size }).await
    }

    /// Whether origins that are true of the decoded columns also are of the lake's.
    pub fn can_reshape(&self, id: &TableId, shape: &L::Shape, origins: &[Origin]) -> bool {
        let plan = self.next_plan(id, shape, origins);
        self.followed.get(id).is_some_and(|table| plan.origins(&table.plan, origins).is_some())
    }

    pub fn keeps_columns(&self, id: &TableId, shape: &L::Shape) -> bool {
        let plan = self.next_plan(id, shape, &Origin::by_name(&shape.schema(), |_| true));
        self.followed.get(id).is_some_and(|table| table.plan.maps_like(&plan))
    }

    /// Takes a new shape, which `can_reshape` has allowed. While the table is being copied, it must keep its columns.
    pub async fn reshape(&mut self, id: &TableId, shape: L::Shape, origins: Vec<Origin>) -> Result<()> {
        let is_unchanged = origins == Origin::by_name(&shape.schema(), |_| true) && self.keeps_columns(id, &shape);
        if !is_unchanged {
            // The plan can still learn from these rows.
            self.send_rows(id).await?;
        }
        let plan = self.next_plan(id, &shape, &origins);
        let Some(table) = self.followed.get_mut(id) else { return Ok(()) };
        if is_unchanged {
            table.shape = Arc::new(shape);
            self.revision += 1;
            return Ok(());
        } else if self.outgrown.contains(id) {
            self.follow(id, Arc::new(shape), plan);
            return Ok(());
        }
        let Some(origins) = plan.origins(&table.plan, &origins) else {
            self.follow(id, Arc::new(shape), plan);
            self.outgrow(id, Outgrown::because("a column's lake type does not hold what its old rows have"));
            return Ok(());
        };
        tracing::info!("the columns of {id} have changed");
        let schema = plan.schema.clone();
        self.follow(id, Arc::new(shape), plan);
        self.send_schema(id, Change::Alter(Alteration { schema, origins })).await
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
        self.output.change(id, change).await
    }

    /// Has the lake keep its present rows, which a restored source lacks. It must come before any copy or drop.
    pub async fn note_lost_position(&self) -> Result<()> {
        self.output.position_lost().await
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
        self.outgrown.remove(id);
        self.mapping.forget(id);
        self.backoff.forget(id);
        self.revision += 1;
        self.copies_changed |= self.copies.remove(id).is_some();
        self.output.change(id, last_change).await
    }
}
