//! Postgres logs no DDL, so the catalog is compared with what the pipeline knows before every checkpoint. The
//! comparison is left out while neither of the two has changed since the last one.
//!
//! A table is *polled* if the log lacks some of its changes. Such a table is checked against the server from time to
//! time, and is copied again if it differs (see `polling.rs`).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::catalog::{self, CatalogTable, MemberTable};
use super::catalog_version::CatalogVersion;
use super::inheritance::families;
use super::locks::{Locks, is_lock_timeout};
use super::log::PostgresLog;
use super::lsn::Lsn;
use super::partitions;
use super::polling::Poller;
use super::postponed::PostponedCopies;
use super::publication::Publication;
use super::publisher::Publisher;
use super::schema_diff::diff_schemas;
use super::selection::{self, SelectedTable, TableSelection};
use super::session::Session;
use super::slot::Slot;
use super::snapshot::Snapshot;
use super::table::{PostgresTable, RelationStorage, TableColumn, UNKNOWN_OID};
use crate::changelog::{Change, ColumnOrigin, Datum, TableId};
use crate::error::{Error, Result};
use crate::sources::database::{Rename, SourceSchema, Tables, copy_ranges, rename_tables};

/// Keeps the followed tables and inlet's own publications consistent with the catalog.
pub struct Reconciler {
    pub session: Session,
    pub publisher: Publisher,
    publication: Publication,
    /// The version of the publication that the slot has been read under.
    publication_version: String,
    /// The followed tables, by oid.
    pub ids_by_oid: BTreeMap<u32, Arc<TableId>>,
    /// For the oid of each table that inherits from followed tables, the oids of those followed tables.
    pub ancestors: BTreeMap<u32, Vec<u32>>,
    /// The last transaction that the log has shown to truncate each table, by oid.
    pub truncated_by: BTreeMap<u32, u32>,
    pub poller: Poller,
    pub postponed: PostponedCopies,
    /// The tables that were set aside, and that the pipeline has now asked to retry.
    pub retried: BTreeSet<TableId>,
    /// The tables that are followed, or were followed until they were set aside. If someone else's publication starts
    /// to filter or omit one of these tables, the table is polled. Any other table would be refused or left out.
    pub admitted: BTreeSet<TableId>,
    /// The warnings about individual tables from the last reconciliation. The next reconciliation does not repeat them.
    logged_warnings: BTreeSet<String>,
    /// The polled tables and the relations that hold their rows, as of the last read of the catalog.
    polled: Vec<(PostgresTable, Vec<MemberTable>)>,
    /// The version of the catalog and the [`Tables::schema_revision`], if the last comparison has found that they agree.
    agreed: Option<(CatalogVersion, u64)>,
}

impl Reconciler {
    pub fn new(session: Session, publisher: Publisher, publication_version: String, poller: Poller) -> Self {
        Self {
            session,
            publication: publisher.publication.clone(),
            publisher,
            publication_version,
            ids_by_oid: BTreeMap::new(),
            ancestors: BTreeMap::new(),
            truncated_by: BTreeMap::new(),
            poller,
            postponed: PostponedCopies::default(),
            retried: BTreeSet::new(),
            admitted: BTreeSet::new(),
            logged_warnings: BTreeSet::new(),
            polled: Vec::new(),
            agreed: None,
        }
    }

    /// Publishes the selected tables, before a slot is created. A first run fails if the user owns none of them, because
    /// the whole database would then be polled.
    pub async fn publish_selected(&self, tables: &Tables<PostgresLog>, is_first_run: bool) -> Result<()> {
        let selected = self.select_and_publish(tables).await?.selected;
        if let Some((id, first)) = selected.first_key_value()
            && is_first_run
            && selected.values().all(|selected| selected.is_unpublishable)
        {
            first.require_access(id, &self.session.server)?;
            let remedy = first.limitation.as_ref().and_then(|limitation| limitation.remedy.as_deref());
            return Err(Error::setup(format!("cannot publish {id}: the user owns none of the selected tables")).help(
                format!(
                    "run `{}`, so that the user counts as the owner; or have an administrator create a publication, \
                     and add ?publication=NAME to the URL",
                    remedy.unwrap_or_default()
                ),
            ));
        }
        self.publisher.finish_background_changes().await
    }

