//! Merge engines, where the log lacks the old row or some of the new one.

use serde_json::{Value, json};

use crate::support::{Database, Lake, Outcome, PipelineFixture};

const SUM: [&str; 2] = ["--set=merge-engine=aggregation", "--set=fields.n.aggregate-function=sum"];

/// Syncs more of Debezium's messages, each an operation with its old and its new row.
fn send(lake: &Lake, flags: &[&str], changes: &[(&str, Value, Value)]) -> Outcome {
    let event = |(op, before, after): &(&str, Value, Value)| json!({"op": op, "before": before, "after": after, "source": {"db": "d", "table": "t"}});
    lake.append("in.jsonl", changes.iter().map(event));
    lake.try_sync("in.jsonl", &[&["--primary-key=id"], flags].concat())
}

fn insert(id: i32, n: i32) -> (&'static str, Value, Value) {
    ("c", Value::Null, json!({"id": id, "n": n}))
}

fn update(id: i32, n: i32) -> (&'static str, Value, Value) {
    ("u", Value::Null, json!({"id": id, "n": n}))
}

fn delete(old: Value) -> (&'static str, Value, Value) {
    ("d", old, Value::Null)
}

#[test]
fn postgres_default_identity_gives_the_aggregates_of_whole_rows() {
    let database = Database::postgres();
    let columns = "id int PRIMARY KEY, n int, p int, c int, tags int[], note text, body text";
    for (table, identity) in [("t", "DEFAULT"), ("whole", "FULL")] {
        database.execute(&format!(
            "CREATE TABLE {table} ({columns}); ALTER TABLE {table} REPLICA IDENTITY {identity}, ALTER body SET STORAGE EXTERNAL;
             INSERT INTO {table} SELECT i, 10, 2, 1, ARRAY[i], 'a', repeat('x', 9000) FROM generate_series(1, 4) i;"
        ));
    }
    let functions = [
        "--set=fields.p.aggregate-function=product",
        "--set=fields.c.aggregate-function=count",
        "--set=fields.tags.aggregate-function=collect",
    ];
    let (lake, flags) = (Lake::new(), [&SUM[..], &functions].concat());
    lake.sync(&database.url(), &flags);
    for (sql, sums) in [
        ("UPDATE # SET n = 11, p = 3, tags = '{7}', note = NULL WHERE id = 1;", "1,11 2,10 3,10 4,10"),
        ("UPDATE # SET n = n + 1; UPDATE # SET n = n + 1, c = NULL; DELETE FROM # WHERE id = 2;", "1,13 2,0 3,12 4,12"),
        (
            "UPDATE # SET id = 5 WHERE id = 3; INSERT INTO # VALUES (6, 1); UPDATE # SET n = 2 WHERE id = 6;",
            "1,13 2,0 3,0 4,12 5,12 6,2",
        ),
        ("INSERT INTO # VALUES (3, 5); UPDATE # SET n = 6 WHERE id = 3;", "1,13 2,0 3,6 4,12 5,12 6,2"),
    ] {
        database.execute(&(sql.replace('#', "t") + &sql.replace('#', "whole")));
        let log = lake.sync(&database.url(), &flags);
        assert_eq!(lake.sql("SELECT id, n FROM public.t ORDER BY id"), sums, "{sql}");
        let all =
            |table| lake.sql(&format!("SELECT id, n, p, c, tags, note, length(body) FROM public.{table} ORDER BY id"));
        assert_eq!(all("t"), all("whole"), "{sql}");
        assert!(!log.repeated_work(), "{log}");
    }
}

#[test]
fn totals_of_several_rows_are_copied_again_for_lack_of_an_old_row() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE t (g int, id int, n int, PRIMARY KEY (g, id)); INSERT INTO t VALUES (1, 1, 10), (1, 2, 5), (2, 3, 1);",
    );
    fixture.write_pipeline(
        "transform: [{source-table: DB.t, projection: 'g, n', primary-keys: g,
  table-options: 'merge-engine=aggregation,fields.n.aggregate-function=sum'}]",
    );
    fixture.execute_and_run("");
    assert!(fixture.execute_and_run("UPDATE t SET n = 11 WHERE id = 1;").needed_recopies_of("t") > 0);
    assert_eq!(fixture.rows("DB.t"), "1,16 2,1");
    fixture.execute_and_run("DELETE FROM t WHERE id = 2;");
    assert_eq!(fixture.rows("DB.t"), "1,11 2,1");
}

