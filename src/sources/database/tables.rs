//! The tables that a database source follows, and the operations on them: copy, alter, set aside, drop and
//! release.
//!
//! Each operation updates what the source knows of the table, and notifies the pipeline. [`super::sending`] sends the
//! rows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::backlog::Backlog;
use super::copies::{ChunkProgress, Copies};
use super::saved_state::{SavedDatabaseState, SavedTable};
use super::{FollowedTable, LogReader, SourceSchema};
use crate::changelog::{
    Alteration, CascadingForeignKey, Change, ColumnOrigin, SavedState, SizeEstimate, SourceState, TableId,
};
use crate::connector::masks::Masks;
use crate::connector::{Backoff, ChangeSender, SetAside, SourceContext, SourceMetrics, WholeRowsRequest};
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::sources::dead_letters::DeadLetters;
use crate::sources::mapping::{MappingPlan, TypeAdjustments, TypeMapping, TypesOutgrown};
use crate::sources::rows::RowBuffer;

pub struct Tables<L: LogReader> {
    pub(super) mapping: TypeMapping,
    pub(super) followed: BTreeMap<TableId, FollowedTable<L::SourceSchema>>,
    /// The tables that are left alone until the pipeline asks to try them again. They are not among the `followed`.
    pub(super) set_aside: BTreeMap<TableId, SetAside>,
    pub copies: Copies<L>,
    pub(super) output: ChangeSender,
    pub(super) dead_letters: DeadLetters,
    pub metrics: Arc<SourceMetrics>,
    pub backoff: Backoff,
    /// Whether an update must include the old row, and a delete the whole row.
    pub needs_old_images: bool,
    pub whole_rows: WholeRowsRequest,
    /// Whether the sink can use the rows that it already has, in place of a copy of a whole table.
    pub(super) can_reuse_rows: bool,
    /// Whether the logged changes of one table can be taken back during its copy. A stream has sent them or lost them, a
    /// route may have mixed them with another table's, and a check or a transform may have acted on them.
    pub(super) can_resume_snapshot_copies: bool,
    /// Changes whenever the schema of any table changes, so that a source knows when to rebuild its decoders.
    pub schema_revision: u64,
    /// How many rows were added since the size of all unsent rows was last measured.
    pub(super) rows_since_measuring: u32,
    /// Whether this is the pipeline's first run, and no barrier has been sent yet. During that time, a column rule that
    /// a table cannot satisfy counts as a mistake in the user's command. It stops the run instead of failing only that
    /// table.
    pub(super) is_first_start: bool,
}

impl<L: LogReader> Tables<L> {
    /// Restores the tables from the checkpoint that the source resumes from, if any, and announces them to the
    /// pipeline.
    pub async fn open(output: ChangeSender, start: &SourceContext, mapping: TypeMapping) -> Result<Self> {
        let mut tables = Self {
            mapping,
            followed: BTreeMap::new(),
            set_aside: start.set_aside.clone(),
            copies: Copies::new(start.memory),
            output,
            dead_letters: DeadLetters::new(&start.pipeline),
            metrics: start.metrics.clone(),
            backoff: start.backoff.clone(),
            needs_old_images: start.needs_old_images,
            whole_rows: start.whole_rows.clone(),
            can_reuse_rows: start.can_reuse_rows,
            can_resume_snapshot_copies: start.rows_reach_lake_unchanged,
            schema_revision: 0,
            rows_since_measuring: 0,
            is_first_start: start.resume_state.is_none(),
        };
        let Some(state) = &start.resume_state else { return Ok(tables) };
        let saved: SavedDatabaseState<L::SourceSchema> = state.details.read()?;
        tables.mapping = tables.mapping.with_saved_state(&saved.mapping);
        for table in saved.tables {
            if tables.is_set_aside(&table.id) || tables.masks().is_withheld(&table.id) {
                continue;
            }
            let before = table.plan(&saved.mapping);
            let SavedTable { id, source_schema, copy, snapshot_progress, .. } = table;
            let same_columns = ColumnOrigin::by_name(&before.decoded_schema, |_| true);
            let plan = source_schema.plan(&id, &tables.mapping).inherit_adjustments(&before, &same_columns);
            if !plan.has_same_mapping(&before) {
                tables.copies.restart(&id, ChunkProgress::NeedsCopy, false).retype_reason =
                    Some("its types are mapped differently now");
            } else if let Some(progress) = snapshot_progress.filter(|_| tables.can_resume_snapshot_copies) {
                tables.copies.resume_in_new_snapshot(&id, progress);
            } else if let Some(chunks) = copy {
                tables.copies.resume(&id, chunks);
            }
            tables.set_schema(&id, source_schema, plan);
            tables.output.send_resumed(&id, before.lake_schema.clone()).await?;
            tables.refresh_excluded_columns(&id);
        }
        Ok(tables)
    }

