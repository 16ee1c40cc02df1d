//! Transforms when the log lacks values that they need, and when the source's columns change.

use serde_json::json;

use crate::support::{Database, Lake, PipelineFixture};

#[test]
fn a_filter_needs_no_old_rows_and_a_moving_key_says_that_it_does() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 20), (3, 30), (4, 40);",
    );
    fixture.write_pipeline("transform: [{source-table: DB.t, primary-keys: n}]");
    fixture.try_run(&[]).assert_failure(1, "lacks old rows, which the key (n) needs", "REPLICA IDENTITY FULL");
    fixture.write_pipeline("transform: [{source-table: DB.t, filter: n > 10}]").execute_and_run("");
    fixture.execute_and_run(
        "UPDATE t SET n = 11 WHERE id = 1; UPDATE t SET n = 2 WHERE id = 2; DELETE FROM t WHERE id = 3;",
    );
    assert_eq!(fixture.rows("DB.t"), "1,11 4,40");
}

#[test]
fn values_that_the_log_leaves_out_stay_right() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE t (id int PRIMARY KEY, n int, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
         INSERT INTO t VALUES (1, 1, repeat('a', 9000)), (2, 1, repeat('b', 9000));",
    );
    let rules = "transform: [{source-table: DB.t, projection: 'id, CHAR_LENGTH(big) AS size, n', filter: n > 0}]";
    fixture.write_pipeline(rules).execute_and_run("");
    assert!(!fixture.execute_and_run("UPDATE t SET n = 2;").repeated_work());
    assert_eq!(fixture.rows("DB.t"), "1,9000,2 2,9000,2");
    fixture.execute_and_run(
        "UPDATE t SET n = 3; UPDATE t SET n = 0, big = repeat('c', 8000) WHERE id = 1; UPDATE t SET n = 4;",
    );
    assert_eq!(fixture.rows("DB.t"), "1,8000,4 2,9000,4");

    fixture.write_pipeline(&rules.replace("(big)", "(big) + n")).try_run(&["--on-edit", "recopy"]).assert_success();
    assert!(fixture.execute_and_run("UPDATE t SET n = 5;").needed_recopies_of("t") > 0);
    assert_eq!(fixture.rows("DB.t"), "1,8005,5 2,9005,5");
}

#[test]
fn expressions_follow_the_columns() {
    let fixture = PipelineFixture::new(
        Database::mysql(),
        "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT); INSERT INTO t VALUES (1, 7, 1);",
    );
    let rules = r"transform: [{source-table: DB.t, projection: '\*, a / 2 AS half'}]
pipeline: {schema.change.behavior: evolve}";
    fixture.write_pipeline(rules).execute_and_run("");
    assert!(
        !fixture
            .execute_and_run("ALTER TABLE t MODIFY a BIGINT, RENAME COLUMN b TO c, ADD d INT DEFAULT 4;")
            .repeated_work()
    );
    assert_eq!(fixture.column_types("DB.t"), "id INT, a BIGINT, c INT, d INT, half BIGINT");
    assert_eq!(fixture.rows("DB.t"), "1,7,1,4,3");
    fixture.execute_and_run("ALTER TABLE t MODIFY a DOUBLE;");
    assert_eq!(fixture.rows("DB.t"), "1,7.0,1,4,3.5");

    fixture.database.execute("ALTER TABLE t RENAME COLUMN a TO aa;");
    fixture.try_run(&[]).assert_failure(2, "p.yaml, line 7: `projection`", "`aa`");
    fixture.write_pipeline(&rules.replace("a / 2", "aa / 2")).try_run(&["--on-edit", "recopy"]).assert_success();
    assert_eq!(fixture.column_types("DB.t"), "id INT, aa DOUBLE, c INT, d INT, half DOUBLE");
}

#[test]
fn cascades_reach_renamed_tables_and_copy_those_that_hide_their_reference() {
    let fixture = PipelineFixture::new(
        Database::mysql(),
        "CREATE TABLE p (id INT PRIMARY KEY);
         CREATE TABLE a (id INT PRIMARY KEY, n INT, p INT, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE);
         CREATE TABLE b (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE);
         INSERT INTO p VALUES (1), (2); INSERT INTO a VALUES (1, 0, 1), (2, 0, 2); INSERT INTO b VALUES (1, 1), (2, 2);",
    );
    fixture.write_pipeline(
        r"transform: [{source-table: DB.a, projection: 'p AS parent, id'}, {source-table: DB.b, projection: id}]
route: [{source-table: DB.\.*, sink-table: ods.<>, replace-symbol: <>}]",
    );
    fixture.execute_and_run("");
    let log = fixture.execute_and_run("DELETE FROM p WHERE id = 1;");
    assert!(log.recopies_of("b") > 0 && log.recopies_of("a") == 0, "{log}");
    assert_eq!([fixture.rows("ods.a"), fixture.rows("ods.b")], ["2,2", "2"]);
}