    /// Follows the selected tables without copying them, from now on or from a slot's position. The next reconciliation
    /// copies any table that this method skips.
    pub async fn follow_without_copy(
        &self,
        tables: &mut Tables<PostgresLog>,
        from: Option<(&Slot<'_>, Lsn)>,
    ) -> Result<()> {
        let TableSelection { selected, locks, .. } = self.select_and_publish(tables).await?;
        let (copied_from, redefined) = match from {
            Some((slot, position)) => (position, slot.redefined_tables(&self.publication.name).await?),
            None => (self.session.connection.wal_insert_position().await?, Vec::new()),
        };
        // The log alone cannot keep a polled table up to date, so such a table needs a copy.
        let can_follow =
            |SelectedTable { catalog_table, source_schema, awaits_publication_entry, .. }: &SelectedTable| {
                let lacks_expressions =
                    catalog_table.has_generated_columns() && locks.blocker_of_reading(&[source_schema.oid]).is_some();
                !source_schema.is_polled && !awaits_publication_entry && !lacks_expressions
            };
        for (id, SelectedTable { source_schema, .. }) in selected.into_iter().filter(|(_, table)| can_follow(table)) {
            match redefined.contains(&source_schema.oid) {
                true => tracing::warn!("{id} is copied, because it may have been altered since the slot's position"),
                false => tables.follow_without_copy(&id, PostgresTable { copied_from, ..source_schema }).await?,
            }
        }
        Ok(())
    }

    /// Reconciles the followed tables with the catalog. The log has been decoded up to `decoded`. If `gap` is set,
    /// every table is copied again, with `gap` as the reason.
    pub async fn reconcile(&mut self, tables: &mut Tables<PostgresLog>, decoded: Lsn, gap: Option<&str>) -> Result<()> {
        // The version is read after this snapshot, and before the catalog. If the version is unchanged, the snapshot
        // therefore sees nothing new, and a change that the read of the catalog misses changes the next version.
        let (connection, revision) = (&self.session.connection, tables.schema_revision);
        let snapshot = Snapshot::current(connection, connection.replay_position().await?).await?;
        let agreed = self.agreed.take().filter(|agreed| agreed.1 == revision).map(|agreed| agreed.0);
        let version = CatalogVersion::read(connection, agreed.as_ref()).await?;
        let is_unchanged = version.as_ref().zip(agreed).is_some_and(|(version, agreed)| version.is_same_as(&agreed));
        let is_complete = if is_unchanged && gap.is_none() && !self.has_pending_work(tables) {
            self.session.catalog_snapshot = snapshot;
            let members = Vec::from_iter(self.polled.iter_mut().flat_map(|(_, members)| members));
            catalog::refresh_statistics(&self.session.connection, members).await?;
            self.update_activity_counters();
            true
        } else {
            self.compare_with_catalog(tables, decoded, gap).await?
        };
        // The revision is the one from before the comparison, so a comparison that has changed a table is repeated.
        self.agreed = version.filter(|_| is_complete).map(|version| (version, revision));
        Ok(())
    }

    /// Whether a comparison may have something to do even though the catalog has not changed.
    fn has_pending_work(&self, tables: &Tables<PostgresLog>) -> bool {
        let is_pending = |table: &Arc<PostgresTable>| table.recent_changes.is_some() || self.poller.is_stale(table.oid);
        !self.retried.is_empty()
            || !self.postponed.is_empty()
            || !tables.copies.tables_needing_copy().is_empty()
            || self.ids_by_oid.values().filter_map(|id| tables.source_schema(id)).any(is_pending)
    }

    /// Returns false if a lock has hidden a part of the catalog, or if the publications have yet to be changed.
    async fn compare_with_catalog(
        &mut self,
        tables: &mut Tables<PostgresLog>,
        decoded: Lsn,
        mut gap: Option<&str>,
    ) -> Result<bool> {
        // Which columns of a new or altered table are excluded is only a prediction until the pipeline has seen the
        // schema. The loop repeats until the predictions were right.
        loop {
            let is_complete = self.reconcile_once(tables, decoded, gap.take()).await?;
            let was_predicted = |id: &TableId| {
                tables
                    .get(id)
                    .is_none_or(|followed| followed.excluded_columns == followed.source_schema.excluded_names())
                    || tables.copies.tables_needing_copy().contains(id)
            };
            if self.ids_by_oid.values().all(|id| was_predicted(id)) {
                return Ok(is_complete);
            }
        }
    }

    async fn reconcile_once(
        &mut self,
        tables: &mut Tables<PostgresLog>,
        decoded: Lsn,
        gap: Option<&str>,
    ) -> Result<bool> {
        let began = Instant::now();
        let mut selection = self.select_and_publish(tables).await?;
        self.warn_about_tables(tables, &selection, gap.is_some());
        if gap.is_none() {
            self.follow_renames(tables, &selection).await?;
        }
        self.remove_and_set_aside(tables, &mut selection).await?;
        let lacks_expressions = |table: &SelectedTable| {
            table.catalog_table.has_generated_columns()
                && selection.locks.blocker_of_reading(&[table.source_schema.oid]).is_some()
        };
        let is_published = !self.publication.ours
            || selection.entry_changes(&self.session.server, |id| tables.is_set_aside(id)).is_empty();
        let is_complete = is_published && !selection.selected.values().any(lacks_expressions);
        let TableSelection { selected, snapshot, locks, .. } = selection;
        let mut earlier_reasons = self.postponed.take(&tables.metrics.waits, began.elapsed());
        self.rebuild_oid_maps(&selected);
        self.session.catalog_snapshot = snapshot;
        self.session.has_masks = tables.masks().is_active();
        tables.masks().record_families(families(selected.iter().map(|(id, selected)| (id, &selected.source_schema))));
        let may_poll = self.may_poll(tables);
        // Tables with masked columns are handled first. A backup copy of such a table inherits its masks, so the new
        // names of the masked columns must be known by then.
        let mut selected = Vec::from_iter(selected);
        selected.sort_by_cached_key(|(id, selected)| {
            !tables.masks().has_known_mask(id, selected.source_schema.identity().as_ref())
        });
        for (id, mut selected) in selected {
            if tables.is_set_aside(&id) {
                continue;
            }
            let reason = match (tables.source_schema(&id).cloned(), gap) {
                (Some(known), None) => {
                    selected.source_schema.fill_in_expressions(&known);
                    self.apply_schema_changes(tables, &id, &known, &selected, decoded).await?
                }
                _ => gap.or(Some("it is new")),
            };
            let is_due = may_poll
                && self.poller.is_due_for_copy(selected.source_schema.oid)
                && !tables.copies.is_copying(&id)
                && (self.poller.is_once_run() || tables.backoff.pause_end(&id).is_none())
                && tables.source_schema(&id).is_some_and(|table| !self.poller.is_copied_in_once_run(table));
            if let Some(reason) = reason.or(is_due.then_some("it has changed in a way that the log does not show")) {
                let earlier_reason = earlier_reasons.remove(&id);
                self.start_copy(tables, &id, (selected, &locks), earlier_reason.as_deref().unwrap_or(reason)).await?;
            }
        }
        self.retried.retain(|id| self.postponed.contains(id) && tables.get(id).is_none());
        self.admitted.retain(|id| tables.is_set_aside(id) || self.retried.contains(id));
        self.admitted.extend(tables.ids());
        let is_stale = |oid: u32, id: &TableId| {
            self.postponed.contains(id) || (self.poller.is_stale(oid) && !tables.copies.is_copying(id))
        };
        let stale = self.ids_by_oid.iter().filter(|(oid, id)| is_stale(**oid, id) && tables.get(id).is_some());
        tables.metrics.set_stale_tables(stale.map(|(_, id)| id.to_string()).collect());
        Ok(is_complete)
    }

    /// Moves each followed table whose oid has another name now to that name. The log identifies tables by their oids,
    /// so it does not matter where in the log the rename has happened.
    async fn follow_renames(&self, tables: &mut Tables<PostgresLog>, selection: &TableSelection) -> Result<()> {
        let oid_of = |id: &TableId| tables.source_schema(id).map(|known| known.oid);
        let mut candidates = Vec::from_iter(&selection.selected);
        candidates.retain(|(id, now)| oid_of(id) != Some(now.source_schema.oid));
        if candidates.is_empty() {
            return Ok(());
        }
        let old_names = BTreeMap::from_iter(tables.ids().into_iter().filter_map(|id| Some((oid_of(&id)?, id))));
        let mut renames = Vec::new();
        for (to, now) in candidates {
            let oid = now.source_schema.oid;
            let Some(from) = old_names.get(&oid).cloned() else { continue };
            if !selection.refusals.contains_key(to) && now.require_copyable(to, &self.session.server).is_ok() {
                let replaces_dropped_table = self.is_dropped(oid_of(to)).await?;
                renames.push(Rename { from, to: to.clone(), size: now.catalog_table.size, replaces_dropped_table });
            }
        }
        rename_tables(tables, renames).await.map(drop)
    }

    /// Whether there was a table with this oid, which no longer exists.
    async fn is_dropped(&self, oid: Option<u32>) -> Result<bool> {
        let Some(oid) = oid.filter(|oid| *oid != UNKNOWN_OID) else { return Ok(false) };
        Ok(self.session.connection.query_all("SELECT FROM pg_class WHERE oid = $1", &[&oid]).await?.is_empty())
    }

    /// Drops or releases the tables that are no longer selected, and sets aside those that cannot be mirrored.
    async fn remove_and_set_aside(
        &self,
        tables: &mut Tables<PostgresLog>,
        selection: &mut TableSelection,
    ) -> Result<()> {
        let refusals = std::mem::take(&mut selection.refusals);
        let TableSelection { selected, excluded, unpublished, without_columns, .. } = selection;
        for id in BTreeSet::from_iter(tables.ids().iter().chain(&self.retried)) {
            let stays_skipped = without_columns.contains(id) && tables.get(id).is_none();
            if excluded.contains(id) || unpublished.contains(id) {
                tables.release_table(id).await?;
            } else if !selected.contains_key(id) && !refusals.contains_key(id) && !stays_skipped {
                tables.drop_table(id).await?;
            }
        }
        for id in without_columns.iter() {
            if !tables.is_set_aside(id) {
                tables.skip_table(id, "it has no columns").await?;
            }
        }
        for (id, refusal) in refusals {
            if !tables.is_set_aside(&id) && !excluded.contains(&id) {
                tables.fail_table(&id, refusal).await?;
            }
        }
        Ok(())
    }

    /// Whether checks and copies of polled tables may start now. The end of a copy triggers a checkpoint. If that
    /// checkpoint started more checks and copies, a few small and busy tables would keep triggering each other,
    /// regardless of the checkpoint interval.
    pub fn may_poll(&self, tables: &Tables<PostgresLog>) -> bool {
        let is_polled = |id: &TableId| tables.source_schema(id).is_some_and(|table| table.is_polled);
        let is_ending = |id: &TableId| tables.copies.is_copying(id) && !tables.copies.awaits_rows(id) && is_polled(id);
        self.poller.is_once_run() || !self.ids_by_oid.values().any(|id| is_ending(id))
    }

    pub fn tables_due_for_check(&self, tables: &Tables<PostgresLog>) -> Vec<(Arc<TableId>, Arc<PostgresTable>)> {
        let followed = |oid: u32| {
            let id = self.ids_by_oid.get(&oid).filter(|id| !tables.copies.is_copying(id))?;
            let table = tables.source_schema(id).filter(|table| !self.poller.is_copied_in_once_run(table))?;
            Some((id.clone(), table.clone()))
        };
        self.poller.due_for_check().into_iter().filter_map(followed).collect()
    }

    fn rebuild_oid_maps(&mut self, selected: &BTreeMap<TableId, SelectedTable>) {
        self.ids_by_oid =
            selected.iter().map(|(id, selected)| (selected.source_schema.oid, Arc::new(id.clone()))).collect();
        self.truncated_by.retain(|oid, _| self.ids_by_oid.contains_key(oid));
        self.ancestors.clear();
        for table in selected.values().map(|selected| &selected.source_schema).filter(|table| table.has_children) {
            for child in table.storage.iter().filter(|member| member.oid != table.oid) {
                self.ancestors.entry(child.oid).or_default().push(table.oid);
            }
        }
        let polled = selected.values().filter(|selected| selected.source_schema.is_polled);
        self.polled = polled.map(|table| (table.source_schema.clone(), table.catalog_table.members.clone())).collect();
        self.update_activity_counters();
    }

    fn update_activity_counters(&mut self) {
        let counters =
            self.polled.iter().map(|(table, members)| (table.oid, catalog::activity_counter(members, table)));
        self.poller.set_polled_tables(&counters.collect());
    }

    /// Tells the user which tables are left out or polled, and why.
    fn warn_about_tables(&mut self, tables: &Tables<PostgresLog>, selection: &TableSelection, is_fresh_start: bool) {
        let TableSelection { selected, excluded, unpublished, refusals, .. } = selection;
        let can_copy = |(id, selected): &(&TableId, &SelectedTable)| {
            !tables.is_set_aside(id) && selected.require_copyable(id, &self.session.server).is_ok()
        };
        let limitations =
            selected.iter().filter(can_copy).filter_map(|(id, selected)| Some((id, selected.limitation.as_ref()?)));
        let remedies =
            limitations.clone().filter_map(|(id, limitation)| Some((id.to_string(), limitation.remedy.clone()?)));
        tables.metrics.set_polled_tables(remedies.collect());

        let mut notices = BTreeSet::from_iter(limitations.map(|(id, limitation)| match &limitation.remedy {
            Some(remedy) => format!("{}; to avoid that, run `{remedy}`", limitation.describe(id)),
            None => limitation.describe(id),
        }));
        notices.extend(refusals.iter().filter(|(id, _)| excluded.contains(id)).map(|(_, error)| error.to_string()));
        let followed = selected.iter().filter(|(id, _)| tables.source_schema(id).is_some());
        notices.extend(
            followed.filter_map(|(id, selected)| selected.require_copyable(id, &self.session.server).err()).map(
                |refusal| {
                    format!("{refusal}, so the table's next copy will fail; {}", refusal.remedy().unwrap_or_default())
                },
            ),
        );
        let name = &self.publication.name;
        let asked_for = unpublished.iter().filter(|_| self.session.server.selection.has_patterns());
        notices
            .extend(asked_for.map(|id| format!("{id} is left out, because the publication {name} does not have it")));
        notices.difference(&self.logged_warnings).for_each(|notice| tracing::warn!("{notice}"));
        self.logged_warnings = notices;

        let others = excluded.len() + unpublished.len();
        if is_fresh_start && selected.is_empty() && others > 0 {
            tracing::warn!("none of the database's {others} tables is selected");
        }
    }

    /// Applies the changes of a table's definition, or returns the reason why the table has to be copied again.
    async fn apply_schema_changes(
        &self,
        tables: &mut Tables<PostgresLog>,
        id: &TableId,
        known: &PostgresTable,
        now: &SelectedTable,
        decoded: Lsn,
    ) -> Result<Option<&'static str>> {
        if tables.copies.tables_needing_copy().contains(id) {
            return Ok(Some(tables.copies.reason_for_copy(id)));
        } else if now.awaits_publication_entry {
            return Ok(Some("it was not in the publication for a while"));
        }
        // A partial copy makes up for whatever has happened to these partitions, so the comparison leaves them out.
        let filled = self.members_that_may_bring_rows(known, &now.source_schema).await?;
        let lost = partitions::lost(known, &now.source_schema);
        let changed = Vec::from_iter(lost.iter().map(|storage| storage.oid).chain(filled.iter().copied()));
        let ranges = (!changed.is_empty()).then(|| partitions::changed_ranges(known, &now.source_schema, &changed));
        let ranges = ranges.flatten().filter(|_| now.require_copyable(id, &self.session.server).is_ok());
        let without_changed = ranges.as_ref().map(|_| {
            let storage = known.storage.iter().filter(|storage| !changed.contains(&storage.oid)).cloned().collect();
            PostgresTable { storage, ..known.clone() }
        });
        let (mut table, origins) = match diff_schemas(
            without_changed.as_ref().unwrap_or(known),
            &now.source_schema,
            &now.catalog_table,
            self.session.catalog_snapshot.taken_at_lsn,
        ) {
            Ok(derived) => derived,
            Err(reason) => return Ok(Some(reason)),
        };
        // A checkpoint would store the default of a masked or excluded column in the clear, so the table is copied
        // instead.
        let is_hidden = |column: &TableColumn| tables.masks().hides(Some(id), &column.name);
        let has_default = |origin: &ColumnOrigin| matches!(origin, ColumnOrigin::Value(value) if *value != Datum::Null);
        if table.columns.iter().zip(&origins).any(|(column, origin)| has_default(origin) && is_hidden(column)) {
            return Ok(Some("a hidden column was added with a default"));
        }
        if tables.copies.is_copying(id)
            && (table.columns_ever != known.columns_ever || !tables.keeps_columns(id, &table))
        {
            return Ok(Some("its columns changed during its copy"));
        }
        // For a table without a key, the log is skipped up to the copy's snapshot, so it would not reveal that an enum
        // label had another name before.
        let facts = |table: &PostgresTable| table.columns.iter().map(|column| column.type_facts.len()).sum::<usize>();
        if tables.copies.is_copying(id) && table.key.is_empty() && facts(&table) != facts(known) {
            return Ok(Some("an enum gained a label during its copy"));
        }
        if table != *known && !tables.can_alter(id, &table, &origins) {
            return Ok(Some("a column's type in the lake cannot hold the values of its existing rows"));
        }
        if !filled.is_empty() && ranges.is_none() {
            return Ok(Some("a partition or a child table was added, and may have brought rows"));
        }
        if let Some(recent) = &mut table.recent_changes {
            recent.rewritten_by.take_if(|xid| self.truncated_by.get(&table.oid) == Some(xid));
        }
        if table
            .recent_changes
            .take_if(|recent| recent.until <= decoded)
            .is_some_and(|recent| recent.rewritten_by.is_some())
        {
            return Ok(Some("it was rewritten, and may have been unlogged for a while"));
        }
        if table != *known {
            tables.alter(id, table, origins).await?;
        }
        let Some(ranges) = ranges else { return Ok(None) };
        // The log does not show where the partitions have changed, but it was before this position.
        let starts_at = self.session.connection.log_end().await?;
        let has_started = copy_ranges(tables, id, ranges, Some(starts_at)).await?;
        Ok((!has_started).then_some("a partition was added with rows, removed, truncated or rewritten"))
    }

