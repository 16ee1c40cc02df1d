//! Turns the stream's row and truncate messages into changes of the followed tables.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::connection::literal;
use super::log::PostgresLog;
use super::pgoutput::{Cell, Tuple};
use super::route::Fit;
use super::snapshot::{Transaction, wait_until_visible};
use super::table::{Table, TableColumn};
use super::text_values;
use crate::changelog::{Datum, OldRows, RowKind, TableId};
use crate::error::{Error, Kind, Result};
use crate::sources::database::{Log, Tables, truncate};
use crate::sources::rows::Rows;

/// Past this many, the transactions that a snapshot has to see are waited for, and forgotten.
const MOST_UNCONFIRMED: usize = 4096;

/// A change of one row, with a cell for each of the table's columns.
#[derive(Clone)]
pub struct RowChange<'a> {
    pub transaction: Transaction,
    pub is_update: bool,
    pub old: Option<Tuple<'a>>,
    /// Otherwise the old row has NULL outside its identity.
    pub old_is_whole: bool,
    pub new: Option<Tuple<'a>>,
}

impl RowChange<'_> {
    pub fn changes_key(&self, table: &Table) -> bool {
        let differ = |(old, new): (&Tuple, &Tuple)| table.key.iter().any(|&index| old.get(index) != new.get(index));
        self.old.as_ref().zip(self.new.as_ref()).is_some_and(|rows| table.key.is_empty() || differ(rows))
    }
}

impl PostgresLog {
    /// The followed table with this oid, unless its copy holds the transaction.
    pub(super) async fn target(
        &mut self,
        tables: &Tables<Self>,
        transaction: Transaction,
        oid: u32,
    ) -> Result<Option<(Arc<TableId>, Arc<Table>)>> {
        let Some(id) = self.reviewer.names.get(&oid).cloned() else { return Ok(None) };
        let Some(table) = tables.shape(&id).filter(|table| !table.ignores_log) else { return Ok(None) };
        let awaits_start = tables.awaits_start(&id);
        if awaits_start || table.polled {
            if self.unconfirmed.last() != Some(&transaction.xid) {
                self.unconfirmed.push(transaction.xid);
            }
            if self.unconfirmed.len() > MOST_UNCONFIRMED {
                self.wait_until_all_is_visible().await?;
            }
        }
        let is_copied = match tables.snapshot(&id) {
            Some(snapshot) => snapshot.sees(transaction),
            None => transaction.commit < table.copied_from,
        };
        Ok((!is_copied && !awaits_start).then(|| (id, table.clone())))
    }

    pub(super) async fn truncate(
        &mut self,
        tables: &mut Tables<Self>,
        transaction: Transaction,
        oids: &[u32],
    ) -> Result<()> {
        self.generate(tables).await?;
        self.reviewer.truncated_by.extend(oids.iter().map(|&oid| (oid, transaction.xid)));
        let ancestors = oids.iter().filter_map(|oid| self.reviewer.ancestors.get(oid)).flatten();
        for oid in BTreeSet::from_iter(oids.iter().chain(ancestors).copied()) {
            match self.target(tables, transaction, oid).await? {
                Some((id, table)) if table.polled => {
                    self.truncate_polled(tables, transaction, (&id, &table), oids).await?
                }
                Some((id, _)) => truncate(self, tables, &id).await?,
                None => {}
            }
        }
        Ok(())
    }

    pub(super) async fn row(&mut self, tables: &mut Tables<Self>, oid: u32, change: RowChange<'_>) -> Result<()> {
        let target = self.fitting_target(tables, oid, &change).await?;
        if self.reviewer.ancestors.contains_key(&oid) {
            self.inherited_row(tables, oid, &change).await?;
        }
        match target {
            Some((id, fit)) => self.apply(tables, id, &fit, change).await,
            None => Ok(()),
        }
    }

