//! Runs a pipeline to its end, as a series of [sessions](super::session). After a failure, the next session starts from
//! the last checkpoint.

use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::heartbeat_task::HeartbeatTask;
use super::journal::{Journal, Writer};
use super::membership::GroupMembership;
use super::preflight::{PreflightResult, run_preflight_checks};
use super::retries::{Retries, Retry};
use super::session::{RunContext, SessionEnd, run_session};
use super::set_aside::require_no_failure;
use super::table_states::TableStates;
use super::teardown::clean_up;
use super::{Activity, Definition, Progress, check_ownership};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::storage::Folder;

/// With `once`, a member of a consumer group that has read its own partitions waits for the other members. It checks at
/// this interval whether they have finished too.
const GROUP_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Runs the pipeline. Returns when a `once` pipeline has caught up, or soon after `stop` is cancelled.
pub async fn run(
    definition: &Definition,
    warehouse: &Folder,
    env: &Environment,
    progress: &Progress,
    stop: &CancellationToken,
) -> Result<()> {
    let Some(started) = stop.run_until_cancelled(take_over(definition, warehouse, env)).await else { return Ok(()) };
    let (mut writer, PreflightResult { mut binding, copied_from, is_new_server, .. }) = started?;
    binding.set_server_replaced(is_new_server, &writer.newest);
    if definition.source.server_resources().is_some() {
        writer.journal.store_binding(&mut binding, warehouse).await?;
    }
    if let Some(copied_from) = copied_from {
        tracing::warn!("{warehouse} is a copy of {copied_from}, and goes on as a pipeline of its own");
    }
    let owner = binding.owner(&writer.journal, Some(&writer.newest));
    let (source, sink) = (definition.source.describe(), definition.sink.describe(warehouse));
    InternalEvent::PipelineStarted { pipeline: definition.name.clone(), source, sink }.emit();
    let process = env.uuid().simple().to_string();
    let mut membership = match &definition.group {
        Some(group) => {
            let groups =
                definition.source.consumer_groups().ok_or_else(|| Error::internal("the source has no groups"))?;
            let member = groups.join(group, definition.once).await?;
            Some(GroupMembership::new(member, &process, warehouse, env, definition.registry))
        }
        None => None,
    };
    let heartbeats = HeartbeatTask::start(&writer, &process, progress, env).await?;
    let is_fresh_start = writer.newest.source.is_none() || definition.source.properties().is_bounded;
    let run = RunContext { definition, warehouse, owner: &owner, binding: &binding, env, progress, stop };
    let outcome = run_sessions(run, &mut writer, &mut membership).await;
    match membership {
        Some(membership) => membership.member.leave().await,
        None => clean_up(definition, &mut writer, &owner, is_fresh_start, outcome.as_ref().err()).await,
    }
    heartbeats.stop(outcome.as_ref().err()).await;
    outcome
}

/// Checks that the run may start, and then fences any other process that runs the pipeline.
async fn take_over(
    definition: &Definition,
    warehouse: &Folder,
    env: &Environment,
) -> Result<(Writer, PreflightResult)> {
    // A process that cannot reach the source must not fence one that can.
    definition.source.check().await?;
    let preflight = match run_preflight_checks(definition, Some(warehouse), env).await {
        Ok(preflight) => Box::pin(check_ownership(definition, warehouse, env)).await.map(|()| preflight),
        refusal => refusal,
    };
    let journal = Journal::new(warehouse, &definition.name);
    // The probe checks that the store can create a file only if it is absent. A store that cannot may be the reason why
    // the run was refused, so an object store is probed even after a refusal. A local disk is not, because the probe
    // would leave folders behind.
    if preflight.is_ok() || warehouse.is_remote() {
        journal.probe(env).await?;
    }
    let preflight = preflight?;
    let kinds = [definition.source.kind(), definition.sink.kind()];
    let reads_once = !definition.source.properties().can_replay;
    let writer = Writer::take_over(journal, kinds, reads_once, definition.group.as_deref(), env).await?;
    Ok((writer, preflight))
}

