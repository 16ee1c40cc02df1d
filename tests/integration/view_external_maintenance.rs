//! The maintenance that other platforms run on Delta and Iceberg tables does not damage the Paimon table.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::changes::{event, upsert};
use crate::support::ViewReader::{DeltaLake, DuckCatalog, DuckDelta, PyIcebergCatalog, SparkCatalog, SparkDelta};
use crate::support::{
    Lake, Reader, as_readers, assert_rows, catalog_url, engine_command, fetch, file_checksums, output_of, project_path,
    start_minio, tool_path,
};

/// Creates the table `shop.t` with a tag, deletion vectors if its options allow, and files that its Delta log has
/// removed.
fn fill(lake: &Lake, flags: &[&str]) {
    upsert(lake, &[(1, "a"), (2, "a"), (3, "a")], &[&["--views=iceberg,delta"], flags].concat());
    lake.table_command("tag shop.t first");
    upsert(lake, &[(2, "b")], &[]);
    lake.table_command("compact");
    lake.append("in.jsonl", [event("d", json!({"id": 3}), Value::Null)]);
    upsert(lake, &[(4, "b")], &[]);
}

fn rows() -> [Value; 3] {
    [json!(["1", "a"]), json!(["2", "b"]), json!(["4", "b"])]
}

/// Returns the answer to each operation.
fn maintain_with_deltalake(lake: &Lake, table: &str, version: Option<&str>) -> Vec<String> {
    let mut python = Command::new(tool_path("views/bin/python"));
    python.arg(project_path("tests/readers/maintain_views.py")).arg(lake.table_folder(table)).args(version);
    python.envs(lake.environment.clone()).env("NO_PROXY", "127.0.0.1").env("AWS_EC2_METADATA_DISABLED", "true");
    output_of(&mut python, "").lines().map(String::from).collect()
}

const ALL_REFUSED: [&str; 4] = ["lite vacuum: refused", "full vacuum: refused", "optimize: refused", "delete: refused"];

#[track_caller]
fn assert_all_are_left(lake: &Lake, before: &BTreeMap<PathBuf, u32>) {
    let after = file_checksums(&lake.warehouse);
    assert_eq!(before.iter().find(|(path, digest)| after.get(*path) != Some(digest)), None);
}

#[track_caller]
fn assert_history_is_whole(lake: &Lake) {
    lake.table_command("fsck");
    lake.table_command("fsck --tag first");
    assert_eq!(lake.sql("SELECT * FROM shop.t VERSION AS OF 'first' ORDER BY id"), "1,a 2,a 3,a");
}

#[test]
fn deltalake_deletes_and_changes_no_file() {
    for flags in [&[][..], &["--set=changelog-producer=full-compaction"]] {
        let lake = Lake::new();
        fill(&lake, flags);
        let before = file_checksums(&lake.warehouse);
        assert_eq!(maintain_with_deltalake(&lake, "shop.t", None), ALL_REFUSED);
        assert_eq!(file_checksums(&lake.warehouse), before);
        assert_history_is_whole(&lake);
        assert_rows(&lake, "shop.t", &[&as_readers(&[DeltaLake, DuckDelta])[..], &[Reader::Rust]].concat(), &rows());
    }
}

#[test]
fn deltalake_deletes_nothing_on_s3() {
    let (_minio, environment) = start_minio();
    let lake = Lake { warehouse: "s3://lake/some/prefix".into(), environment, ..Lake::new() };
    fill(&lake, &[]);
    assert_eq!(maintain_with_deltalake(&lake, "shop.t", None), ALL_REFUSED);
    assert_history_is_whole(&lake);
    for reader in as_readers(&[DeltaLake, DuckDelta]) {
        let mut found = reader.read(&lake, "shop", &[("t", None)]).remove(0);
        found.sort_by_key(Value::to_string);
        assert_eq!(found, rows());
    }
}

/// Trino, Presto and StarRocks look for orphans below the location, and delete them without a commit.
#[test]
fn the_location_that_the_catalog_reports_holds_no_file_of_the_paimon_table() {
    let lake = Lake::new();
    fill(&lake, &[]);
    let catalog = lake.start(&["serve", &lake.warehouse, "--listen", "0"]);
    let (_, answer) = fetch(&format!("{}/v1/namespaces/shop/tables/t", catalog_url(&catalog)), "");
    let answer: Value = answer.parse().unwrap();
    assert_rows(&lake, "shop.t", &as_readers(&[DuckCatalog, PyIcebergCatalog]), &rows());
    std::fs::remove_dir_all(answer["metadata"]["location"].as_str().unwrap().strip_prefix("file://").unwrap()).unwrap();
    assert_history_is_whole(&lake);
}

/// Release 0.1 has written this lake. Its table `t` has deletion vectors, and `plain` has no table feature.
fn released_lake() -> Lake {
    let lake = Lake::new();
    output_of(
        Command::new("cp").arg("-R").arg(project_path("tests/stored/1/delta_views/.")).arg(lake.folder.path()),
        "",
    );
    lake
}

