//! Runs a compaction. Nothing here commits, so any result may be discarded.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::RecordBatch;

use super::changelog::{Transition, changelog_batch};
use super::record_expiry::RecordExpiry;
use super::{Compaction, CompactionResult, Materialization};
use crate::changelog::RowKind;
use crate::error::Result;
use crate::table::engine::{MergeExtent, Merger, RowIndex, gather};
use crate::table::format::{DataFile, DeletionMasks, Level, ManifestEntry};
use crate::table::read::{
    FileReader, Merge, MergeStep, Projection, Pruning, Section, WantedKeys, drop_superseded_versions, row_kinds,
    sections,
};
use crate::table::write::{RunWriter, concatenate, may_concatenate};
use crate::table::{ChangelogProducer, Layout, MergeEngine};
use crate::units::MIB;

/// A file of at least this size that overlaps no other is moved to its new level instead of being rewritten.
const MIN_MOVABLE_FILE_BYTES: u64 = 4 * MIB as u64;
/// Smaller files that overlap no other are concatenated, if they have on average this fraction of the size of a movable
/// file. With even smaller files the result would have tiny row groups, which are slow to read.
const CONCATENATED_SIZE_DIVISOR: u64 = 8;

pub(super) fn at_level(file: &DataFile, level: Level) -> Arc<DataFile> {
    Arc::new(DataFile { level, ..file.clone() })
}

struct Rewrite {
    layout: Arc<Layout>,
    projection: Arc<Projection>,
    /// Whether rows from level 0 are merged with their stored versions, which are looked up in the older files.
    uses_lookup: bool,
    writes_changelog: bool,
    /// Rows on the levels with a lower number than this have not appeared in the changelog yet.
    first_old_level: Level,
    extent: MergeExtent,
    drops_deletes: bool,
    record_expiry: Option<RecordExpiry>,
    masks: DeletionMasks,
}

/// One section of a compaction's input.
struct InputSection {
    section: Section,
    /// The older files in which the section's keys are looked up.
    lookup_files: Vec<Arc<DataFile>>,
    /// The section's only file, if its rows reach the output level unchanged, and are not needed for anything else.
    unchanged_file: Option<Arc<DataFile>>,
}

/// The output of one step of the merge: the rows, their [residuals](crate::table::engine), and their changelog.
type StepOutput = [Option<RecordBatch>; 3];

impl Compaction {
    pub async fn run(self, layout: Arc<Layout>, row_group_bytes: usize) -> Result<CompactionResult> {
        self.run_for(layout, row_group_bytes, None).await
    }

    /// Runs the compaction. If it is part of a materialization, that names the new files, and says which may be moved.
    pub(super) async fn run_for(
        self,
        layout: Arc<Layout>,
        row_group_bytes: usize,
        materialization: Option<&Materialization>,
    ) -> Result<CompactionResult> {
        let mut rewrite = Rewrite::new(&self, &layout);
        let writer = |level| RunWriter::new(&layout, self.bucket.clone(), level, row_group_bytes);
        // A residual holds retractions of values in older files. It has the same key as its merged row, and a level
        // above 0 holds each key only once, so the residuals go to the next level.
        let residual_level = Level(self.output_level.0 + i32::from(self.output_level > Level::ZERO));
        let instant = materialization.map(|materialization| materialization.instant.as_str());
        let mut writers = [
            writer(self.output_level).with_instant(instant.map(String::from)),
            writer(residual_level),
            writer(Level::ZERO).for_changelog(),
        ];
        let mut result = CompactionResult::default();
        let inputs = sections(&layout, &self.inputs)?.into_iter().map(|section| rewrite.examine(&self, section));
        let mut inputs = inputs.collect::<Result<VecDeque<_>>>()?;
        loop {
            let small_files = files_to_concatenate(&layout, &inputs);
            if let Some((joined, count)) = concatenate(&layout, &small_files, self.output_level, instant).await? {
                // The files of a level must not overlap, so no new file may span the keys of the joined one.
                writers[0].end_file().await?;
                result.entries.extend(small_files.into_iter().take(count).map(ManifestEntry::Delete));
                result.entries.push(ManifestEntry::Add(Arc::new(joined)));
                inputs.drain(..count);
                continue;
            }
            let Some(InputSection { section, lookup_files, unchanged_file }) = inputs.pop_front() else { break };
            if let Some(file) = unchanged_file.as_ref().filter(|file| file.size >= min_movable_size(&layout))
                && materialization.is_none_or(|materialization| materialization.reusable.contains(&file.name))
            {
                writers[0].end_file().await?;
                if file.level != self.output_level {
                    result.entries.extend([
                        ManifestEntry::Delete(file.clone()),
                        ManifestEntry::Add(at_level(file, self.output_level)),
                    ]);
                }
                continue;
            }
            result.entries.extend(section.files().cloned().map(ManifestEntry::Delete));
            let mut merge = rewrite.start_merge(section, lookup_files).await?;
            while let Some(step) = merge.next_step().await? {
                for (writer, batch) in writers.iter_mut().zip(rewrite.merge_step(&step)?) {
                    if let Some(batch) = batch {
                        writer.write(&batch).await?;
                    }
                }
            }
        }
        let [rows, residuals, changelog] = writers;
        result
            .entries
            .extend(rows.finish().await?.into_iter().chain(residuals.finish().await?).map(ManifestEntry::Add));
        result.changelog = changelog.finish().await?;
        if !rewrite.masks.is_empty() {
            for file in &self.older_files {
                if let Some(mask) = rewrite.masks.get_mut(&file.name) {
                    *mask |= layout.folder.indexes.read_mask(file).await?;
                }
            }
            result.vectors = layout
                .folder
                .indexes
                .write_vectors(rewrite.masks, self.older_files.iter(), layout.options.uses_64_bit_vectors)
                .await?;
            result.masked_files = self.older_files;
        }
        Ok(result)
    }
}

