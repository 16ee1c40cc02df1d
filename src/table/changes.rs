//! Reads the row changes that each snapshot has made, in the way that Paimon's stream readers see them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::commit::COMPLETE_CHANGES_PROPERTY;
use super::engine::{MergeExtent, Merger, gather};
use super::format::{Bucket, CommitKind, DataFile, ManifestEntry, Snapshot};
use super::read::{
    FileReader, Merge, Projection, Pruning, Scan, WantedKeys, drop_superseded_versions, row_kinds, sorted_runs,
    to_change_batch,
};
use super::{BucketMode, ChangelogProducer, Layout, MergeEngine, Tree, Version};
use crate::changelog::{ChangeBatch, RowKind};
use crate::error::{Error, Result};

pub type ChangeStream = BoxStream<'static, Result<ChangeBatch>>;

/// Fails if the table's changes cannot be derived from its files. This is the case if the merge engine is not
/// `deduplicate`, and no changelog records the results of its merges.
pub fn check_changes_derivable(layout: &Layout) -> Result<()> {
    if layout.options.changelog_producer == ChangelogProducer::None && layout.engine.kind != MergeEngine::Deduplicate {
        return Err(Error::setup(format!("{} merges its rows on reading, and writes no changelog", layout.folder.id))
            .help("run its pipeline with --set changelog-producer=lookup"));
    }
    Ok(())
}

/// Returns the table's rows at `snapshot`, as inserts. The changes of later snapshots apply on top of these rows.
pub async fn rows_at(layout: &Arc<Layout>, snapshot: &Snapshot) -> Result<ChangeStream> {
    let tree = layout.files_in_changelog(&Version::load(&layout.folder, snapshot.clone()).await?.tree);
    Ok(Scan::full(layout, &tree)?.inserts())
}

/// Returns the changes that `snapshot` has made. Each key's changes are in order. `layout` must have the snapshot's
/// schema.
pub async fn snapshot_changes(layout: &Arc<Layout>, snapshot: &Snapshot) -> Result<ChangeStream> {
    let folder = &layout.folder;
    let has_changes =
        snapshot.property(COMPLETE_CHANGES_PROPERTY).is_some() || snapshot.changelog_manifest_list.is_some();
    let cannot_follow = |cause: String| {
        Error::data(format!("snapshot {} {cause}", snapshot.id))
            .help(format!("start again from all of its rows, with --full --from {}", snapshot.id))
    };
    let files = match snapshot.commit_kind {
        CommitKind::Overwrite if !has_changes => {
            let cause =
                format!("has replaced the rows of {}, and no changelog-producer recorded the changes", folder.id);
            return Err(cannot_follow(cause));
        }
        _ if layout.has_changelog() => folder.manifests.changelog_files(snapshot).await?.1,
        CommitKind::Append => {
            check_changes_derivable(layout).map_err(|error| {
                error.help("use --full to start from a snapshot that was written with a changelog-producer")
            })?;
            added_files(layout, snapshot).await?
        }
        _ => Vec::new(),
    };
    // A reader applies the changes by key, so it cannot follow a change of the key's columns.
    if snapshot.commit_kind == CommitKind::Overwrite {
        let previous_schema_id = folder
            .snapshots
            .get(snapshot.id.previous())
            .await?
            .map(|previous| previous.schema_id)
            .or(files.first().map(|file| file.schema_id));
        if layout
            .schemas()
            .any(|old| Some(old.id) == previous_schema_id && old.primary_keys != layout.schema.primary_keys)
        {
            return Err(cannot_follow(format!("has changed the key of {}", folder.id)));
        }
    }
    if layout.bucket_mode == BucketMode::CrossPartition {
        return cross_partition_changes(layout, files).await;
    }
    if !layout.has_changelog() && !layout.engine.sequence_columns.is_empty() && !files.is_empty() {
        return without_late_rows(layout, snapshot, files).await;
    }
    let changes = read_changes(layout, files, |_, batch| Ok(batch));
    if layout.has_key() || snapshot.commit_kind != CommitKind::Append {
        return Ok(changes);
    }
    Ok(changes.chain(newly_deleted_rows(layout, snapshot).await?).boxed())
}

/// The last change that an APPEND snapshot has written for each key, read from its data files and not from its
/// changelog. The keys come in no particular order.
pub async fn written_changes(layout: &Arc<Layout>, snapshot: &Snapshot) -> Result<ChangeStream> {
    let written = read_changes(layout, added_files(layout, snapshot).await?, |_, batch| Ok(batch));
    Ok(if layout.has_key() { written } else { written.chain(newly_deleted_rows(layout, snapshot).await?).boxed() })
}

