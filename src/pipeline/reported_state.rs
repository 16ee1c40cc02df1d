//! Derives the [`TableState`] that readers and users are told. No other code decides it.

use std::collections::BTreeSet;

use super::Report;
use super::journal::Record;
use crate::changelog::TableId;
use crate::connector::{SinkPhase, TableSnapshot, TableState};
use crate::error::Result;
use crate::routing::tables_behind_source;

/// The tables of the snapshot set of `record`, from what the sink says of them after committing that record.
///
/// Routing's part is read from the record, because a command that holds a maintenance lease publishes sets too, and has
/// no router.
pub(super) fn for_snapshot_set(record: &Record, tables: Vec<TableSnapshot<SinkPhase>>) -> Result<Vec<TableSnapshot>> {
    let behind: BTreeSet<TableId> = tables_behind_source(record.routing.as_ref())?;
    let derive = |table: TableSnapshot<SinkPhase>| {
        let state = match table.state {
            SinkPhase::Live if behind.contains(&table.id) => TableState::Recopying,
            SinkPhase::Live => TableState::Current,
            SinkPhase::Copying if table.snapshot.is_none() => TableState::Copying,
            SinkPhase::Copying | SinkPhase::NeedsCopy => TableState::Recopying,
            SinkPhase::Dropped => TableState::Dropped,
            SinkPhase::Detached => TableState::Detached,
        };
        table.with_state(state)
    };
    Ok(tables.into_iter().map(derive).collect())
}

/// The state that `inlet status` and the metrics show: that of the snapshot set, unless the table waits for a copy.
pub fn reported_state(table: &TableSnapshot, report: &Report) -> TableState {
    match table.state {
        TableState::Dropped | TableState::Detached => table.state,
        _ if report.stale_tables.contains(&table.id.to_string()) => TableState::Stale,
        state => state,
    }
}
