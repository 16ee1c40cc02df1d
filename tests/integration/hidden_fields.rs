//! Hidden columns of documents and messages: nested fields, dead letters, message keys, and what MongoDB sends.

use std::path::Path;

use bson::{Document, doc};
use hmac::{Hmac, KeyInit, Mac};
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};
use serde_json::{Value, json};

use crate::support::{Kafka, Lake, MongoDatabase, Outcome, Pulsar, Recorder, assert_no_secrets, block_on};

/// Every value that must be hidden contains this text.
pub const SECRET: &str = "s3cr3t";
const HASH_KEY: &str = "pepper";

fn lake_with_key() -> Lake {
    let mut lake = Lake::new();
    lake.environment.push(("INLET_HASH_KEY", HASH_KEY.into()));
    lake
}

fn hash(text: &str) -> String {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(HASH_KEY.as_bytes()).unwrap().chain_update(text);
    String::from_iter(mac.finalize().into_bytes().iter().map(|byte| format!("{byte:02x}")))
}

/// Searches the log, and every byte and decoded Parquet value of the warehouse.
#[track_caller]
fn assert_no_secret(lake: &Lake, log: &impl std::fmt::Display) {
    assert!(!log.to_string().contains(SECRET), "{log}");
    assert_no_secrets(&lake.warehouse, &[SECRET]);
}

/// Returns the values of one column, sorted by the table's first column.
#[track_caller]
fn texts(lake: &Lake, table: &str, column: &str) -> Vec<Value> {
    let query = format!("SELECT {column} AS it FROM {table} ORDER BY {}", lake.columns(table)[0].0);
    let rows = lake.try_sql(&query, "jsonl").assert_success().stdout;
    rows.lines().map(|row| serde_json::from_str::<Value>(row).unwrap()["it"].take()).collect()
}

