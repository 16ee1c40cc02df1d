//! Applies the stream's row and truncate messages to the followed tables that they belong to.
//!
//! The [`Reconciler`] keeps the followed tables consistent with the catalog. A table is *polled* if the log lacks some
//! of its changes, so that it has to be compared with the server from time to time (see `polling.rs`).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::connection::Connection;
use super::description::{ColumnMatch, TableDescription};
use super::generated::PendingChanges;
use super::log::PostgresLog;
use super::lsn::Lsn;
use super::partitions::is_row_covered;
use super::pgoutput::{Cell, Relation};
use super::reconcile::Reconciler;
use super::row_change::{self, RowChange};
use super::snapshot::{Transaction, wait_until_visible};
use super::table::PostgresTable;
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::sources::database::{Tables, awaited_ranges};

/// Once `awaiting_visibility` has more transactions than this, inlet waits until they are visible and then clears the
/// list.
const MAX_AWAITING_VISIBILITY: usize = 4096;

#[derive(Default)]
pub struct ChangeApplier {
    /// How the stream last described each table, by oid.
    descriptions: BTreeMap<u32, TableDescription>,
    /// The oid in the last `Relation` message, if no change has followed that message.
    last_described: Option<u32>,
    awaiting_generated: PendingChanges,
    /// The transactions that the next snapshot of a copy or of a polled table's check has to see.
    awaiting_visibility: Vec<u32>,
}

impl ChangeApplier {
    pub fn apply_relation(&mut self, relation: Relation) {
        self.last_described = Some(relation.oid);
        self.descriptions.insert(relation.oid, TableDescription::new(relation));
    }

    /// Writes the changes that wait for the values of their generated columns. This must come before any change of a
    /// table's schema.
    pub async fn flush(&mut self, reconciler: &mut Reconciler, tables: &mut Tables<PostgresLog>) -> Result<()> {
        self.awaiting_generated.flush(reconciler, tables).await
    }

    /// Waits until a new snapshot sees the transactions that were skipped for a copy, or applied to a polled table.
    pub async fn wait_until_all_is_visible(&mut self, connection: &Connection) -> Result<()> {
        wait_until_visible(connection, &std::mem::take(&mut self.awaiting_visibility)).await
    }

    /// Applies a change of the table with this oid. The log has been decoded up to `decoded`.
    pub async fn apply_row_change(
        &mut self,
        reconciler: &mut Reconciler,
        tables: &mut Tables<PostgresLog>,
        decoded: Lsn,
        oid: u32,
        change: RowChange<'_>,
    ) -> Result<()> {
        let target = self.matched_target(reconciler, tables, decoded, oid, &change).await?;
        if reconciler.ancestors.contains_key(&oid) {
            self.apply_to_ancestors(reconciler, tables, oid, &change).await?;
        }
        match target {
            Some((id, columns)) => self.apply(reconciler, tables, id, &columns, change).await,
            None => Ok(()),
        }
    }

    /// Begins a TRUNCATE of the tables with these oids. Returns the same oids, plus the oids of the followed tables
    /// that the truncated tables inherit from.
    pub async fn begin_truncate(
        &mut self,
        reconciler: &mut Reconciler,
        tables: &mut Tables<PostgresLog>,
        transaction: Transaction,
        oids: &[u32],
    ) -> Result<BTreeSet<u32>> {
        self.last_described = None;
        self.flush(reconciler, tables).await?;
        reconciler.truncated_by.extend(oids.iter().map(|&oid| (oid, transaction.xid)));
        let ancestors = oids.iter().filter_map(|oid| reconciler.ancestors.get(oid)).flatten();
        Ok(BTreeSet::from_iter(oids.iter().chain(ancestors).copied()))
    }

    /// Returns the followed table with this oid, unless the table's copy already contains the transaction.
    pub async fn target_table(
        &mut self,
        reconciler: &Reconciler,
        tables: &Tables<PostgresLog>,
        transaction: Transaction,
        oid: u32,
    ) -> Result<Option<(Arc<TableId>, Arc<PostgresTable>)>> {
        let Some(id) = reconciler.ids_by_oid.get(&oid).cloned() else { return Ok(None) };
        // A table ignores the log if, for example, someone else's publication omits or filters its rows.
        let Some(table) = tables.source_schema(&id).filter(|table| !table.ignores_log) else { return Ok(None) };
        let awaits_start = tables.copies.awaits_start(&id);
        if awaits_start || table.is_polled {
            if self.awaiting_visibility.last() != Some(&transaction.xid) {
                self.awaiting_visibility.push(transaction.xid);
            }
            if self.awaiting_visibility.len() > MAX_AWAITING_VISIBILITY {
                self.wait_until_all_is_visible(&reconciler.session.connection).await?;
            }
        }
        let is_copied = match tables.copies.snapshot(&id) {
            Some(snapshot) => snapshot.sees(transaction),
            None => transaction.commit_lsn < table.copied_from,
        };
        Ok((!is_copied && !awaits_start).then(|| (id, table.clone())))
    }

