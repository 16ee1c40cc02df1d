//! Hudi's readers find the source's rows in the Hudi view, through every kind of change to a table.

use std::fs;

use serde_json::{Value, json};

use crate::changes::{event, upsert};
use crate::support::ViewReader::{self, *};
use crate::support::{
    Database, Lake, Reader, as_readers, assert_filtered_equal, assert_mirrors, assert_rows, start_minio, wait_until,
};
use crate::values::{POSTGRES, postgres_with_own_types, sample_table};

const HUDI: &str = "--views=hudi";

#[track_caller]
fn assert_shown(lake: &Lake, rows: &[(i64, &str)]) {
    let rows = Vec::from_iter(rows.iter().map(|(id, value)| json!([id.to_string(), value])));
    assert_rows(lake, "shop.t", &[Reader::View(HudiRs)], &rows);
}

fn hudi_status(lake: &Lake) -> Value {
    lake.status()["tables"][0]["views"]["hudi"].clone()
}

fn a_life_of_changes(view_readers: &[ViewReader]) {
    let (database, lake) = (postgres_with_own_types(), Lake::new());
    let inserts = ["t", "parts"].map(|table| sample_table(&database, table, POSTGRES));
    inserts.iter().for_each(|insert| insert(1));
    database.execute("CREATE TABLE keyless AS SELECT id FROM t; ALTER TABLE keyless REPLICA IDENTITY FULL;");
    let flags = [
        "--views=iceberg,delta,hudi",
        "--set=public.parts:partition=region",
        "--set=public.t:bucket=2",
        "--set=public.t:file-index.bloom-filter.columns=id",
        "--set=file-index.in-manifest-threshold=1",
        "--set=snapshot.num-retained.max=3",
    ];
    let after = |sql: &str| {
        database.execute(&String::from_iter(["t", "parts", "keyless"].map(|table| sql.replace('#', table))));
        lake.sync(&database.url(), &flags);
    };
    after(
        "ALTER TABLE # ADD n INT, ADD price NUMERIC(6, 2), ADD old_name TEXT, ADD gone INT, ADD region TEXT;
         UPDATE # SET n = id, price = id / 4.0, old_name = 'v' || id, gone = 1,
           region = (ARRAY['a/b: é%', 'north', NULL])[id % 3 + 1];",
    );
    after("UPDATE # SET n = -n, region = 'south' WHERE id % 7 = 0; DELETE FROM # WHERE id % 11 = 0;");
    after("ALTER TABLE # RENAME old_name TO new_name; ALTER TABLE # DROP gone; UPDATE # SET n = 0 WHERE id = 1;");
    lake.table_command("compact");
    after("ALTER TABLE # ALTER n TYPE BIGINT, ALTER price TYPE NUMERIC(20, 2), ADD gone TEXT;");
    inserts.iter().for_each(|insert| insert(1001));
    after("UPDATE # SET n = 5000000000, gone = 'back' WHERE id % 5 = 0; DELETE FROM # WHERE id % 13 = 0;");
    after("DELETE FROM # WHERE id = 4; ALTER TABLE # ADD later INT;");

    assert_mirrors(&lake, &database, &[&as_readers(view_readers)[..], &[Reader::Rust, Reader::Java]].concat());
    let filters =
        [["t", "id", "6"], ["t", "n", "5000000000"], ["parts", "region", "a/b: é%"], ["keyless", "gone", "back"]];
    assert_filtered_equal(&lake, &database, &as_readers(view_readers), &filters);
    for table in lake.status()["tables"].as_array().unwrap() {
        assert_eq!(table["views"]["hudi"]["is_current"], true, "{table}");
    }
    lake.table_command("fsck");
}

#[test]
fn all_three_views_follow_every_change() {
    a_life_of_changes(&[HudiRs, DuckIceberg, DuckDelta]);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn spark_finds_every_change() {
    a_life_of_changes(&[SparkHudi]);
}

#[test]
fn the_view_is_added_and_follows_new_columns_commands_renames_and_drops() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let after = |sql: &str, flags: &[&str]| {
        database.execute(sql);
        lake.sync(&database.url(), flags);
    };
    let hudi = as_readers(&[HudiRs]);
    after(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, gone INT); INSERT INTO t VALUES (1, 0, 0), (2, 0, 0), (3, 0, 0);
         CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (9, 9, 9); CREATE TABLE empty (LIKE t);
         ALTER TABLE empty REPLICA IDENTITY FULL;",
        &["--set=changelog-producer=input"],
    );
    after("DELETE FROM t WHERE id = 3", &[]);
    // Without a Delta view, only the refreshes rewrite the files of earlier schemas.
    for sql in ["", "ALTER TABLE t RENAME n TO m; ALTER TABLE t DROP gone", "ALTER TABLE t ALTER m TYPE BIGINT"] {
        after(sql, &[HUDI]);
        assert_mirrors(&lake, &database, &hudi);
    }
    let snapshot = lake.status()["tables"][1]["snapshot"].clone();
    after(
        "DELETE FROM t; INSERT INTO t VALUES (7, 7); ALTER TABLE t ADD later INT; ALTER TABLE u RENAME TO v;",
        &[HUDI],
    );
    assert_mirrors(&lake, &database, &hudi);
    assert_eq!(lake.file_names("public.u", ".hoodie"), [""; 0]);

    lake.table_command(&format!("rollback public.t {snapshot}"));
    assert_rows(&lake, "public.t", &hudi, &[json!(["1", "0"]), json!(["2", "0"])]);
    lake.run(&["recopy", &lake.warehouse, "public.t"]).assert_success();
    after("CREATE TABLE u (name TEXT PRIMARY KEY, id DATE); INSERT INTO u VALUES ('new', '2001-02-03');", &[HUDI]);
    for command in ["rescale public.t 3", "expire --keep 1", "clean --older-than 0s"] {
        lake.table_command(command);
    }
    assert_mirrors(&lake, &database, &hudi);
    after("TRUNCATE v", &[HUDI]);
    assert_mirrors(&lake, &database, &hudi);

    after("", &["--views=none"]);
    assert_eq!(lake.file_names("public.v", ".hoodie"), [""; 0]);
    assert!(lake.file_names("public.t", "bucket-0").iter().all(|name| !name.starts_with(".hoodie")));
    assert!(lake.file_names("public.t", "consumer").iter().all(|name| !name.contains("hudi")));
}

