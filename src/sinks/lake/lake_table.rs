//! One table of the lake sink, and what each change from the source does to it.
//!
//! The table's state is split into independent components, and [`LakeTable`] only coordinates them. The table's work at
//! a checkpoint is in [`checkpoint`](super::checkpoint).

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::LakeContext;
use super::commits::CommitQueue;
use super::held::HeldChanges;
use super::hudi::HudiProgress;
use super::options::TableFacts;
use super::ownership::Occupant;
use super::rescales::Rescale;
use super::rescue::RescueTags;
use super::rewrites::{BackgroundRewrite, explain_failure};
use super::schedule::MaintenanceSchedule;
use super::schemas::Schemas;
use super::stored::StoredTable;
use super::uncommitted::{RowSource, UncommittedChanges};
use crate::changelog::{Alteration, ChangeBatch, ColumnOrigin, SizeEstimate, TableId, TableSchema};
use crate::connector::Role;
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::events::InternalEvent;
use crate::table::compact::{Conversion, combine_staged};
use crate::table::maintenance::rescale;
use crate::table::write::FlushInput;
use crate::table::{Layout, ReplacedRetention, Tree};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Each checkpoint commits the table's changes.
    Live,
    /// A copy is running. The copied rows and the logged changes are staged: checkpoints remember their files, but do
    /// not commit them.
    Copying,
    /// The table's files are being [rewritten](super::rewrites) in the background. Checkpoints store the table's
    /// changes, but do not commit them.
    Rewriting,
    /// The source has dropped the table. It stays in the pipeline, empty, until its last tag has expired.
    Dropped,
    /// The table was rolled back. It ignores all changes until it is copied again.
    Detached,
    /// The table leaves the pipeline after the next checkpoint.
    Released,
}

impl Phase {
    /// Returns the committed files that uncommitted changes apply to. Returns `None` during a copy, because a copy
    /// starts from an empty table.
    pub fn base_files(self, stored: &StoredTable) -> Option<&Tree> {
        (self != Self::Copying).then_some(&stored.version.tree)
    }
}

pub struct LakeTable {
    pub lake: Arc<LakeContext>,
    pub phase: Phase,
    pub stored: StoredTable,
    pub schemas: Schemas,
    pub uncommitted: UncommittedChanges,
    /// A schema change and the rows after it, which the table [has not got yet](super::held).
    pub held: Option<HeldChanges>,
    /// Set in the phase `Rewriting`.
    pub background_rewrite: Option<BackgroundRewrite>,
    /// Whether a [partial copy](crate::connector::RowReuse) is running. The phase is then `Live`, because changes apply
    /// to the committed rows. But checkpoints neither commit nor store those changes, and show the phase `Copying`.
    pub has_partial_copy: bool,
    /// Whether the running copy is a [compared](super::compared_copy) one.
    pub compares_copy: bool,
    pub rescale: Rescale,
    pub hudi: HudiProgress,
    pub commits: CommitQueue,
    pub schedule: MaintenanceSchedule,
    /// The names of the tags that keep the table's rows from before the source lost the pipeline's log position.
    pub rescue_tags: RescueTags,
    /// The retention of the tag that will preserve the committed rows when they are next replaced.
    pub tag_retention: ReplacedRetention,
    /// Whether a user has asked for a new copy.
    pub needs_copy: bool,
    /// Whether `needs_copy` is set because a restart has cut short a copy that only the sink knew to be unfinished.
    pub has_lost_its_copy: bool,
    /// Other tables hold a clone of this while they read the table's files. None of those is deleted meanwhile.
    pub file_users: Arc<()>,
    /// Whether a command is about to roll the table back. If so, checkpoints omit the table's snapshot id, so that the
    /// snapshots which the rollback removes are not reported as lost.
    pub may_roll_back: bool,
}

