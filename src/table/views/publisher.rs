//! Updates all views of one table to a snapshot. A *view* is Iceberg or Delta metadata over the table's files, and its
//! [`Provenance`] names the Paimon snapshot that it shows.

use std::sync::Arc;

use futures::future::try_join_all;

use super::state::{Provenance, ViewState};
use super::steps::PublishTarget;
use super::{VIEWS_OPTION, View, ViewOptions, compatibility, inserted_rows, oldest_published_snapshot, update_tags};
use crate::error::Result;
use crate::table::format::{Schema, SnapshotId};
use crate::table::{Layout, Options, Version};

/// Keeps one table's views up to date, and remembers enough to write only what has changed.
#[derive(Default)]
pub struct ViewPublisher {
    /// The options for which `views` were opened, after all other views of the table had been removed.
    options: Option<ViewOptions>,
    views: Vec<Box<dyn View>>,
    /// What was published last.
    published: Option<(Provenance, Version)>,
    /// Why the views could not be published last time. It is kept so that the same warning is not logged repeatedly.
    last_warning: Option<String>,
}

impl ViewPublisher {
    /// Whether `publish` would have nothing to do.
    pub fn is_up_to_date(&self, options: &ViewOptions, layout: &Layout, version: &Version) -> bool {
        let is_open = self.options.as_ref() == Some(options);
        let published = self.published.as_ref().map(|(provenance, _)| provenance);
        match options.is_enabled() {
            true => is_open && published == Provenance::for_version(layout, version).as_ref(),
            false => is_open || !layout.schemas().any(|schema| has_views_option(schema)),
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
            // This comes before publishing, so that a view that cannot be updated is upgraded too.
            for view in &mut views {
                view.upgrade().await?;
            }
            *self = Self { options: Some(options.clone()), views, ..Self::default() };
        }
        let has_new_schema =
            self.published.as_ref().is_none_or(|(provenance, _)| provenance.schema != layout.schema.id);
        let oldest = self.publish_rows(options, layout, version).await?;
        // Whoever changes a tag updates the views. But a view may be new, and a new schema may come with an upgrade or
        // a rollback of the table.
        if has_new_schema {
            update_tags(layout).await?;
        }
        Ok(oldest)
    }

    async fn publish_rows(
        &mut self,
        options: &ViewOptions,
        layout: &Arc<Layout>,
        version: &Version,
    ) -> Result<Option<SnapshotId>> {
        let Some(state) = options.is_enabled().then(|| ViewState::for_version(layout, version)).flatten() else {
            return oldest_published_snapshot(layout).await;
        };
        let reason = compatibility::unpublishable_reason(layout, state.files.values());
        if let Some(cause) = reason.as_ref().filter(|_| reason != self.last_warning) {
            tracing::warn!("the views of {} stay as they are, because {cause}", layout.folder.id);
        }
        self.last_warning = reason;
        if self.last_warning.is_some() {
            return oldest_published_snapshot(layout).await;
        }
        let target = PublishTarget { state, version, previous: self.published.as_ref().map(|(_, version)| version) };
        try_join_all(Vec::from_iter(self.views.iter_mut().map(|view| view.publish(&target)))).await?;
        self.published = Some((target.state.provenance, version.clone()));
        Ok(version.id())
    }
}

fn has_views_option(schema: &Schema) -> bool {
    schema.options.contains_key(VIEWS_OPTION)
}

/// Removes the views that an earlier or current schema of the table has enabled, and that are not `wanted`. Other views
/// are left alone: if no schema has enabled a view, a folder with its name may belong to another writer.
async fn remove_all_but(layout: &Layout, wanted: &ViewOptions) -> Result<()> {
    let asking = layout.schemas().filter(|schema| has_views_option(schema));
    let asked = Vec::from_iter(asking.filter_map(|schema| Some(Options::from_stored(&schema.options).ok()?.views)));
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
    if !wanted.is_enabled() && asked.iter().any(ViewOptions::is_enabled) {
        // These are the copies of inserted rows that the views kept for their streaming readers.
        inserted_rows::remove(&layout.folder).await
    } else {
        Ok(())
    }
}
