//! One process's membership in a consumer group that shares a pipeline.
//!
//! Each member reads its own source partitions and writes its own data files. At a checkpoint, it appends a record to
//! the group's journal. That record is the newest one plus the member's new positions and files. This is valid only if
//! the newest record still has the member's partitions at the positions from which the member read. Otherwise the
//! member discards its work, and starts again from the newest record. All members restart in this way after a record
//! that changes a table's columns.
//!
//! A rewrite of a table depends on all of the table's rows, so it has to be discarded if another member commits first.
//! The rewriting member then takes the *group lock* for its next attempt. The other members delay their checkpoints
//! while it holds the lock.
//!
//! Between its checkpoints, each member polls for those of the others. Their rows may need work of this member before
//! every reader sees them.

use std::time::Duration;

use tokio::time::sleep;

use super::Report;
use super::journal::{Group, Record, Writer};
use super::lease::SinkOpener;
use crate::changelog::{CheckpointId, SavedState, SourceState};
use crate::connector::{Assignment, CommitScope, Member, Registry, Role, Sink};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::storage::Folder;

/// How many times this member polls for the snapshot set of another member's checkpoint. That file is written once all
/// tables have committed the checkpoint. If the set is still missing, this member finishes that checkpoint itself.
const POLLS_FOR_SNAPSHOT_SET: u32 = 100;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct GroupMembership {
    pub member: Box<dyn Member>,
    pub role: Role,
    process: String,
    warehouse: Folder,
    env: Environment,
    registry: &'static Registry,
    /// The state of this member's source at its last checkpoint.
    last_state: Option<SourceState>,
    /// This member's report at its last checkpoint. The group's report already has these counts.
    last_report: Report,
    /// The newest snapshot set that the last poll has found.
    last_polled: Option<CheckpointId>,
    /// Whether another member committed before this member's rewrite, so that the next attempt needs the group lock.
    wants_lock: bool,
    /// Whether this member keeps the group lock after its next checkpoint. A session's first checkpoint comes before
    /// anything is read, so releasing the lock there would leave the rewrite unprotected.
    keeps_lock: bool,
}

/// What a member brings to a checkpoint, besides its sink's files.
pub struct MemberCheckpoint {
    pub state: SourceState,
    pub routing: Option<SavedState>,
    pub report: Report,
}

impl GroupMembership {
    pub fn new(
        member: Box<dyn Member>,
        process: &str,
        warehouse: &Folder,
        env: &Environment,
        registry: &'static Registry,
    ) -> Self {
        Self {
            member,
            role: Role::Follower,
            process: process.to_owned(),
            warehouse: warehouse.clone(),
            env: env.clone(),
            registry,
            last_state: None,
            last_report: Report::default(),
            last_polled: None,
            wants_lock: false,
            keeps_lock: false,
        }
    }

    /// Waits until the group has assigned partitions to this member, and moves the journal writer to the record that
    /// the next session starts from. Also takes the group lock if a rewrite needs it.
    pub async fn begin_session(&mut self, writer: &mut Writer) -> Result<Assignment> {
        let assignment = self.member.assignment().await?;
        writer.rejoin().await?;
        self.keeps_lock = self.wants_lock;
        while self.wants_lock {
            writer.catch_up_with_group(&self.process).await?;
            let mut record = writer.newest.clone();
            if let Some(group) = &mut record.group {
                group.lock_holder = Some(self.process.clone());
            }
            self.wants_lock = !writer.try_append(record).await?;
        }
        self.last_state = writer.newest.source.clone();
        self.last_report = writer.newest.report.clone();
        self.role = if assignment.is_leader { Role::Leader } else { Role::Follower };
        Ok(assignment)
    }

    /// Appends a record that combines the group's newest record with this member's work. The caller must have called
    /// `prepare` on the sink. Returns false if there was nothing to add.
    pub async fn append_checkpoint(
        &mut self,
        writer: &mut Writer,
        sink: &mut dyn Sink,
        own: MemberCheckpoint,
    ) -> Result<bool> {
        let conflict = |cause| Err(Error::new(Kind::GroupConflict, cause));
        let began = writer.newest.id;
        let keeps_lock = std::mem::take(&mut self.keeps_lock);
        loop {
            let has_moved = writer.catch_up_with_group(&self.process).await?;
            if has_moved {
                self.finish_newest_checkpoint(writer).await?;
            }
            let newest = &writer.newest;
            let (prepared, reach) = sink.for_group()?.renumber(newest.id.next(), has_moved).await?;
            if reach == CommitScope::Contents && newest.id > began {
                self.wants_lock = true;
                return conflict(
                    "a table has to be rewritten, but other members of the group have written to it since",
                );
            }
            let Some(merged) = self.member.merge(self.last_state.as_ref(), &own.state, newest.source.as_ref())? else {
                return conflict("another process has already committed later offsets for one of these partitions");
            };
            let group = newest.group.as_ref().ok_or_else(|| Error::internal("a group's record names no group"))?;
            let invalidates_others =
                merged.has_new_table_info || reach >= CommitScope::Schema || own.routing != newest.routing;
            let lock_holder = group.lock_holder.clone().filter(|holder| keeps_lock && *holder == self.process);
            // The leader appends a record even if the members have only compacted. The snapshot set then points at the
            // compacted snapshots, which lets older snapshots expire.
            let has_compacted = self.role == Role::Leader && Some(&prepared) != newest.sink.as_ref();
            let has_read = Some(&own.state) != self.last_state.as_ref() || reach > CommitScope::Nothing;
            if !(has_read || has_compacted || invalidates_others || lock_holder != group.lock_holder) {
                return Ok(false);
            }
            let generation = group.generation + u64::from(invalidates_others);
            let record = Record {
                group: Some(Group { name: group.name.clone(), generation, lock_holder }),
                source: Some(merged.state),
                routing: own.routing.clone(),
                sink: Some(prepared),
                report: own.report.merged_into_group(&newest.report, &self.last_report),
                ..newest.clone()
            };
            if writer.try_append(record).await? {
                self.last_state = Some(own.state);
                self.last_report = own.report;
                return Ok(true);
            }
        }
    }

    /// Lets the sink load what the other members have committed. This does not move the writer, so the next checkpoint
    /// still finds each record that conflicts with this member's work.
    pub async fn poll(&mut self, writer: &Writer, sink: &mut dyn Sink) -> Result<()> {
        let newest = writer.journal.newest_snapshot_set_id().await?;
        sink.for_group()?.load_group_commits(newest != self.last_polled).await?;
        self.last_polled = newest;
        Ok(())
    }

    /// Waits until all tables have committed the newest record. If that takes too long, this member commits the record
    /// to the tables itself. Crash recovery rolls only the newest record forward, so no record may follow an unfinished
    /// one.
    async fn finish_newest_checkpoint(&self, writer: &mut Writer) -> Result<()> {
        for _ in 0..POLLS_FOR_SNAPSHOT_SET {
            if writer.journal.has_snapshot_set(writer.newest.id).await? {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
        let opener = SinkOpener { warehouse: &self.warehouse, env: &self.env, registry: self.registry };
        let (_, tables) = opener.roll_forward(writer, Role::Follower).await?;
        writer.publish_snapshot_set(tables).await.map(drop)
    }
}
