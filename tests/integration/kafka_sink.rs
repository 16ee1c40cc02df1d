//! The sinks that write streams: Kafka and `values`. A second pipeline loads the Kafka messages into a lake.

use std::collections::{BTreeSet, HashMap};

use rdkafka::Message;
use rdkafka::message::Headers;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, ThreadedProducer};
use serde_json::{Value, json};

use crate::support::{
    Database, KAFKA_TIMEOUT, Kafka, Lake, Outcome, PASSWORD, Reader, Sender, assert_mirrors, wait_until,
};

/// Returns a folder with `pipeline.yaml`. Its `warehouse` is the pipeline's state folder, so that `status` finds the
/// checkpoints.
fn pipeline(database: &Database, mode: &str, sink: &[&str]) -> Lake {
    let mut folder = Lake::new();
    let printed = folder.run(&["sync", &database.url(), "unused", "--print-pipeline"]).assert_success().stdout;
    let (source, sink) = (printed.split("sink:").next().unwrap(), sink.join("\n  "));
    folder.write(
        "pipeline.yaml",
        &format!("{source}sink:\n  {sink}\npipeline:\n  mode: {mode}\n  checkpoint-interval: 200ms\n"),
    );
    folder.environment.extend([("PGPASSWORD", PASSWORD.into()), ("MYSQL_PWD", PASSWORD.into())]);
    folder.warehouse = folder.folder.path().join("pipeline.yaml.state").display().to_string();
    folder
}

pub fn to_kafka(database: &Database, mode: &str, partitions: i32, keys: &[&str]) -> Lake {
    let kafka = Kafka::shared();
    kafka.create(&database.name, partitions);
    let (servers, topic) =
        (format!("properties.bootstrap.servers: {}", kafka.address()), format!("topic: {}", database.name));
    pipeline(database, mode, &[&["type: kafka", &servers, &topic], keys].concat())
}

pub fn once(folder: &Lake) -> Outcome {
    folder.run(&["run", "pipeline.yaml", "--once"]).assert_success()
}

#[test]
fn mysql_reaches_the_lake_through_kafka_under_writes_and_kills() {
    let (database, lake) = (Database::mysql(), Lake::new());
    let rows = Vec::from_iter(
        (0..3000).map(|id| format!("({id}, 0, 0.01, x'ff', '1969-12-31 23:59:59.5', '2024-01-01', 'é\"')")),
    )
    .join(",");
    database.execute(&format!(
        "CREATE TABLE items (id INT PRIMARY KEY, n BIGINT UNSIGNED, price DECIMAL(38,10), raw BLOB, wall DATETIME(6), at TIMESTAMP, note TEXT);
         INSERT INTO items VALUES {rows};"
    ));
    let (sender, url) =
        (to_kafka(&database, "mirror", 3, &["partition.strategy: hash-by-key"]), Kafka::shared().url(&database.name));
    let load = database.start_workload(|round| {
        let id = round * 37 % 3000;
        format!(
            "UPDATE items SET n = n + 1, price = price + 1e18 WHERE id % 200 = {round} % 200; DELETE FROM items WHERE id = {id} + 1;
             UPDATE items SET id = 3000 + {round} WHERE id = {id}; DO SLEEP(0.02);"
        )
    });
    for round in 1..=4 {
        let _both = (sender.start(&["run", "pipeline.yaml", "--copy-rate", "700"]), lake.start_sync(&url, &[]));
        wait_until("there are new checkpoints", || sender.status()["checkpoint"].as_i64() >= Some(round * 6));
    }
    drop(load);
    once(&sender);
    lake.sync(&url, &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet, Reader::Java]);

    // None of these statements logs the rows that it changes.
    database.execute(
        "CREATE TABLE parents (id INT PRIMARY KEY); CREATE TABLE visits (page TEXT);
         CREATE TABLE children (id INT PRIMARY KEY, parent INT, FOREIGN KEY (parent) REFERENCES parents (id) ON DELETE CASCADE);
         INSERT INTO parents VALUES (1), (2); INSERT INTO children VALUES (1, 1), (2, 2); INSERT INTO visits VALUES ('a'), ('a'), ('b');",
    );
    for sql in [
        "DELETE FROM visits LIMIT 1",
        "DELETE FROM parents WHERE id = 1; ALTER TABLE items ADD COLUMN kind INT DEFAULT 7, DROP COLUMN raw",
        "TRUNCATE items; INSERT INTO items (id) VALUES (1), (2), (3), (4), (5); UPDATE visits SET page = 'c' WHERE page = 'b'",
    ] {
        database.execute(sql);
        once(&sender);
        lake.sync(&url, &[]);
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
}