async fn run_sessions(
    run: RunContext<'_>,
    writer: &mut Writer,
    membership: &mut Option<GroupMembership>,
) -> Result<()> {
    let RunContext { definition, progress, stop, .. } = run;
    let (mut tables, mut retries) = (TableStates::default(), Retries::default());
    loop {
        let before = writer.newest.id;
        let error = match run_session(run, writer, membership.as_mut(), &mut tables, retries.diverged()).await {
            Ok(SessionEnd::Done)
                if let Some(membership) = membership.as_ref().filter(|_| !stop.is_cancelled())
                    && !membership.member.has_reached_end_offsets(writer.newest.source.as_ref())? =>
            {
                stop.run_until_cancelled(sleep(GROUP_POLL_INTERVAL)).await;
                continue;
            }
            Ok(SessionEnd::Done) => return finish(run, writer).await,
            Ok(SessionEnd::Reassigned) => {
                retries = Retries::default();
                continue;
            }
            Err(error) => error,
        };
        if writer.newest.id > before {
            retries.record_checkpoint(tables.are_copies_stuck());
        }
        // A process that takes over the pipeline breaks this process's connections. So the error may only be a symptom
        // of being fenced.
        let successor = writer.check_not_fenced().await;
        let is_conflict = |error: &Error| matches!(error.kind(), Kind::Leased | Kind::GroupConflict);
        let has_conflict = is_conflict(&error) || successor.as_ref().is_err_and(is_conflict);
        let error = match successor {
            Err(fenced) if fenced.kind() == Kind::Fenced => return Err(fenced),
            _ if membership.is_some() && has_conflict => {
                InternalEvent::GroupOvertook { error: error.to_string() }.emit();
                continue;
            }
            Err(leased) if leased.kind() == Kind::Leased => match stop.run_until_cancelled(writer.reclaim()).await {
                Some(Ok(())) => {
                    // A command has paused the pipeline with a maintenance lease, and has now ended. It may have been
                    // `inlet recopy`. The copies that it asks for must not wait for the back-off between repeated
                    // copies.
                    progress.backoff.clear();
                    continue;
                }
                Some(Err(journal_error)) => journal_error,
                None => return Ok(()),
            },
            // While the warehouse is unreachable, this process cannot tell whether fencing caused the original error.
            // So it handles the warehouse's error instead.
            Err(journal_error) if journal_error.kind() == Kind::Unreachable && error.kind() != Kind::Unreachable => {
                journal_error
            }
            _ => error,
        };
        match retries.on_failure(&error, definition) {
            Retry::WithCopyOf(table) => {
                InternalEvent::TableDiverged { table: table.to_string(), cause: error.to_string() }.emit();
            }
            Retry::After(pause) => {
                progress.record_error(Activity::Retrying, &error);
                let pause_text = humantime::format_duration(pause).to_string();
                InternalEvent::Retrying { error: error.to_string(), pause: pause_text }.emit();
                if stop.run_until_cancelled(sleep(pause)).await.is_none() {
                    return Ok(());
                }
            }
            Retry::Never => {
                // A failure here is ignored, because it may be a consequence of the original error, which says more.
                let _ = writer.record_end_of_pipe().await;
                return Err(error);
            }
        }
    }
}

/// Ends a run that has caught up or was stopped. If the source only copies its tables and has finished, this also
/// removes what the pipeline created on the source's server. A run that has caught up returns an error if any table is
/// in the state `failed`.
async fn finish(run: RunContext<'_>, writer: &mut Writer) -> Result<()> {
    let source = &run.definition.source;
    if let Some(source_server) =
        source.server_resources().filter(|_| source.properties().is_bounded && !run.stop.is_cancelled())
    {
        source_server.tear_down(run.owner, writer.newest.source.as_ref(), false).await?;
    }
    writer.record_end_of_pipe().await?;
    if run.stop.is_cancelled() { Ok(()) } else { require_no_failure(&writer.newest.report.set_aside) }
}
