//! The Delta view: one commit in `_delta_log` for each [step](super::steps).

mod actions;
mod checkpoint;
mod expire;
mod log;
mod names;
mod read_only;
mod schema;
mod values;
mod vectors;

use std::collections::BTreeMap;

use async_trait::async_trait;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use self::actions::{Action, Add, DeletionVectorDescriptor, Remove};
use self::expire::{expire, remove};
use self::log::DeltaLog;
use super::state::{Provenance, ViewProgress, ViewState};
use super::steps::{CommitEffect, PublishStep, PublishSteps, PublishTarget, Visibility};
use super::{MAX_COMMIT_ATTEMPTS, View, ViewFormat, commit_conflict_error, foreign_table_error};
use crate::error::{Kind, Result};
use crate::storage::Folder;
use crate::table::TableFolder;
use crate::table::format::{DataFile, SnapshotId};

const PATH_ESCAPE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'=');

pub static FORMAT: ViewFormat = ViewFormat {
    name: "delta",
    name_with_article: "a Delta",
    metadata_folder: log::LOG_FOLDER,
    other_folders: &vectors::FOLDERS,
    // When the table is dropped, its Delta log is kept, and lists no data files. If a new table of the same name
    // started again at version zero, a late commit to the old log could end up in the new log.
    outlives_table: true,
    first_misread_column: names::first_misread_column,
    open: |table, _| Box::new(DeltaView { table: table.clone(), cached_log: None }),
};

struct DeltaView {
    table: TableFolder,
    /// The log as this process last saw it. It is cached so that each publication does not have to replay the log.
    cached_log: Option<DeltaLog>,
}

#[async_trait]
impl View for DeltaView {
    fn location(&self) -> &Folder {
        &self.table.root
    }

    async fn is_foreign(&self) -> Result<bool> {
        log::is_foreign(&self.table).await
    }

    async fn upgrade(&mut self) -> Result<()> {
        for _ in 0..MAX_COMMIT_ATTEMPTS {
            let mut log = match DeltaLog::load_latest(&self.table).await {
                Ok(log) if log.is_ours() => log,
                Err(error) if error.kind() != Kind::Data => return Err(error),
                // The next publication repairs such a log, or reports what is wrong with it.
                _ => return Ok(()),
            };
            let mut actions = read_only::missing_actions(&log);
            actions.extend(vectors::move_to_new_folder(&self.table, &log).await?);
            let (is_current, now) = (actions.is_empty(), self.table.env.now());
            let info = log.provenance.as_ref().map(|it| Action::commit_info(now, it, CommitEffect::Compaction));
            if is_current || log.commit(info.into_iter().chain(actions).collect()).await? {
                self.cached_log = log.version.is_some().then_some(log);
                return Ok(());
            }
        }
        Err(commit_conflict_error(log::log_folder(&self.table)))
    }

    async fn publish(&mut self, target: &PublishTarget<'_>) -> Result<()> {
        publish(target, &mut self.cached_log).await
    }

    async fn published_provenance(&self) -> Result<Option<Provenance>> {
        log::newest_provenance(&self.table).await
    }

    async fn expire(&self, earliest: SnapshotId) -> Result<()> {
        expire(&self.table, Some(earliest)).await
    }

    async fn remove(&self) -> Result<()> {
        remove(&self.table).await
    }

    #[cfg(test)]
    async fn listed_files(&self) -> Result<Option<(Provenance, super::audit::MaskedRowCounts)>> {
        let DeltaLog { provenance, files, .. } = DeltaLog::load_latest(&self.table).await?;
        let masked =
            files.into_iter().map(|(name, add)| (name, add.deletion_vector.map_or(0, |vector| vector.cardinality)));
        Ok(provenance.map(|provenance| (provenance, masked.collect())))
    }
}

async fn publish(target: &PublishTarget<'_>, cached_log: &mut Option<DeltaLog>) -> Result<()> {
    let (state, table) = (&target.state, &target.state.layout.folder);
    for _ in 0..MAX_COMMIT_ATTEMPTS {
        let mut log = match cached_log.take() {
            Some(log) if log.is_last_commit_stored().await? => log,
            _ => open(table).await?,
        };
        if !log.is_ours() {
            return Err(foreign_table_error(&log.folder, &FORMAT));
        }
        // The log's *provenance* names the Paimon snapshot and schema that its last commit was made from.
        let progress = state.progress(log.provenance.as_ref()).await?;
        // An existing log is unrelated if its snapshot was rolled back, or if another writer has committed to it. All
        // files are then listed anew, and the log's earlier versions are expired.
        let is_unrelated = matches!(progress, ViewProgress::Unrelated) && log.version.is_some();
        let steps = match progress {
            ViewProgress::Behind(snapshot) => {
                target.steps_from(*snapshot, Visibility::OneByOne, |name| log.files.contains_key(name)).await?
            }
            ViewProgress::UpToDate
                if log.provenance.as_ref() != Some(&state.provenance) || has_current_columns(&log, state) =>
            {
                *cached_log = Some(log);
                return Ok(());
            }
            ViewProgress::UpToDate | ViewProgress::Unrelated => target.single_step(Visibility::OneByOne),
        };
        if commit_all(&mut log, steps, is_unrelated).await? {
            *cached_log = Some(log);
            return if is_unrelated { expire(table, None).await } else { Ok(()) };
        }
    }
    Err(commit_conflict_error(log::log_folder(table)))
}

