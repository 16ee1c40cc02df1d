//! How far a pipeline has come: live for the terminal, and in each record for `inlet status`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::changelog::{Change, RowKind, TableId};
use crate::sources::Gauges;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Report {
    /// Rows that the log has brought, over all runs.
    pub changes: u64,
    /// How far behind the source the pipeline is, if it can tell.
    pub lag_ms: Option<u64>,
    /// The copies in progress, by `db.table`.
    pub copies: BTreeMap<String, CopyReport>,
    /// How many values became NULL because no lake type holds them, by `db.table.column`.
    pub nulled_values: BTreeMap<String, u64>,
    /// The tables whose updates and deletes the source does not log, each with the statement that would mend that.
    #[serde(default)]
    pub inserts_only: BTreeMap<String, String>,
    /// Bad messages that went to the dead-letter table, over all runs.
    #[serde(default)]
    pub dead_letters: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct CopyReport {
    pub rows: u64,
    pub estimated_rows: u64,
}

#[derive(Clone, Default)]
pub struct Progress {
    report: Arc<Mutex<Option<Report>>>,
    pub(super) gauges: Arc<Gauges>,
}

impl Progress {
    /// `None` until the pipeline has started.
    pub fn report(&self) -> Option<Report> {
        let mut report = self.lock().clone()?;
        report.lag_ms = self.gauges.lag_ms();
        report.dead_letters += self.gauges.dead_letters();
        report.inserts_only = self.gauges.inserts_only();
        for (column, count) in self.gauges.nulled_values() {
            *report.nulled_values.entry(column).or_default() += count;
        }
        Some(report)
    }

    pub(super) fn resume_from(&self, report: Report) {
        self.gauges.reset();
        *self.lock() = Some(report);
    }

    pub(super) fn observe(&self, table: &TableId, change: &Change) {
        let Some(report) = &mut *self.lock() else { return };
        match change {
            Change::Rows(batch) => {
                report.changes += batch.kinds.iter().filter(|kind| **kind != RowKind::Before).count() as u64
            }
            Change::CopiedRows(batch) => {
                report.copies.entry(table.to_string()).or_default().rows += batch.rows() as u64
            }
            Change::CopyStarted { size, .. } => {
                report.copies.insert(table.to_string(), CopyReport { rows: 0, estimated_rows: size.rows });
            }
            Change::CopyFinished => {
                let rows = report.copies.remove(&table.to_string()).unwrap_or_default().rows;
                tracing::info!("copied {table}: {rows} rows");
            }
            Change::Drop | Change::Release => drop(report.copies.remove(&table.to_string())),
            Change::Schema(_)
            | Change::Alter(_)
            | Change::Cascade(_)
            | Change::CopiedChunk
            | Change::CopiedAll
            | Change::Truncate => {}
        }
    }

    fn lock(&self) -> std::sync::MutexGuard<'_, Option<Report>> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
