//! One logged change of a row, and how it becomes rows of the changelog.

use super::log::PostgresLog;
use super::pgoutput::{Cell, Tuple};
use super::reconcile::Reconciler;
use super::session::is_table_read_error;
use super::snapshot::Transaction;
use super::table::PostgresTable;
use super::text_values;
use crate::changelog::{Datum, OldRowCompleteness, RowKind, TableId};
use crate::error::Result;
use crate::sources::database::Tables;
use crate::sources::rows::RowBuffer;

/// A change of one row, with a cell for each of the table's columns.
#[derive(Clone)]
pub struct RowChange<'a> {
    pub transaction: Transaction,
    pub is_update: bool,
    pub old: Option<Tuple<'a>>,
    /// Whether the old row has all of its values. If not, it has NULL outside the replica identity.
    pub old_is_whole: bool,
    pub new: Option<Tuple<'a>>,
}

impl RowChange<'_> {
    /// Whether an update changes the row's key. In a table without a key, every update that has an old row does.
    pub fn changes_key(&self, table: &PostgresTable) -> bool {
        let differ = |(old, new): (&Tuple, &Tuple)| table.key.iter().any(|&index| old.get(index) != new.get(index));
        self.old.as_ref().zip(self.new.as_ref()).is_some_and(|rows| table.key.is_empty() || differ(rows))
    }
}

/// Adds a change to the unsent rows of its table. The change's generated values must already be filled in.
pub async fn write(
    reconciler: &mut Reconciler,
    tables: &mut Tables<PostgresLog>,
    id: &TableId,
    table: &PostgresTable,
    change: RowChange<'_>,
) -> Result<()> {
    // The log lacks some changes of a polled table. inlet detects them by comparing a checksum of the rows that it has
    // written with a checksum that the server computes.
    if table.is_polled {
        reconciler.poller.add_to_checksum(table, &change);
    }
    let key_changed = change.changes_key(table);
    // The log leaves out large values that an update did not change. While the table is being copied, the lake may lack
    // the row that has those values. A compacted topic would lose them too. The row is then read from the source.
    let mut reread = None;
    let is_partial = change.new.as_ref().is_some_and(|new| new.contains(&Cell::Unchanged));
    let is_for_copy = is_partial && tables.copies.must_reread_row(id, key_changed);
    let is_for_sink = is_partial && tables.whole_rows.is_made() && !table.key.is_empty();
    if let Some(new) = change.new.as_ref().filter(|_| is_for_copy || is_for_sink) {
        reread = match reconciler.session.read_by_key(change.transaction, id, table, new, table.columns.iter()).await {
            Err(error) if is_table_read_error(&error) => {
                return reconciler.copy_again(tables, id, "it was changed or locked while it was being read").await;
            }
            outcome => Some(outcome?),
        };
    }
    let Some(followed) = tables.get_mut(id) else { return Ok(()) };
    let rows = &mut followed.rows;
    rows.builder.commit_millis =
        reconciler.session.server.wants_commit_times().then_some(change.transaction.commit_time.0);
    let old_row = if change.old_is_whole { OldRowCompleteness::Whole } else { OldRowCompleteness::Partial };
    if let Some(old) = change.old.as_ref().filter(|_| key_changed || change.new.is_none()) {
        append_old(rows, table, old, RowKind::Delete, old_row)?;
    }
    let kind = if change.is_update && !key_changed { RowKind::Update } else { RowKind::Insert };
    match (&change.new, reread) {
        (Some(new), None) => {
            if let Some(old) = change.old.as_ref().filter(|_| kind == RowKind::Update && rows.needs_old_images) {
                append_old(rows, table, old, RowKind::Before, old_row)?;
            }
            append(rows, table, new, kind, key_changed)?;
        }
        // Only the missing values are taken from the row that was read. If one of them has changed since, or the row is
        // gone, the log has a later change that says so.
        (Some(new), Some(Some(reread))) if !is_for_copy => {
            let cells = new.iter().zip(&reread);
            let whole = cells.map(|(logged, read)| if *logged == Cell::Unchanged { Cell::from(read) } else { *logged });
            append(rows, table, &Vec::from_iter(whole), kind, false)?;
        }
        (Some(_), Some(None)) if !is_for_copy => {}
        // The row that was read replaces the lake's row. If the source no longer has it, only the delete is sent.
        (Some(new), Some(reread)) => {
            append_old(rows, table, new, RowKind::Delete, OldRowCompleteness::Partial)?;
            if let Some(reread) = reread {
                append(rows, table, &Vec::from_iter(reread.iter().map(Cell::from)), RowKind::Insert, false)?;
            }
        }
        (None, _) => {}
    }
    tables.send_if_due(id).await
}

fn append(rows: &mut RowBuffer, table: &PostgresTable, cells: &[Cell], kind: RowKind, key_changed: bool) -> Result<()> {
    for (index, column) in table.columns.iter().enumerate() {
        match cells.get(index) {
            Some(Cell::Text(text)) => rows.put(index, text_values::decode(&column.mapping.lake, text))?,
            Some(Cell::Unchanged) => rows.put_absent(index, key_changed)?,
            _ => rows.put(index, Ok(Datum::Null))?,
        }
    }
    rows.builder.end_row(kind);
    Ok(())
}

/// Appends an old row. `logged` says whether the cells are the whole row.
fn append_old(
    rows: &mut RowBuffer,
    table: &PostgresTable,
    cells: &[Cell],
    kind: RowKind,
    mut logged: OldRowCompleteness,
) -> Result<()> {
    for (index, column) in table.columns.iter().enumerate() {
        let identifies = table.key.is_empty() || table.key.contains(&index);
        match cells.get(index).filter(|_| identifies || rows.needs_old_images) {
            Some(Cell::Text(text)) => rows.put(index, text_values::decode(&column.mapping.lake, text))?,
            Some(Cell::Null) => rows.put(index, Ok(Datum::Null))?,
            Some(Cell::Unchanged) if identifies || kind == RowKind::Before => rows.put_absent(index, false)?,
            _ => {
                logged = OldRowCompleteness::Partial;
                rows.put(index, Ok(Datum::Null))?
            }
        }
    }
    rows.builder.end_row_with(kind, logged);
    Ok(())
}
