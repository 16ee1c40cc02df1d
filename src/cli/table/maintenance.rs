//! `inlet table compact`, `expire`, `rescale`, `clean` and `fsck`. Each works while a pipeline runs.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use indicatif::HumanBytes;

use super::erasure::{clean_staged_copies, release_former_table, warn_about_retained_files};
use super::{OneTable, SeveralTables, print_line};
use crate::changelog::TableId;
use crate::cli::lake::Lake;
use crate::cli::sql::SnapshotFlags;
use crate::connector::TableState;
use crate::error::{Error, Result};
use crate::query::{Catalog, TablePin, explain_expiry};
use crate::storage::ListedFile;
use crate::table::compact::{ClusterOrder, CompactionMode, RewriteResources, cluster, compact_table};
use crate::table::consumers::is_pipeline_consumer;
use crate::table::maintenance::{self, Orphans};
use crate::table::views::hudi;
use crate::table::{Layout, Retention, Tag, Version};
use crate::units::{parse_duration, parse_size};

#[derive(clap::Args)]
pub struct Budget {
    /// The memory budget
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = parse_size)]
    memory: usize,
}

#[derive(clap::Args)]
pub struct Compact {
    #[command(flatten)]
    pub several: SeveralTables,
    /// Merge everything, which is the default
    #[arg(long, conflicts_with = "minor")]
    full: bool,
    /// Merge only what the table's options call for, as its pipeline would
    #[arg(long)]
    minor: bool,
    /// Sort the rows by these columns
    #[arg(long, value_name = "A,B", value_delimiter = ',', conflicts_with = "minor")]
    order_by: Vec<String>,
    /// Sort the rows on a Z-order curve, so that filters on any of these columns skip files
    #[arg(long, value_name = "A,B", value_delimiter = ',', conflicts_with_all = ["minor", "order_by"])]
    zorder: Vec<String>,
    #[command(flatten)]
    budget: Budget,
}

#[derive(clap::Args)]
pub struct Expire {
    #[command(flatten)]
    pub several: SeveralTables,
    /// Keep this many snapshots, in place of what the options say
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(i64).range(1..))]
    keep: Option<i64>,
    /// Expire the snapshots that were replaced longer ago than this, in place of what the options say
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    older_than: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Rescale {
    #[command(flatten)]
    pub one: OneTable,
    /// The new number of buckets
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    buckets: i32,
    #[command(flatten)]
    budget: Budget,
}

#[derive(clap::Args)]
pub struct Clean {
    #[command(flatten)]
    pub several: SeveralTables,
    /// Keep files younger than this, which another engine may be about to commit. Any age is safe if only inlet writes
    #[arg(long, value_name = "DURATION", default_value = "1d", value_parser = parse_duration)]
    older_than: Duration,
    /// List the files, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub struct Fsck {
    #[command(flatten)]
    pub several: SeveralTables,
    #[command(flatten)]
    selector: SnapshotFlags,
    #[command(flatten)]
    budget: Budget,
}

/// Runs `work` on each table. If any table of a pipeline needs a pause, the pipeline is paused once for all of its
/// tables. The last argument of `work` is true if no checkpoint can run meanwhile.
async fn for_each_table(
    lake: &Lake,
    tables: &SeveralTables,
    needs_pause: impl AsyncFn(&Layout, &Version) -> Result<bool>,
    work: impl AsyncFn(Arc<Layout>, Version, bool) -> Result<()>,
) -> Result<()> {
    for (owner, ids) in lake.group_by_owner(lake.matching_tables(tables.tables.as_deref())?) {
        let mut pauses = false;
        for id in &ids {
            if !pauses && let Some((layout, version)) = lake.open_for_write(id).await? {
                pauses = owner.is_some() && needs_pause(&layout, &version).await?;
            }
        }
        let each = async {
            for id in ids {
                if let Some((layout, version)) = lake.open_for_write(id).await? {
                    Box::pin(work(layout, version, pauses || owner.is_none())).await?;
                }
            }
            Ok(())
        };
        lake.with_pipeline_paused(owner.filter(|_| pauses), &[], each).await?;
    }
    Ok(())
}

