//! What a view shows of a Paimon snapshot: the files that need no merge, with their deletion vectors.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{inserted_rows, is_compacted_by_group};
use crate::error::{Error, Result};
use crate::table::format::{
    DataFile, DeletionMasks, DeletionVector, DeletionVectors, Level, SchemaId, Settings, Snapshot, SnapshotId,
};
use crate::table::{Layout, MergeEngine, TableFolder, Tree, Version};

const PROVENANCE_VERSION: &str = "1";
const PROVENANCE_KEYS: [&str; 4] = ["inlet.version", "inlet.snapshot", "inlet.schema", "inlet.manifest-list"];

/// Data files, by their names.
pub type FilesByName = BTreeMap<String, Arc<DataFile>>;

/// How current a table's views are: as of the last checkpoint, the last compaction, or the last full compaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Checkpoint,
    Compaction,
    FullCompaction,
}

impl Freshness {
    pub fn name(self) -> &'static str {
        match self {
            Self::Checkpoint => "checkpoint",
            Self::Compaction => "compaction",
            Self::FullCompaction => "full compaction",
        }
    }

    pub fn for_layout(layout: &Layout) -> Self {
        match layout.options.deletion_vectors || layout.engine.kind == MergeEngine::FirstRow {
            _ if !layout.has_key() => Self::Checkpoint,
            false => Self::FullCompaction,
            true if layout.options.write_only || is_compacted_by_group(layout) => Self::Compaction,
            true => Self::Checkpoint,
        }
    }
}

/// The Paimon snapshot and schema that a view's commit was made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    pub snapshot: SnapshotId,
    pub schema: SchemaId,
    /// The name of the snapshot's manifest list. After a rollback, a new snapshot can reuse the id, but never this
    /// name.
    manifest_list: String,
}

impl Provenance {
    pub fn for_version(layout: &Layout, version: &Version) -> Option<Self> {
        Some(Self::for_snapshot(layout, version.snapshot.as_ref()?))
    }

    pub fn for_snapshot(layout: &Layout, snapshot: &Snapshot) -> Self {
        Self { snapshot: snapshot.id, schema: layout.schema.id, manifest_list: snapshot.delta_manifest_list.clone() }
    }

    /// Reads the provenance from a commit's properties. Returns `None` for a commit of another writer or of an unknown
    /// version. The view is then rebuilt.
    pub fn parse<'a>(value_of: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        let [version, snapshot, schema, list] = PROVENANCE_KEYS.map(value_of);
        let (snapshot, schema) = (SnapshotId(snapshot?.parse().ok()?), SchemaId(schema?.parse().ok()?));
        (version? == PROVENANCE_VERSION).then_some(Self { snapshot, schema, manifest_list: list?.into() })
    }

    pub fn properties(&self) -> Settings {
        let values =
            [PROVENANCE_VERSION.into(), self.snapshot.to_string(), self.schema.to_string(), self.manifest_list.clone()];
        PROVENANCE_KEYS.map(String::from).into_iter().zip(values).collect()
    }

    pub fn is_of(&self, snapshot: &Snapshot) -> bool {
        snapshot.id == self.snapshot && snapshot.delta_manifest_list == self.manifest_list
    }

    /// The snapshot, unless it has expired or was rolled back.
    pub(super) async fn find_snapshot(&self, folder: &TableFolder) -> Result<Option<Snapshot>> {
        Ok(folder.snapshots.get(self.snapshot).await?.filter(|snapshot| self.is_of(snapshot)))
    }
}

/// The state of a view relative to the snapshot that is being published.
pub enum ViewProgress {
    /// The view shows that snapshot or a later one, or the snapshot no longer exists.
    UpToDate,
    /// The view shows this earlier snapshot.
    Behind(Box<Snapshot>),
    /// The view is new, or its snapshot was rolled back, or another writer has committed to it. Its history starts
    /// afresh.
    Unrelated,
}

