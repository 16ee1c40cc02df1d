//! Finds the snapshot that a number, a tag or a time stands for.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use super::TableFolder;
use super::commit::is_checkpoint;
use super::format::{CommitKind, Snapshot, SnapshotId};
use crate::environment::Millis;
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub enum Moment {
    Snapshot(SnapshotId),
    Tag(String),
    Time(Millis),
    /// A tag if there is one of this name, or else a snapshot's number.
    Version(String),
}

impl Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Snapshot(id) => write!(f, "snapshot {id}"),
            Self::Tag(name) => write!(f, "tag `{name}`"),
            Self::Time(time) => write!(f, "snapshot from before {}", time.rfc3339()),
            Self::Version(name) => write!(f, "snapshot or tag `{name}`"),
        }
    }
}

impl TableFolder {
    /// The numbers of the snapshots that have not expired.
    pub async fn retained(&self) -> Result<Option<RangeInclusive<i64>>> {
        let Some(latest) = self.latest_snapshot().await? else { return Ok(None) };
        let earliest = match self.hinted("EARLIEST").await?.filter(|it| it.id <= latest.id) {
            Some(snapshot) if self.snapshot(snapshot.id.previous()).await?.is_none() => Some(snapshot.id.0),
            _ => self.snapshot_ids().await?.first().copied(),
        };
        Ok(earliest.map(|earliest| earliest..=latest.id.0))
    }

    pub async fn resolve(&self, moment: &Moment) -> Result<Snapshot> {
        let tagged = async |name| Ok::<_, Error>(self.tag(name).await?.map(|tag| tag.snapshot));
        let found = match moment {
            Moment::Snapshot(id) => self.snapshot(*id).await?,
            Moment::Tag(name) => tagged(name).await?,
            Moment::Time(time) => self.snapshot_at(*time).await?,
            Moment::Version(name) => match (tagged(name).await?, name.parse()) {
                (None, Ok(id)) => self.snapshot(SnapshotId(id)).await?,
                (found, _) => found,
            },
        };
        found.ok_or_else(|| {
            let (id, database, table) = (&self.id, &self.id.database, &self.id.table);
            Error::data(format!("{id} has no {moment}"))
                .help(format!("it may have expired; the tables {database}.{table}$snapshots and {database}.{table}$tags show what there is"))
        })
    }

    /// The last one that was made at or before `time`.
    pub async fn snapshot_at(&self, time: Millis) -> Result<Option<Snapshot>> {
        let Some((mut low, mut high)) = self.retained().await?.map(RangeInclusive::into_inner) else { return Ok(None) };
        let mut found = None;
        while low <= high {
            let middle = low.midpoint(high);
            match self.snapshot(SnapshotId(middle)).await? {
                Some(snapshot) if snapshot.time_millis > time => high = middle - 1,
                // One that has just expired is older than any answer.
                snapshot => (low, found) = (middle + 1, snapshot),
            }
        }
        Ok(found)
    }

    /// The last snapshot before the next checkpoint, with whatever upkeep and other writers have done since `id`.
    pub async fn until_next_checkpoint(&self, id: SnapshotId) -> Result<Snapshot> {
        self.followed_while(self.existing_snapshot(id).await?, |next| !is_checkpoint(next)).await
    }

    /// The same rows, after the compactions that make them visible to every reader.
    pub async fn with_compactions(&self, snapshot: Snapshot) -> Result<Snapshot> {
        self.followed_while(snapshot, |next| next.commit_kind == CommitKind::Compact).await
    }

    pub(super) async fn followed_while(
        &self,
        mut snapshot: Snapshot,
        follows: impl Fn(&Snapshot) -> bool,
    ) -> Result<Snapshot> {
        while let Some(next) = self.snapshot(snapshot.id.next()).await?.filter(&follows) {
            snapshot = next;
        }
        Ok(snapshot)
    }
}
