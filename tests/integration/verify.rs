//! `inlet verify` and `--repair`. `cases.rs` and `flink_cases.rs` also run `verify` on every type and change they
//! cover.

use bson::doc;

use crate::support::{
    Database, Lake, MongoDatabase, Outcome, PipelineFixture, Reader, ViewReader, assert_mirrors, wait_until,
};

const ROWS: u32 = 20_000;

#[track_caller]
fn assert_says(outcome: Outcome, code: i32, lines: &[&str]) {
    let report = format!("{}{}", outcome.stdout, outcome.stderr);
    assert!(
        outcome.code == Some(code) && lines.iter().all(|line| report.contains(line)),
        "{:?}: {report}",
        outcome.code
    );
}

fn with_rows(database: Database) -> Database {
    let digits = "(SELECT 0 AS d UNION SELECT 1 UNION SELECT 2 UNION SELECT 3 UNION SELECT 4 UNION SELECT 5 UNION SELECT 6 UNION SELECT 7 UNION SELECT 8 UNION SELECT 9)";
    database.execute(&format!(
        "CREATE TABLE t (name VARCHAR(9), id INT, n INT, note TEXT, PRIMARY KEY (name, id)); CREATE TABLE bag (n INT, s TEXT); {}
         INSERT INTO t SELECT CASE WHEN e.d = 0 THEN 'a' ELSE 'B' END, a.d + 10 * b.d + 100 * c.d + 1000 * d.d + 10000 * e.d, 0, 'x'
         FROM {digits} a, {digits} b, {digits} c, {digits} d, {digits} e WHERE e.d < {};
         CREATE INDEX by_id ON t (id); INSERT INTO bag VALUES (-1, 'one'), (-1, 'one'), (-1, 'one'), (-2, 'two');",
        if database.is_postgres() { "ALTER TABLE bag REPLICA IDENTITY FULL;" } else { "" },
        ROWS / 10_000
    ));
    database
}

/// Scattered updates, a row that changes constantly, and rows that are inserted and deleted between two checkpoints.
fn traffic(round: u32) -> String {
    let (id, guest) = (100 + round * 7919 % 9000, ROWS + round % 3);
    format!(
        "INSERT INTO t VALUES ('c', {guest}, 0, NULL); INSERT INTO bag VALUES ({0}, NULL); UPDATE t SET n = n + 1 WHERE id IN (0, {id});
         UPDATE t SET name = CASE WHEN name = 'a' THEN 'z' ELSE 'a' END WHERE id = {id} + 1;
         DELETE FROM t WHERE id = {guest}; DELETE FROM bag WHERE n = {0};",
        round % 2
    )
}

fn under_writes(database: Database, flags: &[&str], readers: &[Reader], passes: u32) {
    let (database, lake) = (with_rows(database), Lake::new());
    let (url, table) = (database.url(), database.lake_table("t"));
    // The interval is so long that a checkpoint happens only when `verify` requests one.
    let mut pipeline = lake.start(&[&["sync", &url, &lake.warehouse, "--checkpoint-interval=1h"], flags].concat());
    lake.wait_for(&format!("SELECT count(*) FROM {table}"), &ROWS.to_string());
    lake.wait_for(&format!("SELECT count(*) FROM {}", database.lake_table("bag")), "4");
    let load = database.start_workload(|round| {
        std::thread::sleep(std::time::Duration::from_millis(5));
        traffic(round)
    });
    for _ in 0..passes {
        assert_says(lake.verify(&url, &[]), 0, &[&format!("{table}: equal"), "bag: equal"]);
    }
    database.execute_unlogged(
        "UPDATE t SET n = 5, note = NULL WHERE id = 19998; DELETE FROM t WHERE id = 12345; INSERT INTO t VALUES ('a', -1, 0, 'new');
         DELETE FROM bag WHERE n = -1; INSERT INTO bag VALUES (-1, 'one'), (-2, 'two');",
    );
    let found = [
        "  name=B, id=19998: differs in n, note\n",
        "  name=B, id=12345: only in the lake\n",
        "  name=a, id=-1: missing from the lake\n",
        "  n=-1, s=one: only in the lake\n",
        "  n=-2, s=two: missing from the lake\n",
    ];
    assert_says(
        lake.verify(&url, &[]),
        1,
        &[&found[..], &[".t: differs in 3 rows", "bag: differs in 3 rows", "add --repair"]].concat(),
    );
    assert_says(
        lake.verify(&url, &["--repair"]),
        0,
        &[&found[..], &[".t: repaired 3 rows", "bag: repaired 3 rows", ".t: equal"]].concat(),
    );
    pipeline.assert_running();
    drop(load);
    assert!(!pipeline.stop().recopied_any());
    lake.sync(&url, flags);
    assert_mirrors(&lake, &database, readers);
    assert_eq!(lake.file_names(&table, "consumer").len(), 1);
}

