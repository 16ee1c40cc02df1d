//! Replays the queued steps in order, against the rows that have been loaded from the child tables.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::Step;
use super::child::{Child, Row};
use crate::changelog::{Action, BatchBuilder, Cascade, Cause, ChangeBatch, Datum, Reference, RowKind, TableId};
use crate::error::{Error, Result};

/// A row's encoded key, or all of its encoded values if the table has no key.
type Identity = Arc<[u8]>;

#[derive(Default)]
pub struct Replayed {
    /// The changes from the log and those derived from cascades. The changes of each table are in order.
    pub batches: Vec<(TableId, ChangeBatch)>,
    /// The cascades that must also be applied to a table's copied rows, after the last row has been copied.
    pub deferred: Vec<(TableId, Cascade)>,
}

/// Replays the steps until no stored row is missing. If the loaded rows would exceed `max_rows` in total, the inner
/// error names the table that was being loaded.
pub(super) async fn until_complete(
    steps: Vec<Step>,
    mut children: BTreeMap<TableId, Child>,
    max_rows: usize,
) -> Result<Result<Replayed, TableId>> {
    loop {
        let replayed = replay(&steps, &mut children)?;
        if children.values().all(|child| !child.stale) {
            return Ok(Ok(replayed));
        }
        drop(replayed);
        let mut rows_left = max_rows;
        for (id, child) in &mut children {
            if child.stale && !child.load(rows_left).await? {
                return Ok(Err(id.clone()));
            }
            rows_left = rows_left.saturating_sub(child.stored.len());
        }
    }
}

fn replay(steps: &[Step], children: &mut BTreeMap<TableId, Child>) -> Result<Replayed> {
    let mut models: BTreeMap<&TableId, Model> =
        children.iter_mut().map(|(id, child)| (id, Model::new(child))).collect();
    let mut replayed = Replayed::default();
    for step in steps {
        match step {
            Step::Rows(id, batch) => {
                if let Some(model) = models.get_mut(id) {
                    model.follow(batch);
                    replayed.batches.extend(model.derived.finish()?.map(|batch| (id.clone(), batch)));
                }
                replayed.batches.push((id.clone(), batch.clone()));
            }
            Step::Cascade(cascade) => act(cascade, &mut models, &mut replayed)?,
        }
    }
    for (id, mut model) in models {
        replayed.batches.extend(model.derived.finish()?.map(|batch| (id.clone(), batch)));
    }
    Ok(replayed)
}

/// Applies one cascade depth first, as the source database does.
fn act(cascade: &Cascade, models: &mut BTreeMap<&TableId, Model>, replayed: &mut Replayed) -> Result<()> {
    let mut causes = Vec::from_iter(cascade.causes.iter().rev().cloned());
    let mut deferred: BTreeMap<usize, Vec<Cause>> = BTreeMap::new();
    while let Some(cause) = causes.pop() {
        let reference = &cascade.references[cause.reference];
        let action = if cause.new.is_some() { reference.on_update } else { reference.on_delete };
        let Some(action) = action.filter(|_| !cause.old.iter().any(Datum::is_null)) else { continue };
        let model = models.get_mut(&reference.child).ok_or_else(|| Error::internal("a cascade has no table"))?;
        for (old, new) in model.change_children(reference, action, &cause)? {
            for (next, onward) in
                cascade.references.iter().enumerate().filter(|(_, onward)| onward.parent == reference.child)
            {
                let positions = model.child.places(&onward.parent_columns);
                let values = |row: &Row| Vec::from_iter(positions.iter().map(|position| row[*position].clone()));
                let cause = Cause { reference: next, old: values(&old), new: new.as_ref().map(values) };
                causes.extend(Some(cause).filter(|cause| cause.new.as_ref() != Some(&cause.old)));
            }
        }
        if reference.awaits_copied_rows {
            deferred.entry(cause.reference).or_default().push(Cause { reference: 0, ..cause });
        }
    }
    for (reference, causes) in deferred {
        let reference = Reference { awaits_copied_rows: false, ..cascade.references[reference].clone() };
        replayed.deferred.push((reference.child.clone(), Cascade { references: [reference].into(), causes }));
    }
    Ok(())
}