    /// The oids of the partitions and children that are new since `known`, and may have brought rows. One that has no
    /// pages and was never truncated has brought none.
    async fn members_that_may_bring_rows(&self, known: &PostgresTable, now: &PostgresTable) -> Result<Vec<u32>> {
        let is_new = |member: &&RelationStorage| known.storage.iter().all(|known| known.oid != member.oid);
        let mut oids = Vec::new();
        for added in Vec::from_iter(now.storage.iter().filter(is_new).filter(|_| known.oid == now.oid)) {
            let is_empty = || async {
                self.session.connection.query_one("SELECT pg_relation_size($1::oid) = 0 IS TRUE", &[&added.oid]).await
            };
            let is_empty: bool = match self.session.canceller.retry(&self.session.connection, is_empty).await {
                Err(error) if is_lock_timeout(&error) => false,
                row => row?.get(0),
            };
            if added.file != added.oid || !is_empty {
                oids.push(added.oid);
            }
        }
        Ok(oids)
    }

    /// Starts a table's copy over, whatever the catalog says of it.
    pub async fn copy_again(&mut self, tables: &mut Tables<PostgresLog>, id: &TableId, reason: &str) -> Result<()> {
        let TableSelection { mut selected, locks, .. } = self.select_and_publish(tables).await?;
        let same_table = |selected: &SelectedTable| {
            tables.source_schema(id).is_some_and(|known| known.oid == selected.source_schema.oid)
        };
        match selected.remove(id).filter(same_table) {
            Some(selected) => self.start_copy(tables, id, (selected, &locks), reason).await,
            // The table has been dropped, renamed or altered, which the next reconciliation will see.
            None => {
                tables.mark_needs_copy(id);
                Ok(())
            }
        }
    }

