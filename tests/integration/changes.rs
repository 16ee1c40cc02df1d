//! `inlet changes`.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{Database, Lake, Outcome, wait_until};

pub fn event(op: &str, before: Value, after: Value) -> Value {
    json!({"op": op, "before": before, "after": after, "source": {"db": "shop", "table": "t"}})
}

/// Adds the rows with these ids and values, and syncs.
pub fn upsert(lake: &Lake, rows: &[(i64, &str)], flags: &[&str]) {
    lake.append("in.jsonl", rows.iter().map(|(id, value)| event("c", Value::Null, json!({"id": id, "value": value}))));
    lake.sync("in.jsonl", &[&["--primary-key=id"], flags].concat());
}

fn try_changes(lake: &Lake, flags: &[&str]) -> Outcome {
    lake.run(&[&["changes", &lake.warehouse, "shop.t"], flags].concat())
}

/// Runs `inlet changes`, and abbreviates each event to its operation, id and values, such as `c1a u1a>b d2`.
fn changes(lake: &Lake, flags: &[&str]) -> String {
    let brief = |event: Value| {
        let values =
            Vec::from_iter(["before", "after"].iter().filter_map(|side| event[side]["value"].as_str())).join(">");
        let id = event["after"]["id"].as_i64().or(event["before"]["id"].as_i64()).unwrap();
        format!("{}{id}{values}", event["op"].as_str().unwrap())
    };
    Vec::from_iter(try_changes(lake, flags).assert_success().stdout.lines().map(|line| brief(line.parse().unwrap())))
        .join(" ")
}

#[test]
fn each_changelog_producer_gives_the_changes_that_it_records() {
    for (producer, second, after_truncate) in [
        ("none", "u1c d2", None),
        ("input", "u1a>b u1b>c d2", Some("d1c")),
        ("lookup", "u1a>c d2a", Some("d1c")),
        ("full-compaction", "u1a>c d2a", Some("d1c")),
    ] {
        let (lake, row) = (Lake::new(), |value: &str| json!({"id": 1, "value": value}));
        upsert(&lake, &[(1, "a"), (2, "a")], &[&format!("--set=changelog-producer={producer}")]);
        lake.table_command("tag first");
        lake.append(
            "in.jsonl",
            [event("u", row("a"), row("b")), event("u", row("b"), row("c")), event("d", json!({"id": 2}), Value::Null)],
        );
        upsert(&lake, &[], &[]);
        assert_eq!(changes(&lake, &["--to", "first"]), "c1a c2a", "{producer}");
        assert_eq!(changes(&lake, &["--from", "first"]), second, "{producer}");
        assert_eq!(changes(&lake, &["--full", "--consumer", "me"]), "c1c");

        lake.append("in.jsonl", [event("t", Value::Null, Value::Null)]);
        upsert(&lake, &[], &[]);
        match after_truncate {
            Some(expected) => assert_eq!(changes(&lake, &["--consumer", "me"]), expected),
            None => {
                try_changes(&lake, &["--consumer", "me"]).assert_failure(1, "no changelog-producer recorded", "--full")
            }
        }
    }
}

#[test]
fn a_consumer_resumes_and_holds_expiry_back() {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[]);
    assert_eq!(changes(&lake, &["--consumer", "me"]), "c1a");
    upsert(&lake, &[(2, "b")], &[]);
    upsert(&lake, &[(3, "c")], &[]);
    assert!(lake.try_table_command("expire --keep 1").assert_success().stderr.contains("the consumer `me` holds"));
    assert_eq!(lake.sql("SELECT next_snapshot_id FROM shop.t$consumers WHERE consumer_id = 'me'"), "2");
    assert_eq!([0, 1].map(|_| changes(&lake, &["--consumer", "me"])), ["c2b c3c", ""]);

    upsert(&lake, &[(1, "d")], &[]);
    upsert(&lake, &[(4, "e")], &[]);
    try_changes(&lake, &["--consumer", "me", "--forget"]).assert_success();
    lake.table_command("expire --keep 1");
    try_changes(&lake, &["--from", "3"]).assert_failure(1, "snapshot 4 of shop.t has expired", "--full");
    assert_eq!(changes(&lake, &[]), "c1d c2b c3c c4e");
}

