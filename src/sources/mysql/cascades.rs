//! Handles foreign keys whose actions (`CASCADE`, `SET NULL`) change child rows. The binlog records only the change to
//! the parent row, so the changes to the child rows are derived from it in the lake. If they cannot be derived exactly,
//! the child tables are copied again.

use std::collections::{BTreeMap, BTreeSet};

use super::Config;
use super::decoder::ValueChange;
use super::foreign_keys::{ForeignKeyEdge, TriggeredAction};
use super::log::MySqlTables;
use super::read_position::ReadPosition;
use super::row_applier::CHANGED_AT_SNAPSHOT;
use super::row_events::{Operation, RowsEvent};
use super::session::Session;
use super::table::MySqlTable;
use super::table_maps::TableMaps;
use super::tracker::TableTracker;
use super::unlogged::UnloggedChanges;
use crate::changelog::{Cascade, CascadingForeignKey, ParentChange, TableId};
use crate::error::{Kind, Result};
use crate::sources::mysql_dialect::sql::ForeignKey;
use crate::sources::mysql_dialect::{Capacity, ColumnType};

/// Follows the foreign keys' actions for a row event of `parent`, whose own rows have already been applied.
pub async fn propagate(
    tracker: &mut TableTracker,
    tables: &mut MySqlTables,
    position: &ReadPosition,
    maps: &mut TableMaps,
    parent: &TableId,
    event: RowsEvent<'_>,
) -> Result<()> {
    // `may_hide_cascades` says whether foreign keys may have changed other rows without row events of their own.
    if event.operation == Operation::Insert || !event.may_hide_cascades {
        return Ok(());
    }
    let direct = Vec::from_iter(
        tracker.foreign_keys.graph(tables).triggered_actions(parent, event.operation == Operation::Delete),
    );
    if direct.is_empty() {
        return Ok(());
    }
    // If another session's lock has kept inlet from reading the parent's definition for a new copy, the schema that
    // inlet has for the parent may be out of date.
    let is_schema_current = !(tracker.locked.contains(parent) && tables.copies.awaits_start(parent));
    let decoder = match position.schema_of(tables, parent).filter(|_| is_schema_current) {
        Some(table) => maps.decoder(&mut tracker.session, event.table_map_id, &table).await?,
        None => None,
    };
    let (mut plan, mut changes) = (CascadePlan::default(), Vec::new());
    for action in direct {
        match decoder.as_ref().and_then(|decoder| decoder.value_changes(&action.edge.1.parent_columns, event)) {
            Some(found) if found.is_empty() => continue,
            Some(found) => changes.extend(found.into_iter().map(|change| (plan.actions.len(), change))),
            None => {
                plan.underivable
                    .insert(action.edge.0.clone(), format!("the log does not say which rows of {parent} changed"));
            }
        }
        plan.actions.push(action);
    }
    plan.direct_action_count = plan.actions.len();
    tracker.foreign_keys.graph(tables).add_transitive_actions(&mut plan.actions);
    let mut references = plan.derivable_references(&mut tracker.session, &tracker.unlogged, tables, position).await?;
    let children_to_copy_later = plan.mark_underivable_children(tables, &tracker.unlogged, &tracker.session.config);
    references.retain(|((child, _), _)| !plan.underivable.contains_key(child));

    // The server completes all actions for one parent row before it moves on to the next row.
    changes.sort_by_key(|(_, change)| change.row);
    let to_parent_change = |(action_index, change): (usize, ValueChange)| {
        let foreign_key_index = references.iter().position(|(edge, _)| *edge == plan.actions[action_index].edge)?;
        Some(ParentChange { foreign_key_index, old: change.old, new: change.new })
    };
    let parent_changes = Vec::from_iter(changes.into_iter().filter_map(to_parent_change));
    let references = Vec::from_iter(references.into_iter().map(|(_, reference)| reference));
    if !parent_changes.is_empty() {
        for reference in &references {
            tables.copies.note_cascade(&reference.child);
            tables.send_rows(&reference.child).await?;
        }
        let children = BTreeSet::from_iter(references.iter().map(|reference| reference.child.clone()));
        match tables.send_cascade(parent, Cascade::new(references.into(), parent_changes)).await {
            Err(error) if error.kind() == Kind::Data => {
                plan.underivable.extend(children.into_iter().map(|child| (child, error.to_string())));
            }
            outcome => outcome?,
        }
    }
    for (child, cause) in plan.underivable {
        if tracker.unlogged.schema_for_rows(tables, position, &child).is_some() {
            let reason = format!("a foreign key's action cannot be derived: {cause}");
            tracker.copy_after_missed_change(tables, position, &child, &reason).await?;
            // The mark delays the child's new copy until no cascade can reach it through a table that is being copied.
            if children_to_copy_later.contains(&child) && !tracker.unlogged.is_outdated(&child) {
                tables.mark_needs_copy(&child);
            }
        }
    }
    Ok(())
}

/// The foreign key actions that one row event triggers, and which of them the lake can derive.
#[derive(Default)]
struct CascadePlan {
    actions: Vec<TriggeredAction>,
    /// The number of leading `actions` that the event itself triggers. Each of the others is triggered by an earlier
    /// action.
    direct_action_count: usize,
    /// The tables for which an action cannot be derived, each with the cause.
    underivable: BTreeMap<TableId, String>,
}

