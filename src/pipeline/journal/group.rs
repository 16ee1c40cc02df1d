//! How the members of a consumer group share one journal. Its checkpoint records are numbered consecutively, and only
//! one member can create the record with a given number.

use super::{POLL_INTERVAL, Record, Writer};
use crate::error::{Error, Kind, Result};

impl Writer {
    /// Moves to the newest record, even if it conflicts with this member's work. The caller must have discarded all
    /// uncommitted work.
    pub async fn rejoin(&mut self) -> Result<()> {
        let record = self.own_record_after_lease().await?;
        self.newest = Record { lease: None, ..record };
        Ok(())
    }

    /// Moves to the newest record, and waits while another live process holds the group lock (the sole right to
    /// append). Returns whether the writer has moved to a later record.
    pub async fn catch_up_with_group(&mut self, process: &str) -> Result<bool> {
        let before = self.newest.id;
        loop {
            if let Some(newest) = self.later_record().await? {
                self.newest = newest;
            }
            let holder = self.newest.group.as_ref().and_then(|group| group.lock_holder.as_ref());
            let Some(holder) = holder.filter(|holder| *holder != process) else { break };
            let heartbeats = self.journal.heartbeats().list().await?;
            let mut of_holder = heartbeats.iter().filter(|heartbeat| heartbeat.process == *holder);
            if !of_holder.any(|heartbeat| heartbeat.is_alive(&self.newest, self.env.now())) {
                break;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(self.newest.id > before)
    }

    /// Appends a record. Returns false if another member has taken its number.
    pub async fn try_append(&mut self, record: Record) -> Result<bool> {
        let before = self.newest.id;
        match self.append(record).await {
            Err(error) if error.kind() == Kind::Fenced && self.newest.id == before => Ok(false),
            // The record was created, but a later one exists. Either the later record builds on this one, or this
            // record's number was used and deleted long ago. In both cases it is correct to start again from the newest
            // record.
            Err(error) if error.kind() == Kind::Fenced => {
                Err(Error::new(Kind::GroupConflict, "another member of the group has committed a newer checkpoint"))
            }
            outcome => outcome.map(|()| true),
        }
    }
}
