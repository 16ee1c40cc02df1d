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

pub use expire::{expire, remove};
pub use guard::guard_stored_log;
pub use log::{LOG_FOLDER, Log, is_foreign, newest_mark};
pub use names::of_columns as column_names;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
pub use vectors::VECTOR_FOLDER;

use self::actions::{Action, Add, Descriptor, Remove};
use super::shown::{Shown, Standing};
use super::steps::{Effect, Step, Steps, Target};
use super::{ATTEMPTS, Format, contended, foreign};
use crate::error::Result;
use crate::table::TableFolder;
use crate::table::format::DataFile;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'=');

pub async fn publish(target: &Target<'_>, known: &mut Option<Log>) -> Result<()> {
    let (shown, table) = (&target.shown, &target.shown.layout.folder);
    for _ in 0..ATTEMPTS {
        let mut log = match known.take() {
            Some(log) if log.is_stored().await? => log,
            _ => open(table).await?,
        };
        if !log.is_ours() {
            return Err(foreign(&log.folder, "a Delta"));
        }
        let standing = shown.standing(log.mark.as_ref()).await?;
        let is_astray = matches!(standing, Standing::Astray) && log.version.is_some();
        let steps = match standing {
            Standing::Behind(snapshot) => {
                target.steps_from(*snapshot, Format::Delta, |name| log.files.contains_key(name)).await?
            }
            Standing::Done if log.mark.as_ref() != Some(&shown.mark) || has_columns(&log, shown) => {
                *known = Some(log);
                return Ok(());
            }
            Standing::Done | Standing::Astray => target.in_one_step(Format::Delta),
        };
        if commit_all(&mut log, steps, is_astray).await? {
            *known = Some(log);
            return if is_astray { expire(table, None).await } else { Ok(()) };
        }
    }
    Err(contended(log::folder_of(table)))
}

/// Release 0.1 gave the log columns that differ only in case, with which no reader opens it.
fn has_columns(log: &Log, shown: &Shown) -> bool {
    log.metadata.as_ref().is_some_and(|metadata| metadata.schema_string == schema::columns(shown.layout))
}

/// Returns false if another commit came first.
async fn commit_all(log: &mut Log, mut steps: Steps<'_>, is_astray: bool) -> Result<bool> {
    while let Some(step) = steps.next().await? {
        let actions = actions_after(log, &step, is_astray).await?;
        if !log.commit(actions).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

async fn open(table: &TableFolder) -> Result<Log> {
    let outcome = Log::newest(table).await;
    if outcome.is_ok() || !log::is_headless(table, &log::Listing::of(&log::folder_of(table)).await?).await? {
        return outcome;
    }
    tracing::warn!("the Delta log of {} has lost its start, so it begins anew", table.id);
    remove(table).await?;
    Log::newest(table).await
}

async fn actions_after(log: &Log, step: &Step<'_>, is_astray: bool) -> Result<Vec<Action>> {
    let (shown, layout) = (&step.shown, step.shown.layout);
    let now = layout.folder.env.now();
    let is_partitioned = values::has_all_partitions(shown)?;
    let metadata = schema::metadata(layout, log.metadata.as_ref(), is_partitioned);
    let protocol = schema::protocol(layout, log.protocol.as_ref());
    let repartitions = log.metadata.as_ref().is_some_and(|it| it.partition_columns != metadata.partition_columns);

    let mut actions = vec![Action::commit_info(now, &shown.mark, step.effect)];
    actions.extend((log.protocol.as_ref() != Some(&protocol)).then(|| Action::of_protocol(protocol)));
    actions.extend((log.metadata.as_ref() != Some(&metadata)).then(|| Action::of_metadata(metadata)));

    let is_listed = |file: &DataFile| {
        let masked = |add: &Add| add.deletion_vector.as_ref().map(|vector| Some(vector.cardinality));
        let is_same =
            log.files.get(&file.name).is_some_and(|add| masked(add) == file.vector.as_ref().map(|it| it.masked_rows));
        is_same && !is_astray && !repartitions
    };
    let changed = Vec::from_iter(shown.files.values().map(AsRef::as_ref).filter(|file| !is_listed(file)));
    let mut vectors = vectors::write(shown, log.next_version(), &changed).await?;
    let mut added = BTreeMap::new();
    for file in changed {
        added.insert(&file.name, add(shown, file, vectors.remove(&file.name), is_partitioned)?);
    }
    // A file is known by its path and its vector together, and one commit must not both remove and add that.
    let is_replaced = |name: &String, old: &Add| {
        added.get(name).is_some_and(|new| (&new.path, &new.deletion_vector) != (&old.path, &old.deletion_vector))
    };
    let gone = log.files.iter().filter(|(name, old)| !shown.files.contains_key(*name) || is_replaced(name, old));
    let gone = Vec::from_iter(gone.map(|(_, old)| old));
    // After a crash between an append and its compaction, the log has that append's rows already, maybe in other files.
    let data_change = step.effect == Effect::Change || live_rows(gone.iter().copied()) != live_rows(added.values());
    actions.extend(gone.into_iter().map(|old| Action::of_remove(Remove::of(old, now, data_change))));
    actions.extend(added.into_values().map(|add| Action::of_add(Add { data_change, ..add })));
    Ok(actions)
}

fn live_rows<'a>(files: impl Iterator<Item = &'a Add>) -> Option<i64> {
    files.map(Add::live_rows).sum()
}

fn add(shown: &Shown, file: &DataFile, deletion_vector: Option<Descriptor>, is_partitioned: bool) -> Result<Add> {
    let layout = shown.layout;
    let names = shown.path_of(file)?.into_iter();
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

#[cfg(test)]
pub(super) async fn listed(table: &TableFolder) -> Result<Option<(super::shown::Mark, super::audit::Masked)>> {
    let Log { mark, files, .. } = Log::newest(table).await?;
    let masked = files.into_iter().map(|(name, add)| (name, add.deletion_vector.map_or(0, |it| it.cardinality)));
    Ok(mark.map(|mark| (mark, masked.collect())))
}
