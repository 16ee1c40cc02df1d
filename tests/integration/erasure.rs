//! After `compact`, `expire` and `clean`, no file holds a dropped column or a deleted row.

use serde_json::{Value, json};

use crate::changes::{event, upsert};
use crate::support::{
    Database, Lake, PipelineFixture, Reader, ViewReader, as_readers, assert_mirrors, assert_no_secrets, find_secrets,
};

/// These two values sort last and first, so that they appear in the files' min/max statistics.
const DROPPED: &str = "zz-dropped";
const PERSON: &str = "aa-person";

/// Runs `compact`, `expire` and `clean`, and returns what they have logged.
#[track_caller]
fn erase(lake: &Lake) -> String {
    let commands = ["compact", "expire --keep 1", "clean --older-than 0s"];
    commands.map(|command| lake.try_table_command(command).assert_success().stderr).concat()
}

/// A table's name, its key, and its options.
const KINDS: [(&str, &str, &str); 12] = [
    ("plain", "id", ""),
    ("large_files", "id", "target-file-size=1kb"),
    ("keyless", "", ""),
    ("keyless_large_files", "", "target-file-size=1kb"),
    ("vectors", "id", "deletion-vectors.enabled=true target-file-size=1kb"),
    ("input", "id", "changelog-producer=input"),
    ("lookup", "id", "changelog-producer=lookup"),
    ("full", "id", "changelog-producer=full-compaction"),
    ("indexed", "name", "bucket=-1 file-index.bloom-filter.columns=ssn"),
    ("partitioned", "id, name", "partition=name"),
    ("crossing", "id", "partition=name"),
    ("write_only", "id", "write-only=true"),
];

fn every_kind_of_table(views: &str, view_readers: &[ViewReader]) {
    let (database, lake) = (Database::mysql(), Lake::new());
    let mut flags = vec![format!("--views={views}")];
    for (table, key, options) in KINDS {
        let key = if key.is_empty() { String::new() } else { format!(", PRIMARY KEY ({key})") };
        database.execute(&format!(
            "CREATE TABLE {table} (id INT, name VARCHAR(20), ssn VARCHAR(20) DEFAULT '{DROPPED}', n INT{key});
             INSERT INTO {table} (id, name) VALUES (1, '{PERSON}'), (2, 'b'), (3, 'c');"
        ));
        flags.extend(options.split_whitespace().map(|option| format!("--set={}:{option}", database.lake_table(table))));
    }
    if views == "hudi" {
        flags.push(format!("--set={}:inlet.views=none", database.lake_table("write_only")));
    }
    let after = |sql: &str| {
        database.execute(&String::from_iter(KINDS.map(|(table, ..)| sql.replace('#', table))));
        lake.sync(&database.url(), &Vec::from_iter(flags.iter().map(String::as_str)));
    };
    after("");
    // The recopy makes inlet tag each table. The next checkpoint gives the views both inserted and updated rows.
    lake.run(&["recopy", &lake.warehouse, "*"]).assert_success();
    after("");
    after("UPDATE # SET n = 1 WHERE id < 3; INSERT INTO # (id, name) VALUES (4, 'd');");
    lake.table_command("compact");

    // The tables are now fully compacted, so the dropped column is the only reason to compact them again.
    after("ALTER TABLE # DROP ssn;");
    let holds = |secret, table| !find_secrets(lake.table_folder(&database.lake_table(table)), &[secret]).is_empty();
    assert!(KINDS.iter().all(|(table, ..)| holds(DROPPED, table)));
    erase(&lake);
    assert_no_secrets(&lake.warehouse, &[DROPPED]);

    after("DELETE FROM # WHERE id = 1;");
    assert!(KINDS.iter().all(|(table, ..)| holds(PERSON, table)));
    erase(&lake);
    assert_no_secrets(&lake.warehouse, &[PERSON]);
    assert_mirrors(&lake, &database, &[&as_readers(view_readers)[..], &[Reader::Inlet, Reader::Java]].concat());
    lake.table_command("fsck");
}

#[test]
fn nothing_is_left_in_any_kind_of_table() {
    every_kind_of_table("none", &[]);
}

#[test]
fn nothing_is_left_in_the_views() {
    every_kind_of_table("iceberg,delta", &ViewReader::DUCKDB);
}

#[test]
fn nothing_is_left_in_the_hudi_view() {
    every_kind_of_table("hudi", &[]);
}