    /// What a checkpoint at the log's present position stores.
    pub(super) fn checkpoint_state(&self, log: &L) -> Result<SourceState> {
        let tables = self.followed.iter().map(|(id, table)| SavedTable {
            id: id.clone(),
            source_schema: table.source_schema.clone(),
            copy: self.copies.by_table.get(id).map(|copy| copy.progress_to_save(self.masks().hides_key(id))),
            snapshot_progress: self.copies.by_table.get(id).and_then(|copy| copy.snapshot_progress.clone()),
            learned: Some(table.plan.adjustments()).filter(|learned| *learned != TypeAdjustments::default()),
        });
        let saved =
            SavedDatabaseState { log_state: log.log_state(), tables: tables.collect(), mapping: self.mapping.clone() };
        Ok(SourceState { position: log.position(), details: SavedState::from_value(&saved)? })
    }

    pub fn ids(&self) -> Vec<TableId> {
        self.followed.keys().cloned().collect()
    }

    /// The followed tables, and those that are set aside.
    pub fn known_ids(&self) -> Vec<TableId> {
        self.followed.keys().chain(self.set_aside.keys()).cloned().collect()
    }

    /// `None` if the table is not followed.
    pub fn source_schema(&self, id: &TableId) -> Option<&Arc<L::SourceSchema>> {
        self.followed.get(id).map(|table| &table.source_schema)
    }

    pub fn get(&self, id: &TableId) -> Option<&FollowedTable<L::SourceSchema>> {
        self.followed.get(id)
    }

    pub fn get_mut(&mut self, id: &TableId) -> Option<&mut FollowedTable<L::SourceSchema>> {
        self.followed.get_mut(id)
    }

    pub fn masks(&self) -> &Masks {
        self.output.masks()
    }

    /// The columns that would be excluded if the table took this schema.
    pub fn predict_excluded_columns(&self, id: &TableId, new: &L::SourceSchema) -> BTreeSet<String> {
        self.masks().would_exclude(id, &new.schema(), new.identity().as_ref())
    }

    /// Whether the lake can match a foreign key's columns as the source does.
    pub fn can_match_foreign_key(&self, reference: &CascadingForeignKey) -> bool {
        let tables = self.get(&reference.child).zip(self.get(&reference.parent));
        tables.is_some_and(|(child, parent)| child.can_match_foreign_key(parent, reference))
    }

    /// Skips the table's changes until [`Self::start_copy`] is called for it. Returns false if the table is not
    /// followed.
    pub fn mark_needs_copy(&mut self, id: &TableId) -> bool {
        let is_followed = self.followed.contains_key(id);
        if is_followed {
            self.copies.restart(id, ChunkProgress::NeedsCopy, false);
        }
        is_followed
    }

    /// Follows a table from here on, without copying its existing rows. The schema must be valid for all of the log
    /// that is still to be read.
    pub async fn follow_without_copy(&mut self, id: &TableId, source_schema: L::SourceSchema) -> Result<()> {
        if self.is_set_aside(id) {
            return Ok(());
        }
        InternalEvent::CopySkipped { table: id.to_string() }.emit();
        let plan = source_schema.plan(id, &self.mapping);
        let schema = plan.lake_schema.clone();
        self.set_schema(id, Arc::new(source_schema), plan);
        self.send_schema(id, Change::Schema(schema)).await
    }

