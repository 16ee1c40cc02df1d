//! Plans the commits, called steps, that take a view from its current snapshot to a newer one.
//!
//! Streaming readers of Iceberg and Delta read the files of a commit that only appends, and skip a commit that only
//! compacts. So inserted rows and compactions must never share a view's commit, although they do share a Paimon
//! snapshot. In a table with a key, the compaction that makes new rows visible also merges them with old rows.
//!
//! A *view* is Iceberg or Delta metadata that lists the files of a Paimon table.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::inserted_rows::{self, BucketChange};
use super::state::{FilesByName, Provenance, ViewState};
use super::{compatibility, is_compacted_by_group};
use crate::error::Result;
use crate::table::commit::is_checkpoint;
use crate::table::format::{Bucket, CommitKind, DataFile, Snapshot};
use crate::table::{COMMIT_USER_PREFIX, MergeEngine, Tree, Version};

/// What a commit does to the rows of a view.
#[derive(Clone, Copy, PartialEq)]
pub enum CommitEffect {
    Append,
    /// Appends the rows that were inserted together with the updates and deletes of the next step. The table was never
    /// in this state, so such a step needs [`Visibility::Together`].
    PartialAppend,
    /// Moves rows to other files without changing them.
    Compaction,
    /// Updates or deletes rows, or replaces all rows.
    Change,
}

/// When the steps of one publication become visible to the readers of a format.
#[derive(Clone, Copy, PartialEq)]
pub enum Visibility {
    /// Each step becomes visible as soon as it is written, so each must show a state that the table really had.
    OneByOne,
    /// All steps become visible at the same time, which allows a [`PartialAppend`](CommitEffect::PartialAppend).
    Together,
}

pub struct PublishStep<'a> {
    pub state: ViewState<'a>,
    pub effect: CommitEffect,
}

/// The snapshot that is to be published.
pub struct PublishTarget<'a> {
    pub state: ViewState<'a>,
    pub version: &'a Version,
    /// The version that was published before. It saves reading that snapshot again.
    pub previous: Option<&'a Version>,
}

/// Generates the steps lazily, because a view can be thousands of snapshots behind.
pub struct PublishSteps<'a> {
    target: &'a PublishTarget<'a>,
    visibility: Visibility,
    /// The snapshots that are still to be visited. The target's is the last.
    remaining: VecDeque<Snapshot>,
    ready: VecDeque<PublishStep<'a>>,
    /// The files of the snapshot that was visited last.
    tree: Tree,
    /// What the view shows after the steps that were made so far.
    listed_files: FilesByName,
    /// The files with changes that `listed_files` lacks.
    unlisted_files: FilesByName,
    /// The newest snapshot that has all files of `listed_files`. Expiry keeps the files of `unlisted_files` at least as
    /// long as this snapshot.
    base: Provenance,
    /// Whether the snapshots since the last step have only added files.
    has_only_appended: bool,
    /// Whether a snapshot since the last step has replaced the table's rows.
    is_overwritten: bool,
}

impl<'a> PublishTarget<'a> {
    /// The single step for a view that starts afresh.
    pub fn single_step(&'a self, visibility: Visibility) -> PublishSteps<'a> {
        let mut steps = self.empty_steps(visibility);
        steps.step_to_target();
        steps
    }

    /// The steps for a view that is at the snapshot `start`. `is_listed` says, by their names, which files of that
    /// snapshot the view lists.
    pub async fn steps_from(
        &'a self,
        start: Snapshot,
        visibility: Visibility,
        is_listed: impl Fn(&str) -> bool,
    ) -> Result<PublishSteps<'a>> {
        let (layout, mut steps) = (self.state.layout, self.empty_steps(visibility));
        steps.base = Provenance::for_snapshot(layout, &start);
        let is_start = |snapshot: &Snapshot| snapshot.delta_manifest_list == start.delta_manifest_list;
        steps.tree = match self.previous.filter(|previous| previous.snapshot.iter().any(is_start)) {
            Some(previous) => previous.tree.clone(),
            None => Version::load(&layout.folder, start.clone()).await?.tree,
        };
        (steps.listed_files, steps.unlisted_files) =
            by_name(steps.tree.files()).into_iter().partition(|(name, _)| is_listed(name));

        let mut next = start.id.next();
        if next > self.state.provenance.snapshot || only_appends(&steps.listed_files, &self.state.files) {
            steps.step_to_target();
            return Ok(steps);
        }
        while next < self.state.provenance.snapshot {
            steps.remaining.push_back(layout.folder.snapshots.get_existing(next).await?);
            next = next.next();
        }
        steps.remaining.extend(self.version.snapshot.clone());
        Ok(steps)
    }

