//! JSON lines from files, folders and standard input.

use std::io::Write;

use serde_json::json;

use crate::support::{Event, Lake, Outcome, Reader};

fn append(lake: &Lake, name: &str, bytes: &[u8]) {
    let mut file = std::fs::File::options().create(true).append(true).open(lake.folder.path().join(name)).unwrap();
    file.write_all(bytes).unwrap();
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_growing_file_resumes_at_its_offset() {
    let lake = Lake::new();
    append(&lake, "in.jsonl", "\u{feff}{\"id\": 1, \"v\": \"a\"}\r\n{\"id\": 2, \"v\": ".as_bytes());
    assert!(lake.sync("in.jsonl", &["--primary-key", "id"]).warned_about("line 2: the file ends inside this line"));

    let running = lake.start_sync("in.jsonl", &[]);
    append(&lake, "in.jsonl", b"\"b\"}\n{\"id\": 1, \"v\": \"c\"}");
    lake.wait_for("SELECT * FROM default.in ORDER BY id", "1,c 2,b");
    drop(running);

    append(&lake, "in.jsonl", b"\n{\"id\": 3}\n");
    lake.sync("in.jsonl", &[]);
    assert_eq!(lake.sql("SELECT * FROM default.in ORDER BY id"), "1,c 2,b 3,");
    assert_eq!(lake.status()["changes"], 4);

    lake.write("in.jsonl", &"{\"id\": 9, \"v\": \"other contents\"}\n".repeat(9));
    lake.try_sync("in.jsonl", &[]).assert_failure(1, "was replaced or cut short", "only append");
}

#[test]
fn indented_messages_and_arrays_read_like_lines_wherever_a_run_ends() {
    let rows = [json!({"id": 1, "v": {"a": ["] \"", 2]}}), json!({"id": 2, "v": {}}), json!({"id": 3})];
    let forms = [
        ("lines", String::from_iter(rows.iter().map(|row| format!("{row}\n")))),
        ("indented", String::from_iter(rows.iter().map(|row| format!("{row:#}\r\n")))),
        ("flat_array", json!(rows).to_string()),
        ("indented_array", format!("\u{feff}{:#}\n", json!(rows))),
    ];
    let lake = Lake::new();
    for fifths in 1..=5 {
        for (name, text) in &forms {
            lake.write(&format!("in/{name}.json"), &text[..text.len() * fifths / 5]);
        }
        assert_eq!(lake.sync("in", &[]).has(|event| matches!(event, Event::FileIncomplete { .. })), fifths < 5);
    }
    let feed = |text: &str| Outcome::from_command(&mut lake.command(&["sync", "-", "lake"]), text);
    feed("[{\"id\": 1},").assert_failure(1, "ends inside its array", "again");
    feed("[{\"id\": 1\n{}]").assert_failure(1, "starts on line 1 lacks a comma or a closing bracket", "correct");
    feed(&forms[3].1).assert_success();
    for table in forms.map(|(name, _)| name).into_iter().chain(["stdin"]) {
        let rows = lake.sql(&format!("SELECT * FROM default.\"{table}\" ORDER BY id"));
        assert_eq!(rows, r#"1,"{""a"":[""] \"""",2]}" 2,{} 3,"#, "{table}");
    }
}

#[test]
fn a_folder_gives_a_table_for_each_file() {
    let lake = Lake::new();
    lake.write(
        "drop/stock.ndjson",
        "{\"shelf\": 1, \"sku\": \"x\", \"n\": 5}\n{\"shelf\": 1, \"sku\": \"y\", \"n\": 6}\n",
    );
    lake.write("drop/README.md", "not data");
    append(&lake, "drop/in.jsonl.gz", &gzip("{\"id\": 1}\n"));
    let keys = ["--primary-key", "id", "--primary-key", "default.stock:sku,shelf"];
    lake.sync("drop", &keys);
    append(&lake, "drop/in.jsonl.gz", &gzip("{\"id\": 2}\n"));
    lake.sync("drop", &keys);
    assert_eq!(lake.sql("SELECT * FROM default.in ORDER BY id"), "1 2");
    assert_eq!(lake.sql("SELECT sum(n) FROM stock"), "11");
    assert_eq!(lake.status()["changes"], 4);
}

#[test]
fn columns_appear_and_widen_without_losing_values() {
    let lake = Lake::new();
    for line in [
        r#"{"id": 1, "price": 10, "big": 9007199254740993, "late": null, "mixed": true}"#,
        r#"{"id": 2, "price": 10.5, "big": 0.5, "late": 7, "mixed": {"a": [1]}, "new": 18446744073709551616}"#,
    ] {
        append(&lake, "in.jsonl", format!("{line}\n").as_bytes());
        lake.sync("in.jsonl", &["--primary-key", "id"]);
    }
    assert_eq!(
        lake.column_types("default.in"),
        "id BIGINT, price DOUBLE, big DECIMAL(20, 1), late BIGINT, mixed STRING, new DECIMAL(20, 0)"
    );
    let expected = [
        json!(["1", "10.0", "9007199254740993.0", null, "true", null]),
        json!(["2", "10.5", "0.5", "7", "{\"a\": [1]}", "18446744073709551616"]),
    ];
    for reader in Reader::ALL {
        let mut rows = reader.read(&lake, "default", &[("in", None)]).remove(0);
        rows.sort_by_key(ToString::to_string);
        assert_eq!(rows, expected, "{reader:?}");
    }
}

#[test]
fn debezium_events_come_from_standard_input() {
    let lake = Lake::new();
    let event = |op: &str, before, after| {
        json!({"op": op, "before": before, "after": after, "source": {"db": "shop", "schema": "../up", "table": "a/b"}})
            .to_string()
    };
    let (none, kept) = (json!(null), "__debezium_unavailable_value");
    let lines = [
        event("c", none.clone(), json!({"id": 9, "body": "cut"})),
        event("t", none.clone(), none.clone()),
        event("r", none.clone(), json!({"id": 1, "body": "one"})),
        event("c", none.clone(), json!({"id": 2, "body": "two"})),
        event("c", none.clone(), json!({"id": 3, "body": "three"})),
        event("u", json!({"id": 1}), json!({"id": 5, "body": kept})),
        event("u", json!({"body": "two"}), json!({"id": 2, "body": "2"})),
        event("d", json!({"id": 3, "body": null}), none.clone()),
        "null".to_owned(),
        r#"{"ts_ms": 1}"#.to_owned(),
    ];
    let feed = |lines: &[String]| {
        Outcome::from_command(&mut lake.command(&["sync", "-", "lake", "--primary-key", "id"]), &lines.join("\n"))
    };
    feed(&lines).assert_success();
    feed(&[event("u", none, json!({"id": 5, "body": kept, "n": 1}))]).assert_success();
    assert_eq!(lake.sql(r#"SELECT * FROM "../up"."a/b" ORDER BY id"#), "2,2, 5,one,1");
    assert_eq!(lake.folder.path().read_dir().unwrap().count(), 1, "something was written outside the warehouse");
    feed(&[r#"{"op": "x", "after": {}}"#.into()]).assert_failure(1, "standard input, line 1: `x`", "correct");
}

#[test]
fn a_connect_schema_decides_the_types() {
    let lake = Lake::new();
    let decimal = json!({"field": "price", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal",
                         "parameters": {"scale": "2", "connect.decimal.precision": "9"}});
    let fields = json!([
        {"field": "id", "type": "int32"},
        decimal,
        {"field": "day", "type": "int32", "name": "io.debezium.time.Date"},
        {"field": "wall", "type": "int64", "name": "io.debezium.time.Timestamp"},
        {"field": "at", "type": "string", "name": "io.debezium.time.ZonedTimestamp"},
    ]);
    let row = json!({"id": 1, "price": "/2o=", "day": -1, "wall": -1, "at": "2024-03-01T01:00:00.000007+08:00"});
    let message =
        json!({"schema": {"fields": [{"field": "after", "fields": fields}]}, "payload": {"op": "c", "after": row}});
    lake.write("in.json", &message.to_string());
    lake.sync("in.json", &["--primary-key", "id"]);
    assert_eq!(
        lake.sql("SELECT * FROM default.in"),
        "1,-1.50,1969-12-31,1969-12-31T23:59:59.999,2024-02-29T17:00:00.000007Z"
    );
}
