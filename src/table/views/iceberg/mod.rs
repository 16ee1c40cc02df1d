//! The Iceberg view. It has one Iceberg snapshot for each [step](super::steps), and is laid out as a catalog on a file
//! system expects.

mod avro;
mod deletes;
mod expire;
mod folder;
mod manifest;
mod metadata;
mod schema;
mod tags;

use std::cmp::Reverse;
use std::sync::Arc;

use async_trait::async_trait;
pub use folder::{MetadataFolder, MetadataLocation, is_tag_folder};

use self::deletes::DeleteWriter;
use self::expire::expire;
use self::manifest::{Entry, EntryStatus, Manifest, ManifestWriter};
use self::metadata::Metadata;
use super::state::{FilesByName, Provenance, ViewProgress, ViewState};
use super::steps::{CommitEffect, PublishStep, PublishTarget, Visibility};
use super::{MAX_COMMIT_ATTEMPTS, View, ViewFormat, commit_conflict_error, foreign_table_error};
use crate::error::Result;
use crate::storage::{Folder, concurrently};
use crate::table::Layout;
use crate::table::format::{DataFile, Settings, SnapshotId};

/// The maximum number of entries in a manifest. A manifest is rewritten when one of its files is removed, so this
/// limits the cost of a removal.
const MAX_MANIFEST_ENTRIES: usize = 500;
/// A changed manifest with at most this many entries is merged with the new entries, instead of being rewritten alone.
const SMALL_MANIFEST_ENTRIES: usize = 100;

pub static FORMAT: ViewFormat = ViewFormat {
    name: "iceberg",
    name_with_article: "an Iceberg",
    metadata_folder: folder::FOLDER,
    other_folders: &[],
    // If the view were kept, a catalog would continue to list the dropped table.
    outlives_table: false,
    first_misread_column: schema::first_misread_column,
    open: |table, options| {
        Box::new(IcebergView {
            folder: MetadataFolder::for_table(table, options.iceberg_location),
            cached_snapshot: None,
        })
    },
};

/// The partition spec that the snapshots of tags have.
pub fn tag_partition_spec() -> serde_json::Value {
    schema::partition_spec(schema::TAG_SPEC_ID, &[])
}

struct IcebergView {
    folder: MetadataFolder,
    /// The snapshot that this process wrote last. It is cached so that its manifests need not be read again.
    cached_snapshot: Option<SnapshotManifests>,
}

#[async_trait]
impl View for IcebergView {
    fn location(&self) -> &Folder {
        &self.folder.files
    }

    async fn is_foreign(&self) -> Result<bool> {
        self.folder.is_foreign().await
    }

    async fn publish(&mut self, target: &PublishTarget<'_>) -> Result<()> {
        publish(&self.folder, target, &mut self.cached_snapshot).await
    }

    async fn published_provenance(&self) -> Result<Option<Provenance>> {
        Ok(self.folder.latest_metadata().await?.and_then(|(_, metadata)| metadata.provenance()))
    }

    async fn update_tags(&self, layout: &Layout) -> Result<()> {
        tags::update(&self.folder, layout).await
    }

    async fn expire(&self, earliest: SnapshotId) -> Result<()> {
        expire(&self.folder, Some(earliest)).await
    }

    async fn remove(&self) -> Result<()> {
        self.folder.remove().await
    }

    #[cfg(test)]
    async fn listed_files(&self) -> Result<Option<(Provenance, super::audit::MaskedRowCounts)>> {
        let folder = &self.folder;
        let Some((_, metadata)) = folder.latest_metadata().await? else { return Ok(None) };
        let mut masked = super::audit::MaskedRowCounts::new();
        for entry in Manifest::read_all(folder, metadata.current_manifest_list())
            .await?
            .into_iter()
            .flat_map(|manifest| manifest.live_entries)
        {
            if let Some(deletes) = &entry.delete_file
                && !folder.files.contains_file(&deletes.name).await?
            {
                return Err(folder.files.missing_file_error(&deletes.name));
            }
            *masked.entry(entry.data_file).or_default() += entry.delete_file.map_or(0, |deletes| deletes.rows);
        }
        Ok(metadata.provenance().map(|provenance| (provenance, masked)))
    }
}

/// What one Iceberg snapshot holds.
#[derive(Default)]
struct SnapshotManifests {
    snapshot: Option<i64>,
    manifests: Vec<Manifest>,
}