impl Rewrite {
    fn new(compaction: &Compaction, layout: &Arc<Layout>) -> Self {
        let options = &layout.options;
        let uses_lookup = options.needs_lookup() && compaction.output_level > Level::ZERO;
        let writes_changelog = match options.changelog_producer {
            ChangelogProducer::Lookup => uses_lookup,
            ChangelogProducer::FullCompaction => compaction.includes_oldest,
            ChangelogProducer::None | ChangelogProducer::Input => false,
        };
        Self {
            layout: layout.clone(),
            projection: Projection::all_columns(layout),
            uses_lookup,
            writes_changelog: writes_changelog && compaction.writes_changelog,
            first_old_level: if options.needs_lookup() { Level(1) } else { compaction.output_level },
            extent: if compaction.includes_oldest || uses_lookup {
                MergeExtent::AllVersions
            } else {
                MergeExtent::NewerVersions
            },
            drops_deletes: compaction.includes_oldest || (uses_lookup && options.deletion_vectors),
            record_expiry: RecordExpiry::for_layout(layout),
            masks: DeletionMasks::new(),
        }
    }

    fn examine(&self, compaction: &Compaction, section: Section) -> Result<InputSection> {
        let has_new_rows = section.files().any(|file| file.level < self.first_old_level);
        let lookup_files = if self.uses_lookup && has_new_rows {
            overlapping_files(&self.layout, &section, &compaction.older_files)?
        } else {
            Vec::new()
        };
        let needs_rows = !lookup_files.is_empty() || (self.writes_changelog && has_new_rows);
        let may_keep = section.files().count() == 1 && !needs_rows && compaction.output_level > Level::ZERO;
        let unchanged_file = section.files().next().filter(|file| may_keep && self.keeps_all_of(file)).cloned();
        Ok(InputSection { section, lookup_files, unchanged_file })
    }

    /// Whether the compaction has nothing to remove from a file that overlaps no other.
    fn keeps_all_of(&self, file: &DataFile) -> bool {
        let expires = self.record_expiry.as_ref().is_some_and(|expiry| expiry.has_expired_records(&self.layout, file));
        let is_clean = file.delete_rows == Some(0)
            && file.deletion_vector.is_none()
            && !expires
            && !self.layout.history.has_dropped_values(file);
        is_clean || !self.drops_deletes
    }

    /// Whether the merge needs the values of a key's stored version. Otherwise the stored version is simply replaced by
    /// the new row or, under `first-row`, kept.
    fn merges_stored_versions(&self) -> bool {
        self.layout.engine.kind.combines_versions() || !self.layout.engine.sequence_columns.is_empty()
    }

    /// Starts a merge of the section, which also looks its keys up in `lookup_files`.
    async fn start_merge(&self, section: Section, mut lookup_files: Vec<Arc<DataFile>>) -> Result<Merge> {
        let layout = &self.layout;
        if lookup_files.is_empty() {
            return Ok(Merge::for_section(&self.projection, section));
        }
        let level_zero_files = Vec::from_iter(section.files().filter(|file| file.level == Level::ZERO).cloned());
        let keys = WantedKeys::of_files(layout, level_zero_files).await?;
        let shows_old_rows = self.writes_changelog && layout.engine.kind != MergeEngine::FirstRow;
        let projection = Projection::for_keys(layout, layout.all_columns(), &keys);
        let projection = Arc::new(projection.with_only_keys(!shows_old_rows && !self.merges_stored_versions()));
        let mut merge = Merge::for_section(&self.projection, section);
        lookup_files.sort_by_key(|file| file.level);
        for level in lookup_files.chunk_by(|a, b| a.level == b.level) {
            let in_order = sections(layout, level)?.iter().flat_map(Section::files).cloned().collect();
            merge.add_lookup_run(FileReader::read_run(&projection, in_order, Pruning::ByKey));
        }
        Ok(merge)
    }

