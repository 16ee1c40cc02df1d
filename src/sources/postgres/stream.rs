//! Reads a slot, and reports to the server how much of the log the lake has, without ever becoming a synchronous
//! standby.
//!
//! The server treats a reader as a synchronous standby if `synchronous_standby_names` matches its name, as `*` does,
//! and its last status report had a flush position. Commits then wait for that reader, and count as replicated once it
//! has reported them. But only a flush position advances the slot. So:
//!
//! - The regular reports have no flush position.
//! - If the setting does not match inlet, a checkpoint is reported as flushed, and the next report follows at once.
//! - If it does, the stream is closed, the slot is advanced by a query, and the stream is opened again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::BufMut;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, connection_lost};
use super::lsn::Lsn;
use super::replication::{self, MessageReader, MessageWriter, TERMINATE};
use super::slot::Slot;
use crate::changelog::Position;
use crate::error::{Error, Result};
use crate::sources::database::ServerConfig;

const REPORT_EVERY: Duration = Duration::from_secs(1);
/// A server that is sending a long transaction may not read the request to end the stream before it is done.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Advancing the slot and opening the stream both have the server read its log again, back to the start of its oldest
/// running transaction. The pause before the next advance is this many times as long as the last advance and reopening
/// took.
const ADVANCE_PAUSE_FACTOR: u32 = 20;
const MIN_ADVANCE_PAUSE: Duration = Duration::from_secs(5);

/// Whether `synchronous_standby_names` may match inlet. A name such as `inlet-standby` counts too, which does no harm.
pub async fn could_be_synchronous(connection: &Connection) -> Result<bool> {
    let sql = r"SELECT current_setting('synchronous_standby_names') ~* '\*|\minlet\M'";
    Ok(connection.query_one(sql, &[]).await?.get(0))
}

pub struct ReplicationStream {
    pub reader: MessageReader,
    reporter: StatusReporter,
    server: Arc<ServerConfig>,
    slot: String,
    publications: Vec<String>,
    acknowledged: watch::Receiver<Option<Position>>,
    /// Where the stream first started. A checkpoint before this position predates the slot, so it is not confirmed.
    start_position: Lsn,
    /// The last checkpoint that has been confirmed to the server.
    confirmed: Option<Lsn>,
    /// While `synchronous_standby_names` matches inlet: when the slot may next be advanced.
    next_advance: Option<Instant>,
}

impl ReplicationStream {
    /// Streams the transactions that commit at or after `from`.
    pub async fn start(
        server: &Arc<ServerConfig>,
        slot: &str,
        publications: &[String],
        from: Lsn,
        acknowledged: watch::Receiver<Option<Position>>,
    ) -> Result<Self> {
        let (reader, outbox) = replication::start(server, slot, publications, from).await?;
        Ok(Self {
            reader,
            reporter: StatusReporter::start(outbox),
            server: server.clone(),
            slot: slot.to_owned(),
            publications: publications.to_vec(),
            acknowledged,
            start_position: from,
            confirmed: None,
            next_advance: None,
        })
    }

    /// Confirms the newest checkpoint to the server, if that is due. The log has been decoded up to `decoded`. Unless
    /// the reader is `in_transaction`, the stream may be reopened at that position. The server then sends its
    /// `Relation` messages again.
    pub async fn confirm(&mut self, connection: &Connection, decoded: Lsn, in_transaction: bool) -> Result<()> {
        self.reporter.received.store(decoded.0, Ordering::Relaxed);
        let has_to_wait = self.next_advance.is_some_and(|due| in_transaction || Instant::now() < due);
        if has_to_wait || !self.acknowledged.has_changed().unwrap_or(false) {
            return Ok(());
        }
        let Some(checkpoint) = self.unconfirmed_checkpoint() else { return Ok(()) };
        if !could_be_synchronous(connection).await? {
            self.next_advance = None;
            self.reporter.confirm(checkpoint);
        } else if in_transaction {
            self.next_advance = Some(Instant::now());
            self.acknowledged.mark_changed();
            return Ok(());
        } else {
            let began = Instant::now();
            self.advance(connection, checkpoint).await?;
            let (reader, writer) = replication::start(&self.server, &self.slot, &self.publications, decoded).await?;
            (self.reader, self.reporter) = (reader, StatusReporter::start(writer));
            self.next_advance = Some(Instant::now() + (began.elapsed() * ADVANCE_PAUSE_FACTOR).max(MIN_ADVANCE_PAUSE));
        }
        self.confirmed = Some(checkpoint);
        Ok(())
    }

