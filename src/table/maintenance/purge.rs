//! Commits a purge. A purge is a snapshot that follows a full compaction and lists the table's files in new manifests.
//!
//! A purge holds no trace of deleted rows or dropped columns, because it has no changelog and no statistics of deleted
//! files. Once every earlier snapshot has expired, those values are therefore gone from all files of the table.

use crate::error::Result;
use crate::table::commit::{BaseManifests, Commit};
use crate::table::format::CommitKind;
use crate::table::{Layout, Version};

/// Commits a purge, unless there is no trace to remove.
pub async fn purge(layout: &Layout, version: &mut Version) -> Result<()> {
    let is_needed = version.manifests.iter().any(|manifest| manifest.deleted > 0)
        || version.snapshot.iter().any(|snapshot| snapshot.changelog_manifest_list.is_some())
        // The last commit of an Iceberg or Delta view may still list the files that it has removed.
        || (layout.options.views.is_enabled() && version.last_purge() != version.id())
        // A temporary tag keeps replaced rows. `inlet table expire` deletes it early only after a later purge.
        || layout.folder.tags.list().await?.iter().any(|tag| tag.is_temporary() && !version.is_tag_purged(tag));
    let commit = Commit { base: BaseManifests::Rewritten, ..Commit::for_maintenance(CommitKind::Compact) };
    version.commit_while(layout, &commit, |_, _| is_needed).await.map(drop)
}
