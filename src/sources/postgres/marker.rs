//! Detects a server that was restored from an older backup. The restored server's log reuses the positions of the lost
//! log, so only the content at a position shows whether the log is the same.

use serde::{Deserialize, Serialize};

use super::lsn::Lsn;
use super::pgoutput::{self, Message};
use super::replication::name_list;
use super::slot::Slot;
use crate::environment::Millis;
use crate::error::{Error, Result};

/// The last commit that the stream has sent. The default value means that it has sent none.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct LastCommitMarker {
    pub end: Lsn,
    pub time: Millis,
}

/// Whether the server's log up to `position` differs from the log that the lake has read. The slot must reach back to
/// that position.
pub async fn is_server_restored(
    slot: &Slot<'_>,
    publications: &[String],
    position: Lsn,
    marker: Option<LastCommitMarker>,
) -> Result<bool> {
    if position > slot.connection.wal_insert_position().await? {
        return match slot.connection.replay_position().await? {
            // After a restart, a standby accepts connections before it has replayed all that it had replayed before.
            Some(replayed) => Err(Error::unreachable(format!(
                "the standby has replayed its log only up to {replayed}, and the pipeline has read it up to {position}"
            ))
            .help("let the standby catch up")),
            None => Ok(true),
        };
    }
    // A restored slot is never ahead of the restored log, so any lost commits lie between the slot's position and
    // `position`.
    let confirmed = slot.confirmed_position().await?;
    let Some(marker) = marker.filter(|_| confirmed < position) else { return Ok(false) };
    Ok(last_commit(slot, publications, position).await? != (marker.end > confirmed).then_some(marker))
}

async fn last_commit(slot: &Slot<'_>, publications: &[String], until: Lsn) -> Result<Option<LastCommitMarker>> {
    let sql = "SELECT data FROM pg_logical_slot_peek_binary_changes(
                   $1, $2::text::pg_lsn, NULL, 'proto_version', '1', 'publication_names', $3)
               WHERE get_byte(data, 0) = ascii('C') AND lsn <= $2::text::pg_lsn ORDER BY lsn DESC LIMIT 1";
    let rows = slot.connection.query_all(sql, &[&slot.name, &until.to_string(), &name_list(publications)]).await?;
    Ok(match rows.first().and_then(|row| pgoutput::parse_output(row.get(0))) {
        Some(Message::Commit { end, time }) => Some(LastCommitMarker { end, time }),
        _ => None,
    })
}
