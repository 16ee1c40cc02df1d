//! A *session* is the part of a run that uses one connection to the source and one open sink. It recovers from the
//! newest record. It then forwards changes and takes checkpoints, until the source ends or an error occurs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::journal::{Record, Writer};
use super::membership::{Contribution, GroupMembership};
use super::table_states::{Due, TableStates};
use super::{Definition, Progress};
use crate::changelog::{SourceState, TableId};
use crate::connector::{
    Assignment, CatchUp, Control, Link, Message, Owner, Request, Role, Sink, SinkContext, Start, TableRequest,
};
use crate::environment::{Environment, Job};
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::routing::{Router, RoutingContext, Rules};
use crate::storage::Folder;

const LOOK_FOR_SUCCESSOR_EVERY: Duration = Duration::from_secs(2);
/// How long a stop waits for the source to reach the end of a transaction.
const STOP_TIMEOUT: Duration = Duration::from_secs(8);
/// How long the source gets to acknowledge the last checkpoint to its server.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a stop waits for the sink's maintenance.
const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    /// The source has reached its end, or the run was stopped.
    Done,
    /// The consumer group has given this process other partitions, which the next session reads.
    Reassigned,
}

/// What all sessions of a run share.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    pub definition: &'a Definition,
    pub warehouse: &'a Folder,
    pub owner: &'a Owner,
    pub env: &'a Environment,
    pub progress: &'a Progress,
    pub stop: &'a CancellationToken,
}

/// Runs one session. `diverged` has the sink's tables whose divergence has ended an earlier session, each with the
/// reason.
pub(super) async fn run_session(
    run: Run<'_>,
    writer: &mut Writer,
    mut membership: Option<&mut GroupMembership>,
    tables: &mut TableStates,
    diverged: &BTreeMap<TableId, String>,
) -> Result<End> {
    tables.begin_session();
    let mut assignment = None;
    if let Some(membership) = &mut membership {
        match run.stop.run_until_cancelled(membership.begin_session(writer)).await {
            Some(assigned) if !run.stop.is_cancelled() => assignment = Some(assigned?),
            _ => return Ok(End::Done),
        }
    }
    let mut session = Session::recover(run, writer, membership, tables).await?;
    let outcome = session.read(assignment, diverged).await;
    // These errors end the run, so this session must still publish the last checkpoint's views. After any other error,
    // the next session or another process publishes them.
    let is_still_responsible = |error: &Error| matches!(error.kind(), Kind::Usage | Kind::Setup | Kind::Data);
    match &outcome {
        Ok(_) => session.sink.finish_publishing().await?,
        // An error from publishing is ignored, because the error that ends the run is more informative.
        Err(error) if is_still_responsible(error) => drop(session.sink.finish_publishing().await),
        Err(_) => {}
    }
    outcome
}

struct Session<'a> {
    run: Run<'a>,
    writer: &'a mut Writer,
    membership: Option<&'a mut GroupMembership>,
    tables: &'a mut TableStates,
    router: Router,
    rules: Rules,
    sink: Box<dyn Sink>,
    /// The source's tables, which count toward the limit on their number.
    admitted: BTreeSet<TableId>,
}

impl<'a> Session<'a> {
    /// Opens the sink, and finishes the commit of the newest record.
    async fn recover(
        run: Run<'a>,
        writer: &'a mut Writer,
        membership: Option<&'a mut GroupMembership>,
        tables: &'a mut TableStates,
    ) -> Result<Self> {
        let Run { definition, warehouse, env, progress, .. } = run;
        writer.look_for_successor().await?;
        let record = &writer.newest;
        progress.resume_from(record.report.clone());
        let mut sink = definition.sink.open(&SinkContext {
            warehouse,
            env,
            pipeline: &definition.name,
            identity: &record.identity,
            memory: definition.memory,
            source_can_copy_again: definition.source.can_copy_again(),
            role: membership.as_ref().map_or(Role::Alone, |membership| membership.role),
        })?;
        let mut router = Router::new(&definition.name, env, progress.gauges.clone());
        let rules = router.recover(record.routing.as_ref(), &definition.rules, sink.as_mut())?;
        sink.recover(record.sink.as_ref()).await?;
        let mut session = Self { run, writer, membership, tables, router, rules, sink, admitted: BTreeSet::new() };
        session.commit().await?;
        // A view that cannot be published must fail the session before one of its checkpoints counts as progress.
        session.sink.finish_publishing().await?;
        Ok(session)
    }

    /// Starts the source, and writes its changes to the sink until the session ends.
    async fn read(&mut self, assignment: Option<Assignment>, diverged: &BTreeMap<TableId, String>) -> Result<End> {
        let (mut control, mut reading) = self.start_source(assignment, diverged);
        let Some((last_state, end)) = self.follow(&mut control, &mut reading).await? else {
            tracing::warn!("stopped without a last checkpoint; the next run carries on from the one before");
            return Ok(End::Done);
        };
        // Closing the channels makes the source acknowledge the last checkpoint to its server. If that fails, the next
        // run does it.
        drop(control);
        let _ = timeout(ACKNOWLEDGEMENT_TIMEOUT, reading).await;
        if end == End::Reassigned && !self.run.stop.is_cancelled() {
            return Ok(end);
        }
        if self.catch_up(CatchUp::Fully).await? {
            // This checkpoint advances the snapshot set to the compacted snapshots, which lets the older snapshots
            // expire.
            self.checkpoint(last_state).await?;
            self.catch_up(CatchUp::Fully).await?;
        }
        Ok(End::Done)
    }

