//! What the pipeline asks of a sink that is a lake, apart from writing changes to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;

use super::{OutsideCatalogs, Sink, SinkContext, TableOptions};
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::storage::StoreSettings;

/// The capability of a sink to keep its tables, and the pipeline's checkpoints, in one folder.
pub trait Warehouse: Send + Sync {
    /// The folder's path or URL.
    fn location(&self) -> &str;

    /// What the sink's block says about the address and the credentials of the folder's store.
    fn store_settings(&self) -> &StoreSettings;

    /// The catalogs in which the sinks that are opened from this configuration register their tables.
    fn outside_catalogs(&self) -> Arc<dyn OutsideCatalogs>;

    /// Refuses the settings that keep several processes from writing one table.
    fn check_group_support(&self) -> Result<()>;

    fn dry_run(&self, context: &SinkContext) -> Box<dyn DryRun>;
}

/// A sink that writes nothing. It only finds the tables that a real run would not be allowed to write.
#[async_trait]
pub trait DryRun: Sink {
    /// Tries every table that the warehouse has, as if the source had a change for it.
    async fn try_existing_tables(&mut self) -> Result<()>;

    fn into_refusals(self: Box<Self>) -> BTreeMap<TableId, Error>;
}

/// A sink that was opened from a checkpoint alone, without its pipeline's settings, by a command that has paused the
/// pipeline with a maintenance lease. It changes no options and starts no background work.
pub trait ReopenedSink: Sink {
    fn mark(&mut self, table: &TableId, mark: TableMark);
}

/// A flag that a command sets on one of the pipeline's tables while it holds a maintenance lease.
#[derive(Clone, Copy)]
pub enum TableMark {
    /// The table is about to be rolled back. If its source can copy it again, it then takes no changes until it is
    /// copied again.
    RollingBack,
    NeedsCopy,
}

/// What transforms and routes have to know of a sink's table options and partitions.
pub trait TableRules: Send + Sync {
    /// Checks a table option, and returns its key and its value as the sink keeps them. Returns `None` if it is ignored.
    fn parse_option(&self, key: &str, text: &str) -> Result<Option<(String, String)>>;

    /// The partition columns that the sink's block gives, by `db.table`.
    fn partitions(&self) -> &BTreeMap<String, Vec<String>>;

    /// Whether Flink CDC adds a table's partition columns to its key for this sink.
    fn adds_partition_to_key(&self) -> bool;

    /// Whether these options, or those of the sink's block, say how the rows of a key are combined.
    fn may_combine_rows(&self, options: &TableOptions) -> bool;

    /// Whether a table with these options needs the old row of an update, and the whole row of a delete.
    fn needs_old_images(&self, options: &TableOptions) -> bool;
}
