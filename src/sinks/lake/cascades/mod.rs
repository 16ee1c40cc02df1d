//! Derives the row changes that foreign key actions, such as `ON DELETE CASCADE`, made in the source, in log order.
//!
//! Finding a parent's children takes a scan of the child table. So that many cascades can share one scan, they wait in
//! a queue together with the changes that follow them. The queue is then replayed in memory, against only the stored
//! rows that it can affect. Each replay records which stored rows it was missing. These rows are loaded, and the replay
//! is repeated until no row is missing.

mod child;
mod replay;

use std::collections::{BTreeMap, BTreeSet};

use self::child::ChildTable;
use super::Tables;
use super::flushes::Flushes;
use super::lake_table::{LakeTable, Phase};
use super::uncommitted::RowSource;
use crate::changelog::{Cascade, ChangeBatch, DataType, Datum, PostponedChanges, TableId};
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::table::{Layout, MergeEngine, Tree};

/// The approximate memory that a replay needs for one row, which it holds as individual values and not in Arrow arrays.
const BYTES_PER_ROW: usize = 512;

#[derive(Clone)]
enum Step {
    Rows(TableId, ChangeBatch),
    Cascade(Cascade),
}

/// The cascades that wait to be replayed, and the changes that came between them.
#[derive(Default)]
pub struct CascadeQueue {
    steps: Vec<Step>,
    /// The tables that the queued cascades reach.
    children: BTreeSet<TableId>,
    bytes: usize,
    pub postponed: PostponedChanges,
}

impl CascadeQueue {
    /// Whether the table's changes have to be queued too, because a queued cascade must see the table without them.
    pub fn holds_back(&self, table: &TableId) -> bool {
        self.children.contains(table)
    }

    pub fn push_rows(&mut self, table: TableId, batch: ChangeBatch) {
        self.bytes += batch.memory_bytes() + batch.rows() * BYTES_PER_ROW;
        self.steps.push(Step::Rows(table, batch));
    }

    pub fn push_cascade(&mut self, cascade: Cascade) {
        if cascade.parent_changes.is_empty() {
            return;
        }
        self.bytes += cascade.parent_changes.len() * BYTES_PER_ROW;
        let acting = cascade.foreign_keys.iter().filter(|reference| reference.postponed_as.is_none());
        self.children.extend(acting.map(|reference| reference.child.clone()));
        self.steps.push(Step::Cascade(cascade));
    }

    /// Removes the cascade's actions on detached tables, which were rolled back and ignore all changes until they are
    /// copied again. Fails if the cascade's effect on another table cannot be derived.
    pub fn prune(cascade: &mut Cascade, tables: &Tables) -> Result<()> {
        for id in cascade.affected_tables().into_iter().cloned().collect::<Vec<_>>() {
            let Some(table) = tables.get(&id) else { continue };
            let engine = table.rows_layout()?.engine.kind;
            if engine != MergeEngine::Deduplicate && table.phase != Phase::Detached {
                return Err(Error::setup(format!(
                    "a foreign key cascades to {id}, but its merge engine does not keep the source's rows, which \
                     inlet needs to apply the cascade"
                ))
                .help("leave the table out with --exclude, or give the merge engine to other tables only"));
            }
            if table.phase != Phase::Detached {
                check_comparable(cascade, &*table.rows_layout()?)?;
                continue;
            }
            let mut references = cascade.foreign_keys.to_vec();
            if references.iter().any(|reference| reference.parent == id && reference.child != id) {
                return Err(Error::diverged(
                    &id,
                    "it was rolled back, and other tables need the cascades that pass through it",
                ));
            }
            references
                .iter_mut()
                .filter(|reference| reference.child == id)
                .for_each(|reference| (reference.on_delete, reference.on_update) = (None, None));
            cascade.foreign_keys = references.into();
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Replays the queue, and moves the queued changes and the derived changes into their tables' buffers.
    pub async fn resolve(&mut self, tables: &mut Tables, flushes: &mut Flushes) -> Result<()> {
        self.children.clear();
        self.bytes = 0;
        let steps = std::mem::take(&mut self.steps);
        // An error loses the queued changes of several tables, so setting one table aside would not be enough.
        self.postponed.extend(resolve(steps, RowSource::Log, tables, flushes).await.map_err(Error::stops_pipeline)?);
        match self.postponed.table_over_limit(max_rows(tables)) {
            Some(id) => Err(Error::diverged(&id, "more cascades came during its copy than fit in memory")),
            None => Ok(()),
        }
    }
}

/// Fails if a table option has turned a foreign key column into text, because no parent value would match that column.
fn check_comparable(cascade: &Cascade, child: &Layout) -> Result<()> {
    let id = &child.folder.id;
    for cause in
        cascade.parent_changes.iter().filter(|cause| cascade.foreign_keys[cause.foreign_key_index].child == *id)
    {
        for (value, column) in cause.old.iter().zip(&cascade.foreign_keys[cause.foreign_key_index].columns) {
            let as_text = child.schema.fields.get(*column).filter(|field| field.data_type == DataType::String);
            if let Some(field) = as_text.filter(|_| !matches!(value, Datum::Null | Datum::Text(_))) {
                return Err(Error::diverged(
                    id,
                    format!("a foreign key cascades through {id}.{}, which is stored as text", field.name),
                ));
            }
        }
    }
    Ok(())
}

/// Applies the cascades that arrived during a copy to the copied rows, after the last row has been copied.
///
/// The result is correct for every row. A row that the log has changed since the copy began keeps its logged version.
/// For any other row, the cascades give the same result no matter when the copy read the row.
pub async fn correct_copy(id: &TableId, tables: &mut Tables, flushes: &mut Flushes) -> Result<()> {
    let deferred = table_mut(tables, id)?.uncommitted.take_deferred_cascades();
    resolve(deferred.into_iter().map(Step::Cascade).collect(), RowSource::Copy, tables, flushes).await.map(drop)
}

fn table_mut<'a>(tables: &'a mut Tables, id: &TableId) -> Result<&'a mut LakeTable> {
    tables.get_mut(id).ok_or_else(|| Error::internal(format!("a cascade reaches the unknown table {id}")))
}