    /// Like [`Self::target_table`], but also matches the described columns with the table's. If they do not match, the
    /// catalog is read again, or the table is copied again.
    async fn matched_target(
        &mut self,
        reconciler: &mut Reconciler,
        tables: &mut Tables<PostgresLog>,
        decoded: Lsn,
        oid: u32,
        change: &RowChange<'_>,
    ) -> Result<Option<(Arc<TableId>, Arc<ColumnMatch>)>> {
        let transaction = change.transaction;
        // The stream describes a partition just before its first row, but sends the row under the partitioned table's
        // oid.
        let partition = self.last_described.take().filter(|described| *described != oid);
        if let Some(partition) = partition
            && let Some((id, _)) = self.target_table(reconciler, tables, transaction, partition).await?
        {
            self.flush(reconciler, tables).await?;
            reconciler.copy_again(tables, &id, "it was a partition of another table for a while").await?;
        }
        while let Some((id, table)) = self.target_table(reconciler, tables, transaction, oid).await? {
            let description = self
                .descriptions
                .get_mut(&oid)
                .ok_or_else(|| Error::internal("a row came before its table's description"))?;
            // Whether the catalog was last read after this transaction, so that the known schema is new enough. If
            // `reason` is `None`, the catalog is read again. Otherwise the table is copied again.
            let is_reviewed = || reconciler.session.catalog_snapshot.sees(transaction);
            let reason = if !description.is_matched() && !is_reviewed() {
                None
            } else if partition.is_some_and(|oid| {
                awaited_ranges(tables, &id).is_none() && table.storage.iter().all(|storage| storage.oid != oid)
            }) {
                Some("a partition was added and removed again")
            } else if let Some(columns) = description.match_table(&table, transaction) {
                let both =
                    partition.and_then(|partition| self.descriptions.get(&oid).zip(self.descriptions.get(&partition)));
                if both.is_some_and(|(whole, partition)| {
                    !table.is_polled && !whole.is_identity_logged_by(partition, &table)
                }) {
                    Some("a partition had another replica identity for a while")
                } else if let Some(oid) = partition
                    && let Some(copied) = awaited_ranges(tables, &id)
                    && let Some(row) = change.new.as_ref().or(change.old.as_ref())
                    && !is_row_covered(&table, oid, &columns.to_table_order(row.clone()), copied)
                {
                    Some("a partition had other bounds for a while")
                } else if change.new.as_ref().is_none_or(|new| columns.has_current_labels(new, transaction)) {
                    return Ok(Some((id, columns)));
                } else {
                    is_reviewed().then_some("the log has an enum label that has been renamed since")
                }
            } else {
                Some("the log has rows with columns that no longer match the table's")
            };
            if reason.is_none() {
                wait_until_visible(&reconciler.session.connection, &[transaction.xid]).await?;
            }
            self.flush(reconciler, tables).await?;
            match reason {
                Some(reason) => reconciler.copy_again(tables, &id, reason).await?,
                None => reconciler.reconcile(tables, decoded, None).await?,
            }
        }
        Ok(None)
    }

    /// Applies a change of the table `child` to the followed tables that it inherits from.
    async fn apply_to_ancestors(
        &mut self,
        reconciler: &mut Reconciler,
        tables: &mut Tables<PostgresLog>,
        child: u32,
        change: &RowChange<'_>,
    ) -> Result<()> {
        for ancestor in reconciler.ancestors.get(&child).cloned().unwrap_or_default() {
            let Some((id, table)) = self.target_table(reconciler, tables, change.transaction, ancestor).await? else {
                continue;
            };
            match self.descriptions.get_mut(&child).and_then(|description| description.match_ancestor(&table)) {
                Some(columns) => self.apply(reconciler, tables, id, &columns, change.clone()).await?,
                None => reconciler.poller.mark_stale(ancestor),
            }
        }
        Ok(())
    }

    /// Applies a change to one table. The cells of `change` are in the stream's order, and `columns` puts them in the
    /// table's order.
    async fn apply(
        &mut self,
        reconciler: &mut Reconciler,
        tables: &mut Tables<PostgresLog>,
        id: Arc<TableId>,
        columns: &ColumnMatch,
        change: RowChange<'_>,
    ) -> Result<()> {
        let (old, mut new) =
            (change.old.map(|row| columns.to_table_order(row)), change.new.map(|row| columns.to_table_order(row)));
        if let (Some(old), Some(new)) = (&old, &mut new) {
            // If the change has an old row, that row supplies the unchanged values: those of the key, or those of all
            // columns.
            for (new, old) in
                new.iter_mut().zip(old).filter(|(new, old)| **new == Cell::Unchanged && **old != Cell::Null)
            {
                *new = *old;
            }
        }
        let (table, change) =
            (&columns.table, RowChange { old, new, old_is_whole: columns.has_whole_old_rows, ..change });
        // If a change of a polled table cannot be applied, `admit_row` marks the table for a new copy.
        if table.is_polled && !reconciler.poller.admit_row(table, &change) {
            return Ok(());
        }
        // In a table with generated columns, every column has a `cast`, which is its type and collation in SQL. In any
        // other table, none has.
        let has_generated_columns = table.columns.first().is_some_and(|column| column.cast.is_some());
        if !has_generated_columns {
            return match row_change::write(reconciler, tables, &id, table, change).await {
                Err(error) if error.is_table_fault() => tables.fail_table(&id, error).await,
                outcome => outcome,
            };
        }
        self.awaiting_generated.push(id, &change);
        if self.awaiting_generated.is_full() { self.flush(reconciler, tables).await } else { Ok(()) }
    }
}
