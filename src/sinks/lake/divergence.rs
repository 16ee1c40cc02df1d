//! Confines a divergence to its table, so that the other tables keep their uncommitted changes.
//!
//! A table has diverged if the log updates or deletes a row that the lake does not have. If the table has received only
//! row changes since the last checkpoint, discarding them returns the table exactly to that checkpoint. The pipeline
//! then skips the table's changes and copies the table again. In any other case the error is returned, and all tables
//! go back to the last checkpoint.

use super::held::held_bytes;
use super::lake_table::Phase;
use super::{LakeSink, LakeTable};
use crate::changelog::{Change, TableId};
use crate::connector::STAGING_DATABASE;
use crate::error::{Error, Result};
use crate::storage::concurrently_with_limit;

impl LakeSink {
    /// Flushes until the buffers fit into their share of the memory.
    pub(super) async fn stay_in_budget(&mut self) -> Result<()> {
        let budget = self.lake.buffer_bytes().saturating_sub(self.cascades.bytes() + held_bytes(&self.tables));
        while let Err(error) = self.flushes.stay_in_budget(&mut self.tables, budget).await {
            self.confine_divergence(error).map_err(Error::stops_pipeline)?;
        }
        Ok(())
    }

    /// Looks up the stored rows that the updates and deletes so far refer to. A missing row reveals a divergence.
    pub(super) async fn look_up_changed_rows(&mut self) -> Result<()> {
        self.cascades.resolve(&mut self.tables, &mut self.flushes).await?;
        while let Err(error) = self.flushes.flush_all(&mut self.tables).await {
            self.confine_divergence(error)?;
        }
        async fn try_masking(table: &mut LakeTable) -> Result<Result<()>> {
            Ok(table.mask_deleted_rows().await)
        }
        let live = self.tables.values_mut().filter(|table| table.phase == Phase::Live);
        let outcomes =
            concurrently_with_limit(self.lake.max_concurrent_tables(), live.map(try_masking).collect()).await?;
        outcomes.into_iter().filter_map(Result::err).try_for_each(|error| self.confine_divergence(error))
    }

    /// Returns whether a change should be applied. After a diverged table was reset, its rows are skipped until the
    /// pipeline has been notified. Any change other than rows fails during that time, because it might depend on the
    /// discarded rows.
    pub(super) fn should_apply(&mut self, id: &TableId, change: &Change) -> Result<bool> {
        match change {
            Change::Rows(_) | Change::CopiedRows(_) => Ok(!self.diverged.contains_key(id)),
            _ => self.require_no_divergence().map(|()| true),
        }
    }

    /// Fails if there is a confined divergence that has not been reported to the pipeline yet.
    pub(super) fn require_no_divergence(&mut self) -> Result<()> {
        self.diverged.pop_first().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Resets the table that `error` refers to back to the last checkpoint. Returns the error if a reset is not enough.
    fn confine_divergence(&mut self, error: Error) -> Result<()> {
        // A command under a maintenance lease has no configuration, and no source that it could ask for a copy.
        let can_get_copy = self.lake.source_can_copy_again && self.lake.config.is_some();
        // A staged copy is not reset on its own, and neither is a table whose changes wait in the queue of cascades.
        let id =
            error.table().filter(|id| can_get_copy && id.database != STAGING_DATABASE && !self.cascades.holds_back(id));
        let Some(table) = id.and_then(|id| self.tables.get_mut(id)) else { return Err(error) };
        let has_only_rows =
            table.phase == Phase::Live && !table.uncommitted.replaces_committed && table.schemas.uncommitted.is_empty();
        // The source learns only at its start whether it has to send old rows.
        let lacks_old_images = !self.wants_old_images && table.schemas.layout()?.options.needs_old_images();
        if !has_only_rows || lacks_old_images {
            return Err(error);
        }
        table.discard_uncommitted_rows();
        self.diverged.insert(table.id().clone(), error);
        Ok(())
    }
}