#[test]
fn a_cascade_sends_only_the_rows_that_it_changes() {
    let (database, lake, kafka) = (Database::mariadb(), Lake::new(), Kafka::shared());
    database.execute(
        "CREATE TABLE parents (id INT PRIMARY KEY, code VARCHAR(9) UNIQUE); INSERT INTO parents SELECT seq, CONCAT('c', seq) FROM seq_1_to_1000;
         CREATE TABLE children (id INT PRIMARY KEY, parent INT, price DECIMAL(9, 2), note TEXT,
           FOREIGN KEY (parent) REFERENCES parents (id) ON DELETE CASCADE ON UPDATE CASCADE);
         CREATE TABLE toys (id INT PRIMARY KEY, child INT, FOREIGN KEY (child) REFERENCES children (id) ON DELETE SET NULL);
         CREATE TABLE tags (code VARCHAR(9), FOREIGN KEY (code) REFERENCES parents (code) ON DELETE CASCADE);
         INSERT INTO children SELECT id, id, id / 4, 'é' FROM parents; INSERT INTO toys VALUES (1, 2), (2, 9);
         INSERT INTO tags VALUES ('C3'), ('C3'), ('c9');",
    );
    let sender = to_kafka(&database, "mirror", 2, &["partition.strategy: hash-by-key"]);
    let messages_for = |sql: &str| {
        let before = kafka.messages(&database.name, 2).len();
        database.execute(sql);
        println!("{}", once(&sender).stderr);
        lake.sync(&kafka.url(&database.name), &[]);
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
        kafka.messages(&database.name, 2).len() - before
    };
    assert_eq!(messages_for(""), 2005);
    for (sql, expected) in [
        ("DELETE FROM parents WHERE id = 1", 2),
        ("DELETE FROM parents WHERE id IN (2, 3)", 7),
        (
            "SET binlog_row_image = MINIMAL; UPDATE children SET parent = 4 WHERE id = 5; SET binlog_row_image = FULL;
          UPDATE parents SET id = 2000 WHERE id = 4;",
            5,
        ),
        (
            "ALTER TABLE children ADD extra INT; DELETE FROM parents WHERE id = 2000; INSERT INTO children (id, parent) VALUES (4, 6);",
            4,
        ),
    ] {
        assert_eq!(messages_for(sql), expected, "{sql}");
    }
    // Without its stored child rows, the sink has to send the tables again.
    std::fs::remove_dir_all(format!(
        "{}/_inlet/{}/child-rows",
        sender.warehouse,
        sender.status()["name"].as_str().unwrap()
    ))
    .unwrap();
    assert!(messages_for("DELETE FROM parents WHERE id = 6") > 900);
    assert_eq!(messages_for("DELETE FROM parents WHERE id = 7"), 2);
}

