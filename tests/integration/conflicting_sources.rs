//! A second source under a pipeline's name is refused before it fences that pipeline or creates anything.

use bson::doc;
use serde_json::json;

use crate::support::{Database, Kafka, Lake, Mongo, MongoDatabase, Pulsar, Server};

const NAME: [&str; 2] = ["--name", "shop"];

/// Asserts that `second` is refused under the name of the pipeline that reads `first`. `add` inserts a second row into
/// `first`.
fn assert_refused(first: &str, second: &str, table: &str, add: impl FnOnce()) {
    let (lake, count) = (Lake::new(), format!("SELECT count(*) FROM {table}"));
    let is_refused = || {
        let report = lake.check(second, &NAME);
        assert!(report.code == Some(1) && report.stdout.contains("use another warehouse"), "{}", report.stdout);
        lake.try_sync(second, &NAME).assert_failure(1, "another", "use another warehouse");
    };
    let running = lake.start_sync(first, &NAME);
    lake.wait_for(&count, "1");
    is_refused();
    add();
    lake.wait_for(&count, "2");
    assert!(!running.stop().warned());

    is_refused();
    assert!(!lake.sync(first, &NAME).repeated_work());
    assert_eq!(lake.sql(&count), "2");
}

fn assert_database_refused(first: Database, second: &Database) {
    let first = first.with_one_row();
    assert_refused(&first.url(), &second.url(), &first.lake_table("t"), || {
        drop(first.execute("INSERT INTO t VALUES (2)"))
    });
}

#[test]
fn another_postgres_server() {
    let second = Database::new(Server::postgres(&["--wal_level=logical"])).with_one_row();
    assert_database_refused(Database::postgres(), &second);
    assert_eq!(second.replication_object_counts(), [0, 0, 0]);
    Lake::new().sync(&second.url(), &NAME);
}

#[test]
fn another_mysql_server() {
    assert_database_refused(Database::mysql(), &Database::mysql_with_gtids().with_one_row());
    assert_database_refused(Database::mysql_with_gtids(), &Database::mysql().with_one_row());
}

/// MariaDB's servers have no UUID, and all count their transactions from 1.
#[test]
fn another_mariadb_server_with_a_longer_log() {
    let first = Server::mariadb(&[]);
    for options in [&[][..], &["--server-id=2"]] {
        let second = Database::new(Server::mariadb(options)).with_one_row();
        second.execute("SET gtid_seq_no = 1000; INSERT INTO t VALUES (7)");
        assert_database_refused(Database::new(first.clone()), &second);
    }
}

#[test]
fn another_mongodb_deployment() {
    let (first, second) = (MongoDatabase::shared(), MongoDatabase::new(Mongo::start(&[])));
    [&first, &second].iter().for_each(|database| database.insert("t", [doc! {"_id": 1}]));
    assert_refused(&first.url(), &second.url(), &first.table("t"), || first.insert("t", [doc! {"_id": 2}]));
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn another_kafka_cluster() {
    let (first, second) = (Kafka::shared(), Kafka::start());
    for kafka in [first, &second] {
        kafka.create("twin", 1);
        kafka.send("twin", 0, &[r#"{"n": 1}"#]);
    }
    assert_refused(&first.url("twin"), &second.url("twin"), "default.twin", || first.send("twin", 0, &[r#"{"n": 2}"#]));
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn another_pulsar_cluster() {
    let (first, second) = (Pulsar::shared(), Pulsar::start());
    let send = |pulsar: &Pulsar| pulsar.send("twin", [(None, json!({"n": 1}).to_string())]);
    for pulsar in [first, &second] {
        pulsar.create("twin", 1);
        send(pulsar);
    }
    assert_refused(&first.url("twin"), &second.url("twin"), "default.twin", || send(first));
    assert_eq!(second.admin(reqwest::Method::GET, "twin/partitioned-stats", "")["subscriptions"], json!({}));
}

#[test]
fn another_selection_does_not_fence_a_running_pipeline() {
    for database in [Database::postgres(), Database::mysql()].map(Database::with_one_row) {
        let (lake, url) = (Lake::new(), database.url());
        let rows = |table: &str| format!("SELECT count(*) FROM {}", database.lake_table(table));
        database.execute("CREATE TABLE u (id INT PRIMARY KEY); INSERT INTO u VALUES (1);");
        let running = lake.start_sync(&url, &["--tables", "t"]);
        lake.wait_for(&rows("t"), "1");
        lake.check(&url, &["--tables", "t"]).assert_success();
        assert_eq!(lake.check(&url, &["--tables", "u"]).code, Some(1));
        lake.try_sync(&url, &["--tables", "u"]).assert_failure(1, "another selection", "--name");
        lake.sync(&url, &["--tables", "u", "--name", "second"]);
        database.execute("INSERT INTO t VALUES (2); CREATE TABLE v (id INT PRIMARY KEY);");
        lake.wait_for(&rows("t"), "2");

        running.stop();
        lake.sync(&url, &["--tables", "t,v"]);
        assert_eq!([rows("u"), rows("v")].map(|query| lake.sql(&query)), ["1", "0"]);
    }
}

#[test]
fn the_same_server_under_another_address_takes_over() {
    for database in [Database::postgres(), Database::mariadb()].map(Database::with_one_row) {
        let lake = Lake::new();
        let running = lake.start_sync(&database.url(), &[]);
        lake.wait_for(&format!("SELECT * FROM {}", database.lake_table("t")), "1");
        assert!(!lake.sync(&database.url().replace("127.0.0.1", "localhost"), &[]).repeated_work());
        running.wait().assert_failure(1, "another process has taken over", "one process");
    }
}
