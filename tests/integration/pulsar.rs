//! Pulsar as a source.

use std::process::Stdio;
use std::time::Duration;

use reqwest::Method;
use serde_json::json;

use crate::support::{Event, Lake, Pulsar, free_port, java_producer, output_of, token_signed_with, wait_until};

fn send(topic: &str, numbers: &[i32]) {
    Pulsar::shared().send(topic, numbers.iter().map(|n| (None, json!({"n": n}).to_string())));
}

#[test]
fn every_compression_of_pulsars_own_client_is_read_and_then_acknowledged() {
    let (pulsar, lake) = (Pulsar::shared(), Lake::new());
    pulsar.create("packed", 2);
    let address = format!("pulsar://127.0.0.1:{}", pulsar.port);
    output_of(java_producer("SendCompressed", "pulsar").args([&address, &pulsar.token, "packed"]), "");
    for _ in 0..2 {
        lake.sync(&pulsar.url("public/default/packed?subscription=lake"), &["--metadata-columns", "partition,offset"]);
    }
    let codecs = "SELECT codec, count(*), sum(n) FROM default.packed GROUP BY codec ORDER BY codec";
    assert_eq!(
        lake.sql(codecs),
        ["LZ4", "NONE", "SNAPPY", "ZLIB", "ZSTD"].map(|codec| format!("{codec},200,10100")).join(" ")
    );
    let places =
        "SELECT count(DISTINCT _partition || '/' || _offset), count(DISTINCT _partition), bool_or(_offset LIKE '%:1')";
    assert_eq!(lake.sql(&format!("{places} FROM default.packed")), "1000,2,true");
    assert_eq!(pulsar.admin(Method::GET, "packed/partitioned-stats", "")["subscriptions"]["lake"]["msgBacklog"], 0);
}

#[test]
fn a_subscription_that_has_moved_on_loses_nothing_that_the_broker_keeps() {
    let (pulsar, lake) = (Pulsar::shared(), Lake::new());
    send("kept", &[0]);
    let url = pulsar.url("kept?subscription=lake&scan.startup.mode=latest");
    lake.sync(&url, &[]);
    send("kept", &[1]);
    lake.sync(&url, &[]);
    for (n, method, path) in
        [(2, Method::POST, "kept/subscription/lake/skip_all"), (3, Method::DELETE, "kept/subscription/lake")]
    {
        send("kept", &[n]);
        pulsar.admin(method, path, "");
        lake.sync(&url, &[]);
    }
    // Unloading the topic closes its ledger. `skip_all` then leaves the subscription at the start of the next ledger.
    send("kept", &[-1]);
    pulsar.admin(Method::PUT, "kept/unload", "");
    pulsar.admin(Method::POST, "kept/subscription/lake/skip_all", "");
    pulsar.admin(Method::PUT, "kept/unload", "");
    let running = lake.start_sync(&url, &[]);
    send("kept", &[4]);
    lake.wait_for("SELECT max(n) FROM default.kept", "4");
    pulsar.admin(Method::PUT, "kept/unload", "");
    send("kept", &[5]);
    lake.wait_for("SELECT n FROM default.kept ORDER BY n", "-1 1 2 3 4 5");
    running.stop();
}

#[test]
fn tokens_and_tls_work_and_their_faults_are_named() {
    let (pulsar, lake) = (Pulsar::shared(), Lake::new());
    send("secured", &[1]);
    lake.write("token", &format!("{}\n", pulsar.token));
    let secure = |ca: &str| {
        let ca = pulsar.process.folder.join(ca);
        format!("pulsar+ssl://localhost:{}/secured?token-file=token&ssl.ca={}", pulsar.tls_port, ca.display())
    };
    let forged = token_signed_with("another key of thirty-two bytes!!");
    for (url, cause, remedy) in [
        (pulsar.url("secured").replace(&pulsar.token, &forged), "Pulsar refuses", "check the token"),
        (format!("pulsar://127.0.0.1:{}/secured", pulsar.port), "Pulsar refuses", "check the token"),
        (secure("client.crt"), "certificate", "ssl.ca"),
        (format!("pulsar://127.0.0.1:{}/secured", free_port()), "Connection refused", "check the address"),
        (pulsar.url("misspelt"), "there is no topic public/default/misspelt", "check its name"),
    ] {
        let outcome = lake.try_sync(&url, &["--name", "faulty"]);
        assert!(!outcome.stderr.contains(&forged) && !outcome.stderr.contains(&pulsar.token));
        outcome.assert_failure(1, cause, remedy);
    }
    lake.sync(&secure("ca.pem"), &[]);
    assert_eq!(lake.sql("SELECT n FROM default.secured"), "1");
    let yaml = lake.run(&["sync", &pulsar.url("secured"), "lake", "--print-pipeline"]).assert_success().stdout;
    assert!(yaml.contains("token: ${PULSAR_TOKEN}") && !yaml.contains(&pulsar.token), "{yaml}");
}

#[test]
fn a_truncate_that_is_read_after_newer_rows_does_not_take_them() {
    let (pulsar, lake) = (Pulsar::shared(), Lake::new());
    let source = json!({"connector": "mysql", "db": "shop", "table": "t"});
    let send = |topic, event: serde_json::Value| pulsar.send(topic, [(None, event.to_string())]);
    let flags = ["--name", "shop", "--primary-key", "id"];
    send("late_truncate", json!({"op": "t", "source": source}));
    send("early_rows", json!({"op": "c", "after": {"id": 1}, "source": source}));
    lake.sync(&pulsar.url("early_rows"), &flags);
    let both = pulsar.url("early_rows,late_truncate");
    lake.try_sync(&both, &flags).assert_failure(1, "has newer rows from other partitions", "--dead-letters");

    lake.sync(&both, &[&flags[..], &["--dead-letters"]].concat());
    assert_eq!(lake.sql("SELECT id FROM shop.t"), "1");
    send("late_truncate", json!({"op": "t", "source": source}));
    lake.sync(&both, &flags);
    assert_eq!(lake.sql("SELECT count(*) FROM shop.t"), "0");
}

