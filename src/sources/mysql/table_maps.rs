//! The table maps that the log has sent. A row event names its table only by the number of such a map.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::decoder::{RowDecoder, remove_places};
use super::log::MySqlTables;
use super::row_events::{TableMap, malformed, table_number};
use super::session::Session;
use super::table::MySqlTable;
use crate::changelog::TableId;
use crate::error::Result;
use crate::sources::database::SourceSchema;
use crate::sources::mysql_dialect::ColumnType;

/// The limit on cached maps. The server gives a table a new number whenever it reopens the table, so old maps
/// accumulate.
const MOST_MAPS: usize = 10_000;

pub struct KnownMap {
    /// The raw body of the table map event.
    pub event: Vec<u8>,
    pub map: Arc<TableMap>,
    /// Set once the map is found to match a schema of its table.
    decoder: Option<Arc<RowDecoder>>,
}

#[derive(Default)]
pub struct TableMaps {
    by_number: HashMap<u64, KnownMap>,
    /// The numbers of the maps that the current statement has sent.
    of_statement: Vec<u64>,
}

impl TableMaps {
    /// Registers a table map, given the body of its event.
    pub fn add(&mut self, number: u64, body: &[u8]) -> Result<()> {
        if self.by_number.get(&number).is_none_or(|known| known.event != body) {
            let map = Arc::new(TableMap::parse(body).ok_or_else(malformed)?);
            self.by_number.insert(number, KnownMap { event: body.to_vec(), map, decoder: None });
        }
        self.of_statement.push(number);
        Ok(())
    }

    /// The map that a row event refers to.
    pub fn of_event(&self, body: &[u8]) -> Result<&KnownMap> {
        table_number(body).and_then(|number| self.by_number.get(&number)).ok_or_else(malformed)
    }

    pub fn end_statement(&mut self) {
        self.of_statement.clear();
    }

    /// Old maps can be dropped between transactions, because each transaction maps its tables again.
    pub fn end_transaction(&mut self) {
        if self.by_number.len() > MOST_MAPS {
            self.by_number.clear();
        }
        self.end_statement();
    }

    pub fn statement_has_several(&self) -> bool {
        self.of_statement.len() > 1
    }

    pub fn of_statement(&self) -> impl Iterator<Item = &TableMap> {
        self.of_statement.iter().filter_map(|number| Some(&*self.by_number.get(number)?.map))
    }

    /// Returns the followed tables that the current statement may cascade to and whose foreign keys the user may not
    /// see. Only MariaDB hides foreign keys. It sends a table map for every table that a cascade can reach, so it maps
    /// the `written` table twice if a cascade can lead back to that table.
    pub fn reached_by_unseen_keys(&self, tables: &MySqlTables, written: &TableId) -> BTreeSet<TableId> {
        if !self.statement_has_several() {
            return BTreeSet::new();
        }
        let mapped = || self.of_statement().map(|map| &map.table);
        let is_reached = |id: &&TableId| *id != written || mapped().filter(|other| other == id).count() > 1;
        mapped()
            .filter(|id| tables.source_schema(id).is_some_and(|table| table.has_unseen_keys))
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
        let known = self.by_number.get_mut(&number).ok_or_else(malformed)?;
        if known.decoder.as_ref().is_some_and(|decoder| Arc::ptr_eq(&decoder.table, table)) {
            return Ok(known.decoder.clone());
        }
        let Some(logged) = known.map.columns.clone() else { return Ok(None) };
        let mut stored = logged.clone();
        let has_all_columns = match &table.unseen_places {
            Some(places) => {
                remove_places(&mut stored, places);
                stored.len() >= table.columns.len()
            }
            None => stored.len() == table.columns.len() + table.hidden_columns,
        };
        if !has_all_columns || !stored.iter().zip(&table.columns).all(|(stored, column)| stored.can_store(&column.kind))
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
        known.decoder = Some(Arc::new(RowDecoder { table: table.clone(), logged, stored, charsets, key }));
        Ok(known.decoder.clone())
    }
}
