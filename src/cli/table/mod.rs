//! `inlet table`.

mod drop;
mod erasure;
mod history;
mod maintenance;
mod show;

pub use erasure::release_former_table;
pub use show::summarize;

use super::lake::Lake;
use super::output::print;
use crate::changelog::TableId;
use crate::environment::Environment;
use crate::error::Result;
use crate::storage::Folder;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List a warehouse's tables
    List { warehouse: String },
    /// Show a table's columns, key, options and files
    Describe(OneTable),
    /// Merge each bucket into one sorted run that holds no deleted row or dropped column, or sort a table without a key
    Compact(maintenance::Compact),
    /// Delete the snapshots, tags and partitions whose time is up, with their files
    Expire(maintenance::Expire),
    /// Name the present state of tables, all of a pipeline's at one checkpoint, and keep it from expiry
    Tag(history::Tag),
    /// Take a table back to a snapshot or a tag, and delete all that came after
    Rollback(history::Rollback),
    /// Rewrite a table into another number of buckets
    Rescale(maintenance::Rescale),
    /// Delete the files that no snapshot or tag names
    Clean(maintenance::Clean),
    /// Delete tables that no pipeline owns, with their history and their views
    Drop(drop::DropTables),
    /// Check that files hold what the manifests say: sizes, checksums, key order, buckets and statistics
    Fsck(maintenance::Fsck),
}

#[derive(clap::Args)]
pub struct OneTable {
    warehouse: String,
    #[arg(value_name = "DB.TABLE")]
    table: String,
}

#[derive(clap::Args)]
pub struct SeveralTables {
    warehouse: String,
    /// A table, or comma-separated globs such as shop.* [default: all]
    tables: Option<String>,
}

pub async fn execute(command: Command, env: &Environment) -> Result<()> {
    let warehouse = match &command {
        Command::List { warehouse } | Command::Tag(history::Tag { warehouse, .. }) => warehouse,
        Command::Drop(arguments) => &arguments.warehouse,
        Command::Describe(one)
        | Command::Rollback(history::Rollback { one, .. })
        | Command::Rescale(maintenance::Rescale { one, .. }) => &one.warehouse,
        Command::Compact(maintenance::Compact { several, .. })
        | Command::Expire(maintenance::Expire { several, .. })
        | Command::Clean(maintenance::Clean { several, .. })
        | Command::Fsck(maintenance::Fsck { several, .. }) => &several.warehouse,
    };
    let lake = Lake::open(&Folder::open(warehouse)?, env).await?;
    execute_on(lake, command).await
}

pub async fn execute_on(lake: Lake, command: Command) -> Result<()> {
    let only_shows = matches!(command, Command::List { .. } | Command::Describe(_));
    // The other commands may have to avoid a checkpoint of the pipeline that owns a table. So they also look up the
    // *pending owners*, which are the owners of tables that no finished checkpoint names yet.
    let lake = &if only_shows { lake } else { lake.with_pending_owners().await? };
    let changed = command.changed_tables(lake);
    // An Iceberg entry that is behind keeps its snapshot from expiring.
    if matches!(command, Command::Expire(_)) {
        lake.update_catalogs(&changed).await?;
    }
    let outcome = match command {
        Command::List { .. } => print(&show::list(lake, lake.catalog.tables.keys()).await?).map(drop),
        Command::Describe(one) => print(&show::describe(lake, &one.table).await?).map(drop),
        Command::Compact(arguments) => arguments.execute(lake).await,
        Command::Expire(arguments) => arguments.execute(lake).await,
        Command::Tag(arguments) => arguments.execute(lake).await,
        Command::Rollback(arguments) => arguments.execute(lake).await,
        Command::Rescale(arguments) => arguments.execute(lake).await,
        Command::Clean(arguments) => arguments.execute(lake).await,
        Command::Drop(arguments) => arguments.execute(lake).await,
        Command::Fsck(arguments) => arguments.execute(lake).await,
    };
    // A command that fails may have changed some tables before.
    outcome.and(if changed.is_empty() { Ok(()) } else { lake.update_catalogs(&changed).await })
}

impl Command {
    /// The tables whose views the command may change. The command itself reports a table that does not exist.
    fn changed_tables<'a>(&self, lake: &'a Lake) -> Vec<&'a TableId> {
        let globs = match self {
            Self::Compact(maintenance::Compact { several, .. }) | Self::Expire(maintenance::Expire { several, .. }) => {
                several.tables.as_deref()
            }
            Self::Rollback(history::Rollback { one, .. }) | Self::Rescale(maintenance::Rescale { one, .. }) => {
                Some(one.table.as_str())
            }
            Self::Tag(tag) => tag.tables(),
            Self::List { .. } | Self::Describe(_) | Self::Clean(_) | Self::Drop(_) | Self::Fsck(_) => {
                return Vec::new();
            }
        };
        lake.matching_tables(globs).unwrap_or_default()
    }
}

fn print_line(line: String) -> Result<()> {
    print(&(line + "\n")).map(drop)
}
