//! The snapshot that ends a full compaction. It holds nothing of deleted rows and dropped columns, so these are gone
//! from the table's files once everything before it has expired.

use std::collections::HashSet;

use super::commit::{Base, Commit, PURGED};
use super::format::{CommitKind, DataFile, Schema, SnapshotId};
use super::{Layout, Tag, Version};
use crate::error::Result;

impl Layout {
    /// Whether the file has a column, or a member of one, that the table has lost since.
    pub(super) fn has_dropped_values(&self, file: &DataFile) -> bool {
        let ids = |schema: &Schema| {
            HashSet::<_>::from_iter(
                schema.fields.iter().flat_map(|field| field.inner_ids().into_iter().chain([field.id])),
            )
        };
        file.schema_id != self.schema.id && self.schema_of(file).is_ok_and(|it| !ids(it).is_subset(&ids(&self.schema)))
    }
}

impl Version {
    /// The newest such snapshot up to this one.
    pub fn last_purge(&self) -> Option<SnapshotId> {
        self.snapshot.as_ref()?.property(PURGED)?.parse().ok().map(SnapshotId)
    }

    /// Whether this is one of inlet's temporary tags, and from before the last purge.
    pub fn has_purged(&self, tag: &Tag) -> bool {
        tag.is_temporary() && Some(tag.snapshot.id) < self.last_purge()
    }

    /// Makes that snapshot, unless nothing needs it. It has no statistics of files that have gone, and no changelog.
    pub async fn purge(&mut self, layout: &Layout) -> Result<()> {
        let is_needed = self.manifests.iter().any(|manifest| manifest.deleted > 0)
            || self.snapshot.iter().any(|snapshot| snapshot.changelog_manifest_list.is_some())
            // A view's last commit may name the files that it has removed.
            || (layout.options.views.is_on() && self.last_purge() != self.id())
            || layout.folder.tags().await?.iter().any(|tag| tag.is_temporary() && !self.has_purged(tag));
        let commit = Commit { base: Base::Relisted, ..Commit::of_upkeep(CommitKind::Compact) };
        self.commit_while(layout, &commit, |_, _| is_needed).await.map(drop)
    }
}
