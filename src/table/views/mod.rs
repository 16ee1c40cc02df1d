//! Views: the metadata of other table formats, over a table's own Parquet files.
//!
//! A view is derived from a Paimon snapshot after the snapshot has been committed, and records the snapshot's id. So a
//! view can be updated or rebuilt at any time. It can share the table's data files, because expiry removes a snapshot
//! from the views before it deletes the snapshot's files.
//!
//! Each format has a folder here, which provides a [`Format`] and implements [`View`], and an entry in [`FORMATS`].

#[cfg(test)]
pub mod audit;
mod compatibility;
mod delta;
mod format;
pub mod iceberg;
mod inserted;
mod publisher;
mod state;
mod statistics;
mod steps;

use std::fmt::Display;
use std::sync::Arc;

pub use compatibility::{needs_rewrite, storable};
pub use publisher::Publisher;
pub use state::Freshness;

use self::format::{Format, View};
use self::state::ViewState;
use super::format::SnapshotId;
use super::{Layout, TableFolder, Version};
use crate::error::{Error, Result};
use crate::settings::{choice, comma_separated};
use crate::storage::Folder;

static FORMATS: &[&Format] = &[&iceberg::FORMAT, &delta::FORMAT];

/// The table option that lists the formats.
pub const VIEWS: &str = "inlet.views";
/// The table property that distinguishes a view from another writer's table.
const VIEW_PROPERTY: &str = "inlet.view";
/// The maximum number of attempts for a commit to a view that conflicts with other writers.
const ATTEMPTS: usize = 20;

/// Parses the value of the option [`VIEWS`].
pub fn parse_formats(list: &str) -> Result<Vec<&'static Format>, String> {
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
    pub formats: Vec<&'static Format>,
    pub iceberg_version: u8,
    pub iceberg_location: iceberg::Location,
}

impl ViewOptions {
    pub fn is_on(&self) -> bool {
        !self.formats.is_empty()
    }

    /// The views that stay when the table is dropped.
    pub fn after_drop(&self) -> Self {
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
pub fn obstacle(layout: &Arc<Layout>, version: &Version) -> Option<String> {
    compatibility::obstacle(layout, ViewState::of(layout, version)?.files.values())
}

/// The oldest snapshot that is the present state of one of the table's views.
pub async fn oldest_published(layout: &Layout) -> Result<Option<SnapshotId>> {
    let mut snapshots = Vec::new();
    for view in layout.options.views.open(&layout.folder) {
        snapshots.extend(view.published().await?.map(|provenance| provenance.snapshot));
    }
    Ok(snapshots.into_iter().min())
}

/// Takes the snapshots before `earliest` out of the views' histories, and deletes the metadata that only they need.
pub async fn expire(layout: &Layout, earliest: SnapshotId) -> Result<()> {
    let (folder, options) = (&layout.folder, &layout.options.views);
    for view in options.open(folder) {
        view.expire(earliest).await?;
    }
    if options.is_on() { inserted::expire(folder, earliest).await } else { Ok(()) }
}

/// Deletes all views in the table's folder, and no other writer's files.
pub(super) async fn remove_all(table: &TableFolder) -> Result<()> {
    for view in all_in_folder(table) {
        view.remove().await?;
    }
    inserted::remove(table).await
}

/// [Guards](View::guard) the views of a table to which nothing is published any more.
pub async fn guard(table: &TableFolder) -> Result<()> {
    for mut view in all_in_folder(table) {
        view.guard().await?;
    }
    Ok(())
}

/// Fails if another writer's table is where one of these views would go.
pub async fn check_locations(table: &TableFolder, options: &ViewOptions) -> Result<()> {
    for format in &options.formats {
        let view = (format.open)(table, options);
        if view.is_foreign().await? {
            return Err(foreign(view.location(), format));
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

/// Whether views write to a subfolder of this name in the table's folder.
pub fn is_view_folder(name: &str) -> bool {
    name == inserted::FOLDER
        || FORMATS.iter().any(|format| format.metadata_folder == name || format.other_folders.contains(&name))
}

/// The highest field id in the table's schema, including nested fields.
fn highest_id(layout: &Layout) -> i32 {
    layout.schema.field_ids().max().unwrap_or(0)
}

fn foreign(location: impl Display, format: &Format) -> Error {
    let format = format.described;
    Error::setup(format!("{location} holds {format} table of another writer, and taking that over is not implemented"))
        .help("move that table away, turn the view off, or use another warehouse")
}

fn contended(location: impl Display) -> Error {
    Error::setup(format!("cannot publish to {location}: other writers came first {ATTEMPTS} times"))
        .help("stop the jobs that write there; a view is only for reading")
}

/// The error for a damaged file of a view. The remedy is simple, because a view can always be rebuilt.
fn damaged(folder: &Folder, name: &str, cause: impl Display) -> Error {
    folder.damaged(name, cause).help(format!("delete the folder {folder}; the pipeline then publishes the view anew"))
}