#[test]
fn a_failed_check_names_the_row_and_commits_nothing_of_its_transaction() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1);",
    );
    let check = "check: [{name: positive, source-table: DB.t, condition: n > 0}]";
    fixture.write_pipeline(check).execute_and_run("");
    fixture.database.execute("INSERT INTO t VALUES (2, 2), (3, -3);");
    fixture.try_run(&[]).assert_failure(1, "the row (id=3) of public.t fails the check `positive`", "dead-letter");
    assert_eq!(fixture.rows("DB.t"), "1,1");
    fixture
        .write_pipeline(&check.replace('}', ", on-failure: dead-letter}"))
        .try_run(&["--on-edit", "keep"])
        .assert_success();
    assert_eq!(fixture.rows("DB.t"), "1,1 2,2");
    assert_eq!(fixture.lake.status()["dead_letters"], 1);
}

#[test]
fn messages_may_bring_a_column_later_than_a_rule_names_it() {
    let lake = Lake::new();
    lake.write(
        "p.yaml",
        r"source: {type: file, path: e.jsonl, format: json, primary-key: id}
transform: [{source-table: \.*.\.*, projection: 'id, n + 1 AS next'}]
route: [{source-table: \.*, sink-table: d.e}]
sink: {type: paimon, catalog.properties.warehouse: lake}",
    );
    for line in [json!({"id": 1}), json!({"id": 2, "n": 5})] {
        lake.append("e.jsonl", [line]);
        lake.run(&["run", "p.yaml", "--once"]).assert_success();
    }
    assert_eq!(lake.sql("SELECT * FROM d.e ORDER BY 1"), "1, 2,6");
}

#[test]
fn lenient_keeps_a_dropped_columns_values_through_a_new_copy() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE t (id int PRIMARY KEY, n int, old text); INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b');",
    );
    fixture.write_pipeline("").execute_and_run("");
    let log = fixture.execute_and_run(
        "ALTER TABLE t DROP old, ALTER n TYPE bigint USING n * 10; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (3, 30);",
    );
    assert!(log.recopies_of("t") > 0, "{log}");
    assert_eq!(fixture.rows("DB.t"), "1,10,a 3,30,");
    fixture.lake.run(&["recopy", "lake", "public.t"]).assert_success();
    assert!(fixture.execute_and_run("").warned_about("loses the values"));
    assert_eq!(fixture.rows("DB.t"), "1,10, 3,30,");
}

#[test]
fn filters_and_casts_mean_what_they_mean_to_the_source() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE t (id int PRIMARY KEY, email text, consent text, n int);
         INSERT INTO t VALUES (1, 'a@corp.com', 'yes', 1), (2, 'b@else.org', NULL, 2), (3, 'c@else.org', 'yes', 3), (4, NULL, 'yes', 4);",
    );
    let filter = "email NOT LIKE '%@corp.com' AND consent <> 'no'";
    let rules = format!(
        r#"transform: [{{source-table: DB.t, projection: 'id, CAST(n AS TINYINT) AS n', filter: "{filter}"}}]"#
    );
    fixture.write_pipeline(&rules).execute_and_run("");
    assert_eq!(fixture.rows("DB.t"), "3,3");
    fixture.execute_and_run("UPDATE t SET consent = NULL WHERE id = 3; UPDATE t SET consent = 'yes' WHERE id = 2;");
    assert_eq!(fixture.rows("DB.t"), fixture.source_rows(&format!("SELECT id, n FROM t WHERE {filter}")));
    fixture.database.execute("UPDATE t SET n = 300;");
    fixture.try_run(&[]).assert_failure(1, "TINYINT cannot hold `300`", "TRY_CAST");
}

#[test]
fn a_cascade_that_changes_values_reaches_a_table_with_soft_deletes() {
    let fixture = PipelineFixture::new(
        Database::mysql(),
        "CREATE TABLE p (id INT PRIMARY KEY);
         CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p (id) ON UPDATE CASCADE);
         INSERT INTO p VALUES (1); INSERT INTO c VALUES (1, 1), (2, 1);",
    );
    fixture
        .write_pipeline("transform: [{source-table: DB.c, converter-after-transform: SOFT_DELETE}]")
        .execute_and_run("");
    fixture.execute_and_run("DELETE FROM c WHERE id = 2; UPDATE p SET id = 9;");
    assert_eq!(fixture.rows("DB.c"), "1,9 2,1");
}

