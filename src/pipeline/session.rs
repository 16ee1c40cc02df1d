//! One unbroken stretch of a run: recover, then pass changes on and cut checkpoints until the end or an error.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::journal::{Record, Writer};
use super::membership::{Contribution, GroupMembership};
use super::{Definition, Progress};
use crate::changelog::{SourceState, TableId};
use crate::connector::{Assignment, CatchUp, Control, Link, Message, Owner, Request, Role, Sink, SinkContext, Start};
use crate::environment::{Environment, Job};
use crate::error::{Error, Kind, Result};
use crate::routing::{Router, Rules, Way};
use crate::storage::Folder;

const LOOK_FOR_SUCCESSOR_EVERY: Duration = Duration::from_secs(2);
/// How long a stop waits for the source to reach the end of a transaction.
const STOP_PATIENCE: Duration = Duration::from_secs(8);
const ACKNOWLEDGEMENT_PATIENCE: Duration = Duration::from_secs(5);
const FAREWELL_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Done,
    /// At a checkpoint, from which the next session copies the sink's stale tables, or reads other partitions.
    Again,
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

pub(super) struct Session<'a> {
    pub run: Run<'a>,
    pub journal: &'a mut Writer,
    pub membership: Option<&'a mut GroupMembership>,
    pub diverged: &'a BTreeMap<TableId, String>,
    pub router: Router,
}

