//! Undoes late commits, which reuse the id of an expired snapshot.
//!
//! A writer may be paused between reading the table and committing. Meanwhile other writers may use the next snapshot
//! id and expire it, so that the paused writer can still create a snapshot with this id. Such a late snapshot would
//! lead readers to an old state, and would block expiry. The writer therefore deletes it again before it updates
//! `EARLIEST` or `LATEST`.

use super::format::SnapshotId;
use super::snapshots::{Hint, SnapshotStore};
use crate::error::{Error, Result};

impl SnapshotStore {
    /// Checks the snapshot `id`, which the caller has just created. If the id had already expired, this deletes the
    /// snapshot and fails. The files that the snapshot lists are not deleted, because a valid snapshot that has expired
    /// since its creation looks the same.
    pub(super) async fn undo_if_late(&self, id: SnapshotId) -> Result<()> {
        // Expiry deletes the oldest snapshots first, and never the newest. So the commit is not late if the snapshot
        // before it still exists, or if no newer snapshot exists.
        if self.has(id.previous()).await? || self.ids().await?.pop() <= Some(id.0) {
            return Ok(());
        }
        // The snapshot before it may have expired just after a valid commit. Then the next snapshot exists, and
        // `EARLIEST` has not moved past `id`.
        if self.has(id.next()).await? && self.hinted_earliest().await? <= Some(id) {
            return Ok(());
        }
        self.delete(id).await?;
        Err(Error::unreachable(format!("snapshot {id} of {} has expired while it was being committed", self.table))
            .help("run again; nothing is lost"))
    }

    /// Deletes the late snapshots that killed writers have left behind. Returns the ids of the remaining snapshots.
    pub(super) async fn delete_late_snapshots(&self) -> Result<Vec<i64>> {
        let mut ids = self.ids().await?;
        while let [first, second, ..] = ids[..] {
            let is_late = match self.hinted_earliest().await? {
                // Expiry moves `EARLIEST` only after it has deleted all snapshots before that one.
                Some(earliest) if earliest.0 > first => true,
                // A rollback to a tag leaves a gap after the earliest snapshot for a while.
                Some(earliest) if earliest.0 == first => false,
                // The gap is checked again, because a listing can miss a file that is created meanwhile.
                _ => second > first + 1 && !self.has(SnapshotId(first + 1)).await?,
            };
            if !is_late {
                break;
            }
            self.delete(SnapshotId(ids.remove(0))).await?;
        }
        Ok(ids)
    }

    async fn hinted_earliest(&self) -> Result<Option<SnapshotId>> {
        Ok(self.hinted_snapshot(Hint::Earliest).await?.map(|snapshot| snapshot.id))
    }
}
