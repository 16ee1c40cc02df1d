//! Kafka as a source.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use apache_avro::types::Value as Avro;
use apache_avro::writer::datum::GenericDatumWriter;
use rdkafka::Offset;
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer};
use serde_json::json;

use crate::support::{
    KAFKA_TIMEOUT, Kafka, Lake, PASSWORD, Reader, Sender, assert_rows, block_on, free_port, wait_until,
};

fn rows(numbers: impl IntoIterator<Item = i32>) -> Vec<String> {
    numbers.into_iter().map(|n| json!({"n": n}).to_string()).collect()
}

fn numbers(lake: &Lake, topic: &str) -> String {
    lake.sql(&format!("SELECT n FROM default.{topic} ORDER BY n"))
}

#[test]
fn a_pipeline_starts_where_it_is_told_and_later_partitions_at_their_beginning() {
    let kafka = Kafka::shared();
    kafka.create("starts", 2);
    let (sender, now) = (kafka.sender(), std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64);
    for (n, row) in (0..).zip(rows(0..6)) {
        sender
            .0
            .send(BaseRecord::<(), _>::to("starts").partition(n % 2).payload(&row).timestamp(now + i64::from(n)))
            .unwrap();
    }
    sender.flush();
    let mode = |mode: &str| kafka.url(&format!("starts?scan.startup.mode={mode}"));
    for (url, expected) in [
        (kafka.url("starts?group.id=watched"), "0 1 2 3 4 5"),
        (mode(&format!("timestamp&scan.startup.timestamp-millis={}", now + 3)), "3 4 5"),
        (mode("specific-offsets&scan.startup.specific-offsets=partition:1,offset:2"), "0 2 4 5"),
    ] {
        let lake = Lake::new();
        lake.sync(&url, &[]);
        assert_eq!(numbers(&lake, "starts"), expected);
    }
    assert_eq!(kafka.committed_offsets("watched", "starts", 2), [Offset::Offset(3); 2]);

    let (latest, grouped) = (Lake::new(), Lake::new());
    let url = mode("latest-offset&scan.topic-partition-discovery.interval=200ms");
    latest.sync(&url, &[]);
    kafka.send("starts", 0, &rows([6]));
    let running = latest.start_sync(&url, &[]);
    latest.wait_for("SELECT n FROM default.starts", "6");
    kafka.grow_partitions("starts", 3);
    kafka.send("starts", 2, &rows([7]));
    latest.wait_for("SELECT n FROM default.starts ORDER BY n", "6 7");
    running.stop();
    grouped.sync(&mode("group-offsets&group.id=watched"), &[]);
    assert_eq!(numbers(&grouped, "starts"), "6 7");
}

#[test]
fn only_committed_messages_are_read() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    kafka.create("transactions", 1);
    let sender = Sender(kafka.config().set("transactional.id", "one").create().unwrap());
    sender.0.init_transactions(KAFKA_TIMEOUT).unwrap();
    let begin = |n| {
        sender.0.begin_transaction().unwrap();
        sender.send("transactions", None, None, Some(rows([n])[0].as_bytes()));
        sender.flush();
    };
    begin(1);
    sender.0.commit_transaction(KAFKA_TIMEOUT).unwrap();
    begin(2);
    sender.0.abort_transaction(KAFKA_TIMEOUT).unwrap();
    begin(3);
    lake.sync(&kafka.url("transactions"), &[]);
    assert_eq!(numbers(&lake, "transactions"), "1");
    sender.0.commit_transaction(KAFKA_TIMEOUT).unwrap();
    wait_until("the marker is read", || {
        lake.sync(&kafka.url("transactions"), &[]);
        lake.status()["position"] == "transactions/0 at 6"
    });
    assert_eq!(numbers(&lake, "transactions"), "1 3");
}

