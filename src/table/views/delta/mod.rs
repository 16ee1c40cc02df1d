//! The Delta view: one commit in `_delta_log` for each [step](super::steps).

mod actions;
mod checkpoint;
mod expire;
mod guard;
mod log;
mod names;
mod schema;
mod values;
mod vectors;

use std::collections::BTreeMap;

use async_trait::async_trait;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use self::actions::{Action, Add, Descriptor, Remove};
use self::expire::{expire, remove};
use self::log::Log;
use super::state::{Progress, Provenance, ViewState};
use super::steps::{Effect, Step, Steps, Target, Visibility};
use super::{ATTEMPTS, Format, View, contended, foreign};
use crate::error::Result;
use crate::storage::Folder;
use crate::table::TableFolder;
use crate::table::format::{DataFile, SnapshotId};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'=');

pub static FORMAT: Format = Format {
    name: "delta",
    described: "a Delta",
    metadata_folder: log::LOG_FOLDER,
    other_folders: &[vectors::VECTOR_FOLDER],
    // The log continues with no data files. If a new table of the same name started again at version zero, a late
    // commit to the old log could end up in the new log.
    outlives_table: true,
    first_misread_column: names::first_misread_column,
    open: |table, _| Box::new(DeltaView { table: table.clone(), known: None }),
};

struct DeltaView {
    table: TableFolder,
    /// The log as this process last saw it. It is cached so that each publication does not have to replay the log.
    known: Option<Log>,
}

#[async_trait]
impl View for DeltaView {
    fn location(&self) -> &Folder {
        &self.table.root
    }

    async fn is_foreign(&self) -> Result<bool> {
        log::is_foreign(&self.table).await
    }

    async fn guard(&mut self) -> Result<()> {
        self.known = guard::guard_stored_log(&self.table).await?;
        Ok(())
    }

    async fn publish(&mut self, target: &Target<'_>) -> Result<()> {
        publish(target, &mut self.known).await
    }

    async fn published(&self) -> Result<Option<Provenance>> {
        log::newest_provenance(&self.table).await
    }

    async fn expire(&self, earliest: SnapshotId) -> Result<()> {
        expire(&self.table, Some(earliest)).await
    }

    async fn remove(&self) -> Result<()> {
        remove(&self.table).await
    }

    #[cfg(test)]
    async fn listed(&self) -> Result<Option<(Provenance, super::audit::Masked)>> {
        let Log { provenance, files, .. } = Log::newest(&self.table).await?;
        let masked =
            files.into_iter().map(|(name, add)| (name, add.deletion_vector.map_or(0, |vector| vector.cardinality)));
        Ok(provenance.map(|provenance| (provenance, masked.collect())))
    }
}

async fn publish(target: &Target<'_>, known: &mut Option<Log>) -> Result<()> {
    let (state, table) = (&target.state, &target.state.layout.folder);
    for _ in 0..ATTEMPTS {
        let mut log = match known.take() {
            Some(log) if log.is_stored().await? => log,
            _ => open(table).await?,
        };
        if !log.is_ours() {
            return Err(foreign(&log.folder, &FORMAT));
        }
        let progress = state.progress(log.provenance.as_ref()).await?;
        let is_unrelated = matches!(progress, Progress::Unrelated) && log.version.is_some();
        let steps = match progress {
            Progress::Behind(snapshot) => {
                target.steps_from(*snapshot, Visibility::OneByOne, |name| log.files.contains_key(name)).await?
            }
            Progress::UpToDate if log.provenance.as_ref() != Some(&state.provenance) || has_columns(&log, state) => {
                *known = Some(log);
                return Ok(());
            }
            Progress::UpToDate | Progress::Unrelated => target.in_one_step(Visibility::OneByOne),
        };
        if commit_all(&mut log, steps, is_unrelated).await? {
            *known = Some(log);
            return if is_unrelated { expire(table, None).await } else { Ok(()) };
        }
    }
    Err(contended(log::folder_of(table)))
}

/// Whether the log has the table's current columns. Release 0.1 could write column names that differ only in case, and
/// no reader can open such a log. So the log needs a new commit even if no row has changed.
fn has_columns(log: &Log, state: &ViewState) -> bool {
    log.metadata.as_ref().is_some_and(|metadata| metadata.schema_string == schema::columns(state.layout))
}

