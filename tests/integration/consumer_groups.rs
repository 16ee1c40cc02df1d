//! Several processes in one Kafka consumer group.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rdkafka::Offset;
use serde_json::{Value, json};

use crate::support::{
    Event, Kafka, Lake, Reader, RunningInlet, ViewReader, assert_rows, seed, start_minio, wait_until,
};

const PARTITIONS: i32 = 6;
const KEYS: u64 = 50;
const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
const SUMS: [&str; 4] = [
    "--primary-key=id",
    "--set=merge-engine=aggregation",
    "--set=fields.default-aggregate-function=sum",
    "--set=bucket=2",
];

struct Group {
    topic: &'static str,
    lake: Lake,
    flags: Vec<&'static str>,
}

impl Group {
    fn new(topic: &'static str, lake: Lake, flags: &[&'static str]) -> Self {
        Kafka::shared().create(topic, PARTITIONS);
        Self { topic, lake, flags: [flags, &["--group", topic]].concat() }
    }

    fn url(&self) -> String {
        Kafka::shared().url(&format!("{}?session.timeout.ms={}", self.topic, SESSION_TIMEOUT.as_millis()))
    }

    fn member(&self) -> RunningInlet {
        self.lake.start_sync(&self.url(), &self.flags)
    }

    /// Sends the rows to the partitions round-robin, so that each key appears in several partitions.
    fn send(&self, rows: impl IntoIterator<Item = Value>) {
        let sender = Kafka::shared().sender();
        for (partition, row) in (0..PARTITIONS).cycle().zip(rows) {
            sender.send(self.topic, Some(partition), None, Some(row.to_string().as_bytes()));
        }
        sender.flush();
    }

    /// Waits until each of `members` has been assigned an equal share of all the partitions.
    fn settle(&self, members: &[RunningInlet]) {
        let has_share = |member: &RunningInlet| {
            let log = member.log();
            let assigned = log.events().filter_map(|event| match event {
                Event::PartitionsAssigned { count } => Some(*count),
                _ => None,
            });
            assigned.last() == Some(PARTITIONS as usize / members.len())
        };
        wait_until("the partitions are dealt out", || members.iter().all(has_share));
    }
}

#[test]
fn members_share_partitions_columns_and_a_rewrite() {
    let group = Group::new("shared", Lake::new(), &[&SUMS[..], &["--views=delta"]].concat());
    let (lake, ones) = (&group.lake, |rounds| (0..KEYS * rounds).map(|nth| json!({"id": nth % KEYS, "n": 1})));
    let members = [group.member(), group.member()];
    group.settle(&members);
    group.send(ones(6));
    lake.wait_for("SELECT count(*), sum(n) FROM default.shared", "50,300");
    group.send(ones(6).chain([json!({"id": 0, "n": 0, "more": 7})]).chain(ones(6)));
    lake.wait_for("SELECT sum(n), sum(more) FROM default.shared", "900,7");
    group.send(ones(6).chain([json!({"id": 0, "n": 0.5})]).chain(ones(6)));
    lake.wait_for("SELECT sum(n), sum(more) FROM default.shared", "1500.5,7");
    lake.table_command("compact default.shared --full");
    let status = lake.status();
    assert_eq!((&status["processes"], &status["changes"]), (&json!(2), &json!(1502)), "{status}");
    assert_eq!(status["tables"][0]["views"]["as_of"], "full compaction");
    let row = |id| if id == 0 { json!(["0", "30.5", "7"]) } else { json!([format!("{id}"), "30.0", null]) };
    let readers = [Reader::Inlet, Reader::Java, Reader::View(ViewReader::DeltaLake)];
    assert_rows(lake, "default.shared", &readers, &Vec::from_iter((0..KEYS).map(row)));
    let committed = || {
        Kafka::shared()
            .committed_offsets("shared", "shared", PARTITIONS)
            .into_iter()
            .filter_map(Offset::to_raw)
            .sum::<i64>()
    };
    wait_until("the group's offsets are told", || committed() == 1502);

    let [first, second] = members;
    first.stop();
    group.send(ones(6));
    lake.sync(&group.url(), &group.flags);
    assert_eq!(lake.sql("SELECT sum(n) FROM default.shared"), "1800.5");
    lake.sync(&group.url(), &group.flags[..4]);
    second.wait().assert_failure(1, "another process has taken over", "one process");
}

