//! Turns row events into changes of the followed tables.

use std::sync::Arc;

use super::catalog::Table;
use super::charset::Charset;
use super::events::{RowsEvent, Stored, TableMap, table_number};
use super::log::MySqlLog;
use super::types::Kind;
use super::values;
use crate::changelog::{Datum, RowKind, TableId};
use crate::error::{Error, Result};
use crate::sources::database::Tables;
use crate::sources::rows::Rows;

/// The server numbers a table afresh whenever it reopens it, so old routes pile up.
const MOST_ROUTES: usize = 10_000;
const MISFITS_ALLOWED: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
    /// An update that has JSON values as differences.
    PartialUpdate,
}

pub struct Route {
    event: Vec<u8>,
    map: Arc<TableMap>,
    /// Set once the map is found to fit a shape.
    decoder: Option<Arc<RowDecoder>>,
}

struct RowDecoder {
    table: Arc<Table>,
    stored: Vec<Stored>,
    charsets: Vec<Option<Arc<Charset>>>,
}

fn malformed() -> Error {
    Error::data("the log has a row event that cannot be read").help("sync into a new warehouse, and report this")
}

impl MySqlLog {
    pub(super) fn table_map(&mut self, event: &[u8]) -> Result<()> {
        let number = table_number(event).ok_or_else(malformed)?;
        if self.routes.get(&number).is_none_or(|route| route.event != event) {
            let map = Arc::new(TableMap::parse(event).ok_or_else(malformed)?);
            self.routes.insert(number, Route { event: event.to_vec(), map, decoder: None });
        }
        Ok(())
    }

    /// For between transactions, as each one maps its tables again.
    pub(super) fn forget_old_routes(&mut self) {
        if self.routes.len() > MOST_ROUTES {
            self.routes.clear();
        }
    }

    pub(super) async fn rows(
        &mut self,
        tables: &mut Tables<Self>,
        operation: Operation,
        event: &[u8],
        has_extras: bool,
    ) -> Result<()> {
        let number = table_number(event).ok_or_else(malformed)?;
        let updates = matches!(operation, Operation::Update | Operation::PartialUpdate);
        let mut rows = RowsEvent::parse(event, has_extras, updates).ok_or_else(malformed)?;
        if rows.images.is_empty() {
            return Ok(());
        }
        rows.whole_rows &= operation != Operation::PartialUpdate;
        let map = self.routes.get(&number).ok_or_else(malformed)?.map.clone();
        let id = &map.table;
        let cascaded = self.cascaded(tables, operation, &map, rows);
        let transaction = self.transaction.get_or_insert_default();
        if !transaction.touched.contains(id) {
            transaction.touched.insert(id.clone());
        }
        if transaction.xid.is_some() {
            transaction.touched.extend(cascaded);
            return Ok(());
        }
        for child in cascaded {
            self.copy_again(tables, &child, &format!("a foreign key's action on a change of {id} is not in the log"))
                .await?;
        }

        let Some(table) = self.target(tables, id) else { return Ok(()) };
        if !rows.whole_rows {
            return self.copy_again(tables, id, "a session logged only parts of its rows (see binlog_row_image)").await;
        }
        let Some(decoder) = self.decoder(number, &table).await? else { return self.misfit(tables, id).await };
        let Some(followed) = tables.get_mut(id) else { return Ok(()) };
        let outcome = decoder.append_all(&mut followed.rows, operation, rows);
        let full = followed.rows.builder.is_full();
        match outcome {
            // The copy's shape can be ahead of the log in ways that a table map does not show, such as ENUM labels.
            Err(error) if tables.is_copying(id) => self.misfit(tables, id).await.map_err(|_| error),
            outcome => {
                outcome?;
                tables.send_if_due(id, full).await
            }
        }
    }

