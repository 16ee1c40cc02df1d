//! `ALTER TABLE` statements among messages whose rows are spread over partitions.

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};

use crate::support::{Kafka, Lake};

const ALTER: &str = "ALTER TABLE t RENAME COLUMN name TO title, DROP gone, ADD qty INT NOT NULL DEFAULT 3";

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Canal,
    Maxwell,
    Debezium,
}

/// A topic of three partitions for rows. Debezium has a second topic for its statements.
struct Stream {
    tool: Tool,
    name: String,
    start: i64,
    lake: Lake,
}

impl Stream {
    fn new(tool: Tool, name: &str) -> Self {
        let name = format!("ddl-{name}-{}", tool as u8);
        Kafka::shared().create(&format!("{name}.rows"), 3);
        if tool == Tool::Debezium {
            Kafka::shared().create(&name, 1);
        }
        let start = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64 - 600_000;
        Self { tool, name, start, lake: Lake::new() }
    }

    fn send(&self, topic: &str, partition: i32, millis: i64, message: &Value) {
        let (sender, json) = (Kafka::shared().sender(), message.to_string());
        let record = BaseRecord::<(), _>::to(topic).partition(partition).payload(&json).timestamp(self.start + millis);
        sender.0.send(record).unwrap();
        sender.flush();
    }

    fn insert(&self, partition: i32, millis: i64, row: Value) {
        let message = match self.tool {
            Tool::Canal => {
                let (mut types, mut texts) = (json!({}), json!({}));
                for (name, value) in row.as_object().unwrap() {
                    types[name] = json!(if value.is_number() { "int" } else { "text" });
                    texts[name] = json!(value.as_str().map_or(value.to_string(), String::from));
                }
                json!({"type": "INSERT", "database": "shop", "table": "t", "mysqlType": types, "data": [texts]})
            }
            Tool::Maxwell => json!({"type": "insert", "database": "shop", "table": "t", "data": row}),
            Tool::Debezium => json!({"op": "c", "after": row, "source": self.debezium_source()}),
        };
        self.send(&format!("{}.rows", self.name), partition, millis, &message);
    }

    fn debezium_source(&self) -> Value {
        json!({"connector": "mysql", "name": self.name, "db": "shop", "table": "t"})
    }

    fn alter(&self, millis: i64, sql: &str) {
        let message = match self.tool {
            Tool::Canal => {
                json!({"type": "ALTER", "isDdl": true, "database": "shop", "table": "t", "sql": sql, "data": null})
            }
            Tool::Maxwell => json!({"type": "table-alter", "database": "shop", "table": "t", "sql": sql}),
            Tool::Debezium => json!({"source": self.debezium_source(), "databaseName": "shop", "ddl": sql}),
        };
        let topic = if self.tool == Tool::Debezium { self.name.clone() } else { format!("{}.rows", self.name) };
        self.send(&topic, 0, millis, &message);
    }

    fn url(&self) -> String {
        Kafka::shared().url(&format!("{}*", self.name))
    }

    /// The table has no key, so that a row that is applied twice shows. Returns whether there was a warning.
    fn sync(&self) -> bool {
        self.lake.sync(&self.url(), &["--primary-key", "shop.t:"]).warned()
    }

    fn rows(&self) -> String {
        self.lake.sql("SELECT * FROM shop.t ORDER BY id")
    }
}

fn old_row(id: i32) -> Value {
    json!({"id": id, "name": format!("n{id}"), "gone": 0})
}

fn new_row(id: i32) -> Value {
    json!({"id": id, "title": format!("n{id}"), "qty": 5})
}

#[test]
fn rows_that_are_read_after_a_later_statement_are_converted_even_after_a_restart() {
    for tool in [Tool::Canal, Tool::Maxwell, Tool::Debezium] {
        let stream = Stream::new(tool, "late");
        stream.insert(1, 0, old_row(1));
        stream.sync();
        stream.alter(10_000, ALTER);
        assert!(!stream.sync());
        assert_eq!(stream.rows(), "1,n1,3");
        // Close to the statement, a row's columns count for more than its time.
        stream.insert(2, 5_000, old_row(2));
        stream.insert(2, 10_001, old_row(3));
        stream.insert(1, 9_999, new_row(4));
        stream.insert(1, 20_000, new_row(5));
        assert!(!stream.sync());
        assert_eq!(stream.rows(), "1,n1,3 2,n2,3 3,n3,3 4,n4,5 5,n5,5");
    }
}

#[test]
fn a_row_that_is_read_before_an_earlier_statement_waits_for_it() {
    for tool in [Tool::Canal, Tool::Debezium] {
        let stream = Stream::new(tool, "early");
        stream.insert(1, 0, old_row(1));
        stream.sync();
        // These messages keep the statements out of the first fetch of their partition.
        let padding = format!("ALTER TABLE other COMMENT '{}'", "x".repeat(300_000));
        (0..4).for_each(|_| stream.alter(1_000, &padding));
        stream.alter(10_000, ALTER);
        // Applied twice, this statement would undo itself.
        stream.alter(12_000, "ALTER TABLE t RENAME COLUMN title TO qty, RENAME COLUMN qty TO title");
        stream.insert(2, 20_000, json!({"id": 2, "qty": "n2", "title": 5}));
        assert!(!stream.sync());
        stream.insert(1, 10_500, new_row(3));
        stream.sync();
        assert_eq!(stream.lake.sql("SELECT id, qty, title FROM shop.t ORDER BY id"), "1,n1,3 2,n2,5 3,n3,5");
    }
}

#[test]
fn a_statement_that_is_read_after_newer_rows_of_the_same_columns_leaves_them_alone() {
    let stream = Stream::new(Tool::Maxwell, "swap");
    stream.insert(1, 20_000, json!({"id": 1, "a": 1, "b": 2}));
    stream.sync();
    stream.alter(10_000, "ALTER TABLE t RENAME COLUMN a TO b, RENAME COLUMN b TO a");
    assert!(stream.sync());
    assert_eq!(stream.lake.sql("SELECT a, b FROM shop.t"), "1,2");
}

#[test]
fn a_late_row_does_not_reveal_a_hidden_column_under_its_new_name() {
    let stream = Stream::new(Tool::Maxwell, "hidden");
    let flags = |hidden| ["--primary-key", "id", "--exclude-columns", hidden, "--allow-unmatched-rules"];
    stream.alter(10_000, "ALTER TABLE t RENAME COLUMN ssn TO tax_id");
    stream.lake.sync(&stream.url(), &flags("ssn"));
    stream.insert(1, 0, json!({"id": 1, "ssn": "078-05-1120"}));
    stream.lake.try_sync(&stream.url(), &flags("ssn")).assert_failure(1, "renamed to `tax_id`", "--exclude-columns");
    stream.lake.sync(&stream.url(), &flags("tax_id"));
    assert_eq!(stream.rows(), "1");
}
