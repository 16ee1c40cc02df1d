//! Turns the stream's row and truncate messages into changes of the followed tables.

use std::sync::Arc;

use super::catalog::Table;
use super::connection::{identifier, literal};
use super::log::{PostgresLog, Transaction};
use super::pgoutput::{Cell, Relation, Tuple};
use super::text_values;
use crate::changelog::{DataType, Datum, RowKind, TableId};
use crate::error::{Error, Result};
use crate::sources::database::Tables;
use crate::sources::rows::Rows;

pub struct Route {
    relation: Relation,
    /// The shape that the description was last found to fit.
    fits: Option<Arc<Table>>,
}

impl Route {
    pub fn new(relation: Relation) -> Self {
        Self { relation, fits: None }
    }

    /// The catalog can be ahead of the stream, so columns that were added later may be missing.
    fn check(&mut self, table: &Arc<Table>) -> bool {
        if self.fits.as_ref().is_some_and(|checked| Arc::ptr_eq(checked, table)) {
            return true;
        }
        let described = &self.relation.columns;
        let same_columns = described.iter().zip(&table.columns).all(|(sent, known)| {
            let same_scale = sent.modifier == known.modifier || !matches!(known.mapping.lake, DataType::Decimal { .. });
            sent.name == known.name && sent.type_oid == known.type_oid && same_scale
        });
        let has_key = table.key.iter().all(|&index| described.get(index).is_some_and(|column| column.in_identity));
        self.fits = (same_columns && has_key && described.len() <= table.columns.len()).then(|| table.clone());
        self.fits.is_some()
    }
}

impl PostgresLog {
    /// The followed table with this oid, unless its copy holds the transaction already.
    fn target(&self, tables: &Tables<Self>, transaction: Transaction, oid: u32) -> Option<(Arc<TableId>, Arc<Table>)> {
        let id = self.reviewer.names.get(&oid)?;
        let table = tables.shape(id).filter(|table| transaction.commit >= table.copied_from)?;
        Some((id.clone(), table.clone()))
    }

    pub(super) async fn truncate(
        &mut self,
        tables: &mut Tables<Self>,
        transaction: Transaction,
        oids: &[u32],
    ) -> Result<()> {
        for oid in oids {
            match self.target(tables, transaction, *oid) {
                Some((id, _)) if tables.is_copying(&id) => {
                    self.reviewer.copy_again(tables, &id, "it was truncated").await?
                }
                Some((id, _)) => tables.truncate(&id).await?,
                None => {}
            }
        }
        Ok(())
    }

    pub(super) async fn row(
        &mut self,
        tables: &mut Tables<Self>,
        transaction: Transaction,
        oid: u32,
        old: Option<Tuple<'_>>,
        new: Option<Tuple<'_>>,
    ) -> Result<()> {
        let Some((id, table)) = self.fitting_target(tables, transaction, oid).await? else { return Ok(()) };
        let reread;
        let mut new = new;
        let mut key_changed = false;
        if let (Some(old), Some(new)) = (&old, &mut new) {
            // An old image, where there is one, has the untouched values of the key or of the whole row.
            for (new, old) in
                new.iter_mut().zip(old).filter(|(new, old)| **new == Cell::Unchanged && **old != Cell::Null)
            {
                *new = *old;
            }
            key_changed = table.key.iter().any(|&index| old.get(index) != new.get(index));
        }
        if let Some(new) = new.as_mut().filter(|new| new.contains(&Cell::Unchanged))
            && (tables.is_copying(&id) || (key_changed && transaction.commit < table.read_ahead_to))
        {
            reread = match self.read_again(tables, transaction, &id, &table, new).await {
                Ok(values) => values,
                Err(error) if error.kind() != crate::error::Kind::Data => return Err(error),
                Err(_) => return self.reviewer.copy_again(tables, &id, "it changed while it was being read").await,
            };
            for (cell, value) in new.iter_mut().filter(|cell| **cell == Cell::Unchanged).zip(&reread) {
                *cell = value.as_ref().map_or(Cell::Null, |text| Cell::Text(text.as_bytes()));
            }
        }

        let Some(followed) = tables.get_mut(&id) else { return Ok(()) };
        if let Some(old) = old.as_ref().filter(|_| key_changed || new.is_none()) {
            append(&mut followed.rows, &table, old, RowKind::Delete, false)?;
        }
        if let Some(new) = &new {
            let kind = if old.is_some() && !key_changed { RowKind::Update } else { RowKind::Insert };
            append(&mut followed.rows, &table, new, kind, key_changed)?;
        }
        let full = followed.rows.builder.is_full();
        tables.send_if_due(&id, full).await
    }

