//! Each message format is detected from its first message. The sample messages were written for these tests.

use serde_json::{Value, json};

use crate::support::{Event, Lake, Log, Outcome, Reader, assert_rows};

/// Writes the messages to a file, syncs that file, and returns the log.
fn replay(lake: &Lake, messages: &[Value], flags: &[&str]) -> Log {
    lake.write("in.jsonl", &String::from_iter(messages.iter().map(|message| format!("{message}\n"))));
    lake.sync("in.jsonl", flags)
}

#[test]
fn canal_has_many_rows_in_a_message_and_mysqls_types() {
    let lake = Lake::new();
    let types = json!({
        "id": "int(11)", "big": "bigint unsigned", "price": "decimal(6,2)", "loose": "decimal", "day": "date", "at": "timestamp(3)",
        "raw": "binary(2)", "bits": "bit(9)", "size": "enum('s','m')", "tags": "set('a','b','c')", "note": "varchar(9)",
    });
    let row = |id: &str, day: &str, note: Option<&str>| {
        json!({"id": id, "big": "18446744073709551615", "price": "-0.5", "loose": "1.50", "day": day, "at": "1969-12-31 23:59:59.999",
               "raw": "ÿ", "bits": "257", "size": "2", "tags": "5", "note": note})
    };
    let message = |kind: &str, table: &str, data: Value, old: Value| json!({"type": kind, "database": "shop", "table": table, "pkNames": ["id"], "isDdl": data.is_null(), "mysqlType": types, "data": data, "old": old});
    let (day, none) = ("1970-01-02", json!(null));
    let log = replay(
        &lake,
        &[
            message("CREATE", "items", none.clone(), none.clone()),
            message("INSERT", "items", json!([row("9", day, None)]), none.clone()),
            message("TRUNCATE", "items", none.clone(), none.clone()),
            message(
                "INSERT",
                "items",
                json!([row("1", day, None), row("2", day, None), row("3", day, None)]),
                none.clone(),
            ),
            message(
                "UPDATE",
                "items",
                json!([row("1", day, Some("x")), row("4", "0000-00-00", None)]),
                json!([{"note": null}, {"id": "2", "day": day}]),
            ),
            message("DELETE", "items", json!([row("3", day, None)]), none.clone()),
            message("ALTER", "items", none.clone(), none.clone()),
            message("INSERT", "gone", json!([row("1", day, None)]), none.clone()),
            message("INSERT", "unwanted", json!([row("1", day, None)]), none.clone()),
            message("ERASE", "gone", none.clone(), none.clone()),
        ],
        &["--exclude", "unwanted"],
    );
    assert!(log.has(|event| matches!(event, Event::FormatDetected { format, .. } if format == "canal-json")), "{log}");
    assert!(log.warned_about("`ALTER` ran at the source"), "{log}");
    assert_eq!(
        lake.column_types("shop.items"),
        "id INT, big DECIMAL(20, 0), price DECIMAL(6, 2), loose DECIMAL(12, 2), day DATE, at TIMESTAMP(6), raw BYTES, bits BYTES, size STRING, tags STRING, note STRING"
    );
    let expected = |id, day: Option<&str>, note: Option<&str>| {
        json!([id, "18446744073709551615", "-0.50", "1.50", day, "-1000", "ff00", "0101", "m", "a,c", note])
    };
    assert_rows(
        &lake,
        "shop.items",
        &[Reader::Inlet, Reader::Rust],
        &[expected("1", Some("1"), Some("x")), expected("4", None, None)],
    );
    let status = lake.status();
    assert_eq!(
        (status["tables"].as_array().unwrap().len(), &status["nulled_values"]),
        (1, &json!({"shop.items.day": 1}))
    );
}

#[test]
fn canal_may_change_the_case_of_a_name_and_be_wrong_about_a_type() {
    let lake = Lake::new();
    let message = |row: Value| json!({"type": "INSERT", "pkNames": ["id"], "mysqlType": {"ID": "int", "n": "int"}, "data": [row]});
    replay(&lake, &[message(json!({"ID": "1", "n": "5"})), message(json!({"Id": "2", "N": "many"}))], &[]);
    assert_eq!(lake.column_types("default.in"), "id INT, n STRING");
    assert_eq!(lake.sql("SELECT * FROM default.in ORDER BY id"), "1,5 2,many");
}

