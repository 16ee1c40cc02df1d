//! Waits for transactions that have committed on some of their shards but not yet on all. Change events do not say how
//! many shards a transaction spans, so this polls the cluster's current operations (`$currentOp`).

use std::time::Duration;

use bson::{Document, doc};
use futures::TryStreamExt;
use tokio::time::{Instant, sleep};

use crate::error::{Kind, Result};
use crate::events::InternalEvent;
use crate::sources::mongodb::connection::Connection;

/// The assumed maximum duration of a commit, for a user who may not see which commits are in progress.
pub const ASSUMED_COMMIT_TIME: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const REPORT_AFTER: Duration = Duration::from_secs(3);

/// Whether the user has the privilege `inprog`, and so sees the commits of other users.
pub async fn are_visible(connection: &Connection) -> Result<bool> {
    match commits_in_progress(connection).await {
        Err(error) if error.kind() == Kind::Unreachable => Err(error),
        answer => Ok(answer.is_ok()),
    }
}

/// Returns when every commit that is under way now has ended on all of its shards.
pub async fn wait_until_ended(connection: &Connection) -> Result<()> {
    let (mut waiting, mut report_at) = (commits_in_progress(connection).await?, Some(Instant::now() + REPORT_AFTER));
    while !waiting.is_empty() {
        if report_at.take_if(|time| *time <= Instant::now()).is_some() {
            InternalEvent::WaitingForShards.emit();
        }
        sleep(POLL_INTERVAL).await;
        let current = commits_in_progress(connection).await?;
        waiting.retain(|transaction| current.contains(transaction));
    }
    Ok(())
}

/// The session and the number of each transaction that a shard has prepared, or that a coordinator is committing.
async fn commits_in_progress(connection: &Connection) -> Result<Vec<Document>> {
    let pipeline = [
        doc! {"$currentOp": {"allUsers": true, "idleSessions": true}},
        doc! {"$match": {"$or": [
            {"transaction.timePreparedMicros": {"$exists": true}},
            {"twoPhaseCommitCoordinator.state": {"$exists": true, "$ne": "inactive"}},
        ]}},
        doc! {"$group": {"_id": {
            "session": {"$ifNull": ["$twoPhaseCommitCoordinator.lsid.id", "$lsid.id"]},
            "number": {"$ifNull": ["$twoPhaseCommitCoordinator.txnNumber", "$transaction.parameters.txnNumber"]},
        }}},
    ];
    let command = doc! {"aggregate": 1, "pipeline": pipeline.to_vec(), "cursor": {}};
    let read = async { connection.client.database("admin").run_cursor_command(command).await?.try_collect().await };
    read.await.map_err(|error| connection.convert_error(error))
}