    /// Starts a table's copy, or postpones it. A table that cannot be copied fails.
    async fn start_copy(
        &mut self,
        tables: &mut Tables<PostgresLog>,
        id: &TableId,
        (selected, locks): (SelectedTable, &Locks),
        reason: &str,
    ) -> Result<()> {
        if let Err(refusal) = selected.require_copyable(id, &self.session.server) {
            return tables.fail_table(id, refusal).await;
        } else if self.postponed.postpone_if_blocked(tables, id, (&selected, locks), reason) {
            return Ok(());
        }
        // If the old table was dropped and another has taken its name, the drop is still sent. The pipeline decides
        // what happens to the rows of a dropped table.
        let other = tables.source_schema(id).map(|known| known.oid).filter(|oid| *oid != selected.source_schema.oid);
        if self.is_dropped(other).await? {
            tables.send(id, Change::Drop).await?;
        }
        if selected.source_schema.is_polled {
            self.poller.note_copy(selected.source_schema.oid);
        }
        // The position is taken after the catalog was read, so that no later transaction has an older schema.
        let copied_from = self.session.connection.wal_insert_position().await?;
        tables
            .start_copy(
                id,
                PostgresTable { copied_from, ..selected.source_schema },
                selected.catalog_table.size,
                reason,
            )
            .await
    }

