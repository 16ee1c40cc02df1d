//! Turns row events into changes of the followed tables.

use std::sync::Arc;

use super::decoder::{Images, RowDecoder, remove_places};
use super::events::{Cell, RowsEvent, TableMap, table_number};
use super::log::MySqlLog;
use super::table::Table;
use super::{copy, mariadb};
use crate::changelog::{RowKind, TableId};
use crate::error::{Error, Kind as ErrorKind, Result};
use crate::sources::database::{Shape, Tables};
use crate::sources::mysql_dialect::ColumnType;

/// The server numbers a table afresh whenever it reopens it, so old routes pile up.
const MOST_ROUTES: usize = 10_000;
const MISFITS_ALLOWED: u32 = 3;
pub const TABLE_MAP: u8 = 19;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
}

pub struct Route {
    pub event: Vec<u8>,
    pub map: Arc<TableMap>,
    /// Set once the map is found to fit a shape.
    decoder: Option<Arc<RowDecoder>>,
}

pub fn malformed() -> Error {
    Error::data("the log has a row event that cannot be read").help("sync into a new warehouse, and report this")
}

impl MySqlLog {
    /// Takes a table map, or any kind of event with rows.
    pub(super) async fn row_event(&mut self, tables: &mut Tables<Self>, code: u8, body: &[u8]) -> Result<()> {
        let number = table_number(body).ok_or_else(malformed)?;
        if code == TABLE_MAP {
            if self.routes.get(&number).is_none_or(|route| route.event != body) {
                let map = Arc::new(TableMap::parse(body).ok_or_else(malformed)?);
                self.routes.insert(number, Route { event: body.to_vec(), map, decoder: None });
            }
            self.statement_maps.push(number);
            return Ok(());
        }
        let mut event = RowsEvent::parse(code, body).ok_or_else(malformed)?;
        if event.images.is_empty() || self.hold(tables, code, body)? {
            return Ok(());
        }
        let inflated;
        if event.compressed {
            inflated = mariadb::inflate(event.images).ok_or_else(malformed)?;
            event.images = &inflated;
        }
        let map = self.route(body)?.map.clone();
        let touched = &mut self.transaction.get_or_insert_default().touched;
        if !touched.contains(&map.table) {
            touched.insert(map.table.clone());
        }
        self.mark_stale_after_rows(tables, &map, event);
        if event.ends_statement {
            self.statement_maps.clear();
        }
        self.rows(tables, &map.table, number, event).await?;
        self.cascade(tables, &map.table, number, event).await
    }

    pub(super) fn route(&self, event: &[u8]) -> Result<&Route> {
        table_number(event).and_then(|number| self.routes.get(&number)).ok_or_else(malformed)
    }

    /// For between transactions, as each one maps its tables again.
    pub(super) fn forget_old_routes(&mut self) {
        if self.routes.len() > MOST_ROUTES {
            self.routes.clear();
        }
    }

    async fn rows(&mut self, tables: &mut Tables<Self>, id: &TableId, number: u64, event: RowsEvent<'_>) -> Result<()> {
        if let Some(table) =
            self.target(tables, id).filter(|it| it.columns.iter().any(|it| !it.labels_in_doubt.is_empty()))
            && let Some(decoder) = self.decoder(number, &table).await?
        {
            self.spell_labels(tables, id, &decoder, event).await?;
        }
        let Some(table) = self.target(tables, id) else { return Ok(()) };
        if tables.snapshot(id).is_some_and(|it| it.sees_none.as_ref().is_none_or(|end| self.is_before(end))) {
            let reason = "it has no key, and was written just as its copy began; a key, or the privilege LOCK TABLES, prevents this";
            return self.copy_table_again(tables, id, reason).await;
        }
        let Some(decoder) = self.decoder(number, &table).await? else { return self.misfit(tables, id).await };
        if let Some(followed) = tables.get_mut(id) {
            followed.rows.builder.commit_millis = self.config.server.wants_commit_times().then_some(self.event_time.0);
        }
        let outcome = match event.whole_rows {
            true => whole_rows(tables, id, &decoder, event),
            false => self.partial_rows(tables, id, &decoder, event).await,
        };
        match outcome {
            // The copy's shape can be ahead of the log in ways that a table map does not show, such as ENUM labels.
            Err(error) if error.kind() == ErrorKind::Data && tables.is_copying(id) => {
                self.misfit(tables, id).await.map_err(|_| error)
            }
            outcome => {
                outcome?;
                tables.send_if_due(id).await
            }
        }
    }

