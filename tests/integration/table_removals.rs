//! What truncates, drops and renames do under a pipeline file's default behaviour, and under `lenient`.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Database, Lake, PipelineFixture};

const TABLES: &str = "CREATE TABLE emptied (id INT PRIMARY KEY); CREATE TABLE dropped (id INT PRIMARY KEY);
    INSERT INTO emptied VALUES (1), (2); INSERT INTO dropped VALUES (1), (2);";

/// The ids that each of a table's tags holds, oldest first. None of the tags may expire.
#[track_caller]
fn kept(lake: &Lake, table: &str) -> Vec<String> {
    let read = |file: String| {
        let tag: Value =
            serde_json::from_slice(&fs::read(lake.table_folder(table).join("tag").join(&file)).unwrap()).unwrap();
        assert!(tag["tagTimeRetained"].is_null(), "{tag}");
        (tag["id"].as_i64(), lake.sql(&format!("SELECT id FROM {table} VERSION AS OF '{}' ORDER BY id", &file[4..])))
    };
    let mut tags = Vec::from_iter(lake.file_names(table, "tag").into_iter().map(read));
    tags.sort();
    tags.into_iter().map(|(_, ids)| ids).collect()
}

#[test]
fn by_default_they_are_followed_and_a_tag_keeps_every_row() {
    for (database, options) in [
        (Database::mysql(), "bucket: 2"),
        (Database::mysql(), "changelog-producer: lookup"),
        (Database::postgres(), "deletion-vectors.enabled: true"),
    ] {
        let fixture = PipelineFixture::new(database, TABLES);
        let [emptied, dropped] = ["emptied", "dropped"].map(|table| fixture.database.lake_table(table));
        fixture.write_pipeline(&format!(
            "sink: {{type: paimon, catalog.properties.warehouse: lake, table.properties.{options}}}"
        ));
        fixture.execute_and_run("");
        fixture.execute_and_run(
            "INSERT INTO emptied VALUES (3); TRUNCATE emptied; INSERT INTO emptied VALUES (4); TRUNCATE emptied;
             INSERT INTO emptied VALUES (5); DROP TABLE dropped;",
        );
        assert_eq!(fixture.rows("DB.emptied"), "5");
        assert_eq!(fixture.lake.status()["tables"][0]["state"], "dropped");
        assert!(fixture.lake.run(&["verify", "p.yaml"]).assert_success().stdout.contains("emptied: equal, 1 row"));

        fixture.execute_and_run("CREATE TABLE dropped (id INT PRIMARY KEY); INSERT INTO dropped VALUES (7);");
        fixture.lake.table_command("expire --keep 1 --older-than 0s");
        fixture.lake.table_command("clean --older-than 0s");
        fixture.lake.table_command("fsck");
        assert_eq!([kept(&fixture.lake, &emptied), kept(&fixture.lake, &dropped)], [vec!["1 2 3", "4"], vec!["1 2"]]);
    }
}

#[test]
fn a_table_that_is_dropped_and_created_again_within_a_checkpoint_keeps_its_rows_in_a_tag() {
    // inlet reads Postgres's log with the current catalog, which no longer has the table that received the third row.
    for (database, ids) in [(Database::mysql(), "1 2 3"), (Database::postgres(), "1 2")] {
        let fixture = PipelineFixture::new(database, TABLES);
        fixture.write_pipeline("").execute_and_run("");
        fixture.execute_and_run(
            "INSERT INTO dropped VALUES (3); DROP TABLE dropped;
             CREATE TABLE dropped (id INT PRIMARY KEY, n INT); INSERT INTO dropped VALUES (9, 9);",
        );
        assert_eq!(fixture.rows("DB.dropped"), "9,9");
        assert_eq!(kept(&fixture.lake, &fixture.database.lake_table("dropped")), [ids]);
    }
}

#[test]
fn a_truncate_among_messages_is_followed_too() {
    let lake = Lake::new();
    lake.write(
        "p.yaml",
        "source: {type: file, path: in.jsonl, format: debezium-json, primary-key: id}
sink: {type: paimon, catalog.properties.warehouse: lake}",
    );
    let event = |op: &str, after: Value| json!({"op": op, "after": after, "source": {"db": "d", "table": "t"}});
    lake.append("in.jsonl", [event("c", json!({"id": 1})), event("t", Value::Null), event("c", json!({"id": 2}))]);
    lake.run(&["run", "p.yaml", "--once"]).assert_success();
    assert_eq!((lake.sql("SELECT id FROM d.t"), kept(&lake, "d.t")), ("2".into(), vec!["1".into()]));
}

