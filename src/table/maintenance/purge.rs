//! The purge: a snapshot that ends a full compaction and lists the table's files afresh.
//!
//! It holds no trace of deleted rows and dropped columns: no changelog, and no statistics of files that have gone. So
//! those values are gone from the table's files once every earlier snapshot has expired.

use crate::error::Result;
use crate::table::commit::{Base, Commit};
use crate::table::format::CommitKind;
use crate::table::{Layout, Version};

/// Commits a purge, unless there is no trace to remove.
pub async fn purge(layout: &Layout, version: &mut Version) -> Result<()> {
    let is_needed = version.manifests.iter().any(|manifest| manifest.deleted > 0)
        || version.snapshot.iter().any(|snapshot| snapshot.changelog_manifest_list.is_some())
        // A view's last commit may name the files that it has removed.
        || (layout.options.views.is_on() && version.last_purge() != version.id())
        || layout.folder.tags.list().await?.iter().any(|tag| tag.is_temporary() && !version.has_purged(tag));
    let commit = Commit { base: Base::Relisted, ..Commit::of_maintenance(CommitKind::Compact) };
    version.commit_while(layout, &commit, |_, _| is_needed).await.map(drop)
}