    /// Values that an update leaves out come from the lake. During a copy it may not have them yet, and the source is
    /// asked for the row as it is now.
    async fn partial_rows(
        &mut self,
        tables: &mut Tables<Self>,
        id: &TableId,
        decoder: &RowDecoder,
        mut event: RowsEvent<'_>,
    ) -> Result<()> {
        let mut images = Images::default();
        while decoder.next(&mut event, &mut images)? {
            let Images { old, new } = &images;
            let columns = 0..decoder.table.columns.len();
            let identified = |index: usize| old.get(index) != Some(&Cell::Absent);
            let identified = if decoder.key.is_empty() {
                columns.clone().all(identified)
            } else {
                decoder.key.iter().copied().all(identified)
            };
            let is_unknown = |index: usize| match new.get(index) {
                Some(Cell::Absent) if !old.is_empty() => decoder.table.columns[index].changes_unseen,
                Some(cell @ (Cell::Absent | Cell::Differences(_))) => {
                    decoder.value(index, *cell, old.get(index)).is_err()
                }
                _ => false,
            };
            let unknown = columns.clone().any(is_unknown);
            let needs_lake = !old.is_empty() && columns.clone().any(|index| new.get(index) == Some(&Cell::Absent));
            if (unknown || needs_lake) && !tables.note_partial_row(id) {
                return self
                    .copy_table_again(tables, id, "both a cascade and a partial row came during its copy")
                    .await;
            }
            let may_read_again = identified && (unknown || needs_lake) && tables.is_copying(id);
            let key = if may_read_again { copy::key_condition(decoder, new) } else { None };
            // A value that the lake cannot supply either is read like those of a row that has moved.
            let key = key.filter(|_| tables.must_read_again(id, unknown || decoder.changes_key(&images)));
            if key.is_some() {
                self.wait_until_visible().await?;
            } else if unknown || !identified {
                let reason =
                    "a session logged too little of its rows (see binlog_row_image and binlog_row_value_options)";
                return self.copy_table_again(tables, id, reason).await;
            }
            let Some(followed) = tables.get_mut(id) else { return Ok(()) };
            let Some(key) = key else {
                decoder.append(&mut followed.rows, &images)?;
                continue;
            };
            for image in [old, new].into_iter().filter(|image| !image.is_empty()) {
                decoder.append_old(&mut followed.rows, image, RowKind::Delete)?;
            }
            copy::read_again(&mut self.connection, id, &key, followed).await?;
        }
        Ok(())
    }

    /// `None` if the rows are not of the table's shape.
    pub(super) async fn decoder(&mut self, number: u64, table: &Arc<Table>) -> Result<Option<Arc<RowDecoder>>> {
        let route = self.routes.get_mut(&number).ok_or_else(malformed)?;
        if route.decoder.as_ref().is_some_and(|decoder| Arc::ptr_eq(&decoder.table, table)) {
            return Ok(route.decoder.clone());
        }
        let Some(logged) = route.map.columns.clone() else { return Ok(None) };
        let mut stored = logged.clone();
        let has_all_columns = match &table.unseen_places {
            Some(places) => {
                remove_places(&mut stored, places);
                stored.len() >= table.columns.len()
            }
            None => stored.len() == table.columns.len() + table.hidden_columns,
        };
        if !has_all_columns || !stored.iter().zip(&table.columns).all(|(stored, column)| stored.fits(&column.kind)) {
            return Ok(None);
        }
        let mut charsets = Vec::new();
        for column in &table.columns {
            charsets.push(match &column.kind {
                ColumnType::Text(encoding) => Some(self.charsets.get(&mut self.connection, &encoding.charset).await?),
                _ => None,
            });
        }
        route.decoder =
            Some(Arc::new(RowDecoder { table: table.clone(), logged, stored, charsets, key: table.schema().key }));
        Ok(route.decoder.clone())
    }

    async fn misfit(&mut self, tables: &mut Tables<Self>, id: &TableId) -> Result<()> {
        let before = tables.shape(id).cloned();
        self.copy_table_again(tables, id, "the log has its rows in another shape than expected").await?;
        let unexplained = before.zip(tables.shape(id)).is_some_and(|(before, now)| before.same_columns(now));
        let count = self.misfits.entry(id.clone()).or_default();
        *count = if unexplained { *count + 1 } else { 0 };
        if *count > MISFITS_ALLOWED {
            return Err(Error::data(format!("the log's rows of {id} do not match its columns in the catalog"))
                .help("grant SELECT on all of its columns, or leave it out with --exclude"));
        }
        Ok(())
    }
}

fn whole_rows(tables: &mut Tables<MySqlLog>, id: &TableId, decoder: &RowDecoder, mut event: RowsEvent) -> Result<()> {
    let (Some(followed), mut images) = (tables.get_mut(id), Images::default()) else { return Ok(()) };
    while decoder.next(&mut event, &mut images)? {
        decoder.append(&mut followed.rows, &images)?;
    }
    Ok(())
}
