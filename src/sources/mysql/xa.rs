//! XA transactions log their rows when they are prepared, and may be rolled back long after. Their events wait here,
//! and in checkpoints, and are decoded at the commit. The transaction's locks keep its tables as they are until then.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize, Serializer};

use super::changes::{TABLE_MAP, malformed};
use super::log::MySqlLog;
use crate::changelog::TableId;
use crate::error::Result;
use crate::sources::database::Tables;
use crate::units::MIB;

/// For all waiting transactions together.
const MOST_BYTES: usize = 16 * MIB;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Held {
    /// Table maps and rows: each event's type, and its body in Base64.
    events: Vec<(u8, String)>,
    bytes: usize,
    /// The tables whose events are kept.
    kept: BTreeSet<TableId>,
    /// The others, which are copied again at the commit if they are followed by then.
    pub lost: BTreeSet<TableId>,
    /// Whether an event has the values of a hidden column, which no checkpoint may hold.
    #[serde(skip)]
    has_hidden_values: bool,
}

impl Held {
    pub fn give_up(&mut self) {
        (self.events, self.bytes) = (Vec::new(), 0);
        self.lost.append(&mut self.kept);
    }
}

/// Stores a transaction with hidden values as one whose tables have to be copied again.
pub fn store_prepared<S: Serializer>(prepared: &BTreeMap<String, Held>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(prepared.iter().map(|(xid, held)| {
        let mut stored = held.clone();
        if held.has_hidden_values {
            stored.give_up();
        }
        (xid, stored)
    }))
}

impl MySqlLog {
    /// Keeps a row event for later, if it is part of an XA transaction. Returns whether it is.
    pub(super) fn hold(&mut self, tables: &Tables<Self>, code: u8, event: &[u8]) -> Result<bool> {
        if self.transaction.as_ref().is_none_or(|transaction| transaction.held.is_none()) {
            return Ok(false);
        }
        let (map, table) = self.route(event).map(|route| (route.event.clone(), route.map.table.clone()))?;
        let others: usize = self.memo.prepared.values().map(|held| held.bytes).sum();
        let cascades_to = self.mapped_tables_with_unseen_keys(tables, &table);
        let Some(held) = self.transaction.as_mut().and_then(|it| it.held.as_mut()) else { return Ok(false) };
        held.lost.extend(cascades_to);
        // Rows of tables that are not followed must not reach the lake, not even in a checkpoint.
        let bytes = map.len() + event.len();
        if tables.shape(&table).is_none() || held.lost.contains(&table) || others + held.bytes + bytes > MOST_BYTES {
            held.lost.insert(table);
        } else {
            held.events.extend([(TABLE_MAP, BASE64_STANDARD.encode(map)), (code, BASE64_STANDARD.encode(event))]);
            held.bytes += bytes;
            held.has_hidden_values |= !held.kept.contains(&table) && has_hidden_columns(tables, &table);
            held.kept.insert(table);
        }
        Ok(true)
    }

    pub(super) async fn prepare_xa(&mut self, tables: &mut Tables<Self>, also_committed: bool) -> Result<()> {
        let transaction = self.transaction.get_or_insert_default();
        let (xid, held) = (std::mem::take(&mut transaction.xid), transaction.held.take().unwrap_or_default());
        match also_committed {
            true => self.release(tables, held).await?,
            false => drop(self.memo.prepared.insert(xid, held)),
        }
        self.end_transaction(tables);
        Ok(())
    }

    pub(super) async fn end_xa(&mut self, tables: &mut Tables<Self>, xid: &str, committed: bool) -> Result<()> {
        match self.memo.prepared.remove(xid) {
            Some(held) if committed => self.release(tables, held).await,
            None if committed => {
                self.copy_all_again(tables, "an XA transaction from before the pipeline committed").await
            }
            _ => Ok(()),
        }
    }

    async fn release(&mut self, tables: &mut Tables<Self>, held: Held) -> Result<()> {
        self.copy_with_descendants(tables, held.lost, "an XA transaction changed it, whose rows could not be held")
            .await?;
        for (code, body) in held.events {
            self.row_event(tables, code, &BASE64_STANDARD.decode(body).map_err(|_| malformed())?).await?;
        }
        Ok(())
    }
}

fn has_hidden_columns(tables: &Tables<MySqlLog>, id: &TableId) -> bool {
    tables.shape(id).is_some_and(|table| {
        table.unseen_places.is_some() || table.columns.iter().any(|column| tables.masks().hides(Some(id), &column.name))
    })
}