#[test]
fn a_bad_message_stops_the_pipeline_or_becomes_a_dead_letter() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    kafka.create("mixed", 2);
    kafka.send("mixed", 1, &[&br#"{"id": 1}"#[..], b"{\"id\": \xff", br#"{"stray": true}"#, br#"{"id": 2}"#]);
    let flags = ["--primary-key", "id", "--metadata-columns", "topic,partition,offset,timestamp"];
    lake.try_sync(&kafka.url("mixed"), &flags).assert_failure(
        1,
        "mixed, partition 1, offset 1: it is not UTF-8",
        "--dead-letters",
    );
    for _ in 0..2 {
        lake.sync(&kafka.url("mixed"), &[&flags[..], &["--dead-letters"]].concat());
    }
    let recent = "now() - _timestamp < INTERVAL '1 hour'";
    assert_eq!(
        lake.sql(&format!("SELECT id, _topic, _partition, _offset, {recent} FROM default.mixed ORDER BY id")),
        "1,mixed,1,0,true 2,mixed,1,3,true"
    );
    assert!(!lake.column_types("default.mixed").contains("stray"));
    let letters = "SELECT topic, partition, \"offset\", value, error LIKE '%no value for `id`%' FROM dead_letters.mixed ORDER BY 3";
    assert_eq!(lake.sql(letters), "mixed,1,1,7b226964223a20ff,false mixed,1,2,7b227374726179223a20747275657d,true");
    assert_eq!(Reader::Rust.read(&lake, "dead_letters", &[("mixed", None)])[0].len(), 2);
    assert_eq!(lake.status()["dead_letters"], 2);
}

#[test]
fn message_keys_name_the_rows_and_tombstones_delete_plain_ones() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    let document = |op: &str, after: Option<&str>| {
        json!({"op": op, "after": after, "source": {"db": "app", "collection": "users"}}).to_string()
    };
    let maxwell =
        |n| json!({"database": "app", "table": "stock", "type": "insert", "data": {"sku": 7, "n": n}}).to_string();
    let oid = r#"{"id": "{\"$oid\": \"0123456789abcdef01234567\"}"}"#;
    let messages = [
        ("keyed", r#"{"id": 1}"#, Some(r#"{"v": "a"}"#.to_owned())),
        ("keyed", r#"{"id": 2}"#, Some(r#"{"id": 2, "v": "b"}"#.into())),
        ("keyed", r#"{"id": 2}"#, Some(r#"{"v": "c"}"#.into())),
        ("keyed", r#"{"id": 1}"#, None),
        ("named", "ann", Some(r#"{"user": "ann"}"#.into())),
        ("named", "17", Some(r#"{"user": "17"}"#.into())),
        ("named", "17", None),
        ("clicks", "ann", Some(r#"{"n": 1}"#.into())),
        ("clicks", "ann", Some(r#"{"n": 1}"#.into())),
        ("maxwell", r#"{"database": "app", "table": "stock", "pk.sku": 7}"#, Some(maxwell(1))),
        ("maxwell", r#"{"database": "app", "table": "stock", "pk.sku": 7}"#, Some(maxwell(2))),
        (
            "documents",
            oid,
            Some(document("r", Some(r#"{"_id": {"$oid": "0123456789abcdef01234567"}, "at": {"$date": 1}}"#))),
        ),
        ("documents", r#"{"id": "5"}"#, Some(document("c", Some(r#"{"_id": 5, "tags": [{"$numberLong": "1"}]}"#)))),
        ("documents", r#"{"id": "5"}"#, Some(document("u", None))),
        ("documents", oid, Some(document("d", None))),
        ("documents", oid, None),
    ];
    let (topics, sender) = ("keyed,named,clicks,maxwell,documents", kafka.sender());
    topics.split(',').for_each(|topic| kafka.create(topic, 1));
    for (topic, key, value) in &messages {
        sender.send(topic, None, Some(key.as_bytes()), value.as_deref().map(str::as_bytes));
    }
    sender.flush();
    assert!(
        lake.sync(&kafka.url(topics), &["--primary-key", "default.named:user"])
            .warned_about("an update has no document")
    );
    assert_eq!(lake.sql("SELECT id, v FROM default.keyed"), "2,c");
    assert_eq!(lake.sql("SELECT * FROM default.named"), "ann");
    assert_eq!(numbers(&lake, "clicks"), "1 1");
    assert_eq!(lake.sql("SELECT * FROM app.stock"), "7,2");
    assert_rows(&lake, "app.users", &[Reader::Inlet], &[json!([r#"{"$numberLong":"5"}"#, null, "[1]"])]);
}

/// A message's key, and its value unless it is a tombstone.
type Keyed<'a> = (&'a [u8], Option<&'a str>);

fn send_keyed(topic: &str, messages: &[Keyed]) {
    let sender = Kafka::shared().sender();
    messages.iter().for_each(|(key, value)| sender.send(topic, None, Some(key), value.map(str::as_bytes)));
    sender.flush();
}

#[test]
fn a_tombstone_deletes_its_row_whatever_the_form_of_its_key() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    let rows = [r#"{"id": 825373492}"#, r#"{"id": 2}"#].map(Some);
    let wrapped = [r#"{"schema": {"type": "string"}, "payload": "a"}"#, r#"{"schema": null, "payload": "b"}"#];
    let flat =
        |id| json!({"schema": {"fields": [{"field": "id", "type": "int32"}]}, "payload": {"id": id}}).to_string();
    let (flat, digits) = ([flat(1), flat(2)], [r#"{"id": 9007199254740993.1}"#, r#"{"id": 9007199254740993.2}"#]);
    let topics: [(&str, [&[u8]; 2], _, &str); 5] = [
        // The four bytes of the first key are also valid text: `1234`.
        ("of_bytes", [&825_373_492_i32.to_be_bytes(), &2_i32.to_be_bytes()], rows, "2"),
        ("of_text", [b"825373492", b"2"], rows, "2"),
        ("of_digits", [b"9007199254740993.1", b"9007199254740993.2"], digits.map(Some), "9007199254740993.2"),
        ("of_wrapped", wrapped.map(str::as_bytes), [r#"{"id": "a"}"#, r#"{"id": "b"}"#].map(Some), "b"),
        ("of_flattened", [br#"{"id": 1}"#, br#"{"id": 2}"#], [Some(&*flat[0]), Some(&*flat[1])], "2"),
    ];
    let url = kafka.url(&topics.map(|(topic, ..)| topic).join(","));
    for (topic, keys, rows, _) in topics {
        kafka.create(topic, 1);
        send_keyed(topic, &[(keys[0], rows[0]), (keys[1], rows[1])]);
    }
    lake.sync(&url, &["--primary-key", "id"]);
    topics.iter().for_each(|(topic, keys, ..)| send_keyed(topic, &[(keys[0], None)]));
    lake.sync(&url, &["--primary-key", "id"]);
    for (topic, .., left) in topics {
        assert_eq!(lake.sql(&format!("SELECT id FROM default.{topic}")), left, "{topic}");
    }
}

#[test]
fn a_tombstone_deletes_its_row_only_if_its_delete_event_is_gone() {
    let (kafka, lake, topic) = (Kafka::shared(), Lake::new(), "lost_deletes");
    kafka.create(topic, 1);
    let sender = Sender(kafka.config().set("transactional.id", topic).create().unwrap());
    sender.0.init_transactions(KAFKA_TIMEOUT).unwrap();
    // An aborted transaction leaves a gap in the offsets, as compaction does. An empty operation is a tombstone.
    let send = |is_kept: bool, messages: &[(&str, i32, &str)]| {
        sender.0.begin_transaction().unwrap();
        for (table, id, op) in messages {
            let key = json!({"TableId": format!("shop.{table}"), "id": id}).to_string();
            let image = if *op == "d" { "before" } else { "after" };
            let value = json!({"op": op, image: {"id": id}, "source": {"db": "shop", "table": table}}).to_string();
            sender.send(topic, None, Some(key.as_bytes()), (!op.is_empty()).then_some(value.as_bytes()));
        }
        sender.flush();
        match is_kept {
            true => sender.0.commit_transaction(KAFKA_TIMEOUT).unwrap(),
            false => sender.0.abort_transaction(KAFKA_TIMEOUT).unwrap(),
        }
    };
    let sync_until = |expected: &str| {
        wait_until("the transaction is read", || {
            lake.sync(&kafka.url(topic), &[]);
            lake.status()["position"] == format!("{topic}/0 at {expected}")
        })
    };
    send(true, &[("t", 1, "c"), ("t", 2, "c"), ("t", 3, "c"), ("other", 1, "c")]);
    sync_until("5");
    send(false, &[("t", 1, "d")]);
    send(true, &[("t", 1, ""), ("t", 2, "d"), ("t", 2, ""), ("unseen", 3, "")]);
    sync_until("12");
    assert_eq!([lake.sql("SELECT id FROM shop.t"), lake.sql("SELECT id FROM shop.other")], ["3", "1"]);
    assert_eq!(lake.status()["changes"], 6);
}

#[test]
fn keys_that_are_no_column_name_the_rows_of_a_compacted_topic_and_elsewhere_on_request() {
    let kafka = Kafka::shared();
    let compacted = NewTopic::new("profiles", 1, TopicReplication::Fixed(1)).set("cleanup.policy", "compact");
    block_on(kafka.admin().create_topics([&compacted], &AdminOptions::new())).unwrap().remove(0).unwrap();
    kafka.await_partition("profiles", 0);
    kafka.create("sessions", 1);
    let rows = rows(1..=4);
    let row = |nth: usize| Some(rows[nth].as_str());
    for topic in ["profiles", "sessions"] {
        send_keyed(topic, &[(b"ann", row(0)), (b"ben", row(1)), (b"\0\xff", row(2)), (b"ben", row(3)), (b"ann", None)]);
    }
    let url = kafka.url("sessions");
    Lake::new().try_sync(&url, &[]).assert_failure(
        1,
        "has no key by which to delete",
        "--primary-key default.sessions:_key",
    );
    Lake::new().try_sync(&url, &["--primary-key", "n"]).assert_failure(1, "are not the values of (n)", ":_key");
    let (keyed, log) = (Lake::new(), Lake::new());
    keyed.sync(&kafka.url("profiles,sessions"), &["--primary-key", "default.sessions:_key"]);
    for topic in ["profiles", "sessions"] {
        assert_eq!(keyed.sql(&format!("SELECT _key, n FROM default.{topic} ORDER BY n")), "\\x00ff,3 ben,4");
    }
    log.sync(&url, &["--primary-key", "default.sessions:"]);
    assert_eq!(numbers(&log, "sessions"), "1 2 3 4");
}

#[test]
fn a_truncate_or_a_dropped_database_takes_its_place_among_other_partitions_by_its_time() {
    let (kafka, now) = (Kafka::shared(), std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64);
    let source = |table| json!({"connector": "mysql", "db": "shop", "table": table});
    let row = |table, n| json!({"op": "c", "after": {"n": n}, "source": source(table)});
    let truncate = json!({"op": "t", "source": source("t")});
    let drop = json!({"source": {"connector": "mysql"}, "databaseName": "shop", "ddl": "DROP DATABASE shop"});
    for (topic, removal, other_table) in [("cut", truncate, "1 3"), ("dropped", drop, "3")] {
        let (lake, sender, schema_topic) = (Lake::new(), kafka.sender(), format!("{topic}_schema"));
        kafka.create(topic, 3);
        kafka.create(&schema_topic, 1);
        let removal_topic = if topic == "cut" { topic } else { &schema_topic };
        // Each run reads what has been sent so far, so the order of reading is not that of the times.
        for batch in [
            vec![
                (topic, 1, 1, row("t", 1)),
                (topic, 1, 1, row("u", 1)),
                (topic, 1, 3, row("t", 3)),
                (topic, 1, 3, row("u", 3)),
            ],
            vec![(removal_topic, 0, 2, removal), (topic, 0, 4, row("t", 4))],
            vec![(topic, 2, 0, row("t", 0)), (topic, 2, 5, row("t", 5))],
        ] {
            for (topic, partition, time, message) in batch {
                let json = message.to_string();
                let record = BaseRecord::<(), _>::to(topic).partition(partition).payload(&json).timestamp(now + time);
                sender.0.send(record).unwrap();
            }
            sender.flush();
            lake.sync(
                &kafka.url(&format!("{topic},{schema_topic}")),
                &["--primary-key", "shop.t:", "--primary-key", "shop.u:"],
            );
        }
        assert_eq!(lake.sql("SELECT n FROM shop.t ORDER BY n"), "3 4 5");
        assert_eq!(lake.sql("SELECT n FROM shop.u ORDER BY n"), other_table);
    }
}

#[test]
fn an_update_without_its_document_changes_the_fields_that_it_names() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    let event = |op: &str, after: Option<&str>, fields: &str| {
        let description = json!({"updatedFields": fields, "removedFields": ["gone"], "truncatedArrays": null});
        json!({"op": op, "after": after, "updateDescription": description, "source": {"db": "app", "collection": "c"}})
    };
    let send = |events: &[serde_json::Value]| {
        events.iter().for_each(|event| send_keyed("patches", &[(br#"{"id": "1"}"#, Some(&event.to_string()))]));
    };
    let (document, inner) =
        (r#"{"_id": 1, "n": 1, "kept": {"a": 1}, "gone": 1}"#, event("u", None, r#"{"kept.a": 2}"#));
    kafka.create("patches", 1);
    send(&[event("c", Some(document), "{}"), event("u", None, r#"{"n": {"$numberDecimal": "2.50"}}"#)]);
    lake.sync(&kafka.url("patches"), &[]);
    assert_rows(&lake, "app.c", &[Reader::Inlet], &[json!(["1", "2.50", r#"{"a":1}"#, null])]);
    send(std::slice::from_ref(&inner));
    lake.try_sync(&kafka.url("patches"), &[]).assert_failure(
        1,
        "changes a part of a field",
        "change_streams_update_full",
    );
    // If the connector looks up full documents, such an update means that the document has already been deleted.
    send(&[event("u", Some(document), "{}"), inner, event("d", None, "{}")]);
    lake.sync(&kafka.url("patches"), &["--dead-letters"]);
    assert_eq!((lake.sql("SELECT count(*) FROM app.c"), &lake.status()["dead_letters"]), ("0".into(), &json!(1)));
}

#[test]
fn a_recreated_topic_is_not_mistaken_for_the_old_one() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    kafka.create("reborn", 1);
    kafka.send("reborn", 0, &rows([1, 2]));
    lake.sync(&kafka.url("reborn"), &[]);
    kafka.delete("reborn");
    kafka.create("reborn", 1);
    kafka.send("reborn", 0, &rows([3]));
    lake.try_sync(&kafka.url("reborn"), &[]).assert_failure(
        1,
        "the next offset is 2, but the partition ends at 1",
        "scan.lost-position",
    );
    kafka.send("reborn", 0, &rows([4, 5]));
    lake.try_sync(&kafka.url("reborn"), &[]).assert_failure(
        1,
        "offset 1 holds a different message",
        "scan.lost-position",
    );
    lake.sync(&kafka.url("reborn?scan.lost-position=earliest"), &[]);
    assert_eq!(numbers(&lake, "reborn"), "1 2 3 4 5");
}

#[test]
fn sasl_and_tls_work_and_their_faults_are_named() {
    let kafka = Kafka::shared();
    kafka.create("guarded", 1);
    kafka.send("guarded", 0, &rows([1]));
    let url = |password: &str, ca: &str| {
        let ca = kafka.process.folder.join(ca);
        format!("kafka://inlet:{password}@localhost:{}/guarded?ssl.ca.location={}", kafka.secure_port, ca.display())
    };
    for mechanism in ["", "&sasl.mechanisms=SCRAM-SHA-256"] {
        let lake = Lake::new();
        lake.sync(&(url(PASSWORD, "ca.pem") + mechanism), &[]);
        assert_eq!(numbers(&lake, "guarded"), "1");
    }
    let lake = Lake::new();
    for (url, code, cause, remedy) in [
        (url("wrong", "ca.pem"), 1, "Authentication failed", "the password"),
        (url(PASSWORD, "client.crt"), 1, "certificate verify failed", "`ssl.`"),
        (format!("kafka://127.0.0.1:{}/guarded", free_port()), 1, "Connection refused", "check the address"),
        (kafka.url("misspelt"), 1, "there is no topic misspelt", "check its name"),
        (kafka.url(&format!("guarded?sasl.pasword={PASSWORD}")), 2, "`properties.sasl.pasword`", "librdkafka"),
        (kafka.url("guarded?isolation.level=read_uncommitted"), 2, "needs `read_committed`", "remove"),
    ] {
        lake.try_sync(&url, &[]).assert_failure(code, cause, remedy);
    }
    let secrets = format!("&ssl.key.password={PASSWORD}&schema.registry.url=http://me:{PASSWORD}@localhost");
    let yaml =
        lake.run(&["sync", &(url(PASSWORD, "ca.pem") + &secrets), "lake", "--print-pipeline"]).assert_success().stdout;
    assert!(
        ["KAFKA_PASSWORD", "SSL_KEY_PASSWORD", "SCHEMA_REGISTRY_URL"].iter().all(|name| yaml.contains(name)),
        "{yaml}"
    );
}

/// Serves the schemas under the ids 0, 1 and so on, to the user `me`.
fn registry(schemas: Vec<serde_json::Value>) -> u16 {
    use base64::Engine;
    let (listener, credentials) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), base64::prelude::BASE64_STANDARD.encode(format!("me:{PASSWORD}")));
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head =
                Vec::from_iter(BufReader::new(&client).lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
            let id: usize = head[0].split(' ').nth(1).unwrap().strip_prefix("/schemas/ids/").unwrap().parse().unwrap();
            let (status, body) = match schemas.get(id) {
                _ if !head.iter().any(|line| line.ends_with(&credentials)) => (401, json!({"error_code": 401})),
                Some(schema) => (200, json!({"schema": schema.to_string()})),
                None => (404, json!({"error_code": 40403})),
            };
            write!(client, "HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n{body}").unwrap();
        }
    });
    port
}

#[test]
fn avro_is_read_with_the_registrys_schemas_as_they_evolve() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    let named = |name: &str, kind: serde_json::Value| json!({"name": name, "type": kind});
    let record = |name: &str, fields: &[serde_json::Value]| json!({"type": "record", "name": name, "namespace": "shop.items", "fields": fields});
    let envelope = |columns: &[serde_json::Value]| {
        let source = record("Source", &[named("db", json!("string")), named("table", json!("string"))]);
        let images =
            [named("before", json!(["null", record("Value", columns)])), named("after", json!(["null", "Value"]))];
        record("Envelope", &[&images[..], &[named("source", source), named("op", json!("string"))]].concat())
    };
    let price = json!({"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2});
    let at = json!({"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"});
    let first = [named("id", json!("int")), named("price", json!(["null", price])), named("at", at)];
    let second =
        [&[named("id", json!("long"))], &first[1..], &[named("tags", json!({"type": "array", "items": "float"}))]]
            .concat();
    let schemas = vec![record("Key", &first[..1]), envelope(&first), envelope(&second)];
    let encode = |id: u8, value: Avro| {
        let schema = apache_avro::Schema::parse(schemas[usize::from(id)].clone()).unwrap();
        [vec![0, 0, 0, 0, id], GenericDatumWriter::builder(&schema).build().unwrap().write_value_to_vec(value).unwrap()]
            .concat()
    };
    let fields =
        |names: &str, values: Vec<Avro>| Avro::Record(names.split(' ').map(String::from).zip(values).collect());
    let (null, some) = (Avro::Union(0, Box::new(Avro::Null)), |value| Avro::Union(1, Box::new(value)));
    let event = |id, op: &str, row: Option<Vec<Avro>>| {
        let (after, source) = (
            row.map_or(null.clone(), |row| some(fields("id price at tags", row))),
            fields("db table", vec!["shop".into(), "items".into()]),
        );
        encode(id, fields("before after source op", vec![null.clone(), after, source, op.into()]))
    };
    let cents = some(Avro::Decimal(apache_avro::Decimal::new([0xff_u8, 0x6a]).unwrap()));
    let messages = [
        (1, event(1, "c", Some(vec![Avro::Int(1), cents, Avro::Long(-1)]))),
        (2, event(1, "c", Some(vec![Avro::Int(2), null.clone(), Avro::Long(0)]))),
        (3, event(2, "c", Some(vec![Avro::Long(3), null.clone(), Avro::Long(0), Avro::Array(vec![Avro::Float(0.1)])]))),
        (2, event(2, "d", None)),
        (4, vec![0, 0, 0, 0, 9, 1]),
    ];
    kafka.create("avro", 1);
    let sender = kafka.sender();
    messages.iter().for_each(|(id, value)| {
        sender.send("avro", None, Some(&encode(0, fields("id", vec![Avro::Int(*id)]))), Some(value))
    });
    sender.flush();
    let port = registry(schemas.clone());
    let url = |password| kafka.url(&format!("avro?schema.registry.url=http://me:{password}@127.0.0.1:{port}"));
    lake.try_sync(&kafka.url("avro"), &["--dead-letters"]).assert_failure(
        1,
        "no registry is named",
        "schema.registry.url",
    );
    lake.try_sync(&url("wrong"), &["--dead-letters"]).assert_failure(1, "401 Unauthorized", "password");
    let url = format!("{}&schema.registry.bad-ids=9", url(PASSWORD));
    lake.try_sync(&url, &[]).assert_failure(1, "offset 4: it names schema 9", "--dead-letters");
    lake.sync(&url, &["--dead-letters"]);
    assert_eq!(lake.column_types("shop.items"), "id BIGINT, price DECIMAL(9, 2), at TIMESTAMP(6), tags ARRAY FLOAT");
    assert_rows(
        &lake,
        "shop.items",
        &[Reader::Inlet, Reader::Rust],
        &[json!(["1", "-1.50", "-1", null]), json!(["3", null, "0", ["0.1"]])],
    );
}

#[test]
#[expect(unsafe_code, reason = "the client takes only text as a name")]
fn headers_that_are_not_text_or_have_no_value_are_skipped() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    kafka.create("headers", 1);
    // SAFETY: the client copies the bytes, and nothing reads them as text.
    let latin1 = unsafe { String::from_utf8_unchecked(b"caf\xe9".to_vec()) };
    let headers = [(&*latin1, Some(&b"1"[..])), ("inlet.generation", None), ("inlet.generation", Some(&b"\xff"[..]))];
    let sender = kafka.sender();
    for ((key, value), row) in headers.into_iter().zip(rows(0..3)) {
        let headers = OwnedHeaders::new().insert(Header { key, value });
        sender.0.send(BaseRecord::<(), _>::to("headers").payload(&row).headers(headers)).unwrap();
    }
    sender.flush();
    lake.sync(&kafka.url("headers"), &[]);
    assert_eq!(numbers(&lake, "headers"), "0 1 2");
}