async fn publish(
    folder: &MetadataFolder,
    target: &PublishTarget<'_>,
    cached_snapshot: &mut Option<SnapshotManifests>,
) -> Result<()> {
    let state = &target.state;
    for _ in 0..MAX_COMMIT_ATTEMPTS {
        let (number, mut metadata) = match folder.latest_metadata().await? {
            Some((_, metadata)) if !metadata.is_ours() => return Err(foreign_table_error(&folder.files, &FORMAT)),
            Some(newest) => newest,
            None if folder.is_foreign().await? => return Err(foreign_table_error(&folder.files, &FORMAT)),
            None => (0, Metadata::new(&state.layout.folder.env)),
        };
        let progress = state.progress(metadata.provenance().as_ref()).await?;
        let continues = metadata.can_reuse_manifests(folder, state.layout);
        let mut is_unrelated = number > 0 && matches!(progress, ViewProgress::Unrelated);
        let (mut snapshot_manifests, mut steps) = match progress {
            // An earlier release has written a `last-column-id` that leaves out Paimon's system columns.
            ViewProgress::UpToDate if continues && !metadata.covers_field_ids(state.layout) => {
                metadata.cover_field_ids(state.layout);
                if folder.commit(number + 1, &metadata).await? {
                    return Ok(());
                }
                continue;
            }
            // The process may have crashed after the last commit, but before writing its version hint.
            ViewProgress::UpToDate if continues || metadata.provenance().as_ref() != Some(&state.provenance) => {
                return if number > 0 { folder.write_version_hint(number).await } else { Ok(()) };
            }
            ViewProgress::Behind(snapshot) if continues => {
                let snapshot_manifests =
                    match cached_snapshot.take().filter(|cached| cached.snapshot == metadata.current_id()) {
                        Some(cached) => Some(cached),
                        None => SnapshotManifests::load(folder, &metadata).await?,
                    };
                if let Some(snapshot_manifests) = snapshot_manifests {
                    let listed = manifest::data_file_names(&snapshot_manifests.manifests);
                    let steps =
                        target.steps_from(*snapshot, Visibility::Together, |name| listed.contains(name)).await?;
                    (snapshot_manifests, steps)
                } else {
                    is_unrelated = true;
                    (SnapshotManifests::default(), target.single_step(Visibility::Together))
                }
            }
            _ => (SnapshotManifests::default(), target.single_step(Visibility::Together)),
        };
        // All steps become visible in one metadata version, so only the last step is ever the table's current state.
        let mut files = steps.listed_files().clone();
        while let Some(step) = steps.next().await? {
            let published_before = metadata.provenance().map(|provenance| provenance.snapshot);
            let purged = target.version.last_purge();
            let purges = published_before < purged && purged <= Some(step.state.provenance.snapshot);
            (metadata, snapshot_manifests) =
                write_snapshot(folder, &step, metadata, snapshot_manifests, &files, purges).await?;
            files = step.state.files;
        }
        if folder.commit(number + 1, &metadata).await? {
            *cached_snapshot = Some(snapshot_manifests);
            return if is_unrelated { expire(folder, None).await } else { Ok(()) };
        }
    }
    Err(commit_conflict_error(&folder.files))
}

impl SnapshotManifests {
    /// Returns `None` if the manifest list is gone, which happens when a metadata version arrives after its view has
    /// been removed.
    async fn load(folder: &MetadataFolder, metadata: &Metadata) -> Result<Option<Self>> {
        let list = metadata.current_manifest_list();
        match Manifest::read_all(folder, list).await {
            Err(_) if !folder.files.contains_file(list).await? => Ok(None),
            manifests => Ok(Some(Self { snapshot: metadata.current_id(), manifests: manifests? })),
        }
    }
}

/// Writes the files of the Iceberg snapshot for one step. `files_before` are the data files that the manifests of
/// `before` list. `purges` says that the step includes a purge of erased rows. The snapshot then keeps no earlier
/// manifest with an entry for a deleted file, because that entry reveals the file's partition values.
async fn write_snapshot(
    folder: &MetadataFolder,
    step: &PublishStep<'_>,
    metadata: Metadata,
    before: SnapshotManifests,
    files_before: &FilesByName,
    purges: bool,
) -> Result<(Metadata, SnapshotManifests)> {
    let (state, layout) = (&step.state, step.state.layout);
    let snapshot_ids = metadata.next_snapshot_ids(&layout.folder.env);
    let (previous_files, uses_puffin) = (files_before, layout.options.views.iceberg_version > 2);
    let first_row_id = uses_puffin.then(|| metadata.next_row_id());
    let writer = ManifestWriter { folder, state, previous_files, snapshot_ids, first_row_id, is_for_tag: false };
    let delete_writer = DeleteWriter { folder: &folder.files, state, previous_files, snapshot_ids, uses_puffin };
    let (deletes, data): (Vec<_>, Vec<_>) = before.manifests.into_iter().partition(Manifest::is_delete_manifest);

    let (added, added_rows) = writer.new_files(&data);
    let (new_deletes, replaced) = delete_writer.write(&data, &deletes).await?;
    let is_gone = |entry: &Entry| !state.files.contains_key(&entry.data_file) || replaced.contains(&entry.identity());
    let (mut manifests, mut groups) = (Vec::new(), Vec::new());
    for (old, added) in [(data, added), (deletes, new_deletes)] {
        groups.extend(regroup_entries(old, is_gone, purges, added, &mut manifests));
    }
    let chunks = groups.iter().flat_map(|group| group.chunks(MAX_MANIFEST_ENTRIES));
    manifests.extend(concurrently(chunks.map(|entries| writer.write_manifest(entries)).collect()).await?);
    let list = writer.write_list(&manifests, before.snapshot).await?;

    let mut summary = operation_summary(step, files_before);
    summary.extend(summary_totals(state, &manifests).into_iter().chain(state.provenance.properties()));
    let metadata = metadata.with_new_snapshot(&writer, before.snapshot, &list, summary, added_rows);
    Ok((metadata, SnapshotManifests { snapshot: Some(snapshot_ids.snapshot), manifests }))
}