impl LakeTable {
    pub async fn open(lake: &Arc<LakeContext>, id: &TableId) -> Result<Self> {
        let stored = StoredTable::open(lake, id).await?;
        let hudi = HudiProgress::load(&stored).await;
        Ok(Self {
            lake: lake.clone(),
            phase: Phase::Live,
            schemas: Schemas::new(lake, &stored),
            uncommitted: UncommittedChanges::new(lake, &stored.folder, &stored.version.tree),
            held: None,
            background_rewrite: None,
            has_partial_copy: false,
            compares_copy: false,
            rescale: Rescale::default(),
            hudi,
            commits: CommitQueue::default(),
            schedule: MaintenanceSchedule::new(lake, &stored.version),
            rescue_tags: RescueTags::default(),
            tag_retention: ReplacedRetention::default(),
            needs_copy: false,
            has_lost_its_copy: false,
            file_users: Arc::default(),
            may_roll_back: false,
            stored,
        })
    }

    pub fn id(&self) -> &TableId {
        self.stored.id()
    }

    /// Makes the pipeline the owner of a table that the pipeline's last checkpoint does not list. Fails if the pipeline
    /// is not allowed to write the table.
    pub async fn claim(&mut self) -> Result<()> {
        let (id, folder) = (self.stored.id(), &self.stored.folder);
        match self.lake.check_may_claim(&self.stored).await? {
            Occupant::None => {}
            // Someone else has created the table, and it has never had a row. Unless the pipeline may take it over, its
            // columns and its key must be kept.
            Occupant::EmptyTable(_) if self.lake.may_take_over() => {}
            Occupant::EmptyTable(columns) => self.schemas.precreated = Some(columns),
            Occupant::Table => {
                tracing::info!("taking over the table {id}, which another writer has made");
                if self.lake.source_can_copy_again {
                    // A copy will replace the other writer's rows. The source may no longer have those rows, so the tag
                    // that preserves them must never expire.
                    self.tag_retention = ReplacedRetention::Forever;
                }
                folder.consumers.remove_pipeline_consumers().await?;
            }
            Occupant::Files(_) => tracing::warn!(
                "taking over the folder {folder}; the files in it stay, and whoever maintains them may delete those of {id}"
            ),
        }
        Ok(())
    }

    /// The phase that checkpoints store and that readers see.
    pub fn visible_phase(&self) -> Phase {
        if self.has_partial_copy || self.awaits_renamed_rows() { Phase::Copying } else { self.phase }
    }

    pub fn awaits_renamed_rows(&self) -> bool {
        self.background_rewrite.as_ref().is_some_and(|rewrite| rewrite.renamed_file_user.is_some())
    }

    pub fn are_files_in_use(&self) -> bool {
        Arc::strong_count(&self.file_users) > 1
    }

    /// The layout in which uncommitted files are written.
    pub fn rows_layout(&self) -> Result<Arc<Layout>> {
        let layout = self.schemas.layout()?;
        Ok(if self.phase == Phase::Copying { layout.staging().clone() } else { layout })
    }

    /// Returns the files that hold the table's rows with all flushed changes applied. Changes that are still buffered
    /// are not included.
    pub fn flushed_files(&self) -> Tree {
        self.uncommitted.applied_to(self.phase.base_files(&self.stored))
    }

    pub fn push(&mut self, source: RowSource, batch: ChangeBatch) -> Result<()> {
        let layout = self.rows_layout()?;
        self.uncommitted.push(&layout, source, batch)
    }

    /// Turns the pending deletes into deletion vectors, if the table has no key. The buffers must have been flushed.
    pub async fn mask_deleted_rows(&mut self) -> Result<()> {
        match self.schemas.current.as_ref().filter(|layout| !layout.has_key()) {
            Some(layout) => self.uncommitted.mask_deleted_rows(layout, self.phase.base_files(&self.stored)).await,
            None => Ok(()),
        }
    }

    pub fn truncate(&mut self) {
        self.discard_uncommitted_rows();
        self.uncommitted.replaces_committed = true;
        // This flag says that no two source rows have been written under the same key, so a key's stored row can serve
        // as the old row of an update or a delete. That is true of an empty table, unless other members of a consumer
        // group write the table too.
        self.uncommitted.has_distinct_keys = self.lake.role == Role::Alone;
    }

