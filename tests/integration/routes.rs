//! Several source tables in one target: whatever happens to one of them, the others keep their rows.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Database, PipelineFixture, seed};

const SHARDS: &str = "CREATE TABLE t1 (id INT PRIMARY KEY, n INT); CREATE TABLE t2 (id INT PRIMARY KEY, n INT);
    INSERT INTO t1 VALUES (1, 1), (2, 2); INSERT INTO t2 VALUES (3, 3), (4, 4);";
const MERGE: &str = r"route: [{source-table: 'DB.t\d', sink-table: m.t}]";
const EVOLVE: &str = "pipeline: {schema.change.behavior: evolve}";

#[test]
fn truncating_dropping_or_copying_one_shard_leaves_the_others() {
    let fixture = PipelineFixture::new(Database::mysql(), SHARDS);
    fixture.write_pipeline(&format!("{MERGE}\n{EVOLVE}")).execute_and_run("");
    fixture.execute_and_run("TRUNCATE t1; INSERT INTO t1 VALUES (5, 5); UPDATE t2 SET n = 0 WHERE id = 3;");
    assert_eq!(fixture.rows("m.t"), "3,0 4,4 5,5");
    fixture.execute_and_run("ALTER TABLE t2 ADD d INT DEFAULT 7; ALTER TABLE t1 DROP n;");
    assert_eq!(fixture.rows("m.t"), "3,0,7 4,4,7 5,,");
    let log = fixture.execute_and_run("CREATE TABLE t3 LIKE t2; INSERT INTO t3 VALUES (6, 6, 6);");
    assert!(!log.repeated_work(), "{log}");
    fixture.execute_and_run("DROP TABLE t2;");
    assert_eq!(fixture.rows("m.t"), "5,, 6,6,6");
    fixture.lake.run(&["recopy", "lake", "m.t"]).assert_success();
    let log = fixture.execute_and_run("");
    assert!(log.recopies_of("t1") > 0 && log.recopies_of("t3") > 0, "{log}");
    assert_eq!(fixture.rows("m.t"), "5,, 6,6,6");
    let staged = fixture.lake.folder.path().join("lake/_inlet").join(&fixture.database.name);
    let files =
        crate::support::output_of(std::process::Command::new("find").arg(staged).args(["-name", "*.parquet"]), "");
    assert_eq!(files, "");
}

#[test]
fn lenient_keeps_a_lost_shards_rows_through_a_new_copy_of_another() {
    let fixture = PipelineFixture::new(Database::mysql(), SHARDS);
    fixture.write_pipeline(&format!("{MERGE}\npipeline: {{schema.change.behavior: lenient}}")).execute_and_run("");
    fixture.execute_and_run("DROP TABLE t1;");
    let log = fixture.execute_and_run("ALTER TABLE t2 MODIFY n VARCHAR(5); UPDATE t2 SET n = 'x' WHERE id = 3;");
    assert!(log.warned_about("merged into the existing rows"), "{log}");
    assert_eq!(fixture.rows("m.t"), "1,1 2,2 3,x 4,4");
    fixture.lake.run(&["recopy", "lake", "m.t"]).assert_success();
    fixture.execute_and_run("");
    assert_eq!(fixture.rows("m.t"), "3,x 4,4");
}

#[test]
fn verify_counts_the_rows_that_another_shard_shadows() {
    let fixture = PipelineFixture::new(Database::mysql(), &SHARDS.replace("(3, 3)", "(2, 3)"));
    fixture.write_pipeline(MERGE).execute_and_run("");
    let report = fixture.lake.run(&["verify", "p.yaml"]).assert_success().stdout;
    assert!(report.contains("m.t: matches the source in 3 rows, and lacks 1 row whose key another"), "{report}");
}

#[test]
fn shards_with_different_keys_are_refused() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE t1 (a int PRIMARY KEY); CREATE TABLE t2 (b int PRIMARY KEY);",
    );
    fixture.write_pipeline(MERGE).try_run(&[]).assert_failure(
        1,
        "the key of public.t2 is (b), and that of m.t",
        "primary-keys",
    );
    assert!(!fixture.lake.folder.path().join("lake/m.db").exists());
}

