//! The main loop of a database source. It handles the log and the copied chunks, and sends barriers, one step at a
//! time.
//!
//! A *barrier* tells the pipeline that a checkpoint may be taken. A copy's *handover* is where the log ended once all
//! of its chunks had been read. The copy is finished when the log has been decoded up to there.

use std::collections::BTreeMap;

use tokio::time::{Instant, sleep_until};

use super::copier::{Copier, handle_message};
use super::{CopyLimits, LogReader, Tables, partial_copy};
use crate::changelog::{Change, TableId};
use crate::connector::{BarrierRequest, Requests, SourceContext, TableRequest};
use crate::error::Result;

/// Runs until the pipeline asks to stop or, with `--once`, until the log's present end is reached and no copy is left.
pub async fn follow<L: LogReader>(
    mut log: L,
    mut tables: Tables<L>,
    mut requests: Requests,
    start: &SourceContext,
    limits: CopyLimits,
) -> Result<()> {
    for id in tables.copies.tables_needing_copy() {
        let reason = tables.copies.reason_for_copy(&id);
        log.copy_again(&mut tables, &id, reason).await?;
    }
    while let Some(request) = requests.try_next_table_request() {
        handle_table_request(request, &mut log, &mut tables).await?;
    }
    let began = start.env.now();
    let stop_position = if start.once { Some(log.end_position().await?) } else { None };
    let mut copier = Copier::new(limits, start.memory);
    // The first barrier stores where the log and the copies start.
    let mut request = Some(BarrierRequest::Checkpoint);
    let (mut last_handover, mut next_pause_end, mut copies_go_next) = (None, None, false);
    let mut next_partial_start = None;
    loop {
        // These tables have had a value that their column's type in the lake cannot hold.
        while let Some(id) = tables.copies.outgrown_tables.pop_first() {
            let reason = tables.copies.reason_for_copy(&id);
            log.copy_again(&mut tables, &id, reason).await?;
        }
        if std::mem::take(&mut tables.copies.needs_planning) {
            copier.schedule(&log, &tables);
            last_handover = tables.copies.plan_handovers(&mut log).await?;
            next_pause_end = first_pause_end(&tables);
            next_partial_start = partial_copy::first_start(&tables);
        }
        if !log.in_transaction() {
            let copies_can_end = last_handover.as_ref().is_some_and(|position| log.decoded_position() >= position);
            let is_caught_up = stop_position.as_ref().is_some_and(|position| log.decoded_position() >= position)
                && !log.may_start_copies();
            let copies_can_start = next_partial_start.as_ref().is_some_and(|start| log.decoded_position() >= start);
            if request.is_some() || copies_can_start || copies_can_end || (is_caught_up && tables.copies.is_empty()) {
                while let Some(request) = requests.try_next_table_request() {
                    handle_table_request(request, &mut log, &mut tables).await?;
                }
                start_deferred_copies(&mut log, &mut tables).await?;
                log.reconcile_tables(&mut tables).await?;
                tables.send_all_rows().await?;
                partial_copy::start_due(&mut tables, log.decoded_position()).await?;
                if !tables.copies.outgrown_tables.is_empty() {
                    continue;
                }
                for (id, backlog) in tables.copies.take_finished(log.decoded_position()) {
                    tables.output.send_change(&id, Change::CopyFinished).await?;
                    tables.send_backlog(&id, backlog).await?;
                }
                // A table that has outgrown its types in the middle of its backlog must not be published.
                if !tables.copies.outgrown_tables.is_empty() {
                    continue;
                }
                if !tables.copies.tables_needing_copy().is_empty() {
                    // A source may have postponed a copy until the copies that have just finished were done.
                    log.reconcile_tables(&mut tables).await?;
                }
                let must_stop = request.take() == Some(BarrierRequest::Stop);
                let last = must_stop || (is_caught_up && tables.copies.is_empty() && !log.may_start_copies());
                if last && !must_stop {
                    tables.metrics.lag.advance_read_up_to(began);
                }
                let state = tables.checkpoint_state(&log)?;
                tables.output.send_barrier(state, last).await?;
                tables.is_first_start = false;
                if !last {
                    copier.requeue_blocked_jobs(&mut tables);
                    continue;
                }
                // The last checkpoint may show the pipeline that a table needs another copy.
                if !must_stop && let Some(request) = requests.next_table_request().await {
                    handle_table_request(request, &mut log, &mut tables).await?;
                    continue;
                }
                drop(copier);
                return log.close().await;
            }
        }
        // The log and the copies alternate in a fixed order, so that a simulation can be replayed.
        if std::mem::take(&mut copies_go_next)
            && let Ok(message) = copier.messages.try_recv()
        {
            handle_message(message, &mut log, &mut tables).await?;
            continue;
        }
        tokio::select! {
            biased;
            asked = requests.next(), if request != Some(BarrierRequest::Stop) => request = Some(asked),
            () = sleep_until_or_forever(next_pause_end), if request.is_none() => request = Some(BarrierRequest::Checkpoint),
            received = log.receive() => {
                received?;
                copies_go_next = true;
                if let Err(error) = log.decode(&mut tables).await {
                    return Err(error.with_context(format!("cannot follow the log after {}", log.position().0)));
                }
            }
            Some(message) = copier.messages.recv() => handle_message(message, &mut log, &mut tables).await?,
        }
    }
}