    /// Merges the keys of one step, and masks the stored rows that they replace.
    fn merge_step(&mut self, step: &MergeStep) -> Result<StepOutput> {
        let (layout, projection) = (self.layout.clone(), self.projection.clone());
        let mut merger = Merger::new(&projection, &step.batches, self.extent);
        let (mut merged, mut versions) = (Vec::new(), Vec::new());
        let is_looked_up = |row_index: &RowIndex| row_index.0 >= step.first_lookup_batch;
        for key in step.versions_by_key() {
            key.clone_into(&mut versions);
            if !self.uses_lookup && !self.writes_changelog {
                merged.push((None, merger.merge(&mut versions)?, false));
                continue;
            }
            let is_new = key.iter().any(|row_index| step.level(*row_index) < self.first_old_level);
            if self.uses_lookup {
                versions.retain(|row_index| is_new || !is_looked_up(row_index));
                drop_superseded_versions(step, &mut versions);
            }
            let before = versions.iter().copied().find(|row_index| step.level(*row_index) >= self.first_old_level);
            let keeps_first = layout.engine.kind == MergeEngine::FirstRow && before.is_some();
            match before.filter(is_looked_up) {
                Some(_) if keeps_first => continue,
                Some(row_index) => self.mask_row(step, row_index),
                None => {}
            }
            versions.retain(|row_index| !is_looked_up(row_index) || self.merges_stored_versions());
            merged.push((before, merger.merge(&mut versions)?, is_new && !keeps_first));
        }

        let batches = merger.finish()?;
        let all_kinds = Vec::from_iter(batches.iter().map(|batch| row_kinds(&layout, batch)));
        let is_live = |(batch, row): &RowIndex| !RowKind::is_retraction(all_kinds[*batch][*row]);
        let (mut rows, mut transitions) = (Vec::with_capacity(merged.len()), Vec::new());
        for (before, after, is_new) in merged {
            // While an older version may exist, an expired row has to stay, so that it hides that version.
            let expires = self.drops_deletes
                && self
                    .record_expiry
                    .as_ref()
                    .is_some_and(|expiry| expiry.is_expired(&layout, &batches[after.0], after.1));
            rows.extend(Some(after).filter(|after| !expires && (is_live(after) || !self.drops_deletes)));
            if self.writes_changelog && (is_new || expires) {
                transitions.push(Transition {
                    before: before.filter(is_live),
                    after: Some(after).filter(|row| is_live(row) && !expires),
                });
            }
        }
        let gather_if_any =
            |row_indexes: &[RowIndex]| (!row_indexes.is_empty()).then(|| gather(&batches, row_indexes)).transpose();
        Ok([
            gather_if_any(&rows)?,
            gather_if_any(&merger.residuals)?,
            changelog_batch(&layout, &batches, &transitions, layout.options.changelog_skips_unchanged)?,
        ])
    }

    fn mask_row(&mut self, step: &MergeStep, (batch, row): RowIndex) {
        let Some((file, positions)) =
            step.run_batches[batch].origin.as_ref().filter(|_| self.layout.options.deletion_vectors)
        else {
            return;
        };
        match self.masks.get_mut(&file.name) {
            Some(mask) => drop(mask.insert(positions[row])),
            None => drop(self.masks.insert(file.name.clone(), [positions[row]].into())),
        }
    }
}

fn min_movable_size(layout: &Layout) -> u64 {
    MIN_MOVABLE_FILE_BYTES.min(layout.options.target_file_size / 2)
}

/// The files at the front of `inputs` that are too small to be moved, if together they make a good file.
fn files_to_concatenate(layout: &Layout, inputs: &VecDeque<InputSection>) -> Vec<Arc<DataFile>> {
    let (movable_size, mut files, mut size) = (min_movable_size(layout), Vec::new(), 0);
    let min_average_size = (movable_size / CONCATENATED_SIZE_DIVISOR).max(1);
    let max_files = (layout.options.target_file_size + movable_size) / min_average_size;
    for file in inputs.iter().map_while(|input| input.unchanged_file.as_ref()).take(max_files as usize) {
        if file.size >= movable_size || !may_concatenate(layout, file) || size >= layout.options.target_file_size {
            break;
        }
        size += file.size;
        files.push(file.clone());
    }
    let has_large_row_groups = size >= files.len() as u64 * min_average_size;
    if size >= movable_size && has_large_row_groups { files } else { Vec::new() }
}

/// Returns the `older` files whose key range overlaps that of a level-0 file in the section.
fn overlapping_files(layout: &Layout, section: &Section, older: &[Arc<DataFile>]) -> Result<Vec<Arc<DataFile>>> {
    let level_zero_files = section.files().filter(|file| file.level == Level::ZERO);
    let (ranges, mut found) =
        (level_zero_files.map(|file| layout.key_range(file)).collect::<Result<Vec<_>>>()?, Vec::new());
    for file in older {
        let (first, last) = layout.key_range(file)?;
        found.extend(ranges.iter().any(|(from, to)| *from <= last && first <= *to).then(|| file.clone()));
    }
    Ok(found)
}