    /// Takes a change with the cells that the stream has sent.
    pub(super) async fn apply(
        &mut self,
        tables: &mut Tables<Self>,
        id: Arc<TableId>,
        fit: &Fit,
        change: RowChange<'_>,
    ) -> Result<()> {
        let (old, mut new) = (change.old.map(|row| fit.arrange(row)), change.new.map(|row| fit.arrange(row)));
        if let (Some(old), Some(new)) = (&old, &mut new) {
            // An old image, where there is one, has the untouched values of the key or of the whole row.
            for (new, old) in
                new.iter_mut().zip(old).filter(|(new, old)| **new == Cell::Unchanged && **old != Cell::Null)
            {
                *new = *old;
            }
        }
        let change = RowChange { old, new, old_is_whole: fit.has_whole_old_rows, ..change };
        if fit.table.polled && !self.admit_polled(&fit.table, &change) {
            return Ok(());
        }
        match fit.table.columns.first().is_some_and(|column| column.cast.is_some()) {
            true => self.generate_later(tables, id, &change).await,
            false => self.write(tables, &id, &fit.table, change).await,
        }
    }

    /// Like `target`, but first brings the table's shape up to how the stream describes it.
    async fn fitting_target(
        &mut self,
        tables: &mut Tables<Self>,
        oid: u32,
        change: &RowChange<'_>,
    ) -> Result<Option<(Arc<TableId>, Arc<Fit>)>> {
        let transaction = change.transaction;
        // A partition is described just before its first row, which comes under the name of its table.
        let partition = self.described.take().filter(|described| *described != oid);
        if let Some(partition) = partition
            && let Some((id, _)) = self.target(tables, transaction, partition).await?
        {
            self.copy_again(tables, &id, "it was a partition of another table for a while").await?;
        }
        while let Some((id, table)) = self.target(tables, transaction, oid).await? {
            let route = self
                .routes
                .get_mut(&oid)
                .ok_or_else(|| Error::internal("a row came before its table's description"))?;
            let is_reviewed = || self.reviewer.read_at.sees(transaction);
            let reason = if !route.is_matched() && !is_reviewed() {
                None
            } else if partition.is_some_and(|oid| table.storage.iter().all(|storage| storage.oid != oid)) {
                Some("a partition was added and removed again")
            } else if let Some(fit) = route.fit(&table, transaction) {
                let described = partition.and_then(|partition| self.routes.get(&oid).zip(self.routes.get(&partition)));
                if described
                    .is_some_and(|(route, partition)| !table.polled && !route.is_identified_in(partition, &table))
                {
                    Some("a partition had another replica identity for a while")
                } else if change.new.as_ref().is_none_or(|new| fit.has_current_labels(new, transaction)) {
                    return Ok(Some((id, fit)));
                } else {
                    is_reviewed().then_some("the log has an enum label that has been renamed since")
                }
            } else {
                Some("the log has its rows in a shape that it no longer has")
            };
            match reason {
                Some(reason) => self.copy_again(tables, &id, reason).await?,
                None => {
                    wait_until_visible(&self.reviewer.connection, &[transaction.xid]).await?;
                    self.review_catalog(tables).await?;
                }
            }
        }
        Ok(None)
    }

