//! `inlet table drop`.

use super::print_line;
use crate::catalogs::OnFailure;
use crate::catalogs::commands::remove_entries;
use crate::changelog::TableId;
use crate::cli::lake::Lake;
use crate::error::{Error, Kind, Result, shell_quote};
use crate::pipeline::journal::Journal;
use crate::sinks::lake::{LAKE_KIND, saved_tables};
use crate::table::{Layout, TableFolder, maintenance, views};

#[derive(clap::Args)]
pub struct DropTables {
    pub warehouse: String,
    /// A table, or comma-separated globs such as shop.*
    tables: String,
    /// List the tables, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

impl DropTables {
    /// Deletes nothing unless all of the tables may be dropped.
    pub async fn execute(self, lake: &Lake) -> Result<()> {
        let ids = lake.matching_tables(Some(&self.tables))?;
        require_unowned(lake, &ids).await?;
        for id in &ids {
            check_droppable(&lake.folder(id).await?).await?;
        }
        if self.dry_run {
            return ids.iter().try_for_each(|id| print_line(format!("{id}: would be dropped")));
        }
        Box::pin(remove_entries(&lake.catalog.warehouse, &lake.catalog.env, &ids, OnFailure::KeepMarker)).await?;
        // The pipeline that once wrote a table may be about to take it back, so it is paused meanwhile.
        for (former_owner, ids) in lake.group_by_owner(ids) {
            let work = async {
                require_unowned(lake, &ids).await?;
                for id in &ids {
                    drop_table(&lake.folder(id).await?).await?;
                    print_line(format!("{id}: dropped"))?;
                }
                Ok(())
            };
            lake.with_pipeline_paused(former_owner, &[], work).await?;
        }
        Ok(())
    }
}

/// Fails if a pipeline's newest checkpoint includes one of the tables, or if a running pipeline may be creating one.
async fn require_unowned(lake: &Lake, ids: &[&TableId]) -> Result<()> {
    let (warehouse, env) = (&lake.catalog.warehouse, &lake.catalog.env);
    for journal in Journal::all(warehouse).await? {
        let Some(record) = journal.newest_record().await?.filter(|record| record.sink_type == LAKE_KIND) else {
            continue;
        };
        let (name, owned) = (&journal.name, saved_tables(record.sink.as_ref())?);
        let is_in_snapshot_set = |id: &TableId| lake.owners.get(id).is_some_and(|(owner, _)| owner == name);
        if let Some(id) = ids.iter().find(|id| owned.contains(**id) || is_in_snapshot_set(id)) {
            let source = journal.binding().await?.source.map_or("SOURCE".into(), |source| shell_quote(&source.address));
            let (warehouse, quoted) = (shell_quote(&warehouse.to_string()), shell_quote(name));
            return Err(Error::setup(format!("the table {id} belongs to the pipeline `{name}`")).help(format!(
                "stop that pipeline and retire it with `inlet teardown {source} {warehouse} --name {quoted} --forget`; \
                 or leave only this table out of it with --exclude, and let it run"
            )));
        }
        // A new table has data files before its first checkpoint, but no schema yet that names its pipeline.
        for id in ids {
            if lake.folder(id).await?.schemas.latest_id().await?.is_none()
                && !journal.heartbeats().running_processes(&record, env).await?.is_empty()
            {
                return Err(Error::setup(format!("the running pipeline `{name}` may be creating the table {id}"))
                    .help("stop that pipeline, and try again"));
            }
        }
    }
    Ok(())
}

async fn check_droppable(folder: &TableFolder) -> Result<()> {
    if folder.schemas.latest_id().await?.is_none()
        && let Some(file) = folder.find_foreign_file().await?
    {
        return Err(Error::setup(format!(
            "{} is no Paimon table, but someone else's files, such as {file}",
            folder.id
        ))
        .help("delete the folder yourself, or name only other tables"));
    }
    maintenance::check_has_no_branches(folder).await
}

async fn drop_table(folder: &TableFolder) -> Result<()> {
    // A table with a damaged schema can be dropped too, but any view of it outside its folder is then left behind.
    match Layout::latest(folder).await {
        Ok(Some(layout)) => views::remove_configured(&layout).await?,
        Err(error) if error.kind() == Kind::Unreachable => return Err(error),
        Ok(None) | Err(_) => {}
    }
    folder.remove().await?;
    folder.remove_empty_folders().await?;
    if let Some(file) = folder.find_foreign_file().await? {
        tracing::warn!(
            "the folder of {} has files that inlet did not write and does not delete, such as {file}",
            folder.id
        );
    }
    Ok(())
}