#[test]
fn a_stream_gets_every_shard_and_is_emptied_only_to_be_sent_whole() {
    let fixture = PipelineFixture::new(Database::mysql(), SHARDS);
    fixture.write_pipeline(&format!("{MERGE}\n{EVOLVE}\nsink: {{type: values}}"));
    let events = |sql: &str| {
        fixture.database.execute(sql);
        let printed = fixture.try_run(&[]).assert_success().stdout;
        (printed.matches("Truncate").count(), printed.rsplit("Truncate").next().unwrap().matches("op=INSERT").count())
    };
    assert_eq!(events(""), (0, 4));
    assert_eq!(events("CREATE TABLE t3 LIKE t1; INSERT INTO t3 VALUES (9, 9);").0, 0);
    assert_eq!(events("TRUNCATE t1;"), (1, 3));
}

/// The totals reveal any change that is lost or applied twice.
fn shards_and_totals_survive_kills(database: Database, seed: u64) {
    let (mut random, is_postgres) = (StdRng::seed_from_u64(seed), database.is_postgres());
    let create = |shard: u32| {
        let rows = Vec::from_iter((0..300).map(|id| format!("({}, {}, {id})", id * 3 + shard, id % 7))).join(", ");
        let identity = if is_postgres { format!("ALTER TABLE t{shard} REPLICA IDENTITY FULL;") } else { String::new() };
        format!(
            "BEGIN; CREATE TABLE t{shard} (id INT PRIMARY KEY, g INT, n INT); {identity} INSERT INTO t{shard} VALUES {rows}; COMMIT;"
        )
    };
    let fixture = PipelineFixture::new(database, &(create(0) + &create(1)));
    fixture.write_pipeline(&format!(
        r"  scan.incremental.snapshot.chunk.size: 40
transform: [{{source-table: 'DB.t\d', projection: 'id, g, n * 2 AS n', filter: n % 5 <> 0, primary-keys: 'g, id'}}]
route: [{{source-table: 'DB.t\d', sink-table: m.t}}]
{EVOLVE}"
    ));
    let rows = std::fs::read_to_string(fixture.lake.folder.path().join("p.yaml")).unwrap();
    let totals = rows.replace("'id, g, n * 2 AS n'", "'g, n * 2 AS n'").replace("m.t", "m.totals").replace(
        "primary-keys: 'g, id'",
        "primary-keys: g, table-options: 'merge-engine=aggregation,fields.n.aggregate-function=sum'",
    );
    fixture.lake.write("totals.yaml", &totals.replace("pipeline: {", "pipeline: {name: totals, "));
    let load = fixture.database.start_workload(|round| {
        let (shard, id) = (round % 2, round * 37 % 300 * 3 + round % 2);
        match round % 5 {
            0 => format!("DELETE FROM t{shard} WHERE id = {id};"),
            1 => format!("INSERT INTO t{shard} VALUES ({}, {}, {round});", 3000 + round * 3 + shard, round % 7),
            _ => format!("UPDATE t{shard} SET n = n + 1, g = {} WHERE id = {id};", round % 7),
        }
    });
    for round in 0..6 {
        let flags = ["--checkpoint-interval", "100ms", "--copy-rate", "600"];
        let mut running =
            ["p.yaml", "totals.yaml"].map(|file| fixture.lake.start(&[&["run", file], &flags[..]].concat()));
        match round {
            2 => drop(fixture.database.execute(&create(2))),
            4 => drop(fixture.database.execute("TRUNCATE TABLE t1;")),
            _ => {}
        }
        std::thread::sleep(Duration::from_millis(random.random_range(200..1400)));
        running.iter_mut().for_each(|process| process.assert_running());
    }
    drop(load);
    fixture.execute_and_run("");
    fixture.lake.run(&["run", "totals.yaml", "--once"]).assert_success();
    let all = "(SELECT * FROM t0 UNION ALL SELECT * FROM t1 UNION ALL SELECT * FROM t2) t WHERE n % 5 <> 0";
    assert_eq!(fixture.rows("m.t"), fixture.source_rows(&format!("SELECT id, g, n * 2 FROM {all}")));
    assert_eq!(fixture.rows("m.totals"), fixture.source_rows(&format!("SELECT g, sum(n * 2) FROM {all} GROUP BY 1")));
}

#[test]
fn shards_and_their_totals_stay_exact_through_kills() {
    shards_and_totals_survive_kills(Database::postgres(), seed());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn shards_and_their_totals_stay_exact_through_many_kills() {
    let seed = seed();
    for round in 0..6 {
        shards_and_totals_survive_kills(Database::mysql(), seed.wrapping_add(round));
        shards_and_totals_survive_kills(Database::postgres(), seed.wrapping_add(round));
    }
}
