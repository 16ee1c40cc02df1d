//! Entries follow their tables through changes at the source, and through commands.

use serde_json::json;

use super::subject::{GLUE, METASTORE, REST, Subject, as_csv, lake_trusting, new_lake};
use crate::changes::upsert;
use crate::support::{CatalogServer, Database, Event, Recorder, wait_until};

/// Asserts that each catalog lists exactly these tables, each with its columns and its rows.
#[track_caller]
fn assert_listed(subjects: &[Subject], tables: &[(&str, &str, &str)]) {
    for subject in subjects {
        let format = subject.format;
        assert_eq!(subject.tables(), json!(Vec::from_iter(tables.iter().map(|(name, ..)| name))), "{format}");
        for (name, columns, rows) in tables {
            assert_eq!(subject.entry(name)["columns"], json!(Vec::from_iter(columns.split(','))), "{format} {name}");
            if subject.has_reader() {
                assert_eq!(subject.rows(name), *rows, "{format} {name}");
            }
        }
    }
}

fn entries_follow_their_tables(server: &'static CatalogServer, formats: &[&'static str]) {
    let (database, lake) = (Database::postgres(), lake_trusting(server.url()));
    let subjects = Vec::from_iter(formats.iter().map(|format| Subject::new(server, format, "public")));
    let flags = Vec::from_iter(subjects.iter().map(Subject::flag));
    let flags = Vec::from_iter(flags.iter().map(String::as_str).chain(["--set=public.t:partition=region"]));
    let after = |sql: &str, flags: &[&str]| {
        database.execute(sql);
        lake.sync(&database.url(), flags)
    };
    let assert_hudi_partitions = |expected: &[&str]| {
        for subject in subjects.iter().filter(|subject| subject.format == "hudi") {
            assert_eq!(subject.entry("t")["partitions"], json!(expected));
        }
    };

    let log = after(
        "CREATE TABLE t (id INT, region TEXT, note TEXT, n INT, PRIMARY KEY (id, region)); \
         INSERT INTO t VALUES (1, 'eu', 'a', 1), (2, 'eu', 'b', 2); CREATE TABLE old (id INT PRIMARY KEY, price NUMERIC(5, 2)); \
         INSERT INTO old VALUES (7, 1.5); CREATE TABLE gone (id INT PRIMARY KEY);",
        &flags,
    );
    assert_eq!(log.events().filter(|event| matches!(event, Event::TableRegistered { .. })).count(), 3 * subjects.len());
    let first = ("t", "id,region,note,n", "1,eu,a,1 2,eu,b,2");
    assert_listed(&subjects, &[("gone", "id", ""), ("old", "id,price", "7,1.50"), first]);
    assert_hudi_partitions(&["region=eu/bucket-0"]);
    lake.table_command("tag public.t first");

    let log = after(
        "ALTER TABLE t DROP note; ALTER TABLE t RENAME n TO amount; ALTER TABLE t ALTER amount TYPE BIGINT; \
         ALTER TABLE t ADD day TEXT; DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (3, 'us', 5000000000, 'mon'); \
         ALTER TABLE old RENAME TO renamed; DROP TABLE gone;",
        &flags,
    );
    // A REST catalog warns if it has to register a table anew.
    assert!(!log.warned_about("catalog") && !log.warned_about("registered anew"), "{log}");
    let (renamed, changed) =
        (("renamed", "id,price", "7,1.50"), ("t", "id,region,amount,day", "2,eu,2, 3,us,5000000000,mon"));
    assert_listed(&subjects, &[renamed, changed]);
    assert_hudi_partitions(&["region=eu/bucket-0", "region=us/bucket-0"]);
    for subject in subjects.iter().filter(|subject| subject.format == "iceberg") {
        assert_eq!(as_csv(&subject.ask(json!({"do": "read iceberg", "table": "t", "tag": "first"}))), first.2);
    }

    lake.table_command("compact");
    lake.table_command("expire --keep 1");
    assert_eq!(lake.metadata("public.t", "snapshot").len(), 1);
    assert_listed(&subjects, &[renamed, changed]);
    lake.table_command("rollback public.t first");
    assert_listed(&subjects, &[renamed, first]);
    assert_hudi_partitions(&["region=eu/bucket-0"]);

    // A run that names no catalog keeps the tables in those that they have.
    lake.run(&["recopy", &lake.warehouse, "public.t"]).assert_success();
    after("", &["--exclude=renamed"]);
    assert_listed(&subjects, &[renamed, changed]);
    lake.table_command("drop public.renamed");
    assert_listed(&subjects, &[changed]);
    let status = lake.status();
    assert_eq!(status["catalogs"].as_array().unwrap().len(), subjects.len());
    assert_eq!((&status["catalogs"][0]["lag_ms"], &status["warnings"]), (&json!(0), &json!([])));

    after("", &["--exclude=renamed", "--catalog=none"]);
    assert_listed(&subjects, &[]);
    // The views stay, so a Hudi view keeps its consumer, beside the pipeline's.
    let consumers = 1 + usize::from(formats.contains(&"hudi"));
    assert_eq!(lake.file_names("public.t", "consumer").len(), consumers);
    assert_eq!(lake.status()["catalogs"], json!([]));
    assert_eq!(lake.sql("SELECT count(*) FROM public.t"), "2");
}

