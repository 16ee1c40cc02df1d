//! The implementations of `Subject`: how each source performs the steps of the conformance scenario.

use std::io::Write as _;

use bson::{Document, doc};
use reqwest::Method;
use serde_json::json;
use tempfile::TempDir;

use super::{Row, Subject, Write};
use crate::support::{Database, Kafka, MongoDatabase, Pulsar, block_on, wait_until};

const DISCOVERY: &str = "scan.topic-partition-discovery.interval=200ms";
const PARTITIONS: i32 = 3;

impl Subject for Database {
    fn port(&self) -> Option<u16> {
        Some(self.server.port)
    }

    fn url(&self, port: u16) -> String {
        self.url().replace(&format!(":{}/", self.server.port), &format!(":{port}/"))
    }

    fn lake_database(&self) -> &str {
        self.lake_name()
    }

    fn create_table(&self, table: &str) {
        self.execute(&format!("CREATE TABLE {table} (id BIGINT PRIMARY KEY, n BIGINT)"));
    }

    fn add_column(&self, table: &str) {
        self.execute(&format!("ALTER TABLE {table} ADD COLUMN extra BIGINT"));
    }

    fn write(&self, table: &str, writes: &[Write]) {
        let on_conflict = if self.is_postgres() { "ON CONFLICT (id) DO UPDATE SET" } else { "ON DUPLICATE KEY UPDATE" };
        let statements = writes.iter().map(|write| match write {
            Write::Put(Row { id, n, extra: None }) => {
                format!("INSERT INTO {table} VALUES ({id}, {n}) {on_conflict} n = {n};")
            }
            Write::Put(Row { id, n, extra: Some(extra) }) => {
                format!("INSERT INTO {table} VALUES ({id}, {n}, {extra}) {on_conflict} n = {n}, extra = {extra};")
            }
            Write::Delete(id) => format!("DELETE FROM {table} WHERE id = {id};"),
        });
        self.execute(&format!("BEGIN; {} COMMIT;", String::from_iter(statements)));
    }

    fn restart(&self, between: &str) {
        self.server.process.restart(between);
        self.server.await_ready();
    }

    fn set_password(&self, password: &str) -> bool {
        let words = if self.is_postgres() { "PASSWORD" } else { "IDENTIFIED BY" };
        self.server.execute(&format!("ALTER USER {} {words} '{password}'", self.name));
        true
    }

    fn forget(&self) {
        if self.is_postgres() {
            let slots = "FROM pg_replication_slots WHERE database = current_database()";
            wait_until("the slot is free", || self.execute_as_admin(&format!("SELECT active {slots}")) == "f");
            self.execute_as_admin(&format!("SELECT pg_drop_replication_slot(slot_name) {slots}"));
            return;
        }
        // The server does not purge a binlog file while it is still sending that file, even to a reader that has
        // exited.
        wait_until("the old log is gone", || {
            let files = self.execute("FLUSH BINARY LOGS; SHOW BINARY LOGS");
            let newest = files.lines().last().unwrap().split('\t').next().unwrap();
            !self.execute(&format!("PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS")).contains(".000001")
        });
    }
}

impl Subject for MongoDatabase {
    fn port(&self) -> Option<u16> {
        Some(self.server.port)
    }

    fn url(&self, port: u16) -> String {
        self.url().replace(&format!("localhost:{}/", self.server.port), &format!("127.0.0.1:{port}/"))
            + "?directConnection=true"
    }

    fn lake_database(&self) -> &str {
        &self.name
    }

    fn create_table(&self, table: &str) {
        self.run(doc! {"create": table});
    }

    fn write(&self, table: &str, writes: &[Write]) {
        for run in writes.chunk_by(|one, next| matches!((one, next), (Write::Put(_), Write::Put(_)))) {
            let update = |write: &Write| {
                let Write::Put(Row { id, n, extra }) = write else { panic!("a delete is a run of its own") };
                let fields = Document::from_iter(
                    [("n".into(), n.into())].into_iter().chain(extra.map(|value| ("extra".into(), value.into()))),
                );
                doc! {"q": {"_id": id}, "u": {"$set": fields}, "upsert": true}
            };
            match run {
                [Write::Delete(id)] => self.delete(table, doc! {"_id": id}),
                puts => drop(self.run(doc! {"update": table, "updates": Vec::from_iter(puts.iter().map(update))})),
            }
        }
    }

    fn restart(&self, between: &str) {
        self.server.process.restart(between);
        let hello = || block_on(self.server.client.database("admin").run_command(doc! {"hello": 1}));
        wait_until("MongoDB has a primary", || hello().is_ok_and(|reply| reply.get_bool("isWritablePrimary").unwrap()));
    }

    fn set_password(&self, password: &str) -> bool {
        self.run(doc! {"updateUser": &self.name, "pwd": password, "mechanisms": ["SCRAM-SHA-1"]});
        true
    }

