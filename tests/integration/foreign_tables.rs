//! A pipeline leaves alone the tables and files that it did not create, unless it is told to take them over.

use std::fs;

use serde_json::{Value, json};

use crate::changes::{event, upsert};
use crate::support::{Database, Lake, Outcome, PipelineFixture, Reader, assert_mirrors, file_checksums, java_paimon};

const TAKE_OVER: &str = "--take-over";

/// Has Java Paimon make tables with the key `id` and these other columns, and moves them into `database`.
fn create_with_java(lake: &Lake, database: &str, tables: &[(&str, &str, bool)]) {
    let other = Lake::new();
    let steps = tables.iter().flat_map(|(table, column, has_row)| {
        let step = |what: &str| {
            json!({
                "do": what, "warehouse": other.warehouse, "table": table, "key": ["id"], "options": ["bucket=3"],
                "columns": {"id": "INT", *column: "STRING"}, "rows": [["+I", {"id": 7, *column: "theirs"}]],
            })
        };
        [step("create")].into_iter().chain(has_row.then(|| step("write")))
    });
    java_paimon(&Vec::from_iter(steps));
    for (table, ..) in tables {
        let place = lake.table_folder(&format!("{database}.{table}"));
        fs::create_dir_all(place.parent().unwrap()).unwrap();
        fs::rename(other.table_folder(&format!("shop.{table}")), place).unwrap();
    }
}

fn check(lake: &Lake, database: &Database, flags: &[&str]) -> Outcome {
    lake.run(&[&["check", &database.url(), &lake.warehouse], flags].concat())
}

#[test]
fn an_unrelated_table_is_refused_before_anything_is_written_and_also_when_it_comes_later() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE orders (id INT PRIMARY KEY, n INT);
         INSERT INTO a VALUES (1); INSERT INTO orders VALUES (1, 1);",
    );
    create_with_java(&lake, "public", &[("orders", "note", true), ("later", "note", true)]);
    let before = file_checksums(&lake.warehouse);
    let checked = check(&lake, &database, &[]);
    assert!(checked.code == Some(1) && checked.stdout.contains("public.orders"), "{}", checked.stdout);
    lake.try_sync(&database.url(), &[]).assert_failure(1, "public.orders", TAKE_OVER);
    assert_eq!(file_checksums(&lake.warehouse), before);
    assert_eq!(database.execute("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"), "0");

    lake.sync(&database.url(), &["--exclude=orders"]);
    check(&lake, &database, &[TAKE_OVER]).assert_success();
    lake.sync(&database.url(), &[TAKE_OVER]);
    assert_eq!(lake.sql("SELECT * FROM public.orders"), "1,1");
    assert_eq!(lake.sql("SELECT * FROM public.orders VERSION AS OF 'inlet-replaced-1'"), "7,theirs");
    assert_eq!(lake.metadata("public.orders", "tag")[0]["tagTimeRetained"], Value::Null);

    // From now on the pipeline owns the table, even if the table is excluded for a while.
    lake.sync(&database.url(), &["--exclude=orders"]);
    check(&lake, &database, &[]).assert_success();
    lake.sync(&database.url(), &[]);

    let before = file_checksums(lake.table_folder("public.later"));
    database.execute("CREATE TABLE later (id INT PRIMARY KEY); INSERT INTO later VALUES (1);");
    assert_eq!(check(&lake, &database, &[]).code, Some(1));
    lake.try_sync(&database.url(), &[]).assert_failure(1, "public.later", TAKE_OVER);
    assert_eq!(file_checksums(lake.table_folder("public.later")), before);
    lake.sync(&database.url(), &[TAKE_OVER]);
    assert_mirrors(&lake, &database, &[Reader::Inlet, Reader::Java]);
}

