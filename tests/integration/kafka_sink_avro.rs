//! The Kafka sink's Avro and its tombstones. The schema registry is a stand-in.

use rdkafka::Message;
use serde_json::json;

use crate::kafka_sink::{compacted_copy, once, to_kafka};
use crate::support::{Database, Kafka, Lake, Reader, SchemaRegistry, assert_mirrors};

fn avro_sender(database: &Database, registry: &SchemaRegistry) -> Lake {
    let url = format!("schema.registry.url: {}", registry.url());
    to_kafka(database, "mirror", 1, &["value.format: debezium-avro", &url])
}

#[test]
fn postgres_reaches_the_lake_and_confluents_deserializer_as_avro() {
    let (database, registry, lake) = (Database::postgres(), SchemaRegistry::start(), Lake::new());
    database.execute(
        r#"CREATE TABLE t (id INT PRIMARY KEY, "unit price" NUMERIC(9, 2), small SMALLINT, day DATE, wall TIMESTAMP,
             at TIMESTAMPTZ, ratio FLOAT4, yes BOOL, tags TEXT[]);
           INSERT INTO t VALUES (1, -12.5, -3, '1969-12-31', '2024-01-02 03:04:05.000006', '2024-01-02 03:04:05Z', 0.5, true,
             '{é,NULL}');
           CREATE TABLE visits (page TEXT, raw BYTEA); ALTER TABLE visits REPLICA IDENTITY FULL;
           INSERT INTO visits VALUES ('a', '\x00ff'), ('a', '\x00ff'), ('b', NULL);"#,
    );
    let (sender, topic) = (avro_sender(&database, &registry), &database.name);
    once(&sender);
    let messages = Kafka::shared().messages(topic, 1);
    let parts =
        Vec::from_iter(messages.iter().flat_map(|message| [message.key().unwrap(), message.payload().unwrap()]));
    let read = registry.deserialize(&parts);
    let row = json!({
        "id": 1, "unit_price": "-12.50", "small": -3, "day": "1969-12-31", "wall": "2024-01-02 03:04:05.000006",
        "at": "2024-01-02T03:04:05Z", "ratio": 0.5, "yes": true, "tags": ["é", null],
    });
    let value = json!({"before": null, "after": row, "op": "c", "source": {"db": "public", "table": "t"}});
    assert!(read.contains(&json!({"TableId": "public.t", "id": 1})) && read.contains(&value), "{read:?}");

    // The registry first refuses the schema with the new column, and the pipeline loses nothing by that.
    database.execute(
        "ALTER TABLE t ADD note TEXT; INSERT INTO t (id, note) VALUES (2, 'new'), (3, 'gone'); DELETE FROM t WHERE id = 3;
         UPDATE t SET yes = false; DELETE FROM visits WHERE page = 'b';",
    );
    registry.request("POST /frozen", r#"{"frozen": true}"#);
    let subject = format!("{topic}-public.t.Envelope");
    sender.run(&["run", "pipeline.yaml", "--once"]).assert_failure(1, &subject, "compatibility level");
    registry.request("POST /frozen", r#"{"frozen": false}"#);
    once(&sender);
    assert_eq!(registry.request(&format!("GET /subjects/{subject}/versions/latest"), "")["version"], 2);
    lake.sync(&registry.source(topic), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn an_update_that_avro_cannot_express_sends_its_table_again() {
    let (database, registry, lake) = (Database::mariadb(), SchemaRegistry::start(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, n INT, note TEXT); INSERT INTO t VALUES (1, 1, 'a')");
    let sender = avro_sender(&database, &registry);
    once(&sender);
    // Text has a placeholder, and a number has none.
    for (assignment, recopies) in [("n = 2", 0), ("note = 'b'", 1)] {
        database.execute(&format!("SET binlog_row_image = MINIMAL; UPDATE t SET {assignment}"));
        assert_eq!(sender.run_for_log(&["run", "pipeline.yaml", "--once"]).recopies_of("t"), recopies);
        lake.sync(&registry.source(&database.name), &[]);
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
}

#[test]
fn a_tombstone_follows_each_delete_only_in_a_compacted_topic() {
    let (registry, kafka) = (SchemaRegistry::start(), Kafka::shared());
    let url = format!("schema.registry.url: {}", registry.url());
    for (keys, is_compacted, expected) in [
        (&[][..], false, 0),
        (&[], true, 2),
        (&["value.format: debezium-avro", url.as_str()], true, 2),
        (&["sink.tombstones.enabled: false"], true, 0),
    ] {
        let (database, lake) = (Database::postgres(), Lake::new());
        database.execute(
            "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2), (3);
             CREATE TABLE keyless (n INT); ALTER TABLE keyless REPLICA IDENTITY FULL; INSERT INTO keyless VALUES (1), (2);",
        );
        let sender = to_kafka(&database, "mirror", 1, keys);
        if is_compacted {
            kafka.configure(&database.name, "cleanup.policy", "compact");
        }
        once(&sender);
        database
            .execute("DELETE FROM t WHERE id = 1; UPDATE t SET id = 4 WHERE id = 2; DELETE FROM keyless WHERE n = 1");
        once(&sender);
        let messages = kafka.messages(&database.name, 1);
        let tombstones = Vec::from_iter(messages.windows(2).filter(|pair| pair[1].payload().is_none()));
        assert_eq!(tombstones.len(), expected, "{keys:?}");
        assert!(tombstones.iter().all(|pair| pair[0].key() == pair[1].key()));
        lake.sync(
            &format!("{}?schema.registry.url={}", compacted_copy(&database.name, &messages), registry.url()),
            &[],
        );
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
}

#[test]
fn a_compacted_topic_gets_its_table_again_when_the_keys_change_their_format() {
    let (database, lake, kafka) = (Database::postgres(), Lake::new(), Kafka::shared());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    let sender = to_kafka(&database, "mirror", 1, &["key.format: csv"]);
    kafka.configure(&database.name, "cleanup.policy", "compact");
    once(&sender);
    let yaml = std::fs::read_to_string(sender.folder.path().join("pipeline.yaml")).unwrap();
    sender.write("pipeline.yaml", &yaml.replace("key.format: csv", "key.format: json"));
    // This delete's tombstone cannot remove the row's earlier message, whose key has other bytes.
    database.execute("DELETE FROM t WHERE id = 1");
    assert_eq!(sender.run_for_log(&["run", "pipeline.yaml", "--once"]).recopies_of("t"), 1);
    lake.sync(&compacted_copy(&database.name, &kafka.messages(&database.name, 1)), &["--primary-key", "id"]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}