    /// `None` if the rows are not of the table's shape.
    async fn decoder(&mut self, number: u64, table: &Arc<Table>) -> Result<Option<Arc<RowDecoder>>> {
        let route = self.routes.get_mut(&number).ok_or_else(malformed)?;
        if route.decoder.as_ref().is_some_and(|decoder| Arc::ptr_eq(&decoder.table, table)) {
            return Ok(route.decoder.clone());
        }
        let fits = |stored: &Vec<Stored>| {
            stored.len() == table.columns.len()
                && stored.iter().zip(&table.columns).all(|(stored, column)| stored.fits(&column.kind))
        };
        let Some(stored) = route.map.columns.clone().filter(fits) else { return Ok(None) };
        let mut charsets = Vec::new();
        for column in &table.columns {
            charsets.push(match &column.kind {
                Kind::Text { charset, .. } => Some(self.charsets.get(&mut self.connection, charset).await?),
                _ => None,
            });
        }
        route.decoder = Some(Arc::new(RowDecoder { table: table.clone(), stored, charsets }));
        Ok(route.decoder.clone())
    }

    async fn misfit(&mut self, tables: &mut Tables<Self>, id: &TableId) -> Result<()> {
        let before = tables.shape(id).cloned();
        self.copy_again(tables, id, "the log has its rows in another shape than expected").await?;
        let unexplained = before.zip(tables.shape(id)).is_some_and(|(before, now)| before.same_columns(now));
        let count = self.misfits.entry(id.clone()).or_default();
        *count = if unexplained { *count + 1 } else { 0 };
        if *count > MISFITS_ALLOWED {
            return Err(Error::data(format!("the log's rows of {id} do not match its columns in the catalog"))
                .help("grant SELECT on all of its columns, or leave it out with --exclude"));
        }
        Ok(())
    }

    /// The tables whose rows this event may have changed through foreign keys.
    fn cascaded(&self, tables: &Tables<Self>, operation: Operation, map: &TableMap, rows: RowsEvent) -> Vec<TableId> {
        if operation == Operation::Insert || !rows.foreign_keys_checked {
            return Vec::new();
        }
        let changes = |column: &str| {
            let stored = map.columns.as_ref().filter(|_| rows.whole_rows)?;
            let index = self.target(tables, &map.table)?.position_of(column)?;
            let (mut rows, mut old, mut new) = (rows, Vec::new(), Vec::new());
            while !rows.images.is_empty() && old.get(index) == new.get(index) {
                rows.next_image(stored, &mut old).and(rows.next_image(stored, &mut new))?;
            }
            Some(old.get(index) != new.get(index))
        };
        let acting = self.memo.cascades.to(&map.table).filter(|reference| match operation {
            Operation::Delete => reference.on_delete,
            _ => reference.on_update && changes(&reference.parent_column).unwrap_or(true),
        });
        self.memo
            .cascades
            .with_descendants(acting.map(|reference| reference.child.clone()).collect())
            .into_iter()
            .collect()
    }
}

impl RowDecoder {
    fn append_all(&self, rows: &mut Rows, operation: Operation, mut event: RowsEvent) -> Result<()> {
        let (mut old, mut new) = (Vec::with_capacity(self.stored.len()), Vec::with_capacity(self.stored.len()));
        while !event.images.is_empty() {
            if operation != Operation::Insert {
                event.next_image(&self.stored, &mut old).ok_or_else(malformed)?;
            }
            if operation != Operation::Delete {
                event.next_image(&self.stored, &mut new).ok_or_else(malformed)?;
            }
            let same_key = rows.schema.key.iter().all(|&index| old.get(index) == new.get(index));
            if !old.is_empty() && !same_key {
                self.append(rows, &old, RowKind::Delete)?;
            }
            if !new.is_empty() {
                self.append(rows, &new, if same_key { RowKind::Update } else { RowKind::Insert })?;
            }
        }
        Ok(())
    }

    fn append(&self, rows: &mut Rows, cells: &[Option<&[u8]>], kind: RowKind) -> Result<()> {
        for (index, (column, cell)) in self.table.columns.iter().zip(cells).enumerate() {
            let cell = cell.filter(|_| kind != RowKind::Delete || rows.schema.key.contains(&index));
            rows.put(
                index,
                cell.map_or(Ok(Datum::Null), |bytes| values::decode(column, self.charsets[index].as_deref(), bytes)),
            )?;
        }
        rows.builder.end_row(kind);
        Ok(())
    }
}
