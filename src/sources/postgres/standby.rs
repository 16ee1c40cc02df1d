//! Support for reading a standby. A standby is read-only, and its queries see a transaction once it has replayed the
//! commit. It knows the ids of the primary's running transactions, but not their write locks.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::connection::Connection;
use super::hosts::Host;
use super::lsn::Lsn;
use crate::connector::Findings;
use crate::error::{Error, Result};
use crate::sources::database::ServerConfig;

/// The first version that can decode its log as a standby.
const FIRST_DECODING_VERSION: i32 = 16;
/// The first version whose standbys can keep a copy of a logical slot.
pub const FIRST_FAILOVER_SLOT_VERSION: i32 = 17;
/// The longest that the replay of one WAL record is expected to take. If the replay position stands still for longer,
/// the standby counts as paused or delayed.
const MAX_RECORD_REPLAY_TIME: Duration = Duration::from_millis(200);
const LOG_RUNNING_TRANSACTIONS_EVERY: Duration = Duration::from_secs(1);

/// Fails if the host is a standby whose log the pipeline cannot read. `server` has all hosts of the settings.
pub fn require_followable(host: &Host, server: &ServerConfig, has_given_publication: bool) -> Result<()> {
    let Host { instance, .. } = host;
    if instance.is_standby && instance.version < FIRST_DECODING_VERSION {
        let cause = format!("{} is a standby, whose log Postgres {} cannot decode", host.address(), instance.version);
        return Err(Error::setup(cause).help("sync from the primary, and give the standby's URL to --copy-from"));
    } else if instance.is_standby && !has_given_publication && server.other_hosts.is_empty() {
        let cause = format!("{} is a standby, on which inlet cannot create its publication", host.address());
        return Err(Error::setup(cause).help(
            "list the primary too, as in postgres://user@standby,primary/shop?target_session_attrs=standby; or create \
             a publication on the primary, and add ?publication=NAME to the URL",
        ));
    }
    Ok(())
}

/// Returns a position that a standby has replayed, and that lies after every transaction that was visible before the
/// call. A commit is visible a moment before the replay position passes it, so this waits for the record that is being
/// replayed.
pub async fn position_after_visible_commits(connection: &Connection) -> Result<Lsn> {
    let sql = "SELECT pg_last_wal_replay_lsn()::text, (pg_last_wal_receive_lsn() <= pg_last_wal_replay_lsn()) IS TRUE";
    let (began, mut first) = (Instant::now(), None);
    loop {
        let row = connection.query_one(sql, &[]).await?;
        let (position, is_idle): (Lsn, bool) = (row.get::<_, Option<&str>>(0).unwrap_or("0/0").parse()?, row.get(1));
        if is_idle || position > *first.get_or_insert(position) || began.elapsed() > MAX_RECORD_REPLAY_TIME {
            return Ok(position);
        }
        sleep(Duration::from_millis(2)).await;
    }
}

/// Waits until the server has replayed its log up to `position`. A primary has nothing to wait for.
pub async fn wait_for_replay(connection: &Connection, position: Lsn) -> Result<()> {
    let is_behind = "SELECT WHERE pg_is_in_recovery() AND pg_last_wal_replay_lsn() < $1::text::pg_lsn";
    let what = format!("the standby to replay its log up to {position}");
    connection.wait_while(is_behind, &[&position.to_string()], &what).await
}

/// Waits until the standby has replayed the end of every transaction that it knows to be running on the primary.
pub async fn wait_for_running_transactions(connection: &Connection) -> Result<()> {
    // A snapshot's `xmax` follows the newest transaction that has ended, so newer transactions may still be running. On
    // a standby, `age` counts back from the next id after all those in the replayed WAL. Adding the age of `xmax` to
    // `xmax` gives that next id.
    let next_id = "SELECT newest::text::int8 + age(newest::xid) FROM pg_snapshot_xmax(pg_current_snapshot()) newest";
    let next_id: i64 = connection.query_one(next_id, &[]).await?.get(0);
    let is_running = "SELECT WHERE pg_snapshot_xmin(pg_current_snapshot())::text::int8 < $1";
    connection.wait_while(is_running, &[&next_id], "the transactions that are running on the primary").await
}

/// Keeps asking the primary to log which transactions are running. A standby cannot create a slot before it has
/// replayed such a record, and an idle primary writes none.
pub async fn keep_logging_running_transactions(primary: &Connection) -> Result<Infallible> {
    let may_log = "SELECT has_function_privilege('pg_log_standby_snapshot()', 'EXECUTE')";
    let sql = match primary.query_one(may_log, &[]).await?.get(0) {
        true => "SELECT pg_log_standby_snapshot()",
        // After any write, the primary logs that record by itself within 15 seconds.
        false => "SELECT pg_logical_emit_message(true, 'inlet', '')",
    };
    loop {
        primary.execute(sql).await?;
        sleep(LOG_RUNNING_TRANSACTIONS_EVERY).await;
    }
}

/// Turns a setup error into one that the pipeline retries, because a failover can cause it temporarily.
pub fn as_retryable(error: Error) -> Error {
    Error::unreachable(&error).help(error.remedy().unwrap_or("run inlet again"))
}

/// Gives the advice of `inlet check` on reading a standby, and on what a failover would cost.
pub async fn advise(host: &Host, findings: &mut Findings) -> Result<()> {
    let sql = "SELECT current_setting('hot_standby_feedback')::bool,
                      coalesce(current_setting('synchronized_standby_slots', true), '') <> '',
                      EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical' AND active)";
    let row = host.connection.query_one(sql, &[]).await?;
    let (sends_feedback, waits_for_standbys, has_standbys): (bool, bool, bool) = (row.get(0), row.get(1), row.get(2));
    if host.instance.is_standby {
        if !sends_feedback {
            findings.warn(
                "the standby sends no feedback, so a vacuum on the primary can invalidate the slot, which costs a copy",
                "on the standby, run `ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf()`",
            );
        }
    } else if waits_for_standbys {
        findings.pass("the server sends a change only once its standbys have it");
    } else if has_standbys && host.instance.version >= FIRST_FAILOVER_SLOT_VERSION {
        findings.warn(
            "the lake can get ahead of the standbys, and a failover then costs a copy of every table",
            "list the standbys' slots in synchronized_standby_slots, and set sync_replication_slots on the standbys",
        );
    }
    Ok(())
}