    /// Like `target`, but first brings the table's shape into line with how the stream describes it.
    async fn fitting_target(
        &mut self,
        tables: &mut Tables<Self>,
        transaction: Transaction,
        oid: u32,
    ) -> Result<Option<(Arc<TableId>, Arc<Table>)>> {
        let mut reviewed = false;
        while let Some((id, table)) = self.target(tables, transaction, oid) {
            let route = self
                .routes
                .get_mut(&oid)
                .ok_or_else(|| Error::internal("a row came before its table's description"))?;
            if route.check(&table) {
                return Ok(Some((id, table)));
            }
            if std::mem::replace(&mut reviewed, true) {
                self.reviewer.copy_again(tables, &id, "the log has its rows in a shape that it no longer has").await?;
            } else {
                self.wait_until_visible(transaction).await?;
                self.reviewer.review(tables, None).await?;
            }
        }
        Ok(None)
    }

    async fn wait_until_visible(&self, transaction: Transaction) -> Result<()> {
        let sql = "SELECT FROM pg_locks WHERE locktype = 'transactionid' AND granted AND transactionid::text = $1";
        self.reviewer.connection.wait_while(sql, &[&transaction.xid.to_string()], "a commit to become visible").await
    }

    /// Reads a row's untouched values from the source, for when the lake may not have the row yet.
    ///
    /// They may be newer than this change, or gone. Then a later change in the log overwrites or deletes them, unless
    /// it moves the row to another key, which is why such moves are read again too, up to `read_ahead_to`.
    async fn read_again(
        &mut self,
        tables: &mut Tables<Self>,
        transaction: Transaction,
        id: &TableId,
        table: &Table,
        row: &[Cell<'_>],
    ) -> Result<Vec<Option<String>>> {
        let untouched = row.iter().zip(&table.columns).filter(|(cell, _)| **cell == Cell::Unchanged);
        let columns: Vec<String> = untouched.map(|(_, column)| identifier(&column.name)).collect();
        let key = table.key.iter().map(|&index| match row.get(index) {
            Some(Cell::Text(text)) => literal(&String::from_utf8_lossy(text)),
            _ => "NULL".to_owned(),
        });
        let (relation, key) = (table.relation(id), Vec::from_iter(key).join(", "));
        self.wait_until_visible(transaction).await?;
        let connection = &self.reviewer.connection;
        let sql = format!("SELECT {} FROM {relation} WHERE ({}) = ({key})", columns.join(", "), table.key_list());
        let values = connection.first_as_text(&sql).await?;
        tables.reshape(id, Table { read_ahead_to: connection.log_position().await?, ..table.clone() }).await?;
        if values.is_none() {
            tables.postpone_handover(id);
        }
        Ok(values.unwrap_or_else(|| vec![None; columns.len()]))
    }
}

fn append(rows: &mut Rows, table: &Table, cells: &[Cell], kind: RowKind, key_changed: bool) -> Result<()> {
    for (index, column) in table.columns.iter().enumerate() {
        match cells.get(index).filter(|_| kind != RowKind::Delete || table.key.contains(&index)) {
            Some(Cell::Text(text)) => rows.put(index, text_values::decode(&column.mapping.lake, text))?,
            Some(Cell::Unchanged) if !table.key.contains(&index) => rows.builder.push_absent(index, key_changed)?,
            _ => rows.put(index, Ok(Datum::Null))?,
        }
    }
    rows.builder.end_row(kind);
    Ok(())
}
