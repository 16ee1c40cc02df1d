//! `inlet teardown`.

use std::sync::Arc;

use super::definition::PipelineArguments;
use super::lake::Lake;
use super::output::print;
use super::run::Flags;
use super::table::release_former_table;
use crate::catalogs::OnFailure;
use crate::catalogs::commands::remove_entries;
use crate::changelog::escape_control_chars;
use crate::connector::TableState;
use crate::environment::Environment;
use crate::error::Result;
use crate::pipeline::{Definition, forget, tear_down};
use crate::sinks::lake::OWNER_OPTION;
use crate::storage::Folder;
use crate::table::{Layout, Version, list_tables};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pipeline: PipelineArguments,
    /// Leave the warehouse's pipelines alone, and remove only the slots and publications of those that were deleted
    /// from it
    #[arg(long)]
    orphans: bool,
    /// Also remove the slot or the subscription that the source's settings name, although the pipeline did not create
    /// it
    #[arg(long)]
    take_over: bool,
    /// Also remove the pipeline from its warehouse, so that its tables belong to no pipeline. It cannot run on afterwards
    #[arg(long, conflicts_with = "orphans")]
    forget: bool,
    /// With --forget: do not connect to the source, because it is gone for good
    #[arg(long, requires = "forget", conflicts_with = "take_over")]
    without_source: bool,
}

pub async fn execute(arguments: Arguments, env: &Environment) -> Result<()> {
    let Arguments { pipeline, orphans, take_over, forget: forgets, without_source } = arguments;
    let mut flags = Flags::default();
    flags.take_over = take_over;
    let definition = pipeline.definition(None, flags)?;
    let warehouse = definition.open_warehouse()?;
    if forgets {
        return forget_pipeline(&definition, &warehouse, without_source, env).await;
    }
    let mut lines = tear_down(&definition, &warehouse, orphans, env).await?;
    if lines.is_empty() {
        lines.push(match orphans {
            true => "nothing was removed".into(),
            false => format!("the source keeps nothing for the pipeline `{}`", definition.name),
        });
    }
    lines.extend(definition.sink.is_lake().then(|| "the tables stay as they are".into()));
    print_lines(&lines)
}

async fn forget_pipeline(
    definition: &Definition,
    warehouse: &Folder,
    without_source: bool,
    env: &Environment,
) -> Result<()> {
    let before = Lake::open(warehouse, env).await?;
    print_lines(&forget(definition, warehouse, without_source, env).await?)?;
    if !definition.sink.is_lake() || list_tables(warehouse).await?.is_empty() {
        return Ok(());
    }
    let lake = Lake::open(warehouse, env).await?;
    for id in lake.catalog.tables.keys().filter(|id| lake.owner(id).is_none()) {
        let is_behind = |state: &TableState| !matches!(state, TableState::Current | TableState::Dropped);
        let state = before.state(id).filter(is_behind);
        let release = async {
            let folder = lake.folder(id).await?;
            // Without its pipeline, queries can no longer warn that a table is behind its source, so this warns one
            // last time.
            match (state, folder.snapshots.latest().await?) {
                (Some(_), None) => tracing::warn!("the first copy of {id} was unfinished, so the table has no rows"),
                (Some(TableState::Copying) | None, _) => {}
                (Some(state), Some(_)) => {
                    tracing::warn!("{id} had the state `{}`, so it lacks the source's latest changes", state.name())
                }
            }
            let is_former = |layout: &Arc<Layout>| layout.schema.options.get(OWNER_OPTION) == Some(&definition.name);
            let Some(layout) = Layout::latest(&folder).await?.filter(is_former) else { return Ok(()) };
            release_former_table(&lake, &layout, &Version::latest(&folder).await?).await
        };
        if let Err(error) = release.await
            && before.owner(id).is_some()
        {
            tracing::warn!("cannot release the snapshots of {id}: {error}; `inlet table expire` does that");
        }
    }
    let owned = lake.catalog.tables.keys().filter(|id| before.owner(id) == Some(definition.name.as_str()));
    let (dropped, kept): (Vec<_>, Vec<_>) = owned.partition(|id| before.state(id) == Some(TableState::Dropped));
    Box::pin(remove_entries(warehouse, env, &dropped, OnFailure::Forget)).await?;
    lake.update_catalogs(&kept).await?;
    print_lines(&["the tables stay as they are, and belong to no pipeline; `inlet table drop` deletes them".into()])
}

fn print_lines(lines: &[String]) -> Result<()> {
    print(&String::from_iter(lines.iter().map(|line| escape_control_chars(line) + "\n"))).map(drop)
}
