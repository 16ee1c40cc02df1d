//! `inlet changes`: prints the changes of one table, snapshot by snapshot.

mod consumer;
mod pipe;

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::consumer::Consumer;
use super::lake::Lake;
use super::output::print;
use super::run::stop_on_signal;
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::sinks::JsonLinesFormatter;
use crate::storage::Folder;
use crate::table::changes::{self, ChangeStream};
use crate::table::consumers::is_pipeline_consumer;
use crate::table::format::{Snapshot, SnapshotId};
use crate::table::{Layout, SnapshotSelector, TableFolder};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const LOST_HISTORY_HELP: &str =
    "start again from all of its rows, with --full; a --consumer keeps snapshots until it has read them";

#[derive(clap::Args)]
pub struct Arguments {
    warehouse: String,
    #[arg(value_name = "DB.TABLE")]
    table: String,
    /// Start after this snapshot or tag [default: where the consumer is, or else with the oldest rows that are kept]
    #[arg(long, value_name = "SNAPSHOT")]
    from: Option<String>,
    /// End with this snapshot or tag [default: the newest]
    #[arg(long, value_name = "SNAPSHOT", conflicts_with = "follow")]
    to: Option<String>,
    /// First print all rows as inserts, as they are at --from or else now
    #[arg(long)]
    full: bool,
    /// Keep running, and print new changes as they are committed
    #[arg(long)]
    follow: bool,
    /// Remember the position under this name, and keep the snapshots after it from expiry
    #[arg(long, value_name = "ID")]
    consumer: Option<String>,
    /// Delete the consumer, and print nothing
    #[arg(long, requires = "consumer", conflicts_with_all = ["from", "to", "full", "follow"])]
    forget: bool,
    /// Give each line Kafka Connect's schema, so that a reader gets the same types
    #[arg(long)]
    schemas: bool,
}

struct ChangePrinter {
    arguments: Arguments,
    folder: TableFolder,
    layout: Arc<Layout>,
    consumer: Option<Consumer>,
}

pub async fn execute(arguments: Arguments, env: &Environment) -> Result<()> {
    let lake = Lake::open(&Folder::open(&arguments.warehouse)?, env).await?;
    let id = lake.find(&arguments.table)?;
    let folder = lake.folder(id).await?;
    if let Some(name) = arguments.consumer.as_ref().filter(|name| name.is_empty() || is_pipeline_consumer(name)) {
        return Err(Error::usage(format!("`{name}` cannot name a consumer")).help("choose another name"));
    }
    let Some(layout) = Layout::latest(&folder).await? else {
        // The catalog's error is preferred, if it has one, because it says why the table cannot be read.
        return lake.catalog.open(id).await.and(Err(lake.unknown_table_error(&arguments.table)));
    };
    if let Some(name) = arguments.consumer.as_ref().filter(|_| arguments.forget) {
        return consumer::delete(&folder, name).await;
    }
    changes::check_changes_derivable(&layout)?;
    let stop = CancellationToken::new();
    let _signals = AbortOnDropHandle::new(tokio::spawn(stop_on_signal(stop.clone())?));
    let consumer = arguments.consumer.as_ref().map(|name| Consumer::new(&folder, name)).transpose()?;
    let mut printer = ChangePrinter { arguments, folder, layout, consumer };
    let outcome = stop.run_until_cancelled(printer.run()).await.unwrap_or(Ok(()));
    outcome.and(printer.confirm().await)
}

impl ChangePrinter {
    async fn run(&mut self) -> Result<()> {
        let end = match &self.arguments.to {
            Some(to) => Some(self.resolve_snapshot_id(to).await?),
            None if self.arguments.follow => None,
            None => Some(self.folder.snapshots.latest().await?.map_or(SnapshotId(0), |newest| newest.id)),
        };
        let (start, snapshot_to_print_in_full) = self.starting_point(end).await?;
        if self.arguments.from.is_some() && end.is_some_and(|end| end < start) {
            return Err(Error::usage(format!("--from is snapshot {start}, after the last one to read"))
                .help("name an earlier one"));
        }
        let mut last = self.folder.snapshots.get(start).await?;
        if let Some(snapshot) = snapshot_to_print_in_full {
            if let Some(consumer) = &self.consumer {
                consumer.hold_initial_snapshot(start).await?;
            }
            if !self.print_snapshot(&snapshot, true).await? {
                return Ok(());
            }
        }
        let mut next = start.next();
        if !self.advance(next).await? {
            return Ok(());
        }
        while end.is_none_or(|end| next <= end) {
            let found = self.folder.snapshots.get(next).await?;
            self.check_history(last.as_ref(), next, found.is_some()).await?;
            let Some(snapshot) = found else {
                tokio::join!(self.confirm(), tokio::time::sleep(POLL_INTERVAL)).0?;
                continue;
            };
            if !self.print_snapshot(&snapshot, false).await? {
                return Ok(());
            }
            (last, next) = (Some(snapshot), next.next());
            if !self.advance(next).await? {
                return Ok(());
            }
        }
        Ok(())
    }