#[test]
fn the_old_values_of_a_column_that_gets_a_mask_go_too() {
    let tables = format!(
        "CREATE TABLE t (id INT PRIMARY KEY, ssn TEXT, note TEXT); INSERT INTO t VALUES (1, '{DROPPED}', '{PERSON}');"
    );
    let mut fixture = PipelineFixture::new(Database::postgres(), &tables);
    fixture.lake.environment.push(("INLET_HASH_KEY", "a key that is long enough for a test".into()));
    let sink = "sink: {type: paimon, catalog.properties.warehouse: lake, views: 'iceberg,delta'}";
    fixture.write_pipeline(sink).execute_and_run("");
    fixture.write_pipeline(&format!(
        "{sink}\ntransform: [{{source-table: DB.t, projection: 'id, HASH(ssn) AS ssn'}}]\npipeline: {{on-edit: recopy}}"
    ));
    fixture.execute_and_run("");
    erase(&fixture.lake);
    assert_no_secrets(&fixture.lake.warehouse, &[DROPPED, PERSON]);
    assert_eq!(fixture.lake.sql("SELECT count(ssn) FROM public.t"), "1");
}

#[test]
fn it_works_beside_a_running_pipeline_and_for_tables_that_were_dropped_or_have_left_it() {
    let (database, lake) = (Database::postgres(), Lake::new());
    for table in ["t", "gone", "left_out"] {
        database.execute(&format!(
            "CREATE TABLE {table} (id INT PRIMARY KEY, name TEXT); INSERT INTO {table} VALUES (1, '{PERSON}'), (2, 'b');"
        ));
    }
    let views = "--views=iceberg,delta";
    lake.sync(&database.url(), &[views]);
    database.execute("DELETE FROM left_out WHERE id = 1; DROP TABLE gone;");
    lake.sync(&database.url(), &[views]);
    let pipeline = lake.start_sync(&database.url(), &[views, "--exclude=left_out"]);
    database.execute("DELETE FROM t WHERE id = 1;");
    lake.wait_for("SELECT id FROM public.t", "2");
    erase(&lake);
    assert_no_secrets(&lake.warehouse, &[PERSON]);
    database.execute("INSERT INTO t VALUES (3, 'c');");
    lake.wait_for("SELECT count(*) FROM public.t", "2");
    pipeline.stop();
}

#[test]
fn the_commands_name_the_tags_and_consumers_that_still_hold_a_row() {
    let lake = Lake::new();
    upsert(&lake, &[(1, PERSON), (2, "b")], &[]);
    lake.table_command("tag shop.t audit");
    let read_changes = || lake.run(&["changes", &lake.warehouse, "shop.t", "--consumer=billing"]).assert_success();
    read_changes();
    lake.append("in.jsonl", [event("d", json!({"id": 1}), Value::Null)]);
    upsert(&lake, &[], &[]);
    let log = erase(&lake);
    assert!(log.contains("`billing`"), "{log}");

    read_changes();
    let log = erase(&lake);
    assert!(log.contains("`audit`") && !find_secrets(&lake.warehouse, &[PERSON]).is_empty(), "{log}");
    lake.table_command("tag shop.t audit --delete");
    assert_no_secrets(&lake.warehouse, &[PERSON]);

    lake.write("lake/shop.db/t/part-00000.parquet", PERSON);
    assert!(erase(&lake).contains("part-00000.parquet"));
}

#[test]
fn expiry_without_a_compaction_leaves_the_tag_of_replaced_rows() {
    let (database, lake) = (Database::postgres(), Lake::new());
    for sql in ["CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);", "TRUNCATE t;"] {
        database.execute(sql);
        lake.sync(&database.url(), &[]);
    }
    for command in ["expire --keep 1", "compact", "expire"] {
        lake.table_command(command);
    }
    assert_eq!(lake.sql("SELECT * FROM public.t VERSION AS OF 'inlet-replaced-1'"), "1");
}

#[test]
fn clean_removes_a_staged_copy_that_a_killed_process_has_left() {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[]);
    lake.write("lake/_inlet/in/staged copies.db/0123/bucket-0/data-x-0.parquet", PERSON);
    lake.table_command("clean");
    lake.table_command("clean --older-than 0s --dry-run");
    assert_eq!(find_secrets(&lake.warehouse, &[PERSON]).len(), 1);
    lake.table_command("clean --older-than 0s");
    assert_no_secrets(&lake.warehouse, &[PERSON]);
}
