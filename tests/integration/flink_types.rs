//! The types of a pipeline file in Flink CDC's mode, and the keys that change them.

use crate::support::{Database, Lake, Log, Outcome, PASSWORD};

/// Writes a file that has only Flink CDC's keys and these lines in its source block. Returns the arguments that run it
/// up to the end of the log.
fn define(lake: &Lake, database: &Database, source: &[&str]) -> [&'static str; 3] {
    let (name, port, lines) = (&database.name, database.server.port, source.join("\n  "));
    let (kind, schema) = if database.is_postgres() { ("postgres", ".public") } else { ("mysql", "") };
    let yaml = format!(
        "source:\n  type: {kind}\n  host: 127.0.0.1\n  port: {port}\n  username: {name}\n  password: {PASSWORD}\n  \
         tables: {name}{schema}.\\.*\n  {lines}\n\
         sink:\n  type: paimon\n  catalog.properties.warehouse: lake\n\
         pipeline:\n  schema.change.behavior: evolve\n"
    );
    lake.write("flink.yaml", &yaml);
    ["run", "flink.yaml", "--once"]
}

pub fn try_run(lake: &Lake, database: &Database, source: &[&str]) -> Outcome {
    lake.run(&define(lake, database, source))
}

#[track_caller]
pub fn run(lake: &Lake, database: &Database, source: &[&str]) -> Log {
    lake.run_for_log(&define(lake, database, source))
}

/// Each row's values with `|` between them, in the order of `id`.
#[track_caller]
pub fn rows(lake: &Lake, database: &Database, table: &str, columns: &str) -> Vec<String> {
    let query = format!("SELECT {columns} FROM {} ORDER BY id", database.lake_table(table));
    let row = |line: &str| {
        let row: serde_json::Map<String, serde_json::Value> = serde_json::from_str(line).unwrap();
        Vec::from_iter(row.values().map(|value| value.as_str().map_or_else(|| value.to_string(), String::from)))
            .join("|")
    };
    lake.try_sql(&query, "jsonl").assert_success().stdout.lines().map(row).collect()
}

