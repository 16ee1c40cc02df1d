//! Warehouses on HDFS, Azure and OSS. The server for OSS is a stand-in that we wrote from its documentation.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::changes::upsert;
use crate::support::{CatalogClient, Database, Lake, Reader, TestStore, assert_mirrors};

const TOTALS: &str = "SELECT count(*) || ',' || sum(n) || ',' || min(noise) FROM public.t";

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

/// Asserts that every data file, snapshot and schema that other programs would see is complete.
fn assert_no_partial_files(copy: &Lake) {
    let mut checked = 0;
    for path in files_below(Path::new(&copy.warehouse)) {
        let (name, bytes) = (path.file_name().unwrap().to_str().unwrap(), fs::read(&path).unwrap());
        let is_complete = match name.split('-').next().unwrap() {
            "data" => bytes.len() > 4 && bytes.ends_with(b"PAR1"),
            "snapshot" | "schema" => serde_json::from_slice::<Value>(&bytes).is_ok(),
            _ => continue,
        };
        assert!(is_complete, "{}", path.display());
        checked += 1;
    }
    assert!(checked > 0);
}

/// Takes a warehouse through kills, fencing, maintenance and its removal. Apache's readers check a copy of it.
fn run_whole_life(store: &TestStore) {
    let (database, lake) = (Database::postgres(), store.lake());
    // `t` is large and random enough to need an upload in parts. The other table has names that need escaping.
    database.execute(
        r#"CREATE TABLE t (id INT PRIMARY KEY, n INT, noise TEXT);
           INSERT INTO t SELECT i, 0, (SELECT string_agg(md5(i || '-' || j), '') FROM generate_series(1, 50) j) FROM generate_series(1, 10000) i;
           CREATE TABLE "a b+c" (part TEXT, id INT, PRIMARY KEY (part, id));
           INSERT INTO "a b+c" VALUES ('x y+z', 1), ('12:30/100%&', 2);"#,
    );
    let (url, flags) = (database.url(), ["--views=iceberg,delta", "--set=public.a b+c:partition=part"]);
    let expected = || format!("\"{}\"", database.execute(TOTALS));
    let change = |round: u32| {
        database.execute(&format!(
            "UPDATE t SET n = n + {round} WHERE id % 70 = {round}; DELETE FROM t WHERE id % 100 = {round};"
        ));
    };
    for round in 1..=3 {
        let _killed = lake.start_sync(&url, &flags);
        lake.wait_for(TOTALS, &expected());
        change(round);
        std::thread::sleep(std::time::Duration::from_millis(u64::from(round) * 150));
    }
    assert_no_partial_files(&store.download());

    let first = lake.start_sync(&url, &flags);
    change(4);
    lake.wait_for(TOTALS, &expected());
    lake.sync(&url, &flags);
    first.wait().assert_failure(1, "another process has taken over", "one process");
    for command in ["compact", "expire --keep=1", "clean --older-than=0s", "fsck"] {
        lake.table_command(command);
    }
    assert_mirrors(&store.download(), &database, &Reader::ALL);

    lake.run(&["teardown", &url, &lake.warehouse, "--forget"]).assert_success();
    lake.table_command("drop public.*");
    let left = lake.try_table_command("list");
    assert!(left.code == Some(1) && left.stdout.is_empty(), "{}{}", left.stdout, left.stderr);
}

#[test]
fn a_warehouse_on_hdfs_lives_its_whole_life() {
    run_whole_life(&TestStore::hdfs());
}

#[test]
fn a_warehouse_on_azure_lives_its_whole_life() {
    run_whole_life(&TestStore::azure());
}

#[test]
fn a_warehouse_on_the_stand_in_for_oss_lives_its_whole_life() {
    run_whole_life(&TestStore::oss(&[]));
}

