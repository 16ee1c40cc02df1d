//! Iceberg and Delta metadata over a table's own Parquet files.
//!
//! A view is derived from a Paimon snapshot after its commit, and notes which. So it can be caught up, or made anew, at
//! any time. It shares the table's data files, since expiry takes a snapshot out of the views before it deletes what that
//! needs.

#[cfg(test)]
pub mod audit;
mod delta;
mod fit;
pub mod iceberg;
mod inserted;
mod shown;
mod statistics;
mod steps;

use std::fmt::Display;
use std::sync::Arc;

pub use fit::{needs_rewrite, storable};
use serde::{Deserialize, Serialize};
pub use shown::Freshness;

use self::shown::{Mark, Shown};
use self::steps::Target;
use super::format::SnapshotId;
use super::{Layout, Options, TableFolder, Version};
use crate::error::{Error, Result};
use crate::settings::{choice, comma_separated};
use crate::storage::Folder;

/// The table option that lists the formats.
pub const VIEWS: &str = "inlet.views";
/// The table property by which a view is told from another writer's table.
const OURS: &str = "inlet.view";
const ATTEMPTS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Iceberg,
    Delta,
}

impl Format {
    const NAMES: [(&str, Option<Format>); 3] =
        [("iceberg", Some(Self::Iceberg)), ("delta", Some(Self::Delta)), ("none", None)];

    pub fn parse_list(list: &str) -> Result<Vec<Format>, String> {
        let named = comma_separated(list).iter().map(|it| choice(&Self::NAMES)(it)).collect::<Result<Vec<_>, _>>()?;
        if named.is_empty() || (named.len() > 1 && named.contains(&None)) {
            return Err("write iceberg, delta, both with a comma, or none".into());
        }
        Ok([Self::Iceberg, Self::Delta].into_iter().filter(|format| named.contains(&Some(*format))).collect())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Iceberg => "iceberg",
            Self::Delta => "delta",
        }
    }
}

/// What a table's options ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Viewing {
    pub formats: Vec<Format>,
    pub iceberg_version: u8,
    pub iceberg_place: iceberg::Place,
}

impl Viewing {
    pub fn is_on(&self) -> bool {
        !self.formats.is_empty()
    }

    /// What stays of a dropped table, whose Iceberg view a catalog would go on listing. Its Delta log goes on, with no
    /// files: if a new table of that name counted from zero, a late commit to the old log could land in the new.
    pub fn after_drop(&self) -> Self {
        Self { formats: Vec::from_iter(self.has_delta().then_some(Format::Delta)), ..self.clone() }
    }

    fn has_delta(&self) -> bool {
        self.formats.contains(&Format::Delta)
    }

    fn iceberg(&self) -> Option<iceberg::Place> {
        self.formats.contains(&Format::Iceberg).then_some(self.iceberg_place)
    }
}

/// Keeps one table's views up to date, and remembers enough to write only what has changed.
#[derive(Default)]
pub struct Publisher {
    published: Option<Mark>,
    /// The snapshot of `published`.
    version: Option<Version>,
    /// The options under which the views that are no longer wanted were last removed.
    tidied: Option<Viewing>,
    obstacle: Option<String>,
    iceberg: Option<iceberg::Contents>,
    delta: Option<delta::Log>,
}

impl Publisher {
    /// Whether `publish` would have nothing to do.
    pub fn is_idle(&self, views: &Viewing, layout: &Layout, version: &Version) -> bool {
        self.tidied.as_ref() == Some(views) && (!views.is_on() || self.published == Mark::of(layout, version))
    }

    /// Returns the oldest snapshot that a view shows now, which is an earlier one if this one cannot be shown.
    pub async fn publish(
        &mut self,
        views: &Viewing,
        layout: &Arc<Layout>,
        version: &Version,
    ) -> Result<Option<SnapshotId>> {
        if self.tidied.as_ref() != Some(views) {
            remove_all_but(layout, views).await?;
            // This comes first, since a view that cannot be brought up to date needs its guard too.
            let delta = if views.has_delta() { delta::guard_stored_log(&layout.folder).await? } else { None };
            *self = Self { tidied: Some(views.clone()), delta, ..Self::default() };
        }
        let Some(shown) = views.is_on().then(|| Shown::of(layout, version)).flatten() else {
            return oldest_shown(layout).await;
        };
        let obstacle = fit::obstacle(layout, shown.files.values());
        if let Some(cause) = obstacle.as_ref().filter(|_| obstacle != self.obstacle) {
            tracing::warn!("the views of {} stay as they are, because {cause}", layout.folder.id);
        }
        self.obstacle = obstacle;
        if self.obstacle.is_some() {
            return oldest_shown(layout).await;
        }
        let target = Target { shown, version, previous: self.version.as_ref() };
        let iceberg = async {
            let Some(place) = views.iceberg() else { return Ok(()) };
            iceberg::publish(&iceberg::Home::of(&layout.folder, place), &target, &mut self.iceberg).await
        };
        let delta = async { if views.has_delta() { delta::publish(&target, &mut self.delta).await } else { Ok(()) } };
        futures::try_join!(iceberg, delta)?;
        self.published = Some(target.shown.mark);
        self.version = Some(version.clone());
        Ok(version.id())
    }
}