impl Compact {
    pub async fn execute(self, lake: &Lake) -> Result<()> {
        let resources = RewriteResources::for_memory_budget(self.budget.memory);
        let ordering =
            ClusterOrder { is_z_order: !self.zorder.is_empty(), columns: [self.order_by, self.zorder].concat() };
        // A compaction must not move rows while a checkpoint marks them in deletion vectors. A table with Iceberg or
        // Delta views needs the pause too, because the checkpoint that ends the pause publishes the views.
        let needs_pause = async |layout: &Layout, version: &Version| {
            let options = &layout.options;
            // A schema that is newer than the snapshot may belong to a half-finished commit, which the pause completes.
            // Otherwise the compaction's snapshot would show the old rows under that schema.
            let has_newer_schema = version.snapshot.as_ref().is_some_and(|last| last.schema_id < layout.schema.id);
            Ok(has_newer_schema
                || options.views.is_enabled()
                || (options.deletion_vectors && (!layout.has_key() || !options.write_only)))
        };
        let compact = async |layout: Arc<Layout>, mut version: Version, _| {
            let (id, before) = (&layout.folder.id, version.tree.files().count());
            if ordering.columns.is_empty() {
                compact_table(
                    &layout,
                    &mut version,
                    if self.minor { CompactionMode::Due } else { CompactionMode::Full },
                    &resources,
                )
                .await?;
            } else if !cluster(&layout, &mut version, &ordering, &resources).await? {
                return Err(Error::setup(format!("another writer has compacted {id} while it was being sorted"))
                    .help("try again"));
            }
            Box::pin(hudi::refresh_now(&layout, &mut version, &resources)).await?;
            if !self.minor {
                maintenance::purge(&layout, &mut version).await?;
                // This rewrites nothing. It moves the Hudi view on to the purge, so that earlier snapshots can expire.
                Box::pin(hudi::refresh_now(&layout, &mut version, &resources)).await?;
            }
            if layout.options.write_only {
                maintenance::tag_and_expire(&layout, layout.options.retention).await?;
            }
            print_line(format!("{id}: {before} files are now {}", version.tree.files().count()))
        };
        for_each_table(lake, &self.several, needs_pause, compact).await
    }
}

impl Expire {
    pub async fn execute(self, lake: &Lake) -> Result<()> {
        // A pipeline keeps the snapshot of its last checkpoint from expiring, until it takes the next checkpoint.
        let is_held_back = async |layout: &Layout, version: &Version| {
            let behind =
                layout.folder.consumers.list().await?.iter().any(|consumer| {
                    is_pipeline_consumer(&consumer.name) && Some(consumer.next_snapshot) < version.id()
                });
            // The pipeline must not delete a tag while the files of tags are renamed for a Hudi view.
            let may_rename = hudi::is_enabled(layout) && !layout.folder.tags.list().await?.is_empty();
            Ok(behind || may_rename || layout.options.partition_expiry.lifetime.is_some())
        };
        let has_own_retention = self.keep.is_some() || self.older_than.is_some();
        let expire = async |layout: Arc<Layout>, mut version: Version, is_paused: bool| {
            if is_paused {
                release_former_table(lake, &layout, &version).await?;
            }
            let retention = match (self.keep, self.older_than) {
                (None, None) => layout.options.retention,
                (keep, time) => {
                    Retention { time: time.unwrap_or_default(), min_snapshots: keep.unwrap_or(1), max_snapshots: None }
                }
            };
            let (partitions, mut snapshots, mut tags) =
                (maintenance::expire_partitions(&layout, &mut version).await?, 0, 0);
            loop {
                let expired = maintenance::tag_and_expire(&layout, retention).await?;
                (snapshots, tags) = (snapshots + expired.snapshots, tags + expired.tags);
                if expired.snapshots == 0 {
                    break;
                }
            }
            let folder = &layout.folder;
            if has_own_retention {
                let oldest = folder.snapshots.retained_ids().await?.map(|ids| *ids.start());
                let holds_purged_rows = |tag: &Tag| version.is_tag_purged(tag) && Some(tag.snapshot.id.0) < oldest;
                tags += maintenance::expire(&layout, None, holds_purged_rows).await?.tags;
                warn_about_retained_files(lake, &layout).await?;
            }
            if is_paused && hudi::is_enabled(&layout) {
                let renamed = Box::pin(maintenance::rename_tagged_files(&layout)).await?;
                if renamed > 0 {
                    print_line(format!("{}: renamed the files of {renamed} tags for Hudi's readers", folder.id))?;
                }
            }
            let earliest =
                folder.snapshots.retained_ids().await?.filter(|ids| ids.start() < ids.end()).map(|ids| *ids.start());
            for consumer in folder.consumers.list().await?.iter().filter(|consumer| {
                !is_pipeline_consumer(&consumer.name) && Some(consumer.next_snapshot.0 - 1) <= earliest
            }) {
                tracing::warn!(
                    "the consumer `{}` holds the snapshots of {} from {} on",
                    consumer.name,
                    folder.id,
                    consumer.next_snapshot
                );
            }
            print_line(format!("{}: expired {snapshots} snapshots, {tags} tags and {partitions} partitions", folder.id))
        };
        for_each_table(lake, &self.several, is_held_back, expire).await?;
        if has_own_retention { self.replace_records(lake).await } else { Ok(()) }
    }