/// The data files that `snapshot` adds, oldest rows first.
async fn added_files(layout: &Layout, snapshot: &Snapshot) -> Result<Vec<Arc<DataFile>>> {
    let entries = layout.folder.manifests.delta_entries(snapshot).await?;
    let mut files = Vec::from_iter(entries.iter().filter_map(ManifestEntry::added).cloned());
    files.sort_by_key(|file| (std::cmp::Reverse(file.level), file.min_sequence));
    Ok(files)
}

/// Reads the files as changes. `choose` picks the rows to keep from each batch.
fn read_changes(
    layout: &Arc<Layout>,
    files: Vec<Arc<DataFile>>,
    choose: impl Fn(&DataFile, RecordBatch) -> Result<RecordBatch> + Send + 'static,
) -> ChangeStream {
    let (run_batches, layout) =
        (FileReader::read_run(&Projection::all_columns(layout), files, Pruning::ByKey), layout.clone());
    let changes = run_batches.map(move |run_batch| {
        let run_batch = run_batch?;
        let file = run_batch.origin.ok_or_else(|| Error::internal("rows are from no file"))?.0;
        Ok(to_change_batch(&layout, &choose(&file, run_batch.batch)?, layout.schema.fields.len()))
    });
    changes.boxed()
}

/// Reads the changes of a table whose rows can move between partitions. A move is a delete in one bucket and an insert
/// in another, and the delete must come first. A first pass therefore returns the changes of the keys whose last change
/// in their bucket is a delete. A second pass returns all other changes.
async fn cross_partition_changes(layout: &Arc<Layout>, files: Vec<Arc<DataFile>>) -> Result<ChangeStream> {
    let mut deleted_keys: HashMap<Bucket, HashSet<Box<[u8]>>> = HashMap::new();
    let with_deletes: HashSet<&Bucket> =
        files.iter().filter(|file| file.delete_rows != Some(0)).map(|file| &file.bucket).collect();
    let files_with_deletes = Vec::from_iter(files.iter().filter(|file| with_deletes.contains(&file.bucket)).cloned());
    for file in &files_with_deletes {
        let keys = Arc::new(Projection::new(layout, Vec::new(), Default::default()));
        let (mut run_batches, deleted_keys) = (
            FileReader::read_run(&keys, vec![file.clone()], Pruning::ByKey),
            deleted_keys.entry(file.bucket.clone()).or_default(),
        );
        while let Some(run_batch) = run_batches.try_next().await? {
            for (key, kind) in
                layout.sortable_keys(run_batch.batch.columns())?.iter().zip(row_kinds(layout, &run_batch.batch))
            {
                _ = if RowKind::is_retraction(*kind) {
                    deleted_keys.insert(key.data().into())
                } else {
                    deleted_keys.remove(key.data())
                };
            }
        }
    }
    let deleted_keys = Arc::new(deleted_keys);
    let read_pass = |files, wants_deleted: bool| {
        let (key_layout, deleted_keys) = (layout.clone(), deleted_keys.clone());
        read_changes(layout, files, move |file, batch| {
            let is_deleted =
                |key: &[u8]| deleted_keys.get(&file.bucket).is_some_and(|deleted_keys| deleted_keys.contains(key));
            let wanted: BooleanArray = key_layout
                .sortable_keys(batch.columns())?
                .iter()
                .map(|key| is_deleted(key.data()) == wants_deleted)
                .collect();
            Ok(filter_record_batch(&batch, &wanted)?)
        })
    };
    Ok(read_pass(files_with_deletes, true).chain(read_pass(files, false)).boxed())
}

/// Reads the changes of a table with `sequence.field`. A change that ranks below a stored version of its key has no
/// effect, and is left out.
async fn without_late_rows(
    layout: &Arc<Layout>,
    snapshot: &Snapshot,
    files: Vec<Arc<DataFile>>,
) -> Result<ChangeStream> {
    let (layout, tree) = (layout.clone(), Version::load(&layout.folder, snapshot.clone()).await?.tree);
    let added = Tree::from_iter(files);
    let buckets = Vec::from_iter(added.buckets().map(|(bucket, new)| {
        let stored = tree.bucket(bucket).iter().filter(|file| added.find(file).is_none());
        (new.to_vec(), Vec::from_iter(stored.cloned()))
    }));
    let changes = stream::iter(buckets).then(move |(new, stored)| winning_changes(layout.clone(), new, stored));
    Ok(changes.try_flatten().boxed())
}