/// The known rows of a table at one point of the replay.
struct Model<'a> {
    child: &'a mut Child,
    /// Each row, with the number of times that it occurs. Only a table without a key can have duplicates.
    rows: HashMap<Identity, (Row, usize)>,
    /// For each foreign key index of the child table, a map from an encoded value to the rows that have that value.
    holders: Vec<HashMap<Vec<u8>, BTreeSet<Identity>>>,
    derived: BatchBuilder,
}

impl<'a> Model<'a> {
    fn new(child: &'a mut Child) -> Self {
        let (stored, derived) = (child.stored.clone(), BatchBuilder::new(&child.layout.schema.table_schema()));
        let holders = vec![HashMap::new(); child.indexes.len() - 1];
        let mut model = Self { child, rows: HashMap::new(), holders, derived };
        stored.into_iter().for_each(|row| model.insert(row));
        model
    }

    fn insert(&mut self, row: Row) {
        let identity = Identity::from(self.child.indexes[0].of(&row));
        if self.child.layout.has_key() {
            self.remove(&identity);
        }
        for (index, holders) in self.child.indexes[1..].iter().zip(&mut self.holders) {
            holders.entry(index.of(&row)).or_default().insert(identity.clone());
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
        for (index, holders) in self.child.indexes[1..].iter().zip(&mut self.holders) {
            holders.get_mut(&index.of(&row)).map(|holders| holders.remove(identity));
        }
        Some(row)
    }

    /// Applies logged changes.
    fn follow(&mut self, batch: &ChangeBatch) {
        let values = |columns: &[usize], row| {
            Vec::from_iter(columns.iter().map(|column| Datum::at(&batch.columns[*column], row).into_owned()))
        };
        let (mut absent, mut deleted) = (batch.absent.iter().peekable(), None);
        for (row, kind) in batch.kinds.iter().enumerate() {
            let mut new = values(&self.child.tracked, row);
            while let Some(absent) = absent.next_if(|absent| absent.row == row) {
                let [position] = self.child.places(&[absent.column])[..] else { continue };
                let identity = self.child.ask(0, &values(&self.child.layout.primary_key, absent.old_key_row));
                let same_key = || self.rows.get(&identity[..]).map(|(old, _)| old);
                let old = if absent.old_key_row == row { same_key() } else { deleted.as_ref() };
                new[position] = old.map_or(Datum::Null, |old| old[position].clone());
            }
            match kind {
                RowKind::Before => {}
                RowKind::Delete => deleted = self.remove(&self.child.indexes[0].of(&new)),
                _ => self.insert(new.into()),
            }
        }
    }

    /// Applies a foreign key's action to the children of one parent. Returns the old and the new version of each
    /// changed row. The new version is `None` if the row was deleted.
    fn change_children(
        &mut self,
        reference: &Reference,
        action: Action,
        cause: &Cause,
    ) -> Result<Vec<(Row, Option<Row>)>> {
        let index = self.child.index_of(reference).ok_or_else(|| Error::internal("a cascade has no index"))?;
        let values = match action {
            Action::Cascade => cause.new.clone(),
            Action::SetNull => Some(vec![Datum::Null; cause.old.len()]),
        };
        let mut changes = Vec::new();
        for identity in self.holders[index - 1].remove(&self.child.ask(index, &cause.old)).unwrap_or_default() {
            while let Some(old) = self.remove(&identity) {
                let new = values.as_ref().map(|values| {
                    let mut new = old.to_vec();
                    self.child.indexes[index]
                        .places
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
            let changes_identity = new.as_ref().is_none_or(|new| identity.of(new) != identity.of(old));
            if changes_identity {
                self.derive(old, RowKind::Delete)?;
            }
            if let Some(new) = new {
                self.derive(new, if changes_identity { RowKind::Insert } else { RowKind::Update })?;
                self.insert(new.clone());
            }
        }
        Ok(changes)
    }

    fn derive(&mut self, row: &Row, kind: RowKind) -> Result<()> {
        for column in 0..self.child.layout.schema.fields.len() {
            match self.child.tracked.iter().position(|tracked| *tracked == column) {
                Some(position) => self.derived.push(column, &row[position])?,
                None if kind == RowKind::Delete => self.derived.push(column, &Datum::Null)?,
                None => self.derived.push_absent(column, kind == RowKind::Insert)?,
            }
        }
        self.derived.end_row(kind);
        Ok(())
    }
}
