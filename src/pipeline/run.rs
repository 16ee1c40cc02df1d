//! Runs a pipeline to its end, starting again from the last checkpoint whenever a connection fails or a
//! table turns out to need a new copy.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::heart::Heart;
use super::journal::{Journal, Writer};
use super::seat::Seat;
use super::session::{End, Run, Session};
use super::{Activity, Definition, Progress};
use crate::error::{Kind, Result};
use crate::host::Host;
use crate::routing::{Router, plan};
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
    host: &Host,
    progress: &Progress,
    stop: &CancellationToken,
) -> Result<()> {
    let start = async {
        // A process that cannot reach the source must not fence one that can.
        definition.source.check().await?;
        let journal = Journal::new(warehouse, &definition.name);
        if definition.rules.depend_on_tables()
            && let Some(tables) = definition.source.survey().await?
        {
            let record = journal.newest_record().await?;
            let stored = record.as_ref().and_then(|record| record.routing.as_ref());
            plan(&tables, &definition.rules, (record.is_none(), stored), host).await?;
        }
        journal.probe(host).await?;
        let (kinds, reads_once) = ([definition.source.kind(), definition.sink.kind()], !definition.source.can_replay());
        Writer::take_over(journal, kinds, reads_once, definition.group.as_deref(), host).await
    };
    let Some(mut journal) = stop.run_until_cancelled(start).await.transpose()? else { return Ok(()) };
    tracing::info!(
        "pipeline `{}`: {} into {}",
        definition.name,
        definition.source.describe(),
        definition.sink.describe(warehouse)
    );
    let process = host.uuid().simple().to_string();
    let mut seat = match &definition.group {
        Some(group) => {
            Some(Seat::new(definition.source.join(group, definition.once).await?, &process, warehouse, host))
        }
        None => None,
    };
    let heart = Heart::start(&journal, &process, progress, host).await?;
    let outcome = run_sessions(Run { definition, warehouse, host, progress, stop }, &mut journal, &mut seat).await;
    if let Some(seat) = seat {
        seat.member.leave().await;
    }
    heart.stop(outcome.as_ref().err()).await;
    outcome
}

async fn run_sessions(run: Run<'_>, journal: &mut Writer, seat: &mut Option<Seat>) -> Result<()> {
    let Run { definition, host, progress, stop, .. } = run;
    let (mut failures, mut diverged) = (0, BTreeMap::new());
    loop {
        let before = journal.newest.id;
        let router = Router::new(&definition.name, host, progress.gauges.clone());
        let session = Session { run, journal, seat: seat.as_mut(), diverged: &diverged, router };
        let mut error = match session.run().await {
            Ok(End::Done)
                if let Some(seat) = seat.as_ref().filter(|_| !stop.is_cancelled())
                    && !seat.member.has_reached_goals(journal.newest.source.as_ref())? =>
            {
                stop.run_until_cancelled(tokio::time::sleep(LOOK_AT_GROUP_EVERY)).await;
                continue;
            }
            Ok(End::Done) => {
                if definition.source.is_bounded() && !stop.is_cancelled() {
                    definition.source.finish(&journal.newest.identity, &definition.name).await?;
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
        let is_overtaken = error.kind() == Kind::Lent || successor.as_ref().is_err_and(|it| it.kind() == Kind::Lent);
        match successor {
            Err(fenced) if fenced.kind() == Kind::Fenced => return Err(fenced),
            _ if seat.is_some() && is_overtaken => {
                tracing::info!("{error}; reading again from the group's newest checkpoint");
                continue;
            }
            Err(lent) if lent.kind() == Kind::Lent => match stop.run_until_cancelled(journal.reclaim()).await {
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
            continue;
        }
        failures += 1;
        let hopeless = !definition.source.can_replay() || (definition.once && failures > FAILURES_ALLOWED_ONCE);
        if error.kind() != Kind::Unreachable || hopeless {
            // The error that ends the run says more than one that follows from it.
            let _ = journal.end().await;
            return Err(error);
        }
        progress.note_trouble(Activity::Retrying, &error);
        let pause = (Duration::from_millis(250) * 2u32.pow(failures.min(8))).min(LONGEST_PAUSE);
        tracing::warn!("{error}; trying again from the last checkpoint in {}", humantime::format_duration(pause));
        if stop.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
            return Ok(());
        }
    }
}
