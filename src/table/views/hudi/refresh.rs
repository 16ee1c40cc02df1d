//! Brings the Hudi view to one snapshot of its table.
//!
//! 1. [`Refresh::prepare`] rewrites the files that the view cannot use as they are. It may take long, and the table may
//!    change meanwhile.
//! 2. The table commits the rewrites whose inputs have not changed, as a compaction. So the rows are not stored twice.
//!    The files of the other rewrites stay as *copies*, which only the view has.
//! 3. [`Refresh::publish`] commits to Hudi.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::commit::{self, PARTITION_MARKER};
use super::timeline::{
    FIRST_COMMIT_FILE, FileSet, HudiState, PROPERTIES_FILE, Timeline, commit_file, folder_at, folder_path, instant_at,
    instant_of, state_file,
};
use super::{FORMAT, cleaning, find_unreadable_file, is_enabled, schema};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::storage::concurrently;
use crate::table::commit::ORPHAN_CLEANUP_PROPERTY;
use crate::table::compact::{CompactionResult, Materialization, RewriteResources, commit_compactions};
use crate::table::consumers::HUDI_CONSUMER;
use crate::table::format::{DataFile, ManifestEntry, Snapshot, SnapshotId, file_name};
use crate::table::views::state::Provenance;
use crate::table::views::{MAX_COMMIT_ATTEMPTS, commit_conflict_error, foreign_table_error};
use crate::table::{Garbage, Layout, TableFolder, Tree, Version};

/// A commit must stay while the view has one of its files, and readers read every commit. When there are this many, a
/// refresh also rewrites the files of the smaller half of them.
const MAX_COMMITS_WITH_FILES: usize = 50;

pub struct Refresh {
    layout: Arc<Layout>,
    snapshot: Snapshot,
    time: Millis,
    /// The number of the newest state when the refresh began, or 0.
    base: i64,
    /// The files that the view will have.
    files: Vec<Arc<DataFile>>,
    /// The rewrites that have not been offered to the table.
    rewrites: Vec<CompactionResult>,
    replaced: FileSet,
    unreadable_file: Option<String>,
}

impl Refresh {
    pub async fn prepare(layout: Arc<Layout>, version: Version, row_group_bytes: usize) -> Result<Self> {
        let table = &layout.folder;
        let snapshot = version.snapshot.clone().ok_or_else(|| Error::internal("a refresh has no snapshot"))?;
        let timeline = Timeline::list(table).await?;
        if commit::is_foreign(&timeline).await? {
            return Err(foreign_table_error(&table.root, &FORMAT));
        }
        let (time, states) = (timeline.reserve_time(table).await?, timeline.states().await?);
        if !states.iter().any(|state| timeline.is_committed(state)) {
            table.consumers.set_position(HUDI_CONSUMER, snapshot.id).await?;
        }
        // After an interrupted commit or removal, nothing is known about the files, so all of them are rewritten.
        let previous = states.last().filter(|state| timeline.is_complete(state));
        let reusable = match previous {
            Some(previous) => reusable_files(&layout, &version.tree, previous)?,
            None => HashSet::new(),
        };
        let materialization = Materialization { instant: instant_at(time), reusable, row_group_bytes };
        let rewrites = materialization.run(&layout, &version.tree).await?;
        let mut tree = version.tree.clone();
        for rewrite in &rewrites {
            tree.apply(rewrite.entries.clone());
        }
        let files = Vec::from_iter(tree.files().cloned());
        let paths = paths_of(&layout, &files)?;
        write_markers(table, &paths, previous, &materialization.instant).await?;

        let has_other_names = version.tree.files().any(|file| file_name::id_and_instant(&file.name).is_none());
        let mut unreadable_file = None;
        if has_other_names || previous.is_none_or(|previous| previous.unreadable_file.is_some()) {
            unreadable_file = find_unreadable_file(table).await?;
        }
        let replaced = replaced_files(table, &timeline, &states, &paths).await?;
        let base = timeline.state_numbers().pop().unwrap_or(0);
        Ok(Self { layout, snapshot, time, base, files, rewrites, replaced, unreadable_file })
    }

    /// Whether a search for orphans has run since the refresh began. It may have deleted the new files.
    fn may_have_lost_files(&self, version: &Version) -> bool {
        let search = version.snapshot.as_ref().and_then(|snapshot| snapshot.property(ORPHAN_CLEANUP_PROPERTY));
        search.and_then(|id| id.parse().ok()).map(SnapshotId) > Some(self.snapshot.id)
    }

