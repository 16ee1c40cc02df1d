//! Foreign keys that change child rows. The binlog has only the parent's change, so the children's are derived from it
//! in the lake. Where that cannot be exact, the children are copied again.

use std::collections::{BTreeMap, BTreeSet};

use super::changes::Operation;
use super::collation;
use super::decoder::ValueChange;
use super::events::RowsEvent;
use super::foreign_keys::{Edge, Hit};
use super::log::MySqlLog;
use super::table::Table;
use crate::changelog::{Cascade, Cause, Reference, TableId};
use crate::error::Result;
use crate::sources::database::Tables;
use crate::sources::mysql_dialect::sql::ForeignKey;
use crate::sources::mysql_dialect::{Capacity, ColumnType};

/// The tables for which a cascade cannot be derived, each with the cause.
type Lost = BTreeMap<TableId, String>;

impl MySqlLog {
    /// For tables whose rows have changed in a way that is not known.
    pub(super) async fn copy_with_descendants(
        &mut self,
        tables: &mut Tables<Self>,
        mut ids: BTreeSet<TableId>,
        reason: &str,
    ) -> Result<()> {
        let descendants = self.graph(tables).descendants(&ids);
        ids.extend(descendants);
        self.copy_changed_rows(tables, ids, reason).await
    }

    /// For tables whose rows have changed, and whose definitions have not. A copy that waits will see the change.
    pub(super) async fn copy_changed_rows(
        &mut self,
        tables: &mut Tables<Self>,
        mut ids: BTreeSet<TableId>,
        reason: &str,
    ) -> Result<()> {
        ids.iter().for_each(|id| self.mark_merges_stale(tables, id));
        ids.retain(|id| !tables.is_waiting(id));
        self.copy_each_again(tables, ids, reason).await
    }

    /// Follows the actions of an event whose own rows have been taken.
    pub(super) async fn cascade(
        &mut self,
        tables: &mut Tables<Self>,
        parent: &TableId,
        number: u64,
        event: RowsEvent<'_>,
    ) -> Result<()> {
        if event.operation == Operation::Insert || !event.hides_cascades {
            return Ok(());
        }
        let direct = Vec::from_iter(self.graph(tables).hits(parent, event.operation == Operation::Delete));
        if direct.is_empty() {
            return Ok(());
        }
        let decoder = match self.follows(tables, parent) {
            Some(table) => self.decoder(number, &table).await?,
            None => None,
        };
        let (mut hits, mut changes, mut lost) = (Vec::new(), Vec::new(), Lost::new());
        for hit in direct {
            match decoder.as_ref().and_then(|decoder| decoder.changes_of(&hit.edge.1.parent_columns, event)) {
                Some(found) if found.is_empty() => continue,
                Some(found) => changes.extend(found.into_iter().map(|change| (hits.len(), change))),
                None => {
                    lost.insert(hit.edge.0.clone(), format!("the log does not say which rows of {parent} it was"));
                }
            }
            hits.push(hit);
        }
        let direct = hits.len();
        self.graph.spread(&mut hits);
        let mut references = self.references(tables, &hits, &mut lost).await?;
        let waiting = self.lose_descendants(tables, &hits, direct, &mut lost);
        references.retain(|((child, _), _)| !lost.contains_key(child));
        // The server finishes one row's actions before it takes the next row.
        changes.sort_by_key(|(_, change)| change.row);
        let cause = |(hit, change): (usize, ValueChange)| {
            let reference = references.iter().position(|(edge, _)| *edge == hits[hit].edge)?;
            Some(Cause { reference, old: change.old, new: change.new })
        };
        let causes = Vec::from_iter(changes.into_iter().filter_map(cause));
        let references = Vec::from_iter(references.into_iter().map(|(_, reference)| reference));
        if !causes.is_empty() {
            for reference in &references {
                tables.note_cascade(&reference.child);
                tables.send_rows(&reference.child).await?;
            }
            tables.announce_cascade(parent, Cascade { references: references.into(), causes }).await?;
        }
        for (child, cause) in lost {
            if self.target(tables, &child).is_some() {
                self.copy_table_again(tables, &child, &format!("a foreign key's action cannot be derived: {cause}"))
                    .await?;
                if waiting.contains(&child) {
                    tables.void_copy(&child);
                }
            }
        }
        Ok(())
    }

