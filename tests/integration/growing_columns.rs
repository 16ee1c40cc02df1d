//! Fields and wider types that arrive one by one cost little more than if they had all been there from the start.

use std::path::Path;

use bson::Document;
use serde_json::{Value, json};

use crate::support::{Event, Kafka, Lake, Log, MongoDatabase};

/// The number of files in the folder and in all folders within it, and their bytes.
fn files_and_bytes(folder: &Path) -> (usize, u64) {
    let of_entry = |entry: std::fs::DirEntry| match entry.metadata().unwrap() {
        metadata if metadata.is_dir() => files_and_bytes(&entry.path()),
        metadata => (1, metadata.len()),
    };
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| of_entry(entry.unwrap()));
    entries.fold((0, 0), |(files, bytes), more| (files + more.0, bytes + more.1))
}

fn rewrites(log: &Log) -> usize {
    log.events().filter(|event| matches!(event, Event::RewriteStarted { .. })).count()
}

fn with_new_field(id: i64) -> Value {
    json!({"_id": id, format!("f{id}"): id})
}

/// A row with 40 fields of integers.
fn with_integers(id: i64) -> Value {
    Value::Object((0..40).map(|nth| (format!("f{nth}"), json!(id))).chain([("_id".into(), json!(id))]).collect())
}

/// Rows that each widen one field of [`with_integers`]: every field to a DOUBLE, and then every second one to text.
fn widening_rows() -> impl Iterator<Item = Value> {
    let doubles = (0..40).map(|nth| json!({"_id": 1000 + nth, format!("f{nth}"): 0.5}));
    doubles.chain((0..40).step_by(2).map(|nth| json!({"_id": 2000 + nth, format!("f{nth}"): "text"})))
}

fn documents(rows: impl Iterator<Item = Value>) -> Vec<Document> {
    let field = |(name, value): (&String, &Value)| match value {
        Value::String(text) => (name.clone(), text.as_str().into()),
        _ => (name.clone(), value.as_i64().map_or_else(|| value.as_f64().unwrap().into(), bson::Bson::Int64)),
    };
    rows.map(|row| row.as_object().unwrap().iter().map(field).collect()).collect()
}

fn messages(rows: impl Iterator<Item = Value>) -> Vec<String> {
    rows.map(|row| row.to_string()).collect()
}

fn assert_widened(lake: &Lake, table: &str) {
    assert_eq!(lake.sql(&format!("SELECT count(*), sum(f1), sum(f39) FROM {table}")), "160,4950.5,4950.5");
    let query = format!("SELECT f38 FROM {table} WHERE _id IN (7, 1038, 2038) ORDER BY _id");
    assert_eq!(lake.sql(&query), "7 0.5 text");
}

const ONE_CHECKPOINT: [&str; 2] = ["--checkpoint-interval", "10min"];

#[test]
fn new_fields_of_documents_cost_few_files() {
    let (database, lake, fresh) = (MongoDatabase::shared(), Lake::new(), Lake::new());
    let table = database.table("t");
    database.insert("t", documents((0..1).map(with_new_field)));
    lake.sync(&database.url(), &ONE_CHECKPOINT);
    let (files_before, _) = files_and_bytes(&lake.table_folder(&table));
    database.insert("t", documents((1..500).map(with_new_field)));
    assert!(!lake.sync(&database.url(), &ONE_CHECKPOINT).repeated_work());
    fresh.sync(&database.url(), &ONE_CHECKPOINT);

    let [(files, bytes), (_, fresh_bytes)] = [&lake, &fresh].map(|lake| files_and_bytes(&lake.table_folder(&table)));
    println!("{files} files, {files_before} of them from before; {bytes} bytes, and {fresh_bytes} in a fresh copy");
    assert!(files - files_before <= 20 && bytes <= 10 * fresh_bytes);
    lake.verify(&database.url(), &[]).assert_success();
}

#[test]
fn widened_fields_of_documents_cost_two_rewrites() {
    for background_size in ["4MiB", "1"] {
        let (database, lake) = (MongoDatabase::shared(), Lake::new());
        let option = format!("--set=inlet.background-rewrite-size={background_size}");
        let flags = [ONE_CHECKPOINT[0], ONE_CHECKPOINT[1], &option];
        database.insert("t", documents((0..100).map(with_integers)));
        lake.sync(&database.url(), &flags);
        database.insert("t", documents(widening_rows()));
        let log = lake.sync(&database.url(), &flags);
        assert_eq!((rewrites(&log), log.repeated_work()), (2, false));
        assert_widened(&lake, &database.table("t"));
        lake.verify(&database.url(), &[]).assert_success();
    }
}

#[test]
fn new_fields_of_messages_cost_few_files() {
    let (kafka, lake, fresh) = (Kafka::shared(), Lake::new(), Lake::new());
    kafka.create("new_fields", 1);
    kafka.send("new_fields", 0, &messages((0..500).map(with_new_field)));
    lake.sync(&kafka.url("new_fields"), &ONE_CHECKPOINT);
    // This topic has the same rows, but its first message has all fields.
    let all_fields = Value::Object((0..500).map(|id| (format!("f{id}"), json!(id))).collect());
    kafka.create("all_fields", 1);
    kafka.send("all_fields", 0, &messages([all_fields].into_iter().chain((0..500).map(with_new_field))));
    fresh.sync(&kafka.url("all_fields"), &ONE_CHECKPOINT);

    let (files, bytes) = files_and_bytes(&lake.table_folder("default.new_fields"));
    let (_, fresh_bytes) = files_and_bytes(&fresh.table_folder("default.all_fields"));
    println!("{files} files; {bytes} bytes, and {fresh_bytes} if the fields come at once");
    assert!(files <= 20 && bytes <= 10 * fresh_bytes);
    assert_eq!(lake.sql("SELECT count(*), sum(f1), sum(f250), sum(f499) FROM default.new_fields"), "500,1,250,499");
}

#[test]
fn widened_fields_of_messages_cost_two_rewrites() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    let (url, flags) = (kafka.url("widened"), [ONE_CHECKPOINT[0], ONE_CHECKPOINT[1], "--primary-key", "_id"]);
    kafka.create("widened", 1);
    kafka.send("widened", 0, &messages((0..100).map(with_integers)));
    lake.sync(&url, &flags);
    kafka.send("widened", 0, &messages(widening_rows()));
    assert_eq!(rewrites(&lake.sync(&url, &flags)), 2);
    assert_widened(&lake, "default.widened");
}
