//! Updates all views of one table to a snapshot.

use std::sync::Arc;

use futures::future::try_join_all;

use super::state::{Provenance, ViewState};
use super::steps::Target;
use super::{VIEWS, View, ViewOptions, compatibility, inserted, oldest_published};
use crate::error::Result;
use crate::table::format::{Schema, SnapshotId};
use crate::table::{Layout, Options, Version};

/// Keeps one table's views up to date, and remembers enough to write only what has changed.
#[derive(Default)]
pub struct Publisher {
    /// The options for which `views` were opened, after all other views of the table had been removed.
    options: Option<ViewOptions>,
    views: Vec<Box<dyn View>>,
    /// What was published last.
    published: Option<(Provenance, Version)>,
    /// Why the views could not be published last time. It is kept so that the same warning is not logged repeatedly.
    reported_obstacle: Option<String>,
}

impl Publisher {
    /// Whether `publish` would have nothing to do.
    pub fn is_idle(&self, options: &ViewOptions, layout: &Layout, version: &Version) -> bool {
        let is_open = self.options.as_ref() == Some(options);
        let published = self.published.as_ref().map(|(provenance, _)| provenance);
        match options.is_on() {
            true => is_open && published == Provenance::of(layout, version).as_ref(),
            false => is_open || !layout.schemas().any(|schema| names_views(schema)),
        }
    }

    /// Publishes `version` in the views that `options` ask for, and removes the table's other views. Returns the oldest
    /// snapshot that a view shows afterwards. That is an earlier one if `version` cannot be published.
    pub async fn publish(
        &mut self,
        options: &ViewOptions,
        layout: &Arc<Layout>,
        version: &Version,
    ) -> Result<Option<SnapshotId>> {
        if self.options.as_ref() != Some(options) {
            remove_all_but(layout, options).await?;
            let mut views = options.open(&layout.folder);
            // The views are marked read-only first, because a view that cannot be updated needs that protection too.
            for view in &mut views {
                view.guard().await?;
            }
            *self = Self { options: Some(options.clone()), views, ..Self::default() };
        }
        let Some(state) = options.is_on().then(|| ViewState::of(layout, version)).flatten() else {
            return oldest_published(layout).await;
        };
        let reason = compatibility::obstacle(layout, state.files.values());
        if let Some(cause) = reason.as_ref().filter(|_| reason != self.reported_obstacle) {
            tracing::warn!("the views of {} stay as they are, because {cause}", layout.folder.id);
        }
        self.reported_obstacle = reason;
        if self.reported_obstacle.is_some() {
            return oldest_published(layout).await;
        }
        let target = Target { state, version, previous: self.published.as_ref().map(|(_, version)| version) };
        try_join_all(Vec::from_iter(self.views.iter_mut().map(|view| view.publish(&target)))).await?;
        self.published = Some((target.state.provenance, version.clone()));
        Ok(version.id())
    }
}

fn names_views(schema: &Schema) -> bool {
    schema.options.contains_key(VIEWS)
}

/// Removes the views that an earlier or current schema of the table has enabled, and that are not `wanted`. Other views
/// are left alone: if no schema has enabled a view, a folder with its name may belong to another writer.
async fn remove_all_but(layout: &Layout, wanted: &ViewOptions) -> Result<()> {
    let asking = layout.schemas().filter(|schema| names_views(schema));
    let asked = Vec::from_iter(asking.filter_map(|schema| Some(Options::stored(&schema.options).ok()?.views)));
    let (mut seen, mut unwanted) = (Vec::new(), Vec::new());
    for options in std::iter::once(wanted).chain(&asked) {
        for (format, view) in options.formats.iter().zip(options.open(&layout.folder)) {
            let place = (format.name, view.location().url());
            if !seen.contains(&place) {
                seen.push(place);
                unwanted.extend((options != wanted).then_some(view));
            }
        }
    }
    for view in unwanted {
        view.remove().await?;
    }
    if !wanted.is_on() && asked.iter().any(ViewOptions::is_on) {
        inserted::remove(&layout.folder).await
    } else {
        Ok(())
    }
}