#[test]
fn postgres_under_writes_raises_no_false_alarm_and_is_repaired_in_its_views_too() {
    under_writes(Database::postgres(), &["--views=delta"], &[Reader::Inlet, Reader::View(ViewReader::DeltaLake)], 1);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn mysql_under_writes_raises_no_false_alarm_and_is_repaired() {
    under_writes(Database::mysql(), &[], &[Reader::Inlet, Reader::Rust], 1);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn many_passes_under_writes() {
    under_writes(Database::mysql_with_gtids(), &["--set=changelog-producer=lookup"], &Reader::ALL, 8);
    under_writes(Database::mariadb(), &["--set=bucket=-1"], &Reader::ALL, 8);
}

#[test]
fn it_follows_routes_and_transforms_and_says_what_it_leaves_out() {
    let fixture = PipelineFixture::new(
        Database::mysql(),
        r#"CREATE TABLE s1 (id INT PRIMARY KEY, mail TEXT, doc JSON); CREATE TABLE s2 LIKE s1; CREATE TABLE sales (id INT PRIMARY KEY, n INT);
           INSERT INTO s1 VALUES (1, 'a', '{"a": [1, 2]}'), (2, 'b', NULL), (-1, 'hidden', NULL); INSERT INTO s2 VALUES (1, 'c', NULL);"#,
    );
    fixture.write_pipeline(
        r"transform:
  - source-table: DB.s\d
    projection: id, __table_name__ AS shard, UPPER(mail) AS mail, doc, NOW() AS seen
    filter: id > 0
    primary-keys: shard, id
  - source-table: DB.sales
    table-options: merge-engine=aggregation,fields.n.aggregate-function=sum
route:
  - {source-table: 'DB.s\d', sink-table: all.shards}",
    );
    fixture.execute_and_run("");
    fixture.execute_and_run(r#"INSERT INTO s2 VALUES (2, 'd', '{"a": [1, 2]}');"#);
    let (lake, database) = (&fixture.lake, &fixture.database);
    let verify = |flags: &[&str]| lake.run(&[&["verify", "p.yaml"], flags].concat());
    assert_says(verify(&[]), 0, &["all.shards: equal, 4 rows", "sales: not compared, because its merge engine"]);
    verify(&["--tables=sales"]).assert_failure(1, "no table was compared", "status");
    lake.verify(&database.url(), &[]).assert_failure(2, "the pipeline sends", "pipeline file");

    database.execute_unlogged(
        "UPDATE s1 SET mail = UPPER(mail); UPDATE s1 SET id = -2 WHERE id = 2; UPDATE s2 SET mail = 'e' WHERE id = 1;",
    );
    assert_says(
        verify(&[]),
        1,
        &["differs in 2 rows", "shard=s1, id=2: only in the lake", "shard=s2, id=1: differs in mail\n"],
    );
    assert_says(verify(&["--repair"]), 0, &["repaired 2 rows"]);
    assert_eq!(lake.sql("SELECT mail FROM all.shards WHERE seen IS NOT NULL ORDER BY mail"), "A D E");

    database.execute_unlogged("ALTER TABLE s2 ADD n INT;");
    assert_says(
        verify(&["--repair"]),
        1,
        &["has a column `n` that the pipeline does not know", "will be copied again"],
    );
    assert!(fixture.execute_and_run("").recopied_any());
    assert_says(verify(&[]), 0, &["all.shards: equal, 3 rows"]);
}

#[test]
fn the_values_that_a_shard_has_lost_are_no_finding_and_outlive_a_repair() {
    let fixture = PipelineFixture::new(
        Database::mysql(),
        "CREATE TABLE s1 (id INT PRIMARY KEY, n INT, note TEXT, own INT); CREATE TABLE s2 (id INT PRIMARY KEY, n INT, note TEXT);
         INSERT INTO s1 VALUES (1, 0, 'filled', 0); INSERT INTO s2 VALUES (2, 0, 'kept');",
    );
    fixture.write_pipeline("route:\n  - {source-table: 'DB.s\\d', sink-table: all.shards}");
    fixture.execute_and_run("");
    fixture.execute_and_run("ALTER TABLE s2 DROP note;");
    assert_says(fixture.lake.run(&["verify", "p.yaml"]), 0, &["equal, 2 rows"]);
    fixture.database.execute_unlogged("UPDATE s1 SET own = 1; UPDATE s2 SET n = 1;");
    assert_says(fixture.lake.run(&["verify", "p.yaml", "--repair"]), 0, &["repaired 2 rows"]);
    assert_eq!(fixture.lake.sql("SELECT id, n, note, own FROM all.shards ORDER BY id"), "1,0,filled,1 2,1,kept,");
}

#[test]
fn a_collection_is_compared_with_a_running_and_with_a_stopped_pipeline() {
    let (mongo, lake) = (MongoDatabase::shared(), Lake::new());
    mongo.insert("items", (0..10_000).map(|id| doc! {"_id": id, "n": 0, "tags": ["a", id]}));
    let pipeline = lake.start(&["sync", &mongo.url(), &lake.warehouse, "--checkpoint-interval=1h"]);
    wait_until("the copy ends", || lake.status()["tables"][0]["state"] == "current");
    mongo.update("items", doc! {"_id": 9000}, doc! {"$set": {"n": 1}});
    mongo.delete("items", doc! {"_id": 1});
    assert_says(lake.verify(&mongo.url(), &[]), 0, &["items: equal, 9,999 rows"]);
    mongo.update("items", doc! {"_id": 2}, doc! {"$set": {"late": true}});
    assert_says(lake.verify(&mongo.url(), &[]), 0, &["items: equal, 9,999 rows"]);
    pipeline.stop();

    mongo.update("items", doc! {"_id": 9001}, doc! {"$set": {"n": 2}});
    assert_says(lake.verify(&mongo.url(), &[]), 1, &["_id=9001: differs in n\n", "the pipeline is not running"]);
    assert_says(lake.verify(&mongo.url(), &["--repair"]), 0, &["repaired 1 row\n"]);
    assert_eq!(lake.sql(&format!("SELECT sum(n) FROM {}", mongo.table("items"))), "3");
    lake.verify("in.jsonl", &[]).assert_failure(2, "no rows to compare", "MongoDB, MySQL and Postgres");
}
