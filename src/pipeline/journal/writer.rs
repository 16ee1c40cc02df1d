//! Appends records and cuts, and finds out when another process has taken over or borrowed the pipeline.

use std::time::Duration;

use super::{CUT, Cut, FORMAT_VERSION, Group, Journal, Loan, RECORD, Record};
use crate::changelog::CheckpointId;
use crate::connector::TableSnapshot;
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::pipeline::Report;

/// More than one, so that a reader who has just listed the folder still finds its file.
const KEPT: i64 = 3;
/// A loan whose record is older than this is that of a command that has died.
pub const LEASE: Duration = Duration::from_secs(20);
pub(super) const LOOK_AT_LOAN_EVERY: Duration = Duration::from_millis(250);

impl Journal {
    /// Waits until no command has the pipeline.
    pub(super) async fn unlent_record(&self, env: &Environment) -> Result<Option<Record>> {
        let mut has_waited = false;
        loop {
            match self.newest_record().await? {
                Some(record) if record.loan == Some(Loan::Open) && env.now().since(record.time) < LEASE => {
                    if !std::mem::replace(&mut has_waited, true) {
                        tracing::info!("waiting for a command that works on the tables of `{}`", self.name);
                    }
                    tokio::time::sleep(LOOK_AT_LOAN_EVERY).await;
                }
                record => return Ok(record),
            }
        }
    }
}

/// Having one means that this process wrote the newest record, when it last looked, or is in the group that did.
pub struct Writer {
    pub journal: Journal,
    pub(super) env: Environment,
    pub newest: Record,
}

impl Writer {
    /// Fences whichever process runs the pipeline, by repeating its newest record under the next number. A `group`
    /// that runs it already is joined instead.
    pub async fn take_over(
        journal: Journal,
        [source_type, sink_type]: [&str; 2],
        reads_once: bool,
        group: Option<&str>,
        env: &Environment,
    ) -> Result<Self> {
        let token = || env.uuid().simple().to_string()[..12].to_owned();
        loop {
            let mut record = journal.unlent_record(env).await?.unwrap_or_else(|| Record {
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
                loan: None,
                reads_once,
                group: None,
            });
            // A pipeline that never came to a checkpoint does not hold on to its name.
            if record.source.is_some() {
                record.require_kinds(&journal.name, [source_type, sink_type])?;
            }
            (record.source_type, record.sink_type) = (source_type.to_owned(), sink_type.to_owned());
            if group.is_some() && record.group.as_ref().map(|it| it.name.as_str()) == group {
                return Ok(Self { journal, env: env.clone(), newest: Record { loan: None, ..record } });
            }
            record.group = group.map(|name| Group { name: name.to_owned(), generation: 0, turn: None });
            (record.writer, record.loan, record.reads_once) = (token(), None, reads_once);
            if let Some(writer) = Self::following(&journal, record, env).await? {
                return Ok(writer);
            }
        }
    }

    /// Fences the pipeline's process for the time being.
    pub async fn borrow(journal: Journal, env: &Environment) -> Result<Self> {
        loop {
            let mut record = journal.unlent_record(env).await?.ok_or_else(|| journal.folder.missing(RECORD))?;
            if record.reads_once {
                return Err(Error::setup(format!(
                    "the pipeline `{}` reads a pipe, and cannot be interrupted",
                    journal.name
                ))
                .help("stop it first; if it was killed, run it once more with empty input"));
            }
            record.loan = Some(Loan::Open);
            record.group = record.group.map(|it| Group { generation: it.generation + 1, turn: None, ..it });
            if let Some(writer) = Self::following(&journal, record, env).await? {
                return Ok(writer);
            }
        }
    }

    /// Waits for a loan to end, and takes the pipeline back unless another process has.
    pub async fn reclaim(&mut self) -> Result<()> {
        loop {
            let mut record = self
                .journal
                .unlent_record(&self.env)
                .await?
                .filter(|it| it.writer == self.newest.writer)
                .ok_or_else(|| self.fenced())?;
            record.loan = None;
            if let Some(writer) = Self::following(&self.journal, record, &self.env).await? {
                *self = writer;
                return Ok(());
            }
        }
    }

    /// Repeats `record` under the next number. `None` if another process has taken that.
    async fn following(journal: &Journal, record: Record, env: &Environment) -> Result<Option<Self>> {
        let mut writer = Self { journal: journal.clone(), env: env.clone(), newest: record.clone() };
        match writer.append(record).await {
            Err(error) if error.kind() == Kind::Fenced => Ok(None),
            outcome => outcome.map(|()| Some(writer)),
        }
    }

