//! Settings, tables and events that servers allow but that are rare.

use std::io::Write;
use std::process::Stdio;

use bson::doc;
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};

use crate::support::{Database, Kafka, Lake, MongoDatabase, Server, block_on, causes_recopy, wait_until};

fn check(url: &str) -> String {
    Lake::new().run(&["check", url]).assert_success().stdout
}

#[test]
fn a_damaged_binlog_event_stops_the_pipeline_until_it_is_purged() {
    let (database, lake) = (Database::new(Server::mysql(&[])), Lake::new());
    causes_recopy(&lake, &database, "CREATE TABLE t (id INT PRIMARY KEY, note TEXT);");
    let file = database.execute("SHOW BINARY LOG STATUS").split('\t').next().unwrap().to_owned();
    database.execute("INSERT INTO t VALUES (1, 'intact'); FLUSH BINARY LOGS;");
    let path = database.server.file(&format!("data/{file}"));
    let mut log = std::fs::read(&path).unwrap();
    let place = log.windows(6).rposition(|bytes| bytes == b"intact").unwrap();
    log[place] = b'I';
    std::fs::write(path, log).unwrap();
    lake.try_sync(&database.url(), &[]).assert_failure(1, "fails its checksum", "purge it");

    let newest = database.execute("SHOW BINARY LOG STATUS").split('\t').next().unwrap().to_owned();
    wait_until("the log is purged", || {
        database.execute(&format!("PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS")).lines().count() == 1
    });
    assert!(causes_recopy(&lake, &database, ""));
}

#[test]
fn an_incident_in_the_binlog_is_followed_by_a_new_copy() {
    let (database, lake) = (Database::new(Server::mysql(&["--max-binlog-stmt-cache-size=4096"])), Lake::new());
    causes_recopy(&lake, &database, "CREATE TABLE t (id INT PRIMARY KEY, note LONGTEXT) ENGINE = MyISAM;");
    // The row is too large to be logged, and MyISAM cannot roll it back.
    database.execute_ignoring_errors("INSERT INTO t VALUES (1, REPEAT('x', 100000));");
    assert!(causes_recopy(&lake, &database, "INSERT INTO t VALUES (2, '');"));
    assert!(!causes_recopy(&lake, &database, "INSERT INTO t VALUES (3, '');"));
}

#[test]
fn an_invisible_index_is_not_the_key() {
    let sql =
        "CREATE TABLE t (a BIGINT NOT NULL, b BIGINT NOT NULL, c INT NOT NULL, UNIQUE (a, b), UNIQUE (c) INVISIBLE);
               INSERT INTO t VALUES (1, 2, 3);";
    let (database, lake) = (Database::mysql(), Lake::new());
    causes_recopy(&lake, &database, sql);
    assert!(!causes_recopy(&lake, &database, "UPDATE t SET c = 4"));
}

#[test]
fn mariadb_has_collations_and_log_ins_of_its_own() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    let user = &database.name;
    database.execute(&format!(
        "INSTALL SONAME 'auth_ed25519'; ALTER USER {user} IDENTIFIED VIA ed25519 USING PASSWORD('{}');",
        crate::support::PASSWORD
    ));
    causes_recopy(
        &lake,
        &database,
        "CREATE TABLE t (id INT PRIMARY KEY) COLLATE utf8mb4_uca1400_ai_ci; INSERT INTO t VALUES (1);",
    );
    assert!(!causes_recopy(&lake, &database, "ALTER TABLE t ADD note VARCHAR(9); INSERT INTO t VALUES (2, 'é');"));
}

#[test]
fn a_postgres_copy_takes_composite_keys_time_limits_and_serializable_readers() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TYPE pair AS (a INT, b TEXT); CREATE TABLE t (id pair, code CHAR(3), PRIMARY KEY (id, code));
         INSERT INTO t SELECT ROW(n / 2, 'x')::pair, 'a' || n FROM generate_series(1, 9) n;",
    );
    let mut reader =
        database.server.client(Some(&database.name)).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    writeln!(reader.stdin.as_ref().unwrap(), "BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT count(*) FROM t;").unwrap();
    wait_until("it has read", || {
        database.execute("SELECT count(*) > 0 FROM pg_locks WHERE mode = 'SIReadLock' AND relation = 't'::regclass")
            == "t"
    });
    // inlet's sessions start with this timeout, and the throttled copy takes longer than the timeout allows.
    database.execute_as_admin(&format!("ALTER ROLE {} SET transaction_timeout = '900ms'", database.name));
    database.execute("CREATE TABLE slow (n INT); ALTER TABLE slow REPLICA IDENTITY FULL; INSERT INTO slow VALUES (1), (2), (3), (4);");
    let log = lake.sync(&database.url(), &["--copy-rate", "3"]);
    assert!(!log.retried() && reader.try_wait().unwrap().is_none(), "{log}");
    drop(reader.stdin.take());
    reader.wait().unwrap();
    assert!(!causes_recopy(&lake, &database, ""));
}

/// Postgres 18 refuses updates of such a table once they are published.
#[test]
fn whole_old_rows_with_a_generated_column_never_fail_the_applications_updates() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, twice INT GENERATED ALWAYS AS (2 * n) STORED);
         ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 1);",
    );
    let log = lake.sync(&database.url(), &[]);
    database.execute("UPDATE t SET n = 2");
    let remedy = "ALTER TABLE public.t REPLICA IDENTITY DEFAULT";
    let is_18 = database.execute("SELECT current_setting('server_version_num')::int >= 180000") == "t";
    assert_eq!(log.warned_about(remedy), is_18, "{log}");
    assert_eq!(causes_recopy(&lake, &database, remedy), is_18);
}

#[test]
fn a_mongodb_id_stays_one_row_when_a_replacement_changes_its_type() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    database.insert("t", [doc! {"_id": 1.0, "n": 1}]);
    lake.sync(&database.url(), &[]);
    database.update("t", doc! {"_id": 1}, doc! {"_id": 1, "n": 2});
    lake.sync(&database.url(), &[]);
    assert_eq!(lake.sql(&format!("SELECT _id, n FROM {}", database.table("t"))), "1,2");
}

#[test]
fn a_compacted_kafka_topic_is_warned_of() {
    let kafka = Kafka::shared();
    let topic = NewTopic::new("compacted", 1, TopicReplication::Fixed(1)).set("cleanup.policy", "compact");
    block_on(kafka.admin().create_topics([&topic], &AdminOptions::new())).unwrap().remove(0).unwrap();
    kafka.await_partition("compacted", 0);
    let report = check(&kafka.url("compacted"));
    assert!(report.contains("min.compaction.lag.ms=") && !report.contains("keeps its messages"), "{report}");
}
