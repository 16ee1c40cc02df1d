//! A copy that is [compared](crate::table::differences) with the table's rows, so that only the differences are written.
//!
//! Until its last row, it is staged like any other copy, but the rows that have not changed are staged without their
//! values. The differences and the logged changes are then applied to the table as ordinary changes. From there to the
//! copy's end, the table is in the same state as during a [partial copy](LakeTable::has_partial_copy).

use futures::{StreamExt, TryStreamExt};

use super::lake_table::{LakeTable, Phase};
use super::uncommitted::RowSource;
use super::{LakeSink, Tables};
use crate::changelog::{Cascade, OldRowCompleteness, TableId};
use crate::error::{Error, Result};
use crate::table::read::Scan;
use crate::table::{ChangelogProducer, MergeEngine, ReplacedRetention, differences};

/// Whether the copy that the table has just started can be compared with its committed rows.
pub fn is_possible(table: &LakeTable) -> bool {
    let has_same_schema =
        table.phase == Phase::Copying && table.schemas.uncommitted.is_empty() && table.commits.is_empty();
    let Some(layout) = table.stored.layout.as_ref().filter(|_| has_same_schema) else { return false };
    layout.has_key()
        && layout.engine.kind == MergeEngine::Deduplicate
        && layout.can_publish_staged_files()
        // This producer would log an update as an insert. For a replacement of all rows, it logs the old row too.
        && layout.options.changelog_producer != ChangelogProducer::Input
        && table.tag_retention != ReplacedRetention::Forever
        && !table.stored.version.tree.is_empty()
        && !table.stored.version.needs_rescaling(layout)
}

/// A cascade needs the values of the copied rows. So the notice that cascades can reach a table ends the comparison
/// before its first row, and a cascade that comes without a notice makes the copy start over.
pub fn check_cascade(tables: &mut Tables, id: &TableId, cascade: &Cascade) -> Result<()> {
    if let Some(table) = tables.get_mut(id).filter(|table| cascade.is_notice() && table.phase == Phase::Copying) {
        let copied = &table.uncommitted.copied;
        table.compares_copy &= !(copied.buffer.is_empty() && copied.files.is_empty());
    }
    match cascade.foreign_keys.iter().find(|key| tables.get(&key.child).is_some_and(|child| child.compares_copy)) {
        Some(key) => Err(Error::diverged(&key.child, "a cascade has reached it while it was compared with its source")),
        None => Ok(()),
    }
}

/// Applies the staged copy to the table, if it is a compared one. The buffers must have been flushed.
pub async fn apply_differences(sink: &mut LakeSink, id: &TableId) -> Result<()> {
    let table = sink.table(id).await?;
    if !table.compares_copy || table.phase != Phase::Copying {
        return Ok(());
    }
    let (layout, staged) = (table.schemas.layout()?, &table.uncommitted);
    let logged = Scan::full(layout.staging(), &staged.logged.files)?.last_changes().map_ok(|mut batch| {
        batch.log_metadata.old_rows = OldRowCompleteness::Partial;
        batch
    });
    let mut changes =
        differences(&layout, table.stored.version.tree.clone(), staged.copied.files.clone())?.chain(logged);
    // The staged files are deleted only after the next checkpoint.
    table.discard_uncommitted_rows();
    table.phase = Phase::Live;
    table.has_partial_copy = true;
    while let Some(batch) = changes.try_next().await? {
        sink.table(id).await?.push(RowSource::Log, batch)?;
        sink.stay_in_budget().await?;
        sink.require_no_divergence()?;
    }
    Ok(())
}
