//! Compares a lake table with its source while the source keeps changing.
//!
//! The first round compares all keys. A mismatch is *undecided* if the source's log changed its key during the round,
//! and *confirmed* otherwise. Each later round compares only the keys that the round before left undecided.

use std::cell::RefCell;
use std::collections::HashSet;

use super::Verifier;
use super::mismatch::{Mismatch, MismatchKind, find_mismatch};
use super::reader::{DigestedRows, TableReader};
use super::spill::{Observation, Side, SpillFile};
use crate::changelog::RowKind;
use crate::connector::TableState;
use crate::error::{Error, Result};
use crate::table::Version;
use crate::table::format::SnapshotId;

const ROUNDS: usize = 3;
/// The most confirmed mismatches that are collected for one table. The same limit applies to undecided ones. With more
/// mismatches than this, copying the table again is better than repairing single rows.
const MAX_MISMATCHES: usize = 50_000;

/// Counts of rows and keys that are reported for a table, but are not faults.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// The rows in the source.
    pub source_rows: u64,
    /// The keys that could not be verified, because the log changed them while they were being compared.
    pub unverified_keys: u64,
    /// The rows that the source no longer has, and that the lake table is configured to keep.
    pub retained_rows: u64,
    /// The source's rows that are missing from a table whose rows expire.
    pub expired_rows: u64,
    /// The source rows that have the same key as a row of another source table. The lake table holds only one row for
    /// each key.
    pub duplicate_key_rows: u64,
}

#[derive(Default)]
pub struct Comparison {
    pub counts: Counts,
    /// The mismatches that no change in the log explains, in key order.
    pub confirmed: Vec<Mismatch>,
    /// Whether the comparison stopped early, because it reached the limit on mismatches.
    pub is_truncated: bool,
    /// What a repair starts from. The version is the lake table as read by the last round that confirmed a mismatch.
    /// The snapshot is the newest one that the first such round checked. A repair skips keys that changed after it.
    pub baseline: Option<(Version, SnapshotId)>,
    /// Whether the lake is behind the source's log, because no pipeline is running.
    pub is_behind: bool,
}

pub async fn compare(reader: &TableReader<'_>, verifier: &Verifier<'_>) -> Result<Comparison> {
    let mut comparison = Comparison::default();
    let mut undecided = compare_round(reader, verifier, None, &mut comparison).await?;
    for _ in 1..ROUNDS {
        if !undecided.is_empty() {
            undecided = compare_round(reader, verifier, Some(&undecided), &mut comparison).await?;
        }
    }
    comparison.counts.unverified_keys += undecided.len() as u64;
    comparison.confirmed.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(comparison)
}