    pub fn drop_table(&mut self) {
        self.revert_to_committed();
        let exists = self.schemas.current.is_some();
        self.uncommitted.replaces_committed = exists;
        self.uncommitted.has_distinct_keys = self.lake.role == Role::Alone;
        self.needs_copy = false;
        self.phase = if exists { Phase::Dropped } else { Phase::Released };
    }

    pub fn release(&mut self) {
        if self.phase == Phase::Copying || self.has_partial_copy {
            self.revert_to_committed();
        }
        self.phase = Phase::Released;
    }

    pub fn detach(&mut self) {
        if self.phase == Phase::Rewriting {
            self.revert_to_committed();
        }
        self.phase = Phase::Detached;
    }

    /// Reverts the table to its last snapshot, and abandons an unfinished copy or rewrite. Returns the table's columns,
    /// or `None` if the table has left the pipeline. A table that the pipeline has never committed leaves the pipeline.
    /// If the pipeline later retries that table, it must [claim](Self::claim) the table again.
    pub async fn roll_back(&mut self) -> Result<Option<TableSchema>> {
        if matches!(self.phase, Phase::Dropped | Phase::Released) {
            return Ok(None);
        }
        self.held = None;
        self.commits = CommitQueue::default();
        self.revert_to_committed();
        let Some(layout) = &self.stored.layout else {
            self.phase = Phase::Released;
            return Ok(None);
        };
        self.phase = match self.phase {
            _ if !self.lake.has_created(layout, &self.stored.version).await? => Phase::Released,
            Phase::Detached => Phase::Detached,
            _ => Phase::Live,
        };
        Ok((self.phase != Phase::Released).then(|| layout.schema.table_schema()))
    }

    /// Discards the uncommitted rows and starts staging a copy. A copy replaces all rows, so it may change anything,
    /// even the key and the number of buckets. The uncommitted schemas are kept, because the next schema takes its
    /// column ids from them.
    pub fn start_copy(&mut self, alteration: &Alteration, size: SizeEstimate) -> Result<()> {
        self.discard_uncommitted_rows();
        self.uncommitted.replaces_committed = false;
        self.needs_copy = false;
        self.has_lost_its_copy = false;
        self.has_partial_copy = false;
        self.compares_copy = false;
        self.phase = Phase::Copying;
        self.schemas.evolve(alteration, self.facts_for_options(Some(size.bytes))).map(drop)
    }

    /// Discards the changes that the log has delivered during the copy of a table without a key. The buffers must have
    /// been flushed.
    pub fn resume_copy(&mut self) -> Result<()> {
        let layout = self.rows_layout()?;
        if self.phase != Phase::Copying || layout.has_key() || !self.uncommitted.vectors.is_empty() {
            return Err(Error::diverged(self.id(), "its interrupted copy cannot be resumed"));
        }
        let logged = std::mem::take(&mut self.uncommitted.logged.files);
        self.uncommitted.obsolete.add_tree(&layout, &logged);
        Ok(())
    }

    /// Prepares the staged files to replace the table's rows at the next checkpoint. The buffers must have been
    /// flushed.
    pub async fn finish_copy(&mut self) -> Result<()> {
        if std::mem::take(&mut self.compares_copy) {
            // The differences have been applied, and only wait for their commit.
            self.has_partial_copy = false;
            return Ok(());
        }
        let layout = self.schemas.layout()?;
        let files = if layout.can_publish_staged_files() {
            let UncommittedChanges { copied, logged, .. } = &mut self.uncommitted;
            combine_staged(&layout, &std::mem::take(&mut copied.files), &std::mem::take(&mut logged.files))?
        } else {
            let conversion = Conversion::between(layout.staging(), &layout);
            Job::spawn(conversion.run(self.flushed_files(), FlushInput::Copy, self.lake.resources.clone())).await?
        };
        // This marks the committed rows as replaced, so that the next commit has only the files of the copy.
        self.truncate();
        self.uncommitted.logged.files = files;
        self.uncommitted.advance_sequence_past(&self.stored.version.tree);
        self.phase = Phase::Live;
        if self.tag_retention != ReplacedRetention::Forever {
            self.tag_retention = ReplacedRetention::AWeekUnlessFrequent;
        }
        Ok(())
    }

