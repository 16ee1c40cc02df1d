//! Plain Avro and JSON Schema, as Confluent's Python serializers write them. The registry is a stand-in.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::{Event, Kafka, Lake, SchemaRegistry, Serialized, assert_no_secrets, wait_until};

/// Each field is a name and a type. A name such as `new<old` has an alias.
fn record(name: &str, fields: &[(&str, Value)]) -> Value {
    let field = |(name, kind): &(&str, Value)| {
        let names = Vec::from_iter(name.split('<'));
        json!({"name": names[0], "aliases": names[1..], "type": kind})
    };
    json!({"type": "record", "name": name, "fields": Vec::from_iter(fields.iter().map(field))})
}

fn avro(name: &str, fields: &[(&str, Value)]) -> Value {
    json!({"type": "AVRO", "schema": record(name, fields)})
}

fn logical(kind: &str, name: &str) -> Value {
    json!({"type": kind, "logicalType": name})
}

/// Creates the batches' topic, and sends them.
pub fn produce(registry: &SchemaRegistry, batches: &[Value]) {
    Kafka::shared().create(batches[0]["topic"].as_str().unwrap(), 1);
    registry.serialize(batches).iter().for_each(Serialized::send);
}

#[track_caller]
pub fn rows(lake: &Lake, query: &str) -> Value {
    let lines = lake.try_sql(query, "jsonl").assert_success().stdout;
    lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
}

fn type_text(kind: &Value) -> String {
    let member = |field: &Value| format!("{} {}", field["name"].as_str().unwrap(), type_text(&field["type"]));
    match kind.as_str() {
        Some(name) => name.replace(" NOT NULL", "").replace("(6) WITH LOCAL TIME ZONE", "_TZ"),
        None if kind["type"] == "ARRAY" => format!("ARRAY<{}>", type_text(&kind["element"])),
        None if kind["type"] == "MAP" => format!("MAP<{}, {}>", type_text(&kind["key"]), type_text(&kind["value"])),
        None => format!("ROW<{}>", Vec::from_iter(kind["fields"].as_array().unwrap().iter().map(member)).join(", ")),
    }
}

/// The table's columns, as the members of a ROW.
pub fn types(lake: &Lake, table: &str) -> String {
    type_text(&lake.metadata(table, "schema").pop().unwrap())
}

