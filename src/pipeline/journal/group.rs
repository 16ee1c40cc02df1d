//! How the members of a group share one chain of records.

use super::writer::LOOK_AT_LOAN_EVERY;
use super::{Record, Writer};
use crate::error::{Error, Kind, Result};

impl Writer {
    /// Moves to the newest record, whatever has happened. No work from before may follow it.
    pub async fn rejoin(&mut self) -> Result<()> {
        let record = self.journal.unlent_record(&self.env).await?.filter(|it| it.writer == self.newest.writer);
        self.newest = Record { loan: None, ..record.ok_or_else(|| self.fenced())? };
        Ok(())
    }

    /// Moves to the newest record, once it is no other process's turn. Returns whether that is a later one.
    pub async fn follow_group(&mut self, process: &str) -> Result<bool> {
        let before = self.newest.id;
        loop {
            if let Some(newest) = self.later_record().await? {
                self.newest = newest;
            }
            let holder = self.newest.group.as_ref().and_then(|group| group.turn.as_ref()).filter(|it| *it != process);
            let Some(holder) = holder else { break };
            let pulses = self.journal.pulses().await?;
            if !pulses.iter().any(|pulse| pulse.process == *holder && pulse.is_alive(&self.newest, self.env.now())) {
                break;
            }
            tokio::time::sleep(LOOK_AT_LOAN_EVERY).await;
        }
        Ok(self.newest.id > before)
    }

    /// Returns false if another member has taken the number.
    pub async fn try_append(&mut self, record: Record) -> Result<bool> {
        let before = self.newest.id;
        match self.append(record).await {
            Err(error) if error.kind() == Kind::Fenced && self.newest.id == before => Ok(false),
            // Either the later one builds on it, or its number was long past. The chain alone knows.
            Err(error) if error.kind() == Kind::Fenced => {
                Err(Error::new(Kind::Lent, "the group has gone on meanwhile"))
            }
            outcome => outcome.map(|()| true),
        }
    }
}
