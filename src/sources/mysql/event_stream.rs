//! Receives the binlog's events one at a time, and notices when the server has gone silent.

use std::time::Duration;

use futures::StreamExt;
use mysql_async::BinlogStream;
use mysql_async::binlog::events::Event;
use tokio::time::{Instant, timeout_at};

use super::connection::{failure, lost};
use crate::error::Result;

/// The server sends heartbeats several times a second, so the connection counts as dead after this long without an
/// event.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);

pub struct EventStream {
    stream: BinlogStream,
    received: Option<Event>,
    last_heard: Instant,
}

impl EventStream {
    pub fn new(stream: BinlogStream) -> Self {
        Self { stream, received: None, last_heard: Instant::now() }
    }

    /// Waits for the next event, and keeps it for [`Self::take`]. Cancelling the wait loses nothing.
    pub async fn receive(&mut self) -> Result<()> {
        let next = timeout_at(self.last_heard + LONGEST_SILENCE, self.stream.next()).await;
        let next = next
            .map_err(|_| lost("the server has gone silent"))?
            .ok_or_else(|| lost("the server has ended the stream"))?;
        self.received = Some(next.map_err(failure)?);
        self.last_heard = Instant::now();
        Ok(())
    }

    pub fn take(&mut self) -> Option<Event> {
        self.received.take()
    }
}