impl CascadePlan {
    /// Returns the foreign keys whose actions the lake must derive. A child table is skipped if it takes no row changes
    /// from the current transaction, for example because it is not followed or its copy already includes them. A child
    /// table whose action cannot be derived is added to `underivable`.
    async fn derivable_references(
        &mut self,
        session: &mut Session,
        unlogged: &UnloggedChanges,
        tables: &MySqlTables,
        position: &ReadPosition,
    ) -> Result<Vec<(ForeignKeyEdge, CascadingForeignKey)>> {
        let mut references: Vec<(ForeignKeyEdge, CascadingForeignKey)> = Vec::new();
        for action in &self.actions {
            let (id, key) = &action.edge;
            let Some(child) = unlogged.schema_for_rows(tables, position, id) else { continue };
            let obstacle = self.underivable_reason(tables, position, action, &child);
            let reference = match (obstacle, position.schema_of(tables, &key.parent)) {
                (None, Some(parent)) => {
                    to_lake_reference(session, &action.edge, &child, &parent, tables.copies.awaits_rows(id)).await?
                }
                _ => None,
            };
            match reference.filter(|reference| tables.can_match_foreign_key(reference)) {
                Some(_) if references.iter().any(|(edge, _)| *edge == action.edge) => {}
                Some(reference) => references.push((action.edge.clone(), reference)),
                None => {
                    let incomparable = || format!("inlet cannot compare its columns with those of {}", key.parent);
                    self.underivable.insert(id.clone(), obstacle.map_or_else(incomparable, String::from));
                }
            }
        }
        Ok(references)
    }

    /// Returns the reason why `action` cannot be derived for its `child` table, or `None` if it can be.
    fn underivable_reason(
        &self,
        tables: &MySqlTables,
        position: &ReadPosition,
        action: &TriggeredAction,
        child: &MySqlTable,
    ) -> Option<&'static str> {
        let id = &action.edge.0;
        if tables.copies.snapshot(id).is_some_and(|snapshot| snapshot.may_include(position)) {
            Some(CHANGED_AT_SNAPSHOT)
        } else if tables.copies.is_copying(id)
            && !tables.copies.has_backlog(id)
            && (!action.is_parent_deleted || child.key.is_empty() || tables.copies.has_partial_rows(id))
        {
            Some("it happened while the table was being copied")
        } else if child.was_never_copied && self.actions.iter().any(|next| next.edge.1.parent == *id) {
            Some("it may cascade further through rows that were never copied to the lake")
        } else if !action.deletes_children() && child.has_generated_columns() {
            Some("generated columns may depend on it")
        } else if self.actions.iter().any(|other| action.conflicts_with(other)) {
            Some("two foreign keys act on the same column")
        } else {
            None
        }
    }

    /// Marks a table as underivable if the cascade reaches it through a table that is not up to date in the lake, since
    /// that intermediate table may lack the rows that the cascade passes through. Returns the marked tables whose new
    /// copy should wait for the copy of the intermediate table.
    fn mark_underivable_children(
        &mut self,
        tables: &MySqlTables,
        unlogged: &UnloggedChanges,
        config: &Config,
    ) -> BTreeSet<TableId> {
        let is_deleted_by_cascade =
            |parent: &TableId| self.actions.iter().any(|action| action.edge.0 == *parent && action.deletes_children());
        let mut children_to_copy_later = BTreeSet::new();
        loop {
            let count_before = self.underivable.len();
            for (index, TriggeredAction { edge: (child, key), .. }) in self.actions.iter().enumerate() {
                let through = &key.parent;
                // A copy with a backlog holds back the table's cascades until all of its rows have been copied. So a
                // cascade from such a table to itself will find all rows, even though the copy is still running.
                let has_all_rows =
                    !tables.copies.is_copying(through) || (through == child && tables.copies.has_backlog(child));
                let is_current = !self.underivable.contains_key(through)
                    && has_all_rows
                    && !unlogged.is_outdated(through)
                    && tables.source_schema(through).is_some();
                if !is_current && (index >= self.direct_action_count || is_deleted_by_cascade(through)) {
                    self.underivable.entry(child.clone()).or_insert_with(|| {
                        format!("it cascaded through {through}, which is not up to date in the lake")
                    });
                    children_to_copy_later.extend((through != child && config.selects(through)).then(|| child.clone()));
                }
            }
            if self.underivable.len() == count_before {
                return children_to_copy_later;
            }
        }
    }
}

/// Converts a foreign key into the form that the lake uses. Returns `None` if the lake cannot compare the child's
/// columns with the parent's.
async fn to_lake_reference(
    session: &mut Session,
    (id, key): &ForeignKeyEdge,
    child: &MySqlTable,
    parent: &MySqlTable,
    awaits_copied_rows: bool,
) -> Result<Option<CascadingForeignKey>> {
    let Some((columns, parent_columns)) =
        child.positions_of(&key.columns).zip(parent.positions_of(&key.parent_columns))
    else {
        return Ok(None);
    };
    let mut collations = Vec::new();
    for (ours, theirs) in columns.iter().zip(&parent_columns).map(|(&a, &b)| (&child.columns[a], &parent.columns[b])) {
        let padded = |capacity| matches!(capacity, Some(Capacity::Padded(_)));
        if (&ours.kind, &ours.lake_type, padded(ours.capacity))
            != (&theirs.kind, &theirs.lake_type, padded(theirs.capacity))
        {
            return Ok(None);
        }
        let ColumnType::Text(encoding) = &ours.kind else {
            collations.push(None);
            continue;
        };
        let Some(collation) = session.collation(encoding).await? else { return Ok(None) };
        collations.push(Some(collation));
    }
    let ForeignKey { on_delete, on_update, .. } = *key;
    let (child, parent) = (id.clone(), key.parent.clone());
    Ok(Some(CascadingForeignKey {
        child,
        columns,
        parent,
        parent_columns,
        collations,
        on_delete,
        on_update,
        awaits_copied_rows,
        postponed_as: None,
    }))
}
