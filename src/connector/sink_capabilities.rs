//! The optional capabilities of an open sink, and the fallbacks for a sink that lacks them.

use std::collections::BTreeMap;

use async_trait::async_trait;
use futures::stream::BoxStream;

use super::{GroupCommits, Sink};
use crate::changelog::{ChangeBatch, RowRanges, TableId, TableSchema};
use crate::error::{Error, Result};

/// Options of a sink's table, by their names.
pub type TableOptions = BTreeMap<String, String>;

/// The option that names a table's partition columns, with commas between them.
pub const PARTITION_OPTION: &str = "partition";

/// The database that staged copies are written to. A staged copy holds the copied rows of a source table until the copy
/// is complete and is merged into its target table. No reader of the sink sees this database.
pub const STAGING_DATABASE: &str = "staged copies";

/// The capability of a sink that has a catalog. Its tables have options, and may exist before the pipeline writes to
/// them.
#[async_trait]
pub trait SinkCatalog: Send {
    /// Sets options for a table, in addition to those in the `sink` block of the pipeline file. This may be called
    /// before [`Sink::recover`].
    fn set_table_options(&mut self, table: &TableId, options: TableOptions);

    /// Sets these options as `set_table_options` does, and returns what the sink knows about the table.
    async fn inspect(&mut self, table: &TableId, options: TableOptions) -> Result<SinkTableInfo>;
}

/// What a sink knows of a table.
#[derive(Default)]
pub struct SinkTableInfo {
    /// `None` if there is no such table yet.
    pub schema: Option<TableSchema>,
    /// Whether the table combines the rows of a key in any other way than by keeping the last.
    pub combines_rows: bool,
}

/// The capability to hold a copy of a source table in the database [`STAGING_DATABASE`], and to read it back. Readers
/// never see a staged copy. The sink discards it once its rows have been merged into their target table.
#[async_trait]
pub trait Staging: Send {
    /// Reads the current rows of a staged copy, or of any other table, as inserts.
    async fn staged_rows(&mut self, table: &TableId) -> Result<BoxStream<'static, Result<ChangeBatch>>>;
}

/// The capability to use the rows that the sink already has, in place of a copy of a whole table. It needs [`Staging`].
#[async_trait]
pub trait RowReuse: Send {
    /// Starts a copy of the rows in `ranges`. The table accepts changes as usual, but readers see none of them, nor the
    /// uncommitted ones, until [`Self::delete_copied_ranges`] is called. Checkpoints do not store these changes either,
    /// so the table needs a new copy after a failure. Returns false, and does nothing, if deletes and inserts would not
    /// give the table the same rows as a new copy.
    async fn start_partial_copy(&mut self, table: &TableId, ranges: &RowRanges) -> Result<bool>;

    /// Deletes the rows in `ranges`, and ends the partial copy. The caller then inserts the copied rows.
    async fn delete_copied_ranges(&mut self, table: &TableId, ranges: &RowRanges) -> Result<()>;

    /// Says that most rows of the copy that has just started are likely to equal the table's rows. The sink may then
    /// write only those that differ, and keep the table's files.
    fn compare_copy(&mut self, table: &TableId);

    /// Keeps the table's present rows for [`Self::fill_copy`] until the next checkpoint, whatever happens to the table.
    async fn keep_renamed_rows(&mut self, table: &TableId) -> Result<()>;

    /// Completes the table's copy, which has no rows yet, with the rows that were kept of `from`. Returns false, and
    /// does nothing, unless those are known to be what a copy would give.
    async fn fill_copy(&mut self, table: &TableId, from: &TableId) -> Result<bool>;
}

/// The capability to keep rows that a table no longer has.
#[async_trait]
pub trait RowRetention: Send {
    /// Permanently keeps the rows that the table's next truncate or drop removes, or that its next copy replaces.
    fn keep_replaced_rows(&mut self, table: &TableId);

