//! Tests of time-based behaviour: periodic tags, expiry of partitions and records, and a very long run.

use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::{Fixture, START, parse_schema, row};
use crate::changelog::RowKind::{Delete, Insert};
use crate::connector::CatchUp;
use crate::storage::Folder;
use crate::table::SnapshotSelector;
use crate::units::MIB;

const HOUR: Duration = Duration::from_secs(3600);

async fn new_fixture(key: &[&str], options: &str) -> Fixture {
    Fixture::new(Folder::in_memory(), parse_schema("id BIGINT, day DATE, at BIGINT", key), options, 64 * MIB).await
}

async fn ids(fixture: &Fixture, selector: Option<SnapshotSelector>) -> Vec<i64> {
    let mut ids = Vec::from_iter(fixture.rows_at(selector).await.iter().map(|row| row["id"].as_i64().unwrap()));
    ids.sort_unstable();
    ids
}

#[tokio::test]
async fn each_day_gets_a_tag_of_its_end_and_only_the_newest_stay() {
    let options = "tag.automatic-creation=process-time tag.num-retained-max=2 sink.process-time-zone=Asia/Tokyo snapshot.num-retained.min=1";
    let mut fixture = new_fixture(&["id"], options).await;
    for id in 0..12 {
        fixture.write(&[(Insert, row(json!({"id": id})))]).await;
        fixture.checkpoint(CatchUp::UntilIdle).await;
        fixture.advance_clock(8 * HOUR);
    }
    // The rows arrived at 09:00, 17:00 and 01:00 Tokyo time.
    assert_eq!(
        Vec::from_iter(fixture.folder.tags.list().await.unwrap().into_iter().map(|tag| tag.name)),
        ["2100-01-03", "2100-01-04"]
    );
    assert_eq!(ids(&fixture, Some(SnapshotSelector::Tag("2100-01-03".into()))).await, Vec::from_iter(0..8));
    assert!(fixture.folder.snapshots.ids().await.unwrap().len() <= 3);
}

#[tokio::test]
async fn partitions_expire_by_their_value_and_take_rows_again() {
    for key in [&["day", "id"][..], &["id"], &[]] {
        let mut fixture = new_fixture(key, "partition=day partition.expiration-time=2d bucket=-1").await;
        let on = |id: i64, day: &str| row(json!({"id": id, "day": day}));
        fixture.write(&[(Insert, on(1, "2099-12-31")), (Insert, on(2, "2100-01-01"))]).await;
        fixture.checkpoint(CatchUp::UntilIdle).await;
        assert_eq!(ids(&fixture, None).await, [1, 2]);

        fixture.advance_clock(25 * HOUR);
        fixture.checkpoint(CatchUp::UntilWritable).await;
        assert_eq!(ids(&fixture, None).await, [2]);
        assert!(fixture.latest().await.1.tree.hash_indexes().count() <= 1);
        fixture.write(&[(Delete, on(1, "2099-12-31")), (Insert, on(3, "2100-01-01"))]).await;
        fixture.checkpoint(CatchUp::UntilIdle).await;
        assert_eq!(ids(&fixture, None).await, [2, 3]);
    }
}

#[tokio::test]
async fn records_expire_in_a_table_that_no_one_writes() {
    for mode in ["", "deletion-vectors.enabled=true", "changelog-producer=lookup"] {
        let mut fixture =
            new_fixture(&["id"], &format!("record-level.expire-time=1d record-level.time-field=at {mode}")).await;
        // Row 1 has its time in seconds and row 2 in milliseconds. Row 3 has no time, so it never expires. Row 4 has an
        // older version that would expire later than its current one.
        for rows in [
            &[(1, json!(START / 1000)), (2, json!(START + 86_400_000)), (3, json!(null)), (4, json!(START * 2))][..],
            &[(4, json!(START))],
        ] {
            fixture
                .write(&Vec::from_iter(rows.iter().map(|(id, at)| (Insert, row(json!({"id": id, "at": at}))))))
                .await;
            fixture.checkpoint(CatchUp::UntilIdle).await;
        }
        for expected in [&[1, 2, 3, 4][..], &[2, 3], &[3]] {
            assert_eq!(ids(&fixture, None).await, expected, "{mode}");
            fixture.advance_clock(25 * HOUR);
            fixture.checkpoint(CatchUp::UntilIdle).await;
        }
    }
}

#[tokio::test]
async fn the_files_of_a_killed_process_are_deleted_within_days() {
    let mut fixture = new_fixture(&["id"], "").await;
    for id in 0..2 {
        fixture.write(&[(Insert, row(json!({"id": id})))]).await;
        fixture.checkpoint(CatchUp::UntilIdle).await;
    }
    fixture.write(&[(Insert, row(json!({"id": 9})))]).await;
    let record = fixture.record.clone();
    fixture.prepare().await;
    fixture.record = record;
    fixture.restart().await;

    let data_files = async |fixture: &Fixture| {
        fixture.warehouse.list_recursively().await.unwrap().iter().filter(|file| file.name.starts_with("data-")).count()
    };
    assert_eq!(data_files(&fixture).await, 3);
    fixture.advance_clock(25 * HOUR);
    fixture.checkpoint(CatchUp::UntilIdle).await;
    assert_eq!((data_files(&fixture).await, ids(&fixture, None).await), (2, vec![0, 1]));
}