    /// Returns the id of the snapshot after which changes begin, and that snapshot itself if its rows are printed
    /// first.
    async fn starting_point(&self, end: Option<SnapshotId>) -> Result<(SnapshotId, Option<Snapshot>)> {
        let Arguments { from, full, consumer, .. } = &self.arguments;
        let resumed =
            self.folder.consumers.list().await?.into_iter().find(|known| Some(&known.name) == consumer.as_ref());
        let snapshot = match (from, full, resumed, self.folder.snapshots.retained_ids().await?) {
            (Some(from), false, ..) => return Ok((self.resolve_snapshot_id(from).await?, None)),
            (Some(from), true, ..) => self.folder.resolve_snapshot(&SnapshotSelector::Version(from.clone())).await?,
            (None, false, Some(consumer), _) => return Ok((consumer.next_snapshot.previous(), None)),
            (None, true, _, Some(ids)) => {
                self.folder.resolve_snapshot(&SnapshotSelector::Snapshot(end.unwrap_or(SnapshotId(*ids.end())))).await?
            }
            // The first snapshots have expired, so the output starts with all rows of the oldest one that is left.
            (None, _, _, Some(ids)) if *ids.start() > 1 => {
                self.folder.resolve_snapshot(&SnapshotSelector::Snapshot(SnapshotId(*ids.start()))).await?
            }
            (None, ..) => return Ok((SnapshotId(0), None)),
        };
        Ok((snapshot.id, Some(snapshot)))
    }

    /// Resolves a tag or a snapshot's number. A number is accepted even if its snapshot has expired. With `--follow`,
    /// it is also accepted if its snapshot does not exist yet.
    async fn resolve_snapshot_id(&self, version: &str) -> Result<SnapshotId> {
        let newest = self.folder.snapshots.latest().await?.map_or(0, |newest| newest.id.0);
        match (self.folder.tags.get(version).await?, version.parse()) {
            (None, Ok(number @ 0..)) if number <= newest || self.arguments.follow => Ok(SnapshotId(number)),
            _ => Ok(self.folder.resolve_snapshot(&SnapshotSelector::Version(version.into())).await?.id),
        }
    }

    /// Fails if the snapshot `next` has expired, or if a rollback has removed or replaced `last`, the snapshot before
    /// it. `next_exists` says whether the caller has found `next`.
    async fn check_history(&self, last: Option<&Snapshot>, next: SnapshotId, next_exists: bool) -> Result<()> {
        let (id, ids) = (&self.folder.id, if next_exists { None } else { self.folder.snapshots.retained_ids().await? });
        let last_is_unchanged = match last {
            Some(last) => self
                .folder
                .snapshots
                .get(last.id)
                .await?
                .map(|stored| stored.delta_manifest_list == last.delta_manifest_list),
            None => None,
        };
        let cause = match ids {
            Some(ids) if *ids.start() > next.0 => format!("snapshot {next} of {id} has expired"),
            Some(ids) if last.is_some_and(|last| last.id.0 > *ids.end()) => format!("{id} was rolled back"),
            _ if last_is_unchanged == Some(false) => format!("{id} was rolled back"),
            _ => return Ok(()),
        };
        Err(Error::data(cause).help(LOST_HISTORY_HELP))
    }

    async fn layout_of(&mut self, snapshot: &Snapshot) -> Result<Arc<Layout>> {
        if self.layout.schema.id != snapshot.schema_id {
            self.layout = Layout::load(&self.folder, snapshot.schema_id).await?;
        }
        Ok(self.layout.clone())
    }

    /// Tells the consumer, if there is one, that all snapshots before `next` have been printed. Returns false once the
    /// program that reads stdout has closed the pipe.
    async fn advance(&mut self, next: SnapshotId) -> Result<bool> {
        let Some(consumer) = &mut self.consumer else { return Ok(true) };
        consumer.advance(next).await
    }

    /// Saves the consumer's position after the last printed lines, if the program that reads stdout is still running.
    async fn confirm(&mut self) -> Result<()> {
        let Some(consumer) = &mut self.consumer else { return Ok(()) };
        consumer.confirm().await
    }

    /// Prints all rows of a snapshot, or only its changes. Returns false once stdout is closed.
    async fn print_snapshot(&mut self, snapshot: &Snapshot, all_rows: bool) -> Result<bool> {
        let layout = self.layout_of(snapshot).await?;
        let changes = match all_rows {
            true => changes::rows_at(&layout, snapshot).await,
            false => changes::snapshot_changes(&layout, snapshot).await,
        };
        let printed = async { self.print(snapshot, changes?).await }.await;
        if printed.as_ref().is_err_and(|error| error.kind() == Kind::Data) && self.folder.has_removed(snapshot).await? {
            return Err(self.folder.removed_snapshot_error(snapshot.id).help(LOST_HISTORY_HELP));
        }
        printed
    }

    /// Prints the changes as JSON lines. Returns false once the program that reads stdout has closed the pipe.
    async fn print(&mut self, snapshot: &Snapshot, mut changes: ChangeStream) -> Result<bool> {
        let mut lines = JsonLinesFormatter::new(
            &self.folder.id,
            self.layout.schema.table_schema(),
            (snapshot.id.0, snapshot.time_millis),
            self.arguments.schemas,
        );
        while let Some(batch) = changes.try_next().await? {
            if !self.print_lines(&lines.format_batch(batch)?).await? {
                return Ok(false);
            }
        }
        self.print_lines(&lines.finish()).await
    }

    async fn print_lines(&mut self, lines: &str) -> Result<bool> {
        match &mut self.consumer {
            Some(consumer) => consumer.print(lines).await,
            None => print(lines),
        }
    }
}