#[test]
fn an_empty_table_that_was_made_ahead_is_used_unless_it_would_lose_a_column() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE fits (id INT PRIMARY KEY, note TEXT, n INT); INSERT INTO fits VALUES (1, 'a', 1);");
    create_with_java(&lake, "public", &[("fits", "note", false), ("differs", "note", false)]);
    lake.sync(&database.url(), &[]);
    assert_eq!(lake.sql("SELECT * FROM public.fits"), "1,a,1");
    assert_eq!(lake.metadata("public.fits", "schema").pop().unwrap()["options"]["bucket"], "3");

    database.execute("CREATE TABLE differs (id INT PRIMARY KEY); ALTER TABLE fits DROP note;");
    assert!(check(&lake, &database, &[]).stdout.contains("would lose its column `note`"));
    lake.try_sync(&database.url(), &[]).assert_failure(1, "would lose its column `note`", TAKE_OVER);
    assert_eq!(lake.column_types("public.differs"), "id INT, note STRING");
    lake.sync(&database.url(), &[TAKE_OVER]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn route_targets_tables_of_messages_and_dead_letters_are_refused_too() {
    let fixture =
        PipelineFixture::new(Database::mysql(), "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    create_with_java(&fixture.lake, "merged", &[("all", "note", true)]);
    fixture.write_pipeline("route: [{source-table: DB.t, sink-table: merged.all}]");
    assert!(fixture.lake.run(&["check", "p.yaml"]).stdout.contains("merged.all exists"));
    fixture.try_run(&[]).assert_failure(1, "merged.all", TAKE_OVER);
    assert_eq!(fixture.rows("merged.all"), "7,theirs");
    fixture
        .write_pipeline("route: [{source-table: DB.t, sink-table: merged.all}]\npipeline: {take-over: true}")
        .execute_and_run("");
    assert_eq!(fixture.rows("merged.all"), "1,");

    let lake = Lake::new();
    create_with_java(&lake, "shop", &[("t", "value", true)]);
    create_with_java(&lake, "dead_letters", &[("in", "note", true)]);
    let tables = || ["shop.t", "dead_letters.in"].map(|table| file_checksums(lake.table_folder(table)));
    let before = tables();
    lake.append("in.jsonl", [event("c", Value::Null, json!({"id": 7, "value": "ours"}))]);
    assert!(lake.run(&["check", "in.jsonl", &lake.warehouse]).stdout.contains("dead_letters.in, shop.t"));
    lake.try_sync("in.jsonl", &["--primary-key=id"]).assert_failure(1, "shop.t", TAKE_OVER);
    assert_eq!(tables(), before);
    upsert(&lake, &[], &[TAKE_OVER]);
    assert_eq!(lake.sql("SELECT * FROM shop.t"), "7,ours");

    lake.append("in.jsonl", [json!({"op": "?", "source": {"db": "shop", "table": "t"}})]);
    lake.try_sync("in.jsonl", &["--primary-key=id", "--dead-letters"]).assert_failure(1, "dead_letters.in", "--name");
    assert_eq!(tables()[1], before[1]);
}

#[test]
fn a_pipeline_does_not_own_the_table_of_a_deleted_one_with_the_same_name() {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[]);
    let second = ["--primary-key=id", "--name=second", TAKE_OVER];
    lake.try_sync("in.jsonl", &second).assert_failure(1, "belongs to the pipeline `in`", "--name");
    fs::remove_dir_all(lake.folder.path().join("lake/_inlet")).unwrap();
    for name in ["--name=second", "--name=in"] {
        lake.try_sync("in.jsonl", &["--primary-key=id", name]).assert_failure(1, "shop.t", TAKE_OVER);
    }
    upsert(&lake, &[(2, "b")], &[TAKE_OVER]);
    assert_eq!(lake.sql("SELECT count(*) FROM shop.t$consumers"), "1");
}

#[test]
fn a_folder_with_a_table_of_another_format_is_refused_and_its_files_always_stay() {
    let delta = r#"{"metaData":{"id":"x","format":{"provider":"parquet"},"schemaString":"","partitionColumns":[],"configuration":{}}}"#;
    for (name, text, refusing_view) in [
        ("day=1/000000_0", "Hive", None),
        ("_delta_log/00000000000000000000.json", delta, Some("--views=delta")),
        ("metadata/00000-a.metadata.json", "{}", Some("--views=iceberg")),
    ] {
        let (lake, path) = (Lake::new(), format!("lake/shop.db/t/{name}"));
        lake.write(&path, text);
        let before = file_checksums(lake.table_folder("shop.t"));
        lake.append("in.jsonl", [event("c", Value::Null, json!({"id": 1, "value": "a"}))]);
        lake.try_sync("in.jsonl", &["--primary-key=id"]).assert_failure(1, name, TAKE_OVER);
        if let Some(view) = refusing_view {
            lake.try_sync("in.jsonl", &["--primary-key=id", view, TAKE_OVER]).assert_failure(
                1,
                "another writer",
                "view off",
            );
        }
        assert_eq!(file_checksums(lake.table_folder("shop.t")), before);

        upsert(&lake, &[], &[TAKE_OVER]);
        if let Some(view) = refusing_view {
            lake.try_sync("in.jsonl", &["--primary-key=id", view]).assert_failure(1, "another writer", "view off");
        }
        upsert(&lake, &[(1, "b")], &["--views=none"]);
        let notes =
            ["bucket-0/notes.txt", "manifest/README", "index/export.csv"].map(|file| format!("lake/shop.db/t/{file}"));
        notes.iter().for_each(|path| lake.write(path, text));
        for command in ["compact", "expire --keep 1", "clean --older-than 0s"] {
            lake.table_command(command);
        }
        for path in notes.iter().chain([&path]) {
            assert_eq!(fs::read_to_string(lake.folder.path().join(path)).unwrap(), text);
        }
    }
}