#[test]
fn what_needs_a_single_writer_is_refused() {
    let (group, kafka) = (Group::new("appended", Lake::new(), &[]), Kafka::shared());
    for option in ["bucket=-1", "deletion-vectors.enabled=true", "changelog-producer=lookup", "merge-engine=first-row"]
    {
        group.lake.try_sync(&group.url(), &["--group=g", "--set", option]).assert_failure(
            2,
            "needs a single writer",
            "--group",
        );
    }
    group.lake.try_sync("in.jsonl", &["--group=g"]).assert_failure(2, "only a pipeline from Kafka", "");
    group.send((0..12).map(|n| json!({"n": n, "day": n % 2})));
    group.lake.sync(&group.url(), &group.flags);
    assert_eq!(group.lake.sql("SELECT count(*), sum(n) FROM default.appended"), "12,66");
    let crossing = ["--group=crossing", "--primary-key=n", "--set=partition=day"];
    Lake::new().try_sync(&kafka.url("appended"), &crossing).assert_failure(2, "lacks a partition column", "--group");
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn every_message_counts_once_through_kills_pauses_and_joins_on_s3() {
    let ((_minio, environment), mut random) = (start_minio(), StdRng::seed_from_u64(seed()));
    let group = Group::new("chaos", Lake { warehouse: "s3://lake/group".into(), environment, ..Lake::new() }, &SUMS);
    let mut members = Vec::from_iter((0..3).map(|_| group.member()));
    group.settle(&members);
    let is_over = AtomicBool::new(false);
    let rounds = std::thread::scope(|scope| {
        let sending = scope.spawn(|| {
            let send = |round: u64| {
                // A new column appears every 200 rounds, which makes the other members discard what they have buffered.
                let rows =
                    (0..KEYS).map(|id| json!({"id": id, "n": 1, "round": round, format!("zero{}", round / 200): 0}));
                group.send(rows);
                std::thread::sleep(Duration::from_millis(30));
            };
            (0..1_000_000).take_while(|_| !is_over.load(Ordering::Relaxed)).map(send).count() as u64
        });
        let upsets = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for step in 0..15 {
                std::thread::sleep(Duration::from_millis(random.random_range(500..4000)));
                let mut member = members.swap_remove(random.random_range(0..members.len()));
                member.assert_running();
                match step % 3 {
                    0 => drop(member),
                    1 => {
                        member.signal("STOP");
                        std::thread::sleep(SESSION_TIMEOUT + Duration::from_millis(random.random_range(2000..4000)));
                        member.signal("CONT");
                        members.push(member);
                    }
                    _ => drop(member.stop()),
                }
                members.resize_with(random.random_range(3..5).max(members.len()), || group.member());
            }
        }));
        is_over.store(true, Ordering::Relaxed);
        upsets.map(|()| sending.join().unwrap()).unwrap()
    });
    let expected = format!("{KEYS},{rounds},{rounds},{}", KEYS * rounds * (rounds - 1) / 2);
    let totals = "SELECT count(*), min(n), max(n), sum(round) FROM default.chaos";
    group.lake.sync(&group.url(), &group.flags);
    members.into_iter().for_each(|member| drop(member.stop()));
    assert_eq!(group.lake.sql(totals), expected);
    assert_eq!(group.lake.status()["changes"], KEYS * rounds);
    for reader in [Reader::Java, Reader::Rust] {
        let rows = reader.read(&group.lake.download(), "default", &[("chaos", None)]).remove(0);
        let sums = [rounds, rounds * (rounds - 1) / 2].map(|sum| json!(sum.to_string()));
        assert!(
            rows.len() as u64 == KEYS && rows.iter().all(|row| row.as_array().unwrap()[1..3] == sums),
            "{reader:?}: {rows:?}"
        );
    }
}

#[test]
fn a_group_leaves_a_truncate_among_several_partitions_to_a_single_process() {
    let group = Group::new("emptied", Lake::new(), &["--primary-key=id"]);
    let source = json!({"connector": "mysql", "db": "shop", "table": "t"});
    let rows = |ids: [i32; 2]| ids.map(|id| json!({"op": "c", "after": {"id": id}, "source": source}));
    group.send(rows([1, 2]));
    group.lake.sync(&group.url(), &group.flags);
    group.send([json!({"op": "t", "source": source})]);
    group.send(rows([3, 4]));
    group.lake.try_sync(&group.url(), &group.flags).assert_failure(1, "shop.t is truncated", "without --group");
    group.lake.sync(&group.url(), &["--primary-key=id"]);
    assert_eq!(group.lake.sql("SELECT id FROM shop.t ORDER BY id"), "3 4");
}
