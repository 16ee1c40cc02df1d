//! The real Debezium captures a real database into Kafka. The lake that inlet builds from the topics must equal the
//! database.

use std::process::{Child, Stdio};

use crate::support::{Database, Kafka, Lake, Reader, RunningInlet, SchemaRegistry, assert_mirrors, java_producer};

/// A source type, its lake type, and two values.
type Sample<'a> = (&'a str, &'a str, [&'a str; 2]);

const POSTGRES: &[Sample] = &[
    ("bool", "BOOLEAN", ["true", "false"]),
    ("int2", "SMALLINT", ["-32768", "1"]),
    ("int8", "BIGINT", ["9223372036854775807", "-1"]),
    ("float4", "FLOAT", ["0.1", "'NaN'"]),
    ("float8", "DOUBLE", ["1e-300", "'-Infinity'"]),
    ("numeric(9,2)", "DECIMAL(9, 2)", ["-0.01", "9999999.99"]),
    ("numeric(50,20)", "STRING", ["-1e29", "1e-20"]),
    ("numeric", "STRING", ["1.501", "-1e40"]),
    ("numeric", "DECIMAL(13, 3)", ["999.99", "-1199.995"]),
    ("text DEFAULT 'unused'", "STRING", [r#"'é"\📦'"#, "''"]),
    ("char(3)", "STRING", ["'a'", "'abc'"]),
    ("bytea", "BYTES", [r"'\x00ff'", "''"]),
    ("date", "DATE", ["'1969-12-31'", "'9999-12-31'"]),
    ("date", "DATE", ["'infinity'", "'-infinity'"]),
    ("time", "STRING", ["'23:59:59.000001'", "'00:00'"]),
    ("time(3)", "STRING", ["'12:00:00.12'", "'01:02:03'"]),
    ("timestamp", "TIMESTAMP(6)", ["'1969-12-31 23:59:59.999999'", "'infinity'"]),
    ("timestamp(3)", "TIMESTAMP(6)", ["'1900-01-01 00:00:00.001'", "'-infinity'"]),
    ("timestamptz", "TIMESTAMP(6) WITH LOCAL TIME ZONE", ["'2024-03-01 01:00:00.000007+08'", "'infinity'"]),
    ("uuid", "STRING", ["md5('a')::uuid", "md5('b')::uuid"]),
    ("jsonb", "STRING", [r#"'{"a": [1, null]}'"#, "'null'"]),
    ("inet", "STRING", ["'10.0.0.1'", "'::1'"]),
    ("mood", "STRING", ["'sad'", "'glad'"]),
    ("int[]", "ARRAY INT", ["'{1,NULL}'", "'{}'"]),
    ("text[]", "ARRAY STRING", ["'{a,\"b c\"}'", "'{NULL}'"]),
    ("numeric(4,1)[]", "ARRAY DECIMAL(4, 1)", ["'{-0.5}'", "'{1,2}'"]),
];

const MYSQL: &[Sample] = &[
    ("TINYINT", "TINYINT", ["-128", "1"]),
    ("INT UNSIGNED", "BIGINT", ["4294967295", "0"]),
    ("BIGINT", "BIGINT", ["-9223372036854775808", "1"]),
    ("BIGINT UNSIGNED", "DECIMAL(20, 0)", ["18446744073709551615", "0"]),
    ("FLOAT", "FLOAT", ["0.5", "-1.25"]),
    ("DOUBLE", "DOUBLE", ["0.1", "1e300"]),
    ("DECIMAL(9,2)", "DECIMAL(9, 2)", ["-0.01", "9999999.99"]),
    ("DECIMAL(65,30)", "STRING", ["-1e34", "0.000000000000000000000000000001"]),
    ("BIT(1)", "BOOLEAN", ["1", "0"]),
    ("BIT(11)", "BYTES", ["1025", "1"]),
    ("VARCHAR(9) DEFAULT 'unused'", "STRING", ["'é\"📦'", "''"]),
    ("BINARY(3)", "BYTES", ["x'ff'", "x'010203'"]),
    ("BLOB", "BYTES", ["x'00ff'", "''"]),
    ("ENUM('a','b')", "STRING", ["'b'", "'a'"]),
    ("SET('a','b')", "STRING", ["'a,b'", "''"]),
    ("JSON", "STRING", ["'[1]'", "'\"text\"'"]),
    ("YEAR", "INT", ["2155", "1901"]),
    ("DATE", "DATE", ["'1969-12-31'", "'9999-12-31'"]),
    ("TIME", "STRING", ["'-838:59:59'", "'00:00:01'"]),
    ("TIME(6)", "STRING", ["'25:00:00.000001'", "'-01:00:00.500001'"]),
    ("DATETIME", "TIMESTAMP(6)", ["'1900-01-01 00:00:01'", "'9999-12-31 23:59:59'"]),
    ("DATETIME(6)", "TIMESTAMP(6)", ["'1969-12-31 23:59:59.999999'", "'2024-02-29'"]),
    ("TIMESTAMP(3) NULL", "TIMESTAMP(6) WITH LOCAL TIME ZONE", ["'2024-03-01 01:00:00.007'", "'2038-01-01'"]),
];

/// Starts Debezium, which ends when its input is closed, and a pipeline that reads its topics.
fn capture(database: &Database, own_settings: &str, lake: &Lake) -> (Child, RunningInlet) {
    let (kafka, name) = (Kafka::shared(), &database.name);
    let settings = format!(
        "name={name} topic.prefix=debezium-{name} database.hostname=127.0.0.1 database.port={} heartbeat.interval.ms=500 \
         offset.storage=org.apache.kafka.connect.storage.MemoryOffsetBackingStore provide.transaction.metadata=true \
         converter.replace.null.with.default=false record.processing.threads=1 errors.max.retries=0 {own_settings}",
        database.server.port
    );
    let mut debezium = java_producer("RunDebezium", "debezium");
    let debezium = debezium
        .arg(kafka.address())
        .args(settings.split_whitespace())
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let running =
        lake.start_sync(&kafka.url(&format!("*debezium-{name}*?scan.topic-partition-discovery.interval=200ms")), &[]);
    (debezium, running)
}

fn replays(database: &Database, samples: &[Sample], own_settings: &str, large_text: &str) {
    let lake = Lake::new();
    let columns = String::from_iter(samples.iter().enumerate().map(|(nth, (source, ..))| format!(", c{nth} {source}")));
    let insert = |first: usize| {
        let row = |id, which: Option<usize>| {
            format!(
                "({id}{})",
                String::from_iter(
                    samples.iter().map(|sample| format!(", {}", which.map_or("NULL", |which| sample.2[which])))
                )
            )
        };
        format!(
            "INSERT INTO samples VALUES {}, {}, {};",
            row(first, Some(0)),
            row(first + 1, Some(1)),
            row(first + 2, None)
        )
    };
    database.execute(&format!(
        "CREATE TABLE samples (id INT PRIMARY KEY{columns}); {}
         CREATE TABLE notes (a INT, b VARCHAR(9), body TEXT, n INT, PRIMARY KEY (a, b));
         INSERT INTO notes VALUES (1, 'x', {large_text}, 0), (2, 'x', 'short', 0), (3, 'x', NULL, 0);",
        insert(1)
    ));
    let (mut debezium, running) = capture(database, own_settings, &lake);
    let count = |table| format!("SELECT count(*) FROM {}", database.lake_table(table));
    lake.wait_for(&count("samples"), "3");
    database.execute(&format!(
        "UPDATE notes SET n = 1; UPDATE notes SET b = 'y' WHERE a = 2; DELETE FROM notes WHERE a = 3;
         ALTER TABLE notes ADD COLUMN later INT; INSERT INTO notes VALUES (4, 'z', '', 0, 5); {}",
        insert(4)
    ));
    lake.wait_for(&count("samples"), "6");
    lake.wait_for(&format!("SELECT sum(later) FROM {}", database.lake_table("notes")), "5");
    running.stop();
    assert!(debezium.wait().unwrap().success());
    let types = String::from_iter(samples.iter().enumerate().map(|(nth, (_, lake, _))| format!(", c{nth} {lake}")));
    assert_eq!(lake.column_types(&database.lake_table("samples")), format!("id INT{types}"));
    assert_mirrors(&lake, database, &[Reader::Inlet, Reader::Java]);
}

/// A database, and the connector's settings for it.
fn postgres_source() -> (Database, String) {
    let database = Database::postgres();
    // Debezium can parse dates and bytes only in these output formats.
    database.execute_as_admin(&format!(
        "ALTER DATABASE {0} SET datestyle = ISO; ALTER DATABASE {0} SET bytea_output = hex",
        database.name
    ));
    let settings = format!(
        "connector.class=io.debezium.connector.postgresql.PostgresConnector plugin.name=pgoutput database.user=admin \
         database.dbname={0} slot.name=debezium_{0}",
        database.name
    );
    (database, settings)
}

#[test]
fn postgres() {
    let (database, settings) = postgres_source();
    database.execute("CREATE TYPE mood AS ENUM ('sad', 'glad')");
    replays(&database, POSTGRES, &settings, "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n)");
}

#[test]
fn flattened_rows_lose_their_deleted_rows_and_keep_their_large_values() {
    let ((database, settings), lake) = (postgres_source(), Lake::new());
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, price NUMERIC(6, 2), body TEXT, ints INT[], longs BIGINT[], texts TEXT[]);
         INSERT INTO t SELECT id, 1, string_agg(md5(n::text), ''), array_agg(hashint4(n)), array_agg(hashint4(n)),
           array_agg(md5(n::text)) FROM generate_series(1, 2) id, generate_series(1, 2000) n GROUP BY id",
    );
    let flatten = "transforms=flatten transforms.flatten.type=io.debezium.transforms.ExtractNewRecordState";
    let (mut debezium, running) = capture(&database, &format!("{settings} {flatten}"), &lake);
    let query = format!(
        r#"SELECT id, price, length(body), cardinality(ints), cardinality(longs), cardinality(texts)
           FROM default."debezium-{}.public.t" ORDER BY id"#,
        database.name
    );
    lake.wait_for(&query, "1,1.00,64000,2000,2000,2000 2,1.00,64000,2000,2000,2000");
    database.execute("UPDATE t SET price = 12.34; DELETE FROM t WHERE id = 1");
    lake.wait_for(&query, "2,12.34,64000,2000,2000,2000");
    running.stop();
    assert!(debezium.wait().unwrap().success());
}

#[test]
fn flattened_rows_in_json_and_avro_have_typed_and_nested_columns() {
    let ((database, settings), lake) = (postgres_source(), Lake::new());
    database.execute(
        "CREATE EXTENSION IF NOT EXISTS hstore;
         CREATE TABLE t (id INT PRIMARY KEY, price NUMERIC(6, 2), day DATE, place POINT, tags HSTORE, ints INT[]);
         INSERT INTO t VALUES (1, 1.5, '2024-02-29', '(1,2)', 'a=>b', '{1,2}'), (2, NULL, NULL, NULL, NULL, NULL)",
    );
    let flatten = "transforms=flatten transforms.flatten.type=io.debezium.transforms.ExtractNewRecordState \
                   transforms.flatten.delete.tombstone.handling.mode=rewrite transforms.flatten.add.fields=op \
                   hstore.handling.mode=map";
    let (mut debezium, running) = capture(&database, &format!("{settings} {flatten}"), &lake);
    let (json, avro) = (format!("debezium-{}.public.t", database.name), format!("flat-avro-{}", database.name));
    lake.wait_for(&format!(r#"SELECT count(*) FROM default."{json}""#), "2");
    database.execute("DELETE FROM t WHERE id = 2; ALTER TABLE t ADD later INT; UPDATE t SET price = -0.01, later = 7");
    let query = |table: &str| {
        format!(r#"SELECT id, price, day, place['y'], tags['a'], ints[2], later, __op FROM default."{table}""#)
    };
    let expected = "1,-0.01,2024-02-29,2.0,b,2,7,u";
    lake.wait_for(&query(&json), expected);
    running.stop();
    assert!(debezium.wait().unwrap().success());

    let (kafka, registry, lake) = (Kafka::shared(), SchemaRegistry::start(), Lake::new());
    kafka.copy_as_avro(&json, &avro, &registry);
    lake.sync(&registry.source(&avro), &[]);
    assert_eq!(lake.sql(&query(&avro)), expected);
}

/// A database, and the connector's settings for it. Each connector needs its own `server_id`.
fn mysql_source(server_id: u32) -> (Database, String) {
    let database = Database::mysql();
    let settings = format!(
        "connector.class=io.debezium.connector.mysql.MySqlConnector database.user=root database.password= \
         database.server.id={server_id} database.include.list={} snapshot.locking.mode=none \
         bigint.unsigned.handling.mode=precise schema.history.internal=io.debezium.relational.history.MemorySchemaHistory \
         schema.history.internal.store.only.captured.databases.ddl=true schema.history.internal.store.only.captured.tables.ddl=true \
         schema.history.internal.skip.unparseable.ddl=true",
        database.name
    );
    (database, settings)
}

#[test]
fn mysql() {
    let (database, settings) = mysql_source(987654);
    replays(&database, MYSQL, &settings, "REPEAT('x', 9999)");
}

#[test]
fn mysqls_statements_apply_to_rows_in_several_partitions() {
    let ((database, settings), lake, kafka) = (mysql_source(987655), Lake::new(), Kafka::shared());
    let prefix = format!("debezium-{}", database.name);
    kafka.create(&format!("{prefix}.{}.t", database.name), 3);
    let insert = |ids: std::ops::Range<i32>, values: &str| {
        String::from_iter(ids.map(|id| format!("INSERT INTO t VALUES ({id}, {values});")))
    };
    database.execute(&format!("CREATE TABLE t (id INT PRIMARY KEY, name TEXT, gone INT); {}", insert(0..9, "'a', 1")));
    let (mut debezium, running) = capture(&database, &settings, &lake);
    let count = format!("SELECT count(*) FROM {}", database.lake_table("t"));
    lake.wait_for(&count, "9");
    database.execute(&format!(
        "{} ALTER TABLE t RENAME COLUMN name TO title; {} ALTER TABLE t DROP gone, ADD qty INT NOT NULL DEFAULT 3; {}",
        insert(9..18, "'b', 2"),
        insert(18..27, "'c', 3"),
        insert(27..36, "'d', 4")
    ));
    lake.wait_for(&count, "36");
    running.stop();
    assert!(debezium.wait().unwrap().success());
    // A new pipeline finds all messages in the partitions at once, and reads them in another order.
    let later = Lake::new();
    later.sync(&kafka.url(&format!("{prefix},{prefix}.{}.t", database.name)), &[]);
    for lake in [&lake, &later] {
        assert_mirrors(lake, &database, &[Reader::Inlet]);
    }
}