#[test]
fn each_type_of_schema_gives_typed_rows_through_its_versions() {
    let (pulsar, lake) = (Pulsar::shared(), Lake::new());
    let address = format!("pulsar://127.0.0.1:{}", pulsar.port);
    output_of(java_producer("SendWithSchemas", "pulsar").args([&address, &pulsar.token]), "");
    let names = "avro json inline separated native generated protobuf string from_json from_avro from_bytes";
    let topics = Vec::from_iter(names.split(' ').map(|name| format!("typed_{name}"))).join(",");
    for _ in 0..2 {
        lake.sync(&pulsar.url(&topics), &["--name", "typed"]);
    }
    for (query, rows) in [
        ("id, tags[2], coalesce(note, '-') FROM default.typed_avro ORDER BY id", "1,b,- 2,b,new 3,b,-"),
        ("id, tags[2], coalesce(note, '-') FROM default.typed_json ORDER BY id", "1,b,- 2,b,new 3,b,-"),
        ("id, note FROM default.typed_inline", "1,new"),
        ("id, note FROM default.typed_separated", "1,new"),
        ("id, title, coalesce(\"count\", 0) FROM default.typed_native ORDER BY id", "1,first,0 2,second,-5"),
        ("name, source_context['file_name'], syntax FROM default.typed_generated", "api,f,SYNTAX_PROTO3"),
        ("name, source_context IS NULL, syntax FROM default.typed_protobuf ORDER BY version", "api,true,1 api,false,1"),
        ("id FROM default.typed_string", "1"),
        ("id, day FROM shop.from_json", "2,2024-05-01"),
        ("id, day FROM shop.from_avro", "2,2024-05-01"),
        ("id, day FROM shop.from_bytes", "2,19844"),
    ] {
        assert_eq!(lake.sql(&format!("SELECT {query}")), rows, "{query}");
    }
    // A schema that inlet cannot use is no fault of a message.
    lake.try_sync(&pulsar.url("typed_number"), &["--dead-letters"]).assert_failure(1, "is not a row", "AVRO");
}

#[test]
fn chunked_messages_of_several_producers_take_effect_once_across_kills() {
    let (pulsar, lake) = (Pulsar::shared(), Lake::new());
    pulsar.create("chunked", 0);
    let url = pulsar.url("chunked?subscription=lake");
    lake.sync(&url, &[]);
    let mut command = java_producer("SendChunked", "pulsar");
    command.args([&format!("pulsar://127.0.0.1:{}", pulsar.port), &pulsar.token, "chunked"]);
    let producer = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let count = || lake.try_sql("SELECT count(*) FROM default.chunked", "csv").stdout;
    for kill in 0..4 {
        let (before, running) = (count(), lake.start_sync(&url, &[]));
        wait_until("a checkpoint has more rows", || count() != before);
        drop(running);
        if kill == 2 {
            // The first chunks of the incomplete messages can then be read only through a second subscription.
            pulsar.admin(Method::POST, "chunked/subscription/lake/skip_all", "");
        }
    }
    let output = String::from_utf8(producer.wait_with_output().unwrap().stderr).unwrap();
    let sent = output.lines().last().unwrap();

    assert!(!lake.sync(&url, &[]).has(|event| matches!(event, Event::ChunksSkipped { .. })));
    let is_whole = "length(text) = size AND starts_with(text, n || ' ')";
    let query =
        format!("SELECT count(*), count(DISTINCT n), bool_and({is_whole}), max(size) > 6e6 FROM default.chunked");
    assert_eq!(lake.sql(&query), format!("{sent},{sent},true,true"));
    assert_eq!(pulsar.admin(Method::GET, "chunked/stats", "")["subscriptions"]["lake"]["msgBacklog"], 0);
}

#[test]
fn messages_that_expire_while_inlet_is_connected_are_read_again_or_reported() {
    let (pulsar, lake) = (Pulsar::shared(), Lake::new());
    let (url, count) = (pulsar.url("expiring?subscription=lake"), "SELECT count(*) FROM default.expiring");
    send("expiring", &[0]);
    let running = lake.start_sync(&url, &[]);
    lake.wait_for(count, "1");
    // These are more than the broker sends to a consumer that has stalled, and fill more than two ledgers.
    let backlog = Vec::from_iter(0..6000);

    running.signal("STOP");
    send("expiring", &backlog);
    std::thread::sleep(Duration::from_millis(1100));
    pulsar.admin(Method::POST, "expiring/subscription/lake/expireMessages/1", "");
    let stats = || pulsar.admin(Method::GET, "expiring/stats", "");
    wait_until("the messages have expired", || stats()["subscriptions"]["lake"]["msgBacklog"].as_u64() < Some(100));
    running.signal("CONT");
    lake.wait_for(count, "6001");
    assert!(running.log().has(|event| matches!(event, Event::SubscriptionMoved { .. })));

    running.signal("STOP");
    send("expiring", &backlog);
    wait_until("the broker has deleted the full ledgers", || {
        pulsar.admin(Method::DELETE, "expiring/truncate", "");
        pulsar.admin(Method::GET, "expiring/internalStats", "")["ledgers"].as_array().unwrap().len() == 1
    });
    running.signal("CONT");
    let outcome = running.wait();
    assert!(outcome.code == Some(1) && outcome.stderr.contains("scan.lost-position=earliest"), "{}", outcome.stderr);
}
