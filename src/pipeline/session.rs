//! A *session* is the part of a run that uses one connection to the source and one open sink. It recovers from the
//! newest *record*, which is the file in the pipeline's journal that stores a checkpoint. It then forwards changes and
//! takes checkpoints, until the source ends or an error occurs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::journal::{Binding, Record, Writer};
use super::membership::{GroupMembership, MemberCheckpoint};
use super::rest::Rest;
use super::table_states::{CopyStep, DueCopies, TableStates};
use super::{Definition, Progress, SetAsideTable, dead_letters};
use crate::changelog::{Change, ChangeBatch, SourceState, TableId};
use crate::connector::{
    Assignment, BarrierRequest, CatchUp, Control, Link, MaintenanceShare, Message, ResourceOwner, Role, SetAside, Sink,
    SinkContext, SourceContext, TableRequest,
};
use crate::environment::{Environment, Job};
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::routing::{Router, RoutingContext, Rules, routed_tables};
use crate::storage::Folder;

const FENCING_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How often in each checkpoint interval a member of a group polls for the other members' commits. A row reaches the
/// views after one checkpoint, one poll by the member that compacts its bucket, and one poll by the leader. That leaves
/// a third of an interval for the work itself, if the views are to be within two intervals of the source.
const GROUP_POLLS_PER_INTERVAL: u32 = 3;
/// How long a stop waits for the source to reach the end of a transaction.
const STOP_TIMEOUT: Duration = Duration::from_secs(8);
/// How long the source gets to acknowledge the last checkpoint to its server.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a stop waits for the sink's maintenance.
const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum SessionEnd {
    /// The source has reached its end, or the run was stopped.
    Done,
    /// The consumer group has given this process other partitions, which the next session reads.
    Reassigned,
}

/// What all sessions of a run share.
#[derive(Clone, Copy)]
pub(super) struct RunContext<'a> {
    pub definition: &'a Definition,
    pub warehouse: &'a Folder,
    pub owner: &'a ResourceOwner,
    pub binding: &'a Binding,
    pub env: &'a Environment,
    pub progress: &'a Progress,
    pub stop: &'a CancellationToken,
}

impl RunContext<'_> {
    pub fn ends_by_itself(&self) -> bool {
        self.definition.once || self.definition.source.properties().is_bounded
    }
}

/// Runs one session. `diverged` has the sink's tables whose divergence has ended an earlier session, each with the
/// reason.
pub(super) async fn run_session(
    run: RunContext<'_>,
    writer: &mut Writer,
    mut membership: Option<&mut GroupMembership>,
    tables: &mut TableStates,
    diverged: &BTreeMap<TableId, String>,
) -> Result<SessionEnd> {
    let mut assignment = None;
    if let Some(membership) = &mut membership {
        match run.stop.run_until_cancelled(membership.begin_session(writer)).await {
            Some(assigned) if !run.stop.is_cancelled() => assignment = Some(assigned?),
            _ => return Ok(SessionEnd::Done),
        }
    }
    let share = assignment.as_ref().map(|assignment| assignment.maintenance_share.clone()).unwrap_or_default();
    let mut session = Session::recover(run, writer, membership, share, tables).await?;
    let outcome = session.read(assignment, diverged).await;
    // These errors end the run, so this session must still publish the last checkpoint's Iceberg and Delta views. After
    // any other error, the next session or another process publishes them.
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
    run: RunContext<'a>,
    writer: &'a mut Writer,
    membership: Option<&'a mut GroupMembership>,
    tables: &'a mut TableStates,
    router: Router,
    rules: Rules,
    sink: Box<dyn Sink>,
    /// The source's tables, which count toward the limit on their number.
    source_tables: BTreeSet<TableId>,
    rest: Rest,
}

