//! Appends records and snapshot sets, and finds out when another process has taken over or leased the pipeline. A
//! record holds the state of one checkpoint. A snapshot set lists the snapshot of each table at that checkpoint.
//!
//! A record is either a [patch](super::patch) of its predecessor's base, or is stored whole. A snapshot set can only be
//! a patch of the set whose number its record's base has. So no later file needs a base that is older than the base of
//! the newest record, and even a process that has been fenced can tell which old files it may delete.

use bytes::Bytes;
use serde::Serialize;

use super::patch::{Base, MAX_PATCH_BYTES, MIN_PATCHED_BYTES, Patch};
use super::{
    CHECKPOINT_REQUEST, FORMAT_VERSION, Group, Journal, MaintenanceLease, RECORD_PREFIX, Record, SNAPSHOT_SET_PREFIX,
    SnapshotSet,
};
use crate::changelog::CheckpointId;
use crate::connector::{SinkPhase, TableSnapshot};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::pipeline::reported_state::snapshot_set_entries;
use crate::pipeline::{Report, SetAsideTable};
use crate::storage::numbers_in_names;

/// How many records and snapshot sets are kept. It is more than one, so that a reader who has just listed the folder
/// still finds the newest file of that listing.
const RETAINED_CHECKPOINTS: i64 = 3;

/// Appends records to a pipeline's journal. When this process last checked, it had written the newest record, or it was
/// a member of the group that had.
pub struct Writer {
    pub journal: Journal,
    pub(super) env: Environment,
    pub newest: Record,
    /// The base of snapshot sets that was last read.
    snapshot_set_base: Option<Base>,
    /// Whether the next record has to be stored whole, because the last snapshot set could not be stored as a short patch.
    needs_new_base: bool,
}

impl Writer {
    fn new(journal: Journal, env: &Environment, newest: Record) -> Self {
        Self { journal, env: env.clone(), newest, snapshot_set_base: None, needs_new_base: false }
    }

    /// Fences whichever process runs the pipeline, by repeating its newest record under the next number. If the given
    /// `group` runs the pipeline already, this process joins it instead. `reads_once` says that the source cannot be
    /// read again, as is the case with a pipe.
    pub async fn take_over(
        journal: Journal,
        [source_type, sink_type]: [&str; 2],
        reads_once: bool,
        group: Option<&str>,
        env: &Environment,
    ) -> Result<Self> {
        let token = || env.uuid().simple().to_string()[..12].to_owned();
        loop {
            let mut record = journal.record_after_lease(env).await?.unwrap_or_else(|| Record {
                version: FORMAT_VERSION,
                id: CheckpointId(0),
                time: env.now(),
                identity: token(),
                writer: String::new(),
                source_type: source_type.to_owned(),
                sink_type: sink_type.to_owned(),
                source: None,
                routing: None,
                sink: None,
                report: Report::default(),
                lease: None,
                reads_once,
                group: None,
                base: None,
            });
            // A pipeline that has never taken a checkpoint does not reserve its name.
            if record.source.is_some() {
                record.require_kinds(&journal.name, [source_type, sink_type])?;
            }
            record.source_type = source_type.to_owned();
            record.sink_type = sink_type.to_owned();
            if group.is_some() && record.group.as_ref().map(|running| running.name.as_str()) == group {
                return Ok(Self::new(journal, env, Record { lease: None, ..record }));
            }
            record.group = group.map(|name| Group { name: name.to_owned(), generation: 0, lock_holder: None });
            let record = Record { writer: token(), lease: None, reads_once, ..record };
            if let Some(writer) = Self::try_append_copy(&journal, record, env).await? {
                return Ok(writer);
            }
        }
    }

