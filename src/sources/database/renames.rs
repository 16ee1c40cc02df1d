//! Follows a renamed table under its new name without reading it again, since the sink has its rows under the old name.

use std::sync::Arc;

use super::tables::copy_alteration;
use super::{LogReader, SourceSchema, Tables};
use crate::changelog::{Change, ColumnOrigin, SizeEstimate, TableId};
use crate::error::Result;
use crate::events::InternalEvent;
use crate::sources::mapping::MappingPlan;

pub struct Rename {
    pub from: TableId,
    pub to: TableId,
    pub size: SizeEstimate,
    /// Whether a followed table had the new name, and has been dropped.
    pub replaces_dropped_table: bool,
}

/// Applies renames that have happened at once, so that one table may take the old name of another. Returns the new
/// names that are followed now. The caller must copy the others, and must drop or copy the tables of the old names.
pub async fn rename_tables<L: LogReader>(tables: &mut Tables<L>, renames: Vec<Rename>) -> Result<Vec<TableId>> {
    let mut accepted = Vec::new();
    for rename in renames {
        // These rows can still change the table's types in the lake.
        tables.send_rows(&rename.from).await?;
        if let Some((source_schema, plan)) = under_new_name(tables, &rename) {
            tables.output.send_change(&rename.from, Change::RenamedAway).await?;
            accepted.push((rename, source_schema, plan));
        }
    }
    // The sink writes one table at a time. The name that was in use before matters more than a backup's name.
    accepted.sort_by_key(|(rename, ..)| tables.get(&rename.to).is_none());
    let mut followed = Vec::new();
    for (Rename { from, to, size, replaces_dropped_table }, source_schema, plan) in accepted {
        InternalEvent::TableRenamed { table: to.to_string(), from: from.to_string() }.emit();
        if replaces_dropped_table {
            tables.send(&to, Change::Drop).await?;
        }
        let origins = source_schema.column_origins(tables.source_schema(&to).unwrap_or(&source_schema));
        let alteration = copy_alteration(&plan, origins);
        tables.copies.forget(&to);
        tables.metrics.waits.clear(&to);
        tables.set_schema(&to, source_schema, plan);
        tables.send_schema(&to, Change::CopyStarted { alteration, size }).await?;
        if tables.get(&to).is_some() {
            tables.output.send_change(&to, Change::CopiedFrom(from)).await?;
        }
        followed.push(to);
    }
    Ok(followed)
}

/// The table's schema and mapping plan under its new name, if its rows in the sink may be those of a new copy.
fn under_new_name<L: LogReader>(
    tables: &Tables<L>,
    Rename { from, to, .. }: &Rename,
) -> Option<(Arc<L::SourceSchema>, MappingPlan)> {
    let table = tables.get(from).filter(|_| tables.can_reuse_rows && !tables.copies.is_copying(from))?;
    let has_mask = [from, to].iter().any(|id| tables.masks().has_known_mask(id, None));
    let same_columns = ColumnOrigin::by_name(&table.plan.decoded_schema, |_| true);
    let plan = table.source_schema.plan(to, &tables.mapping).inherit_adjustments(&table.plan, &same_columns);
    let is_same = !has_mask && !table.source_schema.is_polled() && plan.has_same_mapping(&table.plan);
    (is_same && !tables.is_set_aside(to)).then(|| (table.source_schema.clone(), plan))
}