#[test]
fn a_view_of_release_0_1_is_guarded_by_the_next_start() {
    let unguarded = released_lake();
    assert!(maintain_with_deltalake(&unguarded, "shop.plain", None).contains(&"full vacuum: done".into()));
    assert_eq!(unguarded.file_names("shop.plain", "schema"), [""; 0]);

    let lake = released_lake();
    upsert(&lake, &[], &[]);
    let before = file_checksums(&lake.warehouse);
    for table in ["shop.t", "shop.plain"] {
        // A job may have opened the table before the upgrade.
        for version in [None, Some("1")] {
            let answers = maintain_with_deltalake(&lake, table, version);
            assert!(answers.contains(&"full vacuum: refused".into()), "{answers:?}");
        }
    }
    assert_all_are_left(&lake, &before);
    assert_history_is_whole(&lake);

    upsert(&lake, &[(4, "c")], &[]);
    let delta = as_readers(&[DeltaLake, DuckDelta]);
    assert_rows(&lake, "shop.t", &delta, &[json!(["1", "a"]), json!(["2", "b"]), json!(["3", "a"]), json!(["4", "c"])]);
    assert_rows(&lake, "shop.plain", &delta, &[json!(["1", "a"]), json!(["2", "b"])]);
}

#[test]
fn a_view_of_release_0_1_is_guarded_though_its_table_has_left_the_pipeline() {
    let lake = released_lake();
    let record = lake.folder.path().join("lake/_inlet/in/checkpoint-9");
    let listed = r#"{"database":"shop","table":"plain","phase":"live","snapshot":6},"#;
    let text = std::fs::read_to_string(&record).unwrap();
    assert!(text.contains(listed));
    std::fs::write(record, text.replace(listed, "")).unwrap();
    upsert(&lake, &[], &["--exclude=plain"]);
    assert_eq!(maintain_with_deltalake(&lake, "shop.plain", None), ALL_REFUSED);
    lake.table_command("fsck shop.plain");
}

/// Each statement must be refused, with a cause that has the given words.
#[track_caller]
fn assert_spark_refuses(lake: &Lake, statements: &[(String, &str)]) {
    let catalog = lake.start(&["serve", &lake.warehouse, "--listen", "0"]);
    let mut spark = engine_command("RunSparkSql", &["spark"]);
    spark.args([&lake.warehouse, &catalog_url(&catalog)]).current_dir(&lake.folder).env("SPARK_LOCAL_IP", "127.0.0.1");
    let before = file_checksums(&lake.warehouse);
    let answers = output_of(&mut spark, &String::from_iter(statements.iter().map(|(sql, _)| format!("{sql}\n"))));
    assert_eq!(answers.lines().count(), statements.len());
    for ((sql, cause), answer) in statements.iter().zip(answers.lines()) {
        assert!(answer.starts_with("refused") && answer.contains(cause), "{sql}: {answer}");
    }
    // Spark's `OPTIMIZE` writes a file of its own before its commit is refused.
    assert_all_are_left(lake, &before);
}

const VACUUMS: [&str; 3] = ["VACUUM # RETAIN 0 HOURS", "VACUUM # LITE RETAIN 0 HOURS", "VACUUM # FULL"];

fn on_delta_view(lake: &Lake, table: &str, statements: &[&str]) -> Vec<(String, &'static str)> {
    let name = format!("delta.`{}`", lake.table_folder(table).display());
    statements.iter().map(|sql| (sql.replace('#', &name), "inletReadOnly")).collect()
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn spark_deletes_and_overwrites_no_file() {
    let lake = Lake::new();
    fill(&lake, &[]);
    let mut statements = on_delta_view(&lake, "shop.t", &[&VACUUMS[..], &["OPTIMIZE #"]].concat());
    // The Hadoop catalog finds the view next to the data, and uses the name of the database's folder as the namespace.
    for (catalog, table) in [("hadoop", "`shop.db`.t"), ("rest", "shop.t")] {
        let future = "older_than => TIMESTAMP '2999-01-01 00:00:00'";
        let calls = [
            format!("CALL {catalog}.system.expire_snapshots(table => '{table}', {future}, retain_last => 1)"),
            format!("CALL {catalog}.system.remove_orphan_files(table => '{table}')"),
            format!("DROP TABLE {catalog}.{table} PURGE"),
        ];
        statements.extend(calls.map(|sql| (sql, "GC is disabled")));
    }
    assert_spark_refuses(&lake, &statements);
    assert_history_is_whole(&lake);
    let spark_delta = Reader::View(SparkDelta);
    assert_rows(&lake, "shop.t", &[spark_delta, Reader::View(SparkCatalog), Reader::Java], &rows());

    let lake = released_lake();
    upsert(&lake, &[], &[]);
    assert_spark_refuses(&lake, &["shop.t", "shop.plain"].map(|table| on_delta_view(&lake, table, &VACUUMS)).concat());
    assert_rows(&lake, "shop.plain", &[spark_delta], &[json!(["1", "a"]), json!(["2", "b"])]);
}
