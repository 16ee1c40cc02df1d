//! How much metadata the views keep. Other programs read it in the integration tests.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Bench, row, shape};
use crate::changelog::RowKind;
use crate::connector::CatchUp;
use crate::storage::Folder;
use crate::units::MIB;

async fn count(folder: &Folder, part: &str) -> usize {
    folder.file_names().await.unwrap().iter().filter(|name| name.contains(part)).count()
}

#[tokio::test]
async fn it_is_bounded_before_expiry_and_goes_with_it() {
    const CHECKPOINTS: i64 = 120;
    let options = "inlet.views=iceberg,delta snapshot.num-retained.min=1";
    let mut bench = Bench::new(Folder::in_memory(), shape("id BIGINT", &["id"]), options, 64 * MIB).await;
    let table = bench.warehouse.child("shop.db").child("t");
    let [iceberg, log, vectors] = ["metadata", "_delta_log", "_delta_vectors"].map(|name| table.child(name));
    bench.write(&Vec::from_iter((0..1000).map(|id| (RowKind::Insert, row(json!({"id": id})))))).await;
    for id in 0..CHECKPOINTS {
        bench.write(&[(RowKind::Delete, row(json!({"id": id})))]).await;
        bench.checkpoint(CatchUp::Enough).await;
        if id % 50 == 25 {
            bench.restart().await;
        }
    }
    let newest: Value = iceberg.read_json(&format!("v{CHECKPOINTS}.metadata.json")).await.unwrap().unwrap();
    let snapshots = newest["snapshots"].as_array().unwrap();
    let total = |name: &str| snapshots[snapshots.len() - 1]["summary"][name].as_str().unwrap().parse::<i64>().unwrap();
    assert_eq!((snapshots.len(), count(&iceberg, ".metadata.json").await), (100, 100));
    assert_eq!(total("total-records") - total("total-position-deletes"), 1000 - CHECKPOINTS);
    assert!((2..8).contains(&total("total-delete-files")), "{}", total("total-delete-files"));
    assert_eq!(count(&log, ".checkpoint.parquet").await, 12);

    // No expiry starts while an earlier one is under way.
    bench.checkpoint(CatchUp::Fully).await;
    bench.wait(Duration::from_secs(2 * 3600));
    bench.checkpoint(CatchUp::Fully).await;
    assert_eq!([count(&iceberg, "list-").await, count(&log, ".json").await, count(&vectors, "").await], [1, 1, 1]);
    assert_eq!(count(&iceberg, "deletes-").await as i64, total("total-delete-files"));
}
