//! Finds out whether a replication stream that brings no transactions has caught up with the server.
//!
//! A keepalive message does not prove that the stream has caught up. The server also sends keepalives while it works
//! through WAL that has nothing for the stream, and while it holds the stream back for a standby. So the probe asks the
//! server where its WAL ends. Once the stream has reached that position, it has every transaction that committed before
//! the probe asked.

use std::time::Duration;

use tokio::time::Instant;

use super::connection::Connection;
use super::lsn::Lsn;
use crate::connector::LagTracker;
use crate::environment::{Environment, Millis};
use crate::error::Result;

const MIN_INTERVAL: Duration = Duration::from_millis(500);
const WAL_PAGE_BYTES: u64 = 8192;
/// Hardly any WAL record is longer than this.
const LONG_RECORD_BYTES: u64 = 8 * WAL_PAGE_BYTES;
/// Returns the end of the WAL that the server has. Unlike [`Connection::log_end`], it never writes. The result is NULL for
/// a standby that is not connected to its primary, because that standby cannot tell how far behind it is.
const SENDABLE_END_SQL: &str = "
    SELECT CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_flush_lsn()
                WHEN EXISTS (SELECT FROM pg_stat_wal_receiver)
                THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) END::text";

#[derive(Default)]
pub struct LagProbe {
    /// The position that the stream has yet to reach, and when the WAL ended there.
    target: Option<(Lsn, Millis)>,
    last_asked: Option<Instant>,
}

impl LagProbe {
    /// Advances the `lag` if it can. The stream must be between two transactions, at `position`.
    pub async fn measure(
        &mut self,
        connection: &Connection,
        position: Lsn,
        lag: &LagTracker,
        env: &Environment,
    ) -> Result<()> {
        if self.target.is_none() && self.last_asked.is_none_or(|asked| asked.elapsed() >= MIN_INTERVAL) {
            self.last_asked = Some(Instant::now());
            let asked_at = env.now();
            let row = connection.query_one(SENDABLE_END_SQL, &[]).await?;
            let Some(Lsn(end)) = row.get::<_, Option<&str>>(0).map(str::parse).transpose()? else { return Ok(()) };
            // Until something commits, the server flushes only whole pages. The flushed WAL then ends inside a record,
            // and the stream stops before that record.
            let unfinished_record = if end.is_multiple_of(WAL_PAGE_BYTES) { LONG_RECORD_BYTES } else { 0 };
            self.target = Some((Lsn(end.saturating_sub(unfinished_record)), asked_at));
        }
        if let Some((_, asked_at)) = self.target.take_if(|(end, _)| position >= *end) {
            lag.set_read_up_to(asked_at);
        }
        Ok(())
    }

    /// Discards the current target. The caller has just read a commit, whose timestamp measures the lag more precisely.
    pub fn cancel(&mut self) {
        self.target = None;
    }
}