    /// A table that is not current may lack the rows that a cascade went through. The first `direct` hits come from the
    /// log itself. Returns the tables whose new copy had better wait for another.
    fn lose_descendants(
        &self,
        tables: &Tables<Self>,
        hits: &[Hit],
        direct: usize,
        lost: &mut Lost,
    ) -> BTreeSet<TableId> {
        let comes_back = |parent: &TableId| hits.iter().any(|hit| hit.edge.0 == *parent && hit.deletes_children());
        let mut waiting = BTreeSet::new();
        loop {
            let before = lost.len();
            for (index, Hit { edge: (child, key), .. }) in hits.iter().enumerate() {
                let through = &key.parent;
                let is_current =
                    !lost.contains_key(through) && !tables.is_copying(through) && tables.shape(through).is_some();
                if !is_current && (index >= direct || comes_back(through)) {
                    lost.entry(child.clone())
                        .or_insert_with(|| format!("it came through {through}, which is not current"));
                    waiting.extend((through != child && self.config.selects(through)).then(|| child.clone()));
                }
            }
            if lost.len() == before {
                return waiting;
            }
        }
    }

    /// Starts the copies that were held back until no cascade could come through another copy.
    pub(super) async fn start_held_copies(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        let held = tables.void_copies();
        let may_pass_on = |id: &TableId| {
            tables.is_copying(id)
                && !held.contains(id)
                && tables.shape(id).is_some_and(|it| !it.foreign_keys.is_empty())
        };
        let is_free = |id: &&TableId| {
            tables.shape(id).is_some_and(|it| !it.foreign_keys.iter().any(|key| may_pass_on(&key.parent)))
        };
        for id in Vec::from_iter(held.iter().filter(is_free)) {
            self.copy_table_again(tables, id, "it has waited for the tables that it refers to").await?;
        }
        Ok(())
    }

    /// The hit edges into tables that need this transaction. Children for which one is of no use are added to `lost`.
    async fn references(
        &mut self,
        tables: &Tables<Self>,
        hits: &[Hit],
        lost: &mut Lost,
    ) -> Result<Vec<(Edge, Reference)>> {
        let mut references: Vec<(Edge, Reference)> = Vec::new();
        for hit in hits {
            let (id, key) = &hit.edge;
            let Some(child) = self.target(tables, id) else { continue };
            let obstacle = match () {
                () if tables.is_copying(id)
                    && (!hit.deleted || child.key.is_empty() || tables.has_partial_rows(id)) =>
                {
                    Some("it came during the copy")
                }
                () if child.lacks_old_rows && hits.iter().any(|next| next.edge.1.parent == *id) => {
                    Some("it may go on through rows from before the pipeline")
                }
                () if !hit.deletes_children() && child.has_generated_columns() => {
                    Some("generated columns may depend on it")
                }
                () if hits.iter().any(|other| hit.competes_with(other)) => Some("two keys act on one column"),
                () => None,
            };
            let reference = match (obstacle, self.follows(tables, &key.parent)) {
                (None, Some(parent)) => self.reference(&hit.edge, &child, &parent, tables.awaits_rows(id)).await?,
                _ => None,
            };
            match reference.filter(|reference| tables.can_match(reference)) {
                Some(_) if references.iter().any(|(edge, _)| *edge == hit.edge) => {}
                Some(reference) => references.push((hit.edge.clone(), reference)),
                None => {
                    drop(lost.insert(
                        id.clone(),
                        obstacle.map_or(
                            format!("inlet cannot compare its columns with those of {}", key.parent),
                            String::from,
                        ),
                    ))
                }
            }
        }
        Ok(references)
    }

    async fn reference(
        &mut self,
        (id, key): &Edge,
        child: &Table,
        parent: &Table,
        awaits_copied_rows: bool,
    ) -> Result<Option<Reference>> {
        let Some((columns, parent_columns)) =
            child.positions_of(&key.columns).zip(parent.positions_of(&key.parent_columns))
        else {
            return Ok(None);
        };
        let mut collations = Vec::new();
        for (ours, theirs) in
            columns.iter().zip(&parent_columns).map(|(&a, &b)| (&child.columns[a], &parent.columns[b]))
        {
            let padded = |capacity| matches!(capacity, Some(Capacity::Padded(_)));
            if (&ours.kind, &ours.lake, padded(ours.capacity)) != (&theirs.kind, &theirs.lake, padded(theirs.capacity))
            {
                return Ok(None);
            }
            let ColumnType::Text(encoding) = &ours.kind else {
                collations.push(None);
                continue;
            };
            if !self.collations.contains_key(&encoding.collation) {
                let read = collation::read(&mut self.connection, encoding).await?;
                self.collations.insert(encoding.collation.clone(), read);
            }
            let Some(collation) = self.collations[&encoding.collation].clone() else { return Ok(None) };
            collations.push(Some(collation));
        }
        let ForeignKey { on_delete, on_update, .. } = *key;
        let (child, parent) = (id.clone(), key.parent.clone());
        Ok(Some(Reference {
            child,
            columns,
            parent,
            parent_columns,
            collations,
            on_delete,
            on_update,
            awaits_copied_rows,
        }))
    }
}