/// Compares all keys or, if `only` is given, just the keys of those mismatches. Returns the undecided mismatches.
async fn compare_round(
    reader: &TableReader<'_>,
    verifier: &Verifier<'_>,
    only: Option<&[Mismatch]>,
    comparison: &mut Comparison,
) -> Result<Vec<Mismatch>> {
    let permit = reader.connections.acquire().await?;
    let lake = hold_lake_version(reader, verifier).await?;
    let in_lake: u64 = lake.tree.files().map(|file| file.rows as u64).sum();
    let in_source = reader.sources.iter().map(|source| source.estimated_rows).sum();
    let spill =
        RefCell::new(SpillFile::for_rows(only.map_or(in_lake.max(in_source), |mismatches| mismatches.len() as u64)));
    let wanted = only.map(|mismatches| HashSet::<&[u8]>::from_iter(mismatches.iter().map(|mismatch| &*mismatch.key)));
    let note = |rows: DigestedRows, side: Side| {
        let mut spill = spill.borrow_mut();
        for (row, kind) in rows.kinds.iter().enumerate() {
            let (key, side) = (rows.key(row), if RowKind::is_retraction(*kind as i8) { Side::Deleted } else { side });
            if wanted.as_ref().is_none_or(|wanted| wanted.contains(key)) {
                spill.add(Observation { key, side, digest: rows.digest(row), range: rows.range })?;
            }
        }
        Ok(())
    };
    let (rows, ()) = futures::try_join!(
        reader.read_source(only, async |rows| note(rows, Side::Source)),
        reader.read_lake(&lake.tree, only, async |rows| note(rows, Side::Lake)),
    )?;
    drop(permit);
    comparison.counts.source_rows = if only.is_none() { rows } else { comparison.counts.source_rows };
    let find_mismatch = |seen: &[Observation]| find_mismatch(seen, reader.layout.has_key());
    if spill
        .borrow_mut()
        .visit_differing_keys(|seen| find_mismatch(seen).is_none() && reader.duplicate_key_rows(seen) == 0)?
    {
        return Ok(Vec::new());
    }

    comparison.is_behind |= verifier.watch.catch_up().await?.is_behind;
    let checked = reader.read_commits(lake.id().unwrap_or(SnapshotId(0)), |rows| note(rows, Side::Written)).await?;
    let (mut undecided, before) = (Vec::new(), comparison.confirmed.len());
    spill.borrow_mut().visit_differing_keys(|seen| {
        comparison.counts.duplicate_key_rows += if only.is_none() { reader.duplicate_key_rows(seen) } else { 0 };
        match find_mismatch(seen) {
            None => {}
            // The table is allowed to differ in this way. Only the first round counts such rows, because a later round
            // reads only some key ranges of the source.
            Some(mismatch) if reader.allowed_mismatches.allows(mismatch.kind) => match mismatch.kind {
                _ if only.is_some() || mismatch.is_undecided => {}
                MismatchKind::Extra => comparison.counts.retained_rows += mismatch.rows,
                MismatchKind::Missing | MismatchKind::Different => comparison.counts.expired_rows += mismatch.rows,
            },
            // The source may have this row again, in a key range that a later round does not read. So the row cannot be
            // confirmed as extra.
            Some(mismatch) if mismatch.kind == MismatchKind::Extra && (mismatch.is_undecided || only.is_some()) => {
                comparison.counts.unverified_keys += 1
            }
            Some(mismatch) if mismatch.is_undecided && undecided.len() < MAX_MISMATCHES => undecided.push(mismatch),
            Some(mismatch) if mismatch.is_undecided => comparison.counts.unverified_keys += 1,
            Some(mismatch) if comparison.confirmed.len() < MAX_MISMATCHES => comparison.confirmed.push(mismatch),
            Some(_) => comparison.is_truncated = true,
        }
        !comparison.is_truncated
    })?;
    if comparison.confirmed.len() > before {
        let first = comparison.baseline.take().map_or(checked, |(_, first)| first);
        comparison.baseline = Some((lake, first));
    }
    Ok(undecided)
}

/// Returns the lake table's version in the newest snapshot set, which names each table's snapshot at one checkpoint.
/// The first call for a table registers a Paimon consumer, which keeps the table's snapshots from expiring during the
/// comparison.
async fn hold_lake_version(reader: &TableReader<'_>, verifier: &Verifier<'_>) -> Result<Version> {
    let folder = &reader.layout.folder;
    let entry = verifier.watch.table(&folder.id).await?;
    let entry =
        entry.filter(|entry| entry.state == TableState::Current && entry.schema == Some(reader.layout.schema.id.0));
    let snapshot = entry
        .and_then(|entry| entry.snapshot.map(SnapshotId))
        .ok_or_else(|| Error::data("it was altered while it was read"))?;
    let is_first = verifier.held_tables.borrow_mut().insert(folder.id.clone());
    if is_first {
        // Registering fails if the user has read-only access to the lake. The comparison then relies on the table's
        // snapshot retention being long enough.
        let _ = folder.consumers.set_position(&verifier.consumer, snapshot).await;
    }
    Version::load(folder, folder.snapshots.last_before_next_checkpoint(snapshot).await?).await
}
