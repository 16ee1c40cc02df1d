//! One process's part in a pipeline that a consumer group shares.
//!
//! Each member reads its partitions and writes its own files. At a checkpoint it adds both to the group's newest record,
//! which is valid only if that has its partitions where it started them. Otherwise it drops its work, and starts again
//! from the newest record. So does everyone after a record that changes a table's columns.

use std::time::Duration;

use tokio::time::sleep;

use super::Report;
use super::journal::{Group, Writer};
use super::loan::rolled_forward;
use crate::changelog::{SavedState, SourceState};
use crate::connector::{Assignment, Member, Reach, Registry, Role, Sink};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::storage::Folder;

/// A member that takes longer than this many looks to finish its checkpoint is helped with it.
const LOOKS_AT_CUT: u32 = 100;
const LOOK_AT_CUT_EVERY: Duration = Duration::from_millis(20);

pub struct Seat {
    pub member: Box<dyn Member>,
    pub role: Role,
    process: String,
    warehouse: Folder,
    env: Environment,
    registry: &'static Registry,
    /// This process's own view at its last checkpoint.
    base: Option<SourceState>,
    counted: Report,
    /// Whether a rewrite has come too late, and the next try needs the others to stand still.
    wants_turn: bool,
    /// A turn outlasts a session's first checkpoint, which comes before anything is read.
    keeps_turn: bool,
}

/// What a member brings to a checkpoint, besides its sink's files.
pub struct Own {
    pub state: SourceState,
    pub routing: Option<SavedState>,
    pub report: Report,
}

impl Seat {
    pub fn new(
        member: Box<dyn Member>,
        process: &str,
        warehouse: &Folder,
        env: &Environment,
        registry: &'static Registry,
    ) -> Self {
        let (base, counted, wants_turn, keeps_turn) = Default::default();
        let (process, warehouse, env) = (process.to_owned(), warehouse.clone(), env.clone());
        Self { member, role: Role::Follower, process, warehouse, env, registry, base, counted, wants_turn, keeps_turn }
    }

    /// Comes before each session, and leaves the journal at the record that it starts from.
    pub async fn take(&mut self, journal: &mut Writer) -> Result<Assignment> {
        let share = self.member.assignment().await?;
        journal.rejoin().await?;
        self.keeps_turn = self.wants_turn;
        while self.wants_turn {
            journal.follow_group(&self.process).await?;
            let mut record = journal.newest.clone();
            record.group = record.group.map(|it| Group { turn: Some(self.process.clone()), ..it });
            self.wants_turn = !journal.try_append(record).await?;
        }
        (self.base, self.counted) = (journal.newest.source.clone(), journal.newest.report.clone());
        self.role = if share.leads { Role::Leader } else { Role::Follower };
        Ok(share)
    }

    /// The sink must have prepared. Returns whether there was anything to put into a record.
    pub async fn store(&mut self, journal: &mut Writer, sink: &mut dyn Sink, own: Own) -> Result<bool> {
        let (began, keeps_turn) = (journal.newest.id, std::mem::take(&mut self.keeps_turn));
        loop {
            let has_moved = journal.follow_group(&self.process).await?;
            if has_moved {
                self.see_finished(journal).await?;
            }
            let newest = &journal.newest;
            let (prepared, reach) = sink.renumber(newest.id.next(), has_moved).await?;
            if reach == Reach::Contents && newest.id > began {
                self.wants_turn = true;
                return Err(Error::new(Kind::Lent, "a table has to be rewritten, and others have added to it"));
            }
            let Some(merged) = self.member.merge(self.base.as_ref(), &own.state, newest.source.as_ref())? else {
                return Err(Error::new(Kind::Lent, "another process has read on in one of these partitions"));
            };
            let old = newest.group.as_ref().ok_or_else(|| Error::internal("a group's record names no group"))?;
            let voids = merged.knows_more || reach >= Reach::Schema || own.routing != newest.routing;
            let turn = old.turn.clone().filter(|holder| keeps_turn && *holder == self.process);
            // The leader's records move the cut on to its compactions, which lets the snapshots before them expire.
            let has_tended = self.role == Role::Leader && Some(&prepared) != newest.sink.as_ref();
            let has_read = Some(&own.state) != self.base.as_ref() || reach > Reach::Nothing;
            if !(has_read || has_tended || voids || turn != old.turn) {
                return Ok(false);
            }
            let mut record = newest.clone();
            record.group = Some(Group { generation: old.generation + u64::from(voids), turn, name: old.name.clone() });
            (record.source, record.routing, record.sink) = (Some(merged.state), own.routing.clone(), Some(prepared));
            record.report = own.report.added_to(&newest.report, &self.counted);
            if journal.try_append(record).await? {
                (self.base, self.counted) = (Some(own.state), own.report);
                return Ok(true);
            }
        }
    }

    /// Only the newest record is ever rolled forward, so none may follow one whose tables have not all committed.
    async fn see_finished(&self, journal: &Writer) -> Result<()> {
        for _ in 0..LOOKS_AT_CUT {
            if journal.journal.has_cut(journal.newest.id).await? {
                return Ok(());
            }
            sleep(LOOK_AT_CUT_EVERY).await;
        }
        let (_, tables) = rolled_forward(journal, &self.warehouse, &self.env, self.registry, Role::Follower).await?;
        journal.cut(tables).await.map(drop)
    }
}
