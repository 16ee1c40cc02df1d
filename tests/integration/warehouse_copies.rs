//! A copy of a warehouse leaves the original's slot, consumer group and subscription alone. A moved one keeps them.

use std::fs;
use std::process::Command;

use rdkafka::Offset;
use reqwest::Method;
use serde_json::json;

use crate::support::{Database, Kafka, Lake, Pulsar, Reader, assert_mirrors, output_of, start_minio, wait_until};

fn copy_of(lake: &Lake) -> Lake {
    let copy = Lake::new();
    output_of(Command::new("cp").args(["-a", &lake.warehouse, &copy.warehouse]), "");
    copy
}

/// Adds a row, and expects the lake to get it from the log.
#[track_caller]
fn assert_resumes(lake: &Lake, database: &Database, url: &str, flags: &[&str]) {
    database.execute("INSERT INTO t SELECT max(id) + 1 FROM t");
    let log = lake.sync(url, flags);
    assert!(!log.repeated_work(), "{log}");
    assert_eq!(
        lake.sql(&format!("SELECT count(*) FROM {}", database.lake_table("t"))),
        database.execute("SELECT count(*) FROM t")
    );
}

#[test]
fn a_copy_gets_a_slot_of_its_own() {
    for query in ["", "?publication=given"] {
        let (database, lake) = (Database::postgres().with_one_row(), Lake::new());
        database.execute("CREATE PUBLICATION given FOR TABLE t");
        let url = database.url() + query;
        lake.sync(&url, &[]);
        let (original, footprint) = (database.slots(), database.replication_object_counts());
        database.execute("INSERT INTO t VALUES (2)");

        copy_of(&lake).tear_down(&url, &[]).assert_success();
        let copy = copy_of(&lake);
        assert!(copy.check(&url, &[]).assert_success().stdout.contains("is a copy of"));
        copy.sync(&url, &[]);
        assert_mirrors(&copy, &database, &[Reader::Inlet]);
        assert_resumes(&copy, &database, &url, &[]);
        copy.tear_down(&url, &[]).assert_success();
        assert_eq!((database.slots(), database.replication_object_counts()), (original, footprint));
        assert_resumes(&lake, &database, &url, &[]);
    }
}

#[test]
fn a_copy_does_not_get_the_originals_named_slot() {
    let (database, lake) = (Database::postgres().with_one_row(), Lake::new());
    let url = format!("{}?slot={}", database.url(), database.name);
    lake.sync(&url, &[]);
    let (copy, original) = (copy_of(&lake), database.slots());
    copy.try_sync(&url, &[]).assert_failure(1, "did not create it", "?slot=NAME");
    copy.sync(&format!("{url}_copy"), &[]);
    copy.tear_down(&url, &[]).assert_success();
    assert_eq!(database.slots(), original);
}

#[test]
fn a_copy_from_the_first_release_leaves_the_slot_to_an_original_that_has_gone_on() {
    for is_original_upgraded in [true, false] {
        let (database, lake) = (Database::postgres().with_one_row(), Lake::new());
        lake.sync(&database.url(), &[]);
        lake.strip_to_first_release(&database);
        let copy = copy_of(&lake);
        assert_resumes(&lake, &database, &database.url(), &[]);
        if !is_original_upgraded {
            lake.strip_to_first_release(&database);
        }
        let original = database.slots();
        copy.sync(&database.url(), &[]);
        copy.tear_down(&database.url(), &[]).assert_success();
        assert_eq!(database.slots(), original);
    }
}

#[test]
fn a_copy_runs_beside_the_original() {
    for database in [Database::postgres(), Database::mysql()].map(Database::with_one_row) {
        let (lake, count) = (Lake::new(), format!("SELECT count(*) FROM {}", database.lake_table("t")));
        let url = database.url() + if database.is_postgres() { "" } else { "?server-id=5400" };
        lake.sync(&url, &[]);
        let lakes = [copy_of(&lake), lake];
        let original = lakes[1].start_sync(&url, &[]);
        database.execute("INSERT INTO t VALUES (0); DELETE FROM t WHERE id = 0;");
        wait_until("the original reads the log", || lakes[1].status()["changes"] == 2);
        let _copy = lakes[0].start_sync(&url, &[]);
        for id in ["2", "3"] {
            database.execute(&format!("INSERT INTO t VALUES ({id})"));
            lakes.iter().for_each(|lake| lake.wait_for(&count, id));
        }
        assert!(!original.stop().repeated_work());
    }
}