    /// Starts the source on its own thread. The request for all needed copies is queued first, so the source starts
    /// these copies before it reads any of its log.
    fn start_source(
        &mut self,
        assignment: Option<Assignment>,
        diverged: &BTreeMap<TableId, String>,
    ) -> (Control, Job<()>) {
        let Run { definition, owner, env, progress, .. } = self.run;
        let (link, control) = Link::new(Start {
            owner: owner.clone(),
            pipeline: definition.name.clone(),
            resume: self.writer.newest.source.clone(),
            once: definition.once,
            take_over: definition.take_over,
            old_images: self.sink.wants_old_images() || self.rules.want_old_images(),
            follows_removals: self.rules.follows_removals(),
            masks: self.rules.open_masks(),
            limits: definition.limits,
            env: env.clone(),
            gauges: progress.gauges.clone(),
            backoff: progress.backoff.clone(),
        });
        if let Some(request) = self.due_copies(Due::All, diverged.clone()) {
            control.queue(request);
        }
        let source = definition.source.clone();
        let reading = match assignment {
            Some(assignment) => Job::spawn_reader((assignment.read)(link)),
            None => Job::spawn_reader(async move { source.run(link).await }),
        };
        (control, reading)
    }

    /// The session's main loop. Returns the state at the source's last barrier, or `None` if a stop has timed out.
    async fn follow(&mut self, control: &mut Control, reading: &mut Job<()>) -> Result<Option<(SourceState, End)>> {
        let (stop, interval) = (self.run.stop, self.run.definition.checkpoint_interval);
        let (mut checkpoints, mut journal_polls) = (timer(interval), timer(LOOK_FOR_SUCCESSOR_EVERY));
        let (mut is_stopping, mut has_interval_passed, mut end) = (false, false, End::Done);
        let mut stop_deadline = std::pin::pin!(sleep(STOP_TIMEOUT));
        loop {
            tokio::select! {
                // Messages have the lowest priority, because a busy source would otherwise starve the other branches. A
                // fixed order also lets a simulation be replayed.
                biased;
                _ = checkpoints.tick(), if !is_stopping => {
                    has_interval_passed = true;
                    control.request(Request::Checkpoint);
                }
                _ = journal_polls.tick() => {
                    self.writer.look_for_successor().await?;
                    if self.writer.journal.take_request_for_checkpoint().await? {
                        checkpoints.reset_immediately();
                    }
                    journal_polls.reset();
                }
                () = reassigned(&mut self.membership), if end == End::Done => {
                    end = End::Reassigned;
                    control.request(Request::Stop);
                }
                () = stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    control.request(Request::Stop);
                    stop_deadline.as_mut().reset(Instant::now() + STOP_TIMEOUT);
                }
                () = &mut stop_deadline, if is_stopping => return Ok(None),
                () = self.sink.needs_maintenance() => self.sink.maintain().await?,
                message = control.next() => match message {
                    Some(Message::Barrier { state, last }) => {
                        let due = match std::mem::take(&mut has_interval_passed) {
                            _ if last => Due::All,
                            true => Due::NotPaused,
                            false => Due::PassedOver,
                        };
                        let took = self.handle_barrier(state.clone(), due, control).await?;
                        // A source that has reached its end by itself still accepts requests for copies.
                        if last && (stop.is_cancelled() || !self.tables.awaits_answer()) {
                            return Ok(Some((state, end)));
                        }
                        if !self.catch_up(CatchUp::Enough).await? {
                            return Ok(None);
                        }
                        // Even if checkpoints take longer than their interval, at least half of the time is left for
                        // reading.
                        checkpoints.reset_after(interval.saturating_sub(took).max(took));
                    }
                    Some(message) => {
                        self.handle_message(message).await?;
                        if self.pass_over_diverged_tables().await? {
                            control.request(Request::Checkpoint);
                        }
                    }
                    None => return reading.await.and(Err(Error::internal("the source ended early"))),
                },
            }
        }
    }

    /// Handles any message but a barrier.
    async fn handle_message(&mut self, message: Message) -> Result<()> {
        let (rules, sink) = (&mut self.rules, self.sink.as_mut());
        match message {
            Message::Resumed(table, schema, masks) => {
                rules.update_masks(masks);
                if self.writer.newest.report.copies.contains_key(&table.to_string()) {
                    self.tables.resume_copy(&table);
                }
                self.admitted.insert(table.clone());
                self.router.note_resumed(table, schema);
            }
            Message::Masks(changed) => {
                self.router.resume(&mut RoutingContext { rules, sink }).await?;
                rules.update_masks(changed);
            }
            Message::Change(table, change) => {
                self.run.definition.limits.admit(&mut self.admitted, &table, &change)?;
                self.tables.observe(&table, &change);
                if !rules.withholds(&table) {
                    self.run.progress.observe(&table, &change);
                }
                self.router.apply(table, change, &mut RoutingContext { rules, sink }).await?;
            }
            Message::Widened(table, alteration) => {
                self.router.widen(table, alteration, &mut RoutingContext { rules, sink }).await?;
            }
            Message::PositionLost => sink.rescue_rows().await?,
            Message::CopyRequestAnswered { table, is_followed } => self.tables.note_answer(table, is_followed),
            Message::Barrier { .. } => return Err(Error::internal("a barrier was taken for a change")),
        }
        Ok(())
    }

    /// Takes a checkpoint, and asks the source for the copies that are `due`. Returns how long the checkpoint took.
    async fn handle_barrier(&mut self, state: SourceState, due: Due, control: &Control) -> Result<Duration> {
        let began = Instant::now();
        self.router.resume(&mut RoutingContext { rules: &self.rules, sink: self.sink.as_mut() }).await?;
        self.sink.check_rows().await?;
        self.pass_over_diverged_tables().await?;
        // This comes before the checkpoint, whose report names the tables that have to wait for their copy.
        let request = self.due_copies(due, BTreeMap::new());
        let position = state.position.clone();
        self.checkpoint(state).await?;
        let took = began.elapsed();
        self.tables.note_checkpoint();
        self.run.progress.note_checkpoint(self.run.env.now(), took);
        control.acknowledge(&position);
        if let Some(request) = request.filter(|_| !self.run.stop.is_cancelled()) {
            control.queue(request);
            control.request(Request::Checkpoint);
        }
        Ok(took)
    }

    /// Makes routing skip the changes of each table that the sink has rolled back to the last checkpoint. The routing
    /// state in the next record then says that these tables need a copy. Returns whether there were any such tables.
    async fn pass_over_diverged_tables(&mut self) -> Result<bool> {
        let mut found = false;
        while let Some((table, error)) = self.sink.take_diverged() {
            let (cause, context) =
                (error.to_string(), &mut RoutingContext { rules: &self.rules, sink: self.sink.as_mut() });
            if !self.router.pass_over(&table, &cause, context).await? {
                return Err(error);
            }
            InternalEvent::TableDiverged { table: table.to_string(), cause }.emit();
            found = true;
        }
        Ok(found)
    }

    /// Returns the request for the copies that are `due`. The candidates are the `diverged` tables, and the tables for
    /// which routing or the sink needs a copy.
    fn due_copies(&mut self, due: Due, mut diverged: BTreeMap<TableId, String>) -> Option<TableRequest> {
        if !self.run.definition.source.can_copy_again() {
            return None;
        }
        diverged.extend(self.sink.tables_needing_copy());
        self.tables.note_needs(self.router.sources_needing_copy(diverged));
        self.tables.request_copies(due, &self.run.progress.backoff)
    }

    async fn checkpoint(&mut self, state: SourceState) -> Result<()> {
        let routing = self.router.prepare(&mut RoutingContext { rules: &self.rules, sink: self.sink.as_mut() }).await?;
        let sink = Some(self.sink.prepare(self.writer.newest.id.next()).await?);
        let report = self.run.progress.report().unwrap_or_default();
        if let Some(membership) = &mut self.membership {
            let own = Contribution { state, routing, report };
            return match membership.store(self.writer, self.sink.as_mut(), own).await? {
                true => self.commit().await,
                // This member has added nothing. But if it is the leader, it may have to compact and publish the other
                // members' rows.
                false => self.sink.commit().await.map(drop),
            };
        }
        let (newest, source) = (&self.writer.newest, Some(state));
        if (&source, &routing, &sink) == (&newest.source, &newest.routing, &newest.sink) {
            return Ok(());
        }
        let record = Record { source, routing, sink, report, ..newest.clone() };
        self.writer.append(record).await?;
        self.commit().await
    }

    /// Commits the newest record to the sink, and publishes its snapshot set.
    async fn commit(&mut self) -> Result<()> {
        let set = self.writer.publish(self.sink.commit().await?).await?;
        self.run.progress.note_snapshot_set(&self.writer.newest, set);
        Ok(())
    }

    /// Waits for the sink's maintenance. Returns false if a stop cut the wait short, after which the sink may only
    /// finish publishing.
    async fn catch_up(&mut self, until: CatchUp) -> Result<bool> {
        let stop = self.run.stop;
        let deadline = async {
            stop.cancelled().await;
            sleep(MAINTENANCE_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            done = self.sink.catch_up(until) => done.map(|()| true),
            () = deadline => Ok(false),
        }
    }
}

/// A timer whose first tick comes after one period.
fn timer(period: Duration) -> Interval {
    let mut timer = interval_at(Instant::now() + period, period);
    timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    timer
}

async fn reassigned(membership: &mut Option<&mut GroupMembership>) {
    match membership {
        Some(membership) => membership.member.reassigned().await,
        None => std::future::pending().await,
    }
}
