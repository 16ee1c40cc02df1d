//! Gives renamed tables their rows under the new names. The producer does not send those rows again, so the sink takes
//! them from the lake.

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;

use super::context::MessageContext;
use super::event::unapplied_ddl_warning;
use super::message::{Message, OtherPartitions};
use super::removal_order::Removal;
use super::state::TableState;
use super::table::MessageTable;
use crate::changelog::{Alteration, Change, ColumnOrigin, SizeEstimate, TableId};
use crate::error::Result;
use crate::events::InternalEvent;

type Tables = IndexMap<TableId, MessageTable>;

/// Applies a statement that only renames tables. `steps` has the indexes of each old and new name, in its order.
pub async fn apply(
    tables: &mut Tables,
    steps: &[[usize; 2]],
    statement: &str,
    message: &Message<'_>,
    context: &MessageContext<'_>,
) -> Result<()> {
    // For each name after the statement, the name that its table had before.
    let mut old_names = BTreeMap::<usize, usize>::new();
    for &[from, to] in steps {
        context.start.masks.record_ancestor(&tables[from].id, &tables[to].id);
        let old = old_names.remove(&from).unwrap_or(from);
        old_names.insert(to, old);
    }
    old_names.retain(|to, from| *to != *from && (has_rows(&tables[*from]) || has_rows(&tables[*to])));
    if old_names.keys().all(|to| can_move(tables, &old_names, *to, message, context)) {
        return move_rows(tables, &old_names, message, context).await;
    }
    // An online schema change puts a copy in the place of one table, so that name stands for the same rows as before.
    if let &[[table, backup], [copy, replaced]] = steps
        && table == replaced
        && backup != copy
    {
        tables[table].warn_once(unapplied_ddl_warning(statement));
        return Ok(());
    }
    old_names.into_iter().try_for_each(|(to, from)| {
        let new = tables[to].id.clone();
        tables[from].check_rename(&new, message, context)
    })
}

fn has_rows(table: &MessageTable) -> bool {
    table.is_selected && table.has_columns()
}

/// Whether the name `to` can get exactly the rows of its old name. That takes a known order of all their messages.
/// Otherwise a row of the old name could be read after, and overwrite, a newer row of the new name.
fn can_move(
    tables: &Tables,
    old_names: &BTreeMap<usize, usize>,
    to: usize,
    message: &Message,
    context: &MessageContext,
) -> bool {
    let Some(&from) = old_names.get(&to) else { return false };
    let (old, new) = (&tables[from], &tables[to]);
    let is_free = !has_rows(new) || old_names.values().any(|other| *other == to);
    let keeps_key = !new.is_key_configured || new.state.columns.key == old.state.columns.key;
    let is_exact =
        |table: &MessageTable| table.is_in_order_with(message) && !context.start.masks.has_known_mask(&table.id, None);
    context.start.rows_reach_lake_unchanged
        && message.other_partitions != OtherPartitions::Shared
        && has_rows(old)
        && is_exact(old)
        // Rows may go to a name that is not selected only if another table takes their place.
        && if new.is_selected { is_free && keeps_key && is_exact(new) } else { old_names.contains_key(&from) }
}

async fn move_rows(
    tables: &mut Tables,
    old_names: &BTreeMap<usize, usize>,
    message: &Message<'_>,
    context: &MessageContext<'_>,
) -> Result<()> {
    let (output, mut moves) = (context.output, Vec::new());
    for (&to, &from) in old_names {
        tables[from].send_rows(output).await?;
        if tables[to].is_selected {
            let old = &tables[from];
            output.send_change(&old.id, Change::RenamedAway).await?;
            moves.push((to, old.id.clone(), old.state.clone()));
        }
    }
    for (to, from, state) in moves {
        let table = &mut tables[to];
        let (id, schema) = (table.id.clone(), Arc::new(state.columns.table_schema()));
        InternalEvent::TableRenamed { table: id.to_string(), from: from.to_string() }.emit();
        let existed = |name: &str| !table.has_columns() || table.state.columns.columns.contains_key(name);
        let alteration = Alteration { origins: ColumnOrigin::by_name(&schema, existed), schema };
        output.send_change(&id, Change::CopyStarted { alteration, size: SizeEstimate::default() }).await?;
        output.send_change(&id, Change::CopiedFrom(from)).await?;
        // The removal keeps older dead letters, which are those of another table, from being replayed into this one.
        let (named_database, last_removal) = (table.state.named_database.take(), Removal::from_message(message));
        *table = MessageTable::new(id, TableState { named_database, last_removal, ..state }, context.config);
    }
    for &from in old_names.values() {
        if !old_names.contains_key(&from) {
            tables[from].truncate_or_drop(Change::Drop, context).await?;
        }
    }
    Ok(())
}
