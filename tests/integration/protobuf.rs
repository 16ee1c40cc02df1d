//! Protobuf, as `protoc` and Confluent's Python serializer write it. The registry is a stand-in.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::described_messages::{produce, rows, types};
use crate::support::{Event, Kafka, Lake, SchemaRegistry, assert_no_secrets, wait_until};

const PROTO3: &str = r#"syntax = "proto3"; package shop;"#;

/// A schema of one file, for the type `message`.
fn schema(message: &str, declarations: &str) -> Value {
    let files = json!({"shop.proto": format!("{PROTO3} {declarations}")});
    json!({"type": "PROTOBUF", "message": format!("shop.{message}"), "files": files})
}

#[test]
fn every_protobuf_type_gets_its_column() {
    let mut described = schema(
        "Orders.Order",
        r#"import "people.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/duration.proto";
           import "google/protobuf/wrappers.proto"; import "google/protobuf/struct.proto"; import "google/type/date.proto";
           import "google/type/money.proto"; import "confluent/type/decimal.proto"; import "confluent/meta.proto";
           enum State { NEW = 0; PAID = 1; }
           message Link { int32 n = 1; Link next = 2; }
           message Orders {
             message Other {}
             message Order {
               bool yes = 1; int32 small = 2; sint64 large = 3; fixed32 unsigned = 4; uint64 huge = 5; float ratio = 6;
               bytes raw = 7; State state = 8; State newer = 9; optional int32 absent = 10; string unset = 11;
               oneof payment { string iban = 12; int32 card = 13; }
               google.protobuf.Timestamp paid = 14; google.protobuf.Duration wait = 15; google.protobuf.Int64Value zero = 16;
               google.type.Date day = 17;
               confluent.type.Decimal price = 18 [(confluent.field_meta) = { params: [{ key: "scale", value: "2" }] }];
               repeated sint32 sizes = 19; map<string, Buyer> buyers = 20; google.type.Money fee = 21; Link chain = 22;
               google.protobuf.Struct extra = 23;
             }
           }"#,
    );
    described["files"]["people.proto"] =
        format!(r#"{PROTO3} import "places.proto"; message Buyer {{ string name = 1; Place home = 2; }}"#).into();
    described["files"]["places.proto"] = format!("{PROTO3} message Place {{ string city = 1; }}").into();
    let order = json!({
        "yes": true, "small": -7, "large": -(1_i64 << 40), "unsigned": u32::MAX, "huge": u64::MAX.to_string(), "ratio": 0.5,
        "raw": "AP8=", "state": "PAID", "newer": 7, "card": 0, "paid": "1969-12-31T23:59:59.500Z", "wait": "-1.5s", "zero": 0,
        "day": {"year": 2024, "month": 2, "day": 29}, "price": {"value": "+x4=", "scale": 2}, "sizes": [-1, 2],
        "buyers": {"a": {"name": "Ann", "home": {"city": "Köln"}}}, "fee": {"currency_code": "EUR", "units": 3},
        "chain": {"n": 1, "next": {"n": 2, "next": {}}}, "extra": {"list": [null, true, "x", {"n": 1.5}]},
    });
    // Confluent's registry answers with the text of a schema. Others return the descriptor that was registered.
    for (topic, stays_binary) in [("protobuf_text", false), ("protobuf_binary", true)] {
        let (registry, lake, table) = (SchemaRegistry::start(), Lake::new(), format!("default.{topic}"));
        described["stays_binary"] = stays_binary.into();
        produce(&registry, &[json!({"topic": topic, "value": described, "messages": [[null, order]]})]);
        let answer = registry.request("GET /schemas/ids/1", "");
        assert_eq!(answer["schema"].as_str().unwrap().starts_with("syntax"), !stays_binary);
        let log = lake.sync(&registry.source(topic), &[]);
        assert!(log.has(|event| matches!(event, Event::FormatDetected { format, .. } if format == "protobuf")));
        assert_eq!(
            types(&lake, &table),
            "ROW<yes BOOLEAN, small INT, large BIGINT, unsigned BIGINT, huge DECIMAL(20, 0), ratio FLOAT, raw BYTES, \
             state STRING, newer STRING, absent INT, unset STRING, iban STRING, card INT, paid TIMESTAMP_TZ, \
             wait DECIMAL(28, 9), zero BIGINT, day DATE, price DECIMAL(38, 9), sizes ARRAY<INT>, \
             buyers MAP<STRING, ROW<name STRING, home ROW<city STRING>>>, \
             fee ROW<currency_code STRING, units BIGINT, nanos INT>, chain ROW<n INT, next STRING>, extra STRING>"
        );
        let scalars = r#"yes, small, large, "unsigned", huge, ratio, raw, state, newer, paid, wait, zero, day, price"#;
        assert_eq!(
            lake.sql(&format!("SELECT {scalars} FROM {table}")),
            "true,-7,-1099511627776,4294967295,18446744073709551615,0.5,00ff,PAID,7,1969-12-31T23:59:59.500Z,\
             -1.500000000,0,2024-02-29,-12.500000000"
        );
        assert_eq!(
            rows(
                &lake,
                &format!(r#"SELECT "absent", "unset", iban, card, sizes, buyers, fee, chain, extra FROM {table}"#)
            ),
            json!([{
                "absent": null, "unset": "", "iban": null, "card": 0, "sizes": [-1, 2], "buyers": order["buyers"],
                "fee": {"currency_code": "EUR", "units": 3, "nanos": 0},
                "chain": {"n": 1, "next": r#"{"n":2,"next":{"n":0}}"#}, "extra": r#"{"list":[null,true,"x",{"n":1.5}]}"#,
            }])
        );
    }
}

#[test]
fn fields_are_followed_by_number_through_evolution_and_kills() {
    let (registry, lake) = (SchemaRegistry::start(), Lake::new());
    let key = schema("Key", "message Key { int32 id = 1; }");
    let first = schema("User", "message User { int32 id = 1; string name = 2; int32 visits = 3; string fax = 4; }");
    let second = schema(
        "User",
        "message User { optional int32 round = 5; int64 visits = 3; string login = 2; int32 id = 1; reserved 4; }",
    );
    // The rounds take turns with the two schemas. Each deletes some rows, and updates some others.
    let (mut expected, mut batches) = (BTreeMap::new(), Vec::new());
    for round in 0..6_i64 {
        let (mut messages, is_new) = (Vec::new(), round % 2 == 1);
        for id in (0..40).filter(|id| id % (round + 1) == 0) {
            let (name, visits) = (format!("u{id}.{round}"), if is_new { id << 33 } else { id });
            let value = match is_new {
                _ if (id + round) % 7 == 3 => Value::Null,
                true => json!({"id": id, "login": name, "visits": visits, "round": round}),
                false => json!({"id": id, "name": name, "visits": visits, "fax": "none"}),
            };
            let row = json!({"id": id, "login": name, "visits": visits, "fax": value["fax"], "round": value["round"]});
            expected.insert(id, (!value.is_null()).then_some(row));
            messages.push(json!([{"id": id}, value]));
        }
        let value = if is_new { &second } else { &first };
        batches.push(json!({"topic": "protobuf_users", "key": key, "value": value, "messages": messages}));
    }
    Kafka::shared().create("protobuf_users", 3);
    let source = registry.source("protobuf_users");
    for (round, batch) in registry.serialize(&batches).iter().enumerate() {
        let (before, mut running) = (lake.status()["position"].clone(), lake.start_sync(&source, &[]));
        batch.send();
        // The process is killed after a checkpoint, or at once.
        wait_until("the pipeline moves on", || {
            running.assert_running();
            round % 3 == 2 || lake.status()["position"] != before
        });
    }
    lake.sync(&source, &[]);
    assert_eq!(
        rows(&lake, "SELECT * FROM default.protobuf_users ORDER BY id"),
        Value::from_iter(expected.into_values().flatten())
    );
}

#[test]
fn a_descriptor_file_describes_messages_without_framing() {
    let (registry, lake, kafka) = (SchemaRegistry::start(), Lake::new(), Kafka::shared());
    let declarations = r#"import "google/protobuf/timestamp.proto"; message Key { int32 id = 1; }
        message Visit { int32 id = 1; google.protobuf.Timestamp seen = 2; string password = 3; }"#;
    let [key, value] = ["Key", "Visit"].map(|message| {
        let mut described = schema(message, declarations);
        described["descriptor_file"] = json!(lake.folder.path().join("shop.desc"));
        described
    });
    // The first key and value have only defaults, and so no bytes.
    let precise = json!({"id": 1, "seen": "2024-01-01T00:00:00.000001002Z", "password": "clear-secret"});
    let messages = json!([[{}, {}], [{"id": 1}, precise], [{"id": 2}, {"id": 2}], [{"id": 2}, null]]);
    produce(&registry, &[json!({"topic": "protobuf_bare", "key": key, "value": value, "messages": messages})]);
    let file = format!("protobuf.descriptor-file={}", lake.folder.path().join("shop.desc").display());
    let url = |keys: &str| kafka.url(&format!("protobuf_bare?{file}&protobuf.key-message=shop.Key&{keys}"));

    let flags = ["--format", "protobuf", "--dead-letters"];
    Lake::new().try_sync(&kafka.url("protobuf_bare"), &flags).assert_failure(1, "nothing describes", "descriptor-file");
    lake.try_sync(&url("protobuf.message=Visit"), &[]).assert_failure(1, "no message type Visit", "shop.Visit");
    let query = "SELECT id, seen FROM default.protobuf_bare ORDER BY id";
    let exact = Lake::new();
    exact.sync(&url("protobuf.message=shop.Visit"), &[]);
    assert_eq!(exact.sql(query), "0, 1,2024-01-01T00:00:00.000001002Z");

    kafka.send("protobuf_bare", 0, &[b"\x1a\x20clear-secret"]);
    let source = url("protobuf.message=shop.Visit&protobuf.nanoseconds=truncate");
    lake.sync(&source, &["--dead-letters", "--exclude-columns=password"]);
    assert_eq!(types(&lake, "default.protobuf_bare"), "ROW<id INT, seen TIMESTAMP_TZ>");
    assert_eq!(lake.sql(query), "0, 1,2024-01-01T00:00:00.000001Z");
    let letters = format!(r#"SELECT "offset" FROM dead_letters."{}""#, lake.status()["name"].as_str().unwrap());
    assert_eq!(lake.sql(&letters), "4");
    assert_no_secrets(&lake.warehouse, &["clear-secret"]);
}