    pub(super) async fn write(
        &mut self,
        tables: &mut Tables<Self>,
        id: &TableId,
        table: &Table,
        change: RowChange<'_>,
    ) -> Result<()> {
        if table.polled {
            self.add_to_checksum(table, &change);
        }
        let key_changed = change.changes_key(table);
        let mut found = None;
        if let Some(new) = change.new.as_ref().filter(|new| new.contains(&Cell::Unchanged))
            && tables.must_read_again(id, key_changed)
        {
            found = match self.read_by_key(change.transaction, id, table, new, table.columns.iter()).await {
                Err(error) if error.kind() == Kind::Data => {
                    return self.reviewer.copy_again(tables, id, "it changed while it was being read").await;
                }
                outcome => Some(outcome?),
            };
        }
        let Some(followed) = tables.get_mut(id) else { return Ok(()) };
        let rows = &mut followed.rows;
        rows.builder.commit_millis = self.reviewer.server.wants_commit_times().then_some(change.transaction.time.0);
        let old_row = if change.old_is_whole { OldRows::Whole } else { OldRows::Partial };
        if let Some(old) = change.old.as_ref().filter(|_| key_changed || change.new.is_none()) {
            append_old(rows, table, old, RowKind::Delete, old_row)?;
        }
        match (&change.new, found) {
            (Some(new), None) => {
                let kind = if change.is_update && !key_changed { RowKind::Update } else { RowKind::Insert };
                if let Some(old) = change.old.as_ref().filter(|_| kind == RowKind::Update && rows.old_images) {
                    append_old(rows, table, old, RowKind::Before, old_row)?;
                }
                append(rows, table, new, kind, key_changed)?;
            }
            (Some(new), Some(found)) => {
                append_old(rows, table, new, RowKind::Delete, OldRows::Partial)?;
                if let Some(found) = found {
                    append(rows, table, &Vec::from_iter(found.iter().map(Cell::from)), RowKind::Insert, false)?;
                }
            }
            (None, _) => {}
        }
        tables.send_if_due(id).await
    }

    /// What the row with this one's key holds now, which is no older than the transaction.
    pub(super) async fn read_by_key(
        &self,
        transaction: Transaction,
        id: &TableId,
        table: &Table,
        row: &[Cell<'_>],
        columns: impl Iterator<Item = &TableColumn>,
    ) -> Result<Option<Vec<Option<String>>>> {
        let columns = Vec::from_iter(columns.map(TableColumn::sql)).join(", ");
        let key = table.key.iter().map(|&index| match row.get(index) {
            Some(Cell::Text(text)) => literal(&String::from_utf8_lossy(text)),
            _ => "NULL".to_owned(),
        });
        let (relation, key) = (table.relation(id), Vec::from_iter(key).join(", "));
        let connection = &self.reviewer.connection;
        if !self.reviewer.read_at.sees(transaction) {
            wait_until_visible(connection, &[transaction.xid]).await?;
        }
        let names = table.names_condition(id, self.reviewer.has_masks);
        let sql = format!("SELECT {columns} FROM {relation} WHERE {names} AND ({}) = ({key})", table.key_list());
        self.reviewer.watch.retry(connection, || connection.first_as_text(&sql)).await
    }
}

fn append(rows: &mut Rows, table: &Table, cells: &[Cell], kind: RowKind, key_changed: bool) -> Result<()> {
    for (index, column) in table.columns.iter().enumerate() {
        match cells.get(index) {
            Some(Cell::Text(text)) => rows.put(index, text_values::decode(&column.mapping.lake, text))?,
            Some(Cell::Unchanged) => rows.put_absent(index, key_changed)?,
            _ => rows.put(index, Ok(Datum::Null))?,
        }
    }
    rows.builder.end_row(kind);
    Ok(())
}

/// `logged` says whether the cells are the whole row.
fn append_old(rows: &mut Rows, table: &Table, cells: &[Cell], kind: RowKind, mut logged: OldRows) -> Result<()> {
    for (index, column) in table.columns.iter().enumerate() {
        let identifies = table.key.is_empty() || table.key.contains(&index);
        match cells.get(index).filter(|_| identifies || rows.old_images) {
            Some(Cell::Text(text)) => rows.put(index, text_values::decode(&column.mapping.lake, text))?,
            Some(Cell::Null) => rows.put(index, Ok(Datum::Null))?,
            Some(Cell::Unchanged) if identifies || kind == RowKind::Before => rows.put_absent(index, false)?,
            _ => {
                logged = OldRows::Partial;
                rows.put(index, Ok(Datum::Null))?
            }
        }
    }
    rows.builder.end_row_as(kind, logged);
    Ok(())
}
