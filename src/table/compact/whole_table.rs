//! Compacts a whole table as far as it is asked to, and waits for that.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::{Compaction, Depth, Outcome, Resources, SHARES_PER_THREAD, commit_outcomes, pick};
use crate::error::{Error, Result};
use crate::table::format::Bucket;
use crate::table::{Garbage, Layout, Tree, Version, append};

const MOST_CONFLICTS: usize = 20;

/// Each round is one snapshot, so that a row that has moved between buckets is announced in both at once.
pub async fn compact_table(
    layout: &Arc<Layout>,
    version: &mut Version,
    depth: Depth,
    resources: &Resources,
) -> Result<()> {
    // Beside a busy writer, a bucket is never fully compacted for long.
    let (mut done, mut conflicts) = (HashSet::new(), 0);
    loop {
        let base = version.id();
        let committed = match round(layout, &version.tree, &done, depth, true, resources).await {
            Ok((outcomes, _)) if outcomes.is_empty() => return Ok(()),
            Ok((outcomes, finished)) => {
                let committed = commit_outcomes(layout, version, base, outcomes).await?;
                done.extend(finished.into_iter().filter(|_| committed && depth != Depth::Due));
                committed
            }
            // The inputs may have been compacted by another, and have expired.
            Err(error) => match version.refresh(&layout.folder).await.map(|()| version.id() != base) {
                Ok(true) if conflicts < MOST_CONFLICTS => false,
                _ => return Err(error),
            },
        };
        conflicts += usize::from(!committed);
        if conflicts > MOST_CONFLICTS {
            return Err(Error::setup(format!(
                "cannot compact {}: another writer keeps compacting the same files",
                layout.folder.id
            ))
            .help("nothing is lost; set write-only=true for the other writer, or leave compaction to it"));
        }
    }
}

/// Compacts files that no snapshot has into one run for each bucket, without changelog.
pub async fn compact_uncommitted(
    layout: &Arc<Layout>,
    tree: &mut Tree,
    resources: &Resources,
    replaced: &mut Garbage,
) -> Result<()> {
    let mut done = HashSet::new();
    loop {
        let (outcomes, finished) = round(layout, tree, &done, Depth::Full, false, resources).await?;
        if outcomes.is_empty() {
            return Ok(());
        }
        for outcome in outcomes {
            replaced.add_replaced(layout, &outcome.entries);
            tree.apply(outcome.entries);
        }
        done.extend(finished);
    }
}

/// One compaction in each bucket that calls for one. Also returns the buckets in which that was all there is to do.
async fn round(
    layout: &Arc<Layout>,
    tree: &Tree,
    done: &HashSet<Bucket>,
    depth: Depth,
    writes_changelog: bool,
    resources: &Resources,
) -> Result<(Vec<Outcome>, Vec<Bucket>)> {
    let (mut jobs, mut finished, row_group_bytes) = (Vec::new(), Vec::new(), resources.row_group_bytes);
    for (bucket, files) in tree.buckets().filter(|(bucket, _)| !done.contains(bucket)) {
        let picked = if layout.has_key() { pick(layout, bucket, files, depth, resources)? } else { None };
        if picked.is_none() && (layout.has_key() || !append::has_work(layout, files, depth)) {
            continue;
        }
        finished.extend(picked.as_ref().is_none_or(|picked| picked.is_whole).then(|| bucket.clone()));
        let (layout, files) = (layout.clone(), files.to_vec());
        let shares = picked.as_ref().map_or(SHARES_PER_THREAD, |picked| picked.shares(&layout));
        jobs.push(resources.run_on(shares, async move {
            match picked {
                Some(picked) => Compaction { writes_changelog, ..picked }.run(layout, row_group_bytes).await,
                None => append::compact(layout, files, depth, row_group_bytes).await.map(Outcome::from),
            }
        }));
    }
    Ok((stream::iter(jobs).buffered(2 * resources.shares).try_collect().await?, finished))
}