    /// Reads the catalog, selects the tables, and updates inlet's own publications to match the selection.
    async fn select_and_publish(&self, tables: &Tables<PostgresLog>) -> Result<TableSelection> {
        let (Session { connection, canceller, server, .. }, publication) = (&self.session, &self.publication);
        let followed = BTreeSet::from_iter(tables.ids().into_iter().chain(self.admitted.iter().cloned()));
        let excluded = |id: &TableId, found: &CatalogTable| excluded_columns(tables, id, found);
        let read = || selection::read(connection, server, publication, &followed, &excluded);
        let mut selection = canceller.retry(connection, read).await?;
        self.require_same_publication(&selection.publication.version)?;
        if publication.ours {
            self.publisher.install_guard(connection).await?;
            let changes = selection.entry_changes(server, |id| tables.is_set_aside(id));
            let (has_changed, refusals) = self.publisher.apply(&self.session, changes).await?;
            if has_changed {
                selection = canceller.retry(connection, read).await?;
            }
            selection.refusals.extend(refusals);
        }
        // The bounds of partitions are values of their column, which a checkpoint must not store if it is hidden.
        for (id, selected) in &mut selection.selected {
            selected.source_schema.keep_bounds_if(|column| !tables.masks().hides(Some(id), column));
        }
        Ok(selection)
    }