    /// Changes the table to the source's new schema, matching old and new columns by name. The buffers must have been
    /// flushed.
    pub async fn evolve(&mut self, schema: Arc<TableSchema>) -> Result<()> {
        let alteration = self.schemas.match_by_name(schema)?;
        self.alter(alteration).await
    }

    /// Applies a schema change of the source to the table. The buffers must have been flushed.
    pub async fn alter(&mut self, alteration: Alteration) -> Result<()> {
        if self.phase != Phase::Copying {
            self.phase = Phase::Live;
        }
        self.schemas.source = Some(alteration.schema.clone());
        match self.change_schema(&alteration).await? {
            Some(conversion) if self.should_rewrite_in_background(&conversion) => {
                self.start_background_rewrite(conversion, Vec::new());
                Ok(())
            }
            Some(conversion) => self.rewrite(conversion).await.map_err(|error| explain_failure(self.id(), error)),
            None => Ok(()),
        }
    }

    /// Returns the layout that the table would have after the alteration, without applying it.
    pub fn layout_after(&mut self, alteration: &Alteration) -> Result<Arc<Layout>> {
        let (current, uncommitted) = (self.schemas.current.clone(), self.schemas.uncommitted.len());
        let layout = self.schemas.evolve(alteration, self.facts_for_options(None)).and_then(|_| self.schemas.layout());
        self.schemas.current = current;
        self.schemas.uncommitted.truncate(uncommitted);
        layout
    }

    /// Applies the options that have changed since the last run, and finishes a rescale that another writer has left
    /// half done. The table must have no uncommitted changes.
    pub async fn apply_options(&mut self) -> Result<()> {
        // There is no configuration if a command, and not the pipeline, has opened the sink.
        if self.lake.config.is_none() {
            return Ok(());
        } else if self.phase == Phase::Copying {
            return self.schemas.apply_options_during_copy();
        }
        let Some(layout) = self.stored.layout.clone().filter(|_| self.phase == Phase::Live) else { return Ok(()) };
        let schema = Arc::new(self.schemas.current.as_ref().unwrap_or(&layout).schema.table_schema());
        if self.stored.version.needs_rescaling(&layout) {
            rescale(&layout, &mut self.stored.version, layout.options.buckets, &self.lake.resources).await?;
        }
        match self.change_schema(&Alteration { origins: ColumnOrigin::by_name(&schema, |_| true), schema }).await? {
            Some(conversion) => self.rewrite(conversion).await.map_err(|error| explain_failure(self.id(), error)),
            None => Ok(()),
        }
    }

    /// Switches the table to its next schema. If readers would misread the existing files under that schema, returns
    /// the conversion with which the caller must rewrite them.
    async fn change_schema(&mut self, alteration: &Alteration) -> Result<Option<Conversion>> {
        self.mask_deleted_rows().await?;
        let from = self.rows_layout().ok();
        let origins = self.schemas.evolve(alteration, self.facts_for_options(None))?;
        let conversion = from.zip(self.rows_layout().ok()).map(|(from, to)| Conversion { from, to, origins });
        Ok(conversion.filter(Conversion::is_needed))
    }