    /// Waits for the pipeline to end, and confirms its last checkpoint to the server.
    pub async fn close(mut self, connection: &Connection) -> Result<()> {
        while self.acknowledged.changed().await.is_ok() {}
        match self.unconfirmed_checkpoint() {
            Some(checkpoint) if could_be_synchronous(connection).await? => {
                return self.advance(connection, checkpoint).await;
            }
            Some(checkpoint) => self.reporter.confirm(checkpoint),
            None => {}
        }
        self.disconnect().await
    }

    fn unconfirmed_checkpoint(&mut self) -> Option<Lsn> {
        let checkpoint: Lsn = self.acknowledged.borrow_and_update().as_ref()?.0.parse().ok()?;
        (checkpoint >= self.start_position && self.confirmed != Some(checkpoint)).then_some(checkpoint)
    }

    /// Advances the slot by a query. That ends the stream, since the server lets only one session use a slot.
    async fn advance(&mut self, connection: &Connection, checkpoint: Lsn) -> Result<()> {
        let slot = Slot { connection, name: &self.slot.clone() };
        match timeout(DISCONNECT_TIMEOUT, self.disconnect()).await {
            Ok(outcome) => outcome.and(slot.wait_until_free().await)?,
            Err(_) => slot.terminate_own_reader().await?,
        }
        slot.advance(checkpoint).await
    }

    /// Ends the stream, and waits until the server has read the last report. Closing a socket that has unread input
    /// could discard that report.
    async fn disconnect(&mut self) -> Result<()> {
        self.reporter.checkpoints.take();
        self.reader.discard_all().await;
        (&mut self.reporter.task).await.map_err(Error::internal)?.map_err(connection_lost)
    }
}

/// Sends status reports from a separate task, so that the server hears from inlet even while a slow lake stalls the
/// stream.
struct StatusReporter {
    /// How far the log has been received. A server that is shutting down waits until its reader reports that it has
    /// received all of the log.
    received: Arc<AtomicU64>,
    /// Dropping this ends the stream.
    checkpoints: Option<mpsc::UnboundedSender<Lsn>>,
    task: AbortOnDropHandle<std::io::Result<()>>,
}

impl StatusReporter {
    fn start(outbox: MessageWriter) -> Self {
        let (received, (checkpoints, to_confirm)) = (Arc::<AtomicU64>::default(), mpsc::unbounded_channel());
        let task = AbortOnDropHandle::new(tokio::spawn(send_status_reports(outbox, received.clone(), to_confirm)));
        Self { received, checkpoints: Some(checkpoints), task }
    }

    fn confirm(&self, checkpoint: Lsn) {
        if let Some(checkpoints) = &self.checkpoints {
            // If the task has failed, so has the connection, which the stream's reader notices.
            let _ = checkpoints.send(checkpoint);
        }
    }
}

async fn send_status_reports(
    mut outbox: MessageWriter,
    received: Arc<AtomicU64>,
    mut checkpoints: mpsc::UnboundedReceiver<Lsn>,
) -> std::io::Result<()> {
    loop {
        let flushed = match timeout(REPORT_EVERY, checkpoints.recv()).await {
            Ok(Some(checkpoint)) => Some(checkpoint),
            Ok(None) => break,
            Err(_) => None,
        };
        let (written, mut messages) = (received.load(Ordering::Relaxed), Vec::new());
        // A report with a checkpoint is followed at once by one whose flush position is zero, which means none.
        for flushed in flushed.into_iter().chain([Lsn::default()]) {
            // This starts a CopyData message (`d`) of 38 bytes that holds a standby status update (`r`).
            messages.extend_from_slice(b"d\0\0\0\x26r");
            // The fields are the written, flushed and applied positions, and the client's clock, which the server only
            // displays.
            [written, flushed.0, flushed.0, 0].into_iter().for_each(|field| messages.put_u64(field));
            // Asks for a reply.
            messages.put_u8(1);
        }
        outbox.write_all(&messages).await?;
        outbox.flush().await?;
    }
    outbox.write_all(TERMINATE).await?;
    outbox.flush().await
}
