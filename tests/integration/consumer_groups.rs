//! Several processes in one Kafka consumer group.

use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rdkafka::Offset;
use serde_json::{Value, json};

use crate::support::{
    Event, Kafka, Lake, Reader, RunningInlet, ViewReader, assert_rows, free_port, metric, seed, start_minio, wait_until,
};

const PARTITIONS: i32 = 6;
const KEYS: u64 = 50;
const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
const SUMS: [&str; 4] = [
    "--primary-key=id",
    "--set=merge-engine=aggregation",
    "--set=fields.default-aggregate-function=sum",
    "--set=bucket=6",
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

    /// Waits until all partitions have been assigned evenly to `members`.
    fn settle<'a>(&self, members: impl Iterator<Item = &'a RunningInlet> + Clone) {
        let assigned = |member: &RunningInlet| {
            let log = member.log();
            let counts = log.events().filter_map(|event| match event {
                Event::PartitionsAssigned { count } => Some(*count),
                _ => None,
            });
            counts.last().unwrap_or(0)
        };
        wait_until("the partitions are assigned", || {
            let counts = Vec::from_iter(members.clone().map(assigned));
            let (all, least) = (PARTITIONS as usize, PARTITIONS as usize / counts.len());
            counts.iter().sum::<usize>() == all && counts.iter().all(|count| (least..=least + 1).contains(count))
        });
    }
}

