//! One table between two checkpoints: what is committed, and what has happened to it since.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Lake;
use super::checkpoint::Pending;
use super::chores::Schedule;
use super::superseded::Superseded;
use crate::changelog::{Alteration, Cascade, ChangeBatch, SizeEstimate, TableId, TableSchema};
use crate::connector::Role;
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::table::compact::{Conversion, adopt};
use crate::table::format::{DataFile, ManifestFile, Schema, Sequence, SnapshotId, Vectors};
use crate::table::views::Publisher;
use crate::table::write::{Buffer, Input, add_old_images};
use crate::table::{Garbage, Keep, Layout, TableFolder, Tree, Version};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Live,
    /// Both lanes are staged: checkpoints remember their files, but do not commit them.
    Copying,
    Dropped,
    /// Rolled back, so that no change applies to it until it is copied again.
    Detached,
    /// Leaves the pipeline after the next checkpoint.
    Released,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    Logged,
    Copied,
}

/// Rows that no snapshot holds.
#[derive(Default)]
pub struct Uncommitted {
    pub buffer: Buffer,
    pub files: Tree,
    pub changelog: Vec<Arc<DataFile>>,
    /// The manifest that a checkpoint wrote for a staged lane, and the files that it lists.
    pub saved: Option<(ManifestFile, Tree)>,
}

pub struct LakeTable {
    pub lake: Arc<Lake>,
    pub folder: TableFolder,
    pub phase: Phase,
    /// The newest stored schema.
    pub committed: Option<Arc<Layout>>,
    pub version: Version,
    /// The schema that new rows have.
    pub writing: Option<Arc<Layout>>,
    /// The columns of the batches that come, if the source has told them in this run.
    pub source: Option<Arc<TableSchema>>,
    pub new_schemas: Vec<Schema>,
    /// Whether the committed rows are void.
    pub replaces: bool,
    /// What becomes of the committed rows when they are next replaced.
    pub keep: Keep,
    /// The tags that hold its rows from before a lost position. See [`super::rescue`].
    pub rescue_tags: BTreeSet<String>,
    /// Whether someone else has made it ahead, and its first commit must leave them their columns and key.
    pub keeps_given_columns: bool,
    pub superseded: Superseded,
    /// Whether each key is known to stand for one row of the source, so that a stored row is that row's old image.
    pub has_distinct_keys: bool,
    pub logged: Uncommitted,
    pub copied: Uncommitted,
    /// Deletion vectors that no snapshot has, for committed files and for those of `logged`.
    pub vectors: Vectors,
    /// Cascades that the copied rows have yet to undergo, and how many causes they have.
    pub owed_cascades: Vec<Cascade>,
    owed_causes: usize,
    pub pending: Option<Pending>,
    /// Renewed whenever uncommitted files are voided, so that results of jobs from before are told apart.
    pub epoch: uuid::Uuid,
    /// The last checkpoint may name these, so they are deleted only after the next one.
    pub obsolete: Garbage,
    pub held: Option<SnapshotId>,
    /// `None` once a dropped table's views are gone.
    pub publisher: Option<Publisher>,
    pub may_need_compaction: bool,
    pub may_need_settling: bool,
    pub schedule: Schedule,
    /// Whether someone has asked for a new copy.
    pub awaits_copy: bool,
    /// Whether snapshots are about to be taken away on purpose.
    pub may_rewind: bool,
    warnings: HashSet<String>,
    next_sequence: Sequence,
}

impl LakeTable {
    pub async fn open(lake: &Arc<Lake>, id: &TableId) -> Result<Self> {
        let folder = lake.folder(id).await?;
        let committed = Layout::latest(&folder).await?;
        if let Some(layout) = &committed {
            lake.check_writable(layout).await?;
        }
        let version = Version::latest(&folder).await?;
        let mut table = Self {
            lake: lake.clone(),
            folder,
            phase: Phase::Live,
            writing: committed.clone(),
            committed,
            source: None,
            schedule: Schedule::after(version.snapshot.as_ref().map_or(lake.env.now(), |it| it.time_millis)),
            has_distinct_keys: lake.role == Role::Alone && version.tree.is_empty(),
            version,
            new_schemas: Vec::new(),
            replaces: false,
            keep: Keep::default(),
            rescue_tags: BTreeSet::new(),
            keeps_given_columns: false,
            superseded: Superseded::default(),
            logged: Uncommitted::default(),
            copied: Uncommitted::default(),
            vectors: Vectors::new(),
            owed_cascades: Vec::new(),
            owed_causes: 0,
            pending: None,
            epoch: lake.env.uuid(),
            obsolete: Garbage::default(),
            held: None,
            publisher: Some(Publisher::default()),
            may_need_compaction: true,
            may_need_settling: true,
            awaits_copy: false,
            may_rewind: false,
            warnings: HashSet::new(),
            next_sequence: Sequence::FIRST_LOGGED,
        };
        table.number_above_stored_rows();
        Ok(table)
    }

    pub fn number_above_stored_rows(&mut self) {
        let highest = self.version.tree.files().chain(self.logged.files.files()).map(|file| file.max_sequence.0).max();
        self.next_sequence = self.next_sequence.max(Sequence(highest.unwrap_or(0) + 1));
    }

