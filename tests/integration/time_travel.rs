//! Time travel, tags, rollback and the system tables.

use serde_json::json;

use crate::changes::{event, upsert};
use crate::support::{Database, Lake, Reader, assert_mirrors, assert_rows, wait_until};

const VALUES: &str = "SELECT string_agg(value, '' ORDER BY id) FROM shop.t";

fn three_snapshots() -> Lake {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[]);
    lake.table_command("tag shop.t one");
    upsert(&lake, &[(1, "b"), (2, "b")], &[]);
    upsert(&lake, &[(3, "c")], &[]);
    lake
}

#[test]
fn sql_travels_by_snapshot_tag_and_time() {
    let lake = three_snapshots();
    let time = lake.sql("SELECT commit_time FROM shop.t$snapshots WHERE snapshot_id = 2");
    let with = |flag: &str, value: &str| lake.run(&["sql", &lake.warehouse, VALUES, "--format=csv", flag, value]);
    for (flag, clause, value, expected) in [
        ("--snapshot", "VERSION", "2", "bb"),
        ("--tag", "FOR VERSION", "one", "a"),
        ("--at", "FOR SYSTEM_TIME", &time, "bb"),
    ] {
        assert_eq!(with(flag, value).assert_success().stdout.lines().last(), Some(expected));
        assert_eq!(lake.sql(&format!("{VALUES} {clause} AS OF '{value}'")), expected);
    }
    assert_eq!(
        lake.sql("SELECT t.id FROM shop.t VERSION AS OF 3 WHERE t.id NOT IN (SELECT id FROM shop.t VERSION AS OF 2)"),
        "3"
    );
    with("--at", "2001-01-01").assert_failure(1, "shop.t has no snapshot from before 2001-01-01", "$snapshots");

    lake.table_command("compact");
    lake.table_command("expire --keep 1");
    with("--snapshot", "2").assert_failure(1, "shop.t has no snapshot 2", "expired");
    assert_eq!(lake.sql(&format!("{VALUES} VERSION AS OF 'one'")), "a");
    lake.try_table_command("tag shop.t one").assert_failure(1, "has a tag `one` already", "--delete");
    lake.try_table_command("tag shop.t ../up").assert_failure(2, "cannot name a tag", "/");
    lake.table_command("tag one --delete");
    assert_eq!(std::fs::read_dir(lake.table_folder("shop.t").join("bucket-0")).unwrap().count(), 1);
}

#[test]
fn a_tag_whose_files_are_gone_is_named_and_can_be_deleted() {
    let lake = three_snapshots();
    let tag = |name: &str| lake.table_folder("shop.t").join(format!("tag/tag-{name}"));
    let late = std::fs::read(tag("one")).unwrap();
    lake.table_command("tag one --delete");
    lake.table_command("expire --keep 1");
    for name in ["one", "inlet-replaced-1"] {
        std::fs::write(tag(name), &late).unwrap();
    }
    let clean = "clean --older-than 0s";
    lake.try_table_command(clean).assert_failure(1, "the tag one of shop.t is broken", "--delete");
    lake.table_command("tag one --delete");
    assert!(!tag("one").exists() && !tag("inlet-replaced-1").exists());
    std::fs::write(tag("inlet-replaced-1"), &late).unwrap();
    lake.table_command(clean);
    assert_eq!(lake.sql(VALUES), "bbc");

    // A `tag` command was interrupted, and its write arrived after the snapshot had expired.
    let snapshot = &serde_json::from_slice::<serde_json::Value>(&late).unwrap()["id"];
    std::fs::write(tag("one").with_file_name(format!("unconfirmed-{snapshot}-one")), "").unwrap();
    std::fs::write(tag("one"), &late).unwrap();
    lake.table_command(clean);
}

