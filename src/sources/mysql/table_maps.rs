//! The table maps that the log has sent. A row event names its table only by the number of such a map.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::decoder::{RowDecoder, remove_positions};
use super::log::MySqlTables;
use super::row_events::{TableMap, malformed_row_event, table_map_id};
use super::session::Session;
use super::table::MySqlTable;
use crate::changelog::TableId;
use crate::error::Result;
use crate::sources::database::SourceSchema;
use crate::sources::mysql_dialect::ColumnType;

/// The limit on cached maps. The server gives a table a new number whenever it reopens the table, so old maps
/// accumulate.
const MAX_CACHED_MAPS: usize = 10_000;

pub struct CachedTableMap {
    /// The raw body of the table map event.
    pub event_body: Vec<u8>,
    pub map: Arc<TableMap>,
    /// Set once the map is found to match a schema of its table.
    decoder: Option<Arc<RowDecoder>>,
}

#[derive(Default)]
pub struct TableMaps {
    by_id: HashMap<u64, CachedTableMap>,
    /// The numbers of the maps that the current statement has sent.
    statement_map_ids: Vec<u64>,
}

impl TableMaps {
    /// Registers a table map, given the body of its event.
    pub fn add(&mut self, number: u64, body: &[u8]) -> Result<()> {
        if self.by_id.get(&number).is_none_or(|known| known.event_body != body) {
            let map = Arc::new(TableMap::parse(body).ok_or_else(malformed_row_event)?);
            self.by_id.insert(number, CachedTableMap { event_body: body.to_vec(), map, decoder: None });
        }
        self.statement_map_ids.push(number);
        Ok(())
    }

    /// The map that a row event refers to.
    pub fn for_event(&self, body: &[u8]) -> Result<&CachedTableMap> {
        table_map_id(body).and_then(|number| self.by_id.get(&number)).ok_or_else(malformed_row_event)
    }

    pub fn end_statement(&mut self) {
        self.statement_map_ids.clear();
    }

    /// Old maps can be dropped between transactions, because each transaction maps its tables again.
    pub fn end_transaction(&mut self) {
        if self.by_id.len() > MAX_CACHED_MAPS {
            self.by_id.clear();
        }
        self.end_statement();
    }

    pub fn statement_has_several_maps(&self) -> bool {
        self.statement_map_ids.len() > 1
    }

    pub fn statement_maps(&self) -> impl Iterator<Item = &TableMap> {
        self.statement_map_ids.iter().filter_map(|number| Some(&*self.by_id.get(number)?.map))
    }

    /// Returns the followed tables that the current statement may cascade to and whose foreign keys the user may not
    /// see. Only MariaDB hides foreign keys. It sends a table map for every table that a cascade can reach, so it maps
    /// the `written` table twice if a cascade can lead back to that table.
    pub fn unreadable_key_targets(&self, tables: &MySqlTables, written: &TableId) -> BTreeSet<TableId> {
        if !self.statement_has_several_maps() {
            return BTreeSet::new();
        }
        let mapped = || self.statement_maps().map(|map| &map.table);
        let is_reached = |id: &&TableId| *id != written || mapped().filter(|other| other == id).count() > 1;
        mapped()
            .filter(|id| tables.source_schema(id).is_some_and(|table| table.has_unreadable_foreign_keys))
            .filter(is_reached)
            .cloned()
            .collect()
    }

    /// The decoder for the rows of a map. `None` if those rows do not match the table's schema.
    pub async fn decoder(
        &mut self,
        session: &mut Session,
        number: u64,
        table: &Arc<MySqlTable>,
    ) -> Result<Option<Arc<RowDecoder>>> {
        let known = self.by_id.get_mut(&number).ok_or_else(malformed_row_event)?;
        if known.decoder.as_ref().is_some_and(|decoder| Arc::ptr_eq(&decoder.table, table)) {
            return Ok(known.decoder.clone());
        }
        let Some(logged_columns) = known.map.columns.clone() else { return Ok(None) };
        let mut visible_columns = logged_columns.clone();
        // A user with only column grants does not see all columns, and more of them may follow the last visible one.
        // Otherwise the only extra columns are those in which MariaDB stores the hashes of long unique keys.
        let has_all_columns = match &table.ungranted_positions {
            Some(places) => {
                remove_positions(&mut visible_columns, places);
                visible_columns.len() >= table.columns.len()
            }
            None => visible_columns.len() == table.columns.len() + table.hash_column_count,
        };
        if !has_all_columns
            || !visible_columns
                .iter()
                .zip(&table.columns)
                .all(|(visible_columns, column)| visible_columns.can_store(&column.kind))
        {
            return Ok(None);
        }
        let mut charsets = Vec::new();
        for column in &table.columns {
            charsets.push(match &column.kind {
                ColumnType::Text(encoding) => Some(session.charset(&encoding.charset).await?),
                _ => None,
            });
        }
        let key = table.schema().key;
        known.decoder =
            Some(Arc::new(RowDecoder { table: table.clone(), logged_columns, visible_columns, charsets, key }));
        Ok(known.decoder.clone())
    }
}
