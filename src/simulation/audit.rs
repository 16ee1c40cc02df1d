//! Replays a simulation's history of events into a separate in-memory store, and checks the guarantees after each event
//! that could violate one.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures::TryStreamExt;
use object_store::path::Path;
use serde_json::Value;

use super::database::FIXED_COLUMNS;
use super::store::{Files, Store};
use super::world::{Effect, Event, World};
use crate::changelog::{Datum, SavedState, TableId};
use crate::connector::TableState;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::pipeline::journal::{Journal, Record, SnapshotSet};
use crate::sinks::lake::RECOPY_REQUESTED;
use crate::storage::Folder;
use crate::table::format::{CommitKind, SchemaId, Snapshot, SnapshotId, file_name};
use crate::table::read::Scan;
use crate::table::{Layout, TableFolder, Version, views};

/// A table's rows in sorted order. Each row maps column names to values.
pub type Rows = Vec<BTreeMap<String, String>>;

fn sorted(rows: impl IntoIterator<Item = BTreeMap<String, String>>) -> Rows {
    let mut rows = Rows::from_iter(rows);
    rows.sort();
    rows
}

pub fn rows_in_source(world: &World, id: &TableId, position: usize) -> Option<Rows> {
    let transaction = world.database.transaction_at(position);
    let table = transaction.state.get(id)?;
    let names = || table.schema.columns.iter().map(|column| column.name.clone());
    Some(sorted(table.rows.iter().map(|row| names().zip(row.iter().map(|value| format!("{value:?}"))).collect())))
}

pub async fn rows_in_lake(layout: &std::sync::Arc<Layout>, version: &Version) -> Result<Rows> {
    let (mut batches, mut rows) = (Scan::full(layout, &version.tree)?.inserts(), Vec::new());
    while let Some(batch) = batches.try_next().await? {
        let columns = || layout.schema.fields.iter().zip(&batch.columns);
        let row = |row| {
            columns().map(|(field, column)| (field.name.clone(), format!("{:?}", Datum::at(column, row)))).collect()
        };
        rows.extend((0..batch.rows()).map(row));
    }
    Ok(sorted(rows))
}

fn fixed_columns(rows: &Rows) -> Rows {
    sorted(rows.iter().map(|row| FIXED_COLUMNS.iter().map(|name| (name.to_string(), row[*name].clone())).collect()))
}

fn require(holds: bool, message: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::data(message())) }
}

fn position_of(record: &Record) -> Option<usize> {
    record.source.as_ref().map(|source| source.position.0.parse().unwrap())
}

/// Whether the router discards the table's changes until its next copy. A record stores a target's inputs as `feeds`,
/// and that phase as `void`.
fn are_changes_skipped(record: &Record, id: &TableId) -> Result<bool> {
    let targets = SavedState::read_or_default::<Vec<Value>>(record.routing.as_ref())?;
    Ok(targets.iter().any(|target| target["table"] == *id.table && target["feeds"][0]["phase"] == "void"))
}

struct Audit<'a> {
    world: &'a World,
    files: Files,
    warehouse: Folder,
    env: Environment,
    /// The checkpoint records that were the newest when they were created. Only these count as committed.
    records: BTreeMap<i64, Record>,
    /// The pipeline processes that another process has replaced.
    fenced_writers: BTreeSet<String>,
    /// For each snapshot and tag: the names of the files that it needs.
    needed_files: BTreeMap<Path, BTreeSet<String>>,
    /// For each manifest list: the files that its snapshot needs, without the changelog files, which a tag does not
    /// keep.
    files_by_manifest_list: HashMap<String, BTreeSet<String>>,
    /// The newest checkpoint that each table has committed.
    committed_checkpoints: BTreeMap<TableId, i64>,
    /// The rows of each table's newest snapshot, reduced to the columns in `FIXED_COLUMNS`.
    newest_rows: BTreeMap<TableId, Rows>,
    /// A cache of the rows of snapshots, by manifest list and schema.
    rows_cache: HashMap<(String, SchemaId), Rows>,
}

