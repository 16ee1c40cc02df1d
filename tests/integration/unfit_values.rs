//! Values that their column's lake type cannot hold. Such a value is either mapped to a fixed value, widens its column,
//! has its text stored in `_unfit`, or turns its column into text.

use crate::flink_types::{rows, run};
use crate::support::{Database, Lake, Log, PipelineFixture, Reader, assert_mirrors, causes_recopy};

/// Applies the statements, syncs, and has `verify` confirm the result.
#[track_caller]
fn follow(lake: &Lake, database: &Database, sql: &str) -> Log {
    database.execute(sql);
    let log = lake.sync(&database.url(), &[]);
    lake.verify(&database.url(), &[]).assert_success();
    log
}

#[test]
fn infinity_is_the_end_of_the_calendar() {
    let (database, lake) = (Database::postgres(), Lake::new());
    follow(
        &lake,
        &database,
        "CREATE TABLE t (id int, till timestamptz, since date, PRIMARY KEY (id, till));
         INSERT INTO t VALUES (1, 'infinity', '-infinity'), (2, '2001-01-01', '2000-01-01');",
    );
    assert!(!follow(&lake, &database, "INSERT INTO t VALUES (3, 'infinity', '-infinity')").copied_any());
    assert_eq!(lake.sql("SELECT id FROM public.t WHERE till > now() AND since < '1000-01-01' ORDER BY id"), "1 3");
    assert_eq!(lake.sql("SELECT * FROM public.t WHERE id = 3"), "3,9999-12-31T23:59:59.999999Z,0001-01-01");
    assert_mirrors(&lake, &database, &Reader::ALL);

    // As a timestamp, this key would collide with the row whose key is `infinity`.
    follow(&lake, &database, "INSERT INTO t VALUES (3, '9999-12-31 23:59:59.999999+00', NULL)");
    assert_eq!(lake.sql("SELECT till FROM public.t WHERE id = 3 ORDER BY 1"), "9999-12-31 23:59:59.999999+00 infinity");
}

#[test]
fn a_numeric_without_a_precision_takes_its_scale_from_its_values() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let log = follow(
        &lake,
        &database,
        "CREATE TABLE t (id numeric PRIMARY KEY, price numeric); INSERT INTO t VALUES (9, 999.99), (10, 1199.99);
         CREATE TABLE bag (price numeric); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (0.5), (2);",
    );
    assert!(!log.repeated_work(), "{log}");
    assert_eq!(lake.sql("SELECT max(id), max(price), sum(price) FROM public.t"), "10,1199.99,2199.98");

    let finer = "INSERT INTO t VALUES (10.5, 1 / 3::numeric); INSERT INTO bag VALUES (0.125); DELETE FROM bag WHERE price = 0.5;
                 ALTER TABLE t RENAME price TO cost; ALTER TABLE t ADD tax numeric DEFAULT 0.19;";
    assert!(!causes_recopy(&lake, &database, finer));
    assert_eq!(lake.column_types("public.t"), "id DECIMAL(38, 1), cost DECIMAL(38, 20), tax DECIMAL(38, 2)");
    assert_eq!(lake.sql("SELECT sum(price) FROM public.bag"), "2.125");
    assert_mirrors(&lake, &database, &Reader::ALL);
}

#[test]
fn a_scale_grows_during_a_copy() {
    let (database, mut lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE t (id int PRIMARY KEY, n numeric);
         INSERT INTO t SELECT i, round(1 / 3::numeric, i / 4000) FROM generate_series(1, 19999) i;
         CREATE TABLE bag AS SELECT * FROM t ORDER BY id; ALTER TABLE bag REPLICA IDENTITY FULL;",
    );
    let file = lake.pipeline_file(&database, &["scan.incremental.snapshot.chunk.size: 3000"]);
    let log = lake.run_for_log(&["run", file, "--once"]);
    assert_eq!(log.recopies_of("t"), 0, "{log}");
    assert_eq!([lake.column_types("public.t"), lake.column_types("public.bag")], ["id INT, n DECIMAL(38, 4)"; 2]);
    assert_mirrors(&lake, &database, &[Reader::Inlet, Reader::Rust]);
}