    /// Starts or restarts a table's copy. From now on, the source must skip the table's changes from before the copy's
    /// start. Afterwards the table is followed, unless it is [set aside](Self::is_set_aside).
    pub async fn start_copy(
        &mut self,
        id: &TableId,
        new: L::SourceSchema,
        size: SizeEstimate,
        reason: &str,
    ) -> Result<()> {
        if self.is_set_aside(id) {
            return Ok(());
        }
        self.metrics.waits.clear(id);
        let (is_polled, must_wait) = (new.is_polled(), self.backoff.defer_if_paused(id));
        let table = id.to_string();
        match self.source_schema(id) {
            _ if must_wait && self.copies.is_deferred(id) => {}
            _ if must_wait => InternalEvent::RecopyDeferred { table, reason: reason.into() }.emit(),
            Some(known) => {
                let routine = is_polled && known.is_polled();
                InternalEvent::RecopyStarted { table, reason: reason.into(), routine }.emit();
            }
            None => InternalEvent::CopyStarted { table }.emit(),
        }
        let origins = new.column_origins(self.source_schema(id).map_or(&new, AsRef::as_ref));
        let plan = self.next_plan(id, &new, &origins).for_new_copy();
        let alteration = copy_alteration(&plan, origins);
        let backlog = new.needs_backlog().then(Backlog::default);
        self.set_schema(id, Arc::new(new), plan);
        self.copies.outgrown_tables.remove(id);
        let in_one_snapshot = is_polled || backlog.is_some() || alteration.schema.key.is_empty();
        let copy = self.copies.restart(id, ChunkProgress::After(None), in_one_snapshot);
        copy.backlog = backlog;
        match must_wait {
            true => copy.deferred_reason = Some(reason.to_owned()),
            false => self.backoff.record_copy_start(id),
        }
        self.send_schema(id, Change::CopyStarted { alteration, size }).await
    }

    /// Whether the table can change to this schema without a copy. That requires `origins`, which describe the decoded
    /// columns, to be valid for the lake's columns too.
    pub fn can_alter(&self, id: &TableId, new: &L::SourceSchema, origins: &[ColumnOrigin]) -> bool {
        let plan = self.next_plan(id, new, origins);
        self.followed.get(id).is_some_and(|table| plan.lake_origins(&table.plan, origins).is_some())
    }

    /// Whether the table's lake columns would stay as they are under this schema.
    pub fn keeps_columns(&self, id: &TableId, new: &L::SourceSchema) -> bool {
        let plan = self.next_plan(id, new, &ColumnOrigin::by_name(&new.schema(), |_| true));
        self.followed.get(id).is_some_and(|table| table.plan.has_same_mapping(&plan))
    }

    /// Changes the table to a new schema, which [`Self::can_alter`] has allowed. A table that is being copied must keep
    /// its columns.
    pub async fn alter(&mut self, id: &TableId, new: L::SourceSchema, origins: Vec<ColumnOrigin>) -> Result<()> {
        let is_unchanged = origins == ColumnOrigin::by_name(&new.schema(), |_| true) && self.keeps_columns(id, &new);
        if !is_unchanged {
            // These rows can still widen a column of the old mapping plan, which the new plan builds on.
            self.send_rows(id).await?;
        }
        let plan = self.next_plan(id, &new, &origins);
        let Some(table) = self.followed.get_mut(id) else { return Ok(()) };
        if is_unchanged {
            table.source_schema = Arc::new(new);
            self.schema_revision += 1;
            return Ok(());
        } else if self.copies.outgrown_tables.contains(id) {
            self.set_schema(id, Arc::new(new), plan);
            return Ok(());
        }
        let Some(origins) = plan.lake_origins(&table.plan, &origins) else {
            self.set_schema(id, Arc::new(new), plan);
            self.mark_outgrown(
                id,
                TypesOutgrown::with_reason("a column's type in the lake cannot hold the values of its existing rows"),
            );
            return Ok(());
        };
        tracing::info!("the columns of {id} have changed");
        let schema = plan.lake_schema.clone();
        self.set_schema(id, Arc::new(new), plan);
        self.send_schema(id, Change::Alter(Alteration { schema, origins })).await
    }

    /// Changes the table to a schema that is a superset of the old one. A running copy continues with the new schema,
    /// after its last completed chunk.
    pub async fn extend_schema(&mut self, id: &TableId, new: L::SourceSchema) -> Result<()> {
        let origins = new.column_origins(self.source_schema(id).map_or(&new, AsRef::as_ref));
        self.copies.replace_job(id);
        self.alter(id, new, origins).await
    }

    /// Makes the lake preserve its present rows, which a restored source may lack. This must be called before any copy
    /// or drop.
    pub async fn note_lost_position(&self) -> Result<()> {
        self.output.send_position_lost().await
    }

    /// Whether the table has failed or is skipped. Such a table is not followed, and starting its copy does nothing. When
    /// its back-off pause ends, it stops being set aside and is passed to [`LogReader::retry_tables`].
    pub fn is_set_aside(&self, id: &TableId) -> bool {
        self.set_aside.contains_key(id)
    }