impl Session<'_> {
    pub async fn run(mut self) -> Result<End> {
        let share = match &mut self.membership {
            Some(membership) => match self
                .run
                .stop
                .run_until_cancelled(membership.begin_session(self.journal))
                .await
                .filter(|_| !self.run.stop.is_cancelled())
            {
                Some(share) => Some(share?),
                None => return Ok(End::Done),
            },
            None => None,
        };
        let (mut sink, rules) = self.recover().await?;
        let outcome = self.read(&mut sink, rules, share).await;
        // After any other error, either the next session publishes the last checkpoint, or another process does.
        let is_still_responsible = |error: &Error| matches!(error.kind(), Kind::Usage | Kind::Setup | Kind::Data);
        match &outcome {
            Ok(_) => sink.finish_publishing().await?,
            // The error that ends the run says more than a second one.
            Err(error) if is_still_responsible(error) => drop(sink.finish_publishing().await),
            Err(_) => {}
        }
        outcome
    }

    /// Starts the source, and writes its changes to the sink until the session ends.
    async fn read(&mut self, sink: &mut Box<dyn Sink>, mut rules: Rules, share: Option<Assignment>) -> Result<End> {
        let record = &self.journal.newest;
        let (link, mut control) = Link::new(Start {
            owner: self.run.owner.clone(),
            pipeline: self.run.definition.name.clone(),
            resume: record.source.clone(),
            once: self.run.definition.once,
            take_over: self.run.definition.take_over,
            diverged: self.router.stale_sources(self.diverged.clone().into_iter().chain(sink.stale_tables()).collect()),
            old_images: sink.wants_old_images() || rules.want_old_images(),
            follows_removals: rules.follows_removals(),
            masks: rules.open_masks(),
            limits: self.run.definition.limits,
            env: self.run.env.clone(),
            gauges: self.run.progress.gauges.clone(),
            backoff: self.run.progress.backoff.clone(),
        });
        let source = self.run.definition.source.clone();
        let mut reading = match share {
            Some(share) => Job::spawn_reader((share.read)(link)),
            None => Job::spawn_reader(async move { source.run(link).await }),
        };
        let Some((last, end)) = self.follow(sink.as_mut(), &mut rules, &mut control, &mut reading).await? else {
            tracing::warn!("stopped without a last checkpoint; the next run carries on from the one before");
            return Ok(End::Done);
        };
        // The source now tells its server of the last checkpoint. If that fails, the next run does it.
        drop(control);
        let _ = timeout(ACKNOWLEDGEMENT_PATIENCE, reading).await;
        if end == End::Again && !self.run.stop.is_cancelled() {
            return Ok(end);
        }
        if self.catch_up(sink.as_mut(), CatchUp::Fully).await? {
            // Moves the cut on to the compacted snapshots, which lets those before them expire.
            self.checkpoint(sink.as_mut(), &rules, last).await?;
            self.catch_up(sink.as_mut(), CatchUp::Fully).await?;
        }
        Ok(End::Done)
    }

    async fn recover(&mut self) -> Result<(Box<dyn Sink>, Rules)> {
        self.journal.look_for_successor().await?;
        let record = &self.journal.newest;
        self.run.progress.resume_from(record.report.clone());
        let mut sink = self.run.definition.sink.open(&SinkContext {
            warehouse: self.run.warehouse,
            env: self.run.env,
            pipeline: &self.run.definition.name,
            identity: &record.identity,
            memory: self.run.definition.memory,
            source_can_copy_again: self.run.definition.source.can_copy_again(),
            role: self.membership.as_ref().map_or(Role::Alone, |membership| membership.role),
        })?;
        let rules = self.router.recover(record.routing.as_ref(), &self.run.definition.rules, sink.as_mut())?;
        sink.recover(record.sink.as_ref()).await?;
        self.commit(sink.as_mut()).await?;
        Ok((sink, rules))
    }

    /// Returns the state of the source's last barrier, or `None` if a stop could not wait for one.
    async fn follow(
        &mut self,
        sink: &mut dyn Sink,
        rules: &mut Rules,
        control: &mut Control,
        reading: &mut Job<()>,
    ) -> Result<Option<(SourceState, End)>> {
        let stop = self.run.stop;
        let [mut checkpoints, mut lookouts] =
            [self.run.definition.checkpoint_interval, LOOK_FOR_SUCCESSOR_EVERY].map(|period| {
                let mut timer = interval_at(Instant::now() + period, period);
                timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
                timer
            });
        let (mut stopping, mut has_checkpoint, mut end) = (false, false, End::Done);
        let mut tables = BTreeSet::new();
        let mut patience = std::pin::pin!(sleep(STOP_PATIENCE));
        loop {
            tokio::select! {
                // Messages come last, since they may never pause. A fixed order also lets a simulation be replayed.
                biased;
                _ = checkpoints.tick(), if !stopping => {
                    // Before its first barrier, the source has yet to start the copies that it was asked for.
                    if has_checkpoint && self.is_copy_due(sink) {
                        end = End::Again;
                    }
                    control.request(if end == End::Done { Request::Checkpoint } else { Request::Stop });
                }
                _ = lookouts.tick() => {
                    self.journal.look_for_successor().await?;
                    if self.journal.journal.take_request_for_checkpoint().await? {
                        checkpoints.reset_immediately();
                    }
                    lookouts.reset();
                }
                () = reassigned(&mut self.membership), if end == End::Done => {
                    end = End::Again;
                    control.request(Request::Stop);
                }
                () = stop.cancelled(), if !stopping => {
                    stopping = true;
                    control.request(Request::Stop);
                    patience.as_mut().reset(Instant::now() + STOP_PATIENCE);
                }
                () = &mut patience, if stopping => return Ok(None),
                () = sink.needs_maintenance() => sink.maintain().await?,
                message = control.next() => match message {
                    Some(Message::Resumed(table, schema, masks)) => {
                        rules.update_masks(masks);
                        tables.insert(table.clone());
                        self.router.note_resumed(table, schema);
                    }
                    Some(Message::Masks(changed)) => {
                        self.router.resume(&mut Way { rules, sink }).await?;
                        rules.update_masks(changed);
                    }
                    Some(Message::Change(table, change)) => {
                        self.run.definition.limits.admit(&mut tables, &table, &change)?;
                        if !rules.withholds(&table) {
                            self.run.progress.observe(&table, &change);
                        }
                        self.router.apply(table, change, &mut Way { rules, sink }).await?;
                    }
                    Some(Message::Widened(table, alteration)) => {
                        self.router.widen(table, alteration, &mut Way { rules, sink }).await?;
                    }
                    Some(Message::PositionLost) => sink.rescue_rows().await?,
                    Some(Message::Barrier { state, last }) => {
                        let began = Instant::now();
                        self.checkpoint(sink, rules, state.clone()).await?;
                        let took = began.elapsed();
                        self.run.progress.note_checkpoint(self.run.env.now(), took);
                        control.acknowledge(&state.position);
                        if last {
                            return Ok(Some((state, if self.has_stale_tables(sink) { End::Again } else { end })));
                        }
                        has_checkpoint = true;
                        if self.router.is_passing_over() {
                            control.request(Request::Stop);
                            end = End::Again;
                        }
                        if !self.catch_up(sink, CatchUp::Enough).await? {
                            return Ok(None);
                        }
                        // Even where checkpoints are slower than their interval, half of the time is for reading.
                        checkpoints.reset_after(self.run.definition.checkpoint_interval.saturating_sub(took).max(took));
                    }
                    None => return reading.await.and(Err(Error::internal("the source ended early"))),
                },
            }
        }
    }

    fn has_stale_tables(&self, sink: &dyn Sink) -> bool {
        !self.router.stale_sources(sink.stale_tables()).is_empty()
    }

    /// Whether a stale table has had its pause. The others take the log's changes while they wait.
    fn is_copy_due(&self, sink: &dyn Sink) -> bool {
        let stale = self.router.stale_sources(sink.stale_tables());
        stale.keys().filter(|table| self.run.progress.backoff.defers(table)).count() < stale.len()
    }

    async fn checkpoint(&mut self, sink: &mut dyn Sink, rules: &Rules, state: SourceState) -> Result<()> {
        let routing = self.router.prepare(&mut Way { rules, sink }).await?;
        let prepared = Some(sink.prepare(self.journal.newest.id.next()).await?);
        let report = self.run.progress.report().unwrap_or_default();
        if let Some(membership) = &mut self.membership {
            return match membership.store(self.journal, sink, Contribution { state, routing, report }).await? {
                true => self.commit(sink).await,
                // The leader may have the others' rows to compact and to publish.
                false => sink.commit().await.map(drop),
            };
        }
        let (newest, source) = (&self.journal.newest, Some(state));
        if (&source, &routing, &prepared) == (&newest.source, &newest.routing, &newest.sink) {
            return Ok(());
        }
        let mut record: Record = newest.clone();
        (record.source, record.routing, record.sink, record.report) = (source, routing, prepared, report);
        self.journal.append(record).await?;
        self.commit(sink).await
    }

    async fn commit(&self, sink: &mut dyn Sink) -> Result<()> {
        let cut = self.journal.publish(self.router.annotate(sink.commit().await?)).await?;
        self.run.progress.note_cut(&self.journal.newest, cut);
        Ok(())
    }

    /// Returns false if a stop cut the wait short, after which the sink may only finish publishing.
    async fn catch_up(&self, sink: &mut dyn Sink, until: CatchUp) -> Result<bool> {
        let patience = async {
            self.run.stop.cancelled().await;
            sleep(FAREWELL_PATIENCE).await;
        };
        tokio::select! {
            biased;
            done = sink.catch_up(until) => done.map(|()| true),
            () = patience => Ok(false),
        }
    }
}

async fn reassigned(membership: &mut Option<&mut GroupMembership>) {
    match membership {
        Some(membership) => membership.member.reassigned().await,
        None => std::future::pending().await,
    }
}