/// The most rows that a replay may hold in memory.
fn max_rows(tables: &Tables) -> usize {
    tables.values().next().map_or(0, |table| table.lake.cascade_bytes() * 2 / BYTES_PER_ROW)
}

/// Replays the steps. Returns the parent changes that have to wait until the copy of a child table has ended. If the
/// rows that the steps touch do not fit in memory, each half of the steps is replayed by itself.
async fn resolve(
    steps: Vec<Step>,
    source: RowSource,
    tables: &mut Tables,
    flushes: &mut Flushes,
) -> Result<PostponedChanges> {
    let (mut pending, mut postponed, max_rows) = (vec![steps], PostponedChanges::default(), max_rows(tables));
    while let Some(mut steps) = pending.pop() {
        if steps.iter().all(|step| matches!(step, Step::Rows(..))) {
            for step in steps {
                if let Step::Rows(id, batch) = step {
                    table_mut(tables, &id)?.push(source, batch)?;
                }
            }
            continue;
        }
        let children = child_tables(&steps, source, tables, flushes).await?;
        match Job::spawn(replay::until_complete(steps.clone(), children, max_rows)).await? {
            Ok(replayed) => {
                for (id, batch) in replayed.batches {
                    let table = table_mut(tables, &id)?;
                    match source {
                        RowSource::Log => table.push(source, batch)?,
                        RowSource::Copy => table.uncommitted.push_copy_corrections(batch),
                    }
                }
                for (id, cascade) in replayed.deferred {
                    table_mut(tables, &id)?.uncommitted.defer_cascade(cascade, max_rows)?;
                }
                postponed.extend(replayed.postponed);
            }
            Err(_) if steps.len() > 1 => pending.extend([steps.split_off(steps.len() / 2), steps]),
            Err(id) => return Err(Error::diverged(&id, "one cascade changed more of its rows than fit in memory")),
        }
    }
    Ok(postponed)
}

/// Returns the child tables that the steps affect, in their state before the first step.
async fn child_tables(
    steps: &[Step],
    source: RowSource,
    tables: &mut Tables,
    flushes: &mut Flushes,
) -> Result<BTreeMap<TableId, ChildTable>> {
    let references = steps.iter().flat_map(|step| match step {
        Step::Cascade(cascade) => &cascade.foreign_keys[..],
        Step::Rows(..) => &[],
    });
    let mut children = BTreeMap::<TableId, ChildTable>::new();
    for reference in references.clone() {
        if reference.postponed_as.is_none() && !children.contains_key(&reference.child) {
            flushes.flush_table(tables, &reference.child).await?;
            let table = table_mut(tables, &reference.child)?;
            // In a table without a key, this turns the flushed deletes into deletion vectors, so that the replay does
            // not see the deleted rows.
            table.mask_deleted_rows().await?;
            let stored: Tree = match source {
                RowSource::Copy => table.uncommitted.copied.files.clone(),
                // The child is still being copied, so only its rows from the log are searched now. `correct_copy`
                // applies the cascade to the copied rows later.
                RowSource::Log if reference.awaits_copied_rows => table.uncommitted.logged.files.clone(),
                RowSource::Log => table.flushed_files(),
            };
            children.insert(reference.child.clone(), ChildTable::new(table.rows_layout()?, stored));
        }
    }
    for reference in references {
        children.get_mut(&reference.child).into_iter().for_each(|child| child.ensure_index(reference));
        children.get_mut(&reference.parent).into_iter().for_each(|parent| parent.track(&reference.parent_columns));
    }
    Ok(children)
}
