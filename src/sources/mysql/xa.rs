//! Buffers the rows of XA transactions. An XA transaction logs its rows when it is prepared, but may be rolled back
//! much later. So its events are buffered in memory and in checkpoints, and are decoded only at the commit. Until then,
//! the transaction's locks prevent changes to the definitions of its tables.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::codes::event::TABLE_MAP;
use super::log::MySqlTables;
use super::row_events::malformed_row_event;
use super::table_maps::TableMaps;
use crate::changelog::TableId;
use crate::error::Result;
use crate::units::MIB;

/// The limit on the total size of the buffered events of all pending transactions.
const MAX_BUFFERED_BYTES: usize = 16 * MIB;

/// The row events of one XA transaction.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BufferedXaEvents {
    /// Table maps and rows: each event's type, and its body in Base64.
    events: Vec<(u8, String)>,
    bytes: usize,
    /// The tables whose events are buffered.
    #[serde(rename = "kept")]
    buffered_tables: BTreeSet<TableId>,
    /// The tables whose events are not buffered. They are copied again at the commit, if they are followed by then.
    #[serde(rename = "lost")]
    pub tables_to_recopy: BTreeSet<TableId>,
    /// Whether an event has the values of a hidden column: one that is masked, excluded or not granted to the user. No
    /// checkpoint may hold such values.
    #[serde(skip)]
    has_hidden_values: bool,
}

impl BufferedXaEvents {
    /// Drops the events, so that their tables are copied again at the commit.
    pub fn discard_events(&mut self) {
        (self.events, self.bytes) = (Vec::new(), 0);
        self.tables_to_recopy.append(&mut self.buffered_tables);
    }

    /// The type code and the body of each event, in the order of the log.
    pub fn into_events(self) -> impl Iterator<Item = Result<(u8, Vec<u8>)>> {
        self.events
            .into_iter()
            .map(|(code, body)| Ok((code, BASE64_STANDARD.decode(body).map_err(|_| malformed_row_event())?)))
    }
}

pub struct XaTransactions {
    /// The transactions that are neither committed nor rolled back yet, by their id.
    prepared: BTreeMap<String, BufferedXaEvents>,
    /// The events of the transaction that is being read, if it is an XA transaction.
    current: Option<BufferedXaEvents>,
    /// The id of that transaction, once its `XA END` has been read.
    current_xid: String,
}

impl XaTransactions {
    pub fn new(prepared: BTreeMap<String, BufferedXaEvents>) -> Self {
        Self { prepared, current: None, current_xid: String::new() }
    }

    /// Returns the prepared transactions to store in a checkpoint. A transaction with values of hidden columns is
    /// stored without its events, so that a run that resumes from the checkpoint copies its tables again at the commit.
    pub fn for_checkpoint(&self) -> BTreeMap<String, BufferedXaEvents> {
        let mut saved = self.prepared.clone();
        saved.values_mut().filter(|held| held.has_hidden_values).for_each(BufferedXaEvents::discard_events);
        saved
    }

    pub fn start(&mut self) {
        self.current = Some(BufferedXaEvents::default());
    }

    pub fn current(&mut self) -> Option<&mut BufferedXaEvents> {
        self.current.as_mut()
    }

    pub fn set_xid(&mut self, xid: String) {
        self.current_xid = xid;
    }

    /// Buffers a row event until the commit if it is part of an XA transaction. Returns true in that case.
    pub fn buffer_if_xa(&mut self, tables: &MySqlTables, maps: &TableMaps, code: u8, event: &[u8]) -> Result<bool> {
        let Some(held) = &mut self.current else { return Ok(false) };
        let known = maps.for_event(event)?;
        let (map, table) = (&known.event_body, known.map.table.clone());
        let prepared_bytes: usize = self.prepared.values().map(|held| held.bytes).sum();
        held.tables_to_recopy.extend(maps.unreadable_key_targets(tables, &table));
        // Rows of tables that are not followed must not reach the lake, not even in a checkpoint.
        let bytes = map.len() + event.len();
        if tables.source_schema(&table).is_none()
            || held.tables_to_recopy.contains(&table)
            || prepared_bytes + held.bytes + bytes > MAX_BUFFERED_BYTES
        {
            held.tables_to_recopy.insert(table);
        } else {
            held.events.extend([(TABLE_MAP, BASE64_STANDARD.encode(map)), (code, BASE64_STANDARD.encode(event))]);
            held.bytes += bytes;
            held.has_hidden_values |= !held.buffered_tables.contains(&table) && has_hidden_columns(tables, &table);
            held.buffered_tables.insert(table);
        }
        Ok(true)
    }

    /// Handles `XA PREPARE`: stores the current transaction until its commit or rollback. If the same event
    /// `also_commits` the transaction, its events are returned instead.
    pub fn prepare(&mut self, also_commits: bool) -> Option<BufferedXaEvents> {
        let (xid, held) = (std::mem::take(&mut self.current_xid), self.current.take().unwrap_or_default());
        if also_commits {
            return Some(held);
        }
        self.prepared.insert(xid, held);
        None
    }

    /// Returns `None` for a transaction that was prepared before the pipeline began.
    pub fn take_prepared(&mut self, xid: &str) -> Option<BufferedXaEvents> {
        self.prepared.remove(xid)
    }

    pub fn end_transaction(&mut self) {
        self.current = None;
        self.current_xid.clear();
    }
}

fn has_hidden_columns(tables: &MySqlTables, id: &TableId) -> bool {
    tables.source_schema(id).is_some_and(|table| {
        table.ungranted_positions.is_some()
            || table.columns.iter().any(|column| tables.masks().hides(Some(id), &column.name))
    })
}