    fn forget(&self) {
        let now = self.run(doc! {"ping": 1}).get_timestamp("operationTime").unwrap();
        self.server.run("admin", doc! {"replSetResizeOplog": 1, "minRetentionHours": 0});
        wait_until("the oplog has moved on", || {
            self.server.run("elsewhere", doc! {"insert": "filler", "documents": [{"text": "x".repeat(200_000)}]});
            let oldest = self.server.run("local", doc! {"find": "oplog.rs", "limit": 1, "projection": {"ts": 1}});
            oldest.get_document("cursor").unwrap().get_array("firstBatch").unwrap()[0]
                .as_document()
                .unwrap()
                .get_timestamp("ts")
                .unwrap()
                > now
        });
    }
}

/// Returns the key and the value of the Debezium message for a write.
fn message(table: &str, write: &Write) -> (String, String) {
    let (id, mut event) = match write {
        Write::Put(Row { id, n, extra: None }) => (id, json!({"op": "c", "after": {"id": id, "n": n}})),
        Write::Put(Row { id, n, extra }) => {
            (id, json!({"op": "u", "before": null, "after": {"id": id, "n": n, "extra": extra}}))
        }
        Write::Delete(id) => (id, json!({"op": "d", "before": {"id": id}})),
    };
    event["source"] = json!({"db": "shop", "table": table});
    (json!({"id": id}).to_string(), event.to_string())
}

impl Subject for &Kafka {
    fn port(&self) -> Option<u16> {
        Some(self.port)
    }

    fn url(&self, port: u16) -> String {
        format!("kafka://127.0.0.1:{port}/story.*?{DISCOVERY}")
    }

    fn lake_database(&self) -> &str {
        "shop"
    }

    fn create_table(&self, table: &str) {
        self.create(&format!("story.{table}"), PARTITIONS);
    }

    fn write(&self, table: &str, writes: &[Write]) {
        let sender = self.sender();
        for (key, value) in writes.iter().map(|write| message(table, write)) {
            sender.send(&format!("story.{table}"), None, Some(key.as_bytes()), Some(value.as_bytes()));
        }
        sender.flush();
    }

    fn restart(&self, between: &str) {
        self.process.restart(between);
        self.await_partition("story.items", 0);
    }

    fn forget(&self) {
        self.delete_messages("story.items", PARTITIONS);
    }

    fn loss(&self) -> Option<[&str; 2]> {
        Some(["retention has removed", "scan.lost-position"])
    }
}

impl Subject for &Pulsar {
    fn port(&self) -> Option<u16> {
        Some(self.port)
    }

    fn url(&self, port: u16) -> String {
        format!("pulsar://token:{}@127.0.0.1:{port}/story.*?subscription=story&{DISCOVERY}", self.token)
    }

    fn lake_database(&self) -> &str {
        "shop"
    }

    fn create_table(&self, table: &str) {
        self.create(&format!("story.{table}"), PARTITIONS as u32);
    }

    fn write(&self, table: &str, writes: &[Write]) {
        let of_partition = |write: &Write| {
            let (Write::Put(Row { id, .. }) | Write::Delete(id)) = write;
            *id as i32 % PARTITIONS
        };
        for partition in 0..PARTITIONS {
            let messages =
                writes.iter().filter(|write| of_partition(write) == partition).map(|write| message(table, write));
            self.send(&format!("story.{table}-partition-{partition}"), messages.map(|(key, value)| (Some(key), value)));
        }
    }

    fn restart(&self, between: &str) {
        self.process.restart(between);
        self.await_ready();
    }

    /// Deletes the subscription, has the broker discard the topic's messages, and then sends new messages.
    fn forget(&self) {
        self.admin(Method::DELETE, "story.items/subscription/story?force=true", "");
        self.admin(Method::PUT, "story.items/unload", "");
        self.admin(Method::DELETE, "story.items/truncate", "");
        self.write("items", &[0, 1, 2].map(Write::Delete));
    }

    fn loss(&self) -> Option<[&str; 2]> {
        Some(["the broker no longer has that message", "scan.lost-position"])
    }
}

impl Subject for TempDir {
    fn port(&self) -> Option<u16> {
        None
    }

    fn url(&self, _: u16) -> String {
        self.path().display().to_string()
    }

    fn lake_database(&self) -> &str {
        "shop"
    }

    fn create_table(&self, table: &str) {
        std::fs::write(self.path().join(format!("{table}.jsonl")), "").unwrap();
    }

    fn write(&self, table: &str, writes: &[Write]) {
        let mut file = std::fs::File::options().append(true).open(self.path().join(format!("{table}.jsonl"))).unwrap();
        file.write_all(String::from_iter(writes.iter().map(|write| message(table, write).1 + "\n")).as_bytes())
            .unwrap();
    }

    fn forget(&self) {
        self.create_table("items");
    }

    fn loss(&self) -> Option<[&str; 2]> {
        Some(["was replaced or cut short", "only append"])
    }

    fn flags(&self) -> &[&str] {
        &["--primary-key", "id"]
    }
}