#[test]
fn a_running_pipeline_refreshes_the_view_by_itself_also_after_kills() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t SELECT i, 0 FROM generate_series(1, 300) i;
         CREATE TABLE u AS SELECT * FROM t; ALTER TABLE u REPLICA IDENTITY FULL;",
    );
    let flags = [HUDI, "--set=inlet.hudi.interval=200ms", "--set=snapshot.num-retained.max=4"];
    let load = database.start_workload(|round| {
        let change =
            format!("UPDATE # SET n = {round} WHERE id % 97 = {round} % 97; DELETE FROM # WHERE id = {round} * 7;");
        format!("{} {} SELECT pg_sleep(0.05);", change.replace('#', "t"), change.replace('#', "u"))
    });
    lake.sync(&database.url(), &flags);
    for _ in 0..3 {
        let (before, _running) = (hudi_status(&lake)["as_of"].clone(), lake.start_sync(&database.url(), &flags));
        wait_until("the view is refreshed", || hudi_status(&lake)["as_of"] != before);
    }
    drop(load);
    database.execute("INSERT INTO t VALUES (1000, 0); INSERT INTO u VALUES (1000, 0);");
    let _running = lake.start_sync(&database.url(), &flags);
    lake.wait_for("SELECT count(*) FROM public.u WHERE id = 1000", "1");
    let is_current = |table: &Value| table["views"]["hudi"]["is_current"] == true;
    wait_until("the views are current", || lake.status()["tables"].as_array().unwrap().iter().all(is_current));
    assert_mirrors(&lake, &database, &as_readers(&[HudiRs]));
}

#[test]
fn status_names_what_the_readers_fail_on() {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[]);
    lake.write("lake/shop.db/t/bucket-0/data-of-an-earlier-release-0.parquet", "");
    upsert(&lake, &[(2, "a")], &[HUDI]);
    assert!(hudi_status(&lake)["obstacle"].as_str().unwrap().contains("bucket-0/data-of-an-earlier-release-0.parquet"));
    lake.table_command("clean --older-than 0s");
    assert_eq!(hudi_status(&lake)["obstacle"], Value::Null);
    assert_shown(&lake, &[(1, "a"), (2, "a")]);

    lake.append("in.jsonl", [event("c", Value::Null, json!({"id": 3, "first name": "b"}))]);
    upsert(&lake, &[], &[]);
    assert!(hudi_status(&lake)["obstacle"].as_str().unwrap().contains("`first name`"));
}

#[test]
fn another_writers_table_is_left_alone_and_write_only_is_refused() {
    let (lake, properties) = (Lake::new(), "lake/shop.db/t/.hoodie/hoodie.properties");
    upsert(&lake, &[(1, "a")], &[]);
    lake.write(properties, "hoodie.table.name=theirs");
    let outcome = lake.try_sync("in.jsonl", &["--primary-key=id", HUDI]);
    outcome.assert_failure(1, "a Hudi table of another writer", "move that table");
    upsert(&lake, &[(2, "b")], &["--views=none"]);
    assert_eq!(lake.file_names("shop.t", ".hoodie"), ["hoodie.properties"]);

    fs::remove_file(lake.folder.path().join(properties)).unwrap();
    let outcome = lake.try_sync("in.jsonl", &["--primary-key=id", HUDI, "--set=write-only=true"]);
    outcome.assert_failure(2, "a Hudi view needs compactions", "correct the options");
}

#[test]
fn the_view_on_s3() {
    let (_minio, environment) = start_minio();
    let lake = Lake { warehouse: "s3://lake/some/prefix".into(), environment, ..Lake::new() };
    let flags = [HUDI, "--set=partition=value", "--set=snapshot.num-retained.max=1"];
    upsert(&lake, &[(1, "a/b"), (2, "a/b"), (3, "c")], &flags);
    upsert(&lake, &[(2, "d"), (3, "d")], &flags);
    let mut rows = Reader::View(HudiRs).read(&lake, "shop", &[("t", None)]).remove(0);
    rows.sort_by_key(Value::to_string);
    assert_eq!(json!(rows), json!([["1", "a/b"], ["2", "d"], ["3", "d"]]));
}