#[test]
fn hdfs_is_found_through_hadoops_configuration_and_may_restart() {
    let store = TestStore::hdfs();
    let (direct, mut named) = (store.lake(), store.lake());
    // The name service's first NameNode is down, since nothing listens on port 1.
    let properties = [
        ("fs.defaultFS", "hdfs://lakes".to_owned()),
        ("dfs.ha.namenodes.lakes", "down,up".into()),
        ("dfs.namenode.rpc-address.lakes.down", "127.0.0.1:1".into()),
        ("dfs.namenode.rpc-address.lakes.up", format!("127.0.0.1:{}", store.port)),
    ];
    let xml = properties.map(|(name, value)| format!("<property><name>{name}</name><value>{value}</value></property>"));
    named.write("hadoop/core-site.xml", &format!("<configuration>{}</configuration>", xml.concat()));
    named.environment.push(("HADOOP_CONF_DIR", "hadoop".into()));
    named.warehouse = "hdfs://lakes/some/prefix".into();

    named.append("in.jsonl", [json!({"id": 1})]);
    let pipeline = named.start_sync("in.jsonl", &[]);
    direct.wait_for("SELECT id FROM default.in", "1");
    store.restart_hdfs();
    named.append("in.jsonl", [json!({"id": 2})]);
    direct.wait_for("SELECT id FROM default.in ORDER BY id", "1 2");
    pipeline.stop();
    named.warehouse = "hdfs:///some/prefix".into();
    assert_eq!(named.sql("SELECT count(*) FROM default.in"), "2");

    named.environment.push(("HADOOP_USER_NAME", "stranger".into()));
    named.append("other.jsonl", [json!({"id": 1})]);
    named.try_sync("other.jsonl", &[]).assert_failure(1, "Permission denied", "HADOOP_USER_NAME");
    // The pipeline and its table are named after the file. Only the table's name is escaped.
    direct.append("a:b.jsonl", [json!({"id": 3})]);
    direct.try_sync("a:b.jsonl", &[]).assert_failure(1, "a:b", "no colon");
    direct.sync("a:b.jsonl", &["--name=plain"]);
    assert_eq!(direct.sql(r#"SELECT id FROM default."a:b""#), "3");
}

#[test]
fn unfinished_files_on_hdfs_are_hidden_from_readers_and_cleaned_up() {
    let store = TestStore::hdfs();
    let lake = store.lake();
    upsert(&lake, &[(1, "a")], &[]);
    let table = "/some/prefix/shop.db/t";
    lake.write("t/bucket-0/.data-killed.parquet#7", "PAR1");
    lake.write("t/snapshot/.snapshot-2#7", "{");
    store.hadoop_fs(&["-put", "-f", lake.folder.path().join("t").to_str().unwrap(), "/some/prefix/shop.db"]);
    let has_leftover = || store.hadoop_fs(&["-ls", &format!("{table}/bucket-0")]).contains("killed");
    assert!(has_leftover());

    upsert(&lake, &[(2, "b")], &[]);
    let read = json!({"do": "read", "database": "shop", "table": "t"});
    let rows = CatalogClient::Java.ask(&json!({"warehouse": lake.warehouse}), &read);
    assert_eq!(rows, json!([["1", "a"], ["2", "b"]]));
    lake.table_command("clean --older-than=0s");
    assert!(!has_leftover());
}

#[test]
fn azure_needs_an_account_in_the_url_and_the_right_key() {
    let store = TestStore::azure();
    let mut lake = store.lake();
    upsert(&lake, &[(1, "a")], &["--views=iceberg"]);
    let metadata = store.download().metadata("shop.t", "metadata");
    assert_eq!(metadata[0]["location"], format!("{}/shop.db/t", lake.warehouse));
    // The older scheme names the same files.
    let mut older = Lake { warehouse: "az://lake/some/prefix".into(), ..store.lake() };
    older.environment.push(("AZURE_STORAGE_ACCOUNT_NAME", "tester".into()));
    assert_eq!(older.sql("SELECT value FROM shop.t"), "a");

    older.warehouse = "abfss://lake/some/prefix".into();
    older.try_table_command("list").assert_failure(2, "both a container and an account", "CONTAINER@ACCOUNT");
    lake.environment.push(("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=".into()));
    lake.try_table_command("list").assert_failure(1, "403", "credentials");
}

#[test]
fn oss_is_refused_with_versioning_or_without_the_right_credentials() {
    let store = TestStore::oss(&["versioned"]);
    let mut lake = store.lake();
    lake.append("in.jsonl", [json!({"id": 1})]);
    lake.try_sync("in.jsonl", &[]).assert_failure(1, "ignores conditional writes", "versioning");

    // The stand-in repeats the session token in its refusal. That token has the password, which must not be printed.
    lake.environment.push(("OSS_ACCESS_KEY_SECRET", "wrong".into()));
    lake.try_sync("in.jsonl", &[]).assert_failure(1, "SignatureDoesNotMatch", "credentials");
    lake.environment.push(("OSS_ACCESS_KEY_SECRET", String::new()));
    lake.try_sync("in.jsonl", &[]).assert_failure(2, "needs credentials", "OSS_ACCESS_KEY_SECRET");
}
