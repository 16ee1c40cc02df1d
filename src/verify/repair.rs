//! Writes the source's rows over the differing ones, between two checkpoints of the pipeline.
//!
//! A key is written only if the log has not changed it since its mismatch was confirmed, and only if the source still
//! has the values that it had then. So the result is exact at the pipeline's position.

use std::collections::HashMap;

use arrow::array::BooleanArray;
use arrow::compute::filter;

use super::Verifier;
use super::compare::Comparison;
use super::mismatch::{Mismatch, MismatchKind};
use super::reader::{DigestedRows, TableReader};
use crate::changelog::{Change, ChangeBatch, RowKind, UnchangedValue};
use crate::connector::Sink;
use crate::error::{Error, Result};
use crate::pipeline::repair_table;
use crate::registry::REGISTRY;
use crate::table::compact::{CompactionMode, RewriteResources, compact_table};
use crate::table::{Layout, TableFolder, Version};
use crate::units::MIB;

/// The memory budget of the compaction after a repair. It is small, because a repair adds few rows.
const COMPACTION_MEMORY: usize = 64 * MIB;

/// Whether single rows can be repaired. If not, the table needs a new copy.
///
/// A pipeline that is behind would replay its log on repaired rows that already include those changes. That is harmless
/// only if the table has a key and no foreign key cascade changes it. A polled table, whose changes are detected by a
/// checksum and not from the log, would lack the repaired rows in that checksum.
pub fn can_repair_rows(reader: &TableReader, comparison: &Comparison) -> bool {
    let is_replay_safe = reader.layout.has_key() && !reader.sources.iter().any(|source| source.is_cascade_target);
    !comparison.is_truncated
        && !reader.sources.iter().any(|source| source.is_polled)
        && (is_replay_safe || !comparison.is_behind)
}

/// Returns how many rows were written or deleted.
pub async fn repair(reader: &TableReader<'_>, comparison: Comparison, verifier: &Verifier<'_>) -> Result<u64> {
    // `lake` is the version of the table that was compared. Keys that changed after the snapshot `checked` are skipped.
    let Some((lake, checked)) = &comparison.baseline else { return Ok(0) };
    let mut pending: HashMap<&[u8], (&Mismatch, u64)> =
        comparison.confirmed.iter().map(|mismatch| (&*mismatch.key, (mismatch, mismatch.rows))).collect();
    let (_permit, mut count) = (reader.connections.acquire().await?, 0);
    let work = async |sink: &mut dyn Sink| {
        let (folder, has_key) = (&reader.layout.folder, reader.layout.has_key());
        if folder.schemas.latest_id().await? != Some(reader.layout.schema.id) {
            return Err(Error::data("it was altered before it could be repaired"));
        }
        let forget = |rows: DigestedRows| {
            // Keys that the log has changed are not repaired. A table without a key needs no such check, because the
            // log changes a row's count equally on both sides.
            (0..rows.kinds.len()).filter(|_| has_key).for_each(|row| _ = pending.remove(rows.key(row)));
            Ok(())
        };
        reader.read_commits(*checked, forget).await?;
        let mut write = async |rows: DigestedRows, is_from_lake: bool| {
            let batch = repairs_for(reader, &rows, &mut pending, is_from_lake)?;
            count += batch.rows() as u64;
            if batch.rows() > 0 { sink.apply(folder.id.clone(), Change::Rows(batch)).await } else { Ok(()) }
        };
        if comparison.confirmed.iter().any(|mismatch| mismatch.kind == MismatchKind::Extra) {
            reader.read_lake(&lake.tree, Some(&comparison.confirmed), async |rows| write(rows, true).await).await?;
        }
        reader.read_source(Some(&comparison.confirmed), async |rows| write(rows, false).await).await.map(drop)
    };
    let table = &reader.layout.folder;
    repair_table(
        verifier.warehouse,
        &verifier.definition.name,
        &table.env,
        &REGISTRY,
        work,
        compact_for_visibility(table),
    )
    .await?;
    verifier.watch.invalidate().await;
    Ok(count)
}

/// Compacts the table if some of its readers see new rows only after a compaction.
async fn compact_for_visibility(table: &TableFolder) -> Result<()> {
    let layout =
        Layout::latest(table).await?.filter(|layout| layout.compacts_at_checkpoints() && !layout.options.write_only);
    let Some(layout) = layout else { return Ok(()) };
    let depth = if layout.options.needs_lookup() { CompactionMode::Due } else { CompactionMode::Full };
    compact_table(
        &layout,
        &mut Version::latest(table).await?,
        depth,
        &RewriteResources::for_memory_budget(COMPACTION_MEMORY),
    )
    .await
}

/// Returns the changes that repair these rows, and subtracts them from the counts in `pending`.
fn repairs_for(
    reader: &TableReader,
    rows: &DigestedRows,
    pending: &mut HashMap<&[u8], (&Mismatch, u64)>,
    is_from_lake: bool,
) -> Result<ChangeBatch> {
    let kind_of = |row: usize| {
        let (mismatch, left) = pending.get_mut(rows.key(row)).filter(|(_, left)| *left > 0)?;
        let is_unchanged = !is_from_lake && mismatch.source.is_some_and(|(_, digest)| digest == rows.digest(row));
        let kind = match mismatch.kind {
            MismatchKind::Extra if is_from_lake => RowKind::Delete,
            MismatchKind::Missing if is_unchanged => RowKind::Insert,
            MismatchKind::Different if is_unchanged => RowKind::Update,
            _ => return None,
        };
        *left -= 1;
        Some(kind)
    };
    let kinds = Vec::from_iter((0..rows.kinds.len()).map(kind_of));
    let chosen = BooleanArray::from_iter(kinds.iter().map(Option::is_some));
    let columns = rows.columns.iter().map(|column| filter(column, &chosen)).collect::<Result<_, _>>()?;
    let mut batch = ChangeBatch::new(columns, kinds.into_iter().flatten().collect());
    // The columns that the source table does not fill must keep their values, so the updates mark them as unchanged.
    let kept = if is_from_lake { Vec::new() } else { reader.kept_columns(rows.range) };
    let updates = (0..batch.rows()).filter(|row| batch.kinds[*row] == RowKind::Update);
    batch.unchanged_values = updates
        .flat_map(|row| kept.iter().map(move |&column| UnchangedValue { row, column, old_key_row: row }))
        .collect();
    Ok(batch)
}
