//! The Hudi view: a copy-on-write table of version 6, in the table's own folder.
//!
//! Hudi's readers have no list of files. They list the folders, and take each file whose name has the
//! [instant](crate::table::format::file_name) of a commit, unless a commit has replaced that file. They cannot apply
//! deletion vectors either. So this view cannot follow each checkpoint. Instead a [`Refresh`] now and then rewrites the
//! files that have changed, under the names of a new instant. One Hudi commit then shows all of them at once, and the
//! Paimon table takes them in place of the old files.
//!
//! Files of any other instant are never visible, whatever a crash or a paused process leaves behind.

#[cfg(test)]
pub mod audit;
mod cleaning;
mod commit;
mod refresh;
mod schema;
mod timeline;

use std::collections::HashSet;

use async_trait::async_trait;
pub use cleaning::forget_history;
pub use refresh::{Refresh, refresh_now};
pub use schema::unreadable_column_reason;

use self::timeline::{Timeline, folder_at};
use super::state::Provenance;
use super::steps::PublishTarget;
use super::{View, ViewFormat};
use crate::environment::Millis;
use crate::error::Result;
use crate::storage::{Folder, ListedFile};
use crate::table::format::{SchemaId, SnapshotId, file_name};
use crate::table::{Layout, TableFolder, Version};

/// The view's only partition column. Its value is the path of a bucket's folder. Hudi's readers look into subfolders
/// only if a table is partitioned, and they would misread the values in the names of Paimon's partition folders.
const PARTITION_COLUMN: &str = "_bucket_path";

pub static FORMAT: ViewFormat = ViewFormat {
    name: "hudi",
    name_with_article: "a Hudi",
    metadata_folder: timeline::FOLDER,
    other_folders: &[],
    outlives_table: false,
    // A refresh rewrites such files itself, so the pipeline need not.
    first_misread_column: |_, _| None,
    open: |table, _| Box::new(HudiView { table: table.clone() }),
};

pub fn is_enabled(layout: &Layout) -> bool {
    layout.options.views.formats.contains(&&FORMAT)
}

struct HudiView {
    table: TableFolder,
}

#[async_trait]
impl View for HudiView {
    fn location(&self) -> &Folder {
        &self.table.root
    }

    async fn is_foreign(&self) -> Result<bool> {
        commit::is_foreign(&Timeline::list(&self.table).await?).await
    }

    /// Does nothing, because only a [`Refresh`] can update this view.
    async fn publish(&mut self, _: &PublishTarget<'_>) -> Result<()> {
        Ok(())
    }

    async fn published_provenance(&self) -> Result<Option<Provenance>> {
        Ok(Timeline::list(&self.table).await?.shown_state().await?.map(|state| state.provenance))
    }

    async fn expire(&self, earliest: SnapshotId) -> Result<()> {
        cleaning::clean(&self.table, earliest).await
    }

    async fn remove(&self) -> Result<()> {
        cleaning::remove(&self.table).await
    }

    /// Returns `None`, because this view's files need not be those of its snapshot. [`audit`] compares its rows.
    #[cfg(test)]
    async fn listed_files(&self) -> Result<Option<(Provenance, super::audit::MaskedRowCounts)>> {
        Ok(None)
    }
}

/// What readers find in a table's Hudi view.
pub struct ShownView {
    provenance: Provenance,
    /// The view has the rows that the table had at this time.
    pub time: Millis,
    /// The path of a file on whose name the readers fail.
    pub unreadable_file: Option<String>,
}

impl ShownView {
    /// Returns `None` if the view does not exist, or lacks some of its files in `.hoodie`.
    pub async fn load(table: &TableFolder) -> Result<Option<Self>> {
        let timeline = Timeline::list(table).await?;
        let Some(state) = timeline.shown_state().await?.filter(|state| timeline.is_complete(state)) else {
            return Ok(None);
        };
        let mut unreadable_file = state.unreadable_file;
        if let Some((folder, name)) = unreadable_file.as_ref().and_then(|path| path.rsplit_once('/'))
            && !folder_at(table, folder).contains_file(name).await?
        {
            unreadable_file = first_unreadable_file(&table.root.list_recursively().await?);
        }
        Ok(Some(Self { provenance: state.provenance, time: state.time, unreadable_file }))
    }