    /// Takes a maintenance lease, which fences the pipeline's process until the lease ends.
    pub async fn take_lease(journal: Journal, env: &Environment) -> Result<Self> {
        loop {
            let mut record = journal
                .record_after_lease(env)
                .await?
                .ok_or_else(|| journal.folder.missing_file_error(RECORD_PREFIX))?;
            if record.reads_once {
                return Err(Error::setup(format!(
                    "the pipeline `{}` reads a pipe, and cannot be interrupted",
                    journal.name
                ))
                .help("stop it first; if it was killed, run it once more with empty input"));
            }
            record.lease = Some(MaintenanceLease::Open);
            if let Some(group) = &mut record.group {
                // A new generation makes the group's members discard their uncommitted work.
                group.generation += 1;
                group.lock_holder = None;
            }
            if let Some(writer) = Self::try_append_copy(&journal, record, env).await? {
                return Ok(writer);
            }
        }
    }

    /// Waits for a maintenance lease to end, and takes the pipeline back unless another process has taken it over.
    pub async fn reclaim(&mut self) -> Result<()> {
        loop {
            let record = Record { lease: None, ..self.own_record_after_lease().await? };
            if let Some(writer) = Self::try_append_copy(&self.journal, record, &self.env).await? {
                *self = writer;
                return Ok(());
            }
        }
    }

    /// Waits until no command holds a maintenance lease, and returns the newest record. Fails if another process has
    /// taken over.
    pub(super) async fn own_record_after_lease(&self) -> Result<Record> {
        let record = self.journal.record_after_lease(&self.env).await?;
        record.filter(|record| record.writer == self.newest.writer).ok_or_else(|| self.fenced_error())
    }

    /// Appends a copy of `record` under the next number, and returns its writer. Returns `None` if another process has
    /// taken that number.
    async fn try_append_copy(journal: &Journal, record: Record, env: &Environment) -> Result<Option<Self>> {
        let mut writer = Self::new(journal.clone(), env, record.clone());
        match writer.append(record).await {
            Err(error) if error.kind() == Kind::Fenced => Ok(None),
            outcome => outcome.map(|()| Some(writer)),
        }
    }

    /// Commits `record` as the next checkpoint.
    pub async fn append(&mut self, mut record: Record) -> Result<()> {
        (record.id, record.time) = (self.newest.id.next(), self.env.now());
        let json = to_json(&record)?;
        // A command's records are stored whole, so that the values which it erases remain in no base. They are no bases
        // either, because `expects_successor` below relies on their being deleted in order.
        let may_patch = record.lease.is_none() && !self.needs_new_base && json.len() >= MIN_PATCHED_BYTES;
        let mut base = self.newest.base.clone().filter(|_| may_patch);
        let mut stored = encode(&json, base.as_ref())?;
        if stored.len() > MAX_PATCH_BYTES {
            (base, stored) = (None, json.clone());
        }
        if !self.journal.folder.create(&format!("{RECORD_PREFIX}{}", record.id), stored).await? {
            return Err(self.fenced_error());
        }
        record.base = record.lease.is_none().then(|| base.unwrap_or(Base { id: record.id, json }));
        self.needs_new_base = false;
        self.newest = record;
        // The number may have been free only because a successor has used it, and has since deleted that record.
        let (id, numbers) = (self.newest.id, self.journal.folder.file_numbers(RECORD_PREFIX).await?);
        let follows_previous = id.0 == 1 || numbers.contains(&(id.0 - 1));
        // When a command returns its maintenance lease, the waiting pipeline may append the next record at once. That
        // record does not mean that the command was fenced.
        let expects_successor = follows_previous && self.newest.lease == Some(MaintenanceLease::Returned);
        match numbers.last() {
            Some(highest) if *highest > id.0 && !expects_successor => Err(self.fenced_error()),
            // The previous record is gone too, so the pipeline has been removed while this process was paused.
            _ if !follows_previous => {
                self.journal.folder.delete(&format!("{RECORD_PREFIX}{id}")).await?;
                Err(self.removed_error())
            }
            _ => Ok(()),
        }
    }

