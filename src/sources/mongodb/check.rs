//! Checks the requirements on the deployment and its collections, and gives advice beyond them.

use std::time::Duration;

use bson::{Document, doc};

use super::connection::Connection;
use super::sharded::commits;
use super::time::ClusterTime;
use super::{catalog, stream};
use crate::changelog::TableId;
use crate::connector::{Finding, Findings};
use crate::error::Result;

const MIN_OPLOG_WINDOW: Duration = Duration::from_secs(86_400);

pub async fn examine(connection: &Connection, findings: &mut Findings) -> Result<()> {
    connection.check_deployment().await?;
    findings.pass("the deployment has change streams");
    findings.record_check("the user may read them", stream::check_access(connection).await);
    if connection.is_sharded {
        advise_on_commits(connection, findings).await?;
    }
    match oplog_window(connection).await {
        Some(window) if window < MIN_OPLOG_WINDOW => findings.warn(
            format!(
                "the oplog reaches back {}; after a longer stop, every collection may be copied again",
                humantime::format_duration(window)
            ),
            "run `db.adminCommand({replSetResizeOplog: 1, minRetentionHours: 72})` on each member",
        ),
        Some(window) => findings.pass(format!("the oplog reaches back {}", humantime::format_duration(window))),
        None => findings.warn(
            "the user may not see how far back the oplog reaches",
            "run `rs.printReplicationInfo()` as an administrator; it should cover your longest outage",
        ),
    }
    let catalog::Listing { collections, time_series } = catalog::list_all(connection).await?;
    for id in time_series {
        findings.warn(
            format!("{id} is skipped: {}", catalog::TIME_SERIES_REASON),
            "the other collections are mirrored; --exclude ends this warning",
        );
    }
    let findings_before = findings.all.len();
    for id in collections.keys() {
        // The documents of a sharded collection are always read from the server.
        if !has_post_images(connection, id).await? && !catalog::may_be_sharded(connection, id).await {
            let [database, name] = [&id.database, &id.table].map(|name| serde_json::Value::from(name.as_str()));
            let warning = Finding::warning(
                format!("{id} keeps no post-images, so updated documents are read from the server again"),
                format!(
                    "run `db.getSiblingDB({database}).runCommand({{collMod: {name}, changeStreamPreAndPostImages: {{enabled: true}}}})`"
                ),
            );
            findings
                .add(warning.about_table(id, "collections keep no post-images, so updated documents are read again"));
        }
    }
    if collections.is_empty() {
        findings.warn("no collection is selected", "check the database's name and the patterns");
    } else if findings.all.len() == findings_before && !connection.is_sharded {
        findings.pass(format!("each collection keeps post-images ({} in all)", collections.len()));
    }
    Ok(())
}

async fn advise_on_commits(connection: &Connection, findings: &mut Findings) -> Result<()> {
    match commits::are_visible(connection).await? {
        true => findings.pass("the user sees when a transaction has committed on all of its shards"),
        false => findings.warn(
            format!(
                "the user may not see when a transaction has committed on all of its shards, so each is given {}",
                humantime::format_duration(commits::ASSUMED_COMMIT_TIME)
            ),
            "grant the user the role `clusterMonitor` of the database `admin`",
        ),
    }
    Ok(())
}

async fn oplog_window(connection: &Connection) -> Option<Duration> {
    let answer =
        connection.command("local", doc! {"find": "oplog.rs", "limit": 1, "projection": {"ts": 1}}).await.ok()?;
    let oldest = ClusterTime::from(first_document(&answer)?.get_timestamp("ts").ok()?);
    Some(connection.cluster_time().await.ok()?.millis().since(oldest.millis()))
}

async fn has_post_images(connection: &Connection, id: &TableId) -> Result<bool> {
    let answer = connection.command(&id.database, doc! {"listCollections": 1, "filter": {"name": &id.table}}).await?;
    let images = first_document(&answer).and_then(|collection| {
        collection.get_document("options").ok()?.get_document("changeStreamPreAndPostImages").ok()
    });
    Ok(images.is_some_and(|images| images.get_bool("enabled").unwrap_or(false)))
}

fn first_document(answer: &Document) -> Option<&Document> {
    answer.get_document("cursor").ok()?.get_array("firstBatch").ok()?.first()?.as_document()
}
