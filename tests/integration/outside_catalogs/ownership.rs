//! An entry that inlet did not make for this very table is left alone.

use std::process::Command;

use serde_json::json;

use super::subject::{GLUE, METASTORE, REST, Subject, lake_trusting, new_lake};
use crate::changes::upsert;
use crate::support::{Database, Lake, output_of};

#[test]
fn another_programs_entry_is_neither_replaced_nor_dropped() {
    for server in [&*METASTORE, &*GLUE, &*REST] {
        let (database, lake) = (Database::postgres(), lake_trusting(server.url()));
        let subject = Subject::new(server, "iceberg", "public");
        let (url, flag) = (database.url(), subject.flag());
        database.execute(
            "CREATE TABLE taken (id INT PRIMARY KEY); CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);",
        );
        let check = || lake.run(&["check", &url, &lake.warehouse, &flag]);
        check().assert_success();
        subject.ask(json!({"do": "create", "table": "taken"}));
        let theirs = subject.entry("taken");
        assert!(check().stdout.contains("taken that inlet did not make"));

        lake.try_sync(&url, &[&flag, "--take-over"]).assert_failure(1, "inlet did not make", "database-suffix");
        let status = lake.status();
        assert!(status["catalogs"][0]["refused_tables"]["public.taken"]["error"].is_string(), "{status}");
        assert_eq!((subject.rows("t"), lake.file_names("public.taken", "consumer").len()), ("1".into(), 1));
        database.execute("DROP TABLE taken");
        lake.sync(&url, &[&flag]);
        lake.sync(&url, &["--catalog=none"]);
        assert_eq!((subject.tables(), subject.entry("taken")), (json!(["taken"]), theirs));
    }
}

#[test]
fn a_copy_of_the_warehouse_gets_the_entries_only_with_take_over() {
    for server in [&*GLUE, &*REST] {
        let (original, subject) = (lake_trusting(server.url()), Subject::new(server, "iceberg", "shop"));
        upsert(&original, &[(1, "a")], &[&subject.flag()]);
        let copy = Lake { environment: original.environment.clone(), ..Lake::new() };
        output_of(Command::new("cp").arg("-a").arg(original.folder.path().join(".")).arg(copy.folder.path()), "");
        upsert(&copy, &[(1, "b")], &[]);
        assert_eq!(copy.file_names("shop.t", "consumer").len(), 1);
        copy.try_sync("in.jsonl", &["--primary-key=id", &subject.flag()]).assert_failure(
            1,
            "another warehouse",
            "--take-over",
        );
        assert_eq!(subject.rows("t"), "1,a");

        upsert(&copy, &[], &[&subject.flag(), "--take-over"]);
        upsert(&original, &[], &["--catalog=none"]);
        assert_eq!(subject.rows("t"), "1,b");
    }
}

#[test]
fn names_that_a_metastore_cannot_have_hold_up_no_other_table() {
    let (database, lake, subject) = (Database::postgres(), new_lake(), Subject::new(&METASTORE, "iceberg", "public"));
    database.execute(r#"CREATE TABLE "Orders" ("Id" INT PRIMARY KEY, id INT); INSERT INTO "Orders" VALUES (1, 2);"#);
    lake.sync(&database.url(), &[&subject.flag()]);
    database.execute(r#"CREATE TABLE orders (id INT PRIMARY KEY); CREATE TABLE "größe" (id INT PRIMARY KEY); CREATE TABLE z (id INT PRIMARY KEY);"#);
    lake.try_sync(&database.url(), &[&subject.flag(), "--take-over"]).assert_failure(1, "behind in 2", "");
    let refused = lake.status()["catalogs"][0]["refused_tables"].take();
    assert_eq!(Vec::from_iter(refused.as_object().unwrap().keys()), ["public.größe", "public.orders"]);
    assert_eq!(
        (subject.tables(), subject.entry("orders")["columns"].take()),
        (json!(["orders", "z"]), json!(["id", "id_"]))
    );
}