/// Applies a truncate. An unfinished copy starts over, because chunks that were read before the truncate cannot be
/// distinguished from later ones.
pub async fn truncate<L: LogReader>(log: &mut L, tables: &mut Tables<L>, id: &TableId) -> Result<()> {
    match tables.copies.is_copying(id) {
        true => log.copy_again(tables, id, "it was truncated").await,
        false => tables.send(id, Change::Truncate).await,
    }
}

/// Handles a request from the pipeline. The log must be between two transactions.
async fn handle_table_request<L: LogReader>(request: TableRequest, log: &mut L, tables: &mut Tables<L>) -> Result<()> {
    match request {
        TableRequest::Copy(reasons) => start_requested_copies(reasons, log, tables).await,
        TableRequest::SetAside(id, cause) if tables.get(&id).is_some() => tables.put_aside(&id, cause).await,
        TableRequest::SetAside(..) => Ok(()),
        TableRequest::Retry(ids) => {
            let ids = Vec::from_iter(ids.into_iter().filter(|id| tables.get(id).is_none()));
            tables.set_aside.retain(|id, _| ids.binary_search(id).is_err());
            log.retry_tables(tables, &ids).await
        }
    }
}

async fn start_requested_copies<L: LogReader>(
    reasons: BTreeMap<TableId, String>,
    log: &mut L,
    tables: &mut Tables<L>,
) -> Result<()> {
    log.note_requested_copies(&reasons);
    for (id, reason) in reasons {
        // A source may have to postpone the copy. Marking the table first makes sure that the copy is not forgotten.
        if tables.mark_needs_copy(&id) {
            log.copy_again(tables, &id, &reason).await?;
        }
        let is_followed = tables.get(&id).is_some();
        tables.output.answer_copy_request(id, is_followed).await?;
    }
    Ok(())
}

async fn sleep_until_or_forever(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

/// When the first of the deferred copies may start.
fn first_pause_end<L: LogReader>(tables: &Tables<L>) -> Option<Instant> {
    tables
        .copies
        .deferred_copies()
        .iter()
        .map(|(id, _)| tables.backoff.pause_end(id).unwrap_or_else(Instant::now))
        .min()
}

async fn start_deferred_copies<L: LogReader>(log: &mut L, tables: &mut Tables<L>) -> Result<()> {
    let mut due = tables.copies.deferred_copies();
    due.retain(|(id, _)| tables.backoff.pause_end(id).is_none());
    for (id, reason) in due {
        log.copy_again(tables, &id, &reason).await?;
    }
    Ok(())
}