#[test]
fn mysqls_values_are_alike_from_the_copy_the_log_and_a_default() {
    let (database, lake) = (Database::mysql(), Lake::new());
    database.execute(
        r#"CREATE TABLE t (id INT PRIMARY KEY, at DATETIME(3), clock TIME(6), long_ago TIME, tags SET('a', 'b'), bits BIT(12),
                           rounded FLOAT(7,2), dot POINT, doc JSON);
           INSERT INTO t VALUES (1, '1969-12-31 23:59:59.5', '01:02:03.0045', '-800:00:00', 'b,a', b'101000000011', 1.25,
                                 POINT(1.5, 2), '{"a": [1, "b, c"]}');
           CREATE TABLE bag (id INT, doc JSON); INSERT INTO bag VALUES (1, '[1, 2]'), (2, '[1, 2]');"#,
    );
    run(&lake, &database, &["jdbc.properties.useSSL: false", "connect.timeout: 30000"]);
    database.execute(
        "INSERT INTO t SELECT 2, at, clock, long_ago, tags, bits, rounded, dot, doc FROM t; DELETE FROM bag WHERE id = 1;
         ALTER TABLE t ADD more SET('x', 'y') DEFAULT 'y', ADD born DATETIME DEFAULT '2001-02-03', MODIFY at DATETIME(6);",
    );
    assert!(!run(&lake, &database, &[]).copied_any());
    let values = r#"1969-12-31T23:59:59.500|01:02:03.004|00:00:00|["a","b"]|030a|1.25|{"coordinates":[1.5,2],"type":"Point","srid":0}|["y"]|2001-02-03T00:00:00"#;
    assert_eq!(rows(&lake, &database, "t", "at, clock, long_ago, tags, bits, rounded, dot, more, born"), [values; 2]);
    assert_eq!(rows(&lake, &database, "t", "doc"), [r#"{"a": [1, "b, c"]}"#, r#"{"a":[1,"b, c"]}"#]);
    assert_eq!(rows(&lake, &database, "t", "_unfit"), [r#"{"clock":"01:02:03.004500","long_ago":"-800:00:00"}"#; 2]);
    assert_eq!(rows(&lake, &database, "bag", "*"), ["2|[1, 2]"]);

    let log = run(&lake, &database, &["columns.as-text: clock, long_ago"]);
    assert!(log.recopies_of("t") > 0 && log.recopies_of("bag") == 0, "{log}");
    assert_eq!(rows(&lake, &database, "t", "clock, long_ago"), ["01:02:03.004500|-800:00:00"; 2]);
}

#[test]
fn type_mapping_reaches_keys_and_cascades() {
    let (database, lake) = (Database::mysql(), Lake::new());
    database.execute(
        "CREATE TABLE parent (id BIGINT UNSIGNED PRIMARY KEY, flag TINYINT(1), story LONGTEXT);
         CREATE TABLE child (id INT PRIMARY KEY, parent BIGINT UNSIGNED, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE);
         INSERT INTO parent VALUES (1, 7, 'A'), (2, 0, 'B'), (3, 0, 'C'); INSERT INTO child VALUES (1, 1), (2, 2), (3, 3);",
    );
    let narrow = ["type-mapping: tinyint1-not-bool, longtext-to-bytes, bigint-unsigned-to-bigint, to-nullable"];
    run(&lake, &database, &narrow);
    database.execute("DELETE FROM parent WHERE id = 3");
    assert!(!run(&lake, &database, &narrow).copied_any());
    assert_eq!(lake.column_types(&database.lake_table("parent")), "id BIGINT, flag TINYINT, story BYTES");
    assert_eq!(rows(&lake, &database, "child", "*"), ["1|1", "2|2"]);

    database.execute("INSERT INTO parent VALUES (18446744073709551615, 1, 'D')");
    assert!(!run(&lake, &database, &narrow).copied_any());
    assert_eq!(lake.column_types(&database.lake_table("parent")), "id DECIMAL(20, 0), flag TINYINT, story BYTES");
    assert_eq!(lake.sql(&format!("SELECT max(id) FROM {}.parent", database.name)), "18446744073709551615");
    run(&lake, &database, &["type-mapping: to-string"]);
    database.execute("DELETE FROM parent WHERE id = 2");
    assert!(!run(&lake, &database, &["type-mapping: to-string"]).copied_any());
    assert_eq!(lake.column_types(&database.lake_table("parent")), "id STRING, flag STRING, story STRING");
    assert_eq!(rows(&lake, &database, "parent", "*"), ["1|7|A", "18446744073709551615|1|D"]);
    assert_eq!(rows(&lake, &database, "child", "*"), ["1|1"]);
}

#[test]
fn debeziums_handling_modes_choose_the_types_of_postgres() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE EXTENSION hstore; CREATE DOMAIN price AS money;
         CREATE TABLE t (id oid PRIMARY KEY, span interval, cash price, bits bit(12), clocks time(0)[], at timestamptz(3),
                         pairs hstore, dot point, raw bytea, exact numeric(4,1), bare numeric);
         INSERT INTO t VALUES (1, '1 day -1 s', -1234.5, B'101000000011', '{01:02:03,24:00:00}', '2024-02-29 01:00:00.5+01',
                               'a=>NULL, bb=>1', '(0,1.5)', '\\x00ff', 1.5, 0.125);",
    );
    let debeziums = "debezium.publication.name: not_there";
    run(&lake, &database, &[debeziums]);
    database.execute(
        "INSERT INTO t SELECT 2, span, cash, bits, clocks, at, pairs, dot, raw, exact, bare FROM t;
         ALTER TABLE t ADD wait interval DEFAULT '1 s';",
    );
    assert!(!run(&lake, &database, &[debeziums]).copied_any());
    let values = r#"86399000000|-1234.5|030a|["01:02:03","23:59:59.999"]|2024-02-29T00:00:00.500Z|{"bb":"1","a":null}|{"coordinates":"[[0.0,1.5]]","type":"Point","srid":0}|0.125|1000000"#;
    assert_eq!(rows(&lake, &database, "t", "span, cash, bits, clocks, at, pairs, dot, bare, wait"), [values; 2]);
    assert_eq!(rows(&lake, &database, "t", "_unfit"), [r#"{"clocks":"{01:02:03,24:00:00}"}"#; 2]);

    let modes = [
        "decimal.handling.mode: double",
        "interval.handling.mode: string",
        "binary.handling.mode: base64",
        "hstore.handling.mode: map",
    ];
    let modes = modes.map(|mode| format!("debezium.{mode}"));
    assert!(run(&lake, &database, &modes.each_ref().map(String::as_str)).needed_recopies_of("t") > 0);
    let values = r#"P0Y0M1DT0H0M-1S|AP8=|3.0|0.25|{"a":null,"bb":"1"}"#;
    assert_eq!(rows(&lake, &database, "t", "span, raw, exact * 2, bare * 2, pairs"), [values; 2]);
    try_run(&lake, &database, &["debezium.time.precision.mode: connect"]).assert_failure(
        2,
        "`connect` is not supported",
        "correct",
    );
}

#[test]
fn a_pipeline_that_began_with_other_types_keeps_them() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id int PRIMARY KEY, span interval); INSERT INTO t VALUES (1, '1 day');");
    lake.sync(&database.url(), &[]);
    database.execute("INSERT INTO t VALUES (2, '2 days')");
    assert!(!run(&lake, &database, &[]).copied_any());
    assert_eq!(rows(&lake, &database, "t", "span"), ["1 day", "2 days"]);
}
