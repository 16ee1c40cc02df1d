//! A pipeline leaves alone the slots that it did not create, and leaves none behind.

use std::fs;

use bson::doc;

use crate::support::{Database, Lake, MongoDatabase, PipelineFixture, Reader, Server, assert_mirrors, wait_until};

/// Slot names are unique in the whole server.
fn create_slot(database: &Database, plugin: &str) -> String {
    database.execute(&format!("SELECT pg_create_logical_replication_slot('{}', '{plugin}')", database.name));
    format!("{}?slot={}", database.url(), database.name)
}

#[test]
fn another_programs_slot_is_replaced_only_with_take_over() {
    for plugin in ["pgoutput", "test_decoding"] {
        let (database, lake) = (Database::postgres().with_one_row(), Lake::new());
        let url = create_slot(&database, plugin);
        database.execute("INSERT INTO t VALUES (2)");
        let before = database.slots();

        assert!(lake.check(&url, &[]).stdout.contains("did not create it"));
        lake.try_sync(&url, &[]).assert_failure(1, "did not create it", "--take-over");
        assert_eq!((database.slots(), database.replication_object_counts()), (before.clone(), [1, 0, 0]));

        // Naming the slot later, in a run or in `teardown`, does not make the pipeline its owner either.
        lake.sync(&database.url(), &[]);
        lake.try_sync(&url, &[]).assert_failure(1, "did not create it", "?slot=NAME");
        lake.tear_down(&url, &[]).assert_success();
        assert_eq!((database.slots(), database.replication_object_counts()), (before, [1, 0, 0]));

        lake.check(&url, &["--take-over"]).assert_success();
        lake.sync(&url, &["--take-over"]);
        database.execute("INSERT INTO t VALUES (3)");
        assert!(!lake.sync(&url, &[]).repeated_work());
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
        lake.tear_down(&url, &[]).assert_success();
        assert_eq!(database.replication_object_counts(), [0, 0, 0]);
    }
}

#[test]
fn a_slot_of_another_database_is_never_taken() {
    let (database, other, lake) = (Database::postgres().with_one_row(), Database::postgres(), Lake::new());
    create_slot(&other, "pgoutput");
    let url = format!("{}?slot={}", database.url(), other.name);
    lake.try_sync(&url, &["--take-over"]).assert_failure(1, "another database", "?slot=NAME");
    assert_eq!((database.replication_object_counts(), other.replication_object_counts()), ([0, 0, 0], [1, 0, 0]));
}

#[test]
fn a_lost_named_slot_is_recreated_unless_someone_else_has_done_so() {
    let (database, lake) = (Database::postgres().with_one_row(), Lake::new());
    let url = format!("{}?slot={}", database.url(), database.name);
    let lose = |id: u32| {
        database.execute(&format!("SELECT pg_drop_replication_slot('{}'); INSERT INTO t VALUES ({id})", database.name))
    };
    lake.sync(&url, &[]);
    lose(2);
    lake.sync(&url, &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);

    lose(3);
    create_slot(&database, "pgoutput");
    let theirs = database.slots();
    for url in [&url, &database.url()] {
        lake.try_sync(url, &[]).assert_failure(1, "past this pipeline's checkpoint", "--take-over");
        lake.tear_down(url, &[]).assert_success();
        assert_eq!(database.slots(), theirs);
    }
    lake.tear_down(&url, &["--take-over"]).assert_success();
    assert_eq!(database.replication_object_counts(), [0, 0, 0]);
}