/// The files that a view lists after one of its commits.
#[derive(Clone)]
pub struct ViewState<'a> {
    pub layout: &'a Arc<Layout>,
    pub provenance: Provenance,
    pub files: FilesByName,
}

impl<'a> ViewState<'a> {
    /// Returns the state that a view shows for `version`. Returns `None` if the table has no snapshot, or if the
    /// snapshot's rows become visible only with the compaction that is about to follow.
    pub fn for_version(layout: &'a Arc<Layout>, version: &Version) -> Option<Self> {
        Self::for_tree(layout, version.snapshot.as_ref()?, &version.tree)
    }

    pub fn for_tree(layout: &'a Arc<Layout>, snapshot: &Snapshot, tree: &Tree) -> Option<Self> {
        let (freshness, mut files) = (Freshness::for_layout(layout), FilesByName::new());
        for (_, all) in tree.buckets() {
            let lowest = match freshness {
                _ if !layout.has_key() => Level::ZERO,
                Freshness::Checkpoint if all.iter().any(|file| file.level == Level::ZERO) => return None,
                Freshness::Checkpoint | Freshness::Compaction => Level(1),
                // A bucket's oldest run is the result of a full compaction, whatever the number of levels is now.
                Freshness::FullCompaction => all.iter().map(|file| file.level).fold(Level(1), Level::max),
            };
            files.extend(all.iter().filter(|file| file.level >= lowest).map(|file| (file.name.clone(), file.clone())));
        }
        Some(Self { layout, provenance: Provenance::for_snapshot(layout, snapshot), files })
    }

    /// Returns the segments of a data file's path, relative to the table's folder. The last segment is the file name.
    pub fn path_of(&self, file: &DataFile) -> Result<Vec<String>> {
        if inserted_rows::snapshot_of(&file.name).is_some() {
            return Ok(vec![inserted_rows::FOLDER.to_owned(), file.name.clone()]);
        }
        let mut path = self.layout.partition_path(file)?;
        path.extend([file.bucket.folder_name(), file.name.clone()]);
        Ok(path)
    }

    pub fn url_of(&self, file: &DataFile) -> Result<String> {
        let root = self.layout.folder.root.clone();
        Ok(self.path_of(file)?.iter().fold(root, |parent, name| parent.child(name)).url())
    }

    /// Compares a view with this state. `view` is the provenance of the view's newest commit.
    pub async fn progress(&self, view: Option<&Provenance>) -> Result<ViewProgress> {
        let folder = &self.layout.folder;
        if let Some(view) = view
            && let Some(snapshot) = view.find_snapshot(folder).await?
        {
            let is_behind = (view.snapshot, view.schema) < (self.provenance.snapshot, self.provenance.schema);
            return Ok(if is_behind { ViewProgress::Behind(Box::new(snapshot)) } else { ViewProgress::UpToDate });
        }
        Ok(if self.provenance.find_snapshot(folder).await?.is_some() {
            ViewProgress::Unrelated
        } else {
            ViewProgress::UpToDate
        })
    }

    /// Encodes the deletion vectors of these files as 64-bit bitmaps, in the file layout that Paimon and Delta share.
    pub async fn encode_64_bit_vectors(&self, files: &[&DataFile]) -> Result<(DeletionVectors, Vec<u8>)> {
        let mut masks = DeletionMasks::new();
        for file in files {
            masks.insert(file.name.clone(), self.layout.folder.indexes.read_mask(file).await?);
        }
        DeletionVector::encode("", masks, true).map_err(Error::internal)
    }
}

/// Groups files by their buckets. The deletion vectors of one bucket fit in memory together.
pub fn group_by_bucket<'a>(files: impl IntoIterator<Item = &'a DataFile>) -> Vec<Vec<&'a DataFile>> {
    let mut buckets: BTreeMap<_, Vec<_>> = BTreeMap::new();
    files.into_iter().for_each(|file| buckets.entry(&file.bucket).or_default().push(file));
    buckets.into_values().collect()
}