/// Returns the changes in one bucket's `new` files that rank above all other versions of their keys.
async fn winning_changes(
    layout: Arc<Layout>,
    new: Vec<Arc<DataFile>>,
    stored: Vec<Arc<DataFile>>,
) -> Result<ChangeStream> {
    let keys = WantedKeys::of_files(&layout, new.clone()).await?;
    let projection = Arc::new(Projection::for_keys(&layout, layout.all_columns(), &keys));
    let read = |run| FileReader::read_run(&projection, run, Pruning::ByKey);
    let mut merge = Merge::new(&layout, sorted_runs(&layout, &new)?.into_iter().map(read));
    sorted_runs(&layout, &stored)?.into_iter().for_each(|run| merge.add_lookup_run(read(run)));
    Ok(stream::try_unfold((merge, projection), next_winners).boxed())
}

type WinnerStreamState = (Merge, Arc<Projection>);

async fn next_winners((mut merge, projection): WinnerStreamState) -> Result<Option<(ChangeBatch, WinnerStreamState)>> {
    let Some(step) = merge.next_step().await? else { return Ok(None) };
    let layout = &projection.layout;
    let mut winners = Vec::new();
    let mut merger = Merger::new(&projection, &step.batches, MergeExtent::AllVersions);
    for key in step.versions_by_key() {
        let mut versions = key.to_vec();
        if layout.options.needs_lookup() {
            drop_superseded_versions(&step, &mut versions);
        }
        winners.extend(Some(merger.merge(&mut versions)?).filter(|(batch, _)| *batch < step.first_lookup_batch));
    }
    let batches = merger.finish()?;
    let rows = if winners.is_empty() { batches[0].slice(0, 0) } else { gather(&batches, &winners)? };
    let changes = to_change_batch(layout, &rows, layout.schema.fields.len());
    Ok(Some((changes, (merge, projection))))
}

/// Returns the deletes of a table without a key. These are the rows that are masked by this snapshot's deletion
/// vectors, but were not masked in the previous snapshot.
async fn newly_deleted_rows(layout: &Arc<Layout>, snapshot: &Snapshot) -> Result<ChangeStream> {
    let folder = &layout.folder;
    let before = match snapshot.id.previous() {
        _ if snapshot.index_manifest.is_none() => return Ok(stream::empty().boxed()),
        id if id.0 == 0 => None,
        id => Some(folder.snapshots.get_existing(id).await?),
    };
    let old = match before {
        Some(before) if before.index_manifest == snapshot.index_manifest => return Ok(stream::empty().boxed()),
        Some(before) => Version::load(folder, before).await?.tree,
        None => Tree::default(),
    };
    let new = Version::load(folder, snapshot.clone()).await?.tree;
    let changed = new.files().map(|file| (old.find(file).cloned(), file.clone()));
    let changed = Vec::from_iter(changed.filter(|(old, new)| {
        old.as_ref().and_then(|file| file.deletion_vector.as_ref()) != new.deletion_vector.as_ref()
    }));
    let layout = layout.clone();
    let deletes = stream::iter(changed).then(move |(old, new)| {
        let layout = layout.clone();
        async move {
            let mut reader = FileReader::open(&Projection::all_columns(&layout), &new, Pruning::ByKey).await?;
            if let Some(old) = old {
                reader.mask -= layout.folder.indexes.read_mask(&old).await?;
            }
            Ok::<_, Error>(stream::try_unfold((reader, layout), next_deleted_rows))
        }
    });
    Ok(deletes.try_flatten().boxed())
}

type MaskedStreamState = (FileReader, Arc<Layout>);

async fn next_deleted_rows(
    (mut reader, layout): MaskedStreamState,
) -> Result<Option<(ChangeBatch, MaskedStreamState)>> {
    let Some((batch, positions)) = reader.next_with_masked_rows().await? else { return Ok(None) };
    let masked: BooleanArray = positions.into_iter().map(|row| reader.mask.contains(row)).collect();
    let mut deletes = to_change_batch(&layout, &filter_record_batch(&batch, &masked)?, batch.num_columns());
    deletes.kinds.fill(RowKind::Delete);
    Ok(Some((deletes, (reader, layout))))
}
