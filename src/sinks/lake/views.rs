//! What a checkpoint does for a table's Iceberg and Delta views.

use super::lake_table::{LakeTable, Phase};
use super::{Lake, OWNER, Tables};
use crate::changelog::TableId;
use crate::connector::ViewsStatus;
use crate::environment::Job;
use crate::error::Result;
use crate::storage::concurrently;
use crate::table::compact::{Conversion, flatten};
use crate::table::format::{Schema, SnapshotId};
use crate::table::list_tables;
use crate::table::views::{self, Freshness, Publisher};

impl LakeTable {
    /// Rewrites the files that a view's readers would get wrong. The buffers must have been flushed, and rows masked.
    pub async fn prepare_views(&mut self) -> Result<()> {
        let layout = self.layout()?;
        if !layout.options.views.is_on() || self.phase != Phase::Live {
            return Ok(());
        }
        if views::needs_rewrite(&layout, self.flushed().files()) {
            self.rewrite(Conversion::between(&layout, &layout)).await?;
        }
        // Until a compaction came, the views would show a part of the new rows.
        if self.replaces && Freshness::of(&layout) != Freshness::Checkpoint {
            flatten(&layout, &mut self.logged.files, &self.lake.resources, &mut self.obsolete).await?;
        }
        Ok(())
    }

    /// Returns the oldest snapshot that a view shows, if that may be an earlier one than the table's.
    pub async fn publish_views(&mut self) -> Result<Option<SnapshotId>> {
        let Some(layout) = self.committed.clone() else { return Ok(None) };
        let asked = &layout.options.views;
        let views = if self.phase == Phase::Dropped { asked.after_drop() } else { asked.clone() };
        // A view that cannot be published must not stop the run that turns it off.
        let is_changing = self.writing.as_ref().is_some_and(|next| next.options.views != *asked);
        if is_changing || self.publisher.as_ref().is_some_and(|it| it.is_idle(&views, &layout, &self.version)) {
            return Ok(None);
        }
        let (mut publisher, version) = (self.publisher.take().unwrap_or_default(), self.version.clone());
        let job = Job::spawn(async move { Ok((publisher.publish(&views, &layout, &version).await?, publisher)) });
        let (shown, publisher) = job.await?;
        self.publisher = Some(publisher);
        Ok(shown)
    }

    pub fn views_cut(&self) -> Option<ViewsStatus> {
        let layout = self.committed.as_ref().filter(|it| it.options.views.is_on() && self.phase != Phase::Dropped)?;
        Some(ViewsStatus {
            formats: layout.options.views.formats.iter().map(|format| format.name().to_owned()).collect(),
            as_of: Freshness::of(layout).name().to_owned(),
            obstacle: self.publisher.as_ref().and_then(Publisher::obstacle),
        })
    }
}

/// A table that has left the pipeline keeps its Delta view, which release 0.1 has left open to `VACUUM`.
pub async fn guard_former_tables(lake: &Lake, followed: &Tables) -> Result<()> {
    let guard = async |id: TableId| {
        let folder = lake.folder(&id).await?;
        let Some(newest) = folder.latest_schema_id().await? else { return Ok(()) };
        let is_former = |schema: Schema| {
            schema.options.get(OWNER) == Some(&lake.pipeline) && schema.options.contains_key(views::VIEWS)
        };
        if folder.schema(newest).await.is_ok_and(is_former) { views::guard(&folder).await } else { Ok(()) }
    };
    let others = list_tables(&lake.warehouse).await?.into_iter().filter(|id| !followed.contains_key(id));
    concurrently(others.map(guard).collect()).await.map(drop)
}