#[tokio::test]
async fn partitions_expire_by_a_pattern_or_by_their_last_change() {
    let by_pattern = "partition.timestamp-pattern=$id/$at partition.timestamp-formatter=yyyyMMdd/HH";
    for (strategy, left) in [(by_pattern, &[23][..]), ("partition.expiration-strategy=update-time", &[10, 23])] {
        let mut fixture = new_fixture(&[], &format!("partition=at,id partition.expiration-time=5h {strategy}")).await;
        fixture.write(&[10, 23].map(|hour| (Insert, row(json!({"id": 20991231, "at": hour}))))).await;
        for expected in [left, &[]] {
            fixture.checkpoint(CatchUp::UntilIdle).await;
            assert_eq!(
                Vec::from_iter(fixture.rows_at(None).await.iter().map(|row| row["at"].as_i64().unwrap())),
                expected
            );
            fixture.advance_clock(6 * HOUR);
        }
    }
}

#[tokio::test]
async fn idle_consumers_and_tags_expire_and_an_idle_table_is_compacted() {
    let mut fixture = new_fixture(&["id"], "consumer.expiration-time=1d compaction.optimization-interval=2h sequence.field=at sequence.field.sort-order=descending").await;
    fixture.write(&[1, 2].map(|at| (Insert, row(json!({"id": 1, "at": at}))))).await;
    fixture.checkpoint(CatchUp::UntilIdle).await;
    let snapshot = fixture.folder.snapshots.latest().await.unwrap().unwrap();
    fixture.folder.tags.create("brief", &snapshot, Some(2 * HOUR)).await.unwrap();
    fixture.folder.consumers.set_position("idle", snapshot.id).await.unwrap();

    for (tags, optimized) in [(1, false), (0, true)] {
        fixture.advance_clock(HOUR * 3 / 2);
        fixture.checkpoint(CatchUp::UntilIdle).await;
        let (layout, version) = fixture.latest().await;
        assert_eq!(
            (fixture.folder.tags.list().await.unwrap().len(), !layout.read_optimized_files(&version.tree).is_empty()),
            (tags, optimized)
        );
    }
    assert_eq!(
        Vec::from_iter(fixture.folder.consumers.list().await.unwrap().into_iter().map(|consumer| consumer.name)),
        ["inlet-0123456789ab"]
    );
    assert_eq!(fixture.rows_at(None).await, [row(json!({"id": 1, "at": 1}))]);
}

fn resident_kib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse().ok()).unwrap()
}

/// Compares checkpoints 9,001 to 10,000 with checkpoints 2,001 to 3,000, when snapshot expiry has long been running.
#[tokio::test]
#[ignore = "slow tier: 10,000 checkpoints, in a process of its own"]
async fn files_commit_time_and_memory_level_off() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(0));
    let warehouse = Folder::open(folder.path().to_str().unwrap()).unwrap();
    let mut fixture = Fixture::new(warehouse, parse_schema("id BIGINT, at BIGINT", &["id"]), "", 512 * MIB).await;
    // Orphan cleanup compares the test clock with the files' real modification times. If that clock ran ahead of real
    // time, a file that was just written would look old enough to delete.
    fixture
        .now
        .store(crate::environment::Environment::system().now().0 - 200 * HOUR.as_millis() as i64, super::Relaxed);
    let mut thousands = Vec::new();
    for thousand in 1..=10 {
        let mut times = Vec::new();
        for _ in 0..1000 {
            let change = |at| (Insert, row(json!({"id": random.random_range(0..20_000), "at": at})));
            fixture.write(&Vec::from_iter((0..100).map(change))).await;
            fixture.advance_clock(Duration::from_secs(10));
            let began = Instant::now();
            fixture.checkpoint(CatchUp::UntilIdle).await;
            times.push(began.elapsed());
        }
        times.sort();
        let figures = [
            fixture.warehouse.list_recursively().await.unwrap().len() as f64,
            times[500].as_secs_f64() * 1000.0,
            resident_kib() / 1024.0,
        ];
        println!(
            "{thousand:2},000 checkpoints: {:.0} files, median commit {:.1} ms, {:.0} MiB",
            figures[0], figures[1], figures[2]
        );
        thousands.push(figures);
    }
    for (figure, max_growth) in [1.1, 2.0, 1.25].into_iter().enumerate() {
        assert!(thousands[9][figure] <= thousands[2][figure] * max_growth, "{thousands:?}");
    }
}