    /// Fails if the publication has been altered or recreated. This explains a stream error, because the stream fails
    /// on changes from a time when the publication did not exist.
    pub async fn check_publication(&self) -> Result<()> {
        self.require_same_publication(&self.publication.read(&self.session.connection).await?.version)
    }

    /// Fails if the publication has been altered. The error makes the pipeline restart from its last checkpoint, and
    /// the restart copies the tables again to close the gap.
    fn require_same_publication(&self, version: &str) -> Result<()> {
        match version == self.publication_version {
            true => Ok(()),
            false => Err(Error::unreachable(format!("the publication {} has been altered", self.publication.name))
                .help("run inlet again, which copies the tables again")),
        }
    }
}

/// Returns the table's excluded columns. The answer is final for the columns that the pipeline has seen under their
/// present names. For the other columns it is a prediction.
fn excluded_columns(tables: &Tables<PostgresLog>, id: &TableId, found: &CatalogTable) -> BTreeSet<String> {
    if !tables.masks().is_active() {
        return BTreeSet::new();
    }
    let (known, predicted) =
        (tables.get(id).filter(|known| known.source_schema.oid == found.oid), std::cell::OnceCell::new());
    let is_excluded = |&(number, name): &(i16, &str)| match known {
        Some(known) if known.source_schema.column(number).is_some_and(|column| column.name == name) => {
            known.excluded_columns.contains(name)
        }
        _ => predicted.get_or_init(|| tables.predict_excluded_columns(id, &found.source_schema())).contains(name),
    };
    found.excludable_columns().filter(is_excluded).map(|(_, name)| name.to_owned()).collect()
}