/// Returns the part of a snapshot's summary that streaming readers rely on.
fn operation_summary(step: &PublishStep, before: &FilesByName) -> Settings {
    let operation = match step.effect {
        CommitEffect::Append | CommitEffect::PartialAppend => "append",
        CommitEffect::Compaction => metadata::REPLACE_OPERATION,
        CommitEffect::Change => "overwrite",
    };
    let mut summary = Settings::from([("operation".into(), operation.into())]);
    summary.extend(
        (step.effect == CommitEffect::PartialAppend).then(|| (metadata::PARTIAL_SUMMARY_KEY.into(), "true".into())),
    );
    for (verb, candidates, excluded) in [("added", &step.state.files, before), ("deleted", before, &step.state.files)] {
        let files: Vec<&Arc<DataFile>> =
            candidates.values().filter(|file| !excluded.contains_key(&file.name)).collect();
        summary.insert(format!("{verb}-data-files"), files.len().to_string());
        summary.insert(format!("{verb}-records"), files.iter().map(|file| file.rows).sum::<i64>().to_string());
    }
    summary
}

/// Returns the entries of each manifest that has to be written, and adds the unchanged manifests to `kept`. A small
/// manifest is merged into the new manifest once the new one has at least half as many entries. This way there are few
/// manifests, and an entry is seldom rewritten.
fn regroup_entries(
    manifests: Vec<Manifest>,
    is_gone: impl Fn(&Entry) -> bool,
    purges: bool,
    added: Vec<Entry>,
    kept: &mut Vec<Manifest>,
) -> Vec<Vec<Entry>> {
    let carried = |manifest: Manifest| {
        let status = |entry: &Entry| if is_gone(entry) { EntryStatus::Deleted } else { EntryStatus::Existing };
        Vec::from_iter(manifest.live_entries.into_iter().map(|entry| Entry { status: status(&entry), ..entry }))
    };
    let is_touched =
        |manifest: &Manifest| manifest.live_entries.iter().any(&is_gone) || (purges && manifest.has_deleted_entries());
    let (touched, mut untouched): (Vec<_>, Vec<_>) =
        manifests.into_iter().filter(|manifest| !manifest.live_entries.is_empty()).partition(is_touched);
    let (mut groups, small): (Vec<_>, Vec<_>) =
        touched.into_iter().map(carried).partition(|entries| entries.len() > SMALL_MANIFEST_ENTRIES);
    let mut joined = [added, small.concat()].concat();
    untouched.sort_by_key(|manifest| Reverse(manifest.live_entries.len()));
    while let Some(manifest) =
        untouched.pop_if(|smallest| smallest.live_entries.len() <= (2 * joined.len()).min(MAX_MANIFEST_ENTRIES / 2))
    {
        joined.extend(carried(manifest));
    }
    kept.extend(untouched);
    groups.push(joined);
    groups
}

/// The totals in a snapshot's summary, by which engines plan their joins.
fn summary_totals(state: &ViewState, manifests: &[Manifest]) -> Settings {
    let deletes = Vec::from_iter(
        manifests.iter().flat_map(|manifest| &manifest.live_entries).filter_map(|entry| entry.delete_file.as_ref()),
    );
    let sizes = state.files.values().map(|file| file.size).chain(deletes.iter().map(|file| file.content_size()));
    let totals = [
        ("records", state.files.values().map(|file| file.rows).sum::<i64>()),
        ("files-size", sizes.sum::<u64>() as i64),
        ("data-files", state.files.len() as i64),
        ("delete-files", deletes.len() as i64),
        ("position-deletes", deletes.iter().map(|file| file.rows).sum()),
        ("equality-deletes", 0),
    ];
    totals.into_iter().map(|(name, total)| (format!("total-{name}"), total.to_string())).collect()
}
