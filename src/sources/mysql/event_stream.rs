//! Receives the binlog's events one at a time, and notices when the server has gone silent.

use std::time::Duration;

use futures::StreamExt;
use mysql_async::BinlogStream;
use mysql_async::binlog::events::Event;
use tokio::time::{Instant, timeout_at};

use super::connection::{connection_lost, convert_error};
use crate::error::Result;

/// The server sends heartbeats several times a second, so the connection counts as dead after this long without an
/// event.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct EventStream {
    stream: BinlogStream,
    received: Option<Event>,
    last_event_at: Instant,
}

impl EventStream {
    pub fn new(stream: BinlogStream) -> Self {
        Self { stream, received: None, last_event_at: Instant::now() }
    }

    /// Waits for the next event, and keeps it for [`Self::take`]. Cancelling the wait loses nothing.
    pub async fn receive(&mut self) -> Result<()> {
        let next = timeout_at(self.last_event_at + IDLE_TIMEOUT, self.stream.next()).await;
        let next = next
            .map_err(|_| connection_lost("the server has gone silent"))?
            .ok_or_else(|| connection_lost("the server has ended the stream"))?;
        self.received = Some(next.map_err(convert_error)?);
        self.last_event_at = Instant::now();
        Ok(())
    }

    pub fn take(&mut self) -> Option<Event> {
        self.received.take()
    }
}