#[test]
fn every_avro_type_gets_its_column() {
    let (registry, lake) = (SchemaRegistry::start(), Lake::new());
    let fixed_decimal =
        json!({"type": "fixed", "name": "Sum", "size": 20, "logicalType": "decimal", "precision": 20, "scale": 1});
    let mut schema = avro(
        "shop.Order",
        &[
            ("yes", json!("boolean")),
            ("small", json!("int")),
            ("large", json!(["int", "long"])),
            ("ratio", json!("float")),
            ("raw", json!("bytes")),
            ("state", json!({"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]})),
            ("price", json!({"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2})),
            ("total", fixed_decimal),
            ("day", logical("int", "date")),
            ("opens", logical("long", "time-micros")),
            ("paid", logical("long", "timestamp-millis")),
            ("due", logical("long", "local-timestamp-micros")),
            ("tag", logical("string", "uuid")),
            ("either", json!(["null", "string", "double"])),
            ("sums", json!({"type": "map", "values": {"type": "array", "items": ["null", "int"]}})),
            ("buyer", json!("shop.Buyer")),
            ("chain", record("Link", &[("n", json!("int")), ("next", json!(["null", "Link"]))])),
        ],
    );
    let mut buyer = avro("shop.Buyer", &[("name", json!("string")), ("home", json!("shop.Place"))]);
    buyer["references"] = json!({"shop.Place": avro("shop.Place", &[("city", json!("string"))])});
    schema["references"] = json!({"shop.Buyer": buyer});
    let order = json!({
        "yes": true, "small": -7, "large": 1_i64 << 40, "ratio": 0.5, "raw": {"$bytes": "00ff"}, "state": "PAID",
        "price": {"$decimal": "-12.50"}, "total": {"$decimal": "-1.5"}, "day": {"$date": "2024-02-29"},
        "opens": {"$time": "01:02:03.000004"}, "paid": {"$timestamp": "2024-02-29T01:02:03.004+00:00"},
        "due": {"$timestamp": "2024-03-01T00:00:00.000005"}, "tag": {"$uuid": "b68a35a7-17ad-35b3-af2a-ae46edb4545b"},
        "either": 2.5, "sums": {"a": [1, null]}, "buyer": {"name": "Ann", "home": {"city": "Köln"}},
        "chain": {"n": 1, "next": {"n": 2, "next": null}},
    });
    produce(&registry, &[json!({"topic": "avro_types", "value": schema, "messages": [[null, order]]})]);
    let log = lake.sync(&registry.source("avro_types"), &[]);
    assert!(log.has(|event| matches!(event, Event::FormatDetected { format, .. } if format == "avro")));
    assert_eq!(
        types(&lake, "default.avro_types"),
        "ROW<yes BOOLEAN, small INT, large BIGINT, ratio FLOAT, raw BYTES, state STRING, price DECIMAL(9, 2), \
         total DECIMAL(20, 1), day DATE, opens STRING, paid TIMESTAMP_TZ, due TIMESTAMP(6), tag STRING, \
         either ROW<string STRING, double DOUBLE>, sums MAP<STRING, ARRAY<INT>>, \
         buyer ROW<name STRING, home ROW<city STRING>>, chain ROW<n INT, next STRING>>"
    );
    assert_eq!(
        lake.sql("SELECT yes, small, large, ratio, raw, state, price, total, day, opens, paid, due, tag FROM default.avro_types"),
        "true,-7,1099511627776,0.5,00ff,PAID,-12.50,-1.5,2024-02-29,01:02:03.000004,2024-02-29T01:02:03.004Z,\
         2024-03-01T00:00:00.000005,b68a35a7-17ad-35b3-af2a-ae46edb4545b"
    );
    assert_eq!(
        rows(&lake, "SELECT either, sums, buyer, chain FROM default.avro_types"),
        json!([{
            "either": {"string": null, "double": 2.5}, "sums": {"a": [1, null]}, "buyer": order["buyer"],
            "chain": {"n": 1, "next": r#"{"n":2,"next":null}"#},
        }])
    );
}

#[test]
fn fields_are_followed_through_evolution_and_kills() {
    const KEYS: i64 = 40;
    let (registry, lake) = (SchemaRegistry::start(), Lake::new());
    let home = |fields: &[(&str, Value)]| ("home", record("Home", fields));
    let first = avro("User", &[("id", json!("int")), ("name", json!("string")), home(&[("zip", json!("int"))])]);
    let second = avro(
        "User",
        &[
            ("id", json!("long")),
            ("login<name", json!("string")),
            home(&[("city", json!("string")), ("code<zip", json!("long"))]),
            ("round", json!("int")),
        ],
    );
    // The rounds take turns with the two schemas. Each deletes some rows, and updates some others.
    let (mut expected, mut batches) = (BTreeMap::new(), Vec::new());
    for round in 0..6_i64 {
        let mut messages = Vec::new();
        for id in (0..KEYS).filter(|id| id % (round + 1) == 0) {
            let (name, is_new) = (format!("u{id}.{round}"), round % 2 == 1);
            let (city, stored_round) = (is_new.then_some("Ulm"), is_new.then_some(round));
            let row =
                json!({"id": id, "login": name, "home": {"zip": id + round, "city": city}, "round": stored_round});
            let value = match is_new {
                _ if (id + round) % 7 == 3 => Value::Null,
                true => json!({"id": id, "login": name, "home": {"city": city, "code": id + round}, "round": round}),
                false => json!({"id": id, "name": name, "home": {"zip": id + round}}),
            };
            expected.insert(id, (!value.is_null()).then_some(row));
            messages.push(json!([{"id": id}, value]));
        }
        let (key, value) = (avro("Key", &[("id", json!("int"))]), if round % 2 == 1 { &second } else { &first });
        batches.push(json!({"topic": "avro_users", "key": key, "value": value, "messages": messages}));
    }
    Kafka::shared().create("avro_users", 3);
    for (round, batch) in registry.serialize(&batches).iter().enumerate() {
        let (before, mut running) =
            (lake.status()["position"].clone(), lake.start_sync(&registry.source("avro_users"), &[]));
        batch.send();
        // The process is killed after a checkpoint, or at once.
        wait_until("the pipeline moves on", || {
            running.assert_running();
            round % 3 == 2 || lake.status()["position"] != before
        });
    }
    lake.sync(&registry.source("avro_users"), &[]);
    // The partitions are read in no fixed order, so a member has the name that the pipeline saw first.
    let found = rows(&lake, "SELECT * FROM default.avro_users ORDER BY id").to_string().replace("code", "zip");
    assert_eq!(serde_json::from_str::<Value>(&found).unwrap(), Value::from_iter(expected.into_values().flatten()));
}

#[test]
fn keys_of_any_kind_identify_the_rows_that_tombstones_delete() {
    let registry = SchemaRegistry::start();
    let value = avro("Row", &[("id", json!("int")), ("n", json!("int"))]);
    let (row, day) =
        (|id: i32| json!({"id": id, "n": 0}), |day: u8| json!({"day": {"$date": format!("2024-01-0{day}")}}));
    let (number, dated) =
        (json!({"type": "AVRO", "schema": {"type": "int"}}), avro("Key", &[("day", logical("int", "date"))]));
    let cases = [
        ("keys_text", Value::Null, [json!("1"), json!("2")], &["--primary-key", "id"][..], ""),
        ("keys_number", number, [json!(1), json!(2)], &["--primary-key", "id"], ""),
        ("keys_record", dated, [day(1), day(2)], &[], ", day DATE"),
    ];
    let batches = cases.each_ref().map(|(topic, key, [one, two], ..)| {
        json!({"topic": topic, "key": key, "value": value, "messages": [[one, row(1)], [two, row(2)], [one, null]]})
    });
    let serialized = registry.serialize(&batches);
    let check = |topic: &str, flags: &[&str], more_columns: &str| {
        let lake = Lake::new();
        lake.sync(&registry.source(topic), flags);
        assert_eq!(lake.sql(&format!("SELECT id FROM default.{topic}")), "2", "{topic}");
        assert_eq!(types(&lake, &format!("default.{topic}")), format!("ROW<id INT, n INT{more_columns}>"));
    };
    for ((topic, .., flags, more_columns), batch) in cases.iter().zip(&serialized) {
        Kafka::shared().create(topic, 1);
        batch.send();
        check(topic, flags, more_columns);
    }
    // Kafka's serializer of 64-bit integers starts with a zero byte, as the framing does.
    Kafka::shared().create("keys_binary", 1);
    let sender = Kafka::shared().sender();
    for (id, [_, value]) in [1_i64, 2, 1].into_iter().zip(&serialized[0].messages) {
        sender.send("keys_binary", None, Some(&id.to_be_bytes()), value.as_deref());
    }
    sender.flush();
    check("keys_binary", &["--primary-key", "id"], "");
    // The key of this first tombstone looks like a frame with the schema id 999, which the registry lacks.
    Kafka::shared().create("keys_late", 1);
    sender.send("keys_late", None, Some(&(999_i64 << 24).to_be_bytes()), None);
    sender.send("keys_late", None, Some(&2_i64.to_be_bytes()), serialized[0].messages[1][1].as_deref());
    sender.flush();
    check("keys_late", &["--primary-key", "id"], "");
    check("keys_late", &["--primary-key", "id", "--format", "avro"], "");
}

#[test]
fn a_registry_that_lags_or_is_down_makes_no_dead_letters() {
    let registry = SchemaRegistry::start();
    let messages = Vec::from_iter((0..20).map(|n| json!([null, {"n": n}])));
    produce(
        &registry,
        &[json!({"topic": "avro_lag", "value": avro("N", &[("n", json!("int"))]), "messages": messages})],
    );
    // The longer faults outlast the tries of one request.
    for (status, count, restarts) in [(404, 1, false), (503, 2, false), (404, 7, true)] {
        let (lake, before) = (Lake::new(), registry.reads());
        registry.fail(status, count);
        let log = lake.sync(&registry.source("avro_lag"), &["--dead-letters"]);
        assert!(log.has(|event| matches!(event, Event::RegistryRetrying { .. })));
        assert_eq!((log.retried(), registry.reads() - before), (restarts, count as u64 + 1));
        assert_eq!(lake.sql("SELECT count(*), sum(n) FROM default.avro_lag"), "20,190");
        assert_eq!(lake.status()["tables"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn a_message_that_is_damaged_too_deep_or_too_large_is_a_dead_letter() {
    let (registry, lake) = (SchemaRegistry::start(), Lake::new());
    let nulls = json!({"type": "array", "items": "null"});
    let schema = avro("Link", &[("nulls", nulls), ("next", json!(["null", "Link"]))]);
    let batch = json!({"topic": "avro_bad", "value": schema, "messages": [[null, {"nulls": [null], "next": null}]]});
    let mut batch = registry.serialize(&[batch]).remove(0);
    let frame = batch.messages[0][1].as_ref().unwrap()[..5].to_vec();
    let (deep, large) =
        ([b"\0\x02".repeat(100_000), b"\0\0".into()].concat(), b"\xfe\xff\xff\xff\xff\x01\0\0".to_vec());
    for data in [deep, large, b"\0".into(), b"\0\x04".into(), b"\0\0\0".into()] {
        batch.messages.push([None, Some([frame.clone(), data].concat())]);
    }
    batch.messages.extend([[None, Some(b"{}".into())], batch.messages[0].clone()]);
    Kafka::shared().create("avro_bad", 1);
    batch.send();
    lake.try_sync(&registry.source("avro_bad"), &[]).assert_failure(1, "nested more than 128", "--dead-letters");
    lake.sync(&registry.source("avro_bad"), &["--dead-letters"]);
    assert_eq!(lake.sql("SELECT count(*) FROM default.avro_bad"), "2");
    let name = lake.status()["name"].as_str().unwrap().to_owned();
    assert_eq!(lake.sql(&format!("SELECT \"offset\" FROM dead_letters.\"{name}\" ORDER BY 1")), "1 2 3 4 5 6");
}

#[test]
fn json_schema_declares_types_and_keeps_what_it_does_not_declare() {
    let (registry, lake) = (SchemaRegistry::start(), Lake::new());
    let object = |title: &str, properties: Value| json!({"title": title, "type": "object", "properties": properties});
    let place = json!({"type": "JSON", "schema": object("Place", json!({"zip": {"type": "integer"}}))});
    let properties = json!({
        "id": {"type": "integer"}, "price": {"type": ["number", "null"]}, "seen": {"type": "string", "format": "date-time"},
        "home": {"$ref": "place.json"}, "work": {"$ref": "place.json"}, "scores": {"type": "array", "items": {"type": "number"}},
        "flags": {"type": "object", "additionalProperties": {"type": "boolean"}},
    });
    let value = json!({"type": "JSON", "schema": object("User", properties), "references": {"place.json": place}});
    let key = json!({"type": "JSON", "schema": object("Key", json!({"id": {"type": "integer"}}))});
    let messages = json!([
        [{"id": 1}, {"id": 1, "price": 7, "seen": "2024-02-29T01:00:00+01:00", "home": {"zip": 1}, "work": {"zip": 2}}],
        [{"id": 2}, {"id": 2, "scores": [0.5], "flags": {"a": true}, "work": {"zip": 3, "floor": 4}, "extra": "x"}],
        [{"id": 3}, {"id": 3, "scores": [{"$float": "nan"}]}],
        [{"id": 3}, null],
    ]);
    produce(&registry, &[json!({"topic": "json_users", "key": key, "value": value, "messages": messages})]);
    lake.sync(&registry.source("json_users"), &[]);
    assert_eq!(
        types(&lake, "default.json_users"),
        "ROW<id BIGINT, price DOUBLE, seen TIMESTAMP_TZ, home ROW<zip BIGINT>, work STRING, scores ARRAY<DOUBLE>, \
         flags MAP<STRING, BOOLEAN>, extra STRING>"
    );
    assert_eq!(
        rows(&lake, "SELECT * FROM default.json_users ORDER BY id"),
        json!([
            {"id": 1, "price": 7.0, "seen": "2024-02-29T00:00:00Z", "home": {"zip": 1}, "work": r#"{"zip":2}"#, "scores": null,
             "flags": null, "extra": null},
            {"id": 2, "price": null, "seen": null, "home": null, "work": r#"{"zip":3,"floor":4}"#, "scores": [0.5],
             "flags": {"a": true}, "extra": "x"},
        ])
    );
}

#[test]
fn hidden_members_of_nested_columns_stay_hidden_through_renames() {
    let (registry, mut lake) = (SchemaRegistry::start(), Lake::new());
    lake.environment.push(("INLET_HASH_KEY", "pepper".into()));
    let batch = |names: [&str; 3], id: i32| {
        let fields = [(names[0], json!("string")), (names[1], json!("long")), (names[2], json!("string"))];
        let (members, extra) =
            (names.map(|name| name.split('<').next().unwrap()), json!({"type": "map", "values": "string"}));
        let schema = avro("User", &[("id", json!("int")), ("login", record("Login", &fields)), ("extra", extra)]);
        let note = if members[2] == "token" { "s3cr3t" } else { "open" };
        let login = json!({members[0]: "s3cr3t", members[1]: 918_273_645_546_i64, members[2]: note});
        let row = json!({"id": id, "login": login, "extra": {"password": "s3cr3t", "a": r#"{"password":"s3cr3t"}"#}});
        json!({"topic": "avro_hidden", "value": schema, "messages": [[null, row]]})
    };
    produce(&registry, &[batch(["password", "pin", "note"], 1), batch(["word<password", "code<pin", "token<note"], 2)]);
    let flags = ["--exclude-columns", "password,token", "--hash-columns", "pin"];
    assert!(!lake.sync(&registry.source("avro_hidden"), &flags).mentions("s3cr3t"));
    assert_no_secrets(&lake.warehouse, &["s3cr3t", "918273645546"]);
    assert_eq!(
        lake.sql("SELECT length(login['pin']), login['note'] FROM default.avro_hidden ORDER BY id"),
        "64,open 64,"
    );
    assert_eq!(rows(&lake, "SELECT extra FROM default.avro_hidden WHERE id = 1"), json!([{"extra": {"a": "{}"}}]));
}

#[test]
fn a_rule_for_a_former_name_hides_the_field_if_the_new_schema_comes_first() {
    let (registry, lake) = (SchemaRegistry::start(), Lake::new());
    let batch = |names: [&str; 3], id: i32| {
        let login = record("Login", &[(names[2], json!("string")), ("tries", json!("int"))]);
        let schema = avro("User", &[("id", json!("int")), (names[0], json!("string")), (names[1], login)]);
        let names = names.map(|name| name.split('<').next().unwrap());
        let row = json!({"id": id, names[0]: "s3cr3t", names[1]: {names[2]: "s3cr3t", "tries": 3}});
        json!({"topic": "avro_former", "value": schema, "messages": [[null, row]]})
    };
    let (old, new) = (["ssn", "login", "password"], ["tax<ssn", "account<login", "word<password"]);
    let mut batches = registry.serialize(&[batch(old, 1), batch(new, 2)]);
    batches.reverse();
    Kafka::shared().create("avro_former", 1);
    batches.iter().for_each(Serialized::send);
    lake.sync(&registry.source("avro_former"), &["--exclude-columns", "ssn,avro_former.login.password"]);
    assert_no_secrets(&lake.warehouse, &["s3cr3t"]);
    assert_eq!(lake.sql("SELECT id, login['tries'] FROM default.avro_former ORDER BY id"), "1,3 2,3");
}

#[test]
fn a_rule_stays_valid_when_its_column_is_renamed() {
    let (registry, lake) = (SchemaRegistry::start(), Lake::new());
    let batch = |field: &str, name: &str| {
        let schema = avro("User", &[("id", json!("int")), (field, json!("string"))]);
        json!({"topic": "avro_both_names", "value": schema, "messages": [[null, {"id": 1, name: "s3cr3t"}]]})
    };
    produce(&registry, &[batch("ssn", "ssn"), batch("tax<ssn", "tax")]);
    lake.sync(&registry.source("avro_both_names"), &["--exclude-columns", "ssn,tax"]);
    assert_no_secrets(&lake.warehouse, &["s3cr3t"]);
    assert_eq!(lake.sql("SELECT * FROM default.avro_both_names"), "1 1");
}

#[test]
fn connects_structs_and_maps_are_nested_columns() {
    let lake = Lake::new();
    let day = json!({"type": "int32", "name": "org.apache.kafka.connect.data.Date", "field": "day"});
    let schema = json!({"type": "struct", "fields": [
        {"type": "struct", "field": "visit", "fields": [day]},
        {"type": "map", "field": "names", "keys": {"type": "int32"}, "values": {"type": "string"}},
        {"type": "struct", "field": "odd", "fields": [{"type": "int32", "field": "a b"}]},
    ]});
    let payload = json!({"visit": {"day": 1}, "names": [[1, "a"], [1, "b"]], "odd": {"a b": 1}});
    lake.append("visits.jsonl", [json!({"schema": schema, "payload": payload})]);
    lake.sync("visits.jsonl", &[]);
    assert_eq!(types(&lake, "default.visits"), "ROW<visit ROW<day DATE>, names MAP<INT, STRING>, odd STRING>");
    let expected = json!([{"visit": {"day": "1970-01-02"}, "names": {"1": "b"}, "odd": r#"{"a b":1}"#}]);
    assert_eq!(rows(&lake, "SELECT * FROM default.visits"), expected);
}
