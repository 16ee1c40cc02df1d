//! After the source is restored from an older backup, a tag that does not expire keeps the newer rows.

use bson::doc;
use serde_json::{Value, json};

use crate::support::{
    Database, Lake, Mongo, MongoDatabase, Reader, Server, assert_mirrors, block_on, catalog_url, render, wait_until,
};

const BACK_UP: &str = "cp -a data backup";
const RESTORE: &str = "rm -rf data && mv backup data";
const OLDER: &str = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);";
const NEWER: &str = "INSERT INTO t VALUES (2); CREATE TABLE newer (id INT PRIMARY KEY); INSERT INTO newer VALUES (3);";

fn rescue_tags(lake: &Lake, table: &str) -> Value {
    let status = lake.status();
    status["tables"].as_array().unwrap().iter().find(|entry| entry["name"] == table).unwrap()["rescue_tags"].clone()
}

/// Asserts that the tables `t` and `newer` each have a tag with their rows from before the restore. Returns the tag of
/// `t`.
#[track_caller]
fn assert_rescued(lake: &Lake, database: &str, column: &str) -> String {
    for command in ["compact", "expire --keep 1 --older-than 0s", "clean --older-than 0s"] {
        lake.table_command(command);
    }
    let text = lake.run(&["status", &lake.warehouse]).assert_success().stdout;
    let [tag, _] = [("t", "1 2"), ("newer", "3")].map(|(table, ids)| {
        let table = format!("{database}.{table}");
        let [tag]: [String; 1] = serde_json::from_value(rescue_tags(lake, &table)).unwrap();
        assert_eq!(lake.sql(&format!("SELECT {column} FROM {table} VERSION AS OF '{tag}' ORDER BY 1")), ids);
        assert!(lake.metadata(&table, "tag").iter().all(|tag| tag["tagTimeRetained"].is_null()));
        assert!(text.contains(&format!("{table} {tag}")), "{text}");
        tag
    });
    assert_eq!(lake.sql(&format!("SELECT {column} FROM {database}.t")), "1");
    tag
}

fn restore_files(database: Database) {
    let (lake, server) = (Lake::new(), &database.server);
    let restart = |between| {
        server.process.restart(between);
        server.await_ready();
    };
    database.execute(OLDER);
    lake.sync(&database.url(), &[]);
    restart(BACK_UP);
    database.execute(NEWER);
    lake.sync(&database.url(), &[]);
    assert_eq!(rescue_tags(&lake, &database.lake_table("t")), json!([]));
    restart(RESTORE);
    lake.sync(&database.url(), &[]);
    assert_rescued(&lake, database.lake_name(), "id");
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn postgres_from_its_files() {
    restore_files(Database::new(Server::postgres(&["--wal_level=logical"])));
}

#[test]
fn mysql_from_its_files() {
    restore_files(Database::new(Server::mysql(&["--innodb-flush-log-at-trx-commit=1"])));
}

#[test]
fn mongodb_from_its_files() {
    let (database, lake) = (MongoDatabase::new(Mongo::start(&[])), Lake::new());
    let restart = |between| {
        database.server.run("admin", doc! {"fsync": 1});
        database.server.process.restart(between);
        let hello = || block_on(database.server.client.database("admin").run_command(doc! {"hello": 1}));
        wait_until("MongoDB has a primary", || hello().is_ok_and(|reply| reply.get_bool("isWritablePrimary").unwrap()));
    };
    database.insert("t", [doc! {"_id": 1, "id": 1}]);
    lake.sync(&database.url(), &[]);
    restart(BACK_UP);
    database.insert("t", [doc! {"_id": 2, "id": 2}]);
    database.insert("newer", [doc! {"_id": 3, "id": 3}]);
    lake.sync(&database.url(), &[]);
    restart(RESTORE);
    lake.sync(&database.url(), &[]);
    assert_rescued(&lake, &database.name, "id");
}

#[test]
fn mysql_from_a_dump_with_a_reset_log() {
    let (database, lake) = (Database::new(Server::mysql(&[])), Lake::new());
    database.execute(&format!("{OLDER}{NEWER}"));
    lake.sync(&database.url(), &[]);
    database.execute(&format!("DROP TABLE t, newer; {OLDER} RESET BINARY LOGS AND GTIDS;"));
    lake.sync(&database.url(), &[]);
    assert_rescued(&lake, database.lake_name(), "id");
}

#[test]
fn postgres_from_a_dump_and_status_names_the_tag_until_it_is_deleted() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(&format!("{OLDER}{NEWER}"));
    lake.sync(&database.url(), &[]);
    // Dropping the database also drops its slots.
    database.server.execute(&format!("DROP DATABASE {0};\nCREATE DATABASE {0} OWNER {0};", database.name));
    database.execute(OLDER);
    lake.sync(&database.url(), &[]);
    let tag = assert_rescued(&lake, "public", "id");

    let pipeline = lake.start_sync(&database.url(), &["--listen=0"]);
    let url = catalog_url(&pipeline);
    wait_until("the page names the tag", || render(&url).contains(&format!("public.t {tag}")));
    pipeline.stop();

    lake.table_command(&format!("tag public.t {tag} --delete"));
    assert_eq!(rescue_tags(&lake, "public.t"), json!([]));
    assert_eq!(rescue_tags(&lake, "public.newer").as_array().unwrap().len(), 1);
}