    pub fn snapshot(&self) -> SnapshotId {
        self.provenance.snapshot
    }

    /// Whether the view was made from this very snapshot and schema.
    pub fn shows(&self, layout: &Layout, version: &Version) -> bool {
        Provenance::for_version(layout, version).as_ref() == Some(&self.provenance)
    }
}

/// Searches the files of a table's folder for a data file whose name Hudi's readers cannot parse. Earlier releases and other
/// programs write such files.
fn first_unreadable_file(files: &[ListedFile]) -> Option<String> {
    // Hudi's readers skip the metadata of Iceberg and Delta.
    let is_listed = |file: &ListedFile| {
        file.parents.first().is_some_and(|top| !matches!(top.as_str(), "metadata" | "_delta_log" | timeline::FOLDER))
    };
    let is_unreadable = |file: &&ListedFile| {
        let is_data = file.name.ends_with(".parquet") || file.name.ends_with(".orc");
        is_data && is_listed(file) && file_name::id_and_instant(&file.name).is_none()
    };
    files.iter().filter(is_unreadable).map(|file| format!("{}/{}", file.parents.join("/"), file.name)).min()
}

/// What a catalog must know about a Hudi view.
pub struct HudiEntry {
    pub location: String,
    /// The schema whose columns the view has. It can be older than the table's.
    pub schema: SchemaId,
    pub partition_keys: Vec<String>,
    /// The values and the URL of each partition. Some engines read only the partitions that the catalog lists.
    pub partitions: Vec<(Vec<String>, String)>,
}

/// Returns `None` while the table has no Hudi view. The partitions include those that the view will have for `version`,
/// so that a catalog knows them before they have rows.
pub async fn catalog_entry(layout: &Layout, version: &Version) -> Result<Option<HudiEntry>> {
    let table = &layout.folder;
    let Some(state) = Timeline::list(table).await?.shown_state().await? else { return Ok(None) };
    let mut paths = Vec::from_iter(state.files.folders().cloned());
    for (_, files) in version.tree.buckets() {
        paths.extend(files.first().map(|file| timeline::folder_path(layout, file)).transpose()?);
    }
    paths.sort();
    paths.dedup();
    Ok(Some(HudiEntry {
        location: table.root.url(),
        schema: state.provenance.schema,
        partition_keys: vec![PARTITION_COLUMN.into()],
        partitions: paths.iter().map(|path| (vec![path.clone()], folder_at(table, path).url())).collect(),
    }))
}

/// The files in the buckets' folders that a table's Hudi view needs, whether or not a snapshot has them too.
#[derive(Default)]
pub struct FilesInUse {
    names: HashSet<String>,
    folders: HashSet<String>,
}

impl FilesInUse {
    pub async fn load(layout: &Layout) -> Result<Self> {
        let mut in_use = Self::default();
        if is_enabled(layout) {
            for state in Timeline::list(&layout.folder).await?.states().await? {
                in_use.names.extend(state.files.iter().map(|(_, name)| name.clone()));
                in_use.folders.extend(state.files.folders().cloned());
            }
        }
        Ok(in_use)
    }

    pub fn contains(&self, file: &ListedFile) -> bool {
        self.names.contains(&file.name) || (is_partition_marker(file) && self.folders.contains(&file.parents.join("/")))
    }
}

/// Whether this is the file by which Hudi's Java readers recognize the folder of a partition.
pub fn is_partition_marker(file: &ListedFile) -> bool {
    file.name == commit::PARTITION_MARKER
}
