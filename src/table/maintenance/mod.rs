//! The maintenance of a table: expiry, periodic tags, orphans, purges, rollback, rescaling, and the check of its files.

mod broken_tags;
mod expire;
mod fsck;
mod orphans;
mod partitions;
mod periodic_tags;
mod purge;
mod rescale;
mod rollback;
mod split;
mod tagged_files;

pub use expire::{ExpiredCounts, expire};
pub use fsck::fsck;
pub use orphans::{ORPHAN_MIN_AGE, Orphans};
pub use partitions::expire_partitions;
pub use periodic_tags::tag_period_at;
pub use purge::purge;
pub use rescale::{RESCALED_OPTION, rescale};
pub use rollback::roll_back;
pub use split::BucketSplit;
pub use tagged_files::rename_tagged_files;

use super::format::SnapshotId;
use super::{Layout, Retention, TableFolder, Tag};
use crate::environment::Millis;
use crate::error::{Error, Result};

/// Creates the periodic tag that is due, and deletes the consumers, tags and snapshots that have expired. The new tag
/// is created first, because it protects files from expiry.
pub async fn tag_and_expire(layout: &Layout, retention: Retention) -> Result<ExpiredCounts> {
    let (folder, now) = (&layout.folder, layout.folder.env.now());
    let surplus = periodic_tags::tag_last_period(layout).await?;
    for consumer in folder.consumers.list().await? {
        if consumer.expires_at(layout.options.consumer_lifetime).is_some_and(|time| now > time) {
            folder.consumers.remove(&consumer.name).await?;
        }
    }
    expire(layout, Some(retention), |tag| tag.is_expired(now) || surplus.contains(&tag.name)).await
}

/// The earliest time at which a snapshot, a tag or a consumer is due to expire if the table does not change. That time
/// has passed if a consumer holds an old snapshot back. The caller keeps the snapshots from `held` on, so they do not count.
pub async fn next_expiry_time(layout: &Layout, held: Option<SnapshotId>) -> Result<Option<Millis>> {
    let (folder, retention) = (&layout.folder, layout.options.retention);
    let mut times = Vec::from_iter(folder.tags.list().await?.iter().filter_map(Tag::expires_at));
    let consumers = folder.consumers.list().await?;
    times.extend(consumers.iter().filter_map(|consumer| consumer.expires_at(layout.options.consumer_lifetime)));
    let ids = folder.snapshots.ids().await?;
    if let [oldest, next, ..] = ids[..]
        && held.is_none_or(|held| oldest < held.0)
    {
        let count = ids.len() as i64;
        if retention.max_snapshots.is_some_and(|max| count > max) {
            times.push(folder.env.now());
        } else if count > retention.min_snapshots {
            // A snapshot's age counts from the time when the next one was made.
            times.push(folder.snapshots.get_existing(SnapshotId(next)).await?.time_millis.plus(retention.time));
        }
    }
    Ok(times.into_iter().min())
}

/// Fails if the table has branches, or changelogs that outlive their snapshots. Both use the table's files in ways that
/// inlet does not track, so it must not delete any.
pub async fn check_safe_to_delete_files(layout: &Layout) -> Result<()> {
    check_has_no_branches(&layout.folder).await
}

/// Like [`check_safe_to_delete_files`], for a table whose schema may be unreadable.
pub async fn check_has_no_branches(folder: &TableFolder) -> Result<()> {
    let root = &folder.root;
    for (name, what) in [("branch", "branches"), ("changelog", "changelogs that outlive their snapshots")] {
        if !root.child(name).list_recursively().await?.is_empty() {
            return Err(Error::setup(format!(
                "{} has {what}, which are not implemented, so no file of it is deleted",
                folder.id
            ))
            .help("leave that to Flink or Spark"));
        }
    }
    Ok(())
}