/// Whether the log has the table's current columns. Release 0.1 could write column names that differ only in case, and
/// no reader can open such a log. So the log needs a new commit even if no row has changed.
fn has_current_columns(log: &DeltaLog, state: &ViewState) -> bool {
    log.metadata.as_ref().is_some_and(|metadata| metadata.schema_string == schema::schema_string(state.layout))
}

/// Returns false if another commit came first.
async fn commit_all(log: &mut DeltaLog, mut steps: PublishSteps<'_>, is_unrelated: bool) -> Result<bool> {
    while let Some(step) = steps.next().await? {
        let actions = actions_for_step(log, &step, is_unrelated).await?;
        if !log.commit(actions).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Reads the log. If the log's first files are missing, the log is deleted and started again.
async fn open(table: &TableFolder) -> Result<DeltaLog> {
    let outcome = DeltaLog::load_latest(table).await;
    if outcome.is_ok()
        || !log::is_missing_first_commits(table, &log::LogListing::list(&log::log_folder(table)).await?).await?
    {
        return outcome;
    }
    tracing::warn!("the Delta log of {} has lost its start, so it begins anew", table.id);
    remove(table).await?;
    DeltaLog::load_latest(table).await
}

/// Returns the actions of the commit for `step`.
async fn actions_for_step(log: &DeltaLog, step: &PublishStep<'_>, is_unrelated: bool) -> Result<Vec<Action>> {
    let (state, layout) = (&step.state, step.state.layout);
    let now = layout.folder.env.now();
    let is_partitioned = values::can_represent_partitions(state)?;
    let metadata = schema::metadata(layout, log.metadata.as_ref(), is_partitioned);
    let protocol = schema::protocol(layout, log.protocol.as_ref());
    let repartitions = log.metadata.as_ref().is_some_and(|old| old.partition_columns != metadata.partition_columns);

    let mut actions = vec![Action::commit_info(now, &state.provenance, step.effect)];
    actions.extend((log.protocol.as_ref() != Some(&protocol)).then(|| Action::from_protocol(protocol)));
    actions.extend((log.metadata.as_ref() != Some(&metadata)).then(|| Action::from_metadata(metadata)));

    let is_listed = |file: &DataFile| {
        let masked = |add: &Add| add.deletion_vector.as_ref().map(|vector| Some(vector.cardinality));
        let is_same = log
            .files
            .get(&file.name)
            .is_some_and(|add| masked(add) == file.deletion_vector.as_ref().map(|vector| vector.masked_rows));
        is_same && !is_unrelated && !repartitions
    };
    let changed = Vec::from_iter(state.files.values().map(AsRef::as_ref).filter(|file| !is_listed(file)));
    let mut vectors = vectors::write(state, log.next_version(), &changed).await?;
    let mut added = BTreeMap::new();
    for file in changed {
        added.insert(&file.name, add_action(state, file, vectors.remove(&file.name), is_partitioned)?);
    }
    // Delta identifies a file by its path and its deletion vector. One commit must not remove and add the same pair.
    let is_replaced = |name: &String, old: &Add| {
        added.get(name).is_some_and(|new| (&new.path, &new.deletion_vector) != (&old.path, &old.deletion_vector))
    };
    let removed = log.files.iter().filter(|(name, old)| !state.files.contains_key(*name) || is_replaced(name, old));
    let removed = Vec::from_iter(removed.map(|(_, old)| old));
    // A crash can come between an append step and the compaction step that follows it. The append step is then
    // repeated, although the log already has its rows, possibly in other files. Such a commit removes as many rows as
    // it adds. It must not count as a data change, or streaming readers would get the rows twice.
    let data_change =
        step.effect == CommitEffect::Change || live_rows(removed.iter().copied()) != live_rows(added.values());
    actions.extend(removed.into_iter().map(|old| Action::from_remove(Remove::from_add(old, now, data_change))));
    actions.extend(added.into_values().map(|add| Action::from_add(Add { data_change, ..add })));
    Ok(actions)
}

fn live_rows<'a>(files: impl Iterator<Item = &'a Add>) -> Option<i64> {
    files.map(Add::live_rows).sum()
}

fn add_action(
    state: &ViewState,
    file: &DataFile,
    deletion_vector: Option<DeletionVectorDescriptor>,
    is_partitioned: bool,
) -> Result<Add> {
    let layout = state.layout;
    let names = state.path_of(file)?.into_iter();
    Ok(Add {
        path: Vec::from_iter(names.map(|name| utf8_percent_encode(&name, PATH_ESCAPE_SET).to_string())).join("/"),
        partition_values: values::partition_values(layout, file)?.filter(|_| is_partitioned).unwrap_or_default(),
        size: file.size,
        modification_time: file.created,
        data_change: true,
        stats: Some(values::statistics(layout, file)?),
        deletion_vector,
    })
}