impl<'a> Session<'a> {
    /// Opens the sink, and finishes the commit of the newest record.
    async fn recover(
        run: RunContext<'a>,
        writer: &'a mut Writer,
        membership: Option<&'a mut GroupMembership>,
        maintenance_share: MaintenanceShare,
        tables: &'a mut TableStates,
    ) -> Result<Self> {
        let RunContext { definition, warehouse, env, progress, .. } = run;
        // Requests to a local disk cost nothing. The members of a group have to follow each other's checkpoints.
        let rest = Rest::new(warehouse.is_remote() && membership.is_none() && !run.ends_by_itself(), progress);
        // A process is *fenced* once another process has taken the pipeline over, or a command has paused it.
        writer.check_not_fenced().await?;
        // An earlier write of a record may have reported an error although it created the file. The check above then
        // updates `writer.newest` to that record, so the field must be read after the check.
        let record = &writer.newest;
        tables.begin_session(&record.report.set_aside);
        progress.resume_from(record.report.clone(), env.now());
        let mut sink = definition.sink.open(&SinkContext {
            warehouse,
            env,
            pipeline: &definition.name,
            identity: &record.identity,
            memory: definition.memory,
            source_can_copy_again: definition.source.can_copy_again(),
            role: membership.as_ref().map_or(Role::Alone, |membership| membership.role),
            maintenance_share,
        })?;
        let mut router = Router::new(&definition.name, env, progress.source_metrics.clone());
        let rules = router.recover(record.routing.as_ref(), &definition.rules, sink.as_mut())?;
        for table in &record.report.set_aside {
            router.note_set_aside(table.source.clone());
            progress.forget_copy(&table.source);
        }
        sink.recover(record.sink.as_ref()).await?;
        let mut session =
            Self { run, writer, membership, tables, router, rules, sink, source_tables: BTreeSet::new(), rest };
        session.commit().await?;
        // An Iceberg or Delta view that cannot be published must fail the session before any checkpoint counts as
        // progress.
        session.sink.finish_publishing().await?;
        Ok(session)
    }

    /// Starts the source, and writes its changes to the sink until the session ends.
    async fn read(
        &mut self,
        assignment: Option<Assignment>,
        diverged: &BTreeMap<TableId, String>,
    ) -> Result<SessionEnd> {
        let dead_letters = Box::pin(dead_letters::read_for_replay(self.run.definition, self.sink.as_mut())).await?;
        let (mut control, mut reading) = self.start_source(assignment, diverged, dead_letters);
        let Some((last_state, end)) = self.main_loop(&mut control, &mut reading).await? else {
            tracing::warn!("stopped without a last checkpoint; the next run carries on from the one before");
            return Ok(SessionEnd::Done);
        };
        // Closing the channels makes the source acknowledge the last checkpoint to its server. If that fails, the next
        // run does it.
        drop(control);
        let _ = timeout(ACKNOWLEDGEMENT_TIMEOUT, reading).await;
        if end == SessionEnd::Reassigned && !self.run.stop.is_cancelled() {
            return Ok(end);
        }
        if self.catch_up(CatchUp::UntilIdle).await? {
            // The snapshot set names the snapshot of each table that queries read. This checkpoint advances it to the
            // compacted snapshots, which lets the older snapshots expire.
            self.checkpoint(last_state).await?;
            if self.catch_up(CatchUp::UntilIdle).await? && self.is_leaving_group()? {
                until_stop_timeout(self.run.stop, Box::pin(self.follow_group(true))).await?;
            }
        }
        Ok(SessionEnd::Done)
    }

    /// Starts the source on its own thread. The requests for copies and for retries of set-aside tables are queued
    /// first, so that the source handles them before it reads any of its log.
    fn start_source(
        &mut self,
        assignment: Option<Assignment>,
        diverged: &BTreeMap<TableId, String>,
        dead_letters_to_replay: Vec<ChangeBatch>,
    ) -> (Control, Job<()>) {
        let RunContext { definition, owner, env, progress, .. } = self.run;
        let (link, control) = Link::new(SourceContext {
            owner: owner.clone(),
            pipeline: definition.name.clone(),
            resume_state: self.writer.newest.source.clone(),
            set_aside: self
                .tables
                .set_aside_tables()
                .map(|table| (table.source.clone(), table.cause.clone()))
                .collect(),
            once: definition.once,
            take_over: definition.take_over,
            accepts_new_server: definition.accepts_new_server,
            is_new_server: self.run.binding.is_from_replaced_server(&self.writer.newest),
            needs_old_images: self.sink.wants_old_images() || self.rules.needs_old_images(),
            whole_rows: self.sink.whole_rows_request(),
            rows_reach_lake_unchanged: self.rules.rows_reach_lake_unchanged(),
            forwards_truncates: self.rules.follows_truncates(),
            can_reuse_rows: self.sink.row_reuse().is_some(),
            dead_letters_to_replay,
            masks: self.rules.masks_for_source(),
            limits: definition.limits,
            memory: definition.memory,
            env: env.clone(),
            metrics: progress.source_metrics.clone(),
            backoff: progress.backoff.clone(),
        });
        let copies = self.due_copy_request(DueCopies::All, diverged.clone());
        for request in copies.into_iter().chain(self.tables.request_retries()) {
            control.queue_table_request(request);
        }
        let source = definition.source.clone();
        let reading = match assignment {
            Some(assignment) => Job::spawn_reader((assignment.read)(link)),
            None => Job::spawn_reader(async move { source.run(link).await }),
        };
        (control, reading)
    }

