//! `inlet table tag` and `rollback`.

use std::time::Duration;

use super::maintenance::check_not_copying;
use super::{OneTable, print_line};
use crate::changelog::TableId;
use crate::cli::lake::Lake;
use crate::cli::sql::SnapshotFlags;
use crate::connector::{TableMark, TableState};
use crate::error::{Error, Kind, Result};
use crate::query::TablePin;
use crate::sinks::lake::rescue_tags;
use crate::table::format::Snapshot;
use crate::table::{self, Layout, SnapshotSelector, TagCreation, maintenance, views};
use crate::units::parse_duration;

#[derive(clap::Args)]
pub struct Tag {
    pub warehouse: String,
    /// The tag's name, after a table or comma-separated globs such as shop.* [default: all tables]
    #[arg(value_name = "[TABLES] NAME", required = true, num_args = 1..=2)]
    tables_and_name: Vec<String>,
    /// Only the tables of this pipeline
    #[arg(long, value_name = "NAME")]
    pipeline: Option<String>,
    #[command(flatten)]
    selector: SnapshotFlags,
    /// Delete the tag after this time
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    retain: Option<Duration>,
    /// Delete the tag now, with the files that only it keeps
    #[arg(long, conflicts_with_all = ["retain", "SnapshotFlags"])]
    delete: bool,
}

#[derive(clap::Args)]
pub struct Rollback {
    #[command(flatten)]
    pub one: OneTable,
    /// A tag's name or a snapshot's number
    #[arg(required_unless_present = "SnapshotFlags", conflicts_with = "SnapshotFlags")]
    to: Option<String>,
    #[command(flatten)]
    selector: SnapshotFlags,
}

impl Tag {
    /// The table or the globs that come before the tag's name.
    pub fn tables(&self) -> Option<&str> {
        self.tables_and_name.split_last()?.1.first().map(String::as_str)
    }

    pub async fn execute(mut self, lake: &Lake) -> Result<()> {
        let name = self.tables_and_name.pop().unwrap_or_default();
        table::Tag::check_name(&name)?;
        let mut ids = lake.matching_tables(self.tables_and_name.first().map(String::as_str))?;
        if let Some(pipeline) = &self.pipeline {
            ids.retain(|id| lake.owners.get(*id).is_some_and(|(owner, _)| owner == pipeline));
            if ids.is_empty() {
                return Err(Error::setup(format!("the pipeline `{pipeline}` has no such tables"))
                    .help("`inlet status` shows the pipelines"));
            }
        }
        if self.delete {
            return delete(lake, ids, &name).await;
        }
        let (selector, mut chosen) = (self.selector.selector(), Vec::new());
        for id in ids {
            let folder = lake.folder(id).await?;
            if folder.tags.get(&name).await?.is_some() {
                return Err(tag_exists_error(id, &name));
            }
            chosen.extend(snapshot_to_tag(lake, id, selector.as_ref()).await?.map(|snapshot| (folder, snapshot)));
        }
        for (nth, (folder, snapshot)) in chosen.iter().enumerate() {
            let outcome = match selector {
                // The other tag keeps the files, even if the snapshot has expired.
                Some(SnapshotSelector::Tag(_)) => match folder.tags.create(&name, snapshot, self.retain).await? {
                    true => TagCreation::Created,
                    false => TagCreation::NameTaken,
                },
                _ => folder.tags.create_unless_expired(&name, snapshot, self.retain).await?,
            };
            let error = match outcome {
                TagCreation::Created => continue,
                TagCreation::NameTaken => tag_exists_error(&folder.id, &name),
                TagCreation::SnapshotExpired => {
                    Error::setup(format!("snapshot {} of {} has just expired", snapshot.id, folder.id))
                        .help("try again")
                }
            };
            for (folder, _) in &chosen[..nth] {
                folder.tags.delete_tag_file(&name).await?;
            }
            return Err(error);
        }
        for (folder, snapshot) in &chosen {
            match Layout::latest(folder).await {
                Ok(Some(layout)) => views::update_tags(&layout).await?,
                // A table with options that inlet does not implement can be tagged, but has no views.
                Err(error) if error.kind() != Kind::Setup => return Err(error),
                _ => {}
            }
            print_line(format!("{}: tagged snapshot {} as {name}", folder.id, snapshot.id))?;
        }
        Ok(())
    }
}