#[test]
fn maxwell_has_only_the_changed_columns_in_its_old_row() {
    let lake = Lake::new();
    let message = |kind: &str, data: Value, old: Value| json!({"database": "shop", "table": "stock", "type": kind, "data": data, "old": old, "primary_key_columns": ["shelf", "sku"]});
    let (row, none) = (|shelf, sku, n| json!({"shelf": shelf, "sku": sku, "n": n}), json!(null));
    let messages = [
        message("bootstrap-start", json!({}), none.clone()),
        message("bootstrap-insert", row(1, "a", 1), none.clone()),
        message("insert", row(1, "b", 2), none.clone()),
        message("insert", row(1, "c", 3), none.clone()),
        message("update", row(2, "a", 1), json!({"shelf": 1})),
        message("update", row(1, "b", 5), json!({"n": 2})),
        message("delete", row(1, "c", 3), none),
    ];
    replay(&lake, &messages, &[]);
    assert_eq!(lake.sql("SELECT * FROM shop.stock ORDER BY sku"), "2,a,1 1,b,5");
}

#[test]
fn goldengate_leaves_unchanged_columns_out() {
    let lake = Lake::new();
    let message = |op: &str, before: Value, after: Value| json!({"table": "PDB.SHOP.ITEMS", "op_type": op, "primary_keys": ["ID"], "before": before, "after": after});
    let none = json!(null);
    let mut messages =
        Vec::from_iter((1..=3).map(|id| message("I", none.clone(), json!({"ID": id, "A": "a", "B": "b"}))));
    replay(&lake, &messages, &[]);
    messages.extend([
        message("U", none.clone(), json!({"ID": 1, "A": null})),
        message("U", json!({"ID": 2}), json!({"ID": 4, "B": "c"})),
        message("D", json!({"ID": 3}), none),
    ]);
    replay(&lake, &messages, &[]);
    assert_eq!(lake.sql(r#"SELECT * FROM "SHOP"."ITEMS" ORDER BY 1"#), "1,,b 4,a,c");
}

#[test]
fn dms_gives_the_key_in_a_control_record() {
    let lake = Lake::new();
    let message = |kind: &str, operation: &str, body: Value| json!({kind: body, "metadata": {"record-type": kind, "operation": operation, "schema-name": "shop", "table-name": "items"}});
    let mut messages = vec![
        message("control", "drop-table", json!({})),
        message("control", "create-table", json!({"table-def": {"primary-key": ["id"]}})),
    ];
    replay(&lake, &messages, &[]);
    messages.extend([
        message("data", "load", json!({"id": 1, "v": "a", "BI_total": 5})),
        message("data", "insert", json!({"id": 2, "v": "b"})),
        message("data", "insert", json!({"id": 3, "v": "c"})),
        message("data", "update", json!({"id": 4, "v": "b", "BI_id": 2})),
        message("data", "delete", json!({"id": 3})),
    ]);
    replay(&lake, &messages, &[]);
    assert_eq!(lake.sql("SELECT * FROM shop.items ORDER BY id"), "1,a,5 4,b,");
}

#[test]
fn without_a_key_rows_are_appended_and_changes_ask_for_one() {
    let (plain, changes) = (Lake::new(), Lake::new());
    replay(&plain, &[json!({"type": "click", "data": 1}), json!({"type": "click", "data": 1})], &[]);
    assert_rows(&plain, "default.in", &[Reader::Inlet, Reader::Rust], &[json!(["click", "1"]), json!(["click", "1"])]);

    let event = |op, before: Option<i32>, after: Option<i32>| json!({"op": op, "before": before.map(|n| json!({"n": n})), "after": after.map(|n| json!({"n": n}))});
    let mut events = vec![event("c", None, Some(1)), event("c", None, Some(1)), event("u", Some(1), Some(2))];
    changes.write("in.jsonl", &events[0].to_string());
    changes.try_sync("in.jsonl", &["--dead-letters"]).assert_failure(
        1,
        "do not specify the key of default.in",
        "--primary-key",
    );
    events.push(event("u", None, Some(3)));
    assert!(
        replay(&changes, &events, &["--primary-key", "default.in:", "--dead-letters"])
            .warned_about("does not hold the whole row")
    );
    assert_eq!(changes.sql("SELECT n FROM default.in ORDER BY n"), "1 2");
}

#[test]
fn declared_types_widen_and_outlast_the_schema() {
    let lake = Lake::new();
    let decimal = |scale: &str| json!({"field": "price", "type": "bytes", "name": "Decimal", "parameters": {"scale": scale, "connect.decimal.precision": "9"}});
    let message = |fields: Value, row: Value| json!({"schema": {"fields": [{"field": "after", "fields": fields}]}, "payload": {"op": "c", "after": row}});
    let (day, odd) = (
        json!({"field": "day", "type": "int32", "name": "io.debezium.time.Date"}),
        |kind| json!({"field": "odd", "type": kind, "default": 7}),
    );
    let messages = [
        message(
            json!([{"field": "id", "type": "int16"}, decimal("1"), day, odd("int32")]),
            json!({"id": 1, "price": "AQ==", "day": 1, "odd": null}),
        ),
        message(
            json!([{"field": "id", "type": "int64"}, decimal("8"), day, odd("bytes")]),
            json!({"id": 2, "price": 1.5E-7, "day": 2, "odd": "/w=="}),
        ),
        json!({"op": "c", "after": {"id": 3, "price": 2.5, "day": 3}}),
    ];
    (1..=3).for_each(|count| drop(replay(&lake, &messages[..count], &["--primary-key", "id"])));
    assert_eq!(lake.column_types("default.in"), "id BIGINT, price DECIMAL(16, 8), day DATE, odd STRING");
    assert_eq!(
        lake.sql("SELECT * FROM default.in ORDER BY id"),
        "1,0.10000000,1970-01-02, 2,0.00000015,1970-01-03,/w== 3,2.50000000,1970-01-04,"
    );
}

#[test]
fn a_message_with_one_bad_row_changes_nothing() {
    let lake = Lake::new();
    let message = |rows: Value| json!({"type": "INSERT", "pkNames": ["id"], "data": rows});
    replay(
        &lake,
        &[message(json!([{"id": 1}])), message(json!([{"id": 2, "new": 1}, {"id": null}]))],
        &["--dead-letters"],
    );
    assert_eq!(lake.sql("SELECT * FROM default.in"), "1");
    assert_eq!(lake.sql("SELECT topic, \"offset\" FROM dead_letters.in"), "in.jsonl,2");
}

#[test]
fn messages_that_lack_required_information_are_refused() {
    let canal = |kind: &str, more: Value| {
        let mut message =
            json!({"type": kind, "database": "shop", "table": "t", "pkNames": ["id"], "data": [{"id": 1, "v": 1}]});
        message.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        message
    };
    let (insert, key) = (canal("INSERT", json!({})), ["--primary-key", "id"]);
    let rename = canal("RENAME", json!({"table": "u", "sql": "ALTER TABLE t ADD w INT, RENAME TO u"}));
    for (messages, flags, cause, remedy) in [
        (
            [insert.clone(), canal("UPDATE", json!({"_tidb": {"onlyHandleKey": true}}))],
            &[][..],
            "line 2: TiCDC has sent only the key",
            "large-message-handle-option",
        ),
        ([insert.clone(), rename.clone()], &[], "shop.t was renamed to shop.u", "--exclude shop.t"),
        ([insert.clone(), canal("UPDATE", json!({"data": [{"id": 2}]}))], &[], "leaves out the column v", "whole rows"),
        ([json!({"id": 1}), json!({"id": "1"})], &key, "would be the same key", "correct"),
        (
            [json!({"id": 1, "__op": "c"}), json!({"id": 1, "__op": "d"})],
            &[],
            "do not specify the key",
            "--primary-key",
        ),
    ] {
        let lake = Lake::new();
        lake.append("in.jsonl", messages);
        lake.try_sync("in.jsonl", flags).assert_failure(1, cause, remedy);
    }
    let swap = canal("RENAME", json!({"sql": "RENAME TABLE t TO _t_del, _t_gho TO t"}));
    replay(&Lake::new(), &[insert.clone(), swap], &[]);
    replay(&Lake::new(), &[insert, rename], &["--exclude", "shop.t"]);
}

fn canal_insert(table: &str, id: i32) -> Value {
    json!({"type": "INSERT", "database": "shop", "table": table, "pkNames": ["id"], "data": [{"id": id, "v": "secret"}]})
}

fn canal_rename(sql: &str) -> Value {
    json!({"type": "RENAME", "database": "shop", "table": "t", "isDdl": true, "sql": sql})
}

#[test]
fn renamed_and_swapped_tables_keep_their_rows() {
    let lake = Lake::new();
    let run = |messages: Vec<Value>| {
        lake.append("in.jsonl", messages);
        lake.sync("in.jsonl", &["--exclude", "shop._u_del"]);
    };
    let ids = |table: &str| lake.sql(&format!("SELECT id FROM shop.{table} ORDER BY id"));
    run(vec![canal_insert("t", 1), canal_insert("b", 5), canal_rename("ALTER TABLE t RENAME TO u")]);
    run(vec![canal_insert("u", 2), canal_insert("t", 9)]);
    assert_eq!([ids("u"), ids("t")], ["1 2", "9"]);
    run(vec![canal_rename("RENAME TABLE u TO spare, b TO u, spare TO b"), canal_insert("b", 3)]);
    assert_eq!([ids("u"), ids("b")], ["5", "1 2 3"]);
    let cut_over = canal_rename("RENAME TABLE u TO _u_del, _u_gho TO u");
    run(vec![canal_insert("_u_gho", 6), cut_over, canal_insert("u", 7)]);
    assert_eq!(ids("u"), "6 7");
}

#[test]
fn the_rename_of_a_table_with_hidden_columns_is_refused() {
    let lake = Lake::new();
    lake.append("in.jsonl", [canal_insert("t", 1), canal_rename("RENAME TABLE t TO u")]);
    let outcome = lake.try_sync("in.jsonl", &["--exclude-columns", "t.v"]);
    outcome.assert_failure(1, "shop.t was renamed to shop.u", "--exclude shop.t");
}

#[test]
fn changes_without_schemas_keep_their_digits_in_another_lake() {
    let (first, second) = (Lake::new(), Lake::new());
    first.write("in.jsonl", "{\"id\": 0.5, \"n\": 1.25}\n{\"id\": 9007199254740993.1, \"n\": 12345678901234567.89}\n{\"id\": 9007199254740993.2}\n");
    first.sync("in.jsonl", &["--primary-key", "id"]);
    let lines = first.run(&["changes", &first.warehouse, "default.in", "--full"]).assert_success().stdout;
    Outcome::from_command(&mut second.command(&["sync", "-", "lake"]), &lines).assert_success();
    let expected = [
        json!(["0.5", "1.25"]),
        json!(["9007199254740993.1", "12345678901234567.89"]),
        json!(["9007199254740993.2", null]),
    ];
    assert_rows(&second, "default.in", &Reader::ALL, &expected);
}

#[test]
fn numbers_keep_their_spelling_through_a_transform_and_a_lenient_table() {
    let lake = Lake::new();
    lake.append("in.jsonl", [json!(10), json!(2.5), json!("n/a")].map(|v| json!({"v": v})));
    lake.write(
        "pipeline.yaml",
        "source:\n  type: file\n  path: in.jsonl\nsink:\n  type: paimon\n  catalog.properties.warehouse: lake\n\
         transform:\n  - source-table: default.in\n    projection: v AS w\n\
         pipeline:\n  schema.change.behavior: lenient\n",
    );
    lake.run(&["run", "pipeline.yaml", "--once"]).assert_success();
    assert_eq!(lake.sql("SELECT w FROM default.in ORDER BY w"), "10 2.5 n/a");
}
