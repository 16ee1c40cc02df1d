//! Prints changes for a named Paimon consumer, which is a read position that is stored with the table. The consumer's
//! position advances past a snapshot only after the lines of that snapshot have been delivered.
//!
//! An empty pipe does not prove delivery: `head` reads a whole block, but exits after the first few lines. So lines
//! count as delivered only if the reading program reads more afterwards, or is still running a moment later.

use std::time::Duration;

use super::pipe::{self, Stdout};
use crate::cli::output::print;
use crate::error::Result;
use crate::table::TableFolder;
use crate::table::format::SnapshotId;

/// How long the reading program must keep the pipe open after the last lines, for those lines to count as delivered.
const DELIVERY_GRACE_PERIOD: Duration = Duration::from_millis(250);

pub struct Consumer {
    folder: TableFolder,
    name: String,
    stdout: Stdout,
    /// Whether the snapshot that is being printed has had any lines.
    has_printed: bool,
    /// The position after the lines that the reader has taken from the pipe, but may still discard.
    unconfirmed: Option<SnapshotId>,
    has_saved: bool,
}

/// The name of a second consumer, which keeps the first snapshot from expiry while its rows are printed. The real
/// consumer must not claim to have read those rows yet.
fn startup_consumer_name(name: &str) -> String {
    format!("{name}.starting")
}

pub async fn delete(folder: &TableFolder, name: &str) -> Result<()> {
    folder.consumers.remove(&startup_consumer_name(name)).await?;
    folder.consumers.remove(name).await
}

impl Consumer {
    pub fn new(folder: &TableFolder, name: &str) -> Result<Self> {
        Ok(Self {
            folder: folder.clone(),
            name: name.to_owned(),
            stdout: Stdout::inspect()?,
            has_printed: false,
            unconfirmed: None,
            has_saved: false,
        })
    }

    /// Keeps the snapshot whose rows are printed first from expiring, until the consumer has saved a position.
    pub async fn hold_initial_snapshot(&self, snapshot: SnapshotId) -> Result<()> {
        self.folder.consumers.set_position(&startup_consumer_name(&self.name), snapshot).await
    }

    /// Returns false once the reader has closed the pipe.
    pub async fn print(&mut self, mut lines: &str) -> Result<bool> {
        self.has_printed |= !lines.is_empty();
        if let (Stdout::Pipe(pipe), Some(position)) = (&self.stdout, self.unconfirmed)
            && let Some(first) = lines.split_inclusive('\n').next()
        {
            if !print(first)? || !pipe.wait_until_read().await {
                return Ok(false);
            }
            self.save(position).await?;
            lines = &lines[first.len()..];
        }
        print(lines)
    }

    /// Call this once all lines before the snapshot `next` have been printed. Returns false if the reader has exited
    /// without reading them.
    pub async fn advance(&mut self, next: SnapshotId) -> Result<bool> {
        let has_printed = std::mem::take(&mut self.has_printed);
        match &self.stdout {
            Stdout::Pipe(pipe) if has_printed || self.unconfirmed.is_some() => {
                let is_read = pipe.wait_until_read().await;
                if is_read {
                    self.unconfirmed = Some(next);
                }
                return Ok(is_read);
            }
            Stdout::File(file) if has_printed => file.sync_data().map_err(pipe::delivery_error)?,
            _ => {}
        }
        self.save(next).await.map(|()| true)
    }

    /// Saves the position after the last lines if the reader is still there. It is called when no more lines are
    /// waiting.
    pub async fn confirm(&mut self) -> Result<()> {
        let (Stdout::Pipe(pipe), Some(position)) = (&self.stdout, self.unconfirmed) else { return Ok(()) };
        if pipe.has_reader() {
            tokio::time::sleep(DELIVERY_GRACE_PERIOD).await;
        }
        if pipe.has_reader() { self.save(position).await } else { Ok(()) }
    }

    async fn save(&mut self, next: SnapshotId) -> Result<()> {
        self.folder.consumers.set_position(&self.name, next).await?;
        self.unconfirmed = None;
        if !self.has_saved {
            self.folder.consumers.remove(&startup_consumer_name(&self.name)).await?;
            self.has_saved = true;
        }
        Ok(())
    }
}