    /// Permanently keeps the committed rows of all tables. The source may have gone back in time, as after a restore
    /// from a backup, so the sink may have the only copy of the newer rows.
    async fn keep_committed_rows(&mut self) -> Result<()>;
}

/// The capability to work in the background between checkpoints, as compaction does.
#[async_trait]
pub trait Maintenance: Send {
    /// Waits until `maintain` has something to do. Cancelling the wait loses nothing.
    async fn wait_for_maintenance(&mut self);

    /// Collects the results of finished background work, and starts more.
    async fn maintain(&mut self) -> Result<()>;

    /// Waits for background work until the condition `until` is met.
    async fn catch_up(&mut self, until: CatchUp) -> Result<()>;

    /// Waits until the running rewrites of tables have ended, and returns whether there were any. [`Sink::check_rows`]
    /// then brings these tables up to date, which may start further rewrites. This method is cancel safe.
    async fn wait_for_rewrites(&mut self) -> bool;

    /// Waits until all readers can see what has been committed. For example, a lake writes the metadata of its Iceberg
    /// and Delta views in the background. This is called before the sink is dropped, even if another of the sink's
    /// methods has failed or `catch_up` was cancelled.
    async fn finish_publishing(&mut self) -> Result<()>;
}

/// How long [`Maintenance::catch_up`] waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CatchUp {
    /// Until the sink can accept more changes without making reads slow.
    UntilWritable,
    /// Until nothing is left to do.
    UntilIdle,
}

/// Apart from `can_stage` and `for_group`, each of these methods calls the capability's method of the same name, if the sink has that
/// capability.
impl dyn Sink + '_ {
    pub fn set_table_options(&mut self, table: &TableId, options: TableOptions) {
        if let Some(catalog) = self.catalog() {
            catalog.set_table_options(table, options);
        }
    }

    pub async fn inspect(&mut self, table: &TableId, options: TableOptions) -> Result<SinkTableInfo> {
        let Some(catalog) = self.catalog() else { return Ok(SinkTableInfo::default()) };
        catalog.inspect(table, options).await
    }

    pub fn can_stage(&mut self) -> bool {
        self.staging().is_some()
    }

    pub async fn staged_rows(&mut self, table: &TableId) -> Result<BoxStream<'static, Result<ChangeBatch>>> {
        self.staging().ok_or_else(|| Error::internal(format!("{table} is not staged")))?.staged_rows(table).await
    }

    pub fn keep_replaced_rows(&mut self, table: &TableId) {
        if let Some(retention) = self.row_retention() {
            retention.keep_replaced_rows(table);
        }
    }

    pub async fn keep_committed_rows(&mut self) -> Result<()> {
        let Some(retention) = self.row_retention() else { return Ok(()) };
        retention.keep_committed_rows().await
    }

    pub async fn wait_for_maintenance(&mut self) {
        let Some(maintenance) = self.maintenance() else { return std::future::pending().await };
        maintenance.wait_for_maintenance().await;
    }

    pub async fn maintain(&mut self) -> Result<()> {
        let Some(maintenance) = self.maintenance() else { return Ok(()) };
        maintenance.maintain().await
    }

    pub async fn catch_up(&mut self, until: CatchUp) -> Result<()> {
        let Some(maintenance) = self.maintenance() else { return Ok(()) };
        maintenance.catch_up(until).await
    }

    pub async fn wait_for_rewrites(&mut self) -> bool {
        let Some(maintenance) = self.maintenance() else { return false };
        maintenance.wait_for_rewrites().await
    }

    pub async fn finish_publishing(&mut self) -> Result<()> {
        let Some(maintenance) = self.maintenance() else { return Ok(()) };
        maintenance.finish_publishing().await
    }

    /// Fails if a consumer group cannot write to this sink.
    pub fn for_group(&mut self) -> Result<&mut dyn GroupCommits> {
        self.group_commits().ok_or_else(|| Error::internal("this sink cannot be written by a group"))
    }
}