#[test]
fn minimal_images_of_mysql_are_summed_once() {
    let (database, lake) = (Database::mysql(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, n INT, m INT); INSERT INTO t VALUES (1, 10, 1), (2, 10, 1);");
    lake.sync(&database.url(), &SUM);
    database.execute(
        "SET binlog_row_image = MINIMAL; UPDATE t SET m = 2; UPDATE t SET n = 11; UPDATE t SET m = 3; DELETE FROM t WHERE id = 2;",
    );
    assert!(!lake.sync(&database.url(), &SUM).repeated_work());
    assert_eq!(lake.sql(&format!("SELECT * FROM {} ORDER BY id", database.lake_table("t"))), "1,11,3 2,0,");
}

#[test]
fn messages_without_an_old_row_take_it_from_the_lake() {
    let grouped = ["--set=merge-engine=partial-update", "--set=fields.at.sequence-group=n", SUM[1]];
    for flags in [&SUM[..], &grouped] {
        let lake = Lake::new();
        let send = |changes: &[(&str, Value, Value)]| {
            let mut changes = changes.to_vec();
            changes.iter_mut().filter(|change| change.0 != "d").for_each(|change| change.2["at"] = 1.into());
            send(&lake, flags, &changes).assert_success();
            lake.sql("SELECT id, n FROM d.t ORDER BY id")
        };
        assert_eq!(send(&[insert(1, 10), insert(2, 10), insert(3, 10), update(1, 11)]), "1,11 2,10 3,10");
        assert_eq!(send(&[update(1, 12), update(4, 1), update(4, 2)]), "1,12 2,10 3,10 4,2");
        // In the second delete, the 0 is Debezium's placeholder for a NOT NULL column whose value it does not know.
        assert_eq!(send(&[delete(json!({"id": 2})), delete(json!({"id": 3, "n": 0}))]), "1,12 2,0 3,0 4,2");
        assert_eq!(send(&[insert(2, 5), update(2, 6)]), "1,12 2,6 3,0 4,2");
    }
}

#[test]
fn messages_without_an_old_row_are_refused_for_a_total_of_several() {
    for change in [update(1, 11), delete(json!({"id": 1}))] {
        let lake = Lake::new();
        send(&lake, &SUM, &[insert(1, 10)]).assert_success();
        send(&lake, &SUM, &[insert(1, 5)]).assert_success();
        send(&lake, &SUM, &[change]).assert_failure(1, "lacks its old row", "REPLICA IDENTITY FULL");
        assert_eq!(lake.sql("SELECT n FROM d.t"), "15");
    }
}

#[test]
fn a_maximum_cannot_take_an_update_back_without_its_old_row_either() {
    let (lake, max) = (Lake::new(), [SUM[0], "--set=fields.n.aggregate-function=max"]);
    send(&lake, &max, &[insert(1, 10), update(1, 5)]).assert_failure(1, "max cannot retract a value", "ignore-retract");
    send(&lake, &[&max[..], &["--set=fields.n.ignore-retract=true"]].concat(), &[]).assert_success();
    assert_eq!(lake.sql("SELECT n FROM d.t"), "10");
}

#[test]
fn a_left_out_value_that_the_lake_lacks_never_becomes_null() {
    let engines: [&[&str]; 4] = [
        &["--set=merge-engine=partial-update"],
        &["--set=merge-engine=first-row"],
        &SUM,
        &[SUM[0], "--set=fields.body.aggregate-function=listagg", "--set=fields.body.ignore-retract=true"],
    ];
    for flags in engines {
        let lake = Lake::new();
        let row = |id: i32, body: &str| json!({"id": id, "n": 1, "body": body});
        let sparse = |id| ("u", Value::Null, row(id, "__debezium_unavailable_value"));
        send(&lake, flags, &[("c", Value::Null, row(1, "text")), sparse(1)]).assert_success();
        assert_eq!(lake.sql("SELECT * FROM d.t"), "1,1,text");
        send(&lake, flags, &[sparse(2)]).assert_failure(1, "leaves out the column body", "REPLICA IDENTITY FULL");
    }
}