    fn empty_steps(&'a self, visibility: Visibility) -> PublishSteps<'a> {
        PublishSteps {
            target: self,
            visibility,
            remaining: VecDeque::new(),
            ready: VecDeque::new(),
            tree: Tree::default(),
            listed_files: FilesByName::new(),
            unlisted_files: FilesByName::new(),
            base: self.state.provenance.clone(),
            has_only_appended: true,
            is_overwritten: false,
        }
    }
}

impl<'a> PublishSteps<'a> {
    /// What the view shows before the first step, if none has been taken yet.
    pub fn listed_files(&self) -> &FilesByName {
        &self.listed_files
    }

    pub async fn next(&mut self) -> Result<Option<PublishStep<'a>>> {
        while self.ready.is_empty()
            && let Some(snapshot) = self.remaining.pop_front()
        {
            self.visit(snapshot).await?;
        }
        Ok(self.ready.pop_front())
    }

    fn step_to_target(&mut self) {
        let state = self.target.state.clone();
        let effect =
            if only_appends(&self.listed_files, &state.files) { CommitEffect::Append } else { CommitEffect::Change };
        self.ready.push_back(PublishStep { state, effect });
    }

    /// Moves on to the next snapshot, and makes the steps that lead to it.
    async fn visit(&mut self, snapshot: Snapshot) -> Result<()> {
        let (layout, is_target) = (self.target.state.layout, self.remaining.is_empty());
        let is_append = snapshot.commit_kind == CommitKind::Append;
        let (before, is_skipped) = (by_name(self.tree.files()), self.may_skip(&snapshot));
        if is_target {
            self.tree = self.target.version.tree.clone();
        } else if is_skipped || (is_append && layout.has_key() && !self.skips_snapshots()) {
            self.tree.apply(layout.folder.manifests.delta_entries(&snapshot).await?);
        } else {
            self.tree = Version::load(&layout.folder, snapshot.clone()).await?.tree;
        }
        self.has_only_appended &= is_append;
        self.is_overwritten |= snapshot.commit_kind == CommitKind::Overwrite && !self.is_rescale(&snapshot);
        if self.has_only_appended {
            self.base = Provenance::for_snapshot(layout, &snapshot);
        }
        if is_append {
            self.unlisted_files.extend(by_name(self.tree.files().filter(|file| !before.contains_key(&file.name))));
        }

        if is_skipped {
            return Ok(());
        }
        let Some(state) = self.publishable_state(&snapshot) else { return Ok(()) };
        let (provenance, files) = (state.provenance.clone(), state.files.clone());
        if !only_appends(&self.listed_files, &files) {
            self.split_off_inserts(state, snapshot.commit_kind).await?;
        } else if is_target || files.len() > self.listed_files.len() {
            self.ready.push_back(PublishStep { state, effect: CommitEffect::Append });
        }
        self.unlisted_files = by_name(self.tree.files().filter(|file| !files.contains_key(&file.name)));
        (self.listed_files, self.base) = (files, provenance);
        (self.has_only_appended, self.is_overwritten) = (true, false);
        Ok(())
    }

    /// Whether snapshots before the target may go without steps of their own. Each member of a group commits its own
    /// compactions, and a view with steps for all of them would fall behind a large group. Steps that become visible one
    /// by one are never combined, because an interrupted publication has to resume from a snapshot that has their files.
    fn skips_snapshots(&self) -> bool {
        self.visibility == Visibility::Together && is_compacted_by_group(self.target.state.layout)
    }

    /// Whether the snapshot's changes are left to a later step. Its deletion vectors are then not loaded.
    fn may_skip(&self, snapshot: &Snapshot) -> bool {
        let is_ordinary = |snapshot: &Snapshot| snapshot.commit_kind != CommitKind::Overwrite;
        self.skips_snapshots() && is_ordinary(snapshot) && self.remaining.front().is_some_and(is_ordinary)
    }

    /// Whether an overwrite has only moved rows that the view shows into other files.
    fn is_rescale(&self, overwrite: &Snapshot) -> bool {
        let is_maintenance = overwrite.commit_user.starts_with(COMMIT_USER_PREFIX) && !is_checkpoint(overwrite);
        is_maintenance
            && self.unlisted_files.is_empty()
            && live_rows(self.tree.files()) == live_rows(self.listed_files.values())
    }