    /// Takes the rewrites that can be committed on top of `tree`, which is `version` with any uncommitted changes. From
    /// now on their files count as the table's, so the view never deletes them.
    fn offer_rewrites(&mut self, layout: &Layout, version: &Version, tree: &Tree) -> Vec<CompactionResult> {
        let is_safe = !self.may_have_lost_files(version);
        self.rewrites.extract_if(.., |rewrite| is_safe && rewrite.is_valid_for(layout, tree)).collect()
    }

    pub fn snapshot(&self) -> SnapshotId {
        self.snapshot.id
    }

    pub fn has_rewrites(&self) -> bool {
        !self.rewrites.is_empty()
    }

    /// Step 2 for a table without a key, whose compactions a checkpoint has to record. Returns the entries to commit.
    pub fn offer_entries(&mut self, layout: &Layout, version: &Version, tree: &Tree) -> Vec<ManifestEntry> {
        self.offer_rewrites(layout, version, tree).into_iter().flat_map(|rewrite| rewrite.entries).collect()
    }

    /// Step 2. Returns false if another writer has interfered, in which case the refresh must be discarded.
    pub async fn commit_rewrites(&mut self, layout: &Layout, version: &mut Version) -> Result<bool> {
        let rewrites = self.offer_rewrites(layout, version, &version.tree);
        commit_compactions(layout, version, Some(self.snapshot.id), rewrites).await
    }

    /// Deletes the files of the rewrites that the table was not offered.
    pub async fn discard(self) -> Result<()> {
        let mut garbage = Garbage::default();
        for rewrite in &self.rewrites {
            rewrite.discard(&self.layout, &mut garbage);
        }
        garbage.delete().await
    }

    /// Step 3. `version` is the table's newest. Returns false if the refresh came too late, and was discarded.
    pub async fn publish(self, version: &Version) -> Result<bool> {
        let (layout, state) = (self.layout.clone(), self.next_state(version)?);
        let (table, timeline) = (&layout.folder, Timeline::list(&layout.folder).await?);
        let is_valid = !self.may_have_lost_files(version)
            && timeline.state_numbers().pop().unwrap_or(0) == self.base
            && state.provenance.find_snapshot(table).await?.is_some();
        if !is_valid || !timeline.folder.create_json(&state_file(state.number), &state).await? {
            return self.discard().await.map(|()| false);
        }
        // A process that was paused may have created a state whose number was used and cleaned up meanwhile.
        let timeline = Timeline::list(table).await?;
        if timeline.state_numbers().pop() != Some(state.number) {
            return Ok(false);
        }
        if !timeline.has(FIRST_COMMIT_FILE) {
            timeline.folder.write(FIRST_COMMIT_FILE, commit::empty_commit()).await?;
        }
        timeline.folder.write(&commit_file(&state.instant()), commit::commit_of(&layout, &state, &self.files)?).await?;
        // Readers fail until this file exists. If it came first, they would find a table without rows.
        if !timeline.has(PROPERTIES_FILE) {
            timeline.folder.write(PROPERTIES_FILE, commit::properties(&layout)).await?;
        }
        table.consumers.set_position(HUDI_CONSUMER, state.provenance.snapshot).await?;

        // The view needs only the data files of its copies, and not their indexes or their changelog.
        let mut garbage = Garbage::default();
        for rewrite in &self.rewrites {
            rewrite.discard(&layout, &mut garbage);
        }
        garbage.keep_names(self.files.iter().map(|file| &file.name));
        garbage.delete().await?;
        cleaning::clean(table, SnapshotId(0)).await.map(|()| true)
    }

    fn next_state(&self, version: &Version) -> Result<HudiState> {
        let layout = &self.layout;
        let names = BTreeSet::from_iter(self.files.iter().map(|file| &file.name));
        // If the table now has exactly the view's files, the view shows its newest snapshot too.
        let has_same_files = version.tree.files().count() == names.len()
            && version.tree.files().all(|file| file.deletion_vector.is_none() && names.contains(&file.name));
        let newest = version.snapshot.as_ref().filter(|newest| has_same_files && newest.schema_id <= layout.schema.id);
        let instant = instant_at(self.time);
        let added = self.rewrites.iter().flat_map(|rewrite| &rewrite.entries).filter_map(ManifestEntry::added);
        let copies = Vec::from_iter(added.filter(|file| instant_of(&file.name) == instant).cloned());
        Ok(HudiState {
            number: self.base + 1,
            time: self.time,
            provenance: Provenance::for_snapshot(layout, newest.unwrap_or(&self.snapshot)),
            files: paths_of(layout, &self.files)?,
            copies: paths_of(layout, &copies)?,
            replaced: self.replaced.clone(),
            unreadable_file: self.unreadable_file.clone(),
        })
    }
}

