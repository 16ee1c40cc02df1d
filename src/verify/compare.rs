//! The rounds in which a table's keys are cleared or blamed.

use std::cell::RefCell;
use std::collections::HashSet;

use super::Verifier;
use super::judge::{Fault, Suspect, judge};
use super::spool::{Side, Sighting, Spool};
use super::subject::{Digested, Subject};
use crate::changelog::RowKind;
use crate::connector::TableState;
use crate::error::{Error, Result};
use crate::table::Version;
use crate::table::format::SnapshotId;

const ROUNDS: usize = 3;
/// Of each kind, for one table. Past this, a new copy is the better repair.
const MOST_SUSPECTS: usize = 50_000;

/// What there is to say of a table besides its faults.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// Of the source.
    pub rows: u64,
    /// The keys that the log changed during every reading.
    pub busy: u64,
    /// The rows that the table was told to keep, and that the source no longer has.
    pub kept: u64,
    /// The source's rows that are missing from a table whose rows expire.
    pub expired: u64,
    /// The source's rows whose key a row of another source table has too. The lake has only one of them.
    pub shadowed: u64,
}

#[derive(Default)]
pub struct Found {
    pub counts: Counts,
    /// In key order.
    pub confirmed: Vec<Suspect>,
    pub is_cut_short: bool,
    /// The lake in the last round that blamed a key, and a snapshot up to which no blamed key has changed.
    pub blamed: Option<(Version, SnapshotId)>,
    /// Whether the lake lacks some of the log, because no pipeline runs.
    pub is_behind: bool,
}

pub async fn compare(subject: &Subject<'_>, verifier: &Verifier<'_>) -> Result<Found> {
    let mut found = Found::default();
    let mut open = round(subject, verifier, None, &mut found).await?;
    for _ in 1..ROUNDS {
        if !open.is_empty() {
            open = round(subject, verifier, Some(&open), &mut found).await?;
        }
    }
    found.counts.busy += open.len() as u64;
    found.confirmed.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(found)
}

/// Compares all keys or those of the suspects, and returns the ones that it leaves open.
async fn round(
    subject: &Subject<'_>,
    verifier: &Verifier<'_>,
    of: Option<&[Suspect]>,
    found: &mut Found,
) -> Result<Vec<Suspect>> {
    let reader = subject.readers.acquire().await.map_err(Error::internal)?;
    let lake = held_version(subject, verifier).await?;
    let in_lake: u64 = lake.tree.files().map(|file| file.rows as u64).sum();
    let in_source = subject.feeds.iter().map(|feed| feed.estimated_rows).sum();
    let spool = RefCell::new(Spool::for_rows(of.map_or(in_lake.max(in_source), |it| it.len() as u64)));
    let wanted = of.map(|suspects| HashSet::<&[u8]>::from_iter(suspects.iter().map(|it| &*it.key)));
    let note = |rows: Digested, side: Side| {
        let mut spool = spool.borrow_mut();
        for (row, kind) in rows.kinds.iter().enumerate() {
            let (key, side) = (rows.key(row), if RowKind::retracts(*kind as i8) { Side::Deleted } else { side });
            if wanted.as_ref().is_none_or(|wanted| wanted.contains(key)) {
                spool.add(Sighting { key, side, digest: rows.digest(row), range: rows.range })?;
            }
        }
        Ok(())
    };
    let (rows, ()) = futures::try_join!(
        subject.read_source(of, async |rows| note(rows, Side::Source)),
        subject.read_lake(&lake.tree, of, async |rows| note(rows, Side::Lake)),
    )?;
    drop(reader);
    found.counts.rows = if of.is_none() { rows } else { found.counts.rows };
    let judge = |seen: &[Sighting]| judge(seen, subject.layout.has_key());
    if spool.borrow_mut().each_key(|seen| judge(seen).is_none() && subject.shadowed_rows(seen) == 0)? {
        return Ok(Vec::new());
    }

    found.is_behind |= verifier.watch.catch_up().await?.is_behind;
    let checked = subject.read_commits(lake.id().unwrap_or(SnapshotId(0)), |rows| note(rows, Side::Written)).await?;
    let (mut open, before) = (Vec::new(), found.confirmed.len());
    spool.borrow_mut().each_key(|seen| {
        found.counts.shadowed += if of.is_none() { subject.shadowed_rows(seen) } else { 0 };
        match judge(seen) {
            None => {}
            // A later round sees only some ranges of the source.
            Some(it) if subject.leeway.allows(it.fault) => match it.fault {
                _ if of.is_some() || it.is_open => {}
                Fault::Extra => found.counts.kept += it.rows,
                Fault::Missing | Fault::Different => found.counts.expired += it.rows,
            },
            // Only some ranges were read again, and it may have come back in another.
            Some(it) if it.fault == Fault::Extra && (it.is_open || of.is_some()) => found.counts.busy += 1,
            Some(it) if it.is_open && open.len() < MOST_SUSPECTS => open.push(it),
            Some(it) if it.is_open => found.counts.busy += 1,
            Some(it) if found.confirmed.len() < MOST_SUSPECTS => found.confirmed.push(it),
            Some(_) => found.is_cut_short = true,
        }
        !found.is_cut_short
    })?;
    if found.confirmed.len() > before {
        let first = found.blamed.take().map_or(checked, |(_, first)| first);
        found.blamed = Some((lake, first));
    }
    Ok(open)
}

/// The table at the newest cut. Its snapshots are kept from the first round's on.
async fn held_version(subject: &Subject<'_>, verifier: &Verifier<'_>) -> Result<Version> {
    let folder = &subject.layout.folder;
    let cut = verifier.watch.table(&folder.id).await?;
    let cut = cut.filter(|cut| cut.state == TableState::Current && cut.schema == Some(subject.layout.schema.id.0));
    let snapshot = cut
        .and_then(|cut| cut.snapshot.map(SnapshotId))
        .ok_or_else(|| Error::data("it was altered while it was read"))?;
    let is_first = verifier.held.borrow_mut().insert(folder.id.clone());
    if is_first {
        // Who may only read the lake relies on its retention instead.
        let _ = folder.consumers.hold(&verifier.consumer, snapshot).await;
    }
    Version::of(folder, folder.snapshots.until_next_checkpoint(snapshot).await?).await
}
