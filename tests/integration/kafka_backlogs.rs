//! A backlog of well-compressed messages stays within the memory budget, however many partitions hold it.

use rdkafka::producer::BaseRecord;
use serde_json::json;

use crate::support::{Kafka, Lake, Sender};

const PARTITIONS: i32 = 200;

fn backlog_stays_within(budget: u64, slack: u64, topic: &str, messages: i32, text_bytes: usize) {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    kafka.create(topic, PARTITIONS);
    let sender = Sender(kafka.config().set("compression.type", "zstd").set("linger.ms", "100").create().unwrap());
    let text = "change data ".repeat(text_bytes / 12);
    for n in 0..messages {
        let value = format!(r#"{{"n":{n},"tag":"{:032x}","text":"{text}"}}"#, rand::random::<u128>());
        let partition = n / (messages / PARTITIONS);
        sender.0.send(BaseRecord::<(), _>::to(topic).partition(partition).payload(&value)).unwrap();
        if n % 20_000 == 0 {
            sender.flush();
        }
    }
    sender.flush();
    let memory = format!("--memory={budget}MiB");
    let (_, peak) = lake.run_for_peak_memory(&["sync", &kafka.url(topic), &lake.warehouse, "--once", &memory]);
    println!("{peak} MiB of {budget}");
    assert!(peak <= budget + slack, "{peak} MiB");
    assert_eq!(
        lake.sql(&format!("SELECT count(*), count(DISTINCT n) FROM default.{topic}")),
        format!("{messages},{messages}")
    );
}

#[test]
fn a_backlog_on_200_partitions() {
    // The slack is for the code of a debug build.
    backlog_stays_within(128, 64, "backlog", 60_000, 4800);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_backlog_of_two_gigabytes_on_200_partitions() {
    backlog_stays_within(512, 0, "long_backlog", 800_000, 2400);
}

#[test]
fn a_message_that_is_larger_than_a_fetch_is_read() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    kafka.create("oversized", 3);
    for partition in 0..3 {
        let values = [1, 900_000, 1].map(|length| json!({"text": "x".repeat(length)}).to_string());
        kafka.send("oversized", partition, &values);
    }
    lake.sync(&kafka.url("oversized"), &["--memory=32MiB"]);
    assert_eq!(lake.sql("SELECT count(*), sum(octet_length(text)) FROM default.oversized"), "9,2700006");
}
