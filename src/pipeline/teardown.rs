//! Removes the source's resources of a pipeline that is being retired, or that has failed to start.

use std::time::Duration;

use super::journal::{Heartbeat, Journal, Record, Writer};
use super::warehouse_copies::{self, Relation};
use super::{Activity, Definition, orphans};
use crate::connector::{ResourceOwner, ServerResources};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::storage::Folder;

/// The clean-up needs a time limit, because a silent source may be the reason why the run has failed.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(20);

/// Removes the source's resources of the pipelines that were deleted from this warehouse and, unless `only_orphans` is
/// set, those of this pipeline. Returns lines for the user that say what was removed, and what was left.
pub async fn tear_down(
    definition: &Definition,
    warehouse: &Folder,
    only_orphans: bool,
    env: &Environment,
) -> Result<Vec<String>> {
    let (mut lines, mut no_pipeline) = (Vec::new(), None);
    if !only_orphans {
        match definition.require_newest_record(warehouse).await {
            Ok(record) => lines = tear_down_pipeline(definition, &record, warehouse, env).await?,
            Err(error) if error.kind() == Kind::Setup => no_pipeline = Some(error),
            Err(error) => return Err(error),
        }
    }
    let (removable, others): (Vec<_>, Vec<_>) = (orphans::find(definition, warehouse).await?.into_iter())
        .partition(|orphan| orphan.may_be_removed(warehouse, definition.take_over));
    for (cause, remedy) in others.iter().filter_map(|orphan| orphan.advice(definition, warehouse)) {
        tracing::warn!("{cause}; {remedy}");
    }
    if let Some(error) = no_pipeline.filter(|_| removable.is_empty()) {
        return Err(error);
    }
    if let Some(source_server) = definition.source.server_resources() {
        for orphan in &removable {
            lines.extend(source_server.remove(&orphan.resources).await?);
        }
    }
    Ok(lines)
}

/// Removes one pipeline's resources from the source. The journal stays, so that queries still see the last checkpoint,
/// and a later run knows that it has missed changes.
async fn tear_down_pipeline(
    definition: &Definition,
    record: &Record,
    warehouse: &Folder,
    env: &Environment,
) -> Result<Vec<String>> {
    let (journal, mut lines) = (Journal::new(warehouse, &definition.name), Vec::new());
    require_stopped(&journal, record, env).await?;
    if let Some(source_server) = definition.source.server_resources() {
        let mut binding = journal.binding().await?;
        if let Relation::Copy(original) | Relation::CopyOrMove(original) =
            warehouse_copies::relation_to_original((&journal, record), &mut binding, warehouse, source_server, env)
                .await?
            && !definition.take_over
        {
            warehouse_copies::separate_from_original(&mut binding, record, warehouse);
            lines.push(format!(
                "separated this copy from {original}, and left what the source keeps for that warehouse"
            ));
        }
        journal.store_binding(&mut binding, warehouse).await?;
        let owner = binding.owner(&journal, Some(record));
        lines.extend(source_server.tear_down(&owner, record.source.as_ref(), definition.take_over).await?);
    }
    journal.heartbeats().write(&Heartbeat::new("teardown", &record.writer, Activity::TornDown, env.now())).await?;
    Ok(lines)
}

pub(super) async fn require_stopped(journal: &Journal, record: &Record, env: &Environment) -> Result<()> {
    if journal.heartbeats().running_processes(record, env).await?.is_empty() {
        return Ok(());
    }
    Err(Error::setup(format!("the pipeline `{}` is running", journal.name)).help(
        "stop it first; it would only set everything up again. To remove only what deleted pipelines have left, add \
         --orphans",
    ))
}

/// After a run has failed or was stopped, removes the resources that it has created on the source, unless a later run
/// can use them. `is_fresh_start` means that the run began with no resources on the source.
pub(super) async fn clean_up(
    definition: &Definition,
    writer: &mut Writer,
    owner: &ResourceOwner,
    is_fresh_start: bool,
    failure: Option<&Error>,
) {
    let Some(source_server) = definition.source.server_resources() else { return };
    let is_refusal = failure.is_some_and(|error| matches!(error.kind(), Kind::Usage | Kind::Setup | Kind::Data));
    if writer.newest.source.is_some() && !is_refusal {
        return;
    }
    let work = async {
        // If another process has taken over the pipeline, that process needs the slot.
        if writer.check_not_fenced().await.is_err()
            || are_resources_reusable(source_server, &writer.newest, owner, is_fresh_start).await?
        {
            return Ok(Vec::new());
        }
        source_server.tear_down(owner, writer.newest.source.as_ref(), false).await
    };
    let timed_out = |_| Err(Error::unreachable("it does not answer"));
    match tokio::time::timeout(CLEAN_UP_TIMEOUT, work).await.unwrap_or_else(timed_out) {
        Ok(lines) => lines.iter().for_each(|line| tracing::info!("{line}")),
        Err(error) => tracing::warn!("cannot clean up the source: {error}; `inlet teardown` does that"),
    }
}

/// Whether a later run would benefit from the pipeline's resources on the source.
async fn are_resources_reusable(
    source_server: &dyn ServerResources,
    record: &Record,
    owner: &ResourceOwner,
    is_fresh_start: bool,
) -> Result<bool> {
    let (Some(state), report) = (&record.source, &record.report) else { return Ok(false) };
    let has_only_begun_copies =
        report.changes == 0 && !report.copies.is_empty() && report.copies.values().all(|copy| copy.rows == 0);
    Ok(!(is_fresh_start && has_only_begun_copies) && source_server.can_resume(owner, state).await?)
}