    /// Sets a table aside because of a fault that concerns only this table. The table need not be followed, and the log
    /// may be in the middle of a transaction. An error that concerns the whole pipeline is returned instead.
    pub async fn fail_table(&mut self, id: &TableId, error: Error) -> Result<()> {
        match error.kind() {
            Kind::Unreachable | Kind::Fenced | Kind::Leased | Kind::GroupConflict => Err(error),
            _ => self.put_aside(id, SetAside::failed(&error)).await,
        }
    }

    /// Sets a table aside because tables of its kind cannot be mirrored. The `reason` reads like "it is a view".
    pub async fn skip_table(&mut self, id: &TableId, reason: impl Into<String>) -> Result<()> {
        self.put_aside(id, SetAside::Skipped { reason: reason.into() }).await
    }

    pub(super) async fn put_aside(&mut self, id: &TableId, cause: SetAside) -> Result<()> {
        if self.set_aside.get(id) == Some(&cause) {
            return Ok(());
        }
        self.stop_following(id);
        self.set_aside.insert(id.clone(), cause.clone());
        self.output.send_set_aside(id, cause).await
    }

    pub async fn drop_table(&mut self, id: &TableId) -> Result<()> {
        tracing::info!("{id} is gone from the source");
        self.remove_table(id, Change::Drop).await
    }

    pub async fn release_table(&mut self, id: &TableId) -> Result<()> {
        tracing::warn!("{id} is no longer selected; its lake table stays as it is");
        self.remove_table(id, Change::Release).await
    }

    async fn remove_table(&mut self, id: &TableId, last_change: Change) -> Result<()> {
        self.send_rows(id).await?;
        self.stop_following(id);
        self.set_aside.remove(id);
        self.mapping.forget_table(id);
        self.backoff.forget(id);
        self.output.send_change(id, last_change).await
    }

    fn stop_following(&mut self, id: &TableId) {
        self.followed.remove(id);
        self.copies.forget(id);
        self.metrics.waits.clear(id);
        self.schema_revision += 1;
    }

    /// Decodes the table's rows by this schema from now on. Rows that are not sent yet are dropped.
    pub(super) fn set_schema(&mut self, id: &TableId, source_schema: Arc<L::SourceSchema>, plan: MappingPlan) {
        self.schema_revision += 1;
        let mut rows = RowBuffer::new(id, &plan.decoded_schema);
        rows.needs_old_images = self.needs_old_images;
        if let Some(identity) = source_schema.identity() {
            self.masks().record_identity(id, identity);
        }
        let excluded_columns = self.masks().excluded_columns(id);
        self.followed.insert(id.clone(), FollowedTable { source_schema, rows, excluded_columns, plan });
    }

    /// Sends a followed table's new schema. While it is being sent, the masks decide which of its columns are excluded.
    pub(super) async fn send_schema(&mut self, id: &TableId, change: Change) -> Result<()> {
        let sent = self.output.send_change(id, change).await;
        self.refresh_excluded_columns(id);
        self.fail_if_refused(id, sent).await
    }

    /// Handles the result of sending a table's schema. If the column masks have refused the schema, the table is set
    /// aside.
    pub(super) async fn fail_if_refused(&mut self, id: &TableId, sent: Result<()>) -> Result<()> {
        match sent {
            Err(error) if error.is_table_fault() && !self.is_first_start => self.fail_table(id, error).await,
            other => other,
        }
    }

    fn refresh_excluded_columns(&mut self, id: &TableId) {
        if let Some(table) = self.followed.get_mut(id) {
            table.excluded_columns = self.output.masks().excluded_columns(id);
        }
    }

    /// The mapping plan for a table's next schema, which says how its decoded columns become the lake's columns. It
    /// keeps the wider types that earlier values have required.
    fn next_plan(&self, id: &TableId, new: &L::SourceSchema, origins: &[ColumnOrigin]) -> MappingPlan {
        let plan = new.plan(id, &self.mapping);
        match self.followed.get(id) {
            Some(table) => plan.inherit_adjustments(&table.plan, origins),
            None => plan,
        }
    }
}

/// The alteration with which a copy starts. `origins` are those of the decoded columns.
pub(super) fn copy_alteration(plan: &MappingPlan, mut origins: Vec<ColumnOrigin>) -> Alteration {
    let schema = plan.lake_schema.clone();
    // The lake's schema has one more column than the source's if the table has gained `_unfit`, the column that keeps
    // the text of values that do not fit their type.
    origins.extend(schema.columns.get(origins.len()).map(|unfit| ColumnOrigin::Column(unfit.name.clone())));
    Alteration { schema, origins }
}