#[test]
fn a_consumer_stays_before_lines_that_its_reader_has_not_taken() {
    let pipe = std::io::pipe().map(|(reader, writer)| (Box::new(reader) as Box<dyn Read>, OwnedFd::from(writer)));
    let socket = UnixStream::pair().map(|(reader, writer)| (Box::new(reader) as Box<dyn Read>, OwnedFd::from(writer)));
    for (mut reader, writer) in [pipe.unwrap(), socket.unwrap()] {
        let lake = Lake::new();
        for rows in [[(1, "a"), (2, "a")], [(3, "b"), (4, "b")], [(5, "c"), (6, "c")]] {
            upsert(&lake, &rows, &[]);
        }
        let mut process =
            lake.command(&["changes", &lake.warehouse, "shop.t", "--consumer=me"]).stdout(writer).spawn().unwrap();
        // The reader takes three lines and one byte of the fourth.
        let mut bytes = Read::bytes(&mut reader).map(Result::unwrap);
        assert_eq!(bytes.by_ref().filter(|byte| *byte == b'\n').take(3).count(), 3);
        assert_eq!(bytes.next(), Some(b'{'));
        drop(reader);
        assert!(process.wait().unwrap().success());
        assert_eq!([0, 1].map(|_| changes(&lake, &["--consumer=me"])), ["c3b c4b c5c c6c", ""]);
    }
}

#[test]
fn late_rows_under_a_sequence_field_are_no_changes() {
    for mode in ["--set=deletion-vectors.enabled=false", "--set=deletion-vectors.enabled=true"] {
        let (lake, flags) = (Lake::new(), ["--set=sequence.field=value", mode]);
        upsert(&lake, &[(1, "m"), (2, "m")], &flags);
        upsert(&lake, &[(1, "a"), (2, "z"), (3, "a")], &flags);
        upsert(&lake, &[(2, "n")], &flags);
        assert_eq!(changes(&lake, &[]), "c1m c2m c2z c3a", "{mode}");
    }
}

#[test]
fn followed_changes_feed_another_pipeline_exactly() {
    let (database, first, second) = (Database::postgres(), Lake::new(), Lake::new());
    database.execute(
        "CREATE TABLE t (id int PRIMARY KEY, region text, price numeric(20, 2), at timestamptz, tags int[]);
         INSERT INTO t SELECT n, 'r' || n % 3, n + 0.01, '2020-01-01Z', ARRAY[n] FROM generate_series(1, 50) n;
         CREATE TABLE log (line text); ALTER TABLE log REPLICA IDENTITY FULL; INSERT INTO log VALUES ('a'), ('a'), ('b')",
    );
    let writer =
        first.start_sync(&database.url(), &["--set=public.t:partition=region", "--set=changelog-producer=lookup"]);
    first.wait_for("SELECT count(*) FROM public.t, public.log", "150");
    let mut pipes = ["t", "log"].map(|table| {
        let mut reader = first
            .command(&["changes", &first.warehouse, &format!("public.{table}"), "--follow", "--schemas"])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut sync =
            second.command(&["sync", "-", &second.warehouse, "--checkpoint-interval=100ms", "--name", table]);
        let sync =
            sync.stdin(reader.stdout.take().unwrap()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        (reader, sync)
    });

    database.execute(
        "UPDATE t SET region = 'r' || id % 5, price = 123456789012345678.91 WHERE id < 30; DELETE FROM t WHERE id % 7 = 0;
         DELETE FROM log WHERE line = 'b'; INSERT INTO log VALUES ('c')",
    );
    database.execute("ALTER TABLE t ADD COLUMN n int DEFAULT 3");
    first.wait_for("SELECT sum(n) FROM public.t", "129");
    for query in ["SELECT * FROM public.t ORDER BY id", "SELECT * FROM public.log ORDER BY line"] {
        second.wait_for(query, &first.sql(query));
    }
    assert_eq!(
        (second.column_types("public.t"), second.sql("SELECT count(*) FROM public.log")),
        (first.column_types("public.t"), "3".into())
    );
    second.try_table_command("rescale public.t 2").assert_failure(1, "reads a pipe", "stop it first");

    for (reader, sync) in &mut pipes {
        reader.kill().unwrap();
        reader.wait().unwrap();
        wait_until("the pipe's end is noticed", || sync.try_wait().unwrap().is_some());
    }
    second.table_command("rescale public.t 2");
    writer.stop();
}
