//! Turns a foreign key's action into changes of single rows.
//!
//! The source logs only the parent's change, and by then the old child rows can no longer be read from the source. So
//! for each table that a cascade can affect, the sink keeps the rows that it has sent, both in memory and in the
//! pipeline's state. If the sink does not have a table's rows, it sends the whole table again.

mod encoding;
mod rows;
mod store;

pub use rows::ChildRows;
pub use store::ChildRowStore;

use super::StreamSink;
use crate::changelog::{BatchBuilder, Cascade, Datum, ParentChange, ReferentialAction, RowKind, TableId};
use crate::error::Result;

/// The estimated memory for a parent change that waits for the end of its child table's copy.
const BYTES_PER_POSTPONED_CHANGE: usize = 256;

impl StreamSink {
    /// Sends the row changes that a cascade has caused. It works depth first, as the source database does.
    pub(super) async fn send_cascade(&mut self, mut cascade: Cascade) -> Result<()> {
        self.postponed.restore(&mut cascade);
        let cascade = &cascade;
        let mut causes = Vec::from_iter(cascade.parent_changes.iter().rev().cloned());
        while let Some(cause) = causes.pop() {
            let reference = &cascade.foreign_keys[cause.foreign_key_index];
            let action = if cause.new.is_some() { reference.on_update } else { reference.on_delete };
            let Some(action) = action.filter(|_| !cause.old.iter().any(Datum::is_null)) else { continue };
            let Some(cause) = self.postponed.keep_if_postponed(cascade, cause) else { continue };
            let Some(table) = self.tables.get_mut(&reference.child) else { continue };
            let Some(children) = table.child_rows.as_mut().and_then(|rows| rows.children(reference, &cause)) else {
                let rest = Cascade::new(cascade.foreign_keys.clone(), vec![cause]);
                for child in rest.affected_tables() {
                    self.mark_needs_copy(
                        child,
                        "a foreign key may have changed its rows, for which the source logs no rows",
                    );
                }
                continue;
            };
            let values = match action {
                ReferentialAction::Cascade => cause.new,
                ReferentialAction::SetNull => Some(vec![Datum::Null; cause.old.len()]),
            };
            let schema = table.schema.clone();
            let mut changes = BatchBuilder::new(&schema);
            for (index, child) in children.iter().enumerate() {
                let old = encoding::decode(child)?;
                let new = values.as_ref().map(|values| {
                    let mut new = old.clone();
                    reference.columns.iter().zip(values).for_each(|(column, value)| new[*column] = value.clone());
                    new
                });
                add_change(&mut changes, &schema.key, &old, new.as_deref())?;
                causes.extend(further_cascades(cascade, &reference.child, &old, new.as_deref()));
                if (changes.is_full() || index + 1 == children.len())
                    && let Some(batch) = changes.finish()?
                {
                    // `false` says that these rows are changes, and not part of a copy of the table.
                    self.send_rows(&reference.child, batch, false).await?;
                }
            }
        }
        if let Some(id) = self.postponed.table_over_limit(self.memory / 8 / BYTES_PER_POSTPONED_CHANGE) {
            self.postponed.forget(&id);
            self.mark_needs_copy(&id, "more cascades came during its copy than fit in memory");
        }
        self.limit_child_rows();
        Ok(())
    }

    /// Discards the cached rows of the largest tables, until the remaining rows fit in half of the memory budget.
    pub(super) fn limit_child_rows(&mut self) {
        let bytes = |table: &super::StreamTable| table.child_rows.as_ref().map_or(0, ChildRows::bytes);
        while self.tables.values().map(bytes).sum::<usize>() > self.memory / 2
            && let Some(largest) = self.tables.values_mut().max_by_key(|table| bytes(table))
        {
            largest.child_rows = None;
            tracing::warn!(
                "the rows of {} do not fit in memory, so a cascade will resend the whole table; raise --memory",
                largest.id
            );
        }
    }
}

fn add_row(builder: &mut BatchBuilder, row: &[Datum], kind: RowKind) -> Result<()> {
    row.iter().enumerate().try_for_each(|(column, value)| builder.push(column, value))?;
    builder.end_row(kind);
    Ok(())
}

fn add_change(builder: &mut BatchBuilder, key: &[usize], old: &[Datum], new: Option<&[Datum]>) -> Result<()> {
    let keeps_key = !key.is_empty() && new.is_some_and(|new| key.iter().all(|column| old[*column] == new[*column]));
    add_row(builder, old, if keeps_key { RowKind::Before } else { RowKind::Delete })?;
    new.map_or(Ok(()), |new| add_row(builder, new, if keeps_key { RowKind::Update } else { RowKind::Insert }))
}

/// Returns the further cascades that a change to one row of `table` causes, through the foreign keys that reference it.
fn further_cascades(cascade: &Cascade, table: &TableId, old: &[Datum], new: Option<&[Datum]>) -> Vec<ParentChange> {
    let references = cascade.foreign_keys.iter().enumerate().filter(|(_, reference)| reference.parent == *table);
    let causes = references.map(|(index, reference)| {
        let values = |row: &[Datum]| {
            Vec::from_iter(reference.parent_columns.iter().map(|column| row[*column].clone().into_owned()))
        };
        ParentChange { foreign_key_index: index, old: values(old), new: new.map(values) }
    });
    causes.filter(|cause| cause.new.as_ref() != Some(&cause.old)).collect()
}
