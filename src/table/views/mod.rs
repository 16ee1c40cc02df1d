//! Views: the metadata of other table formats, over a table's own Parquet files.
//!
//! A view is derived from a Paimon snapshot after the snapshot has been committed, and records the snapshot's id. So a
//! view can be updated or rebuilt at any time. It can share the table's data files, because expiry removes a snapshot
//! from the views before it deletes the snapshot's files.
//!
//! Each format has a folder here, which provides a [`ViewFormat`] and implements [`View`], and an entry in [`FORMATS`].

#[cfg(test)]
pub mod audit;
mod compatibility;
mod delta;
mod format;
pub mod hudi;
pub mod iceberg;
mod inserted_rows;
mod publisher;
mod state;
mod statistics;
mod steps;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

pub use compatibility::{needs_rewrite, storable_type};
pub use publisher::ViewPublisher;
pub use state::Freshness;

use self::format::{View, ViewFormat};
use self::state::ViewState;
use super::format::SnapshotId;
use super::{Layout, TableFolder, Version};
use crate::error::{Error, Kind, Result};
use crate::settings::{choice, comma_separated};
use crate::storage::Folder;

static FORMATS: &[&ViewFormat] = &[&iceberg::FORMAT, &delta::FORMAT, &hudi::FORMAT];

/// The table option that lists the formats.
pub const VIEWS_OPTION: &str = "inlet.views";
/// Marks a table whose buckets the members of a consumer group compact independently. Some bucket of a busy table then
/// always awaits compaction, so the views cannot wait for a snapshot in which none does.
pub const GROUP_OPTION: &str = "inlet.group";
/// The table property that distinguishes a view from another writer's table.
const VIEW_PROPERTY: &str = "inlet.view";
/// The maximum number of attempts for a commit to a view that conflicts with other writers.
const MAX_COMMIT_ATTEMPTS: usize = 20;

/// Parses the value of the option [`VIEWS_OPTION`].
pub fn parse_formats(list: &str) -> Result<Vec<&'static ViewFormat>, String> {
    let names = Vec::from_iter(FORMATS.iter().map(|format| format.name));
    let choices = Vec::from_iter(names.iter().chain(&["none"]).map(|name| (*name, *name)));
    let named = comma_separated(list).iter().map(|name| choice(&choices)(name)).collect::<Result<Vec<_>, _>>()?;
    if named.is_empty() || (named.len() > 1 && named.contains(&"none")) {
        return Err(format!("write {}, several of them with commas, or none", names.join(", ")));
    }
    Ok(FORMATS.iter().copied().filter(|format| named.contains(&format.name)).collect())
}

/// The views that a table's options ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ViewOptions {
    pub formats: Vec<&'static ViewFormat>,
    pub iceberg_version: u8,
    pub iceberg_location: iceberg::MetadataLocation,
    /// The pause between two refreshes of the Hudi view.
    pub hudi_interval: Duration,
}

impl ViewOptions {
    pub fn is_enabled(&self) -> bool {
        !self.formats.is_empty()
    }

    /// The views that stay when the table is dropped.
    pub fn kept_after_drop(&self) -> Self {
        Self { formats: self.formats.iter().copied().filter(|format| format.outlives_table).collect(), ..self.clone() }
    }

    /// The table's view in each of the formats.
    fn open(&self, table: &TableFolder) -> Vec<Box<dyn View>> {
        self.formats.iter().map(|format| (format.open)(table, self)).collect()
    }
}

/// The views that can be in a table's own folder, whether its options ask for them or not.
fn all_in_folder(table: &TableFolder) -> Vec<Box<dyn View>> {
    ViewOptions { formats: FORMATS.to_vec(), ..ViewOptions::default() }.open(table)
}

/// Returns the reason why the views cannot show this version of the table, if any. The views then stay at an earlier
/// snapshot.
pub fn unpublishable_reason(layout: &Arc<Layout>, version: &Version) -> Option<String> {
    compatibility::unpublishable_reason(layout, ViewState::for_version(layout, version)?.files.values())
}

/// The oldest snapshot that is the present state of one of the table's views.
pub async fn oldest_published_snapshot(layout: &Layout) -> Result<Option<SnapshotId>> {
    let mut snapshots = Vec::new();
    for view in layout.options.views.open(&layout.folder) {
        snapshots.extend(view.published_provenance().await?.map(|provenance| provenance.snapshot));
    }
    Ok(snapshots.into_iter().min())
}