    /// The session's main loop. Returns the source's state at its last barrier (the message that marks a checkpoint),
    /// or `None` if a stop has timed out.
    async fn main_loop(
        &mut self,
        control: &mut Control,
        reading: &mut Job<()>,
    ) -> Result<Option<(SourceState, SessionEnd)>> {
        let (stop, interval) = (self.run.stop, self.run.definition.checkpoint_interval);
        let (mut checkpoints, mut journal_polls) = (timer(interval), timer(FENCING_CHECK_INTERVAL));
        let mut group_polls = timer((interval / GROUP_POLLS_PER_INTERVAL).max(Duration::from_millis(1)));
        let (mut is_stopping, mut has_interval_passed, mut end) = (false, false, SessionEnd::Done);
        let is_member = self.membership.is_some();
        let mut stop_deadline = std::pin::pin!(sleep(STOP_TIMEOUT));
        loop {
            tokio::select! {
                // Messages have the lowest priority, because a busy source would otherwise starve the other branches. A
                // fixed order also lets a simulation be replayed.
                biased;
                _ = checkpoints.tick(), if !is_stopping => {
                    has_interval_passed = true;
                    control.request_barrier(BarrierRequest::Checkpoint);
                }
                _ = journal_polls.tick() => {
                    if self.rest.take_due_poll() {
                        if self.writer.poll_for_checkpoint_request().await? {
                            self.rest.note_checkpoint_request();
                            checkpoints.reset_immediately();
                        }
                        // At rest, maintenance starts only here, where no command is known to hold a lease.
                        if self.rest.is_at_rest() && !self.catch_up(CatchUp::UntilWritable).await? {
                            return Ok(None);
                        }
                    }
                    journal_polls.reset();
                }
                () = wait_for_reassignment(&mut self.membership), if end == SessionEnd::Done => {
                    end = SessionEnd::Reassigned;
                    control.request_barrier(BarrierRequest::Stop);
                }
                () = stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    control.request_barrier(BarrierRequest::Stop);
                    stop_deadline.as_mut().reset(Instant::now() + STOP_TIMEOUT);
                }
                () = &mut stop_deadline, if is_stopping => return Ok(None),
                _ = group_polls.tick(), if is_member && !is_stopping => {
                    let began = Instant::now();
                    if !until_stop_timeout(stop, Box::pin(self.follow_group(false))).await? {
                        return Ok(None);
                    }
                    // As after a checkpoint, at least half of the time is left for reading.
                    let took = began.elapsed();
                    group_polls.reset_after(group_polls.period().saturating_sub(took).max(took));
                }
                () = self.sink.wait_for_maintenance() => self.sink.maintain().await?,
                message = control.next() => match message {
                    Some(Message::Barrier { state, is_last }) => {
                        // Tables whose changes are being skipped get their new copy at any barrier. Other tables get it
                        // once per interval, unless they are pausing between repeated copies, and at the last barrier.
                        let due = match std::mem::take(&mut has_interval_passed) {
                            _ if is_last => DueCopies::All,
                            true => DueCopies::NotPaused,
                            false => DueCopies::DiscardingOnly,
                        };
                        if is_last {
                            self.rest.note_last_barrier();
                            self.finish_rewrites().await?;
                        }
                        let took = self.handle_barrier(state.clone(), due, control).await?;
                        // A source that has reached its end by itself still accepts requests for copies.
                        if is_last && (stop.is_cancelled() || !self.tables.awaits_answer()) {
                            return Ok(Some((state, end)));
                        }
                        if !self.rest.is_at_rest() && !self.catch_up(CatchUp::UntilWritable).await? {
                            return Ok(None);
                        }
                        // Even if checkpoints take longer than their interval, at least half of the time is left for
                        // reading.
                        checkpoints.reset_after(interval.saturating_sub(took).max(took));
                    }
                    Some(message) => {
                        // A table that is set aside is reported again after each retry, which changes nothing.
                        if !matches!(&message, Message::SetAside(table, _) if self.tables.is_set_aside(table)) {
                            self.rest.note_message();
                        }
                        self.handle_message(message, control).await?;
                        if self.skip_diverged_tables().await? {
                            control.request_barrier(BarrierRequest::Checkpoint);
                        }
                    }
                    None => return reading.await.and(Err(Error::internal("the source ended early"))),
                },
            }
        }
    }

    /// Handles any message but a barrier.
    async fn handle_message(&mut self, message: Message, control: &Control) -> Result<()> {
        let (rules, sink) = (&mut self.rules, self.sink.as_mut());
        match message {
            Message::Resumed(table, schema, masks) => {
                rules.update_masks(masks);
                if self.writer.newest.report.copies.contains_key(&table.to_string()) {
                    self.tables.resume_copy(&table);
                }
                self.source_tables.insert(table.clone());
                self.router.note_resumed(table, schema);
            }
            Message::Masks(changed) => {
                // Before the masks change, `resume` sets up the transforms and routes of the tables that the source has
                // restored from the checkpoint. It does so only once for each table, so a repeated call does nothing.
                self.router.resume(&mut RoutingContext { rules, sink }).await?;
                rules.update_masks(changed);
            }
            Message::Change(table, change) if self.tables.should_ignore(&table, &change) => {}
            // Setting the table aside would not help with these changes, so an error ends the session. A cascade
            // modifies other tables. After a `Drop` or a `Release`, the pipeline no longer follows the table, so it
            // could not retry it.
            Message::Change(table, change @ (Change::Cascade(_) | Change::Drop | Change::Release)) => {
                self.apply_change(&table, change).await?;
            }
            Message::Change(table, change) => {
                if let Err(error) = self.apply_change(&table, change).await {
                    self.fail_table(table, error, control).await?;
                }
            }
            Message::Widened(table, _) if self.tables.is_set_aside(&table) => {}
            Message::Widened(table, alteration) => {
                let widened = self.router.widen(table.clone(), alteration, &mut RoutingContext { rules, sink }).await;
                if let Err(error) = widened {
                    self.fail_table(table, error, control).await?;
                }
            }
            Message::SetAside(table, cause) => self.set_aside(table, cause, true).await?,
            Message::PositionLost => self.keep_rows_before_new_copies().await?,
            Message::CopyRequestAnswered { table, is_followed } => self.tables.record_copy_answer(table, is_followed),
            Message::Barrier { .. } => return Err(Error::internal("a barrier was taken for a change")),
        }
        Ok(())
    }

    /// Called when the source cannot continue its log from the checkpoint, and is about to copy its tables again. The
    /// database may have been restored from an older backup, so the sink may have the only copy of the newer rows. This
    /// makes the sink keep its committed rows permanently, which the lake does with tags.
    ///
    /// The database may also have lost the changes that are deferred until a background rewrite ends. So the rewrites
    /// are finished first, and those changes are committed in a checkpoint that repeats the last source position.
    async fn keep_rows_before_new_copies(&mut self) -> Result<()> {
        if let Some(state) = self.writer.newest.source.clone()
            && self.finish_rewrites().await?
        {
            self.checkpoint(state).await?;
        }
        let has_rewrites = self.sink.wait_for_rewrites().now_or_never() != Some(false);
        if has_rewrites && self.run.stop.is_cancelled() {
            return Err(Error::unreachable("the run was stopped before its new copies began").help("run again"));
        }
        self.sink.keep_committed_rows().await?;
        self.router.note_lost_position(&mut RoutingContext { rules: &self.rules, sink: self.sink.as_mut() }).await
    }

    async fn apply_change(&mut self, table: &TableId, change: Change) -> Result<()> {
        self.run.definition.limits.check_change(&mut self.source_tables, table, &change)?;
        self.run.progress.observe(table, &change);
        let step = CopyStep::of(&change);
        let context = &mut RoutingContext { rules: &self.rules, sink: self.sink.as_mut() };
        self.router.apply(table.clone(), change, context).await?;
        self.tables.observe(table, step);
        Ok(())
    }

    /// Sets aside a table whose change could not be applied. Returns the error instead if it has to end the session.
    async fn fail_table(&mut self, table: TableId, error: Error, control: &Control) -> Result<()> {
        let definition = self.run.definition;
        // At a pipeline's very first start, a setting that does not fit a table is a mistake in the user's command.
        let is_refusal = error.kind() == Kind::Usage && self.writer.newest.source.is_none();
        if !error.is_table_fault() || is_refusal || !definition.source.can_copy_again() {
            return Err(error);
        }
        let cause = SetAside::failed(&error);
        self.set_aside(table.clone(), cause.clone(), false).await?;
        // Every checkpoint record lists the tables that are set aside, so their number has to be limited too.
        definition.limits.check_tables(&table, self.tables.set_aside_tables().count())?;
        control.queue_table_request(TableRequest::SetAside(table, cause));
        control.request_barrier(BarrierRequest::Checkpoint);
        Ok(())
    }

    /// Ignores the table's changes from now on. `is_confirmed` says whether the source has already stopped sending
    /// them.
    async fn set_aside(&mut self, source: TableId, cause: SetAside, is_confirmed: bool) -> Result<()> {
        let context = &mut RoutingContext { rules: &self.rules, sink: self.sink.as_mut() };
        self.router.resume(context).await?;
        if let Some(target) = self.router.target_needing_every_change(&source, context.rules) {
            let reason = format!("{source} cannot be set aside, because {target} keeps deleted rows");
            return Err(Error::data(cause.text()).help(cause.help()).with_context(reason));
        }
        let targets = self.router.set_aside(&source, context).await?;
        self.source_tables.remove(&source);
        self.run.progress.forget_copy(&source);
        self.tables.set_aside(SetAsideTable { source, targets, cause, since: self.run.env.now() }, is_confirmed);
        Ok(())
    }

    /// Takes a checkpoint. Then asks the source for the copies that are `due`, and for retries of the tables that are
    /// set aside. Returns how long the checkpoint took.
    async fn handle_barrier(&mut self, state: SourceState, due: DueCopies, control: &Control) -> Result<Duration> {
        let began = Instant::now();
        self.router.resume(&mut RoutingContext { rules: &self.rules, sink: self.sink.as_mut() }).await?;
        // The sink may not have looked up the stored rows that the buffered updates and deletes refer to. It does so
        // now, because a missing row means that the table has diverged from its source and needs a new copy.
        self.sink.check_rows().await?;
        self.skip_diverged_tables().await?;
        // This comes before the checkpoint, whose report names the tables that have to wait for their copy.
        let request = self.due_copy_request(due, BTreeMap::new());
        let position = state.position.clone();
        self.checkpoint(state).await?;
        let took = began.elapsed();
        self.tables.record_checkpoint();
        self.run.progress.record_checkpoint(self.run.env.now(), took);
        // At rest, the checkpoint may not have been stored.
        if !self.rest.is_at_rest()
            || self.writer.newest.source.as_ref().is_some_and(|stored| stored.position == position)
        {
            control.acknowledge(&position);
        }
        // A run that ends by itself, as with `--once`, retries each set-aside table only once, when it starts.
        let retries = (!self.run.ends_by_itself()).then(|| self.tables.request_retries()).flatten();
        for request in request.into_iter().chain(retries).filter(|_| !self.run.stop.is_cancelled()) {
            control.queue_table_request(request);
            control.request_barrier(BarrierRequest::Checkpoint);
        }
        Ok(took)
    }

    /// Waits for the sink's background rewrites, so that the next checkpoint commits the changes of all tables. Returns
    /// whether any has ended. If the user stops the run, the next run repeats the unfinished rewrites.
    async fn finish_rewrites(&mut self) -> Result<bool> {
        let (stop, mut has_finished_any) = (self.run.stop, false);
        self.router.resume(&mut RoutingContext { rules: &self.rules, sink: self.sink.as_mut() }).await?;
        while !stop.is_cancelled() && stop.run_until_cancelled(self.sink.wait_for_rewrites()).await == Some(true) {
            self.sink.check_rows().await?;
            self.skip_diverged_tables().await?;
            has_finished_any = true;
        }
        Ok(has_finished_any)
    }

    /// Makes routing skip the changes of each table that the sink has rolled back to the last checkpoint. The routing
    /// state in the next record then says that these tables need a copy. Returns whether there were any such tables.
    async fn skip_diverged_tables(&mut self) -> Result<bool> {
        let mut found = false;
        while let Some((table, error)) = self.sink.take_diverged() {
            let (cause, context) =
                (error.to_string(), &mut RoutingContext { rules: &self.rules, sink: self.sink.as_mut() });
            if !self.router.skip_until_recopy(&table, &cause, context).await? {
                return Err(error);
            }
            InternalEvent::TableDiverged { table: table.to_string(), cause }.emit();
            found = true;
        }
        Ok(found)
    }

    /// Returns the request for the copies that are `due`. The candidates are the `diverged` tables, and the tables for
    /// which routing or the sink needs a copy.
    fn due_copy_request(&mut self, due: DueCopies, mut diverged: BTreeMap<TableId, String>) -> Option<TableRequest> {
        if !self.run.definition.source.can_copy_again() {
            return None;
        }
        diverged.extend(self.sink.tables_needing_copy());
        self.tables.set_needed_copies(self.router.sources_needing_copy(diverged));
        self.tables.request_copies(due, &self.run.progress.backoff)
    }

    async fn checkpoint(&mut self, state: SourceState) -> Result<()> {
        let routing = self.router.prepare(&mut RoutingContext { rules: &self.rules, sink: self.sink.as_mut() }).await?;
        let sink = Some(self.sink.prepare(self.writer.newest.id.next()).await?);
        // A table that was never mirrored gets its targets only when a retry starts its copy, so they are added here.
        let set_aside =
            self.tables.set_aside_tables().map(|table| table.with_targets(self.router.targets_of(&table.source)));
        self.run.progress.set_aside(set_aside.collect());
        let report = self.run.progress.report_for_checkpoint();
        if let Some(membership) = &mut self.membership {
            let own = MemberCheckpoint { state, routing, report };
            let began = Instant::now();
            let has_appended = membership.append_checkpoint(self.writer, self.sink.as_mut(), own).await;
            self.run.progress.record_group_coordination(began.elapsed());
            return match has_appended? {
                true => self.commit().await,
                // This member has added nothing. But if it is the leader, it may have to publish the other members'
                // rows.
                false => self.sink.commit().await.map(drop),
            };
        }
        let (newest, source) = (&self.writer.newest, Some(state));
        let are_tables_unchanged =
            (&routing, &sink) == (&newest.routing, &newest.sink) && report.set_aside == newest.report.set_aside;
        let is_quiet = are_tables_unchanged && report.is_quiet_since(&newest.report);
        if self.rest.may_skip_record(is_quiet, self.run.env.now().since(newest.time))
            || (are_tables_unchanged && source == newest.source)
        {
            return Ok(());
        }
        let record = Record { source, routing, sink, report, ..newest.clone() };
        self.writer.append(record).await?;
        self.commit().await
    }

    /// Commits the newest record to the sink, and publishes its snapshot set.
    async fn commit(&mut self) -> Result<()> {
        let set = self.writer.publish_snapshot_set(self.sink.commit().await?).await?;
        if self.run.definition.source.can_copy_again() {
            self.run.progress.set_routed_tables(routed_tables(self.writer.newest.routing.as_ref())?);
        }
        self.run.progress.record_snapshot_set(&self.writer.newest, set);
        Ok(())
    }

    /// Waits for the sink's maintenance. Returns false if a stop cut the wait short, after which the sink may only
    /// finish publishing.
    async fn catch_up(&mut self, until: CatchUp) -> Result<bool> {
        until_stop_timeout(self.run.stop, self.sink.catch_up(until)).await
    }

    /// Loads what the other members of the group have committed, and lets the sink make those rows visible.
    async fn follow_group(&mut self, is_last: bool) -> Result<()> {
        let Some(membership) = &mut self.membership else { return Ok(()) };
        let began = Instant::now();
        membership.poll(self.writer, self.sink.as_mut()).await?;
        self.run.progress.record_group_coordination(began.elapsed());
        self.sink.for_group()?.make_rows_visible(is_last).await
    }

    /// Whether this process is a member of a group, and its run ends with this session.
    fn is_leaving_group(&self) -> Result<bool> {
        let Some(membership) = &self.membership else { return Ok(false) };
        Ok(self.run.stop.is_cancelled()
            || membership.member.has_reached_end_offsets(self.writer.newest.source.as_ref())?)
    }
}

/// Waits for `maintenance`, but only for a short time after a stop. Returns whether it has finished.
async fn until_stop_timeout(stop: &CancellationToken, maintenance: impl Future<Output = Result<()>>) -> Result<bool> {
    let deadline = async {
        stop.cancelled().await;
        sleep(MAINTENANCE_TIMEOUT).await;
    };
    tokio::select! {
        biased;
        done = maintenance => done.map(|()| true),
        () = deadline => Ok(false),
    }
}

/// A timer whose first tick comes after one period.
fn timer(period: Duration) -> Interval {
    let mut timer = interval_at(Instant::now() + period, period);
    timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    timer
}

async fn wait_for_reassignment(membership: &mut Option<&mut GroupMembership>) {
    match membership {
        Some(membership) => membership.member.wait_for_reassignment().await,
        None => std::future::pending().await,
    }
}
