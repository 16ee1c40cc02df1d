//! Replays of dead letters, and MongoDB's documents that are not valid BSON.

use bson::{RawDocumentBuf, doc, rawdoc};
use serde_json::{Value, json};

use crate::support::{Event, Kafka, Lake, MongoDatabase, block_on};

/// Writes a pipeline file whose limit makes each message with a long text a bad one.
fn write_pipeline(lake: &Lake, source: &str) {
    let sink = "sink: {type: paimon, catalog.properties.warehouse: lake}";
    for (file, limit) in [("small.yaml", "1KiB"), ("large.yaml", "1MiB")] {
        lake.write(file, &format!("source: {{{source}}}\n{sink}\npipeline: {{name: p, limit.message-size: {limit}}}"));
    }
}

fn read_with_dead_letters(lake: &Lake, flags: &[&str]) {
    lake.run(&[&["run", "small.yaml", "--once", "--dead-letters"], flags].concat()).assert_success();
}

#[track_caller]
fn assert_replay(lake: &Lake, flags: &[&str], expected: (u64, u64)) {
    let log = lake.run_for_log(&[&["run", "large.yaml", "--once", "--replay-dead-letters"], flags].concat());
    let is_expected = |event: &Event| matches!(event, Event::DeadLettersReplayed { replayed, remaining } if (*replayed, *remaining) == expected);
    assert!(log.has(is_expected), "{log}");
}

fn row(id: i32, n: i32, is_long: bool) -> Value {
    json!({"id": id, "n": n, "text": "x".repeat(if is_long { 2000 } else { 1 })})
}

#[test]
fn a_replay_applies_each_dead_letter_once_and_never_over_a_later_change() {
    let kafka = Kafka::shared();
    kafka.create("replayed", 2);
    let sender = kafka.sender();
    let send = |id: i32, value: Option<String>| {
        let key = json!({"id": id}).to_string();
        sender.send("replayed", Some(id % 2), Some(key.as_bytes()), value.as_deref().map(str::as_bytes));
    };
    // The row 1 has two dead letters. The row 2 is updated later, and the row 3 is deleted later.
    for (id, n, is_long) in [(1, 1, false), (1, 2, true), (1, 3, true), (2, 1, true), (2, 2, false), (3, 1, true)] {
        send(id, Some(row(id, n, is_long).to_string()));
    }
    send(3, None);
    send(4, Some(row(4, 1, true).to_string()));
    send(5, Some("{broken".into()));
    sender.flush();
    // With a hidden column, the dead letters have no content, so it has to come from the topic.
    for flags in [&[][..], &["--exclude-columns", "text"]] {
        let lake = Lake::new();
        write_pipeline(
            &lake,
            &format!("type: kafka, topic: replayed, properties.bootstrap.servers: '{}'", kafka.address()),
        );
        read_with_dead_letters(&lake, flags);
        assert_eq!(lake.sql("SELECT id, n FROM default.replayed ORDER BY id"), "1,1 2,2");
        for expected in [(3, 3), (0, 3)] {
            assert_replay(&lake, flags, expected);
            assert_eq!(lake.sql("SELECT id, n FROM default.replayed ORDER BY id"), "1,3 2,2 4,1");
        }
        let superseded = "SELECT count(*), count(*) FILTER (WHERE error LIKE 'a later message%') FROM dead_letters.p";
        assert_eq!(lake.sql(superseded), "3,2");
    }
}

#[test]
fn once_the_topic_has_lost_them_only_tables_without_a_key_get_their_dead_letters() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    let event = |table, row| json!({"op": "c", "after": row, "source": {"db": "d", "table": table}}).to_string();
    kafka.create("expired-letters", 1);
    let messages = [("keyed", 1, true), ("keyed", 2, false), ("log", 1, true), ("log", 2, false)];
    kafka.send("expired-letters", 0, &messages.map(|(table, n, is_long)| event(table, row(1, n, is_long))));
    write_pipeline(
        &lake,
        &format!("type: kafka, topic: expired-letters, properties.bootstrap.servers: '{}'", kafka.address()),
    );
    let keys = ["--primary-key", "id", "--primary-key", "d.log:"];
    read_with_dead_letters(&lake, &keys);
    kafka.delete_messages("expired-letters", 1);
    assert_replay(&lake, &keys, (1, 1));
    assert_eq!([lake.sql("SELECT n FROM d.keyed"), lake.sql("SELECT n FROM d.log ORDER BY n")], ["2", "1 2"]);
}

