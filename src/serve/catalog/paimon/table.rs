//! The routes below a table: its snapshots, tags, branches and consumers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::listing::{Listing, Query};
use crate::error::Result;
use crate::serve::catalog::{RestError, RestResult};
use crate::table::format::{Snapshot, SnapshotId};
use crate::table::{FileTotals, ManifestTotals, TableFolder};

const TOKEN_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// What is known of each table's manifests, by the table's URL. Clients ask for the newest snapshot at every scan, and
/// the answer has to say how many files it has.
#[derive(Clone, Default)]
pub(super) struct TotalsCache(Arc<Mutex<HashMap<String, ManifestTotals>>>);

impl TotalsCache {
    async fn totals(&self, folder: &TableFolder, snapshot: &Snapshot) -> Result<FileTotals> {
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&folder.url()).cloned();
        let manifests = ManifestTotals::load(folder, snapshot, &known.unwrap_or_default()).await?;
        let totals = manifests.sum();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(folder.url(), manifests);
        Ok(totals)
    }
}

/// Answers a read of `path`, which is relative to the table.
pub(super) async fn read(folder: &TableFolder, path: &[&str], query: &Query, cache: &TotalsCache) -> RestResult<Value> {
    let mut listing = Listing::default();
    match *path {
        ["snapshot"] => {
            let snapshot = find_snapshot(folder, "LATEST").await?;
            let totals = cache.totals(folder, &snapshot).await?;
            Ok(json!({"snapshot": {
                "snapshot": snapshot,
                "recordCount": totals.records,
                "fileSizeInBytes": totals.bytes,
                "fileCount": totals.files,
                "lastFileCreationTime": totals.last_created,
            }}))
        }
        ["snapshots"] => {
            for id in folder.snapshots.ids().await? {
                let snapshots = folder.snapshots.clone();
                // The keys put the newest snapshot first.
                let key = format!("{:019}", i64::MAX.saturating_sub(id));
                listing
                    .add(key, async move { Ok(snapshots.get(SnapshotId(id)).await?.map(|snapshot| json!(snapshot))) });
            }
            listing.page("snapshots", query).await
        }
        ["snapshots", version] => {
            let snapshot = find_snapshot(folder, version).await?;
            Ok(json!({"snapshot": snapshot}))
        }
        ["tags"] => {
            for tag in folder.tags.list().await? {
                if tag.name.starts_with(query.get("tagNamePrefix").unwrap_or_default()) {
                    listing.add_value(tag.name.clone(), tag.name.into());
                }
            }
            listing.page("tags", query).await
        }
        ["tags", name] => {
            let tag = folder.tags.list().await?.into_iter().find(|tag| tag.name == name);
            let tag = tag.ok_or_else(|| RestError::missing("TAG", name))?;
            let retained = tag.time_retained.map(|retained| format!("PT{}S", retained.as_secs()));
            Ok(
                json!({"tagName": name, "snapshot": tag.snapshot, "tagCreateTime": tag.created, "tagTimeRetained": retained}),
            )
        }
        ["branches"] => {
            let branches = folder.branch_names().await?;
            Ok(json!({"branches": branches}))
        }
        ["consumers"] => {
            for consumer in folder.consumers.list().await? {
                let entry = json!({"consumerId": consumer.name, "nextSnapshot": consumer.next_snapshot});
                listing.add_value(consumer.name, entry);
            }
            listing.page("consumers", query).await
        }
        // This is the protocol's answer for a table whose partitions the catalog does not keep. Clients then find them
        // in the manifests.
        ["partitions", ..] => Err(RestError::new(
            StatusCode::NOT_IMPLEMENTED,
            "UnsupportedOperationException",
            "the partitions are listed in the table's manifests",
        )),
        // The catalog hands out no credentials, so a client that asks for them goes on with its own.
        ["token"] => {
            Ok(json!({"token": {}, "expiresAtMillis": folder.env.now().0 + TOKEN_LIFETIME.as_millis() as i64}))
        }
        // Whoever passes the server's guard may see all rows and columns.
        ["auth"] => Ok(json!({"filter": []})),
        _ => Err(RestError::unknown_path(&path.join("/"))),
    }
}

/// `version` is `EARLIEST`, `LATEST`, a snapshot's id, or a tag's name.
async fn find_snapshot(folder: &TableFolder, version: &str) -> RestResult<Snapshot> {
    let found = match (version, version.parse::<i64>().ok()) {
        ("LATEST", _) => folder.snapshots.latest().await?,
        ("EARLIEST", _) => earliest_snapshot(folder).await?,
        (_, Some(id)) => folder.snapshots.get(SnapshotId(id)).await?,
        (name, None) => {
            // Java's client does not encode this one name, so a plus sign in it has been taken for a space.
            let tags = folder.tags.list().await?;
            let unencoded = || tags.iter().find(|tag| tag.name.replace('+', " ") == name);
            tags.iter().find(|tag| tag.name == name).or_else(unencoded).map(|tag| tag.snapshot.clone())
        }
    };
    found.ok_or_else(|| RestError::missing("SNAPSHOT", version))
}

/// Passes over the snapshots that expire after they have been listed.
async fn earliest_snapshot(folder: &TableFolder) -> Result<Option<Snapshot>> {
    for id in folder.snapshots.ids().await? {
        if let Some(snapshot) = folder.snapshots.get(SnapshotId(id)).await? {
            return Ok(Some(snapshot));
        }
    }
    Ok(None)
}