/// Returns false if another commit came first.
async fn commit_all(log: &mut Log, mut steps: Steps<'_>, is_unrelated: bool) -> Result<bool> {
    while let Some(step) = steps.next().await? {
        let actions = actions_after(log, &step, is_unrelated).await?;
        if !log.commit(actions).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Reads the log. If the log's first files are missing, the log is deleted and started again.
async fn open(table: &TableFolder) -> Result<Log> {
    let outcome = Log::newest(table).await;
    if outcome.is_ok() || !log::lacks_start(table, &log::Listing::of(&log::folder_of(table)).await?).await? {
        return outcome;
    }
    tracing::warn!("the Delta log of {} has lost its start, so it begins anew", table.id);
    remove(table).await?;
    Log::newest(table).await
}

/// Returns the actions of the commit for `step`.
async fn actions_after(log: &Log, step: &Step<'_>, is_unrelated: bool) -> Result<Vec<Action>> {
    let (state, layout) = (&step.state, step.state.layout);
    let now = layout.folder.env.now();
    let is_partitioned = values::has_all_partitions(state)?;
    let metadata = schema::metadata(layout, log.metadata.as_ref(), is_partitioned);
    let protocol = schema::protocol(layout, log.protocol.as_ref());
    let repartitions = log.metadata.as_ref().is_some_and(|old| old.partition_columns != metadata.partition_columns);

    let mut actions = vec![Action::commit_info(now, &state.provenance, step.effect)];
    actions.extend((log.protocol.as_ref() != Some(&protocol)).then(|| Action::of_protocol(protocol)));
    actions.extend((log.metadata.as_ref() != Some(&metadata)).then(|| Action::of_metadata(metadata)));

    let is_listed = |file: &DataFile| {
        let masked = |add: &Add| add.deletion_vector.as_ref().map(|vector| Some(vector.cardinality));
        let is_same = log
            .files
            .get(&file.name)
            .is_some_and(|add| masked(add) == file.vector.as_ref().map(|vector| vector.masked_rows));
        is_same && !is_unrelated && !repartitions
    };
    let changed = Vec::from_iter(state.files.values().map(AsRef::as_ref).filter(|file| !is_listed(file)));
    let mut vectors = vectors::write(state, log.next_version(), &changed).await?;
    let mut added = BTreeMap::new();
    for file in changed {
        added.insert(&file.name, add(state, file, vectors.remove(&file.name), is_partitioned)?);
    }
    // Delta identifies a file by its path and its deletion vector. One commit must not remove and add the same pair.
    let is_replaced = |name: &String, old: &Add| {
        added.get(name).is_some_and(|new| (&new.path, &new.deletion_vector) != (&old.path, &old.deletion_vector))
    };
    let removed = log.files.iter().filter(|(name, old)| !state.files.contains_key(*name) || is_replaced(name, old));
    let removed = Vec::from_iter(removed.map(|(_, old)| old));
    // After a crash between an append and its compaction, the log already has the appended rows, possibly in other
    // files.
    let data_change = step.effect == Effect::Change || live_rows(removed.iter().copied()) != live_rows(added.values());
    actions.extend(removed.into_iter().map(|old| Action::of_remove(Remove::of(old, now, data_change))));
    actions.extend(added.into_values().map(|add| Action::of_add(Add { data_change, ..add })));
    Ok(actions)
}

fn live_rows<'a>(files: impl Iterator<Item = &'a Add>) -> Option<i64> {
    files.map(Add::live_rows).sum()
}

fn add(state: &ViewState, file: &DataFile, deletion_vector: Option<Descriptor>, is_partitioned: bool) -> Result<Add> {
    let layout = state.layout;
    let names = state.path_of(file)?.into_iter();
    Ok(Add {
        path: Vec::from_iter(names.map(|name| utf8_percent_encode(&name, ESCAPED).to_string())).join("/"),
        partition_values: values::partition(layout, file)?.filter(|_| is_partitioned).unwrap_or_default(),
        size: file.size,
        modification_time: file.created,
        data_change: true,
        stats: Some(values::statistics(layout, file)?),
        deletion_vector,
    })
}
