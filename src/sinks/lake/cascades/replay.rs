//! Replays the queued steps in order, against the rows that have been loaded from the child tables.
//!
//! A step is a batch of logged changes, or a *cascade*: changes of parent rows that trigger a foreign key's action. A
//! child table is one that such an action can change. Its first index is by its key, and the others by its foreign
//! keys.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::Step;
use super::child::{ChildTable, Row};
use crate::changelog::{
    BatchBuilder, Cascade, CascadingForeignKey, ChangeBatch, Datum, ParentChange, PostponedChanges, ReferentialAction,
    RowKind, TableId,
};
use crate::error::{Error, Result};

/// A row's encoded key, or all of its encoded values if the table has no key.
type RowKey = Arc<[u8]>;

#[derive(Default)]
pub struct ReplayOutput {
    /// The changes from the log and those derived from cascades. The changes of each table are in order.
    pub batches: Vec<(TableId, ChangeBatch)>,
    /// The cascades that must also be applied to a table's copied rows, after the last row has been copied.
    pub deferred: Vec<(TableId, Cascade)>,
    pub postponed: PostponedChanges,
}

/// Replays the steps until no stored row is missing. If the loaded rows would exceed `max_rows` in total, the inner
/// error names the table that was being loaded.
pub(super) async fn until_complete(
    steps: Vec<Step>,
    mut children: BTreeMap<TableId, ChildTable>,
    max_rows: usize,
) -> Result<Result<ReplayOutput, TableId>> {
    loop {
        let replayed = replay(&steps, &mut children)?;
        if children.values().all(|child| !child.needs_load) {
            return Ok(Ok(replayed));
        }
        drop(replayed);
        let mut rows_left = max_rows;
        for (id, child) in &mut children {
            if child.needs_load && !child.load(rows_left).await? {
                return Ok(Err(id.clone()));
            }
            rows_left = rows_left.saturating_sub(child.stored_rows.len());
        }
    }
}

fn replay(steps: &[Step], children: &mut BTreeMap<TableId, ChildTable>) -> Result<ReplayOutput> {
    let mut states: BTreeMap<&TableId, TableState> =
        children.iter_mut().map(|(id, child)| (id, TableState::new(child))).collect();
    let mut replayed = ReplayOutput::default();
    for step in steps {
        match step {
            Step::Rows(id, batch) => {
                if let Some(state) = states.get_mut(id) {
                    state.apply_logged(batch);
                    replayed.batches.extend(state.derived.finish()?.map(|batch| (id.clone(), batch)));
                }
                replayed.batches.push((id.clone(), batch.clone()));
            }
            Step::Cascade(cascade) => apply_cascade(cascade, &mut states, &mut replayed)?,
        }
    }
    for (id, mut state) in states {
        replayed.batches.extend(state.derived.finish()?.map(|batch| (id.clone(), batch)));
    }
    Ok(replayed)
}

/// Applies one cascade depth first, as the source database does.
fn apply_cascade(
    cascade: &Cascade,
    states: &mut BTreeMap<&TableId, TableState>,
    replayed: &mut ReplayOutput,
) -> Result<()> {
    let mut parent_changes = Vec::from_iter(cascade.parent_changes.iter().rev().cloned());
    let mut deferred: BTreeMap<usize, Vec<ParentChange>> = BTreeMap::new();
    while let Some(cause) = parent_changes.pop() {
        let reference = &cascade.foreign_keys[cause.foreign_key_index];
        let action = if cause.new.is_some() { reference.on_update } else { reference.on_delete };
        // No child row refers to a parent whose key has a NULL.
        let Some(action) = action.filter(|_| !cause.old.iter().any(Datum::is_null)) else { continue };
        let Some(cause) = replayed.postponed.keep_if_postponed(cascade, cause) else { continue };
        let state = states.get_mut(&reference.child).ok_or_else(|| Error::internal("a cascade has no table"))?;
        for (old, new) in state.change_children(reference, action, &cause)? {
            for (next, onward) in
                cascade.foreign_keys.iter().enumerate().filter(|(_, onward)| onward.parent == reference.child)
            {
                let positions = state.child.positions(&onward.parent_columns);
                let values = |row: &Row| Vec::from_iter(positions.iter().map(|position| row[*position].clone()));
                let cause = ParentChange { foreign_key_index: next, old: values(&old), new: new.as_ref().map(values) };
                parent_changes.extend(Some(cause).filter(|cause| cause.new.as_ref() != Some(&cause.old)));
            }
        }
        if reference.awaits_copied_rows {
            deferred.entry(cause.foreign_key_index).or_default().push(ParentChange { foreign_key_index: 0, ..cause });
        }
    }
    for (reference, parent_changes) in deferred {
        let reference = CascadingForeignKey { awaits_copied_rows: false, ..cascade.foreign_keys[reference].clone() };
        replayed.deferred.push((reference.child.clone(), Cascade::new([reference].into(), parent_changes)));
    }
    Ok(())
}