    pub fn layout(&self) -> Result<Arc<Layout>> {
        self.writing.clone().ok_or_else(|| Error::internal(format!("{} got rows before its schema", self.folder.id)))
    }

    /// The layout of the uncommitted files.
    pub fn rows_layout(&self) -> Result<Arc<Layout>> {
        let layout = self.layout()?;
        Ok(if self.phase == Phase::Copying { layout.staging().clone() } else { layout })
    }

    pub fn warn_once(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            tracing::warn!("{}: {warning}", self.folder.id);
            self.warnings.insert(warning);
        }
    }

    pub fn lane(&mut self, lane: Lane) -> &mut Uncommitted {
        match lane {
            Lane::Logged => &mut self.logged,
            Lane::Copied => &mut self.copied,
        }
    }

    /// The files of all changes so far that are not in a buffer.
    pub fn flushed(&self) -> Tree {
        let mut tree =
            if self.replaces || self.phase == Phase::Copying { Tree::default() } else { self.version.tree.clone() };
        tree.join(&self.logged.files);
        tree.join(&self.copied.files);
        tree.mask(&self.vectors);
        tree
    }

    pub fn push(&mut self, lane: Lane, batch: ChangeBatch) -> Result<()> {
        let batch = add_old_images(&*self.rows_layout()?, batch)?;
        let mut start = Sequence::COPIED;
        if lane == Lane::Logged {
            start = self.next_sequence;
            self.next_sequence.0 += batch.rows() as i64;
        }
        self.lane(lane).buffer.push(batch, start);
        Ok(())
    }

    /// In the lane of the copy, such rows rank above the copied ones.
    pub fn push_derived(&mut self, lane: Lane, batch: ChangeBatch) -> Result<()> {
        if lane == Lane::Logged {
            return self.push(lane, batch);
        }
        let highest = self.copied.files.files().map(|file| file.max_sequence.0).max().unwrap_or(0);
        let start = Sequence(highest + 1 + self.copied.buffer.rows() as i64);
        self.copied.buffer.push(batch, start);
        Ok(())
    }

    pub fn owe(&mut self, cascade: Cascade, most_causes: usize) -> Result<()> {
        self.owed_causes += cascade.causes.len();
        self.owed_cascades.push(cascade);
        match self.owed_causes > most_causes {
            true => Err(Error::diverged(&self.folder.id, "more cascades came during its copy than fit in memory")),
            false => Ok(()),
        }
    }

    pub fn truncate(&mut self) {
        self.void_uncommitted_rows();
        (self.replaces, self.has_distinct_keys) = (true, self.lake.role == Role::Alone);
    }

    pub fn drop_table(&mut self) {
        self.return_to_committed();
        (self.replaces, self.awaits_copy) = (self.writing.is_some(), false);
        self.has_distinct_keys = self.lake.role == Role::Alone;
        self.phase = if self.replaces { Phase::Dropped } else { Phase::Released };
    }

    pub fn release(&mut self) {
        if self.phase == Phase::Copying {
            self.return_to_committed();
        }
        self.phase = Phase::Released;
    }

    /// Schemas that are not committed yet stay, since the columns' identities lead through them.
    pub fn start_copy(&mut self, alteration: &Alteration, size: SizeEstimate) -> Result<()> {
        self.void_uncommitted_rows();
        (self.phase, self.replaces, self.awaits_copy) = (Phase::Copying, false, false);
        self.choose_schema_for_copy(alteration, size)
    }

    /// Both buffers must have been flushed.
    pub async fn finish_copy(&mut self) -> Result<()> {
        let layout = self.layout()?;
        let files = if layout.adopts_copies() {
            adopt(&layout, &std::mem::take(&mut self.copied.files), &std::mem::take(&mut self.logged.files))?
        } else {
            Job::spawn(Conversion::between(layout.staging(), &layout).run(
                self.flushed(),
                Input::Copy,
                self.lake.resources.clone(),
            ))
            .await?
        };
        self.truncate();
        (self.logged.files, self.phase) = (files, Phase::Live);
        if self.keep != Keep::Forever {
            self.keep = Keep::AWeekUnlessFrequent;
        }
        self.number_above_stored_rows();
        Ok(())
    }

    fn return_to_committed(&mut self) {
        self.void_uncommitted_rows();
        self.replaces = false;
        self.new_schemas.clear();
        self.writing = self.last_contents().map(|(layout, _)| layout.clone());
    }

    pub fn void_uncommitted_rows(&mut self) {
        self.epoch = self.lake.env.uuid();
        self.obsolete
            .add_indexes(&self.folder, std::mem::take(&mut self.vectors).into_values().map(|vector| vector.file));
        (self.owed_cascades, self.owed_causes) = (Vec::new(), 0);
        for lane in [Lane::Logged, Lane::Copied] {
            let void = std::mem::take(self.lane(lane));
            if let Some(layout) = &self.writing {
                self.obsolete.add_tree(layout, &void.files);
                self.obsolete.add_data(layout, &void.changelog);
            }
            self.obsolete.add_manifests(&self.folder, void.saved.map(|(manifest, _)| manifest.name));
        }
    }
}