    /// Commits `record` as the next checkpoint.
    pub async fn append(&mut self, mut record: Record) -> Result<()> {
        (record.id, record.time) = (self.newest.id.next(), self.env.now());
        if !self.journal.folder.create_json(&format!("{RECORD}{}", record.id), &record).await? {
            return Err(self.fenced());
        }
        self.newest = record;
        // The number may have been free only because a successor has used it and deleted it.
        match self.journal.folder.numbered(RECORD).await?.pop() {
            Some(highest) if highest > self.newest.id.0 => Err(self.fenced()),
            _ => Ok(()),
        }
    }

    /// Says that the process has nothing left to lose.
    pub async fn end(&mut self) -> Result<()> {
        if self.newest.reads_once {
            self.append(Record { reads_once: false, ..self.newest.clone() }).await
        } else {
            Ok(())
        }
    }

    /// Fails if another process has taken over. Also finds a record of ours whose creation seemed to fail.
    pub async fn look_for_successor(&mut self) -> Result<()> {
        if let Some(newest) = self.later_record().await?.filter(|it| it.group.is_none()) {
            self.newest = newest;
        }
        Ok(())
    }

    /// Fails unless this process's work can follow it.
    pub(super) async fn later_record(&self) -> Result<Option<Record>> {
        if self.journal.folder.numbered(RECORD).await?.pop() == Some(self.newest.id.0) {
            return Ok(None);
        }
        let generation = |record: &Record| record.group.as_ref().map(|group| group.generation);
        let newest = self.journal.newest_record().await?;
        let newest = newest.ok_or_else(|| self.journal.folder.missing(&format!("{RECORD}{}", self.newest.id)))?;
        if newest.writer != self.newest.writer {
            return Err(self.fenced());
        } else if newest.loan.is_some() {
            return Err(Error::new(Kind::Lent, "a command has borrowed the pipeline"));
        } else if generation(&newest) != generation(&self.newest) {
            return Err(Error::new(Kind::Lent, "another process has changed a table's columns or contents"));
        }
        Ok(Some(newest))
    }

    /// Publishes the cut of the newest record, and deletes what that makes old.
    pub async fn cut(&self, tables: Vec<TableSnapshot>) -> Result<Cut> {
        let (folder, id) = (&self.journal.folder, self.newest.id);
        let position = self.newest.source.as_ref().map(|source| source.position.clone());
        let cut = Cut { version: FORMAT_VERSION, id, position, tables };
        // A cut that an earlier attempt left for this record shows the same rows.
        folder.create_json(&format!("{CUT}{id}"), &cut).await?;
        for prefix in [RECORD, CUT] {
            for old in folder.numbered(prefix).await?.into_iter().take_while(|number| *number <= id.0 - KEPT) {
                folder.delete(&format!("{prefix}{old}")).await?;
            }
        }
        Ok(cut)
    }

    pub(super) fn fenced(&self) -> Error {
        if self.newest.loan.is_some() {
            return Error::new(
                Kind::Fenced,
                format!("the pipeline `{}` was taken back before the command was done", self.journal.name),
            )
            .help("run the command again");
        }
        Error::new(Kind::Fenced, format!("fenced: another process has taken over the pipeline `{}`", self.journal.name))
            .help("nothing is lost, and that process carries on; run one process for each pipeline")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::Folder;

    #[tokio::test]
    async fn a_writer_that_slept_through_its_successors_clean_up_is_still_fenced() {
        let (journal, env) = (Journal::new(&Folder::in_memory(), "shop"), Environment::system());
        let mut sleeper = Writer::take_over(journal.clone(), ["mysql", "paimon"], false, None, &env).await.unwrap();
        let mut successor = Writer::take_over(journal.clone(), ["mysql", "paimon"], false, None, &env).await.unwrap();
        assert_eq!(successor.newest.identity, sleeper.newest.identity);
        for _ in 0..10 {
            successor.append(successor.newest.clone()).await.unwrap();
            successor.cut(Vec::new()).await.unwrap();
        }
        assert_eq!(journal.folder.numbered(RECORD).await.unwrap(), [10, 11, 12]);

        assert_eq!(sleeper.look_for_successor().await.unwrap_err().kind(), Kind::Fenced);
        assert_eq!(sleeper.append(sleeper.newest.clone()).await.unwrap_err().kind(), Kind::Fenced);
        successor.look_for_successor().await.unwrap();
    }

    #[tokio::test]
    async fn a_record_from_a_later_release_is_refused() {
        let journal = Journal::new(&Folder::in_memory(), "shop");
        journal.folder.write("checkpoint-1", r#"{"version": 2}"#).await.unwrap();
        assert!(journal.newest_record().await.err().unwrap().to_string().contains("format version 2"));
    }
}