/// The known rows of a table at one point of the replay.
struct TableState<'a> {
    child: &'a mut ChildTable,
    /// Each row, with the number of times that it occurs. Only a table without a key can have duplicates.
    rows: HashMap<RowKey, (Row, usize)>,
    /// For each foreign key index of the child table, a map from an encoded value to the rows that have that value.
    rows_by_foreign_key: Vec<HashMap<Vec<u8>, BTreeSet<RowKey>>>,
    derived: BatchBuilder,
}

impl<'a> TableState<'a> {
    fn new(child: &'a mut ChildTable) -> Self {
        let (stored, derived) = (child.stored_rows.clone(), BatchBuilder::new(&child.layout.schema.table_schema()));
        let rows_by_foreign_key = vec![HashMap::new(); child.indexes.len() - 1];
        let mut state = Self { child, rows: HashMap::new(), rows_by_foreign_key, derived };
        stored.into_iter().for_each(|row| state.insert(row));
        state
    }

    fn insert(&mut self, row: Row) {
        let identity = RowKey::from(self.child.indexes[0].encode_row(&row));
        if self.child.layout.has_key() {
            self.remove(&identity);
        }
        for (index, holders) in self.child.indexes[1..].iter().zip(&mut self.rows_by_foreign_key) {
            holders.entry(index.encode_row(&row)).or_default().insert(identity.clone());
        }
        self.rows.entry(identity).or_insert((row, 0)).1 += 1;
    }

    /// Removes one occurrence of a row.
    fn remove(&mut self, identity: &[u8]) -> Option<Row> {
        let (row, count) = self.rows.get_mut(identity)?;
        *count -= 1;
        if *count > 0 {
            return Some(row.clone());
        }
        let (row, _) = self.rows.remove(identity)?;
        for (index, holders) in self.child.indexes[1..].iter().zip(&mut self.rows_by_foreign_key) {
            holders.get_mut(&index.encode_row(&row)).map(|holders| holders.remove(identity));
        }
        Some(row)
    }

    /// Applies logged changes.
    fn apply_logged(&mut self, batch: &ChangeBatch) {
        let values = |columns: &[usize], row| {
            Vec::from_iter(columns.iter().map(|column| Datum::at(&batch.columns[*column], row).into_owned()))
        };
        let (mut absent, mut deleted) = (batch.unchanged_values.iter().peekable(), None);
        for (row, kind) in batch.kinds.iter().enumerate() {
            let mut new = values(&self.child.tracked_columns, row);
            while let Some(absent) = absent.next_if(|absent| absent.row == row) {
                let [position] = self.child.positions(&[absent.column])[..] else { continue };
                let identity = self.child.request_rows(0, &values(&self.child.layout.primary_key, absent.old_key_row));
                let same_key = || self.rows.get(&identity[..]).map(|(old, _)| old);
                let old = if absent.old_key_row == row { same_key() } else { deleted.as_ref() };
                new[position] = old.map_or(Datum::Null, |old| old[position].clone());
            }
            match kind {
                RowKind::Before => {}
                RowKind::Delete => deleted = self.remove(&self.child.indexes[0].encode_row(&new)),
                _ => self.insert(new.into()),
            }
        }
    }

    /// Applies a foreign key's action to the children of one parent. Returns the old and the new version of each
    /// changed row. The new version is `None` if the row was deleted.
    fn change_children(
        &mut self,
        reference: &CascadingForeignKey,
        action: ReferentialAction,
        cause: &ParentChange,
    ) -> Result<Vec<(Row, Option<Row>)>> {
        let index = self.child.index_of(reference).ok_or_else(|| Error::internal("a cascade has no index"))?;
        let values = match action {
            ReferentialAction::Cascade => cause.new.clone(),
            ReferentialAction::SetNull => Some(vec![Datum::Null; cause.old.len()]),
        };
        let mut changes = Vec::new();
        for identity in
            self.rows_by_foreign_key[index - 1].remove(&self.child.request_rows(index, &cause.old)).unwrap_or_default()
        {
            while let Some(old) = self.remove(&identity) {
                let new = values.as_ref().map(|values| {
                    let mut new = old.to_vec();
                    self.child.indexes[index]
                        .positions
                        .iter()
                        .zip(values)
                        .for_each(|(position, value)| new[*position] = value.clone());
                    Row::from(new)
                });
                changes.push((old, new));
            }
        }
        for (old, new) in &changes {
            let identity = &self.child.indexes[0];
            let changes_identity = new.as_ref().is_none_or(|new| identity.encode_row(new) != identity.encode_row(old));
            if changes_identity {
                self.push_derived(old, RowKind::Delete)?;
            }
            if let Some(new) = new {
                self.push_derived(new, if changes_identity { RowKind::Insert } else { RowKind::Update })?;
                self.insert(new.clone());
            }
        }
        Ok(changes)
    }

    fn push_derived(&mut self, row: &Row, kind: RowKind) -> Result<()> {
        for column in 0..self.child.layout.schema.fields.len() {
            match self.child.tracked_columns.iter().position(|tracked| *tracked == column) {
                Some(position) => self.derived.push(column, &row[position])?,
                None if kind == RowKind::Delete => self.derived.push(column, &Datum::Null)?,
                None => self.derived.push_unchanged(column, kind == RowKind::Insert)?,
            }
        }
        self.derived.end_row(kind);
        Ok(())
    }
}