#[test]
fn a_hive_metastore_follows_the_tables_in_every_format() {
    entries_follow_their_tables(&METASTORE, &["paimon", "iceberg", "delta", "hudi"]);
}

#[test]
fn glue_follows_the_tables_in_every_format() {
    entries_follow_their_tables(&GLUE, &["paimon", "iceberg", "delta", "hudi"]);
}

#[test]
fn a_rest_catalog_follows_the_tables() {
    entries_follow_their_tables(&REST, &["iceberg"]);
}

#[test]
fn a_metastore_takes_a_paimon_entry_with_a_zoned_timestamp() {
    let (database, lake, subject) = (Database::postgres(), new_lake(), Subject::new(&METASTORE, "paimon", "public"));
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, seen TIMESTAMPTZ); INSERT INTO t VALUES (1, NULL);");
    lake.sync(&database.url(), &[&subject.flag()]);
    assert_eq!(subject.entry("t")["types"], json!(["int", "timestamp with local time zone"]));
    assert_eq!(subject.rows("t"), "1,");
}

#[test]
fn a_catalog_adds_its_view_to_those_that_a_table_has() {
    let (lake, subject) = (lake_trusting(GLUE.url()), Subject::new(&GLUE, "iceberg", "shop"));
    upsert(&lake, &[(1, "a")], &["--views=delta"]);
    upsert(&lake, &[], &[&subject.flag()]);
    assert_eq!(
        (lake.status()["tables"][0]["views"]["formats"].take(), subject.rows("t")),
        (json!(["iceberg", "delta"]), "1,a".into())
    );
    lake.try_sync("in.jsonl", &["--primary-key=id", "--views=none", &subject.flag()]).assert_failure(
        2,
        "needs the iceberg view",
        "--catalog none",
    );
    upsert(&lake, &[], &["--views=none"]);
    assert_eq!((subject.tables(), lake.file_names("shop.t", "consumer").len()), (json!([]), 1));
}

#[test]
fn a_rest_catalog_takes_version_3_a_rebuilt_view_and_tags_and_loses_another_writers_commit() {
    let (lake, subject) = (new_lake(), Subject::new(&REST, "iceberg", "shop"));
    upsert(&lake, &[(1, "a")], &[&subject.flag()]);
    subject.ask(json!({"do": "empty", "table": "t"}));
    assert_eq!(subject.rows("t"), "");
    upsert(&lake, &[], &[]);
    assert_eq!(subject.rows("t"), "1,a");

    std::fs::remove_dir_all(lake.table_folder("shop.t").join("metadata")).unwrap();
    upsert(&lake, &[(2, "b")], &[]);
    assert_eq!(subject.rows("t"), "1,a 2,b");

    upsert(&lake, &[], &["--set=metadata.iceberg.format-version=3"]);
    assert!(!lake.try_table_command("tag shop.t before").assert_success().stderr.contains("registered anew"));
    upsert(&lake, &[(1, "c"), (3, "c")], &[]);
    assert_eq!(subject.rows("t"), "1,c 2,b 3,c");
    assert_eq!(as_csv(&subject.ask(json!({"do": "read iceberg", "table": "t", "tag": "before"}))), "1,a 2,b");
}

#[test]
fn checkpoints_cost_a_paimon_entry_nothing_and_leave_few_files_of_an_iceberg_entry() {
    let (lake, recorder) = (new_lake(), Recorder::in_front_of(GLUE.port));
    let [paimon, iceberg] = ["paimon", "iceberg"].map(|format| Subject::new(&GLUE, format, "default"));
    lake.append("in.jsonl", [json!({"id": 0})]);
    let running = lake.start_sync("in.jsonl", &[&paimon.flag_through(recorder.port), &iceberg.flag()]);
    wait_until("the table is registered", || iceberg.tables() == json!(["in"]) && paimon.tables() == json!(["in"]));
    let location = || iceberg.entry("in")["parameters"]["metadata_location"].as_str().unwrap().to_owned();
    for id in 1..40 {
        let before = location();
        lake.append("in.jsonl", [json!({"id": id})]);
        wait_until("the entry changes", || location() != before);
    }
    running.stop();
    assert_eq!(iceberg.rows("in").split(' ').count(), 40);
    // Every 30 seconds, one more request looks whether the entry is still there.
    assert!(recorder.count("AWSGlue.") < 12 && !recorder.has_seen("UpdateTable"));
    let folder = location().strip_prefix("file://").unwrap().rsplit_once('/').unwrap().0.to_owned();
    assert!(!folder.starts_with(lake.table_folder("default.in").to_str().unwrap()));
    assert!(std::fs::read_dir(folder).unwrap().count() <= 32);
}
