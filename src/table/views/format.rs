//! The interface that a table format implements so that tables can have views in that format.
//!
//! A *view* is that format's metadata over the files of a Paimon table. The *provenance* of one of its commits names
//! the Paimon snapshot and schema that the commit was made from.

use std::fmt::{self, Debug};

use async_trait::async_trait;

use super::ViewOptions;
use super::state::Provenance;
use super::steps::PublishTarget;
use crate::error::Result;
use crate::storage::Folder;
use crate::table::format::{Schema, SnapshotId};
use crate::table::{Layout, TableFolder};

/// The facts about a format that hold for every table.
pub struct ViewFormat {
    /// What users write in `--views`.
    pub name: &'static str,
    /// The format's name with its article, for messages: "an Iceberg".
    pub(super) name_with_article: &'static str,
    /// The subfolder of the table's folder by which readers find the view. Another writer's table may be there instead.
    pub(super) metadata_folder: &'static str,
    /// Further subfolders that the view writes.
    pub(super) other_folders: &'static [&'static str],
    /// Whether the view stays, without rows, when its table is dropped. Otherwise the view is deleted.
    pub(super) outlives_table: bool,
    /// The first column of `schema` that the format's readers would get wrong in a file written under `stored`. If
    /// there is one, the pipeline rewrites such files.
    pub(super) first_misread_column: fn(schema: &Schema, stored: &Schema) -> Option<usize>,
    /// Returns a table's view, which need not exist yet. It does no I/O.
    pub(super) open: fn(&TableFolder, &ViewOptions) -> Box<dyn View>,
}

impl PartialEq for ViewFormat {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Debug for ViewFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// One table's view in one format.
///
/// A call may be interrupted at any moment, and another process may make the same call at the same time. Readers must
/// still always find a complete state of the table. No call may change or delete another writer's table.
#[async_trait]
pub(super) trait View: Send + Sync {
    /// Where the view is. If the table's options give it another location, the view at the old one is removed.
    fn location(&self) -> &Folder;

    /// Whether another writer's table is where the view would go.
    async fn is_foreign(&self) -> Result<bool>;

    /// Corrects what an earlier release has written differently, such as a missing mark that makes the view read-only
    /// for other engines. This changes no row. It is called before the first `publish`, and also for a table that has
    /// left its pipeline.
    async fn upgrade(&mut self) -> Result<()> {
        Ok(())
    }

    /// Updates the view to `target`, by the [steps](super::steps) that lead there from the view's current snapshot.
    /// Each commit stores the [`Provenance`] of its step. A view that is already at or past `target` is left unchanged.
    async fn publish(&mut self, target: &PublishTarget<'_>) -> Result<()>;

    /// The provenance of the view's newest commit. Expiry keeps that snapshot and all later ones.
    async fn published_provenance(&self) -> Result<Option<Provenance>>;

    /// Gives the view the tags that the table has now, if the format has tags. The data files of a deleted tag are
    /// deleted next.
    async fn update_tags(&self, _layout: &Layout) -> Result<()> {
        Ok(())
    }

    /// Takes the Paimon snapshots before `earliest` out of the view's history. Their data files are deleted next.
    async fn expire(&self, earliest: SnapshotId) -> Result<()>;

    /// Deletes the view's own files.
    async fn remove(&self) -> Result<()>;

    /// The view's newest commit and the data files that it lists, for tests to compare with the table.
    #[cfg(test)]
    async fn listed_files(&self) -> Result<Option<(Provenance, super::audit::MaskedRowCounts)>>;
}
