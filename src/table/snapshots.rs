//! A table's `snapshot` folder: one numbered file for each commit, and two hint files that let readers avoid listing
//! the folder.

use std::ops::RangeInclusive;

use super::commit::is_checkpoint;
use super::format::{CommitKind, Snapshot, SnapshotId};
use crate::changelog::TableId;
use crate::environment::Millis;
use crate::error::Result;
use crate::storage::Folder;

const PREFIX: &str = "snapshot-";

/// A file that holds the id of the oldest or of the newest snapshot. It may be missing or out of date.
#[derive(Clone, Copy)]
pub(super) enum Hint {
    Earliest,
    Latest,
}

impl Hint {
    fn file_name(self) -> &'static str {
        match self {
            Self::Earliest => "EARLIEST",
            Self::Latest => "LATEST",
        }
    }
}

#[derive(Clone)]
pub struct SnapshotStore {
    pub(super) table: TableId,
    folder: Folder,
}

fn file_name(id: SnapshotId) -> String {
    format!("{PREFIX}{id}")
}

impl SnapshotStore {
    pub(super) const FOLDER: &str = "snapshot";

    pub(super) fn new(table: &TableId, root: &Folder) -> Self {
        Self { table: table.clone(), folder: root.child(Self::FOLDER) }
    }

    pub async fn get(&self, id: SnapshotId) -> Result<Option<Snapshot>> {
        self.folder.read_json(&file_name(id)).await
    }

    /// Fails if the snapshot does not exist.
    pub async fn get_existing(&self, id: SnapshotId) -> Result<Snapshot> {
        self.get(id).await?.ok_or_else(|| self.folder.missing_file_error(&file_name(id)))
    }

    pub async fn has(&self, id: SnapshotId) -> Result<bool> {
        self.folder.contains_file(&file_name(id)).await
    }

    /// Lists the ids of all snapshots, in ascending order.
    pub async fn ids(&self) -> Result<Vec<i64>> {
        self.folder.file_numbers(PREFIX).await
    }

    /// Returns false if another snapshot has this id.
    pub(super) async fn create(&self, snapshot: &Snapshot) -> Result<bool> {
        self.folder.create_json(&file_name(snapshot.id), snapshot).await
    }

    /// Deletes the snapshot's own file, and none of the files that it lists.
    pub(super) async fn delete(&self, id: SnapshotId) -> Result<()> {
        self.folder.delete(&file_name(id)).await
    }

    /// Deletes the oldest snapshot first, so that an interruption leaves no gap.
    pub(super) async fn clear(&self) -> Result<()> {
        for id in self.ids().await? {
            self.delete(SnapshotId(id)).await?;
        }
        self.folder.clear().await
    }

    /// The snapshot that a hint names, or `None` if the hint is missing or its snapshot has expired.
    pub(super) async fn hinted_snapshot(&self, hint: Hint) -> Result<Option<Snapshot>> {
        let text = self.folder.read(hint.file_name()).await?;
        match text.and_then(|bytes| str::from_utf8(&bytes).ok()?.trim().parse().ok()) {
            Some(id) => self.get(SnapshotId(id)).await,
            None => Ok(None),
        }
    }

    pub(super) async fn write_hint(&self, hint: Hint, id: SnapshotId) -> Result<()> {
        self.folder.write(hint.file_name(), id.to_string()).await
    }

    pub async fn latest(&self) -> Result<Option<Snapshot>> {
        let mut known = self.hinted_snapshot(Hint::Latest).await?;
        if known.is_none()
            && let Some(id) = self.ids().await?.pop()
        {
            known = self.get(SnapshotId(id)).await?;
        }
        let Some(known) = known else { return Ok(None) };
        self.advance_while(known, |_| true).await.map(Some)
    }

    /// The ids of the snapshots that have not expired, or `None` if the table has no snapshot.
    pub async fn retained_ids(&self) -> Result<Option<RangeInclusive<i64>>> {
        let Some(latest) = self.latest().await? else { return Ok(None) };
        let earliest = match self.hinted_snapshot(Hint::Earliest).await?.filter(|hinted| hinted.id <= latest.id) {
            Some(snapshot) if self.get(snapshot.id.previous()).await?.is_none() => Some(snapshot.id.0),
            _ => self.ids().await?.first().copied(),
        };
        Ok(earliest.map(|earliest| earliest..=latest.id.0))
    }

    /// The last snapshot that was made at or before `time`.
    pub async fn at_time(&self, time: Millis) -> Result<Option<Snapshot>> {
        let Some((mut low, mut high)) = self.retained_ids().await?.map(RangeInclusive::into_inner) else {
            return Ok(None);
        };
        let mut found = None;
        while low <= high {
            let middle = low.midpoint(high);
            match self.get(SnapshotId(middle)).await? {
                Some(snapshot) if snapshot.time_millis > time => high = middle - 1,
                // A snapshot that has just expired is older than any that could be the answer.
                snapshot => (low, found) = (middle + 1, snapshot),
            }
        }
        Ok(found)
    }

    /// Returns the last snapshot before the next checkpoint after `id`. The result includes everything that maintenance
    /// and other writers have committed since `id`.
    pub async fn last_before_next_checkpoint(&self, id: SnapshotId) -> Result<Snapshot> {
        self.advance_while(self.get_existing(id).await?, |next| !is_checkpoint(next)).await
    }

    /// Returns the last of the compaction snapshots that directly follow `snapshot`, or `snapshot` itself if none does.
    /// The result has the same rows, and compaction has made them visible to every reader.
    pub async fn advance_over_compactions(&self, snapshot: Snapshot) -> Result<Snapshot> {
        self.advance_while(snapshot, |next| next.commit_kind == CommitKind::Compact).await
    }

    /// Goes from `snapshot` to later ones for as long as the next one exists and is accepted.
    async fn advance_while(&self, mut snapshot: Snapshot, accepts: impl Fn(&Snapshot) -> bool) -> Result<Snapshot> {
        while let Some(next) = self.get(snapshot.id.next()).await?.filter(&accepts) {
            snapshot = next;
        }
        Ok(snapshot)
    }
}