/// Whether readers find the table's view in the format of this name.
pub async fn is_published(layout: &Layout, format: &str) -> Result<bool> {
    let options = &layout.options.views;
    let Some(format) = options.formats.iter().find(|enabled| enabled.name == format) else { return Ok(false) };
    let view = (format.open)(&layout.folder, options);
    Ok(view.published_provenance().await?.is_some())
}

/// Takes the snapshots before `earliest` out of the views' histories, and deletes the metadata that only they need.
pub async fn expire(layout: &Layout, earliest: SnapshotId) -> Result<()> {
    let (folder, options) = (&layout.folder, &layout.options.views);
    for view in options.open(folder) {
        view.expire(earliest).await?;
    }
    if options.is_enabled() { inserted_rows::expire(folder, earliest).await } else { Ok(()) }
}

/// Gives the views the tags that the table has now. A damaged file only causes a warning, because the views' current
/// rows do not depend on their tags.
pub async fn update_tags(layout: &Layout) -> Result<()> {
    for view in layout.options.views.open(&layout.folder) {
        match view.update_tags(layout).await {
            Err(error) if error.kind() == Kind::Data => {
                tracing::warn!("cannot update the tags in {}: {error}", view.location());
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

/// Deletes all views in the table's folder, and no other writer's files.
pub(super) async fn remove_all(table: &TableFolder) -> Result<()> {
    for view in all_in_folder(table) {
        view.remove().await?;
    }
    inserted_rows::remove(table).await
}

/// Deletes the views that the table's options ask for, which may be outside of its folder.
pub async fn remove_configured(layout: &Layout) -> Result<()> {
    for view in layout.options.views.open(&layout.folder) {
        view.remove().await?;
        view.location().remove_if_empty().await?;
    }
    Ok(())
}

/// [Upgrades](View::upgrade) the views of a table to which nothing is published any more.
pub async fn upgrade(table: &TableFolder) -> Result<()> {
    for mut view in all_in_folder(table) {
        view.upgrade().await?;
    }
    Ok(())
}

/// Fails if another writer's table is where one of these views would go.
pub async fn check_locations(table: &TableFolder, options: &ViewOptions) -> Result<()> {
    for format in &options.formats {
        let view = (format.open)(table, options);
        if view.is_foreign().await? {
            return Err(foreign_table_error(view.location(), format));
        }
    }
    Ok(())
}

/// Whether the files in this subfolder of the table's folder belong to a view, and not to another writer.
pub(super) async fn holds_view(table: &TableFolder, folder_name: &str) -> Result<bool> {
    let Some(format) = FORMATS.iter().find(|format| format.metadata_folder == folder_name) else {
        return Ok(is_view_folder(folder_name));
    };
    let view = (format.open)(table, &ViewOptions::default());
    Ok(!view.is_foreign().await?)
}

/// Whether views write to the folder at this path, which is relative to the table's folder.
pub fn is_view_path(path: &[String]) -> bool {
    matches!(path, [only] if is_view_folder(only)) || iceberg::is_tag_folder(path)
}

/// Whether views write to a subfolder of this name in the table's folder.
fn is_view_folder(name: &str) -> bool {
    name == inserted_rows::FOLDER
        || FORMATS.iter().any(|format| format.metadata_folder == name || format.other_folders.contains(&name))
}

fn is_compacted_by_group(layout: &Layout) -> bool {
    layout.schema.options.contains_key(GROUP_OPTION)
}

/// The highest field id in the table's schema, including nested fields.
fn highest_field_id(layout: &Layout) -> i32 {
    layout.schema.field_ids().max().unwrap_or(0)
}

fn foreign_table_error(location: impl Display, format: &ViewFormat) -> Error {
    let format = format.name_with_article;
    Error::setup(format!("{location} holds {format} table of another writer, and taking that over is not implemented"))
        .help("move that table away, turn the view off, or use another warehouse")
}

fn commit_conflict_error(location: impl Display) -> Error {
    Error::setup(format!("cannot publish to {location}: other writers came first {MAX_COMMIT_ATTEMPTS} times"))
        .help("stop the jobs that write there; a view is only for reading")
}

/// The error for a damaged file of a view. The remedy is simple, because a view can always be rebuilt.
fn corrupt_view_error(folder: &Folder, name: &str, cause: impl Display) -> Error {
    folder
        .corrupt_file_error(name, cause)
        .help(format!("delete the folder {folder}; the pipeline then publishes the view anew"))
}
