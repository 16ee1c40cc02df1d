//! Writes the source's rows over the differing ones, between two checkpoints of the pipeline.
//!
//! Only keys that the log has not changed since they were blamed are written, and only with the values that they had
//! then. So the result is exact at the pipeline's position.

use std::collections::HashMap;

use arrow::array::BooleanArray;
use arrow::compute::filter;

use super::Verifier;
use super::compare::Found;
use super::judge::{Fault, Suspect};
use super::subject::{Digested, Subject};
use crate::changelog::{Absent, Change, ChangeBatch, RowKind};
use crate::connector::Sink;
use crate::error::{Error, Result};
use crate::pipeline::repair_table;
use crate::registry::REGISTRY;
use crate::table::compact::{Depth, Resources, compact_table};
use crate::table::{Layout, TableFolder, Version};
use crate::units::MIB;

/// A repair adds few rows.
const COMPACTION_MEMORY: usize = 64 * MIB;

/// A pipeline that is behind applies its log on top of rows that already have it. That is harmless only for whole rows
/// under a key. Mended rows would not be in the checksum by which a polled table is watched.
pub fn is_possible(subject: &Subject, found: &Found) -> bool {
    let takes_replay = subject.layout.has_key() && !subject.feeds.iter().any(|feed| feed.takes_cascades);
    !found.is_cut_short && !subject.feeds.iter().any(|feed| feed.is_polled) && (takes_replay || !found.is_behind)
}

/// Returns how many rows it has written or deleted.
pub async fn repair(subject: &Subject<'_>, found: Found, verifier: &Verifier<'_>) -> Result<u64> {
    let Some((lake, checked)) = &found.blamed else { return Ok(0) };
    let mut due: HashMap<&[u8], (&Suspect, u64)> = found.confirmed.iter().map(|it| (&*it.key, (it, it.rows))).collect();
    let (_reader, mut count) = (subject.readers.acquire().await.map_err(Error::internal)?, 0);
    let work = async |sink: &mut dyn Sink| {
        let (folder, has_key) = (&subject.layout.folder, subject.layout.has_key());
        if folder.schemas.latest_id().await? != Some(subject.layout.schema.id) {
            return Err(Error::data("it was altered before it could be repaired"));
        }
        let forget = |rows: Digested| {
            // Without a key, the log changes the count on both sides alike.
            (0..rows.kinds.len()).filter(|_| has_key).for_each(|row| _ = due.remove(rows.key(row)));
            Ok(())
        };
        subject.read_commits(*checked, forget).await?;
        let mut write = async |rows: Digested, is_of_lake: bool| {
            let batch = mends(subject, &rows, &mut due, is_of_lake)?;
            count += batch.rows() as u64;
            if batch.rows() > 0 { sink.apply(folder.id.clone(), Change::Rows(batch)).await } else { Ok(()) }
        };
        if found.confirmed.iter().any(|suspect| suspect.fault == Fault::Extra) {
            subject.read_lake(&lake.tree, Some(&found.confirmed), async |rows| write(rows, true).await).await?;
        }
        subject.read_source(Some(&found.confirmed), async |rows| write(rows, false).await).await.map(drop)
    };
    let table = &subject.layout.folder;
    repair_table(
        verifier.warehouse,
        &verifier.definition.name,
        &table.env,
        &REGISTRY,
        work,
        show_to_all_readers(table),
    )
    .await?;
    verifier.watch.forget().await;
    Ok(count)
}

/// Compacts the table if its readers see new rows only after that.
async fn show_to_all_readers(table: &TableFolder) -> Result<()> {
    let layout =
        Layout::latest(table).await?.filter(|layout| layout.compacts_at_checkpoints() && !layout.options.write_only);
    let Some(layout) = layout else { return Ok(()) };
    let depth = if layout.options.looks_up() { Depth::Due } else { Depth::Full };
    compact_table(&layout, &mut Version::latest(table).await?, depth, &Resources::of(COMPACTION_MEMORY)).await
}

/// The changes that these rows call for, which are then no longer `due`.
fn mends(
    subject: &Subject,
    rows: &Digested,
    due: &mut HashMap<&[u8], (&Suspect, u64)>,
    is_of_lake: bool,
) -> Result<ChangeBatch> {
    let kind_of = |row: usize| {
        let (suspect, left) = due.get_mut(rows.key(row)).filter(|(_, left)| *left > 0)?;
        let is_as_compared = !is_of_lake && suspect.source.is_some_and(|(_, digest)| digest == rows.digest(row));
        let kind = match suspect.fault {
            Fault::Extra if is_of_lake => RowKind::Delete,
            Fault::Missing if is_as_compared => RowKind::Insert,
            Fault::Different if is_as_compared => RowKind::Update,
            _ => return None,
        };
        *left -= 1;
        Some(kind)
    };
    let kinds = Vec::from_iter((0..rows.kinds.len()).map(kind_of));
    let chosen = BooleanArray::from_iter(kinds.iter().map(Option::is_some));
    let columns = rows.columns.iter().map(|column| filter(column, &chosen)).collect::<Result<_, _>>()?;
    let mut batch = ChangeBatch::new(columns, kinds.into_iter().flatten().collect());
    let kept = if is_of_lake { Vec::new() } else { subject.kept_columns(rows.range) };
    let updates = (0..batch.rows()).filter(|row| batch.kinds[*row] == RowKind::Update);
    batch.absent =
        updates.flat_map(|row| kept.iter().map(move |&column| Absent { row, column, old_key_row: row })).collect();
    Ok(batch)
}
