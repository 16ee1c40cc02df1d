//! Runs a pipeline to its end, starting again from the last checkpoint whenever a connection fails or a
//! table turns out to need a new copy.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::admission::{Admission, admit};
use super::heartbeat_task::HeartbeatTask;
use super::journal::{Journal, Writer};
use super::membership::GroupMembership;
use super::session::{End, Run, Session};
use super::teardown::clean_up;
use super::{Activity, Definition, Progress, check_ownership};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::routing::Router;
use crate::storage::Folder;

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A run that is meant to end must not wait for ever.
const FAILURES_ALLOWED_ONCE: u32 = 5;
/// For a run that is meant to end, and has read its own partitions.
const LOOK_AT_GROUP_EVERY: Duration = Duration::from_millis(500);

/// Returns when a `once` pipeline has caught up, or soon after `stop` is cancelled.
pub async fn run(
    definition: &Definition,
    warehouse: &Folder,
    env: &Environment,
    progress: &Progress,
    stop: &CancellationToken,
) -> Result<()> {
    let start = async {
        // A process that cannot reach the source must not fence one that can.
        definition.source.check().await?;
        let admission = async {
            let admission = admit(definition, Some(warehouse), env).await?;
            Box::pin(check_ownership(definition, warehouse, env)).await.map(|()| admission)
        };
        let (admission, journal) = (admission.await, Journal::new(warehouse, &definition.name));
        // An unfit store may be why the run was refused. On a disk, the probe would leave folders behind.
        if admission.is_ok() || warehouse.is_remote() {
            journal.probe(env).await?;
        }
        let admission = admission?;
        let (kinds, reads_once) =
            ([definition.source.kind(), definition.sink.kind()], !definition.source.properties().can_replay);
        let writer = Writer::take_over(journal, kinds, reads_once, definition.group.as_deref(), env).await?;
        Ok::<_, Error>((writer, admission))
    };
    let Some((mut journal, Admission { mut binding, original, .. })) =
        stop.run_until_cancelled(start).await.transpose()?
    else {
        return Ok(());
    };
    if definition.source.footprint().is_some() {
        journal.journal.bind(&mut binding, warehouse).await?;
    }
    if let Some(original) = original {
        tracing::warn!("{warehouse} is a copy of {original}, and goes on as a pipeline of its own");
    }
    let owner = binding.owner(&journal.journal, Some(&journal.newest));
    let (source, sink) = (definition.source.describe(), definition.sink.describe(warehouse));
    InternalEvent::PipelineStarted { pipeline: definition.name.clone(), source, sink }.emit();
    let process = env.uuid().simple().to_string();
    let mut membership = match &definition.group {
        Some(group) => {
            let groups =
                definition.source.consumer_groups().ok_or_else(|| Error::internal("the source has no groups"))?;
            Some(GroupMembership::new(
                groups.join(group, definition.once).await?,
                &process,
                warehouse,
                env,
                definition.registry,
            ))
        }
        None => None,
    };
    let heartbeats = HeartbeatTask::start(&journal, &process, progress, env).await?;
    let has_set_up = journal.newest.source.is_none() || definition.source.properties().is_bounded;
    let run = Run { definition, warehouse, owner: &owner, env, progress, stop };
    let outcome = run_sessions(run, &mut journal, &mut membership).await;
    match membership {
        Some(membership) => membership.member.leave().await,
        None => clean_up(definition, &mut journal, &owner, has_set_up, outcome.as_ref().err()).await,
    }
    heartbeats.stop(outcome.as_ref().err()).await;
    outcome
}

async fn run_sessions(run: Run<'_>, journal: &mut Writer, membership: &mut Option<GroupMembership>) -> Result<()> {
    let Run { definition, owner, env, progress, stop, .. } = run;
    let (mut failures, mut diverged) = (0, BTreeMap::new());
    loop {
        let before = journal.newest.id;
        let router = Router::new(&definition.name, env, progress.gauges.clone());
        let session = Session { run, journal, membership: membership.as_mut(), diverged: &diverged, router };
        let mut error = match session.run().await {
            Ok(End::Done)
                if let Some(membership) = membership.as_ref().filter(|_| !stop.is_cancelled())
                    && !membership.member.has_reached_goals(journal.newest.source.as_ref())? =>
            {
                stop.run_until_cancelled(tokio::time::sleep(LOOK_AT_GROUP_EVERY)).await;
                continue;
            }
            Ok(End::Done) => {
                if let Some(footprint) =
                    definition.source.footprint().filter(|_| definition.source.properties().is_bounded)
                    && !stop.is_cancelled()
                {
                    footprint.tear_down(owner, journal.newest.source.as_ref(), false).await?;
                }
                return journal.end().await;
            }
            Ok(End::Again) => {
                (failures, diverged) = (0, BTreeMap::new());
                continue;
            }
            Err(error) => error,
        };
        // A successor breaks this process's connections, which is then only a symptom.
        let successor = journal.look_for_successor().await;
        let is_conflict = |error: &Error| matches!(error.kind(), Kind::Leased | Kind::GroupConflict);
        let is_overtaken = is_conflict(&error) || successor.as_ref().is_err_and(is_conflict);
        match successor {
            Err(fenced) if fenced.kind() == Kind::Fenced => return Err(fenced),
            _ if membership.is_some() && is_overtaken => {
                InternalEvent::GroupOvertook { error: error.to_string() }.emit();
                continue;
            }
            Err(leased) if leased.kind() == Kind::Leased => match stop.run_until_cancelled(journal.reclaim()).await {
                Some(Ok(())) => {
                    // The command may have been `inlet recopy`, whose copies are not to wait.
                    progress.backoff.clear();
                    continue;
                }
                Some(Err(trouble)) => error = trouble,
                None => return Ok(()),
            },
            // Until the lake answers, nobody knows whether the error is only such a symptom.
            Err(trouble) if trouble.kind() == Kind::Unreachable && error.kind() != Kind::Unreachable => error = trouble,
            _ => {}
        }
        if journal.newest.id > before {
            (failures, diverged) = (0, BTreeMap::new());
        }
        if let Some(table) = error.table().filter(|_| definition.source.can_copy_again())
            && diverged.insert(table.clone(), error.to_string()).is_none()
        {
            InternalEvent::TableDiverged { table: table.to_string(), cause: error.to_string() }.emit();
            continue;
        }
        failures += 1;
        let hopeless =
            !definition.source.properties().can_replay || (definition.once && failures > FAILURES_ALLOWED_ONCE);
        if error.kind() != Kind::Unreachable || hopeless {
            // The error that ends the run says more than one that follows from it.
            let _ = journal.end().await;
            return Err(error);
        }
        progress.note_trouble(Activity::Retrying, &error);
        let pause = (Duration::from_millis(250) * 2u32.pow(failures.min(8))).min(LONGEST_PAUSE);
        InternalEvent::Retrying { error: error.to_string(), pause: humantime::format_duration(pause).to_string() }
            .emit();
        if stop.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
            return Ok(());
        }
    }
}
