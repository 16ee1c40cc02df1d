//! Tests of when views are published and how much metadata they keep. The integration tests check that other engines
//! can read the views. A *view* is Iceberg or Delta metadata over the files of a Paimon table.

use std::time::Duration;

use serde_json::{Value, json};

use super::gated_store::GatedStore;
use super::{Fixture, parse_schema, row};
use crate::changelog::RowKind;
use crate::connector::{CatchUp, Maintenance, Sink};
use crate::storage::Folder;
use crate::table::maintenance::tag_and_expire;
use crate::table::views::audit;
use crate::units::MIB;

async fn count_files(folder: &Folder, part: &str) -> usize {
    folder.file_names().await.unwrap().iter().filter(|name| name.contains(part)).count()
}

#[tokio::test]
async fn view_metadata_is_bounded_and_expires_with_its_snapshots() {
    const CHECKPOINTS: i64 = 120;
    let options = "inlet.views=iceberg,delta snapshot.num-retained.min=1";
    let mut fixture = Fixture::new(Folder::in_memory(), parse_schema("id BIGINT", &["id"]), options, 64 * MIB).await;
    let table = fixture.warehouse.child("shop.db").child("t");
    let [iceberg, log, vectors] = ["metadata", "_delta_log", "deltaVectors"].map(|name| table.child(name));
    fixture.write(&Vec::from_iter((0..1000).map(|id| (RowKind::Insert, row(json!({"id": id})))))).await;
    for id in 0..CHECKPOINTS {
        fixture.write(&[(RowKind::Delete, row(json!({"id": id})))]).await;
        fixture.checkpoint(CatchUp::UntilWritable).await;
        fixture.sink.finish_publishing().await.unwrap();
        if id % 50 == 25 {
            fixture.restart().await;
        }
    }
    let newest: Value = iceberg.read_json(&format!("v{CHECKPOINTS}.metadata.json")).await.unwrap().unwrap();
    let snapshots = newest["snapshots"].as_array().unwrap();
    let total = |name: &str| snapshots[snapshots.len() - 1]["summary"][name].as_str().unwrap().parse::<i64>().unwrap();
    // An Iceberg view keeps at most 100 metadata versions, and each lists the snapshots of at most 100 checkpoints.
    assert_eq!((snapshots.len(), count_files(&iceberg, ".metadata.json").await), (100, 100));
    assert_eq!(total("total-records") - total("total-position-deletes"), 1000 - CHECKPOINTS);
    assert!((2..8).contains(&total("total-delete-files")), "{}", total("total-delete-files"));
    // The Delta log of a table this small gets a Delta checkpoint after every 10 commits.
    assert_eq!(count_files(&log, ".checkpoint.parquet").await, 12);

    // No expiry starts while an earlier one is under way.
    fixture.checkpoint(CatchUp::UntilIdle).await;
    fixture.advance_clock(Duration::from_secs(2 * 3600));
    fixture.checkpoint(CatchUp::UntilIdle).await;
    assert_eq!(
        [count_files(&iceberg, "list-").await, count_files(&log, ".json").await, count_files(&vectors, "").await],
        [1, 1, 1]
    );
    assert_eq!(count_files(&iceberg, "deletes-").await as i64, total("total-delete-files"));
}

#[tokio::test]
async fn a_stalled_view_holds_back_expiry_and_no_checkpoint() {
    // This store blocks the writes of the Iceberg view while its gate is locked. `audit::check` returns the Paimon
    // snapshot that each view shows.
    let store = GatedStore::default();
    let stall = store.gate.clone().lock_owned().await;
    let options = "inlet.views=iceberg snapshot.num-retained.max=1";
    let mut fixture =
        Fixture::new(Folder::from_store(store), parse_schema("id BIGINT", &["id"]), options, 64 * MIB).await;
    let expire = async |fixture: &Fixture| {
        let (layout, _) = fixture.latest().await;
        tag_and_expire(&layout, layout.options.retention).await.unwrap();
        fixture.folder.snapshots.ids().await.unwrap()
    };

    let mut checkpoints = Vec::new();
    for id in 0..10 {
        fixture.write(&[(RowKind::Insert, row(json!({"id": id})))]).await;
        fixture.prepare().await;
        let committed = tokio::time::timeout(Duration::from_secs(60), fixture.sink.commit()).await;
        checkpoints.push(committed.expect("the checkpoint waits for the view").unwrap()[0].snapshot.unwrap());
    }
    let (layout, version) = fixture.latest().await;
    assert_eq!(audit::check(&layout).await.unwrap(), []);
    assert_eq!(expire(&fixture).await[0], checkpoints[0]);

    drop(stall);
    fixture.sink.finish_publishing().await.unwrap();
    assert_eq!(expire(&fixture).await, checkpoints[9..]);
    assert_eq!(audit::check(&layout).await.unwrap(), [version.id().unwrap()]);
}