#[test]
fn the_rows_of_a_truncated_shard_stay_in_a_tag() {
    let fixture =
        PipelineFixture::new(Database::mysql(), &TABLES.replace("dropped VALUES (1), (2)", "dropped VALUES (3)"));
    fixture.write_pipeline(r"route: [{source-table: 'DB.\.*', sink-table: m.t}]").execute_and_run("");
    fixture.execute_and_run("TRUNCATE emptied;");
    assert_eq!((fixture.rows("m.t"), kept(&fixture.lake, "m.t")), ("3".into(), vec!["1 2 3".into()]));
}

#[test]
fn lenient_keeps_the_rows_and_verify_counts_them() {
    let fixture = PipelineFixture::new(Database::mysql(), TABLES);
    fixture.write_pipeline("pipeline: {schema.change.behavior: lenient}").execute_and_run("");
    fixture.execute_and_run("TRUNCATE emptied; INSERT INTO emptied VALUES (2), (3); DROP TABLE dropped;");
    assert_eq!([fixture.rows("DB.emptied"), fixture.rows("DB.dropped")], ["1 2 3", "1 2"]);
    let report = fixture.lake.run(&["verify", "p.yaml"]).assert_success().stdout;
    assert!(report.contains("emptied: matches the source in 2 rows, and has kept 1 row that"), "{report}");
    assert!(report.contains("dropped: matches the source in 0 rows, and has kept 2 rows that"), "{report}");
    assert!(!report.contains("equal"), "{report}");
}

#[test]
fn by_default_a_column_has_the_sources_values_under_its_present_name() {
    for database in [Database::mysql(), Database::postgres()] {
        let fixture = PipelineFixture::new(
            database,
            "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT); INSERT INTO t VALUES (1, 10, 20);",
        );
        fixture.write_pipeline("").execute_and_run("");
        fixture.execute_and_run("ALTER TABLE t RENAME COLUMN a TO c; ALTER TABLE t DROP COLUMN b;");
        assert_eq!(
            (fixture.column_types("DB.t"), fixture.rows("DB.t")),
            ("id INT, a INT, b INT, c INT".into(), "1,10,20,10".into())
        );
        fixture.execute_and_run("UPDATE t SET c = 11;");
        fixture.execute_and_run("ALTER TABLE t RENAME COLUMN c TO a;");
        fixture.execute_and_run("ALTER TABLE t ADD c INT;");
        assert_eq!(fixture.rows("DB.t"), "1,11,,");
        fixture.lake.run(&["verify", "p.yaml"]).assert_success();
    }
}

#[test]
fn a_column_that_one_shard_renames_has_that_shards_values() {
    let fixture = PipelineFixture::new(
        Database::mysql(),
        "CREATE TABLE t1 (id INT PRIMARY KEY, a INT); CREATE TABLE t2 LIKE t1;
         INSERT INTO t1 VALUES (1, 10); INSERT INTO t2 VALUES (2, 20);",
    );
    fixture.write_pipeline(r"route: [{source-table: 'DB.t\d', sink-table: m.t}]").execute_and_run("");
    fixture.execute_and_run("ALTER TABLE t1 RENAME COLUMN a TO b;");
    assert_eq!(fixture.rows("m.t"), "1,,10 2,20,");
}

#[test]
fn copies_leave_few_tags_in_a_day() {
    let (database, lake) = (Database::mysql(), Lake::new());
    database.execute(TABLES);
    let table = database.lake_table("emptied");
    lake.sync(&database.url(), &[]);
    for _ in 0..4 {
        lake.run(&["recopy", "lake", &table]).assert_success();
        lake.sync(&database.url(), &[]);
    }
    assert_eq!(lake.file_names(&table, "tag").len(), 3);
    database.execute("TRUNCATE emptied;");
    lake.sync(&database.url(), &[]);
    assert_eq!(lake.file_names(&table, "tag").len(), 4);
}

#[test]
fn the_behaviour_holds_for_the_statements_among_messages() {
    for (behavior, rows) in [("", "1,10,20,10 2,,,11"), ("schema.change.behavior: lenient", "1,10,20, 2,,,11")] {
        let lake = Lake::new();
        lake.write(
            "p.yaml",
            &format!(
                "source: {{type: file, path: in.jsonl, format: canal-json}}
sink: {{type: paimon, catalog.properties.warehouse: lake}}
pipeline: {{name: p, {behavior}}}"
            ),
        );
        let insert =
            |row: Value| json!({"type": "INSERT", "database": "d", "table": "t", "pkNames": ["id"], "data": [row]});
        let sql = "ALTER TABLE t RENAME COLUMN a TO c, DROP COLUMN b";
        let alter = json!({"type": "ALTER", "isDdl": true, "database": "d", "table": "t", "sql": sql});
        lake.append("in.jsonl", [insert(json!({"id": 1, "a": 10, "b": 20})), alter, insert(json!({"id": 2, "c": 11}))]);
        lake.run(&["run", "p.yaml", "--once"]).assert_success();
        assert_eq!(lake.sql("SELECT id, a, b, c FROM d.t ORDER BY id"), rows);
    }
}
