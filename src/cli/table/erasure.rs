//! What `expire` and `clean` do beyond a table's snapshots, so that no file holds deleted rows or dropped columns any
//! more.

use std::sync::Arc;
use std::time::Duration;

use super::maintenance::check_not_copying;
use crate::cli::lake::Lake;
use crate::error::{Error, Result};
use crate::sinks::lake::{OWNER_OPTION, abandoned_staged_files, saved_tables};
use crate::storage::{ListedFile, concurrently};
use crate::table::views::{self, ViewPublisher};
use crate::table::{Layout, Version};

/// If the table no longer belongs to its pipeline, this updates its Iceberg and Delta views and removes the pipeline's
/// Paimon consumer. Such a table gets no more checkpoints, which would normally advance both. If `lake` knows the
/// table's pipeline, that pipeline must be paused.
pub async fn release_former_table(lake: &Lake, layout: &Arc<Layout>, version: &Version) -> Result<()> {
    let (folder, id) = (&layout.folder, &layout.folder.id);
    let Some(pipeline) = layout.schema.options.get(OWNER_OPTION).filter(|_| lake.state(id).is_none()) else {
        return Ok(());
    };
    // The pipeline may have created the table since this command began.
    let has_left = match lake.sink_state(pipeline).await? {
        Some(state) => lake.owner(id).is_some() && !saved_tables(Some(&state))?.contains(id),
        None => true,
    };
    if has_left {
        ViewPublisher::default().publish(&layout.options.views, layout, version).await?;
        folder.consumers.remove_pipeline_consumers().await?;
    }
    Ok(())
}

/// Warns about everything that keeps files from before the table's oldest snapshot, or keeps that snapshot from
/// expiring.
pub async fn warn_about_retained_files(lake: &Lake, layout: &Layout) -> Result<()> {
    let (folder, id) = (&layout.folder, &layout.folder.id);
    let Some(retained) = folder.snapshots.retained_ids().await? else { return Ok(()) };
    let mut tags = folder.tags.list().await?;
    tags.retain(|tag| tag.snapshot.id.0 < *retained.start());
    if !tags.is_empty() {
        let names = Vec::from_iter(tags.iter().map(|tag| format!("`{}`", tag.name))).join(", ");
        tracing::warn!(
            "older rows and columns of {id} stay in its tags {names}; `inlet table tag WAREHOUSE {id} NAME --delete` \
             deletes a tag with its files"
        );
    }
    if views::oldest_published_snapshot(layout)
        .await?
        .is_some_and(|published| published.0 == *retained.start() && published.0 < *retained.end())
    {
        tracing::warn!("the views of {id} hold its snapshots from {} on; `inlet status` says why", retained.start());
    }
    if layout.schema.options.contains_key(OWNER_OPTION)
        && let Some(file) = folder.find_foreign_file().await?
    {
        tracing::warn!("the folder of {id} has files that inlet did not write and does not delete, such as {file}");
    }
    if let Err(error) = check_not_copying(lake, id) {
        tracing::warn!("{error}, and its staged files keep the rows that it has read");
    }
    Ok(())
}

/// Finds the files of unfinished table copies that killed processes of a pipeline have left, and deletes them unless
/// this is a dry run.
pub async fn clean_staged_copies(
    lake: &Lake,
    pipeline: &str,
    older_than: Duration,
    is_dry_run: bool,
) -> Result<Vec<ListedFile>> {
    let (warehouse, env) = (&lake.catalog.warehouse, &lake.catalog.env);
    let find = async || {
        let mut files =
            abandoned_staged_files(warehouse, pipeline, lake.sink_state(pipeline).await?.as_ref(), env).await?;
        files.retain(|file| env.now().since(file.modified) >= older_than);
        Ok::<_, Error>(files)
    };
    let files = find().await?;
    if is_dry_run || files.is_empty() {
        return Ok(files);
    }
    // The next checkpoint may be about to list these files, so they are searched for again while the pipeline is
    // paused.
    let remove = async {
        let files = find().await?;
        concurrently(files.iter().map(|file| file.folder.delete_listed(&file.name)).collect()).await?;
        Ok(files)
    };
    lake.with_pipeline_paused(Some(pipeline), &[], remove).await
}