    /// Records that a process which reads a pipe has ended, so that commands may take a maintenance lease again.
    pub async fn record_end_of_pipe(&mut self) -> Result<()> {
        if self.newest.reads_once {
            self.append(Record { reads_once: false, ..self.newest.clone() }).await
        } else {
            Ok(())
        }
    }

    /// Fails if another process has taken over or leased the pipeline. If an append of this process seemed to fail but
    /// did create its record, that record becomes `self.newest`.
    pub async fn check_not_fenced(&mut self) -> Result<()> {
        if let Some(newest) = self.later_record().await?.filter(|record| record.group.is_none()) {
            self.newest = newest;
        }
        Ok(())
    }

    /// Fails unless `self.newest` is still the record to continue from, and returns whether a command has asked for a
    /// checkpoint since the last call. Both usually take one request together.
    pub async fn poll_for_checkpoint_request(&mut self) -> Result<bool> {
        let names = self.journal.folder.file_names().await?;
        if numbers_in_names(&names, RECORD_PREFIX).pop() != Some(self.newest.id.0)
            && self.later_record().await?.is_some_and(|record| record.group.is_none())
        {
            // The caller's work began at an earlier record, so it has to start again from this one.
            return Err(Error::unreachable("the warehouse has stored a checkpoint after reporting that it could not"));
        }
        let is_requested = names.iter().any(|name| name == CHECKPOINT_REQUEST);
        if is_requested {
            self.journal.folder.delete(CHECKPOINT_REQUEST).await?;
        }
        Ok(is_requested)
    }

    /// Returns the newest record, if it is later than `self.newest`. Fails if that record conflicts with this process's
    /// uncommitted work.
    pub(super) async fn later_record(&self) -> Result<Option<Record>> {
        if self.journal.folder.file_numbers(RECORD_PREFIX).await?.pop() == Some(self.newest.id.0) {
            return Ok(None);
        }
        let generation = |record: &Record| record.group.as_ref().map(|group| group.generation);
        let newest = self.journal.newest_record().await?;
        let newest = newest.ok_or_else(|| self.removed_error())?;
        if newest.writer != self.newest.writer {
            return Err(self.fenced_error());
        } else if newest.lease.is_some() {
            return Err(Error::new(Kind::Leased, "a command has taken a maintenance lease on the pipeline"));
        } else if generation(&newest) != generation(&self.newest) {
            return Err(Error::new(Kind::GroupConflict, "another process has changed a table's columns or contents"));
        }
        Ok(Some(newest))
    }

    /// Publishes the snapshot set of the newest record, and deletes all but the last few records and sets, and their bases.
    pub async fn publish_snapshot_set(&mut self, tables: Vec<TableSnapshot<SinkPhase>>) -> Result<SnapshotSet> {
        let (folder, id) = (&self.journal.folder, self.newest.id);
        let base_id = self.newest.base.as_ref().map(|base| base.id).filter(|base| *base < id);
        if self.snapshot_set_base.as_ref().map(|base| base.id) != base_id {
            self.snapshot_set_base = match base_id {
                Some(base_id) => self.journal.read_base(SNAPSHOT_SET_PREFIX, base_id).await?,
                None => None,
            };
        }
        let position = self.newest.source.as_ref().map(|source| source.position.clone());
        let tables = snapshot_set_entries(&self.newest, tables)?;
        let has_target = |entry: &&SetAsideTable| tables.iter().any(|table| entry.targets.contains(&table.id));
        let unmirrored = self.newest.report.set_aside.iter().filter(|entry| !has_target(entry)).cloned().collect();
        let set = SnapshotSet { version: FORMAT_VERSION, id, position, tables, unmirrored };
        let stored = encode(&to_json(&set)?, self.snapshot_set_base.as_ref())?;
        self.needs_new_base |= base_id.is_some() && stored.len() > MAX_PATCH_BYTES;
        // A set that an earlier attempt left for this record shows the same rows.
        folder.create(&format!("{SNAPSHOT_SET_PREFIX}{id}"), stored).await?;
        let names = folder.file_names().await?;
        for prefix in [RECORD_PREFIX, SNAPSHOT_SET_PREFIX] {
            for old in
                numbers_in_names(&names, prefix).into_iter().take_while(|number| *number <= id.0 - RETAINED_CHECKPOINTS)
            {
                if base_id != Some(CheckpointId(old)) {
                    folder.delete(&format!("{prefix}{old}")).await?;
                }
            }
        }
        Ok(set)
    }