#[test]
fn members_share_partitions_columns_and_a_rewrite() {
    let group = Group::new("shared", Lake::new(), &[&SUMS[..], &["--views=delta"]].concat());
    let (lake, ones) = (&group.lake, |rounds| (0..KEYS * rounds).map(|nth| json!({"id": nth % KEYS, "n": 1})));
    let members = [group.member(), group.member()];
    group.settle(members.iter());
    group.send(ones(6));
    lake.wait_for("SELECT count(*), sum(n) FROM default.shared", "50,300");
    group.send(ones(6).chain([json!({"id": 0, "n": 0, "more": 7})]).chain(ones(6)));
    lake.wait_for("SELECT sum(n), sum(more) FROM default.shared", "900,7");
    group.send(ones(6).chain([json!({"id": 0, "n": 0.5})]).chain(ones(6)));
    lake.wait_for("SELECT sum(n), sum(more) FROM default.shared", "1500.5,7");
    let row = |id| if id == 0 { json!(["0", "30.5", "7"]) } else { json!([format!("{id}"), "30.0", null]) };
    let expected = Vec::from_iter((0..KEYS).map(row));
    wait_until("the view has every row", || {
        let rows = Reader::View(ViewReader::DeltaLake).read(lake, "default", &[("shared", None)]).remove(0);
        expected.iter().all(|row| rows.contains(row))
    });
    let status = lake.status();
    assert_eq!((&status["processes"], &status["changes"]), (&json!(2), &json!(1502)), "{status}");
    assert_eq!(status["tables"][0]["views"]["as_of"], "compaction");
    let readers = [Reader::Inlet, Reader::Java, Reader::View(ViewReader::DeltaLake)];
    assert_rows(lake, "default.shared", &readers, &expected);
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
    for option in ["bucket=-1", "changelog-producer=lookup", "merge-engine=first-row"] {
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

#[derive(Clone, Copy, Debug)]
enum Disruption {
    Kill,
    /// A pause that is long enough for the group to replace the member.
    LongPause,
    ShortPause,
    Stop,
    Join,
}

struct MonitoredMember {
    process: RunningInlet,
    url: String,
}

impl MonitoredMember {
    fn count(&self, name: &str) -> u64 {
        metric(&self.url, name, "").unwrap() as u64
    }
}

/// A group that sums a stream of rounds. Each round has one message for each key.
struct SummingGroup {
    group: Group,
    members: Vec<MonitoredMember>,
    rounds: u64,
}

impl SummingGroup {
    fn add_member(&mut self) {
        let (Group { lake, flags, .. }, port) = (&self.group, free_port());
        let (source, listen) = (self.group.url(), format!("--listen={port}"));
        let sync = ["sync", source.as_str(), lake.warehouse.as_str(), "--checkpoint-interval=1s", listen.as_str()];
        let process = lake.start(&[&sync[..], &flags[..]].concat());
        self.members.push(MonitoredMember { process, url: format!("http://127.0.0.1:{port}") });
    }

    /// `column` numbers a column of zeros. A new column makes the other members discard what they have buffered.
    fn send_round(&mut self, column: usize) {
        let round = self.rounds;
        self.group.send((0..KEYS).map(|id| json!({"id": id, "n": 1, "round": round, format!("zero{column}"): 0})));
        self.rounds += 1;
    }

    fn send_for(&mut self, time: Duration, column: usize) {
        let start = Instant::now();
        while start.elapsed() < time {
            self.send_round(column);
            std::thread::sleep(Duration::from_millis(30));
        }
    }

    fn disrupt(&mut self, disruption: Disruption, column: usize, random: &mut StdRng) {
        self.send_for(Duration::from_millis(random.random_range(300..2000)), column);
        let mut member = self.members.swap_remove(random.random_range(0..self.members.len()));
        member.process.assert_running();
        let mut wanted = 3;
        match disruption {
            Disruption::Kill => drop(member),
            Disruption::Stop => drop(member.process.stop()),
            Disruption::LongPause | Disruption::ShortPause => {
                let least = if matches!(disruption, Disruption::LongPause) { SESSION_TIMEOUT } else { Duration::ZERO };
                member.process.signal("STOP");
                self.send_for(least + Duration::from_millis(random.random_range(2000..4000)), column);
                member.process.signal("CONT");
                self.members.push(member);
            }
            Disruption::Join => {
                self.members.push(member);
                wanted = 4;
            }
        }
        while self.members.len() < wanted {
            self.add_member();
        }
        self.send_for(Duration::from_secs(1), column);
    }

    fn wait_for_two_checkpoints(&self) {
        let before = Vec::from_iter(self.members.iter().map(|member| member.count("checkpoints_total")));
        wait_until("each member has taken two checkpoints", || {
            self.members.iter().zip(&before).all(|(member, before)| member.count("checkpoints_total") >= before + 2)
        });
    }

    /// The sums of `n` and `round` that each key must have.
    fn sums(&self) -> [u64; 2] {
        [self.rounds, self.rounds * (self.rounds - 1) / 2]
    }

    #[track_caller]
    fn assert_sums(&self, reader: Reader, lake: &Lake) {
        let rows = reader.read(lake, "default", &[(self.group.topic, None)]).remove(0);
        let sums = self.sums().map(|sum| json!(sum.to_string()));
        assert!(
            rows.len() as u64 == KEYS && rows.iter().all(|row| row.as_array().unwrap()[1..3] == sums),
            "{reader:?} reads {rows:?}, and each key has {sums:?}"
        );
    }

    /// Waits until the group has recovered. Then sends one more round, which pyiceberg must see once each member has
    /// taken two checkpoints since reading it.
    fn assert_view_follows(&mut self, column: usize) {
        self.group.settle(self.members.iter().map(|member| &member.process));
        let query = format!("SELECT count(*), min(n), max(n), sum(round) FROM default.{}", self.group.topic);
        let [n, round] = self.sums();
        self.group.lake.wait_for(&query, &format!("{KEYS},{n},{n},{}", KEYS * round));
        // A member that was paused may still have work to discard.
        self.wait_for_two_checkpoints();

        let read = |members: &[MonitoredMember]| members.iter().map(|it| it.count("changes_total")).sum::<u64>();
        let before = read(&self.members);
        self.send_round(column);
        wait_until("the members have read the round", || read(&self.members) >= before + KEYS);
        self.wait_for_two_checkpoints();
        self.assert_sums(Reader::View(ViewReader::PyIceberg), &self.group.lake);
    }
}

/// Runs the disruptions in a random order, on a group of three members or more with its warehouse on MinIO.
fn check_disruptions(topic: &'static str, mut disruptions: Vec<Disruption>) {
    let ((_minio, environment), mut random) = (start_minio(), StdRng::seed_from_u64(seed()));
    let lake = Lake { warehouse: "s3://lake/group".into(), environment, ..Lake::new() };
    let group = Group::new(topic, lake, &[&SUMS[..], &["--views=iceberg"]].concat());
    let mut run = SummingGroup { group, members: Vec::new(), rounds: 0 };
    (0..3).for_each(|_| run.add_member());
    run.group.settle(run.members.iter().map(|member| &member.process));
    disruptions.shuffle(&mut random);
    for (step, disruption) in disruptions.into_iter().enumerate() {
        println!("{disruption:?}");
        run.disrupt(disruption, step / 2, &mut random);
        run.assert_view_follows(step / 2);
    }

    // All members stop at once. A run with `--once` reads the rest.
    run.send_for(Duration::from_millis(500), 0);
    run.members.iter().for_each(|member| member.process.signal("TERM"));
    run.members.drain(..).for_each(|member| drop(member.process.finish()));
    let Group { lake, flags, .. } = &run.group;
    lake.sync(&run.group.url(), flags);
    assert_eq!(lake.status()["changes"], KEYS * run.rounds);
    lake.table_command(&format!("fsck default.{topic}"));
    run.assert_sums(Reader::View(ViewReader::PyIceberg), lake);
    let downloaded = lake.download();
    for reader in [Reader::Java, Reader::Rust] {
        run.assert_sums(reader, &downloaded);
    }
}

#[test]
fn every_message_counts_once_and_reaches_the_view_through_a_kill_a_pause_and_a_join() {
    check_disruptions("disrupted", vec![Disruption::Kill, Disruption::LongPause, Disruption::Join]);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn every_message_counts_once_and_reaches_the_view_through_many_disruptions() {
    use Disruption::*;
    check_disruptions("often_disrupted", [Kill, Kill, LongPause, ShortPause, Stop, Join].repeat(4));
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