    /// Replaces the checkpoint records that may still name partitions whose rows were erased. A record names the
    /// partitions that its checkpoint has changed. Pausing a pipeline appends new records, but the first of them
    /// repeats the newest record. So the pause during expiry is not enough, and this function pauses the pipeline a
    /// second time. The commits of a Hudi view name partitions too, so they are replaced in the same pause.
    async fn replace_records(&self, lake: &Lake) -> Result<()> {
        for (owner, ids) in lake.group_by_owner(lake.matching_tables(self.several.tables.as_deref())?) {
            let mut purged = Vec::new();
            for id in ids {
                let table = lake.open_for_write(id).await?;
                let is_purged = table.is_some_and(|(layout, version)| {
                    !layout.schema.partition_keys.is_empty() && version.last_purge().is_some()
                });
                purged.extend(is_purged.then_some(id));
            }
            let replace_hudi_commits = async {
                for id in &purged {
                    if let Some((layout, mut version)) = lake.open_for_write(id).await? {
                        Box::pin(hudi::forget_history(&layout, &mut version)).await?;
                    }
                }
                Ok(())
            };
            lake.with_pipeline_paused(owner.filter(|_| !purged.is_empty()), &[], replace_hudi_commits).await?;
        }
        Ok(())
    }
}

impl Rescale {
    pub async fn execute(self, lake: &Lake) -> Result<()> {
        let id = lake.find(&self.one.table)?;
        let work = async {
            check_not_copying(&lake.reload().await?, id)?;
            let (layout, mut version) =
                lake.open_for_write(id).await?.ok_or_else(|| lake.unknown_table_error(&self.one.table))?;
            maintenance::rescale(
                &layout,
                &mut version,
                self.buckets,
                &RewriteResources::for_memory_budget(self.budget.memory),
            )
            .await
        };
        check_not_copying(lake, id)?;
        lake.with_pipeline_paused(lake.owner(id), &[], work).await?;
        print_line(format!("{id}: {} buckets", self.buckets))
    }
}

pub fn check_not_copying(lake: &Lake, id: &TableId) -> Result<()> {
    match lake.state(id) {
        Some(TableState::Copying | TableState::Recopying) => Err(Error::setup(format!("a copy of {id} is unfinished"))
            .help("let its pipeline run; `inlet status` shows how far it is")),
        Some(TableState::Rewriting) => Err(Error::setup(format!("a rewrite of {id} is unfinished"))
            .help("let its pipeline run until `inlet status` shows the table as current")),
        // The pipeline may be trying the table again, with a copy.
        Some(TableState::Failed | TableState::Skipped) => Err(Error::setup(format!("{id} is set aside"))
            .help("`inlet status` shows why; remove the cause, or leave the table out of its pipeline with --exclude")),
        _ => Ok(()),
    }
}

