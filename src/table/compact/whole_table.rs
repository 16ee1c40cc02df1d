//! Compacts the buckets of a table, and waits for the result.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    Compaction, CompactionMode, CompactionResult, RewriteResources, SHARES_PER_THREAD, commit_compactions,
    pick_compaction,
};
use crate::error::{Error, Result};
use crate::table::format::{Bucket, Level};
use crate::table::{Garbage, Layout, Tree, Version, append};

const MAX_CONFLICTS: usize = 20;

/// Compacts the table as far as `mode` says, and commits the result. Each round over the buckets is one snapshot, so
/// the changelog has the delete and the insert of a row that moves between buckets in the same snapshot.
pub async fn compact_table(
    layout: &Arc<Layout>,
    version: &mut Version,
    mode: CompactionMode,
    resources: &RewriteResources,
) -> Result<()> {
    let is_finished = |picked: &Compaction| picked.includes_oldest && mode != CompactionMode::Due;
    let scope = Scope { mode, is_selected: &|_| true, is_finished: &is_finished, writes_changelog: true };
    if compact_and_commit(layout, version, &scope, resources).await? {
        return Ok(());
    }
    Err(Error::setup(format!("cannot compact {}: another writer keeps compacting the same files", layout.folder.id))
        .help("nothing is lost; set write-only=true for the other writer, or leave compaction to it"))
}

/// Like [`compact_table`], for the selected buckets of a table that other processes write and compact at the same time.
/// Files that arrive meanwhile may be left for the next call. If the others keep coming first, the work is left to them.
pub async fn compact_buckets(
    layout: &Arc<Layout>,
    version: &mut Version,
    mode: CompactionMode,
    is_selected: &(dyn Fn(&Bucket) -> bool + Sync),
    resources: &RewriteResources,
) -> Result<()> {
    let is_finished = |picked: &Compaction| match mode {
        CompactionMode::Due => picked.output_level > Level::ZERO,
        _ => picked.includes_oldest,
    };
    let scope = Scope { mode, is_selected, is_finished: &is_finished, writes_changelog: true };
    compact_and_commit(layout, version, &scope, resources).await.map(drop)
}

/// Which buckets to compact, and how far.
struct Scope<'a> {
    mode: CompactionMode,
    is_selected: &'a (dyn Fn(&Bucket) -> bool + Sync),
    /// Whether a bucket of a table with a key is done after this compaction. Such a bucket is not compacted again,
    /// because a busy writer could otherwise keep the rounds from ever ending.
    is_finished: &'a (dyn Fn(&Compaction) -> bool + Sync),
    writes_changelog: bool,
}

/// Returns false if it has given up, because other writers kept compacting the same files.
async fn compact_and_commit(
    layout: &Arc<Layout>,
    version: &mut Version,
    scope: &Scope<'_>,
    resources: &RewriteResources,
) -> Result<bool> {
    let (mut done, mut conflicts) = (HashSet::new(), 0);
    while conflicts <= MAX_CONFLICTS {
        let base = version.id();
        let committed = match compact_round(layout, &version.tree, &done, scope, resources).await {
            Ok((results, _)) if results.is_empty() => return Ok(true),
            Ok((results, finished)) => {
                let committed = commit_compactions(layout, version, base, results).await?;
                done.extend(finished.into_iter().filter(|_| committed));
                committed
            }
            // Another writer may have compacted the inputs, which may then have expired.
            Err(error) => match version.refresh(&layout.folder).await.map(|()| version.id() != base) {
                Ok(true) if conflicts < MAX_CONFLICTS => false,
                _ => return Err(error),
            },
        };
        conflicts += usize::from(!committed);
    }
    Ok(false)
}

/// Compacts uncommitted files as far as `mode` says, and writes no changelog. The inputs, and the deletion vectors that
/// are no longer needed, are added to `replaced`.
pub async fn compact_uncommitted(
    layout: &Arc<Layout>,
    tree: &mut Tree,
    mode: CompactionMode,
    resources: &RewriteResources,
    replaced: &mut Garbage,
) -> Result<()> {
    let is_finished = |picked: &Compaction| picked.includes_oldest && mode != CompactionMode::Due;
    let scope = Scope { mode, is_selected: &|_| true, is_finished: &is_finished, writes_changelog: false };
    let mut done = HashSet::new();
    loop {
        let (results, finished) = compact_round(layout, tree, &done, &scope, resources).await?;
        if results.is_empty() {
            return Ok(());
        }
        let mut old_indexes = HashSet::<_>::from_iter(tree.index_files().into_iter().map(|file| file.name));
        for result in results {
            replaced.add_replaced(layout, &result.entries);
            tree.apply(result.entries);
            tree.set_deletion_vectors(&result.vectors);
        }
        for file in tree.index_files() {
            old_indexes.remove(&file.name);
        }
        replaced.add_indexes(&layout.folder, old_indexes);
        done.extend(finished);
    }
}

/// Runs one compaction in each bucket that needs one. Also returns the buckets that need no further compaction.
async fn compact_round(
    layout: &Arc<Layout>,
    tree: &Tree,
    done: &HashSet<Bucket>,
    scope: &Scope<'_>,
    resources: &RewriteResources,
) -> Result<(Vec<CompactionResult>, Vec<Bucket>)> {
    let (mut jobs, mut finished, row_group_bytes) = (Vec::new(), Vec::new(), resources.row_group_bytes);
    let (mode, writes_changelog) = (scope.mode, scope.writes_changelog);
    for (bucket, files) in tree.buckets() {
        if done.contains(bucket) || !(scope.is_selected)(bucket) {
            continue;
        }
        let picked = if layout.has_key() { pick_compaction(layout, bucket, files, mode, resources)? } else { None };
        if picked.is_none() && (layout.has_key() || !append::needs_compaction(layout, files, mode)) {
            continue;
        }
        finished.extend(picked.as_ref().map_or(mode != CompactionMode::Due, scope.is_finished).then(|| bucket.clone()));
        let (layout, files) = (layout.clone(), files.to_vec());
        let shares = picked.as_ref().map_or(SHARES_PER_THREAD, |picked| picked.shares(&layout));
        jobs.push(resources.run_with_shares(shares, async move {
            match picked {
                Some(picked) => Compaction { writes_changelog, ..picked }.run(layout, row_group_bytes).await,
                None => append::compact(layout, files, mode, row_group_bytes).await.map(CompactionResult::from),
            }
        }));
    }
    Ok((stream::iter(jobs).buffered(2 * resources.shares).try_collect().await?, finished))
}