pub async fn check(world: &World, history: &[Event]) -> Result<(), String> {
    let files = Files::default();
    let (warehouse, env) = (Folder::from_store(Store::faultless(&files)), world.env());
    let mut audit = Audit {
        world,
        files,
        warehouse,
        env,
        records: BTreeMap::new(),
        fenced_writers: BTreeSet::new(),
        needed_files: BTreeMap::new(),
        files_by_manifest_list: HashMap::new(),
        committed_checkpoints: BTreeMap::new(),
        newest_rows: BTreeMap::new(),
        rows_cache: HashMap::new(),
    };
    for event in history {
        audit.replay_event(event).await.map_err(|fault| format!("{event}: {fault}"))?;
    }
    Ok(())
}

impl Audit<'_> {
    async fn replay_event(&mut self, event: &Event) -> Result<()> {
        match &event.effect {
            Effect::Wrote(path, bytes) => {
                self.files.write(path.clone(), bytes.clone(), event.time);
                self.check_hudi_view(path).await?;
                self.check_written_file(path, bytes).await
            }
            Effect::Deleted(path) => {
                self.files.delete(path);
                self.needed_files.remove(path);
                self.check_hudi_view(path).await?;
                // The newest record and the newest snapshot set may need an older file as their base.
                if path.as_ref().starts_with("_inlet/") {
                    self.journal().newest_record().await?;
                    self.journal().newest_snapshot_set().await?;
                }
                let user = self.needed_files.iter().find(|(_, names)| names.contains(path.filename().unwrap()));
                user.map_or(Ok(()), |(user, _)| Err(Error::data(format!("{user} needs that file"))))
            }
            Effect::Acknowledged(position) => {
                let stored = self.records.values().next_back().and_then(position_of);
                require(Some(*position) <= stored, || format!("the lake is only at {stored:?}"))
            }
            // Every new copy needs a legitimate reason, because a copy would hide any damage that a fault has done to
            // the lake.
            Effect::CopyRequested { table, reason } => {
                let database = &self.world.database;
                let is_justified =
                    reason == RECOPY_REQUESTED || database.has_logged_phantom(table) || database.has_had_fault(table);
                require(is_justified, || "nothing in the story calls for that".into())
            }
            Effect::Connected | Effect::ChunkRead { .. } | Effect::Note(_) => Ok(()),
            Effect::Violation(_) => Err(Error::data("that must not happen")),
        }
    }

    /// Checks the Hudi view of the table that the file belongs to, if its readers could notice the file.
    async fn check_hudi_view(&self, path: &Path) -> Result<()> {
        let is_noticed = path.as_ref().contains(".hoodie") || path.filename().is_some_and(file_name::has_instant);
        match path.parts().nth(1).filter(|_| is_noticed) {
            Some(table) => views::hudi::audit::check(&self.folder(table.as_ref())).await,
            None => Ok(()),
        }
    }

    async fn check_written_file(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let parts = Vec::from_iter(path.as_ref().split('/'));
        let number = |name: &str, prefix| name.strip_prefix(prefix).and_then(|number: &str| number.parse::<i64>().ok());
        let siblings = || self.files.list_under(&Path::from(parts[..parts.len() - 1].join("/")));
        // A process that was paused can create a numbered file that other processes have already deleted. Such a file
        // must not be treated as the newest.
        let is_newest = |prefix| {
            let written = number(parts[parts.len() - 1], prefix);
            written.is_some()
                && siblings().iter().all(|file| number(file.location.filename().unwrap(), prefix) <= written)
        };
        match parts[..] {
            ["_inlet", _, _] if is_newest("checkpoint-") => {
                let record = self.journal().newest_record().await?;
                self.check_record(record.unwrap())
            }
            // A file `cut-N` holds a snapshot set: the snapshots that show all tables at one position of the source.
            ["_inlet", _, _] if is_newest("cut-") => {
                let set = self.journal().newest_snapshot_set().await?;
                self.check_snapshot_set(set.unwrap()).await
            }
            [_, table, "snapshot", _] if is_newest("snapshot-") => {
                self.check_snapshot(path, self.folder(table), serde_json::from_slice(bytes).unwrap()).await
            }
            [database, table, "tag", name] if name.starts_with("tag-") => {
                let snapshot: Snapshot = serde_json::from_slice(bytes).unwrap();
                let snapshot_path = Path::from(format!("{database}/{table}/snapshot/snapshot-{}", snapshot.id));
                // If the snapshot has already expired, the command deletes the new tag again. Such a tag needs no
                // files.
                let contents = self
                    .files_by_manifest_list
                    .get(&snapshot.delta_manifest_list)
                    .filter(|_| self.needed_files.contains_key(&snapshot_path));
                self.needed_files.extend(contents.map(|names| (path.clone(), names.clone())));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn journal(&self) -> Journal {
        Journal::new(&self.warehouse, "shop")
    }

    fn folder(&self, table: &str) -> TableFolder {
        TableFolder::new(&self.warehouse, &TableId::new("shop", table), &self.env)
    }

    fn check_record(&mut self, record: Record) -> Result<()> {
        require(!self.fenced_writers.contains(&record.writer), || "a stale writer has committed".into())?;
        if let Some(before) = self.records.values().next_back() {
            require(record.id == before.id.next(), || format!("it follows record {}", before.id))?;
            require(position_of(&record) >= position_of(before), || "the position has gone back".into())?;
            self.fenced_writers.extend((before.writer != record.writer).then(|| before.writer.clone()));
        }
        // A table that is set aside is copied again later, which would hide any damage too.
        for table in &record.report.set_aside {
            let has_cause = self.world.database.has_had_fault(&table.source);
            require(has_cause, || format!("{} has no fault, but: {}", table.source, table.cause.text()))?;
        }
        self.records.insert(record.id.0, record);
        Ok(())
    }

    /// A table is `failed` exactly if the record lists it. It then says why, and holds rows that the source had between two
    /// transactions. [`Self::check_snapshot`] sees to it that these rows do not change.
    async fn check_failed_tables(&mut self, set: &SnapshotSet) -> Result<()> {
        let Some(record) = self.records.get(&set.id.0) else { return Ok(()) };
        let listed = BTreeSet::from_iter(record.report.set_aside.iter().map(|table| table.source.clone()));
        let last_position = position_of(record).unwrap_or(0);
        for table in set.tables.iter().filter(|table| table.state != TableState::Dropped) {
            let (id, is_failed) = (&table.id, table.state == TableState::Failed);
            require(is_failed == listed.contains(id) && is_failed == table.set_aside.is_some(), || {
                format!("{id} is {:?}, and the record lists {listed:?}", table.state)
            })?;
            let Some(snapshot) = table.snapshot.filter(|_| is_failed) else { continue };
            let folder = self.folder(&id.table);
            let snapshot = folder.snapshots.last_before_next_checkpoint(SnapshotId(snapshot)).await?;
            let schema = snapshot.schema_id;
            let found = fixed_columns(&self.snapshot_rows(&folder, snapshot, schema).await?);
            let is_at =
                |position| fixed_columns(&rows_in_source(self.world, id, position).unwrap_or_default()) == found;
            require((0..=last_position).any(is_at), || {
                format!("{id} has failed with rows that it never had: {found:?}")
            })?;
        }
        Ok(())
    }

    async fn check_snapshot_set(&mut self, set: SnapshotSet) -> Result<()> {
        self.check_failed_tables(&set).await?;
        for table in set.tables.iter().filter(|table| table.state == TableState::Current) {
            let (id, position) = (&table.id, set.position.as_ref().unwrap().0.parse().unwrap());
            let folder = self.folder(&id.table);
            let snapshot = folder.snapshots.last_before_next_checkpoint(SnapshotId(table.snapshot.unwrap())).await?;
            let schema = SchemaId(table.schema.unwrap()).max(snapshot.schema_id);
            let (found, expected) =
                (self.snapshot_rows(&folder, snapshot, schema).await?, rows_in_source(self.world, id, position));
            require(Some(&found) == expected.as_ref(), || {
                format!("{id} at {position} is {found:?}, not {expected:?}")
            })?;

            let (latest, highest) =
                (folder.snapshots.latest().await?.map(|snapshot| snapshot.id.0), folder.snapshots.ids().await?.pop());
            require(latest == highest, || format!("readers take {latest:?} for the newest snapshot of {id}"))?;
            if table.views.is_some() {
                views::audit::check(&Layout::load(&folder, schema).await?).await?;
            }
        }
        Ok(())
    }

    /// Every snapshot must hold the rows that the source had at the last checkpoint that the snapshot names. A table
    /// whose changes are skipped at that checkpoint must keep the rows that it had.
    async fn check_snapshot(&mut self, path: &Path, folder: TableFolder, snapshot: Snapshot) -> Result<()> {
        let (version, (manifests, changelog)) =
            (Version::load(&folder, snapshot.clone()).await?, folder.manifests.changelog_files(&snapshot).await?);
        let data = version.tree.files().flat_map(|file| file.file_names()).chain(version.metadata_files()).cloned();
        let contents = BTreeSet::from_iter(data.chain(version.tree.index_files().into_iter().map(|file| file.name)));
        let changelog = changelog.iter().flat_map(|file| file.file_names()).cloned().chain(manifests);
        let needs = BTreeSet::from_iter(contents.iter().cloned().chain(changelog));
        let existing = BTreeSet::from_iter(self.warehouse.list_recursively().await?.into_iter().map(|file| file.name));
        require(needs.is_subset(&existing), || {
            format!("it lacks {:?}", needs.difference(&existing).collect::<Vec<_>>())
        })?;
        self.needed_files.insert(path.clone(), needs);
        self.files_by_manifest_list.insert(snapshot.delta_manifest_list.clone(), contents);

        let (id, mut properties) = (&folder.id, snapshot.properties.iter().flatten());
        let checkpoint = properties.find(|(name, _)| name.starts_with("checkpoint.")).unwrap().1.parse().unwrap();
        let before = self.committed_checkpoints.insert(id.clone(), checkpoint).filter(|_| snapshot.id.0 > 1);
        let adds = snapshot.commit_kind == CommitKind::Append;
        require(before < Some(checkpoint) || (before == Some(checkpoint) && !adds), || {
            format!("checkpoint {checkpoint} is committed after {before:?}")
        })?;
        let record = self.records.get(&checkpoint).ok_or_else(|| Error::data("its checkpoint was never the newest"))?;
        let is_dropped = |table: &Value| table["table"] == *id.table && table["phase"] == "dropped";
        let expected = match SavedState::read_or_default::<Vec<Value>>(record.sink.as_ref())?.iter().any(is_dropped) {
            true => Some(Rows::new()),
            false => rows_in_source(self.world, id, position_of(record).unwrap()),
        };
        // A compaction may use a schema that is slightly newer than its snapshot, so only the columns in
        // `FIXED_COLUMNS` are compared here. The check of snapshot sets covers the other columns.
        let expected = match are_changes_skipped(record, id)? {
            true => self.newest_rows.get(id).cloned(),
            false => expected.as_ref().map(fixed_columns),
        };
        let schema = snapshot.schema_id;
        let found = fixed_columns(&self.snapshot_rows(&folder, snapshot, schema).await?);
        self.newest_rows.insert(id.clone(), found.clone());
        require(Some(&found) == expected.as_ref(), || format!("it holds {found:?}, not {expected:?}"))
    }

    async fn snapshot_rows(&mut self, folder: &TableFolder, snapshot: Snapshot, schema: SchemaId) -> Result<Rows> {
        let key = (snapshot.delta_manifest_list.clone(), schema);
        if !self.rows_cache.contains_key(&key) {
            let (layout, version) = (Layout::load(folder, schema).await?, Version::load(folder, snapshot).await?);
            self.rows_cache.insert(key.clone(), rows_in_lake(&layout, &version).await?);
        }
        Ok(self.rows_cache[&key].clone())
    }
}