    /// What the view shows of `snapshot`, or `None` if the view has to skip it. For example, the files from before an
    /// overwrite may have another key or other partitions than the table has now.
    fn publishable_state(&self, snapshot: &Snapshot) -> Option<ViewState<'a>> {
        let layout = self.target.state.layout;
        let mut later = self.remaining.iter();
        if later.any(|later| later.commit_kind == CommitKind::Overwrite && later.schema_id != snapshot.schema_id) {
            return None;
        }
        ViewState::for_tree(layout, snapshot, &self.tree)
            .filter(|state| compatibility::unpublishable_reason(layout, state.files.values()).is_none())
    }

    /// Generates the steps to a snapshot in which files were removed or have lost rows. The inserted rows get the first
    /// step, and the remaining changes get the second.
    async fn split_off_inserts(&mut self, state: ViewState<'a>, kind: CommitKind) -> Result<()> {
        if self.is_overwritten || kind == CommitKind::Overwrite {
            let effect = if self.is_overwritten { CommitEffect::Change } else { CommitEffect::Compaction };
            self.ready.push_back(PublishStep { state, effect });
            return Ok(());
        }
        let layout = state.layout;
        let keeps_first_rows = layout.engine.kind == MergeEngine::FirstRow;
        // `appended` collects the files of the first step. `keeps_rows` says whether the second step changes no row.
        let (mut appended, mut keeps_rows) = (Vec::new(), true);
        for (bucket, change) in self.changes_by_bucket(&state) {
            let gained = rows_gained(&state, &change);
            let merged_rows = change.merged_files.iter().map(|file| file.rows).sum::<i64>();
            // An update or a delete adds no row. So if the bucket has gained one row for every change, all changes were
            // inserts. In a table without a key, a file only ever holds inserts.
            let are_all_inserts = gained == merged_rows
                && compatibility::unpublishable_reason(layout, change.merged_files.iter()).is_none();
            if are_all_inserts || !layout.has_key() || change.merged_files.is_empty() {
                keeps_rows &= are_all_inserts;
                appended.extend(change.merged_files.iter().map(|file| without_vector(file)));
                continue;
            }
            let removes_rows = layout.options.record_lifetime.is_some()
                || change.merged_files.iter().any(|file| file.delete_rows != Some(0));
            // A bucket that has gained no rows can still have inserts, if it has also lost rows.
            let may_have_inserts = gained > 0 || removes_rows;
            // The inserted rows are copied to files of their own only if their step can be published. That needs steps
            // that become visible together, or the engine `first-row`, which never updates a row.
            let is_wanted = self.visibility == Visibility::Together || keeps_first_rows;
            let copies = match may_have_inserts && is_wanted {
                true => inserted_rows::copy_inserted_rows(layout, self.base.snapshot, &bucket, &change).await?,
                false => Vec::new(),
            };
            keeps_rows &= keeps_first_rows && gained == live_rows(&copies);
            appended.extend(copies);
        }

        if !appended.is_empty() && (keeps_rows || self.visibility == Visibility::Together) {
            let mut files = self.listed_files.clone();
            files.extend(by_name(appended.iter()));
            let with_inserts = ViewState { layout, provenance: self.base.clone(), files };
            let effect = if keeps_rows { CommitEffect::Append } else { CommitEffect::PartialAppend };
            self.ready.push_back(PublishStep { state: with_inserts, effect });
        }
        self.ready.push_back(PublishStep {
            state,
            effect: if keeps_rows { CommitEffect::Compaction } else { CommitEffect::Change },
        });
        Ok(())
    }

    /// The change in each bucket in which `state` has other files or rows than the view.
    fn changes_by_bucket(&self, state: &ViewState) -> BTreeMap<Bucket, BucketChange> {
        let mut changes = BTreeMap::<Bucket, BucketChange>::new();
        for file in self.listed_files.values().filter(|file| !is_unchanged_in(file, &state.files)) {
            changes.entry(file.bucket.clone()).or_default().old_files.push(file.clone());
        }
        for file in state.files.values().filter(|file| !self.listed_files.contains_key(&file.name)) {
            changes.entry(file.bucket.clone()).or_default().new_files.push(file.clone());
        }
        for file in self.unlisted_files.values() {
            let is_live = self.tree.bucket(&file.bucket).iter().any(|live| live.name == file.name);
            let awaits_compaction = is_live && !state.files.contains_key(&file.name);
            if let Some(change) = changes.get_mut(&file.bucket).filter(|_| !awaits_compaction) {
                change.merged_files.push(file.clone());
            }
        }
        changes
    }
}

/// How many more rows the bucket has in `state` than before the change.
fn rows_gained(state: &ViewState, change: &BucketChange) -> i64 {
    let staying = change.old_files.iter().filter_map(|file| state.files.get(&file.name));
    live_rows(staying.chain(&change.new_files)) - live_rows(&change.old_files)
}

fn by_name<'f>(files: impl Iterator<Item = &'f Arc<DataFile>>) -> FilesByName {
    files.map(|file| (file.name.clone(), file.clone())).collect()
}

fn live_rows<'f>(files: impl IntoIterator<Item = &'f Arc<DataFile>>) -> i64 {
    files.into_iter().map(|file| file.live_rows()).sum()
}

fn without_vector(file: &DataFile) -> Arc<DataFile> {
    Arc::new(DataFile { deletion_vector: None, ..file.clone() })
}

fn is_unchanged_in(file: &DataFile, files: &FilesByName) -> bool {
    files.get(&file.name).is_some_and(|other| other.has_same_masked_rows(file))
}

/// Whether `after` has every file of `before` as it was, and beyond those only files of which no row is deleted.
fn only_appends(before: &FilesByName, after: &FilesByName) -> bool {
    before.values().all(|file| is_unchanged_in(file, after))
        && after.values().all(|file| file.deletion_vector.is_none() || before.contains_key(&file.name))
}
