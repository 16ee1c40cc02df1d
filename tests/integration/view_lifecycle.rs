//! Views stay correct through events that affect a whole table: kills, expiry, rollback, new copies, changes of mode,
//! and other writers.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::changes::{event, upsert};
use crate::support::{Database, Lake, Reader, ViewReader, as_readers, assert_mirrors, assert_rows, seed, wait_until};

const BOTH: &str = "--views=iceberg,delta";

#[track_caller]
fn assert_shown(lake: &Lake, rows: &[(i64, &str)]) {
    let rows = Vec::from_iter(rows.iter().map(|(id, value)| json!([id.to_string(), value])));
    assert_rows(lake, "shop.t", &as_readers(&ViewReader::DUCKDB), &rows);
}

fn view_files(lake: &Lake, table: &str) -> usize {
    ["metadata", "_delta_log", "deltaVectors"].iter().map(|folder| lake.file_names(table, folder).len()).sum()
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn views_catch_up_after_kills_stay_small_and_name_no_expired_file() {
    let (database, lake, seed) = (Database::postgres(), Lake::new(), seed());
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t SELECT i, 0 FROM generate_series(1, 3000) i;",
    );
    let flags = [BOTH, "--set=snapshot.num-retained.max=6", "--set=bucket=2"];
    let load = database.start_workload(|round| {
        format!("UPDATE t SET n = {round} WHERE id % 997 = {round} % 997; DELETE FROM t WHERE id = {round} * 7; SELECT pg_sleep(0.05);")
    });
    let snapshot = || lake.status()["tables"][0]["snapshot"].as_i64().unwrap_or(0);
    for kill in 0..6 {
        let (before, _running) = (snapshot(), lake.start_sync(&database.url(), &flags));
        wait_until("it commits", || snapshot() > before + 6);
        std::thread::sleep(Duration::from_millis(seed.rotate_right(8 * kill) % 250));
    }
    drop(load);
    lake.sync(&database.url(), &flags);
    assert_mirrors(&lake, &database, &as_readers(&ViewReader::DUCKDB));
    let states = Reader::View(ViewReader::History).read(&lake, "public", &[("t", None)]).remove(0);
    let [iceberg, delta] = ["iceberg", "delta"].map(|format| states.iter().filter(|state| state[0] == format).count());
    assert!((2..=6).contains(&iceberg) && (2..=6).contains(&delta), "{states:?}");
    assert!(view_files(&lake, "public.t") < 100, "{:?}", lake.file_names("public.t", "metadata"));
}

#[test]
fn a_view_that_a_crash_has_left_behind_or_that_has_moved_catches_up_without_a_change() {
    let mut lake = Lake::new();
    upsert(&lake, &[(1, "a"), (2, "a")], &[BOTH]);
    upsert(&lake, &[(2, "b")], &[]);
    let folder = lake.table_folder("shop.t");
    fs::remove_file(folder.join("_delta_log/00000000000000000001.json")).unwrap();
    fs::write(folder.join("metadata/version-hint.text"), "1").unwrap();
    assert_shown(&lake, &[(1, "a"), (2, "a")]);
    upsert(&lake, &[], &[]);
    assert_shown(&lake, &[(1, "a"), (2, "b")]);

    let moved = format!("{} moved", lake.warehouse);
    fs::rename(std::mem::replace(&mut lake.warehouse, moved), &lake.warehouse).unwrap();
    upsert(&lake, &[], &[]);
    assert_shown(&lake, &[(1, "a"), (2, "b")]);
}