    fn removed_error(&self) -> Error {
        let Journal { name, folder } = &self.journal;
        Error::new(Kind::Fenced, format!("the checkpoints of the pipeline `{name}` are missing from {folder}")).help(
            "if `inlet teardown --forget` has retired it, nothing is left to do; otherwise restore that folder, or \
             sync into a new warehouse",
        )
    }

    fn fenced_error(&self) -> Error {
        if self.newest.lease.is_some() {
            return Error::new(
                Kind::Fenced,
                format!(
                    "the command lost its maintenance lease on the pipeline `{}` before it finished",
                    self.journal.name
                ),
            )
            .help("run the command again");
        }
        Error::new(Kind::Fenced, format!("fenced: another process has taken over the pipeline `{}`", self.journal.name))
            .help("nothing is lost, and that process carries on; run one process for each pipeline")
    }
}

fn to_json(value: &impl Serialize) -> Result<Bytes> {
    serde_json::to_vec(value).map(Bytes::from).map_err(Error::internal)
}

/// Returns the contents of the file that stores `json`, which are a patch if there is a `base`.
fn encode(json: &Bytes, base: Option<&Base>) -> Result<Bytes> {
    match base {
        Some(base) => to_json(&Patch::between(base, json).map_err(Error::internal)?),
        None => Ok(json.clone()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::Folder;

    #[tokio::test]
    async fn a_writer_that_was_paused_during_its_successors_clean_up_is_still_fenced() {
        let (journal, env) = (Journal::new(&Folder::in_memory(), "shop"), Environment::system());
        let mut paused = Writer::take_over(journal.clone(), ["mysql", "paimon"], false, None, &env).await.unwrap();
        let mut successor = Writer::take_over(journal.clone(), ["mysql", "paimon"], false, None, &env).await.unwrap();
        assert_eq!(successor.newest.identity, paused.newest.identity);
        for _ in 0..10 {
            successor.append(successor.newest.clone()).await.unwrap();
            successor.publish_snapshot_set(Vec::new()).await.unwrap();
        }
        assert_eq!(journal.folder.file_numbers(RECORD_PREFIX).await.unwrap(), [1, 10, 11, 12]);

        assert_eq!(paused.check_not_fenced().await.unwrap_err().kind(), Kind::Fenced);
        assert_eq!(paused.append(paused.newest.clone()).await.unwrap_err().kind(), Kind::Fenced);
        successor.check_not_fenced().await.unwrap();
    }

    #[tokio::test]
    async fn a_writer_that_was_paused_does_not_bring_a_removed_pipeline_back() {
        let (journal, env) = (Journal::new(&Folder::in_memory(), "shop"), Environment::system());
        let mut paused = Writer::take_over(journal.clone(), ["mysql", "paimon"], false, None, &env).await.unwrap();
        journal.remove().await.unwrap();
        assert_eq!(paused.check_not_fenced().await.unwrap_err().kind(), Kind::Fenced);
        assert_eq!(paused.append(paused.newest.clone()).await.unwrap_err().kind(), Kind::Fenced);
        assert!(!journal.has_files().await.unwrap());
    }

    #[tokio::test]
    async fn a_command_is_not_fenced_by_the_pipeline_to_which_it_has_returned_the_lease() {
        let (journal, env) = (Journal::new(&Folder::in_memory(), "shop"), Environment::system());
        let pipeline = Writer::take_over(journal.clone(), ["mysql", "paimon"], false, None, &env).await.unwrap();
        let mut command = Writer::take_lease(journal.clone(), &env).await.unwrap();
        // The pipeline's record exists by the time that the command lists the folder.
        let reclaimed = Record { id: CheckpointId(4), ..pipeline.newest };
        assert!(journal.folder.create_json("checkpoint-4", &reclaimed).await.unwrap());
        command.append(Record { lease: Some(MaintenanceLease::Returned), ..command.newest.clone() }).await.unwrap();
    }

    #[tokio::test]
    async fn a_record_that_arrives_late_interrupts_the_work_that_began_without_it() {
        let (journal, env) = (Journal::new(&Folder::in_memory(), "shop"), Environment::system());
        let mut writer = Writer::take_over(journal.clone(), ["mysql", "paimon"], false, None, &env).await.unwrap();
        let late = Record { id: CheckpointId(2), ..writer.newest.clone() };
        assert!(journal.folder.create_json("checkpoint-2", &late).await.unwrap());

        assert_eq!(writer.poll_for_checkpoint_request().await.unwrap_err().kind(), Kind::Unreachable);
        assert_eq!(writer.newest.id, CheckpointId(1));
        writer.check_not_fenced().await.unwrap();
        assert_eq!(writer.newest.id, CheckpointId(2));
    }

    async fn checkpoint(writer: &mut Writer, changes: u64) {
        let mut record = writer.newest.clone();
        record.report.changes = changes;
        writer.append(record).await.unwrap();
        writer.publish_snapshot_set(Vec::new()).await.unwrap();
    }

    #[tokio::test]
    async fn a_base_outlasts_a_take_over_and_a_late_clean_up_but_not_a_lease() {
        let (journal, env) = (Journal::new(&Folder::in_memory(), "shop"), Environment::system());
        let take_over = async || Writer::take_over(journal.clone(), ["mysql", "paimon"], false, None, &env).await;
        let numbers = async |prefix| journal.folder.file_numbers(prefix).await.unwrap();
        let mut paused = take_over().await.unwrap();
        paused.publish_snapshot_set(Vec::new()).await.unwrap();
        for changes in 2..=6 {
            checkpoint(&mut paused, changes).await;
        }
        let mut successor = take_over().await.unwrap();
        for changes in 8..=10 {
            checkpoint(&mut successor, changes).await;
        }
        assert_eq!([numbers(RECORD_PREFIX).await, numbers(SNAPSHOT_SET_PREFIX).await], [[1, 8, 9, 10]; 2]);
        paused.publish_snapshot_set(Vec::new()).await.unwrap();
        assert_eq!(journal.newest_record().await.unwrap().unwrap().report.changes, 10);
        assert_eq!(journal.newest_snapshot_set().await.unwrap().unwrap().id, CheckpointId(10));

        let mut command = Writer::take_lease(journal.clone(), &env).await.unwrap();
        checkpoint(&mut command, 12).await;
        assert_eq!(numbers(RECORD_PREFIX).await, [10, 11, 12]);
    }

    #[tokio::test]
    async fn a_patch_without_its_base_is_an_error_that_does_not_prevent_the_removal() {
        let (journal, env) = (Journal::new(&Folder::in_memory(), "shop"), Environment::system());
        let mut writer = Writer::take_over(journal.clone(), ["mysql", "paimon"], false, None, &env).await.unwrap();
        checkpoint(&mut writer, 1).await;
        journal.folder.delete("checkpoint-1").await.unwrap();
        assert!(journal.newest_record().await.err().unwrap().to_string().contains("checkpoint-1: the file is missing"));
        journal.remove().await.unwrap();
        assert!(!journal.has_files().await.unwrap());
    }

    #[tokio::test]
    async fn a_record_from_a_later_release_is_refused() {
        let journal = Journal::new(&Folder::in_memory(), "shop");
        journal.folder.write("checkpoint-1", r#"{"version": 3}"#).await.unwrap();
        assert!(journal.newest_record().await.err().unwrap().to_string().contains("format version 3"));
    }
}