#[test]
fn a_number_or_time_that_no_type_holds_leaves_its_text() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let long = format!("0.125{}1", "0".repeat(40));
    let odd = |first: u32| {
        format!(
            "INSERT INTO t VALUES ({first}, {long}, 'NaN', NULL), ({first} + 1, 'Infinity', 1, '294276-12-31 23:59:59.5');"
        )
    };
    follow(
        &lake,
        &database,
        "CREATE TABLE t (id int PRIMARY KEY, n numeric, fixed numeric(4,1), at timestamp);
         INSERT INTO t VALUES (1, 1.25, 1, NULL), (2, 2, 2, NULL), (3, 3, 3, NULL);",
    );
    assert_eq!(lake.column_types("public.t"), "id INT, n DECIMAL(38, 2), fixed DECIMAL(4, 1), at TIMESTAMP(6)");
    assert!(!follow(&lake, &database, &odd(4)).copied_any());
    let expected = [
        format!(r#"0.13|null|{{"fixed":"NaN","n":"{long}"}}"#),
        format!(r#"{}.99|1.0|{{"at":"294276-12-31 23:59:59.5","n":"Infinity"}}"#, "9".repeat(36)),
    ];
    let shown = "CAST(n AS VARCHAR) AS n, CAST(fixed AS VARCHAR) AS fixed, _unfit";
    assert_eq!(rows(&lake, &database, "t", shown)[3..], expected);
    assert_eq!(lake.status()["nulled_values"]["public.t.fixed"], 1);

    // The old and the new value differ only in the text that `_unfit` holds.
    database.execute_unlogged(&format!("UPDATE t SET n = {long}1 WHERE id = 4;"));
    assert!(lake.verify(&database.url(), &[]).stdout.contains("id=4: differs in _unfit"));
    lake.verify(&database.url(), &["--repair"]).assert_success();

    follow(&lake, &database, "UPDATE t SET n = 4 WHERE id = 4; ALTER TABLE t RENAME fixed TO rate;");
    assert_eq!(rows(&lake, &database, "t", "_unfit")[2..4], ["null", r#"{"rate":"NaN"}"#]);
}

#[test]
fn a_column_becomes_text_where_nothing_else_holds_its_values() {
    let (database, lake) = (Database::postgres(), Lake::new());
    follow(
        &lake,
        &database,
        "CREATE TABLE t (id numeric PRIMARY KEY, cells float8[], names text[], wei numeric);
         INSERT INTO t VALUES (1, '{1e30,NULL}', '{\"a b\"}', 1e70), (2, '{}', NULL, 2e70), (3, NULL, NULL, 5);",
    );
    assert_eq!(lake.column_types("public.t"), "id DECIMAL(38, 0), cells ARRAY DOUBLE, names ARRAY STRING, wei STRING");
    follow(&lake, &database, "INSERT INTO t VALUES ('NaN', '{{1},{2}}', '[0:0]={a}', 1)");
    assert_eq!(lake.column_types("public.t"), "id STRING, cells STRING, names STRING, wei STRING");
    assert_eq!(rows(&lake, &database, "t", "cells, names")[0], r#"{1e+30,NULL}|{"a b"}"#);
    assert!(!causes_recopy(&lake, &database, "UPDATE t SET cells = '{{3}}' WHERE id = 2"));
    assert_mirrors(&lake, &database, &Reader::ALL);
}

#[test]
fn mysqls_zero_date_is_null_and_other_invalid_dates_leave_their_text() {
    let (database, lake) = (Database::mysql_with_gtids(), Lake::new());
    let (name, lax) = (&database.name, "SET sql_mode = 'ALLOW_INVALID_DATES';");
    let table = "CREATE TABLE t (id DATE PRIMARY KEY, at DATETIME, n INT); INSERT INTO t VALUES ('2020-01-01', 0, 0);";
    follow(&lake, &database, &format!("{lax} {table}"));
    assert_eq!(rows(&lake, &database, "t", "*"), ["2020-01-01|null|0"]);
    assert_eq!(lake.status()["nulled_values"][format!("{name}.t.at")], 1);

    // A minimal image leaves the invalid date out, which must stay in `_unfit`.
    let invalid = "INSERT INTO t VALUES ('2020-01-02', '2021-02-30 01:02:03', 0);
                   SET binlog_row_image = MINIMAL; UPDATE t SET n = 1;";
    assert!(!follow(&lake, &database, &format!("{lax} {invalid}")).copied_any());
    let expected = ["2020-01-01|null|1|null", r#"2020-01-02|null|1|{"at":"2021-02-30 01:02:03"}"#];
    assert_eq!(rows(&lake, &database, "t", "*"), expected);

    follow(&lake, &database, &format!("{lax} INSERT INTO t VALUES (0, NULL, 0), ('2020-00-00', NULL, 0);"));
    assert_eq!(rows(&lake, &database, "t", "id"), ["0000-00-00", "2020-00-00", "2020-01-01", "2020-01-02"]);
}

#[test]
fn a_pipeline_file_keeps_flinks_types_while_the_values_fit() {
    let (database, lake) = (Database::mysql(), Lake::new());
    let table = database.lake_table("t");
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, flag TINYINT(1), took TIME); INSERT INTO t VALUES (1, 1, '01:00:00'), (2, 0, NULL);",
    );
    run(&lake, &database, &[]);
    assert_eq!(lake.column_types(&table), "id INT, flag BOOLEAN, took TIME(0)");

    database.execute("INSERT INTO t VALUES (3, 2, '30:00:00')");
    assert!(!run(&lake, &database, &[]).copied_any());
    database.execute("INSERT INTO t VALUES (4, -7, NULL), (5, 1, NULL)");
    assert!(!run(&lake, &database, &[]).copied_any());
    assert_eq!(lake.column_types(&table), "id INT, flag TINYINT, took TIME(0), _unfit STRING");
    assert_eq!(rows(&lake, &database, "t", "flag"), ["1", "0", "2", "-7", "1"]);
    assert_eq!(rows(&lake, &database, "t", "took, _unfit")[2], r#"23:59:59.999|{"took":"30:00:00"}"#);
    lake.run(&["verify", "flink.yaml"]).assert_success();
}

#[test]
fn a_widening_is_followed_whatever_the_pipeline_does_with_schema_changes() {
    for behavior in ["lenient", "ignore", "exception"] {
        let fixture = PipelineFixture::new(
            Database::postgres(),
            "CREATE TABLE t (id int PRIMARY KEY, n numeric, secret numeric); INSERT INTO t VALUES (1, 1.5, 1), (2, 0, 2);",
        );
        fixture.write_pipeline(&format!(
            "transform:\n  - source-table: public.t\n    projection: id, n AS amount, n + 1 AS more\n    filter: id > 0\n\
             pipeline:\n  schema.change.behavior: {behavior}"
        ));
        let run = || fixture.lake.run(&["run", "p.yaml", "--once"]).assert_success();
        run();
        fixture.database.execute("INSERT INTO t VALUES (3, 0.125, 3), (4, 'NaN', 'NaN')");
        run();
        let expected = ["1.5|2.5|null", "0.0|1.0|null", "0.125|1.125|null", r#"null|null|{"amount":"NaN"}"#];
        assert_eq!(rows(&fixture.lake, &fixture.database, "t", "amount, more, _unfit"), expected, "{behavior}");
        fixture.lake.run(&["verify", "p.yaml"]).assert_success();
    }
}