#[test]
fn a_renamed_or_linked_warehouse_keeps_its_position() {
    for query in ["", "?publication=given"] {
        let (database, [old, new, linked]) = (Database::postgres().with_one_row(), [(); 3].map(|()| Lake::new()));
        database.execute("CREATE PUBLICATION given FOR TABLE t");
        let url = database.url() + query;
        old.sync(&url, &[]);
        fs::rename(&old.warehouse, &new.warehouse).unwrap();
        assert_resumes(&new, &database, &url, &[]);
        std::os::unix::fs::symlink(&new.warehouse, &linked.warehouse).unwrap();
        assert_resumes(&linked, &database, &url, &[]);

        // The warehouse's old path no longer owns the slot.
        old.tear_down(&url, &["--orphans"]).assert_success();
        assert_resumes(&new, &database, &url, &[]);
        assert_eq!(database.slots().len(), 1);
    }
}

#[test]
fn a_warehouse_that_was_moved_by_copying_takes_over_once() {
    let (database, old) = (Database::postgres().with_one_row(), Lake::new());
    let url = database.url();
    old.sync(&url, &[]);
    let (new, copy, slot) = (copy_of(&old), copy_of(&old), database.slot_names());
    fs::rename(&old.warehouse, old.folder.path().join("hidden")).unwrap();
    for lake in [&new, &copy] {
        lake.try_sync(&url, &[]).assert_failure(1, "copied or moved", "--take-over");
    }
    copy.tear_down(&url, &[]).assert_success();
    copy.sync(&url, &[]);
    copy.tear_down(&url, &[]).assert_success();

    assert_resumes(&new, &database, &url, &["--take-over"]);
    assert_eq!(database.slot_names(), slot);
    // If the old warehouse comes back, it is treated as the copy.
    fs::rename(old.folder.path().join("hidden"), &old.warehouse).unwrap();
    old.sync(&url, &[]);
    old.tear_down(&url, &[]).assert_success();
    assert_resumes(&new, &database, &url, &[]);
}

#[test]
fn a_download_of_a_bucket_leaves_the_slot_alone() {
    let ((_minio, environment), database) = (start_minio(), Database::postgres().with_one_row());
    let lake = Lake { warehouse: "s3://lake/shop".into(), environment, ..Lake::new() };
    lake.sync(&database.url(), &[]);
    let (copy, original) = (lake.download(), database.slots());
    copy.try_sync(&database.url(), &[]).assert_failure(1, "copied or moved", "teardown");
    copy.tear_down(&database.url(), &[]).assert_success();
    assert_eq!(database.slots(), original);
    assert_resumes(&lake, &database, &database.url(), &[]);
}

#[test]
fn a_copy_leaves_the_originals_consumer_group_alone() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    kafka.create("cloned", 1);
    kafka.send("cloned", 0, &[r#"{"n": 1}"#]);
    let in_group = |group: &str| format!("{}?properties.group.id={group}", kafka.url("cloned"));
    lake.sync(&in_group("original"), &[]);
    kafka.send("cloned", 0, &[r#"{"n": 2}"#]);
    let copy = copy_of(&lake);
    copy.try_sync(&in_group("original"), &[]).assert_failure(1, "the consumer group original", "another name");
    copy.sync(&in_group("copy"), &[]);
    assert_eq!(copy.sql("SELECT count(*) FROM default.cloned"), "2");
    assert_eq!(kafka.committed_offsets("original", "cloned", 1), [Offset::Offset(1)]);

    // The same holds for the group that a pipeline names itself.
    kafka.send("cloned", 0, &[r#"{"n": 3}"#]);
    lake.sync(&kafka.url("cloned"), &[]);
    copy_of(&lake).tear_down(&kafka.url("cloned"), &[]).assert_success();
    assert!(lake.tear_down(&kafka.url("cloned"), &[]).assert_success().stdout.contains("deleted the consumer group"));
}

#[test]
fn a_copy_leaves_the_originals_subscription_alone() {
    let (pulsar, [lake, named]) = (Pulsar::shared(), [Lake::new(), Lake::new()]);
    let send = || pulsar.send("cloned", [(None, json!({"n": 1}).to_string())]);
    let backlogs = || {
        let statistics = pulsar.admin(Method::GET, "cloned/partitioned-stats", "");
        Vec::from_iter(
            statistics["subscriptions"]
                .as_object()
                .unwrap()
                .values()
                .map(|subscription| subscription["msgBacklog"].clone()),
        )
    };
    pulsar.create("cloned", 1);
    send();
    let url = pulsar.url("cloned");
    lake.sync(&url, &[]);
    send();
    let copy = copy_of(&lake);
    copy.sync(&url, &[]);
    assert_eq!(copy.sql("SELECT count(*) FROM default.cloned"), "2");
    copy.tear_down(&url, &[]).assert_success();
    assert_eq!(backlogs(), [1]);

    // A subscription that the user has named may be another program's.
    let theirs = format!("{url}?subscription=theirs");
    named.sync(&theirs, &[]);
    copy_of(&named).try_sync(&theirs, &[]).assert_failure(1, "the subscription theirs", "another name");
    named.tear_down(&theirs, &[]).assert_success();
    assert_eq!(backlogs().len(), 2);
    named.tear_down(&theirs, &["--take-over"]).assert_success();
    assert_eq!(backlogs(), [1]);
}