#[test]
fn views_are_added_rolled_back_copied_again_and_removed() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let after = |sql: &str, flags: &[&str]| {
        database.execute(sql);
        lake.sync(&database.url(), flags);
    };
    let duckdb = as_readers(&ViewReader::DUCKDB);
    after(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0), (2, 0), (3, 0); \
         CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (9, 9);",
        &[],
    );
    after("DELETE FROM t WHERE id = 3", &[]);
    after("", &[BOTH]);
    assert_mirrors(&lake, &database, &duckdb);

    after("UPDATE t SET n = 1 WHERE id = 1", &[]);
    let before_its_compaction = lake.status()["tables"][0]["snapshot"].as_i64().unwrap() - 1;
    after("DELETE FROM t; INSERT INTO t VALUES (7, 7); ALTER TABLE t ADD later INT; DROP TABLE u;", &[]);
    assert_eq!(lake.file_names("public.u", "metadata"), [""; 0]);
    assert_rows(&lake, "public.u", &as_readers(&[ViewReader::DuckDelta]), &[]);
    lake.table_command(&format!("rollback public.t {before_its_compaction}"));
    assert_rows(&lake, "public.t", &duckdb, &[json!(["1", "1"]), json!(["2", "0"])]);
    let states = Reader::View(ViewReader::History).read(&lake, "public", &[("t", None)]).remove(0);
    assert_eq!(json!(states), json!([["iceberg", "2"], ["delta", "2"]]));

    lake.run(&["recopy", &lake.warehouse, "public.t"]).assert_success();
    after("CREATE TABLE u (name TEXT PRIMARY KEY, id DATE); INSERT INTO u VALUES ('new', '2001-02-03');", &[]);
    assert_mirrors(&lake, &database, &duckdb);
    assert_mirrors(&lake, &database, &as_readers(&[ViewReader::DeltaLake]));
    let ids = HashSet::<_>::from_iter(
        lake.delta_actions("public.u", "metaData").into_iter().map(|action| action["id"].clone()),
    );
    assert_eq!(ids.len(), 1);
    after("", &["--views=none"]);
    assert_eq!((view_files(&lake, "public.t"), &lake.status()["tables"][0]["views"]), (0, &Value::Null));
}

#[test]
fn without_vectors_views_show_the_last_full_compaction_and_status_says_so() {
    let lake = Lake::new();
    let flags = [BOTH, "--set=deletion-vectors.enabled=false"];
    upsert(&lake, &[(1, "a"), (2, "a")], &flags);
    lake.table_command("compact");
    lake.append("in.jsonl", [event("d", json!({"id": 1}), Value::Null)]);
    upsert(&lake, &[(2, "b")], &flags);
    assert_shown(&lake, &[(1, "a"), (2, "a")]);
    assert!(lake.run(&["status", &lake.warehouse]).stdout.contains("iceberg, delta, as of the last full compaction"));
    lake.table_command("compact");
    lake.table_command("expire --keep 1");
    assert_shown(&lake, &[(2, "b")]);
}

#[test]
fn tables_that_cannot_have_vectors_get_none_and_no_reader_feature() {
    for (option, value, as_of) in
        [("merge-engine=first-row", "a", "checkpoint"), ("changelog-producer=full-compaction", "b", "full compaction")]
    {
        let (lake, flags) = (Lake::new(), [BOTH, "--set", option]);
        upsert(&lake, &[(1, "a")], &flags);
        upsert(&lake, &[(1, "b"), (2, "b")], &flags);
        assert_shown(&lake, &[(1, value), (2, "b")]);
        assert_eq!(lake.status()["tables"][0]["views"]["as_of"], as_of);
        let protocol = json!({"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": ["inletReadOnly"]});
        assert_eq!(lake.delta_actions("shop.t", "protocol"), [protocol]);
    }
}

#[test]
fn another_writers_commit_is_undone_and_its_table_left_alone() {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[BOTH]);
    let remove = json!({"remove": {"path": lake.delta_actions("shop.t", "add")[0]["path"], "dataChange": true}});
    lake.write("lake/shop.db/t/_delta_log/00000000000000000001.json", &remove.to_string());
    upsert(&lake, &[(2, "b")], &[]);
    assert_shown(&lake, &[(1, "a"), (2, "b")]);

    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[]);
    lake.write("lake/shop.db/t/metadata/v1.metadata.json", r#"{"format-version": 2}"#);
    lake.try_sync("in.jsonl", &["--primary-key=id", BOTH]).assert_failure(
        1,
        "an Iceberg table of another writer",
        "move that table",
    );
    upsert(&lake, &[(2, "b")], &["--views=none"]);
    assert_eq!(lake.file_names("shop.t", "metadata"), ["v1.metadata.json"]);
    lake.try_sync("in.jsonl", &["--views=orc"]).assert_failure(2, "`orc` is not supported", "");
}