impl Clean {
    pub async fn execute(self, lake: &Lake) -> Result<()> {
        let has_orphans = async |layout: &Layout, _: &Version| {
            Ok(!self.dry_run && !Orphans::find(layout, self.older_than).await?.0.is_empty())
        };
        let clean = async |layout: Arc<Layout>, mut version: Version, is_paused: bool| {
            let id = &layout.folder.id;
            let mut orphans = if is_paused || self.dry_run {
                Orphans::find(&layout, self.older_than).await?
            } else {
                Orphans(Vec::new())
            };
            // The files of an unfinished copy are in no snapshot yet, so they look like orphans.
            if !orphans.0.is_empty()
                && let Err(error) = check_not_copying(&lake.reload().await?, id)
            {
                tracing::warn!("{error}, so its files are left as they are");
                orphans.0.clear();
            }
            if !self.dry_run {
                orphans = orphans.remove(&layout, &mut version).await?;
                layout.folder.remove_empty_partitions(self.older_than).await?;
            }
            self.print_removed_files(id, &orphans.0)
        };
        for_each_table(lake, &self.several, has_orphans, clean).await?;
        for pipeline in lake.group_by_owner(lake.matching_tables(self.several.tables.as_deref())?).into_keys().flatten()
        {
            let files = clean_staged_copies(lake, pipeline, self.older_than, self.dry_run).await?;
            if !files.is_empty() {
                self.print_removed_files(format!("the staged copies of `{pipeline}`"), &files)?;
            }
        }
        Ok(())
    }

    fn print_removed_files(&self, place: impl Display, files: &[ListedFile]) -> Result<()> {
        for file in files.iter().filter(|_| self.dry_run) {
            print_line(format!("{}/{}", file.folder, file.name))?;
        }
        let (count, bytes) = (files.len(), HumanBytes(files.iter().map(|file| file.size).sum()));
        print_line(format!("{place}: {} {count} files, {bytes}", if self.dry_run { "would remove" } else { "removed" }))
    }
}

impl Fsck {
    pub async fn execute(self, lake: &Lake) -> Result<()> {
        let (resources, mut damaged) = (RewriteResources::for_memory_budget(self.budget.memory), Vec::new());
        let catalog = Catalog { as_of: self.selector.selector(), ..lake.catalog.clone() };
        let has_rows = |id: &&TableId| !matches!(lake.catalog.tables.get(*id), Some(TablePin::Unreadable { .. }));
        for id in lake.matching_tables(self.several.tables.as_deref())?.into_iter().filter(has_rows) {
            let checked = async {
                let Some((layout, version)) = catalog.open(id).await? else { return Ok((0, Vec::new())) };
                Ok::<_, Error>((version.tree.files().count(), maintenance::fsck(&layout, &version, &resources).await?))
            };
            match checked.await.unwrap_or_else(|error| (0, vec![error.to_string()])) {
                (files, faults) if faults.is_empty() => print_line(format!("{id}: ok, {files} files"))?,
                (_, faults) => {
                    // The files of a snapshot that expires during the check go missing, which is no fault.
                    if let Some(expired) = explain_expiry(&catalog, &Error::data(faults.join("\n"))).await {
                        return Err(expired);
                    }
                    faults.iter().try_for_each(|fault| print_line(format!("{id}: {fault}")))?;
                    damaged.push(id.to_string());
                }
            }
        }
        match damaged.is_empty() {
            true => Ok(()),
            false => Err(Error::data(format!("faults in {}", damaged.join(", ")))
                .help("restore the files from a backup, go back with `inlet table rollback`, or copy again with `inlet recopy`")),
        }
    }
}