#[test]
fn a_replay_of_files_respects_later_files_and_truncates() {
    let lake = Lake::new();
    std::fs::create_dir(lake.folder.path().join("in")).unwrap();
    let event = |op, table, row| json!({"op": op, "after": row, "source": {"db": "d", "table": table}});
    let first = [("t", 1, true), ("t", 2, true), ("u", 1, false), ("u", 2, true)];
    lake.append("in/a.jsonl", first.map(|(table, id, is_long)| event("c", table, row(id, 1, is_long))));
    lake.append("in/b.jsonl", [event("c", "t", row(2, 2, false)), event("t", "u", Value::Null)]);
    write_pipeline(&lake, "type: file, path: in, primary-key: id");
    read_with_dead_letters(&lake, &[]);
    assert_replay(&lake, &[], (1, 2));
    assert_eq!([lake.sql("SELECT id, n FROM d.t ORDER BY id"), lake.sql("SELECT count(*) FROM d.u")], ["1,1 2,2", "0"]);
}

#[test]
fn a_replay_without_dead_letters_changes_nothing() {
    let lake = Lake::new();
    lake.append("in.jsonl", [row(1, 1, false)]);
    lake.sync("in.jsonl", &["--replay-dead-letters"]);
    assert_eq!(lake.status()["tables"].as_array().unwrap().len(), 1);
}

/// Inserts a document that has a string in Latin-1, at the top level or in a nested document.
fn insert_latin1(database: &MongoDatabase, id: i32, is_nested: bool) {
    let document = if is_nested {
        rawdoc! {"_id": id, "a": {"b": "caf?"}}
    } else {
        rawdoc! {"_id": id, "text": "caf?"}
    };
    let mut bytes = document.into_bytes();
    let mark = bytes.iter().rposition(|byte| *byte == b'?').unwrap();
    bytes[mark] = 0xe9;
    let mut command = rawdoc! {"insert": "c"};
    let documents = bson::RawArrayBuf::from_iter([RawDocumentBuf::from_bytes(bytes).unwrap()]);
    command.append(bson::cstr!("documents"), documents);
    let answer = block_on(database.server.client.database(&database.name).run_raw_command(command)).unwrap();
    assert_eq!(answer.get_i32("n").unwrap(), 1, "{answer}");
}

#[test]
fn a_string_that_is_not_utf8_names_its_document_or_makes_it_a_dead_letter() {
    let (database, strict, lenient) = (MongoDatabase::shared(), Lake::new(), Lake::new());
    let (url, ids) = (database.url(), format!("SELECT _id FROM {} ORDER BY _id", database.table("c")));
    database.insert("c", [doc! {"_id": 1}]);
    strict.sync(&url, &[]);
    insert_latin1(&database, 2, false);
    database.insert("c", [doc! {"_id": 3, "new": 1}]);
    strict.try_sync(&url, &[]).assert_failure(1, "the document with the _id 2", "--dead-letters");
    // The copy meets the first bad document, and the change stream meets the second.
    lenient.sync(&url, &["--dead-letters"]);
    insert_latin1(&database, 4, true);
    database.insert("c", [doc! {"_id": 5}]);
    lenient.sync(&url, &["--dead-letters"]);
    assert_eq!(lenient.sql(&ids), "1 3 5");
    let letters = format!("SELECT CAST(key AS VARCHAR) AS id FROM dead_letters.{} ORDER BY id", database.name);
    assert_eq!(lenient.sql(&letters), "2 4");
    for id in [2, 4] {
        database.update("c", doc! {"_id": id}, doc! {"text": "café"});
    }
    lenient.sync(&url, &["--dead-letters"]);
    assert_eq!(lenient.sql(&ids), "1 2 3 4 5");
}