#[test]
fn a_named_slot_from_a_start_that_was_killed_is_still_the_pipelines() {
    // The open transaction would hold up the other tests' slots.
    let (database, lake) = (Database::new(Server::postgres(&["--wal_level=logical"])).with_one_row(), Lake::new());
    let url = format!("{}?slot=mine", database.url());
    let load = database.start_workload(|round| {
        if round == 0 { "BEGIN; SELECT txid_current();" } else { "SELECT pg_sleep(0.1);" }.into()
    });
    wait_until("the transaction is open", || {
        database.execute_as_admin("SELECT count(backend_xid) FROM pg_stat_activity") == "1"
    });
    let running = lake.start_sync(&url, &[]);
    wait_until("the slot is being created", || database.slot_names() == ["mine"]);
    drop((running, load));
    wait_until("the slot is there", || database.execute("SELECT active FROM pg_replication_slots") == "f");
    lake.sync(&url, &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn an_adopted_slot_is_read_and_not_dropped() {
    let fixture =
        PipelineFixture::new(Database::postgres().with_one_row(), "CREATE PUBLICATION dbz_publication FOR TABLE t");
    let (database, lake) = (&fixture.database, &fixture.lake);
    create_slot(database, "pgoutput");
    let define =
        |mode: &str| fixture.write_pipeline(&format!("  slot.name: {}\n  scan.startup.mode: {mode}", database.name));
    define("committed-offset").execute_and_run("INSERT INTO t VALUES (2)");
    let theirs = database.slots();

    database.execute("ALTER PUBLICATION dbz_publication SET (publish_via_partition_root = true)");
    fixture.try_run(&[]).assert_failure(1, "did not create it", "--take-over");
    lake.run(&["teardown", "p.yaml"]).assert_success();
    define("snapshot").execute_and_run("INSERT INTO t VALUES (3)");
    assert_eq!((database.slots(), database.replication_object_counts()), (theirs, [1, 1, 0]));
    assert_eq!(fixture.rows("public.t"), "1 2 3");
}

#[test]
fn a_pipeline_of_the_first_release_keeps_its_slot_without_a_flag() {
    for is_named in [false, true] {
        let (database, lake) = (Database::postgres().with_one_row(), Lake::new());
        let url = if is_named { format!("{}?slot={}", database.url(), database.name) } else { database.url() };
        lake.sync(&url, &[]);
        lake.strip_to_first_release(&database);
        let names = database.slot_names();
        database.execute("INSERT INTO t VALUES (2)");
        assert!(!lake.sync(&url, &[]).repeated_work());
        assert_eq!((database.slot_names(), lake.sql("SELECT count(*) FROM public.t")), (names, "2".into()));
        lake.strip_to_first_release(&database);
        lake.tear_down(&url, &[]).assert_success();
        assert_eq!(database.replication_object_counts(), [0, 0, 0]);
    }
}

#[test]
fn what_a_deleted_lake_has_left_is_found_and_removed() {
    for query in ["", "?slot=orphan_by_name", "?publication=given"] {
        let (database, [deleted, stopped, running]) =
            (Database::postgres().with_one_row(), [(); 3].map(|()| Lake::new()));
        database.execute("CREATE PUBLICATION given FOR TABLE t");
        let url = database.url() + query;
        stopped.sync(&database.url(), &[]);
        let _process = running.start_sync(&database.url(), &[]);
        running.wait_for("SELECT * FROM public.t", "1");
        let (live, footprint) = (database.slot_names(), database.replication_object_counts());
        let abandon = || {
            deleted.sync(&url, &[]);
            fs::remove_dir_all(&deleted.warehouse).unwrap();
            database.slot_names().into_iter().find(|name| !live.contains(name)).unwrap()
        };

        let orphan = abandon();
        let report = deleted.check(&database.url(), &[]).assert_success().stdout;
        assert!(report.contains(&format!("{orphan}, which holds ")), "{report}");
        assert!(live.iter().all(|name| !report.contains(name)), "{report}");
        // The slot stays, because only the user can know whether the warehouse was deleted or is merely unmounted.
        stopped.tear_down(&database.url(), &["--orphans"]).assert_success();
        assert!(database.slot_names().contains(&orphan));
        deleted.tear_down(&url, &[]).assert_success();
        assert_eq!((database.slot_names(), database.replication_object_counts()), (live.clone(), footprint));

        // A new pipeline in the same place is not harmed by the remedy.
        let orphan = abandon();
        deleted.sync(&database.url(), &[]);
        deleted.apply_remedy(&deleted.check(&database.url(), &[]).assert_success().stdout, &orphan);
        assert!(!database.slot_names().contains(&orphan));
        for lake in [&deleted, &stopped] {
            assert!(!lake.sync(&database.url(), &[]).repeated_work());
        }
    }
}

#[test]
fn a_slot_that_names_no_warehouse_is_removed_only_by_its_name() {
    let (database, [old, other]) = (Database::postgres().with_one_row(), [Lake::new(), Lake::new()]);
    old.sync(&database.url(), &[]);
    old.strip_to_first_release(&database);
    let slot = database.slot_names().remove(0);
    assert!(!old.check(&database.url(), &[]).assert_success().stdout.contains(&slot));

    other.tear_down(&database.url(), &["--orphans", "--take-over"]).assert_success();
    assert_eq!(database.replication_object_counts()[..2], [1, 2]);
    other.apply_remedy(&other.check(&database.url(), &[]).assert_success().stdout, &slot);
    assert_eq!(database.replication_object_counts(), [0, 0, 0]);
}

#[test]
fn a_refused_run_leaves_nothing_and_can_be_corrected() {
    let fixture = PipelineFixture::new(Database::postgres().with_one_row(), "");
    let (database, lake) = (&fixture.database, &fixture.lake);
    // A superuser gets the event trigger too.
    database.execute_as_admin(&format!("ALTER ROLE {} SUPERUSER", database.name));
    let is_refused = |flags: &[&str]| {
        let outcome = fixture.try_run(flags);
        assert!(matches!(outcome.code, Some(1 | 2)), "{}", outcome.stderr);
        assert_eq!(database.replication_object_counts(), [0, 0, 0], "{flags:?}");
    };
    fixture.write_pipeline("");
    is_refused(&["--set", "bucket-key=absent", "--set", "bucket=2"]);
    fixture.write_pipeline("check:\n  - {name: large, source-table: public.t, condition: id > 5}");
    is_refused(&[]);
    fixture.write_pipeline("").execute_and_run("INSERT INTO t VALUES (2)");
    assert_eq!(fixture.rows("public.t"), "1 2");

    // A second pipeline for the same table is refused too.
    lake.run(&["teardown", "p.yaml"]).assert_success();
    is_refused(&["--name", "rival"]);
    database.execute_as_admin(&format!(
        "ALTER ROLE {} NOSUPERUSER; ALTER TABLE t OWNER TO admin; GRANT SELECT ON t TO PUBLIC",
        database.name
    ));

    // The name of a pipeline that never started is free for another kind of source.
    let other = Lake::new();
    other.try_sync(&database.url(), &["--name", "p"]).assert_failure(1, "cannot publish", "owner");
    other.write("in.jsonl", "{\"id\": 1}\n");
    other.sync("in.jsonl", &["--name", "p"]);
}

#[test]
fn a_run_that_selects_no_table_is_an_error() {
    let (postgres, mysql, mongo) = (Database::postgres(), Database::mysql(), MongoDatabase::shared());
    let urls = [postgres.url(), mysql.url(), mongo.url()];
    for url in &urls {
        Lake::new().try_sync(url, &[]).assert_failure(1, "no table", "--tables");
    }
    let (postgres, _mysql) = (postgres.with_one_row(), mysql.with_one_row());
    mongo.insert("t", [doc! {"_id": 1}]);
    for url in &urls {
        let lake = Lake::new();
        assert_eq!(lake.check(url, &["--tables", "typo"]).code, Some(1));
        lake.start_sync(url, &["--tables", "typo"]).wait().assert_failure(1, "no table", "--tables");
        lake.try_sync(url, &["--exclude", "t"]).assert_failure(1, "no table", "--exclude");
        assert!(lake.status().is_null());
        assert_eq!(postgres.replication_object_counts(), [0, 0, 0]);

        lake.sync(url, &["--tables", "t"]);
        lake.try_sync(url, &["--tables", "typo"]).assert_failure(1, "no table", "--tables");
        assert!(!lake.sync(url, &["--tables", "t"]).copied_any());
        lake.tear_down(url, &[]).assert_success();
    }
}