    /// Whether to rewrite the table's files in the background, so that the other tables do not wait. The table commits
    /// nothing during such a rewrite, so readers see it at an older source position than the other tables. To avoid
    /// that, a small table is rewritten at once.
    fn should_rewrite_in_background(&self, conversion: &Conversion) -> bool {
        // Changes that arrive during the rewrite are checkpointed first, and applied after the rewrite. If one of them
        // then fails, a restart would fail on it again, so only a new copy can repair the table.
        let can_be_repaired = self.lake.source_can_copy_again && self.lake.config.is_some();
        // A checkpoint must store the rewrite's input, so that the rewrite can start over after a restart. It cannot
        // store uncommitted deletion vectors, because they refer to the last snapshot's files, which a command may
        // compact during the rewrite.
        let can_be_checkpointed = self.uncommitted.vectors.is_empty()
            && self.commits.is_empty()
            && !self.has_partial_copy
            && conversion.from.schema.id != conversion.to.schema.id;
        let bytes: u64 = self.flushed_files().files().map(|file| file.size).sum();
        let is_published = self.phase == Phase::Live && self.stored.version.id().is_some();
        can_be_repaired && can_be_checkpointed && is_published && bytes >= conversion.to.options.background_rewrite_size
    }

    /// Starts or resumes a rewrite of the flushed files. `deferred` names the files of the changes deferred so far.
    pub fn start_background_rewrite(&mut self, conversion: Conversion, deferred: Vec<String>) {
        if self.lake.config.is_some() {
            InternalEvent::RewriteStarted { table: self.id().to_string() }.emit();
        }
        // A new epoch makes the sink discard the result of any compaction that is running. If that compaction were
        // committed, snapshot expiry could delete the files that the rewrite is reading.
        self.uncommitted.epoch = self.lake.env.uuid();
        self.background_rewrite =
            Some(BackgroundRewrite::start(&self.lake, conversion, self.flushed_files(), deferred));
        self.phase = Phase::Rewriting;
    }

    /// Prepares the rewritten `files` to replace the table's rows at the next checkpoint.
    pub fn replace_with_rewritten(&mut self, files: Tree) {
        self.discard_uncommitted_rows();
        self.uncommitted.replaces_committed = true;
        self.uncommitted.logged.files = files;
        self.uncommitted.advance_sequence_past(&self.stored.version.tree);
        if self.phase == Phase::Rewriting {
            self.phase = Phase::Live;
        }
    }

    /// Rewrites all of the table's rows. The buffers must have been flushed.
    pub async fn rewrite(&mut self, conversion: Conversion) -> Result<()> {
        if self.compares_copy && self.phase == Phase::Copying {
            return Err(Error::diverged(self.id(), "its columns changed while it was compared with its source"));
        }
        let (files, resources) = (self.flushed_files(), self.lake.resources.clone());
        if !files.is_empty() {
            InternalEvent::RewriteStarted { table: self.id().to_string() }.emit();
        }
        if self.phase == Phase::Copying {
            let (copied, logged) = (self.uncommitted.copied.files.clone(), self.uncommitted.logged.files.clone());
            let converted = Job::spawn(conversion.run_staged(copied, logged, resources)).await?;
            self.discard_uncommitted_rows();
            [self.uncommitted.copied.files, self.uncommitted.logged.files] = converted;
            self.uncommitted.advance_sequence_past(&self.stored.version.tree);
        } else {
            let converted = Job::spawn(conversion.run(files, FlushInput::Rewrite, resources)).await?;
            self.replace_with_rewritten(converted);
        }
        Ok(())
    }

    /// Returns the facts from which the table options of the next schema are chosen. `copied_bytes` is the estimated
    /// size of the copy that is starting, if there is one.
    fn facts_for_options(&self, copied_bytes: Option<u64>) -> TableFacts {
        let flushed_bytes = self.flushed_files().files().map(|file| file.size).sum();
        TableFacts { is_stored: self.stored.layout.is_some(), copied_bytes, flushed_bytes }
    }

    fn revert_to_committed(&mut self) {
        self.has_partial_copy = false;
        self.compares_copy = false;
        self.discard_uncommitted_rows();
        self.uncommitted.replaces_committed = false;
        self.schemas.revert_to(self.commits.base(&self.stored).map(|(layout, _)| layout.clone()));
    }

    pub fn discard_uncommitted_rows(&mut self) {
        if let Some(rewrite) = self.background_rewrite.take() {
            self.uncommitted.obsolete.add_indexes(&self.stored.folder, rewrite.deferred.files);
        }
        self.uncommitted.discard(self.schemas.current.as_ref());
    }
}
