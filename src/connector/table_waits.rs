//! What each of the source's tables is waiting for, such as a lock that another session holds.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::changelog::TableId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableWait {
    /// The text that follows "waiting for" in the status, such as "a lock on the table".
    pub reason: String,
    /// The blocking session, if the server reports it. The text includes the id with which an administrator can end
    /// that session. It must not include the session's statement, which may contain passwords or hidden values.
    pub blocked_by: Option<String>,
}

/// The waits of all tables. All clones share them, so the thread of a copy can report its own wait.
#[derive(Clone, Default)]
pub struct TableWaits(Arc<Mutex<BTreeMap<TableId, TableWait>>>);

impl TableWaits {
    /// Reports that the table is waiting. This may be a new table whose first copy has not started yet.
    pub fn set(&self, table: &TableId, reason: impl Into<String>, blocked_by: Option<String>) {
        self.lock().insert(table.clone(), TableWait { reason: reason.into(), blocked_by });
    }

    pub fn clear(&self, table: &TableId) {
        self.lock().remove(table);
    }

    /// Whether the table waits for another session of the source.
    pub fn is_blocked(&self, table: &TableId) -> bool {
        self.lock().get(table).is_some_and(|wait| wait.blocked_by.is_some())
    }

    pub fn clear_all(&self) {
        self.lock().clear();
    }

    /// The waits by the source's `db.table`.
    pub fn by_name(&self) -> BTreeMap<String, TableWait> {
        self.lock().iter().map(|(table, wait)| (table.to_string(), wait.clone())).collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<TableId, TableWait>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