#[test]
fn a_hidden_name_is_hidden_at_any_depth_and_the_rest_keeps_its_spelling() {
    let lake = lake_with_key();
    let hashed = format!(r#"{{"ssn": "{}", "in": {{"ssn":null}}}}"#, hash("s3cr3t\n"));
    let deep = |inside: &str| format!("{}{inside}{}", "[".repeat(5000), "]".repeat(5000));
    let cases = [
        (r#"{"password": "s3cr3t", "a": 1.50}"#, r#"{"a": 1.50}"#),
        (r#"{"a": "}\"", "PassWord": {"x": ["s3cr3t,"]} }"#, r#"{"a": "}\"" }"#),
        (r#"[{"password":"s3cr3t","api_token":"s3cr3t"},{"b":"password"}]"#, r#"[{},{"b":"password"}]"#),
        (r#"{"p\u0061ssword":"s3cr3t","é":2}"#, r#"{"é":2}"#),
        (r#"{"ssn": "s3cr3t\n", "in": {"ssn":null}}"#, &hashed),
        (r#"{"card":[{"number":"s3cr3t"}],"number":7}"#, r#"{"card":[{}],"number":7}"#),
        (r#"{"json":"{\"password\":\"s3cr3t\",\"a\":1}"}"#, r#"{"json":"{\"a\":1}"}"#),
        (r#""{\"a\":1,\"password\":\"s3cr3t""#, r#"{"a":1"#),
        (r#"{"csrf_token":"shown"}"#, r#"{"csrf_token":"shown"}"#),
        (&deep(r#"{"password":"s3cr3t"}"#), &deep("{}")),
    ];
    let lines = cases.iter().enumerate().map(|(id, (json, _))| format!("{{\"id\": {id}, \"profile\": {json}}}\n"));
    lake.write("users.jsonl", &String::from_iter(lines));
    let hiding = ["--exclude-columns=password,*_token,default.users.profile.card.number", "--hash-columns=users.ssn"];
    let flags = ["--primary-key=id", "--reveal-columns=csrf_token"];
    let mut log = lake.sync("users.jsonl", &[&hiding[..], &flags].concat());
    assert_eq!(texts(&lake, "default.users", "profile"), cases.map(|(_, expected)| json!(expected)));

    // The rules stay in force when a run leaves them out, and a column gets the hash that a nested field does.
    let profile = json!({"card": {"number": SECRET}, "password": SECRET});
    lake.append("users.jsonl", [json!({"id": 99, "profile": profile, "ssn": "s3cr3t\n"})]);
    log.append(lake.sync("users.jsonl", &flags));
    assert_eq!(texts(&lake, "default.users", "profile")[10], r#"{"card":{}}"#);
    assert_eq!(texts(&lake, "default.users", "ssn")[10], hash("s3cr3t\n"));
    assert_no_secret(&lake, &log);
}

#[test]
fn a_hashed_column_takes_values_of_any_kind() {
    let lake = lake_with_key();
    let values = [json!(7), json!(7.5), json!(true), json!("7")];
    for (id, phone) in values.iter().enumerate() {
        lake.append("users.jsonl", [json!({"id": id, "phone": phone})]);
        lake.sync("users.jsonl", &["--hash-columns=phone", "--primary-key=id"]);
    }
    assert_eq!(texts(&lake, "default.users", "phone"), ["7", "7.5", "true", "7"].map(hash));
}

#[test]
fn a_path_that_matches_no_field_is_refused() {
    let lake = Lake::new();
    lake.append("users.jsonl", [json!({"id": 1, "profile": {"ssn": SECRET}})]);
    for glob in ["users.profile.snn", "profile.ssn"] {
        lake.try_sync("users.jsonl", &["--exclude-columns", glob]).assert_failure(2, "matches none", "");
    }
    let log = lake.sync("users.jsonl", &["--exclude-columns=users.profile.ssn"]);
    assert_eq!(lake.sql("SELECT id, profile FROM default.users"), "1,{}");
    assert_no_secret(&lake, &log);
}

#[test]
fn a_path_survives_a_rename_and_no_statement_or_old_value_leaks_a_secret() {
    let lake = Lake::new();
    let canal = |kind: &str, member: &str, value: Value| json!({"type": kind, "database": "shop", "table": "users", "pkNames": ["id"], "isDdl": kind == "ALTER", member: value});
    let nested = json!({"ssn": SECRET}).to_string();
    let messages = [
        canal("INSERT", "data", json!([{"id": 1, "profile": nested}])),
        canal("ALTER", "sql", json!("ALTER TABLE users RENAME COLUMN profile TO details")),
        canal("INSERT", "data", json!([{"id": 2, "details": nested}])),
        canal("ALTER", "sql", json!("ALTER TABLE users MODIFY details VARCHAR(90) DEFAULT 's3cr3t'")),
    ];
    lake.append("canal.jsonl", messages);
    let mut log = lake.sync("canal.jsonl", &["--exclude-columns=users.profile.ssn"]);
    assert_eq!(lake.sql("SELECT details FROM shop.users"), "{} {}");

    let dms = |operation: &str, data: Value| {
        let metadata = json!({"record-type": "data", "operation": operation, "schema-name": "crm", "table-name": "t"});
        json!({"metadata": metadata, "data": data})
    };
    let update = dms("update", json!({"id": 1, "n": 2, "BI_password": SECRET}));
    lake.append("dms.jsonl", [dms("insert", json!({"id": 1, "n": 1, "password": SECRET})), update]);
    log.append(lake.sync("dms.jsonl", &["--exclude-columns=password", "--primary-key=id"]));
    assert_eq!(lake.sql("SELECT * FROM crm.t"), "1,2");
    assert_no_secret(&lake, &log);
}

const GOOD_MESSAGE: &str = r#"{"id": 1, "name": "ann", "password": "s3cr3t"}"#;
const BAD_MESSAGES: [&str; 3] = [r#"{"password": "s3cr3t"}"#, r#"{"id": 2, "password": s3cr3t}"#, r#""s3cr3t""#];

/// The source has [`GOOD_MESSAGE`] and [`BAD_MESSAGES`] in `topic`.
fn assert_dead_letters_tell_nothing(source: &str, topic: &str) {
    let lake = lake_with_key();
    let flags = ["--primary-key=id", "--name=p", "--dead-letters"];
    let stopped = lake.try_sync(source, &["--primary-key=id", "--name=p", "--exclude-columns=password"]);
    assert_eq!(stopped.code, Some(1), "{}", stopped.stderr);
    assert_no_secret(&lake, &stopped.stderr);

    let transformed = lake_with_key();
    let print = [&["sync", source, &transformed.warehouse, "--print-pipeline"], &flags[..]].concat();
    let file = transformed.run(&print).assert_success().stdout;
    let rule = format!("transform:\n  - source-table: default.{topic}\n    projection: id, name\n");
    transformed.write("pipeline.yaml", &(file + &rule));
    let mut run = transformed.command(&["run", "pipeline.yaml", "--once"]);
    if source.starts_with("pulsar") {
        run.env("PULSAR_TOKEN", &Pulsar::shared().token);
    }
    let logs = [
        lake.sync(source, &[&flags[..], &["--exclude-columns=password"]].concat()).to_string(),
        Outcome::from_command(&mut run, "").assert_success().stderr,
    ];
    for (lake, log) in [lake, transformed].iter().zip(logs) {
        assert_eq!(lake.sql(&format!("SELECT * FROM default.{topic}")), "1,ann");
        let counts = r#"SELECT count("offset"), count(error), count(key), count(value) FROM dead_letters.p"#;
        assert_eq!(lake.sql(counts), "3,3,0,0");
        assert_no_secret(lake, &log);
    }
}

#[test]
fn dead_letters_of_a_file_keep_no_hidden_value() {
    let folder = Lake::new();
    folder.write("letters.jsonl", &format!("{GOOD_MESSAGE}\n{}\n", BAD_MESSAGES.join("\n")));
    assert_dead_letters_tell_nothing(folder.folder.path().join("letters.jsonl").to_str().unwrap(), "letters");
}

#[test]
fn dead_letters_of_kafka_keep_no_hidden_value() {
    let kafka = Kafka::shared();
    kafka.create("hidden_letters", 1);
    let sender = kafka.sender();
    for message in [GOOD_MESSAGE].iter().chain(&BAD_MESSAGES) {
        sender.send("hidden_letters", None, Some(SECRET.as_bytes()), Some(message.as_bytes()));
    }
    sender.flush();
    assert_dead_letters_tell_nothing(&kafka.url("hidden_letters"), "hidden_letters");
}

#[test]
fn dead_letters_of_pulsar_keep_no_hidden_value() {
    let messages =
        [GOOD_MESSAGE].into_iter().chain(BAD_MESSAGES).map(|value| (Some(SECRET.to_owned()), value.to_owned()));
    Pulsar::shared().send("hidden_letters", messages);
    assert_dead_letters_tell_nothing(&Pulsar::shared().url("hidden_letters"), "hidden_letters");
}

#[test]
fn a_message_key_that_holds_a_hidden_value_is_not_stored_as_it_is() {
    let (kafka, lake) = (Kafka::shared(), lake_with_key());
    let topic = NewTopic::new("by_email", 1, TopicReplication::Fixed(1)).set("cleanup.policy", "compact");
    block_on(kafka.admin().create_topics([&topic], &AdminOptions::new())).unwrap().remove(0).unwrap();
    kafka.await_partition("by_email", 0);
    let sender = kafka.sender();
    for (email, n) in [("s3cr3t@a", Some(1)), ("s3cr3t@b", Some(2)), ("s3cr3t@a", None)] {
        let row = n.map(|n| json!({"email": email, "n": n}).to_string());
        sender.send("by_email", None, Some(format!("user:{email}").as_bytes()), row.as_deref().map(str::as_bytes));
    }
    sender.flush();
    let url = kafka.url("by_email");
    lake.try_sync(&url, &["--exclude-columns=email"]).assert_failure(
        1,
        "holds a value",
        "--hash-columns 'default.by_email._key'",
    );
    let log = lake.sync(&url, &["--exclude-columns=email", "--hash-columns=default.by_email._key"]);
    assert_eq!(lake.sql("SELECT _key, n FROM default.by_email"), format!("{},2", hash("user:s3cr3t@b")));
    assert_no_secret(&lake, &log);
}

/// Starts a recording proxy in front of the database. Returns the proxy, and a URL that connects through it.
pub fn recorded(database: &MongoDatabase) -> (Recorder, String) {
    let recorder = Recorder::in_front_of(database.server.port);
    let url =
        database.url().replace(&format!("localhost:{}", database.server.port), &format!("127.0.0.1:{}", recorder.port));
    (recorder, url + "?directConnection=true")
}

#[test]
fn mongodb_never_sends_an_excluded_field() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    let (recorder, url) = recorded(&database);
    let user = |id: i32| doc! {"_id": id, "name": "visible", "Password": SECRET, "api_token": SECRET, "größe": SECRET, "": 1, "a.b": 2};
    for collection in ["users", "imaged"] {
        database.insert(collection, [user(1), user(2)]);
    }
    database.run(doc! {"collMod": "imaged", "changeStreamPreAndPostImages": {"enabled": true}});
    database.insert("hints", [doc! {"_id": 1, "größe": 7}]);
    let flags = ["--exclude-columns=password,*_token,users.größe,imaged.größe"];
    let running = lake.start_sync(&url, &flags);
    lake.wait_for(&format!("SELECT count(*) FROM {}", database.table("users")), "2");
    for collection in ["users", "imaged"] {
        database.insert(collection, [user(3)]);
        database.update(collection, doc! {"_id": 1}, doc! {"$set": {"name": "new", "later_token": SECRET}});
        database.update(collection, doc! {"_id": 2}, user(2));
    }
    database.insert("backup", [user(4)]);
    lake.wait_for(&format!("SELECT count(*) FROM {}", database.table("backup")), "1");
    database.insert("backup", [user(5)]);
    lake.wait_for(&format!("SELECT count(*) FROM {}", database.table("backup")), "2");
    let mut log = running.stop();

    let rename = doc! {"renameCollection": database.table("users"), "to": database.table("people")};
    database.server.run("admin", rename);
    database.insert("hints", [doc! {"_id": 2, "größe": 8}]);
    log.append(lake.sync(&url, &flags));
    for table in ["people", "imaged"].map(|name| database.table(name)) {
        assert_eq!(lake.sql(&format!("SELECT * FROM {table} ORDER BY 1")), "1,new,1,2 2,visible,1,2 3,visible,1,2");
    }
    assert_eq!(lake.sql(&format!("SELECT * FROM {} ORDER BY 1", database.table("hints"))), "1,7 2,8");
    lake.verify(&url, &[]).assert_success();
    assert!(recorder.has_seen("visible") && !recorder.has_seen(SECRET));
    assert_no_secret(&lake, &log);
}

#[test]
fn mongodbs_nested_fields_are_hidden_also_in_whole_documents() {
    let database = MongoDatabase::shared();
    let user = |id: i32| doc! {"_id": id, "email": SECRET, "profile": {"ssn": SECRET, "logins": [{"password": SECRET, "n": 1}]}};
    let table = database.table("users");
    let flags = ["--exclude-columns=password,users.profile.ssn", "--hash-columns=email"];
    let (columns, whole) = (lake_with_key(), lake_with_key());
    let runs = [(&columns, database.url()), (&whole, format!("{}?documents=whole", database.url()))];
    for id in [1, 2] {
        database.insert("users", [user(id)]);
        for (lake, url) in &runs {
            assert_no_secret(lake, &lake.sync(url, &flags));
            lake.verify(url, &[]).assert_success();
        }
    }
    let (email, profile) = (hash(SECRET), r#"{"logins":[{"n":1}]}"#);
    assert_eq!(texts(&columns, &table, "profile"), [profile; 2]);
    assert_eq!(texts(&columns, &table, "email"), [email.as_str(); 2]);
    let documents = [1, 2].map(|id| format!(r#"{{"_id":{id},"email":"{email}","profile":{profile}}}"#));
    assert_eq!(texts(&whole, &table, "document"), documents);

    // A new rule also applies to the existing rows.
    columns.sync(&database.url(), &[flags[0], "--hash-columns=email,users.n", "--on-edit=recopy"]);
    let profile = format!(r#"{{"logins":[{{"n":"{}"}}]}}"#, hash("1"));
    assert_eq!(texts(&columns, &table, "profile"), [profile.as_str(); 2]);
}

#[test]
fn a_hashed_id_is_in_no_checkpoint_and_each_event_counts_once() {
    let (database, lake) = (MongoDatabase::shared(), lake_with_key());
    let account = |n: i32| -> Document {
        doc! {"_id": {"email": format!("{SECRET}{n}")}, "n": n}
    };
    database.insert("accounts", [account(1)]);
    let remedy = format!("--hash-columns={}._id", database.table("accounts"));
    let refused = lake_with_key().try_sync(&database.url(), &["--exclude-columns=email"]);
    refused.assert_failure(1, "holds a value that is hidden", "--hash-columns");

    let flags = ["--exclude-columns=email", &remedy];
    let mut log = lake.sync(&database.url(), &flags);
    for first in [2, 4] {
        database.insert("accounts", [account(first), account(first + 1)]);
        log.append(lake.sync(&database.url(), &flags));
        log.append(lake.sync(&database.url(), &flags));
    }
    assert_eq!(lake.sql(&format!("SELECT n FROM {} ORDER BY n", database.table("accounts"))), "1 2 3 4 5");
    assert_eq!(lake.status()["changes"], 4);
    lake.verify(&database.url(), &[]).assert_success();
    assert_no_secret(&lake, &log);
    // A resume token contains the id in hexadecimal, which the search above would miss.
    let records = Path::new(&lake.warehouse).join("_inlet").join(&database.name).read_dir().unwrap();
    let records = String::from_iter(records.filter_map(|entry| std::fs::read_to_string(entry.unwrap().path()).ok()));
    let records = records.replace(char::is_whitespace, "");
    assert!(records.contains(r#""token":null"#) && !records.contains(r#""token":""#), "{records}");
}