#[test]
fn the_text_of_an_unfit_value_passes_a_projection_only_with_its_column() {
    let fixture = PipelineFixture::new(
        Database::mysql(),
        "CREATE TABLE t (id INT PRIMARY KEY, open TIME, secret TIME); CREATE TABLE u LIKE t;
         INSERT INTO t VALUES (1, '01:00', '02:00'); INSERT INTO u VALUES (1, '30:00', '31:00');",
    );
    fixture.write_pipeline(
        r"transform:
  - {source-table: DB.t, projection: '\*, SHA256(secret) AS secret'}
  - {source-table: DB.u, projection: 'id, `open` AS shown'}",
    );
    fixture.execute_and_run("");
    fixture.execute_and_run("INSERT INTO t VALUES (2, '30:00', '31:00'), (3, '01:00', '31:00');");
    let unfit = |table: &str| {
        let query = format!("SELECT id, _unfit FROM {} ORDER BY id", fixture.database.lake_table(table));
        fixture.lake.sql(&query).replace('"', "")
    };
    assert_eq!([unfit("t"), unfit("u")], ["1, 2,{open:30:00:00} 3,", "1,{shown:30:00:00}"]);
    fixture.lake.run(&["verify", "p.yaml"]).assert_success();
}

#[test]
fn a_column_widens_for_a_value_under_every_behaviour() {
    for behavior in [
        "name: p",
        "schema.change.behavior: lenient",
        "schema.change.behavior: ignore",
        "schema.change.behavior: exception",
    ] {
        let fixture = PipelineFixture::new(
            Database::mysql(),
            "CREATE TABLE t (id INT PRIMARY KEY, flag TINYINT(1), took TIME); CREATE TABLE u LIKE t;
             INSERT INTO t VALUES (1, 1, NULL); INSERT INTO u VALUES (1, 1, NULL), (2, 0, NULL);",
        );
        fixture
            .write_pipeline(&format!("transform: [{{source-table: DB.u, filter: flag}}]\npipeline: {{{behavior}}}"))
            .execute_and_run("");
        fixture.execute_and_run("INSERT INTO t VALUES (2, 7, '30:00'); INSERT INTO u VALUES (3, 7, NULL);");
        let select = |columns: &str, table: &str| {
            fixture.lake.sql(&format!("SELECT {columns} FROM {} ORDER BY id", fixture.database.lake_table(table)))
        };
        assert_eq!([select("flag, _unfit IS NULL", "t"), select("id, flag", "u")], ["1,true 7,false", "1,1 3,7"]);
        fixture.execute_and_run("");
        fixture.lake.run(&["verify", "p.yaml"]).assert_success();
    }
}

#[test]
fn shards_whose_numbers_have_other_scales_stay_numbers() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE t1 (id int PRIMARY KEY, n numeric); CREATE TABLE t2 (LIKE t1 INCLUDING ALL);
         INSERT INTO t1 VALUES (1, 1.25); INSERT INTO t2 VALUES (2, 0.0005);",
    );
    fixture.write_pipeline(
        r"transform: [{source-table: 'DB.t\d', projection: '\*, n * 2 AS twice'}]
route: [{source-table: 'DB.t\d', sink-table: m.t}]",
    );
    fixture.execute_and_run("");
    fixture.execute_and_run("INSERT INTO t1 VALUES (3, 0.000000000001);");
    assert_eq!(
        fixture.lake.sql("SELECT CAST(sum(n) AS DECIMAL(20, 12)), CAST(sum(twice) AS DECIMAL(20, 12)) FROM m.t"),
        "1.250500000001,2.501000000002"
    );
}

#[test]
fn a_computed_timestamp_keeps_its_microseconds_unless_the_table_has_milliseconds() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE t (id int PRIMARY KEY, at timestamp); INSERT INTO t VALUES (1, '1969-12-31 10:00:00.123456');",
    );
    let define = |digits: u8| {
        fixture.write_pipeline(&format!(
            "transform:\n  - source-table: DB.t\n    \
             projection: id, COALESCE(at, at) AS seen, CAST(at AS TIMESTAMP({digits})) AS narrow"
        ))
    };
    define(3).execute_and_run("");
    define(6).execute_and_run("INSERT INTO t SELECT 2, at FROM t");
    let times = fixture.lake.sql("SELECT DISTINCT seen, narrow, count(*) OVER () FROM public.t");
    assert_eq!(times, "1969-12-31T10:00:00.123456,1969-12-31T10:00:00.123,2");
    fixture.lake.run(&["verify", "p.yaml"]).assert_success();
}
