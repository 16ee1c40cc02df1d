//! Undoes commits that came too late.
//!
//! A writer that is paused between its last look at the table and its commit may create a snapshot whose id others have
//! used and expired meanwhile. That snapshot would lead readers to an old state, and would hold expiry up. So the writer
//! deletes it again before it updates a hint.

use super::format::SnapshotId;
use super::snapshots::{Hint, SnapshotStore};
use crate::error::{Error, Result};

impl SnapshotStore {
    /// Deletes the snapshot that was just created, and fails, if its id had already expired. A sound snapshot that has
    /// expired since its creation looks the same, so the files that the snapshot lists must stay.
    pub(super) async fn undo_if_late(&self, id: SnapshotId) -> Result<()> {
        if self.has(id.previous()).await? || self.ids().await?.pop() <= Some(id.0) {
            return Ok(());
        }
        if self.has(id.next()).await? && self.hinted_earliest().await? <= Some(id) {
            return Ok(());
        }
        self.delete(id).await?;
        Err(Error::unreachable(format!("snapshot {id} of {} has expired while it was being committed", self.table))
            .help("run again; nothing is lost"))
    }

    /// Deletes the late snapshots of writers that were killed before they could do so. Returns the ids of the others.
    pub(super) async fn delete_late_snapshots(&self) -> Result<Vec<i64>> {
        let mut ids = self.ids().await?;
        while let [first, second, ..] = ids[..]
            && second > first + 1
            // A listing can miss a file that is created meanwhile, and a rollback to a tag leaves a gap for a while.
            && !self.has(SnapshotId(first + 1)).await?
            && self.hinted_earliest().await? != Some(SnapshotId(first))
        {
            self.delete(SnapshotId(ids.remove(0))).await?;
        }
        Ok(ids)
    }

    async fn hinted_earliest(&self) -> Result<Option<SnapshotId>> {
        Ok(self.hinted(Hint::Earliest).await?.map(|snapshot| snapshot.id))
    }
}