fn tag_exists_error(id: &TableId, name: &str) -> Error {
    Error::setup(format!("{id} has a tag `{name}` already"))
        .help("choose another name, or remove that tag with --delete")
}

/// Returns `None` for a table that was dropped or has no snapshot.
async fn snapshot_to_tag(lake: &Lake, id: &TableId, selector: Option<&SnapshotSelector>) -> Result<Option<Snapshot>> {
    let folder = lake.folder(id).await?;
    match (selector, lake.catalog.tables.get(id)) {
        (Some(selector), _) => folder.resolve_snapshot(selector).await.map(Some),
        _ if lake.state(id) == Some(TableState::Dropped) => Ok(None),
        (None, Some(TablePin::At { snapshot, .. })) => {
            check_not_copying(lake, id)?;
            // `snapshot` is the table's snapshot at its pipeline's newest checkpoint. The tag also includes what
            // maintenance and other writers have committed since, but no later checkpoint.
            folder.snapshots.last_before_next_checkpoint(*snapshot).await.map(Some)
        }
        _ => {
            check_not_copying(lake, id)?;
            if lake.state(id) == Some(TableState::Detached) {
                tracing::warn!("{id} was rolled back, so its tag is not of the same checkpoint as the others");
            }
            folder.snapshots.latest().await
        }
    }
}

async fn delete(lake: &Lake, ids: Vec<&TableId>, name: &str) -> Result<()> {
    let mut found = false;
    let owners = lake.group_by_owner(ids.clone());
    for id in ids {
        if let Some((layout, _)) = lake.open_for_write(id).await?
            && maintenance::expire(&layout, None, |tag| tag.name == name).await?.tags > 0
        {
            found = true;
            print_line(format!("{id}: deleted the tag {name}"))?;
        }
    }
    // A rescue tag keeps the rows that a table had when the source's log position was lost. `inlet status` reads these
    // tags from the newest checkpoint. Pausing the pipeline writes a new checkpoint, which no longer lists the deleted
    // tag.
    for (owner, ids) in owners.into_iter().filter_map(|(owner, ids)| Some((owner?, ids))) {
        let tags = rescue_tags(lake.sink_state(owner).await?.as_ref());
        if ids.iter().any(|id| tags.get(id).is_some_and(|tags| tags.contains(name))) {
            lake.with_pipeline_paused(Some(owner), &[], async { Ok(()) }).await?;
        }
    }
    if found {
        Ok(())
    } else {
        Err(Error::setup(format!("there is no tag `{name}`")).help("the system table $tags lists a table's tags"))
    }
}

impl Rollback {
    pub async fn execute(self, lake: &Lake) -> Result<()> {
        let id = lake.find(&self.one.table)?;
        let selector = self.selector.selector().unwrap_or(SnapshotSelector::Version(self.to.unwrap_or_default()));
        check_not_copying(lake, id)?;
        let (layout, _) = lake.open_for_write(id).await?.ok_or_else(|| lake.unknown_table_error(&self.one.table))?;
        maintenance::check_safe_to_delete_files(&layout).await?;
        layout.folder.resolve_snapshot(&selector).await?;
        let work = async {
            let (layout, _) =
                lake.open_for_write(id).await?.ok_or_else(|| lake.unknown_table_error(&self.one.table))?;
            maintenance::roll_back(&layout, &selector).await
        };
        let snapshot = lake.with_pipeline_paused(lake.owner(id), &[(id.clone(), TableMark::RollingBack)], work).await?;
        match lake.reload().await?.state(id) {
            Some(TableState::Detached) => {
                tracing::warn!("{id} no longer follows its source; `inlet recopy` attaches it again")
            }
            Some(_) => tracing::warn!(
                "the pipeline of {id} goes on from where it is, and does not read the undone messages again"
            ),
            None => {}
        }
        print_line(format!("{id}: back at snapshot {snapshot}"))
    }
}