/// Why the views cannot show this version of the table, and so stay at an earlier snapshot.
pub fn obstacle(layout: &Arc<Layout>, version: &Version) -> Option<String> {
    fit::obstacle(layout, Shown::of(layout, version)?.files.values())
}

/// The oldest snapshot that is the present state of a view.
pub async fn oldest_shown(layout: &Layout) -> Result<Option<SnapshotId>> {
    let (folder, views, mut marks) = (&layout.folder, &layout.options.views, Vec::new());
    if let Some(place) = views.iceberg() {
        marks.extend(iceberg::Home::of(folder, place).newest().await?.and_then(|(_, metadata)| metadata.mark()));
    }
    if views.has_delta() {
        marks.extend(delta::newest_mark(folder).await?);
    }
    Ok(marks.iter().map(|mark| mark.snapshot).min())
}

/// Takes the snapshots before `earliest` out of the views' histories, and deletes the metadata that only they need.
pub async fn expire(layout: &Layout, earliest: SnapshotId) -> Result<()> {
    let (folder, views) = (&layout.folder, &layout.options.views);
    if let Some(place) = views.iceberg() {
        iceberg::expire(&iceberg::Home::of(folder, place), Some(earliest)).await?;
    }
    if views.has_delta() {
        delta::expire(folder, Some(earliest)).await?;
    }
    if views.is_on() { inserted::expire(folder, earliest).await } else { Ok(()) }
}

/// Only where a schema has asked for a view, since folders of these names may be another writer's.
async fn remove_all_but(layout: &Layout, wanted: &Viewing) -> Result<()> {
    let asking = layout.schemas().filter(|schema| schema.options.contains_key(VIEWS));
    let ever = Vec::from_iter(asking.filter_map(|schema| Some(Options::stored(&schema.options).ok()?.views)));
    for place in iceberg::Place::ALL.into_iter().filter(|place| wanted.iceberg() != Some(*place)) {
        if ever.iter().any(|views| views.iceberg() == Some(place)) {
            iceberg::Home::of(&layout.folder, place).remove().await?;
        }
    }
    if !wanted.has_delta() && ever.iter().any(Viewing::has_delta) {
        delta::remove(&layout.folder).await?;
    }
    if !wanted.is_on() && ever.iter().any(Viewing::is_on) { inserted::remove(&layout.folder).await } else { Ok(()) }
}

/// Deletes whatever views the table has, and no other writer's files.
pub(super) async fn remove_all(folder: &TableFolder) -> Result<()> {
    iceberg::Home::of(folder, iceberg::Place::Table).remove().await?;
    delta::remove(folder).await?;
    inserted::remove(folder).await
}

/// Guards the Delta view of a table to which nothing is published any more.
pub async fn guard(folder: &TableFolder) -> Result<()> {
    delta::guard_stored_log(folder).await.map(drop)
}

/// Fails if another writer's table is where one of these views would go.
pub async fn check_places(folder: &TableFolder, views: &Viewing) -> Result<()> {
    if let Some(home) = views.iceberg().map(|place| iceberg::Home::of(folder, place))
        && home.is_foreign().await?
    {
        return Err(foreign(home, "an Iceberg"));
    }
    if views.has_delta() && delta::is_foreign(folder).await? {
        return Err(foreign(folder, "a Delta"));
    }
    Ok(())
}

/// Whether the files in this folder of the table's are those of a view.
pub(super) async fn holds_view(table: &TableFolder, folder_name: &str) -> Result<bool> {
    Ok(match folder_name {
        iceberg::FOLDER => !iceberg::Home::of(table, iceberg::Place::Table).is_foreign().await?,
        delta::LOG_FOLDER => !delta::is_foreign(table).await?,
        other => is_view_folder(other),
    })
}

/// Whether a folder of this name in a table's own holds a view's files.
pub fn is_view_folder(name: &str) -> bool {
    [iceberg::FOLDER, delta::LOG_FOLDER, delta::VECTOR_FOLDER, inserted::FOLDER].contains(&name)
}

/// Among the ids of the table's columns and of their parts.
fn highest_id(layout: &Layout) -> i32 {
    layout.schema.field_ids().max().unwrap_or(0)
}

fn foreign(place: impl Display, format: &str) -> Error {
    Error::setup(format!("{place} holds {format} table of another writer, and taking that over is not implemented"))
        .help("move that table away, turn the view off, or use another warehouse")
}

fn contended(place: impl Display) -> Error {
    Error::setup(format!("cannot publish to {place}: other writers came first {ATTEMPTS} times"))
        .help("stop the jobs that write there; a view is only for reading")
}

/// A view's own files can always be made again.
fn damaged(folder: &Folder, name: &str, cause: impl Display) -> Error {
    folder.damaged(name, cause).help(format!("delete the folder {folder}; the pipeline then publishes the view anew"))
}