#[test]
fn system_tables_show_the_metadata() {
    let lake = three_snapshots();
    lake.append("in.jsonl", [event("d", json!({"id": 2}), json!(null))]);
    upsert(&lake, &[], &[]);
    for (query, expected) in [
        ("SELECT snapshot_id, commit_kind, delta_record_count FROM shop.t$snapshots LIMIT 2", "1,APPEND,1 2,APPEND,2"),
        ("SELECT schema_id, primary_keys LIKE '%id%' FROM shop.t$schemas", "0,true"),
        ("SELECT min_key, max_key, level, record_count FROM shop.t$files WHERE record_count > 1", "[1],[2],0,2"),
        ("SELECT record_count, file_count FROM shop.\"t$partitions\"", "5,4"),
        ("SELECT tag_name, snapshot_id FROM shop.t$tags", "one,1"),
        ("SELECT value FROM shop.t$options WHERE key = 'bucket'", "1"),
        ("SELECT rowkind, id FROM shop.t$audit_log ORDER BY id", "+I,1 -D,2 +I,3"),
        ("SELECT count(*) FROM shop.t$ro", "0"),
    ] {
        assert_eq!(lake.sql(query), expected);
    }
    lake.table_command("compact");
    assert_eq!(lake.sql(&format!("{VALUES}$ro")), "bc");
    lake.try_sql("SELECT * FROM shop.t$branches", "csv").assert_failure(
        1,
        "$branches is not implemented",
        "$snapshots",
    );
}

#[test]
fn a_table_of_messages_rolls_back_to_an_expired_tag_and_goes_on() {
    let lake = three_snapshots();
    lake.append("in.jsonl", [event("c", json!(null), json!({"id": 4, "value": "d", "more": 1}))]);
    upsert(&lake, &[], &[]);
    lake.table_command("tag later");
    lake.table_command("rescale shop.t 3");
    lake.table_command("expire --keep 1");

    lake.try_table_command("rollback shop.t 2").assert_failure(1, "no snapshot or tag `2`", "$tags");
    lake.table_command("rollback shop.t --tag one");
    assert_rows(&lake, "shop.t", &[Reader::Inlet, Reader::Rust], &[json!(["1", "a"])]);
    assert_eq!(lake.sql("SELECT tag_name FROM shop.t$tags"), "one");
    assert!(lake.table_command("clean --older-than 0s").contains("removed 0 files"));
    upsert(&lake, &[(5, "e")], &[]);
    assert_rows(&lake, "shop.t", &[Reader::Inlet, Reader::Java], &[json!(["1", "a", null]), json!(["5", "e", null])]);
}

#[test]
fn one_tag_holds_a_running_pipelines_tables_at_one_checkpoint_and_a_rollback_detaches() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (LIKE a INCLUDING ALL); INSERT INTO a VALUES (1, 0); INSERT INTO b VALUES (1, 0)");
    let mut pipeline = lake.start_sync(&database.url(), &["--set=public.b:deletion-vectors.enabled=true"]);
    let both = "SELECT a.n, b.n FROM public.a, public.b";
    lake.wait_for(both, "0,0");
    let (step, mut tagged) = ("UPDATE a SET n = n + 1; UPDATE b SET n = n + 1", Vec::new());
    wait_until("three states have been tagged", || {
        database.execute(&format!("BEGIN; {step}; COMMIT"));
        let tag = format!("v{}", tagged.len());
        lake.table_command(&format!("tag {tag}"));
        let found = lake.run(&["sql", &lake.warehouse, both, "--format=csv", "--tag", &tag]).assert_success().stdout;
        let (a, b) = found.lines().last().unwrap().split_once(',').unwrap();
        assert_eq!(a, b);
        tagged.push(a.to_owned());
        std::collections::BTreeSet::from_iter(&tagged).len() >= 3
    });

    lake.table_command("rollback public.b v0");
    database.execute("UPDATE a SET n = -1; UPDATE b SET n = -1");
    lake.wait_for(both, &format!("-1,{}", tagged[0]));
    assert_eq!(lake.status()["tables"][1]["state"], "detached");
    assert!(lake.try_sql(both, "csv").stderr.contains("public.b was rolled back"));

    lake.run(&["recopy", &lake.warehouse, "public.b"]).assert_success();
    lake.wait_for(both, "-1,-1");
    pipeline.assert_running();
    pipeline.stop();
    assert_mirrors(&lake, &database, &[Reader::Inlet, Reader::Rust]);
}
