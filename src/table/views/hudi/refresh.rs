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
use super::{FORMAT, cleaning, first_unreadable_file, is_enabled, is_partition_marker, schema};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::storage::{ListedFile, concurrently};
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
        match states.iter().rfind(|state| timeline.is_committed(state)).map(|state| &state.provenance) {
            None => table.consumers.set_position(HUDI_CONSUMER, snapshot.id).await?,
            Some(shown) => {
                let is_ahead = (shown.snapshot, shown.schema) > (snapshot.id, layout.schema.id);
                if is_ahead && shown.find_snapshot(table).await?.is_some() {
                    let cause = format!("another process has published a later Hudi view of {}", table.id);
                    return Err(Error::unreachable(cause).help("run again; nothing is lost"));
                }
            }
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
        // Readers would silently skip any other file.
        let Materialization { instant, reusable, .. } = &materialization;
        if let Some(file) =
            files.iter().find(|file| instant_of(&file.name) != instant.as_str() && !reusable.contains(&file.name))
        {
            return Err(Error::internal(format!("{} is not named for the Hudi view", file.name)));
        }
        let paths = paths_of(&layout, &files)?;

        let listed = table.root.list_recursively().await?;
        write_markers(table, &paths, &listed, &materialization.instant).await?;
        let (replaced, unreadable_file) = (replaced_files(&listed, &paths), first_unreadable_file(&listed));
        let base = timeline.state_numbers().pop().unwrap_or(0);
        Ok(Self { layout, snapshot, time, base, files, rewrites, replaced, unreadable_file })
    }

    /// Whether a search for orphans has run since the refresh began. It may have deleted the new files.
    fn may_have_lost_files(&self, newest: Option<&Snapshot>) -> bool {
        let search = newest.and_then(|snapshot| snapshot.property(ORPHAN_CLEANUP_PROPERTY));
        search.and_then(|id| id.parse().ok()).map(SnapshotId) > Some(self.snapshot.id)
    }

    /// Takes the rewrites that can be committed on top of `tree`, which is `version` with any uncommitted changes. From
    /// now on their files count as the table's, so the view never deletes them.
    fn offer_rewrites(&mut self, layout: &Layout, version: &Version, tree: &Tree) -> Vec<CompactionResult> {
        let is_safe = !self.may_have_lost_files(version.snapshot.as_ref());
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
        // The reservation is gone if the view was deleted meanwhile, after which the states' numbers start again.
        let is_valid = !self.may_have_lost_files(version.snapshot.as_ref())
            && timeline.state_numbers().pop().unwrap_or(0) == self.base
            && timeline.reservations().contains(&self.time.0)
            && state.provenance.find_snapshot(table).await?.is_some();
        if !is_valid || !timeline.folder.create_json(&state_file(state.number), &state).await? {
            return self.discard().await.map(|()| false);
        }
        // This process may have been paused since those checks. A later search for orphans keeps the state's files.
        let (timeline, newest) = (Timeline::list(table).await?, table.snapshots.latest().await?);
        if timeline.state_numbers().pop() != Some(state.number)
            || !timeline.reservations().contains(&self.time.0)
            || self.may_have_lost_files(newest.as_ref())
        {
            return Ok(false);
        }
        if !timeline.has(FIRST_COMMIT_FILE) {
            timeline.folder.write(FIRST_COMMIT_FILE, commit::empty_commit()).await?;
        }
        timeline
            .folder
            .write(&commit_file(&state.instant()), commit::commit_of(&layout, &state, &self.files, &self.replaced)?)
            .await?;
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

/// Marks the view's folders as partitions, unless they have their marker already.
async fn write_markers(table: &TableFolder, files: &FileSet, listed: &[ListedFile], instant: &str) -> Result<()> {
    let marked = HashSet::<_>::from_iter(
        listed.iter().filter(|file| is_partition_marker(file)).map(|file| file.parents.join("/")),
    );
    let mut writes = Vec::new();
    for path in files.folders().filter(|path| !marked.contains(*path)) {
        let (folder, marker) = (folder_at(table, path), commit::partition_marker(path, instant));
        writes.push(async move { folder.write(PARTITION_MARKER, marker).await });
    }
    concurrently(writes).await.map(drop)
}

/// Returns the files that any refresh has written, and that are not in `files`. A commit replaces all of them, even
/// those whose own commit is missing, because a paused process may still write that.
fn replaced_files(listed: &[ListedFile], files: &FileSet) -> FileSet {
    let mut replaced = FileSet::default();
    for file in listed.iter().filter(|file| file_name::has_instant(&file.name)) {
        let folder = file.parents.join("/");
        if !files.contains(&folder, &file.name) {
            replaced.insert(&folder, &file.name);
        }
    }
    replaced
}
