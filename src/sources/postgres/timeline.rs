//! Timelines. A promotion starts a new timeline, which shares the old one's log up to a position called the *fork*. What
//! the old primary wrote after the fork is lost.

use super::lsn::Lsn;
use super::replication;
use crate::error::{Error, Kind, Result};
use crate::sources::database::ServerConfig;

/// The timeline that a primary writes, or that a standby replays.
pub async fn current(server: &ServerConfig) -> Result<u32> {
    let reply = replication::query(server, "IDENTIFY_SYSTEM").await?;
    let timeline = reply.get(1).and_then(|timeline| timeline.parse().ok());
    timeline.ok_or_else(|| Error::internal("the server has not named its timeline"))
}

/// The position up to which the server's `current` timeline has the log of the `earlier` one. It is zero if the server
/// does not descend from that timeline, or cannot show that it does.
pub async fn fork(server: &ServerConfig, earlier: u32, current: u32) -> Result<Lsn> {
    match replication::query(server, &format!("TIMELINE_HISTORY {current}")).await {
        Ok(reply) => Ok(reply.get(1).and_then(|history| fork_in_history(history, earlier)).unwrap_or_default()),
        // A missing file (SQLSTATE 58P01) normally counts as a transient error. A missing history file never reappears,
        // so that error is not retried.
        Err(error) if error.kind() == Kind::Unreachable && !error.to_string().contains(".history") => Err(error),
        Err(error) => {
            tracing::warn!("cannot read the history of the server's timeline {current}: {error}");
            Ok(Lsn::default())
        }
    }
}

/// Each line of a history file has an earlier timeline, the position at which it ended, and a reason.
fn fork_in_history(history: &str, timeline: u32) -> Option<Lsn> {
    history.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        (fields.next()?.parse() == Ok(timeline)).then(|| fields.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_has_a_fork_only_for_its_ancestors() {
        let history = "1\t0/3000158\tno recovery target specified\n\n# a comment\n3\t1/A0\tbefore 2026-01-01\n";
        let forks = [1, 2, 3].map(|timeline| fork_in_history(history, timeline));
        assert_eq!(forks, [Some(Lsn(0x300_0158)), None, Some(Lsn(0x1_0000_00A0))]);
    }
}
