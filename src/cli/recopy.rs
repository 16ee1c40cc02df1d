//! `inlet recopy`.

use super::lake::Lake;
use super::output::print;
use crate::connector::{TableMark, TableState};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::pipeline::journal::Journal;
use crate::registry::REGISTRY;
use crate::sinks::lake::LAKE_KIND;
use crate::storage::Folder;

#[derive(clap::Args)]
pub struct Arguments {
    warehouse: String,
    /// A table, or comma-separated globs such as shop.*
    tables: String,
}

pub async fn execute(arguments: Arguments, env: &Environment) -> Result<()> {
    execute_on(&Lake::open(&Folder::open(&arguments.warehouse)?, env).await?, arguments).await
}

pub async fn execute_on(lake: &Lake, arguments: Arguments) -> Result<()> {
    let mut ids = lake.matching_tables(Some(&arguments.tables))?;
    ids.retain(|id| lake.state(id) != Some(TableState::Dropped));
    let groups = lake.group_by_owner(ids);
    for (owner, ids) in &groups {
        let record = match owner {
            Some(owner) => Journal::new(&lake.catalog.warehouse, owner).newest_record().await?,
            None => None,
        };
        if !record.is_some_and(|record| REGISTRY.can_copy_again(&record.source_type) && record.sink_type == LAKE_KIND) {
            return Err(Error::setup(format!("no pipeline copies {} from a database into this lake", ids[0]))
                .help("to read messages again, sync them into a new warehouse"));
        }
    }
    for (owner, ids) in groups {
        let marks = Vec::from_iter(ids.iter().map(|id| ((*id).clone(), TableMark::NeedsCopy)));
        lake.with_pipeline_paused(owner, &marks, async { Ok(()) }).await?;
        print(&String::from_iter(ids.iter().map(|id| format!("{id}: will be copied again\n"))))?;
    }
    Ok(())
}