/// Takes all steps of a refresh, if the table has a Hudi view. No checkpoint of the table may be in progress.
pub async fn refresh_now(layout: &Arc<Layout>, version: &mut Version, resources: &RewriteResources) -> Result<()> {
    if !is_enabled(layout) || version.snapshot.is_none() {
        return Ok(());
    }
    for _ in 0..MAX_COMMIT_ATTEMPTS {
        let mut refresh =
            Box::pin(Refresh::prepare(layout.clone(), version.clone(), resources.row_group_bytes)).await?;
        if !refresh.commit_rewrites(layout, version).await? {
            refresh.discard().await?;
        } else if refresh.publish(version).await? {
            return Ok(());
        }
        version.refresh(&layout.folder).await?;
    }
    Err(commit_conflict_error(&layout.folder.root))
}

fn paths_of(layout: &Layout, files: &[Arc<DataFile>]) -> Result<FileSet> {
    let mut paths = FileSet::default();
    for file in files {
        paths.insert(&folder_path(layout, file)?, &file.name);
    }
    Ok(paths)
}

/// The names of the table's files that the view has, and can keep.
fn reusable_files(layout: &Layout, tree: &Tree, previous: &HudiState) -> Result<HashSet<String>> {
    let mut by_instant = BTreeMap::<&str, Vec<&Arc<DataFile>>>::new();
    for file in tree.files().filter(|file| file.deletion_vector.is_none()) {
        if previous.files.contains(&folder_path(layout, file)?, &file.name)
            && (file.schema_id == layout.schema.id || schema::can_read(&layout.schema, layout.schema_of(file)?))
        {
            by_instant.entry(instant_of(&file.name)).or_default().push(file);
        }
    }
    let mut commits = Vec::from_iter(by_instant.into_values());
    if commits.len() >= MAX_COMMITS_WITH_FILES {
        commits.sort_by_key(|files| files.iter().map(|file| file.size).sum::<u64>());
        commits.drain(..MAX_COMMITS_WITH_FILES / 2);
    }
    Ok(commits.into_iter().flatten().map(|file| file.name.clone()).collect())
}

/// Marks the folders that are new to the view as partitions.
async fn write_markers(
    table: &TableFolder,
    files: &FileSet,
    previous: Option<&HudiState>,
    instant: &str,
) -> Result<()> {
    let mut writes = Vec::new();
    for path in files.folders().filter(|path| previous.is_none_or(|previous| !previous.files.has_folder(path))) {
        let (folder, marker) = (folder_at(table, path), commit::partition_marker(path, instant));
        writes.push(async move { folder.write(PARTITION_MARKER, marker).await });
    }
    concurrently(writes).await.map(drop)
}

/// The files that a commit must replace if the view is to have only `files`.
async fn replaced_files(
    table: &TableFolder,
    timeline: &Timeline,
    states: &[HudiState],
    files: &FileSet,
) -> Result<FileSet> {
    let mut replaced = FileSet::default();
    let Some(previous) = states.last() else { return Ok(replaced) };
    // A paused process may still write the commit of a state that has none.
    let mut instants = timeline.instants();
    instants.extend(states.iter().map(HudiState::instant));
    // The name of a partition's folder has values of its rows, so a commit does not name it once its files are gone.
    let emptied = Vec::from_iter(
        previous.replaced.folders().chain(previous.files.folders()).filter(|path| !files.has_folder(path)),
    );
    let mut remaining = FileSet::default();
    for path in BTreeSet::from_iter(emptied) {
        for name in folder_at(table, path).file_names().await? {
            remaining.insert(path, &name);
        }
    }
    for (folder, name) in previous.replaced.iter().chain(previous.files.iter()) {
        let may_exist = files.has_folder(folder) || remaining.contains(folder, name);
        if may_exist && instants.contains(instant_of(name)) && !files.contains(folder, name) {
            replaced.insert(folder, name);
        }
    }
    Ok(replaced)
}
