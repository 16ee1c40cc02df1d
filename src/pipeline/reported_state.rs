//! Derives the [`TableState`] that readers and users see. No other code decides it.

use std::collections::BTreeSet;

use super::Report;
use super::journal::Record;
use crate::changelog::TableId;
use crate::connector::{SinkPhase, TableSnapshot, TableState};
use crate::error::Result;
use crate::routing::tables_behind_source;

/// Returns the entries for the snapshot set of the checkpoint `record`. A snapshot set lists the snapshot and the state
/// of each table at one checkpoint. `tables` is what the sink has reported after committing that checkpoint.
///
/// The routing state says which tables wait for the copy of a source table. It is read from the record and not from a
/// running router, because maintenance commands publish snapshot sets too, and they have no router.
pub(super) fn snapshot_set_entries(
    record: &Record,
    tables: Vec<TableSnapshot<SinkPhase>>,
) -> Result<Vec<TableSnapshot>> {
    let behind: BTreeSet<TableId> = tables_behind_source(record.routing.as_ref())?;
    let derive = |table: TableSnapshot<SinkPhase>| {
        let has_left = matches!(table.state, SinkPhase::Dropped | SinkPhase::Detached);
        let set_aside = record.report.set_aside.iter().find(|source| source.targets.contains(&table.id));
        if let Some(source) = set_aside.filter(|_| !has_left) {
            return TableSnapshot { set_aside: Some(source.cause.clone()), ..table.with_state(source.cause.state()) };
        }
        let state = match table.state {
            SinkPhase::Live if behind.contains(&table.id) => TableState::Recopying,
            SinkPhase::Live => TableState::Current,
            SinkPhase::Copying if table.snapshot.is_none() => TableState::Copying,
            SinkPhase::Copying | SinkPhase::NeedsCopy => TableState::Recopying,
            SinkPhase::Rewriting => TableState::Rewriting,
            SinkPhase::Dropped => TableState::Dropped,
            SinkPhase::Detached => TableState::Detached,
        };
        table.with_state(state)
    };
    Ok(tables.into_iter().map(derive).collect())
}

/// Returns the state that `inlet status` and the metrics show. This is the state in the snapshot set, except that a
/// table that `report` lists as behind its source is `Stale`, unless it is dropped or detached.
pub fn reported_state(table: &TableSnapshot, report: &Report) -> TableState {
    match table.state {
        TableState::Dropped | TableState::Detached | TableState::Failed | TableState::Skipped => table.state,
        _ if report.source_names(&table.id).iter().any(|name| report.stale_tables.contains(name)) => TableState::Stale,
        state => state,
    }
}