#[test]
fn a_table_whose_deletes_cascade_to_itself_reaches_the_topic() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    crate::mysql_busy_copies::create_forest(&database);
    let sender = to_kafka(&database, "mirror", 1, &[]);
    let load = database.start_workload(crate::mysql_busy_copies::change_forest);
    let running = sender.start(&["run", "pipeline.yaml", "--copy-rate", "1500"]);
    database.wait_for_status(&sender, "tree", "state", "current");
    drop(load);
    running.stop();
    once(&sender);
    lake.sync(&Kafka::shared().url(&database.name), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn cascades_reach_the_topic_during_copies_and_kills() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    database.execute(
        "CREATE TABLE a (id INT PRIMARY KEY); INSERT INTO a SELECT seq FROM seq_0_to_1499;
         CREATE TABLE b (id INT PRIMARY KEY, a INT, FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE);
         CREATE TABLE c (id INT PRIMARY KEY, a INT, FOREIGN KEY (a) REFERENCES a (id) ON DELETE SET NULL);
         INSERT INTO b SELECT id, id * 7 % 1500 FROM a; INSERT INTO c SELECT id, id * 13 % 1500 FROM a;",
    );
    let sender = to_kafka(&database, "mirror", 1, &[]);
    let load = database.start_workload(|round| {
        let id = round * 17 % 1500;
        format!(
            "DELETE FROM a WHERE id = {id}; INSERT INTO a VALUES ({id}); INSERT INTO b VALUES (1500 + {round}, {id});
             UPDATE c SET a = {id} WHERE id = {round} % 1500; DO SLEEP(0.02);"
        )
    });
    for _ in 0..3 {
        let running = sender.start(&["run", "pipeline.yaml", "--copy-rate", "700"]);
        let first = sender.status()["checkpoint"].as_i64().unwrap_or(0);
        wait_until("the copies have ended", || {
            let status = sender.status();
            let is_current =
                |tables: &Vec<Value>| tables.len() == 3 && tables.iter().all(|table| table["state"] == "current");
            status["checkpoint"].as_i64() > Some(first + 8) && status["tables"].as_array().is_some_and(is_current)
        });
        drop(running);
    }
    drop(load);
    once(&sender);
    let messages = Kafka::shared().messages(&database.name, 1);
    let truncates = messages
        .iter()
        .filter(|message| serde_json::from_slice::<Value>(message.payload().unwrap()).unwrap()["op"] == "t");
    assert_eq!(truncates.count(), 0);
    lake.sync(&Kafka::shared().url(&database.name), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn a_table_that_waits_to_be_sent_again_keeps_its_rows_in_the_topic() {
    let (database, lake, kafka) = (Database::postgres(), Lake::new(), Kafka::shared());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    let sender = to_kafka(&database, "mirror", 1, &[]);
    let running = sender.start(&["run", "pipeline.yaml"]);
    // The rows that were sent lack each new column's default.
    let load =
        database.start_workload(|round| format!("ALTER TABLE t ADD c{round} INT DEFAULT 1; SELECT pg_sleep(0.5);"));
    wait_until("the table waits", || sender.status()["tables"][0]["state"] == "stale");
    drop(load);
    running.stop();
    assert!(
        String::from_utf8_lossy(kafka.messages(&database.name, 1).last().unwrap().payload().unwrap())
            .contains(r#""op":"c""#)
    );
    once(&sender);
    lake.sync(&kafka.url(&database.name), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn postgres_reaches_the_lake_with_its_arrays_and_unchanged_values() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE notes (id INT PRIMARY KEY, body TEXT, days DATE[], real FLOAT4, at TIMESTAMPTZ);
         INSERT INTO notes SELECT id, (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n),
           '{1969-12-31,NULL}', 'NaN', '12000-01-01' FROM generate_series(1, 2) id;
         CREATE TABLE ends (at TIMESTAMPTZ PRIMARY KEY, wall TIMESTAMP, day DATE);
         INSERT INTO ends SELECT at::timestamptz, at::timestamp, at::date
           FROM unnest(ARRAY['0001-01-01 00:00:00Z', '9999-12-31 23:59:59.999999Z']) at;",
    );
    let sender = to_kafka(&database, "mirror", 1, &[]);
    once(&sender);
    database.execute("UPDATE notes SET real = 0.1 WHERE id = 1; UPDATE notes SET id = 3 WHERE id = 2");
    once(&sender);
    lake.sync(&Kafka::shared().url(&database.name), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn the_messages_are_those_of_flink_cdc() {
    let (first, second) = (Database::mysql(), Database::mysql());
    let headers = [
        "value.format: canal-json",
        "key.format: csv",
        "sink.add-tableId-to-header-enabled: true",
        "sink.custom-header: a:b",
    ];
    let senders = [(&first, to_kafka(&first, "flink", 2, &[])), (&second, to_kafka(&second, "flink", 2, &headers))];
    let [debezium, canal] = senders.map(|(database, sender)| {
        database.execute("CREATE TABLE t (id INT PRIMARY KEY, at DATETIME); INSERT INTO t VALUES (1, NULL)");
        once(&sender);
        database.execute("UPDATE t SET at = '2024-01-02 03:04:05'; DELETE FROM t");
        once(&sender);
        Kafka::shared().messages(&database.name, 2)
    });
    let values = |messages: &[rdkafka::message::OwnedMessage]| {
        Vec::from_iter(
            messages.iter().map(|message| serde_json::from_slice::<Value>(message.payload().unwrap()).unwrap()),
        )
    };
    let (old, new) = (json!({"id": 1, "at": null}), json!({"id": 1, "at": "2024-01-02 03:04:05"}));
    let event = |before: &Value, after: &Value, op| json!({"before": before, "after": after, "op": op, "source": {"db": first.name, "table": "t"}});
    assert_eq!(
        values(&debezium),
        [event(&Value::Null, &old, "c"), event(&old, &new, "u"), event(&new, &Value::Null, "d")]
    );
    let flat = |old: Value, data: &Value, kind| json!({"old": old, "data": [data], "type": kind, "database": second.name, "table": "t", "pkNames": ["id"]});
    assert_eq!(
        values(&canal),
        [flat(Value::Null, &old, "INSERT"), flat(json!([old]), &new, "UPDATE"), flat(Value::Null, &new, "DELETE")]
    );
    assert_eq!(debezium[2].key_view(), Some(Ok(format!(r#"{{"TableId":"{}.t","id":1}}"#, first.name).as_str())));
    assert_eq!(canal[2].key_view(), Some(Ok(format!("{}.t,1", second.name).as_str())));
    let headers = canal[0]
        .headers()
        .unwrap()
        .iter()
        .map(|header| format!("{}={}", header.key, String::from_utf8_lossy(header.value.unwrap())));
    assert_eq!(Vec::from_iter(headers).join(" "), format!("a=b namespace= schemaName={} tableName=t", second.name));
    assert!(debezium.iter().chain(&canal).all(|message| message.partition() == 0));
}

#[test]
fn a_message_that_the_broker_refuses_stops_the_pipeline_before_its_checkpoint() {
    let database = Database::postgres();
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, body TEXT)");
    let servers = format!("properties.bootstrap.servers: {}", Kafka::shared().address());
    let sender = pipeline(
        &database,
        "flink",
        &["type: kafka", &servers, r"sink.tableId-to-topic.mapping: other.t:no;public.\.*:mapped"],
    );
    once(&sender);
    database.execute("INSERT INTO t VALUES (1, 'small'), (2, repeat('x', 2000000)), (3, 'small')");
    let try_run = || sender.run(&["run", "pipeline.yaml", "--once"]);
    try_run().assert_failure(1, "the row of public.t with id = 2", "--topic mapped");
    apply_size_limit("mapped", &try_run().stderr);
    once(&sender);
    assert!(Kafka::shared().messages("mapped", 1).iter().any(|message| message.payload().unwrap().len() > 2_000_000));
}

/// Gives the topic the limit that the `kafka-configs.sh` command in an error's help sets.
fn apply_size_limit(topic: &str, report: &str) {
    let setting = report.split_once("--add-config ").unwrap().1.split_once('`').unwrap().0;
    let (name, value) = setting.split_once('=').unwrap();
    Kafka::shared().configure(topic, name, value);
}

#[test]
fn an_oversized_message_shows_no_hidden_key_and_names_each_limit_in_its_way() {
    let (database, kafka) = (Database::postgres(), Kafka::shared());
    database.execute(
        "CREATE TABLE t (email TEXT PRIMARY KEY, body TEXT);
         INSERT INTO t SELECT n || '@private.example', repeat('x', CASE n WHEN 5 THEN 300000 ELSE 9 END) FROM generate_series(1, 9) n",
    );
    let mut sender = to_kafka(&database, "mirror", 1, &["properties.queue.buffering.max.kbytes: 100"]);
    kafka.configure(&database.name, "max.message.bytes", "100000");
    sender.environment.push(("INLET_HASH_KEY", "5f".repeat(32)));
    let run = ["run", "pipeline.yaml", "--once", "--hash-columns=email"];
    let refusal = |remedy: &str| {
        let outcome = sender.run(&run);
        let report = outcome.stderr.clone();
        assert!(!report.contains("private") && report.contains(" takes 300"), "{report}");
        outcome.assert_failure(1, "the row of public.t with email = ", remedy);
        report
    };
    let report = refusal("queue.buffering.max.kbytes");
    let setting = report.split_once("help: set `").unwrap().1.split_once('`').unwrap().0;
    let yaml = std::fs::read_to_string(sender.folder.path().join("pipeline.yaml")).unwrap();
    sender.write("pipeline.yaml", &yaml.replace("properties.queue.buffering.max.kbytes: 100", setting));
    apply_size_limit(&database.name, &refusal("max.message.bytes"));
    sender.run(&run).assert_success();
}

#[test]
fn a_new_topic_gets_the_tables_from_their_beginning() {
    let database = Database::postgres();
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let sender = to_kafka(&database, "flink", 1, &[]);
    once(&sender);
    let yaml = std::fs::read_to_string(sender.folder.path().join("pipeline.yaml")).unwrap();
    sender.write("pipeline.yaml", &yaml.replace("topic: ", "topic: moved-"));
    // Checkpoints come due before the source has even connected.
    let log = sender.run_for_log(&["run", "pipeline.yaml", "--once", "--checkpoint-interval", "1ms"]);
    assert!(log.recopies_of("t") > 0, "{log}");
    assert_eq!(Kafka::shared().messages(&format!("moved-{}", database.name), 1).len(), 1);
}

#[test]
fn keys_keep_their_partitions_when_the_topic_grows() {
    let (database, lake, kafka) = (Database::postgres(), Lake::new(), Kafka::shared());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t SELECT generate_series(1, 200), 0");
    let sender = to_kafka(&database, "mirror", 2, &["partition.strategy: hash-by-key"]);
    once(&sender);
    kafka.grow_partitions(&database.name, 4);
    database.execute("UPDATE t SET n = 1");
    once(&sender);
    let messages = kafka.messages(&database.name, 4);
    let places = BTreeSet::from_iter(messages.iter().map(|message| (message.key(), message.partition())));
    assert_eq!((messages.len(), places.len()), (400, 200));
    lake.sync(&kafka.url(&database.name), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn keys_go_where_the_clients_own_partitioners_put_them() {
    for partitioner in ["murmur2_random", "consistent", "fnv1a"] {
        let (database, kafka) = (Database::postgres(), Kafka::shared());
        database.execute("CREATE TABLE t (id TEXT PRIMARY KEY); INSERT INTO t SELECT repeat('é', n) || n FROM generate_series(1, 40) n");
        let keys = ["partition.strategy: hash-by-key", &format!("properties.partitioner: {partitioner}")];
        once(&to_kafka(&database, "mirror", 3, &keys));

        let reference = format!("{}-reference", database.name);
        kafka.create(&reference, 3);
        let client: ThreadedProducer<DefaultProducerContext> =
            kafka.config().set("partitioner", partitioner).create().unwrap();
        for message in kafka.messages(&database.name, 3) {
            client.send(BaseRecord::<_, ()>::to(&reference).key(message.key().unwrap())).unwrap();
        }
        Sender(client).flush();
        let [ours, theirs] = [&database.name, &reference].map(|topic| {
            BTreeSet::from_iter(
                kafka.messages(topic, 3).iter().map(|message| (message.key().unwrap().to_vec(), message.partition())),
            )
        });
        assert_eq!((ours.len(), &ours), (40, &theirs), "{partitioner}");
    }
}

#[test]
fn a_table_without_a_key_survives_the_compaction_of_its_topic() {
    let (database, lake, kafka) = (Database::postgres(), Lake::new(), Kafka::shared());
    database.execute(
        "CREATE TABLE t (n INT); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t SELECT generate_series(1, 1000) % 10",
    );
    let sender = to_kafka(&database, "mirror", 3, &["partition.strategy: hash-by-key"]);
    once(&sender);
    database.execute("DELETE FROM t WHERE n = 1; UPDATE t SET n = 3 WHERE n = 2");
    once(&sender);

    let messages = kafka.messages(&database.name, 3);
    assert_eq!(BTreeSet::from_iter(messages.iter().map(Message::partition)).len(), 1);
    lake.sync(&compacted_copy(&database.name, &messages), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

/// Simulates log compaction of one partition: fills a new topic with the last message of each key, in the original
/// order. Returns that topic's URL.
pub fn compacted_copy(topic: &str, messages: &[rdkafka::message::OwnedMessage]) -> String {
    let (kafka, compacted) = (Kafka::shared(), format!("{topic}-compacted"));
    let last = HashMap::<_, _>::from_iter(messages.iter().map(|message| (message.key(), message.offset())));
    kafka.create(&compacted, 1);
    let cleaner = kafka.sender();
    for message in messages.iter().filter(|message| last[&message.key()] == message.offset()) {
        cleaner.send(&compacted, Some(0), message.key(), message.payload());
    }
    cleaner.flush();
    kafka.url(&compacted)
}

#[test]
fn unchanged_values_survive_the_compaction_of_their_topic() {
    for is_compacted_from_the_start in [true, false] {
        let (database, lake, kafka) = (Database::postgres(), Lake::new(), Kafka::shared());
        database.execute(
            "CREATE TABLE t (id INT PRIMARY KEY, n INT, body TEXT);
             INSERT INTO t SELECT id, 0, (SELECT string_agg(md5((id * n)::text), '') FROM generate_series(1, 500) n)
               FROM generate_series(1, 5) id",
        );
        let sender = to_kafka(&database, "mirror", 1, &[]);
        let compact = || kafka.configure(&database.name, "cleanup.policy", "compact");
        let recopies = || sender.run_for_log(&["run", "pipeline.yaml", "--once"]).recopies_of("t");
        if is_compacted_from_the_start {
            compact();
        }
        once(&sender);
        database.execute(
            "UPDATE t SET n = 1; DELETE FROM t WHERE id = 2; UPDATE t SET body = 'short' WHERE id = 3;
             UPDATE t SET id = 6 WHERE id = 4; UPDATE t SET id = 7 WHERE id = 6;",
        );
        assert_eq!(recopies(), 0);
        compact();
        assert_eq!(recopies(), usize::from(!is_compacted_from_the_start));
        lake.sync(&compacted_copy(&database.name, &kafka.messages(&database.name, 1)), &[]);
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
}

#[test]
fn a_crash_repeats_no_row_of_a_table_without_a_key() {
    let (database, lake, kafka) = (Database::postgres(), Lake::new(), Kafka::shared());
    database.execute("CREATE TABLE t (n INT); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)");
    database.execute("CREATE TABLE gone (n INT); ALTER TABLE gone REPLICA IDENTITY FULL; INSERT INTO gone VALUES (1)");
    let sender = to_kafka(&database, "mirror", 1, &[]);
    once(&sender);
    // A dropped table cannot be sent again, and a clean stop must not cause any table to be sent again.
    database.execute("DROP TABLE gone");
    once(&sender);
    once(&sender);
    assert_eq!(kafka.messages(&database.name, 1).len(), 3);

    let running = sender.start(&["run", "pipeline.yaml", "--checkpoint-interval=1h"]);
    // Insert so many rows that the sink sends some of them before the next checkpoint.
    database.execute("INSERT INTO t SELECT generate_series(1, 20000)");
    let end = || kafka.admin().inner().fetch_watermarks(&database.name, 0, KAFKA_TIMEOUT).unwrap().1;
    wait_until("rows are sent", || end() > 3);
    drop(running);
    once(&sender);
    lake.sync(&kafka.url(&database.name), &[]);
    assert_eq!(lake.sql("SELECT count(*) FROM public.t"), "20001");
}

#[test]
fn values_prints_each_event() {
    let database = Database::postgres();
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, v TEXT); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'a')");
    let folder = pipeline(&database, "mirror", &["type: values"]);
    let created = "CreateTableEvent{tableId=public.t, schema=columns={`id` INT NOT NULL,`v` STRING}, primaryKeys=id, options=()}\n";
    let event = |before, after, op| {
        format!("DataChangeEvent{{tableId=public.t, before=[{before}], after=[{after}], op={op}, meta=()}}\n")
    };
    assert_eq!(once(&folder).stdout, [created, &event("", "1, a", "INSERT")].concat());
    database.execute(r"UPDATE t SET v = E'b\n'; DELETE FROM t; TRUNCATE t");
    let changes = [
        created,
        &event("1, a", r"1, b\n", "UPDATE"),
        &event(r"1, b\n", "", "DELETE"),
        "TruncateTableEvent{tableId=public.t}\n",
    ];
    assert_eq!(once(&folder).stdout, changes.concat());
}
