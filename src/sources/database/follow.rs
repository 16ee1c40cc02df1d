//! The loop of a database source: log, copied chunks and barriers, one at a time.

use tokio::time::{Instant, sleep_until};

use super::copier::Copier;
use super::copy::Chunks;
use super::{CopyLimits, Log, Tables};
use crate::changelog::{Change, TableId};
use crate::connector::{Request, Requests, Start};
use crate::error::Result;

/// Runs until the pipeline asks to stop or, with `once`, until the log's present end is reached and no copy is left.
pub async fn follow<L: Log>(
    mut log: L,
    mut tables: Tables<L>,
    mut requests: Requests,
    start: &Start,
    limits: CopyLimits,
) -> Result<()> {
    for id in tables.void_copies() {
        let reason = tables.why_void(&id);
        log.copy_again(&mut tables, &id, reason).await?;
    }
    for (id, reason) in &start.diverged {
        if tables.void_copy(id) {
            log.copy_again(&mut tables, id, reason).await?;
        }
    }
    let goal = if start.once { Some(log.end().await?) } else { None };
    let mut copier = Copier::new(limits);
    // The first barrier stores where the log and the copies start.
    let mut request = Some(Request::Checkpoint);
    let (mut last_handover, mut next_pause_end, mut is_copies_turn) = (None, None, false);
    loop {
        while let Some(id) = tables.outgrown.pop_first() {
            let reason = tables.why_void(&id);
            log.copy_again(&mut tables, &id, reason).await?;
        }
        if std::mem::take(&mut tables.copies_changed) {
            copier.schedule(&log, &tables);
            last_handover = plan_handovers(&mut log, &mut tables).await?;
            next_pause_end = first_pause_end(&tables);
        }
        if !log.in_transaction() {
            let copies_can_end = last_handover.as_ref().is_some_and(|mark| log.reached() >= mark);
            let at_goal = goal.as_ref().is_some_and(|goal| log.reached() >= goal) && !log.is_checking();
            if request.is_some() || copies_can_end || (at_goal && tables.copies.is_empty()) {
                start_deferred_copies(&mut log, &mut tables).await?;
                log.review(&mut tables).await?;
                tables.send_all_rows().await?;
                if !tables.outgrown.is_empty() {
                    continue;
                }
                finish_copies(&log, &mut tables).await?;
                if !tables.void_copies().is_empty() {
                    // A source can hold a copy back until those that have just ended are through.
                    log.review(&mut tables).await?;
                }
                let last = request.take() == Some(Request::Stop) || (at_goal && tables.copies.is_empty());
                let state = tables.state(&log)?;
                tables.output.barrier(state, last).await?;
                if last {
                    drop(copier);
                    return log.close().await;
                }
                continue;
            }
        }
        // The log and the copies take turns, and not by chance, so that a simulation can be replayed.
        if std::mem::take(&mut is_copies_turn)
            && let Ok(note) = copier.notes.try_recv()
        {
            note.apply(&mut log, &mut tables).await?;
            continue;
        }
        tokio::select! {
            biased;
            asked = requests.next(), if request != Some(Request::Stop) => request = Some(asked),
            () = until(next_pause_end), if request.is_none() => request = Some(Request::Checkpoint),
            received = log.receive() => {
                received?;
                is_copies_turn = true;
                if let Err(error) = log.decode(&mut tables).await {
                    return Err(error.within(format!("cannot follow the log after {}", log.position().0)));
                }
            }
            Some(note) = copier.notes.recv() => note.apply(&mut log, &mut tables).await?,
        }
    }
}

/// Chunks that were read before a truncate cannot be told from later ones, so a copy starts over.
pub async fn truncate<L: Log>(log: &mut L, tables: &mut Tables<L>, id: &TableId) -> Result<()> {
    match tables.is_copying(id) {
        true => log.copy_again(tables, id, "it was truncated").await,
        false => tables.send(id, Change::Truncate).await,
    }
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

/// When the first of the copies that wait may start.
fn first_pause_end<L: Log>(tables: &Tables<L>) -> Option<Instant> {
    let waiting = tables.copies.keys().filter(|id| tables.is_waiting(id));
    waiting.map(|id| tables.backoff.pause_end(id).unwrap_or_else(Instant::now)).min()
}

async fn start_deferred_copies<L: Log>(log: &mut L, tables: &mut Tables<L>) -> Result<()> {
    let waiting = tables.copies.iter().filter_map(|(id, copy)| Some((id.clone(), copy.deferred.clone()?)));
    for (id, reason) in Vec::from_iter(waiting.filter(|(id, _)| tables.backoff.pause_end(id).is_none())) {
        log.copy_again(tables, &id, &reason).await?;
    }
    Ok(())
}

/// Gives each copy whose chunks are done its handover. Returns the last of these once every copy has one.
async fn plan_handovers<L: Log>(log: &mut L, tables: &mut Tables<L>) -> Result<Option<L::Mark>> {
    for copy in tables.copies.values_mut().filter(|copy| copy.chunks == Chunks::Done && copy.handover.is_none()) {
        copy.handover = Some(log.end().await?);
    }
    let under_way = tables.copies.values().filter(|copy| copy.chunks != Chunks::Void && copy.deferred.is_none());
    let handovers: Option<Vec<L::Mark>> = under_way.map(|copy| copy.handover.clone()).collect();
    Ok(handovers.and_then(|marks| marks.into_iter().max()))
}

async fn finish_copies<L: Log>(log: &L, tables: &mut Tables<L>) -> Result<()> {
    let passed =
        tables.copies.extract_if(.., |_, copy| copy.handover.as_ref().is_some_and(|mark| log.reached() >= mark));
    for id in Vec::from_iter(passed.map(|(id, _)| id)) {
        tables.copies_changed = true;
        tables.output.change(&id, Change::CopyFinished).await?;
    }
    Ok(())
}
